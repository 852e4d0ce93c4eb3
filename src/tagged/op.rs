//! A send or a receive that could not end at once.

use std::ops::{Index, IndexMut};
use std::time::Duration;

use super::chain::{Bucket, Entries};
use super::deliver::Receiving;
use super::engine::Engine;
use super::envelope::{Filter, Status};
use super::send::Outgoing;
use super::undo::Maker;
use crate::link::Region;
use crate::{Error, ErrorKind, RawBuffer, Result};

/// Whether a receive takes a message that it matches. If not, the receive ends with the message's
/// status, and the message goes on as if there had been no such receive.
pub(super) type Takes = fn(&Status) -> bool;

/// A caller's buffer, without the room that a GPU buffer's description takes.
#[derive(Debug)]
pub(super) enum Held {
    Host {
        address: u64,
        len: usize,
    },
    Other(Box<Result<Region>>),
    /// There is none until the message is known. Without a maker it is only to be claimed.
    Deferred(Option<Maker>),
    /// As `Other`, or with no buffer as `Deferred(None)`, for a receive that leaves some messages.
    Picky(Takes, Option<Box<Result<Region>>>),
}

/// Boxes that are kept to be used again. A window of messages frees more of them at a time than
/// the allocator keeps at hand.
#[derive(Debug)]
pub(super) struct Spares<T>(#[allow(clippy::vec_box, reason = "they are the point")] Vec<Box<T>>);

impl<T> Spares<T> {
    const MOST: usize = 256;

    pub fn new() -> Self {
        Self(Vec::new())
    }

    #[inline(always)]
    pub fn boxed(&mut self, value: T) -> Box<T> {
        let Some(mut spare) = self.0.pop() else { return Box::new(value) };
        *spare = value;
        spare
    }

    #[inline(always)]
    pub fn keep(&mut self, spare: Box<T>) {
        if self.0.len() < Self::MOST {
            self.0.push(spare);
        }
    }
}

impl Engine {
    #[inline(always)]
    pub fn hold(&mut self, raw: &RawBuffer) -> Held {
        if raw.is_plain() {
            return Held::Host { address: raw.address, len: raw.len };
        }
        match self.core.gpu.admit(raw, &self.core.env) {
            Ok(Region { buffer, fence: None }) if buffer.place().is_none() => {
                Held::Host { address: raw.address, len: raw.len }
            }
            other => Held::Other(self.spare_regions.boxed(other)),
        }
    }

    #[inline(always)]
    pub fn let_go(&mut self, held: Held) {
        if let Held::Other(region) = held {
            self.spare_regions.keep(region);
        }
    }
}

impl Held {
    pub fn region(&self) -> Result<Region> {
        match self {
            Self::Host { address, len } => Ok(Region::host(*address, *len as u64)),
            Self::Other(region) | Self::Picky(_, Some(region)) => (**region).clone(),
            Self::Deferred(_) | Self::Picky(_, None) => Ok(Region::host(0, 0)),
        }
    }

    /// Why the call is refused before it can touch a message, as it is during a graph capture.
    #[inline(always)]
    pub fn refusal(&self) -> Option<Error> {
        let (Self::Other(region) | Self::Picky(_, Some(region))) = self else { return None };
        (**region).as_ref().err().filter(|why| why.kind() == ErrorKind::InvalidInput).cloned()
    }

    /// Its address and length, if the CPU may touch it now.
    #[inline(always)]
    pub fn plain(&self) -> Option<(u64, usize)> {
        match self {
            Self::Host { address, len } => Some((*address, *len)),
            Self::Other(region) | Self::Picky(_, Some(region)) => {
                let region = (**region).as_ref().ok().filter(|region| region.is_plain())?;
                Some((region.buffer.address(), region.buffer.len() as usize))
            }
            Self::Deferred(_) | Self::Picky(_, None) => None,
        }
    }

    #[inline(always)]
    pub fn takes(&self, status: &Status) -> bool {
        !matches!(self, Self::Picky(takes, _) if !takes(status))
    }

    /// What it is once it has taken a message.
    #[inline(always)]
    pub fn having_picked(self) -> Self {
        match self {
            Self::Picky(_, region) => region.map_or(Self::Deferred(None), Self::Other),
            other => other,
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
    Posted(Held),
    Receiving(Box<Receiving>),
    /// A dropped future's buffer, with a message in it that is offered to the next receive.
    Kept,
    /// A future's barrier or connect.
    Errand,
    /// Between two of the others, within one call.
    Moving,
    Done(Result<Status>),
    /// There is no operation here. The next such place has this index.
    Vacant(usize),
}

/// Where an operation's result goes.
#[derive(Debug)]
pub(super) enum Fate {
    /// It waits for its caller.
    Collected,
    /// Into the queue of completions, with this context.
    Submitted(u64),
    /// Nowhere: its request was dropped, and has left its buffer.
    Parked(Box<dyn Parked>),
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
    /// Whether its end is to be passed to `end_watch`.
    pub awaited: bool,
    pub deadline: Option<Duration>,
    /// For a posted receive, its place among the others; later, its message's arrival number.
    pub order: u64,
    /// And the bytes of its message that previews have brought.
    pub previewed: u32,
    pub fate: Fate,
}

impl Op {
    #[inline(always)]
    pub fn new(
        state: State,
        filter: Filter,
        is_send: bool,
        owned: bool,
        deadline: Option<Duration>,
    ) -> Self {
        Self {
            state,
            filter,
            is_send,
            owned,
            awaited: false,
            deadline,
            order: 0,
            previewed: 0,
            fate: Fate::Collected,
        }
    }

    /// Whether a copy may be touching its buffer.
    pub fn is_in_transfer(&self) -> bool {
        matches!(self.state, State::Offered(..) | State::Receiving(_) | State::Kept)
    }

    pub fn is_submitted(&self) -> bool {
        matches!(self.fate, Fate::Submitted(_))
    }
}

/// The operations, by index. Unlike a `Slab` it never moves one, in or out.
#[derive(Debug, Default)]
pub(super) struct Ops {
    /// A vacant one owns nothing.
    places: Vec<Op>,
    vacant: usize,
}

impl Ops {
    /// The index that the next `insert` gives.
    #[inline(always)]
    pub fn next_index(&self) -> usize {
        self.vacant
    }

    /// Makes an operation in its place.
    #[inline(always)]
    pub fn insert(&mut self, op: impl FnOnce() -> Op) -> usize {
        let index = self.vacant;
        if index >= self.places.len() {
            self.grow();
        }
        let place = &mut self.places[index];
        let State::Vacant(next) = place.state else { unreachable!("the list is of vacant places") };
        std::mem::forget(std::mem::replace(place, op()));
        self.vacant = next;
        index
    }

    #[cold]
    fn grow(&mut self) {
        let vacant = State::Vacant(self.places.len() + 1);
        self.places.push(Op::new(vacant, super::envelope::from_any().filter, false, false, None));
    }

    /// Drops an operation, and returns its last state.
    #[inline(always)]
    pub fn remove(&mut self, index: usize) -> State {
        let op = &mut self.places[index];
        op.fate = Fate::Collected;
        std::mem::replace(&mut op.state, State::Vacant(std::mem::replace(&mut self.vacant, index)))
    }

    /// The same for one that is known to own nothing.
    #[inline(always)]
    pub fn vacate_plain(&mut self, index: usize) {
        let vacant = State::Vacant(std::mem::replace(&mut self.vacant, index));
        std::mem::forget(std::mem::replace(&mut self.places[index].state, vacant));
    }

    pub fn contains(&self, index: usize) -> bool {
        self.places.get(index).is_some_and(|op| !matches!(op.state, State::Vacant(_)))
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &Op)> {
        self.places.iter().enumerate().filter(|(_, op)| !matches!(op.state, State::Vacant(_)))
    }
}

impl Index<usize> for Ops {
    type Output = Op;

    #[inline(always)]
    fn index(&self, index: usize) -> &Op {
        &self.places[index]
    }
}

impl IndexMut<usize> for Ops {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut Op {
        &mut self.places[index]
    }
}

impl Entries for Ops {
    #[inline(always)]
    fn bucket(&self, index: usize) -> Bucket {
        let filter = &self[index].filter;
        (filter.space, filter.source(), filter.exact_tag())
    }

    fn order(&self, index: usize) -> u64 {
        self[index].order
    }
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
