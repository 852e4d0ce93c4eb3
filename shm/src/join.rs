//! Joining by name: every rank listens under its own name, and dials the ranks below it.
//!
//! There is no coordinator, so it does not matter which rank starts first or leaves first.

use std::collections::VecDeque;
use std::time::Duration;

use crate::{Arrival, Connection, Error, MAX_LANES, Port, Target};

/// Dials under way at once. Each has descriptors in flight, which the kernel limits for a user.
const DIALS: usize = 4;

/// An endpoint's place in a job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    name: String,
    rank: usize,
    size: usize,
}

impl Job {
    /// Checks the numbers. Any text is a name, because only its hash is used.
    pub fn new(name: &str, rank: usize, size: usize) -> Result<Self, Error> {
        if size > MAX_LANES {
            return Err(Error::Limit(format!("a job has at most {MAX_LANES} ranks, not {size}")));
        }
        let problem = match size {
            0 => "a job has at least one rank, not 0".to_owned(),
            _ if rank >= size => {
                format!("rank {rank} is out of range: a job of {size} has ranks 0 to {}", size - 1)
            }
            _ if name.is_empty() => "the name of a job cannot be empty".to_owned(),
            _ => return Ok(Self { name: name.to_owned(), rank, size }),
        };
        Err(Error::Invalid(problem))
    }

    /// The job's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// This endpoint's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    pub(crate) fn id(&self) -> u128 {
        fingerprint(self.name.as_bytes())
    }

    pub(crate) fn taken(&self) -> Error {
        Error::RankTaken { job: self.name.clone(), rank: self.rank }
    }
}

/// The 128-bit FNV-1a hash. It never changes between releases, so that two versions meet and can
/// refuse each other clearly.
pub fn fingerprint(bytes: &[u8]) -> u128 {
    const BASIS: u128 = 0x6c62_272e_07bb_0142_62b8_2175_6295_c58d;
    const PRIME: u128 = 1 << 88 | 0x13b;
    bytes.iter().fold(BASIS, |hash, byte| (hash ^ u128::from(*byte)).wrapping_mul(PRIME))
}

/// A join in progress. It never blocks, so one thread can step many.
#[derive(Debug)]
pub struct Joining {
    job: Job,
    joined: Vec<bool>,
    to_dial: VecDeque<usize>,
    dialling: usize,
    started: Duration,
    patience: Duration,
    /// The ranks that were not there, and when to dial them again.
    absent: Vec<usize>,
    retry_after: Duration,
    obstacle: Option<Error>,
    fatal: Option<Error>,
}

impl Joining {
    /// Starts joining with a port that was opened for `job`.
    pub fn new(port: &dyn Port, job: Job, patience: Duration) -> Self {
        Self {
            joined: (0..job.size).map(|rank| rank == job.rank).collect(),
            // The nearest first, so that the ranks do not all dial rank 0 at once.
            to_dial: (0..job.rank).rev().collect(),
            job,
            dialling: 0,
            started: port.now(),
            patience,
            absent: Vec::new(),
            retry_after: Duration::ZERO,
            obstacle: None,
            fatal: None,
        }
    }

    /// Does what can be done now, passing each new connection to `connected`. Returns how long
    /// to wait for news before the next step, or `None` once every rank is connected.
    pub fn step(
        &mut self,
        port: &dyn Port,
        mut connected: impl FnMut(Connection),
    ) -> Result<Option<Duration>, Error> {
        let (mut again, waited) = (Vec::new(), port.now().saturating_sub(self.started));
        if waited >= self.retry_after && self.fatal.is_none() {
            self.to_dial.extend(self.absent.drain(..));
        }
        while let Some(arrival) = port.arrival() {
            match arrival {
                Arrival::Connected(connection) => {
                    if let Some(joined) = self.joined.get_mut(connection.lane) {
                        *joined = true;
                        self.dialling -= usize::from(connection.lane < self.job.rank);
                    }
                    connected(connection);
                }
                Arrival::Failed(Target::Rank(rank), error) => {
                    self.dialling -= 1;
                    again.extend(self.note(error).then_some(rank));
                }
                Arrival::Turned(error @ Error::SizeMismatch { rank, .. })
                    if self.joined.get(rank) == Some(&false) =>
                {
                    self.fatal.get_or_insert(error);
                }
                Arrival::Turned(error) | Arrival::Failed(_, error) => self.obstacle = Some(error),
                Arrival::Found(..) => {}
            }
        }
        while self.dialling < DIALS
            && let Some(rank) = self.to_dial.pop_front()
        {
            match port.dial(Target::Rank(rank)) {
                Ok(()) => self.dialling += 1,
                Err(error) => again.extend(self.note(error).then_some(rank)),
            }
        }
        self.outcome(waited, again)
    }

    /// Notes why a dial failed, and returns whether to try it again.
    fn note(&mut self, error: Error) -> bool {
        match error {
            Error::Absent => {}
            Error::Busy(_) => self.obstacle = Some(error),
            _ => drop(self.fatal.get_or_insert(error)),
        }
        self.fatal.is_none()
    }

    fn outcome(&mut self, waited: Duration, again: Vec<usize>) -> Result<Option<Duration>, Error> {
        let late = waited >= self.patience;
        // A rank that cannot join still dials the others once, so that they all learn why.
        if let Some(error) = self.fatal.take_if(|_| self.dialling == 0 || late) {
            return Err(error);
        }
        let missing = || (0..self.job.size).filter(|rank| !self.joined[*rank]);
        if missing().next().is_none() {
            return Ok(None);
        }
        if late {
            const ADVICE: &str = "; check that each rank joins, or raise NEARWIRE_JOIN_TIMEOUT";
            return Err(Error::NeverJoined {
                job: self.job.name.clone(),
                missing: name_ranks(&missing().collect::<Vec<_>>()),
                waited: self.patience,
                detail: self
                    .obstacle
                    .take()
                    .map_or_else(|| ADVICE.to_owned(), |error| format!(": {error}")),
            });
        }
        let left = self.patience - waited;
        if self.absent.is_empty() {
            // Knocking costs processor time that the ranks still starting need.
            let pause = (waited / 8).clamp(Duration::from_micros(500), Duration::from_millis(50));
            self.retry_after = waited + pause + Duration::from_micros(500) * again.len() as u32;
        }
        self.absent.extend(again);
        if self.absent.is_empty() || self.fatal.is_some() {
            return Ok(Some(left));
        }
        Ok(Some(self.retry_after.saturating_sub(waited).min(left)))
    }
}

fn name_ranks(ranks: &[usize]) -> String {
    const NAMED: usize = 16;
    let list: Vec<_> = ranks.iter().take(NAMED).map(usize::to_string).collect();
    match ranks.len() {
        1 => format!("rank {}", list[0]),
        ..=NAMED => format!("ranks {}", list.join(", ")),
        all => format!("ranks {} and {} more", list.join(", "), all - NAMED),
    }
}
