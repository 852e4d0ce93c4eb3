//! The state of an endpoint's messages, and the progress that all calls share.

use std::collections::VecDeque;
use std::sync::Arc;

use nearwire_shm::{Mapped, Record};

use super::awaited::Awaited;
use super::barrier::Barrier;
use super::chain::Chain;
use super::completions::{Completion, Completions};
use super::deliver::Receiving;
use super::envelope::{Filter, Status};
use super::kind;
use super::op::{Fate, Op, Ops, Spares, State};
use super::request::Orphans;
use super::scope::Entry;
use super::unexpected::Unexpected;
use crate::link::wire::{Checked, Corrupt};
use crate::link::{Core, MAX_INLINE, Progress, Region, Report};
use crate::{Error, Result, Rung};

/// The turns of a call that must not block: enough to empty every lane that was full.
const BATCH: usize = 64;

pub(super) struct Engine {
    /// First, so that it has stopped copying when the buffers in `ops` are dropped.
    pub core: Core,
    pub ops: Ops,
    /// The receives that wait for their messages, by index.
    pub posted: Chain,
    /// The lane of the last record.
    pub last_lane: usize,
    pub unexpected: Unexpected,
    /// By lane: the sends that wait for room, and those behind them.
    pub sends: Vec<VecDeque<usize>>,
    /// The lanes that have any.
    pub blocked: Vec<usize>,
    pub barrier: Barrier,
    pub completions: Completions,
    pub awaited: Awaited,
    /// Orders receives and arrivals.
    pub clock: u64,
    /// The longest eager message, plus one, and the same for one that goes in the lane.
    pub eager_below: usize,
    pub inline_below: usize,
    pub orphans: Arc<Orphans>,
    /// The allocation that scopes use.
    pub tickets: Vec<Entry>,
    pub spare_regions: Spares<Result<Region>>,
    pub spare_receivings: Spares<Receiving>,
}

impl Engine {
    pub fn new(core: Core) -> Self {
        let mut unexpected = Unexpected::default();
        unexpected.account(&core, 0, 0);
        let eager_below =
            core.env.settings.eager_limit.min(core.records.max_body() as u64) as usize + 1;
        // The quickest way to send has no test for tracing, so a traced endpoint goes round it.
        let is_quick =
            core.env.settings.rungs.has(Rung::Inline) && !core.env.counters.tracer.is_followed();
        Self {
            ops: Ops::default(),
            posted: Chain::default(),
            last_lane: 0,
            unexpected,
            sends: Vec::new(),
            blocked: Vec::new(),
            barrier: Barrier::default(),
            completions: Completions::default(),
            awaited: Awaited::default(),
            // Far from any other endpoint's, so that its probed messages are not taken for ours.
            clock: core.env.unique_base(),
            eager_below,
            inline_below: if is_quick { eager_below.min(MAX_INLINE + 1) } else { 0 },
            orphans: Arc::default(),
            tickets: Vec::new(),
            spare_regions: Spares::new(),
            spare_receivings: Spares::new(),
            core,
        }
    }

