//! Staging buffers, which the sender owns and lends. The tiny layout has two, one for each peer.

use nearwire_shm::model::Message;
use nearwire_shm::{Full, Memory};

use crate::support::*;

#[test]
fn a_buffer_is_reused_only_after_its_reader_is_done() {
    explore_ends(ALL, [false, true], || {
        let [mut receiver, mut sender] = pair(Lane::Hot);
        let sending = spawn(move || {
            assert_eq!(sender.mailbox.send(0, 0, &[], &body(0, STAGED)), Ok(true));
            sender.mailbox.send(0, 1, &[], &body(1, STAGED)).is_ok()
        });
        (0..2).for_each(|_| _ = receiver.poll());
        let reused = sending.join().unwrap();
        let expected: Vec<_> = (0..=u8::from(reused)).map(|it| record(1, it, STAGED)).collect();
        assert_eq!(drain(&mut receiver), expected);
        reused
    });
}

#[test]
fn a_returned_buffer_wakes_its_owner() {
    explore(Some(3), || {
        let [mut receiver, mut sender] = pair(Lane::Off);
        let sending = spawn(move || (0..2).for_each(|kind| send(&mut sender, kind, STAGED)));
        (0..2).for_each(|kind| assert_eq!(receiver.receive(), record(1, kind, STAGED)));
        sending.join().unwrap();
    });
}

#[test]
fn a_buffer_passes_between_peers_and_stopped_ones_leave_the_lane_free() {
    explore_ends(ALL, [Ok(true), Err(true)], || {
        let [mut third, mut sender, mut reader, _stopped] = quiet_ranks();
        for lane in [2, 3] {
            assert_eq!(sender.send(lane, 0, &body(0, STAGED)), Ok(true));
        }
        let reading = spawn(move || assert_eq!(reader.receive(), record(1, 0, STAGED)));
        let sent = sender.mailbox.send(0, 1, &[], &body(1, STAGED));
        let len = if sent.is_ok() { STAGED } else { LONG };
        if sent.is_err() {
            assert_eq!(sender.mailbox.send(0, 1, &[], &body(1, LONG)), Ok(false));
        }
        assert_eq!(drain(&mut third), [record(1, 1, len)]);
        reading.join().unwrap();
        sent.map_err(|full| full == Full::Staging)
    });
}

#[test]
fn a_preview_shows_only_what_has_been_written() {
    explore_ends(ALL, 0..=2, || {
        let [mut receiver, mut sender] = pair(Lane::Hot);
        let sending = spawn(move || {
            let bytes = body(0, 128);
            sender
                .mailbox
                .send_packed(0, [1, 0], &[], 128, |to, at| to.write(0, &bytes[at..at + to.len()]))
        });
        let early = (0..2).filter(|_| receiver.poll()).count();
        assert_eq!(sending.join().unwrap(), Ok(()));
        let preview = Message { kind: 1, ..record(1, 0, 64) };
        assert_eq!(drain(&mut receiver), [preview, record(1, 0, 128)]);
        early
    });
}

#[test]
fn a_buffer_that_two_bodies_share_comes_back_after_both() {
    explore_ends(ALL, [false, true], || {
        let [mut receiver, mut sender] = pair(Lane::Hot);
        let sending = spawn(move || {
            let mut send = |kind| sender.mailbox.send_staged(0, [9, kind], &[], &body(kind, SHORT));
            assert_eq!([send(0), send(1)], [Ok(()), Ok(())]);
            send(2).is_ok()
        });
        (0..2).for_each(|_| _ = receiver.poll());
        let reused = sending.join().unwrap();
        let expected: Vec<_> = (0..2 + u8::from(reused)).map(|it| record(1, it, SHORT)).collect();
        assert_eq!(drain(&mut receiver), expected);
        reused
    });
}

#[test]
fn room_that_is_abandoned_behind_a_body_does_not_keep_its_buffer() {
    explore(ALL, || {
        let [mut receiver, mut sender] = pair(Lane::Hot);
        sender.mailbox.send_staged(0, [9, 0], &[], &body(0, SHORT)).unwrap();
        assert_eq!(drain(&mut receiver), [record(1, 0, SHORT)]);
        send(&mut sender, 1, SHORT);
        let space = sender.mailbox.reserve_staged(0, 0, SHORT).unwrap();
        sender.mailbox.abandon(space);
        assert_eq!(sender.mailbox.send(0, 2, &[], &body(2, STAGED)), Ok(true));
    });
}
