//! What a peer needs to reach an exposed buffer.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use nearwire_fallback::{Class, End};
use nearwire_ipc::{Buffer, Handle, Kind};
use nearwire_shm::linux::heap;

use crate::{Error, Result};

const CLASSES: [Class; 4] = [Class::Host, Class::Pinned, Class::Managed, Class::Device];

/// The segment of its process's shared heap that a buffer lies in, if any.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Segment(u8);

impl Segment {
    #[inline]
    pub fn of(buffer: &Buffer) -> Self {
        Self(heap::segment_of(buffer.address(), buffer.len()).map_or(0, |index| index + 1))
    }

    #[inline]
    pub fn index(self) -> Option<u8> {
        self.0.checked_sub(1)
    }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Fixed {
    /// Starts at a random number in each link, so another link's key is never taken for ours.
    pub generation: u64,
    pub address: u64,
    pub len: u64,
    pub exposure: u32,
    pub class: u8,
    pub segment: Segment,
    pub flags: u16,
}

/// Names an exposed buffer to the peers of its owner.
#[derive(Clone, Debug)]
pub struct Key {
    pub(super) fixed: Fixed,
    pub(super) handle: Option<Arc<Handle>>,
    /// Where the buffer starts in the handle's range. It is zero in a key that is sent.
    pub(super) within: u64,
}

pub(super) fn class_of(kind: Kind) -> Class {
    match kind {
        Kind::Host => Class::Host,
        Kind::Pinned => Class::Pinned,
        Kind::Managed => Class::Managed,
        _ => Class::Device,
    }
}

impl Key {
    /// No key has more bytes. That of a host buffer has 32, and that of a `cudaMalloc` buffer
    /// fewer than 200; only a range over many VMM pieces needs more.
    pub const MAX_BYTES: usize = 1024;

    pub(crate) const HOST_BYTES: usize = size_of::<Fixed>();

    pub(super) const WRITABLE: u16 = 1;
    /// The owner's earlier work on the buffer had not finished when it was exposed.
    pub(super) const WAITING: u16 = 2;
    /// The driver would not export it, although its kind allows that.
    pub(super) const REFUSED: u16 = 4;
    /// In an announcement: the last handle serves again.
    pub(super) const AS_BEFORE: u16 = 8;

    /// The length of the exposed buffer.
    pub fn len(&self) -> u64 {
        self.fixed.len
    }

    /// Whether that length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The form that is sent to a peer.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.with_bytes(<[u8]>::to_vec)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    #[inline]
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let parse = || {
            let (fixed, rest) = bytes.split_at_checked(size_of::<Fixed>())?;
            let fixed: Fixed = pod_read_unaligned(fixed);
            let class = *CLASSES.get(usize::from(fixed.class))?;
            fixed.address.checked_add(fixed.len)?;
            let fits = |handle: &Handle| handle.len() == fixed.len && class == Class::Device;
            let handle = match rest {
                [] => None,
                _ => Some(Arc::new(Handle::decode(rest).ok().filter(fits)?)),
            };
            Some(Self { fixed, handle, within: 0 })
        };
        parse().ok_or_else(|| Error::invalid("these bytes are not the key of an exposed buffer"))
    }

    #[inline]
    pub(crate) fn with_bytes<T>(&self, use_them: impl FnOnce(&[u8]) -> T) -> T {
        const FIXED: usize = size_of::<Fixed>();
        let Some(handle) = &self.handle else { return use_them(bytes_of(&self.fixed)) };
        let mut bytes = [0; FIXED + Handle::MAX_BYTES];
        bytes[..FIXED].copy_from_slice(bytes_of(&self.fixed));
        let len = bytes.last_chunk_mut().map_or(0, |rest| handle.encode(rest));
        use_them(&bytes[..FIXED + len])
    }

    /// Completes a key that came without its handle. `None` if that does not hold the buffer.
    #[inline]
    pub(super) fn take_handle(&mut self, handle: &Arc<Handle>) -> Option<()> {
        let within = handle.locate(self.fixed.address, self.fixed.len);
        self.within = within.filter(|_| self.end().class == Class::Device)?;
        self.handle = Some(Arc::clone(handle));
        Some(())
    }

    pub(super) fn class_code(class: Class) -> u8 {
        CLASSES.iter().position(|it| *it == class).unwrap_or(0) as u8
    }

    pub(super) fn has(&self, flag: u16) -> bool {
        self.fixed.flags & flag != 0
    }

    pub(super) fn end(&self) -> End {
        End {
            class: CLASSES[usize::from(self.fixed.class)],
            exportable: self.handle.is_some(),
            in_heap: self.fixed.segment.index().is_some(),
        }
    }
}
