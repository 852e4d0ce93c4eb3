//! What a program does with a simulated GPU.

use std::ffi::c_void;

use nearwire_testbed::app::App;

use super::{Allocator, SimDriver};
use crate::{Error, Result};

mod sealed {
    pub trait Sealed {}

    impl Sealed for super::SimDriver {}
}

/// What stands in for CUDA's runtime on a [`SimDriver`]. Every range is checked against its
/// allocation. GPU 0 is selected at first.
pub trait GpuRuntime: sealed::Sealed {
    /// Selects the GPU for later calls.
    fn select(&self, gpu: u32) -> Result<()>;
    /// Allocates memory, and returns its address, for a [`RawBuffer`](crate::RawBuffer).
    fn alloc(&self, allocator: Allocator, len: u64) -> Result<u64>;
    /// Frees an allocation.
    fn free(&self, address: u64) -> Result<()>;
    /// Writes bytes, and returns when they have landed.
    fn write(&self, address: u64, bytes: &[u8]) -> Result<()>;
    /// Reads bytes. It waits for no stream.
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()>;
    /// Queues work on a new stream that idles for a while and then fills a range. Returns the
    /// stream, for [`RawBuffer::after_stream`](crate::RawBuffer::after_stream).
    fn fill_later(&self, address: u64, len: u64, byte: u8) -> Result<*mut c_void>;

    /// Reads bytes into a new vector.
    fn read_vec(&self, address: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.read(address, &mut bytes).map(|()| bytes)
    }
}

impl GpuRuntime for SimDriver {
    fn select(&self, gpu: u32) -> Result<()> {
        App::select(self, gpu).map_err(Error::of_driver)
    }

    fn alloc(&self, allocator: Allocator, len: u64) -> Result<u64> {
        App::alloc(self, allocator, len).map_err(Error::of_driver)
    }

    fn free(&self, address: u64) -> Result<()> {
        App::free(self, address).map_err(Error::of_driver)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        App::write(self, address, bytes).map_err(Error::of_driver)
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        App::read(self, address, bytes).map_err(Error::of_driver)
    }

    fn fill_later(&self, address: u64, len: u64, byte: u8) -> Result<*mut c_void> {
        let stream = self.create_stream().map_err(Error::of_driver)?;
        self.slow_fill(stream, address, len, byte).map_err(Error::of_driver)?;
        Ok(stream.as_raw())
    }
}
