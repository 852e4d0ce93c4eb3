//! What an endpoint has carried, and what was refused on the way.

use std::fmt;

use crate::trace::Tracer;
use crate::{Error, Rung};

/// The most refusals that are kept apart. Later ones of another sort are only counted.
const MAX_REFUSALS: usize = 256;

/// A rung that the system or the driver would not allow. The message went by a lower one.
#[derive(Clone, Debug)]
pub struct Refusal {
    rung: Rung,
    peer: Option<usize>,
    cause: Error,
    count: u64,
}

impl Refusal {
    /// The rung.
    pub fn rung(&self) -> Rung {
        self.rung
    }

    /// The peer that it was refused for, or `None` if it was for all of them.
    pub fn peer(&self) -> Option<usize> {
        self.peer
    }

    /// Why, with the [`call`](Error::call) and the [`code`](Error::code) where one failed.
    pub fn cause(&self) -> &Error {
        &self.cause
    }

    /// How often it has happened.
    pub fn count(&self) -> u64 {
        self.count
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.rung)?;
        if let Some(peer) = self.peer {
            write!(f, " with rank {peer}")?;
        }
        write!(f, " x{}: {}", self.count, self.cause)
    }
}

/// The messages that an endpoint has completed, by rung, and its refusals.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    sent: [u64; 8],
    received: [u64; 8],
    refusals: Vec<Refusal>,
    refused: u64,
    pub(crate) tracer: Tracer,
}

impl Counters {
    /// The messages sent.
    pub fn sent(&self) -> u64 {
        self.sent.iter().sum()
    }

    /// The messages sent by one rung.
    pub fn sent_by(&self, rung: Rung) -> u64 {
        self.sent[rung as usize]
    }

    /// The messages received.
    pub fn received(&self) -> u64 {
        self.received.iter().sum()
    }

    /// The messages received by one rung.
    pub fn received_by(&self, rung: Rung) -> u64 {
        self.received[rung as usize]
    }

    /// How often a rung was refused.
    pub fn refused(&self) -> u64 {
        self.refused
    }

    /// The refusals, one for each rung, peer and failed call, up to 256.
    pub fn refusals(&self) -> &[Refusal] {
        &self.refusals
    }

    #[inline(always)]
    pub(crate) fn count_sent(&mut self, rung: Rung) {
        self.sent[rung as usize] += 1;
    }

    #[inline(always)]
    pub(crate) fn count_received(&mut self, rung: Rung) {
        self.received[rung as usize] += 1;
    }

    /// For a message that goes back to wait for another receive.
    pub(crate) fn uncount_received(&mut self, rung: Rung) {
        self.received[rung as usize] -= 1;
    }

    pub(crate) fn count_refusal(&mut self, rung: Rung, peer: Option<usize>, cause: &Error) {
        self.tracer.refused(rung, peer, cause);
        self.refused += 1;
        let key = (rung, peer, cause.call(), cause.code());
        let room = self.refusals.len() < MAX_REFUSALS;
        let same = |it: &&mut Refusal| (it.rung, it.peer, it.cause.call(), it.cause.code()) == key;
        match self.refusals.iter_mut().find(same) {
            Some(refusal) => refusal.count += 1,
            None if room => {
                self.refusals.push(Refusal { rung, peer, cause: cause.clone(), count: 1 })
            }
            None => {}
        }
    }

    /// The line that `NEARWIRE_STATS` prints.
    pub(crate) fn summary(&self) -> String {
        let by_rung = |counts: &[u64; 8]| {
            let used = Rung::ALL.iter().filter(|rung| counts[**rung as usize] != 0);
            used.map(|rung| format!(" {rung}={}", counts[*rung as usize])).collect::<String>()
        };
        let refusals: String = self.refusals.iter().map(|it| format!(" [{it}]")).collect();
        format!(
            "nearwire: rank {} sent {} messages{}; received {}{}; refusals {}{refusals}\n",
            self.tracer.rank,
            self.sent(),
            by_rung(&self.sent),
            self.received(),
            by_rung(&self.received),
            self.refused,
        )
    }
}
