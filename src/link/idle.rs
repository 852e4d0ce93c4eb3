//! Waiting: spin, then yield, then sleep.

use std::time::Duration;

use super::env::Env;
use super::records::Records;

/// Looks at the mailbox between two looks at the clock.
const SPINS: u32 = 64;
/// How long to spin before each yield while this rank has its core to itself.
const SPIN_ALONE: Duration = Duration::from_micros(20);
/// A yield that takes this long has let another thread run.
const SWITCHED: Duration = Duration::from_nanos(1500);
/// One that takes this long has lost the core to a thread that does not yield back. A sleeper
/// that is woken gets ahead of such a thread, so the next waits go straight to sleep.
const HOGGED: Duration = Duration::from_millis(1);
const WAITS_WHILE_HOGGED: u32 = 32;
/// About how long a sleeper takes to wake.
const WAKING: Duration = Duration::from_micros(100);
/// A sleeper looks at its peers' life words this often, which bounds how late it learns of a
/// large process's death.
pub const SLICE: Duration = Duration::from_millis(50);
/// The sleep of a rank that nobody will wake: a device copy rings no doorbell.
pub const NAP: Duration = Duration::from_micros(50);

/// What earlier waits have shown about this rank's core.
#[derive(Debug, Default)]
pub struct YieldHistory {
    crowded: bool,
    hogged: u32,
    /// How long to spin, if the last waits have outlasted all of the setting's time.
    short_spin: Option<Duration>,
    /// When the wait began that has just gone to sleep.
    asleep_since: Option<Duration>,
}

/// One caller's wait.
#[derive(Debug)]
pub struct Waiter {
    deadline: Option<Duration>,
    /// When a sleep must end, though the wait goes on.
    pub alarm: Option<Duration>,
    /// When nothing was first seen to happen, and when we last yielded.
    idle: Option<(Duration, Duration)>,
    calls: u32,
}

impl Waiter {
    #[inline(always)]
    pub fn until(deadline: Option<Duration>) -> Self {
        Self { deadline, alarm: None, idle: None, calls: 0 }
    }

    /// Something has happened, so more may follow soon.
    #[inline(always)]
    pub fn stir(&mut self) {
        (self.idle, self.calls) = (None, 0);
    }

    #[inline(always)]
    pub fn deadline(&self) -> Option<Duration> {
        self.deadline
    }

    /// The longest that it may sleep at a time.
    pub fn sleep_from(&self, now: Duration) -> Duration {
        self.alarm.map_or(SLICE, |at| at.saturating_sub(now).min(SLICE))
    }

    /// How long to sleep when nobody will wake it. That grows with the wait.
    pub fn nap(&self) -> Duration {
        self.idle.map_or(NAP, |(since, yielded)| NAP.max(yielded.saturating_sub(since) / 16))
    }

    /// Whether it has been idle for long enough to have yielded or slept.
    pub fn is_stale(&self) -> bool {
        self.idle.is_some_and(|(since, yielded)| since != yielded)
    }
}

/// What a waiter does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// Poll again.
    None,
    /// The same, and something has moved meanwhile.
    Moved,
    Yield,
    /// Sleep for this long at most.
    Sleep(Duration),
    TimedOut,
}

impl YieldHistory {
    /// Spins briefly, and returns whether the mailbox has something.
    #[inline(always)]
    pub fn spin(&self, records: &Records) -> bool {
        !self.crowded
            && (0..SPINS).any(|_| {
                records.is_ready() || {
                    std::hint::spin_loop();
                    false
                }
            })
    }

    /// Spins briefly, and returns whether a peer has read more of our records.
    pub fn spin_for_room(&self, records: &mut Records, lane: usize) -> bool {
        !self.crowded
            && (0..2 * SPINS).any(|_| {
                std::hint::spin_loop();
                records.has_read_more(lane)
            })
    }

    /// Decides how to pass time after an idle poll. Only spinning is done here.
    #[inline]
    pub fn pause(
        &mut self,
        waiter: &mut Waiter,
        has_chores: bool,
        records: &Records,
        env: &Env,
    ) -> Pause {
        waiter.calls = waiter.calls.saturating_add(1);
        if waiter.idle.is_none() && !self.crowded {
            // Most waits are over before the clock is worth reading.
            if has_chores && waiter.calls < SPINS / 2 || !has_chores && self.spin(records) {
                return Pause::None;
            }
        }
        let now = env.port.now();
        let left = waiter.deadline.map_or(Duration::MAX, |at| at.saturating_sub(now));
        if left.is_zero() {
            return Pause::TimedOut;
        }
        let (since, yielded) = waiter.idle.get_or_insert_with(|| {
            self.hogged = self.hogged.saturating_sub(1);
            (now, now)
        });
        let idle = now.saturating_sub(*since);
        let due = self.crowded || now.saturating_sub(*yielded) >= SPIN_ALONE;
        let spin = self.short_spin.filter(|_| !has_chores).unwrap_or(env.settings.spin);
        if idle < spin && !due {
            if !has_chores {
                self.spin(records);
            }
            return Pause::None;
        }
        *yielded = now + Duration::from_nanos(1);
        if idle < spin && self.hogged == 0 {
            return Pause::Yield;
        }
        self.asleep_since = Some(*since);
        Pause::Sleep(waiter.sleep_from(now).min(left))
    }

    /// After a sleep, spins less if no spin would have lasted until now, and otherwise more.
    #[inline]
    pub fn note_waking(&mut self, env: &Env) {
        let Some(since) = self.asleep_since.take() else { return };
        let (waited, most) = (env.port.now().saturating_sub(since), env.settings.spin);
        let spin = self.short_spin.unwrap_or(most);
        // By steps, so that one short wait among long ones does not bring all the spinning back.
        let enough = (2 * waited).clamp(spin, spin.max(WAKING).saturating_mul(2));
        let next = if waited >= most.saturating_add(WAKING) { spin / 2 } else { enough };
        self.short_spin = (next < most).then_some(next);
    }

    pub fn yield_now(&mut self, env: &Env) {
        let before = env.port.now();
        env.port.yield_now();
        let took = env.port.now().saturating_sub(before);
        self.crowded = took > SWITCHED && took < HOGGED;
        if took >= HOGGED {
            self.hogged = WAITS_WHILE_HOGGED;
        }
    }
}
