//! Swapping addresses through the launcher.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use nearwire::Address;

use crate::abi::{self, Name, OpalValue, PmixProc, PmixTable, PmixValue};
use crate::library::{Library, Series};

/// The key of a process's latest address, which other jobs ask for.
const KEY: &CStr = c"btl.nearwire.address";

/// How many addresses this process has published. With MPI sessions Open MPI can start many times,
/// all ranks together, and PMIx may then answer with what a key held the time before. So within a
/// job each time has a key of its own. Open MPI starts from one thread, so `Relaxed` is enough.
static STARTS: AtomicU32 = AtomicU32::new(0);

fn key_of_this_start() -> CString {
    let key = format!("{}.{}", KEY.to_string_lossy(), STARTS.load(Relaxed));
    CString::new(key).unwrap_or_default()
}

pub enum Modex {
    /// 4.1 wraps PMIx in a table, which is filled in during `MPI_Init`.
    Table(*const PmixTable),
    Pmix {
        put: unsafe extern "C" fn(u8, *const c_char, *mut PmixValue) -> c_int,
        get: PmixGet,
        namespace_of: unsafe extern "C" fn(*mut c_char, u32) -> c_int,
    },
}

type PmixGet = unsafe extern "C" fn(
    *const PmixProc,
    *const c_char,
    *const c_void,
    usize,
    *mut *mut PmixValue,
) -> c_int;

impl Modex {
    pub fn load(library: &Library, series: Series) -> Result<Self, String> {
        // SAFETY: each symbol has this type in the headers of that series.
        unsafe {
            Ok(match series {
                Series::V4 => Self::Table(library.get(c"opal_pmix")?),
                Series::V5 => Self::Pmix {
                    put: library.get(c"PMIx_Put")?,
                    get: library.get(c"PMIx_Get")?,
                    namespace_of: library.get(c"opal_pmix_convert_jobid")?,
                },
            })
        }
    }

    /// Gives our address to the ranks on this machine.
    pub fn publish(&self, address: &Address) -> Result<(), String> {
        STARTS.fetch_add(1, Relaxed);
        self.put(KEY, address).and_then(|()| self.put(&key_of_this_start(), address))
    }

    fn put(&self, key: &CStr, address: &Address) -> Result<(), String> {
        let (bytes, len) = (address.as_bytes().as_ptr(), address.as_bytes().len());
        // SAFETY: both calls only read the key, the kind and the bytes, and copy them.
        let status = unsafe {
            match *self {
                Self::Table(table) => {
                    let mut value: OpalValue = std::mem::zeroed();
                    (value.key, value.kind) = (key.as_ptr(), abi::OPAL_BYTE_OBJECT);
                    (value.bytes, value.len) = (bytes, len as i32);
                    (*table).put.map_or(abi::ERROR, |put| put(abi::SCOPE_LOCAL.into(), &mut value))
                }
                Self::Pmix { put, .. } => {
                    let mut value = PmixValue { kind: abi::PMIX_BYTE_OBJECT, bytes, len, rest: 0 };
                    put(abi::SCOPE_LOCAL, key.as_ptr(), &mut value)
                }
            }
        };
        match status {
            abi::SUCCESS => Ok(()),
            _ => Err(format!("PMIx would not publish this rank's address (status {status})")),
        }
    }

    /// What a rank has published, if anything.
    pub fn look_up(&self, name: Name, is_our_job: bool) -> Option<Vec<u8>> {
        let key = if is_our_job { key_of_this_start() } else { KEY.to_owned() };
        // SAFETY: a call that succeeds gives us a value from `malloc`, which is ours to release.
        unsafe {
            match *self {
                Self::Table(table) => {
                    let mut value = ptr::null_mut();
                    let status = (*table).get?(&name, key.as_ptr(), ptr::null_mut(), &mut value);
                    let found = value.as_ref().filter(|_| status == abi::SUCCESS)?;
                    let bytes = (found.kind == abi::OPAL_BYTE_OBJECT)
                        .then(|| copy(found.bytes, found.len.try_into().unwrap_or(0)));
                    let mut destructor = (*found.item.class).destructors;
                    while let Some(destroy) = *destructor {
                        destroy(value.cast());
                        destructor = destructor.add(1);
                    }
                    libc::free(value.cast());
                    bytes
                }
                Self::Pmix { get, namespace_of, .. } => {
                    let mut owner = PmixProc { namespace: [0; 256], rank: name.rank };
                    let mut value = ptr::null_mut();
                    let is_found = namespace_of(owner.namespace.as_mut_ptr(), name.job)
                        == abi::SUCCESS
                        && get(&owner, key.as_ptr(), ptr::null(), 0, &mut value) == abi::SUCCESS;
                    let found = value.as_ref().filter(|_| is_found)?;
                    let bytes = (found.kind == abi::PMIX_BYTE_OBJECT).then(|| {
                        let bytes = copy(found.bytes, found.len);
                        libc::free(found.bytes.cast_mut().cast());
                        bytes
                    });
                    libc::free(value.cast());
                    bytes
                }
            }
        }
    }
}

/// # Safety
/// `bytes` must be null, or have `len` bytes.
unsafe fn copy(bytes: *const u8, len: usize) -> Vec<u8> {
    if bytes.is_null() {
        return Vec::new();
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(bytes, len) }.to_vec()
}
