//! The provider, its fabric, and event queues, none of which has any state.

use std::ffi::{c_char, c_int};

use super::{absent, closed_by, domain, info};
use crate::abi::*;

const fn number(digits: &str) -> u32 {
    match u32::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => panic!("a version has numbers"),
    }
}

/// libfabric keeps notes of its own in here.
static mut PROVIDER: fi_provider = fi_provider {
    version: version(
        number(env!("CARGO_PKG_VERSION_MAJOR")),
        number(env!("CARGO_PKG_VERSION_MINOR")),
    ),
    // libfabric skips a provider that is older than its caller, and keeps its ABI within 2.x.
    fi_version: version(2, 0xffff),
    context: [0; 4],
    name: info::NAME.as_ptr(),
    getinfo: info::getinfo,
    fabric: open,
    cleanup: None,
};

pub fn provider() -> *mut fi_provider {
    &raw mut PROVIDER
}

static FABRIC: fi_ops = closed_by(free::<fid_fabric>);
static FABRIC_OPS: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: domain::open,
    passive_ep: absent,
    eq_open,
    wait_open: absent,
    trywait: absent,
};

/// Nothing that the provider does is an event, but some callers insist on a queue for them.
static EQ: fi_ops = closed_by(free::<fid_eq>);
static EQ_OPS: fi_ops_eq = fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read: no_event,
    readerr: no_event,
    write: absent,
    sread: absent,
    strerror: no_text,
};

extern "C" fn no_event() -> isize {
    -FI_EAGAIN as isize
}

extern "C" fn no_text() -> *const c_char {
    c"".as_ptr()
}

unsafe extern "C" fn open(_: *const fi_fabric_attr, out: Out, context: Context) -> c_int {
    let fid = fid { fclass: FI_CLASS_FABRIC, context, ops: &FABRIC };
    // SAFETY: the contract.
    unsafe { hand_out(fid_fabric { fid, ops: &FABRIC_OPS, api_version: 0 }, out) }
}

unsafe extern "C" fn eq_open(_: Object, _: Bytes, out: Out, context: Context) -> c_int {
    let fid = fid { fclass: FI_CLASS_EQ, context, ops: &EQ };
    // SAFETY: the contract.
    unsafe { hand_out(fid_eq { fid, ops: &EQ_OPS }, out) }
}

unsafe fn hand_out<Fid>(fid: Fid, out: Out) -> c_int {
    // SAFETY: the contract.
    let Some(out) = (unsafe { out.as_mut() }) else { return -FI_EINVAL };
    *out = Box::into_raw(Box::new(fid)).cast();
    0
}

unsafe extern "C" fn free<Fid>(object: Object) -> c_int {
    // SAFETY: `hand_out` made it, with the type that its table names.
    drop(unsafe { Box::from_raw(object.cast::<Fid>()) });
    0
}
