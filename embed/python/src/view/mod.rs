//! The bytes of a Python object, and whatever keeps them where they are.
#![allow(unsafe_code, reason = "turns what a producer says into a raw buffer")]

mod choose;
mod cuda_array;
mod cupy;
pub mod dlpack;
mod grid;
mod jax;
mod library;
mod numpy;
mod protocol;
mod readiness;
mod torch;

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::Arc;

use nearwire::{Layout, RawBuffer};
use nearwire_ipc::{Gpus, Stream};
use pyo3::exceptions::{PyMemoryError, PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString};

pub use choose::address_of;
use grid::{Extent, Grid};
pub use grid::{dense_strides, refusal};
pub use library::Library;
pub use numpy::is_exact as is_ndarray;
pub use readiness::{DEFAULT_STREAM, Readiness, handle_of};

/// What a view is for. Its message is in C order, unless this gives another [order](grid).
#[derive(Clone, Copy)]
pub enum Access<'a> {
    Read,
    Write,
    /// An array that is dense in another order is read in that one, which is left here.
    ReadAsStored(&'a Cell<Vec<usize>>),
    WriteInOrder(&'a [usize]),
}

impl<'a> Access<'a> {
    #[inline(always)]
    fn writes(self) -> bool {
        matches!(self, Self::Write | Self::WriteInOrder(_))
    }

    /// The order that the message must have.
    #[inline(always)]
    fn order(self) -> &'a [usize] {
        if let Self::WriteInOrder(order) = self { order } else { &[] }
    }
}

/// The GPUs that a buffer may be on, and what the call says of it.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    pub gpus: &'a Arc<Gpus>,
    pub readiness: Readiness,
}

#[expect(dead_code, reason = "most owners are only there to be dropped")]
enum Owner {
    Exported(Exported),
    /// The caller's object, and the holder of its memory if that is another.
    Objects(Py<PyAny>, Option<Py<PyAny>>),
    /// A NumPy array of a subclass, which may have attributes.
    Subclass(Py<PyAny>),
    /// A tensor, its storage, and where the bytes of that began.
    Tensor(Py<PyAny>, Py<PyAny>, usize),
    Bytes(Vec<u8>),
    Parts(Vec<View>),
}

/// An export, which also keeps a `bytearray` from growing and an `mmap` from closing.
///
/// Its shape and strides may point into itself. Every view would be slower to move with it inline.
struct Exported(Box<ffi::Py_buffer>);

// SAFETY: it is used only to be released, which takes the GIL.
unsafe impl Send for Exported {}
// SAFETY: a shared reference gives no access.
unsafe impl Sync for Exported {}

impl Exported {
    /// False if the object has passed on the bytes of another.
    fn is_of(&self, object: &Bound<'_, PyAny>) -> bool {
        self.0.obj == object.as_ptr()
    }
}

impl Drop for Exported {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: it was filled by an export, and is released once.
        Python::attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

/// Where a producer says that its bytes are.
#[derive(Clone, Copy)]
enum Place {
    Host,
    Gpu,
}

/// Bytes that live as long as this does. Dropping it takes the GIL.
pub struct View {
    raw: RawBuffer,
    /// What `raw` refers to.
    layout: Option<Layout>,
    on_host: bool,
    /// The stream that a transfer waits for.
    stream: Option<Stream>,
    owner: Owner,
}

impl View {
    /// # Safety
    /// `owner` must keep the bytes allocated at `place`.
    #[inline(always)]
    unsafe fn new(address: usize, extent: Extent, place: Place, owner: Owner) -> Self {
        let first = address as *const c_void;
        // SAFETY: the caller's promise, and the view keeps the layout. That Python code leaves the
        // bytes alone during an operation is the rule that the manual gives.
        unsafe {
            let (raw, layout) = match extent {
                Extent::Dense(len) => (RawBuffer::new(first, len), None),
                Extent::Strided(layout) => (RawBuffer::with_layout(first, &layout), Some(layout)),
            };
            let on_host = raw.is_empty() || matches!(place, Place::Host);
            let raw = if on_host { raw.host() } else { raw.gpu() };
            Self { raw, layout, on_host, stream: None, owner }
        }
    }

    /// Its bytes, with no word on their kind or their stream.
    pub fn bare(&self) -> RawBuffer {
        let lowest = self.raw.as_ptr();
        // SAFETY: they are the same bytes.
        unsafe {
            match &self.layout {
                Some(it) => RawBuffer::with_layout(lowest.wrapping_offset(-it.bounds().start), it),
                None => RawBuffer::new(lowest, self.len()),
            }
        }
    }

    /// Has a transfer wait for this stream, in place of any other.
    fn after(self, stream: usize) -> Self {
        if self.len() == 0 {
            return self;
        }
        // SAFETY: the caller or the buffer's producer has named the stream in the call that starts
        // the transfer. Python cannot check a handle, so the manual asks for a live one.
        let (raw, stream) =
            unsafe { (self.raw.after_stream(stream as _), Stream::from_raw(stream as _)) };
        Self { raw, stream: Some(stream), ..self }
    }

    fn ready(self) -> Self {
        Self { raw: self.raw.ready(), stream: None, ..self }
    }

    /// Makes host memory plain, now that its stream's work has ended.
    pub fn settle(&mut self) {
        if self.on_host && self.stream.take().is_some() {
            // SAFETY: they are in host memory.
            self.raw = unsafe { self.bare().host() };
        }
    }

