//! The two ends of an array message, which [`crate::array_wire`] lays out.

mod describe;
mod description;
mod header;
mod rebuild;
mod receive;
mod send;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

pub use describe::Describer;
pub use header::EAGER;
pub use rebuild::{Fault, Placement, Tree};
pub use receive::Incoming;
pub use send::Outgoing;

/// A function of the package's Python half, which is imported when it is first needed.
pub struct Helper(&'static str, &'static str, PyOnceLock<Py<PyAny>>);

impl Helper {
    pub const fn new(module: &'static str, name: &'static str) -> Self {
        Self(module, name, PyOnceLock::new())
    }

    pub fn get<'py>(&self, py: Python<'py>) -> PyResult<&Bound<'py, PyAny>> {
        self.2.import(py, self.0, self.1)
    }
}

static LOCATE: Helper = Helper::new("nearwire._arrays", "locate");
