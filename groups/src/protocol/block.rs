//! What the protocol needs of a GPU.

use super::element::Vector;

/// The words that the threads of a block share.
pub const NOTES: usize = 24;

/// What a fence orders, and for whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fence {
    /// Puts the loads of earlier copies before later stores.
    Loads,
    /// Acquire and release, for threads on this GPU.
    Gpu,
    /// Sequentially consistent, for all GPUs and the host.
    System,
}

/// One thread of a block. All of them run the same code. A block on a CPU has a single thread.
///
/// Addresses are the GPU's. Whoever runs the protocol vouches for those in its plan.
pub trait Block {
    /// This block's index, and the number of blocks.
    fn block(&self) -> (u32, u32);
    /// This thread's index, and the number of threads.
    fn thread(&self) -> (u32, u32) {
        (0, 1)
    }
    /// Which of up to 16 things this thread does, so that none waits for another.
    fn chores(&self, count: usize) -> impl Iterator<Item = usize> + use<Self> {
        0..count
    }
    /// Waits for the block's other threads, and says whether any has voted yes.
    fn any(&mut self, vote: bool) -> bool {
        vote
    }
    /// Waits for the block's other threads.
    fn sync(&mut self) {}
    /// A word of the launch's [`Header`](super::plan::Header).
    fn header(&self, at: u32) -> u64;
    /// A word of the rest of its plan.
    fn word(&self, at: u32) -> u64;
    /// Writes one of the [`NOTES`].
    fn note(&mut self, at: usize, value: u64);
    /// Reads one.
    fn noted(&self, at: usize) -> u64;
    /// Acquire.
    fn load(&mut self, address: u64) -> u64;
    /// Relaxed, so that the next load need not wait for it.
    fn peek(&mut self, address: u64) -> u64 {
        self.load(address)
    }
    /// Relaxed.
    fn store(&mut self, address: u64, value: u64);
    /// Relaxed, and atomic on this GPU.
    fn swap(&mut self, address: u64, value: u64) -> u64;
    /// The same.
    fn add(&mut self, address: u64, value: u64) -> u64;
    /// It covers what other threads did before the last `sync`.
    fn fence(&mut self, fence: Fence);
    /// Loads up to 16 bytes from an address that is aligned to 16.
    fn load_vector(&mut self, address: u64, len: u32) -> Vector;
    /// Stores at one.
    fn store_vector(&mut self, address: u64, len: u32, vector: Vector);
    /// Hides a value from the compiler.
    fn opaque(&self, value: u32) -> u32 {
        value
    }
    /// Makes up to four copies side by side, each with a team of the block's threads.
    fn in_teams(&mut self, count: u32, copy: impl Fn(&mut Self, u32)) {
        (0..count).for_each(|index| copy(self, index));
    }
    /// Does this thread's part of `count` copies of `unit` bytes, a power of two up to 16. `ends`
    /// gives the destination and the source of each, which are aligned to it.
    fn copy_units(&mut self, count: u32, unit: u32, ends: impl Fn(&Self, u32) -> [u64; 2]);
    /// The same for adjacent bytes.
    fn copy(&mut self, ends: [u64; 2], len: u32);
}
