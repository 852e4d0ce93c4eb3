//! CuPy's arrays, asked directly, which takes a fraction of the time of their interface.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::{Access, Grid, Owner, Place, View};

struct CuPy {
    array: Py<PyAny>,
    current_stream: Py<PyAny>,
}

/// `None` until the application has imported it.
fn cupy(py: Python<'_>) -> Option<&'static CuPy> {
    static CUPY: PyOnceLock<CuPy> = PyOnceLock::new();
    CUPY.get(py).or_else(|| {
        let module = super::imported(intern!(py, "cupy"))?;
        let cuda = module.getattr("cuda").ok()?;
        let cupy = CuPy {
            array: module.getattr("ndarray").ok()?.unbind(),
            current_stream: cuda.getattr("get_current_stream").ok()?.unbind(),
        };
        Some(CUPY.get_or_init(py, || cupy))
    })
}

pub(super) fn current_stream(py: Python<'_>, gpu: u32) -> PyResult<Option<usize>> {
    let Some(cupy) = cupy(py) else { return Ok(None) };
    cupy.current_stream.bind(py).call1((gpu,))?.getattr(intern!(py, "ptr"))?.extract().map(Some)
}

/// It names no stream.
pub(super) fn view(array: &Bound<'_, PyAny>, access: Access) -> PyResult<Option<View>> {
    let py = array.py();
    match cupy(py) {
        Some(cupy) if array.is_instance(cupy.array.bind(py))? => {}
        _ => return Ok(None),
    }
    let address = array.getattr(intern!(py, "data"))?.getattr(intern!(py, "ptr"))?.extract()?;
    let item = array.getattr(intern!(py, "itemsize"))?.extract()?;
    let shape: Vec<usize> = array.getattr(intern!(py, "shape"))?.extract()?;
    let strides: Vec<isize> = array.getattr(intern!(py, "strides"))?.extract()?;
    let extent = Grid { item, shape: &shape, strides: &strides }.extent(access)?;
    let owner = Owner::Objects(array.clone().unbind(), None);
    // SAFETY: an array keeps its memory while it lives.
    Ok(Some(unsafe { View::new(address, extent, Place::Gpu, owner) }))
}
