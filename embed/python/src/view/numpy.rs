//! NumPy's plain numeric arrays, read from the structures that its C interface fixes.
//!
//! Exporting a buffer takes NumPy longer than a short message takes to arrive. Whatever is in any
//! way unusual is left to the buffer protocol, refusals included.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use pyo3::ffi;
use pyo3::prelude::*;

use super::{Access, Owner, Place, View};

const C_CONTIGUOUS: c_int = 0x1;
const WRITEABLE: c_int = 0x400;
/// Set on arrays that NumPy exports as read-only.
const WARN_ON_WRITE: c_int = 1 << 31;
/// By type number, from `bool` to `float16`. Zero is for the types that are left to the protocol.
const ITEM_SIZES: [u8; 24] =
    [1, 1, 1, 2, 2, 4, 4, 8, 8, 8, 8, 4, 8, 0, 8, 16, 0, 0, 0, 0, 0, 8, 8, 2];

/// The start of `PyArrayObject`.
#[repr(C)]
struct Array {
    head: ffi::PyObject,
    data: *mut c_void,
    ndim: c_int,
    shape: *const usize,
    strides: *const isize,
    base: *mut c_void,
    dtype: *const Dtype,
    flags: c_int,
}

/// The start of `PyArray_Descr`.
#[repr(C)]
struct Dtype {
    head: ffi::PyObject,
    scalar_type: *mut c_void,
    letters: [c_char; 4],
    number: c_int,
}

/// `numpy.ndarray` once one has been seen, or `None` if that NumPy may have other structures.
static NDARRAY: OnceLock<Option<Py<PyAny>>> = OnceLock::new();

/// Notes NumPy's type, if the application has imported it.
#[inline]
pub(super) fn learn(py: Python<'_>) {
    if NDARRAY.get().is_none()
        && let Some(numpy) = super::imported(pyo3::intern!(py, "numpy"))
        && let Ok(ndarray) = numpy.getattr("ndarray")
        && let Ok(version) = numpy.getattr("__version__").and_then(|it| it.extract::<String>())
    {
        let known = version.starts_with("1.") || version.starts_with("2.");
        NDARRAY.get_or_init(|| known.then(|| ndarray.unbind()));
    }
}

/// False until a first array has been viewed.
pub fn is_exact(object: &Bound<'_, PyAny>) -> bool {
    matches!(NDARRAY.get(), Some(Some(ndarray)) if object.get_type().is(ndarray))
}

/// Whether it is an array of a subclass, whose own bytes are at this address.
pub(super) fn lies_at(object: &Bound<'_, PyAny>, address: usize) -> bool {
    // SAFETY: a subclass's instances start with the structure of NumPy 1 or 2.
    is_subclass(object) && unsafe { (*object.as_ptr().cast::<Array>()).data } as usize == address
}

/// A reference keeps the memory of such an array just as an export does.
pub(super) fn is_subclass(object: &Bound<'_, PyAny>) -> bool {
    let Some(Some(ndarray)) = NDARRAY.get() else { return false };
    let (class, ndarray) = (object.get_type(), ndarray.bind(object.py()));
    !class.is(ndarray) && class.is_subclass(ndarray).unwrap_or(false)
}

#[inline(always)]
pub(super) fn view(object: &Bound<'_, PyAny>, access: Access) -> Option<View> {
    if object.get_type_ptr().cast() != NDARRAY.get()?.as_ref()?.as_ptr() {
        return None;
    }
    let needed = C_CONTIGUOUS | if access == Access::Write { WRITEABLE } else { 0 };
    // SAFETY: it is an array of NumPy 1 or 2, which have these structures, and the GIL holds it
    // still. A reference keeps its memory just as an export does.
    unsafe {
        let array = object.as_ptr().cast::<Array>();
        let item = *ITEM_SIZES.get((*(*array).dtype).number as usize)?;
        if item == 0 || (*array).flags & (needed | WARN_ON_WRITE) != needed {
            return None;
        }
        let extents = (0..(*array).ndim as usize).map(|axis| *(*array).shape.add(axis));
        let len = extents.fold(usize::from(item), usize::wrapping_mul);
        let owner = Owner::Objects(object.clone().unbind(), None);
        Some(View::new((*array).data as usize, len, Place::Host, owner))
    }
}
