//! The form in which a layout travels to a peer, which knows where its lowest byte is.
//!
//! It is a count of pairs, with its top bit set for a list, and then pairs of 64-bit numbers. A
//! grid has its item and a zero, then each count and stride. A list has each offset and length.

use arrayvec::ArrayVec;

use crate::{Axis, Form, Layout, Shape};

const LIST: u8 = 0x80;
const PAIR: usize = 16;

impl Shape {
    /// Whether a peer can be told it. Only this process can address a longer list.
    #[inline]
    pub fn travels(&self) -> bool {
        !matches!(&self.form, Form::Pieces(list) if list.len() > Layout::MAX_TRAVELLING_PIECES)
    }

    /// Its bytes for a peer.
    ///
    /// # Panics
    /// If it does not [travel](Self::travels).
    pub fn encode(&self) -> ArrayVec<u8, { Layout::MAX_BYTES }> {
        let mut out = ArrayVec::new();
        let mut put = |bytes: &[u8]| out.try_extend_from_slice(bytes).expect("it travels");
        let pair =
            |first: u64, second: u64| (u128::from(second) << 64 | u128::from(first)).to_le_bytes();
        match &self.form {
            Form::Strided { item, axes, .. } => {
                put(&[1 + axes.len() as u8]);
                put(&pair(*item, 0));
                axes.iter().for_each(|axis| put(&pair(axis.count, axis.stride as u64)));
            }
            Form::Pieces(pieces) => {
                put(&[LIST | pieces.len() as u8]);
                let mut start = 0;
                for piece in pieces {
                    let len = piece.end - std::mem::replace(&mut start, piece.end);
                    put(&pair(piece.limit - len, len));
                }
            }
        }
        out
    }
}

impl Layout {
    #[doc(hidden)]
    pub const MAX_TRAVELLING_PIECES: usize = 16;
    #[doc(hidden)]
    pub const MAX_BYTES: usize = 1 + PAIR * Self::MAX_TRAVELLING_PIECES;

    /// Reads what [`Shape::encode`] wrote, and gives the bytes after it. They may come from a
    /// corrupt peer. The layout is never contiguous.
    #[doc(hidden)]
    pub fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (&head, rest) = bytes.split_first()?;
        let (pairs, rest) = rest.split_at_checked(PAIR * usize::from(head & !LIST))?;
        let pairs = pairs.as_chunks().0.iter().map(|pair| u128::from_le_bytes(*pair));
        let mut pairs = pairs.map(|pair| (pair as u64, (pair >> 64) as u64));
        let layout = if head & LIST == 0 {
            let (item, _) = pairs.next().filter(|it| it.0 != 0)?;
            let mut axes = ArrayVec::new();
            for (count, stride) in pairs {
                axes.try_push(Axis { count, stride: stride as i64 }).ok().filter(|()| count > 1)?;
            }
            Self::grid(0, item, axes)?
        } else {
            let list = Self::pieces(pairs.map(|(offset, len)| (offset as isize, len as usize)));
            // Offsets count from the lowest byte.
            list.ok().filter(|it| it.0.low == 0)?
        };
        (!layout.is_contiguous() && layout.0.travels()).then_some((layout, rest))
    }
}
