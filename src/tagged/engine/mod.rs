//! The parts of an endpoint, and the turns in which they make progress. [`starting`] and [`ending`]
//! pass the front ends' calls to them.

mod ending;
mod starting;

use std::time::Duration;

use nearwire_shm::{Mapped, Memory, Record};

use super::barrier::Barrier;
use super::closing::Closing;
use super::matching::Matching;
use super::ops::{Op, Ops, State};
use super::peer_events::{PeerEvent, PeerEvents};
use super::receiving::{Receiving, offered};
use super::sending::{Sending, peer_closed};
use super::wire::kind;
use crate::link::wire::{self, Checked, Corrupt};
use crate::link::{Core, Progress, Report};

/// The turns of a call that must not block: enough to empty every lane that was full.
const BATCH: usize = 64;

pub struct Engine {
    /// First, so that it has stopped copying when the buffers in `ops` are dropped.
    pub core: Core,
    pub ops: Ops,
    pub peer_events: PeerEvents,
    matching: Matching,
    sending: Sending,
    barrier: Barrier,
    closing: Option<Closing>,
    /// The lane of the last record.
    last_lane: usize,
}

impl Engine {
    pub fn new(core: Core) -> Self {
        // Far from any other endpoint's clock, so that its probed messages are not taken for ours.
        let ops = Ops::new(core.env.unique_base());
        let (matching, sending) = (Matching::new(&core), Sending::new(&core));
        let (peer_events, barrier, closing) = Default::default();
        Self { core, ops, peer_events, matching, sending, barrier, closing, last_lane: 0 }
    }

