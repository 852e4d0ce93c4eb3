//! The receives that wait for messages, the messages that wait for receives, and the cap on the
//! memory of those.

mod chain;
mod queue;

use rustc_hash::FxHashMap;

use self::chain::{Bucket, Chain, Entries};
use self::queue::{Entry, Place, Queue};
use super::envelope::{Filter, Match, Message, Status, from};
use super::ops::Ops;
use crate::link::{Core, Key, lane_of};
use crate::{Error, Result};

/// What a kept message costs beside its bytes: its entry, its index and the allocator's share.
const OVERHEAD: u64 = 192;
/// The notice by which a receiver has its senders announce everything.
pub(super) const FLOODED: u64 = 1;

#[derive(Clone, Debug)]
pub enum Body {
    Eager(Vec<u8>),
    /// Its bytes are still with the sender.
    Offer(Key),
    /// It cannot be delivered, and fails the receive that it matches.
    Undeliverable(Error),
}

/// A message whose first record has come.
#[derive(Clone, Debug)]
pub struct Arrived {
    pub status: Status,
    pub space: u32,
    pub arrival: u64,
    pub body: Body,
    /// The peer whose offer it is: its source, or this endpoint once a dropped future has it.
    pub holder: usize,
    /// Whether a probe has claimed it.
    pub claimed: bool,
}

impl Arrived {
    fn cost(&self) -> u64 {
        OVERHEAD + if let Body::Eager(bytes) = &self.body { bytes.len() as u64 } else { 0 }
    }

    /// Whether its sender has cancelled it.
    pub fn is_withdrawn(&self, core: &Core) -> bool {
        matches!(&self.body, Body::Offer(key) if !core.peers[lane_of(self.holder)].is_offered(key))
    }

    /// Keeps its sender from cancelling it unnoticed. False if that has happened already.
    pub fn accept(&self, core: &Core) -> bool {
        match &self.body {
            Body::Offer(key) if !self.claimed => core.peers[lane_of(self.holder)].accept(key),
            _ => true,
        }
    }

    pub fn unaccept(&self, core: &Core) {
        if let (Body::Offer(key), false) = (&self.body, self.claimed) {
            core.peers[lane_of(self.holder)].unaccept(key);
        }
    }
}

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
    claimed: FxHashMap<u64, Arrived>,
    bytes: u64,
    flooded: bool,
    /// Offers kept since withdrawn ones were last looked for, less the entries left then.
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

    pub fn has_claims(&self) -> bool {
        !self.claimed.is_empty()
    }

    /// Tells senders of a change. They go on announcing until a quarter of the cap is free.
    fn account(&mut self, core: &Core, added: u64, removed: u64) {
        self.bytes = self.bytes + added - removed;
        let cap = core.env.settings.unexpected_limit;
        let flooded = self.bytes >= if self.flooded { cap - cap / 4 } else { cap };
        if std::mem::replace(&mut self.flooded, flooded) != flooded {
            core.records.post_notice(if flooded { FLOODED } else { 0 });
        }
    }

    /// Keeps a message that has just come.
    pub fn keep(&mut self, core: &Core, message: Arrived) {
        self.churn += i64::from(matches!(message.body, Body::Offer(_)));
        self.account(core, message.cost(), 0);
        self.queue_of(message.status.peer).push(message);
        // A sender that keeps timing out would otherwise fill the queue.
        if self.churn > 1024 {
            self.churn = 0;
            for peer in self.queues.keys().copied().collect::<Vec<_>>() {
                self.churn -= self.purge(core, peer) as i64;
            }
        }
    }

    /// Keeps a message that a receive has given back, or that a probe has claimed.
    pub fn restore(&mut self, core: &Core, message: Arrived) {
        self.account(core, message.cost(), 0);
        match message.claimed {
            true => drop(self.claimed.insert(message.arrival, message)),
            false => self.queue_of(message.status.peer).insert(message),
        }
    }

    fn queue_of(&mut self, peer: usize) -> &mut Queue<Arrived> {
        self.queues.entry(peer).or_insert_with(|| std::mem::take(&mut self.spare))
    }

    fn remove(&mut self, core: &Core, (peer, place): (usize, Place)) -> Arrived {
        let queue = self.queue_of(peer);
        let message = queue.remove(place);
        if queue.is_empty() {
            self.spare = self.queues.remove(&peer).unwrap_or_default();
        }
        self.account(core, 0, message.cost());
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
        let takes = |it: &Arrived| wanted.takes.is_none_or(|takes| takes(&it.status));
        if let Some(arrival) = wanted.claim {
            let text = "that probed message has been received already, or is another endpoint's";
            return match self.claimed.get(&arrival).ok_or_else(|| Error::invalid(text))? {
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

    pub fn release_probed(&mut self, core: &Core, arrival: u64) -> Option<Arrived> {
        self.claimed.remove(&arrival).inspect(|message| self.account(core, 0, message.cost()))
    }

    fn places_of(&self, peer: usize) -> Vec<Place> {
        self.queues.get(&peer).into_iter().flat_map(Queue::places).collect()
    }

    /// Drops the offers that a peer has withdrawn, and returns how many of its messages are left.
    fn purge(&mut self, core: &Core, peer: usize) -> usize {
        let mut places = self.places_of(peer);
        places.retain(|&place| {
            let stands = !self.queues[&peer].get(place).is_withdrawn(core);
            if !stands {
                self.remove(core, (peer, place));
            }
            stands
        });
        places.len()
    }

    /// A peer is lost. Its eager messages can still be received. An offer that it had not
    /// withdrawn keeps its place, so that no later message overtakes it, and fails its receive.
    pub fn lose(&mut self, core: &Core, peer: usize, why: &Error) {
        self.purge(core, peer);
        let spoil = |message: &mut Arrived| {
            if message.holder == peer && matches!(message.body, Body::Offer(_)) {
                message.body = Body::Undeliverable(why.clone());
            }
        };
        for place in self.places_of(peer) {
            spoil(self.queue_of(peer).get_mut(place));
        }
        self.claimed.values_mut().for_each(spoil);
    }
}
