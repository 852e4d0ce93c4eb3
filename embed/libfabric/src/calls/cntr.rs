//! Counters. Reading one moves work on.

use std::ffi::c_int;

use super::{block, check_wait, close, closed_by, enter, poll, status};
use crate::abi::*;
use crate::domain::Domain;
use crate::queue::Counter;

static CNTR: fi_ops = closed_by(close::<fid_cntr>);
static OPS: fi_ops_cntr = fi_ops_cntr {
    size: size_of::<fi_ops_cntr>(),
    read: read::<false>,
    readerr: read::<true>,
    add: add::<false>,
    set: set::<false>,
    wait,
    adderr: add::<true>,
    seterr: set::<true>,
};

pub unsafe extern "C" fn open(
    domain: Object,
    attr: *const fi_cntr_attr,
    out: Out,
    context: Context,
) -> c_int {
    let make = |domain: &mut Domain| {
        // SAFETY: the contract.
        let attr = unsafe { attr.as_ref() }.ok_or(FI_EINVAL)?;
        check_wait(attr.wait_obj)?;
        if attr.events != FI_CNTR_EVENTS_COMP {
            return Err(FI_ENOSYS);
        }
        let fid = fid { fclass: FI_CLASS_CNTR, context, ops: &CNTR };
        Ok((domain.shared.counters.insert(Counter::default()), fid_cntr { fid, ops: &OPS }))
    };
    // SAFETY: the contract.
    unsafe { super::open(domain, out, make) }
}

fn value<const ERRORS: bool>(domain: &mut Domain, index: usize) -> &mut u64 {
    let counter = &mut domain.shared.counters[index];
    if ERRORS { &mut counter.failures } else { &mut counter.successes }
}

unsafe extern "C" fn read<const ERRORS: bool>(cntr: Object) -> u64 {
    let mut found = 0;
    let look = |domain: &mut Domain, index| {
        domain.progress();
        found = *value::<ERRORS>(domain, index);
        // Whatever the value, the caller may be waiting for a higher one.
        Err::<(), _>(FI_EAGAIN)
    };
    // SAFETY: the contract.
    let _ = unsafe { poll(cntr, look) };
    found
}

unsafe fn change<const ERRORS: bool>(cntr: Object, new: impl FnOnce(u64) -> u64) -> c_int {
    let change = |domain: &mut Domain, index| {
        let value = value::<ERRORS>(domain, index);
        *value = new(*value);
        Ok(())
    };
    // SAFETY: the contract.
    status(unsafe { enter(cntr, change) })
}

unsafe extern "C" fn add<const ERRORS: bool>(cntr: Object, more: u64) -> c_int {
    // SAFETY: the contract.
    unsafe { change::<ERRORS>(cntr, |old| old.wrapping_add(more)) }
}

unsafe extern "C" fn set<const ERRORS: bool>(cntr: Object, new: u64) -> c_int {
    // SAFETY: the contract.
    unsafe { change::<ERRORS>(cntr, |_| new) }
}

unsafe extern "C" fn wait(cntr: Object, threshold: u64, millis: c_int) -> c_int {
    let mut failures = None;
    let look = |domain: &mut Domain, index| {
        let before = *failures.get_or_insert(*value::<true>(domain, index));
        domain.progress();
        match domain.shared.counters[index] {
            counter if counter.successes >= threshold => Ok(()),
            counter if counter.failures != before => Err(FI_EAVAIL),
            _ => Err(FI_EAGAIN),
        }
    };
    // SAFETY: the contract.
    let result = unsafe { block(cntr, millis, look) };
    status(result.map_err(|code| if code == FI_EAGAIN { FI_ETIMEDOUT } else { code }))
}
