//! How threads take turns with one engine.
//!
//! Of the threads that wait, one *leads*: it makes progress and sleeps on the doorbell. The others
//! sleep on a condition variable until something has moved. When no caller waits, the background
//! thread may lead. No waker runs under the lock.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, TryLockError};
use std::task::Waker;
use std::time::Duration;

use nearwire_shm::Port;
use rustc_hash::FxHashMap;

use super::background::Background;
use super::calls::Calls;
use crate::Error;
use crate::link::{Pause, Waiter};
use crate::sync::{AtomicUsize, Condvar, Mutex, MutexGuard, RwLock};
use crate::tagged::{AfterUnlock, Ending, Engine, Orphans};

/// The turns that a busy leader takes before it lets in its followers, most of whom only look.
const STREAK: u32 = 16;

pub(super) struct LockedState {
    /// `None` once the endpoint is dropped. Only futures and the background thread outlive that.
    pub engine: Option<Box<Engine>>,
    /// The operations that had ended by then, by index.
    last_endings: FxHashMap<usize, Ending>,
    /// Whether a caller leads. The background thread then does not.
    pub has_leader: bool,
    followers: usize,
    /// The turns that have moved something since the leader last made way for a follower.
    streak: u32,
    pub background: Background,
}

pub(super) type Locked<'a> = MutexGuard<'a, LockedState>;

// The atomics are Relaxed. They pass no data, and what must be seen is written under the lock.
pub(super) struct Shared {
    state: Mutex<LockedState>,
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
        engine.ops.after_unlock = Some(AfterUnlock::default());
        let port = Arc::clone(&engine.core.env.port);
        let shared = Shared {
            orphans: Arc::clone(&engine.ops.orphans),
            port: RwLock::new(Some(Arc::clone(&port))),
            state: Mutex::new(LockedState {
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
        let mut state = self.shared.lock();
        let Some(mut engine) = state.engine.take() else { return };
        state.last_endings = engine.end_tasks();
        state.background.rouse();
        drop(state);
        self.port.interrupt();
        drop(self.shared.port.write().unwrap_or_else(PoisonError::into_inner).take());
        let later = engine.ops.after_unlock.replace(AfterUnlock::default());
        engine.close();
        later.into_iter().for_each(AfterUnlock::run);
    }
}

impl LockedState {
    pub fn engine(&mut self) -> &mut Engine {
        self.engine.as_mut().expect("the engine is there until the endpoint is dropped")
    }

    #[inline(always)]
    pub fn has_after_unlock(&mut self) -> bool {
        self.engine().ops.after_unlock.as_ref().is_some_and(|later| !later.is_empty())
    }
}

impl Shared {
    pub fn lock(&self) -> Locked<'_> {
        self.contenders.fetch_add(1, Relaxed);
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        self.contenders.fetch_sub(1, Relaxed);
        self.note_entry(&state);
        state
    }

    /// Only under the lock, which makes the two steps one.
    fn note_entry(&self, _: &LockedState) {
        self.entries.store(self.entries.load(Relaxed).wrapping_add(1), Relaxed);
    }

    pub fn try_lock(&self) -> Option<Locked<'_>> {
        match self.state.try_lock() {
            Ok(state) => Some(state),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    pub fn visits(&self) -> usize {
        self.visits.load(Relaxed)
    }

    /// Only under the lock, which makes the two steps one.
    fn note_visit(&self, _: &LockedState) {
        self.visits.store(self.visits().wrapping_add(1), Relaxed);
    }

    /// Gives the one thread of an `Endpoint` the engine for a whole call, waits included.
    pub fn lend<T>(&self, call: impl FnOnce(&mut Engine) -> T) -> T {
        self.visit(self.lock(), call)
    }

    /// The same, unless another thread has it.
    #[inline(always)]
    pub fn try_lend<T>(&self, call: impl FnOnce(&mut Engine) -> Option<T>) -> Option<T> {
        self.visit(self.try_lock()?, call)
    }

    #[inline(always)]
    fn visit<T>(&self, mut state: Locked<'_>, call: impl FnOnce(&mut Engine) -> T) -> T {
        self.note_visit(&state);
        let answer = call(state.engine());
        self.release(state);
        answer
    }

    /// How an operation has ended. If it has not, `waker` is woken when it has.
    pub fn poll(self: &Arc<Self>, index: usize, waker: Waker) -> Option<Ending> {
        let mut state = self.lock();
        let Some(engine) = &mut state.engine else {
            let ending = state.last_endings.remove(&index);
            drop(state);
            // One that is still being copied waits for the orphans to close.
            return ending.or_else(|| {
                self.orphans.poll_closed(index, waker).then(|| Ending::of(Err(Error::closed())))
            });
        };
        let (unneeded, is_new) = engine.ops.await_with(index, Some(waker));
        if is_new {
            engine.progress();
            self.see_through(&mut state, index);
        }
        let ending = state.engine().ops.collect(index);
        if is_new {
            self.release(state)
        } else {
            drop(state)
        }
        drop(unneeded);
        ending
    }

    /// Lets go of the lock after using the engine.
    #[inline(always)]
    pub fn release(&self, mut state: Locked<'_>) {
        self.rouse_leader(&mut state);
        self.rouse_followers(&state);
        Self::unlock(state);
    }

    /// Lets go of the lock, and does what was waiting for that.
    #[inline(always)]
    pub fn unlock(mut state: Locked<'_>) {
        if state.has_after_unlock() {
            Self::run_after_unlock(state);
        }
    }

    #[inline(never)]
    fn run_after_unlock(mut state: Locked<'_>) {
        let later = state.engine().ops.after_unlock.replace(AfterUnlock::default());
        drop(state);
        later.into_iter().for_each(AfterUnlock::run);
    }

    fn rouse_followers(&self, state: &LockedState) {
        if state.followers != 0 {
            self.moved.notify_all();
        }
    }

    /// Whoever has used the engine may have disarmed the doorbell, or ended the leader's wait.
    fn rouse_leader(&self, state: &mut LockedState) {
        if self.sleepers.load(Relaxed) != 0 {
            state.engine().core.env.port.interrupt();
        }
    }

    fn follow<'a>(&self, mut state: Locked<'a>, deadline: Option<Duration>) -> Locked<'a> {
        self.rouse_leader(&mut state);
        state.followers += 1;
        let port = &state.engine().core.env.port;
        let left = deadline.map_or(Duration::MAX, |at| at.saturating_sub(port.now()));
        let (mut state, _) =
            self.moved.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner);
        state.followers -= 1;
        self.note_entry(&state);
        state
    }

    /// Takes a turn as the leader. `pause` decides how to pass the time if nothing moves.
    pub fn take_turn(
        &self,
        state: &mut LockedState,
        waiter: &mut Waiter,
        pause: impl FnOnce(&mut Engine, &mut Waiter) -> Pause,
    ) -> Pause {
        let engine = state.engine();
        if engine.progress() || waiter.is_stale() && engine.fail_dead_tasks() {
            waiter.stir();
        } else {
            waiter.alarm = engine.next_timer();
            match pause(engine, waiter) {
                Pause::Moved => {}
                pause => return pause,
            }
        }
        self.rouse_followers(state);
        Pause::Moved
    }

    /// Passes the time after a turn. The lock comes back if there was no reason to let go of it.
    pub fn rest<'a>(&self, mut state: Locked<'a>, pause: Pause) -> Option<Locked<'a>> {
        // A turn that has moved something has roused the followers, so one of them will come.
        state.streak += u32::from(pause == Pause::Moved && state.followers != 0);
        let for_follower = state.streak == STREAK;
        state.streak %= STREAK;
        let is_wanted = || for_follower || self.contenders.load(Relaxed) != 0;
        let sleep = match pause {
            Pause::Sleep(limit) => Some(limit),
            Pause::Yield => None,
            _ if is_wanted() => None,
            _ => return Some(state),
        };
        self.sleepers.fetch_add(usize::from(sleep.is_some()), Relaxed);
        let entries = self.entries.load(Relaxed);
        drop(state);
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

    fn lead<'a>(&'a self, mut state: Locked<'a>, waiter: &mut Waiter) -> Locked<'a> {
        let pause = self.take_turn(&mut state, waiter, |engine, waiter| engine.core.pause(waiter));
        self.rest(state, pause).unwrap_or_else(|| {
            let mut state = self.lock();
            state.engine().core.note_presence();
            state
        })
    }

    fn step_down(&self, state: &mut LockedState, leading: &mut bool) {
        if std::mem::take(leading) {
            state.has_leader = false;
            state.recall_background();
        }
    }
}

