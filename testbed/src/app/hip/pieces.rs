//! Memory that an application maps piece by piece, which works from ROCm 6.

use nearwire_ipc::driver::Span;
use nearwire_ipc::hip::layout::Location;
use nearwire_ipc::symbols::{functions, output};

use crate::Result;

/// `hipMemAllocationProp`.
#[repr(C)]
pub(crate) struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
    rest: [u64; 2],
}

/// `hipMemAccessDesc`.
#[repr(C)]
pub(crate) struct Access {
    location: Location,
    flags: u32,
}

functions! {
    /// HIP's virtual memory management.
    Pieces {
        safe hipMemAddressReserve(start: &mut u64, len: u64, alignment: u64, hint: u64, flags: u64);
        safe hipMemAddressFree(start: u64, len: u64);
        safe hipMemCreate(piece: &mut u64, len: u64, properties: &Properties, flags: u64);
        safe hipMemRelease(piece: u64);
        safe hipMemMap(address: u64, len: u64, offset: u64, piece: u64, flags: u64);
        safe hipMemUnmap(address: u64, len: u64);
        raw hipMemSetAccess(address: u64, len: u64, access: &Access, count: u64);
    }
}

impl Pieces {
    /// Maps enough pieces for `len` bytes, one after another.
    pub fn map(&self, ordinal: u32, len: u64, piece: u64) -> Result<Span> {
        const PINNED: u32 = 1;
        const READ_WRITE: u32 = 3;
        let (location, len) = (Location::device(ordinal), len.next_multiple_of(piece));
        let properties = Properties { kind: PINNED, handle_types: 0, location, rest: [0; 2] };
        let start = output(|start| self.hipMemAddressReserve(start, len, 0, 0, 0))?;
        for address in (start..start + len).step_by(piece as usize) {
            let handle = output(|handle| self.hipMemCreate(handle, piece, &properties, 0))?;
            // The mapping keeps the piece.
            self.hipMemMap(address, piece, 0, handle, 0).and(self.hipMemRelease(handle))?;
        }
        // SAFETY: the list has one entry.
        unsafe { self.hipMemSetAccess(start, len, &Access { location, flags: READ_WRITE }, 1) }?;
        Ok(Span { start, len })
    }

    pub fn unmap(&self, span: Span) -> Result<()> {
        self.hipMemUnmap(span.start, span.len)?;
        Ok(self.hipMemAddressFree(span.start, span.len)?)
    }
}
