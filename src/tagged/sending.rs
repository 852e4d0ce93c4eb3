//! Sending a message: eagerly if it can be, and otherwise by offering its buffer.

use std::collections::VecDeque;

use bytemuck::bytes_of;

use super::envelope::{Envelope, Filter, Status, To};
use super::kind;
use super::matching::FLOODED;
use super::ops::{Held, Kind, Op, Ops, Started, State};
use crate::link::{Core, Lent, MAX_INLINE, Sent, lane_of, wire};
use crate::memory::{Region, Span};
use crate::{Error, ErrorKind, RawBuffer, Result, Rung};

/// From the shared heap, one copy beats two past this length.
const EAGER_FROM_HEAP: usize = 16 << 10;

pub struct Sending {
    /// By lane: the sends that wait for room, and those behind them.
    queues: Vec<VecDeque<usize>>,
    /// The lanes that have any.
    blocked: Vec<usize>,
    /// The longest eager message, plus one, and the same for one that goes in the lane.
    eager_below: usize,
    inline_below: usize,
}

impl Sending {
    pub fn new(Core { env, records, .. }: &Core) -> Self {
        let eager_below = env.settings.eager_limit.min(records.max_body() as u64) as usize + 1;
        // The quickest way to send has no test for tracing, so a traced endpoint goes round it.
        let is_quick = env.settings.rungs.has(Rung::Inline) && !env.counters.tracer.is_followed();
        let inline_below = if is_quick { eager_below.min(MAX_INLINE + 1) } else { 0 };
        Self { queues: Vec::new(), blocked: Vec::new(), eager_below, inline_below }
    }

    #[inline(always)]
    pub fn is_blocked(&self) -> bool {
        !self.blocked.is_empty()
    }

    fn has_queue(&self, peer: usize) -> bool {
        self.queues.get(lane_of(peer)).is_some_and(|queue| !queue.is_empty())
    }

    /// Sends a message that fits the lane, if that can be done at once.
    #[inline(always)]
    pub fn send_now(&self, core: &mut Core, raw: &RawBuffer, to: &To) -> Option<Status> {
        let (lane, span) = (core.records.clear_lane(to.peer)?, raw.span()?);
        let is_sent = span.len() < self.inline_below
            && !self.is_blocked()
            && !to.synchronous
            && core.records.notice(lane) != FLOODED
            && core.records.send_inline(
                lane,
                kind::EAGER,
                bytes_of(&to.envelope),
                span.read_at(0, span.len()),
            );
        is_sent.then(|| {
            core.env.counters.count_sent(Rung::Inline);
            Status::new(to.peer, &to.envelope, span.len(), false)
        })
    }

    /// The same for any eager message, whose kind need not be stated.
    #[inline]
    pub fn try_send(&self, core: &mut Core, raw: &RawBuffer, to: &To) -> Option<Status> {
        let lane = core.records.clear_lane(to.peer)?;
        if self.has_queue(to.peer)
            || raw.names_stream()
            || !self.is_eager(core, lane, (raw.address, raw.len), to.synchronous)
        {
            return None;
        }
        let span = raw.span().or_else(|| core.gpu.admit(raw, &core.env).ok()?.span())?;
        let (status, _) = send_eager(core, to.peer, &to.envelope, span, false)?;
        core.env.counters.count_sent(status.rung());
        Some(status)
    }

    #[inline(always)]
    fn is_eager(&self, core: &Core, lane: usize, (at, len): (u64, usize), waits: bool) -> bool {
        len < self.eager_below
            && !waits
            && core.records.notice(lane) != FLOODED
            && (len <= EAGER_FROM_HEAP || !core.peers[lane].has_heap_route(at, len))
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
        if let Some(status) = raw.span().and_then(|_| self.try_send(core, raw, to)) {
            return Started::Done(Ok(status));
        }
        let (filter, lane, index) = (Filter::of(to), lane_of(to.peer), ops.next_index());
        let admitted =
            core.peers.reach(to.peer).and_then(|_| match core.gpu.admit(raw, &core.env) {
                Err(why) if why.kind() == ErrorKind::InvalidInput => Err(why),
                region => Ok(region),
            });
        let state = admitted.map_or_else(
            |why| State::Done(Err(why)),
            |region| {
                let first = !self.has_queue(to.peer);
                let sent = first.then(|| {
                    self.dispatch(core, &region, (to.peer, &to.envelope, to.synchronous), index)
                });
                sent.flatten()
                    .unwrap_or_else(|| State::Queued(ops.hold(region), to.envelope, to.synchronous))
            },
        );
        match state {
            State::Done(result) => {
                return Started::Done(Kind::Send.outcome(&filter, result, &mut core.env.counters));
            }
            State::Offered(..) => {}
            _ => {
                self.queues.resize_with(self.queues.len().max(lane + 1), VecDeque::new);
                if !self.blocked.contains(&lane) {
                    self.blocked.push(lane);
                }
                self.queues[lane].push_back(index);
            }
        }
        ops.insert(|| Op::new(state, Kind::Send, filter, owned));
        ops.set_timer(index, core.env.deadline(to.timeout));
        Started::Pending(index)
    }

