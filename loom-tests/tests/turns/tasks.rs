//! A task that was told to wait is woken, and no waker or buffer runs its code under a lock.

use std::sync::Arc;
use std::task::{Wake, Waker};

use crate::callers::{beside, wait};
use crate::link::Inbox;
use crate::lock::Shared;
use crate::support::{ALL, explore, explore_ends, spawn};
use crate::sync::{Signal, assert_unlocked};
use crate::tagged::{Calls, Engine, Orphans, open};
use crate::{Error, Result};

struct Task(Signal);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        assert_unlocked();
        self.0.raise();
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        assert_unlocked();
    }
}

/// A waker that has no other owner, so that dropping it runs its code too.
fn waker(woken: &Signal) -> Waker {
    Arc::new(Task(woken.clone())).into()
}

/// Raises its signal when it is dropped.
struct Buffer(Signal);

impl Drop for Buffer {
    fn drop(&mut self) {
        assert_unlocked();
        self.0.raise();
    }
}

/// What `Operation::start` does for a future. A request that `poll_wait` is given skips it.
fn start(shared: &Arc<Shared>, index: usize) {
    let mut state = shared.lock();
    state.engine().ops.await_with(index, None);
    shared.see_through(&mut state, index);
    shared.release(state);
}

/// Polls, and then again only when the last waker has been woken.
fn block_on(shared: &Arc<Shared>, index: usize) -> Result<()> {
    loop {
        let woken = Signal::default();
        match shared.poll(index, waker(&woken)) {
            Some(ending) => return ending.0,
            None => woken.wait(),
        }
    }
}

#[test]
fn the_background_thread_wakes_one_task_after_another() {
    explore(Some(2), || {
        let (owner, inbox) = open();
        for index in 0..2 {
            let inbox = Arc::clone(&inbox);
            spawn(move || inbox.deliver(index));
            assert_eq!(block_on(&owner.shared, index), Ok(()));
        }
    });
}

#[test]
fn the_last_waker_is_the_one_that_is_woken() {
    explore(Some(3), || {
        let (owner, inbox) = open();
        start(&owner.shared, 0);
        assert!(owner.shared.poll(0, waker(&Signal::default())).is_none());
        spawn(move || inbox.deliver(0));
        assert_eq!(block_on(&owner.shared, 0), Ok(()));
    });
}

#[test]
fn a_leader_wakes_a_task_and_goes_on_waiting() {
    explore(Some(1), || {
        let (owner, inbox) = open();
        let (leader, peer) = (beside(&owner, |shared| wait(shared, 1)), Arc::clone(&inbox));
        spawn(move || peer.deliver(0));
        assert_eq!(block_on(&owner.shared, 0), Ok(()));
        inbox.deliver(1);
        assert_eq!(leader.join().unwrap(), Ok(()));
    });
}

#[test]
fn a_leader_that_leaves_hands_a_task_to_the_background_thread() {
    for task_is_first in [false, true] {
        explore(Some(1), move || {
            let (owner, inbox) = open();
            if task_is_first {
                start(&owner.shared, 0);
            }
            let leader = beside(&owner, |shared| wait(shared, 1));
            spawn(move || {
                inbox.deliver(1);
                assert_eq!(leader.join().unwrap(), Ok(()));
                inbox.deliver(0);
            });
            assert_eq!(block_on(&owner.shared, 0), Ok(()));
        });
    }
}

#[test]
fn the_background_thread_comes_back_after_a_visit() {
    explore(Some(2), || {
        let (owner, inbox) = open();
        start(&owner.shared, 0);
        let visitor = beside(&owner, move |shared| {
            shared.lend(|engine| engine.progress());
            inbox.deliver(0);
        });
        assert_eq!(block_on(&owner.shared, 0), Ok(()));
        visitor.join().unwrap();
    });
}

