//! The calls that may wait, written once for an endpoint that one thread has and one that many
//! share.

use std::time::Duration;

use bytemuck::Pod;

use super::engine::{Engine, explain};
use super::envelope::{Filter, Match, Message, Status, To};
use super::op::Started;
use super::request::Request;
use super::unexpected::Arrived;
use super::withdraw::{cancelled, timed_out};
use crate::buffer::target;
use crate::error::Bytes;
use crate::link::Waiter;
use crate::{Error, ErrorKind, OwnedBuffer, RawBuffer, Result};

/// Why a wait has ended without its answer.
pub(super) enum GaveUp {
    TimedOut,
    DeadEnd(Error),
}

impl GaveUp {
    fn into_error(self) -> Error {
        match self {
            Self::TimedOut => timed_out(),
            Self::DeadEnd(why) => why,
        }
    }
}

/// A way to an engine.
pub(super) trait Calls {
    /// Does something that does not wait.
    fn with<T>(&mut self, action: impl FnOnce(&mut Engine) -> T) -> T;

    /// Makes progress until `ready` has an answer. `unmatched` is what must be matched for that,
    /// if anything.
    fn until<T>(
        &mut self,
        deadline: Option<Duration>,
        unmatched: impl Fn(&Engine) -> Option<Filter>,
        ready: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Result<T, GaveUp>;

    /// Waits for an operation, until `limit` at most. Past its own timeout it is withdrawn.
    #[inline]
    fn finish_by(&mut self, index: usize, limit: Option<Duration>) -> Option<Result<Status>> {
        self.collect_by(index, limit, |engine| engine.collect(index))
    }

    /// The same with another way to collect it.
    #[inline(always)]
    fn collect_by<T>(
        &mut self,
        index: usize,
        limit: Option<Duration>,
        collect: impl Fn(&mut Engine) -> Option<T>,
    ) -> Option<T> {
        loop {
            let own = self.with(|engine| engine.ops[index].deadline);
            let deadline = own.into_iter().chain(limit).min();
            match self.until(deadline, |engine| Some(engine.ops[index].filter), &collect) {
                Ok(result) => return Some(result),
                Err(GaveUp::TimedOut) if deadline != own => return None,
                Err(gave_up) => self.with(|engine| engine.abort(index, gave_up.into_error())),
            }
        }
    }

    #[inline(always)]
    fn finish(&mut self, started: Started) -> Result<Status> {
        match started {
            Started::Done(result) => result,
            Started::Pending(index) => self.finish_pending(index),
        }
    }

    #[inline(never)]
    fn finish_pending(&mut self, index: usize) -> Result<Status> {
        /// Unwinding would free a borrowed buffer that a peer may be copying.
        struct NoUnwind;
        impl Drop for NoUnwind {
            fn drop(&mut self) {
                std::process::abort();
            }
        }
        let guard = NoUnwind;
        let finish = || loop {
            if let Some(result) = self.finish_by(index, None) {
                return result;
            }
        };
        #[cfg(feature = "sim")]
        let result = crate::sim::catch_kill(finish);
        #[cfg(not(feature = "sim"))]
        let result = { finish }();
        std::mem::forget(guard);
        // Nobody copies for a killed simulated rank any more, so it may unwind once it has withdrawn.
        #[cfg(feature = "sim")]
        let result = result.unwrap_or_else(|killed| {
            self.with(|engine| engine.abort(index, cancelled()));
            killed.unwind()
        });
        result
    }

    #[inline(always)]
    fn send(&mut self, raw: &RawBuffer, to: &To) -> Result<Status> {
        let started = self.with(
            #[inline(always)]
            |engine| engine.start_send(raw, to, false),
        );
        self.finish(started)
    }

    #[inline(never)]
    fn receive(&mut self, raw: &RawBuffer, wanted: &Match) -> Result<Status> {
        let started = self.with(|engine| engine.start_receive(raw, wanted, false));
        self.finish(started)
    }

    fn receive_vec<T: Pod>(&mut self, wanted: &Match) -> Result<(Vec<T>, Status)> {
        let deadline = self.with(|engine| engine.core.env.deadline(wanted.timeout));
        let message = self.look_for("receive from", wanted, Engine::claim)?;
        let result =
            new_vec(message.status.len).map_err(|it| explain("receive from", &wanted.filter, it));
        let result = result.and_then(|mut values| {
            let left = self
                .with(|engine| deadline.map(|at| at.saturating_sub(engine.core.env.port.now())));
            let status =
                self.receive(&target(&mut values), &Match { timeout: left, ..message.claimed() })?;
            Ok((values, status))
        });
        // The claim was ours, so a message that is still there must not stay hidden behind it.
        if result.is_err() && wanted.claim.is_none() {
            self.with(|engine| engine.unclaim(&message));
        }
        result.map_err(|error| error.with_status(message.status))
    }

    /// Waits until `find` finds a message, or none can come.
    fn look_for<T>(
        &mut self,
        what: &str,
        wanted: &Match,
        find: impl Fn(&mut Engine, &Match) -> Option<T> + Copy,
    ) -> Result<T> {
        let deadline = self.with(|engine| engine.core.env.deadline(wanted.timeout));
        let found =
            self.until(deadline, |_| Some(wanted.filter), |engine| engine.look(wanted, find));
        found.map_err(GaveUp::into_error).flatten().map_err(|it| explain(what, &wanted.filter, it))
    }

    /// The same without waiting.
    fn try_look_for<T>(
        &mut self,
        wanted: &Match,
        find: fn(&mut Engine, &Match) -> Option<T>,
    ) -> Result<Option<T>> {
        let found = self.with(|engine| engine.catch_up(|engine| engine.look(wanted, find)));
        found.transpose().map_err(|error| explain("probe of", &wanted.filter, error))
    }

    #[inline(always)]
    fn finish_request<B: OwnedBuffer>(&mut self, request: &mut Request<B>) -> Result<Status> {
        let started = self.with(|engine| request.with(engine))?;
        let result = self.finish(started);
        request.settle(&result);
        result
    }

    fn wait_request<B: OwnedBuffer>(
        &mut self,
        request: &mut Request<B>,
        timeout: Option<Duration>,
    ) -> Option<Result<Status>> {
        let (started, limit) =
            self.with(|engine| (request.with(engine), engine.core.env.deadline(timeout)));
        match started {
            Ok(Started::Pending(index)) => {
                self.finish_by(index, limit).inspect(|it| request.settle(it))
            }
            Ok(Started::Done(result)) => Some(result),
            Err(error) => Some(Err(error)),
        }
    }

    fn test_request<B: OwnedBuffer>(&mut self, request: &mut Request<B>) -> Option<Result<Status>> {
        self.with(|engine| match request.with(engine) {
            Ok(Started::Pending(index)) => engine.test(index).inspect(|it| request.settle(it)),
            Ok(Started::Done(result)) => Some(result),
            Err(error) => Some(Err(error)),
        })
    }

    fn wait_any<B: OwnedBuffer>(
        &mut self,
        requests: &mut [Request<B>],
        timeout: Option<Duration>,
    ) -> Result<Option<usize>> {
        let limit = self.with(|engine| engine.core.env.deadline(timeout));
        let started = self
            .with(|engine| requests.iter().map(|it| it.with(engine)).collect::<Result<Vec<_>>>())?;
        let mut pending = Vec::new();
        for (at, started) in started.into_iter().enumerate() {
            match started {
                Started::Done(_) => return Ok(Some(at)),
                Started::Pending(index) => pending.push(index),
            }
        }
        while !pending.is_empty() {
            let own =
                self.with(|engine| pending.iter().filter_map(|it| engine.ops[*it].deadline).min());
            let deadline = own.into_iter().chain(limit).min();
            let first_done = |engine: &mut Engine| {
                (0..).zip(&pending).find_map(|(at, it)| Some((at, engine.collect(*it)?)))
            };
            let stuck = |engine: &Engine| {
                let filters = || pending.iter().map(|it| engine.ops[*it].filter);
                filters()
                    .all(|filter| engine.dead_end(&filter).is_some())
                    .then(|| filters().next())?
            };
            match self.until(deadline, stuck, first_done) {
                Ok((at, result)) => {
                    requests[at].settle(&result);
                    return Ok(Some(at));
                }
                Err(GaveUp::DeadEnd(why)) => self.with(|engine| engine.abort(pending[0], why)),
                Err(GaveUp::TimedOut) if deadline != own => break,
                Err(GaveUp::TimedOut) => {
                    self.with(|engine| pending.iter().for_each(|it| engine.expire(*it)))
                }
            }
        }
        Ok(None)
    }

    fn cancel_request<B: OwnedBuffer>(&mut self, request: &Request<B>) -> Result<()> {
        self.with(|engine| {
            if let Started::Pending(index) = request.with(engine)? {
                engine.abort(index, cancelled());
            }
            Ok(())
        })
    }

    fn meet(&mut self, timeout: Option<Duration>) -> Result<()> {
        let deadline =
            self.with(|it| it.awaited.check_no_barrier().map(|()| it.core.env.deadline(timeout)))?;
        let met = self.until(deadline, |_| None, Engine::step_barrier);
        met.map_err(|gave_up| gave_up.into_error().within("the barrier is not over")).flatten()
    }
}

impl Calls for Engine {
    #[inline(always)]
    fn with<T>(&mut self, action: impl FnOnce(&mut Self) -> T) -> T {
        action(self)
    }

