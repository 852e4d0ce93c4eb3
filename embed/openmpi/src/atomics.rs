//! Atomic operations on a peer's registered memory, which that peer carries out.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicI64};

use bytemuck::{Pod, Zeroable};

use crate::abi;
use crate::registration::Registrations;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Request {
    pub operation: u64,
    pub address: u64,
    pub operand: i64,
    pub registration: u32,
    pub code: c_int,
    pub len: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Answer {
    pub operation: u64,
    pub old: i64,
    pub status: i64,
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

/// Carries out a peer's request, if it is valid.
pub fn serve(request: &Request, registrations: &Registrations) -> Answer {
    let Request { operation, address, registration, len, .. } = *request;
    let is_valid = matches!(len, 4 | 8)
        && address.is_multiple_of(len)
        && registrations.is_writable(registration, address, len);
    // SAFETY: it lies in memory that Open MPI has registered for this.
    let old = is_valid.then(|| unsafe { carry_out(request) }).flatten();
    let status = if old.is_some() { abi::SUCCESS } else { abi::ERR_BAD_PARAM };
    Answer { operation, old: old.unwrap_or(0), status: status.into() }
}
