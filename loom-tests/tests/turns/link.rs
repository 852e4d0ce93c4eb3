//! Stands in for the link and its port. A waiter never spins, and a sleep never times out.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use nearwire_shm::model::loom::sync::{Condvar, Mutex};
use nearwire_shm::model::loom::thread::{self, ThreadId};
use nearwire_shm::{Address, Arrival, Connection, Error, Port, Sleep, Target};

use crate::sync::{self, Signal};

thread_local! {
    // All threads of a model are coroutines of one real thread, and so share these.
    static DESCRIPTOR: RefCell<Option<Signal>> = const { RefCell::new(None) };
    static YIELDS_SINCE_POLL: Cell<u32> = const { Cell::new(0) };
}

pub fn descriptor() -> Signal {
    DESCRIPTOR.with_borrow(Clone::clone).unwrap()
}

#[allow(unsafe_code, reason = "the signature of the real one")]
pub unsafe fn eventfd_write(_: RawFd, _: u64) {
    descriptor().raise();
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pause {
    None,
    Moved,
    #[expect(dead_code, reason = "a waiter here goes straight to sleep")]
    Yield,
    Sleep(Duration),
}

pub struct Waiter {
    pub alarm: Option<Duration>,
}

impl Waiter {
    pub fn until(_: Option<Duration>) -> Self {
        Self { alarm: None }
    }

    pub fn stir(&mut self) {}

    pub fn is_stale(&self) -> bool {
        true
    }

    pub fn sleep_from(&self, _: Duration) -> Duration {
        Duration::MAX
    }
}

/// As with the real one, any poll disarms it, and a peer wakes nobody unless it is armed.
#[derive(Default)]
struct Doorbell {
    is_armed: bool,
    has_rung: bool,
    /// The operations whose messages have come.
    arrived: Vec<usize>,
}

pub struct Inbox {
    doorbell: Mutex<Doorbell>,
    futex: Condvar,
    any_file: std::io::Stdin,
}

impl Inbox {
    /// What a peer does to end an operation.
    pub fn deliver(&self, index: usize) {
        let mut doorbell = self.doorbell.lock().unwrap();
        doorbell.arrived.push(index);
        doorbell.has_rung = true;
        if doorbell.is_armed {
            self.futex.notify_all();
        }
    }
}

impl Port for Inbox {
    fn sleep(&self, _: Duration) {
        let doorbell = self.doorbell.lock().unwrap();
        if !doorbell.has_rung {
            drop(self.futex.wait(doorbell));
        }
    }

    fn interrupt(&self) {
        let mut doorbell = self.doorbell.lock().unwrap();
        doorbell.has_rung = true;
        self.futex.notify_all();
    }

    /// A real one need not let another thread run, so the first after a poll does not.
    fn yield_now(&self) {
        let earlier = YIELDS_SINCE_POLL.replace(YIELDS_SINCE_POLL.get() + 1);
        assert!(earlier < 100, "the leader makes way for a thread that does not come");
        if earlier != 0 {
            thread::yield_now();
        }
    }

    fn now(&self) -> Duration {
        Duration::ZERO
    }

    fn descriptor(&self) -> Result<BorrowedFd<'_>, Error> {
        Ok(self.any_file.as_fd())
    }

    fn clear_descriptor(&self) {
        descriptor().lower();
    }

    fn address(&self) -> Address {
        unimplemented!()
    }

    fn loopback(&self) -> Connection {
        unimplemented!()
    }

    fn reserve(&self, _: Range<usize>) -> Result<(), Error> {
        unimplemented!()
    }

    fn dial(&self, _: Target) -> Result<(), Error> {
        unimplemented!()
    }

    fn arrival(&self) -> Option<Arrival> {
        unimplemented!()
    }

    fn coarse_now(&self) -> Duration {
        unimplemented!()
    }

    fn heavy_fence(&self) -> bool {
        unimplemented!()
    }

    fn request_chores(&self, _: Duration) {
        unimplemented!()
    }

    fn announce_release(&self, _: u64) {
        unimplemented!()
    }
}

/// Its clock stands still.
pub struct Env {
    pub port: Arc<dyn Port>,
}

impl Env {
    pub fn deadline(&self, timeout: Option<Duration>) -> Option<Duration> {
        timeout
    }

    pub fn is_past(&self, deadline: Option<Duration>) -> bool {
        deadline == Some(Duration::ZERO)
    }
}

pub struct Core {
    pub env: Env,
    pub inbox: Arc<Inbox>,
    /// The caller that has gone to sleep as the leader, and is not back yet.
    leader: Option<ThreadId>,
}

impl Core {
    pub fn new() -> Self {
        YIELDS_SINCE_POLL.set(0);
        DESCRIPTOR.set(Some(Signal::default()));
        let (doorbell, futex) = Default::default();
        let inbox = Arc::new(Inbox { doorbell, futex, any_file: std::io::stdin() });
        Self { env: Env { port: inbox.clone() }, inbox, leader: None }
    }

    pub fn poll(&mut self) -> Vec<usize> {
        YIELDS_SINCE_POLL.set(0);
        std::mem::take(&mut *self.inbox.doorbell.lock().unwrap()).arrived
    }

    /// The background thread may still be asleep when a caller begins to lead, but nobody may
    /// begin a sleep after that.
    pub fn arm(&mut self, _: Sleep) -> Option<bool> {
        assert_eq!(self.leader, None, "there are two leaders");
        let mut doorbell = self.inbox.doorbell.lock().unwrap();
        doorbell.is_armed = true;
        (!doorbell.has_rung).then_some(false)
    }

    pub fn pause(&mut self, _: &mut Waiter) -> Pause {
        if self.arm(Sleep::Futex).is_none() {
            return Pause::Moved;
        }
        self.leader = sync::thread::current().is_none().then(|| thread::current().id());
        Pause::Sleep(Duration::MAX)
    }

    pub fn note_presence(&mut self) {
        self.leader.take_if(|leader| *leader == thread::current().id());
    }

    pub fn has_threads(&self) -> bool {
        true
    }
}
