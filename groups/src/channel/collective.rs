//! A collective as a channel's calls.
//!
//! Every rank sends to every other, if only an empty message, and each message has the collective's
//! signature for its label. So ranks that disagree always meet.

use std::ops::Range;

use nearwire::Result;
use nearwire::extension::{Bytes, end_of};
use nearwire_layout::{Cursor, End, Form, Shape};

use super::area::{GRAIN, PLAN_WORDS};
use super::planning::{Reduction, Transfer};
use crate::board::COLLECTIVE_LEN_BITS;
use crate::collective::flow::{Flow, piece_of};
use crate::collective::{Client, Pattern};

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

/// No label has these two lengths, since a rank's own bytes need no message.
fn check_own(flow: &Flow<'_>) -> Result<()> {
    let lens = [&flow.gives, &flow.takes].map(|side| side.of(flow.rank).len() as u64);
    if lens[0] != lens[1] {
        let [given, taken] = lens.map(Bytes);
        return Err(crate::invalid(format!("it gives {given} to itself, but expects {taken}")));
    }
    Ok(())
}

fn is_list((_, cursor): End) -> bool {
    cursor.shape().is_some_and(|shape| matches!(shape.form, Form::Pieces(_)))
}

/// Whether it is within a channel's limits. Each message of a list has all its pieces in the plan.
pub fn fits(flow: &Flow<'_>) -> bool {
    [&flow.source, &flow.target].into_iter().all(|buffer| {
        let pieces = match end_of(buffer, false).as_ref().ok().and_then(|end| end.1.shape()) {
            Some(Shape { form: Form::Pieces(pieces), .. }) => pieces.len(),
            _ => 0,
        };
        buffer.len() >> COLLECTIVE_LEN_BITS == 0 && 8 * pieces * (flow.size + 1) <= PLAN_WORDS
    })
}

/// A rank's message to itself.
fn copy(rank: usize, to: End, from: End, len: u64) -> [Transfer; 2] {
    [(2 * rank + 1, from), (2 * rank, to)].map(|(route, end)| Transfer {
        route,
        end,
        len,
        label: len,
    })
}

/// The same as [`calls`] for a deputy, which does all ranks' parts with messages to itself.
pub fn calls_for(
    flow: &Flow<'_>,
    clients: &[Client],
    cells: Cells,
    transfers: &mut Vec<Transfer>,
    mut call: impl FnMut(&mut [Transfer], Option<Reduction>) -> Result<()>,
) -> Result<()> {
    let rank = flow.rank;
    let at = |(address, cursor): End, offset: u64| cursor.after(address, offset);
    let add = |transfers: &mut Vec<_>, to: End, from: End, len: u64| {
        transfers.extend(copy(rank, to, from, len).into_iter().filter(|_| len > 0 && to != from));
    };
    transfers.clear();
    let Some((op, element)) = flow.reduction else {
        for (giver, taker) in
            (0..flow.size).flat_map(|giver| (0..flow.size).map(move |taker| (giver, taker)))
        {
            let ((from, given), (to, taken)) =
                (clients[giver].gives(taker), clients[taker].takes(giver));
            add(transfers, to, from, given.min(taken));
        }
        return call(transfers, None);
    };
    let (taker, total) = (flow.gives.ranks.start, flow.source.len() as u64);
    for done in (0..total).step_by(cells.bytes) {
        let len = (total - done).min(cells.bytes as u64);
        // Only a corrupt peer's ranges could be shorter.
        let part = |(end, of): (End, u64)| (at(end, done), of.saturating_sub(done).min(len));
        for giver in (0..flow.size).filter(|giver| *giver != rank) {
            let (from, len) = part(clients[giver].gives(taker));
            add(transfers, cells.of(giver), from, len);
        }
        let own = Some((rank, part(clients[rank].gives(taker)).0));
        let result = if flow.writes { part(clients[rank].takes(0)).0 } else { cells.of(rank) };
        let (cells, cell_bytes, terms) = (cells.start, cells.bytes as u64, flow.size);
        call(
            transfers,
            Some(Reduction {
                op,
                element,
                cells,
                cell_bytes,
                terms,
                own,
                result,
                len,
                may_join: true,
            }),
        )?;
        transfers.clear();
        clients
            .iter()
            .map(|client| part(client.takes(0)))
            .for_each(|(to, len)| add(transfers, to, result, len));
        call(transfers, None)?;
        transfers.clear();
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
    let (rank, is_sliced) = (whole.rank, whole.is_sliced_from(SLICED_FROM));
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
    let signature = flow.signature.shortened().0;
    let transfer = |peer: usize, is_send: bool, end: End, len: usize, of: Range<usize>| {
        let of = if is_sliced { whole.source.len() } else { of.len() };
        let label = signature << COLLECTIVE_LEN_BITS | of as u64;
        Transfer { route: 2 * peer + usize::from(is_send), end, len: len as u64, label }
    };
    let others = || (0..flow.size).filter(|peer| *peer != rank);
    for done in (0..flow.gives.longest().max(flow.takes.longest()).max(1)).step_by(piece) {
        let gives = |peer| piece_of(flow.gives.of(peer), done, piece);
        let takes = |peer| piece_of(flow.takes.of(peer), done, piece);
        let (own, result) = (at(source, gives(rank).0), at(target, takes(rank).0));
        // Blocks reduce side by side, so none may write what another is still to read.
        let has_own_cell = reduces && (overlaps && own != result || is_list(source));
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
        let is_direct = whole.writes && !is_list(target);
        let result = if is_direct { at(target, start) } else { cells.of(rank) };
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
        if reduction.is_some() && whole.writes && !is_direct {
            transfers.extend(copy(rank, at(target, start), result, len as u64));
        }
        for peer in others() {
            let ((slice, slice_len), (to, taken)) = (gives(peer), takes(peer));
            if is_sliced && len > 0 && whole.gives.ranks.contains(&peer) {
                transfers.push(transfer(peer, true, result, len, 0..0));
            }
            if is_sliced && slice_len > 0 && whole.writes {
                transfers.push(transfer(peer, false, at(target, slice), slice_len, 0..0));
            }
            if is_relayed && taken > 0 {
                transfers.extend(copy(rank, at(target, to), cells.of(peer), taken as u64));
            }
        }
        call(transfers, None)?;
    }
    Ok(())
}
