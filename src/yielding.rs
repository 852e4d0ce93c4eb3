//! Yielding while idle, for the MPI plug-ins, whose callers poll in a loop.
//!
//! A rank that spins on a shared core holds up the peer that it waits for by a whole time slice.
//! How long a yield takes shows whether the core is shared, and so how soon to yield again.

use std::time::{Duration, Instant};

/// A yield that takes this long has lost the core to a thread that does not yield back.
const HOGGED: Duration = Duration::from_millis(1);

/// A yield is due after `ALONE` idle polls, or after `CROWDED` if the last one let another thread
/// run. One that takes `SWITCH_NANOS` has done so.
#[derive(Debug)]
pub struct IdleYield<const ALONE: u32, const CROWDED: u32, const SWITCH_NANOS: u64> {
    idle_polls: u32,
    limit: u32,
}

impl<const ALONE: u32, const CROWDED: u32, const SWITCH_NANOS: u64>
    IdleYield<ALONE, CROWDED, SWITCH_NANOS>
{
    /// The state before any poll.
    pub const START: Self = Self { idle_polls: 0, limit: ALONE };

    /// Notes that something has come, and returns whether the poll before was idle.
    #[inline(always)]
    pub fn note_work(&mut self) -> bool {
        std::mem::take(&mut self.idle_polls) != 0
    }

    /// Counts an idle poll.
    #[inline(always)]
    pub fn note_idle(&mut self) {
        self.idle_polls = self.idle_polls.saturating_add(1);
    }

    /// Whether it is time to yield.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.idle_polls >= self.limit
    }

    /// Yields, and returns the state to go on with. It borrows none, so that no lock need be held.
    pub fn yield_now() -> Self {
        let before = Instant::now();
        std::thread::yield_now();
        let is_crowded = (Duration::from_nanos(SWITCH_NANOS)..HOGGED).contains(&before.elapsed());
        Self { idle_polls: 0, limit: if is_crowded { CROWDED } else { ALONE } }
    }
}
