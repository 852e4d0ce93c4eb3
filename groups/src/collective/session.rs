//! One call's use of a group's rounds: waiting for the others, and hearing whether they agree.

use std::time::{Duration, Instant};

use nearwire::extension::{Bytes, error, system_error};
use nearwire::{Error, ErrorKind, Result};
use nearwire_shm::{Mapped, Memory};

use super::Venue;
use super::flow::Flow;
use super::rounds::{Header, INLINE, Rounds, STAMP};
use super::signature::Signature;
use crate::patience::SLICE;
use crate::{Member, cause};

/// The bits of a header's first word, above its signature.
pub mod flag {
    use super::Signature;
    /// The rank cannot make the call, and its bytes say why.
    pub const REFUSED: u64 = 1 << Signature::BITS;
    /// Its buffers are on a GPU, and it has put none of them in the round.
    pub const ON_DEVICE: u64 = 2 * REFUSED;
    /// Its bytes let a deputy do its part.
    pub const OFFERS: u64 = 4 * REFUSED;
    /// Its buffers are in the shared heap, and its bytes only say where.
    pub const IN_HEAP: u64 = 8 * REFUSED;
    const _: () = assert!(IN_HEAP < 1 << super::STAMP);
    /// Unless all ranks have the same one of these, they begin again with their bytes in the round.
    pub const WITHHELD: u64 = ON_DEVICE | IN_HEAP;
}

/// The most bytes of what a rank says in [`Session::tell`], or of a refusal.
const MOST_SAID: usize = 4096;
/// Looks at a stamp between two looks at anything else.
const SPINS: u32 = 256;
/// How long a wait spins and yields before it sleeps.
const AWAKE: Duration = Duration::from_millis(1);
/// The longest sleep while there is an endpoint, whose peers cannot wake this wait.
const LONGEST_NAP: Duration = Duration::from_millis(4);

/// What a group keeps of its rounds between calls.
#[derive(Debug)]
pub struct Seat {
    pub rounds: Rounds<Mapped>,
    /// The bytes of its buffers that have memory behind them.
    pub reserved: usize,
}

pub struct Session<'a, 'b> {
    pub venue: &'a Venue,
    pub seat: &'a mut Seat,
    pub member: &'a mut Member<'b>,
}

/// What all ranks have said in a call's first round.
#[derive(Clone, Copy, Debug)]
pub struct Verdict {
    /// The flags that all have, and that any has.
    pub all: u64,
    pub any: u64,
    /// The greatest of their last words.
    pub longest: usize,
}

pub fn lost(rank: usize) -> Error {
    let text = format!("rank {rank} has exited, closed its endpoint or dropped the group");
    error(ErrorKind::PeerLost, text, Some(rank))
}

impl Session<'_, '_> {
    /// Where this rank puts `len` bytes for its next round.
    #[inline(always)]
    pub fn outgoing(&mut self, len: usize) -> Result<Mapped> {
        if len > self.seat.reserved.max(INLINE) {
            self.reserve(len)?;
        }
        Ok(self.seat.rounds.outgoing(len))
    }

    #[cold]
    fn reserve(&mut self, len: usize) -> Result<()> {
        for buffer in self.seat.rounds.own_buffers() {
            self.seat.reserved = len.next_power_of_two().min(buffer.len());
            let reserved = self.venue.board.segment.reserve(buffer.slice(0, self.seat.reserved));
            reserved.map_err(|why| self.venue.give_up(system_error(why)))?;
        }
        Ok(())
    }

    /// Waits until all have stamped this rank's round. A failure breaks the group.
    #[inline(always)]
    pub fn wait(&mut self) -> Result<()> {
        let (venue, mut next) = (self.venue, 0);
        for _ in 0..if venue.is_crowded { 1 } else { SPINS } {
            next = self.first_late(next);
            if next == venue.board.size {
                self.seat.rounds.warm_next();
                venue.board.wake_sleepers();
                return Ok(());
            }
            std::hint::spin_loop();
        }
        self.wait_longer(next).map_err(|why| venue.board.fail(why))
    }

