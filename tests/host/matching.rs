//! Which receive gets which message.

use nearwire::{ErrorKind, Rung, from, from_any, to};

use crate::common::*;

#[test]
fn no_wildcard_reaches_into_another_space() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        let spaces = [u32::MAX, 7, 0];
        if me.rank == 0 {
            for space in spaces {
                endpoint.send(&[space], to(1).space(space).tag(5)).unwrap();
            }
            return;
        }
        for space in spaces.into_iter().rev() {
            let (got, _) = endpoint.recv_vec::<u32>(from_any().space(space)).unwrap();
            assert_eq!(got, [space]);
            assert_eq!(endpoint.try_peek(from_any().space(space)).unwrap(), None);
        }
    });
}

#[test]
fn a_mask_ignores_its_bits_and_no_others() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        let tags = [0x1ab, 1 << 63 | 0x2ab, 0x2cd, 0x2ab, u64::MAX];
        if me.rank == 0 {
            return tags.into_iter().for_each(|tag| _ = give(&mut endpoint, 1, tag, 30));
        }
        expect(&mut endpoint, from(0).tag(u64::MAX), u64::MAX, 30);
        expect(&mut endpoint, from(0).tag_ignoring(0x2ff, 0xff), 0x2cd, 30);
        expect(&mut endpoint, from(0).tag_ignoring(0x2ab, 1 << 63), tags[1], 30);
        expect(&mut endpoint, from(0).tag(0x2ab), 0x2ab, 30);
        expect(&mut endpoint, from(0), 0x1ab, 30);
    });
}

#[test]
fn a_named_source_is_the_only_one_and_any_source_says_which() {
    ranks(4, |me| {
        let mut endpoint = me.join();
        if me.rank != 0 {
            (0..2).for_each(|_| _ = give(&mut endpoint, 0, me.rank as u64, 60));
            return me.meet("sent");
        }
        me.meet("sent");
        for peer in (1..4).rev() {
            assert_eq!(expect(&mut endpoint, from(peer), peer as u64, 60).peer(), peer);
        }
        for peer in [2, 3, 1] {
            let status = expect(&mut endpoint, from_any().tag(peer as u64), peer as u64, 60);
            assert_eq!(status.peer(), peer);
        }
    });
}

#[test]
fn user_data_rides_along_on_every_way() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        for (len, rung) in WAYS {
            let data = !(len as u32);
            let status = match me.rank {
                0 => endpoint.send(&pattern(3, len), to(1).tag(3).data(data)).unwrap(),
                _ => expect(&mut endpoint, from_any(), 3, len),
            };
            assert_eq!((status.peer(), status.len()), (me.other(), len));
            assert_eq!((status.data(), status.rung()), (data, rung));
        }
    });
}

#[test]
fn the_oldest_receive_that_takes_a_message_gets_it() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        for (len, rung) in WAYS {
            let exact = from(0).tag(4);
            let wanted = [from_any(), exact, from(0).tag_ignoring(5, 1), from_any().tag(4), exact];
            if me.rank == 0 {
                endpoint.barrier().unwrap();
                (0..5).for_each(|at| _ = endpoint.send(&pattern(at, len), to(1).tag(4)).unwrap());
                continue;
            }
            let requests = wanted.map(|wanted| endpoint.irecv(vec![0_u8; len], wanted));
            endpoint.barrier().unwrap();
            for (at, mut request) in (0..).zip(requests) {
                assert_eq!(endpoint.wait(&mut request).unwrap().rung(), rung);
                assert_pattern(&request.into_buffer().unwrap(), at);
            }
        }
    });
}

