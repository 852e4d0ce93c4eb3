//! Writing staged bodies past the caches, where that gets them to their reader sooner.
//!
//! A line that a far core has read is slow to win back and slow to hand over again, and memory is
//! then the shorter way. Between cores that share a cache it is the longer one. Cores move, so
//! a sender keeps asking: now and then it writes the start of a body half each way, and times both.

use std::time::Instant;

use crate::Memory;
use crate::copy::{PIECE, SHORT};

/// Shorter bodies always go through the caches.
const SHORTEST: usize = 512;
/// The bytes that a probe writes each way, at most. Longer halves flatter the way past the caches,
/// whose cost falls mostly on the reader.
const HALF: usize = 2 << 10;
/// The bodies between two probes, while those agree.
const SETTLED: u8 = 250;
/// The probes that must disagree with the way in use, in a row, to change it.
const QUORUM: u8 = 3;
/// How much longer the half through the caches must take, in percent, to leave them and to stay away.
const LEAVE: u128 = 150;
const STAY_AWAY: u128 = 125;

/// One sender's way of writing for one reader.
#[derive(Debug)]
pub(super) struct Bypass {
    probes: bool,
    on: bool,
    dissent: u8,
    until_probe: u8,
    /// Whether the next body's lines have been asked for.
    is_warm: bool,
    /// The count of the reader's own records when it was last written to.
    heard: u32,
}

impl Bypass {
    pub fn new(probes: bool) -> Self {
        Self { probes, on: false, dissent: 0, until_probe: 0, is_warm: false, heard: 0 }
    }

    /// Fills the start of `to`.
    #[inline]
    pub fn write<M: Memory>(&mut self, to: &M, bytes: &[u8]) {
        if !M::CAN_STREAM || bytes.len() < SHORTEST || !self.probes {
            return to.write(0, bytes);
        }
        self.until_probe = self.until_probe.saturating_sub(1);
        let done = if self.until_probe == 0 { self.probe(to, bytes) } else { 0 };
        match &bytes[done..] {
            rest if self.on => to.stream(done, rest),
            rest if self.is_warm && (PIECE + 1..=SHORT).contains(&rest.len()) => {
                to.write(done, &rest[..PIECE]);
                to.write(done + PIECE, &rest[PIECE..]);
            }
            rest => to.write(done, rest),
        }
    }

    /// Whether to ask for the next body's lines now, after one of `len` bytes to a reader of whose
    /// records `heard` have come.
    ///
    /// Vector stores into lines that we own are the quickest write. Past one piece, fetching the
    /// lines pays only if it happens while we wait for an answer: `rep movsb` does not fetch them.
    #[inline(always)]
    pub fn warms_next(&mut self, len: usize, heard: u32) -> bool {
        let is_answered = std::mem::replace(&mut self.heard, heard) != heard;
        self.is_warm = !self.on && len <= if is_answered { SHORT } else { PIECE };
        self.is_warm
    }

    /// The bytes of a body of `len` to write before its reader is shown them, for staging buffers
    /// of `unit` bytes. A plain copy is far quicker in long parts, and so is one past the caches.
    #[inline]
    pub fn part(&self, len: usize, unit: usize, is_packed: bool) -> usize {
        if self.on || !is_packed { 4 * unit } else { (len / 4).min(2 * unit).max(unit / 2) & !63 }
    }

    /// Returns the bytes that it has written.
    #[cold]
    fn probe<M: Memory>(&mut self, to: &M, bytes: &[u8]) -> usize {
        let half = (bytes.len() / 2).min(HALF) / 64 * 64;
        let landed = || {
            M::drain_stores();
            Instant::now()
        };
        let start = landed();
        to.write(0, &bytes[..half]);
        let middle = landed();
        to.stream(half, &bytes[half..2 * half]);
        let [cached, streamed] = [middle - start, landed() - middle].map(|it| it.as_nanos());
        self.vote(cached * 100 > streamed * if self.on { STAY_AWAY } else { LEAVE });
        2 * half
    }

    fn vote(&mut self, on: bool) {
        self.dissent = if on == self.on { 0 } else { self.dissent + 1 };
        if self.dissent == QUORUM {
            (self.on, self.dissent) = (on, 0);
        }
        self.until_probe = if self.dissent == 0 { SETTLED } else { 2 };
    }
}

#[cfg(test)]
#[allow(unsafe_code, reason = "views a vector")]
mod tests {
    use std::ptr::NonNull;

    use super::*;
    use crate::Mapped;

    #[test]
    fn every_way_writes_every_byte_and_no_other() {
        let source: Vec<u8> = (0..10_000_u32).map(|at| (at % 251) as u8 + 1).collect();
        for len in (SHORTEST - 1..9000).step_by(97) {
            for way in 0..8 {
                let [on, is_warm, is_settled] = [1, 2, 4].map(|bit| way & bit != 0);
                let until_probe = if is_settled { SETTLED } else { 0 };
                let (mut room, skew) = (vec![0_u8; len + 256], len % 67);
                let at = room.as_ptr().align_offset(64) + skew;
                // SAFETY: `room` outlives the view, and is not touched while that is used.
                let view = unsafe { Mapped::new(NonNull::from(&mut room[at..]).cast(), len) };
                Bypass { on, is_warm, until_probe, ..Bypass::new(true) }
                    .write(&view, &source[3..3 + len]);
                assert_eq!(room[at..at + len], source[3..3 + len]);
                assert_eq!(room.iter().filter(|byte| **byte != 0).count(), len);
            }
        }
    }

    #[test]
    fn one_odd_probe_changes_nothing() {
        let mut bypass = Bypass::new(true);
        let votes = [true, true, false, true, true, true, false, true, false, false, false];
        let ways = votes.map(|vote| {
            bypass.vote(vote);
            u8::from(bypass.on)
        });
        assert_eq!(ways, [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 0]);
    }
}
