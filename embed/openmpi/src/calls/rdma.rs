//! Registering memory, and `get`, `put` and atomic operations on a peer's.

use std::ffi::{c_int, c_void};

use nearwire::RawBuffer;
use nearwire::link::Access;

use crate::abi::{self, Endpoint, Module, RdmaCallback};
use crate::atomics::Request;
use crate::btl::Btl;
use crate::library::Series;
use crate::operations::{Kind, Operation};
use crate::registration::{self, Handle, RECEIVE, UNEXPOSED};
use crate::{ob1, state};

/// Returns null if the memory cannot be exposed, and ob1 then packs the message into fragments.
pub unsafe extern "C" fn register_mem(
    _: *mut Module,
    _: Endpoint,
    base: *mut c_void,
    len: usize,
    flags: u32,
) -> *const Handle {
    const WRITE: u32 = abi::REG_REMOTE_WRITE | abi::REG_REMOTE_ATOMIC;
    // ob1 registers the target of a get so, for a put in case the BTL turns the get down as not
    // available. We never do.
    const GET_TARGET: u32 = abi::REG_LOCAL_WRITE | abi::REG_REMOTE_WRITE;
    let access = match flags & (abi::REG_LOCAL_WRITE | abi::REG_REMOTE_READ | WRITE) {
        0 | abi::REG_LOCAL_WRITE => return &UNEXPOSED,
        GET_TARGET => return &RECEIVE,
        flags if flags & WRITE != 0 => Access::ReadWrite,
        _ => Access::Read,
    };
    let register = |btl: &mut Btl| {
        // Without `acc_use_amo`, 4.1 first reads the aligned word around a short element.
        let by_words = flags & abi::REG_REMOTE_ATOMIC != 0 && btl.host.series == Series::V4;
        let word = if by_words && len != 0 { size_of::<u64>() } else { 1 };
        let before = base.addr() % word;
        let (base, len) = (base.wrapping_byte_sub(before), (before + len).next_multiple_of(word));
        // SAFETY: Open MPI keeps the memory until it deregisters it, and orders the accesses. The
        // bytes around it are on the same pages, and it only reads them.
        btl.registrations.add(
            &mut btl.link,
            btl.host.series,
            unsafe { RawBuffer::new(base, len) },
            access,
        )
    };
    state::with(register).flatten().unwrap_or_default()
}

pub unsafe extern "C" fn deregister_mem(_: *mut Module, handle: *const Handle) -> c_int {
    // SAFETY: it is a handle that we gave.
    let index = unsafe { (*handle).head.index };
    state::with(|btl| btl.registrations.remove(&mut btl.link, index));
    abi::SUCCESS
}

macro_rules! transfer {
    ($name:ident, $kind:expr) => {
        pub unsafe extern "C" fn $name(
            _: *mut Module,
            endpoint: Endpoint,
            local: *mut c_void,
            remote: u64,
            local_handle: *mut c_void,
            remote_handle: *const c_void,
            mut len: usize,
            _flags: c_int,
            _order: c_int,
            callback: Option<RdmaCallback>,
            context: *mut c_void,
            data: *mut c_void,
        ) -> c_int {
            let (kind, peer) = ($kind, endpoint.peer());
            let operation = Operation { kind, peer, local, local_handle, callback, context, data };
            if remote_handle.is_null() {
                return abi::ERR_BAD_PARAM;
            }
            if std::ptr::eq(local_handle.cast(), &RECEIVE) {
                // SAFETY: only ob1's gets have that handle.
                match unsafe { ob1::room(data, remote_handle, (local, remote, len)) } {
                    // ob1 counts the rest as received, and reports the truncation.
                    Some(room) => len = room,
                    // It then asks for the message in fragments.
                    None => return abi::ERR_NOT_SUPPORTED,
                }
            }
            // SAFETY: Open MPI gives a peer's handle, and keeps the buffer until the callback.
            state::with(|btl| unsafe { transfer(btl, operation, remote, remote_handle, len) })
                .map_or(abi::ERR_UNREACH, |()| abi::SUCCESS)
        }
    };
}
transfer!(get, Kind::Get);
transfer!(put, Kind::Put);

/// # Safety
/// `handle` must be the peer's, and the operation's buffer must stay until its callback.
unsafe fn transfer(
    btl: &mut Btl,
    operation: Operation,
    remote: u64,
    handle: *const c_void,
    len: usize,
) {
    let Operation { kind, peer, local, .. } = operation;
    let index = btl.operations.insert(operation);
    // SAFETY: the caller's promise. The link checks the range against the key.
    let started = unsafe {
        let (head, key) = registration::read(handle, btl.host.series);
        let (offset, buffer) = (remote.wrapping_sub(head.base), RawBuffer::new(local, len));
        key.and_then(|key| match kind {
            Kind::Put => btl.link.put(peer, &key, offset, buffer, index as u64),
            _ => btl.link.get(peer, &key, offset, buffer, index as u64),
        })
    };
    if let Err(error) = started {
        btl.operations.end(index, Err(error));
        btl.queue_ended();
    }
}

pub unsafe extern "C" fn fetch_and_op(
    _: *mut Module,
    endpoint: Endpoint,
    local: *mut c_void,
    address: u64,
    local_handle: *mut c_void,
    remote_handle: *const c_void,
    code: c_int,
    operand: i64,
    flags: c_int,
    _order: c_int,
    callback: Option<RdmaCallback>,
    context: *mut c_void,
    data: *mut c_void,
) -> c_int {
    if remote_handle.is_null() {
        return abi::ERR_BAD_PARAM;
    }
    let len = if flags & abi::ATOMIC_FLAG_32BIT != 0 { 4 } else { 8 };
    let (kind, peer) = (Kind::Atomic(len), endpoint.peer());
    let operation = Operation { kind, peer, local, local_handle, callback, context, data };
    state::with(|btl| {
        // SAFETY: Open MPI gives a peer's handle.
        let registration = unsafe { registration::read(remote_handle, btl.host.series) }.0.index;
        let operation = btl.operations.insert(operation) as u64;
        let request = Request { operation, address, operand, registration, code, len: len as u64 };
        btl.send_atomic(peer, &request);
    })
    .map_or(abi::ERR_UNREACH, |()| abi::SUCCESS)
}
