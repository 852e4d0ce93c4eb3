//! Receiving a message: matching, and then copying it out or getting it.
#![allow(unsafe_code, reason = "writes the caller's buffer")]

use nearwire_fallback::Verdict;
use nearwire_shm::{Mapped, Memory, Record};

use super::engine::{Engine, Held, Op, Started, State};
use super::envelope::{Envelope, Filter, Match, Status};
use super::queue::{Bucket, Entry, Place};
use super::send::eager_verdict;
use super::unexpected::{Arrived, Body};
use crate::error::Bytes;
use crate::link::wire::{self, Checked, Corrupt, kind};
use crate::link::{Key, Region, TransferId, Turn, lane_of, withdrawn};
use crate::{Error, ErrorKind, RawBuffer, Result, Rung};

/// A receive that waits for its message.
#[derive(Debug)]
pub(super) struct Posted {
    filter: Filter,
    order: u64,
    op: usize,
}

impl Entry for Posted {
    fn bucket(&self) -> Bucket {
        (self.filter.space, self.filter.source(), self.filter.exact_tag())
    }

    fn order(&self) -> u64 {
        self.order
    }
}

/// A receive whose message is on its way.
#[derive(Debug)]
pub(super) struct Receiving {
    pub transfer: TransferId,
    /// Kept whole, to be given back if the receive is withdrawn.
    message: Arrived,
    room: usize,
    /// Why it was withdrawn, if the message has been given back already.
    abandoned: Option<Error>,
}

impl Receiving {
    pub fn arrival(&self) -> u64 {
        self.message.arrival
    }
}

/// # Safety
/// The range must be host memory that a caller has given us to write, or be empty.
#[inline(always)]
unsafe fn target<'a>(address: u64, len: usize) -> &'a mut [u8] {
    if len == 0 {
        &mut []
    } else {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(address as *mut u8, len) }
    }
}

impl Engine {
    /// Receives a short message that is already there, or comes within a moment, with no
    /// operation to keep.
    #[inline(always)]
    pub fn receive_now(&mut self, raw: &RawBuffer, wanted: &Match) -> Option<Status> {
        if !(raw.is_plain()
            && self.posted.is_empty()
            && self.unexpected.is_empty()
            && wanted.claim.is_none()
            && !self.orphans.has_any())
        {
            return None;
        }
        let record = loop {
            match self.core.turn() {
                Turn::Record(record) => break record,
                Turn::Idle
                    if self.blocked.is_empty() && !self.core.has_chores() && self.core.spin() => {}
                Turn::Idle | Turn::Moved => return None,
            }
        };
        if record.kind == kind::EAGER
            && record.body.len() <= raw.len
            && let Ok(envelope) = wire::head::<Envelope>(&record)
            && let status = self.eager_status(&record, &envelope)
            && wanted.filter.takes(status.peer, envelope.space, envelope.tag)
        {
            // SAFETY: it is plain host memory, and at least that long.
            record.body.read(0, unsafe { target(raw.address, status.len) });
            self.core.release(&record);
            self.core.counters.count_received(if record.staged {
                Rung::Staged
            } else {
                Rung::Inline
            });
            return Some(status);
        }
        self.take_unwanted(&record);
        None
    }

    #[inline(never)]
    fn take_unwanted(&mut self, record: &Record<Mapped>) {
        self.take_record(record);
    }

    #[inline(always)]
    fn eager_status(&self, record: &Record<Mapped>, envelope: &Envelope) -> Status {
        let verdict = eager_verdict(record.staged, record.body.len(), self.core.max_inline());
        Status::new(self.core.sender(record.lane), envelope, record.body.len(), verdict)
    }

    #[inline(always)]
    pub fn start_receive(&mut self, raw: &RawBuffer, wanted: &Match, owned: bool) -> Started {
        self.adopt_orphans();
        let (filter, held) = (wanted.filter, Held::new(&mut self.core, raw));
        let deadline = self.core.deadline(wanted.timeout);
        let op = |state| Op { state, filter, is_send: false, owned, deadline, parked: None };
        if !self.unexpected.is_empty() || wanted.claim.is_some() {
            match self.take_waiting(wanted) {
                Ok(Some(message)) => {
                    let index = self.ops.insert(op(State::Moving));
                    self.deliver(index, &held, message);
                    return self.collect(index).map_or(Started::Pending(index), Started::Done);
                }
                Ok(None) => {}
                Err(error) => return Started::Done(self.outcome(false, &filter, Err(error))),
            }
        }
        if let Some(Err(error)) = filter.source().map(|peer| self.core.reach(peer)) {
            return Started::Done(self.outcome(false, &filter, Err(error)));
        }
        let (order, index) = (self.tick(), self.ops.vacant_key());
        let place = self.posted.push(Posted { filter, order, op: index });
        Started::Pending(self.ops.insert(op(State::Posted(place, held))))
    }

