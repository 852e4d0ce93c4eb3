//! A long collective whose buffers are all in the shared heap. Each rank reads the others' bytes
//! where they lie, and writes only its own target.
//!
//! The rounds carry no data. In the first the ranks say where their buffers are, in the second that
//! they have mapped the others', and in the last that they have read them. An allreduce has one more,
//! for its slices. A rank reads under a *claim*, which one whose call fails waits for. So nobody
//! touches a buffer after its call.
#![allow(unsafe_code, reason = "reads other ranks' buffers through mappings of their heaps")]

use std::ops::Range;
use std::task::Poll;

use nearwire::extension::copy;
use nearwire::{Result, Rung};
use nearwire_layout::{Cursor, End};
use nearwire_shm::Memory;
use nearwire_shm::linux::heap::{FarSegment, segment_of};

use super::flow::Flow;
use super::reducing::Reducer;
use super::session::flag;
use super::{Pattern, Session, Venue};
use crate::invalid;

/// Below this, the saved copy is worth less than the further rounds, and than the cache lines that
/// a caller must win back from its readers.
const LEAST: usize = 512 << 10;
/// The bytes that are read under one claim.
const PIECE: usize = 256 << 10;
/// A reduction reads whole vectors of this length.
const VECTOR: usize = 16;

/// A segment of a rank's heap, and an address of that rank's in it.
type Spot = [u64; 2];

/// An offer has the spot of the target, and then that of what it gives to each rank.
fn offer_len(size: usize) -> usize {
    (1 + size) * size_of::<Spot>()
}

/// `None` for a call that goes through the rounds.
fn offer(venue: &Venue, flow: &Flow<'_>, [source, target]: [End; 2]) -> Option<Vec<Spot>> {
    // The root alone would do all the work of a reduce.
    let suits = flow.gives.longest().max(flow.takes.longest()) >= LEAST
        && flow.size > 1
        && (flow.pattern != Pattern::Reduce || flow.size == 2)
        && venue.origin.allows(Rung::SharedHeap);
    let segment = |(address, cursor): End, len: usize| match len {
        0 => Some(0),
        _ if !cursor.is_contiguous() => None,
        _ => segment_of(address, len as u64).map(u64::from),
    };
    let giving = suits.then(|| segment(source, flow.source.len()))??;
    let own = [segment(target, flow.target.len()).filter(|_| !flow.is_tangled())?, target.0];
    let given = (0..flow.size).map(|taker| [giving, source.0 + flow.gives.of(taker).start as u64]);
    Some([own].into_iter().chain(given).collect())
}

/// Breaks the group and waits for the readers, unless it is forgotten.
struct Lent<'a>(&'a Venue);

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        // Every error has broken it already.
        self.0.give_up(invalid("it has panicked in a collective"));
        self.0.outwait_claims();
    }
}

/// The segments of the others' heaps that a group has mapped, by rank.
#[derive(Debug, Default)]
pub struct Heaps(Vec<Vec<(u8, FarSegment)>>);

