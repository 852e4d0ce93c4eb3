//! Sleeping on a doorbell.

use std::sync::{Mutex, PoisonError};

use loom::thread::{self, Thread};

use super::{Region, machine};
use crate::{Sleep, Wake};

/// The kernel's queue for the futex of one inbox.
///
/// Unlike the real one it has no time limit and never wakes by itself, so a lost wake-up is a
/// deadlock. It holds one sleeper, and serves [`Sleep::Descriptor`] in the same way.
#[derive(Debug, Default)]
pub struct Futex {
    sleeper: Mutex<Option<Thread>>,
}

impl Futex {
    /// Sleeps until it is woken, unless the first four bytes of `inbox` are not zero.
    pub fn wait(&self, inbox: &Region) {
        // Loom switches threads only before an access, so looking and queueing are one step, as
        // they are under the kernel's lock.
        if inbox.newest(0) as u32 == 0 {
            self.replace(Some(thread::current()));
            thread::park();
        }
    }

    fn replace(&self, sleeper: Option<Thread>) -> Option<Thread> {
        std::mem::replace(&mut self.sleeper.lock().unwrap_or_else(PoisonError::into_inner), sleeper)
    }
}

impl Wake for Futex {
    fn wake(&self, _: Sleep) {
        machine::step();
        if let Some(sleeper) = self.replace(None) {
            sleeper.unpark();
        }
    }
}
