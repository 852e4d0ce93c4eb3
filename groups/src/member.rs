//! Either kind of endpoint, lent to a call that involves a whole group.

use std::time::Duration;

use nearwire::extension::Inside;
use nearwire::{Endpoint, ErrorKind, Match, Request, Result, SharedEndpoint, Status, To};

use crate::{Group, Patience};

/// A `&mut` [`Endpoint`] or a `&`[`SharedEndpoint`], with a timeout if [`Groups::within`] gave one.
#[derive(Debug)]
pub struct Member<'a> {
    endpoint: Either<'a>,
    pub(crate) patience: Patience<'a>,
}

enum Either<'a> {
    Own(&'a mut Endpoint),
    Shared(&'a SharedEndpoint),
    /// With what a front end does while it waits.
    Neither(Option<&'a mut dyn FnMut() -> bool>),
}

impl std::fmt::Debug for Either<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Endpoint")
    }
}

impl Either<'_> {
    fn progress(&mut self) -> bool {
        match self {
            Self::Own(endpoint) => endpoint.take_turn(),
            Self::Shared(endpoint) => endpoint.take_turn(),
            Self::Neither(work) => work.as_mut().is_some_and(|work| work()),
        }
    }
}

macro_rules! call {
    ($member:ident.$($call:tt)*) => {
        match &mut $member.endpoint {
            Either::Own(endpoint) => endpoint.$($call)*,
            Either::Shared(endpoint) => endpoint.$($call)*,
            Either::Neither(_) => unreachable!("only collectives go without an endpoint"),
        }
    };
}

impl<'a> From<&'a mut Endpoint> for Member<'a> {
    #[inline]
    fn from(endpoint: &'a mut Endpoint) -> Self {
        Self { endpoint: Either::Own(endpoint), patience: Patience::new(None) }
    }
}

impl<'a> From<&'a SharedEndpoint> for Member<'a> {
    #[inline]
    fn from(endpoint: &'a SharedEndpoint) -> Self {
        Self { endpoint: Either::Shared(endpoint), patience: Patience::new(None) }
    }
}

/// What both kinds of endpoint gain from this crate.
pub trait Groups<'a>: Into<Member<'a>> {
    /// Forms a group of the whole job, in the order of its ranks. Every rank must call it.
    fn group(self) -> Result<Group> {
        let mut member = self.into();
        member.check_endpoint()?;
        let peers: Vec<_> = (0..call!(member.size())).collect();
        Group::form(&mut member, &peers, 0, true)
    }

    /// Forms a group of these peers in this order, among them the endpoint's own rank. Each of them
    /// must call it with the same endpoints in the same order, by its own numbers for them.
    fn group_of(self, peers: &[usize]) -> Result<Group> {
        self.group_with_key(peers, 0)
    }

    /// The same, where several threads may be forming groups of the same endpoints at once. All
    /// members of one group give the same key, and those of another a different one.
    fn group_with_key(self, peers: &[usize], key: u64) -> Result<Group> {
        Group::form(&mut self.into(), peers, key, true)
    }

    /// The endpoint, for a call that gives up this long from now.
    fn within(self, timeout: Duration) -> Member<'a> {
        self.with_patience(Patience::new(Some(timeout)))
    }

    /// The endpoint, for a call that gives up when its [`Patience`] does.
    fn with_patience(self, patience: Patience<'a>) -> Member<'a> {
        Member { patience, ..self.into() }
    }
}

impl<'a> Groups<'a> for &'a mut Endpoint {}
impl<'a> Groups<'a> for &'a SharedEndpoint {}
impl<'a> Groups<'a> for Member<'a> {}

impl<'a> Member<'a> {
    /// For collectives only, where some other thread moves the endpoint's work on.
    #[doc(hidden)]
    #[inline]
    pub fn alone(patience: Patience<'a>) -> Self {
        Self { endpoint: Either::Neither(None), patience }
    }

    /// For collectives only, with no endpoint: a wait calls `work` in its stead, as an MPI needs for
    /// its own messages. That says whether it has more to do, which keeps the wait from sleeping.
    /// Closing the group's endpoint waits for the call, so `work` must not wait for whoever closes it.
    #[inline]
    pub fn beside(patience: Patience<'a>, work: &'a mut dyn FnMut() -> bool) -> Self {
        Self { endpoint: Either::Neither(Some(work)), patience }
    }
}

/// A send that a member has started.
pub(crate) type Sending = Request<Vec<u8>>;

impl Member<'_> {
    /// Fails for one that is for collectives only.
    pub(crate) fn check_endpoint(&self) -> Result<()> {
        match self.endpoint {
            Either::Neither(_) => Err(crate::invalid(
                "groups and channels are made with an endpoint, and this member has none",
            )),
            _ => Ok(()),
        }
    }

    /// Whether it has work that a sleep holds up.
    pub(crate) fn has_work(&self) -> bool {
        !matches!(self.endpoint, Either::Neither(None))
    }

    /// Moves that on, and says whether there is more to do.
    pub(crate) fn progress(&mut self) -> bool {
        self.endpoint.progress()
    }

    /// Polls for something that wakes nobody.
    pub(crate) fn until<T>(&mut self, poll: impl FnMut() -> Option<T>) -> Result<T> {
        self.patience.until_beside(poll, || self.endpoint.progress())
    }

    pub(crate) fn rank(&mut self) -> usize {
        call!(self.rank())
    }

    pub(crate) fn inside<T>(&mut self, look: impl FnOnce(Inside<'_>) -> Result<T>) -> Result<T> {
        call!(self.inside(look))
    }

    /// Starts an empty message.
    pub(crate) fn start_send(&mut self, to: To) -> Sending {
        call!(self.isend(Vec::new(), to))
    }

    /// Withdraws those that have not ended, and sees the ends of all, so that closing reports none.
    pub(crate) fn end_sends(&mut self, sends: &mut [Sending]) {
        for send in sends {
            let _ = call!(self.cancel(send)).and_then(|()| call!(self.wait(send)));
        }
    }

    /// Waits a while for a message, and leaves it.
    pub(crate) fn look(&mut self, from: Match) -> Result<Option<Status>> {
        if let found @ Some(_) = call!(self.try_peek(from))? {
            return Ok(found);
        }
        let slice = self.patience.slice()?;
        match call!(self.peek(from.timeout(slice))) {
            Err(why) if why.kind() == ErrorKind::TimedOut => Ok(None),
            found => found.map(Some),
        }
    }

    /// Drops an empty message that has come.
    pub(crate) fn discard(&mut self, from: Match) {
        let _ = call!(self.recv(&mut [0_u8; 0], from.timeout(Duration::ZERO)));
    }
}
