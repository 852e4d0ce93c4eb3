//! The class `Messenger`: the calls for messages, which endpoints and groups share.
#![allow(clippy::too_many_arguments, reason = "they are Python's keywords")]

use std::sync::Arc;

use nearwire::To;
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;

use crate::arguments::{Number, Space, Timeout};
use crate::array_request::ArrayRequest;
use crate::arrays::Outgoing;
use crate::async_call::{AsyncCall, Call};
use crate::failure::Failure;
use crate::guarded::Guarded;
use crate::loop_waker::finish;
use crate::operation::Operation;
use crate::quick::{self, Spare};
use crate::ranks::Ranks;
use crate::recv_array::ArrayReceive;
use crate::recv_bytes::BytesReceive;
use crate::request::Request;
use crate::state::EndpointState;
use crate::status::Status;
use crate::stream_work::StreamWork;
use crate::view::{Access, Readiness, Terms, View};
use crate::wait::in_time;

/// An endpoint or a group, which sends and receives by its own ranks.
#[pyclass(frozen, subclass, weakref, module = "nearwire")]
pub struct Messenger {
    state: Arc<EndpointState>,
    ranks: Ranks,
    spare: Spare,
}

impl Messenger {
    pub fn base(state: &Arc<EndpointState>, ranks: Ranks) -> PyClassInitializer<Self> {
        Self { state: Arc::clone(state), ranks, spare: Spare::default() }.into()
    }

