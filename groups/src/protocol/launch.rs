//! One block's part in one launch.

use super::fold::fold;
use super::job::{Job, Outcome, on_board};
use super::plan::{Header, flag, has};
use super::words::{Fault, board, state};
use super::{Block, Fence};

/// What a block carries from one turn to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Launch {
    has_begun: bool,
    /// Its first jobs that are known to have finished.
    finished: u32,
    /// The turns since it moved anything, or looked at the board.
    idle: u32,
    has_left_bursts: bool,
    ending: Option<Ending>,
}

/// What a block's jobs have come to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ending {
    /// All are done, and this is the call's last launch.
    Finished,
    /// A later launch goes on with them, which is worth starting at once.
    Paused,
    /// The same, once something has happened.
    Blocked,
    /// They have been given up.
    Failed,
}

impl Launch {
    /// Takes a turn, and returns whether the block has ended. The board is far away, so a block that
    /// spins looks at it only after `patience` idle turns.
    ///
    /// A GPU calls the parts itself, since they have different ways to the plan.
    pub fn turn(&mut self, block: &mut impl Block, patience: u32) -> bool {
        if !self.burst(block, patience) && self.ending.is_none() {
            self.step(block, patience);
        }
        if self.ending.is_some() {
            self.fold(block);
            self.end(block);
        }
        self.ending.is_some()
    }

    /// What its jobs have come to, once they have.
    #[inline(always)]
    pub fn ending(&self) -> Option<Ending> {
        self.ending
    }

    /// Tries the next job as a burst, and returns whether to go on like that.
    #[inline(always)]
    pub fn burst(&mut self, block: &mut impl Block, patience: u32) -> bool {
        if self.has_left_bursts || !has(block, flag::BURSTS) {
            return false;
        }
        let Some(job) = Job::nth(block, block.block().0 + self.finished * block.block().1) else {
            self.ending = Some(Ending::Finished);
            return false;
        };
        match job.burst(block, self.idle == 0) {
            Outcome::Finished => (self.finished, self.idle) = (self.finished + 1, 0),
            Outcome::Failed => {
                self.ending = Some(Ending::Failed);
                return false;
            }
            _ if self.idle < patience => self.idle += 1,
            _ => {
                if is_leader(block) {
                    job.end(block);
                }
                self.has_left_bursts = true;
            }
        }
        true
    }

    /// Does its share of a reduction, if that is due.
    #[inline(always)]
    pub fn fold(&self, block: &mut impl Block) {
        if has(block, flag::FOLDS) && self.ending == Some(Ending::Finished) && !is_abandoned(block)
        {
            fold(block);
        }
    }

    /// Comes last.
    #[inline(always)]
    pub fn end(&self, block: &mut impl Block) {
        if self.ending == Some(Ending::Failed) {
            abandon(block);
        }
        if (Header::ticket(block, 0) != 0 || has(block, flag::BELLS)) && !has(block, flag::STAGE) {
            arrive(block, self.ending == Some(Ending::Blocked));
        }
    }

    /// Gives each of the block's jobs a turn.
    #[inline(always)]
    pub fn step(&mut self, block: &mut impl Block, patience: u32) {
        if has(block, flag::STAGE) {
            self.ending = Some(Ending::Paused);
            return stage(block);
        }
        let begins = has(block, flag::FIRST) && !core::mem::replace(&mut self.has_begun, true);
        if begins && has(block, flag::BELLS) && block.block().0 == 0 && is_leader(block) {
            claim_bell(block);
        }
        let doubts = self.idle >= patience;
        let (mut moved, mut unfinished, mut failed) = (false, false, false);
        let mut next = Job::nth(block, block.block().0 + self.finished * block.block().1);
        while let Some(job) = next {
            // Before the marks are read, so that what the peer did before it closed still counts.
            let is_closed = doubts && {
                let vote = is_leader(block) && job.is_closed(block);
                block.any(vote)
            };
            let mut outcome = job.turn(block, begins);
            if is_closed && outcome == Outcome::Blocked {
                outcome = report(block, Fault::Closed, job.peer(block), [0; 2]);
            }
            (moved, failed) = (moved | (outcome == Outcome::Moved), outcome == Outcome::Failed);
            unfinished |= outcome != Outcome::Finished;
            self.finished += u32::from(!unfinished);
            next = if failed { None } else { job.after(block, block.block().1) };
        }
        if doubts {
            let vote = is_leader(block) && has_failed(block);
            failed |= block.any(vote);
        }
        self.idle = if moved || doubts { 0 } else { self.idle + 1 };
        if unfinished && !failed && (moved || has(block, flag::LAST)) {
            return;
        }
        // After a failure the cursors stay set, so that every later call ends at once.
        if is_leader(block) && !failed && (unfinished || has(block, flag::LAST)) {
            let mut next = Job::nth(block, block.block().0);
            while let Some(job) = next {
                if unfinished {
                    job.ask_for_bell(block)
                } else {
                    job.end(block)
                }
                next = job.after(block, block.block().1);
            }
        }
        self.ending = Some(match () {
            () if failed => Ending::Failed,
            () if unfinished => Ending::Blocked,
            () if has(block, flag::LAST) => Ending::Finished,
            () => Ending::Paused,
        });
    }
}

