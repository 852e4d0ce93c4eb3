//! One call of `recv_bytes`: a probe that claims a message, and a receive into bytes of its length.

use std::sync::Arc;

use nearwire::Message;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arguments::{Timeout, Wanted};
use crate::array_wire::is_plain;
use crate::failure::Failure;
use crate::loop_waker::LoopWaker;
use crate::operation::{BufferRequest, Kind, Operation};
use crate::state::EndpointState;
use crate::view::{Access, Readiness, Terms, View};
use crate::wait::{Probe, WaitMode, in_slices};

#[pyclass(name = "_BytesReceive", module = "nearwire._native")]
pub struct BytesReceive {
    state: Arc<EndpointState>,
    wanted: Wanted,
    with_status: bool,
    probe: Probe,
    claimed: Option<Message>,
    /// Python code sees the bytes only once they are filled.
    receive: Option<(Operation, Py<PyBytes>)>,
}

impl BytesReceive {
    pub fn new(state: &Arc<EndpointState>, wanted: Wanted, with_status: bool) -> Self {
        let probe = Probe::new(wanted.within(None), is_plain);
        Self { state: Arc::clone(state), wanted, with_status, probe, claimed: None, receive: None }
    }

    /// `Some` once the receive has ended. `take` then gives its result.
    fn step(&mut self, py: Python<'_>, mode: WaitMode<'_>) -> PyResult<Option<()>> {
        self.state.reap(py);
        let core = self.state.core();
        if self.receive.is_none() {
            self.claimed = core
                .call(py, |it| self.probe.step(it, mode))?
                .map_err(|why| self.wanted.unmet(why))?;
            let Some(message) = self.claimed else { return Ok(None) };
            let bytes = PyBytes::new_with(py, message.status().len(), |_| Ok(()))?;
            let terms = Terms { gpus: core.gpus(), readiness: Readiness::Implied };
            let view = View::of(&bytes, Access::Read, terms)?;
            let raw = view.raw();
            let request = core.call(py, |it| it.irecv(raw, message.claimed()))?;
            let request = BufferRequest::new(request, view);
            self.receive = Some((Operation::new(Kind::Receive, request), bytes.unbind()));
        }
        let Some((operation, _)) = &mut self.receive else { return Ok(None) };
        Ok(operation.step(py, core, mode)?.then_some(()))
    }

    fn take(&mut self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let (operation, bytes) = self.receive.take().ok_or(Failure::Cancelled)?;
        let status = self.wanted.ranks.tell(operation.conclude(py, self.state.core()))?;
        self.claimed = None;
        if self.with_status { (bytes, status).into_py_any(py) } else { Ok(bytes.into_any()) }
    }

    pub fn run(mut self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Py<PyAny>> {
        in_slices(py, timeout, |limit| self.step(py, WaitMode::Block(limit)))?
            .ok_or_else(|| PyTimeoutError::new_err(self.wanted.timed_out("receive from")))?;
        // A handler that raised as the call returns would take the message with it.
        py.check_signals()?;
        self.take(py)
    }
}

#[pymethods]
impl BytesReceive {
    fn _poll(
        &mut self,
        py: Python<'_>,
        waker: &LoopWaker,
        key: u64,
    ) -> PyResult<Option<Py<PyAny>>> {
        let waker = self.state.waker(waker, key);
        let ended = self.step(py, WaitMode::Wake(&waker));
        ended.and_then(|it| it.map(|()| self.take(py)).transpose()).inspect_err(|_| self.cancel(py))
    }

    /// Leaves the message, if one has been met, for the next receive.
    fn cancel(&mut self, py: Python<'_>) {
        self.probe = Probe::new(self.wanted.within(None), is_plain);
        let core = self.state.core();
        if let Some((mut operation, _)) = self.receive.take() {
            operation.cancel(py, core);
            // The claim can be given up only once the copy has stopped.
            while !operation.wind_up(py, core, WaitMode::Block(crate::wait::SLICE)) {}
        }
        if let Some(message) = self.claimed.take() {
            // An endpoint that is gone has no claims.
            let _ = core.call(py, |it| it.unprobe(message));
        }
    }
}

impl Drop for BytesReceive {
    fn drop(&mut self) {
        Python::attach(|py| self.cancel(py));
    }
}
