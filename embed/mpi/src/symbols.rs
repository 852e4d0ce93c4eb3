//! Finding the MPI's symbols, and calling its functions.
#![allow(unsafe_code, reason = "asks the loader, and calls what it finds")]

use std::ffi::{CStr, CString, c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// No call has more arguments.
pub const MOST_WORDS: usize = 13;

/// The first definition of a name that is not ours, or zero. Python loads its MPI with
/// `RTLD_LOCAL`, so each library may have to be asked.
pub fn find(name: &str) -> usize {
    let name = CString::new(name).unwrap_or_default();
    let own = library_of(find as *const () as usize);
    let ask = |scope| {
        // SAFETY: the scope is the loader's own or an open library, and the name ends in a zero.
        let found = unsafe { libc::dlsym(scope, name.as_ptr()) } as usize;
        (found != 0 && library_of(found) != own).then_some(found)
    };
    let ask_library = |path: &CString| {
        // SAFETY: this loads nothing. A library that answers stays open, as its symbol is kept.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            (!library.is_null()).then(|| ask(library).ok_or_else(|| libc::dlclose(library)).ok())?
        }
    };
    // The default scope comes first, since a program has its own copies of Open MPI's variables.
    let found = ask(libc::RTLD_DEFAULT).filter(|_| !name.to_bytes().starts_with(b"MPI"));
    let found = found.or_else(|| ask(libc::RTLD_NEXT));
    let found = found.or_else(|| libraries().iter().find_map(ask_library));
    // SAFETY: it takes nothing. The application's next question must not get our misses.
    unsafe { libc::dlerror() };
    found.unwrap_or(0)
}

/// The address of the library that has this address.
pub fn library_of(address: usize) -> usize {
    // SAFETY: the structure is pointers, which may be null, and any address may be asked about.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(address as *const c_void, &raw mut info);
        info.dli_fbase as usize
    }
}

fn libraries() -> Vec<CString> {
    unsafe extern "C" fn visit(it: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader gives an object with a name, and `paths` is the variable below.
        unsafe { (*paths.cast::<Vec<CString>>()).push(CStr::from_ptr((*it).dlpi_name).into()) };
        0
    }
    let mut paths = Vec::<CString>::new();
    // SAFETY: `visit` gets what it expects.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut paths).cast()) };
    paths.retain(|path| !path.is_empty());
    paths
}

/// An address that is looked for once. Zero means that there is none.
pub struct Cached(AtomicUsize);

impl Cached {
    const UNKNOWN: usize = 1;

    pub const fn new() -> Self {
        Self(AtomicUsize::new(Self::UNKNOWN))
    }

    #[inline(always)]
    pub fn get(&self, find: impl FnOnce() -> usize) -> usize {
        #[cold]
        #[inline(never)]
        fn fill(cell: &AtomicUsize, find: impl FnOnce() -> usize) -> usize {
            let found = find();
            cell.store(found, Relaxed);
            found
        }
        // Relaxed, here and above: every thread finds the same, and it guards no data.
        match self.0.load(Relaxed) {
            Self::UNKNOWN => fill(&self.0, find),
            known => known,
        }
    }
}

/// The arguments of a call, then zeros. The last is always zero.
pub type Words = [usize; MOST_WORDS + 1];

#[inline(always)]
pub fn words(given: &[usize]) -> Words {
    let mut words = [0; MOST_WORDS + 1];
    words[..given.len()].copy_from_slice(given);
    words
}

/// Calls a function that returns an `int`. It ignores the words that it does not take, and an error
/// handler of C++ may throw through it.
///
/// # Safety
/// The words must be what that function asks for.
#[inline(always)]
pub unsafe fn invoke(function: usize, words: &Words) -> i32 {
    type W = usize;
    type Function = unsafe extern "C-unwind" fn(W, W, W, W, W, W, W, W, W, W, W, W, W) -> i32;
    let [a, b, c, d, e, f, g, h, i, j, k, l, m, _] = *words;
    // SAFETY: the caller's promise. In C the caller takes its arguments off the stack again.
    unsafe {
        std::mem::transmute::<usize, Function>(function)(a, b, c, d, e, f, g, h, i, j, k, l, m)
    }
}

/// Calls a function of the MPI itself, unseen by the layer and by any tool. Its arguments must be
/// as the standard asks. A handle is received in a `usize` that is zero, whatever its width.
macro_rules! mpi {
    ($name:ident($($argument:expr),*)) => {{
        use $crate::symbols::{Cached, find, invoke, words};
        static FUNCTION: Cached = Cached::new();
        let function = FUNCTION.get(|| find(concat!("PMPI_", stringify!($name))));
        let words = words(&[$($argument as usize),*]);
        assert!(function != 0, concat!("this MPI has no PMPI_", stringify!($name)));
        #[allow(unsafe_code, reason = "calls the MPI")]
        // SAFETY: the function exists, and each use gives the standard's arguments.
        let code = unsafe { invoke(function, &words) };
        code
    }};
}

/// The same for a function whose last argument receives a value, which it gives.
macro_rules! ask {
    ($name:ident($($argument:expr),*) -> $type:ty) => {{
        let mut answer: $type = Default::default();
        $crate::symbols::mpi!($name($($argument,)* &raw mut answer));
        answer
    }};
}

pub(crate) use {ask, mpi};
