//! Sending a message: eagerly if it can be, and otherwise by offering its buffer.

mod offers;

use std::collections::VecDeque;

use bytemuck::bytes_of;
use nearwire_layout::End;
use nearwire_shm::LOST;

pub use self::offers::Offers;
use super::envelope::{Envelope, Filter, Status, To};
use super::ops::{Kind, Op, Ops, Started, State};
use super::wire::{CLOSING, kind};
use crate::link::{Body, Core, Sent, lane_of};
use crate::memory::Region;
use crate::{Error, ErrorKind, RawBuffer, Result, Rung};

/// From the shared heap, one copy beats two past this length.
const EAGER_FROM_HEAP: usize = 16 << 10;
/// A longer message is eager only if it is contiguous and staging buffers are free for it at once.
/// In a stream, among many peers or with packing to overlap, an offer is quicker.
const SURELY_EAGER: usize = 64 << 10;

pub struct Sending {
    pub offers: Offers,
    /// By lane: the index and the serial of each send that waits for room, or behind one that does.
    /// Those that were withdrawn are dropped as they come to the front.
    queues: Vec<VecDeque<(usize, u64)>>,
    /// The lanes that have any.
    blocked: Vec<usize>,
    /// The longest eager message, plus one, and the same for one that `send_now` takes.
    eager_below: usize,
    quick_below: usize,
}

impl Sending {
    pub fn new(Core { env, records, .. }: &Core) -> Self {
        let eager_below = env.settings.eager_limit.min(records.max_body() as u64) as usize + 1;
        // The quickest way to send has no test for tracing, so a traced endpoint goes round it.
        let is_quick = env.settings.rungs.has(Rung::Inline) && !env.counters.tracer.is_followed();
        let quick_below = if is_quick { eager_below.min(EAGER_FROM_HEAP + 1) } else { 0 };
        let (offers, queues, blocked) = Default::default();
        Self { offers, queues, blocked, eager_below, quick_below }
    }

    #[inline(always)]
    pub fn is_blocked(&self) -> bool {
        !self.blocked.is_empty() || self.offers.any_wanted()
    }

    fn has_queue(&self, peer: usize) -> bool {
        self.queues.get(lane_of(peer)).is_some_and(|queue| !queue.is_empty())
    }

    /// Sends a short message, if that can be done at once.
    ///
    /// It is inlined so that its status stays in registers. A wide load of what narrow stores have
    /// just written waits for all earlier stores, and so for the message to cross to the peer.
    #[inline(always)]
    pub fn send_now(&self, core: &mut Core, raw: &RawBuffer, to: &To) -> Option<Status> {
        let (span, lane) = (raw.span()?, core.records.clear_lane(to.peer)?);
        if !self.blocked.is_empty() || to.synchronous || core.records.notice(lane) != 0 {
            return None;
        }
        let (envelope, body) = (to.envelope, span.bytes());
        if body.len() >= self.quick_below {
            return None;
        }
        let staged =
            !core.records.send_in_slot(lane, kind::EAGER, bytes_of(&envelope), [body, &[]])
                && send_past_slot(core, lane, bytemuck::cast(envelope), body)?;
        core.env.counters.count_sent(if staged { Rung::Staged } else { Rung::Inline });
        Some(Status::new(to.peer, &to.envelope, body.len(), staged))
    }

    /// The same for any eager message, whose kind need not be stated.
    #[inline]
    pub fn try_send(&self, core: &mut Core, raw: &RawBuffer, to: &To) -> Option<Status> {
        let lane = core.records.clear_lane(to.peer)?;
        if self.has_queue(to.peer)
            || raw.names_stream()
            || !self.is_eager(core, lane, (raw.end(), raw.len), to.synchronous)
        {
            return None;
        }
        let (status, _) = match raw.span() {
            Some(span) => send_eager(core, to.peer, &to.envelope, span.bytes(), false),
            None => send_if_on_host(core, raw, to),
        }?;
        core.env.counters.count_sent(status.rung());
        Some(status)
    }

    #[inline(always)]
    fn is_eager(&self, core: &Core, lane: usize, (end, len): (End, usize), waits: bool) -> bool {
        len < self.eager_below
            && !waits
            && core.records.notice(lane) == 0
            && (len <= EAGER_FROM_HEAP || !core.peers[lane].has_heap_route(end, len))
            && (len <= SURELY_EAGER || end.1.is_contiguous() && !core.exposures.has_offers_to(lane))
    }

