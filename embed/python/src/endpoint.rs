//! The class `Endpoint`.

use std::sync::Arc;

use nearwire::{Address, SharedEndpoint};
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::{Number, Timeout, ranks};
use crate::async_call::{AsyncCall, Call};
use crate::failure::Failure;
use crate::group::Group;
use crate::heap::Block;
use crate::loop_waker::finish;
use crate::messenger::Messenger;
use crate::news::{self, Event};
use crate::ranks::Ranks;
use crate::state::EndpointState;
use crate::view::{Readiness, Terms, address_of};
use crate::wait::{Pending, in_time};

/// Sends and receives messages. `join` and `open` make one, and any thread may use it.
#[pyclass(frozen, extends = Messenger, module = "nearwire")]
pub struct Endpoint {
    state: Arc<EndpointState>,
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
    pub fn new(py: Python<'_>, endpoint: SharedEndpoint) -> PyResult<Py<Self>> {
        let (address, rank, size) =
            (endpoint.address().to_string(), endpoint.rank(), endpoint.size());
        let state = EndpointState::new(endpoint);
        let messenger = Messenger::base(&state, Ranks::PEERS);
        Py::new(py, messenger.add_subclass(Self { state, address, rank, size }))
    }

    fn start_connect(&self, py: Python<'_>, address: &str) -> PyResult<Pending<usize>> {
        let address =
            address.parse().or_else(|_| Address::named(address)).map_err(Failure::Core)?;
        self.state.call(py, |endpoint| Ok(Pending::new(endpoint.connect_async(&address))))
    }
}

#[pymethods]
impl Endpoint {
    /// Whether it has been closed.
    #[getter]
    fn closed(&self) -> bool {
        self.state.core().is_closed()
    }

    /// Sends itself bytes as an array message, for the tests of malformed ones.
    #[cfg(feature = "sim")]
    fn _send_header(&self, py: Python<'_>, header: &[u8]) -> PyResult<()> {
        let to = nearwire::to(self.rank).data(crate::array_wire::Content::Array.data());
        self.state.call(py, |endpoint| endpoint.send(header, to).map(drop))
    }

    /// Forms a group of these peers in this order, or of the whole job. Each of them must call it.
    #[pyo3(signature = (peers = None, *, timeout = None))]
    fn group(
        &self,
        py: Python<'_>,
        peers: Option<&Bound<'_, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Py<Group>> {
        let peers = peers.map_or_else(|| Ok((0..self.size).collect()), ranks)?;
        Group::form(py, &self.state, &peers, timeout)
    }

    /// Waits until every rank of the job has called this. After a timeout or Ctrl-C, the next call
    /// goes on with the same barrier.
    #[pyo3(signature = (*, timeout = None))]
    fn barrier(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<()> {
        self.state
            .wait(py, timeout, |endpoint, limit| in_time(endpoint.barrier_for(limit)))?
            .ok_or_else(|| PyTimeoutError::new_err("the barrier is not over: its timeout ran out"))
    }

    /// `barrier` as a coroutine.
    fn barrier_async<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let pending = self.state.call(py, |endpoint| Ok(Pending::new(endpoint.barrier_async())))?;
        let call = AsyncCall::new(&self.state, Call::Barrier(pending));
        py.import("nearwire._asyncio")?.call_method1("complete", (call,))
    }

    /// Connects to another endpoint's `address` or name, and returns its peer number. The other
    /// side need not connect in turn.
    fn connect(&self, py: Python<'_>, address: &str) -> PyResult<usize> {
        let mut pending = self.start_connect(py, address)?;
        let peer = self.state.wait(py, None, |_, limit| pending.wait(limit))?;
        Ok(peer.ok_or(Failure::Closed)?)
    }

    /// `connect` as a coroutine.
    fn connect_async<'py>(&self, py: Python<'py>, address: &str) -> PyResult<Bound<'py, PyAny>> {
        finish(py, AsyncCall::new(&self.state, Call::Connect(self.start_connect(py, address)?)))
    }

    /// Ends a connection. Pending operations with that peer fail on both sides.
    fn disconnect(&self, py: Python<'_>, peer: Number) -> PyResult<()> {
        self.state.call(py, |endpoint| endpoint.disconnect(peer.0 as usize))
    }

    /// The numbers of the peers that are connected now, without its own.
    fn peers(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        self.state.call(py, SharedEndpoint::peers)
    }

    /// Waits for the oldest news of a peer that has joined or left. Each event is given once.
    #[pyo3(signature = (*, timeout = None))]
    fn peer_event(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Event> {
        let event =
            self.state.wait(py, timeout, |endpoint, limit| endpoint.peer_event(Some(limit)))?;
        event.map(Event).ok_or_else(|| {
            PyTimeoutError::new_err("no peer has joined or left: the timeout ran out")
        })
    }

    /// `peer_event` as a coroutine. Cancelling it loses no event.
    fn peer_event_async<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let pending =
            self.state.call(py, |endpoint| Ok(Pending::new(endpoint.peer_event_async())))?;
        finish(py, AsyncCall::new(&self.state, Call::PeerEvent(pending)))
    }

    /// What it has carried, and what was refused.
    fn counters<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        news::counters(py, &self.state.call(py, SharedEndpoint::counters)?)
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
        let block = Block(self.state.call(py, |endpoint| endpoint.alloc(len))?);
        numpy.call_method1("lay_over", (block, shape, dtype))
    }

    /// Makes what `cudaMallocAsync` allocates on this GPU from now on exportable, so that it goes
    /// by `gpu-ipc`. It replaces the GPU's current pool, for the whole process.
    fn make_pool_exportable(&self, py: Python<'_>, gpu: u32) -> PyResult<()> {
        self.state.call(py, |endpoint| endpoint.make_pool_exportable(gpu))
    }

    /// Has peers close what they keep open of the GPU allocation that holds a buffer or an address,
    /// and closes what this process keeps open of theirs.
    #[pyo3(signature = (buffer = None))]
    fn release_device(&self, py: Python<'_>, buffer: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let terms = Terms { gpus: self.state.core().gpus(), readiness: Readiness::Ready };
        let address = buffer.map_or(Ok(0), |buffer| address_of(buffer, terms))?;
        self.state.call(py, |endpoint| endpoint.release_device(address as *const _))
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
