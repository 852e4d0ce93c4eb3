//! How a run ended.

use std::fmt;
use std::time::Duration;

/// A run in which every rank returned or was killed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome<T> {
    /// What each rank returned, or `None` if it was killed first.
    pub results: Vec<Option<T>>,
    /// How many steps each rank took, which bounds where a fault can strike.
    pub steps: Vec<u64>,
    /// The simulated time that it took.
    pub elapsed: Duration,
    /// The longest stretch of that time in which no rank could run.
    pub longest_lull: Duration,
    /// A hash of who ran when. Two runs that differ in it took different schedules.
    pub fingerprint: u64,
}

/// What went wrong in a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FailureKind {
    /// A rank panicked.
    Panic,
    /// Every rank that was left slept, and none was woken within the
    /// [`patience`](super::Simulation::patience).
    Deadlock,
    /// The ranks were still running at the [`step_limit`](super::Simulation::step_limit).
    Livelock,
    /// Every run of a [`check`](super::Simulation::check) passed, but one of its faults struck in
    /// none of them. The seed is the last that ran.
    Untested,
}

/// A run that failed. [`Simulation::run`](super::Simulation::run) replays it from its seed.
#[derive(Clone, PartialEq, Eq)]
pub struct Failure {
    pub(super) seed: u64,
    pub(super) kind: FailureKind,
    pub(super) text: String,
}

impl Failure {
    /// The seed of the run.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// What went wrong.
    pub fn kind(&self) -> FailureKind {
        self.kind
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            FailureKind::Untested => write!(f, "the check left a fault untested: {}", self.text),
            _ => write!(f, "the simulation failed with seed {}: {}", self.seed, self.text),
        }
    }
}

/// The same text, because this is what `unwrap` prints.
impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Failure {}
