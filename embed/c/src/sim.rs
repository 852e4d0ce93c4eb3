//! A simulated GPU for the C tests. An endpoint uses it only if the program has allocated from it
//! before.

use std::sync::{Arc, OnceLock};

use nearwire::Builder;
use nearwire::sim::{Allocator, GpuRuntime, SimDriver};

static DRIVER: OnceLock<Arc<SimDriver>> = OnceLock::new();

fn driver() -> &'static SimDriver {
    DRIVER.get_or_init(|| SimDriver::builder().build())
}

pub fn equip(builder: Builder) -> Builder {
    DRIVER.get().cloned().into_iter().fold(builder, Builder::simulated_gpu)
}

/// Gives device memory with a copy of these bytes, or zero.
#[unsafe(no_mangle)]
unsafe extern "C" fn nearwire_sim_upload(bytes: *const u8, len: usize) -> u64 {
    // SAFETY: the test gives that many bytes.
    let bytes = unsafe { std::slice::from_raw_parts(bytes, len) };
    let address = driver().alloc(Allocator::Device, len as u64);
    address.and_then(|it| driver().write(it, bytes).map(|()| it)).unwrap_or(0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nearwire_sim_read(address: u64, bytes: *mut u8, len: usize) -> bool {
    // SAFETY: the test gives room for that many bytes.
    driver().read(address, unsafe { std::slice::from_raw_parts_mut(bytes, len) }).is_ok()
}
