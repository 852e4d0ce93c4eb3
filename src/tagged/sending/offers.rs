//! Messages whose bytes stay here until a receive gets them: their offers, parts and promises.

use std::collections::VecDeque;

use bytemuck::bytes_of;
use nearwire_fallback::Verdict;
use rustc_hash::FxHashMap;

use super::SURELY_EAGER;
use crate::link::{Core, Key, Lent, lane_of, wire, withdrawn};
use crate::memory::Region;
use crate::tagged::envelope::{Envelope, Status};
use crate::tagged::ops::{Ops, State};
use crate::tagged::wire::{Promise, kind};
use crate::{Error, ErrorKind, MAX_PARTS, Result};

/// The exposures that only wanted messages get, so that no number of unmatched ones blocks those.
const FOR_WANTED: usize = 2 * MAX_PARTS;

/// What a message has beside its first part.
struct Parts {
    /// The first part, and then the keys of the others. It is what the message offers.
    manifest: Vec<u8>,
    regions: Vec<Region>,
    exposures: Vec<usize>,
    /// How the offer has ended, and how many parts are still in use.
    ending: Option<(Result<Status>, usize)>,
}

#[derive(Default)]
pub struct Offers {
    /// By operation.
    parts: FxHashMap<usize, Parts>,
    wanted: VecDeque<Promise>,
    /// More exposures that only wanted messages get. Only a simulation has any.
    withheld: usize,
}

impl Offers {
    #[cfg(feature = "sim")]
    pub fn promise_past(&mut self, core: &Core, exposures: usize) {
        self.withheld = core.exposures.room() - FOR_WANTED - exposures;
    }

    /// Returns the region of the first part.
    pub(super) fn hold_parts(
        &mut self,
        index: usize,
        first: Vec<u8>,
        regions: Vec<Region>,
    ) -> Result<Region> {
        if regions.len() >= MAX_PARTS {
            return Err(Error::new(
                ErrorKind::Limit,
                format!("a message has at most {MAX_PARTS} parts"),
            ));
        }
        let region = Region::host(first.as_ptr() as u64, first.len());
        self.parts
            .insert(index, Parts { manifest: first, regions, exposures: Vec::new(), ending: None });
        Ok(region)
    }

    #[inline]
    pub(super) fn forget_parts(&mut self, index: usize) {
        if !self.parts.is_empty() {
            self.parts.remove(&index);
        }
    }

    #[inline]
    fn exposures_for(&self, index: usize) -> usize {
        if self.parts.is_empty() {
            1
        } else {
            self.parts.get(&index).map_or(1, |it| 1 + it.regions.len())
        }
    }

    /// Tells a peer of a message, and returns the next state of its send.
    #[inline]
    pub(super) fn offer(
        &mut self,
        core: &mut Core,
        ops: &mut Ops,
        region: &Result<Region>,
        (peer, envelope): (usize, &Envelope),
        (index, serial): (usize, u64),
    ) -> State {
        match region {
            Ok(region)
                if core.exposures.room()
                    < FOR_WANTED + self.withheld + self.exposures_for(index) =>
            {
                let promise = Promise { index: index as u64, serial, len: region.buffer.len() };
                core.records.post(
                    lane_of(peer),
                    kind::PROMISE,
                    bytes_of(envelope),
                    bytes_of(&promise),
                );
                State::Promised(ops.hold(Ok(*region)), *envelope)
            }
            _ => self.announce(core, region.clone(), (peer, envelope), bytes_of(envelope), index),
        }
    }

    #[inline]
    fn announce(
        &mut self,
        core: &mut Core,
        region: Result<Region>,
        (peer, envelope): (usize, &Envelope),
        head: &[u8],
        index: usize,
    ) -> State {
        let (lane, context) = (lane_of(peer), index as u64);
        core.gpu.role.take_if_back(lane);
        let parts = if self.parts.is_empty() { None } else { self.parts.get_mut(&index) };
        let offered = region.and_then(|region| {
            let status = Status::new(peer, envelope, region.buffer.len() as usize, true);
            if let Some(parts) = parts {
                return parts
                    .announce(core, lane, head, context)
                    .map(|it| State::Offered(it, status));
            }
            let (exposure, key) =
                core.expose(Lent { region, writable: false, context }, Some(lane))?;
            key.with_bytes(|key| core.records.post(lane, kind::ANNOUNCE, head, key));
            core.feed_ahead(lane, &key, &region.buffer);
            Ok(State::Offered(exposure, status))
        });
        offered.unwrap_or_else(|why| {
            // The receive that waits for this message is told too.
            core.records.post(lane, kind::UNDELIVERABLE, head, &wire::encode_error(&why));
            match self.parts.get_mut(&index).filter(|it| !it.exposures.is_empty()) {
                Some(parts) => parts.release(core, Err(why)),
                None => State::Done(Err(why)),
            }
        })
    }

