//! Which bytes a rank gives to each rank, and takes from it. Every way to run a collective starts
//! from this, so none has code for each pattern.

use std::ops::Range;

use nearwire::extension::{Bytes, end_of};
use nearwire::{RawBuffer, Result};
use nearwire_layout::{End, coincide, intersect};

use super::signature::Signature;
use super::{Collective, Pattern};
use crate::{Op, Type, invalid};

/// Slices and pieces are multiples of this, and so of any element.
pub const LINE: usize = 64;

/// A range of a buffer for each of some ranks.
#[derive(Clone, Debug)]
pub struct Side<'a> {
    pub ranks: Range<usize>,
    cut: Cut<'a>,
}

#[derive(Clone, Debug)]
enum Cut<'a> {
    Same(Range<usize>),
    /// So many bytes each, of so many in all.
    Even(usize, usize),
    Parts(&'a [Range<usize>]),
}

impl Cut<'_> {
    #[inline]
    fn of(&self, rank: usize) -> Range<usize> {
        match self {
            Self::Same(range) => range.clone(),
            &Self::Even(step, len) => (rank * step).min(len)..((rank + 1) * step).min(len),
            Self::Parts(parts) => parts[rank].clone(),
        }
    }
}

impl Side<'_> {
    /// It is empty for a rank that has none.
    #[inline]
    pub fn of(&self, rank: usize) -> Range<usize> {
        if self.ranks.contains(&rank) { self.cut.of(rank) } else { 0..0 }
    }

    /// The longest of its ranges.
    #[inline]
    pub fn longest(&self) -> usize {
        match &self.cut {
            Cut::Parts(parts) => {
                parts[self.ranks.clone()].iter().map(Range::len).max().unwrap_or(0)
            }
            _ => self.of(self.ranks.start).len(),
        }
    }
}

/// The bytes of a range from `at` on, up to `piece` of them: their start, and how many.
#[inline]
pub fn piece_of(range: Range<usize>, at: usize, piece: usize) -> (usize, usize) {
    (range.start + at.min(range.len()), range.len().saturating_sub(at).min(piece))
}

/// Whether two contiguous buffers have no byte in common.
#[inline(always)]
pub fn are_apart(first: &RawBuffer, second: &RawBuffer) -> bool {
    let [a, b] =
        [first, second].map(|it| it.as_ptr().addr()..it.as_ptr().addr().wrapping_add(it.len()));
    a.start.max(b.start) >= a.end.min(b.end)
}

#[derive(Clone, Debug)]
pub struct Flow<'a> {
    pub pattern: Pattern,
    pub signature: Signature,
    pub element_name: Option<&'a str>,
    pub reduction: Option<(Op, Type)>,
    pub rank: usize,
    pub size: usize,
    /// In the source.
    pub gives: Side<'a>,
    /// In the target. The terms of a reduction all have the range of its result.
    pub takes: Side<'a>,
    /// Whether different ranks are given different bytes.
    pub is_pairwise: bool,
    pub is_in_place: bool,
    /// Whether any of the target is written, and whether all of it is.
    pub writes: bool,
    pub fills: bool,
    /// Each is empty unless it is used.
    pub source: RawBuffer,
    pub target: RawBuffer,
}

fn cut<'a>(
    parts: Option<&'a [Range<usize>]>,
    len: usize,
    size: usize,
    item: usize,
) -> Result<Cut<'a>> {
    let Some(parts) = parts else {
        if !len.is_multiple_of(size * item) {
            let (len, of) = (Bytes(len as u64), Bytes(item as u64));
            return Err(invalid(format!("{len} make no {size} equal parts of elements of {of}")));
        }
        return Ok(Cut::Even(len / size, len));
    };
    if parts.len() != size {
        return Err(invalid(format!("it gives {} parts for {size} ranks", parts.len())));
    }
    for (rank, part) in parts.iter().enumerate() {
        if part.start > part.end || part.end > len {
            let len = Bytes(len as u64);
            return Err(invalid(format!("the part of rank {rank}, {part:?}, is not within {len}")));
        }
        check_whole(part.len(), item)?;
    }
    Ok(Cut::Parts(parts))
}

