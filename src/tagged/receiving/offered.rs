//! The records of messages that are not eager, and the wait for one that was only promised.

use bytemuck::{bytes_of, pod_read_unaligned};
use nearwire_fallback::Verdict;
use nearwire_shm::{Mapped, Memory, Record};

use super::{Receiving, parts};
use crate::link::lane_of;
use crate::link::wire::{self, Checked, Corrupt};
use crate::tagged::envelope::{Envelope, Status};
use crate::tagged::matching::{Arrived, Body};
use crate::tagged::ops::{Held, State};
use crate::tagged::wire::{Promise, kind};
use crate::{Error, Rung};

pub fn on_record(it: &mut Receiving<'_>, record: &Record<Mapped>) -> Checked {
    let (peer, is_answer) = (it.core.peers[record.lane].id, record.head.len() == size_of::<u64>());
    let (len, body) = match record.kind {
        kind::ANNOUNCE => {
            let key = it.core.gpu.announced.read_key(record)?;
            (key.len(), Body::Offer(key, None))
        }
        kind::PARTS => parts::read_record(record)?,
        kind::PROMISE => {
            let malformed = Corrupt("a promise is malformed");
            let mut bytes = [0; size_of::<Promise>()];
            if is_answer || wire::body(record, &mut bytes)?.len() != size_of::<Promise>() {
                return Err(malformed);
            }
            let promise: Promise = pod_read_unaligned(&bytes);
            (promise.len, it.matching.promises.open(peer, promise).ok_or(malformed)?)
        }
        _ => (0, Body::Undeliverable(wire::decode_error(record, peer)?)),
    };
    if is_answer {
        let waiting = it.matching.promises.answer(peer, wire::head(record)?, body);
        resume(it, waiting.ok_or(Corrupt("it kept a promise that it had not made"))?);
    } else {
        let envelope: Envelope = wire::head(record)?;
        let status = Status::new(peer, &envelope, len as usize, false);
        it.arrive(status.by(Verdict::of(Rung::Staged)), envelope.space, body);
    }
    Ok(())
}

/// Asks for a promised message, for its receive or for the read of this part.
pub(super) fn want(
    it: &mut Receiving<'_>,
    index: usize,
    held: Held,
    message: Arrived,
    part: Option<usize>,
) {
    if let Body::Promised(promise, _) = &message.body
        && it.matching.promises.want(message.status.peer, promise.serial, index)
    {
        it.core.records.post(lane_of(message.status.peer), kind::WANT, bytes_of(promise), &[]);
    }
    it.ops[index].state = State::Wanting(Box::new((held, message, part)));
}

/// Ends that wait.
pub fn give_up(it: &mut Receiving<'_>, index: usize, why: Error) {
    let State::Wanting(wanting) = std::mem::replace(&mut it.ops[index].state, State::Moving) else {
        return;
    };
    let (_, message, part) = *wanting;
    it.complete(index, Err(why.with_status(message.status)));
    if part.is_none() {
        it.requeue(message);
    }
}

pub fn on_lost(it: &mut Receiving<'_>, peer: usize, why: &Error) {
    it.matching.lose(it.core, peer, why);
    let waiting = it.matching.promises.answer_all(peer, &Body::Undeliverable(why.clone()));
    resume(it, waiting);
}

/// One whose own message has no answer yet goes back to waiting.
fn resume(it: &mut Receiving<'_>, waiting: Vec<usize>) {
    for index in waiting {
        match std::mem::replace(&mut it.ops[index].state, State::Moving) {
            State::Wanting(wanting) => match *wanting {
                (held, message, Some(part)) => parts::read(it, index, held, message.arrival, part),
                (held, message, None) => {
                    it.deliver(index, held, message).into_iter().for_each(|back| it.requeue(back))
                }
            },
            other => it.ops[index].state = other,
        }
    }
}
