//! A simulated GPU for `tests/programs/device.c`. The BTL uses it only if a program has allocated
//! from it before `MPI_Init`.

use std::sync::{Arc, OnceLock};

use nearwire::Builder;
use nearwire::sim::{Allocator, GpuRuntime, SimDriver};

static DRIVER: OnceLock<Arc<SimDriver>> = OnceLock::new();

fn driver() -> &'static SimDriver {
    DRIVER.get_or_init(|| SimDriver::builder().build())
}

pub fn equip(builder: Builder) -> Builder {
    match DRIVER.get() {
        Some(driver) => builder.simulated_gpu(Arc::clone(driver)),
        None => builder,
    }
}

/// Allocates with the allocator of that place in `Allocator::ALL`. Zero if that fails.
#[unsafe(no_mangle)]
extern "C" fn nearwire_sim_alloc(allocator: usize, len: u64) -> u64 {
    Allocator::ALL.get(allocator).and_then(|it| driver().alloc(*it, len).ok()).unwrap_or(0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nearwire_sim_write(address: u64, bytes: *const u8, len: usize) -> bool {
    // SAFETY: the test gives that many bytes.
    driver().write(address, unsafe { std::slice::from_raw_parts(bytes, len) }).is_ok()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nearwire_sim_read(address: u64, bytes: *mut u8, len: usize) -> bool {
    // SAFETY: the test gives room for that many bytes.
    driver().read(address, unsafe { std::slice::from_raw_parts_mut(bytes, len) }).is_ok()
}

/// Fails every later call with this code.
#[unsafe(no_mangle)]
extern "C" fn nearwire_sim_ruin(code: u32) {
    driver().fail_sticky(code);
}
