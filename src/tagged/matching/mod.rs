//! The receives that wait for messages, the messages that wait for receives, and the cap on the
//! memory of those.

mod chain;
mod message;
mod promises;
mod queue;

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use self::chain::{Bucket, Chain, Entries};
pub use self::message::{Arrived, Body, Parts};
pub use self::promises::Promises;
use self::queue::{Entry, Place, Queue};
use super::envelope::{Filter, Match, Message, Status, from};
use super::ops::Ops;
use super::wire::{CLOSING, FLOODED};
use crate::link::Core;
use crate::{Error, Result};

/// With more senders than this, a search among all of them goes by their oldest messages.
const FEW_SENDERS: usize = 16;

/// The oldest message that a receive matches.
pub enum Found {
    /// It is out of its queue, and accepted.
    Taken(Arrived),
    Left(Status),
}

impl Entry for Arrived {
    fn bucket(&self) -> Bucket {
        (self.space, None, Some(self.status.tag))
    }

    fn order(&self) -> u64 {
        self.arrival
    }
}

impl Entries for Ops {
    #[inline(always)]
    fn bucket(&self, index: usize) -> Bucket {
        let filter = &self[index].filter;
        (filter.space, filter.source(), filter.exact_tag())
    }

    fn order(&self, index: usize) -> u64 {
        self[index].order
    }
}

/// Every offer in here is from a peer that is still attached: see [`Matching::lose`].
#[derive(Debug, Default)]
pub struct Matching {
    /// The indices of the receives.
    posted: Chain,
    /// By source, so that one sender's flood slows no search for another's. None is empty.
    queues: FxHashMap<usize, Queue<Arrived>>,
    /// The last one that became empty, for its allocations.
    spare: Queue<Arrived>,
    /// Empty, or the arrival number of each source's oldest message, with that source.
    fronts: BTreeSet<(u64, usize)>,
    claimed: FxHashMap<u64, Arrived>,
    pub promises: Promises,
    /// The arrival number of the message, and the operation, of each read that is under way.
    pub reads: BTreeSet<(u64, usize)>,
    bytes: u64,
    flooded: bool,
    is_closing: bool,
    /// The cost of the offers kept since withdrawn ones were last looked for, less part of
    /// that of the messages left then.
    churn: i64,
}

impl Matching {
    pub fn new(core: &Core) -> Self {
        let mut matching = Self::default();
        matching.account(core, 0, 0);
        matching
    }

    #[inline(always)]
    pub fn has_posted(&self) -> bool {
        !self.posted.is_empty()
    }

    #[inline(always)]
    pub fn post(&mut self, index: usize) {
        self.posted.push(index);
    }

    #[inline(always)]
    pub fn unpost(&mut self, index: usize) {
        self.posted.remove(index);
    }

    /// The oldest receive that matches a message.
    #[inline(always)]
    pub fn find_posted(&mut self, ops: &Ops, peer: usize, space: u32, tag: u64) -> Option<usize> {
        let buckets = || {
            let (peer, tag) = (Some(peer), Some(tag));
            [(space, peer, tag), (space, peer, None), (space, None, tag), (space, None, None)]
        };
        self.posted.find(ops, buckets, |index| ops[index].filter.takes(peer, space, tag))
    }

    /// The same, if it is among the oldest few.
    #[inline(always)]
    pub fn find_posted_early(&self, ops: &Ops, peer: usize, space: u32, tag: u64) -> Option<usize> {
        self.posted.find_in_front(|index| ops[index].filter.takes(peer, space, tag))
    }

    /// Whether a message may be waiting for this receive.
    #[inline(always)]
    pub fn may_have(&self, wanted: &Match) -> bool {
        !self.queues.is_empty() || wanted.claim.is_some()
    }

    #[cfg(feature = "sim")]
    pub fn is_empty(&self) -> bool {
        let has_messages = !self.queues.is_empty() || !self.fronts.is_empty() || self.bytes != 0;
        let has_claims = self.has_claims() || !self.reads.is_empty();
        !has_messages && !has_claims && !self.has_posted() && self.promises.is_empty()
    }