    #[inline(always)]
    pub fn begin(
        &mut self,
        core: &mut Core,
        ops: &mut Ops,
        raw: &RawBuffer,
        to: &To,
        owned: bool,
    ) -> Started {
        if let Some(status) = raw.is_plain().then(|| self.try_send(core, raw, to)).flatten() {
            return Started::Done(Ok(status));
        }
        let admitted = check_open(core, to.peer).and_then(|()| admit(core, raw));
        self.enter(core, ops, admitted, to, owned)
    }

    /// Starts a message whose first part is `first`.
    pub fn begin_parts(
        &mut self,
        core: &mut Core,
        ops: &mut Ops,
        first: Vec<u8>,
        parts: &[RawBuffer],
        to: &To,
    ) -> Started {
        let regions = parts.iter().map(|raw| core.gpu.admit(raw, &core.env)).collect::<Result<_>>();
        let admitted = check_open(core, to.peer)
            .and(regions)
            .and_then(|it| self.offers.hold_parts(ops.next_index(), first, it));
        self.enter(
            core,
            ops,
            admitted.map(Ok),
            &to.synchronous(),
            parts.iter().all(|raw| raw.contained),
        )
    }

    /// After the outer error no receive hears of the message.
    #[inline(always)]
    fn enter(
        &mut self,
        core: &mut Core,
        ops: &mut Ops,
        admitted: Result<Result<Region>>,
        to: &To,
        owned: bool,
    ) -> Started {
        let (filter, lane, id) = (Filter::of(to), lane_of(to.peer), (ops.next_index(), ops.tick()));
        let state = match admitted {
            Ok(region) if self.has_queue(to.peer) => {
                State::Queued(ops.hold(region), to.envelope, to.synchronous)
            }
            Ok(region) => self
                .dispatch(core, ops, &region, (to.peer, &to.envelope, to.synchronous), id)
                .unwrap_or_else(|| State::Queued(ops.hold(region), to.envelope, to.synchronous)),
            Err(why) => State::Done(Err(why)),
        };
        match state {
            State::Done(result) => {
                self.offers.forget_parts(id.0);
                return Started::Done(Kind::Send.outcome(&filter, result, &mut core.env.counters));
            }
            State::Queued(..) | State::Trickling(_) => {
                self.queues.resize_with(self.queues.len().max(lane + 1), VecDeque::new);
                if !self.blocked.contains(&lane) {
                    self.blocked.push(lane);
                }
                self.queues[lane].push_back(id);
            }
            _ => {}
        }
        let index = ops.insert(|| Op::new(state, Kind::Send, filter, owned));
        ops[index].order = id.1;
        ops.set_timer(index, core.env.deadline(to.timeout));
        Started::Pending(index)
    }

    /// The next state of a send that is first in line, or `None` if it must wait for room.
    fn dispatch(
        &mut self,
        core: &mut Core,
        ops: &mut Ops,
        region: &Result<Region>,
        (peer, envelope, synchronous): (usize, &Envelope, bool),
        id: (usize, u64),
    ) -> Option<State> {
        let lane = lane_of(peer);
        if let Ok(region) = region
            && let Some(bytes) = region.on_host()
            && self.is_eager(core, lane, (region.buffer.at(0), bytes.len()), synchronous)
        {
            let is_clear = core.records.clear_lane(peer).is_some();
            match is_clear.then(|| send_eager(core, peer, envelope, bytes, true)).flatten() {
                Some((status, Sent::Trickling)) => return Some(State::Trickling(status)),
                Some((status, _)) => return Some(State::Done(Ok(status))),
                None if bytes.len() <= SURELY_EAGER => return None,
                None => {}
            }
        }
        Some(self.offers.offer(core, ops, region, (peer, envelope), id))
    }

    /// Moves the sends that wait for room, and returns whether any did.
    pub fn flush(&mut self, core: &mut Core, ops: &mut Ops) -> bool {
        let (mut moved, mut at) = (self.offers.keep_promises(core, ops), 0);
        while let Some(&lane) = self.blocked.get(at) {
            let Some(&(index, serial)) = self.queues[lane].front() else {
                self.blocked.swap_remove(at);
                continue;
            };
            if !ops[index].is_pending_send() || ops[index].order != serial {
                self.queues[lane].pop_front();
            } else if let Some(next) = self.next_state(core, ops, index) {
                moved = true;
                self.queues[lane].pop_front_if(|_| !matches!(next, State::Trickling(_)));
                self.offers.advance(core, ops, index, next);
            } else {
                at += 1;
            }
        }
        moved
    }

