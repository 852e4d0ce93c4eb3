//! Progress: polling the link, and every call up into Open MPI.
//!
//! The state is not held during an upcall, which may send. But only one thread at a time polls,
//! and never from within an upcall, since a poll releases the record that Open MPI is reading.

use std::ffi::{c_int, c_void};
use std::mem::transmute;

use nearwire::link::Event;

use crate::abi::{self, Descriptor, Endpoint, ReceiveDescriptor, Segment};
use crate::component::module;
use crate::fragment::Fragment;
use crate::host::{Host, Series};
use crate::peers::Failure;
use crate::rdma::Operation;
use crate::report;
use crate::send::label;
use crate::state::{self, Btl, Yielding};

/// The most steps in one call, so that a stream of records does not keep the caller.
const BATCH: c_int = 32;
/// A record of up to this length is left for the next poll to release. A longer one holds staging
/// buffers, which its sender needs for other peers too.
const KEPT: usize = 256;

/// Something that Open MPI is yet to be told.
pub enum Upcall {
    Sent { peer: usize, fragment: Fragment, status: c_int },
    Finished { operation: Operation, status: c_int },
    Failed(Failure),
}

enum Step {
    Idle,
    /// Idle for so long that another thread should have the core.
    Yield,
    /// The BTL has dealt with something by itself, or has queued an upcall.
    Other,
    Record {
        host: &'static Host,
        peer: usize,
        tag: u8,
        segment: Segment,
        was_awaited: bool,
    },
}

/// Returns how many things have happened.
pub extern "C" fn progress() -> c_int {
    let mut count = 0;
    loop {
        let Some(step) = state::with(|btl| btl.step(count)) else { return count };
        let goes_on = match step {
            Step::Idle => return count,
            Step::Yield => {
                give_way();
                return count;
            }
            Step::Other => {
                call_up();
                true
            }
            Step::Record { host, peer, tag, segment, was_awaited } => {
                // SAFETY: the record stays current until our next step.
                unsafe { deliver(host, peer, tag, segment) };
                // It is probably what the caller waits for, and another poll would delay its answer.
                !was_awaited
            }
        };
        count += 1;
        if !goes_on || count == BATCH {
            state::with(Btl::pause);
            return count;
        }
    }
}

#[cold]
fn give_way() {
    let mut next = Yielding::yield_now();
    // What comes next has still been waited for.
    next.note_idle();
    state::with(|btl| btl.yielding = next);
}

impl Btl {
    /// The next step of a call that has taken `count` so far.
    #[inline(always)]
    fn step(&mut self, count: c_int) -> Step {
        if count == 0 {
            if self.is_calling_up {
                return Step::Idle;
            }
            if !self.backlogs.is_empty() {
                self.send_backlogs();
            }
        }
        self.is_calling_up = true;
        if !self.upcalls.is_empty() {
            return Step::Other;
        }
        match self.link.poll() {
            Ok(Some(Event::Record { peer, label, .. })) if label < abi::TAG_MAX => {
                self.heard.note(peer);
                let (payload, was_awaited) = (self.link.payload(), self.yielding.note_work());
                let segment = Segment { address: payload.as_ptr().cast_mut(), len: payload.len() };
                Step::Record { host: self.host, peer, tag: label as u8, segment, was_awaited }
            }
            Ok(Some(event)) => {
                self.yielding.note_work();
                self.handle(event);
                Step::Other
            }
            // Only a forked child gets an error, and it has no part in the job.
            Ok(None) | Err(_) => {
                self.is_calling_up = false;
                if count != 0 {
                    return Step::Idle;
                }
                self.yielding.note_idle();
                // SAFETY: the flag lives as long as Open MPI.
                let yields = self.yielding.is_due() && !unsafe { *self.host.yields };
                if yields { Step::Yield } else { Step::Idle }
            }
        }
    }

    /// Ends a call that has not polled in vain.
    #[inline(always)]
    fn pause(&mut self) {
        self.is_calling_up = false;
        if self.link.payload().len() > KEPT {
            self.link.release();
        }
    }

    #[inline(never)]
    fn handle(&mut self, event: Event) {
        match event {
            Event::Record { peer, label: label::GOODBYE, .. } => self.on_goodbye(peer),
            Event::Record { peer, label: label::ATOMIC, .. } => self.on_atomic(peer),
            Event::Record { label: label::ATOMIC_ANSWER, .. } => self.on_atomic_answer(),
            Event::Transferred { context, result, .. } => {
                self.on_transferred(context as usize, result.map(drop));
            }
            Event::Flushed { context, result, .. } => self.on_flushed(context as usize, &result),
            Event::Lost { peer, error, .. } => self.on_lost(peer, &error),
            _ => {}
        }
    }
}

/// # Safety
/// The segment must be the link's current record, and the tag below `TAG_MAX`.
#[inline(always)]
unsafe fn deliver(host: &Host, peer: usize, tag: u8, mut segment: Segment) {
    // SAFETY: the table has an entry for each tag, whose function has the type of that series.
    unsafe {
        let abi::Trigger { function, data } = *host.triggers.add(tag.into());
        if function.is_null() {
            return unknown_tag(host, tag);
        }
        match host.series {
            Series::V4 => {
                let mut descriptor: Descriptor = std::mem::zeroed();
                (descriptor.segments, descriptor.segment_count) = (&mut segment, 1);
                let receive = transmute::<*const c_void, abi::Receive4>(function);
                receive(module(), tag, &mut descriptor, data);
            }
            Series::V5 => {
                let (endpoint, segments) = (Endpoint::of(peer), &raw const segment);
                let descriptor =
                    ReceiveDescriptor { endpoint, segments, segment_count: 1, tag, data };
                transmute::<*const c_void, abi::Receive5>(function)(module(), &descriptor);
            }
        }
    }
}

#[cold]
fn unknown_tag(host: &Host, tag: u8) {
    let rank = host.name().rank;
    report::say(&format!(
        "rank {rank} got a fragment with the tag {tag}, which no part of its Open MPI handles; \
         give every rank the same Open MPI and the same MCA parameters"
    ));
    report::exit();
}

/// Makes the next upcall, if there is one.
#[inline(never)]
fn call_up() {
    match state::with(|btl| btl.upcalls.pop_front()).flatten() {
        Some(Upcall::Sent { peer, fragment, status }) => {
            let Descriptor { callback, flags, .. } = *fragment.descriptor();
            let descriptor = fragment.lend();
            // SAFETY: this is the call that Open MPI asked for. A descriptor that it owns may be
            // gone afterwards; one that we own is ours again.
            unsafe {
                if let Some(callback) = callback {
                    callback(module(), Endpoint::of(peer), descriptor, status);
                }
                if flags & abi::DES_BTL_OWNERSHIP != 0 {
                    crate::fragment::free(module(), descriptor);
                }
            }
        }
        Some(Upcall::Finished { operation, status }) => operation.finish(status),
        Some(Upcall::Failed(failure)) => failure.report(),
        None => {}
    }
}
