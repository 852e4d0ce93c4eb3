//! AMD's HIP runtime, ROCm 5 to 7.
//!
//! Nearly any call starts HIP, which then reads `HIP_VISIBLE_DEVICES` once and for all. So the
//! library is never loaded here, and is called only on a sign that the application has called it.
#![allow(unsafe_code, reason = "calls the HIP runtime and the dynamic loader")]

pub mod api;
mod driver;
pub mod layout;
mod library;
mod streams;

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use self::api::Api;
use self::layout::MemoryTypes;
use self::library::{Loaded, loaded};
use crate::error::Result;
use crate::symbols::{Failure, output};
use crate::{Driver, Error, Stream};

/// Set once the process exits. Unlike CUDA, HIP can crash when it is called after its teardown.
/// Relaxed everywhere: it guards no data, and exit handlers run on one thread.
static EXITING: AtomicBool = AtomicBool::new(false);

/// HIP, once the application has started it.
#[derive(Debug)]
struct Runtime {
    api: &'static Api,
    version: u32,
    types: MemoryTypes,
}

/// The driver, unless this machine could never have HIP memory. That spares every classification
/// on such a machine a look at the loader's list.
pub(crate) fn driver() -> Result<Arc<dyn Driver>> {
    if ["/dev/kfd", "/dev/dxg"].iter().any(|node| Path::new(node).exists()) || loaded().is_some() {
        return Ok(Arc::new(driver::Hip::default()));
    }
    Err(Error::new("no HIP: there is no /dev/kfd"))
}

/// The library, once the application has loaded it.
pub fn library() -> Option<&'static libloading::Library> {
    Some(&loaded()?.library)
}

/// The runtime, until the process exits. It counts as started from when this thread has called it,
/// or `sign` holds.
fn runtime_if(sign: impl FnOnce(&Loaded) -> bool) -> Option<&'static Runtime> {
    static STARTED: OnceLock<Runtime> = OnceLock::new();
    let runtime = STARTED.get().or_else(|| {
        let loaded = loaded().filter(|it| it.gpu_of(Stream::DEFAULT).is_some() || sign(it))?;
        Runtime::new(&loaded.api).map(|runtime| STARTED.get_or_init(|| runtime))
    });
    runtime.filter(|_| !is_exiting())
}

fn is_exiting() -> bool {
    EXITING.load(Ordering::Relaxed)
}

/// The runtime, for work that the application wants done on a GPU.
fn runtime() -> Result<&'static Runtime> {
    runtime_if(Loaded::may_be_running).ok_or_else(not_in_use)
}

fn not_in_use() -> Error {
    Error::new(match loaded() {
        Some(_) => "HIP, not in use: the application has not started it",
        None => "HIP, not in use: the application has not loaded libamdhip64",
    })
}

fn call(call: impl FnOnce(&Api) -> Result<(), Failure>) -> Result<()> {
    Ok(runtime()?.call(call)?)
}

fn get<T: Default>(get: impl FnOnce(&Api, &mut T) -> Result<(), Failure>) -> Result<T> {
    let mut value = T::default();
    call(|api| get(api, &mut value)).map(|()| value)
}

impl Runtime {
    fn new(api: &'static Api) -> Option<Runtime> {
        let version = output(|version| api.hipRuntimeGetVersion(version)).ok()?;
        // Handlers run in reverse, so this one runs before those that HIP has registered.
        // SAFETY: the C library also runs it, and then forgets it, if our code is unloaded.
        unsafe { libc::atexit(note_exit) };
        Some(Runtime { api, version, types: MemoryTypes::of(version / 10_000_000) })
    }

    /// Makes a call. HIP keeps a failure as the thread's last error, where the application would
    /// take ours for its own, so it is cleared. But if it has replaced one of the application's, it
    /// stays in its stead. Before ROCm 7 even a success replaces that, and nothing can put it back.
    fn call(&self, call: impl FnOnce(&Api) -> Result<(), Failure>) -> Result<(), Failure> {
        let was_pending = self.version >= 70_000_000 && self.api.hipPeekAtLastError().is_err();
        call(self.api).inspect_err(|failure| {
            if !was_pending
                && self.api.hipPeekAtLastError().is_err_and(|last| last.code == failure.code)
            {
                let _ = self.api.hipGetLastError();
            }
        })
    }

    /// One attribute of an address, of 32 bits, or `None` if this version does not give it.
    fn attribute(&self, name: u32, address: u64) -> Option<u32> {
        let mut value = u32::MAX;
        // Unlike the call for one attribute, this does not fail, and so spares a pending error.
        // SAFETY: each list has one entry, and the value is as wide as the attribute.
        let _ = self.call(|api| unsafe {
            api.hipDrvPointerGetAttributes(1, &name, &(&raw mut value), address)
        });
        (value != u32::MAX).then_some(value)
    }

    /// The id of the allocation or piece at an address. HIP counts from one.
    fn id_at(&self, address: u64) -> Option<u64> {
        self.attribute(layout::BUFFER_ID, address).filter(|id| *id != 0).map(u64::from)
    }
}

extern "C" fn note_exit() {
    EXITING.store(true, Ordering::Relaxed);
}
