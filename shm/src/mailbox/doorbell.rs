//! A bitmap through which any sender gets the attention of an inbox's owner.
//!
//! One bit stands for each lane. A summary word says which parts of the bitmap to look at, and
//! in its upper half whether the owner sleeps. Its lower half is the futex. Because ringing and
//! falling asleep both modify that one word, one of the two always sees the other.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::{MAX_LANES, Memory};

const SUMMARY: usize = 0;
const BITMAP: usize = 8;
const WORDS_PER_GROUP: usize = 4;
const GROUPS: usize = MAX_LANES / 64 / WORDS_PER_GROUP;
/// Summary bit: something other than a lane wants attention.
const NEWS: u64 = 1 << GROUPS;

/// How the owner of an inbox waits, and so how it is woken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum Sleep {
    /// On the futex that is the first four bytes of its inbox, for as long as they are zero.
    Futex = 1 << 32,
    /// In an event loop, on its pollable descriptor.
    Descriptor = 1 << 33,
}

impl Sleep {
    fn of(summary: u64) -> Option<Self> {
        [Self::Futex, Self::Descriptor].into_iter().find(|how| summary & *how as u64 != 0)
    }
}

#[derive(Debug)]
pub(crate) struct Doorbell<M>(M);

impl<M: Memory> Doorbell<M> {
    pub fn new(inbox: &M, layout: &crate::Layout) -> Self {
        Self(inbox.slice(layout.doorbell().start, layout.doorbell().len()))
    }

    /// Rings for a lane, and returns how to wake the owner if that is needed.
    /// Only the lane's one sender may call it.
    pub fn ring(&self, lane: usize) -> Option<Sleep> {
        let (word, bit) = (lane / 64, 1 << (lane % 64));
        // Release: pairs with the bitmap's Acquire in `collect`, which then sees what we published.
        if self.0.fetch_or(BITMAP + 8 * word, bit, Release) & bit != 0 {
            // Our last ring, which did any waking, has not been collected yet.
            return None;
        }
        self.raise(1 << (word / WORDS_PER_GROUP))
    }

    /// Clears a lane's bit for its next sender, after which the owner must look at the lane. A
    /// sender that died between the bitmap and the summary has left it set, and no later ring
    /// of that lane would get past it.
    pub fn forget(&self, lane: usize) {
        // Acquire: pairs with the Release in `ring`, since the bit may be the new sender's own.
        self.0.fetch_and(BITMAP + 8 * (lane / 64), !(1 << (lane % 64)), Acquire);
    }

    /// Rings for no lane in particular.
    pub fn ring_news(&self) -> Option<Sleep> {
        self.raise(NEWS)
    }

    fn raise(&self, bit: u64) -> Option<Sleep> {
        // Release: pairs with the summary's Acquire in `collect`, which then sees the bitmap.
        Sleep::of(self.0.fetch_or(SUMMARY, bit, Release))
    }

    /// Whether it has rung or is still armed: in both cases `collect` is due.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        // Relaxed: only a hint; `collect` synchronises.
        self.0.load(SUMMARY, Relaxed) != 0
    }

    /// Disarms it, passes each lane that rang to `found`, and returns whether there was news.
    pub fn collect(&self, mut found: impl FnMut(usize)) -> bool {
        // Acquire: pairs with the Release in `raise`.
        let summary = self.0.swap(SUMMARY, 0, Acquire);
        for group in ones(summary & (NEWS - 1)) {
            for word in group * WORDS_PER_GROUP..(group + 1) * WORDS_PER_GROUP {
                // Relaxed: a bit that the summary vouches for is already visible.
                if self.0.load(BITMAP + 8 * word, Relaxed) != 0 {
                    // Acquire: pairs with the Release in `ring`.
                    let lanes = self.0.swap(BITMAP + 8 * word, 0, Acquire);
                    ones(lanes).for_each(|bit| found(word * 64 + bit));
                }
            }
        }
        summary & NEWS != 0
    }

    /// Says that the owner is about to sleep. False if it has already rung, or is still
    /// armed for the other way of sleeping.
    pub fn arm(&self, how: Sleep) -> bool {
        // Relaxed: this passes no data, and the word's own order decides the race with `raise`.
        self.0.fetch_or(SUMMARY, how as u64, Relaxed) & !(how as u64) == 0
    }
}

fn ones(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lowest
    })
}
