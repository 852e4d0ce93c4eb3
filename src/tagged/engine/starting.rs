//! Starting operations, and the calls that need none.

use std::ops::ControlFlow;
use std::time::Duration;

use super::Engine;
use crate::link::lane_of;
use crate::memory::Target;
use crate::tagged::matching::Found;
use crate::tagged::ops::{Held, Kind, Op, Started, State, UndoToken};
use crate::tagged::receiving::{parts, taken};
use crate::{Address, Match, Message, RawBuffer, Result, Status, To, from_any};

/// The least and the most time between two steps of a connect.
const REDIAL: (Duration, Duration) = (Duration::from_micros(200), Duration::from_millis(50));

impl Engine {
    /// Sends a message that fits the lane, if that can be done at once.
    #[inline(always)]
    pub fn send_now(&mut self, raw: &RawBuffer, to: &To) -> Option<Status> {
        #[cfg(feature = "sim")]
        crate::sim::before_send();
        self.sending.send_now(&mut self.core, raw, to)
    }

    /// The same for any eager message.
    #[inline(always)]
    pub fn try_send(&mut self, raw: &RawBuffer, to: &To) -> Option<Status> {
        self.send_now(raw, to).or_else(|| self.sending.try_send(&mut self.core, raw, to))
    }

    /// `owned` says that the buffer is kept for as long as the operation lasts.
    #[inline(always)]
    pub fn start_send(&mut self, raw: &RawBuffer, to: &To, owned: bool) -> Started {
        match self.send_now(raw, to) {
            Some(status) => Started::Done(Ok(status)),
            None => self.begin_send(*raw, *to, owned),
        }
    }

    #[inline(never)]
    pub fn begin_send(&mut self, raw: RawBuffer, to: To, owned: bool) -> Started {
        self.sending.begin(&mut self.core, &mut self.ops, &raw, &to, owned)
    }

    pub fn start_parts(&mut self, first: Vec<u8>, parts: &[RawBuffer], to: &To) -> Started {
        self.sending.begin_parts(&mut self.core, &mut self.ops, first, parts, to)
    }

    /// Returns the operation, which may have ended already.
    pub fn start_read(&mut self, raw: &RawBuffer, message: &Message, part: usize) -> usize {
        let (held, wanted) =
            (self.ops.hold(self.core.gpu.admit_target(raw, &self.core.env)), message.claimed());
        self.prepare_to_match(&wanted);
        let index =
            self.ops.insert(|| Op::new(State::Moving, Kind::Read, wanted.filter, raw.contained));
        parts::read(&mut self.receiving(), index, held, message.arrival, part);
        index
    }

    pub fn part_lens(&mut self, message: &Message) -> Result<Vec<usize>> {
        parts::lens(&mut self.receiving(), message)
    }

    pub fn consume(&mut self, message: &Message) -> Result<Status> {
        self.prepare_to_match(&message.claimed());
        parts::consume(&mut self.receiving(), message)
    }

    /// About how many bytes of a receive or a read nobody has begun to copy, once it has a message.
    pub fn bytes_left(&mut self, index: usize) -> Option<u64> {
        match &self.ops[index].state {
            State::Receiving(receive) => Some(self.core.transfers.left(receive.transfer)),
            State::Reading(read) => Some(self.core.transfers.left(read.transfer)),
            _ => (!self.ops.is_pending(index)).then_some(0),
        }
    }

    /// Receives an eager message that is already there, or comes within a moment, with no
    /// operation to keep.
    #[inline(always)]
    pub fn receive_now(&mut self, raw: &RawBuffer, wanted: &Match) -> Option<Status> {
        match raw.span() {
            Some(span) => self.receive_into(span, wanted),
            None => self.receive_laid_out(*raw, *wanted),
        }
    }

    #[inline(never)]
    fn receive_laid_out(&mut self, raw: RawBuffer, wanted: Match) -> Option<Status> {
        self.receive_into(raw.target()?, &wanted)
    }

    #[inline(always)]
    fn receive_into(&mut self, span: impl Target, wanted: &Match) -> Option<Status> {
        if self.matching.has_posted()
            || self.matching.may_have(wanted)
            || self.ops.orphans.has_any()
        {
            return None;
        }
        let (mut lane, mut previewed) = (wanted.filter.source().map_or(self.last_lane, lane_of), 0);
        loop {
            if let taken @ Some(_) = self.receiving().take_next(span, wanted, lane, previewed) {
                return taken;
            }
            (lane, previewed) = self.await_next(span, *wanted, (lane, previewed))?;
        }
    }

