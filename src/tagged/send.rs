//! Sending a message: eagerly if it can be, and otherwise by offering its buffer.
#![allow(unsafe_code, reason = "reads the caller's buffer")]

use bytemuck::bytes_of;
use nearwire_fallback::Verdict;

use super::engine::Engine;
use super::envelope::{Envelope, Filter, Status, To};
use super::kind;
use super::op::{Held, Op, Started, State};
use super::unexpected::FLOODED;
use crate::link::wire::{self};
use crate::link::{MAX_INLINE, Sent, lane_of};
use crate::{Error, ErrorKind, RawBuffer, Result, Rung, Why};

/// From the shared heap, one copy beats two past this length.
const EAGER_FROM_HEAP: usize = 16 << 10;

/// A send that has not reached its peer's lane.
#[derive(Debug)]
pub(super) struct Outgoing {
    held: Held,
    envelope: Envelope,
    len: usize,
    synchronous: bool,
}

/// The verdict on an eager message.
#[inline(always)]
pub(super) fn eager_verdict(staged: bool, len: usize) -> Verdict {
    match staged {
        false => Verdict::of(Rung::Inline),
        true if len > MAX_INLINE => Verdict::of(Rung::Staged).passing(Rung::Inline, Why::TooLarge),
        true => Verdict::of(Rung::Staged).passing(Rung::Inline, Why::SwitchedOff),
    }
}

/// # Safety
/// The range must be host memory that a caller has given us to read, or be empty.
#[inline(always)]
unsafe fn source<'a>((address, len): (u64, usize)) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(address as *const u8, len) } }
}

/// An eager message's record, after that of its preview.
const EAGER: [u8; 2] = [kind::PREVIEW, kind::EAGER];

impl Engine {
    /// Sends a host message if that can be done at once, with no operation to keep.
    #[inline(always)]
    pub fn send_now(&mut self, raw: &RawBuffer, to: &To) -> Option<Status> {
        let lane = self.core.records.clear_lane(to.peer)?;
        if !(raw.is_plain()
            && raw.len < self.inline_below
            && self.blocked.is_empty()
            && !to.synchronous
            && self.core.records.notice(lane) != FLOODED)
        {
            return None;
        }
        // SAFETY: it is host memory that the caller has given us to read.
        let bytes = unsafe { std::slice::from_raw_parts(raw.address as *const u8, raw.len) };
        self.core.records.send_inline(lane, kind::EAGER, bytes_of(&to.envelope), bytes).then(|| {
            self.core.env.counters.count_sent(Rung::Inline);
            Status::new(to.peer, &to.envelope, raw.len, Verdict::of(Rung::Inline))
        })
    }

    /// The same for any eager message, whose kind need not be stated.
    #[inline(always)]
    pub fn send_at_once(&mut self, raw: &RawBuffer, to: &To) -> Option<Status> {
        self.send_now(raw, to).or_else(|| self.send_eager(raw, to))
    }

    #[inline]
    fn send_eager(&mut self, raw: &RawBuffer, to: &To) -> Option<Status> {
        let lane = self.core.records.clear_lane(to.peer)?;
        let first = self.sends.get(lane).is_none_or(|queue| queue.is_empty());
        if !first
            || !self.is_eager(lane, (raw.address, raw.len), to.synchronous)
            || raw.names_stream()
        {
            return None;
        }
        // SAFETY: it is host memory that the caller has given us to read.
        let bytes = unsafe { source(self.hold(raw).plain()?) };
        let staged = self.core.send_soon(lane, EAGER, bytes_of(&to.envelope), bytes).ok()?;
        let verdict = eager_verdict(staged, raw.len);
        self.core.env.counters.count_sent(verdict.rung());
        self.core.env.counters.tracer.eager(to.peer, raw.len, verdict);
        Some(Status::new(to.peer, &to.envelope, raw.len, verdict))
    }

    #[inline(always)]
    fn is_eager(&self, lane: usize, (address, len): (u64, usize), synchronous: bool) -> bool {
        len < self.eager_below
            && !synchronous
            && self.core.records.notice(lane) != FLOODED
            && (len <= EAGER_FROM_HEAP || !self.core.peers[lane].has_heap_route(address, len))
    }

    #[inline(always)]
    pub fn start_send(&mut self, raw: &RawBuffer, to: &To, owned: bool) -> Started {
        match self.send_now(raw, to) {
            Some(status) => Started::Done(Ok(status)),
            None => self.begin_send(*raw, *to, owned),
        }
    }

