//! The class `Request`.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Waker;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::arguments::Timeout;
use crate::array_request::ArrayRequest;
use crate::failure::Failure;
use crate::guarded::lock;
use crate::loop_waker::LoopWaker;
use crate::operation::Operation;
use crate::ranks::Ranks;
use crate::state::EndpointState;
use crate::status::Status;
use crate::stream_work::StreamWork;
use crate::wait::{SLICE, WaitMode, in_slices};

/// A send or a receive in progress, which keeps its buffer alive. It can be awaited.
///
/// Dropping it before its result is known cancels a receive, and lets a send go on.
#[pyclass(frozen, weakref, module = "nearwire")]
pub struct Request {
    state: Arc<EndpointState>,
    /// Those of its operation.
    ranks: Ranks,
    /// Held by the one thread that takes a step, also while that is without the GIL.
    operation: Mutex<Option<Operation>>,
    /// In place of an operation, for `irecv_array`.
    array: Option<Arc<ArrayRequest>>,
    // The rest is used only with the GIL.
    result: Mutex<Option<Result<Status, Failure>>>,
    cancelling: AtomicBool,
    /// The task that awaits it, which must hear of steps that others take.
    awaiter: Mutex<Option<Waker>>,
    work: StreamWork,
    is_send: bool,
}

impl Request {
    pub fn new(
        state: &Arc<EndpointState>,
        ranks: &Ranks,
        operation: Operation,
        work: StreamWork,
    ) -> Self {
        Self {
            work,
            ranks: ranks.clone(),
            is_send: operation.is_send(),
            state: Arc::clone(state),
            operation: Mutex::new(Some(operation)),
            array: None,
            result: Mutex::default(),
            cancelling: AtomicBool::new(false),
            awaiter: Mutex::default(),
        }
    }

    pub fn of_array(state: &Arc<EndpointState>, array: Arc<ArrayRequest>) -> Self {
        let (operation, result, cancelling, awaiter, work) = Default::default();
        let (state, ranks, array) = (Arc::clone(state), Ranks::PEERS, Some(array));
        Self { state, ranks, operation, array, result, cancelling, awaiter, work, is_send: false }
    }

    fn step(&self, py: Python<'_>, mode: WaitMode<'_>) -> Option<Result<Status, Failure>> {
        if let known @ Some(_) = &*lock(&self.result) {
            return known.clone();
        }
        if let Err(forked) = self.state.core().check_process() {
            return Some(Err(forked));
        }
        if let Some(array) = &self.array {
            return array.step(py, mode, self.cancelling.load(Relaxed));
        }
        let Ok(mut operation) = self.operation.try_lock() else {
            if let WaitMode::Block(limit) = mode {
                py.detach(|| std::thread::sleep(limit.min(Duration::from_millis(1))));
            }
            return None;
        };
        let result = self.advance(py, operation.as_mut()?, mode);
        lock(&self.result).clone_from(&result);
        let ended = operation.take_if(|_| result.is_some());
        drop(operation);
        if ended.is_some() || matches!(mode, WaitMode::Block(_)) {
            lock(&self.awaiter).take().into_iter().for_each(Waker::wake);
        }
        result
    }

    fn advance(
        &self,
        py: Python<'_>,
        operation: &mut Operation,
        mode: WaitMode<'_>,
    ) -> Option<Result<Status, Failure>> {
        let core = self.state.core();
        if self.cancelling.load(Relaxed) {
            operation.cancel(py, core);
        }
        match operation.step(py, core, mode) {
            Ok(false) => None,
            Ok(true)
                if self.cancelling.load(Relaxed)
                    && !operation.is_truncated()
                    && operation.take_back(py, core) =>
            {
                Some(Err(Failure::Cancelled))
            }
            Ok(true) => Some(self.ranks.tell(operation.conclude(py, core))),
            Err(gone) => Some(Err(gone)),
        }
    }
}

#[pymethods]
impl Request {
    /// Waits for it to end. After a `TimeoutError` or Ctrl-C it is still pending.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Status> {
        in_slices(py, timeout, |limit| Ok(self.step(py, WaitMode::Block(limit)).transpose()?))?
            .ok_or_else(|| {
                let what = if self.is_send { "send" } else { "receive" };
                self.work.timed_out(&format!(
                    "the {what} is still pending, but the wait's timeout ran out"
                ))
            })
    }

    /// Gives its status if it has ended, and otherwise None.
    fn test(&self, py: Python<'_>) -> PyResult<Option<Status>> {
        Ok(self.step(py, WaitMode::NOW).transpose()?)
    }

    /// Ends it, and says whether that was in time. A receive leaves its message for the next one.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        self.cancelling.store(true, Relaxed);
        let result = in_slices(py, None, |limit| Ok(self.step(py, WaitMode::Block(limit))))?;
        Ok(result.is_some_and(|result| result.is_err_and(|failure| failure.is_cancelled())))
    }

    /// What `irecv_array` has received, once it has given its status.
    #[getter]
    fn value(&self) -> PyResult<&Py<PyAny>> {
        let text = "only a request from irecv_array has a value, once it has given its status";
        self.array.as_ref().and_then(|it| it.value()).ok_or_else(|| PyValueError::new_err(text))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(self.array.as_ref().and_then(|it| it.collectable()))?;
        // A thread that has the lock also has a reference, so this is no garbage.
        let Ok(operation) = self.operation.try_lock() else { return Ok(()) };
        let mut views = operation.iter().flat_map(Operation::views);
        views.try_for_each(|view| visit.call(view.collectable()))
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        crate::loop_waker::finish(this.py(), this)?.call_method0("__await__")
    }

    fn _poll(&self, py: Python<'_>, waker: &LoopWaker, key: u64) -> PyResult<Option<Status>> {
        let waker = self.state.waker(waker, key);
        let result = self.step(py, WaitMode::Wake(&waker));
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
                operation.cancel(py, self.state.core());
                if operation.wind_up(py, self.state.core(), WaitMode::Block(SLICE)) {
                    return;
                }
            }
            self.state.adopt(py, operation);
        });
    }
}
