//! Untagged receives, and buffers that take many messages.
//!
//! Such a buffer has one receive posted at a time, for the room that it has left. Later untagged
//! receives wait here until it is full, so that they are used in order.

use std::collections::VecDeque;

use nearwire::{ErrorKind, Match};

use super::report::{Ended, Report, is_final};
use crate::abi::*;
use crate::memory::{Pieces, Span};

#[derive(Debug)]
pub struct Waiting {
    /// Its flags have `FI_MULTI_RECV` if it takes many messages.
    pub report: Report,
    pub from: Match,
    pub room: Pieces,
}

/// A receive whose turn has come.
pub enum Post {
    Single(Waiting),
    /// Its end is for [`Untagged::fill`].
    Multi(Span, Match),
}

#[derive(Debug, Default)]
pub struct Untagged {
    waiting: VecDeque<Waiting>,
    /// Whether the first of those has a receive posted.
    posted: bool,
    /// Whether the caller has cancelled it since.
    cancelled: bool,
}

impl Untagged {
    pub fn push(&mut self, receive: Waiting) {
        self.waiting.push_back(receive);
    }

    pub fn next_to_post(&mut self) -> Option<Post> {
        let first = self.waiting.front().filter(|_| !self.posted)?;
        self.posted = first.report.flags & FI_MULTI_RECV != 0;
        match self.posted {
            true => Some(Post::Multi(first.room.span, first.from)),
            false => self.waiting.pop_front().map(Post::Single),
        }
    }

    /// Takes a message's room from the first buffer. Returns its report, and the room that it had.
    pub fn fill(&mut self, ended: &Ended, min_room: usize) -> Option<(Report, Span)> {
        self.posted = false;
        let cancelled = std::mem::take(&mut self.cancelled);
        let first = self.waiting.front_mut()?;
        let (mut report, room) = (first.report, first.room.span);
        let left: Span = match ended {
            Ok(status) => room.after(status.len()),
            // One sender's failure is no reason to give up the buffer.
            Err(error) if error.kind() == ErrorKind::PeerLost && !is_final(ended) => room,
            Err(_) => Span::EMPTY,
        };
        if cancelled || left.len < min_room.max(1) {
            // The caller must hear that the buffer is its own again.
            report.flags |= FI_COMPLETION;
            self.waiting.pop_front();
        } else {
            report.flags &= !FI_MULTI_RECV;
            first.room = Pieces::one(left);
        }
        Some((report, room))
    }

    /// Cancels the receive with this context, if it is here, and returns its report. One that is
    /// posted has none yet: it stays for any message that is on its way into it.
    pub fn cancel(&mut self, context: usize) -> Option<Option<Report>> {
        let at = self.waiting.iter().position(|it| it.report.context == context)?;
        if at == 0 && self.posted {
            self.cancelled = true;
            return Some(None);
        }
        Some(self.waiting.remove(at).map(|it| it.report))
    }
}
