//! The bytes of a Python object, and whatever keeps them where they are.
#![allow(unsafe_code, reason = "turns what a producer says into a raw buffer")]

mod cuda_array;
pub mod dlpack;
mod numpy;
mod protocol;
mod torch;

use std::ffi::c_void;

use nearwire::RawBuffer;
use pyo3::exceptions::{PyMemoryError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

#[expect(dead_code, reason = "most owners are only there to be dropped")]
enum Owner {
    Exported(protocol::Exported),
    /// The caller's object, and the holder of its memory if that is another.
    Objects(Py<PyAny>, Option<Py<PyAny>>),
    /// A NumPy array of a subclass, which may have attributes.
    Subclass(Py<PyAny>),
    /// A tensor, its storage, and where the bytes of that began.
    Tensor(Py<PyAny>, Py<PyAny>, usize),
    Bytes(Vec<u8>),
}

/// Where a producer says that its bytes are.
#[derive(Clone, Copy)]
enum Place {
    Host,
    /// With the stream that has the work on them, if one is named.
    Gpu(Option<usize>),
}

/// Contiguous bytes that live as long as this does. Dropping it takes the GIL.
pub struct View {
    raw: RawBuffer,
    on_host: bool,
    owner: Owner,
}

impl View {
    /// Takes the buffer protocol, a PyTorch tensor, `__cuda_array_interface__` or DLPack.
    #[inline(always)]
    pub fn of(object: &Bound<'_, PyAny>, access: Access) -> PyResult<Self> {
        numpy::view(object, access).map_or_else(|| Self::of_any(object, access), Ok)
    }

    fn of_any(object: &Bound<'_, PyAny>, access: Access) -> PyResult<Self> {
        numpy::learn(object.py());
        match protocol::view(object, access) {
            Ok(Ok(view))
                if numpy::is_subclass(object)
                    && matches!(&view.owner, Owner::Exported(it) if it.is_of(object)) =>
            {
                Ok(Self { owner: Owner::Subclass(object.clone().unbind()), ..view })
            }
            Ok(view) => view,
            Err(refusal) => Self::of_array(object, access, refusal),
        }
    }

    /// CuPy and JAX have the buffer protocol, and refuse it for what is on a GPU.
    fn of_array(
        object: &Bound<'_, PyAny>,
        access: Access,
        refusal: Option<PyErr>,
    ) -> PyResult<Self> {
        for view in [torch::view, cuda_array::view, dlpack::view] {
            if let Some(view) = view(object, access)? {
                return Ok(view);
            }
        }
        let name = object.get_type().name()?;
        Err(refusal.unwrap_or_else(|| {
            PyTypeError::new_err(format!(
                "{name} is not a buffer: it has none of the buffer protocol, DLPack and \
                 __cuda_array_interface__"
            ))
        }))
    }

    /// # Safety
    /// `owner` must keep the bytes allocated at `place`, whose stream must be alive.
    #[inline]
    unsafe fn new(address: usize, len: usize, place: Place, owner: Owner) -> Self {
        let place = if len == 0 { Place::Host } else { place };
        // SAFETY: the caller's promise. That Python code leaves the bytes alone during an
        // operation is the rule that the manual gives.
        let raw = unsafe {
            let raw = RawBuffer::new(address as *const c_void, len);
            match place {
                Place::Host => raw.host(),
                Place::Gpu(None) => raw.gpu(),
                Place::Gpu(Some(stream)) => raw.gpu().after_stream(stream as *mut c_void),
            }
        };
        Self { raw, on_host: matches!(place, Place::Host), owner }
    }

    pub fn owning(mut bytes: Vec<u8>) -> Self {
        let (address, len) = (bytes.as_mut_ptr() as usize, bytes.len());
        // SAFETY: a vector's bytes stay where they are when it moves.
        unsafe { Self::new(address, len, Place::Host, Owner::Bytes(bytes)) }
    }

    pub fn empty() -> Self {
        Self::owning(Vec::new())
    }

    #[inline]
    pub fn raw(&self) -> RawBuffer {
        self.raw
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.raw.len()
    }

    #[inline]
    pub fn is_on_host(&self) -> bool {
        self.on_host
    }

    /// Whether PyTorch has given the storage other bytes, which nothing can keep it from doing.
    #[inline]
    pub fn has_moved(&self, py: Python<'_>) -> bool {
        matches!(&self.owner, Owner::Tensor(_, storage, start)
            if torch::address_of(storage.bind(py)).ok() != Some(*start))
    }

    /// Its object, if the garbage collector can clear that without freeing the bytes. A dropped
    /// send still reads them afterwards.
    pub fn collectable(&self) -> Option<&Py<PyAny>> {
        match &self.owner {
            Owner::Subclass(object) | Owner::Tensor(object, ..) => Some(object),
            _ => None,
        }
    }

    /// Its bytes, if they are host memory. No receive into them may be pending.
    pub fn bytes(&self) -> Option<&[u8]> {
        match self.len() {
            0 => Some(&[]),
            _ if !self.on_host || self.raw.as_ptr().is_null() => None,
            // SAFETY: they are host memory that the owner keeps.
            len => Some(unsafe { std::slice::from_raw_parts(self.raw.as_ptr().cast(), len) }),
        }
    }

    /// Fills a view that was made for writing, if it is host memory of that length.
    pub fn fill(&mut self, bytes: &[u8]) -> bool {
        let fits = self.bytes().is_some_and(|old| old.len() == bytes.len());
        if fits && !bytes.is_empty() {
            // SAFETY: both are host memory of this length.
            unsafe { self.raw.as_ptr().cast::<u8>().copy_from(bytes.as_ptr(), bytes.len()) };
        }
        fits
    }
}

/// A module, if the application has imported it.
fn imported<'py>(name: &Bound<'py, PyString>) -> Option<Bound<'py, PyAny>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let module = MODULES.import(name.py(), "sys", "modules").ok()?.get_item(name).ok()?;
    module.filter(|module| !module.is_none())
}

