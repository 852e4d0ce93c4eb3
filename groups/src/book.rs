//! The guest book in which a group is formed. Each member signs, and adds one to a count. The group
//! exists from the moment that all are counted, and until then a member that gives up takes its one
//! back. So all get the group or none does, and each can time out and try again by itself.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use nearwire_shm::Memory;

/// The count, once the host has given up.
const CALLED_OFF: u64 = 1 << 63;
/// The count has the first page. Each member's has whether it is counted, and then its entry.
const PAGE: usize = 192;

/// Its members are numbered in the order of their ids, so the host is the first.
pub struct Book<M> {
    memory: M,
    size: u64,
}

impl<M: Memory> Book<M> {
    /// They must be zero at first.
    pub fn bytes(size: usize) -> usize {
        (size + 1) * PAGE
    }

    pub fn new(memory: M, size: usize) -> Self {
        Self { memory, size: size as u64 }
    }

    fn page(&self, index: usize) -> M {
        self.memory.slice((index + 1) * PAGE, PAGE)
    }

    fn count(&self) -> u64 {
        // Acquire: pairs with the Release in `change`, so the entries of those counted are whole.
        self.memory.load(0, Acquire)
    }

    /// Changes the count unless the book is closed. Returns what it was.
    fn change(&self, change: impl Fn(u64) -> u64) -> u64 {
        loop {
            let count = self.count();
            // Release: pairs with the Acquire in `count`.
            let swap = || self.memory.compare_exchange(0, count, change(count), Release, Relaxed);
            if count >= self.size || swap().is_ok() {
                return count;
            }
        }
    }

    fn mark(&self, index: usize, is_counted: bool) {
        // Relaxed: it only names the late in an error.
        self.page(index).store(0, is_counted.into(), Relaxed);
    }

    /// A member must leave before it signs again.
    pub fn sign(&self, index: usize, entry: &[u8]) {
        self.page(index).write(8, entry);
        self.mark(index, true);
        self.change(|count| count + 1);
    }

    /// Whether the group exists or has been called off.
    pub fn is_closed(&self) -> bool {
        self.count() >= self.size
    }

    /// Whether the group exists. Otherwise the member is no longer counted, and the host calls it off.
    pub fn leave(&self, index: usize) -> bool {
        let undo = |count: u64| if index == 0 { CALLED_OFF } else { count.saturating_sub(1) };
        let exists = self.change(undo) == self.size;
        self.mark(index, exists);
        exists
    }

    /// Only a hint.
    pub fn has_signed(&self, index: usize) -> bool {
        // Relaxed: as in `mark`.
        self.page(index).load(0, Relaxed) != 0
    }

    /// The group must exist.
    pub fn read(&self, index: usize, entry: &mut [u8]) {
        self.page(index).read(8, entry);
    }
}
