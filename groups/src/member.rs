//! Either kind of endpoint, lent to a call that involves a whole group.

use std::time::Duration;

use nearwire::extension::{Inside, error};
use nearwire::{Endpoint, ErrorKind, Match, Request, Result, SharedEndpoint, Status, To};

use crate::{Group, Patience};

/// A `&mut` [`Endpoint`] or a `&`[`SharedEndpoint`], with a timeout if [`Groups::within`] gave one.
#[derive(Debug)]
pub struct Member<'a> {
    endpoint: Either<'a>,
    pub(crate) patience: Patience<'a>,
    /// A message whose coming fails any wait. It is left.
    pub(crate) alarm: Option<Match>,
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
        Self { endpoint: Either::Own(endpoint), patience: Patience::new(None), alarm: None }
    }
}

impl<'a> From<&'a SharedEndpoint> for Member<'a> {
    #[inline]
    fn from(endpoint: &'a SharedEndpoint) -> Self {
        Self { endpoint: Either::Shared(endpoint), patience: Patience::new(None), alarm: None }
    }
}

/// What both kinds of endpoint gain from this crate.
pub trait Groups<'a>: Into<Member<'a>> {
    /// Forms a group of the whole job, in the order of its ranks. Every rank must call it.
    fn group(self) -> Result<Group> {
        let mut member = self.into();
        let peers: Vec<_> = (0..call!(member.size())).collect();
        Group::form(&mut member, &peers, true)
    }

    /// Forms a group of these peers in this order, among them the endpoint's own rank. Each of them
    /// must call it with the same endpoints in the same order, by its own numbers for them.
    fn group_of(self, peers: &[usize]) -> Result<Group> {
        Group::form(&mut self.into(), peers, true)
    }

    /// The endpoint, for a call that gives up this long from now.
    fn within(self, timeout: Duration) -> Member<'a> {
        self.with_patience(Patience::new(Some(timeout)))
    }

    #[doc(hidden)]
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
        Self { endpoint: Either::Neither(None), patience, alarm: None }
    }

    /// The same, where `work` must be called during a wait. It says whether it has more to do.
    #[doc(hidden)]
    #[inline]
    pub fn beside(patience: Patience<'a>, work: &'a mut dyn FnMut() -> bool) -> Self {
        Self { endpoint: Either::Neither(Some(work)), patience, alarm: None }
    }
}

/// A send that a member has started.
pub(crate) type Sending = Request<Vec<u8>>;

impl Member<'_> {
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

    pub(crate) fn start_send(&mut self, bytes: Vec<u8>, to: To) -> Sending {
        call!(self.isend(bytes, to))
    }

    /// Waits for sends while patience lasts if `outcome` is good, and withdraws what is left.
    pub(crate) fn end_sends<T>(&mut self, sends: &mut [Sending], outcome: Result<T>) -> Result<T> {
        let outcome = outcome.and_then(|value| {
            let mut slice = Duration::ZERO;
            while !call!(self.wait_all(sends, Some(slice)))? {
                slice = self.check_alarm().and_then(|()| self.patience.slice())?;
            }
            Ok(value)
        });
        for send in sends.iter_mut().filter(|send| send.result().is_none()) {
            let _ = call!(self.cancel(send)).and_then(|()| call!(self.wait(send)));
        }
        outcome
    }

    pub(crate) fn has_come(&mut self, from: Match) -> bool {
        self.look(from).is_some()
    }

    pub(crate) fn look(&mut self, from: Match) -> Option<Status> {
        call!(self.try_peek(from)).ok()?
    }

    fn check_alarm(&mut self) -> Result<()> {
        match self.alarm.is_some_and(|alarm| self.has_come(alarm)) {
            true => Err(error(ErrorKind::Cancelled, "another member has given up", None)),
            false => Ok(()),
        }
    }

    /// Waits for a message, and leaves it.
    pub(crate) fn await_message(&mut self, from: Match) -> Result<()> {
        self.in_slices(|member, slice| call!(member.peek(from.timeout(slice))).map(drop))
    }

    pub(crate) fn receive(&mut self, from: Match) -> Result<(Vec<u8>, Status)> {
        self.in_slices(|member, slice| call!(member.recv_vec(from.timeout(slice))))
    }

    fn in_slices<T>(
        &mut self,
        mut wait: impl FnMut(&mut Self, Duration) -> Result<T>,
    ) -> Result<T> {
        let mut slice = Duration::ZERO;
        loop {
            self.check_alarm()?;
            match wait(self, slice) {
                Err(why) if matches!(why.kind(), ErrorKind::TimedOut | ErrorKind::Withdrawn) => {}
                answer => return answer,
            }
            slice = self.patience.slice()?;
        }
    }
}
