//! Keeps Open MPI 5's TCP BTL away from our peers.
//!
//! ob1 offers each process to each BTL, and drops what the lower ones make of it. Before that, TCP
//! prints an error for every neighbour whose addresses it cannot pair with this rank's, as with any
//! IPv6 address. A site whose PML is UCX would see those only under nearwire.

use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::{self, AddProcs, Endpoint, Function, Module, Proc, Selected};
use crate::host::Host;
use crate::state;

/// TCP's own `add_procs`. It is set while Open MPI starts, on one thread, so `Relaxed` is enough.
static THEIRS: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());

/// Puts `add_others` in each of TCP's modules.
///
/// # Safety
/// Open MPI must have started all its BTLs, and be using them on no other thread.
pub unsafe fn screen(host: &Host) {
    // SAFETY: the list is a ring through its sentinel, and each other item is a `Selected`.
    unsafe {
        let sentinel = &raw const (*host.modules).sentinel;
        let mut item = (*sentinel).next;
        while item != sentinel {
            let Selected { component, module, .. } = *item.cast();
            if (*component).base.name.starts_with(b"tcp\0") {
                let theirs = std::mem::replace(&mut (*module).add_procs, add_others as Function);
                THEIRS.store(theirs.cast_mut(), Relaxed);
            }
            item = (*item).next;
        }
    }
}

/// Offers TCP the processes that we have not taken. We rank above it, so we have seen them first.
unsafe extern "C" fn add_others(
    module: *mut Module,
    count: usize,
    processes: *const *mut Proc,
    endpoints: *mut Endpoint,
    reachable: *mut c_void,
) -> c_int {
    let Ok(host) = crate::host::find() else { return abi::ERROR };
    // SAFETY: `screen` stored it before it put this function in its place.
    let theirs = unsafe { transmute::<*mut (), AddProcs>(THEIRS.load(Relaxed)) };
    for index in 0..count {
        // SAFETY: both arrays, and the bitmap if there is one, have `count` entries. Open MPI has
        // cleared the endpoints, and itself adds single processes with no bitmap.
        unsafe {
            let (process, endpoint) = (processes.add(index), endpoints.add(index));
            if state::with(|btl| btl.peers.has_taken(*process)) == Some(true) {
                continue;
            }
            match theirs(module, 1, process, endpoint, ptr::null_mut()) {
                abi::SUCCESS if (*endpoint).is_null() || reachable.is_null() => {}
                abi::SUCCESS => _ = (host.set_bit)(reachable, index as c_int),
                failure => return failure,
            }
        }
    }
    abi::SUCCESS
}
