//! One endpoint's mailbox: its own inbox, and a lane in the inbox of each peer.

mod bypass;
mod doorbell;
mod lane;
mod receipts;
mod receive;
mod send;
mod watch;

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use doorbell::Doorbell;
pub use doorbell::Sleep;
pub(crate) use receive::staged_ranges;
pub use receive::{Armed, Polled, Record};
pub use send::{Full, Space};

use crate::layout::SLOT;
use crate::{Layout, Memory, Pool, Run};
use bypass::Bypass;
use lane::{Consumer, Producer, STAMP};
use watch::{Flags, Watch};

/// The most bytes in the head of a record: what a slot has left after naming a staging buffer.
pub const MAX_HEAD: usize = SLOT - STAMP - REFERENCE;
/// The bytes that name a staged body: its offset and its length.
const REFERENCE: usize = 8;

// A frame's label: the record's kind, the length of its head, and whether its body is staged.
const LABEL_HEAD_SHIFT: u16 = 8;
const LABEL_STAGED: u16 = 1 << 15;

/// Wakes the owner of an inbox.
pub trait Wake: Send + Sync {
    /// Called after its doorbell was rung while it slept.
    fn wake(&self, how: Sleep);
}

/// Moves records between inboxes, in order and without locks.
///
/// A record is a kind, a head of up to [`MAX_HEAD`] bytes and a body. A peer is known by the
/// number of the lane that it writes in this inbox. `examples/owned_segment.rs` shows two
/// processes that lay their mailboxes over a segment of their own.
pub struct Mailbox<M> {
    layout: Layout,
    inbox: M,
    doorbell: Doorbell<M>,
    pairs: Vec<Option<Box<Pair<M>>>>,
    /// The lanes that `poll` visits: the watched ones, and others until they are found empty.
    active: Vec<usize>,
    cursor: usize,
    watched: usize,
    polls: u32,
    heavy_fence: Option<Box<dyn Fn() -> bool + Send>>,
    /// Whether that fence has failed since `arm` last asked for a nap.
    nap_owed: bool,
    times_stores: bool,
    staging: M,
    pool: Pool,
    /// The lanes whose `Pair::loans` may not be empty.
    borrowers: Vec<usize>,
    /// The lanes whose `Pair::wanted_at` may be set.
    wanting: Vec<usize>,
    /// Whether one of those has had room made since `take_new_room`.
    new_room: bool,
    /// The loans of muted peers.
    muted: Vec<(usize, Run)>,
}

/// Both directions between this endpoint and one peer.
struct Pair<M> {
    tx: Producer<M>,
    tx_flags: Flags<M>,
    rx: Consumer<M>,
    rx_flags: Flags<M>,
    watch: Watch,
    /// Records since the lane became watched, and that count at the last sweep.
    heat: u32,
    swept_heat: u32,
    active: bool,
    /// Whether the peer's light fences pair with our heavy one.
    may_be_hot: bool,
    notice: M,
    staging: M,
    doorbell: Doorbell<M>,
    /// Our lane in the peer's inbox.
    remote_lane: usize,
    waker: Arc<dyn Wake>,
    loans: VecDeque<Loan>,
    loaned: usize,
    /// What the last of those has free behind its bodies.
    leftover: Range<usize>,
    borrower: bool,
    bypass: Bypass,
    /// The peer's head when we last found no space.
    wanted_at: Option<u64>,
    /// Our receipts that found its lane full, and its count of the same when we last looked.
    receipts_missed: u64,
    receipts_seen: u64,
}

/// Our staging buffers that a peer may be reading.
///
/// It fits a register. Passed through memory, it would be written narrow and read wide, and that
/// read waits until every earlier store has reached the peer.
#[derive(Clone, Copy)]
#[repr(align(8))]
struct Loan {
    /// The low half of the head that frees them.
    end: u32,
    run: Run,
}

fn part<M: Memory>(inbox: &M, range: Range<usize>) -> M {
    inbox.slice(range.start, range.len())
}

impl<M: Memory> Mailbox<M> {
    /// The mailbox of the endpoint that owns `inbox`, which must be zeroed.
    ///
    /// # Panics
    /// If `inbox` is shorter than the layout, or that is not one that could be used.
    pub fn new(inbox: M, layout: Layout) -> Self {
        assert!(layout.staging_unit.is_power_of_two(), "unusable staging buffers");
        Self {
            layout,
            doorbell: Doorbell::new(&inbox, &layout),
            pairs: Vec::new(),
            active: Vec::new(),
            cursor: 0,
            watched: 0,
            polls: 0,
            heavy_fence: None,
            times_stores: true,
            nap_owed: false,
            staging: part(&inbox, layout.staging()),
            pool: Pool::new(layout.staging_units),
            borrowers: Vec::new(),
            wanting: Vec::new(),
            new_room: false,
            muted: Vec::new(),
            inbox: inbox.slice(0, layout.bytes()),
        }
    }

