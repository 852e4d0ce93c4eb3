//! Bringing receives and messages together.

mod deliver;
pub mod offered;
pub mod parts;
mod quick;
mod undo;

use nearwire_shm::{Mapped, Memory, Record};

pub use self::undo::Landed;
use super::envelope::{Envelope, Match, Status};
use super::matching::{Arrived, Body, Found, Matching};
use super::ops::{Held, Kind, Op, Ops, State};
use crate::link::Core;
use crate::link::wire::{self, Checked};
use crate::memory::Target;
use crate::{Error, ErrorKind, RawBuffer, Result};

/// The parts that a receive goes through. Its own state is in its operation.
pub struct Receiving<'a> {
    pub core: &'a mut Core,
    pub ops: &'a mut Ops,
    pub matching: &'a mut Matching,
}

impl Receiving<'_> {
    #[inline(always)]
    fn complete(&mut self, index: usize, result: Result<Status>) {
        self.ops.complete(index, result, &mut self.core.env.counters);
    }

    /// Posts a receive into host memory, if there is nothing else to see to.
    #[inline(always)]
    pub fn post_now(&mut self, raw: &RawBuffer, wanted: &Match, owned: bool) -> Option<usize> {
        let span = raw.span()?;
        (!self.matching.may_have(wanted)
            && wanted.timeout.is_none()
            && !self.ops.orphans.has_any()
            && wanted
                .filter
                .source()
                .is_none_or(|peer| self.core.records.clear_lane(peer).is_some()))
        .then(
            #[inline(always)]
            || self.post(Held::Host(span), Kind::Receive, wanted, owned),
        )
    }

    #[inline(always)]
    fn post(&mut self, held: Held, kind: Kind, wanted: &Match, owned: bool) -> usize {
        let order = self.ops.tick();
        let index = self.ops.insert(|| {
            let mut op = Op::new(State::Posted(held), kind, wanted.filter, owned);
            (op.order, op.takes) = (order, wanted.takes);
            op
        });
        self.matching.post(index);
        index
    }

    /// Gives a receive or a probe the oldest message that it matches, or else posts it. Returns its
    /// index, even if it has ended.
    #[inline(always)]
    pub fn place(&mut self, held: Held, wanted: &Match, owned: bool) -> usize {
        let kind = if matches!(held, Held::Probe) { Kind::Probe } else { Kind::Receive };
        let found = held.refusal().map_or_else(|| self.matching.take(self.core, wanted), Err);
        let index = match found.transpose() {
            None => self.post(held, kind, wanted, owned),
            Some(found) => {
                let index = self.ops.insert(|| Op::new(State::Moving, kind, wanted.filter, owned));
                match found.and_then(taken) {
                    Ok(message) => self
                        .deliver(index, held, message)
                        .into_iter()
                        .for_each(|it| self.requeue(it)),
                    Err(why) => self.complete(index, Err(why)),
                }
                index
            }
        };
        if wanted.timeout.is_some() && self.ops.is_pending(index) {
            self.ops.set_timer(index, self.core.env.deadline(wanted.timeout));
        }
        index
    }

    /// Ends a receive that no message has matched.
    pub fn unpost(&mut self, index: usize, why: Error) {
        self.matching.unpost(index);
        let op = &self.ops[index];
        let why = match (&op.state, self.matching.sample(&op.filter)) {
            (State::Posted(held), _) if held.fault().is_some() => {
                held.fault().cloned().unwrap_or(why)
            }
            (_, Some(other)) if why.kind() == ErrorKind::TimedOut && op.kind == Kind::Receive => {
                let hint = format!("while a message from {other} was waiting");
                if other.filter.space == op.filter.space {
                    why.and(hint)
                } else {
                    why.with_advice(format!(" {hint}"))
                }
            }
            _ => why,
        };
        self.complete(index, Err(why));
    }

    #[inline(always)]
    pub fn on_eager(&mut self, record: &Record<Mapped>) -> Checked {
        let (envelope, peer): (Envelope, _) =
            (wire::head(record)?, self.core.peers[record.lane].id);
        let status = Status::new(peer, &envelope, record.body.len(), record.staged);
        if let Some(index) = self.matching.find_posted(self.ops, peer, envelope.space, envelope.tag)
            && let op = &self.ops[index]
            && let State::Posted(held) = &op.state
            && let Some(bytes) = held.on_host()
            && op.takes(&status)
        {
            bytes.fill(&record.body, op.previewed as usize);
            self.matching.unpost(index);
            self.ops[index].order = self.ops.tick();
            self.complete_fitting(index, status, bytes.len());
        } else {
            let no_memory =
                || Error::new(ErrorKind::System, "there was no memory to keep the message in");
            let body = crate::memory::copy_of(&record.body)
                .map_or_else(|| Body::Undeliverable(no_memory()), Body::Eager);
            self.arrive(status, envelope.space, body);
        }
        Ok(())
    }

    #[inline(never)]
    fn arrive(&mut self, status: Status, space: u32, body: Body) {
        let message = Arrived::new(status, space, self.ops.tick(), body);
        if let Some(message) = self.offer_to_posted(message) {
            self.matching.keep(self.core, message);
        }
    }

    /// Returns an accepted message to where it was before it was matched.
    fn requeue(&mut self, message: Arrived) {
        message.unaccept(self.core);
        let left = if message.claimed { Some(message) } else { self.offer_to_posted(message) };
        if let Some(message) = left {
            self.matching.restore(self.core, message);
        }
    }

    /// Gives a message to the oldest receive that takes it, or else returns it.
    fn offer_to_posted(&mut self, mut message: Arrived) -> Option<Arrived> {
        let (status, space) = (message.status, message.space);
        while let Some(index) = self.matching.find_posted(self.ops, status.peer, space, status.tag)
        {
            let takes = self.ops[index].takes(&status);
            if if takes { !message.accept(self.core) } else { message.is_withdrawn(self.core) } {
                return None;
            }
            self.matching.unpost(index);
            match std::mem::replace(&mut self.ops[index].state, State::Moving) {
                State::Posted(held) if takes => {
                    message = self.deliver(index, held, message)?;
                    message.unaccept(self.core);
                }
                _ => self.complete(index, Err(declined(status))),
            }
        }
        Some(message)
    }
}

pub fn taken(found: Found) -> Result<Arrived> {
    match found {
        Found::Taken(message) => Ok(message),
        Found::Left(status) => Err(declined(status)),
    }
}

fn declined(status: Status) -> Error {
    Error::new(ErrorKind::Declined, "it has left the next message waiting").with_status(status)
}
