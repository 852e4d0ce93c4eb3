//! A dissemination barrier over the ranks of a job.
//!
//! In round `k` each rank tells the one `2^k` above it, and waits for the one `2^k` below. A rank
//! that learns of a loss passes that on in every round that is left, so nobody waits for ever.

use bytemuck::{Pod, Zeroable, bytes_of};
use nearwire_shm::{Mapped, Record};

use super::ops::{Kind, Op, Ops, State};
use super::wire::kind;
use crate::link::Core;
use crate::link::wire::{self, Checked, Corrupt};
use crate::{Error, ErrorKind, MAX_RANKS, Result, Status, from_any};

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
    is_over: bool,
    /// The operation, until its end has been collected.
    op: Option<usize>,
}

impl Barrier {
    #[inline(always)]
    pub fn is_entered(&self) -> bool {
        self.op.is_some()
    }

    /// Enters the barrier, or goes on with one that was left early. Returns the operation.
    pub fn enter(&mut self, core: &mut Core, ops: &mut Ops) -> usize {
        self.advance(core, ops);
        let kind = if self.is_entered() { Kind::Other } else { Kind::Barrier };
        let index = ops.insert(|| Op::new(State::Barrier, kind, from_any().filter, true));
        if *self.op.get_or_insert(index) != index {
            ops.finish(index, Err(Error::invalid("this endpoint is in a barrier already")));
        }
        self.advance(core, ops);
        index
    }

    /// Has the next barrier end at once, in place of one whose end nobody has seen.
    pub fn keep_ending(&mut self) {
        self.is_over = true;
    }

    /// Returns whether it has ended the operation.
    pub fn advance(&mut self, core: &mut Core, ops: &mut Ops) -> bool {
        self.op.take_if(|it| {
            ops[*it].kind != Kind::Barrier || matches!(ops[*it].state, State::Vacant(_))
        });
        let Some(index) = self.op.filter(|index| ops.is_pending(*index)) else { return false };
        let result = self.step(core).map(|it| it.map(|()| Status::of_peer(core.env.rank)));
        result.map(|result| ops.finish(index, result)).is_some()
    }

    pub fn on_signal(&mut self, core: &Core, record: &Record<Mapped>) -> Checked {
        let Signal { round, lost } = wire::head(record)?;
        let (round, size) = (round as usize, core.env.size);
        if round >= ROUNDS
            || (record.lane + (1 << round)) % size != core.env.rank
            || record.lane >= size
        {
            return Err(Corrupt("it sent a barrier signal that is not its to send"));
        }
        match lost.checked_sub(1) {
            None => self.signals[round] += 1,
            Some(lost) => self.reported[round] = Some(lost as usize),
        }
        Ok(())
    }

    fn signal(core: &mut Core, round: usize, lost: Option<usize>) {
        let signal = Signal { round: round as u32, lost: lost.map_or(0, |rank| rank as u32 + 1) };
        if let Ok(lane) = core.peers.reach((core.env.rank + (1 << round)) % core.env.size) {
            core.records.post(lane, kind::BARRIER, bytes_of(&signal), &[]);
        }
    }

    /// Its result, once it is over.
    fn step(&mut self, core: &mut Core) -> Option<Result<()>> {
        if std::mem::take(&mut self.is_over) {
            return Some(Ok(()));
        }
        let (rank, size) = (core.env.rank, core.env.size);
        let rounds = size.next_power_of_two().ilog2() as usize;
        while self.round < rounds && self.broken.is_none() {
            let round = self.round;
            if !std::mem::replace(&mut self.signalled, true) {
                Self::signal(core, round, None);
            }
            if let Some(left) = self.signals[round].checked_sub(1) {
                self.signals[round] = left;
                (self.round, self.signalled) = (round + 1, false);
                continue;
            }
            // The partner of any round that is left may have reported a loss, or be lost.
            let lost =
                (round..rounds).filter(|round| self.signals[*round] == 0).find_map(|round| {
                    let partner = (rank + size - (1 << round)) % size;
                    self.reported[round]
                        .or_else(|| core.peers.reach(partner).err().map(|_| partner))
                })?;
            self.broken = Some(lost);
            (0..rounds).for_each(|round| Self::signal(core, round, Some(lost)));
        }
        if let Some(lost) = self.broken {
            let text = format!("the barrier failed: rank {lost} exited or closed its endpoint");
            return Some(Err(Error::new(ErrorKind::PeerLost, text).with_peer(lost)));
        }
        // The caller may exit next, so no signal may be left in a queue here.
        let partners =
            (0..rounds).filter_map(|round| core.peers.reach((rank + (1 << round)) % size).ok());
        if partners.into_iter().any(|lane| core.records.has_backlog(lane)) {
            return None;
        }
        self.round = 0;
        Some(Ok(()))
    }
}
