//! How threads take turns with one engine.
//!
//! Of the threads that wait, one *leads*: it makes progress and sleeps on the doorbell. The others
//! sleep on a condition variable until something has moved. When no caller waits, the background
//! thread may lead. No waker runs under the lock.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, RwLock, TryLockError};
use std::time::Duration;

use nearwire_shm::Port;
use rustc_hash::FxHashMap;

use super::awaited::Ending;
use super::background::Background;
use super::calls::{Calls, GaveUp};
use super::engine::Engine;
use super::envelope::Filter;
use super::request::Orphans;
use super::withdraw::closed;
use crate::link::{Pause, Waiter};

/// The turns that a busy leader takes before it lets in its followers, most of whom only look.
const STREAK: u32 = 16;

pub(super) struct Turns {
    /// `None` once the endpoint is dropped. Only futures and the background thread outlive that.
    pub engine: Option<Box<Engine>>,
    /// The operations that had ended by then, by index.
    pub last_endings: FxHashMap<usize, Ending>,
    /// Whether a caller leads. The background thread then does not.
    pub has_leader: bool,
    followers: usize,
    /// The turns that have moved something since the leader last made way for a follower.
    streak: u32,
    pub background: Background,
}

pub(super) type Locked<'a> = MutexGuard<'a, Turns>;

// The atomics are Relaxed. They pass no data, and what must be seen is written under the lock.
pub(super) struct Shared {
    turns: Mutex<Turns>,
    moved: Condvar,
    /// Threads that want the lock.
    contenders: AtomicUsize,
    /// Counts the times that one of those, or a follower, has got it.
    entries: AtomicUsize,
    /// Threads that sleep on the doorbell, or are about to.
    sleepers: AtomicUsize,
    /// Counts the times that a caller has begun to make progress itself.
    visits: AtomicUsize,
    /// Read-locked while a leader rests on it. Closing takes it, since peers and names are let go
    /// of only with its last share.
    port: RwLock<Option<Arc<dyn Port>>>,
    pub orphans: Arc<Orphans>,
}

/// The endpoint's share of a [`Shared`]. Dropping it closes the engine.
pub(super) struct Owner {
    pub shared: Arc<Shared>,
    pub port: Arc<dyn Port>,
}

impl Owner {
    pub fn new(mut engine: Box<Engine>) -> Self {
        engine.awaited.is_shared = true;
        let port = Arc::clone(&engine.core.env.port);
        let shared = Shared {
            orphans: Arc::clone(&engine.orphans),
            port: RwLock::new(Some(Arc::clone(&port))),
            turns: Mutex::new(Turns {
                engine: Some(engine),
                last_endings: FxHashMap::default(),
                has_leader: false,
                followers: 0,
                streak: 0,
                background: Background::default(),
            }),
            moved: Condvar::new(),
            contenders: AtomicUsize::new(0),
            entries: AtomicUsize::new(0),
            sleepers: AtomicUsize::new(0),
            visits: AtomicUsize::new(0),
        };
        Self { shared: Arc::new(shared), port }
    }
}

/// The background thread is not joined: this may be that thread, or hold what its waker wants.
impl Drop for Owner {
    fn drop(&mut self) {
        let mut turns = self.shared.lock();
        let Some(mut engine) = turns.engine.take() else { return };
        for index in engine.awaited.pending() {
            // Aborting one may have ended another.
            if engine.ops.contains(index) {
                engine.abort(index, closed());
            }
        }
        for index in engine.ops.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            turns.last_endings.extend(engine.collect_ending(index).map(|it| (index, it)));
            // One that is still being copied waits for the orphans to close instead.
            let waker = engine.awaited.take_waker(index);
            engine.awaited.due.wakers.extend(waker);
        }
        turns.background.rouse();
        drop(turns);
        self.port.interrupt();
        drop(self.shared.port.write().unwrap_or_else(PoisonError::into_inner).take());
        let due = std::mem::take(&mut engine.awaited.due);
        engine.close();
        due.run();
    }
}

impl Turns {
    pub fn engine(&mut self) -> &mut Engine {
        self.engine.as_mut().expect("the engine is there until the endpoint is dropped")
    }
}

