//! A collective as a channel's calls.
//!
//! Every rank sends to every other, if only an empty message, and each message has the collective's
//! signature for its label. So ranks that disagree always meet.

use std::ops::Range;

use nearwire::Result;
use nearwire::extension::Bytes;
use nearwire_layout::{Cursor, End};

use super::area::GRAIN;
use super::planning::{Reduction, Transfer};
use crate::board::COLLECTIVE_LEN_BITS;
use crate::collective::Pattern;
use crate::collective::flow::{Flow, piece_of};
use crate::invalid;

/// Once a rank would take so much from the others, each reduces one slice.
const SLICED_FROM: usize = 512 << 10;

/// Where a rank keeps what it has taken and not yet used.
#[derive(Clone, Copy, Debug)]
pub struct Cells {
    pub start: u64,
    /// The bytes of each: the same on all ranks. There is one for each rank, and a spare.
    pub bytes: usize,
}

impl Cells {
    /// `room` is the least that any rank has.
    pub fn new(start: u64, room: u64, size: usize) -> Self {
        Self { start, bytes: (room.min(1 << 31) / (size as u64 + 1) / GRAIN * GRAIN) as usize }
    }

    fn of(self, rank: usize) -> End {
        (self.start + (rank * self.bytes) as u64, Cursor::CONTIGUOUS)
    }
}

fn is_sliced(flow: &Flow<'_>) -> bool {
    flow.size > 2 && flow.is_sliced_from(SLICED_FROM)
}

/// Whether it is one call, which writes nothing until it has heard from every rank.
pub fn is_one_step(flow: &Flow<'_>, cells: Cells) -> bool {
    flow.pattern == Pattern::Allreduce
        && !is_sliced(flow)
        && flow.source.len() <= cells.bytes
        && flow.source.len() == flow.target.len()
}

/// No label has these two lengths, since a rank's own bytes need no message.
fn check_own(flow: &Flow<'_>) -> Result<()> {
    let lens = [&flow.gives, &flow.takes].map(|side| side.of(flow.rank).len() as u64);
    if lens[0] != lens[1] {
        let [given, taken] = lens.map(Bytes);
        return Err(crate::invalid(format!("it gives {given} to itself, but expects {taken}")));
    }
    Ok(())
}

/// Gives `call` each of its calls in turn. The ends are the flow's source and target, on the GPU.
pub fn calls(
    whole: &Flow<'_>,
    [source, target]: [End; 2],
    cells: Cells,
    transfers: &mut Vec<Transfer>,
    mut call: impl FnMut(&mut [Transfer], Option<Reduction>) -> Result<()>,
) -> Result<()> {
    check_own(whole)?;
    let (rank, is_sliced) = (whole.rank, is_sliced(whole));
    // No message need pass between a rank and itself, so no label would show this.
    let own_lens = [&whole.gives, &whole.takes].map(|side| side.of(rank).len() as u64);
    if whole.gives.ranks.contains(&rank) && own_lens[0] != own_lens[1] {
        let [given, taken] = own_lens.map(Bytes);
        return Err(invalid(format!(
            "rank {rank} gives {given} to rank {rank}, which expects {taken}"
        )));
    }
    let sliced = is_sliced.then(|| whole.sliced());
    let flow = sliced.as_ref().unwrap_or(whole);
    let spans = |end: End, len: usize| end.0..end.0 + end.1.span(len as u64);
    let (given, written) = (spans(source, flow.source.len()), spans(target, flow.target.len()));
    let overlaps = given.start < written.end && written.start < given.end;
    // Any rank's all-to-all may be in place, and would then take over what it has not yet given.
    let (reduces, is_alltoall) = (flow.reduction.is_some(), flow.pattern == Pattern::Alltoall);
    let is_relayed = is_alltoall && overlaps;
    let piece = if reduces || is_alltoall { cells.bytes } else { usize::MAX };
    let at = |(address, cursor): End, offset: usize| cursor.after(address, offset as u64);
    let transfer = |peer: usize, is_send: bool, end: End, len: usize, of: Range<usize>| {
        let of = if is_sliced { whole.source.len() } else { of.len() };
        let label = flow.signature.loosened().0 << COLLECTIVE_LEN_BITS | of as u64;
        Transfer { route: 2 * peer + usize::from(is_send), end, len: len as u64, label }
    };
    let others = || (0..flow.size).filter(|peer| *peer != rank);
    for done in (0..flow.gives.longest().max(flow.takes.longest()).max(1)).step_by(piece) {
        let gives = |peer| piece_of(flow.gives.of(peer), done, piece);
        let takes = |peer| piece_of(flow.takes.of(peer), done, piece);
        let (own, result) = (at(source, gives(rank).0), at(target, takes(rank).0));
        // Blocks reduce side by side, so none may write what another is still to read.
        let has_own_cell = reduces && overlaps && own != result;
        transfers.clear();
        for peer in 0..flow.size {
            let is_idle = peer == rank && (if reduces { !has_own_cell } else { own == result });
            let ((from, given), (to, taken)) = (gives(peer), takes(peer));
            if !is_idle && (given > 0 || done == 0) {
                transfers.push(transfer(peer, true, at(source, from), given, flow.gives.of(peer)));
            }
            if !is_idle && (taken > 0 || done == 0) {
                let end = if reduces || is_relayed && peer != rank {
                    cells.of(peer)
                } else {
                    at(target, to)
                };
                transfers.push(transfer(peer, false, end, taken, flow.takes.of(peer)));
            }
        }
        let (start, len) = takes(0);
        // A rank that reduces a slice for a root keeps it in its own cell.
        let result = if whole.writes { at(target, start) } else { cells.of(rank) };
        let reduction = flow.reduction.filter(|_| len > 0).map(|(op, element)| Reduction {
            op,
            element,
            cells: cells.start,
            cell_bytes: cells.bytes as u64,
            terms: flow.takes.ranks.len(),
            own: (!has_own_cell && flow.takes.ranks.contains(&rank)).then_some((rank, own)),
            result,
            len: len as u64,
            may_join: !has_own_cell,
        });
        call(transfers, reduction)?;
        transfers.clear();
        for peer in others() {
            let ((slice, slice_len), (to, taken)) = (gives(peer), takes(peer));
            if is_sliced && len > 0 && whole.gives.ranks.contains(&peer) {
                transfers.push(transfer(peer, true, result, len, 0..0));
            }
            if is_sliced && slice_len > 0 && whole.writes {
                transfers.push(transfer(peer, false, at(target, slice), slice_len, 0..0));
            }
            if is_relayed && taken > 0 {
                transfers.push(transfer(rank, true, cells.of(peer), taken, 0..0));
                transfers.push(transfer(rank, false, at(target, to), taken, 0..0));
            }
        }
        call(transfers, None)?;
    }
    Ok(())
}
