//! `__cuda_array_interface__`, up to version 3.

use nearwire::LayoutError;
use pyo3::exceptions::{PyOverflowError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::readiness::DEFAULT_STREAM;
use super::{Access, Grid, Owner, Place, View};
use super::{dense_strides, holds_objects, numpy, read_only, refusal};

pub(super) struct Interface<'py>(Bound<'py, PyDict>);

/// The device of a CuPy array, unless that is the current one.
fn other_device<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = object.py();
    if !super::is_instance(object, intern!(py, "cupy"), intern!(py, "ndarray")) {
        return Ok(None);
    }
    let Some(cupy) = super::imported(intern!(py, "cupy")) else { return Ok(None) };
    let device = object.getattr(intern!(py, "device"))?;
    let runtime = cupy.getattr(intern!(py, "cuda"))?.getattr(intern!(py, "runtime"))?;
    let current = runtime.call_method0(intern!(py, "getDevice"))?;
    Ok(device.getattr(intern!(py, "id"))?.ne(current)?.then_some(device))
}

/// CuPy names the current stream of the current device, wherever the array is.
pub(super) fn interface_of<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Interface<'py>>> {
    let py = object.py();
    let read = || {
        let fields = object.getattr_opt(intern!(py, "__cuda_array_interface__"))?;
        fields.map(|fields| Ok(Interface(fields.cast_into()?))).transpose()
    };
    let Some(device) = other_device(object)? else { return read() };
    device.call_method0("__enter__")?;
    let interface = read();
    device.call_method1("__exit__", (py.None(), py.None(), py.None()))?;
    interface
}

fn refuse(why: &str) -> PyErr {
    PyValueError::new_err(format!("the __cuda_array_interface__ {why}"))
}

impl<'py> Interface<'py> {
    fn given(&self, key: &Bound<'py, PyString>) -> PyResult<Option<Bound<'py, PyAny>>> {
        Ok(self.0.get_item(key)?.filter(|value| !value.is_none()))
    }

    fn needed(&self, key: &Bound<'py, PyString>) -> PyResult<Bound<'py, PyAny>> {
        self.given(key)?.ok_or_else(|| refuse(&format!("has no {key}")))
    }

    /// Its 1 and 2 for the two default streams are also the driver's handles for them.
    pub fn stream(&self) -> PyResult<Option<usize>> {
        self.given(intern!(self.0.py(), "stream"))?.map(|it| it.extract()).transpose()
    }

    pub fn view(&self, object: &Bound<'_, PyAny>, access: Access) -> PyResult<View> {
        let py = self.0.py();
        let typestr: String = self.needed(intern!(py, "typestr"))?.extract()?;
        if typestr.get(1..2) == Some("O") {
            return Err(holds_objects());
        }
        let item =
            item_size(&typestr).ok_or_else(|| refuse(&format!("has the type {typestr:?}")))?;
        if self.given(intern!(py, "mask"))?.is_some() {
            return Err(refuse("has a mask, which would be lost"));
        }
        let (address, is_read_only): (usize, Bound<'_, PyAny>) =
            self.needed(intern!(py, "data"))?.extract()?;
        if access.writes() && is_read_only.is_truthy()? {
            return Err(read_only());
        }
        let shape = numbers(&self.needed(intern!(py, "shape"))?)?;
        let shape: Vec<_> = shape.into_iter().map(isize::cast_unsigned).collect();
        let strides = match self.given(intern!(py, "strides"))? {
            Some(strides) => numbers(&strides)?,
            None => dense_strides(item, &shape, &[]),
        };
        let extent = Grid { item, shape: &shape, strides: &strides }.extent(access)?;
        // Numba's mapped and managed arrays are NumPy arrays too.
        let place = if numpy::lies_at(object, address) { Place::Host } else { Place::Gpu };
        let owner = Owner::Objects(object.clone().unbind(), None);
        // SAFETY: the interface has its producer keep the memory while the object lives.
        let view = unsafe { View::new(address, extent, place, owner) };
        Ok(view.after(self.stream()?.unwrap_or(DEFAULT_STREAM)))
    }
}

fn numbers(tuple: &Bound<'_, PyAny>) -> PyResult<Vec<isize>> {
    tuple.extract().map_err(|why: PyErr| match why.is_instance_of::<PyOverflowError>(tuple.py()) {
        true => refusal(LayoutError::Overflow),
        false => why,
    })
}

/// As in `<f4`, `<M8[ns]` and `<U3`, which counts characters of four bytes.
fn item_size(typestr: &str) -> Option<usize> {
    let count: u32 = typestr.get(2..)?.split('[').next()?.parse().ok()?;
    Some(count as usize * if typestr.get(1..2)? == "U" { 4 } else { 1 })
}