    /// Lets busy senders skip their fence. `fence` is the heavy half of
    /// [`Memory::light_fence`], and returns whether it worked.
    pub fn with_heavy_fence(mut self, fence: impl Fn() -> bool + Send + 'static) -> Self {
        self.heavy_fence = Some(Box::new(fence));
        self
    }

    /// Says whether it may time its own stores, which decides how bodies are cut into previews.
    /// A run that must repeat exactly cannot have that.
    pub fn timing_stores(self, times_stores: bool) -> Self {
        Self { times_stores, ..self }
    }

    /// Starts exchanging records with the owner of `inbox`, who writes `lane` here while we
    /// write `remote_lane` there. Both lanes must have been zeroed. `light_fences` says that
    /// our heavy fence reaches that process.
    ///
    /// # Panics
    /// If a lane is outside the layout or `inbox` is shorter than it.
    pub fn attach(
        &mut self,
        lane: usize,
        remote_lane: usize,
        inbox: M,
        waker: Arc<dyn Wake>,
        light_fences: bool,
    ) {
        let layout = self.layout;
        assert!(lane < layout.lanes && remote_lane < layout.lanes, "no such lane");
        self.detach(lane);
        let (ours, theirs) =
            (part(&self.inbox, layout.lane(lane)), part(&inbox, layout.lane(remote_lane)));
        if self.pairs.len() <= lane {
            self.pairs.resize_with(lane + 1, || None);
        }
        self.pairs[lane] = Some(Box::new(Pair {
            tx: Producer::new(&theirs, 0),
            tx_flags: Flags(theirs),
            rx: Consumer::new(&ours, 0),
            rx_flags: Flags(ours),
            watch: Watch::Off,
            heat: 0,
            swept_heat: 0,
            active: false,
            may_be_hot: light_fences,
            staging: part(&inbox, layout.staging()),
            doorbell: Doorbell::new(&inbox, &layout),
            notice: inbox.slice(layout.notice(), 8),
            remote_lane,
            waker,
            loans: VecDeque::new(),
            loaned: 0,
            leftover: 0..0,
            borrower: false,
            bypass: Bypass::new(self.times_stores),
            wanted_at: None,
            receipts_missed: 0,
            receipts_seen: 0,
        }));
        self.doorbell.forget(lane);
        // The peer may have rung before we knew it.
        self.visit(lane);
    }

    /// Stops reading from a peer and writing to it. It may still read what it was sent.
    pub fn mute(&mut self, lane: usize) {
        let Some(pair) = self.pairs.get_mut(lane).and_then(Option::take) else { return };
        self.muted.extend(pair.loans.iter().map(|loan| (lane, loan.run)));
        self.watched -= usize::from(pair.watch != Watch::Off);
        for list in [&mut self.active, &mut self.borrowers, &mut self.wanting] {
            list.retain(|other| *other != lane);
        }
    }

    /// Forgets a peer that has stopped reading, and takes back the staging buffers that it had.
    pub fn detach(&mut self, lane: usize) {
        self.mute(lane);
        self.muted.extract_if(.., |loan| loan.0 == lane).for_each(|(_, run)| self.pool.give(run));
    }

    /// Sets the word that every sender can read with [`notice`](Self::notice).
    pub fn post_notice(&self, notice: u64) {
        // Relaxed: advice that guards no data.
        self.inbox.store(self.layout.notice(), notice, Relaxed);
    }

    /// What a peer last posted, or zero.
    #[inline(always)]
    pub fn notice(&self, lane: usize) -> u64 {
        // Relaxed: advice that guards no data.
        match self.pair(lane) {
            Some(pair) => pair.notice.load(0, Relaxed),
            None => 0,
        }
    }

    /// The word that [`notice`](Self::notice) reads.
    pub fn notice_word(&self, lane: usize) -> Option<M> {
        Some(self.pair(lane)?.notice.slice(0, 8))
    }

    /// Eight words that both ends may use as they like: those in our inbox, or those in theirs.
    pub fn pair_words(&self, lane: usize, ours: bool) -> Option<M> {
        let pair = self.pair(lane)?;
        Some(if ours { &pair.rx_flags } else { &pair.tx_flags }.0.slice(watch::PAIR_WORDS, 64))
    }

    #[inline(always)]
    fn pair(&self, lane: usize) -> Option<&Pair<M>> {
        self.pairs.get(lane)?.as_deref()
    }
}

impl<M: Memory> Pair<M> {
    /// Makes sure that the peer will see what we have just published.
    #[inline(always)]
    fn notify(&self) {
        if !self.tx_flags.is_hot() {
            self.notify_cold();
        }
    }

    #[inline(never)]
    fn notify_cold(&self) {
        if self.tx_flags.needs_ring() {
            self.ring();
        }
    }

    fn ring(&self) {
        if let Some(how) = self.doorbell.ring(self.remote_lane) {
            self.waker.wake(how);
        }
    }
}

impl<M> fmt::Debug for Mailbox<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mailbox").field("active", &self.active).finish_non_exhaustive()
    }
}
