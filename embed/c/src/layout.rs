//! Buffers whose bytes do not follow each other.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use nearwire::{Layout, RawBuffer};

use crate::config::{close, open};
use crate::error::{Failure, NW_OK, Result, given, guard, invalid};
use crate::opaque::{check_range, list};

/// Where the bytes of a message lie, counted from a buffer's pointer; see nw_options.layout. The
/// two sides' layouts are independent. One that overlaps itself can only be read from. It never
/// changes, so any number of operations and threads may share it.
#[derive(Debug)]
pub struct nw_layout {
    inner: Layout,
}

/// Part of a buffer.
#[derive(Debug)]
#[repr(C)]
pub struct nw_piece {
    /// The bytes from the buffer's pointer to its start.
    pub offset: isize,
    /// Its bytes.
    pub len: usize,
}

impl nw_layout {
    /// The first `len` bytes of its message, in the buffer at `start`.
    ///
    /// # Safety
    /// That of [`RawBuffer::with_layout`].
    #[inline(always)]
    pub(crate) unsafe fn buffer(&self, start: *const c_void, len: usize) -> Result<RawBuffer> {
        #[cold]
        fn too_long(len: usize, most: usize) -> Failure {
            invalid(format!("`len` is {len}, but the layout has only {most} bytes"))
        }
        // SAFETY: the caller's promise.
        let whole = unsafe { RawBuffer::with_layout(start, &self.inner) };
        let part = whole.slice(0..len).ok_or_else(|| too_long(len, whole.len()))?;
        check_range(part.as_ptr(), len).map(|()| part)
    }
}

/// Describes an array of elements of `item` bytes, whose first lies at the buffer's pointer. The
/// last dimension is the innermost, and `strides` count bytes, with any sign. At most 8 dimensions
/// may be left once those that are contiguous have been merged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_layout_strided(
    item: usize,
    dimensions: usize,
    shape: *const usize,
    strides: *const isize,
    layout: Option<&mut MaybeUninit<*mut nw_layout>>,
) -> c_int {
    open(layout, "layout", || {
        // SAFETY: C's promises.
        let (shape, strides) =
            unsafe { (list(shape, dimensions, "shape")?, list(strides, dimensions, "strides")?) };
        Ok(nw_layout { inner: Layout::strided(item, shape, strides).map_err(invalid)? })
    })
}

/// Describes a list of pieces, in the message's order. They may lie in different allocations, and
/// in both host and GPU memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_layout_pieces(
    pieces: *const nw_piece,
    count: usize,
    layout: Option<&mut MaybeUninit<*mut nw_layout>>,
) -> c_int {
    open(layout, "layout", || {
        // SAFETY: C's promise.
        let pieces = unsafe { list(pieces, count, "pieces") }?.iter();
        Ok(nw_layout {
            inner: Layout::pieces(pieces.map(|it| (it.offset, it.len))).map_err(invalid)?,
        })
    })
}

/// Gives the bytes of its whole message.
#[unsafe(no_mangle)]
pub extern "C" fn nw_layout_len(
    layout: Option<&nw_layout>,
    len: Option<&mut MaybeUninit<usize>>,
) -> c_int {
    guard(|| {
        given(len, "len")?.write(given(layout, "layout")?.inner.len());
        Ok(NW_OK)
    })
}

/// Frees a layout. It must outlive every operation and exposure that it was given to, as their
/// buffers must.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_layout_free(layout: *mut nw_layout) -> c_int {
    // SAFETY: C's promise.
    unsafe { close(layout, "layout") }
}
