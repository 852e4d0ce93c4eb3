//! The buffers of dropped requests, and the other things of a caller's that the engine lets go of.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use nearwire_shm::linux::fork;
use rustc_hash::FxHashMap;

use crate::sync::{AtomicBool, Mutex, MutexGuard};

pub type KeptBuffer = Box<dyn Send>;

/// A waker or a buffer may run any code, this endpoint's calls included. So the engine neither
/// wakes nor drops one under a lock, but leaves it here for whoever next lets go of that.
#[derive(Default)]
pub struct AfterUnlock {
    pub wakers: Vec<Waker>,
    pub spent: Vec<KeptBuffer>,
}

impl AfterUnlock {
    pub fn is_empty(&self) -> bool {
        self.wakers.is_empty() && self.spent.is_empty()
    }

    /// One that panics has been reported by the panic hook, and must not hold up the others.
    pub fn run(self) {
        for waker in self.wakers {
            let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
        }
        for spent in self.spent {
            let _ = catch_unwind(AssertUnwindSafe(|| drop(spent)));
        }
    }
}

type Dropped = Vec<(usize, KeptBuffer)>;

/// Where the buffers of dropped requests wait until their endpoint has finished with them.
pub struct Orphans {
    any: AtomicBool,
    /// `None` once the endpoint has closed and touches no buffer.
    dropped: Mutex<Option<Dropped>>,
    /// The futures that wait for that, by index.
    wakers: Mutex<FxHashMap<usize, Waker>>,
    epoch: u32,
}

impl Default for Orphans {
    fn default() -> Self {
        Self {
            any: AtomicBool::new(false),
            dropped: Mutex::new(Some(Vec::new())),
            wakers: Mutex::default(),
            epoch: fork::epoch(),
        }
    }
}

// `any` is only a hint, so it is Relaxed; the lock orders the list.
impl Orphans {
    #[inline(always)]
    pub fn has_any(&self) -> bool {
        self.any.load(Relaxed)
    }

    fn lock(&self) -> MutexGuard<'_, Option<Dropped>> {
        self.dropped.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn take(&self) -> Dropped {
        let mut dropped = self.lock();
        self.any.store(false, Relaxed);
        dropped.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub fn close(&self) {
        let buffers = self.lock().take();
        drop(buffers);
        let wakers = std::mem::take(&mut *self.wakers());
        AfterUnlock { wakers: wakers.into_values().collect(), spent: Vec::new() }.run();
    }

    fn wakers(&self) -> MutexGuard<'_, FxHashMap<usize, Waker>> {
        self.wakers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the endpoint has closed. If not, `waker` is woken when it has.
    pub fn poll_closed(&self, index: usize, waker: Waker) -> bool {
        // Registered before looking, so that `close` cannot fall between the two.
        let earlier = self.wakers().insert(index, waker);
        drop(earlier);
        let closed = self.is_closed();
        let unneeded = closed.then(|| self.wakers().remove(&index));
        drop(unneeded);
        closed
    }

    /// In a forked child the buffers are copies that nobody touches.
    pub fn is_closed(&self) -> bool {
        self.epoch != fork::epoch() || self.lock().is_none()
    }

    pub fn leave(&self, index: usize, buffer: KeptBuffer) {
        if self.epoch == fork::epoch()
            && let Some(dropped) = &mut *self.lock()
        {
            dropped.push((index, buffer));
            self.any.store(true, Relaxed);
        }
    }
}
