//! Which of two ranks on one GPU does their device copies.
//!
//! A copy by a process that does not have the GPU costs a switch of about 145 µs. So one rank
//! keeps the role, until the other comes back from a long absence, in which it probably ran a
//! kernel and so has the GPU, or until it lets a transfer lie for as long as a switch takes.
//! The role is only advice: the claim word decides who copies.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nearwire_shm::{Mapped, Memory};

use crate::link::env::{Env, Lanes};

const SWITCH: Duration = Duration::from_micros(150);
/// A kernel that had to wait for a switch takes longer than this.
const ABSENCE: Duration = Duration::from_micros(100);
/// A receiver takes the role after this many transfers that each began beside this many others.
const STREAM_REPAYS: u32 = 256;
pub const STREAM_WINDOW: usize = 8;
/// The pair's word that holds the role: zero, or the mark of the side that has it.
const ROLE: usize = 0;

struct Pair {
    /// Those in the inbox of the endpoint with the lower id. Every access is Relaxed, because the
    /// role guards no data.
    words: Mapped,
    /// What the word holds while the role is ours.
    mark: u64,
    absences_seen: u64,
    /// Transfers from the peer, many at a time, that we have left to it since we last had the role.
    streamed: u32,
}

impl Default for Pair {
    fn default() -> Self {
        Self { words: Mapped::EMPTY, mark: 0, absences_seen: 0, streamed: 0 }
    }
}

#[derive(Default)]
pub struct CopyRole {
    pairs: Lanes<Pair>,
    /// When this endpoint was last known to be in the library, once it has seen GPU memory.
    last_seen: Option<Duration>,
    /// How often it has come back from a long absence.
    absences: u64,
}

impl CopyRole {
    /// `words` are the pair's in our inbox and in the peer's. `is_higher` compares the two ids.
    pub(super) fn attach(&mut self, lane: usize, words: [Mapped; 2], is_higher: bool) {
        self.pairs.reset(lane);
        let pair = &mut self.pairs[lane];
        (pair.words, pair.mark) = (words[usize::from(is_higher)], 1 + u64::from(is_higher));
    }

    /// The caller has come with a GPU buffer.
    pub(super) fn note_return(&mut self, env: &Env) {
        let now = env.port.now();
        let last = self.last_seen.replace(now);
        self.absences += u64::from(last.is_some_and(|last| now.saturating_sub(last) > ABSENCE));
    }

    /// The caller polls. An embedder that waits in a loop of its own is not absent.
    #[inline]
    pub fn note_poll(&mut self, env: &Env) {
        if self.last_seen.is_some() {
            self.note_return(env);
        }
    }

    /// The caller has been in the library since it was last seen.
    #[inline]
    pub fn note_presence(&mut self, env: &Env) {
        if self.last_seen.is_some() {
            self.last_seen = Some(env.port.now());
        }
    }

    /// Takes a pair's role if we have been away since we last worked with that peer.
    #[inline]
    pub fn take_if_back(&mut self, lane: usize) {
        let pair = &mut self.pairs[lane];
        if std::mem::replace(&mut pair.absences_seen, self.absences) != self.absences {
            pair.words.store(ROLE, pair.mark, Relaxed);
        }
    }

    #[inline]
    pub fn is_ours(&self, lane: usize) -> bool {
        let pair = &self.pairs[lane];
        pair.words.load(ROLE, Relaxed) == pair.mark
    }

    /// Whether we have the role for a transfer that we are beginning. A receiver's own copies take
    /// fewer records than a sender's, so it takes the role once a stream of them would repay that.
    pub fn keep(&mut self, lane: usize, is_streaming: bool) -> bool {
        let pair = &mut self.pairs[lane];
        pair.streamed += u32::from(is_streaming);
        let holder = pair.words.load(ROLE, Relaxed);
        let keeps = holder == pair.mark || holder == 0 || pair.streamed >= STREAM_REPAYS;
        if keeps {
            if holder != pair.mark {
                pair.words.store(ROLE, pair.mark, Relaxed);
            }
            pair.streamed = 0;
        }
        keeps
    }

    /// Whether to copy for a transfer that has lain since `since`, which this sets if need be.
    pub fn take_if_lain(&self, lane: usize, since: &mut Option<Duration>, env: &mut Env) -> bool {
        let Pair { words, mark, .. } = self.pairs[lane];
        let holder = words.load(ROLE, Relaxed);
        if holder == mark {
            return true;
        }
        let now = env.port.now();
        let take = holder == 0 || now.saturating_sub(*since.get_or_insert(now)) > SWITCH;
        if take {
            words.store(ROLE, mark, Relaxed);
        }
        env.restless |= !take;
        take
    }
}
