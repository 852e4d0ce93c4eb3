//! Full lanes, held staging buffers and floods slow their own pair, and nothing else.

use nearwire::{ErrorKind, Rung, from, to};

use crate::common::*;

/// With the default eager limit, which an empty value leaves.
fn eager_by_default(size: usize) -> Cast {
    Cast::new(size).env("NEARWIRE_EAGER_LIMIT", "")
}

#[test]
fn a_message_of_up_to_256_kib_needs_no_receive() {
    eager_by_default(2).run(|me| {
        let mut endpoint = me.join();
        for (tag, len) in (0..).zip([64 * KIB + 1, 256 * KIB - 511, 100 * KIB, 256 * KIB]) {
            if me.rank == 0 {
                assert_eq!(give(&mut endpoint, 1, tag, len).rung(), Rung::Staged);
                me.tell(&format!("sent-{tag}"));
            } else {
                me.take(&format!("sent-{tag}"));
                assert_eq!(expect(&mut endpoint, from(0), tag, len).rung(), Rung::Staged);
            }
            endpoint.barrier().unwrap();
        }
        let longer = endpoint.send(&pattern(9, 256 * KIB + 1), to(me.other()).timeout(BRIEF));
        fails(longer, ErrorKind::TimedOut, &[]);
        endpoint.barrier().unwrap();
    });
}

#[test]
fn long_messages_that_find_no_staging_buffers_are_offered_and_keep_their_order() {
    const LENS: [usize; 5] = [256 * KIB, 200 * KIB, 9, 70 * KIB, 64 * KIB];
    eager_by_default(4).run(|me| {
        let mut endpoint = me.join();
        if me.rank != 0 {
            me.take("sent");
            (0..).zip(LENS).for_each(|(tag, len)| _ = expect(&mut endpoint, from(0), tag, len));
            return;
        }
        let messages = (0..).zip(LENS).flat_map(|it| [1, 2, 3].map(|peer| (peer, it)));
        let mut sends: Vec<_> = messages
            .map(|(peer, (tag, len))| endpoint.isend(pattern(tag, len), to(peer).tag(tag)))
            .collect();
        let is_over: Vec<_> = sends.iter().map(|it| it.result().is_some()).collect();
        // Only the first long one has found room, and it shuts no shorter one out.
        let wanted = [[true, false, false], [false; 3], [true; 3], [false; 3], [true; 3]];
        assert_eq!(is_over, wanted.concat());
        me.tell("sent");
        assert!(endpoint.wait_all(&mut sends, Some(AMPLE)).unwrap());
    });
}

#[test]
fn past_the_unexpected_cap_sends_stay_pending_and_a_matched_one_still_passes() {
    const CAP: usize = MIB;
    const COUNT: u64 = 3000;
    for len in [0, 4 * KIB] {
        Cast::new(2).env("NEARWIRE_UNEXPECTED_LIMIT", ["16k", "1M"][len.min(1)]).run(|me| {
            let mut endpoint = me.join();
            if me.rank == 1 {
                expect(&mut endpoint, from(0).tag(COUNT), COUNT, 100);
                endpoint.barrier().unwrap();
                return (0..COUNT).for_each(|tag| _ = expect(&mut endpoint, from(0), tag, len));
            }
            let start = |tag| endpoint.isend(pattern(tag, len), to(1).tag(tag));
            let mut sends: Vec<_> = (0..COUNT).map(start).collect();
            give(&mut endpoint, 1, COUNT, 100);
            let complete = sends.iter_mut().filter_map(|send| endpoint.test(send)).count();
            // The lane and the staging buffers hold some that left before the cap was reached.
            assert!((64..=CAP / (4 * KIB) + 64).contains(&complete), "{complete} sends completed");
            endpoint.barrier().unwrap();
            sends.iter_mut().for_each(|send| _ = endpoint.wait(send).unwrap());
        });
    }
}

