//! The timer of the thread that does the agents' chores. They may block for as long as a GPU kernel
//! runs, which the service thread must not.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, fence};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

const NEVER: u64 = u64::MAX;

// SeqCst throughout, with a fence on each side: either the chores see a requester's new work, or
// the requester sees that no round is to come.
#[derive(Debug)]
pub(super) struct ChoreTimer {
    /// The microseconds within which the next round comes.
    within: AtomicU64,
    thread: OnceLock<Thread>,
}

fn micros(time: Duration) -> u64 {
    time.as_micros().min(u128::from(u32::MAX)) as u64
}

impl ChoreTimer {
    pub fn new() -> Self {
        Self { within: AtomicU64::new(NEVER), thread: OnceLock::new() }
    }

    pub fn is_set(&self) -> bool {
        self.within.load(SeqCst) != NEVER
    }

    /// Makes no system call while rounds come often enough. Returns whether no thread runs yet.
    pub fn request(&self, within: Duration) -> bool {
        let within = micros(within);
        fence(SeqCst);
        if self.within.load(SeqCst) <= within || self.within.fetch_min(within, SeqCst) <= within {
            return false;
        }
        fence(SeqCst);
        self.thread.get().inspect(|thread| thread.unpark()).is_none()
    }

    /// Calls `round` whenever that is due, until `stopped`. Unpark the thread to have it look.
    pub fn run(&self, stopped: impl Fn() -> bool, round: impl Fn() -> Option<Duration>) {
        self.thread.get_or_init(thread::current);
        fence(SeqCst);
        let mut due: Option<Instant> = None;
        while !stopped() {
            let (now, within) = (Instant::now(), self.within.load(SeqCst));
            let asked = (within != NEVER).then(|| now + Duration::from_micros(within));
            due = due.into_iter().chain(asked).min();
            match due.map(|due| due.saturating_duration_since(now)) {
                None => thread::park(),
                Some(Duration::ZERO) => {
                    due = None;
                    self.within.store(NEVER, SeqCst);
                    fence(SeqCst);
                    self.within.fetch_min(round().map_or(NEVER, micros), SeqCst);
                }
                Some(left) => thread::park_timeout(left),
            }
        }
    }
}
