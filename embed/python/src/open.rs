//! Making endpoints.

use nearwire::{Address, Builder};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::Number;
use crate::endpoint::Endpoint;
use crate::failure::Failure;
#[cfg(feature = "sim")]
use crate::sim::builder;

#[cfg(not(feature = "sim"))]
fn builder() -> Builder {
    Builder::new()
}

/// Joins the ranks that this process's launcher started on this machine, or those that give the
/// same `job`, which must be new for each run. With neither it is a job of one. Returns once all
/// are connected. Other keywords are settings.
#[pyfunction]
#[pyo3(signature = (job = None, rank = None, size = None, **settings))]
pub fn join(
    py: Python<'_>,
    job: Option<&str>,
    rank: Option<Number>,
    size: Option<Number>,
    settings: Option<&Bound<'_, PyDict>>,
) -> PyResult<Py<Endpoint>> {
    let builder = match (job, rank, size) {
        (None, None, None) => builder().launch(),
        (Some(job), Some(rank), Some(size)) => builder().job(job, rank.0 as _, size.0 as _),
        _ => return Err(PyTypeError::new_err("give all of job, rank and size, or none of them")),
    };
    build(py, builder, settings)
}

/// Opens an endpoint that is in no job, to connect by address or by `name`. Other keywords are
/// settings.
#[pyfunction]
#[pyo3(signature = (name = None, **settings))]
pub fn open(
    py: Python<'_>,
    name: Option<&str>,
    settings: Option<&Bound<'_, PyDict>>,
) -> PyResult<Py<Endpoint>> {
    let builder = match name {
        None => builder(),
        Some(name) if name.parse::<Address>().is_ok() => {
            return Err(PyValueError::new_err(format!(
                "the name {name:?} reads as an address, so connect would not find it"
            )));
        }
        Some(name) => builder().name(name),
    };
    build(py, builder, settings)
}

fn build(
    py: Python<'_>,
    mut builder: Builder,
    settings: Option<&Bound<'_, PyDict>>,
) -> PyResult<Py<Endpoint>> {
    // People expect a queue to take items while they compute.
    if std::env::var_os("NEARWIRE_PROGRESS_THREAD").is_none_or(|value| value.is_empty()) {
        builder = builder.set("progress_thread", "on");
    }
    for (name, value) in settings.into_iter().flatten().filter(|(_, value)| !value.is_none()) {
        let value: std::ffi::OsString = value.str()?.extract()?;
        builder = builder.set(&name.extract::<String>()?, value);
    }
    py.import("nearwire._exit")?.call_method0("close_as_child_ends")?;
    let mut signals = Ok(());
    let opened = py.detach(|| {
        builder.open_while(&mut || {
            signals = Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()));
            signals.is_ok()
        })
    });
    signals?;
    Endpoint::new(py, opened.map_err(Failure::Core)?.into_shared())
}
