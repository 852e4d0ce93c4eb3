//! Very many messages, each checked, with no growth in memory.

use std::time::Duration;

use nearwire::{from, to};

use crate::measure::{self, reported};
use crate::support::{Cast, Rank};

/// Each rank sends this many, and then receives as many. So some are expected and some are not.
const BATCH: u64 = 500;
const LONGEST: usize = 40_000;
const SLACK_KIB: u64 = 1024;

/// The 8-byte words of a message: mostly one slot, and now and then several, staging or a transfer.
fn words(number: u64) -> usize {
    match number {
        _ if number.is_multiple_of(10_000) => LONGEST,
        _ if number.is_multiple_of(499) => 600,
        _ if number.is_multiple_of(61) => 40,
        _ => number as usize % 4,
    }
}

fn word(sender: usize, number: u64, at: usize) -> u64 {
    (number << 17 | (at as u64) << 1 | sender as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[test]
fn memory_stays_flat_over_very_many_checked_messages() {
    let batches = measure::size("STRESS_MESSAGES", 1_000_000).div_ceil(2 * BATCH);
    let cast = Cast::new(2).deadline(Duration::from_secs(120 + batches / 20));
    let logs = cast.run(|rank| exchange(rank, batches)).unwrap();
    let [count, warm, end] = ["received", "warm", "end"].map(|word| reported(&logs, word));
    let count: u64 = count.iter().sum();
    println!("{count} messages; resident KiB by rank: {warm:?} after a tenth, {end:?} at the end");
    assert_eq!(count, 2 * BATCH * batches);
    assert!(warm.iter().zip(end).all(|(warm, end)| end <= warm + SLACK_KIB));
}

fn exchange(rank: &Rank, batches: u64) {
    let (mut endpoint, peer) = (rank.join(), 1 - rank.rank);
    let resident = || measure::status(rustix::process::getpid(), "VmRSS");
    let mut buffer = vec![0_u64; LONGEST];
    for batch in 0..batches {
        let (numbers, mut long) = (batch * BATCH..(batch + 1) * BATCH, None);
        for number in numbers.clone() {
            let (message, to) = (&mut buffer[..words(number)], to(peer).tag(number));
            message.iter_mut().enumerate().for_each(|(at, it)| *it = word(rank.rank, number, at));
            match message.len() {
                LONGEST => long = Some(endpoint.isend(message.to_vec(), to)),
                _ => _ = endpoint.send(message, to).unwrap(),
            }
        }
        for number in numbers {
            let status = endpoint.recv(&mut buffer, from(peer).tag_ignoring(0, u64::MAX)).unwrap();
            assert_eq!((status.tag(), status.len()), (number, 8 * words(number)));
            assert!((0..words(number)).all(|at| buffer[at] == word(peer, number, at)), "{number}");
        }
        if let Some(mut send) = long {
            endpoint.wait(&mut send).unwrap();
        }
        if batch == batches / 10 {
            eprintln!("warm {}", resident());
        }
    }
    eprintln!("end {}\nreceived {}", resident(), endpoint.counters().unwrap().received());
}
