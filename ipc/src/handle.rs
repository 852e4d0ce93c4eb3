//! What an exporter tells an importer, and its form on the wire.

use std::sync::Arc;

use crate::driver::{Opaque, Span};
use crate::error::Result;
use crate::{Error, GpuId};

/// VMM pieces are multiples of this, so their lengths travel in these units.
const PAGE: u64 = 4096;
/// The form's tag, the GPU and five numbers.
const HEADER_BYTES: usize = 1 + 16 + 5 * 8;

/// The key to a range of another process's GPU memory. Only an export or a decode makes one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handle {
    pub(crate) gpu: GpuId,
    pub(crate) allocation: u64,
    /// The allocation, or all the pieces, in the exporter's address space.
    pub(crate) extent: Span,
    pub(crate) offset: u64,
    pub(crate) len: u64,
    pub(crate) form: Form,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Legacy(Opaque),
    Pool { token: u64, data: Opaque },
    Pieces { reservation: Span, pieces: Arc<[Piece]> },
}

impl Form {
    pub fn needs_descriptors(&self) -> bool {
        !matches!(self, Form::Legacy(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub id: u64,
    pub len: u64,
}

impl Handle {
    /// The most that [`encode`](Handle::encode) writes.
    pub const MAX_BYTES: usize = 704;

    /// The length of the range in bytes.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The exporter's id for the allocation (for VMM, for the first piece).
    pub fn allocation(&self) -> u64 {
        self.allocation
    }

    /// The GPU that holds the memory.
    pub fn gpu(&self) -> GpuId {
        self.gpu
    }

    /// Whether the two open the same memory in the same way, whatever their ranges in it.
    #[inline]
    pub fn opens_same(&self, other: &Handle) -> bool {
        (self.allocation, self.extent, &self.form) == (other.allocation, other.extent, &other.form)
    }

    /// The exporter's addresses by which it may be released.
    pub(crate) fn reservation(&self) -> Span {
        match self.form {
            Form::Pieces { reservation, .. } => reservation,
            _ => self.extent,
        }
    }

    /// The handle to all that this one opens, unless it is that already.
    #[inline]
    pub fn widened(&self) -> Option<Handle> {
        (self.len != self.extent.len).then(|| Handle {
            offset: 0,
            len: self.extent.len,
            ..self.clone()
        })
    }

    /// The exporter's address of its range.
    #[inline]
    pub fn start(&self) -> u64 {
        self.extent.start + self.offset
    }

    /// Where a range of the exporter's addresses starts in this handle's, if it lies within that.
    #[inline]
    pub fn locate(&self, address: u64, len: u64) -> Option<u64> {
        let range = Span { start: self.start(), len: self.len };
        range.holds(address, len).then(|| address - range.start)
    }

    /// Writes the handle, and returns the number of bytes: 121 for a legacy handle.
    pub fn encode(&self, out: &mut [u8; Handle::MAX_BYTES]) -> usize {
        self.write(out).min(Handle::MAX_BYTES)
    }

    pub(crate) fn fits(&self) -> bool {
        self.write(&mut [0; Handle::MAX_BYTES]) <= Handle::MAX_BYTES
    }

    /// Writes what fits, and returns the bytes needed.
    fn write(&self, out: &mut [u8]) -> usize {
        let mut out = Writer { out, at: 0 };
        out.bytes(&[match self.form {
            Form::Legacy(_) => 1,
            Form::Pool { .. } => 2,
            Form::Pieces { .. } => 3,
        }]);
        out.bytes(&self.gpu.0);
        for number in [self.allocation, self.extent.start, self.extent.len, self.offset, self.len] {
            out.bytes(&number.to_le_bytes());
        }
        match &self.form {
            Form::Legacy(data) => out.bytes(data),
            Form::Pool { token, data } => {
                out.bytes(&token.to_le_bytes());
                out.bytes(data);
            }
            Form::Pieces { reservation, pieces } => {
                out.bytes(&reservation.start.to_le_bytes());
                out.bytes(&reservation.len.to_le_bytes());
                // Neighbours have close ids, so a piece usually takes three bytes.
                let mut previous = self.allocation;
                for piece in pieces.iter() {
                    let step = piece.id.wrapping_sub(previous) as i64;
                    out.varint(((step << 1) ^ (step >> 63)) as u64);
                    out.varint(piece.len / PAGE);
                    previous = piece.id;
                }
            }
        }
        out.at
    }

    /// Reads exactly the bytes that `encode` wrote. They may come from a corrupt peer.
    pub fn decode(bytes: &[u8]) -> Result<Handle> {
        (HEADER_BYTES..=Handle::MAX_BYTES)
            .contains(&bytes.len())
            .then(|| Reader(bytes).handle())
            .flatten()
            .ok_or_else(|| Error::new(format!("these {} bytes are not a GPU handle", bytes.len())))
    }
}

struct Writer<'a> {
    out: &'a mut [u8],
    at: usize,
}

impl Writer<'_> {
    fn bytes(&mut self, bytes: &[u8]) {
        if let Some(room) = self.out.get_mut(self.at..self.at + bytes.len()) {
            room.copy_from_slice(bytes);
        }
        self.at += bytes.len();
    }

    fn varint(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.bytes(&[number as u8 | 0x80]);
            number >>= 7;
        }
        self.bytes(&[number as u8]);
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn handle(&mut self) -> Option<Handle> {
        let [tag] = self.bytes()?;
        let gpu = GpuId(self.bytes()?);
        let allocation = self.number()?;
        let extent = Span { start: self.number()?, len: self.number()? };
        let (offset, len) = (self.number()?, self.number()?);
        let form = match tag {
            1 => Form::Legacy(self.bytes()?),
            2 => Form::Pool { token: self.number()?, data: self.bytes()? },
            3 => Form::Pieces {
                reservation: Span { start: self.number()?, len: self.number()? },
                pieces: self.pieces(allocation, extent.len)?,
            },
            _ => return None,
        };
        extent.start.checked_add(extent.len)?;
        (self.0.is_empty() && extent.len > 0 && offset.checked_add(len)? <= extent.len)
            .then_some(Handle { gpu, allocation, extent, offset, len, form })
    }

    fn pieces(&mut self, first: u64, mut left: u64) -> Option<Arc<[Piece]>> {
        let (mut pieces, mut id) = (Vec::new(), first);
        while left > 0 {
            let step = self.varint()?;
            id = id.wrapping_add((step >> 1) ^ (step & 1).wrapping_neg());
            let len = self.varint()?.checked_mul(PAGE).filter(|len| *len > 0)?;
            left = left.checked_sub(len)?;
            pieces.push(Piece { id, len });
        }
        (pieces.first()?.id == first).then(|| pieces.into())
    }

    fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*head)
    }

    fn number(&mut self) -> Option<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn varint(&mut self) -> Option<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let [byte] = self.bytes()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn over(pieces: Vec<Piece>) -> Handle {
        let len = pieces.iter().map(|piece| piece.len).sum();
        Handle {
            gpu: GpuId([7; 16]),
            allocation: pieces[0].id,
            extent: Span { start: 1 << 40, len },
            offset: 1,
            len: len - 1,
            form: Form::Pieces { reservation: Span { start: 1 << 40, len }, pieces: pieces.into() },
        }
    }

    #[test]
    fn two_hundred_neighbouring_pieces_fit() {
        let pieces = |count| (0..count).map(|id| Piece { id, len: 20 << 20 }).collect();
        assert!(over(pieces(200)).fits());
        assert!(!over(pieces(220)).fits());
    }

    proptest! {
        #[test]
        fn damage_gives_an_error_or_a_handle_within_its_bounds(
            pieces in prop::collection::vec((any::<u64>(), 1..1u64 << 24), 2..40),
            at: prop::sample::Index,
            byte: u8,
        ) {
            let pieces = pieces.iter().map(|&(id, pages)| Piece { id, len: pages * PAGE });
            let handle = over(pieces.collect());
            let mut bytes = [0; Handle::MAX_BYTES];
            let len = handle.encode(&mut bytes);
            prop_assert_eq!(Handle::decode(&bytes[..len]), Ok(handle));
            prop_assert!(Handle::decode(&bytes[..at.index(len)]).is_err());
            bytes[at.index(len)] = byte;
            if let Ok(damaged) = Handle::decode(&bytes[..len]) {
                prop_assert!(damaged.offset + damaged.len <= damaged.extent.len);
            }
        }
    }
}
