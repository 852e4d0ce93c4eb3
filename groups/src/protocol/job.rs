//! A call's work on one end of one ring.

use super::plan::{Header, Message, Route, flag, has};
use super::words::{Fault, SLOTS, board, label_of, labels_fit, line, mark, may_move, own};
use super::{Block, Fence};

/// The notes. The first are the other end's marks.
mod note {
    pub const COUNT: usize = super::SLOTS as usize;
    pub const CURSOR: usize = COUNT + 1;
    /// Our marks that are still to be stored. Only the first thread uses these.
    pub const MARKS: usize = CURSOR + 1;
}

/// A cursor has the bytes done of a share, and below them one more than the message's index. Any
/// value stays within the call's own buffers, even one that an overlapping call has left.
const INDEX_BITS: u32 = 24;
/// Smaller pieces share one fence.
const BATCH: u32 = 16 << 10;

/// What a turn has come to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Finished,
    Moved,
    Blocked,
    Failed,
}

/// A stripe of the route at a word of the plan.
#[derive(Clone, Copy)]
pub(super) struct Job {
    route: u32,
    stripe: u32,
}

/// The address of a word in a rank's entry on the board.
#[inline(always)]
pub(super) fn on_board(block: &impl Block, rank: u64, word: u64) -> u64 {
    Header::board(block, 0) + board::entry(rank) + word
}

impl Job {
    /// The plan's job with this index.
    #[inline(always)]
    pub fn nth(block: &impl Block, index: u32) -> Option<Self> {
        Self { route: 0, stripe: 0 }.after(block, index)
    }

    /// The one that is `step` further on.
    #[inline(always)]
    pub fn after(self, block: &impl Block, step: u32) -> Option<Self> {
        let (mut route, mut stripe) = (self.route, self.stripe + step);
        while route < Header::count(block, 0) as u32 * Route::WORDS {
            match stripe.checked_sub(Route::stripes(block, route) as u32) {
                Some(rest) => (route, stripe) = (route + Route::WORDS, rest),
                None => return Some(Self { route, stripe }),
            }
        }
        None
    }

    #[inline(always)]
    fn own(self, block: &impl Block, word: u64) -> u64 {
        Route::own(block, self.route) + u64::from(self.stripe) * own::BYTES + word
    }

    #[inline(always)]
    fn near(self, block: &impl Block, word: u64) -> u64 {
        Route::near(block, self.route) + u64::from(self.stripe) * line::BYTES + word
    }

    #[inline(always)]
    fn far(self, block: &impl Block, word: u64) -> u64 {
        Route::far(block, self.route) + u64::from(self.stripe) * line::BYTES + word
    }

    #[inline(always)]
    fn is_send(self, block: &impl Block) -> bool {
        Route::is_send(block, self.route) != 0
    }

    #[inline(always)]
    pub fn peer(self, block: &impl Block) -> u64 {
        Route::peer(block, self.route)
    }

