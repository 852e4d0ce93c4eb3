//! What the caller says of the GPU's work on a buffer: the keywords `ready` and `stream`.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt};

/// The handle of the default stream.
pub const DEFAULT_STREAM: usize = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readiness {
    /// The transfer waits for the stream that the buffer's producer implies.
    Implied,
    Ready,
    After(usize),
    /// A channel's call takes its place in that stream, so the producer must touch none.
    Enqueued,
}

impl Readiness {
    #[inline(always)]
    pub fn of(ready: bool, stream: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        match (ready, stream) {
            (false, None) => Ok(Self::Implied),
            (true, None) => Ok(Self::Ready),
            (false, Some(stream)) => handle_of(stream).map(Self::After),
            (true, Some(_)) => Err(PyValueError::new_err(
                "ready=True waits for nothing and stream= waits for a stream; give one of them",
            )),
        }
    }
}

/// Whether it is an integer of Python's or NumPy's. Arrays of one element have `__index__` too.
pub(super) fn is_integer(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    let integral = || object.py().import("numbers")?.getattr("Integral");
    Ok(!object.is_instance_of::<PyBool>()
        && (object.is_instance_of::<PyInt>() || object.is_instance(&integral()?)?))
}

pub fn handle_of(stream: &Bound<'_, PyAny>) -> PyResult<usize> {
    let Some(number) = number_of(stream)? else {
        return Err(PyTypeError::new_err(format!(
            "{} is not a stream; give a handle as an integer, a stream of PyTorch, CuPy or Numba, \
             or an object with __cuda_stream__",
            stream.get_type().name()?
        )));
    };
    number.extract().map_err(|_| PyValueError::new_err(format!("{number} is no stream's handle")))
}

fn number_of<'py>(stream: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = stream.py();
    if stream.is_instance_of::<PyInt>() {
        return Ok(is_integer(stream)?.then(|| stream.clone()));
    }
    if let Some(protocol) = stream.getattr_opt(intern!(py, "__cuda_stream__"))? {
        let pair = if protocol.is_callable() { protocol.call0()? } else { protocol };
        return pair.get_item(1).map(Some);
    }
    // Other objects have these attributes too, and the driver crashes on what is no stream.
    let class = stream.get_type().name()?;
    if class.to_cow()?.ends_with("Stream") {
        for name in ["cuda_stream", "native_handle", "ptr"] {
            if let Some(number) = stream.getattr_opt(name)? {
                return Ok(Some(number));
            }
        }
        // Numba's.
        return stream.getattr_opt("__int__")?.map(|it| it.call0()).transpose();
    }
    Ok(is_integer(stream)?.then(|| stream.clone()))
}
