//! The buffer protocol.

use std::ffi::{CStr, c_char, c_int};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use pyo3::{ffi, intern};

use super::{Access, Exported, Extent, Grid, Owner, Place, View};
use super::{dense_strides, holds_objects, numpy, per_axis, read_only};
use crate::arrays::Helper;

/// The outer error says that the object exports nothing, with its reason if it gave one.
#[inline]
pub(super) fn view(
    object: &Bound<'_, PyAny>,
    access: Access,
) -> Result<PyResult<View>, Option<PyErr>> {
    // SAFETY: the object is alive, and we have the GIL.
    if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 0 {
        return Err(None);
    }
    export(object, access, ffi::PyBUF_FULL_RO).or_else(|refusal| {
        // NumPy has no format for dates, bfloat16 or its variable strings.
        let py = object.py();
        let dtype = object.getattr(intern!(py, "dtype"));
        match dtype.and_then(|dtype| dtype.getattr(intern!(py, "hasobject"))?.is_truthy()) {
            Ok(true) => Ok(Err(holds_objects())),
            Ok(false) => export(object, access, ffi::PyBUF_STRIDES).map_err(Some),
            Err(_) => Err(Some(refusal)),
        }
    })
}

#[inline]
fn export(object: &Bound<'_, PyAny>, access: Access, flags: c_int) -> PyResult<PyResult<View>> {
    let mut place = Box::<ffi::Py_buffer>::new_uninit();
    // SAFETY: a successful export fills the structure, whose format is then null or a C string.
    // The bytes are host memory, and stay until the export is released.
    unsafe {
        if ffi::PyObject_GetBuffer(object.as_ptr(), place.as_mut_ptr(), flags) != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        let exported = Exported(place.assume_init());
        let buffer = &*exported.0;
        let ffi::Py_buffer { buf, len, readonly, format, .. } = *buffer;
        let extent = if !format.is_null() && has_objects(CStr::from_ptr(format).to_bytes()) {
            Err(holds_objects())
        } else if access.writes() && readonly != 0 {
            Err(read_only())
        } else if access.writes()
            && (format.is_null() || *format == b'T' as c_char)
            && let Err(why) = check_fields(object)
        {
            Err(why)
        } else if access.order().is_empty()
            && ffi::PyBuffer_IsContiguous(buffer, b'C' as c_char) != 0
        {
            Ok(Extent::Dense(len as usize))
        } else {
            extent_of(buffer, access)
        };
        Ok(extent.map(|it| View::new(buf as usize, it, Place::Host, Owner::Exported(exported))))
    }
}

/// # Safety
/// An export that is still held must have filled it.
unsafe fn extent_of(buffer: &ffi::Py_buffer, access: Access) -> PyResult<Extent> {
    let ffi::Py_buffer { itemsize, ndim, shape, strides, suboffsets, .. } = *buffer;
    // SAFETY: the caller's promise.
    let (shape, strides, suboffsets) = unsafe {
        (per_axis(shape.cast::<usize>(), ndim), per_axis(strides, ndim), per_axis(suboffsets, ndim))
    };
    if suboffsets.iter().any(|suboffset| *suboffset >= 0) {
        return Err(PyValueError::new_err(
            "the buffer has suboffsets: its rows lie behind pointers; use bytes(buffer)",
        ));
    }
    let item = itemsize as usize;
    let strides = if strides.is_empty() { &dense_strides(item, shape, &[]) } else { strides };
    Grid { item, shape, strides }.extent(access)
}

/// Fails for a NumPy view of only some fields, which exports the others as padding.
fn check_fields(object: &Bound<'_, PyAny>) -> PyResult<()> {
    static CHECK: Helper = Helper::new("nearwire._numpy", "check_fields");
    let py = object.py();
    if object.is_exact_instance_of::<PyMemoryView>() {
        return check_fields(&object.getattr(intern!(py, "obj"))?);
    }
    if (numpy::is_exact(object) || numpy::is_subclass(object))
        && !object.getattr(intern!(py, "base"))?.is_none()
    {
        CHECK.get(py)?.call1((object,))?;
    }
    Ok(())
}

/// The names of fields stand between colons.
#[inline]
fn has_objects(format: &[u8]) -> bool {
    format.split(|byte| *byte == b':').step_by(2).any(|codes| codes.contains(&b'O'))
}
