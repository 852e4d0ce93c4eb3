//! The class `Channel`.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nearwire_groups::{Enqueued, Patience, Stream};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};

use crate::arguments::Timeout;
use crate::channel_call::{ChannelCall, current_streams, named_stream};
use crate::collectives::{Arguments, Given};
use crate::failure::Failure;
use crate::kept::Kept;
use crate::patience::patiently;
use crate::state::{EndpointState, warn};
use crate::view::{Access, Readiness, Terms};

/// Messages and collectives that take their place in a GPU's stream, and can be captured in a graph.
///
/// A call only enqueues, so results count only after `check` or `synchronize`. Any error fails the
/// channel for good, on every rank.
#[pyclass(frozen, weakref, module = "nearwire")]
pub struct Channel {
    channel: nearwire_groups::Channel,
    kept: Kept,
    /// Those of all its calls so far. Relaxed, since the GIL orders it.
    libraries: AtomicU8,
    state: Arc<EndpointState>,
}

impl Channel {
    pub fn new(state: &Arc<EndpointState>, channel: nearwire_groups::Channel) -> Self {
        let (kept, libraries) = Default::default();
        Self { channel, kept, libraries, state: Arc::clone(state) }
    }

    #[cold]
    fn failure(&self, why: nearwire::Error) -> PyErr {
        if self.state.core().is_closed() { Failure::Closed } else { Failure::Core(why) }.into()
    }

    fn wait(
        &self,
        py: Python<'_>,
        timeout: Option<Timeout>,
        wait: impl Send + FnOnce(&nearwire_groups::Channel, Patience<'_>) -> nearwire::Result<()>,
    ) -> PyResult<()> {
        let is_closed = || self.state.core().is_closed();
        let (answer, signals) = py.detach(|| patiently(is_closed, timeout, &self.channel, wait));
        signals.and_then(|()| answer.map_err(|why| self.failure(why)))
    }

    /// `fill` reads the arguments, and `queue` is given what it has made of them.
    fn enqueue<T: Sync>(
        &self,
        py: Python<'_>,
        stream: Given<'_, '_>,
        fill: impl FnOnce(&mut ChannelCall<'_>) -> PyResult<T>,
        queue: impl Send
        + FnOnce(&ChannelCall<'_>, &T, Stream, Patience<'_>) -> nearwire::Result<Enqueued>,
    ) -> PyResult<()> {
        self.check()?;
        let mut call = ChannelCall::new(self.state.core().gpus());
        let read = || {
            let made = fill(&mut call)?;
            Ok((made, stream.map_or_else(|| call.implied_stream(py, self.gpu()), named_stream)?))
        };
        let (made, stream) =
            read().inspect_err(|why: &PyErr| self.channel.refuse(&why.to_string()))?;
        self.libraries.fetch_or(call.libraries, Relaxed);
        let mut enqueued = None;
        // Even a launch waits when its stream's queue is full.
        let outcome = self.wait(py, None, |_, patience| {
            enqueued = Some(queue(&call, &made, stream, patience)?);
            Ok(())
        });
        enqueued.into_iter().zip([call.views]).for_each(|(it, views)| self.kept.keep(it, views));
        outcome
    }

    fn messages(
        &self,
        py: Python<'_>,
        stream: Given<'_, '_>,
        fill: impl FnOnce(&mut ChannelCall<'_>) -> PyResult<()>,
    ) -> PyResult<()> {
        self.enqueue(py, stream, fill, |call, (), stream, patience| {
            let [sends, recvs] = call.sends_and_recvs();
            self.channel.exchange_with(sends, recvs, stream, patience)
        })
    }

    pub fn collective(
        &self,
        py: Python<'_>,
        given: &Arguments<'_, '_>,
        stream: Given<'_, '_>,
    ) -> PyResult<()> {
        let terms = Terms { gpus: self.state.core().gpus(), readiness: Readiness::Enqueued };
        let fill = |call: &mut ChannelCall<'_>| {
            call.is_collective = true;
            given.read((self.rank(), self.size()), terms, |array, access| call.view(array, access))
        };
        self.enqueue(py, stream, fill, |_, call, stream, patience| {
            self.channel.enqueue_with(call, stream, patience)
        })
    }

    fn close_within(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<()> {
        let closed = self.wait(py, timeout, |it, patience| it.close_with(patience));
        self.kept.sweep();
        closed
    }

    fn close_and_warn(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<()> {
        match self.close_within(py, timeout) {
            Err(why) if why.is_instance_of::<PyException>(py) => {
                warn(py, &why.value(py).to_string());
                Ok(())
            }
            other => other,
        }
    }
}

#[pymethods]
impl Channel {
    /// This member's rank in the group.
    #[getter]
    fn rank(&self) -> usize {
        self.channel.rank()
    }

    /// The size of the group.
    #[getter]
    fn size(&self) -> usize {
        self.channel.size()
    }

    /// The ranks that a call may name.
    #[getter]
    fn peers(&self) -> Vec<usize> {
        self.channel.peers().to_vec()
    }

    /// The ordinal of its GPU.
    #[getter]
    fn gpu(&self) -> u32 {
        self.channel.gpu()
    }

    /// How it carries its messages: "device-slots", "host-slots" or "blocking".
    #[getter]
    fn rung(&self) -> &'static str {
        self.channel.rung().name()
    }

    /// The higher rungs, each with the reason why it is not used.
    #[getter]
    fn passed_over<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.channel.passed_over().iter().map(|(rung, why)| (rung.name(), why)).into_py_dict(py)
    }

    /// Whether its ranks take turns on a GPU, as they do without MPS.
    #[getter]
    fn takes_turns(&self) -> bool {
        self.channel.takes_turns()
    }

    /// Enqueues a send, by default on the current stream of the buffer's library.
    #[pyo3(signature = (buffer, peer, *, stream = None))]
    fn send(
        &self,
        buffer: &Bound<'_, PyAny>,
        peer: &Bound<'_, PyAny>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        self.messages(buffer.py(), stream, |call| call.add(buffer, peer, Access::Read))
    }

    /// Enqueues a receive of exactly the buffer's length.
    #[pyo3(signature = (buffer, peer, *, stream = None))]
    fn recv(
        &self,
        buffer: &Bound<'_, PyAny>,
        peer: &Bound<'_, PyAny>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        self.messages(buffer.py(), stream, |call| call.add(buffer, peer, Access::Write))
    }

    /// Enqueues sends and receives that move side by side. Each is a tuple of a buffer and a peer,
    /// which may be None for no message.
    #[pyo3(signature = (sends = None, recvs = None, *, stream = None))]
    fn exchange(
        &self,
        py: Python<'_>,
        sends: Option<&Bound<'_, PyAny>>,
        recvs: Option<&Bound<'_, PyAny>>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        self.messages(py, stream, |call| {
            call.add_all(sends, Access::Read)?;
            call.add_all(recvs, Access::Write)
        })
    }

