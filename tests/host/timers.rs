//! An operation's timeout runs out during any call.

use std::thread::sleep;
use std::time::Duration;

use nearwire::ErrorKind::TimedOut;
use nearwire::{from, to};

use crate::common::*;

const SOON: Duration = Duration::from_millis(20);

#[test]
fn requests_that_nobody_waits_for_time_out_during_another_call() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        if me.rank == 0 {
            let mut send = endpoint.isend(pattern(1, MIB), to(1).tag(1).timeout(SOON));
            let mut receive = endpoint.irecv(vec![0_u8; 8], from(1).tag(2).timeout(SOON));
            fails(endpoint.recv(&mut [0_u8], from(1).tag(3).timeout(2 * SOON)), TimedOut, &[]);
            me.tell("expired");
            expect(&mut endpoint, from(1).tag(2), 2, 8);
            fails(endpoint.wait(&mut send), TimedOut, &["send to rank 1 (tag 1)"]);
            fails(endpoint.wait(&mut receive), TimedOut, &["receive from rank 1 (tag 2)"]);
        } else {
            me.take("expired");
            assert!(endpoint.try_peek(from(0)).unwrap().is_none(), "the send was withdrawn");
            give(&mut endpoint, 0, 2, 8);
        }
        me.meet("end");
    });
}

#[test]
fn a_message_that_has_arrived_is_in_time_however_late_the_next_call_is() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        if me.rank == 0 {
            let post = |tag| endpoint.irecv(vec![0_u8; 8], from(1).tag(tag).timeout(SOON));
            let requests: Vec<_> = (0..40).map(post).collect();
            me.take("sent");
            sleep(SOON);
            for (tag, mut request) in (0..).zip(requests) {
                endpoint.wait(&mut request).unwrap();
                assert_eq!(request.into_buffer().unwrap(), pattern(tag, 8));
            }
        } else {
            (0..40).rev().for_each(|tag| _ = give(&mut endpoint, 0, tag, 8));
            me.tell("sent");
        }
        me.meet("end");
    });
}
