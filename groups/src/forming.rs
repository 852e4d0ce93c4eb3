//! The messages by which endpoints become a group.

use std::hash::BuildHasher;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use nearwire::extension::{Contact, error, system_error};
use nearwire::{Error, ErrorKind, MAX_RANKS, Match, Result, Status, To};
use nearwire_shm::linux::lent::Segment;
use rustc_hash::{FxBuildHasher, FxHashMap};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::collective::Venue;
use crate::{FIRST_SPACE, Member, Patience, cause, invalid};

/// The tag of a member's word that it has given up.
const GAVE_UP: u64 = 1;

#[derive(Debug)]
pub struct Roster {
    pub rank: usize,
    pub seats: Vec<Seat>,
    /// By peer number.
    pub ranks: FxHashMap<usize, usize>,
}

#[derive(Debug)]
pub struct Seat {
    pub peer: usize,
    pub contact: Contact,
    /// Where that member receives, or zero until it has said. Forming uses the next space.
    pub space: u32,
}

/// Maps what another rank has lent.
pub fn borrow(member: &mut Member<'_>, from: &Contact, token: u64, len: usize) -> Result<Segment> {
    let fetch = || match from.fetch(token) {
        Poll::Ready(file) => Some(file),
        Poll::Pending => None,
    };
    let file = member.until(fetch)?.map_err(|why| {
        let kind = if from.is_alive() { ErrorKind::System } else { ErrorKind::PeerLost };
        error(kind, format!("a rank gave no shared memory: {why}"), None)
    })?;
    Segment::map(file, len).map_err(system_error)
}

/// A bit for each processor that this thread may run on.
fn processors() -> Vec<u8> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let byte = |at: usize| (0..8).map(|bit| u8::from(allowed.is_set(8 * at + bit)) << bit).sum();
    (0..CpuSet::MAX_CPU / 8).map(byte).collect()
}

/// Gives the members, and their shared memory unless the machine is a simulated one.
pub fn form(
    member: &mut Member<'_>,
    peers: &[usize],
    may_use_kernels: bool,
) -> Result<(Roster, Option<Venue>)> {
    let mut roster = Roster::new(member, peers)?;
    let (origin, [len, reserved]) =
        (member.inside(|it| it.origin()).ok(), Venue::bytes(peers.len()));
    let made = (roster.rank == 0 && origin.is_some()).then(|| Segment::sparse(len, reserved));
    let (own, loan) = match made {
        Some(Ok((segment, loan))) => (Some(Ok(segment)), Some(loan)),
        made => (made.and_then(|it| it.err()).map(|why| Err(system_error(why))), None),
    };
    let token = roster.greet(member, loan.as_ref().map_or(0, |loan| loan.token()));
    let token = token.inspect_err(|why| roster.give_up(member, why))?;
    let first = &roster.seats[0].contact;
    let segment =
        own.or_else(|| (token != 0).then(|| borrow(member, first, token, len))).transpose();
    // No member has the group unless all have heard all.
    let heard =
        roster.confirm(member, segment.as_ref().map(|_| processors()).map_err(Error::clone));
    let masks = heard.as_deref().unwrap_or_default();
    let cores =
        |at| masks.iter().fold(0_u8, |any, mask| any | mask.get(at).unwrap_or(&0)).count_ones();
    let is_crowded = (0..CpuSet::MAX_CPU / 8).map(cores).sum::<u32>() < peers.len() as u32;
    let venue = segment?.zip(origin).map(|(segment, origin)| {
        let contacts = roster.seats.iter().map(|seat| seat.contact.clone()).collect();
        Venue::new(segment, roster.rank, contacts, origin, is_crowded, may_use_kernels)
    });
    // The others may have heard all.
    heard.inspect_err(|why| venue.iter().for_each(|it| _ = it.give_up(why.clone())))?;
    Ok((roster, venue))
}

