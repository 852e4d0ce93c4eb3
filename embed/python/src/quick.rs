//! `send` and `recv`, whose short host messages need no operation and keep the GIL.
#![allow(unsafe_code, reason = "reads a reference count")]

use std::sync::OnceLock;

use pyo3::prelude::*;

use crate::arguments::{Number, Timeout, Wanted, destination};
use crate::arrays::is_plain;
use crate::hub::Hub;
use crate::operation::{Flight, Operation};
use crate::status::Status;
use crate::view::View;
use crate::work::{Work, is_short};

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
    hub: &Hub,
    view: View,
    (dest, tag): (Number, Number),
    timeout: Option<Timeout>,
) -> PyResult<Status> {
    hub.reap(py);
    let (raw, to) = (view.raw(), destination(dest, tag, timeout));
    if view.is_plain()
        && let Some(status) = hub.call_briefly(py, |endpoint| endpoint.try_send(raw, to))?
    {
        return Ok(Status::from(hub.rank, status));
    }
    send_slowly(py, hub, view, (dest, tag), timeout)
}

#[inline(never)]
fn send_slowly(
    py: Python<'_>,
    hub: &Hub,
    view: View,
    (dest, tag): (Number, Number),
    mut timeout: Option<Timeout>,
) -> PyResult<Status> {
    let mut views = [view];
    if is_short(&views) {
        timeout = Work::on(py, hub, &mut views)?.outwait(py, hub, &mut views, timeout)?;
    }
    let [view] = views;
    Operation::send(py, hub, view, destination(dest, tag, timeout))?.run(py, hub, None)
}

#[inline(always)]
pub fn receive(
    py: Python<'_>,
    hub: &Hub,
    view: View,
    wanted: Wanted,
    timeout: Option<Timeout>,
) -> PyResult<Status> {
    hub.reap(py);
    let (raw, from) = (view.raw(), wanted.within(None).only_if(is_plain));
    if view.is_plain()
        && let Some(request) = hub.call_briefly(py, |endpoint| endpoint.try_recv(raw, from))?
        && let Some(Ok(status)) = request.result()
    {
        // A handler that raised as the call returns would take the message with it.
        py.check_signals().inspect_err(|_| _ = Flight::new(request, view).unreceive(py, hub))?;
        return Ok(Status::received(status));
    }
    Operation::receive(py, hub, view, wanted, timeout, true)?.run(py, hub, None)
}
