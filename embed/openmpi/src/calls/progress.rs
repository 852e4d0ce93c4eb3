//! Progress: polling the link, and every call up into Open MPI.
//!
//! The state is not held during an upcall, which may send. But only one thread at a time polls,
//! and never from within an upcall, since a poll releases the record that Open MPI is reading.

use std::ffi::{c_int, c_void};
use std::mem::transmute;

use super::send;
use crate::abi::{self, Descriptor, Endpoint, ReceiveDescriptor, Segment};
use crate::btl::{Btl, Step, Upcall, Yielding};
use crate::host::{Host, module};
use crate::library::Series;
use crate::{report, state};

/// The most steps in one call, so that a stream of records does not keep the caller.
const BATCH: c_int = 32;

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
    match state::with(Btl::next_upcall).flatten() {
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
                    send::free(module(), descriptor);
                }
            }
        }
        Some(Upcall::Finished { operation, status }) => operation.finish(status),
        Some(Upcall::Failed(failure)) => failure.report(),
        None => {}
    }
}
