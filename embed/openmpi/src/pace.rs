//! Giving the core away while there is nothing to do.
//!
//! Open MPI spins, and yields only if its launcher counted more ranks than cores. That count misses
//! CPU sets, other jobs and a host file's own numbers, and a rank that spins then holds up the peer
//! that it waits for by a whole time slice.

use std::time::{Duration, Instant};

/// Idle polls between yields, with a core to itself and on a shared one.
const POLLS_ALONE: u32 = 1024;
const POLLS_CROWDED: u32 = 8;
/// A yield that takes this long has let another thread run.
const SWITCHED: Duration = Duration::from_micros(2);
/// One that takes this long has lost the core to a thread that does not yield back.
const HOGGED: Duration = Duration::from_millis(1);

pub struct Pace {
    idle_polls: u32,
    limit: u32,
}

impl Pace {
    pub fn new() -> Self {
        Self { idle_polls: 0, limit: POLLS_ALONE }
    }

    /// Notes that something has come, and returns whether the poll before was idle.
    #[inline(always)]
    pub fn stir(&mut self) -> bool {
        std::mem::take(&mut self.idle_polls) != 0
    }

    /// Counts an idle poll, and returns whether it is time to yield.
    #[inline(always)]
    pub fn is_due(&mut self) -> bool {
        self.idle_polls += 1;
        self.idle_polls >= self.limit && {
            self.idle_polls = 1;
            true
        }
    }

    /// Learns from how long a yield took.
    pub fn note(&mut self, took: Duration) {
        self.limit = if (SWITCHED..HOGGED).contains(&took) { POLLS_CROWDED } else { POLLS_ALONE };
    }
}

pub fn timed_yield() -> Duration {
    let before = Instant::now();
    std::thread::yield_now();
    before.elapsed()
}