#[inline]
fn check_whole(len: usize, item: usize) -> Result<()> {
    // An item's size is a power of two.
    if len & (item - 1) != 0 {
        let (len, item) = (Bytes(len as u64), Bytes(item as u64));
        return Err(invalid(format!("{len} are no whole number of elements of {item}")));
    }
    Ok(())
}

fn check_apart(parts: &[Range<usize>]) -> Result<()> {
    if parts.is_sorted_by(|a, b| a.end <= b.start) {
        return Ok(());
    }
    let mut sorted: Vec<_> = parts.iter().enumerate().filter(|it| !it.1.is_empty()).collect();
    sorted.sort_unstable_by_key(|it| it.1.start);
    match sorted.windows(2).find(|pair| pair[0].1.end > pair[1].1.start) {
        Some(pair) => {
            Err(invalid(format!("the parts of ranks {} and {} overlap", pair[0].0, pair[1].0)))
        }
        None => Ok(()),
    }
}

impl<'a> Flow<'a> {
    /// Checks all that one rank can check.
    #[inline(always)]
    pub fn new(call: &'a Collective<'_>, rank: usize, size: usize) -> Result<Self> {
        use Pattern::*;
        let (pattern, root) = (call.pattern, call.root);
        if let Some(why) = &call.refusal {
            return Err(why.clone());
        }
        if pattern.has_root() && root >= size {
            return Err(invalid(format!(
                "there is no rank {root} in a group of {size} to be its root"
            )));
        }
        let reduction = match (pattern.reduces(), call.op.zip(call.element)) {
            (false, _) => None,
            (true, Some((op, element))) if op.applies_to(element) => Some((op, element)),
            (true, Some((op, element))) => {
                return Err(invalid(format!("{op} is not defined for {element}")));
            }
            (true, None) => return Err(invalid("it needs an operation and a type")),
        };
        let item = reduction.map_or(1, |(op, element)| op.item_size(element));
        let (all, only_root) = (0..size, root..root.wrapping_add(1));
        let all_at_root = if rank == root { 0..size } else { 0..0 };
        let (to, from) = match pattern {
            Barrier => (0..0, 0..0),
            Broadcast | Scatter => (all_at_root, only_root),
            Gather | Reduce => (only_root, all_at_root),
            Allgather | Alltoall | Allreduce | ReduceScatter => (all.clone(), all),
            Scan => (rank..size, 0..rank + 1),
            ExclusiveScan => (rank + 1..size, 0..rank),
        };
        let is_in_place = call.source.is_none();
        let used = |buffer: RawBuffer, is_used: bool| {
            if is_used { buffer } else { Collective::barrier().target }
        };
        let source = used(call.source.unwrap_or(call.target), !to.is_empty());
        let target = used(call.target, !from.is_empty());
        let (mut gives, mut takes) = (Cut::Same(0..source.len()), Cut::Same(0..target.len()));
        let (parts, source_parts) = (call.parts.as_deref(), call.source_parts.as_deref());
        let takes_parts = matches!(pattern, Gather | Allgather | Alltoall);
        let is_pairwise = matches!(pattern, Scatter | ReduceScatter | Alltoall);
        if parts.is_some() && !takes_parts && !is_pairwise
            || source_parts.is_some() && (pattern != Alltoall || is_in_place)
        {
            return Err(invalid("it has no use for the parts that it was given"));
        }
        if takes_parts && !from.is_empty() {
            takes = cut(parts, target.len(), size, 1)?;
            parts.map_or(Ok(()), check_apart)?;
            if is_in_place {
                gives = Cut::Same(takes.of(rank));
            }
        }
        if is_pairwise && !to.is_empty() {
            let parts = if pattern == Alltoall && !is_in_place { source_parts } else { parts };
            gives = cut(parts, source.len(), size, item)?;
            if is_in_place && !takes_parts {
                parts.filter(|_| pattern.reduces()).map_or(Ok(()), check_apart)?;
                takes = Cut::Same(gives.of(rank));
            }
        } else {
            check_whole(source.len() | target.len(), item).or_else(|_| {
                check_whole(source.len(), item).and(check_whole(target.len(), item))
            })?;
        }
        let only_gives = is_in_place && rank == root && matches!(pattern, Broadcast | Scatter);
        let writes = !from.is_empty() && !only_gives;
        let ends = [end_of(&source, false)?, end_of(&target, writes)?];
        let flow = Self {
            pattern,
            signature: Signature::of(call),
            element_name: call.element_name.as_deref(),
            reduction,
            rank,
            size,
            gives: Side { ranks: to, cut: gives },
            takes: Side { ranks: from, cut: takes },
            is_pairwise,
            is_in_place,
            writes,
            fills: !(is_in_place || takes_parts && parts.is_some()),
            source,
            target,
        };
        if !is_in_place
            && intersect([(ends[0], source.len() as u64), (ends[1], target.len() as u64)])
        {
            flow.check_alias(ends)?;
        }
        Ok(flow)
    }

