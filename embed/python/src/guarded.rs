//! The core's endpoint, behind a guard against `close` and `fork`.
//!
//! Every use of the core holds a read lock, and all but a loan hold it for one slice at most and
//! never take the GIL under it. `close` takes the write lock, so whoever finds the endpoint gone
//! knows that no copy can touch a buffer any more.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};
use std::thread::{self, ThreadId};
use std::time::Duration;

use nearwire::{Endings, SharedEndpoint};
use nearwire_ipc::Gpus;
use nearwire_shm::linux::fork;
use pyo3::prelude::*;

use crate::failure::Failure;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

// The GIL orders the atomics, so they are Relaxed.
pub struct Guarded {
    endpoint: RwLock<Option<SharedEndpoint>>,
    endings: Endings,
    closed: AtomicBool,
    recalled: AtomicBool,
    /// The threads that are in `lend`.
    borrowers: Mutex<Vec<ThreadId>>,
    epoch: u32,
    rank: usize,
    gpus: Arc<Gpus>,
    serial: AtomicU64,
}

impl Guarded {
    pub fn new(endpoint: SharedEndpoint) -> Self {
        Self {
            rank: endpoint.rank(),
            #[cfg(feature = "sim")]
            gpus: crate::sim::gpus(),
            #[cfg(not(feature = "sim"))]
            gpus: Gpus::system(),
            endings: endpoint.endings(),
            endpoint: RwLock::new(Some(endpoint)),
            closed: AtomicBool::new(false),
            recalled: AtomicBool::new(false),
            borrowers: Mutex::default(),
            epoch: fork::epoch(),
            serial: AtomicU64::new(1),
        }
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// For questions about buffers and streams, which need no turn at the core.
    #[inline]
    pub fn gpus(&self) -> &Arc<Gpus> {
        &self.gpus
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

    /// For the requests of an endpoint that is gone.
    pub fn endings(&self) -> &Endings {
        &self.endings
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

    /// `call` for a wait that runs Python code now and then. It must end once this `is_recalled`.
    pub fn lend<T: Send>(
        &self,
        py: Python<'_>,
        action: impl Send + FnOnce(&SharedEndpoint) -> T,
    ) -> Result<T, Failure> {
        self.check_process()?;
        if self.is_recalled() {
            return Err(Failure::Closed);
        }
        let own = thread::current().id();
        lock(&self.borrowers).push(own);
        let answer = self.call(py, action);
        let mut borrowers = lock(&self.borrowers);
        borrowers.iter().position(|it| *it == own).map(|at| borrowers.swap_remove(at));
        answer.and_then(|it| if self.is_recalled() { Err(Failure::Closed) } else { Ok(it) })
    }

    pub fn is_recalled(&self) -> bool {
        self.recalled.load(Relaxed)
    }

    /// Ends all loans before a close, whose wait for the lock would keep a borrower from reading
    /// again. False after a fork, and in a signal's handler that has interrupted a loan.
    pub fn recall(&self, py: Python<'_>) -> bool {
        self.recalled.store(true, Relaxed);
        if self.check_process().is_err() || lock(&self.borrowers).contains(&thread::current().id())
        {
            return false;
        }
        while !lock(&self.borrowers).is_empty() {
            py.detach(|| thread::sleep(Duration::from_millis(1)));
        }
        true
    }

    /// Withdraws the sends that are still pending, and fails if there were any.
    pub fn close(&self, py: Python<'_>) -> nearwire::Result<()> {
        self.closed.store(true, Relaxed);
        if !self.recall(py) {
            return Ok(());
        }
        py.detach(|| {
            let mut endpoint = self.endpoint.write().unwrap_or_else(PoisonError::into_inner);
            endpoint.take().map_or(Ok(()), SharedEndpoint::close_now)
        })
    }
}
