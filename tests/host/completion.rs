//! When a send is over, and what a receive gets at the edges of length.

use nearwire::{Endpoint, ErrorKind, RawBuffer, Rung, from, to};

use crate::common::*;

#[test]
fn a_synchronous_send_waits_for_its_receive_and_not_for_a_peek() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        for len in [0, 1, 9 * KIB, MIB] {
            if me.rank == 0 {
                let mut send = endpoint.isend(pattern(1, len), to(1).tag(1).synchronous());
                me.serve_until(&mut endpoint, &format!("seen-{len}"));
                assert!(endpoint.wait_for(&mut send, BRIEF).is_none());
                me.tell(&format!("pending-{len}"));
                assert_eq!(endpoint.wait(&mut send).unwrap().len(), len);
            } else {
                endpoint.peek(from(0)).unwrap();
                me.tell(&format!("seen-{len}"));
                me.serve_until(&mut endpoint, &format!("pending-{len}"));
                expect(&mut endpoint, from(0), 1, len);
            }
        }
    });
}

#[test]
fn a_sender_may_overwrite_its_buffer_and_be_killed_once_its_send_is_complete() {
    for (cast, large) in [(Cast::new(2), Rung::KernelCopy), (staged_only(2), Rung::Staged)] {
        cast.mortal(0).run(|me| {
            let mut endpoint = me.join();
            if me.rank == 0 {
                for len in [8 * MIB, 200, 16 * KIB] {
                    let mut bytes = pattern(1, len);
                    endpoint.send(&bytes, to(1).tag(1)).unwrap();
                    std::hint::black_box(&mut bytes).fill(0);
                }
                me.die();
            }
            assert_eq!(expect(&mut endpoint, from(0), 1, 8 * MIB).rung(), large);
            me.await_exit(0);
            assert_eq!(expect(&mut endpoint, from(0), 1, 200).rung(), Rung::Inline);
            assert_eq!(expect(&mut endpoint, from(0), 1, 16 * KIB).rung(), Rung::Staged);
        });
    }
}

#[test]
fn a_send_is_a_success_though_its_receiver_exits_at_once() {
    on_each_large_rung(|me, rung| {
        let mut endpoint = me.join();
        let status = match me.rank {
            0 => give(&mut endpoint, 1, 1, 4 * MIB),
            _ => expect(&mut endpoint, from(0), 1, 4 * MIB),
        };
        assert_eq!(status.rung(), rung);
    });
}

#[test]
#[allow(unsafe_code, reason = "passes a null pointer")]
fn empty_messages_keep_their_place_even_from_a_null_pointer() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        // SAFETY: it has no bytes.
        let mut null = unsafe { RawBuffer::new(std::ptr::null(), 0) };
        if me.rank == 0 {
            let mut large = endpoint.isend(pattern(1, MIB), to(1).tag(1));
            endpoint.send(&null, to(1).tag(2)).unwrap();
            endpoint.send(&null.gpu(), to(1).tag(3)).unwrap();
            endpoint.send(&null, to(1).tag(4).synchronous()).unwrap();
            endpoint.send("", to(1).tag(5)).unwrap();
            endpoint.wait(&mut large).unwrap();
        } else {
            expect(&mut endpoint, from(0), 1, MIB);
            expect(&mut endpoint, from(0), 2, 0);
            for tag in 3..6 {
                let status = endpoint.recv(&mut null, from(0)).unwrap();
                assert_eq!((status.tag(), status.len()), (tag, 0));
            }
        }
    });
}

/// Sends `len` bytes into `room`, before or after the receive is posted, and then a whole message.
fn truncate(endpoint: &mut Endpoint, len: usize, room: usize, rung: Rung) {
    for posted_first in [true, false] {
        if endpoint.rank() == 0 {
            endpoint.recv(&mut [0_u8; 0], from(1)).unwrap();
            assert_eq!(give(endpoint, 1, 7, len).len(), len);
            give(endpoint, 1, 8, len);
            continue;
        }
        if !posted_first {
            endpoint.send("", to(0)).unwrap();
            endpoint.peek(from(0)).unwrap();
        }
        let mut bytes = vec![0xee_u8; len];
        let result = endpoint.scope(|scope| {
            scope.irecv(&mut bytes[..room], from(0).tag(7));
            if posted_first {
                scope.send("", to(0))?;
            }
            Ok(())
        });
        let error = fails(result, ErrorKind::Truncated, &["rank 0 (tag 7)", "the buffer only"]);
        assert_eq!(error.status().map(|it| (it.len(), it.rung())), Some((len, rung)));
        assert_pattern(&bytes[..room], 7);
        assert!(bytes[room..].iter().all(|byte| *byte == 0xee));
        expect(endpoint, from(0), 8, len);
    }
}

#[test]
fn a_short_buffer_gets_what_fits_and_the_true_length() {
    on_each_large_rung(|me, rung| {
        let mut endpoint = me.join();
        let few = if rung == Rung::Local { rung } else { Rung::Staged };
        truncate(&mut endpoint, 200, 199, Rung::Inline);
        truncate(&mut endpoint, 200, 0, Rung::Inline);
        truncate(&mut endpoint, 9 * KIB, 100, Rung::Staged);
        truncate(&mut endpoint, MIB, 100, few);
        truncate(&mut endpoint, MIB, 0, Rung::Inline);
        truncate(&mut endpoint, 2 * MIB, MIB + 1, rung);
    });
}
