//! Ending operations early: timeouts, cancels, dead ends, dropped requests and closing.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::Engine;
use crate::tagged::closing::{Closing, unsent};
use crate::tagged::ops::{Ending, KeptBuffer, Op, State, UndoToken};
use crate::tagged::receiving::{Landed, offered};
use crate::{Error, ErrorKind, Result, Status};

impl Engine {
    /// Withdraws whatever of an operation is unclaimed. It fails with `why` once its claimed work
    /// has ended, unless that turns out to be all of it.
    pub fn abort(&mut self, index: usize, why: Error) {
        // Its message must not go to a dropped receive, and it may have ended in the link already.
        self.adopt_orphans();
        self.take_reports();
        self.cancel_op(index, why);
        self.take_reports();
    }

    /// The same at the caller's wish, which a receive may outlast: see `Receiving::grant_overtime`.
    pub fn give_up(&mut self, index: usize, why: Error, is_timer: bool) {
        self.take_reports();
        if let Some(why) = self.receiving().grant_overtime(index, why, is_timer) {
            self.abort(index, why);
        }
    }

    /// Whether an operation is a receive that would.
    pub fn is_retry(&self, index: usize) -> bool {
        matches!(&self.ops[index].state, State::Receiving(it) if it.message.is_retry && it.abandoned.is_none())
    }

    pub(super) fn cancel_op(&mut self, index: usize, why: Error) {
        self.ops.set_timer(index, None);
        let Self { core, ops, .. } = self;
        match &ops[index].state {
            State::Queued(..) | State::Trickling(_) | State::Promised(..) => {
                self.sending.unqueue(core, ops, index, why)
            }
            &State::Offered(exposure, _) => core.end_exposure(exposure, Some(Err(why))),
            State::Posted(_) => self.receiving().unpost(index, why),
            State::Wanting(_) => offered::give_up(&mut self.receiving(), index, why),
            State::Reading(read) => {
                let why = core.transfers.explain(read.transfer, why, &core.gpu.fences);
                if !core.transfers.let_finish(read.transfer, &why) {
                    core.stop_transfer(read.transfer, why);
                }
            }
            State::Receiving(receive) => {
                let why = core.transfers.explain(receive.transfer, why, &core.gpu.fences);
                if !core.transfers.let_finish(receive.transfer, &why) {
                    self.receiving().abandon(index, why);
                }
            }
            State::Connecting(_) | State::Barrier | State::Listening => {
                ops.complete(index, Err(why), &mut core.env.counters)
            }
            State::Releasing | State::Moving | State::Done(_) | State::Vacant(_) => {}
        }
    }

    /// An operation's timer has rung.
    pub(super) fn expire(&mut self, index: usize) {
        match &self.ops[index].state {
            State::Connecting(dial) => self.dial(index, **dial),
            _ => self.give_up(
                index,
                self.dead_end(index, false).unwrap_or_else(Error::timed_out),
                true,
            ),
        }
    }

    /// Cancels the submitted operations that have this context, or only those of which no peer has
    /// seen anything. Returns whether there were any.
    pub fn cancel_submitted(&mut self, context: u64, only_unmatched: bool) -> bool {
        self.take_reports();
        let is_unmatched =
            |op: &Op| matches!(op.state, State::Posted(_) | State::Queued(..)) && op.previewed == 0;
        let mut found = self.ops.submitted_with(context);
        found.retain(|index| !only_unmatched || is_unmatched(&self.ops[*index]));
        found.iter().for_each(|index| self.abort(*index, Error::cancelled()));
        !found.is_empty()
    }

    fn is_alone(&self) -> bool {
        let (rank, size) = (self.core.env.rank, self.core.env.size);
        size > 1 && self.core.peers.connected().all(|peer| peer == rank)
    }

    /// Why nothing can ever match an operation. `for_ever` says that the only thread of this
    /// endpoint waits for it, with no limit.
    fn dead_end(&self, index: usize, for_ever: bool) -> Option<Error> {
        let op = &self.ops[index];
        let (kind, text) = match op.filter.source() {
            None if matches!(op.state, State::Posted(_)) && self.is_alone() => {
                (ErrorKind::PeerLost, "every other rank has exited or closed its endpoint")
            }
            Some(peer)
                if for_ever
                    && peer == self.core.env.rank
                    && self.ops.is_pending(index)
                    && !op.has_timer() =>
            {
                (
                    ErrorKind::InvalidInput,
                    "it would wait for ever, because only this endpoint could match it; start the \
                 other half first, with isend or irecv",
                )
            }
            _ => return None,
        };
        (self.core.is_quiet() && !self.sending.is_blocked()).then(|| Error::new(kind, text))
    }

    /// Fails the first of the operations that a caller waits for, if none of them can ever end.
    /// Returns whether anything has moved.
    pub fn fail_dead_end(&mut self, waited: &[usize], for_ever: bool) -> bool {
        let why = |engine: &Self| {
            let (first, others) = waited.split_first()?;
            engine
                .dead_end(*first, for_ever)
                .filter(|_| others.iter().all(|it| engine.dead_end(*it, for_ever).is_some()))
        };
        why(self).is_some() && {
            // What this endpoint has sent to itself may still be in its lane.
            self.settle();
            why(self).into_iter().for_each(|why| self.abort(waited[0], why));
            true
        }
    }

