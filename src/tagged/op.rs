//! A send or a receive that could not end at once.

use super::deliver::Receiving;
use super::envelope::{Filter, Status};
use super::queue::Place;
use super::send::Outgoing;
use crate::link::{Core, Region};
use crate::{RawBuffer, Result};
use std::time::Duration;

/// A caller's buffer, without the room that a GPU buffer's description takes.
#[derive(Debug)]
pub(super) enum Held {
    Host { address: u64, len: usize },
    Other(Box<Result<Region>>),
}

impl Held {
    #[inline(always)]
    pub fn new(core: &mut Core, raw: &RawBuffer) -> Self {
        if raw.is_plain() {
            return Self::Host { address: raw.address, len: raw.len };
        }
        match core.admit(raw) {
            Ok(region) if region.buffer.place().is_none() => {
                Self::Host { address: raw.address, len: raw.len }
            }
            other => Self::Other(Box::new(other)),
        }
    }

    pub fn region(&self) -> Result<Region> {
        match self {
            Self::Host { address, len } => Ok(Region::host(*address, *len as u64)),
            Self::Other(region) => (**region).clone(),
        }
    }

    /// Its address and length, if the CPU may touch it now.
    #[inline(always)]
    pub fn plain(&self) -> Option<(u64, usize)> {
        match self {
            Self::Host { address, len } => Some((*address, *len)),
            Self::Other(region) => {
                let region = (**region).as_ref().ok().filter(|region| region.is_plain())?;
                Some((region.buffer.address(), region.buffer.len() as usize))
            }
        }
    }
}

#[derive(Debug)]
pub(super) enum State {
    /// A send in its peer's queue.
    Queued(Outgoing),
    /// The same, partly in the lane.
    Trickling(Status),
    /// A send whose buffer is this exposure.
    Offered(usize, Status),
    Posted(Place, Held),
    Receiving(Box<Receiving>),
    /// Between two of the others, within one call.
    Moving,
    Done(Result<Status>),
}

/// A send or a receive that could not end at once.
#[derive(Debug)]
pub(super) struct Op {
    pub state: State,
    /// The peer and the tag.
    pub filter: Filter,
    pub is_send: bool,
    /// Whether a request owns its buffer, so that closing need not wait for it.
    pub owned: bool,
    pub deadline: Option<Duration>,
    /// The buffer of a request that was dropped. Nobody will collect the result.
    pub parked: Option<Box<dyn Parked>>,
    /// What it was submitted with, if its result goes to the queue of completions.
    pub context: Option<u64>,
}

pub(super) trait Parked: Send {}

impl<T: Send> Parked for T {}

impl std::fmt::Debug for dyn Parked {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Parked")
    }
}

/// An operation's result, or the index under which to collect it, once.
#[derive(Clone, Debug)]
pub(super) enum Started {
    Done(Result<Status>),
    Pending(usize),
}
