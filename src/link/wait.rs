//! Waiting: spin, then yield, then sleep.

use std::time::Duration;

use nearwire_shm::{Armed, Sleep};

use super::core::Core;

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
/// A sleeper looks at its peers' life words this often, which bounds how late it learns of a
/// large process's death.
pub(crate) const SLICE: Duration = Duration::from_millis(50);
/// The sleep of a rank that nobody will wake: a device copy rings no doorbell.
const NAP: Duration = Duration::from_micros(50);

/// What earlier waits have shown about this rank's core.
#[derive(Debug, Default)]
pub(super) struct Habit {
    crowded: bool,
    hogged: u32,
}

/// One caller's wait.
#[derive(Debug)]
pub(crate) struct Waiter {
    deadline: Option<Duration>,
    /// When nothing was first seen to happen, and when we last yielded.
    idle: Option<(Duration, Duration)>,
    calls: u32,
}

impl Waiter {
    #[inline(always)]
    pub fn until(deadline: Option<Duration>) -> Self {
        Self { deadline, idle: None, calls: 0 }
    }

    /// Something has happened, so more may follow soon.
    #[inline(always)]
    pub fn stir(&mut self) {
        (self.idle, self.calls) = (None, 0);
    }

    /// Whether it has been idle for long enough to have yielded or slept.
    pub fn is_stale(&self) -> bool {
        self.idle.is_some_and(|(since, yielded)| since != yielded)
    }
}

/// What a waiter does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pause {
    /// Take another turn.
    None,
    /// The same, and something has moved meanwhile.
    Moved,
    Yield,
    /// The doorbell is armed: sleep for this long at most.
    Sleep(Duration),
    TimedOut,
}

impl Core {
    /// The moment at which a timeout that starts now ends.
    #[inline(always)]
    pub fn deadline(&self, timeout: Option<Duration>) -> Option<Duration> {
        timeout.map(|timeout| self.port.now().saturating_add(timeout))
    }

    #[inline(always)]
    pub fn is_past(&self, deadline: Option<Duration>) -> bool {
        deadline.is_some_and(|deadline| self.port.now() >= deadline)
    }

    /// Spins briefly, and returns whether the mailbox has something.
    #[inline(always)]
    pub fn spin(&self) -> bool {
        !self.habit.crowded
            && (0..SPINS).any(|_| {
                self.mailbox.is_ready() || {
                    std::hint::spin_loop();
                    false
                }
            })
    }

    /// Spins briefly, and returns whether a peer has read more of our records.
    pub(super) fn spin_for_room(&mut self, lane: usize) -> bool {
        !self.habit.crowded
            && (0..2 * SPINS).any(|_| {
                std::hint::spin_loop();
                self.mailbox.has_read_more(lane)
            })
    }

    /// Follows a turn that has `moved`, or has not. False once the waiter's deadline has come.
    #[inline(always)]
    pub fn carry_on(&mut self, waiter: &mut Waiter, moved: bool) -> bool {
        if !moved {
            return self.idle(waiter);
        }
        waiter.stir();
        !self.is_past(waiter.deadline)
    }

    /// Passes some time after an idle turn. False once the waiter's deadline has come.
    #[inline]
    pub fn idle(&mut self, waiter: &mut Waiter) -> bool {
        match self.pause(waiter) {
            Pause::None | Pause::Moved => {}
            Pause::Yield => self.yield_now(),
            Pause::Sleep(limit) => self.port.sleep(limit),
            Pause::TimedOut => return false,
        }
        self.note_presence();
        true
    }

    /// Decides how to pass time after an idle turn. Only spinning is done here.
    pub fn pause(&mut self, waiter: &mut Waiter) -> Pause {
        waiter.calls = waiter.calls.saturating_add(1);
        if waiter.idle.is_none() && !self.habit.crowded {
            // Most waits are over before the clock is worth reading.
            if self.has_chores() && waiter.calls < SPINS / 2 || !self.has_chores() && self.spin() {
                return Pause::None;
            }
        }
        let now = self.port.now();
        let left = waiter.deadline.map_or(Duration::MAX, |at| at.saturating_sub(now));
        if left.is_zero() {
            return Pause::TimedOut;
        }
        let (since, yielded) = waiter.idle.get_or_insert_with(|| {
            self.habit.hogged = self.habit.hogged.saturating_sub(1);
            (now, now)
        });
        let idle = now.saturating_sub(*since);
        let due = self.habit.crowded || now.saturating_sub(*yielded) >= SPIN_ALONE;
        if idle < self.settings.spin && !due {
            if !self.has_chores() {
                self.spin();
            }
            return Pause::None;
        }
        *yielded = now + Duration::from_nanos(1);
        if idle < self.settings.spin && self.habit.hogged == 0 {
            return Pause::Yield;
        }
        match self.arm(Sleep::Futex) {
            None => Pause::Moved,
            Some(false) => Pause::Sleep(SLICE.min(left)),
            Some(true) => Pause::Sleep(NAP.max(idle / 16).min(SLICE).min(left)),
        }
    }

    fn yield_now(&mut self) {
        let before = self.port.now();
        self.port.yield_now();
        let took = self.port.now().saturating_sub(before);
        self.habit.crowded = took > SWITCHED && took < HOGGED;
        if took >= HOGGED {
            self.habit.hogged = WAITS_WHILE_HOGGED;
        }
    }

    /// Arms the doorbell. `None` if there is work after all, and otherwise whether some of what
    /// we wait for will come without ringing it.
    pub fn arm(&mut self, how: Sleep) -> Option<bool> {
        let armed = self.mailbox.arm(how);
        // Peers ring for the words that we share with them only from now on, so those are read
        // once more.
        (armed != Armed::Work && !self.tend() && !self.lose_patience(true))
            .then(|| armed == Armed::Nap || self.restless || self.device.is_busy())
    }

    /// Arms the pollable descriptor, and returns how long it may be waited on.
    pub fn arm_descriptor(&mut self) -> crate::Result<Option<Duration>> {
        self.port.descriptor().map_err(crate::Error::of_system)?;
        self.port.clear_descriptor();
        Ok(self
            .arm(Sleep::Descriptor)
            .map_or(Some(Duration::ZERO), |restless| restless.then_some(NAP)))
    }

    /// Whether a turn could bring nothing without a peer or the caller acting first.
    pub fn is_quiet(&self) -> bool {
        self.transfers.is_empty() && self.backlogged.is_empty() && !self.device.is_busy()
    }
}
