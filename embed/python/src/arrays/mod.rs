//! The two ends of an array message, which [`crate::array_wire`] lays out.

mod header;
mod receive;
mod send;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

pub use receive::Incoming;
pub use send::Outgoing;

fn arrays_module(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let import = || py.import("nearwire._arrays").map(Bound::unbind);
    MODULE.get_or_try_init(py, import).map(|module| module.bind(py))
}
