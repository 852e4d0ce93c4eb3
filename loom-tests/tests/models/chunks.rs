//! A direct transfer: both sides claim chunks as `Direct` tells them to.
//!
//! `Side::step` and `Side::copy` follow `Core::step_direct` and `Core::chunk_copied`.

use std::sync::atomic::Ordering::Relaxed;

use nearwire_fallback::direct::{Direct, Duty, Seen, Step};
use nearwire_shm::Memory;
use nearwire_shm::claim::{Entry, Readiness, Role, Seat};
use nearwire_shm::model::{Rank, Region, stop_after};

use crate::support::*;

const DATA: u8 = 7;

/// The owner is rank 0, and the initiator gets `source` from it.
#[derive(Clone)]
struct Side {
    role: Role,
    machine: Direct,
    seat: Seat<Region>,
    source: Buffer,
    target: Buffer,
    /// The pair's word that says who has the turn.
    turn: Region,
    /// Whether it takes the turn from the other side, as it does once a transfer has lain.
    impatient: bool,
    copies_fail: bool,
    copied: u8,
}

fn transfer(chunks: u8, duties: [Duty; 2]) -> (Entry<Region>, [Side; 2]) {
    let (source, target) = (Buffer::new(chunks), Buffer::new(chunks));
    (0..chunks).for_each(|chunk| source.set(chunk, DATA));
    let entry = Entry::new(&Region::new(64), 0, 1).unwrap();
    entry.open(Readiness::Ready);
    let seat = entry.sit(1, chunks).unwrap();
    let owner = Side {
        role: Role::Owner,
        machine: Direct::owner(duties[0]),
        seat: entry.seat(1, seat.ticket()).unwrap(),
        source,
        target,
        turn: Region::new(8),
        impatient: false,
        copies_fail: false,
        copied: 0,
    };
    let machine = Direct::initiator(duties[1]);
    let initiator = Side { role: Role::Initiator, machine, seat, ..owner.clone() };
    (entry, [owner, initiator])
}

impl Side {
    /// Does what can be done now, and returns the end if that has come.
    fn step(&mut self, other_gone: bool, notify: impl Fn()) -> Option<Step> {
        let other = if self.role == Role::Owner { Role::Initiator } else { Role::Owner };
        loop {
            let seen = self.seat.state().map(|state| Seen {
                unclaimed: state.unclaimed() != 0,
                other_busy: state.is_busy(other),
                closed: state.is_closed(),
                failed: state.has_failed(),
            });
            match self.machine.step(seen, other_gone) {
                Step::Wait => return None,
                Step::Close => {
                    self.seat.close();
                    notify();
                }
                Step::ClaimOnTurn if !self.has_turn() => return None,
                Step::Claim | Step::ClaimOnTurn => self.copy(&notify),
                end => return Some(end),
            }
        }
    }

    fn has_turn(&self) -> bool {
        let mark = self.role as u64 + 1;
        // Relaxed: the turn is only advice.
        let turn = self.turn.load(0, Relaxed);
        if turn != mark && (turn == 0 || self.impatient) {
            self.turn.store(0, mark, Relaxed);
        }
        turn == mark || turn == 0 || self.impatient
    }

    fn copy(&mut self, notify: impl Fn()) {
        let Some(chunk) = self.seat.claim(self.role) else { return };
        self.target.set(chunk, self.source.get(chunk));
        self.copied += 1;
        self.seat.finish(self.role, !self.copies_fail);
        if self.role == Role::Owner || self.seat.state().is_some_and(|state| state.is_closed()) {
            notify();
        }
    }

    /// Runs to the end, sleeping whenever it has to wait.
    fn run(&mut self, rank: &mut Rank) -> Step {
        let peer = usize::from(self.role == Role::Owner);
        let end = rank.wait(|rank| self.step(false, || rank.mailbox.notify(peer)));
        if self.role == Role::Initiator {
            self.seat.leave();
        }
        end
    }

    /// Uses the target as its caller would, and returns how many chunks had come.
    fn take_target(&self, chunks: u8) -> u8 {
        let arrived = (0..chunks).filter(|chunk| self.target.get(*chunk) == DATA).count();
        (0..chunks).for_each(|chunk| self.target.set(chunk, 0));
        arrived as u8
    }
}

