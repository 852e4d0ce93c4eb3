//! Tries the MPI layer with an MPI's library. It starts no job, which a login node may forbid.
#![allow(unsafe_code, reason = "loads libraries")]

use std::ffi::{CStr, c_char};

use anyhow::{Result, bail};
use libloading::Library;

use super::report::{Finding, Level};
use crate::mpi;

/// A probe's errand.
pub fn try_with(library: &str) -> Result<(), Finding> {
    load(library).map_err(|why| Finding::of_error(Level::Note, "no-layer", &why))
}

fn load(library: &str) -> Result<()> {
    // SAFETY: a probe is there to crash in the doctor's stead, and neither library is unloaded. The
    // function is the layer's, which gives null or a string.
    unsafe {
        Box::leak(Box::new(Library::new(library)?));
        let layer = Box::leak(Box::new(Library::new(mpi::layer_file()?)?));
        let name = layer.get::<extern "C" fn() -> *const c_char>("nearwire_mpi_unknown")?();
        if !name.is_null() {
            bail!("the MPI layer does not know {}", CStr::from_ptr(name).to_string_lossy());
        }
    }
    Ok(())
}
