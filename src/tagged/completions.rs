//! Operations that end in a queue of completions, for embedders with a progress loop of their own.

use std::collections::VecDeque;
use std::time::Duration;

use super::calls::Calls;
use super::endpoint::Endpoint;
use super::engine::Engine;
use super::op::{Fate, Op, Started, State};
use super::withdraw::cancelled;
use crate::{Match, RawBuffer, Result, Status, To};

/// The end of an operation that [`Endpoint::submit_send`] or [`Endpoint::submit_recv`] left
/// pending. Its buffer is the caller's again.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// What the call was given.
    pub context: u64,
    /// How it ended.
    pub result: Result<Status>,
}

#[derive(Debug, Default)]
pub(super) struct Completions {
    pub ready: VecDeque<Completion>,
    /// No submitted operation times out before this.
    earliest: Option<Duration>,
}

impl Endpoint {
    /// Starts a send. If it has ended already this is its result, and nothing follows. Otherwise
    /// [`poll`](Self::poll) gives its result later, with `context`.
    ///
    /// ```
    /// # use nearwire::{Endpoint, RawBuffer, from, to};
    /// let mut endpoint = Endpoint::open()?;
    /// let mut word = [0_u8; 5];
    /// // SAFETY: `word` is left alone until its completion has come.
    /// let buffer = unsafe { RawBuffer::new(word.as_mut_ptr().cast(), 5) };
    /// assert!(endpoint.submit_recv(buffer, from(0), 42).is_none());
    /// endpoint.send("hello", to(0))?;
    /// let completion = endpoint.poll_for(None)?.expect("there is no timeout");
    /// assert_eq!((completion.context, completion.result?.len(), &word), (42, 5, b"hello"));
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    #[inline]
    #[must_use = "no completion follows a result that is given at once"]
    pub fn submit_send(
        &mut self,
        buffer: RawBuffer,
        to: To,
        context: u64,
    ) -> Option<Result<Status>> {
        let Some(engine) = self.own_engine() else {
            return self.submit_with_lock(context, move |it| it.start_send(&buffer, &to, false));
        };
        let started = engine.start_send(&buffer, &to, false);
        engine.submit(started, context)
    }

    /// Starts a receive, likewise.
    #[inline]
    #[must_use = "no completion follows a result that is given at once"]
    pub fn submit_recv(
        &mut self,
        buffer: RawBuffer,
        from: Match,
        context: u64,
    ) -> Option<Result<Status>> {
        let Some(engine) = self.own_engine() else {
            return self
                .submit_with_lock(context, move |it| it.start_receive(&buffer, &from, false));
        };
        let started = engine.start_receive(&buffer, &from, false);
        engine.submit(started, context)
    }

    #[cold]
    #[inline(never)]
    fn submit_with_lock(
        &self,
        context: u64,
        start: impl FnOnce(&mut Engine) -> Started,
    ) -> Option<Result<Status>> {
        let submit = |engine: &mut Engine| {
            let started = start(engine);
            engine.submit(started, context)
        };
        self.with_lock(|engine| engine.map_or_else(|error| Some(Err(error)), submit))
    }

    /// Sends a short host message if that can be done at once. After `None` nothing has happened,
    /// and one of the other sends will do it, or say what is wrong.
    #[inline]
    pub fn try_send(&mut self, buffer: RawBuffer, to: To) -> Option<Status> {
        match self.own_engine() {
            Some(engine) => engine.send_at_once(&buffer, &to),
            None => self.try_send_with_lock(buffer, to),
        }
    }

    #[cold]
    #[inline(never)]
    fn try_send_with_lock(&self, buffer: RawBuffer, to: To) -> Option<Status> {
        self.with_lock(|engine| engine.ok()?.send_at_once(&buffer, &to))
    }

