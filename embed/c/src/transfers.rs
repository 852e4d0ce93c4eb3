//! A link's exposed buffers, puts and gets.

use std::collections::hash_map::Entry;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use nearwire::link::{Access, Key, Operation};

use crate::endpoint::done;
use crate::error::{NW_OK, Out, given, invalid};
use crate::link::nw_link;
use crate::opaque::{Seal, bytes};
use crate::options::{NW_WRITABLE, Options, nw_options, peer_number};

/// The most bytes in a key. That of a host buffer is far shorter.
pub const NW_MAX_KEY: usize = 1024;

/// What peers need to reach an exposed buffer.
#[derive(Debug)]
#[repr(C)]
pub struct nw_key {
    /// How many of the bytes count. Only those need be sent.
    pub len: usize,
    /// They are opaque.
    pub bytes: [u8; NW_MAX_KEY],
}

/// A put or a get, for nw_link_cancel(). It may be copied, and needs no freeing.
#[derive(Debug)]
#[repr(C)]
pub struct nw_transfer {
    /// Not to be read or changed.
    pub opaque: [MaybeUninit<u64>; 4],
}

/// Lets every peer that is given the key reach a buffer in any memory. `context` names it, and
/// must differ from that of the link's other exposed buffers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_link_expose(
    link: Option<&mut nw_link>,
    buffer: *mut c_void,
    len: usize,
    options: *const nw_options,
    context: u64,
    key: Option<&mut MaybeUninit<nw_key>>,
) -> c_int {
    nw_link::call(link, |state| {
        let out = given(key, "key")?;
        let Entry::Vacant(entry) = state.exposures.entry(context) else {
            return Err(invalid(format!("a buffer is already exposed with the context {context}")));
        };
        // SAFETY: C's promises about the options and the buffer.
        let (options, buffer) = unsafe {
            let options = Options::new(options)?;
            (options, options.buffer(buffer, len)?)
        };
        let access = if options.has(NW_WRITABLE) { Access::ReadWrite } else { Access::Read };
        let key = entry.insert(state.link.expose(buffer, access, context)?).key().to_bytes();
        let out = out.write(nw_key { len: key.len(), bytes: [0; Key::MAX_BYTES] });
        out.bytes[..key.len()].copy_from_slice(&key);
        Ok(NW_OK)
    })
}

/// Takes an exposed buffer back, without any peer's help. Transfers that are under way fail. The
/// buffer is in use until NW_EVENT_WITHDRAWN comes.
#[unsafe(no_mangle)]
pub extern "C" fn nw_link_withdraw(link: Option<&mut nw_link>, context: u64) -> c_int {
    nw_link::call(link, |state| match state.exposures.remove(&context) {
        Some(exposure) => done(state.link.withdraw(exposure)),
        None => Err(invalid(format!("no buffer is exposed with the context {context}"))),
    })
}

/// Starts filling `buffer` from `offset` in a peer's exposed buffer. `key` is the `key_len` bytes
/// of its nw_key, unaltered. After NW_OK, NW_EVENT_TRANSFERRED comes with `context`. `transfer` may
/// be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_link_get(
    link: Option<&mut nw_link>,
    buffer: *mut c_void,
    len: usize,
    peer: i64,
    key: *const c_void,
    key_len: usize,
    offset: u64,
    options: *const nw_options,
    context: u64,
    transfer: Option<&mut MaybeUninit<nw_transfer>>,
) -> c_int {
    // SAFETY: C's promises about the key, the options and the buffer.
    nw_link::call(link, |state| unsafe {
        let key = Key::from_bytes(bytes(key, key_len)?)?;
        let buffer = Options::new(options)?.buffer(buffer, len)?;
        let started = state.link.get(peer_number(peer)?, &key, offset, buffer, context)?;
        Ok(hand_over(started, state.seal, transfer))
    })
}

/// Starts copying `buffer` into a peer's exposed buffer, likewise. The event says only that
/// `buffer` is free; a flush says that the bytes have landed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_link_put(
    link: Option<&mut nw_link>,
    buffer: *const c_void,
    len: usize,
    peer: i64,
    key: *const c_void,
    key_len: usize,
    offset: u64,
    options: *const nw_options,
    context: u64,
    transfer: Option<&mut MaybeUninit<nw_transfer>>,
) -> c_int {
    // SAFETY: C's promises about the key, the options and the buffer.
    nw_link::call(link, |state| unsafe {
        let key = Key::from_bytes(bytes(key, key_len)?)?;
        let buffer = Options::new(options)?.buffer(buffer, len)?;
        let started = state.link.put(peer_number(peer)?, &key, offset, buffer, context)?;
        Ok(hand_over(started, state.seal, transfer))
    })
}

fn hand_over(started: Operation, seal: Seal, out: Out<nw_transfer>) -> c_int {
    if let Some(out) = out {
        out.write(nw_transfer { opaque: seal.wrap(started) });
    }
    NW_OK
}

/// Withdraws the unclaimed part of a put or a get, if it has not ended. Its event comes as usual.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_link_cancel(
    link: Option<&mut nw_link>,
    transfer: Option<&nw_transfer>,
) -> c_int {
    nw_link::call(link, |state| {
        // SAFETY: a link seals nothing but operations, and C has promised not to change them.
        match unsafe { state.seal.unwrap(&given(transfer, "transfer")?.opaque) } {
            Some(operation) => done(state.link.cancel(operation)),
            None => Err(invalid("this nw_transfer is not from a put or a get of this link")),
        }
    })
}

/// Has NW_EVENT_FLUSHED come once every earlier put to this peer has landed, and every earlier
/// record can be read there even if this process exits.
#[unsafe(no_mangle)]
pub extern "C" fn nw_link_flush(link: Option<&mut nw_link>, peer: i64, context: u64) -> c_int {
    nw_link::call(link, |state| done(state.link.flush(peer_number(peer)?, context)))
}
