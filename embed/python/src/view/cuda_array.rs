//! `__cuda_array_interface__`, up to version 3.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::{Access, Owner, Place, View, dense_len, holds_objects, read_only};

/// The device of a CuPy array, unless that is the current one.
fn other_device<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = object.py();
    let Some(cupy) = super::imported(intern!(py, "cupy")) else { return Ok(None) };
    if !cupy.getattr(intern!(py, "ndarray")).and_then(|it| object.is_instance(&it)).unwrap_or(false)
    {
        return Ok(None);
    }
    let device = object.getattr(intern!(py, "device"))?;
    let runtime = cupy.getattr(intern!(py, "cuda"))?.getattr(intern!(py, "runtime"))?;
    let current = runtime.call_method0(intern!(py, "getDevice"))?;
    Ok(device.getattr(intern!(py, "id"))?.ne(current)?.then_some(device))
}

/// CuPy names the current stream of the current device, wherever the array is.
fn interface_of<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = object.py();
    let read = || object.getattr_opt(intern!(py, "__cuda_array_interface__"));
    let Some(device) = other_device(object)? else { return read() };
    device.call_method0("__enter__")?;
    let interface = read();
    device.call_method1("__exit__", (py.None(), py.None(), py.None()))?;
    interface
}

pub(super) fn view<'py>(object: &Bound<'py, PyAny>, access: Access) -> PyResult<Option<View>> {
    let py = object.py();
    let Some(interface) = interface_of(object)? else {
        return Ok(None);
    };
    let interface = interface.cast_into::<PyDict>()?;
    let refuse = |why: &str| PyValueError::new_err(format!("the __cuda_array_interface__ {why}"));
    let given = |key: &Bound<'py, PyString>| {
        interface.get_item(key).map(|value| value.filter(|value| !value.is_none()))
    };
    let needed =
        |key: &Bound<'py, PyString>| given(key)?.ok_or_else(|| refuse(&format!("has no {key}")));

    let typestr: String = needed(intern!(py, "typestr"))?.extract()?;
    if typestr.get(1..2) == Some("O") {
        return Err(holds_objects());
    }
    let item = item_size(&typestr).ok_or_else(|| refuse(&format!("has the type {typestr:?}")))?;
    if given(intern!(py, "mask"))?.is_some() {
        return Err(refuse("has a mask, which would be lost"));
    }
    let (address, is_read_only): (usize, Bound<'_, PyAny>) =
        needed(intern!(py, "data"))?.extract()?;
    if access == Access::Write && is_read_only.is_truthy()? {
        return Err(read_only());
    }
    let shape: Vec<i64> = needed(intern!(py, "shape"))?.extract()?;
    let strides = given(intern!(py, "strides"))?.map(|it| it.extract::<Vec<i64>>()).transpose()?;
    let len = dense_len(&shape, strides.as_deref(), item, 1)?;
    // Its 1 and 2 for the two default streams are also the driver's handles for them.
    let stream = given(intern!(py, "stream"))?.map(|it| it.extract::<usize>()).transpose()?;
    let owner = Owner::Objects(object.clone().unbind(), None);
    // SAFETY: the interface has its producer keep the memory and the stream while the object lives.
    Ok(Some(unsafe { View::new(address, len, Place::Gpu(stream), owner) }))
}

/// As in `<f4`, `<M8[ns]` and `<U3`, which counts characters of four bytes.
fn item_size(typestr: &str) -> Option<i64> {
    let count: u32 = typestr.get(2..)?.split('[').next()?.parse().ok()?;
    Some(i64::from(count) * if typestr.get(1..2)? == "U" { 4 } else { 1 })
}