    /// Raises if the channel has failed, on any rank. It does not wait.
    fn check(&self) -> PyResult<()> {
        self.channel.check().map_err(|why| self.failure(why))
    }

    /// Waits for its plain calls, and for all that is on `stream` or else on the current stream of
    /// its arrays' library, such as a graph's replays. A timeout or Ctrl-C fails the channel.
    #[pyo3(signature = (timeout = None, *, stream = None))]
    fn synchronize(
        &self,
        py: Python<'_>,
        timeout: Option<Timeout>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        self.state.core().check_process()?;
        let mut streams = match (stream, self.libraries.load(Relaxed)) {
            (Some(named), _) => vec![named_stream(named)?],
            (None, 0) => current_streams(py, u8::MAX, self.gpu())?,
            (None, libraries) => current_streams(py, libraries, self.gpu())?,
        };
        if streams.is_empty() {
            streams.push(Stream::DEFAULT);
        }
        let started = Instant::now();
        streams.into_iter().try_for_each(|stream| {
            let left = timeout.map(|it| Timeout(it.0.saturating_sub(started.elapsed())));
            self.wait(py, left, |it, patience| it.synchronize_with(Some(stream), patience))
        })?;
        self.kept.sweep();
        Ok(())
    }

    /// Fails the channel on every rank, which frees every stream.
    fn abort(&self) {
        self.channel.abort();
    }

    /// Waits for its plain calls, up to the setting `linger`, and closes this rank's end. It cannot
    /// see a graph's replays, so `synchronize` those first.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.close_within(py, None)
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        match exception.iter().all(|part| part.is_none()) {
            true => self.close(exception.py()),
            false => self.close_and_warn(exception.py(), Some(Timeout(Duration::ZERO))),
        }
    }

    fn __repr__(&self) -> String {
        let (rank, size, gpu, rung) = (self.rank(), self.size(), self.gpu(), self.rung());
        format!("<nearwire.Channel: rank {rank} of {size} on GPU {gpu}, {rung}>")
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        Python::attach(|py| {
            // The last reference may go while an exception is on its way up.
            let raised = PyErr::take(py);
            self.close_and_warn(py, None).unwrap_or_else(|it| it.write_unraisable(py, None));
            raised.into_iter().for_each(|raised| raised.restore(py));
        });
    }
}
