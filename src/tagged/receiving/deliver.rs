//! Moving a matched message into its receive's buffer.

use std::time::Duration;

use nearwire_fallback::Verdict;
use nearwire_ipc::Buffer;

use super::{Receiving, offered, parts};
use crate::error::Bytes;
use crate::link::{Core, Key, Lent, lane_of, offers, withdrawn};
use crate::memory::Region;
use crate::tagged::matching::{Arrived, Body};
use crate::tagged::ops::{Held, InTransfer, State};
use crate::{Error, ErrorKind, Result, Status};

/// How long a receive in overtime waits for its first bytes, and then for more.
const PATIENCE: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(50)];

/// Fails if a message from this very process would be spoilt on its way into `target`.
#[inline]
pub(super) fn check_apart(core: &Core, lane: usize, key: &Key, target: &Buffer) -> Result<()> {
    match core.peers[lane].same_process && key.is_overwritten_by(target) {
        true => Err(Error::invalid("the receive's buffer overlaps the one that is being sent")),
        false => Ok(()),
    }
}

impl Receiving<'_> {
    /// Starts moving an accepted message. It comes back if it is to go on to the next receive.
    pub(super) fn deliver(
        &mut self,
        index: usize,
        held: Held,
        mut message: Arrived,
    ) -> Option<Arrived> {
        message.take_answer(self.core);
        let (status, lane) = (message.status, lane_of(message.holder(self.core)));
        self.ops[index].order = message.arrival;
        let region = match (held, &message.body) {
            (Held::Probe, _) => {
                let _ = self.matching.reserve_probed(self.core, message);
                self.complete(index, Ok(status));
                return None;
            }
            (_, Body::Undeliverable(why)) => return self.lose(index, status, why.clone()),
            (held, Body::Promised(..)) => {
                offered::want(self, index, held, message, None);
                return None;
            }
            (_, Body::Offer(_, Some(_))) => {
                let text =
                    "the next message has parts, and is left waiting; probe it, and read those";
                self.complete(
                    index,
                    Err(Error::new(ErrorKind::Declined, text).with_status(status)),
                );
                return Some(message);
            }
            // A corrupt peer's answer may differ from its promise.
            (_, Body::Offer(key, None)) if key.len() != status.len as u64 => {
                return self.fail(
                    index,
                    message,
                    Error::invalid("it is not as long as was promised"),
                );
            }
            (Held::Host(span), _) => Ok(span.region()),
            (Held::Other(boxed), _) => {
                let region = (*boxed).clone();
                self.ops.spare_regions.keep(boxed);
                region
            }
            (Held::Deferred(make), _) => match make(status.len) {
                Ok(made) => {
                    Ok(Region::host(self.ops[index].made.insert(made).0.address, status.len))
                }
                Err(why) => {
                    self.complete(index, Err(why.with_status(status)));
                    return Some(message);
                }
            },
        };
        let region = match region {
            Ok(region) => region,
            Err(why) => return self.fail(index, message, why),
        };
        let room = region.buffer.len() as usize;
        let len = room.min(status.len);
        let buffer = region.buffer.slice(0, len as u64).unwrap_or(region.buffer);
        let lent =
            Lent { region: Region { buffer, ..region }, writable: true, context: index as u64 };
        let transfer = match (&message.body, region.on_host()) {
            (Body::Eager(bytes), host) if host.is_some() || len == 0 => {
                host.inspect(|host| host.write(bytes));
                self.complete_fitting(index, status, room);
                return None;
            }
            // The bytes are on the heap, and stay there in `InTransfer` until the upload ends.
            (Body::Eager(bytes), _) => self.core.upload(bytes.as_ptr(), lent),
            (Body::Offer(key, _), _) => match self.core.peers.reach(message.holder(self.core)) {
                Ok(_) => match check_apart(self.core, lane, key, &buffer) {
                    Ok(()) => self.core.transfer(lane, (key, 0), lent),
                    // The send fails too, since it may block the thread that would hear of this.
                    Err(why) => return self.fail(index, message, why),
                },
                Err(lost) => return self.lose(index, status, lost),
            },
            (Body::Undeliverable(_) | Body::Promised(..), _) => return None,
        };
        let receive = InTransfer { transfer, message, room, abandoned: None, overtime: None };
        self.ops[index].state = State::Receiving(self.ops.spare_transfers.boxed(receive));
        None
    }

    /// Requeues the message of a receive that is withdrawn, at once, so that no later one can
    /// overtake it. Claimed copies only keep the buffer, and the result, waiting.
    pub fn abandon(&mut self, index: usize, why: Error) {
        let State::Receiving(receive) = &mut self.ops[index].state else { return };
        if receive.abandoned.is_none() {
            receive.abandoned = Some(why.clone());
            let (transfer, message) =
                (receive.transfer, Arrived { is_retry: true, ..receive.message.clone() });
            self.core.stop_transfer(transfer, why.clone());
            self.pass_on(message, &why).into_iter().for_each(|it| self.requeue(it));
        }
    }

    /// A message that one receive has given up on is finished by the next, past a timeout or a
    /// cancel, for as long as its sender keeps up. Otherwise a loop of short timeouts would never
    /// end. `is_timer` has that looked at. Returns why to give up now, if that is so.
    pub fn grant_overtime(&mut self, index: usize, why: Error, is_timer: bool) -> Option<Error> {
        let State::Receiving(receive) = &mut self.ops[index].state else { return Some(why) };
        if !receive.message.is_retry || receive.abandoned.is_some() {
            return Some(why);
        }
        let left = self.core.transfers.left(receive.transfer);
        let (why, patience) = match &receive.overtime {
            None => (why, PATIENCE[0]),
            Some(_) if !is_timer => return None,
            Some((why, before)) if left < *before => (why.clone(), PATIENCE[1]),
            Some((why, _)) => return Some(why.clone()),
        };
        receive.overtime = Some((why, left));
        self.ops.set_timer(index, self.core.env.deadline(Some(patience)));
        None
    }

    pub fn on_transferred(&mut self, index: usize, result: Result<Verdict>) {
        let mut receive = match std::mem::replace(&mut self.ops[index].state, State::Moving) {
            State::Receiving(receive) => receive,
            State::Reading(read) => return parts::on_read(self, index, *read, result),
            _ => return,
        };
        let body = std::mem::replace(&mut receive.message.body, Body::Eager(Vec::new()));
        let (message, room) = (Arrived { body, ..receive.message }, receive.room);
        let (abandoned, mut status) = (receive.abandoned.take(), message.status);
        self.ops.spare_transfers.keep(receive);
        match (abandoned, result, &message.body) {
            (Some(why), ..) => return self.complete(index, Err(why.with_status(status))),
            (_, Err(why), _) => {
                return self.fail(index, message, why).into_iter().for_each(|it| self.requeue(it));
            }
            (_, Ok(verdict), Body::Offer(key, _)) => {
                if !self.matching.reads.is_empty() {
                    parts::stop_reads(self, message.arrival);
                }
                let holder = &self.core.peers[lane_of(message.holder(self.core))];
                if !offers::acknowledge(&mut self.core.records, holder, key, verdict) {
                    return drop(self.lose(index, status, withdrawn()));
                }
                if !message.is_returned {
                    status = status.by(verdict);
                }
            }
            _ => {}
        }
        self.complete_fitting(index, status, room);
    }

    /// Fails a receive whose message no other can have.
    #[cold]
    fn lose(&mut self, index: usize, status: Status, why: Error) -> Option<Arrived> {
        self.complete(index, Err(why.having_lost(status)));
        None
    }

    fn fail(&mut self, index: usize, message: Arrived, why: Error) -> Option<Arrived> {
        let (status, left) = (message.status, self.pass_on(message, &why));
        self.complete(
            index,
            Err(if left.is_some() { why.with_status(status) } else { why.having_lost(status) }),
        );
        left
    }

    /// The message of a failed receive waits for another, unless its sender can be told the cause.
    fn pass_on(&mut self, message: Arrived, why: &Error) -> Option<Arrived> {
        let Body::Offer(key, _) = &message.body else { return Some(message) };
        let by_choice = why.is_by_choice();
        match self.core.peers.reach(message.holder(self.core)) {
            Ok(_) if by_choice => return Some(message),
            Err(lost) if by_choice => {
                return Some(Arrived { body: Body::Undeliverable(lost), ..message });
            }
            Ok(lane) => offers::reject(&mut self.core.records, lane, key, why),
            Err(_) => {}
        }
        None
    }

    /// Ends a receive whose buffer has what fits of its message.
    #[inline(always)]
    pub(super) fn complete_fitting(&mut self, index: usize, status: Status, room: usize) {
        let result =
            if status.len <= room { Ok(status) } else { Err(self.truncated(status, room)) };
        self.complete(index, result);
    }

    #[cold]
    fn truncated(&mut self, status: Status, room: usize) -> Error {
        self.core.env.counters.count_received(status.rung());
        let advice = if room == 0 { " (a Vec's length counts, not its capacity)" } else { "" };
        let (len, room) = (Bytes(status.len as u64), Bytes(room as u64));
        let text =
            format!("the message has {len} and the buffer only {room}; the rest was dropped");
        Error::new(ErrorKind::Truncated, text)
            .with_advice(advice.into())
            .with_peer(status.peer)
            .having_lost(status)
    }
}