    /// Moves all its messages if the marks allow that now, and otherwise none. Each must be one piece
    /// in each of the route's stripes. This takes half the time of a `turn`, which is the one to say
    /// what is wrong if it never works.
    #[inline(always)]
    pub fn burst<B: Block>(self, block: &mut B, begins: bool) -> Outcome {
        let count = block.peek(self.own(block, own::COUNT));
        let (messages, is_send) = (Route::messages(block, self.route) as u32, self.is_send(block));
        let (mut waits, mut overlaps) = (false, false);
        for chore in block.chores(SLOTS as usize + 1) {
            if chore == SLOTS as usize {
                overlaps = begins && block.swap(self.own(block, own::CURSOR), 1) != 0;
                continue;
            }
            // Acquire: as in `turn`.
            let theirs = block.load(self.near(block, line::MARKS + 8 * chore as u64));
            let index = (chore as u32).wrapping_sub(count as u32) % SLOTS as u32;
            waits |= index < messages
                && !(may_move(count + u64::from(index), is_send, theirs)
                    && (is_send
                        || labels_fit(
                            Message::label(block, self.message(block, index)),
                            label_of(theirs),
                        )));
        }
        if block.any(waits | overlaps) {
            return match begins && block.any(overlaps) {
                true => super::launch::report(block, Fault::Overlap, self.peer(block), [0; 2]),
                false => Outcome::Blocked,
            };
        }
        block.in_teams(
            messages,
            #[inline(always)]
            |block: &mut B, index| {
                let message = self.message(block, index);
                let share = Message::share(block, message);
                let offset = u64::from(self.stripe) * share;
                let len = (Message::len(block, message) - offset).min(share) as u32;
                self.copy(block, message, (count + u64::from(index)) % SLOTS, offset, len);
            },
        );
        block.sync();
        for index in block.chores(messages as usize) {
            let (count, message) = (count + index as u64, self.message(block, index as u32));
            let address = self.far(block, line::MARKS + 8 * (count % SLOTS));
            let mark = mark(count, Message::label(block, message));
            self.release(block);
            block.store(address, mark);
        }
        if block.thread().0 == 0 {
            block.store(self.own(block, own::COUNT), count + u64::from(messages));
            self.end(block);
        }
        Outcome::Finished
    }

    /// The word at which one of its messages starts.
    #[inline(always)]
    fn message(self, block: &impl Block, index: u32) -> u32 {
        Route::first(block, self.route) as u32 + index * Message::WORDS
    }

    /// Precedes a mark, on seeing which the other end may read a slot, or fill it again.
    #[inline(always)]
    fn release(self, block: &mut impl Block) {
        block.fence(match self.is_send(block) {
            true if has(block, flag::SYSTEM) => Fence::System,
            true => Fence::Gpu,
            false => Fence::Loads,
        });
    }

    /// Moves the pieces that the marks allow now.
    #[inline(always)]
    pub fn turn(self, block: &mut impl Block, begins: bool) -> Outcome {
        block.sync();
        for chore in block.chores(note::MARKS) {
            let value = match chore {
                note::CURSOR if begins => block.swap(self.own(block, own::CURSOR), 1),
                note::CURSOR => block.load(self.own(block, own::CURSOR)),
                note::COUNT => block.load(self.own(block, own::COUNT)),
                // Acquire: pairs with the other end's `release`.
                slot => block.load(self.near(block, line::MARKS + 8 * slot as u64)),
            };
            block.note(chore, value);
        }
        block.sync();
        let cursor = block.noted(note::CURSOR);
        if begins != (cursor == 0) {
            return super::launch::report(block, Fault::Overlap, self.peer(block), [0; 2]);
        }
        let (mut index, mut done) =
            (cursor.saturating_sub(1) as u32 % (1 << INDEX_BITS), cursor >> INDEX_BITS);
        let (mut moved, mut published, mut batch, mut outcome) = (0, 0, 0, Outcome::Finished);
        while index < Route::messages(block, self.route) as u32 {
            let message = self.message(block, index);
            let (len, share) = (Message::len(block, message), Message::share(block, message));
            let offset = u64::from(self.stripe) * share + done;
            let left = len.min(u64::from(self.stripe + 1) * share).saturating_sub(offset);
            let piece = left.min(Route::slot_bytes(block, self.route)) as u32;
            // An empty message is an empty piece in the first stripe.
            if left > 0 || offset == 0 {
                let count = block.noted(note::COUNT) + u64::from(moved);
                let (slot, is_send) = (count % SLOTS, self.is_send(block));
                let theirs = block.noted(slot as usize);
                let (is_ready, label) =
                    (may_move(count, is_send, theirs), Message::label(block, message));
                if !is_ready || !is_send && !labels_fit(label, label_of(theirs)) {
                    // Every message has a piece in the first stripe, so there the two are a pair.
                    outcome = if is_ready && self.stripe == 0 {
                        let labels = [label, label_of(theirs)];
                        super::launch::report(block, Fault::Length, self.peer(block), labels)
                    } else if moved == 0 {
                        Outcome::Blocked
                    } else {
                        Outcome::Moved
                    };
                    break;
                }
                if block.thread().0 == 0 {
                    block.note(note::MARKS + slot as usize, mark(count, label));
                }
                self.copy(block, message, slot, offset, piece);
                (moved, batch) = (moved + 1, batch + piece);
                if batch >= BATCH {
                    self.publish(block, published, moved);
                    (published, batch) = (moved, 0);
                }
            }
            (index, done) =
                if left > piece.into() { (index, done + u64::from(piece)) } else { (index + 1, 0) };
        }
        if published < moved {
            self.publish(block, published, moved);
        }
        if block.thread().0 == 0 && outcome != Outcome::Blocked {
            block.store(self.own(block, own::COUNT), block.noted(note::COUNT) + u64::from(moved));
            block.store(self.own(block, own::CURSOR), done << INDEX_BITS | u64::from(index + 1));
        }
        outcome
    }

