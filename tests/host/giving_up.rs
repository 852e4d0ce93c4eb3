//! Cancels and timeouts need no help from the peer, and lose no message.

use nearwire::ErrorKind::{Cancelled, TimedOut, Withdrawn};
use nearwire::{Endpoint, Request, Rung, from, from_any, to};

use crate::common::*;

const LONG: usize = 8 * MIB;

/// Rank 0's part in getting a staged message under way and no further.
pub fn send_the_start(me: &Rank, endpoint: &mut Endpoint) -> Request<Vec<u8>> {
    let mut send = endpoint.isend(pattern(1, LONG), to(1).tag(1));
    me.take("asked");
    assert!(endpoint.test(&mut send).is_none());
    me.tell("begun");
    me.take("arriving");
    send
}

/// Rank 1's part.
pub fn receive_the_start(me: &Rank, endpoint: &mut Endpoint) -> Request<Vec<u8>> {
    endpoint.peek(from(0)).unwrap();
    let mut receive = endpoint.irecv(vec![0_u8; LONG], from(0));
    assert!(endpoint.test(&mut receive).is_none());
    me.tell("asked");
    me.take("begun");
    assert!(endpoint.test(&mut receive).is_none());
    me.tell("arriving");
    receive
}

#[test]
fn a_receive_that_is_cancelled_or_times_out_before_its_match_takes_nothing() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        let mut receive = endpoint.irecv(vec![0_u8; MIB], from_any());
        endpoint.cancel(&receive).unwrap();
        fails(endpoint.wait(&mut receive), Cancelled, &["receive from any rank", "cancelled"]);
        let late = from(me.other()).timeout(BRIEF);
        fails(endpoint.recv(&mut [0_u8; 200], late), TimedOut, &["timeout"]);
        fails(endpoint.recv_vec::<u8>(late), TimedOut, &["timeout"]);
        fails(endpoint.probe(late), TimedOut, &["timeout"]);
        let mut polled = endpoint.irecv(vec![0_u8; 200], late);
        until(|| endpoint.test(&mut polled).is_some());
        fails(polled.result().unwrap(), TimedOut, &[]);
        me.meet("gave-up");
        swap_every_way(&mut endpoint, me.other());
        assert!(receive.into_buffer().unwrap().iter().all(|byte| *byte == 0));
    });
}

#[test]
fn a_send_to_a_stopped_peer_can_be_withdrawn_and_never_arrives() {
    for seen in [false, true] {
        ranks(2, |me| {
            let mut endpoint = me.join();
            if me.rank == 1 {
                if seen {
                    endpoint.peek(from(0)).unwrap();
                }
                me.tell("ready");
                me.take("withdrawn");
                expect(&mut endpoint, from(0), 3, 10);
                return;
            }
            let mut send = endpoint.isend(pattern(1, MIB), to(1).tag(1));
            me.take("ready");
            me.stop(1);
            endpoint.cancel(&send).unwrap();
            fails(endpoint.wait(&mut send), Cancelled, &["send to rank 1 (tag 1)"]);
            let late = to(1).tag(2).synchronous().timeout(BRIEF);
            fails(endpoint.send("late", late), TimedOut, &["send to rank 1 (tag 2)"]);
            give(&mut endpoint, 1, 3, 10);
            me.resume(1);
            me.tell("withdrawn");
        });
    }
}

#[test]
fn a_cancel_that_comes_after_delivery_changes_nothing() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        if me.rank == 0 {
            let mut send = endpoint.isend(pattern(1, MIB), to(1).tag(1));
            me.take("received");
            endpoint.cancel(&send).unwrap();
            assert_eq!(endpoint.wait(&mut send).unwrap().rung(), Rung::KernelCopy);
            give(&mut endpoint, 1, 2, 50);
            give(&mut endpoint, 1, 3, 50);
        } else {
            expect(&mut endpoint, from(0), 1, MIB);
            let mut receive = endpoint.irecv(vec![0_u8; 50], from(0));
            me.tell("received");
            expect(&mut endpoint, from(0), 3, 50);
            endpoint.cancel(&receive).unwrap();
            assert_eq!(endpoint.wait(&mut receive).unwrap().tag(), 2);
            assert_pattern(&receive.into_buffer().unwrap(), 2);
        }
    });
}

