//! One lane: publishing, wrapping, skipping, reuse and credits.
//!
//! Neither end sleeps here, since the fences of sleeping would order what the lane must order.

use nearwire_shm::model::Rank;
use nearwire_shm::{Full, Layout, Memory};

use crate::support::*;

/// The sender tries each record once while the receiver polls. Returns how many found room.
fn stream([mut receiver, mut sender]: [Rank; 2], lens: &'static [usize], polls: usize) -> usize {
    let sending = spawn(move || {
        let mut try_send = |&(kind, &len): &(u8, &usize)| {
            let sent = sender.mailbox.send(0, kind, &[], &body(kind, len));
            assert!(matches!(sent, Ok(false) | Err(Full::Lane)));
            sent.is_ok()
        };
        (0..).zip(lens).take_while(|it| try_send(it)).count()
    });
    (0..polls).for_each(|_| _ = receiver.poll());
    let sent = sending.join().unwrap();
    let expected: Vec<_> = (0..).zip(&lens[..sent]).map(|(at, len)| record(1, at, *len)).collect();
    assert_eq!(drain(&mut receiver), expected);
    sent
}

#[test]
fn a_record_is_published_whole() {
    explore_ends(ALL, [false, true], || {
        let [mut receiver, mut sender] = pair(Lane::Hot);
        let sending = spawn(move || sender.mailbox.send(0, 3, b"head", &body(3, LONG)).unwrap());
        let early = receiver.poll();
        sending.join().unwrap();
        let [message] = &drain(&mut receiver)[..] else { panic!("not exactly one record") };
        assert_eq!((message.kind, &message.head[..]), (3, &b"head"[..]));
        assert_eq!(message.body, body(3, LONG));
        early
    });
}

#[test]
fn slots_are_reused_only_after_their_credit() {
    explore_ends(ALL, 3..=5, || stream(pair(Lane::Hot), &[SHORT; 5], 3));
}

#[test]
fn a_long_frame_skips_the_end_of_the_ring() {
    // The lane starts at slot 1, so the second record finds only slot 3 before the end.
    explore_ends(ALL, 1..=3, || stream(pair(Lane::Hot), &[LONG, LONG, SHORT], 3));
}

#[test]
fn the_quick_way_takes_whole_records_and_gives_their_room_back() {
    const LENS: [usize; 4] = [STAGED, SHORT, STAGED, SHORT];
    explore_ends(Some(3), [2, 4], || {
        let [mut receiver, mut sender] = pair(Lane::Hot);
        let sending = spawn(move || {
            let mut goes =
                |at: usize| sender.mailbox.send(0, 0, &[], &body(at as u8, LENS[at])).is_ok();
            (0..LENS.len()).take_while(|at| goes(*at)).count()
        });
        let mut bodies = Vec::new();
        for _ in 0..2 {
            receiver.mailbox.take_quickly(1, (0, 0), 2, |record| {
                let mut bytes = vec![0; record.body.len()];
                record.body.read(0, &mut bytes);
                bodies.push(bytes);
                true
            });
        }
        let sent = sending.join().unwrap();
        bodies.extend(drain(&mut receiver).into_iter().map(|message| message.body));
        assert!(bodies.into_iter().eq((0..sent).map(|at| body(at as u8, LENS[at]))));
        sent
    });
}

/// A long body whose last word, the first of its second slot, is the stamp of an empty record
/// at `position`.
fn forgery(position: u32) -> Vec<u8> {
    let stamp = u64::from(position | 1 << 31) | 66 << 48;
    [&body(0, LONG - 8)[..], &stamp.to_ne_bytes()].concat()
}

#[test]
fn the_forgery_is_a_real_stamp() {
    explore(ALL, || {
        let [mut receiver, _sender] = pair(Lane::Hot);
        let slot_one = Layout::tiny(2).unwrap().lane(1).end - 3 * 64;
        receiver.inbox.write(slot_one, &forgery(1)[LONG - 8..]);
        assert_eq!(drain(&mut receiver), [record(1, 66, 0)]);
    });
}

#[test]
fn old_payload_never_passes_for_a_stamp() {
    explore(ALL, || {
        let [mut receiver, mut sender] = pair(Lane::Hot);
        // It takes positions 1 and 2, and the slot of position 2 is next that of position 6.
        sender.send(0, 0, &forgery(6)).unwrap();
        assert_eq!(receiver.receive().body, forgery(6));
        pass(&mut sender, &mut receiver, SHORT);
        assert_eq!(stream([receiver, sender], &[SHORT; 2], 3), 2);
    });
}

#[test]
fn abandoned_payload_never_passes_for_a_stamp() {
    explore(ALL, || {
        let [mut receiver, mut sender] = pair(Lane::Hot);
        let sending = spawn(move || {
            let space = sender.mailbox.reserve(0, 0, LONG).unwrap();
            space.body().write(0, &forgery(2));
            sender.mailbox.abandon(space);
            send(&mut sender, 0, SHORT);
        });
        (0..2).for_each(|_| _ = receiver.poll());
        sending.join().unwrap();
        assert_eq!(drain(&mut receiver), [record(1, 0, SHORT)]);
    });
}

#[test]
fn an_abandoned_skip_costs_no_room() {
    explore(ALL, || {
        let [mut receiver, mut sender] = pair(Lane::Hot);
        pass(&mut sender, &mut receiver, LONG);
        let sending = spawn(move || {
            let space = sender.mailbox.reserve(0, 0, LONG).unwrap();
            sender.mailbox.abandon(space);
            sender.mailbox.send(0, 0, &[], &body(0, LONG)).unwrap();
        });
        (0..2).for_each(|_| _ = receiver.poll());
        sending.join().unwrap();
        assert_eq!(drain(&mut receiver), [record(1, 0, LONG)]);
    });
}

/// A tiny lane reports its head after every record, so this takes one of eight slots.
#[test]
fn a_lazy_head_is_reported_in_time() {
    explore_ends(ALL, [false, true], || {
        let mut layout = Layout::tiny(1).unwrap();
        layout.slots = 8;
        let [mut receiver, mut sender] = [(); 2].map(|()| Rank::new(layout));
        receiver.attach(0, &sender, 0);
        sender.attach(0, &receiver, 0);
        (0..7).for_each(|kind| send(&mut sender, kind, SHORT));
        assert_eq!(receiver.receive(), record(0, 0, SHORT));
        assert_eq!(sender.mailbox.send(0, 7, &[], &[]), Err(Full::Lane), "the head is not lazy");
        let sending = spawn(move || {
            let sent =
                (7..9).all(|kind| sender.mailbox.send(0, kind, &[], &body(kind, SHORT)).is_ok());
            (sender, sent)
        });
        assert!(receiver.poll());
        let (mut sender, sent) = sending.join().unwrap();
        assert!(sender.mailbox.take_new_room() || sent);
        let expected: Vec<_> =
            (1..if sent { 9 } else { 7 }).map(|it| record(0, it, SHORT)).collect();
        assert_eq!(drain(&mut receiver), expected);
        sent
    });
}
