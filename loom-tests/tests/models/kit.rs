//! The kit itself: it must allow what real memory allows, and no more.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use nearwire_shm::Memory;
use nearwire_shm::model::{self, Region};

use crate::support::*;

#[test]
fn words_and_bytes_overlay() {
    explore(ALL, || {
        let region = Region::new(128);
        region.write(60, &[0xff; 6]);
        assert_eq!(region.load(64, Relaxed), 0xffff);
        region.store(64, 0x0201, Relaxed);
        let mut bytes = [0; 4];
        region.slice(62, 8).read(1, &mut bytes);
        assert_eq!(bytes, [0xff, 1, 2, 0]);
    });
}

/// Each of two threads stores, fences and loads the other's word. Returns what they saw.
fn store_buffering(ours: fn(), theirs: fn()) -> [u64; 2] {
    let region = Region::new(16);
    let side = move |at: usize, fence: fn()| {
        region.store(at, 1, Relaxed);
        fence();
        region.load(8 - at, Relaxed)
    };
    let other = side.clone();
    let other = spawn(move || other(8, theirs));
    [side(0, ours), other.join().unwrap()]
}

#[test]
fn a_light_fence_pairs_with_a_heavy_one() {
    let heavy = || assert!(model::heavy_fence());
    explore_ends(ALL, [[0, 1], [1, 0], [1, 1]], move || {
        store_buffering(Region::light_fence, heavy)
    });
}

#[test]
fn a_light_fence_pairs_with_no_other() {
    for other in [Region::light_fence as fn(), || Region::fence(SeqCst)] {
        let ends = [[0, 0], [0, 1], [1, 0], [1, 1]];
        explore_ends(ALL, ends, move || store_buffering(Region::light_fence, other));
    }
}

#[test]
fn a_load_can_see_a_write_that_follows_the_writers_own_load() {
    explore_ends(ALL, [0, 1], || {
        let word = Region::new(8);
        let theirs = word.clone();
        let writer = spawn(move || theirs.store(0, theirs.load(0, Relaxed) + 1, Relaxed));
        let seen = word.load(0, Relaxed);
        writer.join().unwrap();
        seen
    });
}

#[test]
fn a_long_body_passes_between_ranks_that_were_made_for_it() {
    explore(Some(2), || {
        let [mut receiver, mut sender] = model::ranks_for_bodies(1024);
        let sending = spawn(move || send(&mut sender, 7, 1024));
        assert_eq!(receiver.receive(), record(1, 7, 1024));
        sending.join().unwrap();
    });
}

#[test]
#[should_panic = "a body of 1024 bytes is past this model's limit of 128"]
fn a_body_that_is_too_long_is_told_the_limit() {
    explore(ALL, || {
        let [_receiver, mut sender] = model::ranks();
        send(&mut sender, 7, 1024);
    });
}
