//! Reading a claimed message part by part. Its sender hears nothing until it is consumed, so up to
//! then either side can still take all of it back.

use nearwire_fallback::Verdict;
use nearwire_shm::{Mapped, Record};

use super::deliver::check_apart;
use super::{Receiving, offered};
use crate::error::Bytes;
use crate::link::wire::{Checked, Corrupt};
use crate::link::{Key, Lent, lane_of, offers, withdrawn};
use crate::memory::{Region, copy_of};
use crate::tagged::matching::{Body, Parts};
use crate::tagged::ops::{Held, Kind, Read, State};
use crate::{Error, ErrorKind, MAX_PARTS, Message, Result, Status};

/// The most that a manifest has beside its first part, and so beside what its reader has asked for.
const MAX_KEY_BYTES: u64 = (MAX_PARTS * (size_of::<u16>() + Key::MAX_BYTES)) as u64;

/// The length of the first part, and the body.
pub(super) fn read_record(record: &Record<Mapped>) -> Checked<(u64, Body)> {
    copy_of(&record.body).and_then(|it| parse(&it)).ok_or(Corrupt("it announced parts wrongly"))
}

fn parse(bytes: &[u8]) -> Option<(u64, Body)> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (len, (key, copy)) = (u64::from_ne_bytes(*len), rest.split_at_checked(Key::HOST_BYTES)?);
    let key = Key::from_bytes(key).ok()?;
    key.len().checked_sub(len).filter(|keys| *keys <= MAX_KEY_BYTES)?;
    let manifest = match copy.len() as u64 == key.len() {
        true => Some(split_manifest(copy.to_vec(), len as usize)?),
        false => None,
    };
    Some((len, Body::Offer(key, Some(Box::new(Parts { manifest })))))
}

fn split_manifest(mut bytes: Vec<u8>, first_len: usize) -> Option<(Vec<u8>, Vec<Key>)> {
    let (mut keys, mut rest) = (Vec::new(), bytes.get(first_len..)?);
    while let Some((len, more)) = rest.split_first_chunk() {
        let key;
        (key, rest) = more.split_at_checked(u16::from_ne_bytes(*len).into())?;
        keys.push(Key::from_bytes(key).ok()?);
    }
    bytes.truncate(first_len);
    Some((bytes, keys))
}

/// Starts the operation that reads a part.
pub fn read(it: &mut Receiving<'_>, index: usize, held: Held, arrival: u64, part: usize) {
    if let Ok(message) = it.matching.probed(arrival) {
        message.take_answer(it.core);
        if matches!(message.body, Body::Promised(..)) {
            let message = message.clone();
            return offered::want(it, index, held, message, Some(part));
        }
    }
    match held.region().and_then(|region| begin(it, index, region, arrival, part)) {
        Ok(State::Done(result)) => it.complete(index, result),
        Ok(reading) => it.ops[index].state = reading,
        Err(why) => it.complete(index, Err(why)),
    }
}

fn begin(
    it: &mut Receiving<'_>,
    index: usize,
    region: Region,
    arrival: u64,
    part: usize,
) -> Result<State> {
    let message = it.matching.probed(arrival)?;
    let missing = |count| {
        Error::invalid(format!(
            "there is no part {part} among the {count} that are known; read part 0 first"
        ))
    };
    // The key to get it with, or else its bytes, and whether the key is that of a manifest.
    let (source, is_manifest) = match (&message.body, part.checked_sub(1)) {
        (Body::Undeliverable(why), _) => return Err(why.clone()),
        (Body::Eager(bytes), None) => (Err(bytes), false),
        (Body::Offer(key, None), None) => (Ok(key), false),
        (Body::Offer(key, Some(parts)), later) => match (&parts.manifest, later) {
            (Some((first, _)), None) => (Err(first), false),
            (Some((_, keys)), Some(at)) => {
                (Ok(keys.get(at).ok_or_else(|| missing(1 + keys.len()))?), false)
            }
            (None, None) => (Ok(key), true),
            (None, Some(_)) => return Err(missing(1)),
        },
        _ => return Err(missing(1)),
    };
    let len = source.ok().filter(|_| !is_manifest).map_or(message.status.len as u64, Key::len);
    let status = message.status.with_len(len as usize);
    let Some(buffer) = region.buffer.slice(0, len) else {
        let room = Bytes(region.buffer.len());
        return Err(Error::invalid(format!(
            "part {part} has {} and the buffer only {room}",
            Bytes(len)
        )));
    };
    let host = || {
        region.on_host().ok_or_else(|| {
            Error::invalid("part 0 is read into host memory that waits for no stream")
        })
    };
    let key = match source {
        Ok(key) => key,
        Err(bytes) => {
            return host().map(|host| host.write(bytes)).map(|()| State::Done(Ok(status)));
        }
    };
    let (mut region, mut manifest) = (Region { buffer, ..region }, None);
    if is_manifest {
        let no_memory =
            |()| Error::new(ErrorKind::System, "there is no memory for its list of parts");
        let mut bytes =
            bytemuck::allocation::try_zeroed_vec(key.len() as usize).map_err(no_memory)?;
        region = Region::host(bytes.as_mut_ptr() as u64, bytes.len());
        manifest = Some((bytes, host()?));
    }
    let lane = it.core.peers.reach(message.holder(it.core))?;
    check_apart(it.core, lane, key, &region.buffer)?;
    let transfer =
        it.core.transfer(lane, (key, 0), Lent { region, writable: true, context: index as u64 });
    it.matching.reads.insert((arrival, index));
    Ok(State::Reading(Box::new(Read { transfer, arrival, status, manifest })))
}

