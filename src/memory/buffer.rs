//! What can be sent, and what can be received into.
#![allow(unsafe_code, reason = "the traits promise things about raw memory")]

use std::sync::Arc;

use bytemuck::Pod;

use super::RawBuffer;

/// Memory that can be sent: numbers, slices, arrays and vectors of plain data, text, a
/// [`RawBuffer`], a [`HostBuffer`](crate::HostBuffer), a [`DeviceBuffer`](crate::DeviceBuffer), with
/// the feature `cudarc` that crate's slices, and a [`Strided`](crate::Strided) view of any of those.
///
/// # Safety
/// The bytes that `raw` names must stay allocated and unchanged while `self` is borrowed.
pub unsafe trait Buffer {
    /// Its bytes, to be read.
    ///
    /// # Safety
    /// The result is not tied to the borrow, so the caller makes the promises of
    /// [`RawBuffer::new`], and must not have it written to.
    unsafe fn raw(&self) -> RawBuffer;
}

/// Memory that can be received into.
///
/// # Safety
/// While `self` is mutably borrowed, the bytes that `raw_mut` names must stay allocated, be
/// reachable in no other way, and accept any values.
pub unsafe trait BufferMut: Buffer {
    /// Its bytes, to be written.
    ///
    /// # Safety
    /// The result is not tied to the borrow, so the caller makes the promises of
    /// [`RawBuffer::new`].
    unsafe fn raw_mut(&mut self) -> RawBuffer;
}

/// A buffer that a [`Request`](crate::Request) can own.
///
/// # Safety
/// Moving or leaking the value must leave its bytes where they are, with the promises of
/// [`Buffer`] and [`BufferMut`] intact until it is used or dropped. Dropping it must not panic.
pub unsafe trait OwnedBuffer: Buffer + Send + 'static {}

/// The bytes of a send. Every caller holds the borrow, or the value, until the send has ended.
#[inline(always)]
pub(crate) fn source<B: Buffer + ?Sized>(buffer: &B) -> RawBuffer {
    // SAFETY: as this function's callers ensure.
    unsafe { buffer.raw() }
}

/// The same for a receive.
#[inline(always)]
pub(crate) fn target<B: BufferMut + ?Sized>(buffer: &mut B) -> RawBuffer {
    // SAFETY: as this function's callers ensure.
    unsafe { buffer.raw_mut() }
}

macro_rules! slice_buffers {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        // SAFETY: it derefs to a slice of plain data, which the borrow holds still.
        unsafe impl<$($generics)*> Buffer for $type {
            #[inline(always)]
            unsafe fn raw(&self) -> RawBuffer {
                RawBuffer::of_slice::<T>(&self[..])
            }
        }
        // SAFETY: as above, and plain data accepts any bytes.
        unsafe impl<$($generics)*> BufferMut for $type {
            #[inline(always)]
            unsafe fn raw_mut(&mut self) -> RawBuffer {
                RawBuffer::of_slice::<T>(&raw mut self[..])
            }
        }
    )*};
}
slice_buffers!([T: Pod] [T], [T: Pod, const N: usize] [T; N], [T: Pod] Vec<T>, [T: Pod] Box<[T]>);

macro_rules! number_buffers {
    ($($type:ty),*) => {$(
        // SAFETY: it is plain data, which the borrow holds still.
        unsafe impl Buffer for $type {
            #[inline(always)]
            unsafe fn raw(&self) -> RawBuffer {
                RawBuffer::of_slice(std::slice::from_ref(self))
            }
        }
        // SAFETY: as above, and plain data accepts any bytes.
        unsafe impl BufferMut for $type {
            #[inline(always)]
            unsafe fn raw_mut(&mut self) -> RawBuffer {
                RawBuffer::of_slice(&raw mut *std::slice::from_mut(self))
            }
        }
    )*};
}
number_buffers!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, f32, f64);

macro_rules! read_only_buffers {
    ($([$($generics:tt)*] $type:ty => |$it:ident| $inner:expr),*) => {$(
        // SAFETY: it passes on to a buffer that it holds a borrow or a share of.
        unsafe impl<$($generics)*> Buffer for $type {
            #[inline(always)]
            unsafe fn raw(&self) -> RawBuffer {
                let $it = self;
                // SAFETY: the caller's promise.
                unsafe { $inner.raw() }
            }
        }
    )*};
}
read_only_buffers!(
    [] str => |text| text.as_bytes(),
    [] String => |text| text.as_bytes(),
    [B: Buffer + ?Sized] Arc<B> => |shared| **shared,
    [B: Buffer + ?Sized] &B => |borrowed| **borrowed,
    [B: Buffer + ?Sized] &mut B => |borrowed| **borrowed
);

