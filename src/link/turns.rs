//! Which of two ranks on one GPU does their device copies.
//!
//! A copy by a process that does not have the GPU costs a switch of about 145 µs. So one rank
//! keeps the turn, until the other comes back from a long absence, in which it probably ran a
//! kernel and so has the GPU, or until it lets a transfer lie for as long as a switch takes.
//! The turn is only advice: the claim word decides who copies.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nearwire_shm::{Mapped, Memory};

use super::core::Core;

const SWITCH: Duration = Duration::from_micros(150);
/// A kernel that had to wait for a switch takes longer than this.
const ABSENCE: Duration = Duration::from_micros(100);
/// A receiver takes the turn after this many transfers that each began beside this many others.
const STREAM_REPAYS: u32 = 256;
const STREAM_WINDOW: usize = 8;
/// The pair's word that holds the turn: zero, or the mark of the side that has it.
const TURN: usize = 0;

// Every access here is Relaxed, because the word guards no data.
impl Core {
    /// The words in the inbox of the endpoint with the lower id, and our mark in them.
    fn turn_word(&self, lane: usize) -> (&Mapped, u64) {
        let peer = self.peer(lane);
        let higher = self.endpoint > peer.connection.endpoint;
        (&peer.words[usize::from(higher)], 1 + u64::from(higher))
    }

    /// The caller has come with a GPU buffer.
    pub(super) fn note_return(&mut self) {
        let now = self.port.now();
        let last = self.device.last_seen.replace(now);
        self.device.absences +=
            u64::from(last.is_some_and(|last| now.saturating_sub(last) > ABSENCE));
    }

    /// The caller takes a turn. An embedder that waits in a loop of its own is not absent.
    #[inline]
    pub(super) fn note_turn(&mut self) {
        if self.device.last_seen.is_some() {
            self.note_return();
        }
    }

    /// The caller has been in the library since it was last seen.
    #[inline]
    pub fn note_presence(&mut self) {
        if self.device.last_seen.is_some() {
            self.device.last_seen = Some(self.port.now());
        }
    }

    /// Takes a pair's turn if we have been away since we last worked with that peer.
    #[inline]
    pub fn claim_turn(&mut self, lane: usize) {
        let absences = self.device.absences;
        if std::mem::replace(&mut self.peer_mut(lane).absences_seen, absences) != absences {
            let (words, mark) = self.turn_word(lane);
            words.store(TURN, mark, Relaxed);
        }
    }

    /// Whether the turn is ours already.
    #[inline]
    pub(super) fn holds_turn(&self, lane: usize) -> bool {
        let (words, mark) = self.turn_word(lane);
        words.load(TURN, Relaxed) == mark
    }

    /// Whether we have the turn for a transfer that we are beginning. A receiver's own copies take
    /// fewer records than a sender's, so it takes the turn once a stream of them would repay that.
    pub(super) fn keeps_turn(&mut self, lane: usize, outbound: bool) -> bool {
        let peer = self.peer_mut(lane);
        let streaming = !outbound && peer.offers == 0 && peer.transfers > STREAM_WINDOW;
        peer.streamed += u32::from(streaming);
        let overdue = peer.streamed >= STREAM_REPAYS;
        let (words, mark) = self.turn_word(lane);
        let turn = words.load(TURN, Relaxed);
        let keeps = turn == mark || turn == 0 || overdue;
        if keeps {
            if turn != mark {
                words.store(TURN, mark, Relaxed);
            }
            self.peer_mut(lane).streamed = 0;
        }
        keeps
    }

    /// Whether to copy for a transfer that has lain since `since`, which this sets if need be.
    pub(super) fn has_turn(&mut self, lane: usize, since: &mut Option<Duration>) -> bool {
        let (words, mark) = self.turn_word(lane);
        let turn = words.load(TURN, Relaxed);
        if turn == mark {
            return true;
        }
        let now = self.port.now();
        let take = turn == 0 || now.saturating_sub(*since.get_or_insert(now)) > SWITCH;
        if take {
            words.store(TURN, mark, Relaxed);
        }
        self.restless |= !take;
        take
    }
}
