//! The class `CollectiveRequest`.

use std::sync::{Arc, Mutex};
use std::task::Poll;

use nearwire::ErrorKind;
use nearwire_groups::{Member, Patience};
use pyo3::prelude::*;

use crate::arguments::Timeout;
use crate::failure::Failure;
use crate::group::together;
use crate::guarded::lock;
use crate::kept;
use crate::loop_waker::LoopWaker;
use crate::state::EndpointState;
use crate::view::View;

/// A collective in progress, which keeps its arrays alive. It can be awaited, and goes on if it is
/// dropped.
#[pyclass(frozen, weakref, module = "nearwire")]
pub struct CollectiveRequest {
    state: Arc<EndpointState>,
    pending: Arc<nearwire_groups::CollectiveRequest<()>>,
    /// Its arrays until it has ended, and then whether one of them had moved. Only with the GIL.
    views: Mutex<(Vec<View>, bool)>,
}

impl CollectiveRequest {
    pub fn new(
        state: &Arc<EndpointState>,
        pending: nearwire_groups::CollectiveRequest<()>,
        views: Vec<View>,
    ) -> Self {
        kept::pass_stray();
        Self { state: Arc::clone(state), pending: pending.into(), views: (views, false).into() }
    }

    fn conclude(&self, py: Python<'_>, result: nearwire::Result<()>) -> PyResult<()> {
        let views = std::mem::take(&mut lock(&self.views).0);
        if views.iter().any(|view| view.has_moved(py)) {
            lock(&self.views).1 = true;
        }
        let has_moved = lock(&self.views).1;
        result.map_err(Failure::Core)?;
        if has_moved { Err(Failure::Moved.into()) } else { Ok(()) }
    }
}

#[pymethods]
impl CollectiveRequest {
    /// Waits for it to end. After this wait's `TimeoutError`, or Ctrl-C, it is still pending.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<()> {
        if self.pending.test().is_none() {
            let wait = |member: Member<'_>| match self.pending.wait(member) {
                Err(_) if self.pending.test().is_some() => Ok(()),
                other => other,
            };
            together(py, &self.state, timeout, wait)?;
        }
        self.test(py).map(drop)
    }

    /// Whether it has ended. It raises if it has failed.
    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        self.pending.test().map_or(Ok(false), |result| self.conclude(py, result).map(|()| true))
    }

    /// Ends it, and says whether that was in time. That breaks the group for all its members.
    fn cancel(&self, py: Python<'_>) -> bool {
        self.pending.cancel();
        let result = py.detach(|| self.pending.wait(Member::alone(Patience::new(None))));
        result.is_err_and(|why| why.kind() == ErrorKind::Cancelled)
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let coroutine = this.py().import("nearwire._asyncio")?.call_method1("complete", (this,))?;
        coroutine.call_method0("__await__")
    }

    fn _poll(&self, py: Python<'_>, waker: &LoopWaker, key: u64) -> PyResult<Option<bool>> {
        match self.pending.poll_result(&self.state.waker(waker, key)) {
            Poll::Ready(result) => self.conclude(py, result).map(|()| Some(true)),
            Poll::Pending => Ok(None),
        }
    }
}

impl Drop for CollectiveRequest {
    fn drop(&mut self) {
        let views = std::mem::take(&mut lock(&self.views).0);
        if self.pending.test().is_none() {
            kept::keep_started(Arc::clone(&self.pending), views);
        }
    }
}