    #[inline(always)]
    fn first_late(&self, from: usize) -> usize {
        let size = self.venue.board.size;
        (from..size).find(|rank| !self.seat.rounds.has_arrived(*rank)).unwrap_or(size)
    }

    #[inline(never)]
    fn wait_longer(&mut self, mut next: usize) -> Result<()> {
        let (board, mut idle_since, mut looked) = (&self.venue.board, None, None);
        loop {
            std::thread::yield_now();
            for _ in 0..if self.venue.is_crowded { 1 } else { SPINS } {
                next = self.first_late(next);
                if next == board.size {
                    board.wake_sleepers();
                    return Ok(());
                }
                std::hint::spin_loop();
            }
            if self.member.progress() {
                idle_since = None;
            }
            // One who left after it had seen all arrive has left this round whole.
            if board.has_failed() || board.is_closed(board.rank) {
                return if self.first_late(next) == board.size {
                    Ok(())
                } else {
                    self.venue.check()
                };
            }
            let left = self.member.patience.slice().map_err(|why| self.name_the_late(&why))?;
            let now = Instant::now();
            if now >= *looked.get_or_insert(now) + AWAKE {
                looked = Some(now);
                self.check_the_late(next)?;
            }
            let idle = now - *idle_since.get_or_insert(now);
            if idle >= AWAKE {
                let nap = if self.member.has_work() { (idle / 8).min(LONGEST_NAP) } else { SLICE };
                board.sleep(nap.min(left), || !self.seat.rounds.has_arrived(next));
            }
        }
    }

    fn check_the_late(&self, from: usize) -> Result<()> {
        let Venue { board, contacts, .. } = self.venue;
        let has_left = |rank: &usize| board.is_closed(*rank) || !contacts[*rank].is_alive();
        // In this order, since it may have stamped just before it left.
        let mut late = (from..board.size).filter(has_left);
        late.find(|it| !self.seat.rounds.has_arrived(*it)).map_or(Ok(()), |rank| Err(lost(rank)))
    }

    fn name_the_late(&self, why: &Error) -> Error {
        let (board, rounds) = (&self.venue.board, &self.seat.rounds);
        let late: Vec<_> = (0..board.size).filter(|rank| !rounds.has_arrived(*rank)).collect();
        let text = format!(
            "on rank {}: {} while it waited for the ranks {late:?}",
            board.rank,
            why.reason()
        );
        let is_own = why.kind() == ErrorKind::Cancelled;
        error(why.kind(), text, if is_own { Some(board.rank) } else { late.first().copied() })
    }