impl Heaps {
    /// False if the call has to go through the rounds, and nothing has been written.
    ///
    /// # Safety
    /// The ends must be host memory with the lengths of the flow's buffers, which only this call uses.
    pub unsafe fn run(
        &mut self,
        session: &mut Session<'_, '_>,
        whole: &Flow<'_>,
        ends: [End; 2],
    ) -> Result<bool> {
        let (venue, rank, [(source, _), (target, _)]) = (session.venue, whole.rank, ends);
        let Some(offer) = offer(venue, whole, ends) else { return Ok(false) };
        session.outgoing(offer_len(whole.size))?.write(0, bytemuck::cast_slice(&offer));
        session.meet([whole.signature.0 | flag::IN_HEAP, whole.balance(), 0])?;
        if session.verdict(|| Some(whole.clone()))?.all & flag::IN_HEAP == 0 {
            return Ok(false);
        }

        // Each rank reduces one slice of an allreduce, and then reads the others' from their targets.
        let is_sliced = whole.pattern == Pattern::Allreduce;
        let flow = &if is_sliced { whole.sliced() } else { whole.clone() };
        let skipped = if is_sliced { flow.takes.of(rank).start } else { 0 };
        let givers = flow.takes.ranks.clone().filter(|_| flow.writes);
        let terms = givers.map(|giver| match giver == rank {
            true => Some(source + flow.gives.of(rank).start as u64),
            false => self.locate(session, (giver, 1 + rank), skipped, flow.takes.of(giver).len()),
        });
        let terms: Option<Vec<_>> = terms.collect();
        let slices = (0..flow.size).filter(|giver| is_sliced && *giver != rank).map(|giver| {
            let slice = flow.gives.of(giver);
            Some((self.locate(session, (giver, 0), slice.start, slice.len())?, slice))
        });
        let found = terms.zip(slices.collect::<Option<Vec<_>>>());
        venue.check()?;

        let lent = Lent(venue);
        session.meet([0, found.is_some().into(), 0])?;
        let all_have = (0..flow.size).all(|it| session.seat.rounds.header(it)[1] != 0);
        let Some((terms, slices)) = found.filter(|_| all_have) else {
            std::mem::forget(lent);
            return Ok(false);
        };
        let fetch = |from: u64, range: Range<usize>| {
            let to = target + range.start as u64;
            in_pieces(venue, if to == from { 0 } else { range.len() }, |at, len| {
                // SAFETY: the range lies within the target, and `locate` has found as many bytes.
                unsafe { copy([to + at, from + at].map(|it| (it, Cursor::CONTIGUOUS)), len as u64) }
            })
        };
        if let Some(reducer) = flow.reduction.filter(|_| !terms.is_empty()).map(Reducer::new) {
            let (range, mut piece) = (flow.takes.of(0), terms.clone());
            in_pieces(venue, range.len(), |at, len| {
                piece.iter_mut().zip(&terms).for_each(|(piece, term)| *piece = term + at);
                // SAFETY: the same, with room up to a whole vector in each of the others' terms.
                unsafe { reducer.run(target + range.start as u64 + at, &mut piece, rank, len) }
            })?;
        } else {
            let mut parts = terms.into_iter().zip(flow.takes.ranks.clone());
            parts.try_for_each(|(from, giver)| fetch(from, flow.takes.of(giver)))?;
        }
        if is_sliced {
            session.meet([0; 3])?;
            slices.into_iter().try_for_each(|(from, slice)| fetch(from, slice))?;
        }
        session.meet([0; 3])?;
        std::mem::forget(lent);
        Ok(true)
    }

    /// Where this process has `len` bytes from `offset` on at a spot of a rank's offer, if it can map them.
    fn locate(
        &mut self,
        session: &mut Session<'_, '_>,
        (rank, spot): (usize, usize),
        offset: usize,
        len: usize,
    ) -> Option<u64> {
        if len == 0 {
            return Some(0);
        }
        let (venue, mut found) = (session.venue, Spot::default());
        let offer = session.seat.rounds.incoming(rank, offer_len(venue.board.size));
        offer.read(spot * size_of::<Spot>(), bytemuck::bytes_of_mut(&mut found));
        let (segment, address) =
            (u8::try_from(found[0]).ok()?, found[1].checked_add(offset as u64)?);
        self.0.resize_with(venue.board.size, Vec::new);
        let mapped = &mut self.0[rank];
        if !mapped.iter().any(|it| it.0 == segment) {
            let open = || match venue.contacts[rank].open_heap(segment) {
                Poll::Ready(Ok(opened)) => Some(Some(opened)),
                Poll::Ready(Err(why)) => {
                    tracing::debug!("a collective cannot map the heap of rank {rank}: {why}");
                    Some(None)
                }
                Poll::Pending => venue.check().err().map(|_| None),
            };
            let opened = session.member.until(open).map_err(|why| venue.give_up(why));
            mapped.push((segment, opened.ok()??));
        }
        mapped
            .iter()
            .find(|it| it.0 == segment)?
            .1
            .locate(address, len.next_multiple_of(VECTOR) as u64)
    }
}

/// Does the work on `len` bytes of the others' buffers, given each piece's offset and length.
fn in_pieces(venue: &Venue, len: usize, mut work: impl FnMut(u64, usize)) -> Result<()> {
    (0..len).step_by(PIECE).try_for_each(|at| {
        venue.claiming(|| {
            work(at as u64, PIECE.min(len - at));
            Ok(())
        })
    })
}