pub(super) fn on_read(it: &mut Receiving<'_>, index: usize, read: Read, result: Result<Verdict>) {
    let Read { arrival, status, manifest, .. } = read;
    it.matching.reads.remove(&(arrival, index));
    let mut message = it.matching.probed(arrival).ok();
    let result = result.and_then(|verdict| {
        let Some((bytes, first)) = manifest else { return Ok(verdict) };
        let malformed = || Error::invalid("its list of parts is malformed");
        let manifest = split_manifest(bytes, status.len).ok_or_else(malformed)?;
        first.write(&manifest.0);
        if let Some(Body::Offer(_, Some(parts))) = message.as_mut().map(|it| &mut it.body) {
            parts.manifest = Some(manifest);
        }
        Ok(verdict)
    });
    match (message, &result) {
        (Some(message), Ok(verdict)) if message.longest_read.0 as usize <= status.len => {
            message.longest_read = (status.len.try_into().unwrap_or(u32::MAX), *verdict);
        }
        // The message is lost, and its sender is told why.
        (Some(message), Err(why)) if !why.is_by_choice() => {
            if let (Body::Offer(key, _), Ok(lane)) =
                (&message.body, it.core.peers.reach(message.holder(it.core)))
            {
                offers::reject(&mut it.core.records, lane, key, why);
                message.body = Body::Undeliverable(why.clone());
            }
        }
        _ => {}
    }
    it.complete(index, result.map(|verdict| status.by(verdict)));
}

/// The lengths of the parts after the first.
pub fn lens(it: &mut Receiving<'_>, message: &Message) -> Result<Vec<usize>> {
    let keys = match &it.matching.probed(message.arrival)?.body {
        Body::Undeliverable(why) => return Err(why.clone().with_status(message.status)),
        Body::Offer(_, Some(parts)) => parts.manifest.as_ref().map(|it| &it.1[..]),
        Body::Promised(..) => None,
        Body::Eager(_) | Body::Offer(_, None) => Some(&[][..]),
    };
    let keys = keys.ok_or_else(|| Error::invalid("read part 0 before asking for the others"))?;
    Ok(keys.iter().map(|key| key.len() as usize).collect())
}

/// Comes before a message's receipt, on which its sender frees the buffer without a look at the seats.
pub(super) fn stop_reads(it: &mut Receiving<'_>, arrival: u64) {
    for (_, index) in it.matching.reads.range((arrival, 0)..=(arrival, usize::MAX)) {
        if let State::Reading(read) = &it.ops[*index].state {
            let why = Error::new(ErrorKind::Cancelled, "its message was received meanwhile");
            if !it.core.transfers.let_finish(read.transfer, &why) {
                it.core.stop_transfer(read.transfer, why);
            }
        }
    }
}

/// Ends a claimed message as delivered.
pub fn consume(it: &mut Receiving<'_>, message: &Message) -> Result<Status> {
    stop_reads(it, message.arrival);
    let filter = message.claimed().filter;
    let result = it.matching.probed(message.arrival).and_then(|message| {
        message.take_answer(it.core);
        let verdict = Some(message.longest_read).filter(|_| !message.is_returned);
        let status = message.status.by(verdict.map_or(message.status.verdict(), |it| it.1));
        Ok(match &message.body {
            Body::Promised(..) => return Err(Error::invalid("read part 0 before consuming it")),
            Body::Eager(_) => Ok(status),
            Body::Offer(key, _) => {
                let holder = &it.core.peers[lane_of(message.holder(it.core))];
                let is_delivered =
                    offers::acknowledge(&mut it.core.records, holder, key, status.verdict());
                if is_delivered { Ok(status) } else { Err(withdrawn().with_status(status)) }
            }
            Body::Undeliverable(why) => Err(why.clone().with_status(status)),
        })
    });
    let result = result.inspect(|_| drop(it.matching.release_probed(it.core, message.arrival)));
    Kind::Receive.outcome(&filter, result.flatten(), &mut it.core.env.counters)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_manifest_longer_than_the_most_parts_make_it_is_refused() {
        let announce = |manifest_len: u64| {
            // The length of the first part, and then a key's generation, address and length.
            let mut bytes = [8, 1, 4096, manifest_len].map(u64::to_ne_bytes).concat();
            bytes.resize(8 + Key::HOST_BYTES, 0);
            parse(&bytes).is_some()
        };
        assert_eq!([7, 8, 1 << 20, 1 << 40].map(announce), [false, true, true, false]);
    }
}