#[test]
fn a_first_poll_may_take_the_leaders_message() {
    explore(Some(2), || {
        let (owner, inbox) = open();
        let leader = beside(&owner, |shared| wait(shared, 1));
        spawn(move || inbox.deliver(1));
        assert!(owner.shared.poll(0, waker(&Signal::default())).is_none());
        assert_eq!(leader.join().unwrap(), Ok(()));
    });
}

#[test]
fn a_short_call_wakes_a_task() {
    explore(Some(2), || {
        let (owner, _) = open();
        let short = beside(&owner, |mut shared| {
            let cancel = |engine: &mut Engine| {
                engine.abort(0, Error::Cancelled);
                Some(())
            };
            shared.try_lend(cancel).or_else(|| shared.with(cancel))
        });
        assert_eq!(block_on(&owner.shared, 0), Err(Error::Cancelled));
        short.join().unwrap();
    });
}

#[test]
fn a_waker_that_the_leader_runs_may_wait_on_the_endpoint() {
    /// Ends operation 1 and waits for that, as a task that is run by its waker might.
    struct Nested(Arc<Shared>, Arc<Inbox>);

    impl Wake for Nested {
        fn wake(self: Arc<Self>) {
            self.1.deliver(1);
            (&*self.0).until(None, &[1], |engine| (!engine.ops.is_pending(1)).then_some(()));
        }
    }

    explore(Some(3), || {
        let (owner, inbox) = open();
        let nested = Arc::new(Nested(Arc::clone(&owner.shared), Arc::clone(&inbox))).into();
        (&*owner.shared).with(|engine| engine.ops.await_with(0, Some(nested)));
        spawn(move || inbox.deliver(0));
        assert_eq!(wait(&owner.shared, 1), Ok(()));
    });
}

#[test]
fn dropping_the_endpoint_wakes_a_task() {
    explore_ends(Some(2), [Ok(()), Err(Error::Closed)], || {
        let (owner, inbox) = open();
        let shared = Arc::clone(&owner.shared);
        start(&shared, 0);
        spawn(move || inbox.deliver(0));
        spawn(move || drop(owner));
        block_on(&shared, 0)
    });
}

#[test]
fn a_task_whose_buffer_is_being_copied_is_woken_when_the_endpoint_has_closed() {
    explore(Some(2), || {
        let (owner, _) = open();
        let shared = Arc::clone(&owner.shared);
        (&*shared).with(|engine| engine.is_held_up = true);
        start(&shared, 0);
        spawn(move || drop(owner));
        assert_eq!(block_on(&shared, 0), Err(Error::Closed));
        assert!(shared.orphans.is_closed());
    });
}

#[test]
fn closing_cannot_fall_between_a_look_and_a_wait() {
    explore_ends(ALL, [false, true], || {
        let (orphans, woken) = (Arc::new(Orphans::default()), Signal::default());
        assert!(!orphans.poll_closed(0, waker(&Signal::default())));
        let closing = Arc::clone(&orphans);
        spawn(move || closing.close());
        let was_closed = orphans.poll_closed(0, waker(&woken));
        if !was_closed {
            woken.wait();
            assert!(orphans.poll_closed(0, waker(&woken)));
        }
        was_closed
    });
}

#[test]
fn the_next_turn_frees_the_buffer_of_a_dropped_request() {
    explore(ALL, || {
        let (owner, _) = open();
        let freed = [(); 2].map(|()| Signal::default());
        let [first, second] = freed.clone().map(|freed| Box::new(Buffer(freed)));
        owner.shared.orphans.leave(0, first);
        let dropping = beside(&owner, |shared| shared.orphans.leave(1, second));
        owner.shared.lend(|engine| engine.progress());
        dropping.join().unwrap();
        owner.shared.lend(|engine| engine.progress());
        freed.iter().for_each(Signal::wait);
    });
}

#[test]
fn closing_frees_the_buffer_of_a_dropped_request() {
    explore(ALL, || {
        let (owner, _) = open();
        let (orphans, freed) = (Arc::clone(&owner.shared.orphans), Signal::default());
        spawn(move || drop(owner));
        orphans.leave(0, Box::new(Buffer(freed.clone())));
        freed.wait();
    });
}
