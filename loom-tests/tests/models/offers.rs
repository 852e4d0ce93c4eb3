//! An exposure's gate: withdrawing, readiness, and cancelling against matching and delivery.

use nearwire_shm::claim::{Entry, NoSeat, Readiness, Role};
use nearwire_shm::model::Region;

use crate::support::*;

const DATA: u8 = 7;
const NOTE: u8 = 11;

/// A table of one entry, that entry on offer, and its buffer.
fn offer(readiness: Readiness) -> (Region, Entry<Region>, Buffer) {
    let (table, buffer) = (Region::new(64), Buffer::new(1));
    let entry = Entry::new(&table, 0, 1).unwrap();
    buffer.set(0, DATA);
    entry.open(readiness);
    (table, entry, buffer)
}

/// Reads the buffer under a claim, unless it has been withdrawn.
fn get(entry: &Entry<Region>, lane: usize, buffer: &Buffer) -> Option<u8> {
    let seat = entry.sit(lane, 1).inspect_err(|why| assert_eq!(*why, NoSeat::Withdrawn)).ok()?;
    let byte = seat.claim(Role::Initiator).map(|chunk| {
        let byte = buffer.get(chunk);
        seat.finish(Role::Initiator, true);
        byte
    });
    seat.leave();
    byte
}

/// Withdraws, and scribbles on the buffer if it is free at once. Returns whether it was.
fn take_back(entry: &Entry<Region>, buffer: &Buffer) -> (Option<u8>, bool) {
    let (note, free) = (entry.withdraw(), !entry.is_held());
    if free {
        buffer.set(0, 0);
    }
    (note, free)
}

#[test]
fn a_withdrawn_buffer_is_never_touched() {
    explore_ends(Some(4), [(None, true), (Some(DATA), false), (Some(DATA), true)], || {
        let (_, entry, buffer) = offer(Readiness::Ready);
        let theirs = (entry.clone(), buffer.clone());
        let getting = spawn(move || get(&theirs.0, 1, &theirs.1));
        let (_, free) = take_back(&entry, &buffer);
        let got = getting.join().unwrap();
        assert_eq!(entry.seats().count(), 0);
        (got, free)
    });
}

#[test]
fn two_initiators_never_share_a_seat() {
    explore(Some(3), || {
        let (_, entry, buffer) = offer(Readiness::Ready);
        let getting = [1, 2].map(|lane| {
            let (entry, buffer) = (entry.clone(), buffer.clone());
            spawn(move || get(&entry, lane, &buffer))
        });
        assert_eq!(getting.map(|it| it.join().unwrap()), [Some(DATA); 2]);
        assert_eq!(take_back(&entry, &buffer), (None, true));
    });
}

#[test]
fn an_old_key_never_reaches_the_entrys_next_buffer() {
    explore_ends(Some(4), [None, Some(DATA)], || {
        let (table, entry, buffer) = offer(Readiness::Ready);
        let theirs = (entry.clone(), buffer.clone());
        let getting = spawn(move || get(&theirs.0, 1, &theirs.1));
        if take_back(&entry, &buffer).1 {
            Entry::new(&table, 0, 2).unwrap().open(Readiness::Ready);
        }
        let got = getting.join().unwrap();
        assert!(!entry.set_matched());
        got
    });
}

#[test]
fn a_buffer_is_touched_only_once_it_is_ready() {
    for (ready, end) in [(true, Readiness::Ready), (false, Readiness::Spoilt)] {
        explore(ALL, move || {
            let (_, entry, buffer) = offer(Readiness::Waiting);
            let [mut getter, owner] = pair(Lane::Off);
            let theirs = (entry.clone(), buffer.clone());
            let working = spawn(move || {
                theirs.1.set(0, DATA + 1);
                theirs.0.set_ready(ready);
                owner.mailbox.notify(0);
            });
            assert!(entry.set_matched());
            let waited = getter.wait(|_| entry.readiness().filter(|it| *it != Readiness::Waiting));
            assert_eq!(waited, end);
            if ready {
                // Without a seat, whose fence would order this too.
                assert_eq!(buffer.get(0), DATA + 1);
            }
            working.join().unwrap();
        });
    }
}

#[test]
fn a_cancel_and_a_delivery_agree_on_the_winner() {
    explore_ends(Some(4), ["cancelled", "matched", "copied", "delivered"], || {
        let (_, entry, buffer) = offer(Readiness::Ready);
        let theirs = (entry.clone(), buffer.clone());
        let cancelling = spawn(move || take_back(&theirs.0, &theirs.1).0);
        let end = match entry.set_matched().then(|| get(&entry, 1, &buffer)) {
            None => "cancelled",
            Some(None) => "matched",
            Some(Some(byte)) => {
                assert_eq!(byte, DATA);
                if entry.set_delivered(NOTE) { "delivered" } else { "copied" }
            }
        };
        assert_eq!(cancelling.join().unwrap(), (end == "delivered").then_some(NOTE));
        end
    });
}

#[test]
fn undoing_a_match_never_revives_a_cancelled_offer() {
    explore_ends(ALL, 0..=2, || {
        let (_, entry, _) = offer(Readiness::Ready);
        let theirs = entry.clone();
        let cancelling = spawn(move || theirs.withdraw());
        let steps = if entry.set_matched() { 1 + u8::from(entry.unset_matched()) } else { 0 };
        assert_eq!(cancelling.join().unwrap(), None);
        assert_eq!(entry.readiness(), None);
        steps
    });
}

/// The receiver acknowledges as `Core::acknowledge` does, and is then never called again.
#[test]
fn a_receipt_that_finds_the_lane_full_still_ends_its_offer() {
    const RECEIPT: u8 = 50;
    for lane in [Lane::Off, Lane::Hot] {
        explore_ends(Some(3), [false, true], move || {
            let (_, entry, _) = offer(Readiness::Ready);
            let [mut owner, mut receiver] = pair(lane);
            (0..3).for_each(|kind| send(&mut receiver, kind, SHORT));
            let theirs = entry.clone();
            let receiving = spawn(move || {
                assert!(theirs.set_matched() && theirs.set_delivered(NOTE));
                let sent = receiver.mailbox.send(0, RECEIPT, &[], &[]).is_ok();
                if !sent {
                    receiver.mailbox.report_missed_receipt(0);
                }
                sent
            });
            owner.wait(|rank| {
                let missed = rank.mailbox.take_missed_receipts(1) && entry.readiness().is_none();
                (missed || rank.received.iter().any(|it| it.kind == RECEIPT)).then_some(())
            });
            assert_eq!(entry.withdraw(), Some(NOTE));
            receiving.join().unwrap()
        });
    }
}
