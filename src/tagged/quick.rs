//! The quick way for eager messages that meet a blocking receive or one of the oldest posted ones.
//!
//! It takes only what needs no decision, and leaves the rest to [`Engine::take_record`].
//!
//! A long eager message is preceded by *previews*: records that show the start of its body while
//! the sender still writes the rest, so that the two copies overlap. They are only hints. The
//! message itself is whole in its own record, so nothing is lost if a receive ends between them.
#![allow(unsafe_code, reason = "writes the caller's buffer")]

use std::ops::ControlFlow;

use nearwire_shm::{Mapped, Memory, Record};

use super::calls::Calls;
use super::completions::Completion;
use super::engine::Engine;
use super::envelope::{Envelope, Filter, Match, Status};
use super::kind;
use super::op::{Fate, Held, State};
use super::receive::target;
use super::send::eager_verdict;
use crate::link::wire::{self, Checked};
use crate::link::{Progress, lane_of};
use crate::{RawBuffer, Result};

/// Copies what fits of a body into a buffer, but for the bytes that previews have put there.
/// Returns the bytes that the buffer then has.
///
/// # Safety
/// The buffer must be host memory that a caller has given us to write.
#[inline(always)]
pub(super) unsafe fn land(body: &Mapped, (address, room): (u64, usize), previewed: usize) -> usize {
    let end = body.len().min(room);
    let start = previewed.min(end);
    // SAFETY: the caller's promise, for part of the buffer.
    body.read(start, unsafe { target(address + start as u64, end - start) });
    end
}

impl Engine {
    /// A blocking receive that tries the quick way first.
    #[inline(always)]
    pub fn receive_soon(&mut self, raw: &RawBuffer, wanted: &Match) -> Result<Status> {
        match self.receive_now(raw, wanted) {
            Some(status) => Ok(status),
            None => self.receive(raw, wanted),
        }
    }

    /// Receives an eager message that is already there, or comes within a moment, with no
    /// operation to keep.
    #[inline(always)]
    pub fn receive_now(&mut self, raw: &RawBuffer, wanted: &Match) -> Option<Status> {
        if !(raw.is_plain()
            && self.posted.is_empty()
            && self.unexpected.is_empty()
            && wanted.claim.is_none()
            && !self.orphans.has_any())
        {
            return None;
        }
        let (buffer, filter, mut previewed) = ((raw.address, raw.len), &wanted.filter, 0);
        let mut lane = filter.source().map_or(self.last_lane, lane_of);
        loop {
            let mut status = None;
            self.core.records.take_quickly(
                lane,
                kind::EAGER,
                1,
                &mut self.core.env.counters,
                #[inline(always)]
                |peer, envelope: Envelope, body, staged| {
                    if body.len() <= buffer.1 && filter.takes(peer, envelope.space, envelope.tag) {
                        // SAFETY: it is plain host memory.
                        let len =
                            unsafe { land(&body, buffer, if staged { previewed } else { 0 }) };
                        status =
                            Some(Status::new(peer, &envelope, len, eager_verdict(staged, len)));
                    }
                    status.is_some()
                },
            );
            if status.is_some() {
                return status;
            }
            (lane, previewed) =
                self.await_record(buffer, *filter, (lane, previewed)).continue_value()?;
        }
    }

    /// Takes a turn, and spins if that finds nothing. It goes on, with a lane and the bytes
    /// previewed, when that lane may hold the message.
    #[inline(never)]
    fn await_record(
        &mut self,
        buffer: (u64, usize),
        filter: Filter,
        (lane, previewed): (usize, usize),
    ) -> ControlFlow<(), (usize, usize)> {
        let record = match self.core.poll() {
            Progress::Record(record) => record,
            Progress::Idle
                if self.blocked.is_empty() && !self.core.has_chores() && self.core.spin() =>
            {
                return ControlFlow::Continue((lane, previewed));
            }
            Progress::Idle | Progress::Moved => return ControlFlow::Break(()),
        };
        let peer = self.core.peers[record.lane].id;
        let is_ours =
            wire::head::<Envelope>(&record).is_ok_and(|it| filter.takes(peer, it.space, it.tag));
        if is_ours
            && record.kind == kind::EAGER
            && record.body.len() <= buffer.1
            && self.core.records.is_in_lane()
        {
            self.last_lane = record.lane;
            return ControlFlow::Continue((record.lane, previewed));
        }
        if is_ours && record.kind == kind::PREVIEW {
            // SAFETY: it is plain host memory.
            let land = |_| unsafe { land(&record.body, buffer, previewed) };
            let previewed = filter.source().filter(|_| self.may_preview()).map_or(0, land);
            self.core.records.release(&record);
            return ControlFlow::Continue((lane, previewed));
        }
        self.take_record(&record);
        ControlFlow::Break(())
    }

    /// Gives a lane's next messages to the posted receives, and returns whether there were any.
    #[inline(always)]
    pub fn match_quickly(&mut self, lane: usize) -> bool {
        let Self { core, ops, posted, completions, .. } = self;
        core.records.take_quickly(
            lane,
            kind::EAGER,
            u32::MAX,
            &mut core.env.counters,
            #[inline(always)]
            |peer, envelope: Envelope, body, staged| {
                let takes =
                    |index: usize| ops[index].filter.takes(peer, envelope.space, envelope.tag);
                let Some(index) = posted.find_in_front(takes) else { return false };
                let op = &mut ops[index];
                let State::Posted(Held::Host { address, len }) = op.state else { return false };
                if body.len() > len {
                    return false;
                }
                // SAFETY: it is plain host memory.
                let len = unsafe {
                    land(&body, (address, len), if staged { op.previewed as usize } else { 0 })
                };
                let result = Ok(Status::new(peer, &envelope, len, eager_verdict(staged, len)));
                if let Fate::Submitted(context) = op.fate {
                    completions.ready.push_back(Completion { context, result });
                    ops.vacate_plain(index);
                } else {
                    // A posted receive is never parked, and a host buffer's state owns nothing.
                    std::mem::forget(std::mem::replace(&mut op.state, State::Done(result)));
                }
                posted.remove(index);
                true
            },
        )
    }

    /// Whether no earlier message can be given back, and get to a previewed receive first.
    fn may_preview(&self) -> bool {
        self.core.transfers.is_empty()
            && self.core.env.reports.is_empty()
            && !self.unexpected.has_claims()
            && !self.may_take_back()
    }

    /// A receive from any source gets no previews, since another's message might match it first.
    pub fn on_preview(&mut self, record: &Record<Mapped>) -> Checked {
        let (envelope, peer): (Envelope, _) =
            (wire::head(record)?, self.core.peers[record.lane].id);
        if self.may_preview()
            && let Some(index) = self.find_posted(peer, envelope.space, envelope.tag)
            && let op = &mut self.ops[index]
            && let (State::Posted(Held::Host { address, len }), Some(_)) =
                (&op.state, op.filter.source())
        {
            // SAFETY: it is plain host memory.
            op.previewed =
                unsafe { land(&record.body, (*address, *len), op.previewed as usize) } as u32;
        }
        Ok(())
    }
}
