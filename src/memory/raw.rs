//! A buffer as a pointer, with what its caller says of it.
#![allow(unsafe_code, reason = "its makers promise things about raw memory")]

use std::ffi::c_void;

use bytemuck::Pod;
use nearwire_ipc::{After, Buffer, Gpus, Stream};
use nearwire_layout::{Cursor, End, LayoutRef};

use super::pack;
use crate::{Error, ErrorKind, Layout, Result};

/// What the caller has said about a buffer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stated {
    Nothing,
    Host,
    Gpu,
}

/// A pointer and a length or a [`Layout`], in any kind of host or GPU memory.
///
/// Unless the kind is stated, the driver is asked what it is, once for each operation.
#[derive(Clone, Copy, Debug)]
pub struct RawBuffer {
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) layout: Option<LayoutRef>,
    pub(crate) stated: Stated,
    pub(crate) after: After,
    /// Whether the bytes are known to live as long as the value that they came from.
    pub(crate) contained: bool,
}

impl RawBuffer {
    /// The `len` bytes at `ptr`, which may be null if `len` is zero.
    ///
    /// # Safety
    /// From the start of each operation that is given this buffer until that operation has been
    /// seen to end, or its endpoint has been dropped, the bytes must stay allocated. During a send
    /// nobody may write them. During a receive they must be writable, and nobody may touch them.
    /// The same holds for an exposed buffer during a peer's get or put.
    #[inline]
    pub unsafe fn new(ptr: *const c_void, len: usize) -> Self {
        let (stated, after) = (Stated::Nothing, After::BlockingCopies);
        Self { address: ptr as u64, len, layout: None, stated, after, contained: false }
    }

    /// The bytes that a layout puts at their offsets from `ptr`.
    ///
    /// # Safety
    /// That of [`new`](Self::new), for those bytes. The layout, or a clone of it, must live as long.
    #[inline]
    pub unsafe fn with_layout(ptr: *const c_void, layout: &Layout) -> Self {
        let lowest = ptr.wrapping_byte_offset(layout.bounds().start);
        // SAFETY: the same promise.
        unsafe { Self { layout: LayoutRef::new(layout), ..Self::new(lowest, layout.len()) } }
    }

    /// States that it is host memory, which saves asking the driver.
    ///
    /// # Safety
    /// The CPU must be able to touch it.
    #[inline]
    #[must_use]
    pub unsafe fn host(self) -> Self {
        Self { stated: Stated::Host, ..self }
    }

    /// States that a GPU driver allocated it. A freed GPU pointer is then an error; unstated, it
    /// looks like host memory to the driver, and using it crashes as any dangling pointer would.
    #[inline]
    #[must_use]
    pub fn gpu(self) -> Self {
        Self { stated: Stated::Gpu, ..self }
    }

    /// Has each operation start only after the work that is queued on this `CUstream` or
    /// `hipStream_t` when the operation is called. Null is the default stream.
    ///
    /// # Safety
    /// The stream must be alive at each such call, and belong to the buffer's driver.
    #[inline]
    #[must_use]
    pub unsafe fn after_stream(self, stream: *mut c_void) -> Self {
        // SAFETY: the same promise.
        Self { after: After::Stream(unsafe { Stream::from_raw(stream) }), ..self }
    }

    /// States that no GPU work on it is pending, so that an operation waits for none. This is for
    /// a kernel that spins until its message lands; `docs/gpu.md` says what else it changes.
    #[inline]
    #[must_use]
    pub fn ready(self) -> Self {
        Self { after: After::Nothing, ..self }
    }

    /// The first byte, or with a layout the lowest.
    #[inline]
    pub fn as_ptr(&self) -> *mut c_void {
        self.address as *mut c_void
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether its bytes follow each other.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.layout.is_none()
    }

    /// Part of the buffer, or `None` if `range` does not lie within it. Of one that is not
    /// contiguous, only a start can be taken.
    pub fn slice(&self, range: std::ops::Range<usize>) -> Option<Self> {
        let may_start = range.start == 0 || self.is_contiguous();
        (may_start && range.start <= range.end && range.end <= self.len).then(|| Self {
            address: self.address.wrapping_add(range.start as u64),
            len: range.len(),
            ..*self
        })
    }

    /// Copies as much of another buffer's message as fits this one, whatever their layouts.
    ///
    /// # Safety
    /// Both must be host memory and apart from each other, this one must be writable, and no
    /// operation may be using it.
    pub unsafe fn copy_from(&self, source: &Self) {
        // SAFETY: the caller's promise, and that of each buffer's maker.
        unsafe { pack::copy([self.end(), source.end()], self.len.min(source.len) as u64) };
    }

    #[inline(always)]
    pub(crate) fn end(&self) -> End {
        (self.address, self.layout.into())
    }

    /// Whether a process can have memory where it lies.
    #[inline(always)]
    pub(crate) fn is_sound(&self) -> bool {
        let end = self.address.checked_add(self.end().1.span(self.len as u64));
        self.address != 0 && end.is_some_and(|end| end <= isize::MAX as u64)
    }

    /// Fails unless that is so, or it is empty.
    #[inline(always)]
    pub(crate) fn check_sound(&self) -> Result<()> {
        if self.is_sound() || self.len == 0 {
            return Ok(());
        }
        let (address, span) = (self.address, self.end().1.span(self.len as u64));
        let text = format!("there can be no buffer of {span} bytes at {address:#x}");
        Err(Error::new(ErrorKind::BadBuffer, text))
    }

    /// Finds out what it is.
    #[inline]
    pub(crate) fn classify(&self, gpus: &Gpus) -> Result<Buffer> {
        let len = self.len as u64;
        self.check_sound()?;
        if self.is_plain() && !self.is_contiguous() {
            return Ok(Buffer::host_at(self.end(), len));
        }
        gpus.classify_at(self.end(), len, self.stated == Stated::Gpu).map_err(Error::of_driver)
    }

    /// Fails for a target that overlaps itself.
    #[inline(always)]
    pub(crate) fn check_target(&self) -> Result<()> {
        #[cold]
        fn overlapping() -> Error {
            Error::invalid(
                "the layout overlaps itself, as a broadcast does, so nothing can be written into it",
            )
        }
        let overlaps = Cursor::from(self.layout).shape().is_some_and(|shape| shape.overlaps);
        if overlaps { Err(overlapping()) } else { Ok(()) }
    }

    /// Whether it is known to be host memory, of which nothing more is said.
    #[inline(always)]
    pub(crate) fn is_plain(&self) -> bool {
        self.stated == Stated::Host
            && matches!(self.after, After::BlockingCopies)
            && self.address != 0
    }

    #[inline(always)]
    pub(crate) fn names_stream(&self) -> bool {
        matches!(self.after, After::Stream(_))
    }

    #[inline(always)]
    pub(crate) fn of_slice<T: Pod>(slice: *const [T]) -> Self {
        let len = slice.len() * size_of::<T>();
        Self {
            address: slice.cast::<T>() as u64,
            len,
            layout: None,
            stated: Stated::Host,
            after: After::BlockingCopies,
            contained: true,
        }
    }
}
