//! The lock passes between a leader, followers, short calls and the background thread.
//!
//! A lost wake-up fails as a deadlock. Every model also asserts that there is one leader at most.

use std::sync::Arc;
use std::time::Duration;

use nearwire_shm::model::loom::model::Builder;
use nearwire_shm::model::loom::thread::{JoinHandle, yield_now};

use crate::lock::{Owner, Shared};
use crate::support::{explore, spawn};
use crate::tagged::{Calls, Engine, open};
use crate::{Error, Result, link};

pub fn wait(mut shared: &Shared, index: usize) -> Result<()> {
    shared.until(None, &[index], |engine| engine.ops.collect(index)).unwrap().0
}

/// Calls from another thread.
pub fn beside<T: 'static>(
    owner: &Owner,
    call: impl FnOnce(&Shared) -> T + 'static,
) -> JoinHandle<T> {
    let shared = Arc::clone(&owner.shared);
    spawn(move || call(&shared))
}

#[test]
fn either_of_two_waits_ends_while_the_other_goes_on() {
    explore(Some(2), || {
        let (owner, inbox) = open();
        let first = beside(&owner, |shared| wait(shared, 0));
        spawn(move || {
            inbox.deliver(0);
            assert_eq!(first.join().unwrap(), Ok(()));
            inbox.deliver(1);
        });
        assert_eq!(wait(&owner.shared, 1), Ok(()));
    });
}

#[test]
fn a_short_call_may_disarm_the_doorbell_or_take_the_leaders_message() {
    explore(Some(3), || {
        let (owner, inbox) = open();
        let short = beside(&owner, |mut shared| {
            shared.until(Some(Duration::ZERO), &[1], |engine| engine.ops.collect(1)).is_some()
        });
        spawn(move || inbox.deliver(0));
        assert_eq!(wait(&owner.shared, 0), Ok(()));
        assert!(!short.join().unwrap());
    });
}

#[test]
fn a_short_call_ends_the_wait_of_a_leader_or_a_follower() {
    explore(Some(2), || {
        let (owner, inbox) = open();
        let first = beside(&owner, |shared| wait(shared, 0));
        beside(&owner, move |mut shared| {
            shared.with(|engine| engine.abort(0, Error::Cancelled));
            assert_eq!(first.join().unwrap(), Err(Error::Cancelled));
            inbox.deliver(1);
        });
        assert_eq!(wait(&owner.shared, 1), Ok(()));
    });
}

#[test]
fn a_follower_ends_the_leaders_wait() {
    explore(Some(3), || {
        let (owner, inbox) = open();
        let other = beside(&owner, |mut shared| {
            shared.until(None, &[1], |engine| {
                engine.abort(0, Error::Cancelled);
                engine.ops.collect(1)
            })
        });
        assert_eq!(wait(&owner.shared, 0), Err(Error::Cancelled));
        inbox.deliver(1);
        other.join().unwrap();
    });
}

#[test]
fn a_caller_takes_over_from_the_background_thread() {
    explore(Some(2), || {
        let (owner, inbox) = open();
        owner.shared.keep_background().unwrap();
        spawn(move || inbox.deliver(0));
        assert_eq!(wait(&owner.shared, 0), Ok(()));
    });
}

#[test]
fn an_event_loop_hears_of_what_the_background_thread_has_done() {
    explore(Some(2), || {
        let (owner, inbox) = open();
        owner.shared.keep_background().unwrap();
        spawn(move || inbox.deliver(0));
        while owner.shared.lend(|engine| engine.ops.collect(0)).is_none() {
            if owner.shared.arm().unwrap().is_none() {
                link::descriptor().wait();
            }
        }
    });
}

/// Leads with no idle turn until `call`, in another thread, has ended operation 0. A preempted
/// thread could be left out for any number of turns, so there is no preemption.
fn let_in_within(most_turns: u32, call: fn(&Shared)) {
    let mut builder = Builder::new();
    builder.preemption_bound = Some(0);
    builder.check(move || {
        let (owner, _) = open();
        let (mut turns, mut other) = (0, None);
        (&*owner.shared).until(None, &[0], |engine| {
            engine.is_flooded = true;
            if turns == 1 {
                other = Some(beside(&owner, call));
                // It runs until it waits for the lock.
                yield_now();
            }
            assert!(turns <= most_turns, "the leader keeps the lock");
            turns += 1;
            engine.ops.collect(0)
        });
        other.unwrap().join().unwrap();
    });
}

#[test]
fn a_busy_leader_lets_a_caller_in() {
    let_in_within(2, |mut shared| shared.with(|engine| engine.abort(0, Error::Cancelled)));
}

#[test]
fn a_busy_leader_lets_a_follower_in() {
    let_in_within(18, |mut shared| {
        let mut has_followed = false;
        let ready = |engine: &mut Engine| {
            std::mem::replace(&mut has_followed, true).then(|| engine.abort(0, Error::Cancelled))
        };
        shared.until(None, &[], ready);
    });
}
