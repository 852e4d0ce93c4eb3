//! The host memory in which the ranks of a channel, or of a group, say that it has failed or closed.
#![allow(unsafe_code, reason = "views a segment that it holds")]

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use nearwire::extension::{Bytes, error};
use nearwire::{Error, ErrorKind, Result};
use nearwire_ipc::driver::Span;
use nearwire_shm::linux::fork;
use nearwire_shm::linux::lent::Segment;
use nearwire_shm::{Mapped, Memory};
use rustix::thread::futex::{self, Timespec};

use crate::collective::signature::Signature;
use crate::protocol::words::{Fault, LABEL_BITS, board};
use crate::{blame, cause, lock};

/// The bits of a label that have a length, in a plain message and in a collective's.
pub const MESSAGE_LEN_BITS: u32 = 40;
pub const COLLECTIVE_LEN_BITS: u32 = LABEL_BITS - Signature::CODES;

#[derive(Debug)]
pub struct Board {
    view: Mapped,
    pub rank: usize,
    pub size: usize,
    /// The first failure that this process has seen, which it then keeps to.
    known: Mutex<Option<Error>>,
    epoch: u32,
    /// The ticket of this rank's last plain call, for its watcher. Relaxed, since it guards no data.
    pub issued: AtomicU64,
    /// The board is its start.
    pub segment: Segment,
}

fn at(rank: usize, word: u64) -> usize {
    (board::entry(rank as u64) + word) as usize
}

/// The error for the labels of a message and of its receive, which disagree.
pub fn mismatch([sender, receiver]: [usize; 2], labels: [u64; 2]) -> Error {
    let signatures = labels.map(|label| Signature(label >> COLLECTIVE_LEN_BITS));
    let [ours, theirs] = signatures.map(Signature::spell_shortened);
    let [sent, wanted] = labels.map(|label| Bytes(label % (1 << COLLECTIVE_LEN_BITS)));
    let text = if labels.iter().all(|label| label >> MESSAGE_LEN_BITS == 0) {
        let [sent, wanted] = labels.map(Bytes);
        format!("rank {sender} sent {sent} to rank {receiver}, whose receive is of {wanted}")
    } else if signatures[0].fits(signatures[1]) {
        format!("in {ours}, rank {sender} gives {sent} to rank {receiver}, which expects {wanted}")
    } else {
        format!("rank {sender} has called {ours}, but rank {receiver} {theirs}")
    };
    error(ErrorKind::InvalidInput, text, Some(sender))
}

/// The error for a rank that has closed while another needed it.
pub fn closed_early(closed: usize, other: usize) -> Error {
    let text = format!(
        "rank {closed} has closed the channel, and a message between it and rank {other} is left over"
    );
    error(ErrorKind::PeerLost, text, Some(closed))
}

impl Board {
    /// Whole pages of any size, since it is pinned.
    pub fn bytes(size: usize) -> usize {
        at(size, 0).next_multiple_of(64 << 10)
    }

    pub fn new(segment: Segment, rank: usize, size: usize) -> Self {
        // SAFETY: the board holds the segment, and every way to it asks `is_inherited` first.
        let view = unsafe { segment.view() }.slice(0, Self::bytes(size));
        let (known, epoch) = (Mutex::default(), fork::epoch());
        let board = Self { view, rank, size, known, epoch, issued: AtomicU64::new(0), segment };
        board.ring(rank);
        board
    }

