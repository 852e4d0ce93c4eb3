//! Memory regions. Registering asks nothing of the kernel or of a GPU.

use std::ffi::c_int;

use libc::iovec;

use super::{closed_by, enter, release, status};
use crate::abi::*;
use crate::domain::Domain;
use crate::memory::Span;

pub static OPS: fi_ops_mr = fi_ops_mr { size: size_of::<fi_ops_mr>(), reg, regv, regattr };
static MR: fi_ops = fi_ops { bind, control, ..closed_by(close) };

unsafe extern "C" fn reg(
    domain: Object,
    iov_base: Bytes,
    iov_len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: Out,
    context: Context,
) -> c_int {
    // SAFETY: the contract.
    unsafe {
        regv(domain, &iovec { iov_base, iov_len }, 1, access, offset, key, flags, out, context)
    }
}

unsafe extern "C" fn regv(
    domain: Object,
    mr_iov: *const iovec,
    iov_count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: Out,
    context: Context,
) -> c_int {
    let attr = fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context };
    // SAFETY: the contract.
    unsafe { regattr(domain, &attr, flags, out) }
}

/// A region's index says whether peers can reach it.
unsafe extern "C" fn regattr(
    domain: Object,
    attr: *const fi_mr_attr,
    flags: u64,
    out: Out,
) -> c_int {
    let make = |domain: &mut Domain| {
        // libfabric 1.20's `FI_MR_DMABUF`, which puts something else in place of the iovec.
        if flags & 1 << 40 != 0 {
            return Err(FI_EBADFLAGS);
        }
        // SAFETY: the contract.
        let attr = unsafe { attr.as_ref() }.filter(|it| it.iov_count == 1 && it.offset == 0);
        let attr = attr.ok_or(FI_EINVAL)?;
        // SAFETY: the contract, by which the memory is there until the region is closed.
        let span = unsafe { attr.mr_iov.as_ref().map(|it| Span::new(it.iov_base, it.iov_len)) };
        let key = domain.shared.regions.insert(
            span.ok_or(FI_EINVAL)?,
            attr.access,
            attr.requested_key,
        )?;
        let fid = fid { fclass: FI_CLASS_MR, context: attr.context, ops: &MR };
        Ok((
            key.is_some().into(),
            fid_mr { fid, mem_desc: 0, key: key.unwrap_or(attr.requested_key) },
        ))
    };
    // SAFETY: the contract.
    unsafe { super::open(domain, out, make) }
}

/// A region serves every endpoint of its domain from the start.
unsafe extern "C" fn bind(_: Object, other: Object, _: u64) -> c_int {
    // SAFETY: the contract.
    if unsafe { other.as_ref() }.is_some_and(|it| it.fclass == FI_CLASS_EP) {
        0
    } else {
        -FI_ENOSYS
    }
}

extern "C" fn control(_: Object, command: c_int, _: Bytes) -> c_int {
    if command == FI_ENABLE { 0 } else { -FI_ENOSYS }
}

unsafe extern "C" fn close(mr: Object) -> c_int {
    // SAFETY: the contract.
    unsafe {
        let closed = enter(mr, |domain, is_reachable| {
            if is_reachable != 0 {
                domain.close_region((*mr.cast::<fid_mr>()).key);
            }
            Ok(())
        });
        status(closed.map(|()| release::<fid_mr>(mr)))
    }
}
