//! The libraries that have a current stream, in which a channel's call takes its place.

use std::sync::Arc;

use nearwire_ipc::Gpus;
use pyo3::prelude::*;

use super::{Access, Readiness, Terms, View, cupy, torch};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Library {
    Torch,
    CuPy,
}

impl Library {
    pub const ALL: [Self; 2] = [Self::Torch, Self::CuPy];

    /// `None` if the application does not use it on a GPU.
    pub fn current_stream(self, py: Python<'_>, gpu: u32) -> PyResult<Option<usize>> {
        match self {
            Self::Torch => torch::current_stream(py, gpu),
            Self::CuPy => cupy::current_stream(py, gpu),
        }
    }
}

impl View {
    /// Touches no stream. The array of any other library may name one itself.
    pub fn to_enqueue(
        object: &Bound<'_, PyAny>,
        access: Access,
        gpus: &Arc<Gpus>,
    ) -> PyResult<(Self, Option<Library>)> {
        let terms = Terms { gpus, readiness: Readiness::Enqueued };
        if let Some(view) = cupy::view(object, access)? {
            return Ok((view, Some(Library::CuPy)));
        }
        if let Some(view) = torch::view(object, access, terms)? {
            return Ok((view, Some(Library::Torch)));
        }
        Ok((Self::of(object, access, terms)?, None))
    }
}
