//! For tests: `fi_open_ops(domain, "nearwire-sim")` puts the endpoints that a domain opens from
//! then on on the simulated GPU driver, and gives functions that stand in for CUDA's.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, LazyLock};

use nearwire::Builder;
use nearwire::sim::{Allocator, GpuRuntime, SimDriver};

use super::{enter, guard, status};
use crate::abi::*;
use crate::domain::Domain;

static DRIVER: LazyLock<Arc<SimDriver>> = LazyLock::new(|| SimDriver::builder().build());

#[repr(C)]
struct Ops {
    alloc: extern "C" fn(usize, u64) -> u64,
    write: unsafe extern "C" fn(u64, *const u8, usize) -> c_int,
    read: unsafe extern "C" fn(u64, *mut u8, usize) -> c_int,
}

static OPS: Ops = Ops { alloc, write, read };

/// Takes the MPI layer's simulated driver, if a program uses that.
pub fn share_with_layer(builder: Builder) -> Builder {
    type Get = Option<extern "C" fn() -> Option<&'static Arc<SimDriver>>>;
    // SAFETY: the symbol is null or that function, and the tests take both libraries from one build.
    let get: Get = unsafe {
        std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"nearwire_mpi_sim_driver".as_ptr()))
    };
    get.and_then(|get| get()).into_iter().cloned().fold(builder, Builder::simulated_gpu)
}

pub unsafe extern "C" fn ops_open(
    domain: Object,
    name: *const c_char,
    _: u64,
    out: *mut *const c_void,
    _: Context,
) -> c_int {
    let simulate = |domain: &mut Domain, _| {
        domain.builder = domain.builder.clone().simulated_gpu(Arc::clone(&DRIVER));
        Ok(())
    };
    // SAFETY: the contract.
    unsafe {
        if CStr::from_ptr(name) != c"nearwire-sim" {
            return -FI_ENOSYS;
        }
        out.write((&raw const OPS).cast());
        status(enter(domain, simulate))
    }
}

/// `kind` is an index into `Allocator::ALL`. Zero is a failure.
extern "C" fn alloc(kind: usize, len: u64) -> u64 {
    guard(|| DRIVER.alloc(Allocator::ALL[kind], len).or(Err(FI_ENOMEM))).unwrap_or(0)
}

unsafe extern "C" fn write(address: u64, from: *const u8, len: usize) -> c_int {
    // SAFETY: the test gives that many bytes.
    let bytes = unsafe { std::slice::from_raw_parts(from, len) };
    status(guard(|| DRIVER.write(address, bytes).or(Err(FI_EFAULT))))
}

unsafe extern "C" fn read(address: u64, to: *mut u8, len: usize) -> c_int {
    // SAFETY: the test gives that many bytes.
    let bytes = unsafe { std::slice::from_raw_parts_mut(to, len) };
    status(guard(|| DRIVER.read(address, bytes).or(Err(FI_EFAULT))))
}