    pub fn owning(mut bytes: Vec<u8>) -> Self {
        let (address, len) = (bytes.as_mut_ptr() as usize, bytes.len());
        // SAFETY: a vector's bytes stay where they are when it moves.
        unsafe { Self::new(address, Extent::Dense(len), Place::Host, Owner::Bytes(bytes)) }
    }

    /// The vector that `owning` was given.
    pub fn into_bytes(self) -> Vec<u8> {
        if let Owner::Bytes(bytes) = self.owner { bytes } else { Vec::new() }
    }

    /// One with no bytes of its own, which keeps the parts of a message.
    pub fn of_parts(parts: Vec<Self>) -> Self {
        Self { owner: Owner::Parts(parts), ..Self::empty() }
    }

    /// Those parts, or else itself.
    #[inline]
    pub fn parts(&self) -> &[Self] {
        if let Owner::Parts(parts) = &self.owner { parts } else { std::slice::from_ref(self) }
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

    /// The address of its lowest byte, and the bytes from there to its highest.
    pub fn span(&self) -> (usize, usize) {
        let len = self.layout.as_ref().map_or(self.len(), |layout| layout.bounds().len());
        (self.raw.as_ptr() as usize, len)
    }

    /// Whether it is host memory that waits for no stream.
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.on_host && self.stream.is_none()
    }

    #[inline]
    pub fn is_on_host(&self) -> bool {
        self.on_host
    }

    #[inline]
    pub fn stream(&self) -> Option<Stream> {
        self.stream
    }

    /// Whether PyTorch has given the storage other bytes, which nothing can keep it from doing.
    #[inline]
    pub fn has_moved(&self, py: Python<'_>) -> bool {
        matches!(&self.owner, Owner::Tensor(_, storage, start)
            if data_ptr(storage.bind(py)).ok() != Some(*start))
    }

    /// Its object, if the garbage collector can clear that without freeing the bytes. A dropped
    /// send still reads them afterwards.
    pub fn collectable(&self) -> Option<&Py<PyAny>> {
        match &self.owner {
            Owner::Subclass(object) | Owner::Tensor(object, ..) => Some(object),
            _ => None,
        }
    }

    /// Whether the CPU may copy its bytes now.
    pub fn is_at_hand(&self) -> bool {
        self.len() == 0 || self.is_plain() && !self.raw.as_ptr().is_null()
    }

    /// Its bytes, if they are at hand and contiguous. No receive into them may be pending.
    pub fn bytes(&self) -> Option<&[u8]> {
        match self.len() {
            0 => Some(&[]),
            _ if !self.is_at_hand() || !self.raw.is_contiguous() => None,
            // SAFETY: they are host memory that the owner keeps.
            len => Some(unsafe { std::slice::from_raw_parts(self.raw.as_ptr().cast(), len) }),
        }
    }

    /// Appends up to `len` bytes of its message, if it is at hand. No receive may be pending.
    pub fn append_to(&self, bytes: &mut Vec<u8>, len: usize) -> bool {
        let len = len.min(self.len());
        if self.is_at_hand() && len > 0 {
            bytes.reserve(len);
            // SAFETY: both are host memory, and the copy fills that much of the vector's room.
            unsafe {
                let room = bytes.spare_capacity_mut().as_mut_ptr();
                RawBuffer::new(room.cast(), len).copy_from(&self.raw);
                bytes.set_len(bytes.len() + len);
            }
        }
        self.is_at_hand()
    }

    /// Fills a view that was made for writing, if it is at hand and of that length.
    pub fn fill(&mut self, bytes: &[u8]) -> bool {
        let fits = self.is_at_hand() && self.len() == bytes.len();
        if fits && !bytes.is_empty() {
            // SAFETY: both are host memory, and a borrowed slice is no part of a target.
            unsafe { self.raw.copy_from(&RawBuffer::new(bytes.as_ptr().cast(), bytes.len())) };
        }
        fits
    }
}

/// A producer's shape or strides, which are none if it gives null.
///
/// # Safety
/// Otherwise there must be a number for each axis, for as long as `'a`.
unsafe fn per_axis<'a, T>(numbers: *const T, ndim: i32) -> &'a [T] {
    match usize::try_from(ndim) {
        // SAFETY: the caller's promise.
        Ok(ndim) if !numbers.is_null() => unsafe { std::slice::from_raw_parts(numbers, ndim) },
        _ => &[],
    }
}

/// The address of a PyTorch tensor or storage.
fn data_ptr(object: &Bound<'_, PyAny>) -> PyResult<usize> {
    object.call_method0(pyo3::intern!(object.py(), "data_ptr"))?.extract()
}

/// A module, if the application has imported it.
fn imported<'py>(name: &Bound<'py, PyString>) -> Option<Bound<'py, PyAny>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let module = MODULES.import(name.py(), "sys", "modules").ok()?.get_item(name).ok()?;
    module.filter(|module| !module.is_none())
}

/// Whether it is of a class of a module that the application has imported.
fn is_instance(
    object: &Bound<'_, PyAny>,
    module: &Bound<'_, PyString>,
    class: &Bound<'_, PyString>,
) -> bool {
    let class = imported(module).and_then(|module| module.getattr(class).ok());
    class.is_some_and(|class| object.is_instance(&class).unwrap_or(false))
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
