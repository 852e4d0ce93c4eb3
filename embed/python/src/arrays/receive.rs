//! Receiving the rest of an array message whose marker has come.

use nearwire::{Message, RawBuffer, Request, SharedEndpoint, from, to};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::arrays_module;
use super::header::Header;
use crate::array_wire::{Key, OWN_SPACE, PARTS_SPACE, key_of};
use crate::failure::Failure;
use crate::guarded::Guarded;
use crate::operation::{BufferRequest, Kind, Operation, carrier};
use crate::status::Status;
use crate::stream_work::StreamWork;
use crate::view::{Access, Readiness, Terms, View, reserve};
use crate::wait::WaitMode;

/// The arrays that are being filled, in the shape that the caller gets.
struct Target {
    value: Py<PyAny>,
    device: Py<PyAny>,
    nbytes: usize,
    work: StreamWork,
}

pub struct Incoming {
    marker: nearwire::Status,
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

impl Incoming {
    pub fn new(marker: nearwire::Status) -> Self {
        let (parts, requests, uploads) = Default::default();
        Self { marker, header: None, parts, requests, uploads, target: None }
    }

    pub fn attach_marker(&mut self, request: BufferRequest) {
        self.requests.insert(0, request);
    }

    pub fn detach_marker(&mut self) -> (Key, BufferRequest) {
        (key_of(&self.marker), self.requests.remove(0))
    }

    pub fn work(&self) -> Option<&StreamWork> {
        self.target.as_ref().map(|target| &target.work)
    }

    pub fn into_value(self) -> Option<Py<PyAny>> {
        self.target.map(|target| target.value)
    }

    /// Claims what was sent before a marker, and says whether the sender has withdrawn none of it.
    pub fn claim(&mut self, endpoint: &SharedEndpoint) -> bool {
        let (peer, number) = key_of(&self.marker);
        let wanted = from(peer).space(PARTS_SPACE).tag(number.into());
        let mut waiting = std::iter::from_fn(|| endpoint.try_probe(wanted).ok().flatten());
        self.header = waiting.next();
        self.parts = waiting.collect();
        self.header.is_some_and(|header| header.status().data() as usize == self.parts.len())
    }

    fn fetch_header(&mut self, py: Python<'_>, core: &Guarded) -> PyResult<()> {
        if let Some(header) = self.header {
            let mut bytes = reserve(header.status().len())?;
            bytes.resize(header.status().len(), 0);
            let view = View::owning(bytes);
            let request = core.call_briefly(py, |endpoint| start(endpoint, &header, &view))?;
            self.requests.push(BufferRequest::new(request, view));
            self.header = None;
        }
        Ok(())
    }

    /// Allocates the arrays and starts to fill them. After the outer error the message can still
    /// be received; after the inner one it cannot.
    fn fetch_parts(
        &mut self,
        core: &Guarded,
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
        let made = core.gpus().sparing_captures(|| allocate.call1(arguments))?;
        if let Ok(why) = made.extract() {
            return Ok(Err(Failure::Unusable(why)));
        }
        let (value, arrays): (Py<PyAny>, Vec<Bound<'_, PyAny>>) = made.extract()?;
        let terms = Terms { gpus: core.gpus(), readiness: Readiness::Implied };
        let views = arrays.iter().map(|array| View::of(array, Access::Write, terms));
        let mut views = views.collect::<PyResult<Vec<_>>>()?;
        // The core would refuse a capturing stream only once the message could not go back.
        let work = StreamWork::on(py, core, &mut views)?;

        let (mut fetched, mut uploaded) = (Vec::new(), Vec::new());
        for (mut view, (_, packed)) in views.into_iter().zip(&header.arrays) {
            match packed {
                None => fetched.push(view),
                Some(bytes) if view.fill(bytes) => {}
                Some(bytes) => uploaded.push([view, View::owning(bytes.to_vec())]),
            }
        }
        if !(fetched.is_empty() && uploaded.is_empty()) {
            let (rank, tag) = (core.rank(), core.next_serial());
            let (fetches, uploads): (Vec<_>, Vec<_>) = core.call(py, |endpoint| {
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
    pub fn advance(
        &mut self,
        core: &Guarded,
        device: &Bound<'_, PyAny>,
        mode: WaitMode<'_>,
    ) -> PyResult<Option<Result<Status, Failure>>> {
        let py = device.py();
        self.fetch_header(py, core)?;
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
            let requests = self.requests.iter_mut().chain(&mut self.uploads);
            if !core.call(py, |it| mode.requests(it, requests.map(BufferRequest::inner)))? {
                return Ok(None);
            }
            let uploaded =
                if self.uploads.is_empty() { None } else { carrier(self.uploads.iter()).err() };
            let carrier = match (carrier(self.requests.iter()), uploaded) {
                (Err(failure), _) | (_, Some(failure)) => return Ok(Some(Err(failure))),
                (Ok(carrier), None) => carrier,
            };
            if let Some(target) = &self.target {
                return Ok(Some(
                    Ok(Status::received(self.marker).of_array(target.nbytes, carrier)),
                ));
            }
            if let Err(failure) = self.fetch_parts(core, device)? {
                return Ok(Some(Err(failure)));
            }
        }
    }

    /// Receives what is left into nothing.
    pub fn drain(mut self, py: Python<'_>, core: &Guarded) -> Option<Operation> {
        for message in self.header.iter().chain(&self.parts) {
            let view = View::empty();
            if let Ok(request) = core.call(py, |endpoint| start(endpoint, message, &view)) {
                self.requests.push(BufferRequest::new(request, view));
            }
        }
        self.requests.append(&mut self.uploads);
        Some(Operation::new(Kind::Drain, self.requests.pop()?, self.requests))
    }
}
