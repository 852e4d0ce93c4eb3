//! Starting an array message.

use std::sync::Arc;

use nearwire::{SharedEndpoint, To, to};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::{MARKER, PARTS_SPACE, arrays_module, header};
use crate::arguments::Number;
use crate::operation::{BufferRequest, Kind, Operation};
use crate::state::EndpointState;
use crate::stream_work::StreamWork;
use crate::view::{Access, Readiness, Terms, View, dlpack};

/// A description, and each array with its place in the whole.
type Flat<'py> = (Bound<'py, PyBytes>, Vec<(Bound<'py, PyAny>, Bound<'py, PyAny>)>);

/// Describes an array that has only DLPack, and asks its producer no more than the send will.
#[pyclass(frozen, name = "_DlpackDescriber", module = "nearwire._native")]
struct Describer(Arc<EndpointState>, Readiness);

#[pymethods]
impl Describer {
    fn __call__(&self, array: &Bound<'_, PyAny>) -> PyResult<dlpack::Description> {
        dlpack::describe(array, Terms { state: &self.0, readiness: self.1 })
    }
}

/// An array message that has not been started.
pub struct Outgoing<'py> {
    description: Bound<'py, PyBytes>,
    pub arrays: Vec<View>,
    pub work: StreamWork,
}

impl<'py> Outgoing<'py> {
    pub fn of(
        state: &Arc<EndpointState>,
        value: &Bound<'py, PyAny>,
        readiness: Readiness,
    ) -> PyResult<Self> {
        let (py, describer) = (value.py(), Describer(Arc::clone(state), readiness));
        state.reap(py);
        let (description, arrays): Flat<'py> = arrays_module(py)?
            .call_method1(intern!(py, "flatten"), (value, describer))?
            .extract()?;
        let view = |(array, place): &(Bound<'_, PyAny>, Bound<'_, PyAny>)| {
            View::of(array, Access::Read, Terms { state, readiness }).or_else(|error| {
                arrays_module(py)?.call_method1("locate", (error.value(py), place))?;
                Err(error)
            })
        };
        let mut arrays = arrays.iter().map(view).collect::<PyResult<Vec<_>>>()?;
        Ok(Self { description, work: StreamWork::on(py, state, &mut arrays)?, arrays })
    }

    pub fn start(self, state: &EndpointState, dest: Number, tag: Number) -> PyResult<Operation> {
        let Self { description, arrays, work } = self;
        let py = description.py();
        let nbytes = arrays.iter().map(View::len).sum();
        let (header, parts) = header::write(description.as_bytes(), arrays)?;

        // If any of it waits for the receiver then all of it does, so that it is withdrawn as one.
        let waits = !parts.is_empty() || header.len() > header::EAGER;
        let route = |to: To| if waits { to.synchronous() } else { to };
        let (dest, number) = (dest.0 as usize, state.next_serial() as u32 | MARKER);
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
            if waits { state.call(py, start)? } else { state.call_briefly(py, start)? };
        let requests =
            requests.into_iter().zip(messages).map(|(it, (view, _))| BufferRequest::new(it, view));
        Ok(Operation::new(
            Kind::SendArray(nbytes),
            BufferRequest::new(last, marker),
            requests.collect(),
        )
        .with_work(work))
    }
}
