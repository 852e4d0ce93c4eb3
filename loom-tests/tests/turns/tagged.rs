//! Stands in for the engine. Its two operations are pending from the start, and nothing is timed.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use rustc_hash::FxHashMap;

pub use crate::dropped::{AfterUnlock, Orphans};
use crate::link::{Core, Inbox};
use crate::lock::Owner;
use crate::{Error, Result};

pub trait Calls {
    fn with<T>(&mut self, action: impl FnOnce(&mut Engine) -> T) -> T;

    fn until<T>(
        &mut self,
        timeout: Option<Duration>,
        waited: &[usize],
        ready: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Option<T>;
}

pub fn longest_wait(_: &Engine) -> Option<Duration> {
    None
}

pub struct Ending(pub Result<()>);

impl Ending {
    pub fn of(result: Result<()>) -> Self {
        Self(result)
    }
}

#[derive(Default)]
struct Op {
    has_ended: bool,
    ending: Option<Ending>,
    is_awaited: bool,
    waker: Option<Waker>,
}

#[derive(Default)]
pub struct Ops {
    places: [Op; 2],
    pub orphans: Arc<Orphans>,
    pub after_unlock: Option<AfterUnlock>,
}

impl Ops {
    pub fn is_pending(&self, index: usize) -> bool {
        !self.places[index].has_ended
    }

    pub fn has_tasks(&self) -> bool {
        self.places.iter().any(|op| op.is_awaited)
    }

    pub fn await_with(&mut self, index: usize, waker: Option<Waker>) -> (Option<Waker>, bool) {
        let op = &mut self.places[index];
        if op.has_ended {
            return (waker, false);
        }
        (std::mem::replace(&mut op.waker, waker), !std::mem::replace(&mut op.is_awaited, true))
    }

    pub fn collect(&mut self, index: usize) -> Option<Ending> {
        self.places[index].ending.take()
    }

    fn later(&mut self) -> &mut AfterUnlock {
        self.after_unlock.as_mut().unwrap()
    }

    fn finish(&mut self, index: usize, result: Result<()>) {
        if self.is_pending(index) {
            let ended = Op { has_ended: true, ending: Some(Ending(result)), ..Op::default() };
            let waker = std::mem::replace(&mut self.places[index], ended).waker;
            self.later().wakers.extend(waker);
        }
    }
}

pub struct Engine {
    pub ops: Ops,
    pub core: Core,
    /// Whether every turn moves something.
    pub is_flooded: bool,
    /// Whether a stopped peer is copying, so that no operation can be aborted and another thread
    /// has to finish closing.
    pub is_held_up: bool,
}

/// An endpoint, and its inbox as peers see it.
pub fn open() -> (Owner, Arc<Inbox>) {
    let (ops, core) = (Ops::default(), Core::new());
    let inbox = Arc::clone(&core.inbox);
    (Owner::new(Box::new(Engine { ops, core, is_flooded: false, is_held_up: false })), inbox)
}

impl Engine {
    pub fn progress(&mut self) -> bool {
        if self.ops.orphans.has_any() {
            for (index, buffer) in self.ops.orphans.take() {
                self.abort(index, Error::Cancelled);
                self.ops.later().spent.push(buffer);
            }
        }
        let arrived = self.core.poll();
        arrived.iter().for_each(|index| self.ops.finish(*index, Ok(())));
        self.is_flooded || !arrived.is_empty()
    }

    pub fn catch_up<T>(&mut self, mut ready: impl FnMut(&mut Self) -> Option<T>) -> Option<T> {
        self.progress();
        ready(self)
    }

    pub fn abort(&mut self, index: usize, error: Error) {
        if !self.is_held_up {
            self.ops.finish(index, Err(error));
        }
    }

    pub fn end_tasks(&mut self) -> FxHashMap<usize, Ending> {
        let end = |index| {
            self.abort(index, Error::Closed);
            let waker = self.ops.places[index].waker.take();
            self.ops.later().wakers.extend(waker);
            Some((index, self.ops.collect(index)?))
        };
        (0..2).filter_map(end).collect()
    }

    pub fn close(mut self) {
        self.core.poll();
        let orphans = Arc::clone(&self.ops.orphans);
        if self.is_held_up {
            crate::service::spawn("nearwire-close", move || orphans.close()).unwrap();
        } else {
            orphans.close();
        }
    }

    pub fn is_busy(&self) -> bool {
        false
    }

    pub fn next_timer(&self) -> Option<Duration> {
        None
    }

    pub fn fail_dead_tasks(&mut self) -> bool {
        false
    }

    pub fn fail_dead_end(&mut self, _: &[usize], _: bool) -> bool {
        false
    }
}
