//! How a lane passes between unwatched, warm and hot while its sender is at work.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use nearwire_shm::model::{self, Rank};
use nearwire_shm::{Layout, Mailbox};

use crate::support::*;

/// Gives a rank a heavy fence that counts its calls, and `works` or fails.
fn count_fences(rank: &mut Rank, works: bool) -> Arc<AtomicUsize> {
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&calls);
    let spare = Mailbox::new(rank.inbox.clone(), Layout::tiny(1).unwrap());
    rank.mailbox = std::mem::replace(&mut rank.mailbox, spare).with_heavy_fence(move || {
        // Relaxed, as are the loads of it: loom's threads are one real thread.
        counter.fetch_add(1, Relaxed);
        works && model::heavy_fence()
    });
    calls
}

#[test]
fn a_lane_that_turns_hot_loses_nothing() {
    explore_ends(Some(2), [false, true], || {
        let [mut receiver, mut sender] = pair(Lane::Off);
        let calls = count_fences(&mut receiver, true);
        let sending = spawn(move || (0..3).for_each(|kind| send(&mut sender, kind, SHORT)));
        (0..3).for_each(|kind| assert_eq!(receiver.receive(), record(1, kind, SHORT)));
        sending.join().unwrap();
        calls.load(Relaxed) != 0
    });
}

#[test]
fn a_failing_heavy_fence_loses_nothing() {
    explore_ends(Some(2), [0, 1], || {
        let [mut receiver, mut sender] = pair(Lane::Hot);
        let calls = count_fences(&mut receiver, false);
        let sending = spawn(move || (0..2).for_each(|kind| send(&mut sender, kind, SHORT)));
        (0..2).for_each(|kind| assert_eq!(receiver.receive(), record(1, kind, SHORT)));
        sending.join().unwrap();
        calls.load(Relaxed)
    });
}

/// A sweep drops three hot lanes, one of which is being written.
fn sweep(fence_works: bool) {
    explore(Some(4), move || {
        let [mut receiver, mut sender, mut second, mut third] = quiet_ranks();
        let calls = count_fences(&mut receiver, fence_works);
        for rank in [&mut sender, &mut second, &mut third] {
            pass(rank, &mut receiver, SHORT);
        }
        receiver.mailbox.sweep();
        let sending = spawn(move || send(&mut sender, 0, SHORT));
        receiver.mailbox.sweep();
        assert_eq!(calls.load(Relaxed), 1);
        assert_eq!(receiver.receive(), record(1, 0, SHORT));
        sending.join().unwrap();
    });
}

#[test]
fn a_sweep_loses_nothing() {
    sweep(true);
}

#[test]
fn a_sweep_whose_heavy_fence_fails_loses_nothing() {
    sweep(false);
}
