//! Futures, and the wakers behind them.

use std::pin::Pin;
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::{fs, thread};

use nearwire::{Endpoint, ErrorKind, Rung, from, from_any, to};

use crate::common::*;
use crate::process::{fork, reap, signal_mask};

struct Calls<F>(F);

impl<F: Fn()> Wake for Calls<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

/// Polls a future that cannot have ended, with a waker that runs `on_wake`.
#[track_caller]
pub fn park(future: &mut (impl Future + Unpin), on_wake: impl Fn() + Send + Sync + 'static) {
    let waker = Waker::from(Arc::new(Calls(on_wake)));
    assert!(Pin::new(future).poll(&mut Context::from_waker(&waker)).is_pending());
}

#[test]
fn every_kind_of_receive_takes_every_way_on_any_thread() {
    ranks(2, |me| {
        let (endpoint, peer) = (me.join().into_shared(), me.other());
        for tag in 0..120 {
            let (len, rung) = WAYS[tag as usize % 4];
            // Both ranks await their sends first, so a receive must go on without being polled.
            let given = (tag % 3 == 0).then(|| endpoint.recv_async(vec![0_u8; len], from(peer)));
            let made = (tag % 3 == 1).then(|| endpoint.recv_vec_async::<u8>(from_any()));
            let send = endpoint.send_async(pattern(tag, len), to(peer).tag(tag));
            let send = thread::spawn(|| block_on(send));
            let probed = (tag % 3 == 2).then(|| {
                let message = block_on(endpoint.probe_async(from(peer))).unwrap();
                assert_eq!((message.status().tag(), message.status().len()), (tag, len));
                endpoint.recv_async(vec![0_u8; len], message.claimed())
            });
            let (sent, buffer) = send.join().unwrap();
            assert_eq!((sent.unwrap().rung(), buffer), (rung, pattern(tag, len)));
            let (bytes, status) = match given.or(probed).map(block_on) {
                Some((status, bytes)) => (bytes, status.unwrap()),
                None => block_on(made.unwrap()).unwrap(),
            };
            assert_eq!((status.tag(), status.rung(), bytes), (tag, rung, pattern(tag, len)));
            block_on(endpoint.barrier_async()).unwrap();
        }
    });
}

#[test]
fn of_ten_thousand_futures_only_those_that_have_ended_are_woken() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        let tags = (0..10_000).map(|at| at * 7919 % 10_000);
        if me.rank == 0 {
            me.take("parked");
            return tags.for_each(|tag| {
                give(&mut endpoint, 1, tag, 8);
                expect(&mut endpoint, from(1), tag, 0);
            });
        }
        let (endpoint, (bell, woken)) = (endpoint.into_shared(), channel());
        let start = |tag| {
            let (mut future, bell) = (endpoint.recv_vec_async(from(0).tag(tag)), bell.clone());
            park(&mut future, || panic!("a waker that was replaced is woken"));
            park(&mut future, move || bell.send(tag).unwrap());
            future
        };
        let mut futures: Vec<_> = (0..10_000).map(start).collect();
        assert_background_sleeps();
        me.tell("parked");
        for tag in tags {
            assert_eq!(woken.recv().unwrap(), tag);
            assert_eq!(
                block_on(&mut futures[tag as usize]).map(|it| it.0).ok(),
                Some(pattern(tag, 8))
            );
            endpoint.send("", to(0).tag(tag)).unwrap();
        }
        assert!(woken.try_recv().is_err());
    });
}

#[test]
fn a_request_is_polled_until_its_message_or_its_timeout_comes() {
    ranks(1, |_| {
        let (endpoint, other) =
            (Endpoint::open().unwrap().into_shared(), Endpoint::open().unwrap());
        let wait =
            |request: &mut _| block_on(std::future::poll_fn(|it| endpoint.poll_wait(request, it)));
        let mut request = endpoint.irecv(vec![0_u8; MIB], from(0));
        let mut context = Context::from_waker(Waker::noop());
        assert!(background_threads().is_empty());
        assert!(endpoint.poll_wait(&mut request, &mut context).is_pending());
        let Poll::Ready(refused) = other.into_shared().poll_wait(&mut request, &mut context) else {
            panic!("another endpoint waits for it")
        };
        fails(refused, ErrorKind::InvalidInput, &["another endpoint"]);
        let mut send = endpoint.isend(pattern(1, MIB), to(0));
        assert_eq!(
            [wait(&mut request), wait(&mut send)].map(|it| it.unwrap().rung()),
            [Rung::Local; 2]
        );
        assert_pattern(&request.into_buffer().unwrap(), 1);
        fails(wait(&mut endpoint.irecv(vec![0], from(0).timeout(BRIEF))), ErrorKind::TimedOut, &[]);
    });
}

