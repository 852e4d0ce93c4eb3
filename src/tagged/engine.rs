//! The state of an endpoint's messages, and the progress that all calls share.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use nearwire_shm::{Mapped, Record};
use slab::Slab;

use super::barrier::Barrier;
use super::envelope::{Filter, Status};
use super::queue::{Place, Queue};
use super::receive::{Posted, Receiving};
use super::request::Orphans;
use super::send::Outgoing;
use super::unexpected::Unexpected;
use crate::link::wire::{Checked, Corrupt, kind};
use crate::link::{Core, CoreEvent, Region, Turn};
use crate::{Error, ErrorKind, RawBuffer, Result};

/// The turns of a call that must not block: enough to empty every lane that was full.
const BATCH: usize = 64;

/// A caller's buffer, without the room that a GPU buffer's description takes.
#[derive(Debug)]
pub(super) enum Held {
    Host { address: u64, len: usize },
    Other(Box<Result<Region>>),
}

impl Held {
    #[inline(always)]
    pub fn new(core: &mut Core, raw: &RawBuffer) -> Self {
        if raw.is_plain() {
            return Self::Host { address: raw.address, len: raw.len };
        }
        match core.admit(raw) {
            Ok(region) if region.buffer.place().is_none() => {
                Self::Host { address: raw.address, len: raw.len }
            }
            other => Self::Other(Box::new(other)),
        }
    }

    pub fn region(&self) -> Result<Region> {
        match self {
            Self::Host { address, len } => Ok(Region::host(*address, *len as u64)),
            Self::Other(region) => (**region).clone(),
        }
    }

    /// Its address and length, if the CPU may touch it now.
    #[inline(always)]
    pub fn plain(&self) -> Option<(u64, usize)> {
        match self {
            Self::Host { address, len } => Some((*address, *len)),
            Self::Other(region) => {
                let region = (**region).as_ref().ok().filter(|region| region.is_plain())?;
                Some((region.buffer.address(), region.buffer.len() as usize))
            }
        }
    }
}

#[derive(Debug)]
pub(super) enum State {
    /// A send in its peer's queue.
    Queued(Outgoing),
    /// The same, partly in the lane.
    Trickling(Status),
    /// A send whose buffer is this exposure.
    Offered(usize, Status),
    Posted(Place, Held),
    Receiving(Box<Receiving>),
    /// Between two of the others, within one call.
    Moving,
    Done(Result<Status>),
}

/// A send or a receive that could not end at once.
#[derive(Debug)]
pub(super) struct Op {
    pub state: State,
    /// The peer and the tag.
    pub filter: Filter,
    pub is_send: bool,
    /// Whether a request owns its buffer, so that closing need not wait for it.
    pub owned: bool,
    pub deadline: Option<Duration>,
    /// The buffer of a request that was dropped. Nobody will collect the result.
    pub parked: Option<Box<dyn Parked>>,
}

pub(super) trait Parked: Send {}

impl<T: Send> Parked for T {}

impl std::fmt::Debug for dyn Parked {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Parked")
    }
}

/// An operation's result, or the index under which to collect it, once.
#[derive(Clone, Debug)]
pub(super) enum Started {
    Done(Result<Status>),
    Pending(usize),
}

pub(super) struct Engine {
    /// First, so that it has stopped copying when the buffers in `ops` are dropped.
    pub core: Core,
    pub ops: Slab<Op>,
    pub posted: Queue<Posted>,
    pub unexpected: Unexpected,
    /// By lane: the sends that wait for room, and those behind them.
    pub sends: Vec<VecDeque<usize>>,
    /// The lanes that have any.
    pub blocked: Vec<usize>,
    pub barrier: Barrier,
    /// Orders receives and arrivals.
    pub clock: u64,
    /// The longest eager message, plus one.
    pub eager_below: usize,
    pub orphans: Arc<Orphans>,
    /// The allocation that scopes use.
    pub tickets: Vec<(Started, bool)>,
}

