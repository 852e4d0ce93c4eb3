//! DLPack, with and without versions.
//!
//! The capsule is kept and never marked as used, so its own destructor lets go of the array.

use std::ffi::c_void;
use std::sync::Arc;

use nearwire_ipc::{After, Buffer, Stream};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use pyo3::{ffi, intern};

use super::readiness::DEFAULT_STREAM;
use super::{Access, Grid, Owner, Place, Readiness, Terms, View};
use super::{dense_strides, jax, per_axis, read_only};
use crate::failure::Failure;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const ROCM: i32 = 10;
const ROCM_HOST: i32 = 11;
const CUDA_MANAGED: i32 = 13;

const NO_STREAM: i64 = -1;

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;
/// Elements of less than a byte take a byte each.
const IS_PADDED: u64 = 4;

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
    shape: *const usize,
    strides: *const isize,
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

/// What `__dlpack_device__` says.
#[derive(Clone, Copy)]
pub(super) struct Device {
    kind: i32,
    id: u32,
}

impl Device {
    /// `None` for an object without DLPack.
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let Some(ask) = object.getattr_opt(intern!(object.py(), "__dlpack_device__"))? else {
            return Ok(None);
        };
        let (kind, id): (i32, Bound<'_, PyAny>) = ask.call0()?.extract()?;
        Ok(Some(Self { kind, id: id.extract().unwrap_or(0) }))
    }

    pub fn is_cpu(self) -> bool {
        self.kind == CPU
    }

    /// The stream that the producer is to put behind its work, in DLPack's numbers.
    fn stream(self, object: &Bound<'_, PyAny>, readiness: Readiness) -> Option<i64> {
        let default = match self.kind {
            CUDA | CUDA_MANAGED => 1,
            ROCM => 0,
            _ => return None,
        };
        match readiness {
            Readiness::Implied | Readiness::After(DEFAULT_STREAM) => Some(default),
            Readiness::After(stream) => Some(stream as i64),
            // JAX takes that number for a handle. With none, it waits for the array alone.
            Readiness::Ready | Readiness::Enqueued => (!jax::is_array(object)).then_some(NO_STREAM),
        }
    }
}

pub(super) struct Export<'py> {
    capsule: Bound<'py, PyCapsule>,
    device: Device,
    tensor: Tensor,
    flags: u64,
}

impl<'py> Export<'py> {
    /// The producer puts the stream that the transfer will wait for behind its own work on the
    /// array. The inner error is the producer's refusal.
    pub fn of(
        object: &Bound<'py, PyAny>,
        device: Device,
        terms: Terms<'_>,
    ) -> PyResult<PyResult<Self>> {
        let (gpus, mut stream) = (terms.gpus, device.stream(object, terms.readiness));
        if stream.is_some_and(|stream| stream != NO_STREAM) {
            check_captures(object, terms)?;
        }
        // Managed memory has no GPU of its own.
        let gpu = (device.kind != CUDA_MANAGED).then_some(device.id);
        if matches!(stream, Some(0 | 1)) && gpus.default_is_captured(gpu) {
            if !jax::is_array(object) {
                return Err(refuse(
                    "would touch the default stream while a blocking stream is being captured, \
                     and spoil that capture; give stream= or ready=True",
                ));
            }
            stream = None;
        }
        Ok(gpus.sparing_captures(|| Self::ask(object, device, stream)))
    }

