//! Host memory from the library.
#![allow(unsafe_code, reason = "views its pages as a slice, and implements the buffer traits")]

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};

use nearwire_shm::linux::heap::Block;

use crate::{Buffer, BufferMut, Error, OwnedBuffer, Pod, RawBuffer, Result};

/// A slice in the shared heap, from [`Endpoint::alloc`](crate::Endpoint::alloc).
///
/// A long message from or into it, or any part of it, takes one copy and no system call. Any
/// endpoint of the process can use it, and it may outlive them all. Dropping it gives its memory
/// back to the system.
///
/// In a forked child it is empty, since the parent could change the bytes under a slice. A raw
/// pointer from before the fork still works there, and what the child writes stays in the child.
/// In a page that it has not written it sees the parent's later writes, and once the parent has
/// dropped the buffer, zeroes or the next buffer's bytes.
pub struct HostBuffer<T: Pod = u8> {
    block: Block,
    len: usize,
    _values: PhantomData<T>,
}

impl<T: Pod> HostBuffer<T> {
    pub(crate) fn new(len: usize) -> Result<Self> {
        const { assert!(align_of::<T>() <= 4096, "the shared heap aligns to a page at most") };
        let block = Block::new(len.saturating_mul(size_of::<T>())).map_err(|error| {
            let what = format!("there is no room for {len} {}-byte values", size_of::<T>());
            Error::of_system(error).within(what)
        })?;
        Ok(Self { block, len, _values: PhantomData })
    }

    #[inline(always)]
    fn values(&self) -> *mut [T] {
        let (start, len) = match self.block.is_inherited() {
            true => (NonNull::dangling(), 0),
            false => (self.block.start().cast(), self.len),
        };
        ptr::slice_from_raw_parts_mut(start.as_ptr(), len)
    }
}

impl<T: Pod> Deref for HostBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the block is ours, aligned and initialised. A peer writes only where an
        // operation holds the mutable borrow.
        unsafe { &*self.values() }
    }
}

impl<T: Pod> DerefMut for HostBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above.
        unsafe { &mut *self.values() }
    }
}

// SAFETY: it derefs to a slice of plain data, which the borrow holds still.
unsafe impl<T: Pod> Buffer for HostBuffer<T> {
    #[inline(always)]
    unsafe fn raw(&self) -> RawBuffer {
        RawBuffer::of_slice(self.values())
    }
}

// SAFETY: as above, and plain data accepts any bytes.
unsafe impl<T: Pod> BufferMut for HostBuffer<T> {
    #[inline(always)]
    unsafe fn raw_mut(&mut self) -> RawBuffer {
        RawBuffer::of_slice(self.values())
    }
}

// SAFETY: the bytes are in the shared heap.
unsafe impl<T: Pod + Send> OwnedBuffer for HostBuffer<T> {}

impl<T: Pod> fmt::Debug for HostBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostBuffer").field("len", &self.len()).finish_non_exhaustive()
    }
}