impl Engine {
    pub fn new(core: Core) -> Self {
        let mut unexpected = Unexpected::default();
        unexpected.account(&core, 0, 0);
        Self {
            ops: Slab::new(),
            posted: Queue::default(),
            unexpected,
            sends: Vec::new(),
            blocked: Vec::new(),
            barrier: Barrier::default(),
            // Far from any other endpoint's, so that its probed messages are not taken for ours.
            clock: core.unique_base(),
            eager_below: core.settings.eager_limit.min(core.max_body() as u64) as usize + 1,
            orphans: Arc::default(),
            tickets: Vec::new(),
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
        let mut moved = false;
        loop {
            match self.core.turn() {
                Turn::Record(record) => {
                    self.take_record(&record);
                    moved = true;
                    // While receives wait, go straight on to the next short message. The link
                    // ends a streak of records by itself.
                    if record.kind == kind::EAGER
                        && !self.posted.is_empty()
                        && !self.core.has_events()
                    {
                        continue;
                    }
                }
                Turn::Moved => moved = true,
                Turn::Idle => {}
            }
            break;
        }
        let moved = moved | self.take_events();
        moved | (!self.blocked.is_empty() && self.flush_sends())
    }

    /// Takes turns until `ready` has an answer, nothing moves, or a batch is done.
    #[inline]
    pub fn catch_up<T>(&mut self, mut ready: impl FnMut(&mut Self) -> Option<T>) -> Option<T> {
        for _ in 0..BATCH * self.core.lanes().max(2) {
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
        self.core.connected().filter(|peer| *peer != self.core.rank).collect()
    }

    #[inline(always)]
    pub fn take_record(&mut self, record: &Record<Mapped>) {
        let taken = match record.kind {
            kind::EAGER => self.on_eager(record),
            _ => self.on_other(record),
        };
        self.core.release(record);
        if let Err(corrupt) = taken {
            self.core.cut_off(record.lane, corrupt);
        }
    }

    #[inline(never)]
    fn on_other(&mut self, record: &Record<Mapped>) -> Checked {
        match record.kind {
            kind::ANNOUNCE | kind::SPOILT => self.on_announce(record),
            kind::BARRIER => self.on_barrier(record),
            _ => Err(Corrupt("it is a link, and this is an endpoint")),
        }
    }

    #[inline(always)]
    pub fn take_events(&mut self) -> bool {
        let mut any = false;
        while let Some(event) = self.core.next_event() {
            self.on_event(event);
            any = true;
        }
        any
    }

    #[inline(never)]
    fn on_event(&mut self, event: CoreEvent) {
        match event {
            CoreEvent::Done { context, result, .. } => match self.ops[context as usize].state {
                State::Offered(_, status) => {
                    self.complete(
                        context as usize,
                        result.map(|verdict| Status { verdict, ..status }),
                    );
                }
                _ => self.received(context as usize, result),
            },
            CoreEvent::Connected(_) => {}
            CoreEvent::Lost(peer, why) => {
                self.unexpected.lose(&self.core, peer, &why);
                let waits = |op: &Op| {
                    let unmatched = !matches!(op.state, State::Offered(..) | State::Receiving(_));
                    unmatched && op.filter.source() == Some(peer)
                };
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
            Ok(status) if is_send => self.core.counters.count_sent(status.rung()),
            Ok(status) => self.core.counters.count_received(status.rung()),
            Err(_) => {}
        }
        result.map_err(|error| {
            explain(if is_send { "send to" } else { "receive from" }, filter, error)
        })
    }

    #[inline(always)]
    pub fn complete(&mut self, index: usize, result: Result<Status>) {
        let Op { is_send, filter, .. } = self.ops[index];
        let result = self.outcome(is_send, &filter, result);
        let op = &mut self.ops[index];
        op.state = State::Done(result);
        if op.parked.is_some() {
            self.ops.remove(index);
        }
    }

    /// The result of an operation, if it has ended. Its index is then free.
    #[inline(always)]
    pub fn collect(&mut self, index: usize) -> Option<Result<Status>> {
        if !matches!(self.ops[index].state, State::Done(_)) {
            return None;
        }
        match self.ops.remove(index).state {
            State::Done(result) => Some(result),
            _ => None,
        }
    }

    /// Withdraws whatever of an operation is unclaimed. It fails with `why` once its claimed work
    /// has ended, unless that turns out to be all of it.
    pub fn abort(&mut self, index: usize, why: Error) {
        // The operation may have ended in the link already.
        self.take_events();
        self.withdraw(index, why);
        self.take_events();
    }

    fn withdraw(&mut self, index: usize, why: Error) {
        let Some(op) = self.ops.get_mut(index) else { return };
        op.deadline = None;
        match &op.state {
            State::Queued(_) | State::Trickling(_) => self.unqueue(index, why),
            &State::Offered(exposure, _) => self.core.withdraw(exposure, Some(why)),
            State::Posted(place, held) => {
                self.posted.remove(*place);
                let why = held.region().err().unwrap_or(why);
                self.complete(index, Err(why));
            }
            State::Receiving(receiving) => {
                if !self.core.let_finish(receiving.transfer, &why) {
                    self.abandon(index, why);
                }
            }
            State::Moving | State::Done(_) => {}
        }
    }

    /// Aborts an operation whose timeout has run out.
    pub fn expire(&mut self, index: usize) {
        if self.core.is_past(self.ops[index].deadline) {
            self.abort(index, timed_out());
        }
    }

    /// Why nothing can ever match what the only thread of this endpoint is waiting for.
    pub fn dead_end(&self, filter: &Filter) -> Option<Error> {
        let (rank, size) = (self.core.rank, self.core.size);
        if !self.core.is_quiet() || !self.blocked.is_empty() {
            return None;
        }
        match filter.source() {
            Some(peer) if peer == rank => Some(Error::invalid(
                "it would wait for ever, because only this endpoint could match it; start the \
                 other half first, with isend or irecv",
            )),
            None if size > 1 && self.core.connected().all(|peer| peer == rank) => Some(Error::new(
                ErrorKind::PeerLost,
                "every other rank has exited or closed its endpoint",
            )),
            _ => None,
        }
    }

    /// Takes over the requests that have been dropped. It comes before any matching, so that the
    /// message of a dropped receive is back in its place by then.
    #[inline(always)]
    pub fn adopt_orphans(&mut self) {
        if self.orphans.has_any() {
            self.adopt_dropped();
        }
    }

    #[inline(never)]
    fn adopt_dropped(&mut self) {
        let mut matched = Vec::new();
        for (index, buffer) in self.orphans.take() {
            let op = &mut self.ops[index];
            op.parked = Some(buffer);
            match &op.state {
                State::Done(_) => drop(self.ops.remove(index)),
                State::Posted(..) => self.withdraw(index, cancelled()),
                State::Receiving(receiving) => matched.push((receiving.arrival(), index)),
                _ => {}
            }
        }
        // Last, so that no message that is given back goes to another dropped receive.
        matched.sort_unstable();
        matched.into_iter().for_each(|(_, index)| self.abandon(index, cancelled()));
    }

    /// Closes the endpoint. It returns when no copy can touch a buffer that was only lent to us.
    pub fn close(mut self: Box<Self>) {
        const GRACE: Duration = Duration::from_millis(100);
        self.core.begin_closing(&Error::new(ErrorKind::Withdrawn, "the endpoint was closed"));
        let busy = |op: &Op| matches!(op.state, State::Offered(..) | State::Receiving(_));
        let all_owned = self.ops.iter().all(|(_, op)| op.owned || !busy(op));
        let grace = (all_owned && self.core.has_threads()).then_some(GRACE);
        self.core.drain(self.core.deadline(grace));
        self.core.print_stats();
        if self.core.is_drained() {
            return self.orphans.close();
        }
        // A stopped peer holds a claim on a buffer that a request owns. If no thread can be had to
        // wait for it, everything is leaked.
        let engine = std::mem::ManuallyDrop::new(self);
        drop(crate::service::spawn("nearwire-close", move || {
            let mut engine = std::mem::ManuallyDrop::into_inner(engine);
            engine.core.drain(None);
            engine.orphans.close();
        }));
    }
}

#[cold]
pub(super) fn explain(what: &str, filter: &Filter, error: Error) -> Error {
    error.within(format_args!("{what} {filter} failed"))
}

pub(super) fn timed_out() -> Error {
    Error::new(ErrorKind::TimedOut, "its timeout ran out")
}

pub(super) fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "it was cancelled")
}
