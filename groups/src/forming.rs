//! How endpoints become a group.
//!
//! The one with the lowest id is the *host*. It makes the group's memory, which starts with a guest
//! [`Book`], and invites the others by a message.
#![allow(unsafe_code, reason = "views a segment that it holds")]

use std::hash::BuildHasher;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use bytemuck::{Pod, Zeroable};
use nearwire::extension::{Contact, error, system_error};
use nearwire::{Error, ErrorKind, MAX_RANKS, Result};
use nearwire_shm::linux::lent::{Loan, Segment};
use nearwire_shm::{Mapped, Memory};
use rustc_hash::{FxBuildHasher, FxHashMap};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::book::Book;
use crate::collective::Venue;
use crate::{FIRST_GROUP_SPACE, Member, invalid};

#[derive(Debug)]
pub struct Roster {
    /// By rank: the endpoint's number for each member, and the space in which that receives.
    pub seats: Vec<(usize, u32)>,
    /// By peer number.
    pub ranks: FxHashMap<usize, usize>,
}

/// What a member signs.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    /// Stands for the order in which it has named the members.
    order: u64,
    space: u64,
    /// A bit for each processor that it may run on.
    processors: [u64; CpuSet::MAX_CPU / 64],
}

fn book_bytes(size: usize) -> usize {
    Book::<Mapped>::bytes(size)
}

fn book_of(segment: &Segment, size: usize) -> Book<Mapped> {
    // SAFETY: a book is used only beside its segment.
    Book::new(unsafe { segment.view() }.slice(Venue::book_start(size), book_bytes(size)), size)
}

/// Maps what another rank has lent. `None` if it no longer lends that.
pub fn borrow(
    member: &mut Member<'_>,
    from: &Contact,
    token: u64,
    len: usize,
) -> Result<Option<Segment>> {
    let fetch = || if let Poll::Ready(file) = from.fetch(token) { Some(file) } else { None };
    let failed = |why: io::Error| {
        let kind = if from.is_alive() { ErrorKind::System } else { ErrorKind::PeerLost };
        error(kind, format!("a rank gave no shared memory: {why}"), None)
    };
    match member.until(fetch)? {
        Err(why) if why.to_string() == Loan::MISSING => Ok(None),
        file => Segment::map(file.map_err(failed)?, len).map(Some).map_err(system_error),
    }
}

/// One member's attempt.
struct Attempt<'a, 'b> {
    member: &'a mut Member<'b>,
    peers: &'a [usize],
    contacts: &'a [Contact],
    rank: usize,
    /// The ranks, in the order of their ids.
    by_id: Vec<usize>,
    /// That of invitations, which stands for the set of members and their key.
    tag: u64,
    entry: Entry,
}

impl Attempt<'_, '_> {
    fn index(&self, rank: usize) -> usize {
        let id = |rank: usize| self.contacts[rank].endpoint;
        self.by_id.partition_point(|other| id(*other) < id(rank))
    }

    fn check_all_live(&self) -> Result<()> {
        self.contacts.iter().position(|it| !it.is_alive()).map_or(Ok(()), |rank| {
            let text = format!("rank {rank} of the group has exited or closed its endpoint");
            Err(error(ErrorKind::PeerLost, text, Some(rank)))
        })
    }

    fn late(why: &Error, late: &[usize]) -> Error {
        let text = format!("{} while it waited for the ranks {late:?} of the group", why.reason());
        error(why.kind(), text, late.first().copied())
    }

    /// Signs, and waits for the others. False if the host has given up.
    fn attend(&mut self, segment: &Segment) -> Result<bool> {
        let (size, index) = (self.peers.len(), self.index(self.rank));
        let book = book_of(segment, size);
        book.sign(index, bytemuck::bytes_of(&self.entry));
        let Self { member, contacts, .. } = self;
        let is_over =
            || (book.is_closed() || contacts.iter().any(|it| !it.is_alive())).then_some(());
        let waited = member.until(is_over);
        let late: Vec<_> = (0..size).filter(|rank| !book.has_signed(self.index(*rank))).collect();
        if book.leave(index) {
            return Ok(true);
        }
        self.check_all_live()?;
        waited.map(|()| false).map_err(|why| Self::late(&why, &late))
    }

    fn host(&mut self) -> Result<Segment> {
        let [len, reserved] = Venue::bytes(self.peers.len(), book_bytes(self.peers.len()));
        let (segment, loan) = Segment::sparse(len, reserved).map_err(system_error)?;
        let invite = |rank: &usize| {
            let to = nearwire::to(self.peers[*rank]).space(FIRST_GROUP_SPACE).tag(self.tag);
            self.member.start_send(to.data(loan.number()))
        };
        let mut sends: Vec<_> = self.by_id[1..].iter().map(invite).collect();
        let attended = self.attend(&segment);
        self.member.end_sends(&mut sends);
        attended?
            .then_some(segment)
            .ok_or_else(|| error(ErrorKind::System, "its memory is corrupt", None))
    }

