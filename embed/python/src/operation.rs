//! A send or a receive in progress, with the buffers that it keeps alive.
#![allow(unsafe_code, reason = "reads back the buffer of a receive that has ended")]

use nearwire::{ErrorKind, RawBuffer, Request, SharedEndpoint, To, from, to};
use pyo3::prelude::*;

use crate::arguments::{Timeout, Wanted};
use crate::arrays::{OWN_SPACE, is_plain};
use crate::failure::Failure;
use crate::hub::Hub;
use crate::status::Status;
use crate::view::View;
use crate::wait::{Pace, SLICE, in_slices};
use crate::work::{SEND_TIMED_OUT, Work};

/// Starting a host send up to this long keeps the GIL.
const BRIEF: usize = 64 << 10;

/// One request of the core. Dropped while it is pending, it leaks its buffer.
pub struct Flight {
    pub request: Request<RawBuffer>,
    view: Option<View>,
}

impl Flight {
    #[inline]
    pub fn new(request: Request<RawBuffer>, view: View) -> Self {
        Self { request, view: Some(view) }
    }

    pub fn view(&self) -> Option<&View> {
        self.view.as_ref()
    }

    #[inline]
    fn has_ended(&self) -> bool {
        self.request.result().is_some()
    }

    /// Leaves the message of a receive that has ended, or the news of its loss, for the next one, and
    /// says whether it waits. It is copied, since the caller may use the buffer again at once.
    #[cold]
    pub fn unreceive(&mut self, py: Python<'_>, hub: &Hub) -> bool {
        let (Some(result), Some(view)) = (self.request.result(), &self.view) else { return false };
        let len = match result {
            Ok(_) if view.has_moved(py) => return false,
            Ok(status) => status.len(),
            Err(why) if why.kind() == ErrorKind::Declined => return true,
            Err(_) => 0,
        };
        let Ok(room) = crate::view::reserve(len) else { return false };
        let own = (hub.rank, hub.next_serial());
        let unreceive = |endpoint: &SharedEndpoint| {
            let bytes = if len == 0 { room } else { copy_of(endpoint, own, view, room, len)? };
            endpoint.unreceive(&mut self.request, bytes).ok()
        };
        matches!(hub.call(py, unreceive), Ok(Some(true)))
    }
}

impl Drop for Flight {
    #[inline]
    fn drop(&mut self) {
        if !self.has_ended() {
            std::mem::forget(self.view.take());
        }
    }
}

#[derive(Clone, Copy)]
pub enum Kind {
    Send,
    Receive,
    /// With the bytes of its arrays.
    SendArray(usize),
    /// Receives whose results nobody wants.
    Drain,
}

pub struct Operation {
    kind: Kind,
    /// The only flight, or an array message's marker.
    main: Flight,
    others: Vec<Flight>,
    /// For a timeout that is not the core's.
    pub work: Work,
}

impl Operation {
    #[inline]
    pub fn new(kind: Kind, main: Flight, others: Vec<Flight>) -> Self {
        Self { kind, main, others, work: Work::default() }
    }

    #[inline]
    pub fn with_work(self, work: Work) -> Self {
        Self { work, ..self }
    }

    #[inline]
    pub fn send(py: Python<'_>, hub: &Hub, view: View, to: To) -> Result<Self, Failure> {
        hub.reap(py);
        let raw = view.raw();
        let start = |endpoint: &SharedEndpoint| endpoint.isend(raw, to);
        let request = match view.is_plain() && view.len() <= BRIEF {
            true => hub.call_briefly(py, start)?,
            false => hub.call(py, start)?,
        };
        Ok(Self::new(Kind::Send, Flight::new(request, view), Vec::new()))
    }

    /// Starts a receive, and waits for its first slice if `wait` is set.
    #[inline]
    pub fn receive(
        py: Python<'_>,
        hub: &Hub,
        view: View,
        wanted: Wanted,
        timeout: Option<Timeout>,
        wait: bool,
    ) -> Result<Self, Failure> {
        hub.reap(py);
        let raw = view.raw();
        let request = hub.call(py, |endpoint| {
            let mut request = endpoint.irecv(raw, wanted.within(timeout).only_if(is_plain));
            if wait {
                Pace::Block(SLICE).request(endpoint, &mut request);
            }
            request
        })?;
        Ok(Self::new(Kind::Receive, Flight::new(request, view), Vec::new()))
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        self.flights().filter_map(Flight::view)
    }

    fn flights(&self) -> impl Iterator<Item = &Flight> {
        std::iter::once(&self.main).chain(&self.others)
    }

    pub fn is_receive(&self) -> bool {
        matches!(self.kind, Kind::Receive)
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.main.has_ended() && self.others.iter().all(Flight::has_ended)
    }

    /// Takes a step, and says whether it has ended. After an error its buffers are let go.
    pub fn step(&mut self, py: Python<'_>, hub: &Hub, pace: Pace<'_>) -> Result<bool, Failure> {
        if self.has_ended() {
            return Ok(true);
        }
        let ended = hub.call(py, |endpoint| self.advance(endpoint, pace));
        if ended.is_err() {
            let flights = std::iter::once(&mut self.main).chain(&mut self.others);
            flights.for_each(|flight| flight.view = None);
        }
        ended
    }

