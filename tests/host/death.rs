//! A death fails that peer's operations, and only those.

use nearwire::ErrorKind::PeerLost;
use nearwire::{from, from_any, to};

use crate::common::*;
use crate::giving_up::{receive_the_start, send_the_start};

#[test]
fn a_peer_that_dies_with_both_lanes_full_fails_only_its_own_operations() {
    Cast::new(3).mortal(2).run(|me| {
        let mut endpoint = me.join();
        me.meet("joined");
        if me.rank == 1 {
            return swap_every_way(&mut endpoint, 0);
        }
        if me.rank == 2 {
            let start = |tag| endpoint.isend(pattern(tag, 8), to(0).tag(tag));
            let sends: Vec<_> = (0..200).map(start).collect();
            me.post("complete", &[sends.iter().filter_map(|send| send.result()).count() as u8]);
            me.await_death();
        }
        let complete = me.take("complete")[0];
        assert!((1..200).contains(&complete));
        let mut pending: Vec<_> = (0..200).map(|_| endpoint.isend(vec![0_u8; 8], to(2))).collect();
        pending.retain(|send| send.result().is_none());
        pending.push(endpoint.isend(vec![0; MIB], to(2)));
        pending.push(endpoint.irecv(vec![0; 8], from(2).space(1)));
        me.kill(2);
        for request in &mut pending {
            let error = fails(endpoint.wait(request), PeerLost, &["rank 2", "exited"]);
            assert_eq!(error.peer(), Some(2));
        }
        (0..complete.into()).for_each(|tag| _ = expect(&mut endpoint, from(2), tag, 8));
        fails(endpoint.recv(&mut [0_u8; 8], from(2)), PeerLost, &["receive from rank 2"]);
        fails(endpoint.send("late", to(2).tag(7)), PeerLost, &["send to rank 2 (tag 7)"]);
        fails(endpoint.probe(from(2)), PeerLost, &["rank 2"]);
        swap_every_way(&mut endpoint, 1);
    });
}

#[test]
fn a_death_midway_is_never_a_success() {
    for victim in 0..2 {
        staged_only(2).mortal(victim).run(|me| {
            let mut endpoint = me.join();
            let mut request = [send_the_start, receive_the_start][me.rank](me, &mut endpoint);
            me.meet("midway");
            if me.rank == victim {
                me.await_death();
            }
            me.kill(victim);
            let words: &[_] = if victim == 0 { &["exited", "of 8 MiB"] } else { &["exited"] };
            fails(endpoint.wait(&mut request), PeerLost, words);
        });
    }
}

#[test]
fn a_message_that_died_with_its_sender_fails_its_receive_in_its_place() {
    for seen in [false, true] {
        Cast::new(2).mortal(0).run(|me| {
            let mut endpoint = me.join();
            if me.rank == 0 {
                let _large = endpoint.isend(pattern(1, MIB), to(1).tag(1));
                give(&mut endpoint, 1, 2, 10);
                me.tell("sent");
                me.await_death();
            }
            me.take("sent");
            if seen {
                endpoint.peek(from(0).tag(2)).unwrap();
            }
            me.kill(0);
            fails(endpoint.recv(&mut vec![0_u8; MIB], from_any()), PeerLost, &["exited"]);
            expect(&mut endpoint, from_any(), 2, 10);
            fails(endpoint.recv(&mut [0_u8], from_any()), PeerLost, &["every other rank"]);
        });
    }
}

#[test]
fn every_kind_of_wait_for_any_rank_fails_once_all_the_others_are_lost() {
    Cast::new(2).mortal(0).run(|me| {
        let endpoint = me.join().into_shared();
        if me.rank == 0 {
            me.await_death();
        }
        let (words, own) = (["every other rank"], from(1).tag(9));
        let (future, mut own) =
            (endpoint.recv_vec_async::<u8>(from_any()), endpoint.irecv(vec![0_u8], own));
        std::thread::scope(|threads| {
            threads.spawn(|| fails(endpoint.recv(&mut [0_u8], from_any()), PeerLost, &words));
            threads.spawn(|| fails(endpoint.probe(from_any()), PeerLost, &words));
            me.kill(0);
        });
        fails(block_on(future), PeerLost, &words);
        fails(block_on(endpoint.probe_async(from_any())), PeerLost, &words);
        fails(endpoint.peek(from_any().timeout(std::time::Duration::MAX)), PeerLost, &words);

        // What it sends to itself still arrives, and a receive that nobody waits for stays.
        let mut any = endpoint.irecv(vec![0_u8], from_any());
        assert!(endpoint.test(&mut any).is_none() && endpoint.test(&mut own).is_none());
        endpoint.send(&[7_u8], to(1).tag(9)).unwrap();
        endpoint.send(&[8_u8], to(1)).unwrap();
        endpoint.wait(&mut any).and(endpoint.wait(&mut own)).unwrap();
        assert_eq!([own, any].map(|it| it.into_buffer().unwrap()), [[7], [8]]);
    });
}

#[test]
fn a_stopped_peer_is_alive() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        me.meet("joined");
        if me.rank == 0 {
            me.stop(1);
            let mut receive = endpoint.irecv(vec![0_u8], from(1).space(1));
            assert!(endpoint.wait_for(&mut receive, BRIEF * 15).is_none());
            assert_eq!(endpoint.peers().unwrap(), [1]);
            me.resume(1);
        }
        swap_every_way(&mut endpoint, me.other());
    });
}
