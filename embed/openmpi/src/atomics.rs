//! Atomic operations on a peer's registered memory, which that peer carries out.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicI64};

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};
use nearwire::Error;

use crate::abi::{self, Endpoint, Module, RdmaCallback};
use crate::progress::Upcall;
use crate::rdma::{Kind, Operation};
use crate::registration;
use crate::send::label;
use crate::state::{self, Btl};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Request {
    operation: u64,
    address: u64,
    operand: i64,
    registration: u32,
    code: c_int,
    len: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Answer {
    operation: u64,
    old: i64,
    status: i64,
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
        btl.post(peer, label::ATOMIC, bytes_of(&request));
    })
    .map_or(abi::ERR_UNREACH, |()| abi::SUCCESS)
}

/// The value that replaces `old`, or `None` for an unknown operation.
fn apply(code: c_int, old: i64, operand: i64) -> Option<i64> {
    Some(match code {
        abi::ATOMIC_ADD => old.wrapping_add(operand),
        abi::ATOMIC_AND => old & operand,
        abi::ATOMIC_OR => old | operand,
        abi::ATOMIC_XOR => old ^ operand,
        abi::ATOMIC_LAND => (old != 0 && operand != 0).into(),
        abi::ATOMIC_LOR => (old != 0 || operand != 0).into(),
        abi::ATOMIC_LXOR => ((old != 0) != (operand != 0)).into(),
        abi::ATOMIC_SWAP => operand,
        abi::ATOMIC_MIN => old.min(operand),
        abi::ATOMIC_MAX => old.max(operand),
        _ => return None,
    })
}

/// Returns the old value. `SeqCst`, because Open MPI builds locks from these.
///
/// # Safety
/// The request's bytes must be writable, and aligned to their length.
unsafe fn carry_out(request: &Request) -> Option<i64> {
    let Request { address, code, operand, .. } = *request;
    if request.len == 8 {
        // SAFETY: the caller's promise.
        let word = unsafe { AtomicI64::from_ptr(address as *mut i64) };
        return word.fetch_update(SeqCst, SeqCst, |old| apply(code, old, operand)).ok();
    }
    // SAFETY: the caller's promise.
    let word = unsafe { AtomicI32::from_ptr(address as *mut i32) };
    let operand = i64::from(operand as i32);
    let change = |old: i32| apply(code, old.into(), operand).map(|new| new as i32);
    word.fetch_update(SeqCst, SeqCst, change).ok().map(i64::from)
}

impl Btl {
    /// The current record, if it has the length of a `T`.
    fn record<T: Pod>(&self) -> Option<T> {
        let (payload, mut value) = (self.link.payload(), T::zeroed());
        (payload.len() == size_of::<T>()).then(|| {
            payload.read(0, bytes_of_mut(&mut value));
            value
        })
    }

    pub fn on_atomic(&mut self, peer: usize) {
        let Some(request) = self.record::<Request>() else { return };
        let Request { operation, address, registration, len, .. } = request;
        let is_valid = matches!(len, 4 | 8)
            && address.is_multiple_of(len)
            && self.is_writable(registration, address, len);
        // SAFETY: it lies in memory that Open MPI has registered for this.
        let old = is_valid.then(|| unsafe { carry_out(&request) }).flatten();
        let status = if old.is_some() { abi::SUCCESS } else { abi::ERR_BAD_PARAM };
        let answer = Answer { operation, old: old.unwrap_or(0), status: status.into() };
        self.post(peer, label::ATOMIC_ANSWER, bytes_of(&answer));
    }

    pub fn on_atomic_answer(&mut self) {
        let Some(Answer { operation, old, status }) = self.record() else { return };
        let (index, status) = (operation as usize, status as c_int);
        let Some(&Operation { kind: Kind::Atomic(len), local, peer, .. }) =
            self.operations.get(index)
        else {
            return;
        };
        // SAFETY: Open MPI keeps the place for the result until the callback.
        unsafe {
            match len {
                4 => local.cast::<i32>().write_unaligned(old as i32),
                _ => local.cast::<i64>().write_unaligned(old),
            }
        }
        if status != abi::SUCCESS {
            let why = "its address is not aligned, or lies outside the window";
            self.queue_failure(peer, "could not finish an atomic operation on", &why, false);
        }
        let operation = self.operations.remove(index);
        self.upcalls.push_back(Upcall::Finished { operation, status });
    }

    /// Ends the operations that a lost peer will never answer.
    pub fn fail_atomics(&mut self, peer: usize, error: &Error) {
        let waits = |it: &Operation| it.peer == peer && matches!(it.kind, Kind::Atomic(_));
        let waiting = self.operations.iter().filter(|(_, it)| waits(it)).map(|(index, _)| index);
        for index in waiting.collect::<Vec<_>>() {
            self.finish(index, &Err(error.clone()));
        }
    }
}
