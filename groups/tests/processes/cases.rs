//! Runs one collective, and checks every byte of a rank's buffers against what the manual says.
#![allow(unsafe_code, reason = "hands raw pointers to the library")]

use std::ops::Range;

use nearwire::{Endpoint, Layout, RawBuffer};
use nearwire_groups::{
    Channel, ChannelOptions, ChannelRung, Collective, Group, Groups, Op, Pattern, Stream, Type,
};

use crate::buf::{BLANK, Buf, Mem, Part};
use crate::reference::{reduce, terms};
use crate::rig::{MIB, PATIENCE, Rig};
use crate::support::pattern;
use crate::views::Dice;

/// All ranks have the same.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub pattern: Pattern,
    pub reduction: (Op, Type),
    pub seed: u64,
    /// About the bytes of one rank's part.
    pub len: usize,
    pub root: usize,
    pub is_in_place: bool,
    pub is_uneven: bool,
    pub has_layouts: bool,
}

impl Case {
    pub fn new(pattern: Pattern, seed: u64, len: usize) -> Self {
        let (is_in_place, is_uneven, has_layouts) = Default::default();
        Self {
            pattern,
            reduction: (Op::Sum, Type::F32),
            seed,
            len,
            root: 0,
            is_in_place,
            is_uneven,
            has_layouts,
        }
    }

    fn item(&self) -> usize {
        if self.pattern.reduces() { self.reduction.0.item_size(self.reduction.1) } else { 1 }
    }

    fn has_parts(&self) -> bool {
        use Pattern::*;
        matches!(self.pattern, Gather | Scatter | Allgather | Alltoall | ReduceScatter)
    }

    /// What one rank has for another.
    fn bytes(&self, giver: usize, taker: usize) -> Vec<u8> {
        use Pattern::*;
        let (owner, whom) = match self.pattern {
            Gather | Allgather => (giver, 0),
            Scatter | ReduceScatter => (taker, taker),
            Alltoall if self.is_in_place => (giver + taker, taker),
            Alltoall => (3 * giver + taker, taker),
            _ => (0, 0),
        };
        let quarters = if self.is_uneven && self.has_parts() {
            (owner + self.seed as usize) * 3 % 7
        } else {
            4
        };
        let len = (self.len * quarters / 4).next_multiple_of(self.item());
        let seed = (self.seed << 20) + (giver << 10) as u64 + whom as u64;
        if self.pattern.reduces() { terms(self.reduction, seed, len) } else { pattern(seed, len) }
    }

    /// Joins parts. Uneven ones come backwards, with gaps.
    fn join(&self, parts: Vec<Vec<u8>>) -> (Vec<u8>, Vec<Range<usize>>) {
        let (mut whole, mut ranges) = (Vec::new(), vec![0..0; parts.len()]);
        for at in 0..parts.len() {
            let rank = if self.is_uneven { parts.len() - 1 - at } else { at };
            whole.extend(vec![BLANK; usize::from(self.is_uneven) * at % 3]);
            ranges[rank] = whole.len()..whole.len() + parts[rank].len();
            whole.extend(&parts[rank]);
        }
        (whole, ranges)
    }
}

/// A rank's source and what its target must become, each with its parts. `None` if it is not used.
type Sides = [Option<(Vec<u8>, Vec<Range<usize>>)>; 2];

fn sides(case: &Case, rank: usize, size: usize) -> Sides {
    use Pattern::*;
    let (is_root, one) = (rank == case.root, |bytes| (bytes, Vec::new()));
    let own = || one(case.bytes(rank, rank));
    let for_each = || case.join((0..size).map(|taker| case.bytes(rank, taker)).collect());
    let from_each = || case.join((0..size).map(|giver| case.bytes(giver, rank)).collect());
    let reduced = |givers: usize| {
        let terms: Vec<_> = (0..givers).map(|giver| case.bytes(giver, rank)).collect();
        one(reduce(case.reduction, &terms.iter().map(Vec::as_slice).collect::<Vec<_>>()))
    };
    match case.pattern {
        Broadcast => [is_root.then(own), Some(one(case.bytes(case.root, rank)))],
        Gather => [Some(own()), is_root.then(from_each)],
        Scatter => [is_root.then(for_each), Some(one(case.bytes(case.root, rank)))],
        Allgather => [Some(own()), Some(from_each())],
        Alltoall => [Some(for_each()), Some(from_each())],
        Reduce => [Some(own()), is_root.then(|| reduced(size))],
        Allreduce => [Some(own()), Some(reduced(size))],
        ReduceScatter => [Some(for_each()), Some(reduced(size))],
        Scan => [Some(own()), Some(reduced(rank + 1))],
        ExclusiveScan => [Some(own()), (rank > 0).then(|| reduced(rank))],
        _ => [None, None],
    }
}

/// Bytes in a buffer, in runs with gaps between them.
struct Placed<'a> {
    part: Part<'a>,
    layout: Layout,
    run: usize,
}

impl<'a> Placed<'a> {
    fn new(buf: &'a Buf, bytes: &[u8], has_layout: bool, dice: &mut Dice) -> Self {
        let run = dice.pick(&[1, 4, 8, 16, 48]);
        let is_list = dice.below(3) == 0 && bytes.len() / run < 3000;
        let has_layout = has_layout && dice.below(3) > 0 && bytes.len().is_multiple_of(run);
        let run = if has_layout { run } else { bytes.len().max(1) };
        let layout = match is_list {
            true => Layout::pieces((0..bytes.len() / run).map(|at| ((2 * at * run) as isize, run))),
            false => Layout::strided(run, &[bytes.len() / run], &[2 * run as isize]),
        };
        let layout = layout.unwrap();
        let part = buf.part(dice.pick(&[0, 0, 0, 1, 8]), layout.bounds().end as usize);
        let this = Self { part, layout, run };
        part.blank();
        part.write(&this.spread(bytes));
        this
    }

