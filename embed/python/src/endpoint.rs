//! The class `Endpoint`.
#![allow(clippy::too_many_arguments, reason = "they are Python's keywords")]

use std::sync::Arc;
use std::time::Duration;

use nearwire::{Address, SharedEndpoint, To};
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::{Number, Space, Timeout, Wanted, destination};
use crate::array_request::ArrayRequest;
use crate::arrays::Outgoing;
use crate::async_call::{AsyncCall, Call};
use crate::failure::Failure;
use crate::guarded::Guarded;
use crate::heap::Block;
use crate::loop_waker::finish;
use crate::news::{self, Event};
use crate::operation::Operation;
use crate::quick::{self, Spare};
use crate::recv_array::ArrayReceive;
use crate::recv_bytes::BytesReceive;
use crate::request::Request;
use crate::state::EndpointState;
use crate::status::Status;
use crate::stream_work::StreamWork;
use crate::view::{Access, Readiness, Terms, View, address_of};
use crate::wait::{Pending, in_slices, in_time};

/// Sends and receives messages. `join` and `open` make one, and any thread may use it.
#[pyclass(frozen, weakref, module = "nearwire")]
pub struct Endpoint {
    state: Arc<EndpointState>,
    spare: Spare,
    /// The text by which another endpoint connects to this one.
    #[pyo3(get)]
    address: String,
    /// Its number in its job, which is also the peer number that reaches itself.
    #[pyo3(get)]
    rank: usize,
    /// The number of ranks in its job; 1 if it is in none.
    #[pyo3(get)]
    size: usize,
}

impl Endpoint {
    pub fn new(endpoint: SharedEndpoint) -> Self {
        Self {
            address: endpoint.address().to_string(),
            rank: endpoint.rank(),
            size: endpoint.size(),
            state: EndpointState::new(endpoint),
            spare: Spare::default(),
        }
    }

    fn call<T: Send>(
        &self,
        py: Python<'_>,
        action: impl Send + FnOnce(&SharedEndpoint) -> nearwire::Result<T>,
    ) -> PyResult<T> {
        self.state.reap(py);
        Ok(self.state.core().call(py, action)?.map_err(Failure::Core)?)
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
        Ok(Request::new(&self.state, start(self.state.core(), view)?, work))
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
        self.state.run(py, send, &work, timeout)
    }

    fn start_tree(&self, py: Python<'_>, message: Outgoing, to: To) -> PyResult<Request> {
        self.state.reap(py);
        let (send, work) = message.start(py, self.state.core(), to)?;
        Ok(Request::new(&self.state, send, work))
    }

    fn start_connect(&self, py: Python<'_>, address: &str) -> PyResult<Pending<usize>> {
        let address =
            address.parse().or_else(|_| Address::named(address)).map_err(Failure::Core)?;
        self.call(py, |endpoint| Ok(Pending::new(endpoint.connect_async(&address))))
    }

    /// Repeats a call of the core that is given a slice of time.
    fn wait<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Timeout>,
        mut slice: impl Send + FnMut(&SharedEndpoint, Duration) -> nearwire::Result<Option<T>>,
    ) -> PyResult<Option<T>> {
        in_slices(py, timeout, |limit| self.call(py, |endpoint| slice(endpoint, limit)))
    }
}

