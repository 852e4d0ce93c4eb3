//! The one way to the BTL's state.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use nearwire::link::Link;

use crate::btl::Btl;
use crate::host::Host;

struct Global {
    /// Open MPI's `opal_uses_threads`. It is set before any other thread calls us, so `Relaxed`
    /// is enough.
    uses_threads: AtomicPtr<bool>,
    lock: Mutex<()>,
    btl: UnsafeCell<Option<Btl>>,
}

// SAFETY: `with` takes the lock whenever Open MPI lets several threads in at once.
unsafe impl Sync for Global {}

static GLOBAL: Global = Global {
    uses_threads: AtomicPtr::new((&raw const ALWAYS).cast_mut()),
    lock: Mutex::new(()),
    btl: UnsafeCell::new(None),
};
static ALWAYS: bool = true;

#[inline(always)]
fn with_slot<T>(work: impl FnOnce(&mut Option<Btl>) -> T) -> T {
    // SAFETY: the flag lives as long as Open MPI, which changes it only while it initialises.
    let uses_threads = unsafe { *GLOBAL.uses_threads.load(Relaxed) };
    let _guard = uses_threads.then(|| GLOBAL.lock.lock().unwrap_or_else(PoisonError::into_inner));
    // SAFETY: either we hold the lock or no other thread is in Open MPI, and no `work` calls
    // anything that could call us again.
    work(unsafe { &mut *GLOBAL.btl.get() })
}

/// Gives `work` the state, unless the BTL has ended. It must not run Open MPI's callbacks.
#[inline(always)]
pub fn with<T>(work: impl FnOnce(&mut Btl) -> T) -> Option<T> {
    with_slot(
        #[inline(always)]
        |slot| Some(work(slot.as_mut()?)),
    )
}

pub fn install(host: &'static Host, link: Link) {
    GLOBAL.uses_threads.store(host.uses_threads, Relaxed);
    with_slot(|slot| *slot = Some(Btl::new(host, link)));
}

pub fn remove() -> Option<Btl> {
    with_slot(Option::take)
}
