//! Operations that end in a queue of completions, for embedders with a progress loop of their own.

use std::time::Duration;

use rustc_hash::FxHashSet;

use super::calls::Calls;
use super::methods::call_inline;
use super::single::Endpoint;
use crate::tagged::{Engine, Started};
use crate::{Completion, Match, RawBuffer, Result, Status, To};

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
        call_inline!(self, |engine| submit(engine, context, |it| it
            .start_send(&buffer, &to, false)))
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
        call_inline!(self, |engine| submit(
            engine,
            context,
            #[inline(always)]
            |it| it.start_submitted(&buffer, &from)
        ))
    }

    /// Sends an eager message if that can be done at once. After `None` nothing has happened,
    /// and one of the other sends will do it, or say what is wrong.
    #[inline(always)]
    pub fn try_send(&mut self, buffer: RawBuffer, to: To) -> Option<Status> {
        call_inline!(self, |engine| engine.ok()?.try_send(&buffer, &to))
    }

    /// Gives the oldest completion, after one turn of progress if none is waiting. It never blocks.
    #[inline]
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        call_inline!(self, |engine| {
            let engine = engine?;
            if engine.ops.completions.is_empty() {
                engine.progress();
            }
            Ok(engine.ops.completions.pop_front())
        })
    }

    /// Gives the oldest completion that is waiting, and makes no progress.
    #[inline]
    pub fn take_completion(&mut self) -> Option<Completion> {
        self.call(|engine| engine.ok()?.ops.completions.pop_front())
    }

    /// Waits for a completion. `None` if the time is up.
    pub fn poll_for(&mut self, timeout: Option<Duration>) -> Result<Option<Completion>> {
        self.call(|engine| Ok(engine?.until(timeout, &[], |it| it.ops.completions.pop_front())))
    }

    /// Waits for a completion that has one of these contexts, and leaves the others waiting. `None`
    /// if the time is up, or no such operation is left.
    pub fn poll_any(
        &mut self,
        contexts: &[u64],
        timeout: Option<Duration>,
    ) -> Result<Option<Completion>> {
        let (contexts, mut seen): (FxHashSet<_>, _) = (contexts.iter().copied().collect(), 0);
        let mut take = |engine: &mut Engine| {
            let queue = &mut engine.ops.completions;
            seen += queue.range(seen..).take_while(|it| !contexts.contains(&it.context)).count();
            queue.remove(seen)
        };
        self.call(|engine| {
            let engine = engine?;
            Ok(take(engine).or_else(|| {
                let pending = contexts
                    .iter()
                    .flat_map(|it| engine.ops.submitted_with(*it))
                    .collect::<Vec<_>>();
                (!pending.is_empty()).then(|| engine.until(timeout, &pending, take))?
            }))
        })
    }

    /// Waits until no operation with one of these contexts is pending, and gives their completions,
    /// oldest first. `None` if the time is up, and then none has been taken.
    pub fn poll_all(
        &mut self,
        contexts: &[u64],
        timeout: Option<Duration>,
    ) -> Result<Option<Vec<Completion>>> {
        let contexts: FxHashSet<_> = contexts.iter().copied().collect();
        self.call(|engine| {
            let engine = engine?;
            let deadline = engine.core.env.deadline(timeout);
            for index in
                contexts.iter().flat_map(|it| engine.ops.submitted_with(*it)).collect::<Vec<_>>()
            {
                let left = deadline.map(|at| at.saturating_sub(engine.core.env.port.now()));
                if engine
                    .until(left, &[index], |it| (!it.ops.is_pending(index)).then_some(()))
                    .is_none()
                {
                    return Ok(None);
                }
            }
            let all = std::mem::take(&mut engine.ops.completions).into_iter();
            let (taken, left): (Vec<_>, _) = all.partition(|it| contexts.contains(&it.context));
            engine.ops.completions = left.into();
            Ok(Some(taken))
        })
    }

    /// Cancels the submitted operations that have this context, as [`cancel`](Self::cancel) does,
    /// and returns whether there were any. Their completions come as usual.
    pub fn cancel_submitted(&mut self, context: u64) -> Result<bool> {
        self.call(|engine| Ok(engine?.cancel_submitted(context, false)))
    }

    /// The same by MPI's rule: only a receive that no message has matched, or a send of which the
    /// peer has seen nothing, is cancelled. Any other goes on.
    pub fn cancel_unmatched(&mut self, context: u64) -> Result<bool> {
        self.call(|engine| Ok(engine?.cancel_submitted(context, true)))
    }
}

#[inline(always)]
fn submit(
    engine: Result<&mut Engine>,
    context: u64,
    start: impl FnOnce(&mut Engine) -> Started,
) -> Option<Result<Status>> {
    let Ok(engine) = engine else { return engine.err().map(Err) };
    match start(engine) {
        Started::Pending(index) => engine.ops.submit(index, context),
        Started::Done(result) => return Some(result),
    }
    None
}

/// How long an event loop may wait before a poll has something to give.
pub(super) fn longest_wait(engine: &Engine) -> Option<Duration> {
    match engine.ops.completions.is_empty() {
        true => engine.next_timer().map(|at| at.saturating_sub(engine.core.env.port.now())),
        false => Some(Duration::ZERO),
    }
}
