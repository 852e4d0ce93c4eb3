//! A block's share of a reduction, whose other terms have arrived in the rank's cells.

use super::Block;
use super::element::{Number, Op, Vector, Visitor, reduce, visit};
use super::plan::{Fold, Header, Message};

/// One vector of each term.
struct Terms<'a, B> {
    block: &'a mut B,
    first: u64,
    cell_bytes: u64,
    count: u32,
    /// The term that is not in its cell, and where it is.
    own: (u32, u64),
}

impl<B: Block> Visitor for Terms<'_, B> {
    type Output = Vector;

    #[inline(always)]
    fn visit<N: Number, const LANES: usize, const OP: usize>(self) -> Vector {
        let (op, Self { block, first, cell_bytes, count, own }) = (const { Op::ALL[OP] }, self);
        let place = |term| if term == own.0 { own.1 } else { first + u64::from(term) * cell_bytes };
        if LANES <= 4 || LANES == 8 && matches!(op, Op::Sum | Op::Average) {
            return reduce::<N, LANES, 1>(op, count, |term| [block.load_vector(place(term))])[0];
        }
        // The rarer ones go a quarter at a time, since the driver compiles all this at each start.
        let (mut result, mut shift) = (0_u128, 0);
        while shift < 128 {
            let load = |term| {
                let [low, high] = block.load_vector(place(term));
                [[if shift < 64 { low >> shift } else { high >> (shift - 64) }, 0]]
            };
            result = result >> 32 | u128::from(reduce::<N, LANES, 1>(op, count, load)[0][0]) << 96;
            shift = block.opaque(shift + 32);
        }
        [result as u64, (result >> 64) as u64]
    }
}

#[inline(always)]
pub(super) fn fold(block: &mut impl Block) {
    let at = Fold::at(Header::words(block, 0) as u32);
    let (source, target) = (at + Fold::WORDS, at + Fold::WORDS + Message::WORDS);
    let offset = u64::from(block.block().0) * Message::share(block, target);
    let len = Message::len(block, target).saturating_sub(offset).min(Message::share(block, target))
        as u32;
    let (first, cell_bytes) = (Fold::cells(block, at) + offset, Fold::cell_bytes(block, at));
    let (count, own) = (Fold::terms(block, at) as u32, Fold::own(block, at) as u32);
    // The cell after the terms' has what cannot be loaded or stored in vectors where it lies.
    let spare = first + u64::from(count) * cell_bytes;
    let is_direct = |block: &_, message| {
        Message::rows(block, message) == 0
            && (Message::address(block, message) | u64::from(len)) % 16 == 0
    };
    let place = |block: &_, message| {
        if is_direct(block, message) { Message::address(block, message) + offset } else { spare }
    };
    // A loop, so that the copy is compiled once.
    let mut message = source;
    loop {
        block.sync();
        if !is_direct(block, message) && (message == target || own < count) {
            Message::copy(block, message, message == source, spare, offset, len);
        }
        if message == target {
            return;
        }
        block.sync();
        let (mut done, step) = (16 * block.thread().0, 16 * block.thread().1);
        let (from, to) = (place(block, source), place(block, target));
        while done < len {
            let (op, element, skip) =
                (Fold::op(block, at), Fold::element(block, at), u64::from(done));
            let terms =
                Terms { block, first: first + skip, cell_bytes, count, own: (own, from + skip) };
            let result = visit(op, element, terms).unwrap_or_default();
            block.store_vector(to + skip, result);
            done += step;
        }
        message = block.opaque(target);
    }
}
