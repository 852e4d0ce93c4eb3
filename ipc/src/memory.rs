//! Memory that the library owns: pinned host ranges and device allocations.
#![allow(unsafe_code, reason = "pinning takes a raw range")]

use crate::backend::Life;
use crate::driver::Span;
use crate::error::Result;
use crate::{Buffer, Error, Gpus};

/// A registration of host memory with every context. Dropping it unpins.
#[derive(Debug)]
pub struct Pin {
    pub(crate) life: Life,
    address: u64,
}

impl Pin {
    /// # Safety
    /// The range must stay mapped until the pin is dropped.
    pub(crate) unsafe fn new(life: Life, span: Span) -> Result<Pin> {
        // SAFETY: the caller keeps the range mapped, and `drop` unpins it.
        unsafe { life.enter()?.pin(span) }?;
        Ok(Pin { life, address: span.start })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.life.release(|driver| driver.unpin(self.address));
    }
}

/// Device memory that has a legacy handle. Dropping it frees, which may wait for the device.
#[derive(Debug)]
pub struct DeviceMemory {
    pub(crate) life: Life,
    buffer: Buffer,
}

impl DeviceMemory {
    pub(crate) fn new(gpus: &Gpus, life: Life, len: u64) -> Result<DeviceMemory> {
        // Drivers refuse an empty allocation.
        let allocated = life.enter()?.alloc(len.max(1));
        let during = |error: Error| error.during(format_args!("allocating {len} bytes on a GPU"));
        let address = allocated.map_err(during)?;
        let mut memory = DeviceMemory { life, buffer: Buffer::host(address, len) };
        memory.buffer = Buffer { len, ..gpus.classify_device(address, len.max(1))? };
        Ok(memory)
    }

    /// The whole allocation.
    pub fn buffer(&self) -> Buffer {
        self.buffer
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        self.life.release(|driver| driver.free(self.buffer.address));
    }
}
