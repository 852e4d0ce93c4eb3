//! What a link does between polls that bring nothing.

use std::time::Duration;

use nearwire_shm::{Armed, Full, Sleep};

use super::core::Core;
use super::idle::{NAP, Pause, Waiter};
use super::records::Body;

impl Core {
    /// Spins briefly, and returns whether the mailbox has something.
    #[inline(always)]
    pub fn spin(&self) -> bool {
        self.history.spin(&self.records)
    }

    /// [`Records::send_whole`](super::records::Records::send_whole), but it waits a moment for a
    /// peer that may be reading just now, since queueing costs more.
    #[inline(always)]
    pub fn send_soon(
        &mut self,
        lane: usize,
        kinds: [u8; 2],
        head: &[u8],
        body: impl Body,
    ) -> Result<bool, Full> {
        loop {
            match self.records.send_whole(lane, kinds, head, body) {
                Err(Full::Lane) if self.history.spin_for_room(&mut self.records, lane) => {}
                sent => return sent,
            }
        }
    }

    /// The caller has been in the library since it was last seen.
    #[inline]
    pub fn note_presence(&mut self) {
        self.gpu.role.note_presence(&self.env);
        self.history.note_waking(&self.env);
    }

    /// Follows a poll that has `moved`, or has not. False once the waiter's deadline has come.
    #[inline(always)]
    pub fn carry_on(&mut self, waiter: &mut Waiter, moved: bool) -> bool {
        if !moved {
            return self.idle(waiter);
        }
        waiter.stir();
        !self.env.is_past(waiter.deadline())
    }

    /// Passes some time after an idle poll. False once the waiter's deadline has come.
    #[inline]
    pub fn idle(&mut self, waiter: &mut Waiter) -> bool {
        match self.pause(waiter) {
            Pause::None | Pause::Moved => {}
            Pause::Yield => self.history.yield_now(&self.env),
            Pause::Sleep(limit) => self.env.port.sleep(limit),
            Pause::TimedOut => return false,
        }
        self.note_presence();
        true
    }

    /// Decides how to pass time after an idle poll. Before a sleep, it arms the doorbell.
    pub fn pause(&mut self, waiter: &mut Waiter) -> Pause {
        match self.history.pause(waiter, self.has_chores(), &self.records, &self.env) {
            Pause::Sleep(limit) => match self.arm(Sleep::Futex) {
                None => Pause::Moved,
                Some(false) => Pause::Sleep(limit),
                Some(true) => Pause::Sleep(waiter.nap().min(limit)),
            },
            other => other,
        }
    }

    /// Arms the doorbell. `None` if there is work after all, and otherwise whether some of what
    /// we wait for will come without ringing it.
    pub fn arm(&mut self, how: Sleep) -> Option<bool> {
        let armed = self.records.arm(how);
        // Peers ring for the words that we share with them only from now on, so those are read
        // once more.
        (armed != Armed::Work
            && !self.tend()
            && !self.with_transfers(|it, parts| it.lose_patience(true, parts)))
        .then(|| armed == Armed::Nap || self.env.restless || self.gpu.is_busy())
    }

    /// Arms the pollable descriptor, and returns how long it may be waited on.
    pub fn arm_descriptor(&mut self) -> crate::Result<Option<Duration>> {
        self.env.port.descriptor().map_err(crate::Error::of_system)?;
        self.env.port.clear_descriptor();
        Ok(self
            .arm(Sleep::Descriptor)
            .map_or(Some(Duration::ZERO), |restless| restless.then_some(NAP)))
    }

    /// Whether a poll could bring nothing without a peer or the caller acting first.
    pub fn is_quiet(&self) -> bool {
        self.transfers.is_empty() && !self.records.any_backlog() && !self.gpu.is_busy()
    }
}