    /// An invitation is kept until its group exists or is called off, so that it serves a retry too.
    fn visit(&mut self) -> Result<Segment> {
        let (host, [len, _]) =
            (self.by_id[0], Venue::bytes(self.peers.len(), book_bytes(self.peers.len())));
        let from = nearwire::from(self.peers[host]).space(FIRST_GROUP_SPACE).tag(self.tag);
        loop {
            let token = loop {
                match self.member.look(from) {
                    Ok(Some(invitation)) => break Loan::token_of(invitation.data()),
                    Ok(None) => self.check_all_live()?,
                    Err(why) => return self.check_all_live().and(Err(Self::late(&why, &[host]))),
                }
            };
            let segment = borrow(self.member, &self.contacts[host], token, len)?;
            let exists = segment.as_ref().map_or(Ok(false), |segment| self.attend(segment))?;
            self.member.discard(from);
            if let Some(segment) = segment.filter(|_| exists) {
                return Ok(segment);
            }
        }
    }
}

fn own_entry(contacts: &[Contact]) -> Result<Entry> {
    static FORMED: AtomicU64 = AtomicU64::new(0);
    // Relaxed: only the count matters.
    let space = u64::from(FIRST_GROUP_SPACE) + FORMED.fetch_add(1, Relaxed) + 1;
    if space > u32::MAX.into() {
        return Err(error(ErrorKind::Limit, "a process can form two billion groups at most", None));
    }
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let word = |at: usize| (0..64).map(|bit| u64::from(allowed.is_set(64 * at + bit)) << bit).sum();
    let ids: Vec<_> = contacts.iter().map(|contact| contact.endpoint).collect();
    Ok(Entry { order: FxBuildHasher.hash_one(ids), space, processors: std::array::from_fn(word) })
}

pub fn form(
    member: &mut Member<'_>,
    peers: &[usize],
    key: u64,
    may_use_kernels: bool,
) -> Result<(Roster, Venue)> {
    member.check_endpoint()?;
    if peers.len() > MAX_RANKS {
        return Err(error(
            ErrorKind::Limit,
            format!("a group has {MAX_RANKS} members at most"),
            None,
        ));
    }
    let (own, mut ranks) = (member.rank(), FxHashMap::default());
    if let Some((_, peer)) =
        peers.iter().enumerate().find(|(rank, peer)| ranks.insert(**peer, *rank).is_some())
    {
        return Err(invalid(format!("peer {peer} is named twice")));
    }
    let rank = *ranks.get(&own).ok_or_else(|| {
        invalid(format!("only its members form a group, and this endpoint, {own}, is not named"))
    })?;
    let (origin, contacts) = member.inside(|inside| {
        Ok((
            inside.origin()?,
            peers.iter().map(|peer| inside.contact(*peer)).collect::<Result<Vec<_>>>()?,
        ))
    })?;
    let mut by_id: Vec<_> = (0..peers.len()).collect();
    by_id.sort_unstable_by_key(|rank| contacts[*rank].endpoint);
    let tag = FxBuildHasher
        .hash_one((key, by_id.iter().map(|rank| contacts[*rank].endpoint).collect::<Vec<_>>()));
    let entry = own_entry(&contacts)?;
    let mut attempt = Attempt { member, peers, contacts: &contacts, rank, by_id, tag, entry };
    let segment = if attempt.by_id[0] == rank { attempt.host() } else { attempt.visit() }?;
    let book = book_of(&segment, peers.len());
    let mut entries = vec![Entry::zeroed(); peers.len()];
    for (rank, entry) in entries.iter_mut().enumerate() {
        book.read(attempt.index(rank), bytemuck::bytes_of_mut(entry));
    }
    if let Some(other) = entries.iter().position(|it| it.order != entry.order) {
        return Err(invalid(format!(
            "peer {} has named its members in another order",
            peers[other]
        )));
    }
    let cores =
        |at: usize| entries.iter().fold(0_u64, |any, it| any | it.processors[at]).count_ones();
    let is_crowded = (0..entry.processors.len()).map(cores).sum::<u32>() < peers.len() as u32;
    let seats = peers
        .iter()
        .zip(&entries)
        .map(|(peer, it)| (*peer, it.space as u32 | FIRST_GROUP_SPACE))
        .collect();
    let used = book_bytes(peers.len());
    Ok((
        Roster { seats, ranks },
        Venue::new((segment, used), rank, contacts, origin, is_crowded, may_use_kernels),
    ))
}
