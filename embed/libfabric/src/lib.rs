//! The libfabric provider `nearwire`: reliable datagram endpoints between the processes of one
//! machine.
//!
//! libfabric loads files named `*-fi.so` from `FI_PROVIDER_PATH`, so link `libnearwire_fi.so` there
//! as `libnearwire-fi.so`, or let `nearwire mpi` do it. The provider links to no libfabric.
//!
//! `abi` declares libfabric's layouts, and `calls` turns each of its calls into one on a `Domain`,
//! which owns all that was opened on it.

mod abi;
mod calls;
mod domain;
mod endpoint;
mod failure;
mod memory;
mod name;
mod queue;
mod shared;
mod space;

/// What libfabric calls once it has loaded this library.
#[allow(unsafe_code, reason = "libfabric looks this name up")]
#[unsafe(no_mangle)]
pub extern "C" fn fi_prov_ini() -> *mut std::ffi::c_void {
    calls::provider().cast()
}
