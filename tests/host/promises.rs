//! Any number of sends may wait: past the table of exposures, their messages are promised.

use nearwire::ErrorKind::{Cancelled, PeerLost, TimedOut};
use nearwire::{Endpoint, from, from_any, to};

use crate::common::*;
use crate::parts::{read_all, start};

const MANY: u64 = 300_000;

fn send_many(endpoint: &mut Endpoint) {
    (0..MANY).for_each(|n| drop(endpoint.isend(vec![n], to(1).synchronous())));
}

#[test]
fn sends_past_the_table_keep_their_order_and_can_be_received_in_any() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        if me.rank == 0 {
            send_many(&mut endpoint);
            let mut cancelled = endpoint.isend(pattern(0, MIB), to(1).tag(1));
            endpoint.cancel(&cancelled).unwrap();
            fails(endpoint.wait(&mut cancelled), Cancelled, &[]);
            let mut last = endpoint.isend(pattern(1, MIB), to(1).tag(1));
            let mut parts = start(&mut endpoint, 1, &[10, MIB]);
            endpoint.barrier().unwrap();
            me.take("gave up");
            endpoint.wait(&mut last).and(endpoint.wait(&mut parts)).unwrap();
            return endpoint.close().unwrap();
        }
        endpoint.barrier().unwrap();
        fails(endpoint.recv(&mut vec![0_u8; MIB], from(0).tag(1).timeout(BRIEF)), TimedOut, &[]);
        let message = endpoint.probe(from(0).tag(5)).unwrap();
        me.tell("gave up");
        expect(&mut endpoint, from(0).tag(1), 1, MIB);
        read_all(&mut endpoint, &message, &[10, MIB]);
        endpoint.consume(message).unwrap();
        let receives: Vec<_> = (0..MANY).map(|_| endpoint.irecv(vec![0_u64], from(0))).collect();
        for (n, mut receive) in (0..).zip(receives) {
            endpoint.wait(&mut receive).unwrap();
            assert_eq!(receive.into_buffer().unwrap(), [n]);
        }
    });
}

#[test]
fn a_dead_senders_promises_fail_their_receives() {
    Cast::new(3).mortal(0).run(|me| {
        let mut endpoint = me.join();
        if me.rank == 0 {
            send_many(&mut endpoint);
            let _sends = [1, 2].map(|tag| endpoint.isend(pattern(1, MIB), to(1).tag(tag)));
            endpoint.barrier().unwrap();
            me.tell("away");
            me.await_death();
        }
        endpoint.barrier().unwrap();
        if me.rank == 1 {
            me.take("away");
            let mut waiting = endpoint.irecv(vec![0_u8; MIB], from_any().tag(1));
            me.kill(0);
            fails(endpoint.wait(&mut waiting), PeerLost, &["exited"]);
            fails(endpoint.recv_vec::<u8>(from_any().tag(2)), PeerLost, &["exited"]);
            me.tell("done");
        }
        me.take("done");
    });
}
