//! NVIDIA's driver, loaded at run time.
#![allow(unsafe_code, reason = "calls the CUDA driver")]

pub mod api;
mod driver;
mod graphs;
mod kernel;
mod modules;
mod query;
mod scatter;
mod vmm;

use std::sync::{Arc, OnceLock};

use libloading::Library;

use self::api::Api;
use crate::error::Result;
use crate::{Driver, Error};

/// What a toolkit's stand-in for the driver answers to everything.
const STUB: u32 = 34;

pub(crate) fn driver() -> Result<Arc<dyn Driver>> {
    Ok(Arc::new(driver::Cuda::new(&loaded()?.1)))
}

/// The driver library, loaded for good but not initialised.
pub fn library() -> Result<&'static Library> {
    Ok(loaded()?.0)
}

fn loaded() -> Result<&'static (&'static Library, Api)> {
    static LOADED: OnceLock<Result<(&'static Library, Api)>> = OnceLock::new();
    LOADED.get_or_init(load).as_ref().map_err(Error::clone)
}

fn load() -> Result<(&'static Library, Api)> {
    // cudarc panics if it finds no library. It also tries `libcuda.so` first, which may be a
    // toolkit's stub, and a stub loaded first would be what the application gets too.
    // SAFETY: the driver's initialisers are harmless; its work starts with `cuInit`.
    let installed = unsafe { Library::new("libcuda.so.1") }
        .map_err(|_| Error::new("no CUDA: libcuda.so.1 cannot be loaded"))?;
    let installed = &*Box::leak(Box::new(installed));
    // SAFETY: as above, and cudarc finds at least the library that is now loaded.
    for library in [unsafe { cudarc::driver::sys::culib() }, installed] {
        // SAFETY: both are libcuda, and neither is ever unloaded.
        let api = unsafe { Api::load(library) };
        if !api.cuDriverGetVersion(&mut 0).is_err_and(|failure| failure.code == STUB) {
            return Ok((library, api));
        }
    }
    Err(Error::new("no CUDA: libcuda.so.1 is a toolkit's stub, not a driver"))
}
