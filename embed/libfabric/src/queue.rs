//! Completion queues and counters.

use std::collections::VecDeque;
use std::io::Write;

use crate::abi::*;
use crate::failure::Failure;

pub type Entry = fi_cq_tagged_entry;

/// Marks the entry of an operation that failed. libfabric leaves this bit to providers.
const FAILED: u64 = 1 << 63;

/// Completions that wait to be read. It grows as needed, so it never overruns.
#[derive(Debug)]
pub struct Queue {
    entries: VecDeque<Entry>,
    /// For each entry that is marked: why, and how many bytes did not fit.
    failures: VecDeque<(Failure, usize)>,
    /// How much of each entry the caller's format has.
    pub entry_size: usize,
    /// Whether `fi_cq_signal` has asked a blocked reader to return.
    pub signalled: bool,
    /// The text of the last error that was read, for a caller that brought no room for it.
    text: Vec<u8>,
}

impl Queue {
    pub fn new(entry_size: usize) -> Self {
        let (entries, failures) = (VecDeque::with_capacity(256), VecDeque::new());
        Self { entries, failures, entry_size, signalled: false, text: Vec::new() }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline(always)]
    pub fn push(&mut self, entry: Entry) {
        self.entries.push_back(entry);
    }

    pub fn push_failure(&mut self, entry: Entry, failure: Failure, excess: usize) {
        self.entries.push_back(Entry { flags: entry.flags | FAILED, ..entry });
        self.failures.push_back((failure, excess));
    }

    /// The oldest entry, if it is a success.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Entry> {
        self.entries.pop_front_if(|entry| entry.flags & FAILED == 0)
    }

    /// The oldest entry, if it is a failure.
    pub fn pop_failure(&mut self) -> Option<(Entry, Failure, usize)> {
        let entry = self.entries.pop_front_if(|entry| entry.flags & FAILED != 0)?;
        let (failure, excess) = self.failures.pop_front()?;
        Some((Entry { flags: entry.flags & !FAILED, ..entry }, failure, excess))
    }

    /// Moves the oldest entry that has this context and these flags to the front.
    pub fn put_first(&mut self, context: usize, flags: u64) {
        let is_it = |it: &Entry| it.op_context == context && it.flags & flags == flags;
        let Some(at) = self.entries.iter().position(is_it) else { return };
        if self.entries[at].flags & FAILED != 0 {
            let ahead = self.entries.range(..at).filter(|it| it.flags & FAILED != 0).count();
            self.failures.make_contiguous()[..=ahead].rotate_right(1);
        }
        self.entries.make_contiguous()[..=at].rotate_right(1);
    }

    /// A failure's text and a zero, which last until the next one's.
    pub fn describe(&mut self, failure: &Failure) -> &mut [u8] {
        self.text.clear();
        write!(self.text, "{failure}\0").expect("a vector takes any bytes");
        &mut self.text
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counter {
    pub successes: u64,
    pub failures: u64,
}
