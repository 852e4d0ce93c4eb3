//! The two sides of a direct transfer, over a plain model of their claim word.

use nearwire_fallback::direct::{Chunks, Direct, Duty, Seen, Step};
use proptest::prelude::*;
use proptest::sample::select;

const INITIATOR: usize = 0;
const OWNER: usize = 1;

#[derive(Clone, Copy, Debug)]
enum Event {
    Step(usize),
    CopyEnds(usize, bool),
    Stop(usize),
    OwnerDies,
}

struct Transfer {
    sides: [Direct; 2],
    duties: [Duty; 2],
    ends: [Option<Step>; 2],
    stopped: [bool; 2],
    busy: [bool; 2],
    unclaimed: u8,
    uncopied: u8,
    closed: bool,
    failed: bool,
    owner_gone: bool,
}

impl Transfer {
    fn apply(&mut self, event: Event) {
        let acts = |side: usize| self.ends[side].is_none() && !(side == OWNER && self.owner_gone);
        match event {
            Event::Step(side) if acts(side) => self.step(side),
            Event::CopyEnds(side, copied) if acts(side) && self.busy[side] => {
                self.sides[side].set_copying(false);
                self.busy[side] = false;
                self.uncopied -= u8::from(copied);
                (self.failed, self.closed) = (self.failed || !copied, self.closed || !copied);
            }
            Event::Stop(side) => {
                self.sides[side].stop();
                self.stopped[side] = true;
            }
            // The link stops every transfer with a peer that it has lost.
            Event::OwnerDies => {
                self.owner_gone = true;
                self.apply(Event::Stop(INITIATOR));
            }
            _ => {}
        }
    }

    fn step(&mut self, side: usize) {
        let Self { closed, failed, .. } = *self;
        let seen =
            Seen { unclaimed: self.unclaimed > 0, other_busy: self.busy[1 - side], closed, failed };
        let seen = self.ends[INITIATOR].is_none().then_some(seen);
        match self.sides[side].step(seen, side == INITIATOR && self.owner_gone) {
            Step::Wait => {}
            Step::Close => self.closed = true,
            Step::Claim | Step::ClaimOnTurn => {
                assert!(self.unclaimed > 0 && !closed && !self.busy[side] && !self.stopped[side]);
                assert_ne!(self.duties[side], Duty::Never);
                (self.unclaimed, self.busy[side]) = (self.unclaimed - 1, true);
                self.sides[side].set_copying(true);
            }
            end => {
                assert!(!self.busy[side], "it ended under its own copy");
                if side == INITIATOR {
                    assert!(
                        !self.busy[OWNER] || self.owner_gone,
                        "it ended under the owner's copy"
                    );
                    assert!(self.unclaimed == 0 || closed, "the owner could still claim");
                    assert_eq!(end == Step::Done, self.uncopied == 0);
                    assert!(end != Step::Failed || failed);
                }
                self.ends[side] = Some(end);
            }
        }
    }
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        30 => (0..2_usize).prop_map(Event::Step),
        20 => (0..2_usize, prop::bool::weighted(0.9)).prop_map(|(side, copied)| Event::CopyEnds(side, copied)),
        2 => (0..2_usize).prop_map(Event::Stop),
        1 => Just(Event::OwnerDies),
    ]
}

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn it_ends_truthfully_and_never_under_a_copy(
        chunks in 1..6_u8,
        duties in select(&[
            [Duty::Always, Duty::Always], [Duty::Always, Duty::Never],
            [Duty::Never, Duty::Always], [Duty::OnTurn, Duty::OnTurn],
        ][..]),
        events in prop::collection::vec(event(), 0..40),
    ) {
        let sides = [Direct::initiator(duties[INITIATOR]), Direct::owner(duties[OWNER])];
        let (ends, stopped, busy, closed, failed, owner_gone) = Default::default();
        let (unclaimed, uncopied) = (chunks, chunks);
        let mut transfer =
            Transfer { sides, duties, ends, stopped, busy, unclaimed, uncopied, closed, failed, owner_gone };
        let fair = [OWNER, INITIATOR].map(|side| [Event::Step(side), Event::CopyEnds(side, true)]);
        let fair = fair.as_flattened().iter().copied().cycle().take(40);
        events.into_iter().chain(fair).for_each(|event| transfer.apply(event));
        prop_assert!(transfer.ends[INITIATOR].is_some());
        prop_assert!(transfer.ends[OWNER].is_some() || transfer.owner_gone);
        let disturbed = transfer.failed || transfer.stopped.contains(&true);
        prop_assert!(disturbed || transfer.ends[INITIATOR] == Some(Step::Done));
    }

    #[test]
    fn chunks_tile_any_length(bits in prop_oneof![any::<u64>(), Just(u64::MAX)], shift in 0..=64_u32) {
        let len = bits.checked_shr(shift).unwrap_or(0);
        for chunks in [Chunks::whole(len), Chunks::alone(len), Chunks::shared(len, 128 << 10, 0), Chunks::shared(len, 2 << 20, 16 << 10)] {
            let mut covered = 0;
            for index in 0..chunks.count() {
                let range = chunks.range(index).unwrap();
                prop_assert!(range.start == covered && covered % 4096 == 0 && !range.is_empty());
                covered = range.end;
            }
            prop_assert_eq!(covered, len);
            prop_assert!((chunks.count()..=u8::MAX).all(|index| chunks.range(index).is_none()));
        }
    }
}
