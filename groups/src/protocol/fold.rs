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
    /// The term that is not in its cell.
    own: (u32, Vector),
}

impl<B: Block> Terms<'_, B> {
    #[inline(always)]
    fn load(&mut self, term: u32) -> Vector {
        match term == self.own.0 {
            true => self.own.1,
            false => self.block.load_vector(self.first + u64::from(term) * self.cell_bytes, 16),
        }
    }
}

impl<B: Block> Visitor for Terms<'_, B> {
    type Output = Vector;

    #[inline(always)]
    fn visit<N: Number, const LANES: usize, const OP: usize>(mut self) -> Vector {
        let (op, count) = (const { Op::ALL[OP] }, self.count);
        if LANES <= 4 || LANES == 8 && matches!(op, Op::Sum | Op::Average) {
            return reduce::<N, LANES, 1>(op, count, |term| [self.load(term)])[0];
        }
        // The rarer ones go a quarter at a time, since the driver has to compile all this.
        let (mut result, mut shift) = (0_u128, 0);
        while shift < 128 {
            let load = |term| {
                let [low, high] = self.load(term);
                [[u64::from(((if shift < 64 { low } else { high }) >> (shift % 64)) as u32), 0]]
            };
            let quarter = reduce::<N, LANES, 1>(op, count, load)[0][0] as u32;
            result = result >> 32 | u128::from(quarter) << 96;
            shift = self.block.opaque(shift + 32);
        }
        [result as u64, (result >> 64) as u64]
    }
}

#[inline(always)]
pub(super) fn fold(block: &mut impl Block) {
    let at = Fold::at(Header::words(block, 0) as u32);
    let (source, target) = (at + Fold::WORDS, at + Fold::WORDS + Message::WORDS);
    let share = Message::share(block, target);
    let offset = u64::from(block.block().0) * share;
    let len = Message::len(block, target).saturating_sub(offset).min(share) as u32;
    let (first, cell_bytes) = (Fold::cells(block, at) + offset, Fold::cell_bytes(block, at));
    let (count, own) = (Fold::terms(block, at) as u32, Fold::own(block, at) as u32);
    // The cell after the terms' has what cannot be loaded or stored in vectors where it lies.
    let spare = first + u64::from(count) * cell_bytes;
    let place = |block: &_, message| {
        let address = Message::address(block, message) + offset;
        if Message::rows(block, message) == 0 && address.is_multiple_of(16) {
            address
        } else {
            spare
        }
    };
    let (from, to) = (place(block, source), place(block, target));
    // A loop, so that the copy is compiled once.
    let mut message = source;
    loop {
        if if message == source { from == spare && own < count } else { to == spare } {
            block.sync();
            Message::copy(block, message, message == source, spare, offset, len);
        }
        if message == target {
            return;
        }
        block.sync();
        let (mut done, step) = (16 * block.thread().0, 16 * block.thread().1);
        while done < len {
            let (op, element) = (Fold::op(block, at), Fold::element(block, at));
            let (skip, bytes) = (u64::from(done), (len - done).min(16));
            let own =
                (own, if own < count { block.load_vector(from + skip, bytes) } else { [0; 2] });
            let terms = Terms { block, first: first + skip, cell_bytes, count, own };
            let result = visit(op, element, terms).unwrap_or_default();
            block.store_vector(to + skip, bytes, result);
            done += step;
        }
        message = block.opaque(target);
    }
}
