//! Registered memory: an exposure, and the handle that Open MPI copies to peers.

use std::ffi::{c_int, c_void};

use bytemuck::{Pod, Zeroable};
use nearwire::RawBuffer;
use nearwire::link::{Access, Exposure, Key};

use crate::abi::{self, Endpoint, Module};
use crate::host::Series;
use crate::state::{self, Btl};

/// The start of a handle. The key follows it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Head {
    pub base: u64,
    /// The registration's place among its owner's.
    pub index: u32,
    key_len: u32,
}

const HOST_KEY: usize = 32;
const KEY_ROOM: usize = abi::REG_HANDLE_MAX_SIZE - size_of::<Head>();

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Handle {
    head: Head,
    key: [u8; KEY_ROOM],
}

pub struct Registration {
    handle: Handle,
    access: Access,
    exposure: Exposure,
}

/// For memory that no peer will reach, which needs no exposure.
static UNEXPOSED: Handle =
    Handle { head: Head { base: 0, index: u32::MAX, key_len: 0 }, key: [0; KEY_ROOM] };

/// The same for the buffer of one of ob1's receives. Its address tells ob1's gets from others.
pub static RECEIVE: Handle = Handle { head: Head { base: 1, ..UNEXPOSED.head }, ..UNEXPOSED };

/// Only 5.0 registers device memory, whose keys are longer.
pub fn handle_size(series: Series) -> usize {
    size_of::<Head>() + if series == Series::V5 { KEY_ROOM } else { HOST_KEY }
}

/// Reads a peer's handle, which may be unaligned.
///
/// # Safety
/// `handle` must be a copy of one that [`register_mem`] gave under this series.
pub unsafe fn read(handle: *const c_void, series: Series) -> (Head, nearwire::Result<Key>) {
    // SAFETY: the caller's promise.
    let bytes = unsafe { std::slice::from_raw_parts(handle.cast::<u8>(), handle_size(series)) };
    let (head, key) = bytes.split_at(size_of::<Head>());
    let head: Head = bytemuck::pod_read_unaligned(head);
    (head, Key::from_bytes(key.get(..head.key_len as usize).unwrap_or_default()))
}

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
        btl.register(unsafe { RawBuffer::new(base, len) }, access)
    };
    state::with(register).flatten().unwrap_or_default()
}

pub unsafe extern "C" fn deregister_mem(_: *mut Module, handle: *const Handle) -> c_int {
    // SAFETY: it is a handle that we gave.
    let index = unsafe { (*handle).head.index };
    state::with(|btl| {
        if let Some(registration) = btl.registrations.try_remove(index as usize) {
            // Open MPI has seen its transfers end, so the event is not waited for.
            let _ = btl.link.withdraw(registration.exposure);
        }
    });
    abi::SUCCESS
}

impl Btl {
    fn register(&mut self, buffer: RawBuffer, access: Access) -> Option<*const Handle> {
        let exposure = self.link.expose(buffer, access, 0).ok()?;
        let bytes = exposure.key().to_bytes();
        if size_of::<Head>() + bytes.len() > handle_size(self.host.series) {
            let _ = self.link.withdraw(exposure);
            return None;
        }
        let entry = self.registrations.vacant_entry();
        let (base, index) = (buffer.as_ptr() as u64, entry.key() as u32);
        let mut handle =
            Handle { head: Head { base, index, key_len: bytes.len() as u32 }, ..UNEXPOSED };
        handle.key[..bytes.len()].copy_from_slice(&bytes);
        Some(&entry.insert(Box::new(Registration { handle, access, exposure })).handle)
    }

    /// Whether peers may write these bytes of a registration.
    pub fn is_writable(&self, index: u32, address: u64, len: u64) -> bool {
        self.registrations.get(index as usize).is_some_and(|it| {
            let end = address.checked_sub(it.handle.head.base).and_then(|at| at.checked_add(len));
            it.access == Access::ReadWrite && end.is_some_and(|end| end <= it.exposure.key().len())
        })
    }
}
