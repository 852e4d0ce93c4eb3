//! Requests and scopes keep their buffers safe, however they end.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use nearwire::ErrorKind::{Cancelled, InvalidInput, PeerLost, Withdrawn};
use nearwire::{Rung, from, from_any, to};

use crate::common::*;
use crate::giving_up::{receive_the_start, send_the_start};

#[test]
fn a_dropped_send_is_delivered_and_only_then_is_its_buffer_freed() {
    on_each_large_rung(|me, rung| {
        let mut endpoint = me.join();
        if me.rank == 1 {
            me.take("dropped");
            return assert_eq!(expect(&mut endpoint, from(0), 1, MIB).rung(), rung);
        }
        let bytes = Arc::new(pattern(1, MIB));
        drop(endpoint.isend(Arc::clone(&bytes), to(1).tag(1)));
        endpoint.progress().unwrap();
        assert_eq!(Arc::strong_count(&bytes), 2);
        me.tell("dropped");
        until(|| endpoint.progress().is_ok() && Arc::strong_count(&bytes) == 1);
    });
}

#[test]
fn a_dropped_receive_leaves_its_message_for_the_next() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        for (len, _) in WAYS {
            if me.rank == 1 {
                drop(endpoint.irecv(vec![0_u8; len], from_any()));
            }
            me.meet(&format!("dropped-{len}"));
            match me.rank {
                0 => give(&mut endpoint, 1, 1, len),
                _ => expect(&mut endpoint, from(0), 1, len),
            };
        }
    });
}

#[test]
fn a_receive_that_is_dropped_midway_is_not_overtaken() {
    staged_only(2).run(|me| {
        let mut endpoint = me.join();
        if me.rank == 0 {
            let mut send = send_the_start(me, &mut endpoint);
            give(&mut endpoint, 1, 2, 10);
            me.take("dropped");
            endpoint.wait(&mut send).unwrap();
        } else {
            let receive = receive_the_start(me, &mut endpoint);
            endpoint.peek(from(0).tag(2)).unwrap();
            drop(receive);
            me.tell("dropped");
            expect(&mut endpoint, from(0), 1, 8 * MIB);
            expect(&mut endpoint, from(0), 2, 10);
        }
    });
}

#[test]
fn receives_that_are_dropped_at_any_moment_lose_no_message_and_keep_the_order() {
    on_each_large_rung(|me, rung| {
        let mut endpoint = me.join();
        let len = |tag: u64| [4 * MIB, 10][tag as usize % 2];
        if me.rank == 0 {
            let start = |tag| endpoint.isend(pattern(tag, len(tag)), to(1).tag(tag));
            let mut sends: Vec<_> = (0..20).map(start).collect();
            let rungs: Vec<_> =
                sends.iter_mut().map(|it| endpoint.wait(it).unwrap().rung()).collect();
            return assert_eq!(rungs, [rung, Rung::Inline].repeat(10));
        }
        for tag in 0..20 {
            for looks in 0.. {
                let mut receive = endpoint.irecv(vec![0_u8; len(tag)], from(0));
                let ended = (0..looks * looks).find_map(|_| endpoint.test(&mut receive));
                if let Some(result) = ended.or(receive.result()) {
                    assert_eq!(result.unwrap().tag(), tag);
                    assert_pattern(&receive.into_buffer().unwrap(), tag);
                    break;
                }
            }
        }
    });
}

#[test]
fn forgotten_requests_go_on_with_their_own_buffers() {
    on_each_large_rung(|me, rung| {
        let (mut endpoint, peer) = (me.join(), me.other());
        std::mem::forget(endpoint.irecv(vec![0_u8; MIB], from(peer).tag(1)));
        std::mem::forget(endpoint.isend(pattern(2, MIB), to(peer).tag(2)));
        // These would get the memory of those two, had it been freed.
        let bystanders = [vec![7_u8; MIB], vec![7_u8; MIB]];
        me.meet("forgotten");
        give(&mut endpoint, peer, 1, MIB);
        assert_eq!(expect(&mut endpoint, from(peer), 2, MIB).rung(), rung);
        endpoint.barrier().unwrap();
        assert!(bystanders.iter().flatten().all(|byte| *byte == 7));
    });
}

#[test]
fn wait_any_gives_the_request_that_has_ended() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        if me.rank == 0 {
            me.take("waited");
            give(&mut endpoint, 1, 2, MIB);
            return drop(me.take("done"));
        }
        let mut requests = [0, 1, 2].map(|tag| endpoint.irecv(vec![0_u8; MIB], from(0).tag(tag)));
        assert_eq!(endpoint.wait_any(&mut requests, Some(BRIEF)).unwrap(), None);
        me.tell("waited");
        assert_eq!(endpoint.wait_any(&mut requests, None).unwrap(), Some(2));
        let [pending, _, ended] = requests;
        assert!(pending.into_buffer().is_err());
        assert_pattern(&ended.into_buffer().unwrap(), 2);
        me.tell("done");
    });
}

