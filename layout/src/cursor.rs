//! A place in a layout, which can be copied as freely as the address beside it.
#![allow(unsafe_code, reason = "borrows a layout for as long as an operation borrows its bytes")]

use std::ptr::NonNull;
use std::sync::Arc;

use crate::{Layout, Shape};

/// A layout that is not contiguous, borrowed with no lifetime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayoutRef(NonNull<Shape>);

// SAFETY: it only reads a shape, which never changes.
unsafe impl Send for LayoutRef {}
// SAFETY: as above.
unsafe impl Sync for LayoutRef {}

impl LayoutRef {
    /// `None` for a contiguous layout.
    ///
    /// # Safety
    /// The layout, or a clone, must live whenever a cursor made from this is looked into.
    #[inline]
    pub unsafe fn new(layout: &Layout) -> Option<Self> {
        NonNull::new(Arc::as_ptr(&layout.0).cast_mut())
            .filter(|_| !layout.is_contiguous())
            .map(Self)
    }
}

/// Says how the bytes at an address go on. With a layout, that address is its lowest byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    shape: Option<LayoutRef>,
    pub(crate) offset: u64,
}

/// One end of a copy.
pub type End = (u64, Cursor);

impl From<Option<LayoutRef>> for Cursor {
    #[inline(always)]
    fn from(shape: Option<LayoutRef>) -> Self {
        Self { shape, offset: 0 }
    }
}

impl Cursor {
    /// The bytes follow each other.
    pub const CONTIGUOUS: Self = Self { shape: None, offset: 0 };

    /// The start of a layout's message.
    ///
    /// # Safety
    /// That of [`LayoutRef::new`].
    #[inline]
    pub unsafe fn new(layout: &Layout) -> Self {
        // SAFETY: the same promise.
        unsafe { LayoutRef::new(layout) }.into()
    }

    /// Whether it has no layout. This does not look into one.
    #[inline(always)]
    pub fn is_contiguous(&self) -> bool {
        self.shape.is_none()
    }

    /// Its layout's description.
    #[inline(always)]
    pub fn shape(&self) -> Option<&Shape> {
        // SAFETY: the promise of `LayoutRef::new`.
        self.shape.map(|shape| unsafe { shape.0.as_ref() })
    }

    /// A clone of its layout.
    #[inline]
    pub fn layout(&self) -> Option<Layout> {
        // SAFETY: the pointer is that of a live `Arc`, by the promise of `LayoutRef::new`.
        self.shape.map(|shape| unsafe {
            Arc::increment_strong_count(shape.0.as_ptr());
            Layout(Arc::from_raw(shape.0.as_ptr()))
        })
    }

    /// The bytes of the message that come before it.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The end that lies `bytes` further on in the message than this cursor at `address`.
    #[inline(always)]
    pub fn after(self, address: u64, bytes: u64) -> End {
        match self.shape {
            None => (address.wrapping_add(bytes), self),
            Some(_) => (address, Self { offset: self.offset + bytes, ..self }),
        }
    }

    /// The bytes of memory, from the address on, in which the next `len` of the message lie.
    #[inline(always)]
    pub fn span(&self, len: u64) -> u64 {
        self.shape().map_or(len, |shape| shape.span)
    }

    /// The mean length of its runs.
    #[inline]
    pub fn run_len(&self) -> u64 {
        self.shape().map_or(u64::MAX, |shape| shape.len / shape.runs)
    }
}