    #[inline(always)]
    fn until<T>(
        &mut self,
        deadline: Option<Duration>,
        unmatched: impl Fn(&Self) -> Option<Filter>,
        mut ready: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T, GaveUp> {
        let mut waiter = Waiter::until(deadline);
        loop {
            if let Some(answer) = ready(self) {
                return Ok(answer);
            }
            let moved = self.progress();
            if !moved
                && waiter.is_stale()
                && deadline.is_none()
                && let Some(why) = unmatched(self).and_then(|filter| self.dead_end(&filter))
            {
                return Err(GaveUp::DeadEnd(why));
            }
            if !self.core.carry_on(&mut waiter, moved) {
                return self.catch_up(ready).ok_or(GaveUp::TimedOut);
            }
        }
    }
}

impl Engine {
    /// Makes progress without waiting, and collects an operation if it has ended.
    pub fn test(&mut self, index: usize) -> Option<Result<Status>> {
        self.catch_up(|engine| engine.collect(index)).or_else(|| {
            self.expire(index);
            self.collect(index)
        })
    }

    fn look<T>(
        &mut self,
        wanted: &Match,
        find: impl Fn(&mut Self, &Match) -> Option<T>,
    ) -> Option<Result<T>> {
        self.adopt_orphans();
        self.take_events();
        find(self, wanted).map(Ok).or_else(|| match wanted.claim {
            Some(_) => Some(Err(super::receive::no_such_claim())),
            None => self.core.peers.reach(wanted.filter.source()?).err().map(Err),
        })
    }

