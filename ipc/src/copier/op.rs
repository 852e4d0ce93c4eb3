//! What one copy is.

use nearwire_layout::{Block, Cursor, End, blocks};

use crate::{Buffer, Kind, Place};

/// The memory at one end of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Pageable host memory. The driver copies it before it returns, so a large copy blocks.
    Host(u64),
    /// Pinned host memory.
    Pinned(u64),
    /// Memory that the CPU must not touch: device, pool and VMM memory, and imports.
    Device(u64),
    /// Managed memory.
    Managed(u64),
    /// Pieces of which each may be any of those.
    Mixed(u64),
}

impl Side {
    /// The side for the byte at `offset` in a contiguous buffer.
    pub fn of(buffer: &Buffer, offset: u64) -> Side {
        Side::of_kind(buffer.kind, buffer.address.wrapping_add(offset))
    }

    pub(super) fn of_kind(kind: Kind, address: u64) -> Side {
        match kind {
            Kind::Host => Side::Host(address),
            Kind::Pinned => Side::Pinned(address),
            Kind::Managed => Side::Managed(address),
            Kind::Device | Kind::Pool | Kind::Vmm => Side::Device(address),
            Kind::Mixed => Side::Mixed(address),
        }
    }

    /// The lowest byte.
    pub fn address(mut self) -> u64 {
        *self.address_mut()
    }

    /// The same kind of memory at another address.
    #[must_use]
    pub fn at(mut self, address: u64) -> Side {
        *self.address_mut() = address;
        self
    }

    fn address_mut(&mut self) -> &mut u64 {
        let (Side::Host(at)
        | Side::Pinned(at)
        | Side::Device(at)
        | Side::Managed(at)
        | Side::Mixed(at)) = self;
        at
    }

    /// Whether the CPU may touch it.
    pub fn is_on_host(self) -> bool {
        matches!(self, Side::Host(_) | Side::Pinned(_))
    }
}

/// One end of a copy: its memory and its layout.
#[derive(Clone, Copy, Debug)]
pub struct Operand(pub Side, pub Cursor);

impl Operand {
    /// The bytes of a buffer from `offset` on.
    #[inline]
    pub fn of(buffer: &Buffer, offset: u64) -> Operand {
        let (address, cursor) = buffer.at(offset);
        Operand(Side::of_kind(buffer.kind, address), cursor)
    }

    /// Bytes in an import.
    #[inline]
    pub fn imported((address, cursor): End) -> Operand {
        Operand(Side::Device(address), cursor)
    }

    /// Where its bytes lie.
    #[inline]
    pub fn end(self) -> End {
        (self.0.address(), self.1)
    }
}

impl From<Side> for Operand {
    fn from(side: Side) -> Operand {
        Operand(side, Cursor::CONTIGUOUS)
    }
}

/// One copy.
#[derive(Clone, Copy, Debug)]
pub struct CopyOp {
    /// The destination.
    pub to: Side,
    /// The source.
    pub from: Side,
    /// The layouts of the two, in that order.
    pub cursors: [Cursor; 2],
    /// The length in bytes.
    pub len: u64,
    /// The context that does the work.
    pub place: Place,
    /// What [`Copier::poll`](crate::Copier::poll) returns for it.
    pub token: u64,
}

impl CopyOp {
    /// A copy to the first operand from the second.
    #[inline]
    pub fn new([to, from]: [Operand; 2], len: u64, place: Place, token: u64) -> CopyOp {
        CopyOp { to: to.0, from: from.0, cursors: [to.1, from.1], len, place, token }
    }

    /// The same with no layouts.
    pub fn contiguous(sides: [Side; 2], len: u64, place: Place, token: u64) -> CopyOp {
        CopyOp::new(sides.map(Operand::from), len, place, token)
    }

    /// Whether neither end has a layout.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.cursors.iter().all(Cursor::is_contiguous)
    }

    /// Its regular parts.
    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        let [to, from] = self.cursors;
        blocks([(self.to.address(), to), (self.from.address(), from)], self.len)
    }
}
