//! Receiving an array message.
//!
//! A receive that gives up puts the marker back and leaves the rest with the endpoint, as far as it
//! has come. Whichever receive meets that marker next goes on from there.

use std::sync::Arc;

use nearwire::{Message, RawBuffer, Request, SharedEndpoint, from, to};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::header::Header;
use super::{OWN_SPACE, PARTS_SPACE, arrays_module, is_marker};
use crate::arguments::{Timeout, Wanted};
use crate::failure::Failure;
use crate::loop_waker::LoopWaker;
use crate::operation::{BufferRequest, Kind, Operation, carrier};
use crate::state::{EndpointState, lock};
use crate::status::Status;
use crate::stream_work::StreamWork;
use crate::view::{Access, Readiness, Terms, View, reserve};
use crate::wait::{Probe, WaitMode, in_slices};

/// The arrays that are being filled, in the shape that the caller gets.
struct Target {
    value: Py<PyAny>,
    device: Py<PyAny>,
    nbytes: usize,
    work: StreamWork,
}

/// An array message whose marker has come.
pub struct Incoming {
    marker: Message,
    /// The header and the parts that are claimed, and not yet being received.
    header: Option<Message>,
    parts: Vec<Message>,
    /// The marker's receive, then the header's, then those of the parts.
    requests: Vec<BufferRequest>,
    /// Packed arrays on their way to a GPU.
    uploads: Vec<BufferRequest>,
    target: Option<Target>,
}

fn start(endpoint: &SharedEndpoint, message: &Message, view: &View) -> Request<RawBuffer> {
    endpoint.irecv(view.raw(), message.claimed())
}

/// The source and the number of an array message.
fn key_of(marker: &Message) -> (usize, u32) {
    (marker.status().peer(), marker.status().data())
}

impl Incoming {
    /// Claims what was sent before a marker, and says whether the sender has withdrawn none of it.
    fn claim(&mut self, endpoint: &SharedEndpoint) -> bool {
        let (peer, number) = key_of(&self.marker);
        let wanted = from(peer).space(PARTS_SPACE).tag(number.into());
        let mut waiting = std::iter::from_fn(|| endpoint.try_probe(wanted).ok().flatten());
        self.header = waiting.next();
        self.parts = waiting.collect();
        self.header.is_some_and(|header| header.status().data() as usize == self.parts.len())
    }

    /// Takes a step, and says whether all that has been started has ended.
    fn step(
        &mut self,
        py: Python<'_>,
        state: &EndpointState,
        mode: WaitMode<'_>,
    ) -> Result<bool, Failure> {
        let requests = self.requests.iter_mut().chain(&mut self.uploads);
        state.call(py, |endpoint| mode.requests(endpoint, requests.map(|it| &mut it.inner)))
    }

    fn fetch_header(&mut self, py: Python<'_>, state: &EndpointState) -> PyResult<()> {
        if let Some(header) = self.header {
            let mut bytes = reserve(header.status().len())?;
            bytes.resize(header.status().len(), 0);
            let view = View::owning(bytes);
            let request = state.call_briefly(py, |endpoint| start(endpoint, &header, &view))?;
            self.requests.push(BufferRequest::new(request, view));
            self.header = None;
        }
        Ok(())
    }

