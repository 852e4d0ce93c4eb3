//! AMD's HIP runtime, ROCm 5 to 7.
//!
//! Any call initialises HIP, so the library is never loaded here. It is only found, once the
//! application has loaded it.
#![allow(unsafe_code, reason = "calls the HIP runtime and the dynamic loader")]

pub(crate) mod api;
mod driver;
pub(crate) mod layout;
mod streams;

use std::ffi::{CStr, OsStr, OsString, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use libloading::{Library, os::unix};

use self::api::Api;
use self::layout::MemoryTypes;
use crate::error::Result;
use crate::symbols::{Failure, output};
use crate::{Driver, Error};

/// Set once the process exits. Unlike CUDA, HIP can crash when it is called after its teardown.
/// Relaxed everywhere: it guards no data, and exit handlers run on one thread.
static EXITING: AtomicBool = AtomicBool::new(false);

/// A HIP library that the application has loaded.
#[derive(Debug)]
pub(crate) struct Runtime {
    #[cfg_attr(not(feature = "app"), allow(dead_code, reason = "only keeps the library loaded"))]
    pub library: Library,
    pub api: Api,
    version: u32,
    types: MemoryTypes,
}

/// The driver, unless this machine could never have HIP memory. That spares every classification
/// on such a machine a look at the loader's list.
pub(crate) fn driver() -> Result<Arc<dyn Driver>> {
    if ["/dev/kfd", "/dev/dxg"].iter().any(|node| Path::new(node).exists()) || runtime().is_some() {
        return Ok(Arc::new(driver::Hip::default()));
    }
    Err(Error::new("no HIP: there is no /dev/kfd"))
}

/// The runtime, from when it is loaded until the process exits.
pub(crate) fn runtime() -> Option<&'static Runtime> {
    static FOUND: OnceLock<Runtime> = OnceLock::new();
    let runtime = FOUND.get().or_else(|| Runtime::find().map(|found| FOUND.get_or_init(|| found)));
    runtime.filter(|_| !EXITING.load(Ordering::Relaxed))
}

fn loaded() -> Result<&'static Runtime> {
    runtime()
        .ok_or_else(|| Error::new("HIP, not in use: the application has not loaded libamdhip64"))
}

fn call(call: impl FnOnce(&Api) -> Result<(), Failure>) -> Result<()> {
    Ok(loaded()?.call(call)?)
}

fn get<T: Default>(get: impl FnOnce(&Api, &mut T) -> Result<(), Failure>) -> Result<T> {
    let mut value = T::default();
    call(|api| get(api, &mut value)).map(|()| value)
}

impl Runtime {
    fn find() -> Option<Runtime> {
        // How many objects the loader had ever added at the last search that found nothing.
        // Relaxed: a stale value only repeats a search.
        static SEARCHED: AtomicU64 = AtomicU64::new(0);
        let mut search =
            Search { additions: SEARCHED.load(Ordering::Relaxed), first: true, path: None };
        // SAFETY: `visit` takes the argument for a `Search`, which outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        let Some(path) = search.path else {
            SEARCHED.store(search.additions, Ordering::Relaxed);
            return None;
        };
        // SAFETY: this loads nothing; it only takes a reference to what is there.
        let library =
            unsafe { unix::Library::open(Some(&path), libc::RTLD_NOLOAD | libc::RTLD_LAZY) };
        let library = Library::from(library.ok()?);
        // SAFETY: this is HIP, and it is stored with the table for good.
        let api = unsafe { Api::load(&library) };
        let version = output(|version| api.hipRuntimeGetVersion(version)).ok()?;
        // Handlers run in reverse, so this one runs before those that HIP has registered.
        // SAFETY: the C library also runs it, and then forgets it, if our code is unloaded.
        unsafe { libc::atexit(note_exit) };
        Some(Runtime { library, api, version, types: MemoryTypes::of(version / 10_000_000) })
    }

    /// Makes a call. HIP keeps a failure as the thread's last error, where the application would
    /// take ours for its own, so it is cleared.
    fn call(&self, call: impl FnOnce(&Api) -> Result<(), Failure>) -> Result<(), Failure> {
        call(&self.api).inspect_err(|failure| {
            if self.api.hipPeekAtLastError().is_err_and(|last| last.code == failure.code) {
                let _ = self.api.hipGetLastError();
            }
        })
    }

    /// One attribute of an address, or `None` if this version does not give it.
    fn attribute(&self, name: u32, address: u64) -> Option<u64> {
        let mut value = 0;
        self.call(|api| api.hipPointerGetAttribute(&mut value, name, address)).ok().map(|()| value)
    }
}

extern "C" fn note_exit() {
    EXITING.store(true, Ordering::Relaxed);
}

struct Search {
    additions: u64,
    first: bool,
    path: Option<OsString>,
}

/// Looks at one loaded object, and returns 1 to end the search.
unsafe extern "C" fn visit(
    object: *mut libc::dl_phdr_info,
    _size: usize,
    search: *mut c_void,
) -> c_int {
    // SAFETY: the loader passes a valid description, and the argument that `find` gave it.
    let (object, search) = unsafe { (&*object, &mut *search.cast::<Search>()) };
    if std::mem::take(&mut search.first) && search.additions == object.dlpi_adds {
        return 1;
    }
    search.additions = object.dlpi_adds;
    if object.dlpi_name.is_null() {
        return 0;
    }
    // SAFETY: the name ends with a zero, and lives while the loader's lock is held.
    let path = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(object.dlpi_name) }.to_bytes()));
    // Python wheels bring their own copy, under a longer name.
    if path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"libamdhip64")) {
        search.path = Some(path.into());
    }
    search.path.is_some().into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Gpus, Kind};

    #[test]
    #[ignore = "needs ROCm's library: run ipc/scripts/test-hip"]
    fn real_hip_is_found_once_loaded_and_harmless_without_a_device() {
        let gpus = Gpus::with_driver(Arc::new(driver::Hip::default()));
        let bytes = [0u8; 8];
        let kind = || gpus.classify(bytes.as_ptr() as u64, 8).unwrap().kind();
        assert_eq!(kind(), Kind::Host);
        assert!(gpus.describe().contains("has not loaded"), "{}", gpus.describe());

        // SAFETY: the script names a HIP library.
        let _library = unsafe { Library::new(std::env::var("HIP_TEST_LIBRARY").unwrap()) }.unwrap();
        assert_eq!(kind(), Kind::Host);
        let name = format!("HIP {}.", std::env::var("HIP_TEST_MAJOR").unwrap());
        assert!(gpus.describe().starts_with(&name), "{}", gpus.describe());
        assert!(gpus.classify_device(bytes.as_ptr() as u64, 8).unwrap_err().is_bad_buffer());
        assert_eq!(gpus.place(0).is_ok(), Path::new("/dev/kfd").exists());
    }
}
