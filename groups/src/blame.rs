//! How hosts agree on a board's first failure. Each writes its reason in its own entry, and then
//! tries to set the one word that says whose reason holds. A claim on the others' buffers is
//! ordered against that word.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use nearwire_shm::Memory;

use crate::protocol::words::board::{self, CLAIM, ENTRY, FAILED, REASON};

const REASON_BYTES: usize = (ENTRY - REASON) as usize;

fn reason_at(rank: usize) -> usize {
    (board::entry(rank as u64) + REASON) as usize
}

#[inline]
pub fn is_laid(view: &impl Memory) -> bool {
    // Relaxed: `find` reads it again.
    view.load(FAILED as usize, Relaxed) != 0
}

/// Whether this reason is the one that holds. A rank's calls must come one after another.
pub fn lay(view: &impl Memory, rank: usize, reason: &[u8]) -> bool {
    if is_laid(view) {
        return false;
    }
    view.write(reason_at(rank), &reason[..reason.len().min(REASON_BYTES)]);
    let blame = board::blame(rank as u64, false);
    // Release: pairs with the Acquire in `find`.
    view.compare_exchange(FAILED as usize, 0, blame, Release, Relaxed).is_ok()
}

/// The rank, unless the word is corrupt, and its reason, padded with zeros, unless a kernel has failed.
pub fn find(view: &impl Memory, size: usize) -> Option<(usize, Option<[u8; REASON_BYTES]>)> {
    // Acquire: pairs with the Release in `lay`, or with a kernel's fence.
    let blame = view.load(FAILED as usize, Acquire) as usize;
    let rank = (blame >> 1).checked_sub(1).filter(|rank| *rank < size)?;
    let read = || {
        let mut reason = [0; REASON_BYTES];
        view.read(reason_at(rank), &mut reason);
        reason
    };
    Some((rank, (blame & 1 == 0).then(read)))
}

fn claim_at(rank: usize) -> usize {
    (board::entry(rank as u64) + CLAIM) as usize
}

/// Holds a rank's claim during `work`, which must first ask whether blame is laid.
pub fn claiming<M: Memory, T>(view: &M, rank: usize, work: impl FnOnce() -> T) -> T {
    // Relaxed: the fence pairs with that in `has_claim`, so one of the two sees the other's word.
    view.store(claim_at(rank), 1, Relaxed);
    M::fence(SeqCst);
    let outcome = work();
    // Release: pairs with the Acquire in `has_claim`.
    view.store(claim_at(rank), 0, Release);
    outcome
}

/// Whether a rank holds its claim, for one that has seen blame laid.
pub fn has_claim<M: Memory>(view: &M, rank: usize) -> bool {
    M::fence(SeqCst);
    view.load(claim_at(rank), Acquire) != 0
}
