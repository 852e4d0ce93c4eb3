//! Operations that a task waits for: their wakers and timers.
//!
//! A waker or a buffer may run any code, this endpoint's calls included. So the engine neither
//! wakes nor drops one, but leaves it [`Due`] for whoever next lets go of the lock.

use std::any::Any;
use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Waker;
use std::time::Duration;

use nearwire_fallback::Verdict;
use rustc_hash::FxHashMap;

use super::engine::Engine;
use super::envelope::{Status, from_any};
use super::op::{Fate, Held, Op, Parked, State};
use crate::{Address, Error, RawBuffer, Result, Rung};

/// The least and the most time between two steps of a connect.
const REDIAL: (Duration, Duration) = (Duration::from_micros(200), Duration::from_millis(50));

/// A vector that was made for a message, and its bytes.
pub(super) type Made = (Box<dyn Any + Send>, RawBuffer);

/// What is to be done without the lock.
#[derive(Default)]
pub(super) struct Due {
    pub wakers: Vec<Waker>,
    pub spent: Vec<Box<dyn Parked>>,
}

impl Due {
    pub fn is_empty(&self) -> bool {
        self.wakers.is_empty() && self.spent.is_empty()
    }

    /// One that panics has been reported by the panic hook, and must not hold up the others.
    pub fn run(self) {
        for waker in self.wakers {
            let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
        }
        for spent in self.spent {
            let _ = catch_unwind(AssertUnwindSafe(|| drop(spent)));
        }
    }
}

struct Wait {
    waker: Option<Waker>,
    timer: Option<Duration>,
    /// For a connect: where to, and since when.
    dial: Option<Box<(Address, Duration)>>,
}

#[derive(Default)]
pub(super) struct Awaited {
    /// By the index of each operation that has not ended.
    waits: FxHashMap<usize, Wait>,
    timers: BTreeSet<(Duration, usize)>,
    /// Until its end has been seen, or its future dropped.
    barrier: Option<usize>,
    /// By index: the arrival number of the last message that failed there for good, and the cause.
    pub spoilt: FxHashMap<usize, (u64, Error)>,
    pub made: FxHashMap<usize, Made>,
    pub due: Due,
    /// Whether the engine is behind a lock.
    pub is_shared: bool,
}

impl Awaited {
    pub fn any_pending(&self) -> bool {
        !self.waits.is_empty()
    }

    pub fn check_no_barrier(&self) -> Result<()> {
        self.barrier
            .map_or(Ok(()), |_| Err(Error::invalid("this endpoint is in a barrier already")))
    }

    pub fn pending(&self) -> Vec<usize> {
        self.waits.keys().copied().collect()
    }

    pub fn next_timer(&self) -> Option<Duration> {
        self.timers.first().map(|(at, _)| *at)
    }

    /// Returns the waker that is no longer needed.
    pub fn set_waker(&mut self, index: usize, waker: Waker) -> Option<Waker> {
        match self.waits.get_mut(&index) {
            Some(wait) => wait.waker.replace(waker),
            None => Some(waker),
        }
    }

    pub fn take_waker(&mut self, index: usize) -> Option<Waker> {
        self.waits.get_mut(&index)?.waker.take()
    }

    fn set_timer(&mut self, index: usize, at: Option<Duration>) {
        let Some(wait) = self.waits.get_mut(&index) else { return };
        wait.timer = at;
        self.timers.extend(at.map(|at| (at, index)));
    }
}

/// How an operation ended, with what a future needs beside its result.
pub(super) struct Ending {
    pub result: Result<Status>,
    /// The arrival number of its message.
    pub arrival: u64,
    pub made: Option<Made>,
    /// Why that message has failed for good, if it has.
    pub spoilt: Option<Error>,
}

impl Ending {
    pub fn of(result: Result<Status>) -> Self {
        Self { result, arrival: 0, made: None, spoilt: None }
    }
}

impl Engine {
    /// Has an operation seen through to its end. False if that is so already, or it has ended.
    pub fn watch(&mut self, index: usize) -> bool {
        let op = &mut self.ops[index];
        if op.awaited || matches!(op.state, State::Done(_)) {
            return false;
        }
        op.awaited = true;
        // The quick way, which wakes nobody, takes only a `Held::Host`.
        if let State::Posted(held @ Held::Host { .. }) = &mut op.state {
            *held = Held::Other(Box::new(held.region()));
        }
        self.awaited.waits.insert(index, Wait { waker: None, timer: None, dial: None });
        self.awaited.set_timer(index, op.deadline);
        true
    }

