//! The thread that makes progress while no caller does: for as long as a task waits, or always if
//! `NEARWIRE_PROGRESS_THREAD` is on.
//!
//! A caller that waits is faster by itself. So while callers keep coming the thread only looks in
//! between naps, and they need no system call to keep it away or to bring it back.
#![allow(unsafe_code, reason = "signals a descriptor")]

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::Duration;

use nearwire_shm::Sleep;

use super::engine::Engine;
use super::turns::{Locked, Shared, Turns};
use crate::link::{Pause, SLICE, Waiter};
use crate::{Error, Result};

/// Also the longest that work waits for the thread after the last call.
const NAP: Duration = Duration::from_millis(1);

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

impl Turns {
    fn needs_background(&mut self) -> bool {
        !self.has_leader && (self.background.always || self.engine().awaited.any_pending())
    }

    /// A caller has stopped leading.
    pub fn recall_background(&mut self) {
        if self.background.parked && self.needs_background() {
            self.background.rouse();
        }
    }
}

impl Engine {
    /// Whether bytes are on their way, or waiting to go.
    pub fn is_busy(&self) -> bool {
        !self.core.transfers.is_empty() || self.core.has_chores() || !self.blocked.is_empty()
    }
}

impl Shared {
    /// Has the thread lead as soon as no caller does, and starts it if need be.
    pub fn summon(self: &Arc<Self>, turns: &mut Turns) -> Result<()> {
        if turns.background.thread.is_none() {
            if !turns.engine().core.has_threads() {
                return Err(Error::invalid("a simulated process cannot start a thread"));
            }
            let shared = Arc::clone(self);
            let thread = crate::service::spawn("nearwire-work", move || shared.work())?;
            turns.background.thread = Some(thread.thread().clone());
        }
        turns.background.summoned = true;
        if !turns.has_leader {
            turns.background.rouse();
        }
        Ok(())
    }

    /// Has the thread lead from now on whenever no caller does.
    pub fn keep_background(self: &Arc<Self>) -> Result<()> {
        let mut turns = self.lock();
        turns.background.always = true;
        self.summon(&mut turns)
    }

    /// Gives the one thread of an `Endpoint` the engine for a whole call, waits included.
    pub fn lend<T>(&self, call: impl FnOnce(&mut Engine) -> T) -> T {
        let mut turns = self.lock();
        self.note_visit(&turns);
        let answer = call(turns.engine());
        self.release(turns);
        answer
    }

    /// `Endpoint::arm`. The doorbell is the thread's, which passes on what it has done.
    pub fn arm(self: &Arc<Self>) -> Result<Option<Duration>> {
        let mut turns = self.lock();
        let port = &turns.engine().core.env.port;
        port.descriptor().map_err(Error::of_system)?;
        port.clear_descriptor();
        let moved = turns.engine().progress() | std::mem::take(&mut turns.background.has_news);
        turns.background.loop_waits = !moved;
        let limit = if moved { Some(Duration::ZERO) } else { turns.engine().until_completion() };
        let summoned = self.summon(&mut turns);
        self.release(turns);
        summoned.map(|()| limit)
    }

    fn work(&self) {
        let (mut seen, mut waiter, mut kept) = (self.visits(), Waiter::until(None), None);
        loop {
            let turns = kept.take().or_else(|| self.come_in(self.visits() != seen));
            let visits = self.visits();
            let visited = std::mem::replace(&mut seen, visits) != visits;
            let Some(mut turns) = turns else {
                thread::park_timeout(NAP);
                continue;
            };
            if turns.engine.is_none() {
                return;
            }
            if !turns.needs_background() {
                let naps = visited && turns.has_leader;
                turns.background.parked = !naps;
                drop(turns);
                if naps {
                    thread::park_timeout(NAP)
                } else {
                    thread::park()
                }
                continue;
            }
            let summoned = std::mem::take(&mut turns.background.summoned);
            if summoned {
                waiter.stir();
            }
            let stands_back = visited && !summoned && !turns.engine().is_busy();
            let pause = self.take_turn(&mut turns, &mut waiter, |engine, waiter| {
                if stands_back { Pause::None } else { pause(engine, waiter) }
            });
            if pause == Pause::Moved {
                tell_event_loop(&mut turns);
            }
            if stands_back && pause != Pause::Moved {
                Self::unlock(turns);
                thread::park_timeout(NAP);
            } else if turns.engine().awaited.due.is_empty() {
                kept = self.rest(turns, pause);
            } else {
                Self::unlock(turns);
            }
        }
    }

    /// Waiting for the lock would cost a caller that keeps coming a system call each time.
    fn come_in(&self, visited: bool) -> Option<Locked<'_>> {
        let mut turns = if visited { self.try_lock()? } else { self.lock() };
        turns.background.parked = false;
        if let Some(engine) = &mut turns.engine {
            engine.core.note_presence();
        }
        Some(turns)
    }
}

/// Spinning only pays while somebody waits for what comes next.
fn pause(engine: &mut Engine, waiter: &mut Waiter) -> Pause {
    if engine.is_busy() || engine.awaited.any_pending() {
        return engine.core.pause(waiter);
    }
    match engine.core.arm(Sleep::Futex) {
        None => Pause::Moved,
        Some(false) => {
            waiter.stir();
            Pause::Sleep(SLICE)
        }
        Some(true) => engine.core.pause(waiter),
    }
}

fn tell_event_loop(turns: &mut Turns) {
    turns.background.has_news = true;
    if std::mem::take(&mut turns.background.loop_waits)
        && let Ok(descriptor) = turns.engine().core.env.port.descriptor()
    {
        // SAFETY: it is an eventfd, and borrowed. This fails only if it is readable already.
        unsafe { libc::eventfd_write(descriptor.as_raw_fd(), 1) };
    }
}
