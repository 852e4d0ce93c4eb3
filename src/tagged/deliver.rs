//! Moving a matched message into its receive's buffer, or giving it back.
#![allow(unsafe_code, reason = "writes the caller's buffer")]

use super::engine::Engine;
use super::envelope::Status;
use super::op::{Held, State};
use super::unexpected::{Arrived, Body};
use crate::error::Bytes;
use crate::link::{Region, TransferId, lane_of, offers, withdrawn};
use crate::{Error, ErrorKind, Result};
use nearwire_fallback::Verdict;

impl Engine {
    /// Starts moving an accepted message into its receive's buffer.
    pub fn deliver(&mut self, index: usize, held: Held, message: Arrived) {
        let (status, lane) = (message.status, lane_of(message.holder));
        self.ops[index].order = message.arrival;
        let region = held.region();
        self.let_go(held);
        let region = match (region, &message.body) {
            (_, Body::Spoilt(why)) => return self.spoil(index, status, why.clone()),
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
                unsafe { nearwire_shm::copy(bytes.as_ptr(), region.buffer.address() as _, len) };
                let result = self.fitting(status, room);
                return self.complete(index, result);
            }
            // The bytes are on the heap, and stay there in `Receiving` until the upload ends.
            Body::Eager(bytes) => self.core.upload(bytes.as_ptr(), part, index as u64),
            Body::Offer(key) => match self.core.peers.reach(message.holder) {
                Ok(_) => self.core.transfer(lane, (key, 0), part, false, index as u64),
                Err(lost) => return self.spoil(index, status, lost),
            },
            Body::Spoilt(_) => return,
        };
        let receiving = Receiving { transfer, message, room, abandoned: None };
        self.ops[index].state = State::Receiving(self.spare_receivings.boxed(receiving));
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
        let State::Receiving(mut receiving) =
            std::mem::replace(&mut self.ops[index].state, State::Moving)
        else {
            return;
        };
        let body = std::mem::replace(&mut receiving.message.body, Body::Eager(Vec::new()));
        let (message, room) = (Arrived { body, ..receiving.message }, receiving.room);
        let abandoned = receiving.abandoned.take();
        self.spare_receivings.keep(receiving);
        if let Some(why) = abandoned {
            return self.complete(index, Err(why.with_status(message.status)));
        }
        let mut status = message.status;
        let result = match (result, &message.body) {
            (Err(why), _) => return self.fail(index, message, why),
            (Ok(verdict), Body::Offer(key))
                if offers::acknowledge(
                    &mut self.core.records,
                    &self.core.peers[lane_of(message.holder)],
                    key,
                    verdict,
                ) =>
            {
                if message.holder == status.peer {
                    status.verdict = verdict;
                }
                self.fitting(status, room)
            }
            (Ok(_), Body::Offer(_)) => return self.spoil(index, status, withdrawn()),
            (Ok(_), _) => self.fitting(status, room),
        };
        self.complete(index, result);
    }

    /// Fails a receive whose message no other can have.
    #[cold]
    fn spoil(&mut self, index: usize, status: Status, why: Error) {
        self.awaited.spoilt.insert(index, (self.ops[index].order, why.clone()));
        self.complete(index, Err(why.with_status(status)));
    }

    fn fail(&mut self, index: usize, message: Arrived, why: Error) {
        if matches!(message.body, Body::Offer(_)) && !is_by_choice(&why) {
            self.spoil(index, message.status, why.clone());
        } else {
            self.complete(index, Err(why.clone().with_status(message.status)));
        }
        self.pass_on(message, &why);
    }

    /// The message of a failed receive waits for another, unless its sender can be told the cause.
    fn pass_on(&mut self, mut message: Arrived, why: &Error) {
        let (lane, lost) = (lane_of(message.holder), self.core.peers.reach(message.holder).err());
        let by_choice = is_by_choice(why);
        match (&message.body, lost) {
            (Body::Offer(key), None) if !by_choice => {
                return offers::reject(&mut self.core.records, lane, key, why);
            }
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
            self.core.peers[lane_of(message.holder)].unaccept(key);
        }
        if let Some(message) = self.offer_to_posted(message) {
            self.unexpected.restore(&self.core, message);
        }
    }

    #[inline(always)]
    pub fn fitting(&mut self, status: Status, room: usize) -> Result<Status> {
        if status.len <= room { Ok(status) } else { Err(self.truncated(status, room)) }
    }

    #[cold]
    fn truncated(&mut self, status: Status, room: usize) -> Error {
        self.core.env.counters.count_received(status.rung());
        let (len, room) = (Bytes(status.len as u64), Bytes(room as u64));
        let text =
            format!("the message has {len} and the buffer only {room}; the rest was dropped");
        let advice = if room.0 == 0 { " (a Vec's length counts, not its capacity)" } else { "" };
        Error::new(ErrorKind::Truncated, text + advice).with_peer(status.peer).with_status(status)
    }
}

fn is_by_choice(why: &Error) -> bool {
    matches!(why.kind(), ErrorKind::TimedOut | ErrorKind::Cancelled)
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
