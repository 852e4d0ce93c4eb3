//! Device memory from the library.
#![allow(unsafe_code, reason = "implements the buffer traits")]

use std::ffi::c_void;

use nearwire_ipc::DeviceMemory;

use crate::{Buffer, BufferMut, OwnedBuffer, RawBuffer};

/// GPU memory that is sure to be exportable, from
/// [`Endpoint::alloc_device`](crate::Endpoint::alloc_device). Dropping it frees it.
#[derive(Debug)]
pub struct DeviceBuffer(pub(crate) DeviceMemory);

impl DeviceBuffer {
    /// The device pointer.
    pub fn as_ptr(&self) -> *mut c_void {
        self.0.buffer().address() as *mut c_void
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.0.buffer().len() as usize
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

// SAFETY: it owns the memory, which safe code can reach in no other way.
unsafe impl Buffer for DeviceBuffer {
    unsafe fn raw(&self) -> RawBuffer {
        // SAFETY: as above.
        RawBuffer { contained: true, ..unsafe { RawBuffer::new(self.as_ptr(), self.len()) }.gpu() }
    }
}

// SAFETY: as above.
unsafe impl BufferMut for DeviceBuffer {
    unsafe fn raw_mut(&mut self) -> RawBuffer {
        super::source(self)
    }
}

// SAFETY: the bytes are on the device.
unsafe impl OwnedBuffer for DeviceBuffer {}
