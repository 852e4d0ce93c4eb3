//! What is kept of an operation that could not end at once.

use std::any::Any;
use std::task::Waker;
use std::time::Duration;

use super::KeptBuffer;
use crate::link::TransferId;
use crate::memory::{HostBytes, Region, Span};
use crate::tagged::envelope::{Envelope, Filter};
use crate::tagged::matching::Arrived;
use crate::{Address, Counters, Error, ErrorKind, RawBuffer, Result, Status};

/// A vector that was made for a message, and its bytes.
pub type Made = Box<(RawBuffer, Box<dyn Any + Send>)>;

/// A caller's buffer, without the room that a GPU buffer or a layout takes.
pub enum Held {
    Host(Span),
    Other(Box<Result<Region>>),
    /// This makes one, once the length of the message is known.
    Deferred(fn(usize) -> Result<Made>),
    /// There is none: the message is only to be claimed.
    Probe,
}

impl Held {
    pub fn region(&self) -> Result<Region> {
        match self {
            Self::Host(span) => Ok(span.region()),
            Self::Other(region) => (**region).clone(),
            Self::Deferred(_) | Self::Probe => Ok(Region::host(0, 0)),
        }
    }

    /// Its bytes, if the CPU may write them now.
    #[inline(always)]
    pub fn on_host(&self) -> Option<HostBytes> {
        match self {
            Self::Host(span) => Some((*span).into()),
            Self::Other(region) => (**region).as_ref().ok()?.on_host(),
            Self::Deferred(_) | Self::Probe => None,
        }
    }

    /// Why its buffer cannot be used.
    #[inline(always)]
    pub fn fault(&self) -> Option<&Error> {
        if let Self::Other(region) = self { (**region).as_ref().err() } else { None }
    }

    /// Why the call is refused before it can touch a message, as it is during a graph capture.
    #[inline(always)]
    pub fn refusal(&self) -> Option<Error> {
        self.fault().filter(|why| why.kind() == ErrorKind::InvalidInput).cloned()
    }
}

pub enum State {
    /// A send in its peer's queue, and whether it is synchronous.
    Queued(Held, Envelope, bool),
    /// The same, partly in the lane.
    Trickling(Status),
    /// A send that waits to be wanted, and then for room to be offered.
    Promised(Held, Envelope),
    /// A send whose buffer is this exposure.
    Offered(usize, Status),
    /// One that has ended, but for the exposures of its parts.
    Releasing,
    Posted(Held),
    /// A receive of a promised message, or the read of this part of one.
    Wanting(Box<(Held, Arrived, Option<usize>)>),
    Receiving(Box<InTransfer>),
    Reading(Box<Read>),
    /// Where to, and since when.
    Connecting(Box<(Address, Duration)>),
    Barrier,
    /// It waits for a peer to join or leave.
    Listening,
    /// Between two of the others, within one call.
    Moving,
    Done(Result<Status>),
    /// There is no operation here. The next such place has this index.
    Vacant(usize),
}

/// A receive whose message is on its way.
pub struct InTransfer {
    pub transfer: TransferId,
    /// Kept whole, to be requeued if the receive is withdrawn.
    pub message: Arrived,
    pub room: usize,
    /// Why it was withdrawn, if the message has been requeued already.
    pub abandoned: Option<Error>,
    /// Why it is to end once its sender stops keeping up, and the bytes that were last left.
    pub overtime: Option<(Error, u64)>,
}

/// The read of a part of a claimed message.
pub struct Read {
    pub transfer: TransferId,
    pub arrival: u64,
    pub status: Status,
    /// The manifest, if that is what is on its way, and where the first part goes.
    pub manifest: Option<(Vec<u8>, HostBytes)>,
}

/// Who is told of an operation's end.
pub enum Notify {
    /// It waits to be collected.
    Caller,
    /// The same, and this is woken.
    Task(Option<Waker>),
    /// The queue of completions, with this context.
    Queue(u64),
    /// The same, and it is in the index of contexts.
    IndexedQueue(u64),
    /// Its request was dropped and has left its buffer. True if a task had waited for it.
    Nobody(KeptBuffer, bool),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Send,
    Receive,
    Probe,
    Read,
    Barrier,
    Other,
}

impl Kind {
    pub fn verb(self) -> Option<&'static str> {
        ["send to", "receive from", "probe of", "receive from"].get(self as usize).copied()
    }

    /// Counts a result, or says in its error what has failed.
    #[inline(always)]
    pub fn outcome(
        self,
        filter: &Filter,
        result: Result<Status>,
        counters: &mut Counters,
    ) -> Result<Status> {
        match (self, &result) {
            (Self::Send, Ok(status)) => counters.count_sent(status.rung()),
            (Self::Receive, Ok(status)) => counters.count_received(status.rung()),
            _ => {}
        }
        result.map_err(|why| match (self, self.verb()) {
            // Closing has cut it off, and will report it.
            (Self::Send, Some(verb)) if why.kind() == ErrorKind::Withdrawn => {
                let why = filter.source().into_iter().fold(why, Error::with_peer);
                why.of_operation(verb, filter.to_match())
            }
            (_, Some(verb)) => why.of_operation(verb, filter.to_match()),
            (Self::Barrier, _) if why.kind() == ErrorKind::TimedOut => {
                why.within("the barrier is not over")
            }
            _ => why,
        })
    }
}

pub struct Op {
    pub state: State,
    pub kind: Kind,
    /// The peer and the tag.
    pub filter: Filter,
    /// See [`Match::only_if`](crate::Match::only_if).
    pub takes: Option<fn(&Status) -> bool>,
    /// Whether a request owns its buffer, so that closing need not wait for it.
    pub owned: bool,
    /// For a posted receive, its place among the others; later, its message's arrival number.
    /// For a send, a serial that tells it from others that have had its index.
    pub order: u64,
    /// The bytes of its message that previews have brought.
    pub previewed: u32,
    pub made: Option<Made>,
    pub(super) is_undoable: bool,
    pub(super) timer: Option<Duration>,
    pub(super) notify: Notify,
}

impl Op {
    #[inline(always)]
    pub fn new(state: State, kind: Kind, filter: Filter, owned: bool) -> Self {
        let (takes, order, previewed, made, is_undoable, timer) = Default::default();
        let notify = Notify::Caller;
        Self {
            state,
            kind,
            filter,
            takes,
            owned,
            order,
            previewed,
            made,
            is_undoable,
            timer,
            notify,
        }
    }

    #[inline(always)]
    pub fn takes(&self, status: &Status) -> bool {
        self.takes.is_none_or(|takes| status.passes(takes))
    }

    /// Whether a copy may be touching its buffer.
    pub fn is_in_transfer(&self) -> bool {
        matches!(
            self.state,
            State::Offered(..) | State::Releasing | State::Receiving(_) | State::Reading(_)
        )
    }

    pub fn has_timer(&self) -> bool {
        self.timer.is_some()
    }

    pub fn is_awaited(&self) -> bool {
        matches!(self.notify, Notify::Task(_))
    }

    pub fn is_pending_send(&self) -> bool {
        self.kind == Kind::Send && !matches!(self.state, State::Done(_) | State::Vacant(_))
    }
}