impl Seat {
    /// Takes its space from a hello, unless that is not one of a group.
    fn learn(&mut self, hello: Status) -> bool {
        self.space = if hello.data() > FIRST_SPACE { hello.data() & !1 } else { 0 };
        self.space != 0
    }

    fn in_forming(&self) -> To {
        nearwire::to(self.peer).space(self.space + 1)
    }
}

impl Roster {
    fn new(member: &mut Member<'_>, peers: &[usize]) -> Result<Self> {
        static FORMED: AtomicU64 = AtomicU64::new(0);
        if peers.len() > MAX_RANKS {
            return Err(error(
                ErrorKind::Limit,
                format!("a group has {MAX_RANKS} members at most"),
                None,
            ));
        }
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
        Ok(Self { rank, seats, ranks })
    }

    pub fn space(&self) -> u32 {
        self.seats[self.rank].space
    }

    fn others(&self) -> impl Iterator<Item = &Seat> {
        self.seats[..self.rank].iter().chain(&self.seats[self.rank + 1..])
    }

    /// Learns the others' spaces, and the first member's token. A hello is taken only once all have come, and one that has not
    /// been taken can be withdrawn, so an attempt that times out leaves nothing for the next. Once
    /// either of two attempts has taken the other's hello they fail together, or else the one that
    /// is left would pair up with the other's next.
    fn greet(&mut self, member: &mut Member<'_>, mut token: u64) -> Result<u64> {
        // A hello's first bytes stand for the members' order, and its tag for the set of them.
        let mut ids: Vec<_> = self.seats.iter().map(|seat| seat.contact.endpoint).collect();
        let order = FxBuildHasher.hash_one(&ids).to_ne_bytes();
        ids.sort_unstable();
        let tag = FxBuildHasher.hash_one(&ids);
        let start = |seat: &Seat| {
            let to = nearwire::to(seat.peer).space(FIRST_SPACE).tag(tag).synchronous();
            member.start_send([order, token.to_ne_bytes()].concat(), to.data(self.space()))
        };
        let mut sends: Vec<_> = self.others().map(start).collect();
        let from = |seat: &Seat| nearwire::from(seat.peer).space(FIRST_SPACE).tag(tag);
        let others: Vec<_> = (0..self.seats.len()).filter(|rank| *rank != self.rank).collect();
        let gave_up = nearwire::from_any().space(self.space() + 1).tag(GAVE_UP);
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
                let agrees = self.seats[rank].learn(hello) && said.starts_with(&order);
                if let Some(bytes) = said.last_chunk().filter(|_| rank == 0) {
                    token = u64::from_ne_bytes(*bytes);
                }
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
            None => Ok(token),
        }
    }

    /// Gives what all have said, or else the first one's refusal.
    fn confirm(&self, member: &mut Member<'_>, own: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let own = cause::wrap(own, self.rank);
        let start = |seat: &Seat| member.start_send(own.clone(), seat.in_forming());
        let mut sends: Vec<_> = self.others().map(start).collect();
        let from = |seat: &Seat| nearwire::from(seat.peer).space(self.space() + 1);
        let hear = |(rank, seat)| match rank == self.rank {
            true => cause::unwrap(&own),
            false => {
                let said = member.receive(from(seat));
                cause::unwrap(&said.map_err(|why| self.explain(member, why, rank, from))?.0)
            }
        };
        let heard = self.seats.iter().enumerate().map(hear).collect();
        member.end_sends(&mut sends, heard).inspect_err(|why| self.give_up(member, why))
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

    /// Fails the others' attempts.
    fn give_up(&self, member: &mut Member<'_>, why: &Error) {
        let said = cause::wrap(Err(why.clone()), self.rank);
        let start = |seat: &Seat| member.start_send(said.clone(), seat.in_forming().tag(GAVE_UP));
        let mut sends: Vec<_> = self.others().filter(|it| it.space != 0).map(start).collect();
        member.patience = Patience::new(Some(Duration::from_millis(100)));
        let _ = member.end_sends(&mut sends, Ok(()));
    }
}
