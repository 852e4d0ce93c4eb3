//! Ending operations early: timeouts, cancels, dropped requests and closing.

use super::engine::Engine;
use super::envelope::Filter;
use super::op::{Fate, State};
use crate::{Error, ErrorKind};
use std::time::Duration;

impl Engine {
    /// Withdraws whatever of an operation is unclaimed. It fails with `why` once its claimed work
    /// has ended, unless that turns out to be all of it.
    pub fn abort(&mut self, index: usize, why: Error) {
        // The operation may have ended in the link already.
        self.take_events();
        self.withdraw(index, why);
        self.take_events();
    }

    pub fn withdraw(&mut self, index: usize, why: Error) {
        let op = &mut self.ops[index];
        op.deadline = None;
        match &op.state {
            State::Queued(_) | State::Trickling(_) => self.unqueue(index, why),
            &State::Offered(exposure, _) => self.core.end_exposure(exposure, Some(Err(why))),
            State::Posted(held) => {
                self.posted.remove(index);
                let why = held.region().err().unwrap_or_else(|| {
                    match self.unexpected.sample(&op.filter) {
                        Some(other) if why.kind() == ErrorKind::TimedOut => {
                            why.and(format_args!("while a message from {other} was waiting"))
                        }
                        _ => why,
                    }
                });
                self.complete(index, Err(why));
            }
            State::Receiving(receiving) => {
                let why =
                    self.core.transfers.explain(receiving.transfer, why, &self.core.gpu.fences);
                if !self.core.transfers.let_finish(receiving.transfer, &why) {
                    self.abandon(index, why);
                }
            }
            State::Errand => self.conclude(index, Err(why)),
            State::Kept | State::Moving | State::Done(_) | State::Vacant(_) => {}
        }
    }

    /// Aborts an operation whose timeout has run out.
    pub fn expire(&mut self, index: usize) {
        if self.core.env.is_past(self.ops[index].deadline) {
            self.abort(index, timed_out());
        }
    }

    /// Why nothing can ever match what the only thread of this endpoint is waiting for.
    pub fn dead_end(&self, filter: &Filter) -> Option<Error> {
        let (rank, size) = (self.core.env.rank, self.core.env.size);
        if !self.core.is_quiet() || !self.blocked.is_empty() {
            return None;
        }
        match filter.source() {
            Some(peer) if peer == rank => Some(Error::invalid(
                "it would wait for ever, because only this endpoint could match it; start the \
                 other half first, with isend or irecv",
            )),
            None if size > 1 && self.core.peers.connected().all(|peer| peer == rank) => {
                Some(Error::new(
                    ErrorKind::PeerLost,
                    "every other rank has exited or closed its endpoint",
                ))
            }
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
            op.fate = Fate::Parked(buffer);
            match &op.state {
                State::Done(_) => self.discard(index),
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
        self.core.begin_closing(&closed());
        let all_owned = self.ops.iter().all(|(_, op)| op.owned || !op.is_in_transfer());
        let grace = (all_owned && self.core.has_threads()).then_some(GRACE);
        self.core.drain(self.core.env.deadline(grace));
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

pub(super) fn timed_out() -> Error {
    Error::new(ErrorKind::TimedOut, "its timeout ran out")
}

pub(super) fn closed() -> Error {
    Error::new(ErrorKind::Withdrawn, "the endpoint was closed")
}

pub(super) fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "it was cancelled")
}
