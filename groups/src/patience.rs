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
    deadline: Option<Instant>,
    go_on: Option<&'a mut dyn FnMut() -> bool>,
    /// When that is next due.
    asks_at: Option<Instant>,
}

#[inline]
pub(crate) fn deadline(timeout: Option<Duration>) -> Option<Instant> {
    timeout.and_then(|timeout| Instant::now().checked_add(timeout))
}

impl fmt::Debug for Patience<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Patience").field("deadline", &self.deadline).finish_non_exhaustive()
    }
}

impl<'a> Patience<'a> {
    /// It starts now.
    #[inline]
    pub fn new(timeout: Option<Duration>) -> Self {
        Self::until_deadline(deadline(timeout))
    }

    #[inline]
    pub(crate) fn until_deadline(deadline: Option<Instant>) -> Self {
        Self { deadline, go_on: None, asks_at: None }
    }

    /// Has a wait ask `go_on` about every 20 ms, and give up if that says no.
    pub fn asking(self, go_on: &'a mut dyn FnMut() -> bool) -> Self {
        Self { go_on: Some(go_on), ..self }
    }

    /// Gives it this timeout, unless it has one.
    pub(crate) fn or_within(self, timeout: Option<Duration>) -> Self {
        Self { deadline: self.deadline.or_else(|| deadline(timeout)), ..self }
    }

    /// The same, for a shorter borrow.
    pub(crate) fn shortened(&mut self) -> Patience<'_> {
        Patience { go_on: self.go_on.as_mut().map(|it| &mut **it as _), ..*self }
    }

    /// How long the next part of the wait may be.
    pub(crate) fn slice(&mut self) -> Result<Duration> {
        let now = Instant::now();
        if now >= *self.asks_at.get_or_insert(now + SLICE) {
            self.asks_at = None;
            if self.go_on.as_mut().is_some_and(|go_on| !go_on()) {
                return Err(error(ErrorKind::Cancelled, "it was interrupted", None));
            }
        }
        match self.deadline.map_or(SLICE, |deadline| deadline.saturating_duration_since(now)) {
            Duration::ZERO => Err(error(ErrorKind::TimedOut, "its timeout ran out", None)),
            left => Ok(left.min(SLICE)),
        }
    }

    /// Polls for something that wakes nobody.
    pub(crate) fn until<T>(&mut self, poll: impl FnMut() -> Option<T>) -> Result<T> {
        self.until_beside(poll, || false)
    }

    /// The same, beside work that says whether it has more to do.
    pub(crate) fn until_beside<T>(
        &mut self,
        mut poll: impl FnMut() -> Option<T>,
        mut work: impl FnMut() -> bool,
    ) -> Result<T> {
        let mut started = Instant::now();
        loop {
            if let Some(found) = poll() {
                return Ok(found);
            }
            if work() {
                started = Instant::now();
            }
            let (left, waited) = (self.slice()?, started.elapsed());
            match waited < SPIN {
                true => std::thread::yield_now(),
                false => std::thread::sleep((waited / 32).min(left).min(SLICE / 4)),
            }
        }
    }
}
