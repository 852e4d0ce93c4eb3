//! Many ranks, many messages and long ones.

use std::time::Duration;

use memmap2::{Advice, MmapMut};
use nearwire::{Rung, from, from_any, to};

use crate::common::*;

#[test]
fn each_of_288_ranks_reaches_every_other() {
    const SIZE: usize = 288;
    let cast = Cast::new(SIZE).env("NEARWIRE_JOIN_TIMEOUT", "280s");
    cast.deadline(Duration::from_secs(300)).run(|me| {
        let mut endpoint = me.join();
        let seed = |source, target| (source * SIZE + target) as u64;
        for peer in (1..SIZE).map(|step| (me.rank + step) % SIZE) {
            assert_eq!(give(&mut endpoint, peer, seed(me.rank, peer), 100).rung(), Rung::Inline);
        }
        for peer in (0..SIZE).filter(|peer| *peer != me.rank) {
            expect(&mut endpoint, from(peer), seed(peer, me.rank), 100);
        }
        endpoint.barrier().unwrap();
    });
}

#[test]
fn six_ranks_keep_every_byte_and_the_order_of_many_small_messages() {
    ranks(6, |me| {
        let mut endpoint = me.join();
        let len = |count: u64| (count * 37 % 300) as usize;
        let seed = |source: usize, count: u64| count << 8 | source as u64;
        let (mut counts, mut bytes) = ([0; 6], [0_u8; 300]);
        for batch in 0..200 {
            for count in batch * 50..(batch + 1) * 50 {
                for peer in (0..6).filter(|peer| *peer != me.rank) {
                    give(&mut endpoint, peer, seed(me.rank, count), len(count));
                }
            }
            for _ in 0..5 * 50 {
                let status = endpoint.recv(&mut bytes, from_any()).unwrap();
                let (peer, count) = (status.peer(), counts[status.peer()]);
                assert_eq!((status.tag(), status.len()), (seed(peer, count), len(count)));
                assert_pattern(&bytes[..status.len()], status.tag());
                counts[peer] += 1;
            }
        }
    });
}

/// The huge messages are zeros, which cost their sender no memory, with a mark in each stride.
const STRIDE: usize = 16 * MIB - 1;
const MARK: usize = 64;

#[test]
fn lengths_past_two_and_four_gib_arrive_whole() {
    let lens = [(2 << 30) + 1, (4 << 30) + 1];
    Cast::new(2).deadline(Duration::from_secs(300)).run(|me| {
        let mut bytes = MmapMut::map_anon(lens[1]).unwrap();
        // This only spares a million page faults, so it may fail.
        let _ = bytes.advise(Advice::HugePage);
        for (rungs, rung) in [("all", Rung::KernelCopy), ("staged", Rung::Staged)] {
            let mut endpoint = me.builder().set("rungs", rungs).open().unwrap();
            for len in lens {
                let message = &mut bytes[..len];
                let status = match me.rank {
                    0 => send_marked(&mut endpoint, message),
                    _ => receive_marked(&mut endpoint, message),
                };
                assert_eq!((status.len(), status.rung()), (len, rung));
            }
        }
    });
}

fn send_marked(endpoint: &mut nearwire::Endpoint, message: &mut [u8]) -> nearwire::Status {
    for (seed, stride) in (0..).zip(message.chunks_mut(STRIDE)) {
        stride[..MARK].copy_from_slice(&pattern(seed, MARK));
    }
    endpoint.send(message, to(1)).unwrap()
}

fn receive_marked(endpoint: &mut nearwire::Endpoint, message: &mut [u8]) -> nearwire::Status {
    message.fill(0xee);
    let status = endpoint.recv(message, from(0)).unwrap();
    let zeros = vec![0; STRIDE];
    for (seed, stride) in (0..).zip(message.chunks(STRIDE)) {
        assert_pattern(&stride[..MARK], seed);
        assert!(stride[MARK..] == zeros[MARK..stride.len()], "stride {seed} is wrong");
    }
    status
}
