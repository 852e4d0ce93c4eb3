//! Operations that end in the queue of completions.
#![allow(unsafe_code, reason = "submitted operations take raw buffers")]

use std::time::Duration;

use nearwire::ErrorKind::{Cancelled, PeerLost, TimedOut};
use nearwire::{BufferMut, Completion, Endpoint, RawBuffer, Rung, from, to};

use crate::common::*;

fn raw(bytes: &mut [u8]) -> RawBuffer {
    // SAFETY: each test leaves its buffers alone until their completions have come.
    unsafe { bytes.raw_mut() }
}

fn next(endpoint: &mut Endpoint) -> Completion {
    endpoint.poll_for(None).unwrap().unwrap()
}

#[test]
fn each_operation_ends_once_with_its_context() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        let mut buffers = WAYS.map(|(len, _)| pattern((len * (1 - me.rank)) as u64, len));
        let submit = |(context, buffer): (u64, &mut Vec<u8>)| match me.rank {
            0 => endpoint.submit_send(raw(buffer), to(1), context),
            _ => endpoint.submit_recv(raw(buffer), from(0), context),
        };
        let mut results: Vec<_> = (0..).zip(&mut buffers).map(submit).collect();
        until(|| {
            if let Some(Completion { context, result, .. }) = endpoint.poll().unwrap() {
                assert!(results[context as usize].replace(result).is_none());
            }
            results.iter().all(Option::is_some)
        });
        for ((result, buffer), (len, rung)) in results.into_iter().zip(&buffers).zip(WAYS) {
            assert_eq!(result.unwrap().unwrap().rung(), rung);
            assert_pattern(buffer, len as u64);
        }
        assert!(endpoint.poll_for(Some(BRIEF)).unwrap().is_none());
    });
}

#[test]
fn a_send_at_once_goes_whole_or_not_at_all() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        if me.rank == 1 {
            let sent = me.take("sent")[0].into();
            (0..sent).for_each(|tag| {
                assert_eq!(expect(&mut endpoint, from(0), tag, 9 * KIB).rung(), Rung::Staged)
            });
            return assert!(endpoint.try_peek(from(0)).unwrap().is_none());
        }
        assert!(endpoint.try_send(raw(&mut [0; 100 * KIB]), to(1)).is_none());
        assert!(endpoint.try_send(raw(&mut [0]), to(2)).is_none());
        let goes = |tag: &u64| {
            endpoint.try_send(raw(&mut pattern(*tag, 9 * KIB)), to(1).tag(*tag)).is_some()
        };
        let sent = (0..200).take_while(goes).count();
        assert!((1..200).contains(&sent));
        me.post("sent", &[sent as u8]);
        me.await_exit(1);
    });
}

#[test]
fn timeouts_cancels_and_deaths_are_completions() {
    Cast::new(2).mortal(1).run(|me| {
        let (mut endpoint, mut bytes) = (me.join(), vec![0; MIB]);
        if me.rank == 1 {
            me.await_death();
        }
        for (context, timeout) in [(0, AMPLE), (1, BRIEF), (2, AMPLE)] {
            assert!(
                endpoint.submit_recv(raw(&mut []), from(1).timeout(timeout), context).is_none()
            );
        }
        assert!(endpoint.arm().unwrap().is_some_and(|limit| limit <= BRIEF));
        assert!(endpoint.submit_send(raw(&mut bytes), to(1), 3).is_none());
        let ends = |endpoint: &mut Endpoint, context, kind| {
            let completion = next(endpoint);
            assert_eq!(completion.context, context);
            fails(completion.result, kind, &["rank 1"]);
        };
        ends(&mut endpoint, 1, TimedOut);
        assert!(endpoint.cancel_unmatched(2).unwrap() && !endpoint.cancel_unmatched(2).unwrap());
        assert_eq!(endpoint.arm().unwrap(), Some(Duration::ZERO));
        ends(&mut endpoint, 2, Cancelled);
        assert!(!endpoint.cancel_unmatched(3).unwrap() && endpoint.cancel_submitted(3).unwrap());
        ends(&mut endpoint, 3, Cancelled);
        me.kill(1);
        ends(&mut endpoint, 0, PeerLost);
    });
}