#[test]
fn a_burst_of_mixed_sizes_at_a_slow_receiver_keeps_its_order() {
    let way = |tag: u64| WAYS[[0, 0, 3, 0, 1, 1, 2, 0, 0, 1, 0][tag as usize % 11]];
    ranks(2, |me| {
        let mut endpoint = me.join();
        for burst in 0..3 {
            let tags = burst * 300..(burst + 1) * 300;
            if me.rank == 0 {
                let start = |tag| endpoint.isend(pattern(tag, way(tag).0), to(1).tag(tag));
                let mut sends: Vec<_> = tags.map(start).collect();
                me.tell(&format!("burst-{burst}"));
                sends.iter_mut().for_each(|send| _ = endpoint.wait(send).unwrap());
            } else {
                me.take(&format!("burst-{burst}"));
                for (tag, (len, rung)) in tags.map(|tag| (tag, way(tag))) {
                    assert_eq!(expect(&mut endpoint, from_any(), tag, len).rung(), rung);
                }
            }
        }
    });
}

#[test]
fn a_probe_claims_its_message_and_a_peek_does_not() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        for (len, rung) in WAYS {
            if me.rank == 0 {
                let mut first = endpoint.isend(pattern(1, len), to(1).tag(1).data(9));
                give(&mut endpoint, 1, 2, len);
                endpoint.wait(&mut first).unwrap();
                continue;
            }
            let seen = endpoint.peek(from_any()).unwrap();
            assert_eq!((seen.peer(), seen.tag(), seen.len(), seen.data()), (0, 1, len, 9));
            assert_eq!(endpoint.try_peek(from(0)).unwrap(), Some(seen));
            let message = endpoint.probe(from_any()).unwrap();
            assert_eq!(message.status(), seen);
            expect(&mut endpoint, from_any(), 2, len);
            assert_eq!(expect(&mut endpoint, message.claimed(), 1, len).rung(), rung);
        }
    });
}

#[test]
fn one_probe_finds_a_message_that_is_queued_behind_others() {
    ranks(4, |me| {
        let mut endpoint = me.join();
        if me.rank != 0 {
            (0..50).for_each(|tag| _ = give(&mut endpoint, 0, tag, 8));
        }
        me.meet("sent");
        if me.rank == 0 {
            let found = endpoint.try_probe(from(3).tag(49)).unwrap().unwrap();
            expect(&mut endpoint, found.claimed(), 49, 8);
        }
    });
}

#[test]
fn a_new_vector_gets_the_whole_message_or_leaves_it() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        for (len, rung) in [(0, Rung::Inline)].into_iter().chain(WAYS) {
            if me.rank == 0 {
                give(&mut endpoint, 1, 1, len);
                continue;
            }
            if len % 8 != 0 {
                let misfit = endpoint.recv_vec::<u64>(from(0));
                fails(misfit, ErrorKind::InvalidInput, &["8-byte values"]);
            }
            let (bytes, status) = endpoint.recv_vec::<u8>(from(0)).unwrap();
            assert_eq!((bytes.len(), status.rung()), (len, rung));
            assert_pattern(&bytes, 1);
        }
    });
}

#[test]
fn a_rank_can_send_to_itself() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        let rungs = WAYS.map(|(len, _)| swap(&mut endpoint, me.rank, len));
        assert_eq!(rungs, [Rung::Inline, Rung::Staged, Rung::Local, Rung::Local]);
        // More than its own lane and staging buffers hold.
        (0..500).for_each(|tag| _ = give(&mut endpoint, me.rank, tag, 9 * KIB));
        (0..500).for_each(|tag| _ = expect(&mut endpoint, from(me.rank), tag, 9 * KIB));
    });
}

#[test]
fn more_messages_than_sixteen_bits_count_pass_some_that_are_held_back() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        let (held, passing): (Vec<u64>, Vec<u64>) = (0..70_000).partition(|tag| tag % 999 == 0);
        if me.rank == 0 {
            return (0..70_000).for_each(|tag| _ = give(&mut endpoint, 1, tag, 12));
        }
        passing.into_iter().for_each(|tag| _ = expect(&mut endpoint, from(0).tag(tag), tag, 12));
        held.into_iter().for_each(|tag| _ = expect(&mut endpoint, from(0), tag, 12));
    });
}
