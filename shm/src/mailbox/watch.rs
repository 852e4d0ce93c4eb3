//! The flags of a lane that tell one end whether the other needs its doorbell rung.
//!
//! One side publishes something and then reads a flag. The other changes the flag and then looks
//! for what was published. Unless both have a store-load fence in between, each can miss the
//! other. On a hot lane the publisher's fence is free, and the watcher pays with a heavy one.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::Memory;
use crate::layout::APART;

/// Written by the consumer: a [`Watch`].
const WATCH: usize = APART;
/// Set by a producer that sleeps until there is space, and cleared by the consumer that wakes it.
const STARVED: usize = APART + 8;
/// Written by the producer: see `Mailbox::report_missed_receipt`.
pub(super) const MISSED_RECEIPTS: usize = APART + 16;
/// For the layer above: see `Mailbox::pair_words`.
pub(super) const PAIR_WORDS: usize = APART + 64;

/// How a consumer looks after a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub(super) enum Watch {
    /// It does not: ring.
    Off = 0,
    /// It polls the lane, and will run an ordinary fence when it stops.
    Warm = 1,
    /// It polls the lane, and will run a heavy fence when it stops.
    Hot = 2,
}

// Every access below is Relaxed: the flags carry no data, and the fences give all the order.
#[derive(Debug)]
pub(super) struct Flags<M>(pub M);

impl<M: Memory> Flags<M> {
    /// Consumer. After [`Watch::Off`] it must fence and then look at the lane once more.
    pub fn set_watch(&self, watch: Watch) {
        self.0.store(WATCH, watch as u64, Relaxed);
    }

    /// Producer, after publishing: whether the consumer is sure to see that, with no fence here.
    #[inline(always)]
    pub fn is_hot(&self) -> bool {
        // Pairs with the heavy fence in `Mailbox::unwatch`.
        M::light_fence();
        self.0.load(WATCH, Relaxed) == Watch::Hot as u64
    }

    /// Producer, after publishing on a lane that is not hot.
    pub fn needs_ring(&self) -> bool {
        let off = || self.0.load(WATCH, Relaxed) == Watch::Off as u64;
        off() || {
            // Pairs with the fence in `Mailbox::unwatch`.
            M::fence(SeqCst);
            off()
        }
    }

    /// Producer. It must fence and then look at the consumer's head once more.
    pub fn set_starved(&self) {
        self.0.store(STARVED, 1, Relaxed);
    }

    /// Consumer, after moving its head: whether the producer sleeps waiting for that.
    pub fn take_starved(&self) -> bool {
        // Pairs with the fence in `Mailbox::unwatch`.
        M::fence(SeqCst);
        self.0.load(STARVED, Relaxed) != 0 && self.0.swap(STARVED, 0, Relaxed) != 0
    }
}
