//! `send` and `recv`, whose short host messages need no operation and keep the GIL.
#![allow(unsafe_code, reason = "reads a reference count")]

use std::sync::OnceLock;

use nearwire::To;
use pyo3::prelude::*;

use crate::arguments::{Timeout, Wanted};
use crate::arrays::is_plain;
use crate::failure::Failure;
use crate::hub::Hub;
use crate::operation::{Operation, put_back};
use crate::status::Status;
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
pub fn send(py: Python<'_>, hub: &Hub, view: View, to: To) -> PyResult<Status> {
    hub.reap(py);
    let raw = view.raw();
    if view.is_on_host()
        && let Some(status) = hub.call_briefly(py, |endpoint| endpoint.send_quickly(raw, to))?
    {
        return Ok(Status::from(hub.rank, status));
    }
    Operation::send(py, hub, view, to)?.run(py, hub, None)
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
    let (raw, from) = (view.raw(), wanted.within(None));
    if view.is_on_host()
        && let Some((status, receipt)) =
            hub.call_briefly(py, |endpoint| endpoint.recv_quickly(raw, from, is_plain))?
    {
        if !is_plain(&status) {
            return Err(Failure::OtherKind(Status::received(status)).into());
        }
        // A handler that raised as the call returns would take the message with it.
        py.check_signals().inspect_err(|_| _ = put_back(py, hub, &receipt, status, &view))?;
        return Ok(Status::received(status));
    }
    Operation::receive(py, hub, view, wanted, timeout, true)?.run(py, hub, None)
}
