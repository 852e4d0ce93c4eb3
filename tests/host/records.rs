//! A link's records.

use nearwire::link::{Event, Link};
use nearwire::{Builder, ErrorKind, Rung};

use crate::common::*;

/// Sends to a peer that sends nothing back.
fn push(link: &mut Link, peer: usize, label: u64, len: usize) {
    let bytes = pattern(label, len);
    while !link.send(peer, label, &bytes).unwrap() {
        assert!(link.wait(None).unwrap().is_none());
    }
}

#[track_caller]
fn pull(link: &mut Link, peer: usize, label: u64, len: usize) {
    let (sender, found, bytes) = record(link);
    assert_eq!((sender, found, bytes.len()), (peer, label, len));
    assert_pattern(&bytes, label);
}

#[test]
fn records_of_every_size_arrive_in_order() {
    let edges = (1..=16).flat_map(|pages| [pages * 4096 - 1, pages * 4096, pages * 4096 + 1]);
    let lens: Vec<_> = (0..4200).chain(edges).filter(|len| *len <= Link::MAX_RECORD).collect();
    for rungs in ["all", "staged"] {
        Cast::new(2).env("NEARWIRE_RUNGS", rungs).run(|me| {
            let mut link = me.link();
            for &len in &lens {
                [push, pull][me.rank](&mut link, me.other(), !(len as u64), len);
            }
            let counters = link.counters().unwrap();
            let inline = counters.sent_by(Rung::Inline) + counters.received_by(Rung::Inline);
            assert_eq!(inline, if rungs == "all" { 257 } else { 0 });
            assert_eq!(counters.sent() + counters.received(), lens.len() as u64);
            fails(link.send(0, 0, &[0; Link::MAX_RECORD + 1]), ErrorKind::Limit, &["65536"]);
        });
    }
}

#[test]
fn a_short_header_does_not_count_towards_the_inline_limit() {
    ranks(2, |me| {
        let mut link = me.link();
        for (label, [header, body]) in (0..).zip([[31, 256], [31, 257], [32, 256], [1, 65535]]) {
            let bytes = pattern(label, header + body);
            match me.rank {
                0 => assert!(link.send_parts(1, label, bytes.split_at(header).into()).unwrap()),
                _ => pull(&mut link, 0, label, bytes.len()),
            }
            let counters = link.counters().unwrap();
            assert_eq!(counters.sent_by(Rung::Inline) + counters.received_by(Rung::Inline), 1);
        }
    });
}

#[test]
fn a_full_lane_refuses_a_record_until_the_peer_reads() {
    for len in [0, 1000, Link::MAX_RECORD] {
        ranks(2, |me| {
            let mut link = me.link();
            if me.rank == 1 {
                me.take("full");
                return (0..300).for_each(|label| pull(&mut link, 0, label, len));
            }
            let fits = |label: &u64| link.send(1, *label, &pattern(*label, len)).unwrap();
            let sent = (0..300).take_while(fits).count() as u64;
            assert!((1..300).contains(&sent));
            assert!(link.reserve(1, len).unwrap().is_none());
            me.tell("full");
            (sent..300).for_each(|label| push(&mut link, 1, label, len));
        });
    }
}

#[test]
fn an_abandoned_reservation_sends_nothing_and_keeps_no_room() {
    ranks(2, |me| {
        let mut link = me.link();
        for label in 0..600 {
            let len = label as usize % 90;
            if me.rank == 1 {
                pull(&mut link, 0, label, len);
                continue;
            }
            let abandoned = [900, 30, Link::MAX_RECORD][label as usize % 3];
            if let Some(mut room) = link.reserve(1, abandoned).unwrap() {
                room.write(0, &vec![0xff; abandoned]);
            }
            until(|| link.reserve(1, len).unwrap().is_some());
            let (mut room, bytes) = (link.reserve(1, len).unwrap().unwrap(), pattern(label, len));
            assert!(room.as_mut_ptr().addr().is_multiple_of(8));
            room.write(len / 2, &bytes[len / 2..]);
            room.write(0, &bytes[..len / 2]);
            room.commit(label);
        }
        if me.rank == 1 {
            assert!(matches!(event(&mut link), Event::Lost { peer: 0, .. }));
        }
    });
}

#[test]
fn a_payload_stays_whole_while_its_holder_sends_and_its_sender_presses_on() {
    for len in [500, 20 * KIB] {
        ranks(2, |me| {
            let mut link = me.link();
            if me.rank == 0 {
                push(&mut link, 1, 0, len);
                me.take("holding");
                let fits = |label: &u64| link.send(1, *label, &pattern(*label, len)).unwrap();
                assert!((1..1000).take_while(fits).count() < 999);
                me.tell("full");
                return (0..3).for_each(|label| pull(&mut link, 1, label, len));
            }
            pull(&mut link, 0, 0, len);
            me.tell("holding");
            me.take("full");
            for label in 0..3 {
                assert!(link.send(0, label, &pattern(label, len)).unwrap());
                assert_eq!(link.payload().to_vec(), pattern(0, len));
            }
            link.release();
            assert!(link.payload().is_empty());
        });
    }
}

#[test]
fn a_peer_is_connected_before_its_records_and_lost_after_them() {
    Cast::new(2).mortal(1).run(|me| {
        let mut link = Builder::new().open_link().unwrap();
        me.publish(link.address());
        let len = |label| [10, 5000][label as usize % 2];
        if me.rank == 1 {
            let peer = link.connect(&me.address_of(0)).unwrap();
            for label in 0..40 {
                assert!(link.send(peer, label, &pattern(label, len(label))).unwrap());
            }
            me.die();
        }
        me.await_exit(1);
        let first = event(&mut link);
        let Event::Connected { peer, .. } = first else { panic!("{first:?} came first") };
        (0..40).for_each(|label| pull(&mut link, peer, label, len(label)));
        let last = event(&mut link);
        let Event::Lost { peer: lost, error, .. } = last else { panic!("{last:?} came last") };
        assert_eq!((lost, error.kind()), (peer, ErrorKind::PeerLost));
        assert!(link.wait(Some(BRIEF)).unwrap().is_none());
        fails(link.send(peer, 0, b"late"), ErrorKind::PeerLost, &[]);
    });
}

#[test]
fn a_flushed_record_that_had_to_trickle_outlives_its_sender() {
    Cast::new(4).mortal(0).run(|me| {
        let mut link = me.link();
        me.meet("joined");
        match me.rank {
            0 => {
                for idle in 2..4 {
                    while link.send(idle, 0, &[0; 4096]).unwrap()
                        && link.send(idle, 0, &[0; 12288]).unwrap()
                    {}
                }
                assert!(link.send(1, 1, &pattern(1, Link::MAX_RECORD)).unwrap());
                link.flush(1, 7).unwrap();
                assert!(link.wait(Some(BRIEF)).unwrap().is_none());
                me.tell("starved");
                let flushed = event(&mut link);
                assert!(matches!(flushed, Event::Flushed { context: 7, result: Ok(()), .. }));
                me.die();
            }
            1 => {
                me.take("starved");
                pull(&mut link, 0, 1, Link::MAX_RECORD);
                me.tell("read");
                me.await_exit(0);
            }
            _ => {
                me.take("read");
                me.await_exit(0);
            }
        }
    });
}
