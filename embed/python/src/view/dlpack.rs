//! DLPack, with and without versions.
//!
//! The capsule is kept and never marked as used, so its own destructor lets go of the array.

use std::ffi::c_void;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use pyo3::{ffi, intern};

use super::{Access, Owner, Place, View, dense_len, read_only};

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const ROCM: i32 = 10;
const ROCM_HOST: i32 = 11;
const CUDA_MANAGED: i32 = 13;

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// `DLTensor`, which is also the start of `DLManagedTensor`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

struct Export<'py> {
    capsule: Bound<'py, PyCapsule>,
    tensor: Tensor,
    flags: u64,
}

impl<'py> Export<'py> {
    /// The producer makes the default stream wait for its own work on the array.
    fn of(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let (device, _): (i32, Bound<'_, PyAny>) =
            object.call_method0(intern!(py, "__dlpack_device__"))?.extract()?;
        let default_stream = match device {
            CUDA => Some(1),
            ROCM => Some(0),
            _ => None,
        };
        let ask = |versioned: bool| {
            let options = PyDict::new(py);
            options.set_item(intern!(py, "stream"), default_stream)?;
            if versioned {
                options.set_item(intern!(py, "max_version"), (1, 0))?;
                options.set_item(intern!(py, "copy"), false)?;
            }
            object.call_method(intern!(py, "__dlpack__"), (), Some(&options))
        };
        let capsule = match ask(true) {
            Err(error) if error.is_instance_of::<PyTypeError>(py) => ask(false),
            answer => answer,
        };
        let capsule = capsule?.cast_into::<PyCapsule>()?;
        // SAFETY: a capsule's name says what it points to, and every version starts with its number.
        let (tensor, flags) = unsafe {
            let named = |name: &std::ffi::CStr| {
                (ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0)
                    .then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()))
            };
            match (named(c"dltensor_versioned"), named(c"dltensor")) {
                (Some(managed), _) if managed.cast::<u32>().read() == 1 => {
                    let managed = &*managed.cast::<Versioned>();
                    (managed.tensor, managed.flags)
                }
                (None, Some(managed)) => (managed.cast::<Tensor>().read(), 0),
                _ => return Err(refuse("gave no unused capsule of version 0 or 1")),
            }
        };
        if tensor.ndim < 0 || tensor.ndim > 0 && tensor.shape.is_null() {
            return Err(refuse("gave an array with no shape"));
        }
        Ok(Self { capsule, tensor, flags })
    }

    fn axes(&self, numbers: *const i64) -> Option<&[i64]> {
        let ndim = self.tensor.ndim as usize;
        // SAFETY: the shape and the strides have a number for each axis while the capsule lives.
        (!numbers.is_null() && ndim > 0)
            .then(|| unsafe { std::slice::from_raw_parts(numbers, ndim) })
    }

    fn shape(&self) -> &[i64] {
        self.axes(self.tensor.shape).unwrap_or_default()
    }

    fn place(&self) -> PyResult<Place> {
        match self.tensor.device_type {
            CPU | CUDA_HOST | ROCM_HOST => Ok(Place::Host),
            CUDA | ROCM | CUDA_MANAGED => Ok(Place::Gpu(Some(0))),
            other => {
                Err(refuse(&format!("has device type {other}, which is not CPU, CUDA or ROCm")))
            }
        }
    }
}

fn refuse(why: &str) -> PyErr {
    PyValueError::new_err(format!("the DLPack producer {why}"))
}

pub(super) fn view(object: &Bound<'_, PyAny>, access: Access) -> PyResult<Option<View>> {
    if !object.hasattr(intern!(object.py(), "__dlpack__"))? {
        return Ok(None);
    }
    let export = Export::of(object)?;
    let (tensor, place) = (export.tensor, export.place()?);
    if access == Access::Write && export.flags & READ_ONLY != 0 {
        return Err(read_only());
    }
    if access == Access::Write && export.flags & IS_COPIED != 0 {
        return Err(refuse("gave a copy, so nothing can be received into the array"));
    }
    let bits = i64::from(tensor.bits) * i64::from(tensor.lanes);
    if bits % 8 != 0 {
        return Err(refuse(&format!("has elements of {bits} bits, which are not whole bytes")));
    }
    let len = dense_len(export.shape(), export.axes(tensor.strides), bits / 8, bits / 8)?;
    let address = (tensor.data as usize).wrapping_add(tensor.byte_offset as usize);
    let owner = Owner::Objects(object.clone().unbind(), Some(export.capsule.into_any().unbind()));
    // SAFETY: the capsule keeps the bytes, and the default stream is always there.
    Ok(Some(unsafe { View::new(address, len, place, owner) }))
}

/// An array's shape, its type's code, bits and lanes, and whether it is on a GPU.
#[pyfunction]
#[pyo3(name = "_describe_dlpack")]
#[expect(clippy::type_complexity, reason = "a tuple for Python")]
pub fn describe(array: &Bound<'_, PyAny>) -> PyResult<(Vec<i64>, (u8, u8, u16), bool)> {
    let export = Export::of(array)?;
    let Tensor { code, bits, lanes, .. } = export.tensor;
    Ok((export.shape().to_vec(), (code, bits, lanes), matches!(export.place()?, Place::Gpu(_))))
}
