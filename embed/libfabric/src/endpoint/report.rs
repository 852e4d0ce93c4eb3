//! Telling the caller that an operation has ended, in its queue and its counter.

use std::ffi::c_int;

use nearwire::{ErrorKind, Status};

use crate::abi::*;
use crate::failure::{Failure, Result};
use crate::memory::Span;
use crate::queue::Entry;
use crate::shared::Shared;

pub type Ended = nearwire::Result<Status>;

/// Whether an error would only come again if the receive were posted again.
pub fn is_final(result: &Ended) -> bool {
    result.as_ref().is_err_and(|it| it.kind() == ErrorKind::Forked || it.status().is_none())
}

/// The operations that counters can be bound to, in the order of `Reporter::counters`.
const COUNTED: [u64; 4] = [FI_READ, FI_WRITE, FI_RECV, FI_SEND];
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

/// How sends, reads and writes report, or how receives do.
#[derive(Debug, Default)]
struct Side {
    queue: Option<usize>,
    /// `FI_COMPLETION`, unless completions are selective.
    forced: u64,
}

#[derive(Debug, Default)]
pub struct Reporter {
    tx: Side,
    rx: Side,
    counters: [Option<usize>; 4],
}

impl Reporter {
    pub fn bind(&mut self, class: usize, index: usize, flags: u64) -> Result {
        match class {
            FI_CLASS_CQ if flags & (FI_SEND | FI_RECV) == 0 => return Err(FI_EBADFLAGS),
            FI_CLASS_CQ => {
                let forced = if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 };
                let sides = [(FI_SEND, &mut self.tx), (FI_RECV, &mut self.rx)];
                for (_, side) in sides.into_iter().filter(|(bit, _)| flags & bit != 0) {
                    (side.queue, side.forced) = (Some(index), forced);
                }
            }
            FI_CLASS_CNTR if flags & !COUNTED.iter().sum::<u64>() != 0 => return Err(FI_EBADFLAGS),
            FI_CLASS_CNTR => {
                let slots = COUNTED.into_iter().zip(&mut self.counters);
                slots.filter(|(bit, _)| flags & bit != 0).for_each(|(_, it)| *it = Some(index));
            }
            _ => return Err(FI_EINVAL),
        }
        Ok(())
    }

    pub fn is_bound_to(&self, class: usize, index: usize) -> bool {
        match class {
            FI_CLASS_CQ => [self.tx.queue, self.rx.queue].contains(&Some(index)),
            FI_CLASS_CNTR => self.counters.contains(&Some(index)),
            _ => false,
        }
    }

    /// The report of an operation of this kind, whose call had these flags.
    #[inline(always)]
    pub fn report(&self, kind: u64, (context, flags): (usize, u64)) -> Report {
        Report { context, flags: kind | (flags | self.side(kind).forced) & FI_COMPLETION }
    }

    /// Makes the end of a tagged receive the next that is read.
    pub fn put_first(&self, shared: &mut Shared, context: usize) {
        if let Some(queue) = self.rx.queue {
            shared.queues[queue].put_first(context, FI_RECV | FI_TAGGED);
        }
    }

    pub fn received(&self, shared: &mut Shared, report: Report, span: Span, ended: Ended) {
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

    fn replied(&self, shared: &mut Shared, report: Report, reply: &Status) {
        let (code, text) = match reply.data() as c_int {
            0 => return self.succeed(shared, report.entry()),
            code @ FI_EKEYREJECTED => (code, "the peer has no region with that key"),
            code @ FI_EACCES => (code, "the peer's region is too short, or does not allow this"),
            code @ FI_ECANCELED => (code, "the peer closed its region meanwhile"),
            code => (code, "the peer could not read or write its region"),
        };
        self.fail(shared, report.entry(), Failure::new(code, text), 0);
    }

    /// Counts a success, and queues its entry if that has `FI_COMPLETION`.
    #[inline(always)]
    pub fn succeed(&self, shared: &mut Shared, entry: Entry) {
        if let Some(counter) = self.counter(entry.flags) {
            let successes = &mut shared.counters[counter].successes;
            *successes = successes.wrapping_add(1);
        }
        self.tell(shared, entry);
    }

    #[inline(always)]
    pub fn tell(&self, shared: &mut Shared, entry: Entry) {
        if let Some(queue) =
            self.side(entry.flags).queue.filter(|_| entry.flags & FI_COMPLETION != 0)
        {
            let entry = Entry { flags: entry.flags & !UNTOLD, ..entry };
            shared.queues[queue].push(entry);
        }
    }

    #[cold]
    pub fn fail(&self, shared: &mut Shared, entry: Entry, failure: Failure, excess: usize) {
        if let Some(counter) = self.counter(entry.flags).filter(|_| failure.code != FI_ENOMSG) {
            let failures = &mut shared.counters[counter].failures;
            *failures = failures.wrapping_add(1);
        }
        if let Some(queue) = self.side(entry.flags).queue {
            let entry = Entry { flags: entry.flags & !UNTOLD, ..entry };
            shared.queues[queue].push_failure(entry, failure, excess);
        }
    }

    /// Ends an operation that could not start: a wrong call fails, and the rest is a completion.
    #[cold]
    pub fn refuse(&self, shared: &mut Shared, report: Report, failure: Failure) -> Result {
        if matches!(failure.code, FI_EINVAL | FI_EOPBADSTATE) {
            return Err(failure.code);
        }
        self.fail(shared, report.entry(), failure, 0);
        Ok(())
    }

    #[inline(always)]
    fn side(&self, flags: u64) -> &Side {
        if flags & (FI_RECV | FI_REMOTE_WRITE) != 0 { &self.rx } else { &self.tx }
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