/// An empty vector with room for `len` bytes.
pub fn reserve(len: usize) -> PyResult<Vec<u8>> {
    let mut bytes = Vec::new();
    let no_room = |_| PyMemoryError::new_err(format!("there is no memory for {len} bytes"));
    bytes.try_reserve_exact(len).map_err(no_room)?;
    Ok(bytes)
}

#[cold]
fn read_only() -> PyErr {
    PyValueError::new_err("the buffer is read-only, so nothing can be received into it")
}

#[cold]
fn not_contiguous() -> PyErr {
    PyValueError::new_err(
        "the array is not contiguous in C order (a non-contiguous view, or Fortran order); use \
         numpy.ascontiguousarray(array) or tensor.contiguous()",
    )
}

#[cold]
fn holds_objects() -> PyErr {
    PyTypeError::new_err(
        "this is an object array: it holds pointers to Python objects, which mean nothing to \
         another process",
    )
}

#[pyfunction]
#[pyo3(name = "_refuse_objects")]
pub fn refuse_objects() -> PyResult<()> {
    Err(holds_objects())
}

/// The bytes of an array in C order. `strides` count units of `unit` bytes, and `None` is C order.
fn dense_len(shape: &[i64], strides: Option<&[i64]>, item: i64, unit: i64) -> PyResult<usize> {
    let senseless = || PyValueError::new_err(format!("no array has the shape {shape:?}"));
    if shape.iter().any(|extent| *extent < 0) || strides.is_some_and(|it| it.len() != shape.len()) {
        return Err(senseless());
    }
    if shape.contains(&0) {
        return Ok(0);
    }
    let mut len = item;
    for (axis, &extent) in shape.iter().enumerate().rev() {
        if extent != 1 && strides.is_some_and(|it| it[axis].checked_mul(unit) != Some(len)) {
            return Err(not_contiguous());
        }
        len = len.checked_mul(extent).ok_or_else(senseless)?;
    }
    usize::try_from(len).map_err(|_| senseless())
}