    #[inline(always)]
    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Takes one turn, and returns whether anything moved.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        self.adopt_orphans();
        let moved =
            !self.posted.is_empty() && self.match_quickly(self.last_lane) || self.take_turns();
        let moved = moved | self.take_events();
        moved | (!self.blocked.is_empty() && self.flush_sends())
    }

    #[inline(always)]
    fn take_turns(&mut self) -> bool {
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
                || self.posted.is_empty()
                || !self.core.env.reports.is_empty()
                || self.match_quickly(record.lane)
            {
                return true;
            }
            moved = true;
        }
    }

    /// Takes turns until `ready` has an answer, nothing moves, or a batch is done.
    #[inline]
    pub fn catch_up<T>(&mut self, mut ready: impl FnMut(&mut Self) -> Option<T>) -> Option<T> {
        for _ in 0..BATCH * self.core.peers.lanes().max(2) {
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

    pub fn disconnect(&mut self, peer: usize) -> Result<()> {
        self.core.disconnect(peer).map(|()| self.settle())
    }

    pub fn peers(&mut self) -> Vec<usize> {
        self.settle();
        self.core.peers.connected().filter(|peer| *peer != self.core.env.rank).collect()
    }

    #[inline(never)]
    pub fn take_record(&mut self, record: &Record<Mapped>) {
        self.last_lane = record.lane;
        let taken = match record.kind {
            kind::EAGER => self.on_eager(record),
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
            kind::ANNOUNCE | kind::SPOILT => self.on_announce(record),
            kind::PREVIEW => self.on_preview(record),
            kind::BARRIER => self.on_barrier(record),
            _ => Err(Corrupt("it is a link, and this is an endpoint")),
        }
    }

    #[inline(always)]
    pub fn take_events(&mut self) -> bool {
        let mut any = false;
        while let Some(event) = self.core.env.reports.pop_front() {
            self.on_event(event);
            any = true;
        }
        any
    }

    #[inline(never)]
    fn on_event(&mut self, event: Report) {
        match event {
            Report::Got(context, result) => self.received(context as usize, result),
            Report::OfferEnded(context, result) => match self.ops[context as usize].state {
                State::Offered(_, status) => {
                    self.complete(
                        context as usize,
                        result.map(|verdict| Status { verdict, ..status }),
                    );
                }
                _ => self.discard(context as usize),
            },
            Report::Connected(_) | Report::Put(..) | Report::Withdrawn(_) | Report::Flushed(..) => {
            }
            Report::Lost(peer, why) => {
                self.unexpected.lose(&self.core, peer, &why);
                let waits = |op: &Op| !op.is_in_transfer() && op.filter.source() == Some(peer);
                let ops = self.ops.iter().filter(|(_, op)| waits(op));
                for index in ops.map(|(index, _)| index).collect::<Vec<_>>() {
                    self.withdraw(index, why.clone());
                }
            }
        }
    }

    /// Counts a result, or says in its error what has failed.
    #[inline(always)]
    pub fn outcome(
        &mut self,
        is_send: bool,
        filter: &Filter,
        result: Result<Status>,
    ) -> Result<Status> {
        match &result {
            Ok(status) if is_send => self.core.env.counters.count_sent(status.rung()),
            Ok(status) => self.core.env.counters.count_received(status.rung()),
            Err(_) => {}
        }
        result.map_err(|error| {
            explain(if is_send { "send to" } else { "receive from" }, filter, error)
        })
    }

    #[inline(always)]
    pub fn complete(&mut self, index: usize, result: Result<Status>) {
        let Op { is_send, filter, awaited, .. } = self.ops[index];
        if awaited {
            self.end_watch(index);
        }
        let result = self.outcome(is_send, &filter, result);
        let op = &mut self.ops[index];
        match op.fate {
            Fate::Collected => return op.state = State::Done(result),
            Fate::Submitted(context) => {
                self.completions.ready.push_back(Completion { context, result })
            }
            Fate::Parked(_) => return self.discard(index),
        }
        self.ops.remove(index);
    }

    /// The result of an operation, if it has ended. Its index is then free.
    #[inline(always)]
    pub fn collect(&mut self, index: usize) -> Option<Result<Status>> {
        if let State::Done(Err(error)) = &self.ops[index].state {
            let error = error.clone();
            self.ops.remove(index);
            return Some(Err(error));
        }
        self.collect_success(index).map(Ok)
    }

    /// The same, if it has succeeded.
    #[inline(always)]
    pub fn collect_success(&mut self, index: usize) -> Option<Status> {
        let State::Done(Ok(status)) = self.ops[index].state else { return None };
        self.ops.vacate_plain(index);
        Some(status)
    }
}

#[cold]
pub(super) fn explain(what: &str, filter: &Filter, error: Error) -> Error {
    error.within(format_args!("{what} {filter} failed"))
}
