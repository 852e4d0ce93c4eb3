//! Registered memory: an exposure, and the handle that Open MPI copies to peers.

use std::ffi::c_void;

use bytemuck::{Pod, Zeroable};
use nearwire::RawBuffer;
use nearwire::link::{Access, Exposure, Key, Link};
use slab::Slab;

use crate::abi::{self};
use crate::library::Series;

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
    pub head: Head,
    key: [u8; KEY_ROOM],
}

struct Registration {
    handle: Handle,
    access: Access,
    exposure: Exposure,
}

/// For memory that no peer will reach, which needs no exposure.
pub static UNEXPOSED: Handle =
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
/// `handle` must be a copy of one that [`Registrations::add`] gave under this series.
pub unsafe fn read(handle: *const c_void, series: Series) -> (Head, nearwire::Result<Key>) {
    // SAFETY: the caller's promise.
    let bytes = unsafe { std::slice::from_raw_parts(handle.cast::<u8>(), handle_size(series)) };
    let (head, key) = bytes.split_at(size_of::<Head>());
    let head: Head = bytemuck::pod_read_unaligned(head);
    (head, Key::from_bytes(key.get(..head.key_len as usize).unwrap_or_default()))
}

#[derive(Default)]
pub struct Registrations(Slab<Box<Registration>>);

impl Registrations {
    pub fn add(
        &mut self,
        link: &mut Link,
        series: Series,
        buffer: RawBuffer,
        access: Access,
    ) -> Option<*const Handle> {
        let exposure = link.expose(buffer, access, 0).ok()?;
        let bytes = exposure.key().to_bytes();
        if size_of::<Head>() + bytes.len() > handle_size(series) {
            let _ = link.withdraw(exposure);
            return None;
        }
        let entry = self.0.vacant_entry();
        let (base, index) = (buffer.as_ptr() as u64, entry.key() as u32);
        let mut handle =
            Handle { head: Head { base, index, key_len: bytes.len() as u32 }, ..UNEXPOSED };
        handle.key[..bytes.len()].copy_from_slice(&bytes);
        Some(&entry.insert(Box::new(Registration { handle, access, exposure })).handle)
    }

    pub fn remove(&mut self, link: &mut Link, index: u32) {
        if let Some(registration) = self.0.try_remove(index as usize) {
            // Open MPI has seen its transfers end, so the event is not waited for.
            let _ = link.withdraw(registration.exposure);
        }
    }

    /// Whether peers may write these bytes of a registration.
    pub fn is_writable(&self, index: u32, address: u64, len: u64) -> bool {
        self.0.get(index as usize).is_some_and(|it| {
            let end = address.checked_sub(it.handle.head.base).and_then(|at| at.checked_add(len));
            it.access == Access::ReadWrite && end.is_some_and(|end| end <= it.exposure.key().len())
        })
    }
}
