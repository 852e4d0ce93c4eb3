//! Matching receives and messages.
#![allow(unsafe_code, reason = "writes the caller's buffer")]

use nearwire_fallback::Verdict;
use nearwire_shm::{Mapped, Memory, Record};

use super::engine::Engine;
use super::envelope::{Envelope, Match, Status};
use super::kind;
use super::op::{Held, Op, Started, State};
use super::quick::land;
use super::send::eager_verdict;
use super::unexpected::{Arrived, Body, Found};
use crate::link::wire::{self, Checked};
use crate::{Error, ErrorKind, RawBuffer, Result, Rung};

/// # Safety
/// The range must be host memory that a caller has given us to write, or be empty.
#[inline(always)]
pub(super) unsafe fn target<'a>(address: u64, len: usize) -> &'a mut [u8] {
    if len == 0 {
        &mut []
    } else {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(address as *mut u8, len) }
    }
}

impl Engine {
    #[inline(always)]
    fn eager_status(&self, record: &Record<Mapped>, envelope: &Envelope) -> Status {
        let verdict = eager_verdict(record.staged, record.body.len());
        Status::new(self.core.peers[record.lane].id, envelope, record.body.len(), verdict)
    }

    #[inline(always)]
    pub fn start_receive(&mut self, raw: &RawBuffer, wanted: &Match, owned: bool) -> Started {
        match self.post_now(raw, wanted, owned) {
            Some(index) => Started::Pending(index),
            None => self.begin_receive(*raw, *wanted, owned),
        }
    }

    /// Posts a receive into host memory, if there is nothing else to see to.
    #[inline(always)]
    pub fn post_now(&mut self, raw: &RawBuffer, wanted: &Match, owned: bool) -> Option<usize> {
        let (filter, held) = (wanted.filter, || Held::Host { address: raw.address, len: raw.len });
        (raw.is_plain()
            && self.unexpected.is_empty()
            && wanted.claim.is_none()
            && wanted.timeout.is_none()
            && !self.orphans.has_any()
            && filter.source().is_none_or(|peer| self.core.records.clear_lane(peer).is_some()))
        .then(
            #[inline(always)]
            || self.post(|| Op::new(State::Posted(held()), filter, false, owned, None)),
        )
    }

    #[inline(always)]
    fn post(&mut self, op: impl FnOnce() -> Op) -> usize {
        let order = self.tick();
        let index = self.ops.insert(|| Op { order, ..op() });
        self.posted.push(index);
        index
    }

    #[inline(never)]
    pub fn begin_receive(&mut self, raw: RawBuffer, wanted: Match, owned: bool) -> Started {
        let held = self.hold(&raw);
        let index = self.place_receive(held, &wanted, owned);
        self.collect(index).map_or(Started::Pending(index), Started::Done)
    }

    /// Gives a receive the oldest message that it takes, or else posts it. Returns its index, even
    /// if it has ended.
    #[inline(always)]
    pub fn place_receive(&mut self, held: Held, wanted: &Match, owned: bool) -> usize {
        self.adopt_orphans();
        let (filter, deadline) = (wanted.filter, self.core.env.deadline(wanted.timeout));
        let op = |state| Op::new(state, filter, false, owned, deadline);
        let may_wait = !self.unexpected.is_empty() || wanted.claim.is_some();
        let waiting = match held.refusal() {
            Some(why) => Err(why),
            None if may_wait => self.take_waiting(wanted, &held),
            None => Ok(None),
        };
        let error = match waiting {
            Ok(Some(Found::Left(status))) => {
                return self.ops.insert(|| op(State::Done(Ok(status))));
            }
            Ok(Some(Found::Taken(message))) => {
                let index = self.ops.insert(|| op(State::Moving));
                match held.having_picked() {
                    Held::Deferred(maker) => {
                        if let Some(message) = self.deliver_deferred(index, maker, message) {
                            self.unexpected.restore(&self.core, message);
                        }
                    }
                    held => self.deliver(index, held, message),
                }
                return index;
            }
            Ok(None) => match filter.source().map(|peer| self.core.peers.reach(peer)) {
                Some(Err(error)) => error,
                _ => return self.post(|| op(State::Posted(held))),
            },
            Err(error) => error,
        };
        let result = self.outcome(false, &filter, Err(error));
        self.ops.insert(|| op(State::Done(result)))
    }

