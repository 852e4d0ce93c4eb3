//! The BTL's state, and the one way to it.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use nearwire::link::Link;
use nearwire::yielding::IdleYield;
use rustc_hash::FxHashMap;
use slab::Slab;

use crate::abi::ErrorCallback;
use crate::fragment::{Fragment, Pool};
use crate::host::Host;
use crate::peers::{Heard, Peer};
use crate::progress::Upcall;
use crate::rdma::Operation;
use crate::registration::Registration;

/// Open MPI yields only if its launcher counted more ranks than cores. That count misses CPU sets,
/// other jobs and a host file's own numbers.
pub type Yielding = IdleYield<1024, 8, 2000>;

pub struct Btl {
    pub link: Link,
    pub host: &'static Host,
    pub pool: Pool,
    /// By peer: the fragments that have found no room, in order. No queue is empty.
    pub backlogs: FxHashMap<usize, VecDeque<Fragment>>,
    /// What the next progress tells Open MPI.
    pub upcalls: VecDeque<Upcall>,
    /// Whether a thread is in an upcall, and so may be reading the link's current record.
    pub is_calling_up: bool,
    pub yielding: Yielding,
    pub peers: FxHashMap<usize, Peer>,
    pub heard: Heard,
    pub operations: Slab<Operation>,
    pub registrations: Slab<Box<Registration>>,
    pub on_error: Option<ErrorCallback>,
    /// Whether a PML has given us its processes.
    pub is_chosen: bool,
}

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
    let btl = Btl {
        link,
        host,
        pool: Pool::default(),
        backlogs: FxHashMap::default(),
        upcalls: VecDeque::new(),
        is_calling_up: false,
        yielding: Yielding::START,
        peers: FxHashMap::default(),
        heard: Heard::new(),
        operations: Slab::new(),
        registrations: Slab::new(),
        on_error: None,
        is_chosen: false,
    };
    with_slot(|slot| *slot = Some(btl));
}

pub fn remove() -> Option<Btl> {
    with_slot(Option::take)
}
