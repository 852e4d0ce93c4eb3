//! The protocol of a group's shared memory. In each *round* every rank may fill its buffer, then
//! stamps its header, and waits for all the others' stamps before it reads anything of theirs.
//!
//! Rounds use two headers and two buffers in turn. A rank that has seen all stamps of one round knows
//! that all have finished reading the round before, so it may fill that one's buffer again.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use nearwire_shm::Memory;

/// Two cache lines, which processors fetch together.
const HEADER: usize = 128;
/// Where a header's bytes start, after its words.
const WORDS: usize = 24;
/// The most bytes that go in a header.
pub const INLINE: usize = HEADER - WORDS;
/// The first word has the round's number from this bit on.
pub const STAMP: u32 = 48;

/// What a rank says in a round. The top 16 bits of the first word must be zero.
pub type Header = [u64; 3];

/// One rank's view.
#[derive(Debug)]
pub struct Rounds<M> {
    memory: M,
    rank: usize,
    size: usize,
    buffer_bytes: usize,
    /// The rounds that it has stamped.
    count: u64,
}

impl<M: Memory> Rounds<M> {
    /// The bytes at the start of the memory that all ranks read in every round.
    pub const fn header_bytes(size: usize) -> usize {
        2 * size * HEADER
    }

    /// The bytes of all of it, which must be zero at first.
    pub const fn bytes(size: usize, buffer_bytes: usize) -> usize {
        Self::header_bytes(size) + 2 * size * buffer_bytes
    }

    /// Starts before the first round.
    pub fn new(memory: M, rank: usize, size: usize, buffer_bytes: usize) -> Self {
        Self { memory, rank, size, buffer_bytes, count: 0 }
    }

    #[inline(always)]
    fn header_at(&self, rank: usize, round: u64) -> usize {
        (round as usize % 2 * self.size + rank) * HEADER
    }

    /// Where a rank has `len` bytes in a round.
    #[inline(always)]
    fn buffer(&self, rank: usize, round: u64, len: usize) -> M {
        if len <= INLINE {
            return self.memory.slice(self.header_at(rank, round) + WORDS, INLINE);
        }
        let start =
            Self::header_bytes(self.size) + (2 * rank + round as usize % 2) * self.buffer_bytes;
        self.memory.slice(start, self.buffer_bytes)
    }

    /// Where this rank puts `len` bytes for its next round. All must have arrived in its last.
    #[inline(always)]
    pub fn outgoing(&self, len: usize) -> M {
        self.buffer(self.rank, self.count + 1, len)
    }

    /// Where a rank that has arrived has put `len` bytes.
    #[inline(always)]
    pub fn incoming(&self, rank: usize, len: usize) -> M {
        self.buffer(rank, self.count, len)
    }

    /// Both of this rank's buffers.
    pub fn own_buffers(&self) -> [M; 2] {
        [0, 1].map(|round| self.buffer(self.rank, round, usize::MAX))
    }

    /// Begins the next round. This rank must have finished reading the last.
    #[inline(always)]
    pub fn stamp(&mut self, header: Header) {
        self.count += 1;
        let at = self.header_at(self.rank, self.count);
        // Relaxed: the stamp publishes them.
        self.memory.store(at + 8, header[1], Relaxed);
        self.memory.store(at + 16, header[2], Relaxed);
        // Release: pairs with the Acquire in `has_arrived`, for what we wrote and what we have read.
        self.memory.store(at, self.count << STAMP | header[0], Release);
    }

    /// Wins back the line of this rank's next header. Until all have arrived, some may be reading it.
    #[inline(always)]
    pub fn warm_next(&self) {
        self.memory.prefetch(self.header_at(self.rank, self.count + 1));
    }

    /// Whether a rank has stamped this round.
    #[inline(always)]
    pub fn has_arrived(&self, rank: usize) -> bool {
        // Acquire: pairs with the Release in `stamp`.
        let first = self.memory.load(self.header_at(rank, self.count), Acquire);
        first >> STAMP == self.count % (1 << (64 - STAMP))
    }

    /// What a rank that has arrived says.
    #[inline(always)]
    pub fn header(&self, rank: usize) -> Header {
        // Relaxed: `has_arrived` has ordered them.
        let word =
            |index: usize| self.memory.load(self.header_at(rank, self.count) + 8 * index, Relaxed);
        [word(0) % (1 << STAMP), word(1), word(2)]
    }
}