#[test]
fn a_receive_that_gives_up_midway_on_a_stopped_sender_leaves_the_message_in_its_place() {
    staged_only(2).run(|me| {
        let mut endpoint = me.join();
        if me.rank == 0 {
            let mut send = send_the_start(me, &mut endpoint);
            give(&mut endpoint, 1, 2, 10);
            me.take("gave-up");
            assert_eq!(endpoint.wait(&mut send).unwrap().rung(), Rung::Staged);
            return;
        }
        let mut receive = receive_the_start(me, &mut endpoint);
        endpoint.peek(from(0).tag(2)).unwrap();
        me.stop(0);
        endpoint.cancel(&receive).unwrap();
        fails(endpoint.wait(&mut receive), Cancelled, &[]);
        let mut bytes = receive.into_buffer().unwrap();
        assert_pattern(&bytes[..KIB], 1);
        let error = fails(endpoint.recv(&mut bytes, from(0).timeout(BRIEF)), TimedOut, &[]);
        assert_eq!(error.status().map(|status| status.len()), Some(LONG));
        fails(endpoint.recv_vec::<u8>(from(0).timeout(BRIEF)), TimedOut, &[]);
        me.resume(0);
        me.tell("gave-up");
        expect(&mut endpoint, from(0), 1, LONG);
        expect(&mut endpoint, from(0), 2, 10);
    });
}

#[test]
fn a_send_that_is_cancelled_midway_fails_its_receive() {
    staged_only(2).run(|me| {
        let mut endpoint = me.join();
        if me.rank == 0 {
            let mut send = send_the_start(me, &mut endpoint);
            endpoint.cancel(&send).unwrap();
            fails(endpoint.wait(&mut send), Cancelled, &[]);
        } else {
            let mut receive = receive_the_start(me, &mut endpoint);
            fails(endpoint.wait(&mut receive), Withdrawn, &["took its buffer back"]);
        }
        assert_eq!(swap(&mut endpoint, me.other(), MIB), Rung::Staged);
    });
}

#[test]
fn receives_with_timeouts_of_every_length_lose_nothing() {
    on_each_large_rung(|me, rung| {
        let mut endpoint = me.join();
        let mut bytes = vec![0_u8; 4 * MIB];
        for tag in 0..20 {
            if me.rank == 0 {
                assert_eq!(give(&mut endpoint, 1, tag, bytes.len()).rung(), rung);
                continue;
            }
            let mut patience = std::time::Duration::from_micros(1 + tag);
            while let Err(error) = endpoint.recv(&mut bytes, from(0).timeout(patience)) {
                assert_eq!(error.kind(), TimedOut, "{error}");
                patience = patience * 3 / 2;
            }
            assert_pattern(&bytes, tag);
        }
    });
}

#[test]
fn both_sides_agree_on_a_send_whose_timeout_races_its_receive() {
    on_each_large_rung(|me, _| {
        let mut endpoint = me.join();
        let (mut delivered, mut bytes) = (Vec::new(), vec![0_u8; MIB]);
        if me.rank == 0 {
            for tag in 0..200 {
                let patience = std::time::Duration::from_micros(tag * tag / 10);
                match endpoint.send(&pattern(tag, MIB), to(1).tag(tag).timeout(patience)) {
                    Ok(_) => delivered.push(tag),
                    Err(error) => assert_eq!(error.kind(), TimedOut, "{error}"),
                }
            }
            endpoint.send(&delivered, to(1).tag(u64::MAX)).unwrap();
            return;
        }
        loop {
            match endpoint.recv(&mut bytes, from(0)) {
                Ok(end) if end.tag() == u64::MAX => {
                    return assert_eq!(bytes[..end.len()], *bytemuck::cast_slice(&delivered));
                }
                Ok(status) => {
                    assert_pattern(&bytes, status.tag());
                    delivered.push(status.tag());
                }
                Err(error) => assert_eq!(error.kind(), Withdrawn, "{error}"),
            }
        }
    });
}
