//! Closing delivers what was sent, or says that it could not.

use nearwire::ErrorKind::{InvalidInput, PeerLost, TimedOut, Withdrawn};
use nearwire::{Endpoint, RawBuffer, from, from_any, to};

use crate::common::*;

#[test]
fn closing_or_dropping_waits_for_the_sends_of_dropped_requests() {
    for way in 0..4 {
        ranks(2, |me| {
            let mut endpoint = me.join();
            let len = |tag| if tag % 100 == 0 { MIB } else { 1 };
            if me.rank == 1 {
                me.take("closing");
                return (0..1000).for_each(|tag| _ = expect(&mut endpoint, from(0), tag, len(tag)));
            }
            (0..1000).for_each(|tag| drop(endpoint.isend(pattern(tag, len(tag)), to(1).tag(tag))));
            me.tell("closing");
            match way {
                0 => endpoint.close().unwrap(),
                1 => drop(endpoint),
                2 => endpoint.into_shared().close().unwrap(),
                _ => drop(endpoint.into_shared()),
            }
        });
    }
}

#[test]
fn ranks_that_close_never_wait_for_each_other() {
    Cast::new(3).env("NEARWIRE_LINGER", "1h").run(|me| {
        let mut endpoint = me.join();
        let sends = [0, 1, 2].map(|peer| endpoint.isend(pattern(1, MIB), to(peer)));
        me.meet("sent");
        let error = endpoint.close().unwrap_err();
        assert!(
            error.to_string().starts_with("3 sends were not delivered: send to rank"),
            "{error}"
        );
        assert!(sends.into_iter().all(|send| send.into_buffer().is_ok()));
    });
}

#[test]
fn a_send_to_a_peer_that_lingers_fails_at_once() {
    Cast::new(3).env("NEARWIRE_LINGER", "1h").run(|me| {
        let mut endpoint = me.join();
        match me.rank {
            0 => {
                let _send = endpoint.isend(pattern(1, MIB), to(1).tag(1));
                endpoint.peek(from(2)).unwrap();
                assert!(!endpoint.linger_for(BRIEF).unwrap());
                me.tell("lingers");
                endpoint.close().unwrap();
            }
            1 => {
                me.take("failed");
                me.take("lingers");
                expect(&mut endpoint, from(0), 1, MIB);
            }
            _ => {
                fails(endpoint.send(&pattern(2, MIB), to(0)), PeerLost, &["closed"]);
                fails(endpoint.send("short", to(0)), PeerLost, &["closed"]);
                me.tell("failed");
            }
        }
    });
}

#[test]
fn closing_reports_what_it_gives_up_and_the_failures_of_dropped_requests() {
    Cast::new(2).env("NEARWIRE_LINGER", "30ms").run(|me| {
        let [mut late, mut refused, mut expired, mut cancelled] =
            [(); 4].map(|()| Endpoint::open().unwrap());
        if me.rank == 1 {
            me.publish(late.address());
            me.take("closed");
            return assert!(late.try_peek(from_any()).unwrap().is_none());
        }
        let peer = late.connect(&me.address_of(1)).unwrap();
        drop(late.isend(pattern(1, MIB), to(peer)));
        fails(late.close(), Withdrawn, &["a send was not delivered", "before it was received"]);

        drop(refused.isend(vec![0_u8], to(7)));
        fails(refused.close(), InvalidInput, &["no rank 7"]);

        drop(expired.isend(pattern(1, MIB), to(0).timeout(std::time::Duration::ZERO)));
        expired.progress().unwrap();
        fails(expired.close(), TimedOut, &["timeout"]);

        let send = cancelled.isend(pattern(1, MIB), to(0));
        cancelled.cancel(&send).unwrap();
        drop(send);
        cancelled.close().unwrap();
        me.tell("closed");
    });
}

#[test]
fn neither_aborting_nor_a_panic_waits() {
    for panics in [false, true] {
        Cast::new(2).env("NEARWIRE_LINGER", "1h").run(|me| {
            let mut endpoint = me.join();
            if me.rank == 1 {
                me.take("gone");
                return drop(fails(endpoint.recv_vec::<u8>(from(0)), PeerLost, &[]));
            }
            let _send = endpoint.isend(pattern(1, MIB), to(1));
            let leave = move || match endpoint {
                endpoint if !panics => endpoint.abort(),
                _dropped => std::panic::resume_unwind(Box::new(())),
            };
            assert_eq!(std::thread::spawn(leave).join().is_err(), panics);
            me.tell("gone");
        });
    }
}

#[test]
fn the_first_send_to_a_peer_that_has_gone_fails() {
    for is_killed in [false, true] {
        for len in [8, 4 * KIB, MIB] {
            let cast = if is_killed { Cast::new(2).mortal(1) } else { Cast::new(2) };
            cast.run(|me| {
                let mut endpoint = me.join();
                me.meet("joined");
                match (me.rank, is_killed) {
                    (1, true) => me.await_death(),
                    (1, false) => {
                        drop(endpoint);
                        return me.tell("closed");
                    }
                    (_, true) => me.kill(1),
                    (_, false) => drop(me.take("closed")),
                }
                fails(endpoint.send(&pattern(1, len), to(1)), PeerLost, &["exited or closed"]);
            });
        }
    }
}

/// An endpoint, one that it is connected to, and that one's number.
fn pair() -> (Endpoint, Endpoint, usize) {
    let [mut client, server] = [(); 2].map(|()| Endpoint::open().unwrap());
    let peer = client.connect(&server.address()).unwrap();
    (client, server, peer)
}

#[test]
#[allow(unsafe_code, reason = "makes a raw buffer")]
fn closing_reports_every_failed_send_that_its_caller_has_not_seen() {
    Cast::new(1).env("NEARWIRE_LINGER", "30ms").run(|_| {
        // SAFETY: the byte is static, and only read.
        let byte = unsafe { RawBuffer::new(c"x".as_ptr().cast(), 1) };
        for (is_lost, begins_early) in [(true, false), (false, false), (false, true)] {
            let (mut client, server, peer) = pair();
            if begins_early {
                assert!(client.linger_for(BRIEF).unwrap());
            }
            let _held = client.isend(byte, to(peer).synchronous());
            assert!(client.submit_send(byte, to(peer).synchronous(), 0).is_none());
            if is_lost {
                drop(server);
                until(|| client.peers().unwrap().is_empty());
            }
            let error = client.close().unwrap_err().to_string();
            assert!(error.starts_with("2 sends were not delivered"), "{error}");
        }
    });
}

#[test]
fn closing_does_not_take_a_later_receive_for_a_send() {
    Cast::new(1).env("NEARWIRE_LINGER", "1h").run(|_| {
        let (mut client, mut server, peer) = pair();
        let mut send = client.isend(vec![1_u8], to(peer).synchronous());
        assert!(!client.linger_for(BRIEF).unwrap());
        server.recv(&mut [0_u8], from_any()).and(client.wait(&mut send)).unwrap();
        let _expired = client.irecv(vec![0_u8], from(peer).timeout(std::time::Duration::ZERO));
        client.progress().unwrap();
        client.close().unwrap();
    });
}
