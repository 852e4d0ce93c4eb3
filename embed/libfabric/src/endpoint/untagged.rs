//! Untagged receives, and buffers that take many messages.
//!
//! Such a buffer has one receive posted at a time, for the room that it has left. Later untagged
//! receives wait here until it is full, so that they are used in order.

use std::collections::VecDeque;

use nearwire::{ErrorKind, Match};

use super::finish::{Ended, Op, Report};
use super::{Ep, is_final, space};
use crate::abi::*;
use crate::domain::Shared;
use crate::failure::{Failure, Result, code};
use crate::memory::{Pieces, Span};

#[derive(Debug)]
struct Waiting {
    /// Its flags have `FI_MULTI_RECV` if it takes many messages.
    report: Report,
    from: Match,
    room: Pieces,
}

#[derive(Debug)]
pub struct Untagged {
    waiting: VecDeque<Waiting>,
    /// Whether the first of those has a receive posted.
    posted: bool,
    /// Whether the caller has cancelled it since.
    cancelled: bool,
    /// A buffer with less room than this is full.
    pub min_room: usize,
}

impl Default for Untagged {
    fn default() -> Self {
        Self { waiting: VecDeque::new(), posted: false, cancelled: false, min_room: 16 << 10 }
    }
}

impl Ep {
    pub fn receive_untagged(
        &mut self,
        shared: &mut Shared,
        room: Pieces,
        address: u64,
        (context, flags): (usize, u64),
    ) -> Result {
        if flags & (FI_PEEK | FI_CLAIM | FI_DISCARD | FI_TRIGGER) != 0 {
            return Err(FI_EBADFLAGS);
        }
        if flags & FI_MULTI_RECV != 0 && room.spans().len() > 1 {
            return Err(FI_EINVAL);
        }
        let kept = (flags | self.rx.forced) & (FI_COMPLETION | FI_MULTI_RECV);
        let report = Report { context, flags: FI_RECV | FI_MSG | kept };
        let from = match self.source(shared, address) {
            Ok(from) => from.space(space::UNTAGGED),
            Err(failure) => return self.refuse(shared, report, failure),
        };
        self.untagged.waiting.push_back(Waiting { report, from, room });
        self.post_untagged(shared);
        Ok(())
    }

    /// Posts the receives whose turn has come.
    pub(super) fn post_untagged(&mut self, shared: &mut Shared) {
        while let Some(first) = self.untagged.waiting.front().filter(|_| !self.untagged.posted) {
            if first.report.flags & FI_MULTI_RECV != 0 {
                let (buffer, from) = (first.room.spans()[0].buffer(&self.endpoint).0, first.from);
                self.untagged.posted = true;
                self.start_receive(shared, buffer, from, Op::Multi);
            } else if let Some(Waiting { report, from, room }) = self.untagged.waiting.pop_front()
                && let Err(code) = self.receive_into(shared, room, from, report)
            {
                self.fail(shared, report.entry(), Failure::new(code, "there was no memory"), 0);
            }
        }
    }

    pub(super) fn received_multi(&mut self, shared: &mut Shared, ended: Ended) {
        self.untagged.posted = false;
        let cancelled = std::mem::take(&mut self.untagged.cancelled);
        let Some(first) = self.untagged.waiting.front_mut() else { return };
        let (mut report, room) = (first.report, first.room.spans()[0]);
        let left: Span = match &ended {
            Ok(status) => room.after(status.len()),
            // One sender's failure is no reason to give up the buffer.
            Err(error) if error.kind() == ErrorKind::PeerLost && !is_final(&ended) => room,
            Err(_) => Span::EMPTY,
        };
        if cancelled || left.len < self.untagged.min_room.max(1) {
            // The caller must hear that the buffer is its own again.
            report.flags |= FI_COMPLETION;
            self.untagged.waiting.pop_front();
        } else {
            report.flags &= !FI_MULTI_RECV;
            first.room = Pieces::One(left);
        }
        self.received(shared, report, room, ended);
    }

    /// Cancels a receive that waits here, after any message that is on its way into it.
    pub(super) fn cancel_untagged(&mut self, shared: &mut Shared, context: usize) -> Result<bool> {
        let at = self.untagged.waiting.iter().position(|it| it.report.context == context);
        let Some(at) = at else { return Ok(false) };
        let posted = self.ops.iter().find(|(_, op)| at == 0 && matches!(op, Op::Multi));
        if let Some((index, _)) = posted {
            // It may have ended already, with a message that must be reported first.
            self.endpoint.cancel_unmatched(index as u64).map_err(code)?;
            self.untagged.cancelled = true;
        } else if let Some(Waiting { report, .. }) = self.untagged.waiting.remove(at) {
            self.fail(shared, report.entry(), Failure::new(FI_ECANCELED, "it was cancelled"), 0);
            self.post_untagged(shared);
        }
        Ok(true)
    }
}
