//! Any collective on host memory: its bytes pass through the group's rounds, a piece at a time.
#![allow(unsafe_code, reason = "copies between the caller's buffers and shared memory")]

use nearwire::Result;
use nearwire_layout::{Cursor, End};

use super::flow::{Flow, LINE, piece_of};
use super::heap::Heaps;
use super::recipes::Recipes;
use super::reducing::Reducer;
use super::rounds::INLINE;
use super::session::{Verdict, flag};
use super::{Pattern, Session};

/// The bytes of each of a rank's two buffers.
pub const BUFFER: usize = 896 << 10;
/// What a round carries for each peer, so that it stays in the caches. Where ranks share cores a
/// round costs far more, and takes all that fits.
const PIECE: usize = 32 << 10;
const CROWDED_PIECE: usize = 256 << 10;
/// Once a rank would read so much of the others, each reduces one slice.
const SLICED_FROM: usize = 32 << 10;
const CROWDED_SLICED_FROM: usize = 128 << 10;

/// What a group keeps for it between calls.
#[derive(Debug, Default)]
pub struct Workspace {
    terms: Vec<u64>,
    /// Stands in for a buffer that has a layout, in a reduction.
    relay: Vec<u8>,
    pub recipes: Recipes,
    pub heaps: Heaps,
}

/// # Safety
/// Both ends must be host memory, and nobody else may write the first one's bytes.
#[inline(always)]
unsafe fn copy(ends: [End; 2], len: usize) {
    // SAFETY: the same promise.
    unsafe { nearwire::extension::copy(ends, len as u64) }
}

fn flat(address: u64) -> End {
    (address, Cursor::CONTIGUOUS)
}

#[inline(always)]
fn at((address, cursor): End, offset: usize) -> End {
    cursor.after(address, offset as u64)
}

/// How the rounds of one call are cut up. Ranks that agree in the call agree in this.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub piece: usize,
    /// One for each rank, or one for all.
    pub cells: usize,
    pub is_sliced: bool,
}

impl Shape {
    #[inline(always)]
    pub fn of(flow: &Flow<'_>, is_crowded: bool) -> Self {
        let is_sliced =
            flow.is_sliced_from(if is_crowded { CROWDED_SLICED_FROM } else { SLICED_FROM });
        let (mut piece, mut cells) = (if is_crowded { CROWDED_PIECE } else { PIECE }, 1);
        if flow.is_pairwise || is_sliced {
            (piece, cells) = (piece.min(BUFFER / flow.size / LINE * LINE), flow.size);
        } else if flow.pattern == Pattern::Broadcast && !is_crowded {
            // The root writes one piece while the others read the last.
            piece = (flow.target.len() / 4).next_multiple_of(LINE).clamp(4 << 10, PIECE);
        }
        Self { piece, cells, is_sliced }
    }

    /// The bytes of each cell of a rank whose longest range has so many.
    #[inline(always)]
    pub fn stride(self, longest: usize) -> usize {
        let len = longest.min(self.piece);
        if len * self.cells <= INLINE { len } else { len.next_multiple_of(LINE) }
    }

    #[inline(always)]
    pub fn cell(self, rank: usize) -> usize {
        if self.cells == 1 { 0 } else { rank }
    }

    /// Where a rank has put this round's bytes for another.
    #[inline(always)]
    pub fn incoming(self, session: &Session<'_, '_>, giver: usize, taker: usize) -> u64 {
        let stride = self.stride(session.seat.rounds.header(giver)[2] as usize);
        session.seat.rounds.incoming(giver, stride * self.cells).as_ptr() as u64
            + (self.cell(taker) * stride) as u64
    }
}

/// Runs a flow whose source and target are at these ends.
///
/// # Safety
/// The ends must be host memory with the lengths of the flow's buffers, which nobody else touches.
pub unsafe fn run(
    session: &mut Session<'_, '_>,
    workspace: &mut Workspace,
    whole: &Flow<'_>,
    ends: [End; 2],
) -> Result<()> {
    let ([source, target], shape) = (ends, Shape::of(whole, session.venue.is_crowded));
    let (rank, size, is_sliced) = (whole.rank, whole.size, shape.is_sliced);
    let sliced;
    let flow = if is_sliced {
        sliced = whole.sliced();
        &sliced
    } else {
        whole
    };
    let (piece, longest) = (shape.piece, flow.gives.longest());
    let (stride, header) =
        (shape.stride(longest), [flow.signature.0, whole.balance(), longest as u64]);
    let has_takers = flow.gives.ranks.clone().any(|taker| taker != rank);
    let (mut done, mut end) = (0, 1);
    // SAFETY: the flow's ranges lie within the ends. A cell is a piece long at most, so whatever a
    // header says, it lies within the group's memory, which has room after its last.
    unsafe {
        while done < end {
            let outgoing = session.outgoing(stride * shape.cells)?.as_ptr() as u64;
            if flow.is_pairwise {
                for taker in flow.gives.ranks.clone().filter(|taker| *taker != rank) {
                    let (start, len) = piece_of(flow.gives.of(taker), done, piece);
                    copy([flat(outgoing + (taker * stride) as u64), at(source, start)], len);
                }
            } else if has_takers {
                let (start, len) = piece_of(flow.gives.of(flow.gives.ranks.start), done, piece);
                copy([flat(outgoing), at(source, start)], len);
            }
            session.meet(header)?;
            if done == 0 {
                let Verdict { any, longest, .. } = session.verdict(|| Some(whole.clone()))?;
                if any & flag::WITHHELD != 0 {
                    continue;
                }
                // A slice's result goes out in the round after its terms have come.
                end = longest + if is_sliced { piece } else { 0 };
            }
            if is_sliced && done > 0 && whole.writes {
                for giver in (0..size).filter(|giver| *giver != rank) {
                    let (start, len) = piece_of(flow.gives.of(giver), done - piece, piece);
                    copy([at(target, start), flat(shape.incoming(session, giver, giver))], len);
                }
            }
            let own = at(source, piece_of(flow.gives.of(rank), done, piece).0);
            let Some(reduction) = flow.reduction else {
                for giver in flow.takes.ranks.clone() {
                    let (start, len) = piece_of(flow.takes.of(giver), done, piece);
                    let from = if giver == rank {
                        own
                    } else {
                        flat(shape.incoming(session, giver, rank))
                    };
                    if at(target, start) != from {
                        copy([at(target, start), from], len);
                    }
                }
                done += piece;
                continue;
            };
            let (start, len) = piece_of(flow.takes.of(0), done, piece);
            done += piece;
            if len == 0 {
                continue;
            }
            let Workspace { terms, relay, .. } = workspace;
            let is_direct = whole.writes && target.1.is_contiguous();
            if !(source.1.is_contiguous() && is_direct) && relay.len() < len {
                relay.resize(len, 0);
            }
            let relay = flat(relay.as_mut_ptr() as u64);
            terms.clear();
            terms.extend(flow.takes.ranks.clone().map(|giver| match giver == rank {
                true if own.1.is_contiguous() => own.0,
                true => {
                    copy([relay, own], len);
                    relay.0
                }
                false => shape.incoming(session, giver, rank),
            }));
            let result = if is_direct { at(target, start) } else { relay };
            Reducer::new(reduction).run(result.0, terms, rank, len);
            if whole.writes && !is_direct {
                copy([at(target, start), result], len);
            }
            // A copy wins lines back from their readers far sooner than a reduction's stores would.
            if is_sliced {
                let outgoing = session.outgoing(stride * size)?.as_ptr() as u64;
                copy([flat(outgoing + (rank * stride) as u64), result], len);
            }
        }
    }
    Ok(())
}
