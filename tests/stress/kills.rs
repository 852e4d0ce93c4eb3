//! A random rank is killed at a random instant.

use std::thread;
use std::time::Duration;

use nearwire::{Endpoint, Rung};
use rustix::process::Signal;

use crate::measure::{self, agreed, now, random, reported, shared_mappings, take_number};
use crate::support::{Cast, Rank};
use crate::traffic::{ROUND, Traffic};

const RANKS: usize = 3;

#[test]
fn survivors_of_a_kill_at_any_instant_finish_with_right_bytes_and_keep_nothing() {
    let mut logs = Vec::new();
    for _ in 0..measure::size("STRESS_KILLS", 36) {
        let cast = (0..RANKS).fold(Cast::new(RANKS), Cast::mortal);
        logs.extend(cast.run(play).into_iter().flatten());
    }
    let delays = reported(&logs, "delay");
    assert_eq!(delays.len(), logs.len() / RANKS * (RANKS - 1), "a survivor did not finish");
    for rung in Rung::ALL {
        let count: u64 = reported(&logs, rung.name()).iter().sum();
        println!("{rung}: {count} messages");
        assert_ne!(count, 0, "nothing went by {rung}");
    }
    assert!(measure::report_delays("under traffic", delays), "a loss was heard of too late");
}

fn play(rank: &Rank) {
    let victim = agreed(rank, "victim") % RANKS;
    let (killer, witness) = ((victim + 1) % RANKS, (victim + 2) % RANKS);
    // A process keeps the segments of its own heap.
    drop(Endpoint::open().unwrap().alloc::<u8>(1));
    let before = (measure::descriptors(), shared_mappings());
    let mut traffic = Traffic::join(rank);
    rank.post(&format!("joined-{}", rank.rank), &[]);
    thread::scope(|threads| {
        if rank.rank == killer {
            threads.spawn(|| kill(rank, victim));
        }
        while traffic.lost.is_none() {
            traffic.step();
        }
    });
    let (lost, heard) = traffic.lost.unwrap();
    assert_eq!(lost, victim);

    let other = killer + witness - rank.rank;
    let enough = traffic.exchanged(other) + ROUND;
    // Neither may end its streams before the other has had its round.
    while traffic.exchanged(other) < enough {
        traffic.step();
    }
    rank.post(&format!("served-{}", rank.rank), &[]);
    while !rank.is_posted(&format!("served-{other}")) {
        traffic.step();
    }
    traffic.finish();

    // The dead rank's inbox goes while the endpoint lives. What is shared has no name to outlast it.
    while shared_mappings().iter().filter(|it| it.contains("nearwire-inbox")).count() >= RANKS {
        traffic.step();
    }
    for mapping in shared_mappings() {
        assert!(mapping.ends_with("(deleted)") || before.1.contains(&mapping), "{mapping}");
    }
    let counters = traffic.endpoint.counters().unwrap();
    traffic.close();
    assert_eq!((measure::descriptors(), shared_mappings()), before);
    Rung::ALL.iter().for_each(|rung| eprintln!("{rung} {}", counters.received_by(*rung)));
    eprintln!("delay {}", heard - take_number(rank, "killed"));
}

fn kill(rank: &Rank, victim: usize) {
    (0..RANKS).for_each(|other| drop(rank.take(&format!("joined-{other}"))));
    let pid = rank.pid_of(victim);
    thread::sleep(Duration::from_micros(random(30_000)));
    let at = now();
    rustix::process::kill_process(pid, Signal::KILL).unwrap();
    rank.post("killed", &at.to_le_bytes());
}