impl Shared {
    pub fn lock(&self) -> Locked<'_> {
        self.contenders.fetch_add(1, Relaxed);
        let turns = self.turns.lock().unwrap_or_else(PoisonError::into_inner);
        self.contenders.fetch_sub(1, Relaxed);
        self.note_entry(&turns);
        turns
    }

    /// Only under the lock, which makes the two steps one.
    fn note_entry(&self, _: &Turns) {
        self.entries.store(self.entries.load(Relaxed).wrapping_add(1), Relaxed);
    }

    pub fn try_lock(&self) -> Option<Locked<'_>> {
        match self.turns.try_lock() {
            Ok(turns) => Some(turns),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    pub fn visits(&self) -> usize {
        self.visits.load(Relaxed)
    }

    /// Only under the lock, which makes the two steps one.
    pub fn note_visit(&self, _: &Turns) {
        self.visits.store(self.visits().wrapping_add(1), Relaxed);
    }

    /// Lets go of the lock after using the engine.
    #[inline(always)]
    pub fn release(&self, mut turns: Locked<'_>) {
        self.rouse_leader(&mut turns);
        self.rouse_followers(&turns);
        Self::unlock(turns);
    }

    /// Lets go of the lock, and does what was waiting for that.
    #[inline(always)]
    pub fn unlock(mut turns: Locked<'_>) {
        if !turns.engine().awaited.due.is_empty() {
            Self::run_due(turns);
        }
    }

    #[inline(never)]
    fn run_due(mut turns: Locked<'_>) {
        let due = std::mem::take(&mut turns.engine().awaited.due);
        drop(turns);
        due.run();
    }

    fn rouse_followers(&self, turns: &Turns) {
        if turns.followers != 0 {
            self.moved.notify_all();
        }
    }

    /// Whoever has used the engine may have disarmed the doorbell, or ended the leader's wait.
    fn rouse_leader(&self, turns: &mut Turns) {
        if self.sleepers.load(Relaxed) != 0 {
            turns.engine().core.env.port.interrupt();
        }
    }

    fn follow<'a>(&self, mut turns: Locked<'a>, deadline: Option<Duration>) -> Locked<'a> {
        self.rouse_leader(&mut turns);
        turns.followers += 1;
        let port = &turns.engine().core.env.port;
        let left = deadline.map_or(Duration::MAX, |at| at.saturating_sub(port.now()));
        let (mut turns, _) =
            self.moved.wait_timeout(turns, left).unwrap_or_else(PoisonError::into_inner);
        turns.followers -= 1;
        self.note_entry(&turns);
        turns
    }

    /// Takes a turn as the leader. `pause` decides how to pass the time if nothing moves.
    pub fn take_turn(
        &self,
        turns: &mut Turns,
        waiter: &mut Waiter,
        pause: impl FnOnce(&mut Engine, &mut Waiter) -> Pause,
    ) -> Pause {
        let engine = turns.engine();
        let moved = engine.progress() | (engine.awaited.any_pending() && engine.attend());
        if moved {
            waiter.stir();
        }
        match (
            if moved { Pause::Moved } else { pause(engine, waiter) },
            engine.awaited.next_timer(),
        ) {
            (Pause::Sleep(limit), Some(at)) => {
                Pause::Sleep(limit.min(at.saturating_sub(engine.core.env.port.now())))
            }
            (Pause::Moved, _) => {
                self.rouse_followers(turns);
                Pause::Moved
            }
            (pause, _) => pause,
        }
    }

    /// Passes the time after a turn. The lock comes back if there was no reason to let go of it.
    pub fn rest<'a>(&self, mut turns: Locked<'a>, pause: Pause) -> Option<Locked<'a>> {
        // A turn that has moved something has roused the followers, so one of them will come.
        turns.streak += u32::from(pause == Pause::Moved && turns.followers != 0);
        let for_follower = turns.streak == STREAK;
        turns.streak %= STREAK;
        let is_wanted = || for_follower || self.contenders.load(Relaxed) != 0;
        let sleep = match pause {
            Pause::Sleep(limit) => Some(limit),
            Pause::Yield => None,
            _ if is_wanted() => None,
            _ => return Some(turns),
        };
        self.sleepers.fetch_add(usize::from(sleep.is_some()), Relaxed);
        let entries = self.entries.load(Relaxed);
        drop(turns);
        if let Some(port) = &*self.port.read().unwrap_or_else(PoisonError::into_inner) {
            sleep.map_or_else(|| port.yield_now(), |limit| port.sleep(limit));
            // The lock is not fair, and we would have it again before a sleeping thread has woken.
            while sleep.is_none() && self.entries.load(Relaxed) == entries && is_wanted() {
                port.yield_now();
            }
        }
        self.sleepers.fetch_sub(usize::from(sleep.is_some()), Relaxed);
        None
    }

    fn lead<'a>(&'a self, mut turns: Locked<'a>, waiter: &mut Waiter) -> Locked<'a> {
        let pause = self.take_turn(&mut turns, waiter, |engine, waiter| engine.core.pause(waiter));
        self.rest(turns, pause).unwrap_or_else(|| {
            let mut turns = self.lock();
            turns.engine().core.note_presence();
            turns
        })
    }

    fn step_down(&self, turns: &mut Turns, leading: &mut bool) {
        if std::mem::take(leading) {
            turns.has_leader = false;
            turns.recall_background();
        }
    }
}

