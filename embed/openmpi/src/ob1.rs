//! How much of one of ob1's gets its receive has room for.
//!
//! ob1 asks for the whole message, however short the buffer, and tells a BTL nothing else. But the
//! peer's handle that it passes is the last field of its own record of the get, which leads to the
//! receive. No installed header has these layouts, so each is checked where it is read.

use std::ffi::{CStr, c_void};

use crate::abi::{self, Class};

/// The fields of `mca_pml_ob1_rdma_frag_t` that come before the peer's handle.
#[repr(C)]
struct Get {
    receive: *const c_void,
    _retries_and_callback: [usize; 2],
    offset: usize,
    local: *mut c_void,
    _local_handle: usize,
    remote: u64,
}

/// The last field of `mca_pml_base_recv_request_t`, and the first that ob1 adds to it.
#[repr(C)]
struct Receive {
    sent: usize,
    _sender_lock_and_received: [usize; 3],
    room: usize,
}

/// # Safety
/// `object` must be an `opal_object_t`.
unsafe fn class_of<'a>(object: *const c_void, name: &CStr) -> Option<&'a Class> {
    // SAFETY: an object starts with its class, which has a name and lasts as long as its code.
    unsafe { Some(&**object.cast::<*const Class>()).filter(|it| CStr::from_ptr(it.name) == name) }
}

/// How many of the `len` bytes fit at `local`, or `None` if this ob1 is not as we know it.
///
/// # Safety
/// These must be the arguments of a get of ob1's, with `record` as its callback's data.
pub unsafe fn room(
    record: *const c_void,
    handle: *const c_void,
    (local, remote, len): (*mut c_void, u64, usize),
) -> Option<usize> {
    // SAFETY: the record is an object, and the fields are read only if they lie in it.
    let get = unsafe {
        let size = class_of(record, c"mca_pml_ob1_rdma_frag_t")?.size;
        let start = size.checked_sub(size_of::<Get>() + abi::REG_HANDLE_MAX_SIZE)?;
        let get = record.byte_add(start).cast::<Get>();
        (get.add(1).cast() == handle).then(|| get.read())?
    };
    if (get.local, get.remote) != (local, remote) {
        return None;
    }
    // SAFETY: the fields after it are as we know them, so this is the receive, which is an object.
    // Ours are read only if they lie in it, and ob1 changes neither while the get is pending.
    let (sent, room) = unsafe {
        let class = class_of(get.receive, c"mca_pml_ob1_recv_request_t")?;
        let start = class.parent.as_ref()?.size.checked_sub(size_of::<usize>())?;
        let receive = get.receive.byte_add(start).cast::<Receive>();
        (start + size_of::<Receive>() <= class.size).then(|| ((*receive).sent, (*receive).room))?
    };
    (get.offset.checked_add(len)? <= sent).then(|| len.min(room.saturating_sub(get.offset)))
}
