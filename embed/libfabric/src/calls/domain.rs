//! Opening and closing a domain.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::{Home, Place, absent, av, closed_by, cntr, cq, ep, guard, mr, release, status};
use crate::abi::*;
use crate::domain::Domain;

static DOMAIN: fi_ops = fi_ops {
    bind,
    #[cfg(feature = "sim")]
    ops_open: super::sim::ops_open,
    ..closed_by(close)
};
static OPS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: av::open,
    cq_open: cq::open,
    endpoint: ep::open,
    scalable_ep: absent,
    cntr_open: cntr::open,
    poll_open: absent,
    stx_ctx: absent,
    srx_ctx: absent,
    query_atomic: absent,
    query_collective: absent,
};

pub unsafe extern "C" fn open(
    _: Object,
    info: *const fi_info,
    out: Out,
    context: Context,
) -> c_int {
    status(guard(|| {
        // SAFETY: the contract.
        let attr = unsafe { info.as_ref().and_then(|info| info.domain_attr.as_ref()) };
        let attr = attr.filter(|_| !out.is_null()).ok_or(FI_EINVAL)?;
        // Every other model lets threads into different objects of one domain at once.
        let is_thread_safe = attr.threading != FI_THREAD_DOMAIN;
        let home = Box::into_raw(Box::new(Home {
            is_thread_safe,
            is_shared: AtomicBool::new(is_thread_safe),
            lock: Mutex::default(),
            domain: UnsafeCell::new(Domain::new(attr.mr_mode)),
            children: AtomicUsize::new(0),
        }));
        let fid = fid { fclass: FI_CLASS_DOMAIN, context, ops: &DOMAIN };
        // SAFETY: the contract, and the home was just made.
        unsafe {
            Place { home, index: 0 }.hand_out(fid_domain { fid, ops: &OPS, mr: &mr::OPS }, out)
        };
        Ok(())
    }))
}

/// Takes an event queue, unless registrations are to end in it.
unsafe extern "C" fn bind(_: Object, other: Object, flags: u64) -> c_int {
    // SAFETY: the contract.
    let is_eq = unsafe { other.as_ref() }.is_some_and(|it| it.fclass == FI_CLASS_EQ);
    if is_eq && flags == 0 { 0 } else { -FI_ENOSYS }
}

unsafe extern "C" fn close(object: Object) -> c_int {
    // SAFETY: the contract. Once the domain's own handle is the last, only a courier has its home.
    status(guard(|| unsafe {
        let home = Place::of(object).home;
        // Relaxed: as in `Place::hand_out`.
        if (*home).children.load(Ordering::Relaxed) > 1 {
            return Err(FI_EBUSY);
        }
        let courier = std::mem::take(&mut *(*home).lock());
        courier.join();
        release::<fid_domain>(object);
        drop(Box::from_raw(home.cast_mut()));
        Ok(())
    }))
}