    #[inline(always)]
    fn copy<B: Block>(self, block: &mut B, message: u32, slot: u64, offset: u64, len: u32) {
        let slot = u64::from(self.stripe) * SLOTS + slot;
        let slot = Route::slots(block, self.route) + slot * Route::slot_bytes(block, self.route);
        Message::copy(block, message, self.is_send(block), slot, offset, len);
    }

    /// Tells the other end that some of this turn's pieces have moved, and wakes it if it waits for
    /// one of them.
    #[inline(always)]
    fn publish(self, block: &mut impl Block, first: u32, end: u32) {
        block.sync();
        if block.thread().0 != 0 {
            return;
        }
        self.release(block);
        let start = block.noted(note::COUNT);
        for piece in first..end {
            let slot = (start + u64::from(piece)) % SLOTS;
            let mark = block.noted(note::MARKS + slot as usize);
            block.store(self.far(block, line::MARKS + 8 * slot), mark);
        }
        if has(block, flag::BELLS) {
            // Pairs with the fence in `sleep`: it sees our marks, or we see what it wants.
            block.fence(Fence::System);
            let wanted = block.load(self.near(block, line::WANTED));
            if start + u64::from(first) < wanted && wanted <= start + u64::from(end) {
                block.store(on_board(block, self.peer(block), board::BELL), 1);
            }
        }
    }

    /// Asks the other end to ring for the piece that this one needs next.
    #[inline(always)]
    pub fn ask_for_bell(self, block: &mut impl Block) {
        if let Some(count) = self.blocked_at(block) {
            let lag = if self.is_send(block) { SLOTS } else { 0 };
            block.store(self.far(block, line::WANTED), (count + 1).wrapping_sub(lag));
        }
    }

    #[inline(always)]
    fn blocked_at(self, block: &mut impl Block) -> Option<u64> {
        let reached = block.load(self.own(block, own::CURSOR)) % (1 << INDEX_BITS);
        if reached > Route::messages(block, self.route) {
            return None;
        }
        Some(block.load(self.own(block, own::COUNT)))
    }

    /// Whether another launch would do more with it than wait.
    #[inline(always)]
    pub fn has_news(self, block: &mut impl Block) -> bool {
        let Some(count) = self.blocked_at(block) else { return false };
        let theirs = block.load(self.near(block, line::MARKS + 8 * (count % SLOTS)));
        may_move(count, self.is_send(block), theirs) || self.is_closed(block)
    }

    /// Whether either end has closed.
    #[inline(always)]
    pub fn is_closed(self, block: &mut impl Block) -> bool {
        // Acquire: pairs with the Release of a closing rank, whose marks are then all in sight.
        let theirs = block.load(on_board(block, self.peer(block), board::CLOSED));
        theirs | block.load(on_board(block, Header::rank(block, 0), board::CLOSED)) != 0
    }

    /// Leaves the ring to the next call.
    #[inline(always)]
    pub fn end(self, block: &mut impl Block) {
        block.store(self.own(block, own::CURSOR), 0);
    }
}