#[test]
fn a_future_that_fails_gives_its_buffer_back() {
    ranks(1, |_| {
        let endpoint = Endpoint::open().unwrap().into_shared();
        let (late, buffer) = block_on(endpoint.send_async(pattern(1, MIB), to(0).timeout(BRIEF)));
        fails(late, ErrorKind::TimedOut, &["send to"]);
        let (late, buffer) = block_on(endpoint.recv_async(buffer, from(0).timeout(BRIEF)));
        fails(late, ErrorKind::TimedOut, &["receive from"]);
        let (nobody, buffer) = block_on(endpoint.send_async(buffer, to(9)));
        fails(nobody, ErrorKind::InvalidInput, &[]);
        assert_eq!(buffer, pattern(1, MIB));
        fails(block_on(endpoint.probe_async(from(0).timeout(BRIEF))), ErrorKind::TimedOut, &[]);

        let misfit = endpoint.recv_vec_async::<u32>(from(0));
        let short = endpoint.recv_async(vec![0_u8; 2], from(0));
        endpoint.send("abc", to(0).synchronous()).unwrap();
        fails(block_on(misfit), ErrorKind::InvalidInput, &["4-byte values"]);
        let (cut, buffer) = block_on(short);
        fails(cut, ErrorKind::Truncated, &[]);
        assert_eq!(buffer, b"ab");
    });
}

#[test]
fn a_connect_to_a_stopped_process_holds_up_no_other_future() {
    ranks(2, |me| {
        let endpoint = Endpoint::open().unwrap().into_shared();
        if me.rank == 1 {
            me.publish(endpoint.address());
            return assert_eq!(endpoint.recv_vec::<u8>(from_any()).unwrap().0, b"hello");
        }
        let address = me.address_of(1);
        me.stop(1);
        let mut connect = endpoint.connect_async(&address);
        park(&mut connect, || ());
        fails(block_on(endpoint.probe_async(from(0).timeout(BRIEF))), ErrorKind::TimedOut, &[]);
        me.resume(1);
        endpoint.send("hello", to(block_on(connect).unwrap())).unwrap();
        let gone = Endpoint::open().unwrap().address();
        fails(block_on(endpoint.connect_async(&gone)), ErrorKind::PeerLost, &["could not connect"]);
    });
}

#[test]
fn a_death_ends_every_future_that_waits_for_that_peer() {
    Cast::new(2).mortal(1).run(|me| {
        let endpoint = me.join().into_shared();
        if me.rank == 1 {
            me.await_death();
        }
        let send = endpoint.send_async(pattern(1, MIB), to(1));
        let (receive, probe) =
            (endpoint.recv_vec_async::<u8>(from(1)), endpoint.probe_async(from(1)));
        let barrier = endpoint.barrier_async();
        fails(block_on(endpoint.barrier_async()), ErrorKind::InvalidInput, &["already"]);
        me.kill(1);
        fails(block_on(send).0, ErrorKind::PeerLost, &[]);
        fails(block_on(receive), ErrorKind::PeerLost, &[]);
        fails(block_on(probe), ErrorKind::PeerLost, &[]);
        fails(block_on(barrier), ErrorKind::PeerLost, &[]);
    });
}

