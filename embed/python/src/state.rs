//! What an endpoint and its requests share, and how it ends.
//!
//! Every use of the core holds a read lock for one slice at most, and never takes the GIL under
//! it. `close` takes the write lock, so whoever finds the endpoint gone knows that no copy can
//! touch a buffer any more. The mutexes are taken only with the GIL, and no Python code runs under
//! them, so a fork never finds one held.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock, Weak};
use std::thread::ThreadId;

use nearwire::SharedEndpoint;
use nearwire_ipc::Gpus;
use nearwire_shm::linux::fork;
use pyo3::prelude::*;

use crate::arrays::Incoming;
use crate::failure::Failure;
use crate::loop_waker::WakeQueue;
use crate::operation::Operation;
use crate::wait::WaitMode;

static STATES: Mutex<Vec<Weak<EndpointState>>> = Mutex::new(Vec::new());
/// The thread that is ending the interpreter.
static EXITING: OnceLock<ThreadId> = OnceLock::new();

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

// The GIL orders the atomics, so they are Relaxed.
pub struct EndpointState {
    endpoint: RwLock<Option<SharedEndpoint>>,
    closed: AtomicBool,
    epoch: u32,
    pub rank: usize,
    pub size: usize,
    /// For questions about buffers and streams, which need no turn at the core.
    pub gpus: Arc<Gpus>,
    serial: AtomicU64,
    /// Pending operations that nobody waits for, with their buffers.
    orphans: Mutex<VecDeque<Operation>>,
    has_orphans: AtomicBool,
    /// Array messages that a receive has begun and given up on, by source and number.
    pub begun: Mutex<HashMap<(usize, u32), Incoming>>,
    /// The event loops to tell of a close.
    wake_queues: Mutex<Vec<Weak<WakeQueue>>>,
}

impl EndpointState {
    pub fn new(endpoint: SharedEndpoint) -> Arc<Self> {
        let state = Arc::new(Self {
            rank: endpoint.rank(),
            size: endpoint.size(),
            #[cfg(feature = "sim")]
            gpus: crate::sim::gpus(),
            #[cfg(not(feature = "sim"))]
            gpus: Gpus::system(),
            endpoint: RwLock::new(Some(endpoint)),
            closed: AtomicBool::new(false),
            epoch: fork::epoch(),
            serial: AtomicU64::new(1),
            orphans: Mutex::default(),
            has_orphans: AtomicBool::new(false),
            begun: Mutex::default(),
            wake_queues: Mutex::default(),
        });
        enrol(&STATES, &state);
        state
    }

    /// A number that is greater than all earlier ones.
    #[inline]
    pub fn next_serial(&self) -> u64 {
        self.serial.fetch_add(1, Relaxed)
    }

    #[inline]
    pub fn check_process(&self) -> Result<(), Failure> {
        if self.epoch == fork::epoch() { Ok(()) } else { Err(Failure::Forked) }
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    /// Uses the core without the GIL.
    #[inline]
    pub fn call<T: Send>(
        &self,
        py: Python<'_>,
        action: impl Send + FnOnce(&SharedEndpoint) -> T,
    ) -> Result<T, Failure> {
        self.check_process()?;
        py.detach(|| {
            let endpoint = self.endpoint.read().unwrap_or_else(PoisonError::into_inner);
            endpoint.as_ref().map(action).ok_or(Failure::Closed)
        })
    }

    /// The same for what takes no time. Getting the GIL back from a busy thread takes 5 ms.
    #[inline]
    pub fn call_briefly<T: Send>(
        &self,
        py: Python<'_>,
        action: impl Send + FnOnce(&SharedEndpoint) -> T,
    ) -> Result<T, Failure> {
        self.check_process()?;
        match self.endpoint.try_read() {
            Ok(endpoint) => match &*endpoint {
                Some(endpoint) => Ok(action(endpoint)),
                None => Err(Failure::Closed),
            },
            Err(_) => self.call(py, action),
        }
    }

    /// Keeps an operation's buffers until it has ended.
    pub fn adopt(&self, py: Python<'_>, mut operation: Operation) {
        if !operation.has_ended() && !operation.wind_up(py, self, WaitMode::NOW) {
            lock(&self.orphans).push_back(operation);
            self.has_orphans.store(true, Relaxed);
        }
    }

    /// Lets go of the orphans that have ended, up to the first that has not. That goes to the back.
    #[inline]
    pub fn reap(&self, py: Python<'_>) {
        if self.has_orphans.load(Relaxed) {
            self.reap_some(py);
        }
    }

    #[cold]
    fn reap_some(&self, py: Python<'_>) {
        let next = || lock(&self.orphans).pop_front();
        while let Some(mut orphan) = next() {
            if !orphan.wind_up(py, self, WaitMode::NOW) {
                lock(&self.orphans).push_back(orphan);
                return self.has_orphans.store(true, Relaxed);
            }
        }
        self.has_orphans.store(false, Relaxed);
    }

    pub fn wake_at_close(&self, queue: &Arc<WakeQueue>) {
        enrol(&self.wake_queues, queue);
    }

    pub fn close(&self, py: Python<'_>) {
        self.closed.store(true, Relaxed);
        if self.check_process().is_ok() {
            py.detach(|| {
                *self.endpoint.write().unwrap_or_else(PoisonError::into_inner) = None;
            });
            let wake_queues = std::mem::take(&mut *lock(&self.wake_queues));
            wake_queues.iter().filter_map(Weak::upgrade).for_each(|queue| queue.wake_all());
        }
        let begun = std::mem::take(&mut *lock(&self.begun));
        begun.into_values().for_each(|incoming| incoming.abandon(py, self));
        self.reap_some(py);
    }
}

impl Drop for EndpointState {
    fn drop(&mut self) {
        Python::attach(|py| self.close(py));
    }
}

fn enrol<T>(list: &Mutex<Vec<Weak<T>>>, member: &Arc<T>) {
    let mut list = lock(list);
    list.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(member));
    list.push(Arc::downgrade(member));
}

/// Closes every endpoint, while the buffers and the GPU's driver are still there.
#[pyfunction]
#[pyo3(name = "_close_all")]
pub fn close_all(py: Python<'_>) {
    EXITING.get_or_init(|| std::thread::current().id());
    let states = std::mem::take(&mut *lock(&STATES));
    states.iter().filter_map(Weak::upgrade).for_each(|state| state.close(py));
}

/// Whether another thread is ending the interpreter.
pub fn is_left_behind() -> bool {
    EXITING.get().is_some_and(|thread| *thread != std::thread::current().id())
}
