//! When a caller that polls in a loop should let others have its core.

use std::time::{Duration, Instant};

/// Empty polls between two yields of a rank that has its core to itself.
const ALONE: u32 = 512;
/// The same where ranks share cores. An MPI polls once or twice on its way to a send.
const CROWDED: u32 = 3;
/// A yield that takes this long has let another thread run.
const SWITCHED: Duration = Duration::from_nanos(1500);
/// One that takes this long has lost the core to a thread that does not yield back.
const HOGGED: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub struct Pace {
    empty_polls: u32,
    patience: u32,
}

impl Pace {
    pub const fn new() -> Self {
        Self { empty_polls: 0, patience: ALONE }
    }

    /// Something has completed.
    #[inline(always)]
    pub fn stir(&mut self) {
        self.empty_polls = 0;
    }

    /// Counts an empty poll.
    #[inline(always)]
    pub fn idle(&mut self) {
        self.empty_polls = self.empty_polls.saturating_add(1);
    }

    /// Whether it is time to yield.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.empty_polls >= self.patience
    }

    /// Yields, and returns the pace that suits what that showed of this core.
    pub fn yield_now() -> Self {
        let before = Instant::now();
        std::thread::yield_now();
        let crowded = (SWITCHED..HOGGED).contains(&before.elapsed());
        Self { empty_polls: 0, patience: if crowded { CROWDED } else { ALONE } }
    }
}

/// A blocking call's wait. Once it has lasted a while it sleeps between polls.
#[derive(Debug)]
pub struct Wait {
    began: Instant,
    limit: Option<Duration>,
}

impl Wait {
    /// A negative time has no end.
    pub fn of_millis(limit: i32) -> Self {
        Self { began: Instant::now(), limit: limit.try_into().ok().map(Duration::from_millis) }
    }

    /// Passes some time, unless it is up.
    pub fn pause(&self) -> bool {
        let waited = self.began.elapsed();
        if self.limit.is_some_and(|limit| waited >= limit) {
            return false;
        }
        if waited > 10 * HOGGED {
            std::thread::sleep((waited / 256).min(HOGGED));
        }
        true
    }
}