    fn spread(&self, bytes: &[u8]) -> Vec<u8> {
        let mut spread = vec![BLANK; self.part.len];
        spread
            .chunks_mut(2 * self.run)
            .zip(bytes.chunks(self.run))
            .for_each(|(to, run)| to[..run.len()].copy_from_slice(run));
        spread
    }

    fn raw(&self) -> RawBuffer {
        // SAFETY: every call ends before this is dropped.
        unsafe { RawBuffer::with_layout(self.part.address as _, &self.layout) }
    }

    fn check(&self, bytes: &[u8], case: &Case) {
        let check = std::panic::AssertUnwindSafe(|| self.part.check_bytes(&self.spread(bytes)));
        assert!(std::panic::catch_unwind(check).is_ok(), "in {case:?} with {:?}", self.layout);
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Blocking,
    Request,
    Channel(ChannelRung),
}

pub struct Runner<'a> {
    pub rig: &'a Rig<'a>,
    way: Way,
    channel: Option<(Channel, Stream)>,
    group: Group,
    endpoint: Endpoint,
    /// A source and a target of each kind.
    buffers: Vec<[Buf; 2]>,
    /// Each rank has its own.
    dice: Dice,
}

impl<'a> Runner<'a> {
    pub fn new(rig: &'a Rig, way: Way, kinds: &[Mem]) -> Self {
        let (mut endpoint, dice) = (rig.open(&[]), Dice::new(77 + rig.rank as u64));
        let group = endpoint.group().unwrap();
        let mut runner =
            Self { rig, way, channel: None, group, endpoint, buffers: Vec::new(), dice };
        runner.use_kinds(kinds);
        runner.shrink_channel(60 * MIB);
        runner
    }

    pub fn use_kinds(&mut self, kinds: &[Mem]) {
        // The tests take little managed memory.
        let len = |mem| if mem == Mem::Managed { 3 * MIB } else { 12 * MIB };
        self.buffers =
            kinds.iter().map(|mem| [(); 2].map(|()| self.rig.alloc(*mem, len(*mem)))).collect();
    }

    pub fn shrink_channel(&mut self, memory: usize) {
        if let Way::Channel(rung) = self.way {
            let (stream, options) = (self.rig.app.create_stream().unwrap(), ChannelOptions::new());
            let channel =
                self.group.channel_with(&mut self.endpoint, &options.highest(rung).memory(memory));
            assert_eq!(self.channel.insert((channel.unwrap(), stream)).0.rung(), rung);
        }
    }

    pub fn check(&mut self, case: &Case) {
        let (rank, buffers, dice) = (self.rig.rank, &self.buffers, &mut self.dice);
        let [source, target] = sides(case, rank, self.rig.size);
        let parts = |side: &Option<(_, Vec<_>)>| {
            side.as_ref().map(|it| it.1.clone()).filter(|it| case.is_uneven && !it.is_empty())
        };
        let (source_parts, target_parts) = (parts(&source), parts(&target));
        let (mut before, mut after) =
            (source.clone().unwrap_or_default().0, target.clone().unwrap_or_default().0);
        if case.is_in_place {
            // The one buffer is whichever has parts, and the other is this rank's part of it.
            match (&source, &target) {
                (Some((_, whole)), Some((result, parts)))
                    if !whole.is_empty() && parts.is_empty() =>
                {
                    after = before.clone();
                    after[whole[rank].clone()].copy_from_slice(result);
                }
                (Some((own, whole)), Some((_, parts))) if whole.is_empty() && !parts.is_empty() => {
                    before = vec![BLANK; after.len()];
                    before[parts[rank].clone()].copy_from_slice(own);
                }
                (None, _) => before = vec![BLANK; after.len()],
                (_, None) => after = before.clone(),
                _ => {}
            }
        }
        let kinds = [(); 2].map(|()| dice.below(buffers.len()));
        let mut place = |end: usize, bytes: &[u8]| {
            Placed::new(&buffers[kinds[end]][end], bytes, case.has_layouts, dice)
        };
        let source = (!case.is_in_place).then(|| place(0, &before));
        let target =
            place(1, &if case.is_in_place { before.clone() } else { vec![BLANK; after.len()] });
        let mut call =
            Collective::raw(case.pattern, source.as_ref().map(Placed::raw), target.raw())
                .root(case.root);
        if case.pattern.reduces() {
            call = call.op(case.reduction.0).element(case.reduction.1);
        }
        if let Some(parts) = target_parts.or(source_parts.clone()) {
            call = call.parts(parts);
        }
        if let Some(parts) =
            source_parts.filter(|_| case.pattern == Pattern::Alltoall && !case.is_in_place)
        {
            call = call.source_parts(parts);
        }
        let outcome = match &self.channel {
            Some((channel, stream)) => channel
                .enqueue(call, *stream)
                .and_then(|_| channel.synchronize(*stream, Some(PATIENCE))),
            None if self.way == Way::Blocking => {
                self.group.run(self.endpoint.within(PATIENCE), call)
            }
            None => self
                .group
                .start((), Some(PATIENCE), |()| call)
                .and_then(|it| it.wait(&mut self.endpoint)),
        };
        outcome.unwrap_or_else(|why| panic!("{case:?}: {why:?}"));
        target.check(&after, case);
        source.iter().for_each(|source| source.check(&before, case));
    }
}
