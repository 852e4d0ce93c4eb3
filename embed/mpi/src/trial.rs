//! What `nearwire doctor` asks of the layer, in a process that has loaded an MPI.
#![allow(unsafe_code, reason = "defines a symbol")]

use std::ffi::{CString, c_char};

use crate::abi::Abi;

/// Null if the layer will serve that MPI. Otherwise the MPI's name, which is never freed.
#[unsafe(no_mangle)]
extern "C" fn nearwire_mpi_unknown() -> *const c_char {
    Abi::get().err().map_or(std::ptr::null(), |it| CString::new(it).unwrap_or_default().into_raw())
}
