//! How an endpoint or a link is opened, and how others reach it.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;

use nearwire::{Address, Builder};

use crate::error::{NW_OK, Out, Result, given, guard, invalid};
use crate::opaque::sized;

/// In nw_config.flags: join the ranks that this process's launcher started on this machine.
pub const NW_LAUNCH: u32 = 1;

/// How to open an endpoint or a link. Zero is the default of every field but `size`.
#[derive(Debug)]
#[repr(C)]
pub struct nw_config {
    /// sizeof(nw_config).
    pub size: u32,
    /// NW_LAUNCH, or zero.
    pub flags: u32,
    /// The name of a job to join, in UTF-8, or null.
    pub job: *const c_char,
    /// Its number in `job`. With no job, the rank that NEARWIRE_STATS and NEARWIRE_TRACE print.
    pub rank: u32,
    /// The number of ranks in `job`.
    pub ranks: u32,
    /// Null, or strings such as "eager_limit=4k" and then a null. They win over the environment.
    pub settings: *const *const c_char,
}

/// What another process needs to connect. Pass its bytes on in any way.
#[derive(Debug)]
#[repr(C)]
pub struct nw_address {
    /// They are opaque.
    pub bytes: [u8; 64],
}

impl nw_address {
    pub(crate) fn write(address: Address, out: Out<Self>) -> Result {
        let mut bytes = [0; Address::MAX_BYTES];
        bytes[..address.as_bytes().len()].copy_from_slice(address.as_bytes());
        given(out, "address")?.write(Self { bytes });
        Ok(NW_OK)
    }

    pub(crate) fn read(this: Option<&Self>) -> Result<Address> {
        Ok(Address::from_bytes(&given(this, "address")?.bytes)?)
    }
}

/// The argument or field called `name`.
///
/// # Safety
/// `text` is null, or a string that lasts for `'a`.
pub(crate) unsafe fn utf8<'a>(text: *const c_char, name: &str) -> Result<&'a str> {
    given((!text.is_null()).then_some(()), name)?;
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_str().map_err(|_| invalid(format!("{name} is not UTF-8")))
}

/// Opens a handle for C, which gets null on failure.
pub(crate) fn open<T>(out: Out<*mut T>, name: &str, make: impl FnOnce() -> Result<T>) -> c_int {
    guard(|| {
        let out = given(out, name)?.write(std::ptr::null_mut());
        *out = Box::into_raw(Box::new(make()?));
        Ok(NW_OK)
    })
}

/// # Safety
/// `handle` is null, or came from [`open`] and is not used again.
pub(crate) unsafe fn close<T>(handle: *mut T, name: &str) -> c_int {
    guard(|| {
        let handle = given(std::ptr::NonNull::new(handle), name)?;
        // SAFETY: the caller's promise.
        drop(unsafe { Box::from_raw(handle.as_ptr()) });
        Ok(NW_OK)
    })
}

/// # Safety
/// `config` is null, or is as its fields describe.
pub(crate) unsafe fn builder(config: *const nw_config) -> Result<Builder> {
    let mut builder = Builder::new();
    // SAFETY: the caller's promise.
    let Some(config) = unsafe { sized::<_, nw_config>(config, "nw_config") }? else {
        return Ok(builder);
    };
    let mut next = config.settings;
    // SAFETY: the list ends in a null, and we stop there.
    while let Some(setting) = unsafe { next.as_ref() }.filter(|it| !it.is_null()) {
        // SAFETY: each entry is a string.
        let setting = unsafe { CStr::from_ptr(*setting) };
        let mut parts = setting.to_bytes().splitn(2, |byte| *byte == b'=');
        let (Some(name), Some(value)) = (parts.next(), parts.next()) else {
            return Err(invalid(format!("the setting {setting:?} is not of the form name=value")));
        };
        builder = builder.set(&String::from_utf8_lossy(name), OsStr::from_bytes(value));
        next = next.wrapping_add(1);
    }
    let (rank, ranks) = (config.rank as usize, config.ranks as usize);
    match (config.flags, config.job.is_null()) {
        (0, true) if ranks == 0 => Ok(builder.known_as(rank)),
        (0, true) => Err(invalid("nw_config has a number of ranks, but no job")),
        (0, false) => {
            // SAFETY: it is a string.
            Ok(builder.job(unsafe { utf8(config.job, "nw_config.job") }?, rank, ranks))
        }
        (NW_LAUNCH, true) if (rank, ranks) == (0, 0) => Ok(builder.launch()),
        (NW_LAUNCH, _) => Err(invalid("with NW_LAUNCH the launcher gives the job and the ranks")),
        (flags, _) => Err(invalid(format!("nw_config.flags has unknown bits in {flags:#x}"))),
    }
}
