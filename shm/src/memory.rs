//! The storage that every lock-free algorithm here is generic over.
#![allow(unsafe_code, reason = "reads and writes memory that other processes share")]

use std::ptr::NonNull;
use std::sync::atomic::{self, AtomicU64, Ordering};

use crate::copy::{SHORT, copy, copy_cut, stream};

/// A view of bytes that another process, or another thread of a model, may be using.
///
/// Offsets are in bytes from the start of the view, and atomic words are aligned to eight.
/// An access outside the view is a bug of the caller and panics, so numbers that come from a
/// peer are checked before they get here.
pub trait Memory: Clone {
    /// Whether [`stream`](Self::stream) differs from [`write`](Self::write).
    const CAN_STREAM: bool = false;

    /// The length of the view.
    fn len(&self) -> usize;
    /// Whether the view has no bytes.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }
    /// A view of `len` bytes from `at`.
    fn slice(&self, at: usize, len: usize) -> Self;
    /// Loads a word.
    fn load(&self, at: usize, order: Ordering) -> u64;
    /// Stores a word.
    fn store(&self, at: usize, value: u64, order: Ordering);
    /// Replaces a word and returns the old one.
    fn swap(&self, at: usize, value: u64, order: Ordering) -> u64;
    /// Sets bits of a word and returns the old one.
    fn fetch_or(&self, at: usize, bits: u64, order: Ordering) -> u64;
    /// Keeps only these bits of a word and returns the old one.
    fn fetch_and(&self, at: usize, bits: u64, order: Ordering) -> u64;
    /// Replaces a word if it is `old`. A failure returns what was found, read with `failure`.
    fn compare_exchange(
        &self,
        at: usize,
        old: u64,
        new: u64,
        success: Ordering,
        failure: Ordering,
    ) -> Result<u64, u64>;
    /// Copies bytes out, not atomically.
    fn read(&self, at: usize, out: &mut [u8]);
    /// Copies bytes in, not atomically.
    fn write(&self, at: usize, bytes: &[u8]);
    /// The same, past the caches. Later stores are ordered after it as they are after `write`.
    fn stream(&self, at: usize, bytes: &[u8]) {
        self.write(at, bytes);
    }
    /// Waits for earlier stores to land, so that they can be timed. Nothing relies on it for order.
    fn drain_stores() {}
    /// A hint that this cache line will be written soon.
    fn prefetch(&self, _at: usize) {}
    /// A fence of the processor.
    fn fence(order: Ordering);
    /// The cheap half of an asymmetric fence: as good as a sequentially consistent one, but only
    /// against a side that runs [`Port::heavy_fence`](crate::Port::heavy_fence).
    fn light_fence();
}

/// Mapped bytes. It never forms a Rust reference to them, other than to an atomic word.
#[derive(Clone, Copy, Debug)]
pub struct Mapped {
    base: NonNull<u8>,
    len: usize,
}

// SAFETY: the bytes are shared with other processes anyway; `new` demands that they stay valid.
unsafe impl Send for Mapped {}
// SAFETY: as for `Send`; the view itself is immutable.
unsafe impl Sync for Mapped {}

impl Mapped {
    /// A view of no bytes.
    pub const EMPTY: Self = Self { base: NonNull::dangling(), len: 0 };

    /// Views `len` bytes at `base`.
    ///
    /// # Safety
    /// The bytes must stay readable and writable for as long as this view, or anything built on
    /// it, is used. Within this process they may only be reached through such views, which must
    /// order their plain reads and writes as the algorithms of this crate do.
    #[inline]
    pub const unsafe fn new(base: NonNull<u8>, len: usize) -> Self {
        Self { base, len }
    }

    /// The first byte.
    #[inline]
    pub const fn as_ptr(&self) -> *mut u8 {
        self.base.as_ptr()
    }

    #[inline(always)]
    fn at(&self, at: usize, len: usize) -> NonNull<u8> {
        assert!(len <= self.len && at <= self.len - len, "access outside a view");
        // SAFETY: within the view, as just checked.
        unsafe { self.base.add(at) }
    }

    #[inline(always)]
    fn word(&self, at: usize) -> &AtomicU64 {
        let word = self.at(at, 8).cast::<u64>();
        assert!(word.is_aligned(), "misaligned word");
        // SAFETY: in bounds and aligned, and valid while the view is in use (see `new`).
        unsafe { AtomicU64::from_ptr(word.as_ptr()) }
    }
}

impl Memory for Mapped {
    const CAN_STREAM: bool = cfg!(target_arch = "x86_64");

    #[inline(always)]
    fn len(&self) -> usize {
        self.len
    }
    #[inline(always)]
    fn slice(&self, at: usize, len: usize) -> Self {
        Self { base: self.at(at, len), len }
    }
    #[inline(always)]
    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.word(at).load(order)
    }
    #[inline(always)]
    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.word(at).store(value, order);
    }
    #[inline(always)]
    fn swap(&self, at: usize, value: u64, order: Ordering) -> u64 {
        self.word(at).swap(value, order)
    }
    #[inline(always)]
    fn fetch_or(&self, at: usize, bits: u64, order: Ordering) -> u64 {
        self.word(at).fetch_or(bits, order)
    }
    #[inline(always)]
    fn fetch_and(&self, at: usize, bits: u64, order: Ordering) -> u64 {
        self.word(at).fetch_and(bits, order)
    }
    #[inline(always)]
    fn compare_exchange(
        &self,
        at: usize,
        old: u64,
        new: u64,
        success: Ordering,
        failure: Ordering,
    ) -> Result<u64, u64> {
        self.word(at).compare_exchange(old, new, success, failure)
    }
    #[inline(always)]
    fn read(&self, at: usize, out: &mut [u8]) {
        // SAFETY: `at` checks the source, and no reference such as `out` points into a view.
        unsafe { copy_cut::<SHORT>(self.at(at, out.len()).as_ptr(), out.as_mut_ptr(), out.len()) }
    }
    #[inline(always)]
    fn write(&self, at: usize, bytes: &[u8]) {
        // SAFETY: `at` checks the target, and no reference such as `bytes` points into a view.
        unsafe { copy(bytes.as_ptr(), self.at(at, bytes.len()).as_ptr(), bytes.len()) }
    }
    #[inline]
    fn stream(&self, at: usize, bytes: &[u8]) {
        // SAFETY: as for `write`.
        unsafe { stream(bytes.as_ptr(), self.at(at, bytes.len()).as_ptr(), bytes.len()) }
    }
    #[inline]
    fn drain_stores() {
        atomic::fence(Ordering::SeqCst);
    }
    #[inline(always)]
    fn prefetch(&self, at: usize) {
        let line = self.base.as_ptr().wrapping_add(at);
        // SAFETY: a prefetch cannot fault, and changes nothing that a program can see.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
    }
    #[inline(always)]
    fn fence(order: Ordering) {
        atomic::fence(order);
    }
    #[inline(always)]
    fn light_fence() {
        // The heavy side interrupts this processor, so only the compiler needs holding back.
        atomic::compiler_fence(Ordering::SeqCst);
    }
}
