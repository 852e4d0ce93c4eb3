//! `send` and `recv`, whose short host messages need no operation and keep the GIL.
#![allow(unsafe_code, reason = "reads a reference count")]

use std::sync::OnceLock;

use nearwire::To;
use pyo3::prelude::*;

use crate::arguments::{Number, Space, Timeout};
use crate::array_wire::is_plain;
use crate::operation::{BufferRequest, Operation};
use crate::ranks::Ranks;
use crate::state::EndpointState;
use crate::status::Status;
use crate::stream_work::{StreamWork, is_short};
use crate::view::View;

/// A status object that is used again whenever nobody else has it, as `zip` does with its tuple.
#[derive(Default)]
pub struct Spare(OnceLock<Py<Status>>);

impl Spare {
    #[inline(always)]
    pub fn hold(&self, py: Python<'_>, status: Status) -> PyResult<Py<Status>> {
        if let Some(spare) = self.0.get()
            // SAFETY: it is alive, and we have the GIL.
            && unsafe { pyo3::ffi::Py_REFCNT(spare.as_ptr()) } == 1
            && let Ok(mut old) = spare.try_borrow_mut(py)
        {
            *old = status;
            return Ok(spare.clone_ref(py));
        }
        Py::new(py, status).inspect(|new| _ = self.0.get_or_init(|| new.clone_ref(py)))
    }
}

#[inline(always)]
fn within(to: To, timeout: Option<Timeout>) -> To {
    timeout.map_or(to, |timeout| to.timeout(timeout.0))
}

#[inline(always)]
pub fn send(
    py: Python<'_>,
    state: &EndpointState,
    ranks: &Ranks,
    view: View,
    (dest, tag, space): (Number, Number, Space),
    timeout: Option<Timeout>,
) -> PyResult<Status> {
    state.reap(py);
    let (raw, to) = (view.raw(), within(ranks.to(dest, tag, space)?, timeout));
    if view.is_plain()
        && let Some(status) = state.core().call_briefly(py, |it| it.try_send(raw, to))?
    {
        return Ok(ranks.status(Status::from(state.core().rank(), status)));
    }
    send_slowly(py, state, ranks, view, (dest, tag, space), timeout)
}

#[inline(never)]
fn send_slowly(
    py: Python<'_>,
    state: &EndpointState,
    ranks: &Ranks,
    view: View,
    (dest, tag, space): (Number, Number, Space),
    mut timeout: Option<Timeout>,
) -> PyResult<Status> {
    let (core, mut views) = (state.core(), [view]);
    if is_short(&views) {
        timeout = StreamWork::on(py, core, &mut views)?.outwait(py, core, &mut views, timeout)?;
    }
    let [view] = views;
    let send = Operation::send(py, core, view, within(ranks.to(dest, tag, space)?, timeout))?;
    state.run(py, ranks, send, &StreamWork::default(), None)
}

#[inline(always)]
pub fn receive(
    py: Python<'_>,
    state: &EndpointState,
    ranks: &Ranks,
    view: View,
    (source, tag, space): (Option<Number>, Option<Number>, Space),
    timeout: Option<Timeout>,
) -> PyResult<Status> {
    state.reap(py);
    let (raw, from) = (view.raw(), ranks.from(source, tag, space)?.only_if(is_plain));
    if view.is_plain()
        && let Some(request) = state.core().call_briefly(py, |it| it.try_recv(raw, from))?
        && let Some(Ok(status)) = request.result()
    {
        // A handler that raised as the call returns would take the message with it.
        py.check_signals()
            .inspect_err(|_| _ = BufferRequest::new(request, view).unreceive(py, state.core()))?;
        return Ok(ranks.status(Status::received(status)));
    }
    let wanted = ranks.wanted(source, tag, space)?;
    let receive = Operation::receive(py, state.core(), view, wanted.within(timeout), true)?;
    state.run(py, ranks, receive, &StreamWork::default(), None)
}