    fn ask(object: &Bound<'py, PyAny>, device: Device, stream: Option<i64>) -> PyResult<Self> {
        let py = object.py();
        let ask = |versioned: bool| {
            let options = PyDict::new(py);
            options.set_item(intern!(py, "stream"), stream)?;
            if versioned {
                options.set_item(intern!(py, "max_version"), (1, 1))?;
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
        Ok(Self { capsule, device, tensor, flags })
    }

    /// The shape and the strides.
    fn axes(&self) -> (&[usize], &[isize]) {
        let Tensor { ndim, shape, strides, .. } = self.tensor;
        // SAFETY: they have a number for each axis while the capsule lives.
        unsafe { (per_axis(shape, ndim), per_axis(strides, ndim)) }
    }

    fn place(&self) -> PyResult<Place> {
        match self.tensor.device_type {
            CPU | CUDA_HOST | ROCM_HOST => Ok(Place::Host),
            CUDA | ROCM | CUDA_MANAGED => Ok(Place::Gpu),
            other => {
                Err(refuse(&format!("has device type {other}, which is not CPU, CUDA or ROCm")))
            }
        }
    }

    fn item_size(&self) -> PyResult<usize> {
        let (bits, lanes) = (usize::from(self.tensor.bits), usize::from(self.tensor.lanes));
        let bits = lanes * if self.flags & IS_PADDED != 0 { bits.max(8) } else { bits };
        if bits % 8 != 0 {
            return Err(refuse(&format!(
                "packs elements of {bits} bits, which are not whole bytes; give a view of its bytes"
            )));
        }
        Ok(bits / 8)
    }

    pub fn into_owner(self, object: &Bound<'_, PyAny>) -> Owner {
        Owner::Objects(object.clone().unbind(), Some(self.capsule.into_any().unbind()))
    }

    pub fn view(self, object: &Bound<'_, PyAny>, access: Access) -> PyResult<View> {
        let (tensor, place, item) = (self.tensor, self.place()?, self.item_size()?);
        if access.writes() && self.flags & READ_ONLY != 0 {
            return Err(read_only());
        }
        if access.writes() && self.flags & IS_COPIED != 0 {
            return Err(refuse("gave a copy, so nothing can be received into the array"));
        }
        let (shape, strides) = match self.axes() {
            (shape, []) => (shape, dense_strides(item, shape, &[])),
            (shape, strides) => (shape, strides.iter().map(|it| in_bytes(*it, item)).collect()),
        };
        let extent = Grid { item, shape, strides: &strides }.extent(access)?;
        let address = (tensor.data as usize).wrapping_add(tensor.byte_offset as usize);
        // PyTorch's capsule calls a pinned tensor CPU memory.
        let is_plain = tensor.device_type == CPU && self.device.is_cpu();
        // SAFETY: the capsule keeps the bytes.
        let view = unsafe { View::new(address, extent, place, self.into_owner(object)) };
        Ok(if is_plain { view } else { view.after(DEFAULT_STREAM) })
    }
}

/// CuPy divides a negative stride as an unsigned number, which this undoes. A stride that overflows
/// even so does it again in any layout that uses it.
fn in_bytes(stride: isize, item: usize) -> isize {
    let unsigned = stride.cast_unsigned().checked_mul(item);
    unsigned.map_or(stride.saturating_mul(item.cast_signed()), usize::cast_signed)
}

/// The producer will record an event on its own stream and have ours wait for it, which spoils a
/// capture of either. Its stream may be the current one of a library whose array it wraps.
fn check_captures(object: &Bound<'_, PyAny>, terms: Terms<'_>) -> PyResult<()> {
    let py = object.py();
    let mut streams: Vec<usize> = match jax::is_array(object) {
        true => Vec::new(),
        false => py.import("nearwire._libraries")?.call_method0("current_streams")?.extract()?,
    };
    if let Readiness::After(stream) = terms.readiness {
        streams.push(stream);
    }
    let mut readiness = nearwire_ipc::Readiness::new(Arc::clone(terms.gpus));
    for stream in streams.into_iter().filter(|stream| *stream != DEFAULT_STREAM) {
        // SAFETY: the caller or its library has just named it.
        let after = After::Stream(unsafe { Stream::from_raw(stream as _) });
        readiness.check(&Buffer::host(0, 0), after).map_err(Failure::Gpu)?;
    }
    Ok(())
}

fn refuse(why: &str) -> PyErr {
    PyValueError::new_err(format!("the DLPack producer {why}"))
}

/// An array's shape, its type's code, bits and lanes, and whether it is on a GPU.
pub type Description = (Vec<usize>, (u8, u8, u16), bool);

pub fn describe(array: &Bound<'_, PyAny>, terms: Terms<'_>) -> PyResult<Description> {
    let device = Device::of(array)?.ok_or_else(|| refuse("has no __dlpack_device__"))?;
    let export = Export::of(array, device, terms)??;
    let Tensor { code, bits, lanes, .. } = export.tensor;
    Ok((export.axes().0.to_vec(), (code, bits, lanes), matches!(export.place()?, Place::Gpu)))
}
