//! What a peer needs to reach an exposed buffer.
#![allow(unsafe_code, reason = "lends out its layout")]

use std::sync::Arc;

use arrayvec::ArrayVec;
use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use nearwire_fallback::{Class, End};
use nearwire_ipc::{Buffer, Handle, Kind};
use nearwire_layout::{Cursor, Layout, coincide, intersect};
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
        Self(heap::segment_of(buffer.address(), buffer.span()).map_or(0, |index| index + 1))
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
    /// That of its lowest byte.
    pub address: u64,
    pub len: u64,
    pub exposure: u32,
    pub class: u8,
    pub segment: Segment,
    pub flags: u8,
    /// The mean length of its runs, as a power of two. It counts only if there is a layout.
    pub run_bits: u8,
}

/// Names an exposed buffer to the peers of its owner.
#[derive(Clone, Debug)]
pub struct Key {
    pub(super) fixed: Fixed,
    pub(super) handle: Option<Arc<Handle>>,
    pub(super) layout: Option<Layout>,
}

pub(super) fn class_of(kind: Kind) -> Class {
    match kind {
        Kind::Host => Class::Host,
        Kind::Pinned => Class::Pinned,
        Kind::Managed => Class::Managed,
        _ => Class::Device,
    }
}

/// What the ladder needs to know of a buffer of ours.
#[inline]
pub(super) fn end_of(buffer: &Buffer) -> End {
    End {
        class: class_of(buffer.kind()),
        exportable: buffer.is_exportable(),
        in_heap: Segment::of(buffer).index().is_some(),
        run_len: buffer.cursor().run_len(),
        addressable: buffer.cursor().shape().is_none_or(|shape| shape.travels()),
    }
}

/// A layout and then a handle, of which a record has either, both or none.
pub(super) fn encode_reach(
    start: &[u8],
    cursor: Cursor,
    handle: Option<&Handle>,
) -> ArrayVec<u8, { Key::MAX_BYTES }> {
    let mut bytes = ArrayVec::new();
    let mut put = |more: &[u8]| bytes.try_extend_from_slice(more).expect("each has a limit");
    put(start);
    cursor.shape().inspect(|shape| put(&shape.encode()));
    if let Some(handle) = handle {
        let mut space = [0; Handle::MAX_BYTES];
        let len = handle.encode(&mut space);
        put(&space[..len]);
    }
    bytes
}

/// Reads those for `len` bytes at `address`, and checks that they fit together.
#[inline]
pub(super) fn decode_reach(
    bytes: &[u8],
    has_layout: bool,
    (address, len): (u64, u64),
) -> Option<(Option<Layout>, Option<Arc<Handle>>)> {
    let (layout, rest) = match has_layout {
        true => Layout::decode(bytes)
            .filter(|it| it.0.len() as u64 >= len)
            .map(|it| (Some(it.0), it.1))?,
        false => (None, bytes),
    };
    let span = layout.as_ref().map_or(len, |it| it.bounds().len() as u64);
    address.checked_add(span)?;
    let fits = |handle: &Handle| handle.len() == span && handle.locate(address, span).is_some();
    let handle = match rest {
        [] => None,
        _ => Some(Arc::new(Handle::decode(rest).ok().filter(fits)?)),
    };
    Some((layout, handle))
}

const _: () = assert!(Key::HOST_BYTES + Layout::MAX_BYTES + Handle::MAX_BYTES <= Key::MAX_BYTES);

impl Key {
    /// No key has more bytes. That of a contiguous host buffer has 32, and that of a `cudaMalloc`
    /// buffer fewer than 200; only a layout, or a range over many VMM pieces, needs more.
    pub const MAX_BYTES: usize = 1024;

    pub(crate) const HOST_BYTES: usize = size_of::<Fixed>();

    pub(super) const WRITABLE: u8 = 1;
    /// The owner's earlier work on the buffer had not finished when it was exposed.
    pub(super) const WAITING: u8 = 2;
    /// The driver would not export it, although its kind allows that.
    pub(super) const REFUSED: u8 = 4;
    /// In an announcement: the last handle serves again.
    pub(super) const AS_BEFORE: u8 = 8;
    pub(super) const HAS_LAYOUT: u8 = 16;
    /// It has a layout that does not travel, so only its owner can copy.
    pub(super) const UNADDRESSABLE: u8 = 32;

    /// The length of the exposed buffer. With a layout this, and every offset, counts only its bytes.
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
            let has_layout = fixed.flags & Self::HAS_LAYOUT != 0;
            let (layout, handle) = decode_reach(rest, has_layout, (fixed.address, fixed.len))?;
            (handle.is_none() || class == Class::Device).then_some(Self { fixed, handle, layout })
        };
        parse().ok_or_else(|| Error::invalid("these bytes are not the key of an exposed buffer"))
    }

    #[inline]
    pub(crate) fn with_bytes<T>(&self, use_them: impl FnOnce(&[u8]) -> T) -> T {
        match (&self.handle, &self.layout) {
            (None, None) => use_them(bytes_of(&self.fixed)),
            (handle, _) => {
                use_them(&encode_reach(bytes_of(&self.fixed), self.cursor(), handle.as_deref()))
            }
        }
    }

    /// Its layout, for use while this key or a clone of it lives.
    #[inline]
    pub(super) fn cursor(&self) -> Cursor {
        // SAFETY: as callers ensure.
        self.layout.as_ref().map_or(Cursor::CONTIGUOUS, |it| unsafe { Cursor::new(it) })
    }

    /// Whether a get into a buffer of its owner's process could overwrite bytes that it has yet to
    /// read. False for a layout that does not travel, of which nothing is known.
    pub(crate) fn is_overwritten_by(&self, target: &Buffer) -> bool {
        let ends = [(self.fixed.address, self.cursor()), target.at(0)];
        let is_memmove = ends.iter().all(|end| end.1.is_contiguous())
            && self.end().class.is_host()
            && class_of(target.kind()).is_host();
        !is_memmove
            && !self.has(Self::UNADDRESSABLE)
            && intersect([(ends[0], self.len()), (ends[1], target.len())])
            && !coincide(ends, target.len())
    }

    /// Completes a key that came without its handle. `None` if that does not hold the buffer.
    #[inline]
    pub(super) fn take_handle(&mut self, handle: &Arc<Handle>) -> Option<()> {
        let span = self.cursor().span(self.fixed.len);
        handle.locate(self.fixed.address, span).filter(|_| self.end().class == Class::Device)?;
        self.handle = Some(Arc::clone(handle));
        Some(())
    }

    pub(super) fn class_code(class: Class) -> u8 {
        CLASSES.iter().position(|it| *it == class).unwrap_or(0) as u8
    }

    pub(super) fn has(&self, flag: u8) -> bool {
        self.fixed.flags & flag != 0
    }

    pub(super) fn end(&self) -> End {
        End {
            class: CLASSES[usize::from(self.fixed.class)],
            exportable: self.handle.is_some(),
            in_heap: self.fixed.segment.index().is_some(),
            run_len: match self.has(Self::HAS_LAYOUT | Self::UNADDRESSABLE) {
                true => 1 << (self.fixed.run_bits % 64),
                false => u64::MAX,
            },
            addressable: !self.has(Self::UNADDRESSABLE),
        }
    }
}