    /// Fails for a source and a target that have bytes in common, unless that is like a call in place.
    #[cold]
    fn check_alias(&self, [source, target]: [End; 2]) -> Result<()> {
        use Pattern::*;
        let are_same = |given: Range<usize>, taken: Range<usize>| {
            let ends = [(source, given.start), (target, taken.start)];
            let ends = ends.map(|((address, cursor), start)| cursor.after(address, start as u64));
            coincide(ends, given.len().min(taken.len()) as u64)
        };
        let is_own_part = || are_same(self.gives.of(self.rank), self.takes.of(self.rank));
        let start_together = || are_same(0..self.source.len(), 0..self.target.len());
        let is_cut_alike = || (0..self.size).all(|it| self.gives.of(it) == self.takes.of(it));
        let how = match self.pattern {
            Gather | Allgather | Scatter if is_own_part() => return Ok(()),
            ReduceScatter if is_own_part() || start_together() => return Ok(()),
            Gather | Allgather | Scatter | ReduceScatter => "not in just this rank's part",
            Alltoall if !is_cut_alike() => "have different parts",
            _ if start_together() => return Ok(()),
            _ => "are not the same elements",
        };
        Err(invalid(format!("its source and its target overlap, but {how}")))
    }

    /// Over all ranks these add up to zero if each is given as many bytes as it takes.
    #[inline]
    pub fn balance(&self) -> u64 {
        let hash = |giver: usize, taker: usize, len: usize| {
            let pair = (giver as u64) << 32 | taker as u64;
            let product = u128::from(len as u64)
                * u128::from(pair.wrapping_mul(0x9e37_79b9_7f4a_7c16) ^ 0xd1b5_4a32_d192_ed03);
            let mixed = product as u64 ^ (product >> 64) as u64;
            (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9)
        };
        let given =
            self.gives.ranks.clone().map(|to| hash(self.rank, to, self.gives.cut.of(to).len()));
        let taken = self
            .takes
            .ranks
            .clone()
            .map(|from| hash(from, self.rank, self.takes.cut.of(from).len()));
        taken.fold(given.fold(0, u64::wrapping_add), u64::wrapping_sub)
    }

    /// Whether writing its contiguous target could change bytes that another rank has yet to read from
    /// its source. In a reduce or an allreduce, each slice has one reader.
    pub fn is_tangled(&self) -> bool {
        use Pattern::*;
        let [source, target] = [&self.source, &self.target];
        let keeps_to_parts = match self.pattern {
            Alltoall | Scan | ExclusiveScan => false,
            ReduceScatter => self.is_in_place,
            _ => (source.as_ptr(), source.len()) == (target.as_ptr(), target.len()),
        };
        !are_apart(source, target) && !keeps_to_parts
    }

    /// The first half of a reduce or an allreduce in which each rank reduces one slice. The slices
    /// are the ranges of what it gives, in the target too.
    pub fn sliced(&self) -> Self {
        let len = self.source.len();
        let slices = Cut::Even(len.div_ceil(self.size).next_multiple_of(LINE), len);
        let takes = Side { ranks: 0..self.size, cut: Cut::Same(slices.of(self.rank)) };
        let gives = Side { ranks: 0..self.size, cut: slices };
        Self { gives, takes, is_pairwise: true, ..self.clone() }
    }

    /// Whether it can be sliced, and is long enough for that to pay.
    #[inline]
    pub fn is_sliced_from(&self, bytes: usize) -> bool {
        matches!(self.pattern, Pattern::Allreduce | Pattern::Reduce)
            && self.size > 2
            && self.source.len().saturating_mul(self.size - 1) >= bytes
    }
}