impl Calls for &Shared {
    fn with<T>(&mut self, action: impl FnOnce(&mut Engine) -> T) -> T {
        let mut state = self.lock();
        let answer = action(state.engine());
        self.release(state);
        answer
    }

    /// A call to oneself is no dead end here, since another thread may yet do the other half.
    fn until<T>(
        &mut self,
        timeout: Option<Duration>,
        waited: &[usize],
        mut ready: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Option<T> {
        let mut state = self.lock();
        #[cfg(feature = "sim")]
        let _call = crate::sim::waiting_in(|| state.engine().ops.describe(waited));
        let deadline = state.engine().core.env.deadline(timeout);
        let (mut waiter, mut leading) = (Waiter::until(deadline), false);
        let answer = loop {
            if let answer @ Some(_) = ready(state.engine()) {
                break answer;
            }
            if state.engine().fail_dead_end(waited, false) {
                self.rouse_followers(&state);
                continue;
            }
            if state.engine().core.env.is_past(deadline) {
                break state.engine().catch_up(&mut ready);
            }
            if state.has_after_unlock() {
                // A waker may take long, or wait for this endpoint, so it is not run by the leader.
                self.step_down(&mut state, &mut leading);
                self.release(state);
                state = self.lock();
                continue;
            }
            if !std::mem::replace(&mut state.has_leader, true) {
                leading = true;
                self.note_visit(&state);
            }
            state =
                if leading { self.lead(state, &mut waiter) } else { self.follow(state, deadline) };
        };
        self.step_down(&mut state, &mut leading);
        self.release(state);
        answer
    }
}