    /// Gives the oldest completion, after one turn of progress if none is waiting. It never blocks.
    #[inline]
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        match self.own_engine() {
            Some(engine) => Ok(engine.poll()),
            None => self.poll_with_lock(),
        }
    }

    #[cold]
    #[inline(never)]
    fn poll_with_lock(&self) -> Result<Option<Completion>> {
        self.with_lock(|engine| engine.map(Engine::poll))
    }

    /// Gives the oldest completion that is waiting, and makes no progress.
    #[inline]
    pub fn take_completion(&mut self) -> Option<Completion> {
        self.with(|engine| engine.ok()?.completions.ready.pop_front())
    }

    /// Waits for a completion. `None` if the time is up.
    pub fn poll_for(&mut self, timeout: Option<Duration>) -> Result<Option<Completion>> {
        self.with(|engine| {
            let engine = engine?;
            let limit = engine.core.env.deadline(timeout);
            loop {
                engine.expire_submitted();
                let deadline = engine.completions.earliest.into_iter().chain(limit).min();
                let next = engine.until(deadline, |_| None, |it| it.completions.ready.pop_front());
                if next.is_ok() || deadline == limit {
                    return Ok(next.ok());
                }
            }
        })
    }

    /// Cancels the submitted operations that have this context, as [`cancel`](Self::cancel) does,
    /// and returns whether there were any. Their completions come as usual.
    pub fn cancel_submitted(&mut self, context: u64) -> Result<bool> {
        self.with(|engine| Ok(engine?.cancel_submitted(context, |_| true)))
    }

    /// The same by MPI's rule: only a receive that no message has matched, or a send of which the
    /// peer has seen nothing, is cancelled. Any other goes on.
    pub fn cancel_unmatched(&mut self, context: u64) -> Result<bool> {
        let unmatched =
            |op: &Op| matches!(op.state, State::Posted(..) | State::Queued(_)) && op.previewed == 0;
        self.with(|engine| Ok(engine?.cancel_submitted(context, unmatched)))
    }
}

impl Engine {
    #[inline(always)]
    fn poll(&mut self) -> Option<Completion> {
        if self.completions.ready.is_empty() {
            self.progress();
            self.expire_submitted();
        }
        self.completions.ready.pop_front()
    }

    #[inline(always)]
    fn submit(&mut self, started: Started, context: u64) -> Option<Result<Status>> {
        match started {
            Started::Done(result) => Some(result),
            Started::Pending(index) => {
                let op = &mut self.ops[index];
                op.fate = Fate::Submitted(context);
                if let Some(at) = op.deadline {
                    let earliest = &mut self.completions.earliest;
                    *earliest = Some(earliest.map_or(at, |other| other.min(at)));
                }
                None
            }
        }
    }

    fn cancel_submitted(&mut self, context: u64, may: impl Fn(&Op) -> bool) -> bool {
        self.take_events();
        let chosen = |op: &Op| matches!(op.fate, Fate::Submitted(it) if it == context) && may(op);
        let ops = self.ops.iter().filter(|(_, op)| chosen(op));
        let found: Vec<_> = ops.map(|(index, _)| index).collect();
        found.iter().for_each(|index| self.abort(*index, cancelled()));
        !found.is_empty()
    }

    #[inline(always)]
    fn expire_submitted(&mut self) {
        if self.core.env.is_past(self.completions.earliest) {
            self.expire_each_submitted();
        }
    }

    #[inline(never)]
    fn expire_each_submitted(&mut self) {
        let timed = |engine: &Self| {
            let ops = engine.ops.iter().filter(|(_, op)| op.is_submitted());
            ops.filter_map(|(index, op)| Some((op.deadline?, index))).collect::<Vec<_>>()
        };
        for (_, index) in timed(self) {
            // Aborting one may have ended another.
            if self.ops.contains(index) {
                self.expire(index);
            }
        }
        self.completions.earliest = timed(self).into_iter().map(|(at, _)| at).min();
    }

    /// How long an event loop may wait before a poll has something to give.
    pub fn until_completion(&self) -> Option<Duration> {
        match self.completions.ready.is_empty() {
            true => self.completions.earliest.map(|at| at.saturating_sub(self.core.env.port.now())),
            false => Some(Duration::ZERO),
        }
    }
}
