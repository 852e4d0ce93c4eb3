//! The class `Request`.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Waker;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::arguments::Timeout;
use crate::bell::Bell;
use crate::failure::Failure;
use crate::hub::{Hub, lock};
use crate::operation::Operation;
use crate::status::Status;
use crate::wait::{Pace, SLICE, in_slices};
use crate::work::Work;

/// A send or a receive in progress, which keeps its buffer alive. It can be awaited.
///
/// Dropping it before its result is known cancels a receive, and lets a send go on.
#[pyclass(frozen, weakref, module = "nearwire")]
pub struct Request {
    hub: Arc<Hub>,
    /// Held by the one thread that takes a step, also while that is without the GIL.
    operation: Mutex<Option<Operation>>,
    // The rest is used only with the GIL.
    result: Mutex<Option<Result<Status, Failure>>>,
    cancelling: AtomicBool,
    /// The task that awaits it, which must hear of steps that others take.
    awaiter: Mutex<Option<Waker>>,
    work: Work,
}

impl Request {
    pub fn new(hub: &Arc<Hub>, mut operation: Operation) -> Self {
        Self {
            work: std::mem::take(&mut operation.work),
            hub: Arc::clone(hub),
            operation: Mutex::new(Some(operation)),
            result: Mutex::default(),
            cancelling: AtomicBool::new(false),
            awaiter: Mutex::default(),
        }
    }

    fn step(&self, py: Python<'_>, pace: Pace<'_>) -> Option<Result<Status, Failure>> {
        if let known @ Some(_) = &*lock(&self.result) {
            return known.clone();
        }
        if let Err(forked) = self.hub.check_process() {
            return Some(Err(forked));
        }
        let Ok(mut operation) = self.operation.try_lock() else {
            if let Pace::Block(limit) = pace {
                py.detach(|| std::thread::sleep(limit.min(Duration::from_millis(1))));
            }
            return None;
        };
        let result = self.advance(py, operation.as_mut()?, pace);
        lock(&self.result).clone_from(&result);
        let ended = operation.take_if(|_| result.is_some());
        drop(operation);
        if ended.is_some() || matches!(pace, Pace::Block(_)) {
            lock(&self.awaiter).take().into_iter().for_each(Waker::wake);
        }
        result
    }

    fn advance(
        &self,
        py: Python<'_>,
        operation: &mut Operation,
        pace: Pace<'_>,
    ) -> Option<Result<Status, Failure>> {
        if self.cancelling.load(Relaxed) {
            operation.cancel(py, &self.hub);
        }
        match operation.step(py, &self.hub, pace) {
            Ok(false) => None,
            Ok(true) if self.cancelling.load(Relaxed) && operation.take_back(py, &self.hub) => {
                Some(Err(Failure::Cancelled))
            }
            Ok(true) => Some(operation.conclude(py, &self.hub)),
            Err(gone) => Some(Err(gone)),
        }
    }
}

#[pymethods]
impl Request {
    /// Waits for it to end. After a `TimeoutError` or Ctrl-C it is still pending.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Status> {
        in_slices(py, timeout, |limit| Ok(self.step(py, Pace::Block(limit)).transpose()?))?
            .ok_or_else(|| self.work.timed_out("the request goes on, but the timeout ran out"))
    }

    /// Gives its status if it has ended, and otherwise None.
    fn test(&self, py: Python<'_>) -> PyResult<Option<Status>> {
        Ok(self.step(py, Pace::NOW).transpose()?)
    }

    /// Ends it, and says whether that was in time. A receive leaves its message for the next one.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        self.cancelling.store(true, Relaxed);
        let result = in_slices(py, None, |limit| Ok(self.step(py, Pace::Block(limit))))?;
        Ok(result.is_some_and(|result| result.is_err_and(|failure| failure.is_cancelled())))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        // A thread that has the lock also has a reference, so this is no garbage.
        let Ok(operation) = self.operation.try_lock() else { return Ok(()) };
        let mut views = operation.iter().flat_map(Operation::views);
        views.try_for_each(|view| visit.call(view.collectable()))
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        crate::bell::finish(this.as_any())?.call_method0("__await__")
    }

    fn _poll(&self, py: Python<'_>, bell: &Bell, key: u64) -> PyResult<Option<Status>> {
        let waker = bell.waker(&self.hub, key);
        let result = self.step(py, Pace::Wake(&waker));
        if result.is_none() {
            *lock(&self.awaiter) = Some(waker);
        }
        Ok(result.transpose()?)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let operation = self.operation.get_mut().unwrap_or_else(PoisonError::into_inner);
        let Some(mut operation) = operation.take() else { return };
        Python::attach(|py| {
            if operation.is_receive() {
                operation.cancel(py, &self.hub);
                if operation.wind_up(py, &self.hub, Pace::Block(SLICE)) {
                    return;
                }
            }
            self.hub.adopt(py, operation);
        });
    }
}
