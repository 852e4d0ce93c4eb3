//! Programs repeat their collectives, and working out a short one costs more than its one round. So a
//! group remembers what its last ones came to.
#![allow(unsafe_code, reason = "copies between the caller's buffers and shared memory")]

use std::ops::Range;

use nearwire::Result;
use nearwire::extension::copy;
use nearwire_layout::Cursor;

use super::flow::Flow;
use super::host::Shape;
use super::reducing::Reducer;
use super::rounds::Header;
use super::session::{Verdict, flag};
use super::signature::Signature;
use super::{Collective, Session};

/// A power of two.
const KEPT: usize = 32;

/// All that the flow of a call without parts depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Key {
    signature: Signature,
    source: Option<usize>,
    target: usize,
}

impl Key {
    #[inline(always)]
    fn of(call: &Collective<'_>, size: usize) -> Option<Self> {
        let is_plain = call.parts.is_none()
            && call.source_parts.is_none()
            && call.refusal.is_none()
            && call.root < size
            && (call.op.is_some() || !call.pattern.reduces());
        let (source, target) = (call.source.as_ref().map(|it| it.len()), call.target.len());
        is_plain.then(|| Self { signature: Signature::of(call), source, target })
    }

    #[inline(always)]
    fn slot(self) -> usize {
        let mixed = self.signature.0.wrapping_add((self.target as u64) << Signature::CODES);
        (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - KEPT.ilog2())) as usize
    }
}

/// What the host's algorithm does for a flow of one round on contiguous buffers.
#[derive(Debug)]
pub struct Recipe {
    key: Key,
    header: Header,
    shape: Shape,
    /// The bytes of its round's buffer.
    outgoing: usize,
    /// Each offset in that, and the range of the source that goes there.
    gives: Vec<(usize, Range<usize>)>,
    /// Each giver, and its range of the target.
    takes: Vec<(usize, Range<usize>)>,
    /// Where its own bytes start in the source.
    own: usize,
    reducer: Option<Reducer>,
    terms: Vec<u64>,
}

#[derive(Debug, Default)]
pub struct Recipes(Box<[Option<Recipe>; KEPT]>);

impl Recipes {
    #[inline(always)]
    pub fn find(&mut self, call: &Collective<'_>, size: usize) -> Option<&mut Recipe> {
        let key = Key::of(call, size)?;
        self.0[key.slot()].as_mut().filter(|recipe| recipe.key == key)
    }

    /// Remembers a call, if it is of that kind.
    pub fn learn(&mut self, call: &Collective<'_>, flow: &Flow<'_>, is_crowded: bool) {
        let (shape, longest) = (Shape::of(flow, is_crowded), flow.gives.longest());
        let is_one_round = !shape.is_sliced && longest.max(flow.takes.longest()) <= shape.piece;
        let Some(key) = Key::of(call, flow.size).filter(|_| is_one_round) else { return };
        let (slot, stride) = (&mut self.0[key.slot()], shape.stride(longest));
        let (mut gives, mut takes, terms) =
            slot.take().map(|old| (old.gives, old.takes, old.terms)).unwrap_or_default();
        let takers = flow.gives.ranks.clone().filter(|taker| *taker != flow.rank).take(shape.cells);
        gives.splice(.., takers.map(|taker| (shape.cell(taker) * stride, flow.gives.of(taker))));
        let givers = flow.takes.ranks.clone().filter(|_| flow.writes);
        takes.splice(.., givers.map(|it| (it, flow.takes.of(it))).filter(|it| !it.1.is_empty()));
        *slot = Some(Recipe {
            key,
            header: [flow.signature.0, flow.balance(), longest as u64],
            shape,
            outgoing: stride * shape.cells,
            gives,
            takes,
            own: flow.gives.of(flow.rank).start,
            reducer: flow.reduction.map(Reducer::new),
            terms,
        });
    }
}

impl Recipe {
    /// # Safety
    /// It must have been found for this call, whose buffers must be contiguous host memory that
    /// nobody else touches.
    #[inline(always)]
    pub unsafe fn run(
        &mut self,
        session: &mut Session<'_, '_>,
        call: &Collective<'_>,
    ) -> Result<()> {
        let (rank, size) = (session.venue.board.rank, session.venue.board.size);
        let target = call.target.as_ptr() as u64;
        let source = call.source.as_ref().map_or(target, |it| it.as_ptr() as u64);
        // SAFETY: as in the host's algorithm, since the ranges are those of an equal flow.
        let copy = |to: u64, from: u64, len: usize| unsafe {
            copy([to, from].map(|it| (it, Cursor::CONTIGUOUS)), len as u64)
        };
        let longest = loop {
            let outgoing = session.outgoing(self.outgoing)?.as_ptr() as u64;
            for (offset, range) in &self.gives {
                copy(
                    outgoing + *offset as u64,
                    source + range.start as u64,
                    range.end - range.start,
                );
            }
            session.meet(self.header)?;
            let Verdict { any, longest, .. } =
                session.verdict(|| Flow::new(call, rank, size).ok())?;
            if any & flag::WITHHELD == 0 {
                break longest;
            }
        };
        let (own, shape) = (source + self.own as u64, self.shape);
        let from = |giver| if giver == rank { own } else { shape.incoming(session, giver, rank) };
        match (self.reducer, self.takes.first()) {
            (Some(reducer), Some((_, range))) => {
                self.terms.clear();
                self.terms.extend(self.takes.iter().map(|(giver, _)| from(*giver)));
                // SAFETY: the same.
                unsafe {
                    reducer.run(target + range.start as u64, &mut self.terms, rank, range.len())
                };
            }
            _ => {
                for (giver, range) in &self.takes {
                    let (to, from) = (target + range.start as u64, from(*giver));
                    if to != from {
                        copy(to, from, range.end - range.start);
                    }
                }
            }
        }
        // In a gather or a scatter, others may have more.
        let mut done = shape.piece;
        while done < longest {
            session.meet(self.header)?;
            done += shape.piece;
        }
        Ok(())
    }
}
