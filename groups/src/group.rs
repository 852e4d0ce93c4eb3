//! Forming a group, and the rounds in which its members tell each other things.

use std::hash::BuildHasher;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nearwire::extension::{Contact, error, within};
use nearwire::{Error, ErrorKind, Match, Result, Status, To};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::{Channel, ChannelOptions, Member, Patience, cause, invalid};

/// Groups take the matching spaces from this one up, so a program that has any keeps below it.
pub const FIRST_SPACE: u32 = 1 << 31;

/// The first byte of a round's message. The last is also its tag.
const VALUE: u8 = 0;
const REFUSAL: u8 = 1;
const GAVE_UP: u8 = 2;

/// An ordered set of endpoints, whose messages no receive outside it can match.
///
/// It only makes envelopes, so all of an endpoint's ways to send and receive work with it. Its
/// members make the calls that involve them all in the same order. A clone is the same group.
#[derive(Clone, Debug)]
pub struct Group(Arc<Roster>);

#[derive(Debug)]
struct Roster {
    rank: usize,
    seats: Vec<Seat>,
    /// By peer number.
    ranks: FxHashMap<usize, usize>,
    /// Once a member has left a round early, its next would meet the others' present one.
    broken: OnceLock<Error>,
}

#[derive(Debug)]
struct Seat {
    peer: usize,
    contact: Contact,
    /// Where that member receives, or zero until it has said. Rounds use the next space.
    space: u32,
}

impl Group {
    pub(crate) fn form(member: &mut Member<'_>, peers: &[usize]) -> Result<Self> {
        let failed = |why| within(why, "forming a group failed");
        let mut roster = Roster::new(member, peers).map_err(failed)?;
        // No member has the group unless all have heard all.
        let greeted = roster.greet(member).inspect_err(|why| roster.give_up(member, why));
        let group = Self(Arc::new(roster));
        greeted.and_then(|()| group.round(member, Ok(Vec::new()))?).map_err(failed)?;
        Ok(group)
    }

    /// This member's place in it.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of its members.
    pub fn size(&self) -> usize {
        self.0.seats.len()
    }

    /// The endpoint's number for a member.
    pub fn peer(&self, rank: usize) -> Result<usize> {
        self.seat(rank).map(|seat| seat.peer)
    }

    /// The reverse, as for the peer of a [`Status`](nearwire::Status).
    pub fn rank_of(&self, peer: usize) -> Option<usize> {
        self.0.ranks.get(&peer).copied()
    }

    /// The matching space in which a member receives. No other group has it on that endpoint.
    pub fn space(&self, rank: usize) -> Result<u32> {
        self.seat(rank).map(|seat| seat.space)
    }

    /// A message to a member, with tag 0.
    #[inline]
    pub fn to(&self, rank: usize) -> Result<To> {
        self.seat(rank).map(|seat| nearwire::to(seat.peer).space(seat.space))
    }

    /// A message from a member, with any tag.
    #[inline]
    pub fn from(&self, rank: usize) -> Result<Match> {
        self.seat(rank).map(|seat| nearwire::from(seat.peer).space(self.0.space()))
    }

    /// A message from any member, with any tag.
    #[inline]
    pub fn from_any(&self) -> Match {
        nearwire::from_any().space(self.0.space())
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
        Channel::open(self, &mut endpoint.into(), options)
            .map_err(|why| within(why, "opening a channel failed"))
    }

    #[inline]
    fn seat(&self, rank: usize) -> Result<&Seat> {
        let outside = || invalid(format!("there is no rank {rank} in a group of {}", self.size()));
        self.0.seats.get(rank).ok_or_else(outside)
    }

    /// By rank.
    pub(crate) fn contacts(&self) -> impl Iterator<Item = &Contact> {
        self.0.seats.iter().map(|seat| &seat.contact)
    }