#[pymethods]
impl Endpoint {
    /// Whether it has been closed.
    #[getter]
    fn closed(&self) -> bool {
        self.state.core().is_closed()
    }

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
        self.spare.hold(py, quick::send(py, &self.state, view, (dest, tag, space), timeout)?)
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
        self.spare.hold(
            py,
            quick::receive(py, &self.state, view, Wanted { source, tag, space }, timeout)?,
        )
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
        self.start(py, view, |core, view| {
            Operation::send(py, core, view, destination(dest, tag, space, None))
        })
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
        let (view, wanted) =
            (self.view(buffer, Access::Write, ready, stream)?, Wanted { source, tag, space });
        let py = buffer.py();
        self.start(py, view, |core, view| Operation::receive(py, core, view, wanted, None, false))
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
        self.send_tree(py, message, destination(dest, tag, space, None), timeout)
    }

    /// Sends itself bytes as an array message, for the tests of malformed ones.
    #[cfg(feature = "sim")]
    fn _send_header(&self, py: Python<'_>, header: &[u8]) -> PyResult<()> {
        let to = nearwire::to(self.rank).data(crate::array_wire::Content::Array.data());
        self.call(py, |endpoint| endpoint.send(header, to).map(drop))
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
        self.start_tree(py, message, destination(dest, tag, space, None))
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
        let wanted = Wanted { source, tag, space };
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
        let wanted = Wanted { source, tag, space };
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
        let wanted = Wanted { source, tag, space };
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
        self.send_tree(py, message, destination(dest, tag, space, None), timeout)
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
        self.start_tree(py, message, destination(dest, tag, space, None))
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
        let wanted = Wanted { source, tag, space };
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
        let wanted = Wanted { source, tag, space };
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
        BytesReceive::new(&self.state, Wanted { source, tag, space }, with_status).run(py, timeout)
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
        finish(py, BytesReceive::new(&self.state, Wanted { source, tag, space }, with_status))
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
        let wanted = Wanted { source, tag, space };
        let found = self.wait(py, timeout, |endpoint, limit| {
            in_time(endpoint.peek(wanted.within(Some(Timeout(limit)))))
        })?;
        found
            .map(Status::received)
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
        finish(py, AsyncCall::new(&self.state, Call::probe(Wanted { source, tag, space })))
    }

    /// Waits until every rank of the job has called this. After a timeout or Ctrl-C, the next call
    /// goes on with the same barrier.
    #[pyo3(signature = (*, timeout = None))]
    fn barrier(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<()> {
        self.wait(py, timeout, |endpoint, limit| in_time(endpoint.barrier_for(limit)))?
            .ok_or_else(|| PyTimeoutError::new_err("the barrier is not over: its timeout ran out"))
    }

    /// `barrier` as a coroutine.
    fn barrier_async<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let pending = self.call(py, |endpoint| Ok(Pending::new(endpoint.barrier_async())))?;
        let call = AsyncCall::new(&self.state, Call::Barrier(pending));
        py.import("nearwire._asyncio")?.call_method1("barrier", (call,))
    }

    /// Connects to another endpoint's `address` or name, and returns its peer number. The other
    /// side need not connect in turn.
    fn connect(&self, py: Python<'_>, address: &str) -> PyResult<usize> {
        let mut pending = self.start_connect(py, address)?;
        let peer = self.wait(py, None, |_, limit| pending.wait(limit))?;
        Ok(peer.ok_or(Failure::Closed)?)
    }

    /// `connect` as a coroutine.
    fn connect_async<'py>(&self, py: Python<'py>, address: &str) -> PyResult<Bound<'py, PyAny>> {
        finish(py, AsyncCall::new(&self.state, Call::Connect(self.start_connect(py, address)?)))
    }

    /// Ends a connection. Pending operations with that peer fail on both sides.
    fn disconnect(&self, py: Python<'_>, peer: Number) -> PyResult<()> {
        self.call(py, |endpoint| endpoint.disconnect(peer.0 as usize))
    }

    /// The numbers of the peers that are connected now, without its own.
    fn peers(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        self.call(py, SharedEndpoint::peers)
    }

    /// Waits for the oldest news of a peer that has joined or left. Each event is given once.
    #[pyo3(signature = (*, timeout = None))]
    fn peer_event(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Event> {
        let event = self.wait(py, timeout, |endpoint, limit| endpoint.peer_event(Some(limit)))?;
        event.map(Event).ok_or_else(|| {
            PyTimeoutError::new_err("no peer has joined or left: the timeout ran out")
        })
    }

    /// `peer_event` as a coroutine. Cancelling it loses no event.
    fn peer_event_async<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let pending = self.call(py, |endpoint| Ok(Pending::new(endpoint.peer_event_async())))?;
        finish(py, AsyncCall::new(&self.state, Call::PeerEvent(pending)))
    }

    /// What it has carried, and what was refused.
    fn counters<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        news::counters(py, &self.call(py, SharedEndpoint::counters)?)
    }

    /// A zeroed NumPy array in the shared heap, from and into which a long message takes one copy.
    /// One of PyTorch's dtypes gives a tensor.
    #[pyo3(signature = (shape, dtype = None))]
    #[pyo3(text_signature = "($self, shape, dtype=None)")]
    fn alloc<'py>(
        &self,
        shape: &Bound<'py, PyAny>,
        dtype: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, numpy) = (shape.py(), shape.py().import("nearwire._numpy")?);
        let (shape, dtype, len): (Bound<'py, PyAny>, Bound<'py, PyAny>, usize) =
            numpy.call_method1("measure", (shape, dtype))?.extract()?;
        let block = Block(self.call(py, |endpoint| endpoint.alloc(len))?);
        numpy.call_method1("lay_over", (block, shape, dtype))
    }

    /// Makes what `cudaMallocAsync` allocates on this GPU from now on exportable, so that it goes
    /// by `gpu-ipc`. It replaces the GPU's current pool, for the whole process.
    fn make_pool_exportable(&self, py: Python<'_>, gpu: u32) -> PyResult<()> {
        self.call(py, |endpoint| endpoint.make_pool_exportable(gpu))
    }

    /// Has peers close what they keep open of the GPU allocation that holds a buffer or an address,
    /// and closes what this process keeps open of theirs.
    #[pyo3(signature = (buffer = None))]
    fn release_device(&self, py: Python<'_>, buffer: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let terms = Terms { gpus: self.state.core().gpus(), readiness: Readiness::Ready };
        let address = buffer.map_or(Ok(0), |buffer| address_of(buffer, terms))?;
        self.call(py, |endpoint| endpoint.release_device(address as *const _))
    }

    /// Waits for pending sends, up to the setting `linger`, and ends every connection. It raises if
    /// a send whose result nobody has taken was not delivered.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.state.close(py)
    }

    /// Closes at once, and withdraws pending sends. Completed sends can still be received.
    fn abort(&self, py: Python<'_>) {
        self.state.abort(py);
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        if exception.iter().all(|part| part.is_none()) {
            return self.state.close(exception.py());
        }
        self.state.abort_and_warn(exception.py());
        Ok(())
    }

    fn __aenter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("nearwire._asyncio")?.call_method1("enter", (this,))
    }

    #[pyo3(signature = (*exception))]
    fn __aexit__<'py>(
        this: &Bound<'py, Self>,
        exception: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("nearwire._asyncio")?.call_method1("leave", (this, exception))
    }

    fn __repr__(&self) -> String {
        let closed = if self.closed() { ", closed" } else { "" };
        format!("<nearwire.Endpoint: rank {} of {}{closed}>", self.rank, self.size)
    }
}
