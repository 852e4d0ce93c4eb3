//! Keeps a forked child free of our descriptors and mappings.
//!
//! A child that held a socket would hide its parent's death. So every descriptor is entered in a
//! ledger that a fork handler closes, and the handler starts a new [`epoch`], by which inherited
//! objects know not to touch anything. Only the shared heap stays mapped, and privately.
#![allow(unsafe_code, reason = "fork handlers, and closing descriptors behind their owners")]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::sync::{Mutex, MutexGuard, Once};

/// Each descriptor, with the addresses at which a child maps it, if any.
type Ledger = BTreeMap<RawFd, Option<Range<usize>>>;
type Guard = MutexGuard<'static, Ledger>;

static LEDGER: Mutex<Ledger> = Mutex::new(BTreeMap::new());
static EPOCH: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// The ledger's lock, while this thread forks.
    static HELD: Cell<Option<ManuallyDrop<Guard>>> = const { Cell::new(None) };
}

/// A number that differs between a process and the children that it forks.
#[inline(always)]
pub fn epoch() -> u32 {
    // Relaxed: it changes only in a child that has one thread.
    EPOCH.load(Relaxed)
}

fn install_handlers() {
    extern "C" fn before() {
        HELD.set(Some(ManuallyDrop::new(super::lock(&LEDGER))));
    }
    extern "C" fn in_parent() {
        drop(HELD.take().map(ManuallyDrop::into_inner));
    }
    extern "C" fn in_child() {
        // Relaxed: the child has one thread.
        EPOCH.fetch_add(1, Relaxed);
        let Some(mut ledger) = HELD.take().map(ManuallyDrop::into_inner) else { return };
        // Freeing here is not safe with every allocator.
        for (&fd, addresses) in ManuallyDrop::new(std::mem::take(&mut *ledger)).iter() {
            if let Some(addresses) = addresses {
                remap_privately(fd, addresses);
            }
            // SAFETY: its `Fd` is from the last epoch, and so will neither use nor close it.
            unsafe { libc::close(fd) };
        }
    }
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: the handlers cannot unwind, and the C library drops them when it unloads us.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    });
}

/// Replaces an inherited shared mapping with one whose writes stay in this process.
fn remap_privately(fd: RawFd, addresses: &Range<usize>) {
    let (start, len) = (addresses.start as *mut libc::c_void, addresses.len());
    let flags = libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE;
    // SAFETY: the addresses hold our own mapping of the same file, and no other thread runs.
    unsafe {
        // Strict accounting of memory may refuse a writable mapping, which leaves reading.
        if libc::mmap(start, len, libc::PROT_READ | libc::PROT_WRITE, flags, fd, 0) != start
            && libc::mmap(start, len, libc::PROT_READ, flags, fd, 0) != start
        {
            libc::mprotect(start, len, libc::PROT_READ);
        }
        libc::madvise(start, len, libc::MADV_DONTDUMP);
    }
}

/// While this lives no thread forks, so what is made under it cannot leak into a child.
/// Nothing done under it may block, or drop an [`Fd`].
pub(super) struct NoFork(Guard);

impl NoFork {
    pub fn new() -> Self {
        install_handlers();
        Self(super::lock(&LEDGER))
    }

    pub fn keep(&mut self, fd: OwnedFd) -> Fd {
        self.0.insert(fd.as_raw_fd(), None);
        Fd { fd: ManuallyDrop::new(fd), epoch: epoch() }
    }

    /// `addresses` must map all of `file` for as long as that is open.
    pub fn remap_in_child(&mut self, file: &Fd, addresses: Range<usize>) {
        self.0.insert(file.fd.as_raw_fd(), Some(addresses));
    }
}

/// A descriptor that children do not inherit.
#[derive(Debug)]
pub(super) struct Fd {
    fd: ManuallyDrop<OwnedFd>,
    epoch: u32,
}

impl Fd {
    pub fn new<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        let mut no_fork = NoFork::new();
        Ok(no_fork.keep(open()?))
    }

    /// Passes it to code that will close it at once.
    pub fn into_owned(self) -> OwnedFd {
        let mut this = ManuallyDrop::new(self);
        NoFork::new().0.remove(&this.fd.as_raw_fd());
        // SAFETY: `this` is never used or dropped again.
        unsafe { ManuallyDrop::take(&mut this.fd) }
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        if self.epoch == epoch() {
            let mut no_fork = NoFork::new();
            no_fork.0.remove(&self.fd.as_raw_fd());
            // SAFETY: dropped once, here.
            unsafe { ManuallyDrop::drop(&mut self.fd) };
        }
    }
}

/// A static whose value a forked child starts afresh, since the parent's may be locked.
#[derive(Debug, Default)]
pub struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Default + Send + Sync + 'static> PerProcess<T> {
    /// One that has no value yet.
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// This process's value.
    pub fn get(&self) -> &T {
        install_handlers();
        loop {
            // Acquire: pairs with the exchange below, which publishes the value.
            let current = self.0.load(Acquire);
            // SAFETY: it is null or a box that is never freed.
            if let Some((_, value)) = unsafe { current.as_ref() }.filter(|it| it.0 == epoch()) {
                return value;
            }
            let fresh = Box::into_raw(Box::new((epoch(), T::default())));
            // AcqRel: publishes `fresh` to the load above.
            if self.0.compare_exchange(current, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: it was never shared.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