    /// Gives each member what all have said, or else the first one's refusal. The outer error breaks
    /// the group.
    pub(crate) fn round(
        &self,
        member: &mut Member<'_>,
        own: Result<Vec<u8>>,
    ) -> Result<Result<Vec<Vec<u8>>>> {
        let roster = &*self.0;
        if let Some(why) = roster.broken.get() {
            return Err(within(why.clone(), "the group is broken, so form a new one"));
        }
        let rank = member.rank();
        let endpoint = member.inside(|it| it.contact(rank))?.endpoint;
        if endpoint != roster.seats[roster.rank].contact.endpoint {
            return Err(invalid("this group was formed on another endpoint"));
        }
        let own = match own {
            Ok(value) => [&[VALUE], &value[..]].concat(),
            Err(why) => roster.telling(REFUSAL, &why),
        };
        let start = |seat: &Seat| member.start_send(own.clone(), seat.in_round());
        let mut sends: Vec<_> = roster.others().map(start).collect();
        let from = |seat: &Seat| nearwire::from(seat.peer).space(roster.space() + 1);
        let hear = |rank: usize| {
            if rank == roster.rank {
                return Ok(own.clone());
            }
            let said = member.receive(from(&roster.seats[rank])).map(|it| it.0);
            match said.map_err(|why| roster.explain(member, why, rank, from))? {
                said if said.first() == Some(&GAVE_UP) => Err(cause::decode(&said[1..])),
                said => Ok(said),
            }
        };
        let heard = (0..self.size()).map(hear).collect::<Result<Vec<_>>>();
        let heard = member.end_sends(&mut sends, heard);
        let heard = heard.inspect_err(|why| roster.give_up(member, why))?;
        let value = |said: Vec<u8>| match said.split_first() {
            Some((&VALUE, value)) => Ok(value.to_vec()),
            _ => Err(cause::decode(said.get(1..).unwrap_or_default())),
        };
        Ok(heard.into_iter().map(value).collect())
    }
}

impl Seat {
    /// Takes its space from a hello, unless that is not one of a group.
    fn learn(&mut self, hello: Status) -> bool {
        self.space = if hello.data() > FIRST_SPACE { hello.data() & !1 } else { 0 };
        self.space != 0
    }

    fn in_round(&self) -> To {
        nearwire::to(self.peer).space(self.space + 1)
    }
}

impl Roster {
    fn new(member: &mut Member<'_>, peers: &[usize]) -> Result<Self> {
        static FORMED: AtomicU64 = AtomicU64::new(0);
        let (own, mut ranks) = (member.rank(), FxHashMap::default());
        for (rank, &peer) in peers.iter().enumerate() {
            if ranks.insert(peer, rank).is_some() {
                return Err(invalid(format!("peer {peer} is named twice")));
            }
        }
        let rank = *ranks.get(&own).ok_or_else(|| {
            invalid(format!(
                "only its members form a group, and this endpoint, {own}, is not named"
            ))
        })?;
        let mut seats: Vec<_> = member.inside(|inside| {
            let seat = |&peer| Ok(Seat { peer, contact: inside.contact(peer)?, space: 0 });
            peers.iter().map(seat).collect()
        })?;
        // Relaxed: only the count matters.
        let space = u64::from(FIRST_SPACE) + 2 * (FORMED.fetch_add(1, Relaxed) + 1);
        seats[rank].space = space.try_into().map_err(|_| {
            error(ErrorKind::Limit, "a process can form a billion groups at most", None)
        })?;
        Ok(Self { rank, seats, ranks, broken: OnceLock::new() })
    }

    fn space(&self) -> u32 {
        self.seats[self.rank].space
    }

    fn others(&self) -> impl Iterator<Item = &Seat> {
        self.seats[..self.rank].iter().chain(&self.seats[self.rank + 1..])
    }