    pub fn has_claims(&self) -> bool {
        !self.claimed.is_empty()
    }

    /// Tells senders of a change. They go on announcing until a quarter of the cap is free.
    fn account(&mut self, core: &Core, added: u64, removed: u64) {
        self.bytes = self.bytes + added - removed;
        let cap = core.env.settings.unexpected_limit;
        let flooded = self.bytes >= if self.flooded { cap - cap / 4 } else { cap };
        if std::mem::replace(&mut self.flooded, flooded) != flooded {
            self.post_notice(core);
        }
    }

    /// Tells senders that no receive will come.
    pub fn close(&mut self, core: &Core) {
        self.is_closing = true;
        self.post_notice(core);
    }

    fn post_notice(&self, core: &Core) {
        core.records.post_notice(
            (u64::from(self.flooded) * FLOODED) | (u64::from(self.is_closing) * CLOSING),
        );
    }

    /// Keeps a message that has just come.
    pub fn keep(&mut self, core: &Core, message: Arrived) {
        if matches!(message.body, Body::Offer(..) | Body::Promised(..)) {
            self.churn += i64::from(message.cost);
        }
        self.account(core, message.cost.into(), 0);
        self.edit_queue(message.status.peer, |queue| queue.push(message));
        // A sender that keeps timing out would otherwise fill the queue.
        if self.churn > (core.env.settings.unexpected_limit / 4).clamp(4 << 10, 256 << 10) as i64 {
            for peer in self.queues.keys().copied().collect::<Vec<_>>() {
                self.purge(core, peer);
            }
            self.churn = -(self.bytes as i64 / 8);
        }
    }

    /// Keeps a message that a receive has given back, or that a probe has claimed.
    pub fn restore(&mut self, core: &Core, message: Arrived) {
        self.account(core, message.cost.into(), 0);
        match message.claimed {
            true => drop(self.claimed.insert(message.arrival, message)),
            false => self.edit_queue(message.status.peer, |queue| queue.insert(message)),
        }
    }

    #[inline(always)]
    fn edit_queue<T>(&mut self, peer: usize, edit: impl FnOnce(&mut Queue<Arrived>) -> T) -> T {
        let queue = self.queues.entry(peer).or_insert_with(|| std::mem::take(&mut self.spare));
        let has_fronts = !self.fronts.is_empty();
        if has_fronts && let Some(front) = queue.front() {
            self.fronts.remove(&(front.arrival, peer));
        }
        let edited = edit(queue);
        if queue.is_empty() {
            self.spare = self.queues.remove(&peer).unwrap_or_default();
            // Going through a map takes as long as it has room.
            if self.queues.capacity() > 8 * self.queues.len().max(FEW_SENDERS) {
                self.queues.shrink_to(2 * self.queues.len());
            }
        } else if has_fronts {
            self.fronts.extend(queue.front().map(|front| (front.arrival, peer)));
        }
        edited
    }

    fn remove(&mut self, core: &Core, (peer, place): (usize, Place)) -> Arrived {
        let message = self.edit_queue(peer, |queue| queue.remove(place));
        self.account(core, 0, message.cost.into());
        message
    }

    /// The source and the place of the oldest match that `stands`. Those that do not are dropped.
    #[inline]
    fn find(
        &mut self,
        core: &Core,
        filter: &Filter,
        stands: impl Fn(&Arrived) -> bool,
    ) -> Option<(usize, Place)> {
        let oldest = |peer: usize, queue: &mut Queue<Arrived>| {
            let bucket = || filter.exact_tag().map(|tag| (filter.space, None, Some(tag)));
            let place = queue.find(bucket, |it| filter.takes(peer, it.space, it.status.tag))?;
            Some((queue.get(place).arrival, peer, place))
        };
        loop {
            let (_, peer, place) = match filter.source() {
                Some(peer) => oldest(peer, self.queues.get_mut(&peer)?)?,
                None if self.queues.len() > FEW_SENDERS => {
                    if self.fronts.is_empty() {
                        let fronts =
                            self.queues.iter().map(|(peer, it)| Some((it.front()?.arrival, *peer)));
                        self.fronts = fronts.flatten().collect();
                    }
                    let mut best: Option<(u64, usize, Place)> = None;
                    for (front, peer) in &self.fronts {
                        if best.is_some_and(|best| best.0 < *front) {
                            break;
                        }
                        let found =
                            self.queues.get_mut(peer).and_then(|queue| oldest(*peer, queue));
                        best = best.into_iter().chain(found).min_by_key(|it| it.0);
                    }
                    best?
                }
                None => self
                    .queues
                    .iter_mut()
                    .filter_map(|(peer, queue)| oldest(*peer, queue))
                    .min_by_key(|it| it.0)?,
            };
            if stands(self.queues[&peer].get(place)) {
                return Some((peer, place));
            }
            self.remove(core, (peer, place));
        }
    }

