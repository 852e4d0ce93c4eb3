//! Waiting for the application's own work on a buffer.
//!
//! A blocking copy may return before its bytes have landed. Once the driver has been told to make
//! such copies really block, only the earlier ones are in doubt, and those are on the default
//! stream. So is any kernel that spins until a message arrives, and the two cannot be told apart:
//! that wait is bounded, and is not repeated for the same kernel.

use rustc_hash::FxHashSet;

use super::Report;
use super::backoff::Backoff;
use super::events::Events;
use crate::backend::Countdown;
use crate::driver::{Blocking, Driver, Event};
use crate::error::Result;
use crate::{Buffer, Error, Stream};

/// Bounds the set of settled allocations. Forgetting one costs two driver calls.
const MAX_SETTLED: usize = 4096;

#[derive(Debug)]
struct Wait {
    event: Event,
    token: u64,
    /// For a wait that the caller did not ask for: its limit, and what its end settles.
    implied: Option<(Countdown, Blocking, u64)>,
}

#[derive(Debug, Default)]
pub(super) struct Readiness {
    context_settled: bool,
    settled: FxHashSet<u64>,
    waits: Vec<Wait>,
    asking: Backoff,
    /// Stands behind default-stream work that has outlasted a wait.
    outlasted: Option<Event>,
}

impl Readiness {
    /// Whether every blocking copy of this buffer that has returned has also finished.
    pub fn is_settled(&self, buffer: &Buffer) -> bool {
        self.context_settled || self.settled.contains(&buffer.allocation)
    }

    pub fn is_waiting(&self) -> bool {
        !self.waits.is_empty()
    }

    pub fn prepare(
        &mut self,
        driver: &dyn Driver,
        events: &mut Events,
        buffer: &Buffer,
        named: Option<Stream>,
        token: u64,
    ) -> Result<bool> {
        let blocking = named.is_none().then(|| self.ask_to_block(driver, buffer));
        if let (None, Some(event)) = (named, self.outlasted) {
            if driver.has_fired(event) == Ok(false) {
                return Ok(true);
            }
            self.outlasted = None;
            events.give_back(event);
        }
        let stream = named.unwrap_or(Stream::DEFAULT);
        // If the query fails, recording either works or gives the cause.
        if driver.is_idle(stream) == Ok(true) {
            self.settle(blocking.unwrap_or(Blocking::Nothing), buffer.allocation);
            return Ok(true);
        }
        let event = events.record(driver, stream)?;
        let implied = blocking
            .map(|blocking| (Countdown::start(driver.patience()), blocking, buffer.allocation));
        self.waits.push(Wait { event, token, implied });
        Ok(false)
    }

    fn ask_to_block(&mut self, driver: &dyn Driver, buffer: &Buffer) -> Blocking {
        if !self.asking.is_due() {
            return Blocking::Nothing;
        }
        let blocking = driver.make_copies_block(buffer.address);
        if blocking != Blocking::Nothing {
            self.asking = Backoff::default();
        }
        blocking
    }

    fn settle(&mut self, blocking: Blocking, allocation: u64) {
        match blocking {
            Blocking::Context => self.context_settled = true,
            Blocking::Allocation => {
                if self.settled.len() == MAX_SETTLED {
                    self.settled.clear();
                }
                self.settled.insert(allocation);
            }
            Blocking::Nothing => {}
        }
    }

    pub fn poll(&mut self, driver: &dyn Driver, events: &mut Events, report: &mut Report) {
        let mut waits = std::mem::take(&mut self.waits);
        waits.retain_mut(|wait| {
            let fired = driver.has_fired(wait.event);
            let ran_out = wait.implied.as_mut().is_some_and(|(limit, ..)| limit.has_run_out());
            if fired == Ok(false) && !ran_out {
                return true;
            }
            if let (Ok(true), Some((_, blocking, allocation))) = (&fired, &wait.implied) {
                self.settle(*blocking, *allocation);
                // The context may be quiet now.
                self.asking = Backoff::default();
            }
            let spare = if fired == Ok(false) {
                self.outlasted.replace(wait.event)
            } else {
                Some(wait.event)
            };
            spare.into_iter().for_each(|event| events.give_back(event));
            report.finished.push_back((wait.token, fired.map(drop)));
            false
        });
        self.waits = waits;
    }

    pub fn abandon(&mut self, error: &Error, events: &mut Events, report: &mut Report) {
        self.outlasted.take().into_iter().for_each(|event| events.give_back(event));
        for wait in self.waits.drain(..) {
            events.give_back(wait.event);
            report.finished.push_back((wait.token, Err(error.clone())));
        }
    }
}