    /// Learns the others' spaces. A hello is taken only once all have come, and one that has not
    /// been taken can be withdrawn, so an attempt that times out leaves nothing for the next. Once
    /// either of two attempts has taken the other's hello they fail together, or else the one that
    /// is left would pair up with the other's next.
    fn greet(&mut self, member: &mut Member<'_>) -> Result<()> {
        // A hello's bytes stand for the members' order, and its tag for the set of them.
        let mut ids: Vec<_> = self.seats.iter().map(|seat| seat.contact.endpoint).collect();
        let order = FxBuildHasher.hash_one(&ids).to_ne_bytes();
        ids.sort_unstable();
        let tag = FxBuildHasher.hash_one(&ids);
        let start = |seat: &Seat| {
            let to = nearwire::to(seat.peer).space(FIRST_SPACE).tag(tag).synchronous();
            member.start_send(order.to_vec(), to.data(self.space()))
        };
        let mut sends: Vec<_> = self.others().map(start).collect();
        let from = |seat: &Seat| nearwire::from(seat.peer).space(FIRST_SPACE).tag(tag);
        let others: Vec<_> = (0..self.seats.len()).filter(|rank| *rank != self.rank).collect();
        let gave_up = nearwire::from_any().space(self.space() + 1).tag(GAVE_UP.into());
        member.alarm = Some(gave_up);
        let mut hear = || {
            for &rank in &others {
                let come = member.await_message(from(&self.seats[rank]));
                come.map_err(|why| self.explain(member, why, 0, from))?;
            }
            let mut differs = None;
            for &rank in &others {
                let said = member.receive(from(&self.seats[rank]));
                let (said, hello) = said.map_err(|why| self.explain(member, why, rank, from))?;
                let agrees = self.seats[rank].learn(hello) && said == order;
                differs = differs.or((!agrees).then_some(rank));
            }
            Ok(differs)
        };
        let heard = hear();
        let heard = member.end_sends(&mut sends, heard);
        member.alarm = None;
        let heard = match member.has_come(gave_up) {
            true => member
                .receive(gave_up)
                .and_then(|(said, _)| Err(cause::decode(said.get(1..).unwrap_or_default()))),
            false => heard,
        };
        if heard.is_err() {
            // The attempt that has taken our hello must be told, and its own may be still here.
            for (_, &rank) in
                sends.iter().zip(&others).filter(|it| matches!(it.0.result(), Some(Ok(_))))
            {
                let seat = &mut self.seats[rank];
                if seat.space == 0
                    && let Some(hello) = member.look(from(seat))
                {
                    seat.learn(hello);
                }
            }
        }
        match heard?.map(|rank| self.seats[rank].peer) {
            Some(peer) => {
                Err(invalid(format!("peer {peer} has named its members in another order")))
            }
            None => Ok(()),
        }
    }

    /// Says whom a wait was for, of the ranks from `first` on.
    fn explain(
        &self,
        member: &mut Member<'_>,
        why: Error,
        first: usize,
        from: impl Fn(&Seat) -> Match,
    ) -> Error {
        if let Some(rank) = why.peer().filter(|_| why.kind() == ErrorKind::PeerLost) {
            let rank = self.ranks.get(&rank).copied().unwrap_or(rank);
            let text = format!("rank {rank} of the group is lost: {}", why.reason());
            return error(ErrorKind::PeerLost, text, Some(rank));
        }
        let is_late =
            |rank: &usize| *rank != self.rank && !member.has_come(from(&self.seats[*rank]));
        let late: Vec<_> = (first..self.seats.len()).filter(is_late).collect();
        let text = format!("{} while it waited for the ranks {late:?} of the group", why.reason());
        error(why.kind(), text, late.first().copied())
    }

    fn telling(&self, kind: u8, why: &Error) -> Vec<u8> {
        let why = within(why.clone(), format_args!("on rank {}", self.rank));
        [vec![kind], cause::encode(&why, Some(self.rank))].concat()
    }

    /// Breaks the group, and fails the others' present or next round.
    fn give_up(&self, member: &mut Member<'_>, why: &Error) {
        let _ = self.broken.set(why.clone());
        let start = |seat: &Seat| {
            member.start_send(self.telling(GAVE_UP, why), seat.in_round().tag(GAVE_UP.into()))
        };
        let mut sends: Vec<_> = self.others().filter(|it| it.space != 0).map(start).collect();
        member.patience = Patience::new(Some(Duration::from_millis(100)));
        let _ = member.end_sends(&mut sends, Ok(()));
    }
}
