//! With no threshold set, each pair tries the ways of copying. Which one wins is not tested here.

use nearwire::{Rung, Why, from, to};

use crate::common::*;

/// The messages of one length that take the first way.
const UNTRIED: u64 = 8;

fn adapting() -> Cast {
    Cast::new(2).env("NEARWIRE_KERNEL_COPY_MIN", "auto")
}

#[test]
fn the_first_messages_take_a_known_rung_and_then_the_other_is_tried() {
    adapting().run(|me| {
        let mut endpoint = me.join();
        let status = |tag| match me.rank {
            0 => give(&mut endpoint, 1, tag, 100 * KIB),
            _ => expect(&mut endpoint, from(0), tag, 100 * KIB),
        };
        let statuses: Vec<_> = (0..300).map(status).collect();
        for status in &statuses[..UNTRIED as usize] {
            assert_eq!(status.rung(), Rung::Staged);
            assert!(status.passed_over().any(|it| it == (Rung::KernelCopy, Why::Slower)));
        }
        assert_eq!(statuses[UNTRIED as usize].rung(), Rung::KernelCopy);
        assert_eq!(endpoint.counters().unwrap().refused(), 0);
    });
}

#[test]
fn a_long_message_never_waits_for_a_sender_that_is_away() {
    for polls in [false, true] {
        adapting().run(|me| {
            let mut endpoint = me.join();
            for tag in 0..3 * UNTRIED {
                if me.rank == 0 {
                    let mut send = endpoint.isend(pattern(tag, MIB), to(1).tag(tag));
                    me.take(&format!("got-{tag}"));
                    assert_eq!(endpoint.wait(&mut send).unwrap().rung(), Rung::KernelCopy);
                    continue;
                }
                let mut receive = endpoint.irecv(vec![0_u8; MIB], from(0));
                until(|| !polls || endpoint.test(&mut receive).is_some());
                assert_eq!(endpoint.wait(&mut receive).unwrap().rung(), Rung::KernelCopy);
                assert_pattern(&receive.into_buffer().unwrap(), tag);
                me.tell(&format!("got-{tag}"));
            }
            assert_eq!(endpoint.counters().unwrap().refused(), 0);
        });
    }
}

#[test]
fn every_way_fills_a_target_that_is_not_aligned_and_nothing_around_it() {
    adapting().run(|me| {
        let mut endpoint = me.join();
        // Enough for a whole round of trials.
        for tag in 0..4 * UNTRIED {
            let (start, len) = (1 + 5 * tag as usize, 300 * KIB + 7 * tag as usize);
            if me.rank == 0 {
                give(&mut endpoint, 1, tag, len);
                continue;
            }
            let mut room = vec![0xEE_u8; start + len + 64];
            endpoint.recv(&mut room[start..][..len], from(0).tag(tag)).unwrap();
            assert_pattern(&room[start..][..len], tag);
            assert!(room[..start].iter().chain(&room[start + len..]).all(|byte| *byte == 0xEE));
        }
        let counters = endpoint.counters().unwrap();
        let carried = |rung| counters.sent_by(rung) + counters.received_by(rung);
        assert!(carried(Rung::KernelCopy) >= UNTRIED, "{counters:?}");
    });
}

#[test]
fn windows_keep_their_order_and_bytes_while_the_way_changes() {
    adapting().run(|me| {
        let mut endpoint = me.join();
        for (round, len) in (0..40).flat_map(|round| [(round, 70 * KIB), (round, 300 * KIB)]) {
            let tags = 6 * round..6 * round + 6;
            let start = |tag| match me.rank {
                0 => endpoint.isend(pattern(tag, len), to(1).tag(tag)),
                _ => endpoint.irecv(vec![0; len], from(0)),
            };
            let requests: Vec<_> = tags.clone().map(start).collect();
            for (tag, mut request) in tags.zip(requests) {
                assert_eq!(endpoint.wait(&mut request).unwrap().tag(), tag);
                assert_pattern(&request.into_buffer().unwrap(), tag);
            }
        }
        let counters = endpoint.counters().unwrap();
        let carried = |rung| counters.sent_by(rung) + counters.received_by(rung);
        assert!(carried(Rung::Staged).min(carried(Rung::KernelCopy)) >= UNTRIED, "{counters:?}");
    });
}