    /// The next state of a send that is first in line, or `None` if it must wait for room.
    fn dispatch(
        &self,
        core: &mut Core,
        region: &Result<Region>,
        (peer, envelope, synchronous): (usize, &Envelope, bool),
        index: usize,
    ) -> Option<State> {
        let (lane, head) = (lane_of(peer), bytes_of(envelope));
        if let Ok(region) = region
            && let Some(span) = region.span()
            && self.is_eager(core, lane, (region.buffer.address(), span.len()), synchronous)
        {
            core.records.clear_lane(peer)?;
            let (status, sent) = send_eager(core, peer, envelope, span, true)?;
            return Some(if sent == Sent::Trickling {
                State::Trickling(status)
            } else {
                State::Done(Ok(status))
            });
        }
        core.gpu.role.take_if_back(lane);
        let lent =
            region.clone().map(|region| Lent { region, writable: false, context: index as u64 });
        Some(match lent.and_then(|lent| core.expose(lent, Some(lane))) {
            Ok((exposure, key)) => {
                key.with_bytes(|key| core.records.post(lane, kind::ANNOUNCE, head, key));
                State::Offered(exposure, Status::new(peer, envelope, key.len() as usize, true))
            }
            // The caller can send it again once some of its other sends have ended.
            Err(why) if why.kind() == ErrorKind::Limit => State::Done(Err(why)),
            Err(why) => {
                // The receive that waits for this message is told too.
                core.records.post(lane, kind::UNDELIVERABLE, head, &wire::encode_error(&why));
                State::Done(Err(why))
            }
        })
    }

    /// Moves the sends that wait for room, and returns whether any did.
    pub fn flush(&mut self, core: &mut Core, ops: &mut Ops) -> bool {
        let (mut moved, mut at) = (false, 0);
        while let Some(&lane) = self.blocked.get(at) {
            let Some(&index) = self.queues[lane].front() else {
                self.blocked.swap_remove(at);
                continue;
            };
            let Some(next) = self.next_state(core, &ops[index], index) else {
                at += 1;
                continue;
            };
            moved = true;
            self.queues[lane].pop_front_if(|_| !matches!(next, State::Trickling(_)));
            match next {
                State::Done(result) => ops.complete(index, result, &mut core.env.counters),
                next => ops[index].state = next,
            }
        }
        moved
    }

    fn next_state(&self, core: &mut Core, op: &Op, index: usize) -> Option<State> {
        // The sends to a peer that is lost fail with the report that says so.
        let peer = op.filter.source().filter(|peer| core.peers.reach(*peer).is_ok())?;
        match &op.state {
            State::Queued(Held::Host(span), envelope, synchronous) => {
                self.dispatch(core, &Ok(span.region()), (peer, envelope, *synchronous), index)
            }
            State::Queued(Held::Other(region), envelope, synchronous) => {
                self.dispatch(core, region, (peer, envelope, *synchronous), index)
            }
            State::Trickling(status) if !core.records.is_trickling(lane_of(peer)) => {
                Some(State::Done(Ok(*status)))
            }
            _ => None,
        }
    }

    /// Takes a send out of its peer's queue.
    pub fn unqueue(&mut self, core: &mut Core, ops: &mut Ops, index: usize, why: Error) {
        let Some(peer) = ops[index].filter.source() else { return };
        let mut result = Err(why);
        if let (State::Trickling(status), Ok(lane)) = (&ops[index].state, core.peers.reach(peer)) {
            match core.records.is_trickling(lane) {
                true => core.records.stop_trickling(lane),
                false => result = Ok(*status),
            }
        }
        let queue = &mut self.queues[lane_of(peer)];
        queue.iter().position(|other| *other == index).and_then(|at| queue.remove(at));
        ops.complete(index, result, &mut core.env.counters);
    }
}

/// Sends an eager message on a clear lane, unless that is full. Only an operation can trickle.
#[inline(always)]
fn send_eager(
    core: &mut Core,
    peer: usize,
    envelope: &Envelope,
    span: Span,
    is_operation: bool,
) -> Option<(Status, Sent)> {
    let (lane, kinds) = (lane_of(peer), [kind::PREVIEW, kind::EAGER]);
    let (head, body) = (bytes_of(envelope), span.read_at(0, span.len()));
    let sent = match is_operation {
        true => Some(core.records.send(lane, kinds, head, body)).filter(|it| *it != Sent::Full)?,
        false => {
            [Sent::Inline, Sent::Staged][usize::from(core.send_soon(lane, kinds, head, body).ok()?)]
        }
    };
    let status = Status::new(peer, envelope, body.len(), sent != Sent::Inline);
    core.env.counters.tracer.eager(peer, body.len(), status.verdict);
    Some((status, sent))
}
