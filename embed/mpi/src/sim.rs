//! A simulated GPU for the programs in `tests/mpi`. The layer and the provider use it only if a
//! program has allocated from it before `MPI_Init`.
#![allow(unsafe_code, reason = "stands in for CUDA's functions")]

use std::sync::{Arc, OnceLock};

use nearwire::Builder;
use nearwire::sim::{Allocator, GpuRuntime, SimDriver};

static DRIVER: OnceLock<Arc<SimDriver>> = OnceLock::new();

fn driver() -> &'static SimDriver {
    DRIVER.get_or_init(|| SimDriver::builder().build())
}

pub fn is_in_use() -> bool {
    DRIVER.get().is_some()
}

pub fn equip(builder: Builder) -> Builder {
    DRIVER.get().into_iter().cloned().fold(builder, Builder::simulated_gpu)
}

/// For a provider of the same build.
#[unsafe(no_mangle)]
extern "C" fn nearwire_mpi_sim_driver() -> Option<&'static Arc<SimDriver>> {
    DRIVER.get()
}

/// Allocates with the allocator of that place in `Allocator::ALL`. Zero if that fails.
#[unsafe(no_mangle)]
extern "C" fn nearwire_mpi_sim_alloc(allocator: usize, len: u64) -> u64 {
    Allocator::ALL.get(allocator).and_then(|it| driver().alloc(*it, len).ok()).unwrap_or(0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nearwire_mpi_sim_write(address: u64, bytes: *const u8, len: usize) -> bool {
    // SAFETY: the test gives that many bytes.
    driver().write(address, unsafe { std::slice::from_raw_parts(bytes, len) }).is_ok()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nearwire_mpi_sim_read(address: u64, bytes: *mut u8, len: usize) -> bool {
    // SAFETY: the test gives room for that many bytes.
    driver().read(address, unsafe { std::slice::from_raw_parts_mut(bytes, len) }).is_ok()
}
