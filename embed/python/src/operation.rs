//! A send or a receive in progress, with the buffers that it keeps alive.

use nearwire::{ErrorKind, Match, RawBuffer, Request, SharedEndpoint, To, from, to};
use pyo3::prelude::*;

use crate::arguments::Timeout;
use crate::array_wire::{OWN_SPACE, is_plain};
use crate::failure::Failure;
use crate::guarded::Guarded;
use crate::status::Status;
use crate::view::View;
use crate::wait::{SLICE, WaitMode, in_slices};

/// Starting a host send or receive up to this long keeps the GIL.
const BRIEF: usize = 64 << 10;

/// One request of the core. Dropped while it is pending, it leaks its buffer.
pub struct BufferRequest {
    inner: Request<RawBuffer>,
    view: Option<View>,
}

impl BufferRequest {
    #[inline]
    pub fn new(request: Request<RawBuffer>, view: View) -> Self {
        Self { inner: request, view: Some(view) }
    }

    pub fn inner(&mut self) -> &mut Request<RawBuffer> {
        &mut self.inner
    }

    pub fn view(&self) -> Option<&View> {
        self.view.as_ref()
    }

    /// Frees its buffer, which no copy can touch since the endpoint is gone.
    pub fn let_go(&mut self) {
        self.view = None;
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.inner.result().is_some()
    }

    /// Leaves the message of a receive that has ended, or the news of its loss, for the next one.
    /// Says whether it waits. It is copied, since the caller may use the buffer again at once.
    #[cold]
    pub fn unreceive(&mut self, py: Python<'_>, core: &Guarded) -> bool {
        let (Some(result), Some(view)) = (self.inner.result(), &self.view) else { return false };
        let len = match result {
            Ok(_) if view.has_moved(py) => return false,
            Ok(status) => status.len(),
            Err(why) if why.kind() == ErrorKind::Declined => return true,
            Err(_) => 0,
        };
        let Ok(room) = crate::view::reserve(len) else { return false };
        let own = (core.rank(), core.next_serial());
        let unreceive = |endpoint: &SharedEndpoint| {
            let bytes = if len == 0 { room } else { copy_of(endpoint, own, view, room, len)? };
            endpoint.unreceive(&mut self.inner, bytes).ok()
        };
        matches!(core.call(py, unreceive), Ok(Some(true)))
    }
}

impl Drop for BufferRequest {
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
    /// A copy whose result nobody wants.
    Drain,
}

pub struct Operation {
    kind: Kind,
    main: BufferRequest,
}

impl Operation {
    #[inline]
    pub fn new(kind: Kind, main: BufferRequest) -> Self {
        Self { kind, main }
    }

    pub fn of_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    #[inline]
    pub fn send(py: Python<'_>, core: &Guarded, view: View, to: To) -> Result<Self, Failure> {
        let raw = view.raw();
        let start = |endpoint: &SharedEndpoint| endpoint.isend(raw, to);
        let request = match view.is_plain() && view.len() <= BRIEF {
            true => core.call_briefly(py, start)?,
            false => core.call(py, start)?,
        };
        Ok(Self::new(Kind::Send, BufferRequest::new(request, view)))
    }

    /// Starts a receive, and waits for its first slice if `wait` is set.
    #[inline]
    pub fn receive(
        py: Python<'_>,
        core: &Guarded,
        view: View,
        wanted: Match,
        wait: bool,
    ) -> Result<Self, Failure> {
        let raw = view.raw();
        let start = |endpoint: &SharedEndpoint| {
            let mut request = endpoint.irecv(raw, wanted.only_if(is_plain));
            if wait {
                WaitMode::Block(SLICE).request(endpoint, &mut request);
            }
            request
        };
        let request = match !wait && view.is_plain() && view.len() <= BRIEF {
            true => core.call_briefly(py, start)?,
            false => core.call(py, start)?,
        };
        Ok(Self::new(Kind::Receive, BufferRequest::new(request, view)))
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        self.main.view().into_iter().flat_map(View::parts)
    }

    pub fn is_receive(&self) -> bool {
        matches!(self.kind, Kind::Receive)
    }

    pub fn is_send(&self) -> bool {
        matches!(self.kind, Kind::Send | Kind::SendArray(_))
    }

    /// Whether it is a receive that has cut its message short, which nothing can undo.
    pub fn is_truncated(&self) -> bool {
        matches!(self.main.inner.result(), Some(Err(why)) if why.kind() == ErrorKind::Truncated)
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.main.has_ended()
    }

    /// Takes a step, and says whether it has ended. After an error its buffers are let go.
    pub fn step(
        &mut self,
        py: Python<'_>,
        core: &Guarded,
        mode: WaitMode<'_>,
    ) -> Result<bool, Failure> {
        if self.has_ended()
            || matches!(core.call_briefly(py, |it| it.try_collect(&mut self.main.inner)), Ok(true))
        {
            return Ok(true);
        }
        let ended = core.call(py, |endpoint| mode.request(endpoint, &mut self.main.inner));
        if matches!(ended, Err(Failure::Closed)) {
            // Closing may have delivered it.
            core.endings().settle(&mut self.main.inner);
            return Ok(true);
        }
        if ended.is_err() {
            self.main.let_go();
        }
        ended
    }

    pub fn cancel(&self, py: Python<'_>, core: &Guarded) {
        // An endpoint that is gone has cancelled it already.
        let _ = core.call(py, |endpoint| endpoint.cancel(&self.main.inner));
    }

    /// The result, once it has ended. Call this or `take_back`, and only once.
    #[inline]
    pub fn conclude(&self, py: Python<'_>, core: &Guarded) -> Result<Status, Failure> {
        let result = self.main.inner.result().ok_or(Failure::Closed)?;
        if result.is_ok() && self.views().any(|view| view.has_moved(py)) {
            return Err(Failure::Moved);
        }
        match self.kind {
            Kind::Receive => Ok(Status::received(result?)),
            Kind::Send | Kind::Drain => Ok(Status::from(core.rank(), result?)),
            Kind::SendArray(nbytes) => Ok(Status::from(core.rank(), result?).of_array(nbytes)),
        }
    }

    /// Leaves a receive's message, or the news of its loss, for the next one. Says whether it did.
    pub fn take_back(&mut self, py: Python<'_>, core: &Guarded) -> bool {
        self.is_receive() && self.main.unreceive(py, core)
    }

    /// Takes a step of one that nobody waits for, and says whether it can be dropped.
    pub fn wind_up(&mut self, py: Python<'_>, core: &Guarded, mode: WaitMode<'_>) -> bool {
        let ended = self.step(py, core, mode);
        if matches!(ended, Ok(true)) {
            self.take_back(py, core);
        }
        ended.unwrap_or(true)
    }

    pub fn wait(
        &mut self,
        py: Python<'_>,
        core: &Guarded,
        timeout: Option<Timeout>,
    ) -> PyResult<Option<()>> {
        in_slices(py, timeout, |limit| {
            Ok(self.step(py, core, WaitMode::Block(limit))?.then_some(()))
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
    if view.append_to(&mut bytes, len) {
        return Some(bytes);
    }
    bytes.resize(len, 0);
    // Its stream is left out, as that may be gone.
    let landed = if view.stream().is_some() { view.bare() } else { view.raw() }.slice(0..len)?;
    let mut copy = endpoint.irecv(bytes, from(rank).space(OWN_SPACE).tag(tag));
    endpoint.send(&landed, to(rank).space(OWN_SPACE).tag(tag)).ok()?;
    endpoint.wait(&mut copy).ok()?;
    copy.into_buffer().ok()
}
