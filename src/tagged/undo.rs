//! What the engine does for futures that wait for a message: it finds them a buffer, and takes the
//! message back from one that is dropped.

use std::sync::Arc;

use super::awaited::Made;
use super::engine::Engine;
use super::envelope::{Match, Message, Status};
use super::op::{Fate, Held, Op, Parked, State};
use super::unexpected::{Arrived, Body};
use super::withdraw::cancelled;
use crate::link::{Region, lane_of};
use crate::{Error, ErrorKind, RawBuffer, Result};

/// Makes a vector for a message of this many bytes.
pub(super) type Maker = fn(usize) -> Result<Made>;

/// What a future has asked for, as far as dropping it must undo that.
#[derive(Clone, Copy)]
pub(super) enum Undo {
    /// A send or a connect, which goes on.
    Nothing,
    /// A receive into this buffer, or into a vector that is made for it.
    Receive(Match, Option<RawBuffer>),
    Probe(Match),
    Barrier,
}

impl Engine {
    /// Gives an accepted message to a [`Held::Deferred`]. If it will not fit, it comes back as it
    /// was before it was accepted.
    pub fn deliver_deferred(
        &mut self,
        index: usize,
        maker: Option<Maker>,
        message: Arrived,
    ) -> Option<Arrived> {
        let status = message.status;
        let Some(make) = maker else {
            self.ops[index].order = message.arrival;
            self.unexpected.restore(&self.core, Arrived { claimed: true, ..message });
            self.conclude(index, Ok(status));
            return None;
        };
        match make(if matches!(message.body, Body::Spoilt(_)) { 0 } else { status.len }) {
            Ok((values, raw)) => {
                self.awaited.made.insert(index, (values, raw));
                self.deliver(index, Held::Host { address: raw.address, len: raw.len }, message);
                None
            }
            Err(why) => {
                self.complete(index, Err(why.with_status(status)));
                if let (Body::Offer(key), false) = (&message.body, message.claimed) {
                    self.core.peers[lane_of(message.holder)].unaccept(key);
                }
                Some(message)
            }
        }
    }

    /// Whether there is a future, or a request of the Python module's, whose message may come back.
    pub fn may_take_back(&self) -> bool {
        // Each has a share of the orphans until its end is seen, beside the engine's and the lock's.
        self.awaited.is_shared && Arc::strong_count(&self.orphans) > 2
    }

    /// Takes over the operation of a future that is dropped, with its buffer.
    pub fn forsake(&mut self, index: usize, buffer: Box<dyn Parked>, undo: Undo) {
        if let Some(waker) = self.awaited.take_waker(index) {
            self.awaited.due.spent.push(Box::new(waker));
        }
        self.adopt_orphans();
        self.take_events();
        if matches!((undo, &self.ops[index].state), (Undo::Barrier, State::Errand)) {
            self.conclude(index, Err(cancelled()));
        }
        let Some(ending) = self.collect_ending(index) else {
            let made = self.awaited.made.remove(&index);
            self.orphans.leave(index, Box::new((buffer, made)));
            return self.adopt_orphans();
        };
        let (arrival, made) = (ending.arrival, ending.made.as_ref().map(|(_, raw)| *raw));
        let mut buffer: Option<Box<dyn Parked>> = Some(Box::new((buffer, ending.made)));
        match (undo, ending.result) {
            (Undo::Barrier, Ok(_)) => self.barrier.is_over = true,
            (Undo::Probe(wanted), Ok(status)) if wanted.claim.is_none() => {
                self.unclaim(&Message { status, space: wanted.filter.space, arrival });
            }
            (Undo::Receive(wanted, raw), Ok(status)) => {
                if let Some(raw) = raw.or(made) {
                    let body = self.keep(RawBuffer { len: status.len, ..raw }, &mut buffer);
                    self.core.env.counters.uncount_received(status.rung());
                    self.take_back(&wanted, status, arrival, body);
                }
            }
            (Undo::Receive(wanted, _), Err(why)) => {
                self.hand_on_loss(&wanted, &why, arrival, ending.spoilt);
            }
            _ => {}
        }
        self.awaited.due.spent.extend(buffer);
    }

    /// Has the next receive fail for one whose failure nobody has seen, if that has cost its
    /// message. Returns whether it has.
    pub fn hand_on_loss(
        &mut self,
        wanted: &Match,
        why: &Error,
        arrival: u64,
        spoilt: Option<Error>,
    ) -> bool {
        let Some(status) = why.status() else { return false };
        let cause = spoilt.or_else(|| {
            (why.kind() == ErrorKind::Truncated).then(|| {
                self.core.env.counters.uncount_received(status.rung());
                let text =
                    "a receive, since dropped or cancelled, had taken it into too short a buffer";
                Error::new(ErrorKind::Withdrawn, text)
            })
        });
        cause.map(|cause| self.take_back(wanted, status, arrival, Body::Spoilt(cause))).is_some()
    }

    /// Offers the bytes of a receive to this endpoint itself, whatever memory they are in, and
    /// keeps their buffer until another receive has them.
    fn keep(&mut self, raw: RawBuffer, buffer: &mut Option<Box<dyn Parked>>) -> Body {
        let (index, lane) = (self.ops.next_index(), lane_of(self.core.env.rank));
        // The receive has waited for the stream, which may be gone by now.
        let region = self.core.gpu.classify(&raw).map(|buffer| Region { buffer, fence: None });
        match region.and_then(|region| self.core.expose(region, false, Some(lane), index as u64)) {
            Ok((_, key)) => {
                let filter = super::from(self.core.env.rank).filter;
                let fate = buffer.take().map_or(Fate::Collected, Fate::Parked);
                let op = Op::new(State::Kept, filter, true, raw.contained, None);
                self.ops.insert(|| Op { fate, ..op });
                Body::Offer(key)
            }
            Err(why) => Body::Spoilt(why.within("a dropped future's message could not be kept")),
        }
    }

    pub fn take_back(&mut self, wanted: &Match, status: Status, arrival: u64, body: Body) {
        let (space, holder, claimed) = (wanted.filter.space, self.core.env.rank, false);
        let message = Arrived { status, space, arrival, body, holder, claimed };
        // `give_back` takes one that is accepted.
        message.accept(&self.core);
        self.give_back(Arrived { claimed: wanted.claim.is_some(), ..message });
        // If it came from a kept buffer, the receipt that frees that one waits in our own lane.
        self.settle();
    }
}
