//! `src/sync.rs` under loom. A wait on a condition never times out, and no wait ends for no reason.

use std::cell::{Cell, RefCell};
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, LockResult, TryLockError, TryLockResult};
use std::time::Duration;

use nearwire_shm::model::loom;

pub use loom::sync::RwLock;
pub use loom::sync::atomic::{AtomicBool, AtomicUsize};

loom::thread_local! {
    static LOCKS_HELD: Cell<usize> = Cell::new(0);
    static CURRENT: RefCell<Option<thread::Thread>> = RefCell::new(None);
}

/// A panic cannot leave this ABI, so the `catch_unwind` around a waker does not hide it.
pub extern "C" fn assert_unlocked() {
    assert_eq!(LOCKS_HELD.with(Cell::get), 0, "a caller's code runs under a lock");
}

#[derive(Default)]
pub struct Mutex<T>(loom::sync::Mutex<T>);

pub struct MutexGuard<'a, T>(loom::sync::MutexGuard<'a, T>, Held);

/// Counts in `LOCKS_HELD` while it lives.
struct Held;

impl Held {
    fn new() -> Self {
        LOCKS_HELD.with(|held| held.set(held.get() + 1));
        Self
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        LOCKS_HELD.with(|held| held.set(held.get() - 1));
    }
}

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> LockResult<MutexGuard<'_, T>> {
        Ok(MutexGuard(self.0.lock().unwrap(), Held::new()))
    }

    pub fn try_lock(&self) -> TryLockResult<MutexGuard<'_, T>> {
        let guard = self.0.try_lock().map_err(|_| TryLockError::WouldBlock)?;
        Ok(MutexGuard(guard, Held::new()))
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

pub struct Condvar(loom::sync::Condvar);

impl Condvar {
    pub fn new() -> Self {
        Self(loom::sync::Condvar::new())
    }

    pub fn wait_timeout<'a, T>(
        &self,
        MutexGuard(guard, held): MutexGuard<'a, T>,
        _: Duration,
    ) -> LockResult<(MutexGuard<'a, T>, ())> {
        Ok((MutexGuard(self.0.wait(guard).unwrap(), held), ()))
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}

/// A flag that one thread can wait for. Loom's own `unpark` would also end a wait for a lock or a
/// condition.
#[derive(Clone, Default)]
pub struct Signal(Arc<(loom::sync::Mutex<bool>, loom::sync::Condvar)>);

impl Signal {
    pub fn raise(&self) {
        let mut raised = self.0.0.lock().unwrap();
        *raised = true;
        self.0.1.notify_one();
    }

    pub fn lower(&self) {
        *self.0.0.lock().unwrap() = false;
    }

    /// Waits until it is raised, and lowers it.
    pub fn wait(&self) {
        let mut raised = self.0.0.lock().unwrap();
        while !std::mem::take(&mut *raised) {
            raised = self.0.1.wait(raised).unwrap();
        }
    }
}

pub mod thread {
    use super::*;

    #[derive(Clone, Default)]
    pub struct Thread(Signal);

    impl Thread {
        pub fn unpark(&self) {
            self.0.raise();
        }

        /// It serves as its own join handle.
        pub fn thread(&self) -> &Self {
            self
        }
    }

    /// Starts one of the library's own threads.
    pub fn spawn(_: &str, work: impl FnOnce() + Send + 'static) -> crate::Result<Thread> {
        let thread = Thread::default();
        let current = thread.clone();
        loom::thread::spawn(move || {
            // Unlike a real thread it forgets an unpark from before it ran, which would hide the
            // first lost one.
            current.0.lower();
            CURRENT.with(|it| it.replace(Some(current)));
            work();
        });
        Ok(thread)
    }

    /// `None` in a caller's thread.
    pub fn current() -> Option<Thread> {
        CURRENT.with(|it| it.borrow().clone())
    }

    pub fn park() {
        current().unwrap().0.wait();
    }

    /// The background thread relies on this limit, so a nap ends whenever loom runs it again.
    pub fn park_timeout(_: Duration) {
        current().unwrap().0.lower();
    }
}
