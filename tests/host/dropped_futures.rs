//! A future that is dropped loses no message, at whatever point.
#![allow(unsafe_code, reason = "makes a buffer of its own, and stalls a sender")]

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use nearwire::{
    Buffer, BufferMut, Endpoint, ErrorKind, OwnedBuffer, RawBuffer, Rung, SharedEndpoint, from,
    from_any, to,
};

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

#[test]
fn no_barrier_begins_before_the_last_has_been_seen_or_dropped() {
    ranks(2, |me| {
        let endpoint = me.join().into_shared();
        if me.rank == 0 {
            let (mut unseen, (bell, woken)) = (endpoint.barrier_async(), channel());
            park(&mut unseen, move || bell.send(()).unwrap());
            me.tell("entered");
            woken.recv().unwrap();
            let second = endpoint.barrier_async();
            fails(endpoint.barrier_for(BRIEF), ErrorKind::InvalidInput, &["already"]);
            drop(unseen);
            fails(block_on(second), ErrorKind::InvalidInput, &["already"]);
        }
        me.take("entered");
        endpoint.barrier().unwrap();
        if me.rank == 1 {
            fails(endpoint.barrier_for(BRIEF), ErrorKind::TimedOut, &[]);
        }
        me.meet("between");
        endpoint.barrier().unwrap();
    });
}

/// A buffer that holds a share of something, which counts those that are alive.
struct Counted {
    bytes: Vec<u8>,
    _share: Arc<()>,
}

// SAFETY: its bytes are the vector's.
unsafe impl Buffer for Counted {
    unsafe fn raw(&self) -> RawBuffer {
        // SAFETY: the caller's promise.
        unsafe { self.bytes.raw() }
    }
}

// SAFETY: as above.
unsafe impl BufferMut for Counted {
    unsafe fn raw_mut(&mut self) -> RawBuffer {
        // SAFETY: the caller's promise.
        unsafe { self.bytes.raw_mut() }
    }
}

// SAFETY: as above.
unsafe impl OwnedBuffer for Counted {}

#[test]
fn a_message_that_is_handed_from_one_dropped_future_to_the_next_holds_one_buffer() {
    ranks(1, |_| {
        let (endpoint, alive) = (Endpoint::open().unwrap().into_shared(), Arc::new(()));
        endpoint.send(&pattern(1, 8), to(0).tag(1).data(7)).unwrap();
        endpoint.peek(from(0)).unwrap();
        for round in 0..1000 {
            let buffer = Counted { bytes: vec![0; KIB], _share: Arc::clone(&alive) };
            drop(endpoint.recv_async(buffer, from(0)));
            let held = Arc::strong_count(&alive) - 1;
            assert!(held <= 1, "{held} buffers in round {round}");
        }
        take(&endpoint, 1, 8);
    });
}

#[test]
fn a_failed_message_fails_one_receive_however_many_futures_met_it() {
    Cast::new(2).mortal(1).run(|me| {
        let endpoint = me.join().into_shared();
        if me.rank == 1 {
            endpoint.send("abc", to(0).tag(1)).unwrap();
            let _offer = endpoint.isend(pattern(2, MIB), to(0).tag(2));
            me.await_death();
        }
        endpoint.peek(from(1).tag(2)).unwrap();
        me.kill(1);
        fails(endpoint.probe(from(1).space(1)), ErrorKind::PeerLost, &[]);
        // This one leaves its message in line.
        drop(endpoint.recv_vec_async::<u16>(from(1)));
        for (tag, kind) in [(1, ErrorKind::Withdrawn), (2, ErrorKind::PeerLost)] {
            for _ in 0..3 {
                drop(endpoint.recv_async(vec![0_u8; 2], from(1)));
                drop(endpoint.recv_vec_async::<u8>(from(1)));
            }
            let error = fails(endpoint.recv(&mut [0_u8; 3], from(1)), kind, &[]);
            assert_eq!(error.status().map(|status| status.tag()), Some(tag));
            assert_eq!(error.to_string().matches("receive from").count(), 1, "{error}");
        }
        assert!(endpoint.try_peek(from_any()).unwrap().is_none());
        assert_eq!(endpoint.counters().unwrap().received(), 0);
    });
}

/// Sends an eager message, and stands still before its last page until `meanwhile` has run.
fn send_with_a_stall(endpoint: &SharedEndpoint, bytes: &[u8], meanwhile: impl FnOnce() + Send) {
    static STALLED: AtomicBool = AtomicBool::new(false);
    extern "C" fn stall(_: i32) {
        STALLED.store(true, Relaxed);
        thread::sleep(Duration::from_millis(1));
    }
    // SAFETY: it only reads a constant.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let mut room = vec![0_u8; bytes.len() + 2 * page];
    let last = (room.as_ptr() as usize + bytes.len()).next_multiple_of(page);
    let end = last - room.as_ptr() as usize + 1;
    let message = &mut room[end - bytes.len()..end];
    message.copy_from_slice(bytes);
    // SAFETY: the page lies within `room`, and is as it was before that is freed.
    let protect = |how| assert_eq!(unsafe { libc::mprotect(last as _, page, how) }, 0);
    // SAFETY: the handler only sleeps, and the read that faulted is then tried again.
    unsafe { libc::signal(libc::SIGSEGV, stall as *const () as usize) };
    protect(libc::PROT_NONE);
    thread::scope(|threads| {
        threads.spawn(|| {
            until(|| STALLED.load(Relaxed));
            meanwhile();
            protect(libc::PROT_READ | libc::PROT_WRITE);
        });
        endpoint.send(&*message, to(0).tag(2).data(7)).unwrap();
    });
}

#[test]
fn a_message_that_comes_back_meets_no_bytes_of_a_later_one() {
    ranks(2, |me| {
        let (endpoint, long) = (me.join().into_shared(), 60 * KIB);
        if me.rank == 1 {
            endpoint.send(&pattern(1, 8), to(0).tag(1)).unwrap();
            me.take("posted");
            return send_with_a_stall(&endpoint, &pattern(2, long), || {
                me.tell("stalled");
                me.take("dropped");
            });
        }
        endpoint.peek(from(1)).unwrap();
        let first = endpoint.recv_async(vec![0_u8; 8], from(1));
        let mut second = endpoint.irecv(vec![0xee_u8; long], from(1));
        me.tell("posted");
        me.take("stalled");
        endpoint.progress().unwrap();
        drop(first);
        me.tell("dropped");
        assert_eq!(endpoint.wait(&mut second).unwrap().len(), 8);
        let bytes = second.into_buffer().unwrap();
        assert_pattern(&bytes[..8], 1);
        assert!(bytes[8..].iter().all(|byte| *byte == 0xee));
        take(&endpoint, 2, long);
    });
}
