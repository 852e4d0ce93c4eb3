//! The calls that may wait, written once for an engine that one thread has and one that many share.

use std::time::Duration;

use bytemuck::Pod;

use super::request::Request;
use crate::error::Bytes;
use crate::link::Waiter;
use crate::memory::target;
use crate::tagged::{Ending, Engine, Held, Started};
use crate::{Error, ErrorKind, Match, Message, OwnedBuffer, RawBuffer, Result, Status, To};

/// A way to an engine.
pub(super) trait Calls {
    /// Does something that does not wait.
    fn with<T>(&mut self, action: impl FnOnce(&mut Engine) -> T) -> T;

    /// Makes progress until `ready` has an answer or the time is up. If that depends on operations
    /// that can never end, the first of those `waited` fails.
    fn until<T>(
        &mut self,
        timeout: Option<Duration>,
        waited: &[usize],
        ready: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Option<T>;

    /// Waits for an operation.
    #[inline(never)]
    fn finish(&mut self, index: usize) -> Ending {
        /// Unwinding would free a borrowed buffer that a peer may be copying.
        struct NoUnwind;
        impl Drop for NoUnwind {
            fn drop(&mut self) {
                std::process::abort();
            }
        }
        let guard = NoUnwind;
        let finish = || self.until(None, &[index], |engine| engine.ops.collect(index));
        #[cfg(feature = "sim")]
        let ending = crate::sim::catch_kill(finish);
        #[cfg(not(feature = "sim"))]
        let ending = { finish }();
        std::mem::forget(guard);
        // Nobody copies for a killed simulated rank any more, so it may unwind once it has withdrawn.
        #[cfg(feature = "sim")]
        let ending = ending.unwrap_or_else(|killed| {
            self.with(|engine| engine.abort(index, Error::cancelled()));
            killed.unwind()
        });
        ending.expect("a wait with no timeout ends with its answer")
    }

    #[inline(never)]
    fn result_of(&mut self, index: usize) -> Result<Status> {
        self.finish(index).result
    }

    /// Starts an operation and waits for it.
    #[inline(always)]
    fn run(&mut self, start: impl FnOnce(&mut Engine) -> usize) -> Ending {
        let index = self.with(start);
        self.finish(index)
    }

    #[inline(always)]
    fn send(&mut self, raw: &RawBuffer, to: &To) -> Result<Status> {
        match self.with(
            #[inline(always)]
            |engine| engine.start_send(raw, to, false),
        ) {
            Started::Done(result) => result,
            Started::Pending(index) => self.result_of(index),
        }
    }

    /// See [`Engine::receive_now`]. It spins, so it is not for an engine that others want.
    #[inline(always)]
    fn receive_soon(&mut self, _: &RawBuffer, _: &Match) -> Option<Status> {
        None
    }

    #[inline(always)]
    fn receive(&mut self, raw: &RawBuffer, wanted: &Match) -> Result<Status> {
        match self.receive_soon(raw, wanted) {
            Some(status) => Ok(status),
            None => self.receive_later(*raw, *wanted),
        }
    }

    #[inline(never)]
    fn receive_later(&mut self, raw: RawBuffer, wanted: Match) -> Result<Status> {
        self.run(|engine| engine.start_receive(&raw, &wanted, false)).result
    }

    fn probe(&mut self, wanted: &Match) -> Result<Message> {
        self.run(|engine| engine.place(Held::Probe, wanted, true)).into_message()
    }

    fn receive_vec<T: Pod>(&mut self, wanted: &Match) -> Result<(Vec<T>, Status)> {
        let deadline = self.with(|engine| engine.core.env.deadline(wanted.timeout));
        let failed = |why: Error| why.of_operation("receive from", *wanted);
        let message = self.probe(wanted).map_err(failed)?;
        let result = new_vec(message.status().len()).map_err(failed).and_then(|mut values| {
            let mut claimed = message.claimed();
            claimed.timeout =
                self.with(|it| deadline.map(|at| at.saturating_sub(it.core.env.port.now())));
            self.receive(&target(&mut values), &claimed).map(|status| (values, status))
        });
        // The claim was ours, so a message that is still there must not stay hidden behind it.
        if result.is_err() && wanted.claim.is_none() {
            self.with(|engine| engine.unprobe(message));
        }
        result.map_err(|error| error.with_status(message.status()))
    }

    fn linger(&mut self, timeout: Option<Duration>) -> bool {
        let left = self
            .with(|it| it.begin_lingering().map(|at| at.saturating_sub(it.core.env.port.now())));
        let limit = timeout.into_iter().chain(left).min();
        self.until(limit, &[], |engine| (!engine.is_lingering()).then_some(())).is_some()
            || limit == left
    }

    fn close(&mut self) -> Result<()> {
        self.linger(None);
        self.with(Engine::end_lingering)
    }

    /// The position of the first of the requests to have ended.
    fn wait_any<B: OwnedBuffer>(
        &mut self,
        requests: &mut [Request<B>],
        timeout: Option<Duration>,
    ) -> Result<Option<usize>> {
        let pending = self.with(|it| {
            requests
                .iter()
                .filter_map(|one| one.index(&it.ops.orphans).transpose())
                .collect::<Result<Vec<_>>>()
        })?;
        let first_ended =
            |engine: &mut Engine| requests.iter_mut().position(|it| it.collect(engine));
        Ok(if pending.is_empty() {
            self.with(first_ended)
        } else {
            self.until(timeout, &pending, first_ended)
        })
    }

    fn wait_all<B: OwnedBuffer>(
        &mut self,
        requests: &mut [Request<B>],
        timeout: Option<Duration>,
    ) -> Result<bool> {
        let deadline = self.with(|engine| engine.core.env.deadline(timeout));
        for request in requests.iter_mut() {
            let left = deadline.map(|at| at.saturating_sub(self.with(|it| it.core.env.port.now())));
            self.wait(request, left)?;
        }
        let results: Option<Vec<_>> = requests.iter().map(Request::result).collect();
        results.map_or(Ok(false), |all| all.into_iter().try_fold(true, |_, it| it.map(|_| true)))
    }

    #[inline]
    fn wait<B: OwnedBuffer>(
        &mut self,
        request: &mut Request<B>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        if let Some(index) = self.with(|engine| request.index(&engine.ops.orphans))? {
            self.until(
                timeout,
                &[index],
                #[inline(always)]
                |engine| request.collect(engine).then_some(()),
            );
        }
        Ok(())
    }
}

impl Calls for Engine {
    #[inline(always)]
    fn with<T>(&mut self, action: impl FnOnce(&mut Self) -> T) -> T {
        action(self)
    }

    #[inline(always)]
    fn receive_soon(&mut self, raw: &RawBuffer, wanted: &Match) -> Option<Status> {
        self.receive_now(raw, wanted)
    }

    #[inline(always)]
    fn until<T>(
        &mut self,
        timeout: Option<Duration>,
        waited: &[usize],
        mut ready: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<T> {
        #[cfg(feature = "sim")]
        let _call = crate::sim::waiting_in(|| self.ops.describe(waited));
        let mut waiter = Waiter::until(self.core.env.deadline(timeout));
        loop {
            if let answer @ Some(_) = ready(self) {
                return answer;
            }
            let mut moved = self.progress();
            if !moved {
                moved = waiter.is_stale() && self.fail_dead_end(waited, timeout.is_none());
                waiter.alarm = self.next_timer();
            }
            if !self.core.carry_on(&mut waiter, moved) {
                let answer = self.catch_up(&mut ready);
                return answer
                    .or_else(|| self.fail_dead_end(waited, false).then(|| ready(self))?);
            }
        }
    }
}

pub(crate) fn new_vec<T: Pod>(bytes: usize) -> Result<Vec<T>> {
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
