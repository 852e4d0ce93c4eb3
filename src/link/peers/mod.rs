//! Who is connected, and who is on the way in or out.
//!
//! A peer that has died is first *drained*: the records that it had published are passed up. It
//! is then *severed*: its operations fail, except that a buffer under its claim waits until it is
//! gone for good. Only then are its lane and the buffers that it was lent used again.

mod dials;
mod peer;

use std::ops::Index;

use nearwire_shm::{Connection, Health};
use rustc_hash::FxHashMap;

pub use self::dials::Dials;
use self::peer::Standing;
pub use self::peer::{Peer, abilities, table_of};
use super::key::Key;
use crate::settings::Settings;
use crate::{Error, ErrorKind, Result};

/// A peer's number is its lane, and above that how many peers the lane had before. So the ranks
/// of a job are their lanes, and a number is never used for two peers.
const LANE_BITS: u32 = 16;

#[inline(always)]
pub fn lane_of(peer: usize) -> usize {
    peer & ((1 << LANE_BITS) - 1)
}

pub struct Peers {
    /// By lane.
    table: Vec<Option<Box<Peer>>>,
    /// By lane: how many peers it has had.
    tenants: Vec<usize>,
    /// Why each lost rank of the job was lost.
    lost_ranks: FxHashMap<usize, Error>,
    /// The lanes of those that are drained or severed.
    leaving: Vec<usize>,
    /// The ranks in the job.
    size: usize,
    process: u128,
}

impl Index<usize> for Peers {
    type Output = Peer;

    /// The peer on a lane that a record, a transfer or a copy refers to, which keeps it there.
    #[inline(always)]
    fn index(&self, lane: usize) -> &Peer {
        self.table[lane].as_deref().expect("a peer stays until nothing refers to it")
    }
}

impl Peers {
    pub fn new(size: usize, process: u128) -> Self {
        let (table, tenants, lost_ranks, leaving) = Default::default();
        Self { table, tenants, lost_ranks, leaving, size, process }
    }

    /// The lanes that have been in use.
    pub fn lanes(&self) -> usize {
        self.table.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Peer> {
        self.table.iter().flatten().map(|peer| &**peer)
    }

    /// The peers whose records may still come, this endpoint included.
    pub fn connected(&self) -> impl Iterator<Item = usize> {
        self.iter().filter(|peer| !peer.is_severed()).map(|peer| peer.id)
    }

    /// The number of the peer with this endpoint id, unless it is leaving.
    pub fn find(&self, endpoint: u128) -> Option<usize> {
        let mut open = self.iter().filter(|peer| matches!(peer.standing, Standing::Open));
        open.find(|peer| peer.connection.endpoint == endpoint).map(|peer| peer.id)
    }

    /// The lane of a peer whose records may still come.
    #[inline]
    pub fn reach(&self, id: usize) -> Result<usize> {
        match self.table.get(lane_of(id)) {
            Some(Some(peer)) if peer.id == id && !peer.is_severed() => Ok(lane_of(id)),
            _ => Err(self.why_unreachable(id)),
        }
    }

    #[cold]
    fn why_unreachable(&self, id: usize) -> Error {
        let lane = lane_of(id);
        let known = self.table.get(lane).and_then(Option::as_ref).filter(|peer| peer.id == id);
        if let Some(Standing::Severed(why)) = known.map(|peer| &peer.standing) {
            return why.clone();
        }
        if let Some(why) = self.lost_ranks.get(&id) {
            return why.clone();
        }
        if self.tenants.get(lane).is_some_and(|tenants| id >> LANE_BITS < *tenants) {
            return Error::new(ErrorKind::PeerLost, "the peer is no longer connected")
                .with_peer(id);
        }
        Error::invalid(match self.size {
            1 => format!(
                "there is no rank {id}: this endpoint is in a job of one or in none, and has not \
                 connected to such a peer"
            ),
            size => format!("rank {id} is out of range: this job has ranks 0 to {}", size - 1),
        })
    }

    /// Whether some other link made a key. Each counts generations up from a random number, so the
    /// maker is the one that began nearest below. The gate has the last word.
    pub fn disowns(&self, lane: usize, key: &Key) -> bool {
        let age = self[lane].age_of(key);
        age >= 1 << 16
            && !self[lane].is_offered(key)
            && (age >= 1 << 44 || self.iter().any(|other| other.age_of(key) < age))
    }

    /// Returns the new peer's number.
    pub fn attach(&mut self, connection: Connection, settings: &Settings) -> usize {
        let lane = connection.lane;
        if self.table.len() <= lane {
            self.table.resize_with(lane + 1, || None);
            self.tenants.resize(lane + 1, 0);
        }
        let id = lane | self.tenants[lane] << LANE_BITS;
        self.tenants[lane] += 1;
        self.table[lane] = Some(Box::new(Peer::new(id, connection, self.process, settings)));
        id
    }

    #[inline(always)]
    pub fn leaving(&self) -> &[usize] {
        &self.leaving
    }

    /// Begins to drain those that have died or closed, and returns their lanes.
    pub fn check_health(&mut self) -> &[usize] {
        let before = self.leaving.len();
        for peer in self.table.iter_mut().flatten() {
            if matches!(peer.standing, Standing::Open) && peer.is_lapsing() {
                peer.standing = Standing::Draining;
                self.leaving.push(peer.lane);
            }
        }
        &self.leaving[before..]
    }

    /// Returns the error that its operations fail with, unless it was severed already.
    pub fn sever(&mut self, lane: usize, why: String) -> Option<Error> {
        let peer = self.table[lane].as_mut().filter(|peer| !peer.is_severed())?;
        let why = Error::new(ErrorKind::PeerLost, why).with_peer(peer.id);
        if let Standing::Open =
            std::mem::replace(&mut peer.standing, Standing::Severed(why.clone()))
        {
            self.leaving.push(lane);
        }
        if lane < self.size {
            self.lost_ranks.insert(peer.id, why.clone());
        }
        Some(why)
    }

    /// Tells a severed peer that we touch nothing of its any more. False if it has been told.
    pub fn hang_up(&mut self, lane: usize) -> bool {
        let Some(peer) = self.table[lane].as_mut().filter(|peer| !peer.hung_up) else {
            return false;
        };
        peer.hung_up = true;
        peer.connection.line.hang_up();
        true
    }

    /// Whether a peer that we have hung up on is now seen, for the first time, to be gone for good.
    pub fn check_gone(&mut self, lane: usize) -> bool {
        let Some(peer) = self.table[lane].as_mut().filter(|it| it.hung_up && !it.gone) else {
            return false;
        };
        peer.gone = peer.connection.line.health() == Health::Gone;
        peer.gone
    }

    pub fn remove(&mut self, lane: usize) {
        self.leaving.retain(|other| *other != lane);
        self.table[lane] = None;
    }
}
