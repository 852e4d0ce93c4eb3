//! The mailbox: taking records, and the doorbell. [`outbox`] sends them.

mod body;
mod outbox;
mod pieces;
mod reservation;
mod signs;

use std::collections::VecDeque;
use std::sync::Arc;

use bytemuck::{Pod, bytes_of_mut};
use nearwire_shm::{Armed, Mailbox, Mapped, Memory, Polled, Record, Sleep};

pub use self::body::Body;
pub use self::outbox::Sent;
use self::pieces::Queued;
pub use self::reservation::{Payload, Reservation};
use self::signs::Signs;
use super::env::Lanes;
use super::peers::Peer;
use super::wire::Checked;
use crate::{Counters, Rung};

/// Records taken in a row before transfers and queues get their turn.
const STREAK: u32 = 64;

/// Records taken from one lane before the others get theirs.
const BURST: u32 = 64;

#[derive(Default)]
struct Lane {
    peer: usize,
    is_muted: bool,
    backlog: VecDeque<Queued>,
    /// The pieces of a record that have come.
    assembly: Vec<u8>,
}

pub struct Records {
    mailbox: Mailbox<Mapped>,
    /// By lane: the number of its peer if a record can go straight into it, else `usize::MAX`.
    clear: Vec<(usize, Signs)>,
    lanes: Lanes<Lane>,
    backlogged: Vec<usize>,
    /// The record that was last put together from pieces, and whether it is the one passed up.
    assembled: (Vec<u8>, bool),
    may_inline: bool,
    /// What is left of each.
    streak: u32,
    burst: u32,
}

impl Records {
    pub fn new(mailbox: Mailbox<Mapped>, may_inline: bool) -> Self {
        let (clear, lanes, backlogged, assembled) = Default::default();
        Self {
            mailbox,
            clear,
            lanes,
            backlogged,
            assembled,
            may_inline,
            streak: STREAK,
            burst: BURST,
        }
    }

    /// Returns the pair's words in our inbox, and those in the peer's.
    pub fn attach(&mut self, &Peer { id, lane, inbox, ref connection, .. }: &Peer) -> [Mapped; 2] {
        let (remote_lane, waker) = (connection.remote_lane, Arc::clone(&connection.line));
        self.mailbox.attach(lane, remote_lane, inbox, waker, connection.light_fences);
        self.clear.resize_with(self.clear.len().max(lane + 1), || (usize::MAX, Signs::default()));
        #[allow(unsafe_code, reason = "see `Signs`")]
        // SAFETY: a lane is muted before its connection is dropped, and never read once the link is.
        let signs =
            self.mailbox.notice_word(lane).map(|it| unsafe { Signs::new(it, &*connection.line) });
        self.lanes.reset(lane);
        (self.clear[lane], self.lanes[lane].peer) = ((id, signs.unwrap_or_default()), id);
        [true, false].map(|ours| self.mailbox.pair_words(lane, ours).unwrap_or(Mapped::EMPTY))
    }

    /// Drops what is queued for a lane, and lets nothing more pass either way.
    pub fn mute(&mut self, lane: usize) {
        self.lanes[lane].backlog.clear();
        (self.clear[lane], self.lanes[lane].is_muted) = ((usize::MAX, Signs::default()), true);
        self.backlogged.retain(|other| *other != lane);
        self.mailbox.mute(lane);
    }

    pub fn detach(&mut self, lane: usize) {
        self.mailbox.detach(lane);
        self.lanes.reset(lane);
    }

    /// Whether so many records have been taken in a row that the other parts come first.
    #[inline(always)]
    pub fn is_streak_over(&self) -> bool {
        self.streak == 0
    }

    #[inline(always)]
    pub fn end_streak(&mut self) {
        self.streak = STREAK;
    }

    /// The streak must not be over.
    #[inline(always)]
    pub fn poll(&mut self) -> Polled<Mapped> {
        self.burst = BURST;
        let polled = self.mailbox.poll();
        if let Polled::Record(_) = polled {
            self.streak -= 1;
        }
        polled
    }

    /// Passes `take` the next records of one lane, for as long as they are of this kind and it takes
    /// them: the sender's number, the head, the body and whether that is staged. It is cheaper than
    /// polls, but stops when one is due. Returns whether any was taken, and counts those.
    #[inline(always)]
    pub fn take_quickly<H: Pod>(
        &mut self,
        lane: usize,
        kind: u8,
        most: u32,
        counters: &mut Counters,
        mut take: impl FnMut(usize, H, Mapped, bool) -> bool,
    ) -> bool {
        let Some(&Lane { peer, .. }) = self.lanes.get(lane) else { return false };
        let most = most.min(self.burst);
        let taken = self.mailbox.take_quickly(
            lane,
            (kind, size_of::<H>()),
            most,
            #[inline(always)]
            |record| {
                let mut head = H::zeroed();
                record.head.read(0, bytes_of_mut(&mut head));
                take(peer, head, record.body, record.staged) && {
                    counters.count_received(if record.staged {
                        Rung::Staged
                    } else {
                        Rung::Inline
                    });
                    true
                }
            },
        );
        if taken != 0 {
            (self.burst, self.streak) = (self.burst - taken, self.streak.saturating_sub(taken));
        }
        taken != 0
    }

    /// Whether the record that the last poll gave comes again if it is not released.
    pub fn is_in_lane(&self) -> bool {
        !self.assembled.1
    }

    /// Finishes with the record that the last poll gave.
    #[inline(always)]
    pub fn release(&mut self, record: &Record<Mapped>) {
        if !std::mem::take(&mut self.assembled.1) {
            self.mailbox.release(record);
        }
    }

    /// Takes a piece of a record. If that completes it, it is the record to pass up.
    pub fn on_piece(&mut self, piece: &Record<Mapped>) -> Checked<Option<Record<Mapped>>> {
        let (assembly, most) = (&mut self.lanes[piece.lane].assembly, self.mailbox.max_body());
        let whole = pieces::assemble(piece, assembly, &mut self.assembled.0, most);
        self.mailbox.release(piece);
        self.assembled.1 = matches!(whole, Ok(Some(_)));
        whole
    }

    /// Whether the next poll may find something.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.mailbox.is_ready()
    }

    pub fn has_record(&mut self, lane: usize) -> bool {
        self.mailbox.has_record(lane)
    }

    /// Has the next poll look at a lane whose peer may not have rung.
    pub fn visit(&mut self, lane: usize) {
        self.mailbox.visit(lane);
    }

    /// Wakes a peer that may be waiting for a word that we share with it.
    #[inline]
    pub fn notify(&mut self, lane: usize) {
        self.mailbox.notify(lane);
    }

    pub fn arm(&mut self, how: Sleep) -> Armed {
        self.mailbox.arm(how)
    }

    /// Arms the doorbell for connections alone. False if there is news of one already.
    pub fn arm_for_news(&mut self) -> bool {
        self.mailbox.arm_for_news(Sleep::Futex)
    }

    #[inline]
    pub fn has_read_more(&mut self, lane: usize) -> bool {
        self.mailbox.has_read_more(lane)
    }

    pub fn take_new_room(&mut self) -> bool {
        self.mailbox.take_new_room()
    }

    pub fn report_missed_receipt(&mut self, lane: usize) {
        self.mailbox.report_missed_receipt(lane);
    }

    #[inline]
    pub fn take_missed_receipts(&mut self, lane: usize) -> bool {
        self.mailbox.take_missed_receipts(lane)
    }
}