    #[inline(never)]
    pub fn begin_send(&mut self, raw: RawBuffer, to: To, owned: bool) -> Started {
        let (raw, to) = (&raw, &to);
        if raw.is_plain()
            && let Some(status) = self.send_eager(raw, to)
        {
            return Started::Done(Ok(status));
        }
        let filter = Filter::of(to);
        let lane = match self.core.peers.reach(to.peer) {
            Ok(lane) => lane,
            Err(error) => return Started::Done(self.outcome(true, &filter, Err(error))),
        };
        let held = self.hold(raw);
        if let Some(why) = held.refusal() {
            return Started::Done(self.outcome(true, &filter, Err(why)));
        }
        let outgoing =
            Outgoing { held, envelope: to.envelope, len: raw.len, synchronous: to.synchronous };
        let first = self.sends.get(lane).is_none_or(|queue| queue.is_empty());
        let index = self.ops.next_index();
        let state = match first.then(|| self.try_send(to.peer, &outgoing, index)).flatten() {
            Some(State::Done(result)) => return Started::Done(self.outcome(true, &filter, result)),
            Some(state) => {
                self.let_go(outgoing.held);
                state
            }
            None => State::Queued(outgoing),
        };
        if !matches!(state, State::Offered(..)) {
            if self.sends.len() <= lane {
                self.sends.resize_with(lane + 1, Default::default);
            }
            if !self.blocked.contains(&lane) {
                self.blocked.push(lane);
            }
            self.sends[lane].push_back(index);
        }
        let deadline = self.core.env.deadline(to.timeout);
        Started::Pending(self.ops.insert(|| Op::new(state, filter, true, owned, deadline)))
    }

    /// The next state of a send that is first in line, or `None` if it must wait for room.
    fn try_send(&mut self, peer: usize, outgoing: &Outgoing, index: usize) -> Option<State> {
        let (Outgoing { envelope, len, .. }, lane) = (outgoing, lane_of(peer));
        let head = bytes_of(envelope);
        let status = |staged| Status::new(peer, envelope, *len, eager_verdict(staged, *len));
        let plain =
            outgoing.held.plain().filter(|plain| self.is_eager(lane, *plain, outgoing.synchronous));
        let Some(plain) = plain else {
            let offered = self.announce(lane, outgoing, index);
            return Some(
                offered.map_or_else(
                    |why| State::Done(Err(why)),
                    |it| State::Offered(it, status(true)),
                ),
            );
        };
        self.core.records.clear_lane(peer)?;
        // SAFETY: it is host memory that the caller has given us to read.
        let bytes = unsafe { source(plain) };
        let sent = self.core.records.send(lane, EAGER, head, bytes);
        if sent != Sent::Full {
            self.core.env.counters.tracer.eager(peer, *len, status(sent != Sent::Inline).verdict);
        }
        match sent {
            Sent::Inline | Sent::Staged => Some(State::Done(Ok(status(sent == Sent::Staged)))),
            Sent::Trickling => Some(State::Trickling(status(true))),
            Sent::Full => None,
        }
    }

    fn announce(&mut self, lane: usize, outgoing: &Outgoing, index: usize) -> Result<usize> {
        let head = bytes_of(&outgoing.envelope);
        self.core.gpu.role.take_if_back(lane);
        let region = outgoing.held.region();
        match region.and_then(|region| self.core.expose(region, false, Some(lane), index as u64)) {
            Ok((exposure, key)) => {
                key.with_bytes(|key| self.core.records.post(lane, kind::ANNOUNCE, head, key));
                Ok(exposure)
            }
            // The caller can send it again once some of its other sends have ended.
            Err(why) if why.kind() == ErrorKind::Limit => Err(why),
            Err(why) => {
                // The receive that waits for this message is told too.
                self.core.records.post(lane, kind::SPOILT, head, &wire::encode_error(&why));
                Err(why)
            }
        }
    }

    /// Moves the sends that wait for room, and returns whether any did.
    pub fn flush_sends(&mut self) -> bool {
        let (mut moved, mut at) = (false, 0);
        while let Some(&lane) = self.blocked.get(at) {
            match self.sends[lane].front().copied() {
                None => drop(self.blocked.swap_remove(at)),
                Some(index) if self.advance(lane, index) => moved = true,
                Some(_) => at += 1,
            }
        }
        moved
    }

    /// Moves on the first send in a lane's queue, and returns whether it did.
    fn advance(&mut self, lane: usize, index: usize) -> bool {
        // The sends to a peer that is lost fail with the event that says so.
        let peer =
            self.ops[index].filter.source().filter(|peer| self.core.peers.reach(*peer).is_ok());
        let Some(peer) = peer else { return false };
        let (next, moved) = match std::mem::replace(&mut self.ops[index].state, State::Moving) {
            State::Queued(outgoing) => match self.try_send(peer, &outgoing, index) {
                Some(next) => (next, true),
                None => (State::Queued(outgoing), false),
            },
            State::Trickling(status) if !self.core.records.is_trickling(lane) => {
                (State::Done(Ok(status)), true)
            }
            other => (other, false),
        };
        if matches!(next, State::Done(_) | State::Offered(..)) {
            self.sends[lane].pop_front();
        }
        match next {
            State::Done(result) => self.complete(index, result),
            next => self.ops[index].state = next,
        }
        moved
    }

    /// Takes a send out of its peer's queue.
    pub fn unqueue(&mut self, index: usize, why: Error) {
        let Some(peer) = self.ops[index].filter.source() else { return };
        let mut result = Err(why);
        if let (State::Trickling(status), Ok(lane)) =
            (&self.ops[index].state, self.core.peers.reach(peer))
        {
            match self.core.records.is_trickling(lane) {
                true => self.core.records.stop_trickling(lane),
                false => result = Ok(*status),
            }
        }
        let queue = &mut self.sends[lane_of(peer)];
        queue.iter().position(|other| *other == index).and_then(|at| queue.remove(at));
        self.complete(index, result);
    }
}