#[inline(always)]
fn is_leader(block: &impl Block) -> bool {
    block.thread().0 == 0
}

#[inline(always)]
fn abandon(block: &mut impl Block) {
    if is_leader(block) {
        block.store(in_state(block, state::ABANDONED), 1);
    }
}

/// Whether an earlier launch has failed to fetch the terms. One that has jobs fetches its own.
#[inline(always)]
fn is_abandoned(block: &mut impl Block) -> bool {
    Header::count(block, 0) == 0 && block.peek(in_state(block, state::ABANDONED)) != 0
}

#[inline(always)]
fn has_failed(block: &mut impl Block) -> bool {
    block.load(Header::board(block, 0) + board::FAILED) != 0
}

#[inline(always)]
fn in_state(block: &impl Block, word: u64) -> u64 {
    Header::state(block, 0) + word
}

#[inline(always)]
fn in_own_entry(block: &impl Block, word: u64) -> u64 {
    on_board(block, Header::rank(block, 0), word)
}

#[inline(always)]
fn stage(block: &mut impl Block) {
    let (mut at, threads) = block.thread();
    while at < Header::words(block, 0) as u32 {
        block.store(Header::body(block, 0) + u64::from(8 * at), block.word(at));
        at += threads;
    }
}

/// Two calls cannot share it, even if they share no ring.
#[inline(always)]
fn claim_bell(block: &mut impl Block) {
    if block.swap(in_state(block, state::BUSY), 1) != 0 {
        report(block, Fault::Overlap, Header::rank(block, 0), [0; 2]);
    }
}

/// Counts a block that has ended. The last one ends the launch.
#[inline(always)]
fn arrive(block: &mut impl Block, is_blocked: bool) {
    let mut sleeps = false;
    block.sync();
    if is_leader(block) {
        let ticket = Header::ticket(block, 0);
        let counter =
            in_state(block, if ticket == 0 { state::CAPTURED_ARRIVALS } else { state::ARRIVALS });
        let fence = if has(block, flag::SYSTEM) { Fence::System } else { Fence::Gpu };
        // Release, and Acquire below: the last block comes after all that the others have done.
        block.fence(fence);
        let own = 1 | u64::from(is_blocked) << 32;
        let arrivals = block.add(counter, own).wrapping_add(own);
        if arrivals as u32 == block.block().1 {
            block.store(counter, 0);
            if has(block, flag::LAST) {
                block.store(in_state(block, state::BUSY), 0);
            }
            block.fence(fence);
            sleeps = arrivals >> 32 != 0;
            if has(block, flag::LAST) && ticket != 0 {
                block.store(in_own_entry(block, board::DONE), ticket);
            }
        }
    }
    if !has(block, flag::LAST) && block.any(sleeps) {
        sleep(block);
    }
}

/// Has the stream wait before its next launch, unless something has happened meanwhile.
#[inline(always)]
fn sleep(block: &mut impl Block) {
    if is_leader(block) {
        block.store(in_own_entry(block, board::BELL), 0);
        // Whoever rang before that had first stored what it rang for, which the loads below see.
        block.fence(Fence::System);
    }
    block.sync();
    let mut has_news = is_leader(block) && has_failed(block);
    let mut next = Job::nth(block, block.thread().0);
    while let Some(job) = next {
        has_news |= job.has_news(block);
        next = job.after(block, block.thread().1);
    }
    if block.any(has_news) && is_leader(block) {
        block.store(in_own_entry(block, board::BELL), 1);
    }
}

/// Fails the channel, unless it has failed. Each rank's host then rings its bell.
#[inline(always)]
pub(super) fn report(block: &mut impl Block, fault: Fault, peer: u64, labels: [u64; 2]) -> Outcome {
    if is_leader(block) && !has_failed(block) && block.swap(in_state(block, state::FAULTED), 1) == 0
    {
        let record = in_own_entry(block, board::FAULT);
        block.store(record, fault as u64 | peer << 8);
        block.store(record + 8, labels[0]);
        block.store(record + 16, labels[1]);
        // Release: pairs with the Acquire of each host that reads the record.
        block.fence(Fence::System);
        let blame = board::blame(Header::rank(block, 0), true);
        block.store(Header::board(block, 0) + board::FAILED, blame);
        // A host that sees the call's ticket must see this, and the ticket's fence is for the GPU.
        block.fence(Fence::System);
    }
    Outcome::Failed
}
