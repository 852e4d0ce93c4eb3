//! Offers: exposures for one peer and one message, which end when that peer sends its receipt.

use super::core::Core;
use super::exposure::withdrawn;
use super::key::Key;
use super::wire::{self, Checked, Receipt, kind};
use crate::Error;
use bytemuck::bytes_of;
use nearwire_fallback::Verdict;
use nearwire_shm::{Mapped, Record};

impl Core {
    fn offers_to(&self, lane: usize) -> Vec<usize> {
        let offers = self.exposures.iter().filter(|(_, exposed)| exposed.audience == Some(lane));
        offers.map(|(index, _)| index).collect()
    }

    pub(super) fn withdraw_offers(&mut self, lane: usize, why: &Error) {
        for index in self.offers_to(lane) {
            self.withdraw(index, Some(why.clone()));
        }
    }

    /// Finds the deliveries whose receipts could not be sent.
    pub(super) fn check_offers(&mut self) -> bool {
        let (mut moved, mut at) = (false, 0);
        while let Some(&lane) = self.offering.get(at) {
            if self.peer(lane).offers == 0 {
                self.offering.swap_remove(at);
                continue;
            }
            at += 1;
            if self.mailbox.take_missed_receipts(lane) {
                for index in self.offers_to(lane) {
                    if self.exposures[index].entry.readiness().is_none() {
                        self.withdraw(index, Some(withdrawn()));
                    }
                }
                moved = true;
            }
        }
        moved
    }

    pub(super) fn on_receipt(&mut self, record: &Record<Mapped>) -> Checked {
        let Receipt { generation, exposure, verdict } = wire::head(record)?;
        let outcome = match record.kind {
            kind::DELIVERED => Ok(Verdict::from_bits(verdict)),
            _ => Err(wire::decode_error(record, self.sender(record.lane))?),
        };
        let index = exposure as usize;
        if self.is_exposure(index, generation)
            && self.exposures[index].audience == Some(record.lane)
        {
            match outcome {
                Ok(verdict) if self.has_let_go(record.lane, index) => {
                    self.end_delivered(index, verdict)
                }
                _ => self.end_exposure(index, outcome),
            }
        }
        Ok(())
    }

    /// Whether a receipt alone shows that nothing touches an offer any more. Another process copies
    /// host memory only within its calls, so it has no claim left from a receive that it gave up.
    fn has_let_go(&self, lane: usize, index: usize) -> bool {
        let exposed = &self.exposures[index];
        exposed.buffer.place().is_none() && exposed.is_idle() && !self.peer(lane).same_process
    }

    /// Says that a receive has matched an offer. False if its sender withdrew it first.
    #[inline]
    pub fn accept(&self, lane: usize, key: &Key) -> bool {
        self.peer(lane).entry(key).is_some_and(|entry| entry.set_matched())
    }

    /// Whether an offer still stands.
    pub fn is_offered(&self, lane: usize, key: &Key) -> bool {
        self.peer(lane).entry(key).is_some_and(|entry| entry.readiness().is_some())
    }

    /// Undoes `accept`.
    pub fn unaccept(&self, lane: usize, key: &Key) {
        self.peer(lane).entry(key).inspect(|entry| _ = entry.unset_matched());
    }

    /// Ends an accepted offer as delivered. False if its sender withdrew it first.
    pub fn acknowledge(&mut self, lane: usize, key: &Key, verdict: Verdict) -> bool {
        if !self.peer(lane).entry(key).is_some_and(|it| it.set_delivered(verdict.rung() as u8)) {
            return false;
        }
        let receipt = receipt(key, verdict.to_bits());
        // A queued receipt would hold the sender up until we are next called, which may be never.
        let sent = self.is_clear(lane)
            && self.mailbox.send(lane, kind::DELIVERED, bytes_of(&receipt), &[]).is_ok();
        if !sent {
            self.mailbox.report_missed_receipt(lane);
        }
        true
    }

    /// Ends an accepted offer as failed.
    pub fn reject(&mut self, lane: usize, key: &Key, why: &Error) {
        self.post(lane, kind::REJECTED, bytes_of(&receipt(key, 0)), &wire::encode_error(why));
    }
}

fn receipt(key: &Key, verdict: u32) -> Receipt {
    Receipt { generation: key.fixed.generation, exposure: key.fixed.exposure, verdict }
}