    pub fn peek(&mut self, wanted: &Match) -> Option<Status> {
        match wanted.claim {
            Some(arrival) => self.unexpected.claimed(arrival).map(|message| message.status),
            None => self.unexpected.peek(&self.core, &wanted.filter),
        }
    }

    pub fn claim(&mut self, wanted: &Match) -> Option<Message> {
        match wanted.claim {
            Some(arrival) => self.unexpected.claimed(arrival),
            None => self.unexpected.claim(&self.core, &wanted.filter, |_| true),
        }
    }

    pub fn unclaim(&mut self, message: &Message) {
        self.take_events();
        if let Some(message) = self.unexpected.take_claimed(&self.core, message.arrival) {
            self.give_back(Arrived { claimed: false, ..message });
        }
    }
}

pub(super) fn new_vec<T: Pod>(bytes: usize) -> Result<Vec<T>> {
    let (size, len) = (size_of::<T>(), Bytes(bytes as u64));
    if !bytes.is_multiple_of(size) {
        return Err(Error::invalid(format!(
            "the message has {len}, which is no whole number of {size}-byte values"
        )));
    }
    bytemuck::allocation::try_zeroed_vec(bytes / size.max(1)).map_err(|()| {
        Error::new(ErrorKind::System, format!("there is no memory for a message of {len}"))
    })
}