impl Calls for &Shared {
    fn with<T>(&mut self, action: impl FnOnce(&mut Engine) -> T) -> T {
        let mut turns = self.lock();
        let answer = action(turns.engine());
        self.release(turns);
        answer
    }

    /// No wait here is a dead end, since another thread may yet do the other half.
    fn until<T>(
        &mut self,
        deadline: Option<Duration>,
        _: impl Fn(&Engine) -> Option<Filter>,
        mut ready: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Result<T, GaveUp> {
        let (mut turns, mut waiter, mut leading) = (self.lock(), Waiter::until(deadline), false);
        let answer = loop {
            if let Some(answer) = ready(turns.engine()) {
                break Ok(answer);
            }
            if turns.engine().core.env.is_past(deadline) {
                break turns.engine().catch_up(&mut ready).ok_or(GaveUp::TimedOut);
            }
            if !turns.engine().awaited.due.is_empty() {
                // A waker may take long, or wait for this endpoint, so it is not run by the leader.
                self.step_down(&mut turns, &mut leading);
                self.release(turns);
                turns = self.lock();
                continue;
            }
            if !std::mem::replace(&mut turns.has_leader, true) {
                leading = true;
                self.note_visit(&turns);
            }
            turns =
                if leading { self.lead(turns, &mut waiter) } else { self.follow(turns, deadline) };
        };
        self.step_down(&mut turns, &mut leading);
        self.release(turns);
        answer
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::thread;

    use super::*;
    use crate::Endpoint;

    /// Takes the lock back as fast as a leader can, after a turn that has moved something.
    fn move_on<'a>(shared: &'a Shared, turns: Locked<'a>) -> Locked<'a> {
        shared.rouse_followers(&turns);
        shared.rest(turns, Pause::Moved).unwrap_or_else(|| shared.lock())
    }

    #[test]
    fn a_busy_leader_lets_a_caller_in_after_one_turn() {
        let endpoint = Endpoint::open().unwrap().into_shared();
        let shared = endpoint.calls().unwrap();
        for _ in 0..100 {
            let came = AtomicBool::new(false);
            thread::scope(|threads| {
                let turns = shared.lock();
                threads.spawn(|| { shared }.with(|_| came.store(true, Relaxed)));
                while shared.contenders.load(Relaxed) == 0 {
                    thread::yield_now();
                }
                // Long enough for it to fall asleep.
                thread::sleep(Duration::from_micros(200));
                let _turns = move_on(shared, turns);
                assert!(came.load(Relaxed));
            });
        }
    }

    #[test]
    fn a_busy_leader_lets_a_follower_in() {
        let endpoint = Endpoint::open().unwrap().into_shared();
        let shared = endpoint.calls().unwrap();
        thread::scope(|threads| {
            threads.spawn(|| drop(shared.follow(shared.lock(), None)));
            while shared.lock().followers == 0 {
                thread::sleep(Duration::from_micros(200));
            }
            let turns = (0..STREAK).fold(shared.lock(), |turns, _| move_on(shared, turns));
            assert_eq!(turns.followers, 0);
        });
    }
}