    fn next_state(&mut self, core: &mut Core, ops: &mut Ops, index: usize) -> Option<State> {
        // The sends to a peer that is lost or closing fail with the news of that.
        let peer = ops[index].filter.source().filter(|peer| check_open(core, *peer).is_ok())?;
        match ops[index].state {
            State::Queued(ref held, envelope, synchronous) => {
                let (region, id) = (held.region(), (index, ops[index].order));
                self.dispatch(core, ops, &region, (peer, &envelope, synchronous), id)
            }
            State::Trickling(status) if !core.records.is_trickling(lane_of(peer)) => {
                Some(State::Done(Ok(status)))
            }
            _ => None,
        }
    }

    /// Ends a send that has not been offered.
    pub fn unqueue(&mut self, core: &mut Core, ops: &mut Ops, index: usize, why: Error) {
        let (op, mut result) = (&ops[index], Err(why));
        match (&op.state, op.filter.source().map(|peer| core.peers.reach(peer))) {
            (State::Trickling(_), Some(Ok(lane))) if core.records.is_trickling(lane) => {
                core.records.stop_trickling(lane)
            }
            (State::Trickling(status), Some(Ok(_))) => result = Ok(*status),
            (State::Promised(..), Some(Ok(lane))) => offers::retract(core, lane, op.order),
            _ => {}
        }
        self.offers.advance(core, ops, index, State::Done(result));
    }
}

/// Fails unless a peer may yet receive a message.
#[inline]
fn check_open(core: &Core, peer: usize) -> Result<()> {
    let notice = core.records.notice(core.peers.reach(peer)?);
    if notice & (CLOSING | LOST) == 0 { Ok(()) } else { Err(peer_closed(peer)) }
}

pub fn peer_closed(peer: usize) -> Error {
    Error::new(ErrorKind::PeerLost, "the peer exited or closed its endpoint").with_peer(peer)
}

/// The outer error refuses the call before it can touch a message, as during a graph capture.
#[inline(always)]
fn admit(core: &mut Core, raw: &RawBuffer) -> Result<Result<Region>> {
    match core.gpu.admit(raw, &core.env) {
        Err(why) if why.kind() == ErrorKind::InvalidInput => Err(why),
        region => Ok(region),
    }
}

/// Returns whether it was staged. As a number, the envelope comes in registers.
#[inline(never)]
fn send_past_slot(core: &mut Core, lane: usize, envelope: u128, body: &[u8]) -> Option<bool> {
    // Twice, since the copy whose address goes to another function must lie in memory.
    let kinds = [kind::PREVIEW, kind::EAGER];
    match core.records.is_inline(body.len()) {
        true => core.records.send_whole(lane, kinds, &envelope.to_ne_bytes(), body).ok(),
        false => core.records.send_whole(lane, kinds, &envelope.to_ne_bytes(), body).ok(),
    }
}

#[inline(never)]
fn send_if_on_host(core: &mut Core, raw: &RawBuffer, to: &To) -> Option<(Status, Sent)> {
    let bytes = core.gpu.admit(raw, &core.env).ok()?.on_host()?;
    send_eager(core, to.peer, &to.envelope, bytes, false)
}

/// Sends an eager message on a clear lane, unless that is full. Only an operation can trickle.
#[inline(always)]
fn send_eager(
    core: &mut Core,
    peer: usize,
    envelope: &Envelope,
    body: impl Body,
    is_operation: bool,
) -> Option<(Status, Sent)> {
    let (lane, kinds) = (lane_of(peer), [kind::PREVIEW, kind::EAGER]);
    let head = bytes_of(envelope);
    let place = |staged| if staged { Sent::Staged } else { Sent::Inline };
    let sent = match is_operation {
        _ if body.len() > SURELY_EAGER => {
            place(core.records.send_whole(lane, kinds, head, body).ok()?)
        }
        true => Some(core.records.send(lane, kinds, head, body)).filter(|it| *it != Sent::Full)?,
        false => place(core.send_soon(lane, kinds, head, body).ok()?),
    };
    let status = Status::new(peer, envelope, body.len(), sent != Sent::Inline);
    core.env.counters.tracer.eager(peer, body.len(), status.verdict());
    Some((status, sent))
}