    /// Reads the headers of a first round. Every rank comes to the same end, so an error here leaves
    /// the group in step.
    #[inline(always)]
    pub fn verdict<'f>(&mut self, flow: impl FnOnce() -> Option<Flow<'f>>) -> Result<Verdict> {
        let (mut all, mut any, mut balance, mut longest) = (u64::MAX, 0, 0_u64, 0);
        for rank in 0..self.venue.board.size {
            let header = self.seat.rounds.header(rank);
            (all, any) = (all & header[0], any | header[0]);
            (balance, longest) = (balance.wrapping_add(header[1]), longest.max(header[2]));
        }
        if (all ^ any) % flag::REFUSED != 0 || any & flag::REFUSED != 0 || balance != 0 {
            self.explain(flow, balance)?;
        }
        Ok(Verdict { all, any, longest: longest.min(isize::MAX as u64) as usize })
    }

    #[cold]
    fn explain<'f>(&mut self, flow: impl FnOnce() -> Option<Flow<'f>>, balance: u64) -> Result<()> {
        let flow = flow();
        self.check_signatures(flow.as_ref().and_then(|it| it.element_name).unwrap_or_default())?;
        flow.filter(|_| balance != 0).map_or(Ok(()), |flow| Err(self.find_lengths(&flow)?))
    }

    fn check_signatures(&mut self, own_name: &str) -> Result<()> {
        let (rounds, ranks) = (&self.seat.rounds, 0..self.venue.board.size);
        if let Some(rank) = ranks.clone().find(|rank| rounds.header(*rank)[0] & flag::REFUSED != 0)
        {
            return Err(cause::decode(&self.said_by(rank)));
        }
        let signature = |rank| Signature(rounds.header(rank)[0] % flag::REFUSED);
        let first = ranks.clone().find(|rank| signature(*rank).is_typed()).unwrap_or(0);
        let other = ranks.clone().find(|rank| !signature(*rank).fits(signature(first)));
        let Some(other) = other else { return Ok(()) };
        let sides = [first.min(other), first.max(other)].map(|rank| (rank, signature(rank)));
        // Headers have only the hashes of names, so those take one more round.
        if sides.iter().any(|side| side.1.is_named()) {
            self.say(0, own_name.as_bytes())?;
        }
        let [(one, ours), (other, theirs)] = sides.map(|(rank, signature)| {
            let name = || String::from_utf8_lossy(&self.said_by(rank)).into_owned();
            (rank, signature.spell(signature.is_named().then(name)))
        });
        let text = format!("rank {one} has called {ours}, but rank {other} {theirs}");
        Err(error(ErrorKind::InvalidInput, text, Some(other)))
    }

    /// One more round, in which each rank lists what it gives and takes.
    #[cold]
    fn find_lengths(&mut self, flow: &Flow<'_>) -> Result<Error> {
        let (size, len) = (flow.size, 16 * flow.size);
        let lens =
            (0..size).flat_map(|rank| [flow.gives.of(rank).len(), flow.takes.of(rank).len()]);
        self.outgoing(len)?.write(0, bytemuck::cast_slice(&lens.collect::<Vec<_>>()));
        self.seat.rounds.stamp([0; 3]);
        self.wait()?;
        let listed = |by: usize, at: usize| {
            let mut bytes = [0; 8];
            self.seat.rounds.incoming(by, len).read(8 * at, &mut bytes);
            Bytes(u64::from_ne_bytes(bytes))
        };
        // A rank's own two lengths come last, since they differ also when another rank's call is right.
        let pairs =
            (1..=size).flat_map(|step| (0..size).map(move |giver| (giver, (giver + step) % size)));
        let mut lens = pairs.map(|(giver, taker)| {
            (giver, taker, listed(giver, 2 * taker), listed(taker, 2 * giver + 1))
        });
        let (giver, taker, given, taken) =
            lens.find(|it| it.2.0 != it.3.0).unwrap_or((0, 0, Bytes(0), Bytes(0)));
        let text = format!("rank {giver} gives {given} to rank {taker}, which expects {taken}");
        Ok(error(ErrorKind::InvalidInput, text, Some(giver)))
    }

    fn say(&mut self, first: u64, bytes: &[u8]) -> Result<()> {
        let bytes = &bytes[..bytes.len().min(MOST_SAID)];
        self.outgoing(bytes.len())?.write(0, bytes);
        self.meet([first, 0, bytes.len() as u64])
    }

    fn said_by(&self, rank: usize) -> Vec<u8> {
        let mut bytes = vec![0; self.seat.rounds.header(rank)[2].min(MOST_SAID as u64) as usize];
        self.seat.rounds.incoming(rank, bytes.len()).read(0, &mut bytes);
        bytes
    }

    /// A whole round.
    #[inline(always)]
    pub fn meet(&mut self, header: Header) -> Result<()> {
        self.seat.rounds.stamp(header);
        self.wait()
    }

    /// Takes part in a call only to fail it on every rank.
    #[cold]
    pub fn refuse(&mut self, why: Error) -> Error {
        let said = self.say(flag::REFUSED, &cause::of_rank(&why, self.venue.board.rank));
        said.err().unwrap_or(why)
    }

    /// A round in which a channel is opened. It gives what all have said, or else the first refusal.
    pub fn tell(&mut self, own: Result<Vec<u8>>) -> Result<Result<Vec<Vec<u8>>>> {
        self.say(Signature::OPENING.0, &cause::wrap(own, self.venue.board.rank))?;
        self.verdict(|| None)?;
        Ok((0..self.venue.board.size).map(|rank| cause::unwrap(&self.said_by(rank))).collect())
    }
}