    #[inline(never)]
    fn await_next(
        &mut self,
        span: impl Target,
        wanted: Match,
        at: (usize, usize),
    ) -> Option<(usize, usize)> {
        let may_spin = !self.sending.is_blocked();
        match self.receiving().await_next(span, &wanted, at, may_spin) {
            ControlFlow::Continue(at) => {
                self.last_lane = at.0;
                Some(at)
            }
            ControlFlow::Break(record) => record.inspect(|it| self.take_record(it)).and(None),
        }
    }

    /// The token for a message that `receive_now` has just given.
    pub fn token_for(&mut self, wanted: &Match) -> UndoToken {
        UndoToken { arrival: self.ops.tick(), space: wanted.filter.space }
    }

    /// Posts a receive into host memory, if there is nothing else to see to.
    #[inline(always)]
    pub fn post_now(&mut self, raw: &RawBuffer, wanted: &Match, owned: bool) -> Option<usize> {
        self.receiving().post_now(raw, wanted, owned)
    }

    #[inline(always)]
    pub fn start_submitted(&mut self, raw: &RawBuffer, wanted: &Match) -> Started {
        match self.post_now(raw, wanted, false) {
            Some(index) => Started::Pending(index),
            None => {
                let index = self.begin_receive(*raw, *wanted, false);
                self.ops
                    .collect(index)
                    .map_or(Started::Pending(index), |it| Started::Done(it.result))
            }
        }
    }

    /// Returns the operation, which may have ended already.
    #[inline(always)]
    pub fn start_receive(&mut self, raw: &RawBuffer, wanted: &Match, owned: bool) -> usize {
        let Some(index) = self.post_now(raw, wanted, owned) else {
            return self.begin_receive(*raw, *wanted, owned);
        };
        index
    }

    #[inline(never)]
    pub fn begin_receive(&mut self, raw: RawBuffer, wanted: Match, owned: bool) -> usize {
        let held = self.ops.hold(self.core.gpu.admit_target(&raw, &self.core.env));
        self.place(held, &wanted, owned)
    }

    /// The same for anything that waits for a message.
    #[inline]
    pub fn place(&mut self, held: Held, wanted: &Match, owned: bool) -> usize {
        self.prepare_to_match(wanted);
        self.receiving().place(held, wanted, owned)
    }

    #[inline(always)]
    fn prepare_to_match(&mut self, wanted: &Match) {
        self.adopt_orphans();
        // An offer is used only once any loss of its sender has been taken in.
        if self.matching.may_have(wanted) {
            self.take_reports();
        }
    }

    fn look(&mut self, wanted: &Match) -> Result<Option<Found>> {
        let found = self.catch_up(|engine| {
            engine.prepare_to_match(wanted);
            engine.matching.take(&engine.core, wanted).transpose()
        });
        found.transpose().map_err(|why| why.of_operation("probe of", *wanted))
    }

    pub fn try_probe(&mut self, wanted: &Match) -> Result<Option<Message>> {
        let message = self.look(wanted)?.map(taken).transpose()?;
        Ok(message.map(|it| self.matching.reserve_probed(&self.core, it)))
    }

    pub fn try_peek(&mut self, wanted: &Match) -> Result<Option<Status>> {
        let found = self.look(&wanted.only_if(|_| false))?;
        Ok(found
            .and_then(|found| if let Found::Left(status) = found { Some(status) } else { None }))
    }

    pub fn start_barrier(&mut self, timeout: Option<Duration>) -> usize {
        let index = self.barrier.enter(&mut self.core, &mut self.ops);
        if self.ops.is_pending(index) {
            self.ops.set_timer(index, self.core.env.deadline(timeout));
        }
        index
    }

    /// The peer of its status is the answer.
    pub fn start_connect(&mut self, address: &Address) -> usize {
        let dial = (*address, self.core.env.port.now());
        let state = State::Connecting(Box::new(dial));
        let index = self.ops.insert(|| Op::new(state, Kind::Other, from_any().filter, true));
        self.dial(index, dial);
        index
    }

    pub(super) fn dial(&mut self, index: usize, (address, started): (Address, Duration)) {
        if let Some(result) = self.core.try_connect(&address, started).transpose() {
            return self.ops.complete(
                index,
                result.map(Status::of_peer),
                &mut self.core.env.counters,
            );
        }
        let now = self.core.env.port.now();
        let pause = (now.saturating_sub(started) / 8).clamp(REDIAL.0, REDIAL.1);
        self.ops.set_timer(index, Some(now + pause));
    }
}
