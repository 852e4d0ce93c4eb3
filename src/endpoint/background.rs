//! The thread that makes progress while no caller does: for as long as a task waits, or always if
//! `NEARWIRE_PROGRESS_THREAD` is on.
//!
//! A caller that waits is faster by itself. So while callers keep coming the thread only looks in
//! between naps, and they need no system call to keep it away or to bring it back.
#![allow(unsafe_code, reason = "signals a descriptor")]

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use nearwire_shm::Sleep;

use super::completions::longest_wait;
use super::lock::{Locked, LockedState, Shared};
use crate::link::{Pause, Waiter};
use crate::sync::thread::{self, Thread};
use crate::tagged::Engine;
use crate::{Error, Result};

/// A nap is also the longest that work waits for the thread after the last call.
const NAP: Duration = Duration::from_millis(1);
/// Each look costs a switch of threads, so naps double up to this while callers hardly leave.
const LONGEST_NAP: Duration = Duration::from_millis(8);
/// Callers that come this often hardly leave.
const OFTEN: Duration = Duration::from_micros(20);

#[derive(Default)]
pub(super) struct Background {
    thread: Option<Thread>,
    always: bool,
    /// Whether it sleeps until it is roused.
    parked: bool,
    /// Whether it is to lead at once, even though a caller has just been here.
    summoned: bool,
    /// Whether it has moved something since an event loop last armed, and whether one waits.
    has_news: bool,
    loop_waits: bool,
}

impl Background {
    pub fn rouse(&mut self) {
        self.parked = false;
        self.thread.as_ref().inspect(|thread| thread.unpark());
    }
}

impl LockedState {
    fn needs_background(&mut self) -> bool {
        !self.has_leader && (self.background.always || self.engine().ops.has_tasks())
    }

    /// A caller has stopped leading.
    pub fn recall_background(&mut self) {
        if self.background.parked && self.needs_background() {
            self.background.rouse();
        }
    }
}

impl Shared {
    /// Has the thread lead as soon as no caller does, and starts it if need be.
    pub fn summon(self: &Arc<Self>, state: &mut LockedState) -> Result<()> {
        if state.background.thread.is_none() {
            if !state.engine().core.has_threads() {
                return Err(Error::invalid("a simulated process cannot start a thread"));
            }
            let shared = Arc::clone(self);
            let thread = crate::service::spawn("nearwire-work", move || shared.work())?;
            state.background.thread = Some(thread.thread().clone());
        }
        state.background.summoned = true;
        if !state.has_leader {
            state.background.rouse();
        }
        Ok(())
    }

    /// Has the thread lead from now on whenever no caller does.
    pub fn keep_background(self: &Arc<Self>) -> Result<()> {
        let mut state = self.lock();
        state.background.always = true;
        self.summon(&mut state)
    }

    /// Has the thread end an operation that a task waits for, unless it has ended.
    pub fn see_through(self: &Arc<Self>, state: &mut LockedState, index: usize) {
        if state.engine().ops.is_pending(index)
            && let Err(error) = self.summon(state)
        {
            state.engine().abort(index, error);
        }
    }

    /// `Endpoint::arm`. The doorbell is the thread's, which passes on what it has done.
    pub fn arm(self: &Arc<Self>) -> Result<Option<Duration>> {
        let mut state = self.lock();
        let port = &state.engine().core.env.port;
        port.descriptor().map_err(Error::of_system)?;
        port.clear_descriptor();
        let moved = state.engine().progress() | std::mem::take(&mut state.background.has_news);
        state.background.loop_waits = !moved;
        let limit = if moved { Some(Duration::ZERO) } else { longest_wait(state.engine()) };
        let summoned = self.summon(&mut state);
        self.release(state);
        summoned.map(|()| limit)
    }

    fn work(&self) {
        let (mut seen, mut waiter, mut kept) = (self.visits(), Waiter::until(None), None);
        let mut nap = NAP;
        let longer = |nap: Duration| (2 * nap).min(LONGEST_NAP);
        loop {
            let state = kept.take().or_else(|| self.come_in(self.visits() != seen));
            let visits = self.visits();
            let calls = visits.wrapping_sub(std::mem::replace(&mut seen, visits));
            let visited = calls != 0;
            let Some(mut state) = state else {
                // No longer than the last, since whoever has the lock may just have summoned it.
                thread::park_timeout(nap);
                continue;
            };
            if state.engine.is_none() {
                return;
            }
            if !state.needs_background() {
                let naps = visited && state.has_leader;
                let is_spare = state.has_leader && !state.engine().ops.has_tasks();
                nap = if is_spare { longer(nap) } else { NAP };
                state.background.parked = !naps;
                drop(state);
                if naps {
                    thread::park_timeout(nap)
                } else {
                    thread::park()
                }
                continue;
            }
            let summoned = std::mem::take(&mut state.background.summoned);
            if summoned {
                waiter.stir();
            }
            let stands_back = visited && !summoned && !state.engine().is_busy();
            let often = calls as u128 >= nap.as_micros() / OFTEN.as_micros();
            nap = if stands_back && often { longer(nap) } else { NAP };
            let pause = self.take_turn(&mut state, &mut waiter, |engine, waiter| {
                if stands_back { Pause::None } else { pause(engine, waiter) }
            });
            if pause == Pause::Moved {
                tell_event_loop(&mut state);
            }
            if stands_back && pause != Pause::Moved {
                Self::unlock(state);
                thread::park_timeout(nap);
            } else if !state.has_after_unlock() {
                kept = self.rest(state, pause);
            } else {
                Self::unlock(state);
            }
        }
    }

    /// Waiting for the lock would cost a caller that keeps coming a system call each time.
    fn come_in(&self, visited: bool) -> Option<Locked<'_>> {
        let mut state = if visited { self.try_lock()? } else { self.lock() };
        state.background.parked = false;
        // A caller that leads may be asleep, and must not seem to have woken.
        let is_free = !state.has_leader;
        if let Some(engine) = state.engine.as_mut().filter(|_| is_free) {
            engine.core.note_presence();
        }
        Some(state)
    }
}

/// Spinning only pays while somebody waits for what comes next.
fn pause(engine: &mut Engine, waiter: &mut Waiter) -> Pause {
    if engine.is_busy() || engine.ops.has_tasks() {
        return engine.core.pause(waiter);
    }
    match engine.core.arm(Sleep::Futex) {
        None => Pause::Moved,
        Some(false) => {
            waiter.stir();
            Pause::Sleep(waiter.sleep_from(engine.core.env.port.now()))
        }
        Some(true) => engine.core.pause(waiter),
    }
}

fn tell_event_loop(state: &mut LockedState) {
    state.background.has_news = true;
    if std::mem::take(&mut state.background.loop_waits)
        && let Ok(descriptor) = state.engine().core.env.port.descriptor()
    {
        // SAFETY: it is an eventfd, and borrowed. This fails only if it is readable already.
        unsafe { libc::eventfd_write(descriptor.as_raw_fd(), 1) };
    }
}
