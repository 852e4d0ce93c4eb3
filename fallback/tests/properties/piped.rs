//! A feed joined to a drain, with copies that end in any order.

use nearwire_fallback::piped::{Arrived, Drain, Feed, State};
use proptest::prelude::*;

#[derive(Clone, Copy, Debug)]
enum Event {
    Fill(u64),
    FillEnds(usize),
    Publish(u64),
    CopyEnds,
    StopFeed,
    StopDrain,
}

/// A buffer is the range of the message that it was filled with.
struct Pipe {
    len: u64,
    feed: Feed<(u64, u64)>,
    drain: Drain,
    filling: Vec<u64>,
    lent: usize,
    published: u64,
    copying: Vec<u64>,
    landed: u64,
    stopped: [bool; 2],
}

impl Pipe {
    fn apply(&mut self, event: Event) {
        match event {
            Event::Fill(most) => {
                let Some((offset, left)) = self.feed.unstarted() else { return };
                assert!(!self.stopped[0] && offset + left == self.len);
                self.filling
                    .push(self.feed.filling(left.min(most), (offset, offset + left.min(most))));
                self.lent += 1;
            }
            Event::FillEnds(which) if !self.filling.is_empty() => {
                self.feed.filled(self.filling.remove(which % self.filling.len()));
            }
            Event::Publish(most) => self.publish(most),
            Event::CopyEnds if !self.copying.is_empty() => {
                self.landed += self.copying.remove(0);
                self.drain.copied();
            }
            Event::StopFeed => {
                self.feed.stop();
                self.stopped[0] = true;
            }
            Event::StopDrain => {
                self.drain.stop();
                self.stopped[1] = true;
            }
            _ => {}
        }
        let expected = |stopped, idle, whole| match (stopped, idle) {
            (true, true) => State::Stopped,
            (false, true) if whole => State::Done,
            _ => State::Running,
        };
        let (fed, landed) = (self.published == self.len, self.landed == self.len);
        assert_eq!(self.feed.state(), expected(self.stopped[0], self.filling.is_empty(), fed));
        assert_eq!(self.drain.state(), expected(self.stopped[1], self.copying.is_empty(), landed));
    }

    fn publish(&mut self, most: u64) {
        let Some((offset, ready, &(start, end))) = self.feed.ready() else { return };
        assert!(
            !self.stopped[0] && !self.filling.contains(&end),
            "it gave a chunk too early or late"
        );
        assert!(offset == self.published && start <= offset && offset + ready == end);
        let len = ready.min(most);
        let emptied = self.feed.published(len);
        assert_eq!(emptied, (len == ready).then_some((start, end)));
        (self.published, self.lent) = (offset + len, self.lent - usize::from(emptied.is_some()));
        if self.stopped[1] {
            return assert_eq!(self.drain.arrived(offset, len), Arrived::Drop);
        }
        for (offset, len) in
            [(offset + 1, len), (offset, self.len - offset + 1), (offset, u64::MAX)]
        {
            assert_eq!(self.drain.arrived(offset, len), Arrived::OutOfPlace);
        }
        assert_eq!(self.drain.arrived(offset, len), Arrived::Copy);
        self.copying.push(len);
    }
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        20 => (1..20_u64).prop_map(Event::Fill),
        20 => (0..8_usize).prop_map(Event::FillEnds),
        20 => (1..20_u64).prop_map(Event::Publish),
        20 => Just(Event::CopyEnds),
        1 => Just(Event::StopFeed),
        1 => Just(Event::StopDrain),
    ]
}

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn bytes_pass_once_in_order_and_buffers_come_back(
        len in 0..60_u64,
        events in prop::collection::vec(event(), 0..60),
    ) {
        let (filling, lent, published, copying, landed, stopped) = Default::default();
        let (feed, drain) = (Feed::new(len), Drain::new(len));
        let mut pipe = Pipe { len, feed, drain, filling, lent, published, copying, landed, stopped };
        let fair = [Event::Fill(len), Event::FillEnds(0), Event::Publish(len), Event::CopyEnds];
        events.into_iter().chain(fair.into_iter().cycle().take(480)).for_each(|event| pipe.apply(event));
        prop_assert_ne!(pipe.feed.state(), State::Running);
        prop_assert!(pipe.stopped.contains(&true) || pipe.drain.state() == State::Done);
        prop_assert_eq!(pipe.feed.take_buffers().count(), pipe.lent);
    }
}