#[test]
fn closing_wakes_the_pending_keeps_the_results_of_the_rest_and_leaves_nothing() {
    ranks(1, |me| {
        let before = open_descriptors();
        let (endpoint, (bell, woken)) = (me.join().into_shared(), channel());
        let ended = endpoint.recv_vec_async::<u8>(from(0).tag(1));
        endpoint.send("in time", to(0).tag(1).synchronous()).unwrap();
        let mut receive = endpoint.recv_async(pattern(2, 9), from(0).tag(2));
        let (send, unpolled) =
            (endpoint.send_async(pattern(3, MIB), to(0)), endpoint.probe_async(from(0).tag(4)));
        std::mem::forget(endpoint.recv_async(vec![0_u8; 9], from(0).tag(5)));
        park(&mut receive, move || bell.send(()).unwrap());
        drop(endpoint);
        woken.recv().unwrap();
        assert_eq!((open_descriptors(), shared_mappings()), (before, vec![]));
        assert_eq!(block_on(ended).unwrap().0, b"in time");
        for ((result, buffer), seed) in [(block_on(receive), 2), (block_on(send), 3)] {
            fails(result, ErrorKind::Withdrawn, &["closed"]);
            assert_pattern(&buffer, seed);
        }
        drop(unpolled);
        until(|| background_threads().is_empty());
    });
}

#[test]
fn a_waker_may_panic_call_the_endpoint_or_drop_it() {
    ranks(1, |_| {
        let (endpoint, mut sender) =
            (Endpoint::open().unwrap().into_shared(), Endpoint::open().unwrap());
        let peer = sender.connect(&endpoint.address()).unwrap();
        let [mut first, mut second, mut third, mut fourth] =
            [1, 2, 3, 4].map(|tag| endpoint.recv_vec_async::<u8>(from_any().tag(tag)));
        let (held, (bell, woken)) = (Arc::new(Mutex::new(Some(endpoint))), channel());
        let lent = Arc::clone(&held);
        park(&mut first, || panic!("on purpose"));
        park(&mut second, move || {
            let endpoint = lent.lock().unwrap();
            let late = endpoint.as_ref().unwrap().probe(from(0).timeout(BRIEF));
            bell.send(late.unwrap_err().kind()).unwrap();
        });
        park(&mut third, move || drop(held.lock().unwrap().take()));
        park(&mut fourth, || ());
        (1..=2).for_each(|tag| _ = give(&mut sender, peer, tag, 8));
        assert_eq!(woken.recv().unwrap(), ErrorKind::TimedOut);
        give(&mut sender, peer, 3, 8);
        fails(block_on(fourth), ErrorKind::Withdrawn, &["closed"]);
        for (future, tag) in [first, second, third].into_iter().zip(1..) {
            assert_eq!(block_on(future).unwrap().0, pattern(tag, 8));
        }
    });
}

#[test]
fn blocking_calls_and_futures_share_an_endpoint() {
    ranks(2, |me| {
        let (endpoint, peer) = (&me.join().into_shared(), me.other());
        let work = |space: u32| {
            for seed in 0..200 {
                let (len, wanted) = (WAYS[seed as usize % 4].0, from(peer).space(space));
                let send = endpoint.send_async(pattern(seed, len), to(peer).space(space));
                let received = match space % 2 {
                    0 => endpoint.recv_vec::<u8>(wanted),
                    _ => block_on(endpoint.recv_vec_async(wanted)),
                };
                assert_eq!(received.unwrap().0, pattern(seed, len));
                block_on(send).0.unwrap();
            }
        };
        thread::scope(|threads| (0..4).for_each(|space| drop(threads.spawn(move || work(space)))));
    });
}

#[test]
fn the_thread_takes_no_signal_and_a_forked_child_gets_errors() {
    ranks(1, |me| {
        let endpoint = me.join().into_shared();
        let mut futures =
            [1, 2].map(|tag| Some(endpoint.recv_async(vec![0_u8; 8], from(0).tag(tag))));
        until(|| background_threads().len() == 1);
        let status = fs::read_to_string(background_threads()[0].join("status")).unwrap();
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGCHLD, libc::SIGUSR1] {
            assert_eq!(signal_mask(&status, "SigBlk:") >> (signal - 1) & 1, 1);
        }
        let child = fork(|| {
            let (result, buffer) = block_on(futures[0].take().unwrap());
            fails(result, ErrorKind::Forked, &[]);
            fails(block_on(endpoint.send_async(buffer, to(0))).0, ErrorKind::Forked, &[]);
            drop(futures[1].take());
        });
        assert_eq!(reap(child).exit_status(), Some(0));
        for (future, tag) in futures.into_iter().flatten().zip(1..) {
            endpoint.send(&pattern(tag, 8), to(0).tag(tag)).unwrap();
            assert_eq!(block_on(future).1, pattern(tag, 8));
        }
    });
}
