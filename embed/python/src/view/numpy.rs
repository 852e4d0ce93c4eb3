//! NumPy's plain numeric arrays, read from the structures that its C interface fixes.
//!
//! Exporting a buffer takes NumPy longer than a short message takes to arrive. Whatever is in any
//! way unusual is left to the buffer protocol, refusals included.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use pyo3::ffi;
use pyo3::prelude::*;

use super::{Access, Extent, Grid, Owner, Place, View, per_axis};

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

/// Its structure and the bytes of an element, if it is such an array and has these flags.
#[inline(always)]
fn usual(object: &Bound<'_, PyAny>, access: Access, flags: c_int) -> Option<(*const Array, usize)> {
    if object.get_type_ptr().cast() != NDARRAY.get()?.as_ref()?.as_ptr() {
        return None;
    }
    let (array, needed) =
        (object.as_ptr().cast::<Array>(), flags | if access.writes() { WRITEABLE } else { 0 });
    // SAFETY: it is an array of NumPy 1 or 2, which have these structures.
    let (number, flags) = unsafe { ((*(*array).dtype).number, (*array).flags) };
    let item = *ITEM_SIZES.get(number as usize)?;
    (item != 0 && flags & (needed | WARN_ON_WRITE) == needed).then_some((array, item.into()))
}

#[inline(always)]
pub(super) fn contiguous(object: &Bound<'_, PyAny>, access: Access) -> Option<View> {
    let (array, item) =
        usual(object, access, C_CONTIGUOUS).filter(|_| access.order().is_empty())?;
    // SAFETY: the GIL holds it still. A reference keeps its memory just as an export does.
    unsafe {
        let extents = (0..(*array).ndim as usize).map(|axis| *(*array).shape.add(axis));
        let extent = Extent::Dense(extents.fold(item, usize::wrapping_mul));
        let owner = Owner::Objects(object.clone().unbind(), None);
        Some(View::new((*array).data as usize, extent, Place::Host, owner))
    }
}

#[inline]
pub(super) fn strided(object: &Bound<'_, PyAny>, access: Access) -> Option<PyResult<View>> {
    let (array, item) = usual(object, access, 0)?;
    // SAFETY: as for a contiguous one.
    unsafe {
        let Array { data, ndim, shape, strides, .. } = *array;
        let grid = Grid { item, shape: per_axis(shape, ndim), strides: per_axis(strides, ndim) };
        let owner = Owner::Objects(object.clone().unbind(), None);
        Some(grid.extent(access).map(|it| View::new(data as usize, it, Place::Host, owner)))
    }
}
