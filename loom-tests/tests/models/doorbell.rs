//! The doorbell: several senders, and news.

use nearwire_shm::model::{Rank, Region};
use nearwire_shm::{Layout, Mailbox, Sleep};

use crate::support::*;

#[test]
fn no_ring_of_two_senders_is_lost() {
    explore_ends(ALL, 0..=2, || {
        let [mut receiver, first, second] = quiet_ranks();
        let sending = [first, second].map(|mut it| spawn(move || send(&mut it, 0, SHORT)));
        let early = (0..2).filter(|_| receiver.poll()).count();
        sending.into_iter().for_each(|it| it.join().unwrap());
        let mut received = drain(&mut receiver);
        received.sort_by_key(|it| it.lane);
        assert_eq!(received, [record(1, 0, SHORT), record(2, 0, SHORT)]);
        early
    });
}

#[test]
fn two_senders_wake_a_sleeper() {
    explore_ends(Some(3), [[1, 2], [2, 1]], || {
        let [mut receiver, first, second] = quiet_ranks();
        let sending = [first, second].map(|mut it| spawn(move || send(&mut it, 0, SHORT)));
        let received = [(); 2].map(|()| receiver.receive());
        sending.into_iter().for_each(|it| it.join().unwrap());
        assert!(received.iter().all(|it| it.body == body(0, SHORT)));
        received.map(|it| it.lane)
    });
}

/// Past 16 watched lanes, a lane that rings gets one visit and no fence. The ring must then
/// publish its records alone, also when it finds its bit still set.
#[test]
fn a_ring_publishes_the_records_of_a_lane_that_stays_unwatched() {
    explore(ALL, || {
        let [mut receiver, mut sender] = crowded();
        // It sets the bit with no record, whose release would fence.
        sender.mailbox.notify(0);
        let sending = spawn(move || send(&mut sender, 1, SHORT));
        (0..3).for_each(|_| _ = receiver.poll());
        sending.join().unwrap();
        assert_eq!(drain(&mut receiver), [record(16, 1, SHORT)]);
    });
}

/// A receiver that watches all the lanes it can, and the sender on lane 16.
fn crowded() -> [Rank; 2] {
    let layout = Layout::tiny(17).unwrap();
    let mut receiver = Rank::new(layout);
    let mut sender = Rank::new(layout);
    for lane in 0..16 {
        let inbox = Region::sparse(layout.bytes(), 1, 0);
        receiver.mailbox.attach(lane, 0, inbox.clone(), sender.futex.clone(), false);
        let mut other = Mailbox::new(inbox, layout);
        other.attach(0, lane, receiver.inbox.clone(), receiver.futex.clone(), false);
        other.notify(0);
    }
    receiver.attach(16, &sender, 0);
    sender.attach(0, &receiver, 16);
    assert_eq!(drain(&mut receiver), []);
    [receiver, sender]
}

#[test]
fn news_and_a_record_both_wake_a_sleeper() {
    explore(Some(3), || {
        let [mut receiver, mut sender] = pair(Lane::Off);
        let (bell, arrival) = (receiver.news_bell(), Buffer::new(1));
        let written = arrival.clone();
        let service = spawn(move || {
            written.set(0, 1);
            bell();
        });
        let sending = spawn(move || send(&mut sender, 0, SHORT));
        receiver.wait(|rank| (rank.news != 0).then_some(()));
        assert_eq!(arrival.get(0), 1);
        assert_eq!(receiver.receive(), record(1, 0, SHORT));
        [service, sending].into_iter().for_each(|it| it.join().unwrap());
    });
}

#[test]
fn waiting_for_news_alone_loses_no_record() {
    explore(Some(3), || {
        let [mut receiver, mut sender] = pair(Lane::Off);
        let service = spawn(receiver.news_bell());
        let sending = spawn(move || send(&mut sender, 0, SHORT));
        if receiver.mailbox.arm_for_news(Sleep::Futex) {
            receiver.futex.wait(&receiver.inbox);
        }
        assert_eq!(receiver.receive(), record(1, 0, SHORT));
        [service, sending].into_iter().for_each(|it| it.join().unwrap());
    });
}
