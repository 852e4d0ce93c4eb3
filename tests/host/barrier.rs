//! Nobody leaves a barrier before everybody has come.

use nearwire::{ErrorKind, from_any};

use crate::common::*;

#[test]
fn a_barrier_holds_every_rank_of_any_size_of_job() {
    for size in [1, 2, 3, 5, 6, 7] {
        ranks(size, |me| {
            let mut endpoint = me.join();
            for round in 0..25 {
                me.tell(&format!("{round}-{}", me.rank));
                endpoint.barrier().unwrap();
                assert!((0..size).all(|rank| me.is_posted(&format!("{round}-{rank}"))));
                assert_eq!(endpoint.try_peek(from_any()).unwrap(), None);
            }
        });
    }
}

#[test]
fn a_dead_rank_fails_the_barrier_for_all_and_is_named() {
    for size in [2, 3, 6] {
        Cast::new(size).mortal(1).run(|me| {
            let mut endpoint = me.join();
            endpoint.barrier().unwrap();
            me.meet("met");
            if me.rank == 1 {
                me.die();
            }
            for _ in 0..2 {
                let error = fails(endpoint.barrier(), ErrorKind::PeerLost, &["barrier", "rank 1"]);
                assert_eq!(error.peer(), Some(1));
            }
            me.tell(&format!("failed-{}", me.rank));
            let survivors = (0..size).filter(|rank| *rank != 1);
            survivors.for_each(|rank| drop(me.take(&format!("failed-{rank}"))));
        });
    }
}

#[test]
fn a_barrier_that_timed_out_goes_on_and_counts_once() {
    ranks(3, |me| {
        let mut endpoint = me.join();
        for round in 0..3 {
            if me.rank != round {
                for _ in 0..2 {
                    fails(endpoint.barrier_for(BRIEF), ErrorKind::TimedOut, &["barrier"]);
                }
            }
            me.meet(&format!("late-{round}"));
            endpoint.barrier_for(AMPLE).unwrap();
        }
    });
}
