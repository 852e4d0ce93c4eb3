//! `send` and `recv`, whose short host messages need no operation and keep the GIL.
#![allow(unsafe_code, reason = "reads a reference count")]

use std::sync::OnceLock;

use pyo3::prelude::*;

use crate::arguments::{Number, Timeout, Wanted, destination};
use crate::arrays::is_plain;
use crate::operation::{BufferRequest, Operation};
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
pub fn send(
    py: Python<'_>,
    state: &EndpointState,
    view: View,
    (dest, tag): (Number, Number),
    timeout: Option<Timeout>,
) -> PyResult<Status> {
    state.reap(py);
    let (raw, to) = (view.raw(), destination(dest, tag, timeout));
    if view.is_plain()
        && let Some(status) = state.call_briefly(py, |endpoint| endpoint.try_send(raw, to))?
    {
        return Ok(Status::from(state.rank, status));
    }
    send_slowly(py, state, view, (dest, tag), timeout)
}

#[inline(never)]
fn send_slowly(
    py: Python<'_>,
    state: &EndpointState,
    view: View,
    (dest, tag): (Number, Number),
    mut timeout: Option<Timeout>,
) -> PyResult<Status> {
    let mut views = [view];
    if is_short(&views) {
        timeout = StreamWork::on(py, state, &mut views)?.outwait(py, state, &mut views, timeout)?;
    }
    let [view] = views;
    Operation::send(py, state, view, destination(dest, tag, timeout))?.run(py, state, None)
}

#[inline(always)]
pub fn receive(
    py: Python<'_>,
    state: &EndpointState,
    view: View,
    wanted: Wanted,
    timeout: Option<Timeout>,
) -> PyResult<Status> {
    state.reap(py);
    let (raw, from) = (view.raw(), wanted.within(None).only_if(is_plain));
    if view.is_plain()
        && let Some(request) = state.call_briefly(py, |endpoint| endpoint.try_recv(raw, from))?
        && let Some(Ok(status)) = request.result()
    {
        // A handler that raised as the call returns would take the message with it.
        py.check_signals()
            .inspect_err(|_| _ = BufferRequest::new(request, view).unreceive(py, state))?;
        return Ok(Status::received(status));
    }
    Operation::receive(py, state, view, wanted, timeout, true)?.run(py, state, None)
}
