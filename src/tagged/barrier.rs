//! A dissemination barrier over the ranks of a job.
//!
//! In round `k` each rank tells the one `2^k` above it, and waits for the one `2^k` below. A rank
//! that learns of a loss passes that on in every round that is left, so nobody waits for ever.

use bytemuck::{Pod, Zeroable, bytes_of};
use nearwire_shm::{Mapped, Record};

use super::engine::Engine;
use super::kind;
use crate::link::wire::{self, Checked, Corrupt};
use crate::{Error, ErrorKind, MAX_RANKS, Result};

const ROUNDS: usize = MAX_RANKS.ilog2() as usize;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Signal {
    round: u32,
    /// One more than the rank whose loss has broken the barrier, or zero.
    lost: u32,
}

#[derive(Debug, Default)]
pub(super) struct Barrier {
    /// The signals of each round that have come and not been used.
    signals: [u64; ROUNDS],
    /// The lost rank that each round's partner has reported, after those signals.
    reported: [Option<usize>; ROUNDS],
    round: usize,
    /// Whether we have signalled in this round.
    signalled: bool,
    /// A job that has lost a rank can never meet again.
    broken: Option<usize>,
    /// Whether the last one ended unseen, because its future was dropped.
    pub is_over: bool,
}

impl Engine {
    pub fn on_barrier(&mut self, record: &Record<Mapped>) -> Checked {
        let Signal { round, lost } = wire::head(record)?;
        let (round, size) = (round as usize, self.core.env.size);
        if round >= ROUNDS
            || (record.lane + (1 << round)) % size != self.core.env.rank
            || record.lane >= size
        {
            return Err(Corrupt("it sent a barrier signal that is not its to send"));
        }
        match lost.checked_sub(1) {
            None => self.barrier.signals[round] += 1,
            Some(lost) => self.barrier.reported[round] = Some(lost as usize),
        }
        Ok(())
    }

    fn signal(&mut self, round: usize, lost: Option<usize>) {
        let signal = Signal { round: round as u32, lost: lost.map_or(0, |rank| rank as u32 + 1) };
        if let Ok(lane) =
            self.core.peers.reach((self.core.env.rank + (1 << round)) % self.core.env.size)
        {
            self.core.records.post(lane, kind::BARRIER, bytes_of(&signal), &[]);
        }
    }

    /// Enters the barrier or goes on with it, and returns its result once it is over.
    pub fn step_barrier(&mut self) -> Option<Result<()>> {
        if std::mem::take(&mut self.barrier.is_over) {
            return Some(Ok(()));
        }
        let (rank, size) = (self.core.env.rank, self.core.env.size);
        let rounds = size.next_power_of_two().ilog2() as usize;
        while self.barrier.round < rounds && self.barrier.broken.is_none() {
            let round = self.barrier.round;
            if !std::mem::replace(&mut self.barrier.signalled, true) {
                self.signal(round, None);
            }
            if let Some(left) = self.barrier.signals[round].checked_sub(1) {
                self.barrier.signals[round] = left;
                (self.barrier.round, self.barrier.signalled) = (round + 1, false);
                continue;
            }
            // The partner of any round that is left may have reported a loss, or be lost.
            let lost = (round..rounds).filter(|round| self.barrier.signals[*round] == 0).find_map(
                |round| {
                    let partner = (rank + size - (1 << round)) % size;
                    self.barrier.reported[round]
                        .or_else(|| self.core.peers.reach(partner).err().map(|_| partner))
                },
            )?;
            self.barrier.broken = Some(lost);
            (0..rounds).for_each(|round| self.signal(round, Some(lost)));
        }
        if let Some(lost) = self.barrier.broken {
            let text = format!("the barrier failed: rank {lost} exited or closed its endpoint");
            return Some(Err(Error::new(ErrorKind::PeerLost, text).with_peer(lost)));
        }
        // The caller may exit next, so no signal may be left in a queue here.
        let partners = (0..rounds)
            .filter_map(|round| self.core.peers.reach((rank + (1 << round)) % size).ok());
        if partners.into_iter().any(|lane| self.core.records.has_backlog(lane)) {
            return None;
        }
        self.barrier.round = 0;
        Some(Ok(()))
    }
}
