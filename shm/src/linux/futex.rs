//! Sleeping on a doorbell, whose futex is the first four bytes of an inbox.
#![allow(unsafe_code, reason = "names half of a shared word")]

use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::thread::futex::{self, Flags};
use rustix::time::Timespec;

use crate::Mapped;

const _: () = assert!(cfg!(target_endian = "little"), "futexes are the low halves of words");

fn word(inbox: &Mapped) -> &AtomicU32 {
    // SAFETY: an inbox is page-aligned and mapped while its view is used. The reference only
    // goes to the kernel, so Rust sees no accesses of mixed size.
    unsafe { AtomicU32::from_ptr(inbox.as_ptr().cast()) }
}

pub(super) fn wait(inbox: &Mapped, limit: Duration) {
    // Every outcome means "look again".
    let _ = futex::wait(word(inbox), Flags::empty(), 0, Some(&timespec(limit)));
}

pub(super) fn wake(inbox: &Mapped) {
    // If this is refused the owner still wakes, at the end of its sleep's slice.
    let _ = futex::wake(word(inbox), Flags::empty(), i32::MAX as u32);
}

pub(super) fn timespec(time: Duration) -> Timespec {
    Timespec { tv_sec: time.as_secs().min(i32::MAX as u64) as _, tv_nsec: time.subsec_nanos() as _ }
}
