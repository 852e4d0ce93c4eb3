//! The word through which the kernel tells peers that this process is dying.
//!
//! It is a robust futex that the service thread holds. The kernel marks it as that thread ends,
//! on a kill, an exit or an exec, which is long before a large process has lost its sockets.
//! The robust list is our own and not the C library's, so no pointer lies in shared memory.
#![allow(unsafe_code, reason = "set_robust_list has no wrapper")]

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::fork::Fd;
use super::segment::{self, Mapping};
use crate::{LOST, Mapped, Memory};

const BYTES: usize = 8;
const _: () = assert!(LOST == libc::FUTEX_OWNER_DIED as u64);

/// This process's word.
#[derive(Debug)]
pub(super) struct Life {
    pub file: Fd,
    word: Mapping,
    /// The kernel's `robust_list_head` of three words, and then the list's one entry.
    list: Mapping,
}

impl Life {
    pub fn new() -> io::Result<Self> {
        let file = segment::create("nearwire-life", BYTES)?;
        segment::reserve(&file, 0..BYTES)?;
        Ok(Self { word: Mapping::of(&file, BYTES, true)?, list: Mapping::private(32)?, file })
    }

    /// Ties the word to the calling thread, which must end before `self` is dropped and must use
    /// no robust mutex. Where the kernel refuses, peers still see our sockets close.
    pub fn hold(&self) {
        let (list, word) = (self.list.view(), self.word.view());
        let head = list.as_ptr() as u64;
        let entry = head + 24;
        let to_futex = (word.as_ptr() as u64).wrapping_sub(entry);
        for (at, value) in [(0, entry), (8, to_futex), (16, 0), (24, head)] {
            // Relaxed: only the kernel reads these, for this same thread.
            list.store(at, value, Relaxed);
        }
        // Relaxed: as above; peers look only at the bit that the kernel sets.
        word.store(0, rustix::thread::gettid().as_raw_nonzero().get() as u64, Relaxed);
        // SAFETY: the list is well formed and outlives the thread.
        unsafe { libc::syscall(libc::SYS_set_robust_list, head, 24_usize) };
    }
}

/// A peer's word.
#[derive(Debug)]
pub(super) struct Pulse(Mapping);

impl Pulse {
    pub fn new(file: &Fd) -> io::Result<Self> {
        Mapping::of(file, BYTES, false).map(Self)
    }

    pub fn word(&self) -> &AtomicU64 {
        // SAFETY: the mapping is aligned, long enough, and lasts as long as the borrow.
        unsafe { AtomicU64::from_ptr(self.0.view().as_ptr().cast()) }
    }

    pub fn has_stopped(&self) -> bool {
        // Relaxed is the one ordering allowed on read-only memory.
        let stopped = self.0.view().load(0, Relaxed) & LOST != 0;
        // Acquire: pairs with the kernel's update, so that we see what the peer had published.
        Mapped::fence(Acquire);
        stopped
    }
}