    /// Puts a send in its next state, which may be its last.
    #[inline]
    pub(super) fn advance(&mut self, core: &mut Core, ops: &mut Ops, index: usize, next: State) {
        let State::Done(result) = next else { return ops[index].state = next };
        self.forget_parts(index);
        ops.complete(index, result, &mut core.env.counters);
    }

    #[inline]
    pub fn on_ended(
        &mut self,
        core: &mut Core,
        ops: &mut Ops,
        index: usize,
        result: Result<Verdict>,
    ) {
        let State::Offered(_, status) = ops[index].state else { return };
        let result = result.map(|verdict| status.by(verdict));
        if self.parts.is_empty() {
            return ops.complete(index, result, &mut core.env.counters);
        }
        let next = match self.parts.get_mut(&index) {
            Some(parts) if !parts.exposures.is_empty() => parts.release(core, result),
            _ => State::Done(result),
        };
        self.advance(core, ops, index, next);
    }

    /// No copy can touch one of a message's parts any more.
    pub fn on_part_released(&mut self, core: &mut Core, ops: &mut Ops, index: usize) {
        let Some((result, left)) = self.parts.get_mut(&index).and_then(|it| it.ending.as_mut())
        else {
            return;
        };
        *left -= 1;
        if *left == 0 {
            let result = result.clone();
            self.advance(core, ops, index, State::Done(result));
        }
    }

    pub fn on_wanted(&mut self, ops: &Ops, peer: usize, promise: Promise) {
        // It may have been withdrawn meanwhile.
        if is_open(ops, &promise) && ops[promise.index as usize].filter.source() == Some(peer) {
            self.wanted.push_back(promise);
        }
    }

    #[inline(always)]
    pub(super) fn any_wanted(&self) -> bool {
        !self.wanted.is_empty()
    }

    /// Announces the wanted messages that there is room for, and returns whether there were any.
    pub(super) fn keep_promises(&mut self, core: &mut Core, ops: &mut Ops) -> bool {
        let before = self.wanted.len();
        while let Some(&promise @ Promise { index, serial, .. }) = self.wanted.front() {
            let (index, op) = (index as usize, &ops[index as usize]);
            if let (true, &State::Promised(ref held, envelope), Some(peer)) =
                (is_open(ops, &promise), &op.state, op.filter.source())
                && core.peers.reach(peer).is_ok()
            {
                if core.exposures.room() < self.exposures_for(index) {
                    break;
                }
                let next =
                    self.announce(core, held.region(), (peer, &envelope), bytes_of(&serial), index);
                self.advance(core, ops, index, next);
            }
            self.wanted.pop_front();
        }
        self.wanted.len() != before
    }
}

fn is_open(ops: &Ops, promise: &Promise) -> bool {
    ops.get(promise.index as usize)
        .is_some_and(|op| matches!(op.state, State::Promised(..)) && op.order == promise.serial)
}

/// Tells a peer that a promised message is withdrawn.
pub(super) fn retract(core: &mut Core, lane: usize, serial: u64) {
    core.records.post(
        lane,
        kind::UNDELIVERABLE,
        bytes_of(&serial),
        &wire::encode_error(&withdrawn()),
    );
}

impl Parts {
    /// Returns the exposure of the manifest.
    fn announce(
        &mut self,
        core: &mut Core,
        lane: usize,
        head: &[u8],
        context: u64,
    ) -> Result<usize> {
        let first_len = self.manifest.len() as u64;
        for &region in &self.regions {
            let (exposure, key) = core.expose(Lent { region, writable: false, context }, None)?;
            self.exposures.push(exposure);
            key.with_bytes(|key| {
                self.manifest.extend([&(key.len() as u16).to_ne_bytes(), key].into_iter().flatten())
            });
        }
        let region = Region::host(self.manifest.as_ptr() as u64, self.manifest.len());
        let (exposure, key) = core.expose(Lent { region, writable: false, context }, Some(lane))?;
        let mut body = [bytes_of(&first_len), &key.to_bytes()].concat();
        // With a copy of the manifest, the receiver needs us no more than for its parts.
        let (records, without) = (&mut core.records, size_of::<u64>() + Key::HOST_BYTES);
        if !records.has_backlog(lane)
            && records.notice(lane) == 0
            && without + self.manifest.len() <= SURELY_EAGER
        {
            body.extend(&self.manifest);
            if records.send_whole(lane, [kind::IGNORED, kind::PARTS], head, &body[..]).is_ok() {
                return Ok(exposure);
            }
        }
        records.post(lane, kind::PARTS, head, &body[..without]);
        Ok(exposure)
    }

    fn release(&mut self, core: &mut Core, result: Result<Status>) -> State {
        self.ending = Some((result, self.exposures.len()));
        self.exposures.iter().for_each(|&exposure| core.end_exposure(exposure, None));
        State::Releasing
    }
}