    /// An operation that is watched is about to be given its result.
    #[inline(never)]
    pub fn end_watch(&mut self, index: usize) {
        self.ops[index].awaited = false;
        let Some(wait) = self.awaited.waits.remove(&index) else { return };
        if let Some(at) = wait.timer {
            self.awaited.timers.remove(&(at, index));
        }
        self.awaited.due.wakers.extend(wait.waker);
    }

    /// Frees an operation whose result nobody wants.
    #[inline(never)]
    pub fn discard(&mut self, index: usize) {
        if let Fate::Parked(buffer) = std::mem::replace(&mut self.ops[index].fate, Fate::Collected)
            && self.awaited.is_shared
        {
            self.awaited.due.spent.push(buffer);
        }
        self.ops.remove(index);
    }

    /// Ends an operation that carries no message.
    pub fn conclude(&mut self, index: usize, result: Result<Status>) {
        self.end_watch(index);
        match self.ops[index].fate {
            Fate::Parked(_) => self.discard(index),
            _ => self.ops[index].state = State::Done(result),
        }
    }

    pub fn collect_ending(&mut self, index: usize) -> Option<Ending> {
        let arrival = self.ops[index].order;
        let result = self.collect(index)?;
        self.awaited.barrier.take_if(|barrier| *barrier == index);
        let spoilt = self.awaited.spoilt.remove(&index).filter(|it| it.0 == arrival).map(|it| it.1);
        Some(Ending { result, arrival, made: self.awaited.made.remove(&index), spoilt })
    }

    fn begin_errand(&mut self) -> usize {
        let index =
            self.ops.insert(|| Op::new(State::Errand, from_any().filter, false, true, None));
        self.watch(index);
        index
    }

    pub fn begin_barrier(&mut self) -> usize {
        let index = self.begin_errand();
        if let Err(why) = self.awaited.check_no_barrier() {
            self.conclude(index, Err(why));
        } else {
            self.awaited.barrier = Some(index);
            self.attend();
        }
        index
    }

    /// The peer of its status is the answer.
    pub fn begin_connect(&mut self, address: &Address) -> usize {
        let (index, now) = (self.begin_errand(), self.core.env.port.now());
        if let Some(wait) = self.awaited.waits.get_mut(&index) {
            wait.dial = Some(Box::new((*address, now)));
        }
        self.ring_timer(index, now);
        index
    }

    /// Sees to the barrier and the timers, and returns whether that has done anything.
    pub fn attend(&mut self) -> bool {
        let mut moved = false;
        if let Some(index) = self.awaited.barrier
            && matches!(self.ops[index].state, State::Errand)
            && let Some(result) = self.step_barrier()
        {
            self.conclude(index, result.map(|()| status_of(self.core.env.rank)));
            moved = true;
        }
        if self.awaited.timers.is_empty() {
            return moved;
        }
        let now = self.core.env.port.now();
        if self.awaited.next_timer().is_none_or(|at| at > now) {
            return moved;
        }
        // A message that is there already is in time.
        self.settle();
        while self.awaited.next_timer().is_some_and(|at| at <= now)
            && let Some((_, index)) = self.awaited.timers.pop_first()
        {
            self.ring_timer(index, now);
        }
        true
    }

    fn ring_timer(&mut self, index: usize, now: Duration) {
        let dial = self.awaited.waits.get(&index).and_then(|wait| wait.dial.as_deref().copied());
        let Some((address, started)) = dial else { return self.expire(index) };
        match self.core.try_connect(&address, started).transpose() {
            Some(result) => self.conclude(index, result.map(status_of)),
            None => {
                let pause = (now.saturating_sub(started) / 8).clamp(REDIAL.0, REDIAL.1);
                self.awaited.set_timer(index, Some(now + pause));
            }
        }
    }
}

fn status_of(peer: usize) -> Status {
    Status { peer, tag: 0, len: 0, data: 0, verdict: Verdict::of(Rung::Inline) }
}
