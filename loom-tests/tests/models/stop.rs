//! A sender that is killed after each of its steps in turn.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use nearwire_shm::model::{Rank, stop_after};
use nearwire_shm::{Layout, Memory};

use crate::support::*;

/// Checks `model(steps)` for 0, 1, 2... steps, until it always says that its victim finished.
fn after_each_step(bound: Option<usize>, model: fn(usize) -> bool) {
    for steps in 0.. {
        let stopped = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&stopped);
        // Relaxed, here and below: loom's threads are one real thread.
        explore(bound, move || _ = flag.fetch_or(!model(steps), Relaxed));
        if !stopped.load(Relaxed) {
            return assert_ne!(steps, 0, "the victim never stopped");
        }
    }
}

#[test]
fn its_records_arrive_whole_or_not_at_all() {
    const LENS: [usize; 2] = [LONG, STAGED];
    after_each_step(ALL, |steps| {
        let [mut receiver, mut victim] = pair(Lane::Hot);
        // The next long record has to skip.
        pass(&mut victim, &mut receiver, LONG);
        let dying = spawn(move || {
            let mut sent = 0;
            let end = stop_after(steps, || {
                for (kind, len) in (0..).zip(LENS) {
                    sent +=
                        usize::from(victim.mailbox.send(0, kind, &[], &body(kind, len)).is_ok());
                }
            });
            (sent, end.is_some())
        });
        (0..2).for_each(|_| _ = receiver.poll());
        let (sent, finished) = dying.join().unwrap();
        receiver.mailbox.visit(1);
        let received = drain(&mut receiver);
        let all = [record(1, 0, LONG), record(1, 1, STAGED)];
        assert!(received.len() >= sent && all.starts_with(&received), "{sent}: {received:?}");
        finished
    });
}

#[test]
fn another_sender_still_wakes_the_receiver() {
    after_each_step(Some(2), |steps| {
        let [mut receiver, mut victim, mut other] = quiet_ranks();
        let dying = spawn(move || stop_after(steps, || send(&mut victim, 0, SHORT)).is_some());
        let sending = spawn(move || send(&mut other, 1, SHORT));
        let from_other = |rank: &mut Rank| rank.received.iter().find(|it| it.lane == 2).cloned();
        assert_eq!(receiver.wait(from_other), record(2, 1, SHORT));
        sending.join().unwrap();
        dying.join().unwrap()
    });
}

#[test]
fn the_next_sender_on_its_lane_is_heard() {
    after_each_step(ALL, |steps| {
        let [mut receiver, mut victim] = pair(Lane::Off);
        let finished = stop_after(steps, || send(&mut victim, 0, SHORT)).is_some();
        receiver.mailbox.visit(1);
        assert!(drain(&mut receiver).iter().all(|it| *it == record(1, 0, SHORT)));
        receiver.mailbox.detach(1);

        let layout = Layout::tiny(2).unwrap();
        // Of a lane's words, only those that begin a line have been used.
        layout.lane(1).step_by(64).for_each(|at| receiver.inbox.write(at, &[0; 8]));
        let mut heir = Rank::new(layout);
        heir.attach(0, &receiver, 1);
        let (inbox, waker) = (heir.inbox.clone(), heir.futex.clone());
        let sending = spawn(move || send(&mut heir, 1, SHORT));
        receiver.mailbox.attach(1, 0, inbox, waker, true);
        assert_eq!(receiver.receive(), record(1, 1, SHORT));
        sending.join().unwrap();
        finished
    });
}