    #[inline(always)]
    fn view(
        &self,
        buffer: &Bound<'_, PyAny>,
        access: Access,
        ready: bool,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<View> {
        let readiness = Readiness::of(ready, stream)?;
        View::of(buffer, access, Terms { gpus: self.state.core().gpus(), readiness })
    }

    #[inline(always)]
    fn start(
        &self,
        py: Python<'_>,
        mut view: View,
        start: impl FnOnce(&Guarded, View) -> Result<Operation, Failure>,
    ) -> PyResult<Request> {
        let work = StreamWork::on(py, self.state.core(), std::slice::from_mut(&mut view))?;
        self.state.reap(py);
        Ok(Request::new(&self.state, &self.ranks, start(self.state.core(), view)?, work))
    }

    fn send_tree(
        &self,
        py: Python<'_>,
        mut message: Outgoing,
        to: To,
        timeout: Option<Timeout>,
    ) -> PyResult<Status> {
        self.state.reap(py);
        let timeout = message.outwait(py, self.state.core(), timeout)?;
        let (send, work) = message.start(py, self.state.core(), to)?;
        self.state.run(py, &self.ranks, send, &work, timeout)
    }

    fn start_tree(&self, py: Python<'_>, message: Outgoing, to: To) -> PyResult<Request> {
        self.state.reap(py);
        let (send, work) = message.start(py, self.state.core(), to)?;
        Ok(Request::new(&self.state, &self.ranks, send, work))
    }
}

#[pymethods]
impl Messenger {
    /// Sends a buffer's bytes, and returns once the receiver can get them without this process.
    #[pyo3(signature = (buffer, dest, tag = Number(0), *, space = Space(0), timeout = None, ready = false, stream = None))]
    #[pyo3(
        text_signature = "($self, buffer, dest, tag=0, *, space=0, timeout=None, ready=False, stream=None)"
    )]
    fn send(
        &self,
        buffer: &Bound<'_, PyAny>,
        dest: Number,
        tag: Number,
        space: Space,
        timeout: Option<Timeout>,
        ready: bool,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Py<Status>> {
        let (py, view) = (buffer.py(), self.view(buffer, Access::Read, ready, stream)?);
        let to = (dest, tag, space);
        self.spare.hold(py, quick::send(py, &self.state, &self.ranks, view, to, timeout)?)
    }

    /// Receives a message into the start of a buffer. None takes any source, or any tag.
    #[pyo3(signature = (buffer, source = None, tag = None, *, space = Space(0), timeout = None, ready = false, stream = None))]
    #[pyo3(
        text_signature = "($self, buffer, source=None, tag=None, *, space=0, timeout=None, ready=False, stream=None)"
    )]
    fn recv(
        &self,
        buffer: &Bound<'_, PyAny>,
        source: Option<Number>,
        tag: Option<Number>,
        space: Space,
        timeout: Option<Timeout>,
        ready: bool,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Py<Status>> {
        let (py, view) = (buffer.py(), self.view(buffer, Access::Write, ready, stream)?);
        let from = (source, tag, space);
        self.spare.hold(py, quick::receive(py, &self.state, &self.ranks, view, from, timeout)?)
    }

    /// Starts a `send`.
    #[pyo3(signature = (buffer, dest, tag = Number(0), *, space = Space(0), ready = false, stream = None))]
    #[pyo3(text_signature = "($self, buffer, dest, tag=0, *, space=0, ready=False, stream=None)")]
    fn isend(
        &self,
        buffer: &Bound<'_, PyAny>,
        dest: Number,
        tag: Number,
        space: Space,
        ready: bool,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Request> {
        let (py, view) = (buffer.py(), self.view(buffer, Access::Read, ready, stream)?);
        let to = self.ranks.to(dest, tag, space)?;
        self.start(py, view, |core, view| Operation::send(py, core, view, to))
    }

    /// Starts a `recv`.
    #[pyo3(signature = (buffer, source = None, tag = None, *, space = Space(0), ready = false, stream = None))]
    #[pyo3(
        text_signature = "($self, buffer, source=None, tag=None, *, space=0, ready=False, stream=None)"
    )]
    fn irecv(
        &self,
        buffer: &Bound<'_, PyAny>,
        source: Option<Number>,
        tag: Option<Number>,
        space: Space,
        ready: bool,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Request> {
        let (view, wanted) = (
            self.view(buffer, Access::Write, ready, stream)?,
            self.ranks.wanted(source, tag, space)?,
        );
        let py = buffer.py();
        self.start(py, view, |core, view| {
            Operation::receive(py, core, view, wanted.within(None), false)
        })
    }

    /// Sends an array with its shape and dtype, or dicts, lists and tuples of arrays and plain values.
    #[pyo3(signature = (value, dest, tag = Number(0), *, space = Space(0), timeout = None, ready = false, stream = None))]
    #[pyo3(
        text_signature = "($self, value, dest, tag=0, *, space=0, timeout=None, ready=False, stream=None)"
    )]
    fn send_array(
        &self,
        py: Python<'_>,
        value: &Bound<'_, PyAny>,
        dest: Number,
        tag: Number,
        space: Space,
        timeout: Option<Timeout>,
        ready: bool,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Status> {
        let message = Outgoing::array(self.state.core(), value, Readiness::of(ready, stream)?)?;
        self.send_tree(py, message, self.ranks.to(dest, tag, space)?, timeout)
    }

    /// Starts a `send_array`.
    #[pyo3(signature = (value, dest, tag = Number(0), *, space = Space(0), ready = false, stream = None))]
    #[pyo3(text_signature = "($self, value, dest, tag=0, *, space=0, ready=False, stream=None)")]
    fn isend_array(
        &self,
        py: Python<'_>,
        value: &Bound<'_, PyAny>,
        dest: Number,
        tag: Number,
        space: Space,
        ready: bool,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Request> {
        let message = Outgoing::array(self.state.core(), value, Readiness::of(ready, stream)?)?;
        self.start_tree(py, message, self.ranks.to(dest, tag, space)?)
    }

    /// Receives what `send_array` sent into the arrays of `out`, or into new ones, on `device` or
    /// else where they were.
    #[pyo3(signature = (source = None, tag = None, *, space = Space(0), device = None, out = None, timeout = None, with_status = false))]
    #[pyo3(
        text_signature = "($self, source=None, tag=None, *, space=0, device=None, out=None, timeout=None, with_status=False)"
    )]
    fn recv_array(
        &self,
        py: Python<'_>,
        source: Option<Number>,
        tag: Option<Number>,
        space: Space,
        device: Option<Py<PyAny>>,
        out: Option<Py<PyAny>>,
        timeout: Option<Timeout>,
        with_status: bool,
    ) -> PyResult<Py<PyAny>> {
        let wanted = self.ranks.wanted(source, tag, space)?;
        ArrayReceive::array(&self.state, wanted, (device, out), with_status)?.run(py, timeout)
    }

    /// Starts a `recv_array`. The request's `value` is what it has received.
    #[pyo3(signature = (source = None, tag = None, *, space = Space(0), device = None, out = None))]
    #[pyo3(text_signature = "($self, source=None, tag=None, *, space=0, device=None, out=None)")]
    fn irecv_array(
        &self,
        py: Python<'_>,
        source: Option<Number>,
        tag: Option<Number>,
        space: Space,
        device: Option<Py<PyAny>>,
        out: Option<Py<PyAny>>,
    ) -> PyResult<Request> {
        let wanted = self.ranks.wanted(source, tag, space)?;
        let receive = ArrayReceive::array(&self.state, wanted, (device, out), false)?;
        Ok(Request::of_array(&self.state, ArrayRequest::start(py, receive)?))
    }

    /// `recv_array` as a coroutine. Cancelling it leaves the message for the next receive.
    #[pyo3(signature = (source = None, tag = None, *, space = Space(0), device = None, out = None, with_status = false))]
    #[pyo3(
        text_signature = "($self, source=None, tag=None, *, space=0, device=None, out=None, with_status=False)"
    )]
    fn recv_array_async<'py>(
        &self,
        py: Python<'py>,
        source: Option<Number>,
        tag: Option<Number>,
        space: Space,
        device: Option<Py<PyAny>>,
        out: Option<Py<PyAny>>,
        with_status: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let wanted = self.ranks.wanted(source, tag, space)?;
        ArrayReceive::array(&self.state, wanted, (device, out), with_status)?.coroutine(py)
    }

    /// Sends anything that pickles. The arrays inside it travel beside the pickle.
    #[pyo3(signature = (value, dest, tag = Number(0), *, space = Space(0), timeout = None))]
    #[pyo3(text_signature = "($self, value, dest, tag=0, *, space=0, timeout=None)")]
    fn send_object(
        &self,
        py: Python<'_>,
        value: &Bound<'_, PyAny>,
        dest: Number,
        tag: Number,
        space: Space,
        timeout: Option<Timeout>,
    ) -> PyResult<Status> {
        let message = Outgoing::object(self.state.core(), value)?;
        self.send_tree(py, message, self.ranks.to(dest, tag, space)?, timeout)
    }

    /// Starts a `send_object`.
    #[pyo3(signature = (value, dest, tag = Number(0), *, space = Space(0)))]
    #[pyo3(text_signature = "($self, value, dest, tag=0, *, space=0)")]
    fn isend_object(
        &self,
        py: Python<'_>,
        value: &Bound<'_, PyAny>,
        dest: Number,
        tag: Number,
        space: Space,
    ) -> PyResult<Request> {
        let message = Outgoing::object(self.state.core(), value)?;
        self.start_tree(py, message, self.ranks.to(dest, tag, space)?)
    }

    /// Receives and unpickles what `send_object` sent, which can run any code of the sender's choice.
    #[pyo3(signature = (source = None, tag = None, *, space = Space(0), timeout = None, with_status = false))]
    #[pyo3(
        text_signature = "($self, source=None, tag=None, *, space=0, timeout=None, with_status=False)"
    )]
    fn recv_object(
        &self,
        py: Python<'_>,
        source: Option<Number>,
        tag: Option<Number>,
        space: Space,
        timeout: Option<Timeout>,
        with_status: bool,
    ) -> PyResult<Py<PyAny>> {
        let wanted = self.ranks.wanted(source, tag, space)?;
        ArrayReceive::object(&self.state, wanted, with_status).run(py, timeout)
    }

    /// `recv_object` as a coroutine. Cancelling it leaves the message for the next receive.
    #[pyo3(signature = (source = None, tag = None, *, space = Space(0), with_status = false))]
    #[pyo3(text_signature = "($self, source=None, tag=None, *, space=0, with_status=False)")]
    fn recv_object_async<'py>(
        &self,
        py: Python<'py>,
        source: Option<Number>,
        tag: Option<Number>,
        space: Space,
        with_status: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let wanted = self.ranks.wanted(source, tag, space)?;
        ArrayReceive::object(&self.state, wanted, with_status).coroutine(py)
    }

    /// Receives a message of any length into new bytes.
    #[pyo3(signature = (source = None, tag = None, *, space = Space(0), timeout = None, with_status = false))]
    #[pyo3(
        text_signature = "($self, source=None, tag=None, *, space=0, timeout=None, with_status=False)"
    )]
    fn recv_bytes(
        &self,
        py: Python<'_>,
        source: Option<Number>,
        tag: Option<Number>,
        space: Space,
        timeout: Option<Timeout>,
        with_status: bool,
    ) -> PyResult<Py<PyAny>> {
        BytesReceive::new(&self.state, self.ranks.wanted(source, tag, space)?, with_status)
            .run(py, timeout)
    }

    /// `recv_bytes` as a coroutine. Cancelling it leaves the message for the next receive.
    #[pyo3(signature = (source = None, tag = None, *, space = Space(0), with_status = false))]
    #[pyo3(text_signature = "($self, source=None, tag=None, *, space=0, with_status=False)")]
    fn recv_bytes_async<'py>(
        &self,
        py: Python<'py>,
        source: Option<Number>,
        tag: Option<Number>,
        space: Space,
        with_status: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        finish(
            py,
            BytesReceive::new(&self.state, self.ranks.wanted(source, tag, space)?, with_status),
        )
    }

    /// Waits for a message, and leaves it for a receive.
    #[pyo3(signature = (source = None, tag = None, *, space = Space(0), timeout = None))]
    #[pyo3(text_signature = "($self, source=None, tag=None, *, space=0, timeout=None)")]
    fn probe(
        &self,
        py: Python<'_>,
        source: Option<Number>,
        tag: Option<Number>,
        space: Space,
        timeout: Option<Timeout>,
    ) -> PyResult<Status> {
        let wanted = self.ranks.wanted(source, tag, space)?;
        let found = self.state.wait(py, timeout, |endpoint, limit| {
            Ok(in_time(endpoint.peek(wanted.within(Some(Timeout(limit))))).transpose())
        })?;
        found
            .map(|found| self.ranks.tell(found.map(Status::received).map_err(Failure::Core)))
            .transpose()?
            .ok_or_else(|| PyTimeoutError::new_err(wanted.timed_out("probe of")))
    }

    /// `probe` as a coroutine.
    #[pyo3(signature = (source = None, tag = None, *, space = Space(0)))]
    #[pyo3(text_signature = "($self, source=None, tag=None, *, space=0)")]
    fn probe_async<'py>(
        &self,
        py: Python<'py>,
        source: Option<Number>,
        tag: Option<Number>,
        space: Space,
    ) -> PyResult<Bound<'py, PyAny>> {
        finish(py, AsyncCall::new(&self.state, Call::probe(self.ranks.wanted(source, tag, space)?)))
    }
}