/// Runs both sides, and returns the initiator's end and the chunks that each side copied.
fn both(chunks: u8, [mut owner, mut initiator]: [Side; 2]) -> (Step, [u8; 2]) {
    let [mut owning, mut initiating] = pair(Lane::Off);
    let helping = spawn(move || {
        owner.run(&mut owning);
        owner.copied
    });
    let end = initiator.run(&mut initiating);
    let arrived = initiator.take_target(chunks);
    let copied = [helping.join().unwrap(), initiator.copied];
    assert_eq!(arrived, copied[0] + copied[1], "a chunk was copied twice, or after the end");
    assert!(end != Step::Done || arrived == chunks, "done with a chunk missing");
    (end, copied)
}

#[test]
fn each_chunk_is_copied_once() {
    explore_ends(Some(3), 0..=3, || {
        let (end, copied) = both(3, transfer(3, [Duty::Always; 2]).1);
        assert_eq!(end, Step::Done);
        copied[0]
    });
}

#[test]
fn an_initiator_that_cannot_copy_is_woken() {
    explore(Some(2), || {
        let sides = transfer(2, [Duty::Always, Duty::Never]).1;
        assert_eq!(both(2, sides), (Step::Done, [2, 0]));
    });
}

#[test]
fn either_side_may_take_over_the_one_chunk() {
    for has_turn in [Role::Owner, Role::Initiator] {
        explore_ends(Some(3), [[0, 1], [1, 0]], move || {
            let mut sides = transfer(1, [Duty::OnTurn; 2]).1;
            // Relaxed: no thread has been spawned.
            sides[0].turn.store(0, has_turn as u64 + 1, Relaxed);
            sides.iter_mut().for_each(|side| side.impatient = true);
            let (end, copied) = both(1, sides);
            assert_eq!(end, Step::Done);
            copied
        });
    }
}

#[test]
fn a_failed_copy_is_drained_and_never_passes_for_success() {
    explore_ends(Some(3), [false, true], || {
        let mut sides = transfer(2, [Duty::Always; 2]).1;
        sides[0].copies_fail = true;
        let (end, copied) = both(2, sides);
        assert_eq!(end, if copied[0] == 0 { Step::Done } else { Step::Failed });
        end == Step::Done
    });
}

#[test]
fn a_side_that_declines_either_fails_the_attempt_or_comes_too_late() {
    explore_ends(ALL, [false, true], || {
        let [owner, mut initiator] = transfer(1, [Duty::Always; 2]).1;
        let declining = spawn(move || owner.seat.decline());
        let end = initiator.step(false, || ());
        let declined = declining.join().unwrap();
        assert_eq!(end, Some(if declined { Step::Failed } else { Step::Done }));
        assert_eq!(initiator.take_target(1), u8::from(!declined));
        declined
    });
}

#[test]
fn an_initiator_that_cancels_waits_for_the_owners_claim() {
    explore_ends(Some(4), 0..=2, || {
        let mut sides = transfer(2, [Duty::Always; 2]).1;
        sides[1].machine.stop();
        let (end, copied) = both(2, sides);
        assert_eq!(end, if copied[0] == 2 { Step::Done } else { Step::Over });
        copied[0]
    });
}

#[test]
fn an_owner_that_withdraws_waits_for_the_initiators_claim() {
    explore_ends(Some(4), 0..=2, || {
        let (entry, [owner, mut initiator]) = transfer(2, [Duty::Never, Duty::Always]);
        let [mut owning, mut initiating] = pair(Lane::Off);
        let copying = spawn(move || (initiator.run(&mut initiating), initiator.take_target(2)));
        assert_eq!(entry.withdraw(), None);
        owning.wait(|_| (!entry.is_held()).then_some(()));
        (0..2).for_each(|chunk| owner.source.set(chunk, 0));
        let (end, arrived) = copying.join().unwrap();
        assert_eq!(end, if arrived == 2 { Step::Done } else { Step::Over });
        arrived
    });
}

#[test]
fn an_owner_that_dies_under_a_claim_never_passes_for_success() {
    for steps in 0..3 {
        explore_ends(Some(4), if steps == 0 { vec![true] } else { vec![false, true] }, move || {
            let [mut owner, mut initiator] = transfer(2, [Duty::Always; 2]).1;
            let dying = spawn(move || _ = stop_after(steps, || owner.step(false, || ())));
            let end = initiator.step(false, || ());
            dying.join().unwrap();
            let end = end.or_else(|| initiator.step(true, || ())).expect("it waits for the dead");
            assert!(end == Step::Over || initiator.take_target(2) == 2);
            end == Step::Done
        });
    }
}