    /// Finds the oldest message for a receive, and takes it out unless that declines it. It fails
    /// if none can come.
    #[inline]
    pub fn take(&mut self, core: &Core, wanted: &Match) -> Result<Option<Found>> {
        let takes = |it: &Arrived| wanted.takes.is_none_or(|takes| it.status.passes(takes));
        if let Some(arrival) = wanted.claim {
            return match &*self.probed(arrival)? {
                message if takes(message) => {
                    Ok(self.release_probed(core, arrival).map(Found::Taken))
                }
                message => Ok(Some(Found::Left(message.status))),
            };
        }
        let stands =
            |it: &Arrived| if takes(it) { it.accept(core) } else { !it.is_withdrawn(core) };
        let Some((peer, place)) = self.find(core, &wanted.filter, stands) else {
            return wanted.source().map_or(Ok(None), |peer| core.peers.reach(peer).map(|_| None));
        };
        Ok(Some(match self.queues[&peer].get(place) {
            message if takes(message) => Found::Taken(self.remove(core, (peer, place))),
            message => Found::Left(message.status),
        }))
    }

    /// Some message that waits from a source that `filter` takes, to show why nothing matched.
    pub fn sample(&self, filter: &Filter) -> Option<Match> {
        let queue = match filter.source() {
            Some(peer) => self.queues.get(&peer)?,
            None => self.queues.values().next()?,
        };
        let oldest = queue.places().take(64).map(|place| queue.get(place));
        let Arrived { status, space, .. } = oldest.min_by_key(|it| it.space != filter.space)?;
        Some(from(status.peer).space(*space).tag(status.tag))
    }

    /// Keeps an accepted message for the receive that names it.
    pub fn reserve_probed(&mut self, core: &Core, message: Arrived) -> Message {
        let Arrived { status, space, arrival, .. } = message;
        self.restore(core, Arrived { claimed: true, ..message });
        Message { status, space, arrival }
    }

    pub fn probed(&mut self, arrival: u64) -> Result<&mut Arrived> {
        let text = "that probed message has been received already, or is another endpoint's";
        self.claimed.get_mut(&arrival).ok_or_else(|| Error::invalid(text))
    }

    pub fn release_probed(&mut self, core: &Core, arrival: u64) -> Option<Arrived> {
        self.claimed.remove(&arrival).inspect(|message| self.account(core, 0, message.cost.into()))
    }

    fn places_of(&self, peer: usize) -> Vec<Place> {
        self.queues.get(&peer).into_iter().flat_map(Queue::places).collect()
    }

    /// Drops the offers that a peer has withdrawn.
    fn purge(&mut self, core: &Core, peer: usize) {
        for place in self.places_of(peer) {
            if self.queues[&peer].get(place).is_withdrawn(core) {
                self.remove(core, (peer, place));
            }
        }
    }

    /// A peer is lost. Its eager messages can still be received. An offer that it had not
    /// withdrawn keeps its place, so that no later message overtakes it, and fails its receive.
    pub fn lose(&mut self, core: &Core, peer: usize, why: &Error) {
        self.purge(core, peer);
        let spoil = |message: &mut Arrived| {
            if message.holder(core) == peer {
                message.spoil(why);
            }
        };
        for place in self.places_of(peer) {
            self.edit_queue(peer, |queue| spoil(queue.get_mut(place)));
        }
        self.claimed.values_mut().for_each(spoil);
    }
}
