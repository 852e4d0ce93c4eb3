//! Finding the HIP library that the application has loaded, and what it tells without starting.

use std::ffi::{CStr, OsStr, OsString, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use libloading::{Library, os::unix};

use super::api::{Api, Rocr};
use crate::Stream;
use crate::symbols::{Failure, NOT_FOUND};

/// `HSA_STATUS_ERROR_INVALID_ALLOCATION`.
const NO_SUCH_ALLOCATION: u32 = 0x1003;
/// `HSA_STATUS_ERROR_NOT_INITIALIZED`.
const CLOSED: u32 = 0x100b;

/// A HIP library, which may not have been started.
#[derive(Debug)]
pub(crate) struct Loaded {
    pub library: Library,
    pub api: Api,
    rocr: Rocr,
}

/// The library, once the application has loaded it.
pub(crate) fn loaded() -> Option<&'static Loaded> {
    static FOUND: OnceLock<Loaded> = OnceLock::new();
    FOUND.get().or_else(|| Loaded::find().map(|found| FOUND.get_or_init(|| found)))
}

impl Loaded {
    fn find() -> Option<Loaded> {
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
        // SAFETY: this is HIP, whose handle also finds the functions of the ROCr that it links,
        // and it is stored with the tables for good.
        let (api, rocr) = unsafe { (Api::load(&library), Rocr::load(&library)) };
        Some(Loaded { library, api, rocr })
    }

    /// The GPU of a stream, if it is one of HIP's. For a default stream it is the thread's GPU, if
    /// the thread has ever called HIP. So any answer proves that HIP has been started.
    pub fn gpu_of(&self, stream: Stream) -> Option<u32> {
        // The handle of the per-thread stream would crash a thread that has no GPU.
        match self.api.hipGetStreamDeviceId(if stream.is_default() { 0 } else { stream.0 }) {
            Ok(()) => Some(0),
            Err(Failure { code: u32::MAX | NOT_FOUND, .. }) => None,
            Err(Failure { code, .. }) => Some(code),
        }
    }

    /// Whether HIP may have been started. It opens ROCr then, but so do UCX and libfabric.
    pub fn may_be_running(&self) -> bool {
        !matches!(self.rocr.hsa_system_get_info(0, &mut 0), Err(Failure { code: CLOSED, .. }))
    }

    /// Whether another thread may have got this address from HIP.
    ///
    /// ROCr knows all device memory and pinned memory, but not all managed memory. So its word is
    /// taken only on the main thread, where a program joins its job before it picks a GPU.
    pub fn may_know(&self, address: u64) -> bool {
        thread_local! {
            // SAFETY: neither call takes an argument.
            static IS_MAIN: bool = unsafe { libc::gettid() == libc::getpid() };
        }
        self.may_be_running()
            && (IS_MAIN.try_with(|it| *it) != Ok(true) || self.rocr_knows(address))
    }

    /// Any answer but a clear no counts as yes.
    fn rocr_knows(&self, address: u64) -> bool {
        // The start of `hsa_amd_pointer_info_t`: its size in bytes, and a type that is 0 if unknown.
        let mut info = [0; 14];
        info[0] = size_of_val(&info) as u32;
        // SAFETY: the structure is as long as it says, and no list of agents is asked for.
        let asked = unsafe { self.rocr.hsa_amd_pointer_info(address, &mut info, 0, 0, 0) };
        // That leaves out `hipMemMap`'s pieces. For one of those, this goes on to refuse the agent.
        let piece = || self.rocr.hsa_amd_vmem_get_access(address, &mut 0, 0);
        asked.is_err()
            || info[1] != 0
            || !matches!(piece(), Err(Failure { code: NO_SUCH_ALLOCATION | NOT_FOUND, .. }))
    }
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