// SAFETY: it passes on to a buffer that it holds the only borrow of.
unsafe impl<B: BufferMut + ?Sized> BufferMut for &mut B {
    #[inline(always)]
    unsafe fn raw_mut(&mut self) -> RawBuffer {
        target(&mut **self)
    }
}

// SAFETY: whoever made it has promised all of this.
unsafe impl Buffer for RawBuffer {
    #[inline(always)]
    unsafe fn raw(&self) -> RawBuffer {
        Self { contained: false, ..*self }
    }
}
// SAFETY: as above.
unsafe impl BufferMut for RawBuffer {
    #[inline(always)]
    unsafe fn raw_mut(&mut self) -> RawBuffer {
        source(self)
    }
}
// SAFETY: as above.
unsafe impl OwnedBuffer for RawBuffer {}
// SAFETY: the bytes are on the heap.
unsafe impl<T: Pod + Send> OwnedBuffer for Vec<T> {}
// SAFETY: the bytes are on the heap.
unsafe impl<T: Pod + Send> OwnedBuffer for Box<[T]> {}
// SAFETY: the bytes are on the heap.
unsafe impl OwnedBuffer for String {}
// SAFETY: `B` is on the heap, and stays borrowed for as long as this share exists.
unsafe impl<B: Buffer + Send + Sync + ?Sized + 'static> OwnedBuffer for Arc<B> {}
// SAFETY: `B` is borrowed for ever.
unsafe impl<B: Buffer + Sync + ?Sized> OwnedBuffer for &'static B {}

/// The buffers that the request of [`isend_parts`](crate::Endpoint::isend_parts) owns. As a buffer
/// of its own it is empty.
#[derive(Debug)]
pub struct Parts<B>(pub Vec<B>);

// SAFETY: it names no bytes.
unsafe impl<B: OwnedBuffer> Buffer for Parts<B> {
    unsafe fn raw(&self) -> RawBuffer {
        RawBuffer::of_slice::<u8>(&[])
    }
}
// SAFETY: as above, and it holds its parts, whose bytes stay where they are.
unsafe impl<B: OwnedBuffer> OwnedBuffer for Parts<B> {}

#[cfg(feature = "cudarc")]
mod cudarc_slices {
    use nearwire_ipc::cudarc::driver::{
        CudaSlice, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice,
    };

    use super::{Buffer, BufferMut, OwnedBuffer, Pod, RawBuffer};

    /// cudarc makes the slice's stream wait for the slice's last users, and we wait for that
    /// stream. Its later users come after our operation has ended, because of the borrow.
    macro_rules! raw {
        ($slice:expr, $pointer:ident) => {{
            let (stream, len) =
                (DeviceSlice::stream($slice).clone(), DeviceSlice::num_bytes($slice));
            let (address, _record) = $slice.$pointer(&stream);
            // SAFETY: the slice holds the memory and the stream.
            unsafe {
                RawBuffer::new(address as _, len).gpu().after_stream(stream.cu_stream().cast())
            }
        }};
    }

    macro_rules! readable {
        ($($type:ty),*) => {$(
            // SAFETY: safe cudarc needs a mutable borrow to free a slice or write to it.
            unsafe impl<T: Pod> Buffer for $type {
                unsafe fn raw(&self) -> RawBuffer {
                    raw!(self, device_ptr)
                }
            }
        )*};
    }
    readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);

    macro_rules! writable {
        ($($type:ty),*) => {$(
            // SAFETY: the mutable borrow is the only way to it, and plain data accepts any bytes.
            unsafe impl<T: Pod> BufferMut for $type {
                unsafe fn raw_mut(&mut self) -> RawBuffer {
                    raw!(self, device_ptr_mut)
                }
            }
        )*};
    }
    writable!(CudaSlice<T>, CudaViewMut<'_, T>);

    // SAFETY: the bytes are on the device.
    unsafe impl<T: Pod + Send> OwnedBuffer for CudaSlice<T> {}
}
