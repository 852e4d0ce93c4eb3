//! Offers: exposures for one peer and one message, which end when that peer sends its receipt.

use std::time::Duration;

use bytemuck::bytes_of;
use nearwire_fallback::Verdict;
use nearwire_shm::claim::Entry;
use nearwire_shm::{Mapped, Record};

use super::Exposures;
use crate::link::env::Env;
use crate::link::gpu::fences::Fences;
use crate::link::key::Key;
use crate::link::peers::Peer;
use crate::link::records::Records;
use crate::link::wire::{self, Checked, Receipt, kind};
use crate::{Error, Result};

impl Exposures {
    /// Readies a lane for a new peer. Its last has no offers left.
    pub fn reset(&mut self, lane: usize) {
        self.offers.reset(lane);
    }

    #[inline]
    pub fn has_offers_to(&self, lane: usize) -> bool {
        self.offers[lane] != 0
    }

    pub fn offers_to(&self, lane: usize) -> Vec<usize> {
        let offers = self.all.iter().filter(|(_, exposed)| exposed.audience == Some(lane));
        offers.map(|(index, _)| index).collect()
    }

    /// Finds the deliveries whose receipts could not be sent, which must be closed. `None` if no
    /// peer has reported one.
    #[inline]
    pub fn check_offers(&mut self, records: &mut Records, env: &mut Env) -> Option<Vec<usize>> {
        self.offering.retain(|&lane| self.offers[lane] != 0);
        if self.no_search_before.is_some() && !env.is_past(self.no_search_before) {
            env.restless = true;
            return None;
        }
        let mut found = None;
        for &lane in self.offering.iter().filter(|&&lane| records.take_missed_receipts(lane)) {
            let offers = self.offers_to(lane).into_iter();
            let shut = offers.filter(|&index| self.all[index].entry.readiness().is_none());
            found.get_or_insert_with(Vec::new).extend(shut);
        }
        // A long search that came in every pass would take all the time.
        let is_long = found.is_some() && self.all.len() > 4096;
        self.no_search_before =
            env.deadline(is_long.then(|| Duration::from_nanos(200) * self.all.len() as u32));
        found
    }

    /// Returns the offer that must now be closed, if there is one, with its outcome.
    pub fn on_receipt(
        &mut self,
        record: &Record<Mapped>,
        peer: &Peer,
        fences: &Fences,
        env: &mut Env,
    ) -> Checked<Option<(usize, Result<Verdict>)>> {
        let Receipt { generation, exposure, verdict } = wire::head(record)?;
        let outcome = match record.kind {
            kind::DELIVERED => Ok(Verdict::from_bits(verdict)),
            _ => Err(wire::decode_error(record, peer.id)?),
        };
        let index = exposure as usize;
        let offer = self.all.get(index).filter(|it| it.generation == generation);
        let Some(offer) = offer.filter(|it| it.audience == Some(peer.lane)) else {
            return Ok(None);
        };
        // Another process copies host memory only within its calls, so it has no claim left from a
        // receive that it gave up. Its receipt then shows that nothing touches the buffer, and the
        // gate's cache line need not be waited for.
        let has_let_go = offer.buffer.place().is_none() && !peer.same_process;
        if outcome.is_err() || !has_let_go || offer.users != 0 || offer.is_closed {
            return Ok(Some((index, outcome)));
        }
        // The next exposure takes this entry.
        Entry::prefetch(&self.table, exposure);
        self.remove(index, Some(outcome), fences, env);
        Ok(None)
    }
}

/// Ends a peer's accepted offer as delivered. False if that peer withdrew it first.
pub fn acknowledge(records: &mut Records, peer: &Peer, key: &Key, verdict: Verdict) -> bool {
    if !peer.entry(key).is_some_and(|entry| entry.set_delivered(verdict.rung() as u8)) {
        return false;
    }
    // A queued receipt would hold the sender up until we are next called, which may be never.
    if !records.try_post(
        peer.lane,
        kind::DELIVERED,
        bytes_of(&receipt(key, verdict.to_bits())),
        &[],
    ) {
        records.report_missed_receipt(peer.lane);
    }
    true
}

/// Ends an accepted offer as failed.
pub fn reject(records: &mut Records, lane: usize, key: &Key, why: &Error) {
    records.post(lane, kind::REJECTED, bytes_of(&receipt(key, 0)), &wire::encode_error(why));
}

fn receipt(key: &Key, verdict: u32) -> Receipt {
    Receipt { generation: key.fixed.generation, exposure: key.fixed.exposure, verdict }
}