    /// The same for each operation that a task waits for.
    pub fn fail_dead_tasks(&mut self) -> bool {
        let awaited =
            (self.ops.has_tasks() && self.is_alone()).then(|| self.ops.indices(Op::is_awaited));
        awaited.into_iter().flatten().filter(|index| self.fail_dead_end(&[*index], false)).count()
            != 0
    }

    /// Takes over the requests that have been dropped. It comes before any matching, so that the
    /// message of a dropped receive is back in its place by then.
    #[inline(always)]
    pub fn adopt_orphans(&mut self) {
        if self.ops.orphans.has_any() {
            self.adopt(None);
        }
    }

    /// The same, and one more.
    #[inline(never)]
    pub fn adopt(&mut self, also: Option<(usize, KeptBuffer)>) {
        let mut matched = Vec::new();
        for (index, buffer) in self.ops.orphans.take().into_iter().chain(also) {
            self.ops.disown(index, buffer);
            match &self.ops[index].state {
                State::Posted(_) | State::Reading(_) | State::Barrier => {
                    self.cancel_op(index, Error::cancelled())
                }
                State::Receiving(receive) => matched.push((receive.message.arrival, index)),
                State::Wanting(wanting) => matched.push((wanting.1.arrival, index)),
                _ => {}
            }
        }
        // Last, so that no message that is requeued goes to another dropped receive.
        matched.sort_unstable();
        for (_, index) in matched {
            match self.ops[index].state {
                State::Wanting(_) => self.cancel_op(index, Error::cancelled()),
                _ => self.receiving().abandon(index, Error::cancelled()),
            }
        }
    }

    /// Returns the message of a receive that has ended to its place in line, `claimed` if it was.
    #[cold]
    pub fn unreceive(
        &mut self,
        result: &Result<Status>,
        token: UndoToken,
        claimed: bool,
        landed: Landed,
    ) -> bool {
        self.adopt_orphans();
        let is_back = self.receiving().unreceive(result, token, claimed, landed);
        // If it came from a kept buffer, the receipt that frees that one waits in our own lane.
        self.settle();
        is_back
    }

    pub fn unprobe(&mut self, message: crate::Message) {
        self.adopt_orphans();
        self.take_reports();
        self.receiving().unprobe(message.arrival);
    }

    /// Has the next barrier end at once, in place of one whose end nobody has seen.
    pub fn keep_barrier(&mut self) {
        self.barrier.keep_ending();
    }

    /// Tells the peers that no receive will come, unless that is done. Returns when lingering ends.
    pub fn begin_lingering(&mut self) -> Option<Duration> {
        if self.closing.is_none() {
            self.matching.close(&self.core);
            self.adopt_orphans();
            self.take_reports();
            let rank = self.core.env.rank;
            let is_futile = |op: &Op| {
                matches!(op.state, State::Posted(_))
                    || op.is_pending_send() && op.filter.source() == Some(rank)
            };
            for index in self.ops.indices(is_futile) {
                self.abort(index, Error::closed());
            }
            self.closing = Some(Closing::begin(&self.core));
        }
        self.closing.as_ref()?.deadline
    }

    /// Whether it still has a send to wait for.
    pub fn is_lingering(&mut self) -> bool {
        self.closing.as_mut().is_some_and(|closing| closing.is_lingering(&mut self.core, &self.ops))
            || self.core.dependants.is_busy()
    }

    /// Withdraws those, and fails if any send has failed that the caller has not seen end.
    pub fn end_lingering(&mut self) -> Result<()> {
        self.begin_lingering();
        self.adopt_orphans();
        for index in self.ops.indices(Op::is_pending_send) {
            self.abort(index, unsent());
        }
        let report = self.closing.as_mut().map_or(Ok(()), |closing| closing.report(&mut self.ops));
        report.and(self.core.dependants.close())
    }

    /// Before closing, ends what tasks wait for and wakes them. Returns every ending that has not
    /// been collected. An operation that is still being copied has none.
    pub fn end_tasks(&mut self) -> FxHashMap<usize, Ending> {
        for index in self.ops.indices(Op::is_awaited) {
            self.abort(index, Error::closed());
        }
        for index in self.ops.indices(Op::is_awaited) {
            let (waker, _) = self.ops.await_with(index, None);
            self.ops.after_unlock.get_or_insert_default().wakers.extend(waker);
        }
        let all = self.ops.indices(|_| true).into_iter();
        all.filter_map(|index| Some((index, self.ops.collect(index)?))).collect()
    }

    /// Closes the endpoint. It returns when no copy can touch a buffer that was only lent to us.
    pub fn close(mut self: Box<Self>) {
        const GRACE: Duration = Duration::from_millis(100);
        let _ = self.core.dependants.close();
        self.matching.close(&self.core);
        self.core.begin_closing(&Error::closed());
        let all_owned = self.ops.indices(|op| !op.owned && op.is_in_transfer()).is_empty();
        let grace = (all_owned && self.core.has_threads()).then_some(GRACE);
        self.core.drain(self.core.env.deadline(grace));
        self.core.print_stats();
        if self.core.is_drained() {
            return self.ops.orphans.close();
        }
        // A stopped peer holds a claim on a buffer that a request owns. If no thread can be had to
        // wait for it, everything is leaked.
        let engine = std::mem::ManuallyDrop::new(self);
        drop(crate::service::spawn("nearwire-close", move || {
            let mut engine = std::mem::ManuallyDrop::into_inner(engine);
            engine.core.drain(None);
            engine.ops.orphans.close();
        }));
    }
}
