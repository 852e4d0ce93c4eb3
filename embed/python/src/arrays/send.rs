//! Starting an array message.

use nearwire::{SharedEndpoint, To};
use pyo3::prelude::*;

use super::describe::describe;
use super::{Helper, header};
use crate::arguments::Timeout;
use crate::array_wire::Content;
use crate::guarded::Guarded;
use crate::operation::{BufferRequest, Kind, Operation};
use crate::stream_work::StreamWork;
use crate::view::{Readiness, Terms, View};

static DUMPS: Helper = Helper::new("nearwire._objects", "dumps");

/// An array message that has not been started.
pub struct Outgoing {
    content: Content,
    description: Vec<u8>,
    arrays: Vec<View>,
    work: StreamWork,
}

impl Outgoing {
    pub fn array(core: &Guarded, value: &Bound<'_, PyAny>, readiness: Readiness) -> PyResult<Self> {
        let (description, mut arrays) = describe(value, Terms { gpus: core.gpus(), readiness })?;
        let work = StreamWork::on(value.py(), core, &mut arrays)?;
        Ok(Self { content: Content::Array, description, arrays, work })
    }

    pub fn object(core: &Guarded, value: &Bound<'_, PyAny>) -> PyResult<Self> {
        let pickled = DUMPS.get(value.py())?.call1((value,))?;
        Ok(Self { content: Content::Object, ..Self::array(core, &pickled, Readiness::Implied)? })
    }

    pub fn outwait(
        &mut self,
        py: Python<'_>,
        core: &Guarded,
        limit: Option<Timeout>,
    ) -> PyResult<Option<Timeout>> {
        self.work.outwait(py, core, &mut self.arrays, limit)
    }

    pub fn start(
        self,
        py: Python<'_>,
        core: &Guarded,
        to: To,
    ) -> PyResult<(Operation, StreamWork)> {
        let Self { content, description, arrays, work } = self;
        let (kind, to) =
            (Kind::SendArray(arrays.iter().map(View::len).sum()), to.data(content.data()));
        let (header, parts) = header::write(&description, arrays)?;
        if parts.is_empty() {
            return Ok((Operation::send(py, core, View::owning(header), to)?.of_kind(kind), work));
        }
        let raws = parts.iter().map(View::raw).collect();
        let start = |endpoint: &SharedEndpoint| endpoint.isend_parts(header, raws, to).into();
        let request = BufferRequest::new(core.call(py, start)?, View::of_parts(parts));
        Ok((Operation::new(kind, request), work))
    }
}
