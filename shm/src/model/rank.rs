//! Connected mailboxes with blocking calls, which wait as an endpoint does.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Futex, Region, heavy_fence, machine};
use crate::{Armed, Full, Layout, Mailbox, Memory, Polled, Sleep};

/// One process of a model.
#[derive(Debug)]
pub struct Rank {
    /// The shipped mailbox.
    pub mailbox: Mailbox<Region>,
    /// Its inbox.
    pub inbox: Region,
    /// What it sleeps on.
    pub futex: Arc<Futex>,
    /// The records that [`poll`](Self::poll) has taken, oldest first.
    pub received: VecDeque<Message>,
    /// How often `poll` has found [`Polled::News`].
    pub news: usize,
    layout: Layout,
}

/// A record, copied out of its lane.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// The lane that it came by.
    pub lane: usize,
    /// The sender's choice.
    pub kind: u8,
    /// The head.
    pub head: Vec<u8>,
    /// The body.
    pub body: Vec<u8>,
}

/// `N` ranks of [`Layout::tiny`], each attached to all others. Rank `i` is lane `i` everywhere.
/// A body can have up to 128 bytes.
pub fn ranks<const N: usize>() -> [Rank; N] {
    ranks_for_bodies(0)
}

/// The same, with staging buffers that hold bodies of `len` bytes. Longer ones slow a model.
pub fn ranks_for_bodies<const N: usize>(len: usize) -> [Rank; N] {
    let mut layout = Layout::tiny(N).expect("a model has at least one rank");
    layout.staging_unit = layout.staging_unit.max(len.next_power_of_two());
    let mut ranks = [(); N].map(|()| Rank::new(layout));
    for (ours, theirs) in (0..N).flat_map(|ours| (0..ours).map(move |theirs| (ours, theirs))) {
        let (before, after) = ranks.split_at_mut(ours);
        after[0].attach(theirs, &before[theirs], ours);
        before[theirs].attach(ours, &after[0], theirs);
    }
    ranks
}

impl Rank {
    /// A rank with a [`heavy_fence`] and no peers.
    pub fn new(layout: Layout) -> Self {
        let inbox = Region::inbox(&layout);
        let mailbox = Mailbox::new(inbox.clone(), layout).with_heavy_fence(heavy_fence);
        Self { mailbox, inbox, futex: Arc::default(), received: VecDeque::new(), news: 0, layout }
    }

    /// Our half of a connection with `peer`, who writes `lane` here while we write `remote_lane`.
    pub fn attach(&mut self, lane: usize, peer: &Self, remote_lane: usize) {
        self.mailbox.attach(lane, remote_lane, peer.inbox.clone(), peer.futex.clone(), true);
    }

    /// Rings our doorbell for news from any thread, as the service thread does.
    pub fn news_bell(&self) -> impl Fn() + use<> {
        let doorbell = crate::mailbox::Doorbell::new(&self.inbox, &self.layout);
        let futex = Arc::clone(&self.futex);
        move || doorbell.ring_news().into_iter().for_each(|how| crate::Wake::wake(&*futex, how))
    }

    /// Polls once, and returns whether that found a record or news.
    ///
    /// # Panics
    /// If a lane is corrupt.
    pub fn poll(&mut self) -> bool {
        match self.mailbox.poll() {
            Polled::Empty => return false,
            Polled::News => self.news += 1,
            Polled::Corrupt(lane) => panic!("lane {lane} is corrupt"),
            Polled::Record(record) => {
                let [head, body] = [&record.head, &record.body].map(|view| {
                    let mut bytes = vec![0; view.len()];
                    view.read(0, &mut bytes);
                    bytes
                });
                self.mailbox.release(&record);
                self.received.push_back(Message {
                    lane: record.lane,
                    kind: record.kind,
                    head,
                    body,
                });
            }
        }
        true
    }

    /// Polls and sleeps until `ready` gives something. It is asked once more between arming the
    /// doorbell and sleeping, and so must not poll.
    pub fn wait<T>(&mut self, mut ready: impl FnMut(&mut Self) -> Option<T>) -> T {
        let mut armed = Armed::Work;
        loop {
            if let Some(value) = ready(self) {
                return value;
            }
            match armed {
                Armed::Work => {}
                Armed::Sleep => self.futex.wait(&self.inbox),
                // Loom has no clock. A nap is long enough for every store under way to land.
                Armed::Nap => machine::settle(),
            }
            armed = if self.poll() { Armed::Work } else { self.mailbox.arm(Sleep::Futex) };
        }
    }

    /// Waits for the next record.
    pub fn receive(&mut self) -> Message {
        self.wait(|rank| rank.received.pop_front())
    }

    /// Sends a record with no head, waiting for room in the lane if need be. Returns whether its
    /// body was staged.
    ///
    /// # Panics
    /// If the body is longer than [`Mailbox::max_body`]. See [`ranks_for_bodies`].
    pub fn send(&mut self, lane: usize, kind: u8, body: &[u8]) -> Result<bool, Full> {
        let (len, limit) = (body.len(), self.mailbox.max_body().max(self.mailbox.max_inline()));
        assert!(
            len <= limit,
            "a body of {len} bytes is past this model's limit of {limit}; \
             make the ranks with `model::ranks_for_bodies({len})`"
        );
        loop {
            match self.mailbox.send(lane, kind, &[], body) {
                Err(Full::Lane) => self.wait(|rank| rank.mailbox.take_new_room().then_some(())),
                sent => return sent,
            }
        }
    }
}