    #[inline(never)]
    fn take_waiting(&mut self, wanted: &Match) -> Result<Option<Arrived>> {
        // An offer is used only once any loss of its sender has been taken in.
        self.take_events();
        match wanted.claim {
            None => Ok(self.unexpected.take(&self.core, &wanted.filter)),
            Some(arrival) => self
                .unexpected
                .take_claimed(&self.core, arrival)
                .map(Some)
                .ok_or_else(no_such_claim),
        }
    }

    #[inline(always)]
    fn find_posted(&mut self, peer: usize, space: u32, tag: u64) -> Option<Place> {
        let buckets = || {
            [Some(peer), None]
                .into_iter()
                .flat_map(move |source| [Some(tag), None].map(|tag| (space, source, tag)))
        };
        self.posted.find(buckets, |posted| posted.filter.takes(peer, space, tag))
    }

    #[inline(always)]
    pub fn on_eager(&mut self, record: &Record<Mapped>) -> Checked {
        let envelope: Envelope = wire::head(record)?;
        let status = self.eager_status(record, &envelope);
        if let Some(place) = self.find_posted(status.peer, envelope.space, envelope.tag)
            && let index = self.posted.get(place).op
            && let State::Posted(_, held) = &self.ops[index].state
            && let Some((address, room)) = held.plain()
        {
            // SAFETY: it is plain host memory, and at least that long.
            record.body.read(0, unsafe { target(address, room.min(status.len)) });
            self.posted.remove(place);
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
                    std::ptr::copy_nonoverlapping(
                        record.body.as_ptr(),
                        bytes.as_mut_ptr(),
                        status.len,
                    );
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
        let (envelope, peer): (Envelope, _) = (wire::head(record)?, self.core.sender(record.lane));
        let (len, body) = if record.kind == kind::SPOILT {
            (0, Body::Spoilt(wire::decode_error(record, peer)?))
        } else {
            let key = Key::from_bytes(wire::body(record, &mut [0; Key::MAX_BYTES])?);
            let key = key.map_err(|_| Corrupt("it announced a message with a malformed key"))?;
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
        let message = Arrived { status, space, arrival: self.tick(), body, claimed: false };
        if let Some(message) = self.offer_to_posted(message) {
            self.unexpected.keep(&self.core, message);
        }
    }

    /// Gives a message to the oldest receive that takes it, or else returns it.
    fn offer_to_posted(&mut self, message: Arrived) -> Option<Arrived> {
        let status = message.status;
        while let Some(place) = self.find_posted(status.peer, message.space, status.tag) {
            if !message.accept(&self.core) {
                return None;
            }
            let index = self.posted.remove(place).op;
            let State::Posted(_, held) =
                std::mem::replace(&mut self.ops[index].state, State::Moving)
            else {
                continue;
            };
            match (held.region(), &message.body) {
                // Here, and not by giving it back, which would recurse for each bad buffer.
                (Err(why), Body::Eager(_)) => self.complete(index, Err(why.with_status(status))),
                _ => {
                    self.deliver(index, &held, message);
                    return None;
                }
            }
        }
        Some(message)
    }

    /// Starts moving an accepted message into its receive's buffer.
    fn deliver(&mut self, index: usize, held: &Held, message: Arrived) {
        let (status, lane) = (message.status, lane_of(message.status.peer));
        let region = match (held.region(), &message.body) {
            (_, Body::Spoilt(why)) => {
                return self.complete(index, Err(why.clone().with_status(status)));
            }
            (Err(why), _) => return self.fail(index, message, why),
            (Ok(region), _) => region,
        };
        let room = region.buffer.len() as usize;
        let len = room.min(status.len);
        let part = Region {
            buffer: region.buffer.slice(0, len as u64).unwrap_or(region.buffer),
            ..region
        };
        let transfer = match &message.body {
            Body::Eager(bytes) if region.is_plain() || len == 0 => {
                // SAFETY: it is plain host memory, and at least that long.
                unsafe { target(region.buffer.address(), len) }.copy_from_slice(&bytes[..len]);
                let result = self.fitting(status, room);
                return self.complete(index, result);
            }
            // The bytes are on the heap, and stay there in `Receiving` until the upload ends.
            Body::Eager(bytes) => self.core.upload(bytes.as_ptr(), part, index as u64),
            Body::Offer(key) => match self.core.reach(status.peer) {
                Ok(_) => self.core.transfer(lane, (key.clone(), 0), part, false, index as u64),
                Err(lost) => return self.complete(index, Err(lost.with_status(status))),
            },
            Body::Spoilt(_) => return,
        };
        let receiving = Receiving { transfer, message, room, abandoned: None };
        self.ops[index].state = State::Receiving(Box::new(receiving));
    }

    /// Gives back the message of a receive that is withdrawn, at once, so that no later one can
    /// overtake it. Claimed copies only keep the buffer, and the result, waiting.
    pub fn abandon(&mut self, index: usize, why: Error) {
        let State::Receiving(receiving) = &mut self.ops[index].state else { return };
        if receiving.abandoned.is_none() {
            receiving.abandoned = Some(why.clone());
            let (transfer, message) = (receiving.transfer, receiving.message.clone());
            self.core.stop_transfer(transfer, why.clone());
            self.pass_on(message, &why);
        }
    }

    /// The transfer of a receive has ended.
    pub fn received(&mut self, index: usize, result: Result<Verdict>) {
        let State::Receiving(receiving) =
            std::mem::replace(&mut self.ops[index].state, State::Moving)
        else {
            return;
        };
        let Receiving { message, room, abandoned, .. } = *receiving;
        if let Some(why) = abandoned {
            return self.complete(index, Err(why.with_status(message.status)));
        }
        let mut status = message.status;
        let result = match (result, &message.body) {
            (Err(why), _) => return self.fail(index, message, why),
            (Ok(verdict), Body::Offer(key))
                if self.core.acknowledge(lane_of(status.peer), key, verdict) =>
            {
                status.verdict = verdict;
                self.fitting(status, room)
            }
            (Ok(_), Body::Offer(_)) => Err(withdrawn().with_status(status)),
            (Ok(_), _) => self.fitting(status, room),
        };
        self.complete(index, result);
    }

    fn fail(&mut self, index: usize, message: Arrived, why: Error) {
        self.complete(index, Err(why.clone().with_status(message.status)));
        self.pass_on(message, &why);
    }

    /// The message of a failed receive waits for another, unless its sender can be told the cause.
    fn pass_on(&mut self, mut message: Arrived, why: &Error) {
        let (lane, lost) =
            (lane_of(message.status.peer), self.core.reach(message.status.peer).err());
        let by_choice = matches!(why.kind(), ErrorKind::TimedOut | ErrorKind::Cancelled);
        match (&message.body, lost) {
            (Body::Offer(key), None) if !by_choice => return self.core.reject(lane, key, why),
            (Body::Offer(_), Some(_)) if !by_choice => return,
            (Body::Offer(_), Some(lost)) => message.body = Body::Spoilt(lost),
            _ => {}
        }
        self.give_back(message);
    }

    /// Returns an accepted message to where it was before it was matched.
    pub fn give_back(&mut self, message: Arrived) {
        if message.claimed {
            return self.unexpected.restore(&self.core, message);
        }
        if let Body::Offer(key) = &message.body {
            self.core.unaccept(lane_of(message.status.peer), key);
        }
        if let Some(message) = self.offer_to_posted(message) {
            self.unexpected.restore(&self.core, message);
        }
    }

    #[inline(always)]
    fn fitting(&mut self, status: Status, room: usize) -> Result<Status> {
        if status.len <= room { Ok(status) } else { Err(self.truncated(status, room)) }
    }

    #[cold]
    fn truncated(&mut self, status: Status, room: usize) -> Error {
        self.core.counters.count_received(status.rung());
        let (len, room) = (Bytes(status.len as u64), Bytes(room as u64));
        let text =
            format!("the message has {len} and the buffer only {room}; the rest was dropped");
        Error::new(ErrorKind::Truncated, text).with_peer(status.peer).with_status(status)
    }
}

pub(super) fn no_such_claim() -> Error {
    Error::invalid("that probed message has been received already, or is another endpoint's")
}
