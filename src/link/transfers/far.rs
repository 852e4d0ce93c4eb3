//! The other side's buffer in a direct transfer.

use std::sync::Arc;

use nearwire_fallback::{Class, Rung};
use nearwire_ipc::{Buffer, Handle, Import, Operand};
use nearwire_layout::{Cursor, End, Layout};

use crate::link::key::{Key, Segment};

/// How it is reached.
#[derive(Debug)]
pub enum Reach {
    /// We do not copy.
    None,
    /// In this process, or mapped into it.
    Local(Buffer),
    /// A GPU driver's, in this process. It may be looked up only under a claim.
    Unclassified,
    /// In this segment of the peer's shared heap.
    Heap(u8),
    /// In the peer's host memory.
    Kernel,
    /// In the range that a handle names.
    Handle(Arc<Handle>),
}

impl Reach {
    pub fn heap(segment: Segment) -> Option<Self> {
        segment.index().map(Self::Heap)
    }
}

#[derive(Debug)]
pub struct Far {
    pub reach: Reach,
    /// Where its owner has the transfer's first byte.
    pub end: End,
    /// What the cursor borrows.
    _layout: Option<Layout>,
}

impl Far {
    /// The initiator's buffer, for the owner.
    #[allow(unsafe_code, reason = "keeps a layout beside its cursor")]
    pub fn new(reach: Reach, address: u64, layout: Option<Layout>) -> Self {
        // SAFETY: the transfer keeps this until its copies have ended.
        let cursor = layout.as_ref().map_or(Cursor::CONTIGUOUS, |it| unsafe { Cursor::new(it) });
        Self { reach, end: (address, cursor), _layout: layout }
    }

    /// The `len` bytes at `offset` of an exposure, for an initiator that copies on this rung, if any.
    #[inline]
    pub fn of(key: &Key, (offset, len): (u64, u64), rung: Option<Rung>) -> Self {
        let end = key.cursor().after(key.fixed.address, offset);
        let reach = match (rung, &key.handle) {
            (None, _) => Reach::None,
            (Some(Rung::KernelCopy), _) => Reach::Kernel,
            (Some(Rung::SharedHeap), _) => Reach::heap(key.fixed.segment).unwrap_or(Reach::None),
            (Some(Rung::GpuIpc), Some(handle)) => Reach::Handle(Arc::clone(handle)),
            _ if key.end().class == Class::Host => Reach::Local(Buffer::host_at(end, len)),
            _ => Reach::Unclassified,
        };
        Self { reach, end, _layout: key.layout.clone() }
    }
}

/// Where an import has the bytes `offset` past an end, which lies within its handle.
#[inline]
pub fn imported(import: &Import, handle: &Handle, (address, cursor): End, offset: u64) -> Operand {
    Operand::imported(cursor.after(import.address() + (address - handle.start()), offset))
}