    #[inline(always)]
    fn receiving(&mut self) -> Receiving<'_> {
        Receiving { core: &mut self.core, ops: &mut self.ops, matching: &mut self.matching }
    }

    /// Whether bytes are on their way, or waiting to go.
    pub fn is_busy(&self) -> bool {
        !self.core.transfers.is_empty() || self.core.has_chores() || self.sending.is_blocked()
    }

    #[cfg(feature = "sim")]
    pub fn promise_past(&mut self, exposures: usize) {
        self.sending.offers.promise_past(&self.core, exposures);
    }

    #[cfg(feature = "sim")]
    pub fn holds_nothing(&self) -> bool {
        self.matching.is_empty() && self.ops.indices(|_| true).is_empty() && self.core.is_drained()
    }

    /// When an operation next needs a turn that no peer will ring for.
    pub fn next_timer(&self) -> Option<Duration> {
        self.ops.next_timer().map(|(at, _)| at)
    }

    /// Takes one turn, and returns whether anything moved.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        self.move_messages()
            | ((self.ops.has_timers() | self.barrier.is_entered()) && self.attend())
    }

    #[inline(always)]
    fn move_messages(&mut self) -> bool {
        self.adopt_orphans();
        let lane = self.last_lane;
        let moved = self.matching.has_posted() && self.receiving().match_quickly(lane)
            || self.take_records();
        let moved = moved | self.take_reports();
        moved | (self.sending.is_blocked() && self.sending.flush(&mut self.core, &mut self.ops))
    }

    /// Sees to the barrier and the timers. With no timer the clock is not read.
    #[inline(never)]
    fn attend(&mut self) -> bool {
        let moved = self.barrier.advance(&mut self.core, &mut self.ops);
        if !self.core.env.is_past(self.next_timer()) {
            return moved;
        }
        // A message that is there already is in time.
        let now = self.core.env.port.now();
        (0..self.batch()).all(|_| self.move_messages());
        self.barrier.advance(&mut self.core, &mut self.ops);
        while let Some((_, index)) = self.ops.next_timer().filter(|(at, _)| *at <= now) {
            self.expire(index);
        }
        true
    }

    fn batch(&self) -> usize {
        BATCH * self.core.peers.lanes().max(2)
    }

    /// Takes turns until `ready` has an answer, nothing moves, or a batch is done.
    #[inline]
    pub fn catch_up<T>(&mut self, mut ready: impl FnMut(&mut Self) -> Option<T>) -> Option<T> {
        for _ in 0..self.batch() {
            if let found @ Some(_) = ready(self) {
                return found;
            }
            if !self.progress() {
                break;
            }
        }
        ready(self)
    }

    /// Takes turns until nothing moves, or a batch is done.
    pub fn settle(&mut self) {
        self.catch_up(|_| None::<()>);
    }

    #[inline(always)]
    fn take_records(&mut self) -> bool {
        let mut moved = false;
        loop {
            let record = match self.core.poll() {
                Progress::Record(record) => record,
                Progress::Moved => return true,
                Progress::Idle => return moved,
            };
            self.take_record(&record);
            // While receives wait, go straight on to the next eager message. The link ends a
            // streak of records by itself.
            if !matches!(record.kind, kind::EAGER | kind::PREVIEW)
                || !self.matching.has_posted()
                || !self.core.env.reports.is_empty()
                || self.receiving().match_quickly(record.lane)
            {
                return true;
            }
            moved = true;
        }
    }

    #[inline(never)]
    fn take_record(&mut self, record: &Record<Mapped>) {
        self.last_lane = record.lane;
        let taken = match record.kind {
            kind::EAGER => self.receiving().on_eager(record),
            _ => self.on_other(record),
        };
        self.core.records.release(record);
        if let Err(corrupt) = taken {
            self.core.cut_off(record.lane, corrupt);
        }
    }

    #[inline(never)]
    fn on_other(&mut self, record: &Record<Mapped>) -> Checked {
        match record.kind {
            kind::ANNOUNCE | kind::PARTS | kind::PROMISE | kind::UNDELIVERABLE => {
                offered::on_record(&mut self.receiving(), record)
            }
            kind::WANT => {
                let peer = self.core.peers[record.lane].id;
                wire::head(record)
                    .map(|promise| self.sending.offers.on_wanted(&self.ops, peer, promise))
            }
            kind::CLOSING if record.head.is_empty() => {
                let peer = self.core.peers[record.lane].id;
                for index in self
                    .ops
                    .indices(|op| Op::is_pending_send(op) && op.filter.source() == Some(peer))
                {
                    self.cancel_op(index, peer_closed(peer));
                }
                Ok(())
            }
            kind::IGNORED if record.head.len().is_multiple_of(8) => Ok(()),
            kind::PREVIEW => self.receiving().on_preview(record),
            kind::BARRIER => self.barrier.on_signal(&self.core, record),
            _ => Err(Corrupt("it is a link, and this is an endpoint")),
        }
    }

    #[inline(always)]
    pub fn take_reports(&mut self) -> bool {
        let mut any = false;
        while let Some(report) = self.core.env.reports.pop_front() {
            self.on_report(report);
            any = true;
        }
        any
    }

    #[inline(never)]
    fn on_report(&mut self, report: Report) {
        match report {
            Report::Got(index, result) => self.receiving().on_transferred(index as usize, result),
            Report::OfferEnded(index, result) => {
                self.sending.offers.on_ended(&mut self.core, &mut self.ops, index as usize, result);
            }
            Report::Withdrawn(index) => {
                self.sending.offers.on_part_released(&mut self.core, &mut self.ops, index as usize);
            }
            Report::Connected(peer) => {
                self.peer_events.push(PeerEvent::Joined(peer), &mut self.ops);
                if self.ops.has_timers() {
                    for index in self.ops.indices(|op| matches!(op.state, State::Connecting(_))) {
                        self.ops.set_timer(index, Some(Duration::ZERO));
                    }
                }
            }
            Report::Lost(peer, why) => {
                self.peer_events.push(PeerEvent::Left(peer, why.clone()), &mut self.ops);
                offered::on_lost(&mut self.receiving(), peer, &why);
                for index in
                    self.ops.indices(|op| !op.is_in_transfer() && op.filter.source() == Some(peer))
                {
                    self.cancel_op(index, why.clone());
                }
            }
            Report::Put(..) | Report::Flushed(..) => {}
        }
    }
}
