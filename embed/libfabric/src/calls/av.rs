//! Address vectors. A map is a table too.

use std::ffi::{c_char, c_int};

use bytemuck::bytes_of;

use super::{absent, close, closed_by, enter, give, give_text, status};
use crate::abi::*;
use crate::domain::Domain;
use crate::name::Name;

static AV: fi_ops = closed_by(close::<fid_av>);
static OPS: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert,
    insertsvc: absent,
    insertsym: absent,
    remove,
    lookup,
    straddr,
};

pub unsafe extern "C" fn open(
    domain: Object,
    attr: *mut fi_av_attr,
    out: Out,
    context: Context,
) -> c_int {
    let make = |domain: &mut Domain| {
        // SAFETY: the contract.
        let attr = unsafe { attr.as_mut() }.ok_or(FI_EINVAL)?;
        // It cannot be shared between processes, or report its insertions as events.
        if !attr.name.is_null() || attr.flags & (FI_COMPLETION | FI_READ) != 0 {
            return Err(FI_ENOSYS);
        }
        if attr.r#type == 0 {
            attr.r#type = FI_AV_TABLE;
        }
        let fid = fid { fclass: FI_CLASS_AV, context, ops: &AV };
        Ok((domain.shared.vectors.insert(Vec::new()), fid_av { fid, ops: &OPS }))
    };
    // SAFETY: the contract.
    unsafe { super::open(domain, out, make) }
}

/// Returns how many were inserted.
unsafe extern "C" fn insert(
    av: Object,
    names: Bytes,
    count: usize,
    addresses: *mut u64,
    flags: u64,
    errors: *mut c_int,
) -> c_int {
    if names.is_null() && count != 0 {
        return -FI_EINVAL;
    }
    // SAFETY: the contract: each array that is given has `count` entries.
    let insert = |domain: &mut Domain, vector, at| unsafe {
        let inserted = domain.insert_name(vector, names.cast::<Name>().add(at).read_unaligned());
        let inserted = inserted.map_err(|failure| failure.code);
        if !addresses.is_null() {
            addresses.add(at).write(inserted.unwrap_or(FI_ADDR_NOTAVAIL));
        }
        if flags & FI_SYNC_ERR != 0 && !errors.is_null() {
            errors.add(at).write(inserted.err().unwrap_or(0));
        }
        c_int::from(inserted.is_ok())
    };
    // SAFETY: the contract.
    unsafe { enter(av, |domain, vector| Ok((0..count).map(|at| insert(domain, vector, at)).sum())) }
        .unwrap_or_else(|code| -code)
}

unsafe extern "C" fn remove(av: Object, addresses: *const u64, count: usize, _: u64) -> c_int {
    // SAFETY: the contract.
    status(unsafe {
        enter(av, |domain, vector| {
            (0..count).try_for_each(|at| domain.remove_name(vector, addresses.add(at).read()))
        })
    })
}

unsafe extern "C" fn lookup(av: Object, address: u64, name: Bytes, len: *mut usize) -> c_int {
    // SAFETY: the contract.
    status(unsafe {
        enter(av, |domain, vector| {
            let found = domain.shared.vectors[vector].get(address as usize).copied().flatten();
            // Here a short buffer gets what fits, and is no error.
            give(bytes_of(&found.ok_or(FI_EINVAL)?), name, len)
                .or_else(|code| if code == FI_ETOOSMALL { Ok(()) } else { Err(code) })
        })
    })
}

unsafe extern "C" fn straddr(
    _: Object,
    name: Bytes,
    to: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: the contract.
    unsafe {
        let address = name.cast::<Name>().read_unaligned().address();
        let text = address.map_or_else(|error| error.to_string(), |it| format!("nearwire://{it}"));
        give_text(text.as_bytes(), to, len.replace(text.len() + 1));
    }
    to
}
