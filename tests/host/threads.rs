//! Many threads on one shared endpoint.

use std::thread;

use nearwire::{Endpoint, ErrorKind, Rung, from, from_any, to};

use crate::common::*;

#[test]
fn eight_threads_send_probe_receive_and_test_at_once() {
    ranks(2, |me| {
        let (endpoint, peer) = (&me.join().into_shared(), me.other());
        let work = |space: u32| {
            for round in 0..48 {
                let ((len, rung), wanted) = (WAYS[round % 4], from(peer).space(space));
                let seed = u64::from(space) << 32 | round as u64;
                let mut send = endpoint.isend(pattern(seed, len), to(peer).space(space));
                let mut bytes = vec![0_u8; len];
                let status = match round % 3 {
                    0 => endpoint.recv(&mut bytes, wanted),
                    1 => endpoint.recv(&mut bytes, endpoint.probe(wanted).unwrap().claimed()),
                    _ => {
                        let mut receive = endpoint.irecv(bytes, wanted);
                        until(|| endpoint.test(&mut receive).is_some());
                        let status = receive.result().unwrap();
                        bytes = receive.into_buffer().unwrap();
                        status
                    }
                };
                assert_eq!(status.map(|it| (it.len(), it.rung())).unwrap(), (len, rung));
                assert_pattern(&bytes, seed);
                endpoint.wait(&mut send).unwrap();
            }
        };
        thread::scope(|threads| (0..8).for_each(|space| drop(threads.spawn(move || work(space)))));
        endpoint.barrier().unwrap();
    });
}

#[test]
fn threads_that_compete_for_messages_get_each_exactly_once() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        let len = |tag: u64| WAYS[tag as usize % 4].0;
        if me.rank == 0 {
            return (0..400).for_each(|tag| _ = give(&mut endpoint, 1, tag, len(tag)));
        }
        let endpoint = endpoint.into_shared();
        let take = |_| {
            let (bytes, status) = endpoint.recv_vec::<u8>(from_any()).unwrap();
            assert_eq!(bytes.len(), len(status.tag()));
            assert_pattern(&bytes, status.tag());
            status.tag()
        };
        let mut tags: Vec<u64> = thread::scope(|threads| {
            let takers = [(); 8].map(|()| threads.spawn(|| (0..50).map(take).collect::<Vec<_>>()));
            takers.into_iter().flat_map(|taker| taker.join().unwrap()).collect()
        });
        tags.sort_unstable();
        assert!(tags.into_iter().eq(0..400));
    });
}

#[test]
fn a_sleeping_thread_keeps_no_other_from_the_endpoint() {
    ranks(1, |_| {
        let mut endpoint = Endpoint::open().unwrap();
        let mut earlier = endpoint.irecv(vec![0_u8; MIB], from(0).tag(1));
        let endpoint = endpoint.into_shared();
        thread::scope(|threads| {
            let sleeper = threads.spawn(|| endpoint.wait(&mut earlier).unwrap());
            let late = endpoint.recv(&mut [0_u8], from(0).tag(2).timeout(BRIEF));
            fails(late, ErrorKind::TimedOut, &[]);
            endpoint.send(&pattern(1, MIB), to(0).tag(1)).unwrap();
            assert_eq!(sleeper.join().unwrap().rung(), Rung::Local);
        });
        assert_pattern(&earlier.into_buffer().unwrap(), 1);
    });
}

#[test]
fn a_death_wakes_every_thread_that_waits_for_that_peer() {
    Cast::new(2).mortal(1).run(|me| {
        let endpoint = me.join().into_shared();
        if me.rank == 1 {
            (0..4).for_each(|_| _ = endpoint.probe(from(0)).unwrap());
            me.die();
        }
        let send = || fails(endpoint.send("x", to(1).synchronous()), ErrorKind::PeerLost, &[]);
        let receive = || fails(endpoint.recv(&mut [0_u8], from(1)), ErrorKind::PeerLost, &[]);
        thread::scope(|threads| {
            for _ in 0..4 {
                threads.spawn(receive);
                threads.spawn(send);
            }
        });
    });
}
