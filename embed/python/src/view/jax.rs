//! What JAX's arrays need beside the protocols.

use pyo3::intern;
use pyo3::prelude::*;

pub(super) fn is_array(object: &Bound<'_, PyAny>) -> bool {
    let py = object.py();
    super::is_instance(object, intern!(py, "jax"), intern!(py, "Array"))
}

/// A NumPy copy of an array whose elements are less than a byte, which has a byte for each.
///
/// JAX may pack them, and no protocol says whether it has.
pub(super) fn unpacked<'py>(array: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = array.py();
    let dtype = array.getattr(intern!(py, "dtype"))?;
    if dtype.getattr(intern!(py, "itemsize"))?.ne(1)? {
        return Ok(None);
    }
    let name: String = dtype.getattr(intern!(py, "name"))?.extract()?;
    let bits = name.trim_start_matches(char::is_alphabetic);
    if !bits.starts_with(['1', '2', '4', '6']) {
        return Ok(None);
    }
    py.import("numpy")?.call_method1("ascontiguousarray", (array,)).map(Some)
}