    /// Allocates the arrays and starts to fill them. After the outer error the message can still
    /// be received; after the inner one it cannot.
    fn fetch_parts(
        &mut self,
        state: &EndpointState,
        device: &Bound<'_, PyAny>,
    ) -> PyResult<Result<(), Failure>> {
        let py = device.py();
        let bytes = self.requests.get(1).and_then(|it| it.view()?.bytes());
        let parts = self.parts.iter().map(|part| part.status().len());
        let Some(header) = bytes.and_then(|bytes| Header::read(bytes, parts)) else {
            return Ok(Err(Failure::Unusable("its header is malformed".into())));
        };
        let lens: Vec<_> = header.arrays.iter().map(|(len, _)| *len).collect();
        let allocate = arrays_module(py)?.getattr(pyo3::intern!(py, "allocate"))?;
        let arguments = (PyBytes::new(py, header.description), &lens, device);
        let made = state.gpus.sparing_captures(|| allocate.call1(arguments))?;
        if let Ok(why) = made.extract() {
            return Ok(Err(Failure::Unusable(why)));
        }
        let (value, arrays): (Py<PyAny>, Vec<Bound<'_, PyAny>>) = made.extract()?;
        let terms = Terms { state, readiness: Readiness::Implied };
        let views = arrays.iter().map(|array| View::of(array, Access::Write, terms));
        let mut views = views.collect::<PyResult<Vec<_>>>()?;
        // The core would refuse a capturing stream only once the message could not go back.
        let work = StreamWork::on(py, state, &mut views)?;

        let (mut fetched, mut uploaded) = (Vec::new(), Vec::new());
        for (mut view, (_, packed)) in views.into_iter().zip(&header.arrays) {
            match packed {
                None => fetched.push(view),
                Some(bytes) if view.fill(bytes) => {}
                Some(bytes) => uploaded.push([view, View::owning(bytes.to_vec())]),
            }
        }
        if !(fetched.is_empty() && uploaded.is_empty()) {
            let (rank, tag) = (state.rank, state.next_serial());
            let (fetches, uploads): (Vec<_>, Vec<_>) = state.call(py, |endpoint| {
                let upload = |[array, bytes]: &[View; 2]| {
                    let receive = endpoint.irecv(array.raw(), from(rank).space(OWN_SPACE).tag(tag));
                    [receive, endpoint.isend(bytes.raw(), to(rank).space(OWN_SPACE).tag(tag))]
                };
                let fetches = self.parts.iter().zip(&fetched).map(|it| start(endpoint, it.0, it.1));
                (fetches.collect(), uploaded.iter().flat_map(upload).collect())
            })?;
            self.requests
                .extend(fetches.into_iter().zip(fetched).map(|it| BufferRequest::new(it.0, it.1)));
            let uploads = uploads.into_iter().zip(uploaded.into_iter().flatten());
            self.uploads.extend(uploads.map(|it| BufferRequest::new(it.0, it.1)));
        }
        self.parts.clear();
        let nbytes = lens.iter().sum();
        self.target = Some(Target { value, device: device.clone().unbind(), nbytes, work });
        Ok(Ok(()))
    }

    /// `None` while it is under way. The errors are as those of `fetch_parts`.
    fn advance(
        &mut self,
        state: &EndpointState,
        device: &Bound<'_, PyAny>,
        mode: WaitMode<'_>,
    ) -> PyResult<Option<Result<Status, Failure>>> {
        let py = device.py();
        self.fetch_header(py, state)?;
        loop {
            if let Some(target) = &self.target
                && !device.is(&target.device)
                && device.str()?.to_cow()? != target.device.bind(py).str()?.to_cow()?
            {
                return Err(PyValueError::new_err(format!(
                    "an earlier call began to receive this message with device={:?}; give the same",
                    target.device.bind(py)
                )));
            }
            if !self.step(py, state, mode)? {
                return Ok(None);
            }
            let uploaded =
                if self.uploads.is_empty() { None } else { carrier(self.uploads.iter()).err() };
            let carrier = match (carrier(self.requests.iter()), uploaded) {
                (Err(failure), _) | (_, Some(failure)) => return Ok(Some(Err(failure))),
                (Ok(carrier), None) => carrier,
            };
            if let Some(target) = &self.target {
                return Ok(Some(Ok(
                    Status::received(self.marker.status()).of_array(target.nbytes, carrier)
                )));
            }
            if let Err(failure) = self.fetch_parts(state, device)? {
                return Ok(Some(Err(failure)));
            }
        }
    }

    /// Lets the sender finish, and drops whatever is left.
    pub fn abandon(mut self, py: Python<'_>, state: &EndpointState) {
        for message in self.header.iter().chain(&self.parts) {
            let view = View::empty();
            if let Ok(request) = state.call(py, |endpoint| start(endpoint, message, &view)) {
                self.requests.push(BufferRequest::new(request, view));
            }
        }
        self.requests.append(&mut self.uploads);
        if let Some(last) = self.requests.pop() {
            state.adopt(py, Operation::new(Kind::Drain, last, self.requests));
        }
    }
}

/// One call of `recv_array`.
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
        let (state, probe) = (&*self.state, &mut self.probe);
        loop {
            let view = View::empty();
            let met = state.call(py, |endpoint| {
                let Some(message) = probe.step(endpoint, mode)? else {
                    return Ok(None);
                };
                Ok::<_, Failure>(Some((message, start(endpoint, &message, &view))))
            })??;
            let Some((marker, request)) = met else { return Ok(None) };
            let request = BufferRequest::new(request, view);
            let begun = lock(&state.begun).remove(&key_of(&marker));
            if let Some(mut incoming) = begun {
                incoming.requests.insert(0, request);
                return Ok(Some(incoming));
            }
            let (parts, requests, uploads) = (Vec::new(), vec![request], Vec::new());
            let mut incoming =
                Incoming { marker, header: None, parts, requests, uploads, target: None };
            if let Ok(true) = state.call_briefly(py, |endpoint| incoming.claim(endpoint)) {
                return Ok(Some(incoming));
            }
            incoming.abandon(py, state);
        }
    }

    /// The status, once the message is whole. `take` then gives it.
    fn step(&mut self, py: Python<'_>, mode: WaitMode<'_>) -> PyResult<Option<Status>> {
        self.state.reap(py);
        if self.incoming.is_none() {
            self.incoming = self.meet(py, mode)?;
        }
        let Some(incoming) = &mut self.incoming else { return Ok(None) };
        let result = incoming.advance(&self.state, self.device.bind(py), mode)?;
        if let Some(failed) = self.incoming.take_if(|_| matches!(result, Some(Err(_)))) {
            failed.abandon(py, &self.state);
        }
        Ok(result.transpose()?)
    }

    fn take(&mut self, py: Python<'_>, status: Status) -> PyResult<Py<PyAny>> {
        let target = self.incoming.take().and_then(|incoming| incoming.target);
        let value = target.map_or_else(|| py.None(), |target| target.value);
        match self.with_status {
            true => Ok((value, status).into_pyobject(py)?.into_any().unbind()),
            false => Ok(value),
        }
    }

    pub fn run(mut self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Py<PyAny>> {
        let status = in_slices(py, timeout, |limit| self.step(py, WaitMode::Block(limit)))?;
        let status = status.ok_or_else(|| {
            let target = self.incoming.as_ref().and_then(|incoming| incoming.target.as_ref());
            let text = self.wanted.timed_out("receive from");
            target.map_or(&StreamWork::default(), |target| &target.work).timed_out(&text)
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
        loop_waker: &LoopWaker,
        key: u64,
    ) -> PyResult<Option<Py<PyAny>>> {
        let waker = loop_waker.waker(&self.state, key);
        let status = self.step(py, WaitMode::Wake(&waker)).inspect_err(|_| self.cancel(py))?;
        status.map(|status| self.take(py, status)).transpose()
    }

    /// Leaves the message, if one has been met, for the next receive.
    fn cancel(&mut self, py: Python<'_>) {
        self.probe = Probe::new(self.wanted.within(None), is_marker);
        let Some(mut incoming) = self.incoming.take() else { return };
        let (state, key, mut marker) =
            (&*self.state, key_of(&incoming.marker), incoming.requests.remove(0));
        // First, so that it is there for whichever thread meets the marker next.
        let replaced = lock(&state.begun).insert(key, incoming);
        // An empty message needs nothing of its sender, so this does not wait.
        let _ = state.call(py, |endpoint| endpoint.wait(&mut marker.inner));
        let stranded =
            (!marker.unreceive(py, state)).then(|| lock(&state.begun).remove(&key)).flatten();
        replaced.into_iter().chain(stranded).for_each(|incoming| incoming.abandon(py, state));
    }
}

impl Drop for ArrayReceive {
    fn drop(&mut self) {
        Python::attach(|py| self.cancel(py));
    }
}