#[test]
fn a_sender_is_eager_again_once_the_flood_has_been_received() {
    Cast::new(2).env("NEARWIRE_UNEXPECTED_LIMIT", "1k").run(|me| {
        let mut endpoint = me.join();
        if me.rank == 0 {
            give(&mut endpoint, 1, 1, 2 * KIB);
            me.take("flooded");
            let refused = endpoint.send("x", to(1).timeout(BRIEF));
            fails(refused, ErrorKind::TimedOut, &[]);
            me.meet("held-back");
            me.take("drained");
            assert_eq!(give(&mut endpoint, 1, 2, 8).rung(), Rung::Inline);
        } else {
            endpoint.peek(from(0)).unwrap();
            me.tell("flooded");
            me.meet("held-back");
            expect(&mut endpoint, from(0), 1, 2 * KIB);
            me.tell("drained");
            expect(&mut endpoint, from(0), 2, 8);
        }
    });
}

#[test]
fn unmatched_staged_messages_do_not_block_the_last_from_being_received_first() {
    staged_only(2).run(|me| {
        let mut endpoint = me.join();
        let len = |tag: u64| [16 * KIB, 300 * KIB][tag as usize % 2];
        if me.rank == 0 {
            let start = |tag| endpoint.isend(pattern(tag, len(tag)), to(1).tag(tag));
            let mut sends: Vec<_> = (0..100).map(start).collect();
            return sends.iter_mut().for_each(|send| _ = endpoint.wait(send).unwrap());
        }
        for tag in (0..100).rev() {
            assert_eq!(expect(&mut endpoint, from(0).tag(tag), tag, len(tag)).rung(), Rung::Staged);
        }
    });
}

#[test]
fn messages_trickle_while_stopped_peers_hold_every_staging_buffer() {
    staged_only(5).run(|me| {
        let mut endpoint = me.join();
        me.meet("joined");
        let lens = [2 * KIB, 16 * KIB, 10, 100 * KIB, 2 * MIB];
        match me.rank {
            0 => {
                let mut held = Vec::new();
                for peer in 2..5 {
                    me.stop(peer);
                    let start = |tag| endpoint.isend(pattern(tag, 16 * KIB), to(peer).tag(tag));
                    held.extend((0..40).map(start));
                }
                // With a buffer to spare, this would be complete without its receiver.
                let stuck = endpoint.send(&pattern(9, 16 * KIB), to(1).timeout(BRIEF));
                fails(stuck, ErrorKind::TimedOut, &[]);
                me.tell("starved");
                lens.into_iter().for_each(|len| _ = give(&mut endpoint, 1, 1, len));
                (2..5).for_each(|peer| me.resume(peer));
                me.tell("resumed");
                held.iter_mut().for_each(|send| _ = endpoint.wait(send).unwrap());
            }
            1 => {
                me.take("starved");
                lens.into_iter().for_each(|len| _ = expect(&mut endpoint, from(0), 1, len));
            }
            _ => {
                me.take("resumed");
                (0..40).for_each(|tag| _ = expect(&mut endpoint, from(0), tag, 16 * KIB));
            }
        }
    });
}

#[test]
fn a_sender_completes_though_its_receipts_found_the_lane_full() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        if me.rank == 0 {
            let mut sends = [1, 2, 3].map(|tag| endpoint.isend(pattern(tag, MIB), to(1).tag(tag)));
            me.take("received");
            for send in &mut sends {
                assert_eq!(endpoint.wait(send).unwrap().rung(), Rung::KernelCopy);
            }
            return me.tell("complete");
        }
        let mut fillers: Vec<_> = (0..200).map(|_| endpoint.isend("filler", to(0))).collect();
        assert!(endpoint.test(fillers.last_mut().unwrap()).is_none());
        (1..4).for_each(|tag| _ = expect(&mut endpoint, from(0), tag, MIB));
        me.tell("received");
        me.take("complete");
    });
}

#[test]
fn two_ranks_that_only_send_drain_each_other() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        let len = |tag: u64| [8, 900, 16 * KIB][tag as usize % 3];
        (0..3000).for_each(|tag| _ = give(&mut endpoint, me.other(), tag, len(tag)));
        (0..3000).for_each(|tag| _ = expect(&mut endpoint, from(me.other()), tag, len(tag)));
    });
}
