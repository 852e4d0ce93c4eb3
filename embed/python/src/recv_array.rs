//! One call of `recv_array`.
//!
//! One that gives up puts the marker back and leaves the rest with the endpoint, as far as it has
//! come. Whichever receive meets that marker next goes on from there.

use std::sync::Arc;

use nearwire::Message;
use pyo3::prelude::*;

use crate::arguments::{Timeout, Wanted};
use crate::array_wire::{is_marker, key_of};
use crate::arrays::Incoming;
use crate::failure::Failure;
use crate::loop_waker::LoopWaker;
use crate::operation::BufferRequest;
use crate::state::EndpointState;
use crate::status::Status;
use crate::stream_work::StreamWork;
use crate::view::View;
use crate::wait::{Probe, WaitMode, in_slices};

#[pyclass(name = "_ArrayReceive", module = "nearwire._native")]
pub struct ArrayReceive {
    state: Arc<EndpointState>,
    wanted: Wanted,
    probe: Probe,
    device: Py<PyAny>,
    with_status: bool,
    incoming: Option<Incoming>,
}

impl ArrayReceive {
    pub fn new(
        state: &Arc<EndpointState>,
        wanted: Wanted,
        device: Py<PyAny>,
        with_status: bool,
    ) -> Self {
        let probe = Probe::new(wanted.within(None), is_marker);
        Self { state: Arc::clone(state), wanted, probe, device, with_status, incoming: None }
    }

    /// Looks for the next marker whose message is whole.
    fn meet(&mut self, py: Python<'_>, mode: WaitMode<'_>) -> Result<Option<Incoming>, Failure> {
        let (core, probe) = (self.state.core(), &mut self.probe);
        loop {
            let view = View::empty();
            let met = core.call(py, |endpoint| {
                let start = |it: Message| (it.status(), endpoint.irecv(view.raw(), it.claimed()));
                probe.step(endpoint, mode).map(|marker| marker.map(start))
            })??;
            let Some((marker, request)) = met else { return Ok(None) };
            let begun = self.state.resume(key_of(&marker));
            let (is_begun, mut incoming) =
                (begun.is_some(), begun.unwrap_or(Incoming::new(marker)));
            incoming.attach_marker(BufferRequest::new(request, view));
            if is_begun || core.call_briefly(py, |it| incoming.claim(it)).unwrap_or(false) {
                return Ok(Some(incoming));
            }
            self.state.abandon(py, incoming);
        }
    }

    /// The status, once the message is whole. `take` then gives it.
    fn step(&mut self, py: Python<'_>, mode: WaitMode<'_>) -> PyResult<Option<Status>> {
        self.state.reap(py);
        if self.incoming.is_none() {
            self.incoming = self.meet(py, mode)?;
        }
        let Some(incoming) = &mut self.incoming else { return Ok(None) };
        let result = incoming.advance(self.state.core(), self.device.bind(py), mode)?;
        if let Some(failed) = self.incoming.take_if(|_| matches!(result, Some(Err(_)))) {
            self.state.abandon(py, failed);
        }
        Ok(result.transpose()?)
    }

    fn take(&mut self, py: Python<'_>, status: Status) -> PyResult<Py<PyAny>> {
        let value = self.incoming.take().and_then(Incoming::into_value).unwrap_or(py.None());
        match self.with_status {
            true => Ok((value, status).into_pyobject(py)?.into_any().unbind()),
            false => Ok(value),
        }
    }

    pub fn run(mut self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Py<PyAny>> {
        let status = in_slices(py, timeout, |limit| self.step(py, WaitMode::Block(limit)))?;
        let status = status.ok_or_else(|| {
            let work = self.incoming.as_ref().and_then(Incoming::work);
            work.unwrap_or(&StreamWork::default()).timed_out(&self.wanted.timed_out("receive from"))
        })?;
        // A handler that raised as the call returns would take the message with it.
        py.check_signals()?;
        self.take(py, status)
    }
}

#[pymethods]
impl ArrayReceive {
    fn _poll(
        &mut self,
        py: Python<'_>,
        waker: &LoopWaker,
        key: u64,
    ) -> PyResult<Option<Py<PyAny>>> {
        let waker = self.state.waker(waker, key);
        let status = self.step(py, WaitMode::Wake(&waker)).inspect_err(|_| self.cancel(py))?;
        status.map(|status| self.take(py, status)).transpose()
    }

    /// Leaves the message, if one has been met, for the next receive.
    fn cancel(&mut self, py: Python<'_>) {
        self.probe = Probe::new(self.wanted.within(None), is_marker);
        self.incoming.take().into_iter().for_each(|incoming| self.state.suspend(py, incoming));
    }
}

impl Drop for ArrayReceive {
    fn drop(&mut self) {
        Python::attach(|py| self.cancel(py));
    }
}
