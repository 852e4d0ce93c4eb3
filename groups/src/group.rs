//! A group, and the calls that it takes.

use std::sync::Arc;
use std::time::Duration;

use nearwire::extension::{error, within};
use nearwire::{BufferMut, Error, ErrorKind, Match, Result, To};

use crate::collective::Venue;
use crate::forming::{self, Roster};
use crate::{Channel, ChannelOptions, Collective, CollectiveRequest, Member, Reduction, invalid};

/// Groups take the matching spaces from this one up, so a program that has any keeps below it.
pub const FIRST_GROUP_SPACE: u32 = 1 << 31;

/// An ordered set of endpoints, with collectives, and messages that no receive outside it can match.
///
/// For messages it only makes envelopes, so all of an endpoint's ways to send and receive work with
/// it. Its members make the calls that involve them all in the same order. Those take the endpoint,
/// whose other work they move on while they wait. A clone is the same group.
///
/// A collective in which the ranks disagree, or that one rank cannot make, fails on all of them and
/// leaves the group as it was. A timeout or a lost member breaks the group, for all and for good.
/// The peer of such an error is a rank of the group.
#[derive(Clone, Debug)]
pub struct Group {
    roster: Arc<Roster>,
    pub(crate) venue: Arc<Venue>,
}

impl Group {
    pub(crate) fn form(
        member: &mut Member<'_>,
        peers: &[usize],
        key: u64,
        may_use_kernels: bool,
    ) -> Result<Self> {
        let formed = forming::form(member, peers, key, may_use_kernels);
        let (roster, venue) = formed.map_err(|why| within(why, "forming a group failed"))?;
        let group = Self { roster: Arc::new(roster), venue: Arc::new(venue) };
        member.inside(|mut inside| {
            inside.adopt(Arc::downgrade(&group.venue) as _);
            Ok(group)
        })
    }

    /// This member's place in it.
    #[inline]
    pub fn rank(&self) -> usize {
        self.venue.board.rank
    }

    /// The number of its members.
    #[inline]
    pub fn size(&self) -> usize {
        self.roster.seats.len()
    }

    /// The endpoint's number for a member.
    pub fn peer(&self, rank: usize) -> Result<usize> {
        self.seat(rank).map(|(peer, _)| peer)
    }

    /// The reverse, as for the peer of a [`Status`](nearwire::Status).
    pub fn rank_of(&self, peer: usize) -> Option<usize> {
        self.roster.ranks.get(&peer).copied()
    }

    /// The matching space in which a member receives. No other group has it on that endpoint.
    pub fn space(&self, rank: usize) -> Result<u32> {
        self.seat(rank).map(|(_, space)| space)
    }

    /// A message to a member, with tag 0.
    #[inline]
    pub fn to(&self, rank: usize) -> Result<To> {
        self.seat(rank).map(|(peer, space)| nearwire::to(peer).space(space))
    }

    /// A message from a member, with any tag.
    #[inline]
    pub fn from(&self, rank: usize) -> Result<Match> {
        self.seat(rank)
            .map(|(peer, _)| nearwire::from(peer).space(self.roster.seats[self.rank()].1))
    }

    /// A message from any member, with any tag.
    #[inline]
    pub fn from_any(&self) -> Match {
        nearwire::from_any().space(self.roster.seats[self.rank()].1)
    }

    /// Opens a channel on the calling thread's GPU. Every member must call it.
    pub fn channel<'a>(&self, endpoint: impl Into<Member<'a>>) -> Result<Channel> {
        self.channel_with(endpoint, &ChannelOptions::new())
    }

    /// The same, with options.
    pub fn channel_with<'a>(
        &self,
        endpoint: impl Into<Member<'a>>,
        options: &ChannelOptions,
    ) -> Result<Channel> {
        let member = &mut endpoint.into();
        member.check_endpoint()?;
        let (peer, contact) = (self.roster.seats[self.rank()].0, &self.venue.contacts[self.rank()]);
        let opened = match member.inside(|it| it.contact(peer)) {
            Ok(it) if it.endpoint == contact.endpoint => Channel::open(self, member, options),
            _ => Err(invalid("this group was formed on another endpoint")),
        };
        opened.map_err(|why| within(why, "opening a channel failed"))
    }

    /// Runs a collective, on buffers of any kind and layout.
    #[inline]
    pub fn run<'a>(&self, endpoint: impl Into<Member<'a>>, call: Collective<'_>) -> Result<()> {
        self.venue.run(&mut endpoint.into(), &call)
    }

    /// Runs [`Collective::barrier`].
    #[inline]
    pub fn barrier<'a>(&self, endpoint: impl Into<Member<'a>>) -> Result<()> {
        self.run(endpoint, Collective::barrier())
    }

    /// Runs [`Collective::broadcast`].
    #[inline]
    pub fn broadcast<'a, B: BufferMut + ?Sized>(
        &self,
        endpoint: impl Into<Member<'a>>,
        buffer: &mut B,
        root: usize,
    ) -> Result<()> {
        self.run(endpoint, Collective::broadcast(buffer, root))
    }

    /// Runs [`Collective::allreduce`], in place.
    #[inline]
    pub fn allreduce<'a, B: BufferMut + ?Sized>(
        &self,
        endpoint: impl Into<Member<'a>>,
        buffer: &mut B,
        how: impl Reduction<B>,
    ) -> Result<()> {
        self.run(endpoint, Collective::allreduce(buffer, how))
    }

    /// Starts the collective that `make` describes, on buffers that it owns meanwhile. It runs on a
    /// thread of the group's, before the group's later collectives, and after what is queued now on the
    /// streams that its buffers name.
    ///
    /// ```
    /// use nearwire_groups::{Collective, Groups, Op};
    ///
    /// let mut endpoint = nearwire::Endpoint::join()?;
    /// let group = endpoint.group()?;
    /// let sum = group.start(vec![1_u32; 1000], None, |it| Collective::allreduce(it, Op::Sum))?;
    /// sum.wait(&mut endpoint)?;
    /// assert_eq!(sum.take_buffers().unwrap()[999], group.size() as u32);
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn start<B: Send + 'static>(
        &self,
        buffers: B,
        timeout: Option<Duration>,
        make: impl for<'a> FnOnce(&'a mut B) -> Collective<'a>,
    ) -> Result<CollectiveRequest<B>> {
        CollectiveRequest::start(&self.venue, buffers, timeout, make)
    }

    /// Breaks the group for all its members, so that their collectives fail.
    pub fn abort(&self) {
        if self.venue.check().is_ok() {
            self.venue.give_up(error(ErrorKind::Cancelled, "the group was aborted", None));
        }
    }

    #[inline]
    fn seat(&self, rank: usize) -> Result<(usize, u32)> {
        self.roster.seats.get(rank).copied().ok_or_else(|| outside(rank, self.size()))
    }
}

pub(crate) fn check_rank(rank: usize, size: usize) -> Result<()> {
    (rank < size).then_some(()).ok_or_else(|| outside(rank, size))
}

#[cold]
fn outside(rank: usize, size: usize) -> Error {
    invalid(format!("there is no rank {rank} in a group of {size}"))
}
