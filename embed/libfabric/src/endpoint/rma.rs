//! Reads and writes.
//!
//! Each is a request that the target answers, when it next makes progress, with an ordinary send
//! or receive on its registered memory. So the bytes take the ladder, like any message's.

use std::ffi::c_int;

use bytemuck::{Pod, Zeroable, bytes_of};
use nearwire::{Match, RawBuffer, Status, To, from, to};

use super::report::{Ended, is_final};
use crate::abi::*;
use crate::failure::{Result, code};
use crate::memory::{Regions, Scratch, Span};
use crate::queue::Entry;
use crate::space;

/// The size that is reported for each direction. Only writes are held to it.
pub const QUEUE_SIZE: usize = 4096;

/// The far end of a read or a write.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    pub address: u64,
    pub at: u64,
    pub key: u64,
    /// What a write leaves in the target's queue of receives.
    pub data: Option<u64>,
}

/// The body of a request.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
struct Wanted {
    key: u64,
    at: u64,
    len: u64,
    /// `FI_REMOTE_READ` or `FI_REMOTE_WRITE`, and perhaps `FI_REMOTE_CQ_DATA`.
    flags: u64,
}

/// A peer's request.
#[derive(Debug)]
pub struct Request {
    wanted: Wanted,
    /// Its peer, its name and its data.
    status: Status,
    /// Its bytes, or why it is refused.
    span: Result<Span>,
}

/// The next step in serving a request.
pub enum Answer {
    Receive(Span, Match),
    Send(Span, To),
    /// The last, which has no bytes.
    Reply(To),
}

impl Request {
    pub fn is_write(&self) -> bool {
        self.wanted.flags & FI_REMOTE_WRITE != 0
    }

    pub fn peer(&self) -> usize {
        self.status.peer()
    }

    pub fn uses(&self, key: u64) -> bool {
        self.wanted.key == key && self.span.is_ok()
    }

    pub fn answer(&self) -> Answer {
        match self.span {
            // The bytes of a write that is refused are received into nothing.
            span if self.is_write() => {
                let from = from(self.peer()).space(space::WRITTEN).tag(self.status.tag());
                Answer::Receive(span.unwrap_or(Span::EMPTY), from)
            }
            Ok(span) => Answer::Send(span, self.reply(0)),
            Err(refusal) => Answer::Reply(self.reply(refusal)),
        }
    }

    /// What follows the send or receive of its bytes, and the entry that a write's data makes.
    pub fn served(&mut self, ended: Ended) -> Option<(Answer, Option<Entry>)> {
        let Wanted { len, flags, .. } = self.wanted;
        match self.span.and_then(|_| ended.map_err(code)) {
            // A cancelled receive leaves its message, for which the writer is waiting.
            Err(FI_ECANCELED) if self.span.is_ok() => {
                self.span = Err(FI_ECANCELED);
                Some((self.answer(), None))
            }
            Err(code) => Some((Answer::Reply(self.reply(code)), None)),
            Ok(_) if !self.is_write() => None,
            Ok(_) => {
                let has_data = flags & FI_REMOTE_CQ_DATA != 0;
                let flags = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA | FI_COMPLETION;
                let (len, data) = (len as usize, self.status.data().into());
                let entry = Entry { flags, len, data, ..Entry::default() };
                Some((Answer::Reply(self.reply(0)), has_data.then_some(entry)))
            }
        }
    }

    fn reply(&self, code: c_int) -> To {
        to(self.peer()).space(space::REPLY).tag(self.status.tag()).data(code as u32)
    }
}

#[derive(Debug)]
pub struct Rma {
    /// Where the next request arrives.
    inbox: Scratch,
    listening: bool,
    /// How many reads and writes have been started, which names each.
    started: u64,
    /// The writes that have not ended.
    writes: usize,
}

impl Rma {
    pub fn new() -> Self {
        let inbox = Scratch::of(bytes_of(&Wanted::default()));
        Self { inbox, listening: false, started: 0, writes: 0 }
    }

    /// Unlike messages, writes may be started without end by a caller that waits for none.
    pub fn is_full(&self) -> bool {
        self.writes >= QUEUE_SIZE
    }

    /// Returns the name of a new read or write, and the body of its request.
    pub fn begin(&mut self, remote: Remote, len: u64, is_write: bool) -> (u64, Scratch) {
        self.started += 1;
        self.writes += usize::from(is_write);
        let access = if is_write { FI_REMOTE_WRITE } else { FI_REMOTE_READ };
        let flags = access | remote.data.map_or(0, |_| FI_REMOTE_CQ_DATA);
        let wanted = Wanted { key: remote.key, at: remote.at, len, flags };
        (self.started, Scratch::of(bytes_of(&wanted)))
    }

    pub fn end_write(&mut self) {
        self.writes -= 1;
    }

    /// Where to receive the next request, unless a receive is posted.
    pub fn next_to_post(&mut self) -> Option<RawBuffer> {
        (!std::mem::replace(&mut self.listening, true)).then(|| self.inbox.buffer())
    }

    /// The request that has ended that receive.
    pub fn take_request(&mut self, regions: &Regions, ended: Ended) -> Option<Box<Request>> {
        self.listening = is_final(&ended);
        let status = ended.ok()?;
        let wanted: Wanted = bytemuck::pod_read_unaligned(self.inbox.bytes());
        let is_write = wanted.flags & FI_REMOTE_WRITE != 0;
        let access = if is_write { FI_REMOTE_WRITE } else { FI_REMOTE_READ };
        let span = regions.find(wanted.key, wanted.at, wanted.len, access);
        Some(Box::new(Request { wanted, status, span }))
    }
}
