//! What the host tells a launch: a header, the routes, their messages, and the rows of layouts.

use super::Block;

/// The bits of a header's flags.
pub mod flag {
    /// The first launch of its call.
    pub const FIRST: u64 = 1;
    /// The last. It alone spins.
    pub const LAST: u64 = 2;
    /// Ranks sleep behind their bells.
    pub const BELLS: u64 = 4;
    /// The host or another GPU reads what it writes.
    pub const SYSTEM: u64 = 8;
    /// It only stores the words that follow the header at its `body`.
    pub const STAGE: u64 = 16;
    /// It is the only one of its call, and tries each job as a burst first.
    pub const BURSTS: u64 = 32;
    /// Each block ends with its share of the plan's [`Fold`](super::Fold), which is not staged.
    pub const FOLDS: u64 = 64;
}

/// The most messages of a burst, which moves them all at once or not at all. It is half a ring, so
/// that two ends that both wait for a whole burst never wait for each other.
pub const BURST: u64 = super::words::SLOTS / 2;

/// Defines a record whose fields are packed into words, with the one way to write it and read it.
/// A kernel reads a field where it needs it, since it has too few registers to keep them.
macro_rules! record {
    ($(#[$doc:meta])* $name:ident[$words:literal] by $read:ident {
        $($(#[$field_doc:meta])* $field:ident: $word:literal, $shift:literal, $bits:literal;)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: u64,)*
        }

        impl $name {
            /// Its length.
            pub const WORDS: u32 = $words;

            /// Each field must fit its bits.
            pub fn packed(&self) -> [u64; $words] {
                let mut words = [0; $words];
                $(words[$word] |= self.$field << $shift;)*
                words
            }

            $(
                #[inline(always)]
                pub(crate) fn $field(block: &impl Block, at: u32) -> u64 {
                    block.$read(at + $word) >> $shift & u64::MAX >> (64 - $bits)
                }
            )*
        }
    };
}

record! {
    /// What a launch starts with.
    Header[5] by header {
        /// The rank's [`state`](super::words::state).
        state: 0, 0, 64;
        /// The [`board`](super::words::board).
        board: 1, 0, 64;
        /// The number of a plain call, or zero for a captured one.
        ticket: 2, 0, 64;
        /// Where the rest of the plan was staged, or zero if it follows.
        body: 3, 0, 64;
        /// See [`flag`].
        flags: 4, 0, 8;
        /// This rank.
        rank: 4, 8, 16;
        /// The routes, with which the rest starts.
        count: 4, 24, 16;
        /// The length of the rest.
        words: 4, 40, 24;
    }
}

record! {
    /// The messages of a call that go to one peer, or come from it. Addresses are those of the first
    /// stripe, which the others follow.
    Route[6] by word {
        /// This end's [`own`](super::words::own) words.
        own: 0, 0, 64;
        /// This end's [`line`](super::words::line).
        near: 1, 0, 64;
        /// The other end's.
        far: 2, 0, 64;
        /// The slots, which lie with the receiver.
        slots: 3, 0, 64;
        /// The length of each.
        slot_bytes: 4, 0, 32;
        /// The stripes that its messages use.
        stripes: 4, 32, 8;
        /// One if they are sent.
        is_send: 4, 40, 1;
        /// The other end.
        peer: 4, 48, 16;
        /// The word at which they start.
        first: 5, 0, 24;
        /// How many they are.
        messages: 5, 24, 24;
    }
}

record! {
    /// A buffer.
    Message[7] by word {
        /// Its first byte, or for a list the lowest.
        address: 0, 0, 64;
        /// Its bytes.
        len: 1, 0, 64;
        /// Those that each stripe carries.
        share: 2, 0, 64;
        /// The bytes of a run on a grid, or zero for a list.
        item: 3, 0, 64;
        /// The word at which its rows start: an axis's count and stride, from the innermost, or a
        /// piece's end and limit.
        first: 4, 0, 24;
        /// How many they are. With none it is contiguous.
        rows: 4, 24, 24;
        /// With rows, every run is aligned to two to the power of this.
        shift: 4, 48, 3;
        /// With rows, the bytes that they describe before its first.
        skip: 5, 0, 64;
        /// See [`LABEL_BITS`](super::words::LABEL_BITS).
        label: 6, 0, 64;
    }
}

record! {
    /// A reduction. The plan ends with it, the message of this rank's term, and that of the result.
    Fold[3] by word {
        /// The cell of the first term.
        cells: 0, 0, 64;
        /// The bytes from one to the next.
        cell_bytes: 1, 0, 64;
        /// How many terms there are.
        terms: 2, 0, 16;
        /// The one that is not in its cell, if it is among them.
        own: 2, 16, 16;
        /// The code of its operation.
        op: 2, 32, 8;
        /// That of its type.
        element: 2, 40, 8;
    }
}

impl Fold {
    /// Where it starts in a plan of so many words.
    pub(super) const fn at(words: u32) -> u32 {
        words - Self::WORDS - 2 * Message::WORDS
    }
}

/// Whether a launch has a [`flag`].
#[inline(always)]
pub(crate) fn has(block: &impl Block, flag: u64) -> bool {
    Header::flags(block, 0) & flag != 0
}

impl Message {
    /// Copies some bytes of the message at word `at` out to adjacent ones, or in from them.
    #[inline(always)]
    pub(super) fn copy<B: Block>(
        block: &mut B,
        at: u32,
        is_out: bool,
        flat: u64,
        offset: u64,
        len: u32,
    ) {
        let ends = |flat, buffer| if is_out { [flat, buffer] } else { [buffer, flat] };
        if Self::rows(block, at) == 0 {
            return block.copy(ends(flat, Self::address(block, at) + offset), len);
        }
        let (shift, offset) = (Self::shift(block, at) as u32, Self::skip(block, at) + offset);
        block.copy_units(
            len >> shift,
            1 << shift,
            #[inline(always)]
            |block: &B, unit| {
                let done = u64::from(unit << shift);
                ends(flat + done, Self::locate(block, at, offset + done))
            },
        );
    }

    /// Where a byte lies of the message at word `at`, which has rows.
    #[inline(always)]
    fn locate(block: &impl Block, at: u32, offset: u64) -> u64 {
        let (first, rows) = (Self::first(block, at) as u32, Self::rows(block, at) as u32);
        let row = |index: u32, column: u32| block.word(first + 2 * index + column);
        let (mut address, mut count) = (Self::address(block, at), Self::item(block, at));
        if count == 0 {
            // It is in the first piece that ends after it.
            let (mut low, mut high) = (0, rows - 1);
            while low < high {
                let middle = (low + high) / 2;
                if row(middle, 0) <= offset { low = middle + 1 } else { high = middle }
            }
            return address + row(low, 1) - (row(low, 0) - offset);
        }
        let (mut rest, mut stride) = (offset, 1);
        for axis in 0..rows {
            let outer = rest.checked_div(count).unwrap_or(0);
            address = address.wrapping_add((rest - outer * count).wrapping_mul(stride));
            (rest, count, stride) = (outer, row(axis, 0), row(axis, 1));
        }
        address.wrapping_add(rest.wrapping_mul(stride))
    }
}