#[test]
fn a_scope_waits_for_everything_that_it_started() {
    on_each_large_rung(|me, rung| {
        let (mut endpoint, peer) = (me.join(), me.other());
        let (ours, mut theirs) = (pattern(me.rank as u64, 8 * MIB), vec![0_u8; 8 * MIB]);
        let mut unused = [0_u8];
        let work = endpoint.scope(|scope| {
            let never = scope.irecv(&mut unused, from(peer).space(1));
            for (out, into) in ours.chunks(MIB).zip(theirs.chunks_mut(MIB)) {
                scope.isend(out, to(peer));
                scope.irecv(into, from(peer));
            }
            assert!(scope.test(never).is_none());
            fails(scope.cancel(never), Cancelled, &[]);
            Ok(())
        });
        work.unwrap();
        assert_pattern(&theirs, peer as u64);
        assert_eq!(endpoint.counters().unwrap().received_by(rung), 8);
    });
}

#[test]
fn a_scope_that_fails_or_panics_withdraws_its_operations() {
    ranks(2, |me| {
        let (mut endpoint, peer) = (me.join(), me.other());
        let (ours, mut theirs) = (pattern(1, MIB), vec![0_u8; MIB]);
        for panics in [false, true] {
            let ended = catch_unwind(AssertUnwindSafe(|| {
                endpoint.scope(|scope| {
                    scope.isend(&ours, to(peer).space(1));
                    scope.irecv(&mut theirs, from(peer));
                    assert!(!panics, "as planned");
                    scope.send("", to(9))
                })
            }));
            assert_eq!(
                ended.ok().map(|it| it.unwrap_err().kind()),
                (!panics).then_some(InvalidInput)
            );
        }
        me.meet("withdrawn");
        swap_every_way(&mut endpoint, peer);
        assert_eq!(endpoint.try_peek(from(peer).space(1)).unwrap(), None);
        assert!(theirs.iter().all(|byte| *byte == 0));
        me.meet("checked");
    });
}

#[test]
fn closing_with_pending_work_needs_no_help_and_gives_the_buffers_back() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        if me.rank == 1 {
            me.tell("joined");
            me.take("closed");
            expect(&mut endpoint, from(0).tag(2), 2, 9 * KIB);
            fails(endpoint.recv(&mut vec![0_u8; MIB], from(0)), PeerLost, &["closed"]);
            return;
        }
        me.take("joined");
        me.stop(1);
        let send = endpoint.isend(pattern(1, MIB), to(1).tag(1));
        let receive = endpoint.irecv(vec![0_u8; MIB], from(1));
        give(&mut endpoint, 1, 2, 9 * KIB);
        endpoint.abort();
        assert_pattern(&send.into_buffer().unwrap(), 1);
        assert_eq!(receive.into_buffer().unwrap(), vec![0; MIB]);
        me.resume(1);
        me.tell("closed");
    });
}

#[test]
fn closing_midway_fails_the_other_side() {
    for closer in 0..2 {
        staged_only(2).run(|me| {
            let mut endpoint = me.join();
            let mut request = [send_the_start, receive_the_start][me.rank](me, &mut endpoint);
            me.meet("midway");
            if me.rank == closer {
                endpoint.abort();
                assert!(request.into_buffer().is_ok());
                return me.tell("closed");
            }
            me.take("closed");
            let error = endpoint.wait(&mut request).unwrap_err();
            assert!(matches!(error.kind(), PeerLost | Withdrawn), "{error:?}");
            assert_eq!(endpoint.counters().unwrap().received_by(Rung::Staged), 0);
        });
    }
}

#[test]
fn waiting_for_all_outlasts_a_failure_and_a_timeout_ends_none() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        if me.rank == 1 {
            me.take("timed out");
            return [(0, 9), (2, 8), (1, MIB)].into_iter().for_each(|(tag, len)| {
                give(&mut endpoint, 0, tag, len);
            });
        }
        let mut requests = [(0, 8), (1, MIB), (2, 8)]
            .map(|(tag, len)| endpoint.irecv(vec![0_u8; len], from(1).tag(tag)));
        assert!(!endpoint.wait_all(&mut requests, Some(BRIEF)).unwrap());
        me.tell("timed out");
        fails(endpoint.wait_all(&mut requests, None), nearwire::ErrorKind::Truncated, &[]);
        assert_eq!(requests[1].result().unwrap().unwrap().len(), MIB);
        assert!(endpoint.wait_all(&mut requests[1..], None).unwrap());
        assert!(endpoint.wait_all(&mut requests[..0], None).unwrap());
    });
}
