//! What is pending, and what its end brings about.

use nearwire::{Completion, Match, RawBuffer, Status, To};

use super::Ep;
use super::receive::Scattered;
use super::rma::Request;
use crate::abi::*;
use crate::domain::Shared;
use crate::failure::{Failure, Result};
use crate::memory::{Scratch, Span};
use crate::queue::Entry;

pub type Ended = nearwire::Result<Status>;

/// Marks a tagged receive from any source. libfabric has no flag in this bit.
pub const FROM_ANY: u64 = 1;
/// The flags of a report that its completion does not have.
const UNTOLD: u64 = FI_COMPLETION | FROM_ANY;

/// What the caller hears when an operation ends.
#[derive(Clone, Copy, Debug)]
pub struct Report {
    pub context: usize,
    /// Those of the completion, `FI_COMPLETION` if a success is to have one, and `FROM_ANY`.
    pub flags: u64,
}

impl Report {
    #[inline(always)]
    pub fn entry(self) -> Entry {
        Entry { op_context: self.context, flags: self.flags, ..Entry::default() }
    }
}

/// A send or a receive of nearwire's.
#[derive(Debug)]
pub enum Op {
    Send(Report),
    /// A receive or a read.
    Receive(Report, Span),
    /// A send from a copy of the caller's buffer.
    SendCopy(Report, #[expect(dead_code, reason = "nearwire reads it")] Scratch),
    /// An inject, which the caller takes to have ended.
    Kept(#[expect(dead_code, reason = "nearwire reads it")] Scratch),
    /// A send that the caller knows nothing of.
    Owed(#[expect(dead_code, reason = "nearwire reads it")] Scratch),
    /// A receive or a read into several pieces.
    Scatter(Report, Box<Scattered>),
    Discard(Report),
    /// The next message for the first multi-receive buffer.
    Multi,
    /// The next request to read or write.
    Listen,
    /// The bytes of a write, with the receive that will bring its end.
    Write(Report, Box<(Match, Scratch)>),
    WriteEnd(Report),
    /// The bytes of a peer's read or write.
    Serve(Box<Request>),
}

impl Op {
    pub fn is_send(&self) -> bool {
        match self {
            Self::Send(_)
            | Self::SendCopy(..)
            | Self::Kept(_)
            | Self::Owed(_)
            | Self::Write(..) => true,
            Self::Serve(request) => !request.is_write(),
            _ => false,
        }
    }

    fn is_tagged_receive(&self) -> bool {
        matches!(self, Self::Receive(it, _) | Self::Scatter(it, _) if it.flags & FI_TAGGED != 0)
    }

    pub fn is_cancelled_by(&self, context: usize) -> bool {
        match self {
            Self::Send(it)
            | Self::SendCopy(it, _)
            | Self::Receive(it, _)
            | Self::Scatter(it, _) => it.context == context && it.flags & FI_RMA == 0,
            _ => false,
        }
    }
}

impl Ep {
    #[inline(always)]
    pub(super) fn start_send(
        &mut self,
        shared: &mut Shared,
        buffer: RawBuffer,
        to: (usize, To),
        op: Op,
    ) {
        if let Some((op, ended)) = self.submit_send(buffer, to, op) {
            self.finish(shared, op, ended);
        }
    }

    /// Gives the operation back if it has ended already.
    #[inline(always)]
    pub(super) fn submit_send(
        &mut self,
        buffer: RawBuffer,
        (peer, to): (usize, To),
        op: Op,
    ) -> Option<(Op, Ended)> {
        let index = self.ops.vacant_key();
        if let Some(ended) = self.endpoint.submit_send(buffer, to, index as u64) {
            return Some((op, ended));
        }
        self.ops.insert(op);
        self.targets.resize(self.ops.capacity(), 0);
        self.targets[index] = peer;
        None
    }

    #[inline(always)]
    pub(super) fn start_receive(
        &mut self,
        shared: &mut Shared,
        into: RawBuffer,
        from: Match,
        op: Op,
    ) {
        match self.endpoint.submit_recv(into, from, self.ops.vacant_key() as u64) {
            None => drop(self.ops.insert(op)),
            Some(ended) => {
                if op.is_tagged_receive() {
                    self.catch_up(shared);
                }
                self.finish(shared, op, ended);
            }
        }
    }

    #[inline(always)]
    pub(super) fn complete(&mut self, shared: &mut Shared, completion: Completion) {
        let op = self.ops.remove(completion.context as usize);
        if !matches!(op, Op::Kept(_) | Op::Owed(_)) {
            shared.yielding.note_work();
        }
        if let (&Op::Receive(report, span), &Ok(status)) = (&op, &completion.result)
            && report.flags & FI_TAGGED != 0
        {
            // Neither owns anything, which their drop code would take a call to find out.
            std::mem::forget((op, completion));
            return self.succeed(shared, entry_of(report, span, &status));
        }
        self.finish(shared, op, completion.result);
        self.listen(shared);
        self.post_untagged(shared);
    }

    #[inline(never)]
    fn finish(&mut self, shared: &mut Shared, op: Op, ended: Ended) {
        match op {
            Op::Send(report) | Op::SendCopy(report, _) => match ended {
                Ok(_) => self.succeed(shared, report.entry()),
                Err(error) => self.fail(shared, report.entry(), error.into(), 0),
            },
            Op::Kept(_) => self.kept_ended(shared, ended),
            Op::Owed(_) => {}
            Op::Receive(report, span) => self.received(shared, report, span, ended),
            Op::Scatter(report, into) => self.scatter(shared, report, *into, ended),
            Op::Discard(report) => self.discarded(shared, report, ended),
            Op::Multi => self.received_multi(shared, ended),
            Op::Listen => self.serve(shared, ended),
            Op::Write(report, end) => self.wrote(shared, report, end.0, ended),
            Op::WriteEnd(report) => self.end_write(shared, report, ended),
            Op::Serve(request) => self.served(shared, &request, ended),
        }
    }

    pub(super) fn received(
        &mut self,
        shared: &mut Shared,
        report: Report,
        span: Span,
        ended: Ended,
    ) {
        match ended {
            Ok(status) if report.flags & FI_RMA != 0 => self.replied(shared, report, &status),
            Ok(status) => self.succeed(shared, entry_of(report, span, &status)),
            Err(error) => {
                let status = error.status().filter(|_| report.flags & FI_RMA == 0);
                let mut entry = status.map_or(report.entry(), |it| entry_of(report, span, &it));
                let (failure, sent) = (Failure::from(error), entry.len);
                entry.len = if failure.code == FI_ETRUNC { span.len } else { 0 };
                let excess = if failure.code == FI_ETRUNC { sent - span.len } else { 0 };
                self.fail(shared, entry, failure, excess);
            }
        }
    }

    /// Counts a success, and queues its entry if that has `FI_COMPLETION`.
    #[inline(always)]
    pub(super) fn succeed(&self, shared: &mut Shared, entry: Entry) {
        if let Some(counter) = self.counter(entry.flags) {
            let successes = &mut shared.counters[counter].successes;
            *successes = successes.wrapping_add(1);
        }
        self.tell(shared, entry);
    }

    #[inline(always)]
    pub(super) fn tell(&self, shared: &mut Shared, entry: Entry) {
        if let Some(queue) = self.queue(entry.flags).filter(|_| entry.flags & FI_COMPLETION != 0) {
            let entry = Entry { flags: entry.flags & !UNTOLD, ..entry };
            shared.queues[queue].push(entry);
        }
    }

    #[cold]
    pub(super) fn fail(&self, shared: &mut Shared, entry: Entry, failure: Failure, excess: usize) {
        if let Some(counter) = self.counter(entry.flags).filter(|_| failure.code != FI_ENOMSG) {
            let failures = &mut shared.counters[counter].failures;
            *failures = failures.wrapping_add(1);
        }
        if let Some(queue) = self.queue(entry.flags) {
            let entry = Entry { flags: entry.flags & !UNTOLD, ..entry };
            shared.queues[queue].push_failure(entry, failure, excess);
        }
    }

    /// Ends an operation that could not start: a wrong call fails, and the rest is a completion.
    #[cold]
    pub(super) fn refuse(&self, shared: &mut Shared, report: Report, failure: Failure) -> Result {
        if matches!(failure.code, FI_EINVAL | FI_EOPBADSTATE | FI_ENOMEM) {
            return Err(failure.code);
        }
        self.fail(shared, report.entry(), failure, 0);
        Ok(())
    }

    #[inline(always)]
    fn queue(&self, flags: u64) -> Option<usize> {
        if flags & (FI_RECV | FI_REMOTE_WRITE) != 0 { self.rx.queue } else { self.tx.queue }
    }

    #[inline(always)]
    fn counter(&self, flags: u64) -> Option<usize> {
        // The counted flags are neighbours, and an operation has one of them.
        *self.counters.get((flags / FI_READ).trailing_zeros() as usize)?
    }
}

/// The completion of a receive. A tagged message has no bit to spare for whether it was sent with
/// remote data, so it always has some: zero if none was sent.
#[inline(always)]
pub fn entry_of(report: Report, span: Span, status: &Status) -> Entry {
    let tagged = report.flags & FI_TAGGED != 0;
    let has_data = tagged || status.tag() != 0;
    Entry {
        op_context: report.context,
        flags: report.flags | if has_data { FI_REMOTE_CQ_DATA } else { 0 },
        len: status.len(),
        buf: span.address,
        data: status.data().into(),
        tag: if tagged { status.tag() } else { 0 },
    }
}