    fn advance(&mut self, endpoint: &SharedEndpoint, pace: Pace<'_>) -> bool {
        let failed = |flight: &Flight| matches!(flight.request.result(), Some(Err(_)));
        if matches!(self.kind, Kind::SendArray(_)) && self.flights().any(failed) {
            self.cancel_in(endpoint);
        }
        let flights = std::iter::once(&mut self.main).chain(&mut self.others);
        pace.requests(endpoint, flights.map(|flight| &mut flight.request))
    }

    /// A marker goes first, so that a receiver that has not seen it never will.
    fn cancel_in(&self, endpoint: &SharedEndpoint) {
        for flight in self.flights().filter(|flight| !flight.has_ended()) {
            // It fails only for another endpoint's request.
            let _ = endpoint.cancel(&flight.request);
        }
    }

    pub fn cancel(&self, py: Python<'_>, hub: &Hub) {
        // An endpoint that is gone has cancelled it already.
        let _ = hub.call(py, |endpoint| self.cancel_in(endpoint));
    }

    /// The result, once it has ended. Call this or `take_back`, and only once.
    #[inline]
    pub fn conclude(&self, py: Python<'_>, hub: &Hub) -> Result<Status, Failure> {
        let result = self.main.request.result().ok_or(Failure::Closed)?;
        if result.is_ok() && self.views().any(|view| view.has_moved(py)) {
            return Err(Failure::Moved);
        }
        match self.kind {
            Kind::Receive => Ok(Status::received(result?)),
            Kind::Send | Kind::Drain => Ok(Status::from(hub.rank, result?)),
            Kind::SendArray(nbytes) => {
                let carrier = carrier(self.flights())?;
                Ok(Status::from(hub.rank, result?).of_array(nbytes, carrier))
            }
        }
    }

    /// Leaves a receive's message, or the news of its loss, for the next one. Says whether it did.
    pub fn take_back(&mut self, py: Python<'_>, hub: &Hub) -> bool {
        self.is_receive() && self.main.unreceive(py, hub)
    }

    /// Takes a step of one that nobody waits for, and says whether it can be dropped.
    pub fn wind_up(&mut self, py: Python<'_>, hub: &Hub, pace: Pace<'_>) -> bool {
        let ended = self.step(py, hub, pace);
        if matches!(ended, Ok(true)) {
            self.take_back(py, hub);
        }
        ended.unwrap_or(true)
    }

    fn wait(
        &mut self,
        py: Python<'_>,
        hub: &Hub,
        timeout: Option<Timeout>,
    ) -> PyResult<Option<()>> {
        in_slices(py, timeout, |limit| Ok(self.step(py, hub, Pace::Block(limit))?.then_some(())))
    }

    /// Waits for it. A signal's exception cancels it, and so does `timeout`.
    #[inline]
    pub fn run(mut self, py: Python<'_>, hub: &Hub, timeout: Option<Timeout>) -> PyResult<Status> {
        let mut ended = Ok(Some(()));
        if !self.has_ended() {
            ended = self.wait(py, hub, timeout);
        }
        // A handler that raised as the call returns would take the message with it.
        if self.is_receive() && ended.is_ok() {
            ended = py.check_signals().and(ended);
        }
        match ended {
            Ok(Some(())) => Ok(self.conclude(py, hub)?),
            other => self.give_up(py, hub, other.err()),
        }
    }

    #[cold]
    fn give_up(mut self, py: Python<'_>, hub: &Hub, raised: Option<PyErr>) -> PyResult<Status> {
        let timed_out = self.work.timed_out(SEND_TIMED_OUT);
        self.cancel(py, hub);
        // Only a copy that the peer has begun holds this up, and another signal leaves that behind.
        let ended = self.wait(py, hub, None);
        if let Err(error) = ended {
            hub.adopt(py, self);
            return Err(raised.unwrap_or(error));
        }
        if let Some(error) = raised {
            self.take_back(py, hub);
            return Err(error);
        }
        self.conclude(py, hub).map_err(|failure| match failure.is_cancelled() {
            true => timed_out,
            false => failure.into(),
        })
    }
}

/// A copy of the message in a buffer of any kind.
fn copy_of(
    endpoint: &SharedEndpoint,
    (rank, tag): (usize, u64),
    view: &View,
    mut bytes: Vec<u8>,
    len: usize,
) -> Option<Vec<u8>> {
    if let Some(landed) = view.bytes() {
        bytes.extend_from_slice(&landed[..len]);
        return Some(bytes);
    }
    bytes.resize(len, 0);
    let landed = match view.stream() {
        // SAFETY: the view holds the message. Its stream is left out, as that may be gone.
        Some(_) => unsafe { RawBuffer::new(view.raw().as_ptr(), len) },
        None => view.raw().slice(0..len)?,
    };
    let mut copy = endpoint.irecv(bytes, from(rank).space(OWN_SPACE).tag(tag));
    endpoint.send(&landed, to(rank).space(OWN_SPACE).tag(tag)).ok()?;
    endpoint.wait(&mut copy).ok()?;
    copy.into_buffer().ok()
}

/// The status of the longest of these flights, or the error that has made the others fail.
pub fn carrier<'a>(flights: impl Iterator<Item = &'a Flight>) -> Result<nearwire::Status, Failure> {
    let results = flights.filter_map(|flight| flight.request.result());
    let weight = |result: &Result<nearwire::Status, Failure>| match result {
        Ok(status) => (0, status.len()),
        Err(failure) if failure.is_cancelled() => (1, 0),
        Err(_) => (2, 0),
    };
    results.map(|result| Ok(result?)).max_by_key(weight).unwrap_or(Err(Failure::Closed))
}
