//! Where the words that kernels and hosts share lie. Offsets count bytes.

/// The slots of a ring.
pub const SLOTS: u64 = 8;

/// The line of a ring's end that the other end writes.
pub mod line {
    /// One for each slot.
    pub const MARKS: u64 = 0;
    /// The other end sleeps until this end's count reaches this.
    pub const WANTED: u64 = 8 * super::SLOTS;
    /// Its length.
    pub const BYTES: u64 = 128;
}

/// What only a ring's own end touches.
pub mod own {
    /// The pieces that it has moved.
    pub const COUNT: u64 = 0;
    /// How far the present call has come, or zero between calls.
    pub const CURSOR: u64 = 8;
    /// Its length.
    pub const BYTES: u64 = 32;
}

/// What only a rank's own kernels touch.
pub mod state {
    /// The blocks that have ended a plain launch. The high half counts those that are blocked.
    pub const ARRIVALS: u64 = 0;
    /// The same for a captured one, which the host cannot keep apart from a plain one.
    pub const CAPTURED_ARRIVALS: u64 = 8;
    /// Set while a call may use the bell.
    pub const BUSY: u64 = 16;
    /// Set by the one block that reports a fault.
    pub const FAULTED: u64 = 24;
    /// Set once a block has given up a call, whose reduction must then leave its target alone.
    pub const ABANDONED: u64 = 32;
    /// Its length.
    pub const BYTES: u64 = 128;
}

/// The host memory that all ranks of a channel share.
pub mod board {
    /// Zero, or [`blame`]. It never returns to zero.
    pub const FAILED: u64 = 0;
    /// One while a host may be asleep on it.
    pub const SLEEPERS: u64 = 8;
    /// Zero while the rank's stream sleeps, and otherwise one.
    pub const BELL: u64 = 0;
    /// The ticket of the rank's last plain call to have ended.
    pub const DONE: u64 = 64;
    /// Set once the rank has closed its end.
    pub const CLOSED: u64 = 128;
    /// What the rank's kernel has found: a [`Fault`](super::Fault) with a peer above its byte,
    /// and two labels.
    pub const FAULT: u64 = 136;
    /// One while the rank is touching the others' buffers.
    pub const CLAIM: u64 = 160;
    /// What the rank's host has found, up to the end of its entry.
    pub const REASON: u64 = 192;
    /// The length of a rank's entry.
    pub const ENTRY: u64 = 512;

    /// The entry of a rank.
    pub const fn entry(rank: u64) -> u64 {
        ENTRY * (rank + 1)
    }

    /// Says whose record has the cause.
    pub const fn blame(rank: u64, by_kernel: bool) -> u64 {
        (rank + 1) << 1 | by_kernel as u64
    }
}

/// What a kernel can find wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A message has another label than its receive.
    Length = 1,
    /// A call cannot end, because the peer has closed.
    Closed,
    /// Two calls of one rank ran at once.
    Overlap,
}

/// The bits of a message's *label*, in which its two ends must agree: its length, or for a collective
/// more than that. Two are left for the lap, since a mark is of this lap or the one before.
pub const LABEL_BITS: u32 = 62;
/// Those that have a collective's type, or zero if its rank gives none.
pub const LABEL_TYPE: u64 = 0x1ff << 49;

/// Whether a message and its receive agree. Their types count only if both have one.
#[inline(always)]
pub const fn labels_fit(ours: u64, theirs: u64) -> bool {
    let are_typed = (ours & LABEL_TYPE != 0) & (theirs & LABEL_TYPE != 0);
    (ours ^ theirs) & if are_typed { !0 } else { !LABEL_TYPE } == 0
}

/// What an end stores once it has moved its piece number `count`.
pub const fn mark(count: u64, label: u64) -> u64 {
    (count / SLOTS + 1) << LABEL_BITS | label
}

/// The label in a mark.
pub const fn label_of(mark: u64) -> u64 {
    mark & ((1 << LABEL_BITS) - 1)
}

/// Whether piece number `count` may move, by the other end's mark for its slot. A sender needs the
/// mark of the lap before.
pub const fn may_move(count: u64, is_send: bool, mark: u64) -> bool {
    (count / SLOTS + !is_send as u64) << LABEL_BITS == mark - label_of(mark)
}