    /// Whether this is a forked child, which must call nothing else.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.epoch != fork::epoch()
    }

    pub fn span(&self) -> Span {
        Span { start: self.view.as_ptr() as u64, len: self.view.len() as u64 }
    }

    /// Whether a plain call has ended.
    pub fn has_ended(&self, ticket: u64) -> bool {
        // Acquire: pairs with the fence of that call's last block.
        self.view.load(at(self.rank, board::DONE), Acquire) >= ticket
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        blame::is_laid(&self.view)
    }

    #[inline]
    pub fn is_closed(&self, rank: usize) -> bool {
        // Acquire: pairs with the Release in `close`.
        self.view.load(at(rank, board::CLOSED), Acquire) != 0
    }

    /// Lets a rank's stream go on.
    pub fn ring(&self, rank: usize) {
        // Pairs with the fence of a launch that clears the bell, which then sees why it was rung.
        Mapped::fence(SeqCst);
        self.view.store(at(rank, board::BELL), 1, Relaxed);
    }

    fn wake_all(&self) {
        (0..self.size).for_each(|rank| self.ring(rank));
        self.wake_sleepers();
    }

    fn sleepers(&self) -> &AtomicU32 {
        // SAFETY: it is aligned, lasts as long as the board, and is used only with this size.
        unsafe { AtomicU32::from_ptr(self.view.as_ptr().add(board::SLEEPERS as usize).cast()) }
    }

    /// Sleeps if `is_needed` still holds, until a rank wakes it or for this long at most. Wakers have no
    /// fence, so one that comes at that very instant may miss it. That costs only this sleep.
    pub fn sleep(&self, limit: Duration, is_needed: impl FnOnce() -> bool) {
        // SeqCst: it comes before the look.
        self.sleepers().store(1, SeqCst);
        Mapped::fence(SeqCst);
        if is_needed() {
            let limit = Timespec::try_from(limit).ok();
            // Every outcome means "look again".
            let _ = futex::wait(self.sleepers(), futex::Flags::empty(), 1, limit.as_ref());
        }
    }

    #[inline(always)]
    pub fn wake_sleepers(&self) {
        // Relaxed: a sleeper looks again for itself.
        if self.sleepers().load(Relaxed) != 0 && self.sleepers().swap(0, Relaxed) != 0 {
            let _ = futex::wake(self.sleepers(), futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// Does work on other ranks' buffers, unless it has failed.
    pub fn claiming(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        blame::claiming(&self.view, self.rank, || self.check().and_then(|()| work()))
    }

    /// Whether a rank may be doing that, for one that has seen it fail.
    pub fn has_claim(&self, rank: usize) -> bool {
        blame::has_claim(&self.view, rank)
    }

    pub fn close(&self) {
        // Release: whoever sees it also sees the marks of our calls that have ended.
        self.view.store(at(self.rank, board::CLOSED), 1, Release);
        self.wake_all();
    }

    /// Fails the channel for every rank, unless it has failed. Returns the failure that holds.
    pub fn fail(&self, why: Error) -> Error {
        let mut known = lock(&self.known);
        if blame::lay(&self.view, self.rank, &cause::encode(&why, why.peer())) {
            *known = Some(why);
        }
        self.wake_all();
        known.get_or_insert_with(|| self.failure()).clone()
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.has_failed() {
            true => Err(lock(&self.known).get_or_insert_with(|| self.failure()).clone()),
            false => Ok(()),
        }
    }

    #[cold]
    fn failure(&self) -> Error {
        let rank = match blame::find(&self.view, self.size) {
            None => return error(ErrorKind::System, "its shared memory is corrupt", None),
            Some((_, Some(reason))) => return cause::decode(&reason),
            Some((rank, None)) => rank,
        };
        let [fault, wanted, sent] =
            [0, 8, 16].map(|word| self.view.load(at(rank, board::FAULT + word), Relaxed));
        let peer = (fault >> 8) as usize % self.size;
        match fault as u8 {
            it if it == Fault::Length as u8 => mismatch([peer, rank], [sent, wanted]),
            it if it == Fault::Closed as u8 && self.is_closed(rank) => closed_early(rank, peer),
            it if it == Fault::Closed as u8 => closed_early(peer, rank),
            _ => {
                let text = format!(
                    "two calls of rank {rank} ran at once: a graph's replay must be ordered with the \
                     channel's other calls and replays"
                );
                error(ErrorKind::InvalidInput, text, Some(rank))
            }
        }
    }
}
