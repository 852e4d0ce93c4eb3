//! A loop of receives that give up ends.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use nearwire::ErrorKind::TimedOut;
use nearwire::from;

use crate::common::*;

const LONG: usize = 64 * MIB;
/// Without the rule no number of tries is enough. With it two are, unless the sender is held up.
const TRIES: usize = 200;

#[test]
fn a_loop_of_timeouts_gets_a_long_message() {
    on_each_large_rung(|me, rung| {
        let mut endpoint = me.join();
        if me.rank == 0 {
            give(&mut endpoint, 1, 1, LONG);
            return;
        }
        let mut bytes = vec![0_u8; LONG];
        endpoint.peek(from(0)).unwrap();
        let mut tries =
            (0..TRIES).map(|_| endpoint.recv(&mut bytes, from(0).timeout(Duration::ZERO)));
        let ended = tries.find(|it| !it.as_ref().is_err_and(|why| why.kind() == TimedOut));
        assert_eq!(ended.expect("it never ended").unwrap().rung(), rung);
        assert_pattern(&bytes, 1);
    });
}

#[test]
fn a_loop_of_dropped_futures_gets_a_long_message() {
    staged_only(2).run(|me| {
        let mut endpoint = me.join();
        if me.rank == 0 {
            give(&mut endpoint, 1, 1, LONG);
            return;
        }
        let endpoint = endpoint.into_shared();
        endpoint.peek(from(0)).unwrap();
        let ended = (0..TRIES).find_map(|_| {
            let mut future = endpoint.recv_vec_async::<u8>(from(0));
            std::thread::sleep(Duration::from_millis(1));
            match Pin::new(&mut future).poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(result) => Some(result),
                Poll::Pending => None,
            }
        });
        assert_pattern(&ended.expect("it never ended").unwrap().0, 1);
    });
}

#[test]
fn timeouts_still_end_while_the_sender_is_away() {
    staged_only(2).run(|me| {
        let mut endpoint = me.join();
        if me.rank == 0 {
            let mut send = endpoint.isend(pattern(1, MIB), nearwire::to(1).tag(1));
            me.take("tried");
            endpoint.wait(&mut send).unwrap();
            return;
        }
        let mut bytes = vec![0_u8; MIB];
        endpoint.peek(from(0)).unwrap();
        for _ in 0..100 {
            fails(endpoint.recv(&mut bytes, from(0).timeout(Duration::ZERO)), TimedOut, &[]);
        }
        me.tell("tried");
        expect(&mut endpoint, from(0), 1, MIB);
    });
}

#[test]
fn a_cancelled_receives_message_does_not_go_to_a_dropped_one() {
    staged_only(2).run(|me| {
        let mut endpoint = me.join();
        if me.rank == 0 {
            let mut send = crate::giving_up::send_the_start(me, &mut endpoint);
            endpoint.wait(&mut send).unwrap();
            return;
        }
        let first = crate::giving_up::receive_the_start(me, &mut endpoint);
        drop(endpoint.irecv(vec![0_u8; 8], from(0)));
        endpoint.cancel(&first).unwrap();
        expect(&mut endpoint, from(0), 1, 8 * MIB);
    });
}
