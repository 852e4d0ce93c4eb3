//! Lending descriptors, and sending.

use std::ffi::c_int;
use std::ptr;

use nearwire::link::Link;

use crate::abi::{self, Convertor, Descriptor, Endpoint, Module, Segment};
use crate::btl::Btl;
use crate::fragment::Fragment;
use crate::host::module;
use crate::{convertor, state};

pub extern "C" fn alloc(
    _: *mut Module,
    _: Endpoint,
    _order: u8,
    len: usize,
    flags: u32,
) -> *mut Descriptor {
    state::with(|btl| btl.pool.lend(len, flags)).unwrap_or_default()
}

pub unsafe extern "C" fn free(_: *mut Module, descriptor: *mut Descriptor) -> c_int {
    // SAFETY: Open MPI frees only what we have lent it.
    let fragment = unsafe { Fragment::reclaim(descriptor) };
    state::with(|btl| btl.pool.give(fragment));
    abi::SUCCESS
}

/// A fragment with room for a header, and then up to `*len` of the convertor's next bytes.
pub unsafe extern "C" fn prepare_src(
    _: *mut Module,
    _: Endpoint,
    convertor: *mut Convertor,
    _order: u8,
    header_len: usize,
    len: *mut usize,
    flags: u32,
) -> *mut Descriptor {
    // SAFETY: Open MPI gives a prepared convertor and a length, which no other thread uses. The
    // fragment has room for what is packed into it.
    let prepare = || unsafe {
        let wanted = (*len).min(Link::MAX_RECORD.checked_sub(header_len)?);
        let in_place = wanted == 0 || (*convertor).is_plain();
        let room = if in_place { header_len } else { header_len + wanted };
        let (host, mut fragment) = state::with(|btl| (btl.host, btl.pool.take(room, flags)))?;
        if !in_place {
            *len = convertor::pack(host, convertor, fragment.start().add(header_len), wanted)?;
            fragment.set_pieces(header_len + *len, None);
        } else if wanted != 0 {
            let address = (*convertor).position().cast_mut();
            *len = convertor::pack(host, convertor, ptr::null_mut(), wanted)?;
            fragment.set_pieces(header_len, Some(Segment { address, len: *len }));
        }
        Some(fragment.lend())
    };
    prepare().unwrap_or_default()
}

/// Packs a header and a whole message straight into a record. If there is no room, it offers a
/// descriptor in which ob1 can queue them.
pub unsafe extern "C" fn sendi(
    _: *mut Module,
    endpoint: Endpoint,
    convertor: *mut Convertor,
    header: *const u8,
    header_len: usize,
    len: usize,
    _order: u8,
    flags: u32,
    tag: u8,
    descriptor: *mut *mut Descriptor,
) -> c_int {
    // SAFETY: Open MPI gives a header, and a prepared convertor unless `len` is zero.
    let sent = state::with(|btl| unsafe {
        let header = std::slice::from_raw_parts(header, header_len);
        let peer = endpoint.peer();
        if btl.outbox.has_backlog(peer) {
            return false;
        }
        let body = match len {
            0 => &[],
            _ if (*convertor).is_plain() => {
                std::slice::from_raw_parts((*convertor).position(), len)
            }
            // ob1 tries a short message here before it looks at its limit for device buffers.
            _ if descriptor.is_null() && prefers_ladder(&*convertor) => return false,
            _ => return send_packed(btl, peer, tag, header, convertor, len),
        };
        // An error comes again when ob1 queues the fragment, and is reported then.
        btl.link.send_parts(peer, tag.into(), [header, body]).unwrap_or(false)
    });
    if sent == Some(true) {
        return abi::SUCCESS;
    }
    // SAFETY: it is null, or a place for a descriptor.
    if let Some(descriptor) = unsafe { descriptor.as_mut() } {
        *descriptor = state::with(|btl| btl.pool.lend(header_len + len, flags)).unwrap_or_default();
    }
    abi::ERR_OUT_OF_RESOURCE
}

fn prefers_ladder(convertor: &Convertor) -> bool {
    let contiguous = convertor.flags & abi::CONVERTOR_NO_OP != 0;
    // SAFETY: the limit does not change while messages are sent.
    contiguous && unsafe { (*module()).accelerator_eager_limit } != 0
}

pub unsafe extern "C" fn send(
    _: *mut Module,
    endpoint: Endpoint,
    descriptor: *mut Descriptor,
    tag: u8,
) -> c_int {
    state::with(|btl| {
        // SAFETY: Open MPI sends only what we have lent it.
        let mut fragment = unsafe { Fragment::reclaim(descriptor) };
        fragment.set_label(tag.into());
        btl.send(endpoint.peer(), fragment)
    })
    .unwrap_or(abi::ERR_UNREACH)
}

/// # Safety
/// The convertor must have been prepared for a send of `len` bytes.
#[inline(never)]
unsafe fn send_packed(
    btl: &mut Btl,
    peer: usize,
    tag: u8,
    header: &[u8],
    convertor: *mut Convertor,
    len: usize,
) -> bool {
    let Ok(Some(mut record)) = btl.link.reserve(peer, header.len() + len) else {
        return false;
    };
    // SAFETY: the caller's promise, and the record has room behind the header.
    let packed =
        unsafe { convertor::pack(btl.host, convertor, record.as_mut_ptr().add(header.len()), len) };
    if packed != Some(len) {
        return false;
    }
    record.write(0, header);
    record.commit(tag.into());
    true
}
