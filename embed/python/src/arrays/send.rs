//! Starting an array message.

use std::sync::Arc;

use nearwire::{SharedEndpoint, To, to};
use nearwire_ipc::Gpus;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::{arrays_module, header};
use crate::arguments::{Number, Timeout};
use crate::array_wire::{MARKER, PARTS_SPACE};
use crate::guarded::Guarded;
use crate::operation::{BufferRequest, Kind, Operation};
use crate::stream_work::StreamWork;
use crate::view::{Access, Readiness, Terms, View, dlpack};

/// A description, and each array with its place in the whole.
type Flat<'py> = (Bound<'py, PyBytes>, Vec<(Bound<'py, PyAny>, Bound<'py, PyAny>)>);

/// Describes an array that has only DLPack, and asks its producer no more than the send will.
#[pyclass(frozen, name = "_DlpackDescriber", module = "nearwire._native")]
struct Describer(Arc<Gpus>, Readiness);

#[pymethods]
impl Describer {
    fn __call__(&self, array: &Bound<'_, PyAny>) -> PyResult<dlpack::Description> {
        dlpack::describe(array, Terms { gpus: &self.0, readiness: self.1 })
    }
}

/// An array message that has not been started.
pub struct Outgoing<'py> {
    description: Bound<'py, PyBytes>,
    arrays: Vec<View>,
    work: StreamWork,
}

impl<'py> Outgoing<'py> {
    pub fn of(core: &Guarded, value: &Bound<'py, PyAny>, readiness: Readiness) -> PyResult<Self> {
        let (py, describer) = (value.py(), Describer(Arc::clone(core.gpus()), readiness));
        let (description, arrays): Flat<'py> = arrays_module(py)?
            .call_method1(intern!(py, "flatten"), (value, describer))?
            .extract()?;
        let view = |(array, place): &(Bound<'_, PyAny>, Bound<'_, PyAny>)| {
            View::of(array, Access::Read, Terms { gpus: core.gpus(), readiness }).or_else(|error| {
                arrays_module(py)?.call_method1("locate", (error.value(py), place))?;
                Err(error)
            })
        };
        let mut arrays = arrays.iter().map(view).collect::<PyResult<Vec<_>>>()?;
        Ok(Self { description, work: StreamWork::on(py, core, &mut arrays)?, arrays })
    }

    pub fn outwait(&mut self, core: &Guarded, limit: Option<Timeout>) -> PyResult<Option<Timeout>> {
        self.work.outwait(self.description.py(), core, &mut self.arrays, limit)
    }

    pub fn start(
        self,
        core: &Guarded,
        dest: Number,
        tag: Number,
    ) -> PyResult<(Operation, StreamWork)> {
        let Self { description, arrays, work } = self;
        let py = description.py();
        let nbytes = arrays.iter().map(View::len).sum();
        let (header, parts) = header::write(description.as_bytes(), arrays)?;

        // If any of it waits for the receiver then all of it does, so that it is withdrawn as one.
        let waits = !parts.is_empty() || header.len() > header::EAGER;
        let route = |to: To| if waits { to.synchronous() } else { to };
        let (dest, number) = (dest.0 as usize, core.next_serial() as u32 | MARKER);
        let inner = route(to(dest).space(PARTS_SPACE).tag(number.into()));
        let mut messages = vec![(View::owning(header), inner.data(parts.len() as u32))];
        messages.extend(parts.into_iter().map(|part| (part, inner)));
        let marker = View::empty();
        let start = |endpoint: &SharedEndpoint| {
            let start = |(view, to): &(View, To)| endpoint.isend(view.raw(), *to);
            let requests: Vec<_> = messages.iter().map(start).collect();
            (requests, endpoint.isend(marker.raw(), route(to(dest).tag(tag.0).data(number))))
        };
        let (requests, last) =
            if waits { core.call(py, start)? } else { core.call_briefly(py, start)? };
        let others = requests.into_iter().zip(messages).map(|it| BufferRequest::new(it.0, it.1.0));
        let main = BufferRequest::new(last, marker);
        Ok((Operation::new(Kind::SendArray(nbytes), main, others.collect()), work))
    }
}