    #[inline(never)]
    fn take_waiting(&mut self, wanted: &Match, held: &Held) -> Result<Option<Found>> {
        // An offer is used only once any loss of its sender has been taken in.
        self.take_events();
        match wanted.claim {
            None => Ok(self.unexpected.take(&self.core, &wanted.filter, |it| held.takes(it))),
            Some(arrival) => self
                .unexpected
                .take_claimed(&self.core, arrival)
                .map(|message| Some(Found::Taken(message)))
                .ok_or_else(no_such_claim),
        }
    }

    #[inline(always)]
    pub fn find_posted(&mut self, peer: usize, space: u32, tag: u64) -> Option<usize> {
        let buckets = || {
            let (peer, tag) = (Some(peer), Some(tag));
            [(space, peer, tag), (space, peer, None), (space, None, tag), (space, None, None)]
        };
        self.posted.find(&self.ops, buckets, |index| self.ops[index].filter.takes(peer, space, tag))
    }

    #[inline(always)]
    pub fn on_eager(&mut self, record: &Record<Mapped>) -> Checked {
        let envelope: Envelope = wire::head(record)?;
        let status = self.eager_status(record, &envelope);
        if let Some(index) = self.find_posted(status.peer, envelope.space, envelope.tag)
            && let State::Posted(held) = &self.ops[index].state
            && let Some((address, room)) = held.plain()
            && held.takes(&status)
        {
            // SAFETY: it is plain host memory.
            unsafe { land(&record.body, (address, room), self.ops[index].previewed as usize) };
            self.posted.remove(index);
            self.ops[index].order = self.tick();
            let result = self.fitting(status, room);
            self.complete(index, result);
            return Ok(());
        }
        self.keep_eager(record, status, envelope.space);
        Ok(())
    }

    #[inline(never)]
    fn keep_eager(&mut self, record: &Record<Mapped>, status: Status, space: u32) {
        let mut bytes = Vec::new();
        let body = match bytes.try_reserve_exact(status.len) {
            Ok(()) => {
                // SAFETY: there is room for the body, which is mapped, and it is all copied.
                unsafe {
                    nearwire_shm::copy(record.body.as_ptr(), bytes.as_mut_ptr(), status.len);
                    bytes.set_len(status.len);
                }
                Body::Eager(bytes)
            }
            Err(_) => Body::Spoilt(Error::new(
                ErrorKind::System,
                "there was no memory to keep the message in",
            )),
        };
        self.arrive(status, space, body);
    }

    pub fn on_announce(&mut self, record: &Record<Mapped>) -> Checked {
        let (envelope, peer): (Envelope, _) =
            (wire::head(record)?, self.core.peers[record.lane].id);
        let (len, body) = if record.kind == kind::SPOILT {
            (0, Body::Spoilt(wire::decode_error(record, peer)?))
        } else {
            let key = self.core.gpu.announced.read_key(record)?;
            (key.len() as usize, Body::Offer(key))
        };
        self.arrive(
            Status::new(peer, &envelope, len, Verdict::of(Rung::Staged)),
            envelope.space,
            body,
        );
        Ok(())
    }

    fn arrive(&mut self, status: Status, space: u32, body: Body) {
        let (arrival, holder) = (self.tick(), status.peer);
        let message = Arrived { status, space, arrival, body, holder, claimed: false };
        if let Some(message) = self.offer_to_posted(message) {
            self.unexpected.keep(&self.core, message);
        }
    }

    /// Gives a message to the oldest receive that takes it, or else returns it.
    pub fn offer_to_posted(&mut self, mut message: Arrived) -> Option<Arrived> {
        let status = message.status;
        while let Some(index) = self.find_posted(status.peer, message.space, status.tag) {
            if matches!(&self.ops[index].state, State::Posted(held) if !held.takes(&status)) {
                if message.is_withdrawn(&self.core) {
                    return None;
                }
                self.posted.remove(index);
                self.conclude(index, Ok(status));
                continue;
            }
            if !message.accept(&self.core) {
                return None;
            }
            self.posted.remove(index);
            let State::Posted(held) = std::mem::replace(&mut self.ops[index].state, State::Moving)
            else {
                continue;
            };
            let held = held.having_picked();
            if let Held::Deferred(maker) = held {
                message = self.deliver_deferred(index, maker, message)?;
                continue;
            }
            match (held.region(), &message.body) {
                // Here, and not by giving it back, which would recurse for each bad buffer.
                (Err(why), Body::Eager(_)) => self.complete(index, Err(why.with_status(status))),
                _ => {
                    self.deliver(index, held, message);
                    return None;
                }
            }
        }
        Some(message)
    }
}

pub(super) fn no_such_claim() -> Error {
    Error::invalid("that probed message has been received already, or is another endpoint's")
}
