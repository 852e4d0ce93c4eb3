//! A future that is dropped loses no message, at whatever point.

use std::sync::Arc;
use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use nearwire::{Endpoint, ErrorKind, Rung, SharedEndpoint, from, from_any, to};

use crate::common::*;
use crate::futures::park;

/// Has a future end, by `cause`, and drops it unseen.
fn drop_when_ended(mut future: impl Future + Unpin, cause: impl FnOnce()) {
    let (bell, woken) = channel();
    park(&mut future, move || bell.send(()).unwrap());
    cause();
    woken.recv().unwrap();
}

#[track_caller]
fn take(endpoint: &SharedEndpoint, tag: u64, len: usize) -> Rung {
    let (bytes, status) = endpoint.recv_vec::<u8>(from_any()).unwrap();
    assert_eq!((status.tag(), status.data(), bytes), (tag, 7, pattern(tag, len)));
    status.rung()
}

#[test]
fn a_message_that_had_arrived_keeps_its_place_even_when_its_sender_has_gone() {
    ranks(2, |me| {
        let endpoint = me.join().into_shared();
        let cases =
            (0..).step_by(3).zip([WAYS, WAYS].concat().into_iter().chain([(0, Rung::Inline)]));
        if me.rank == 1 {
            for (tag, (len, _)) in cases {
                me.take(&format!("go-{tag}"));
                for (tag, len) in [(tag, 1), (tag + 1, len), (tag + 2, 1)] {
                    endpoint.send(&pattern(tag, len), to(0).tag(tag).data(7)).unwrap();
                }
            }
            return;
        }
        for (tag, (len, _)) in cases.clone() {
            let (wanted, go) = (from(1).tag(tag + 1), || me.tell(&format!("go-{tag}")));
            match tag < 12 {
                true => drop_when_ended(endpoint.recv_async(vec![0_u8; len + 9], wanted), go),
                false => drop_when_ended(endpoint.recv_vec_async::<u8>(wanted), go),
            }
        }
        fails(endpoint.probe(from(1).space(1)), ErrorKind::PeerLost, &[]);
        for (tag, (len, rung)) in cases {
            take(&endpoint, tag, 1);
            assert_eq!(take(&endpoint, tag + 1, len), rung);
            take(&endpoint, tag + 2, 1);
        }
        let counters = endpoint.counters().unwrap();
        assert_eq!((counters.sent(), counters.received()), (0, 27));
    });
}

#[test]
fn a_stream_arrives_whole_and_in_order_through_futures_that_are_dropped_at_random() {
    on_each_large_rung(|me, _| {
        let (endpoint, len) = (me.join().into_shared(), |tag| WAYS[tag as usize % 4].0);
        for tag in 0..200 {
            if me.rank == 1 {
                endpoint.send(&pattern(tag, len(tag)), to(0).tag(tag).data(7)).unwrap();
                continue;
            }
            for dice in pattern(tag, 3) {
                let _future: Box<dyn Send> = match dice % 3 {
                    0 => Box::new(endpoint.recv_async(vec![0_u8; 2 * MIB], from(1))),
                    1 => Box::new(endpoint.recv_vec_async::<u8>(from_any())),
                    _ => Box::new(endpoint.probe_async(from(1))),
                };
                thread::sleep(Duration::from_micros(u64::from(dice.saturating_sub(100))));
            }
            take(&endpoint, tag, len(tag));
        }
        endpoint.barrier().unwrap();
    });
}

#[test]
fn a_claim_outlives_its_dropped_receive_and_a_truncation_is_reported() {
    ranks(1, |_| {
        let endpoint = Endpoint::open().unwrap().into_shared();
        let send = || _ = endpoint.send("abc", to(0)).unwrap();
        drop_when_ended(endpoint.probe_async(from(0)), send);
        let message = endpoint.try_probe(from(0)).unwrap().unwrap();
        drop(endpoint.probe_async(message.claimed()));
        drop(endpoint.recv_async(vec![0_u8; 3], message.claimed()));
        assert!(endpoint.try_peek(from(0)).unwrap().is_none());
        assert_eq!(endpoint.recv_vec::<u8>(message.claimed()).unwrap().0, b"abc");

        drop_when_ended(endpoint.recv_async(vec![0_u8; 2], from(0)), send);
        fails(endpoint.recv(&mut [0_u8; 3], from(0)), ErrorKind::Withdrawn, &["dropped", "short"]);
    });
}

#[test]
fn a_dropped_send_goes_on_with_no_more_calls_and_frees_its_buffer() {
    staged_only(2).run(|me| {
        let mut endpoint = me.join();
        if me.rank == 1 {
            me.take("dropped");
            return assert_eq!(expect(&mut endpoint, from(0), 1, 8 * MIB).rung(), Rung::Staged);
        }
        let (endpoint, buffer) = (endpoint.into_shared(), Arc::new(pattern(1, 8 * MIB)));
        drop(endpoint.send_async(Arc::clone(&buffer), to(1).tag(1)));
        me.tell("dropped");
        until(|| Arc::strong_count(&buffer) == 1);
    });
}

#[test]
fn the_next_call_goes_on_with_a_dropped_barrier() {
    ranks(2, |me| {
        let endpoint = me.join().into_shared();
        if me.rank == 0 {
            drop(endpoint.barrier_async());
            drop_when_ended(endpoint.barrier_async(), || me.tell("entered"));
        }
        me.take("entered");
        endpoint.barrier().unwrap();
        if me.rank == 0 {
            fails(endpoint.barrier_for(BRIEF), ErrorKind::TimedOut, &[]);
        }
        me.meet("between");
        block_on(endpoint.barrier_async()).unwrap();
    });
}
