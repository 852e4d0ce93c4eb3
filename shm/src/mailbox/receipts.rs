//! Receipts that find their lane full.
//!
//! A queued receipt would hold its peer up until we are next called, which may be never. So it is
//! dropped and counted in the peer's inbox, and the peer then reads the gates of its offers.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::Mailbox;
use super::watch::MISSED_RECEIPTS;
use crate::Memory;

impl<M: Memory> Mailbox<M> {
    /// Tells a peer, with no record, that one of its offers has been
    /// [delivered](crate::claim::Entry::set_delivered).
    pub fn report_missed_receipt(&mut self, lane: usize) {
        let Some(Some(pair)) = self.pairs.get_mut(lane) else { return };
        pair.receipts_missed += 1;
        // Release: pairs with the Acquire in `take_missed_receipts`, which then sees the gate.
        pair.tx_flags.0.store(MISSED_RECEIPTS, pair.receipts_missed, Release);
        pair.notify();
    }

    /// Whether a peer has reported a missed receipt since the last call. Like every word that
    /// peers notify about, it must be asked again between [`arm`](Self::arm) and sleeping.
    #[inline]
    pub fn take_missed_receipts(&mut self, lane: usize) -> bool {
        let Some(Some(pair)) = self.pairs.get_mut(lane) else { return false };
        // Acquire: pairs with the Release in `report_missed_receipt`.
        let missed = pair.rx_flags.0.load(MISSED_RECEIPTS, Acquire);
        std::mem::replace(&mut pair.receipts_seen, missed) != missed
    }
}
