//! Sleeping until a record, space or a notification comes. A lost wake-up is a deadlock.

use std::sync::atomic::Ordering::Relaxed;

use nearwire_shm::model::Rank;
use nearwire_shm::{Full, Memory};

use crate::support::*;

const LANES: [Lane; 3] = [Lane::Off, Lane::Warm, Lane::Hot];

#[test]
fn a_record_wakes_its_receiver() {
    for lane in LANES {
        explore(Some(3), move || {
            let [mut receiver, mut sender] = pair(lane);
            let sending = spawn(move || (0..2).for_each(|kind| send(&mut sender, kind, SHORT)));
            (0..2).for_each(|kind| assert_eq!(receiver.receive(), record(1, kind, SHORT)));
            sending.join().unwrap();
        });
    }
}

#[test]
fn a_notification_wakes_its_receiver() {
    for lane in LANES {
        explore(ALL, move || {
            let [mut receiver, sender] = pair(lane);
            let sending = spawn(move || {
                sender.mailbox.pair_words(0, false).unwrap().store(0, 5, Relaxed);
                sender.mailbox.notify(0);
            });
            let words = receiver.mailbox.pair_words(1, true).unwrap();
            assert_eq!(receiver.wait(|_| Some(words.load(0, Relaxed)).filter(|it| *it != 0)), 5);
            sending.join().unwrap();
        });
    }
}

/// Whether the freeing side fences depends on how the *sleeper* watches the opposite lane.
#[test]
fn freed_space_wakes_its_sender() {
    for opposite in LANES {
        explore(Some(4), move || {
            let [mut sleeper, mut reader] = pair(opposite);
            for kind in 0..3 {
                sleeper.send(1, kind, &body(kind, SHORT)).unwrap();
            }
            assert_eq!(sleeper.mailbox.send(1, 3, &[], &[]), Err(Full::Lane));
            let reading = spawn(move || {
                assert!(reader.poll());
                reader
            });
            sleeper.send(1, 3, &body(3, SHORT)).unwrap();
            let expected: Vec<_> = (0..4).map(|kind| record(0, kind, SHORT)).collect();
            assert_eq!(drain(&mut reading.join().unwrap()), expected);
        });
    }
}

#[test]
fn two_ranks_that_fill_each_others_lanes_both_finish() {
    explore(Some(1), || {
        let exchange = |mut rank: Rank, peer| {
            (0..2).for_each(|kind| _ = rank.send(peer, kind, &body(kind, LONG)).unwrap());
            (0..2).for_each(|kind| assert_eq!(rank.receive(), record(peer, kind, LONG)));
        };
        let [first, second] = quiet_ranks();
        let other = spawn(move || exchange(second, 0));
        exchange(first, 1);
        other.join().unwrap();
    });
}
