//! When a wait gives up.

use std::fmt;
use std::time::{Duration, Instant};

use nearwire::extension::error;
use nearwire::{ErrorKind, Result};

/// The longest that a wait goes without looking at anything else.
pub const SLICE: Duration = Duration::from_millis(20);
/// A poll spins for so long, since a sleep ends tens of microseconds late.
const SPIN: Duration = Duration::from_millis(2);

/// A timeout that has begun to run, and a front end's way to interrupt.
pub struct Patience<'a> {
    since: Instant,
    timeout: Option<Duration>,
    go_on: Option<&'a mut dyn FnMut() -> bool>,
    asked: Duration,
}

impl fmt::Debug for Patience<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Patience").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}

impl<'a> Patience<'a> {
    /// It starts now.
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { since: Instant::now(), timeout, go_on: None, asked: Duration::ZERO }
    }

    /// Has a wait ask `go_on` every few milliseconds, and give up if that says no.
    pub fn asking(self, go_on: &'a mut dyn FnMut() -> bool) -> Self {
        Self { go_on: Some(go_on), ..self }
    }

    /// How long the next part of the wait may be.
    pub(crate) fn slice(&mut self) -> Result<Duration> {
        let waited = self.since.elapsed();
        if waited >= self.asked + SLICE {
            self.asked = waited;
            if self.go_on.as_mut().is_some_and(|go_on| !go_on()) {
                return Err(error(ErrorKind::Cancelled, "it was interrupted", None));
            }
        }
        match self.timeout.map_or(SLICE, |timeout| timeout.saturating_sub(waited)) {
            Duration::ZERO => Err(error(ErrorKind::TimedOut, "its timeout ran out", None)),
            left => Ok(left.min(SLICE)),
        }
    }

    /// Polls for something that wakes nobody.
    pub(crate) fn until<T>(&mut self, mut poll: impl FnMut() -> Option<T>) -> Result<T> {
        let started = Instant::now();
        loop {
            if let Some(found) = poll() {
                return Ok(found);
            }
            let (left, waited) = (self.slice()?, started.elapsed());
            match waited < SPIN {
                true => std::thread::yield_now(),
                false => std::thread::sleep((waited / 32).min(left).min(SLICE / 4)),
            }
        }
    }
}
