//! A connected peer: what the two sides allow, and what has been refused between them.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use nearwire_fallback::contest::Contests;
use nearwire_fallback::{Limits, Route, Routes, Rungs};
use nearwire_ipc::{Handle, Pin};
use nearwire_shm::claim::Entry;
use nearwire_shm::linux::heap::FarSegment;
use nearwire_shm::{Connection, Mapped};
use rustc_hash::FxHashSet;

use super::carrier::Carrier;
use super::core::{Core, table_of};
use super::key::Key;
use super::outbox::{MAX_INLINE, Queued};
use super::pace::KERNEL_COPY_FROM;
use crate::settings::Settings;
use crate::{Error, ErrorKind, Result};

/// A peer's number is its lane, and above that how many peers the lane had before. So the ranks
/// of a job are their lanes, and a number is never used for two peers.
pub(super) const LANE_BITS: u32 = 16;
/// Refused allocations that are remembered for one peer. Past this, all are tried afresh.
const MAX_REFUSED_ALLOCATIONS: usize = 1024;

// The abilities that endpoints exchange: the rungs, whether it may be pushed to, its GPU limit.
const PUSH: u64 = 1 << 8;
const GPU_LIMIT_SHIFT: u32 = 16;

#[inline(always)]
pub(crate) fn lane_of(peer: usize) -> usize {
    peer & ((1 << LANE_BITS) - 1)
}

pub(super) fn abilities(settings: &Settings) -> u64 {
    let gpu_limit = settings.gpu_ipc_limit.min(u64::MAX >> GPU_LIMIT_SHIFT);
    let push = if settings.kernel_copy_push { PUSH } else { 0 };
    u64::from(settings.rungs.0) | push | gpu_limit << GPU_LIMIT_SHIFT
}

#[derive(Clone, Debug)]
pub(super) enum Standing {
    Open,
    /// It has died or closed, and the records that it left are being read.
    Draining,
    /// Nothing passes any more, for this reason. Copies may still be ending.
    Severed(Error),
}

/// How widely a refusal holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    Message,
    /// An allocation of the side that does not copy.
    Allocation(u64),
    Pair,
}

pub(super) struct Peer {
    pub id: usize,
    pub standing: Standing,
    /// Whether it has been seen to be [`Health::Gone`](nearwire_shm::Health::Gone).
    pub gone: bool,
    pub hung_up: bool,
    pub limits: Limits,
    pub same_process: bool,
    pub table: Mapped,
    /// The pair's words in our inbox and in its.
    pub words: [Mapped; 2],
    pub backlog: VecDeque<Queued>,
    pub assembly: Vec<u8>,
    /// The segments of its shared heap that we have mapped.
    pub heap: Vec<(u8, FarSegment)>,
    /// By direction: toward us, and toward it.
    refused: [Routes; 2],
    refused_allocations: FxHashSet<(bool, Route, u64)>,
    pub contests: Contests,
    /// Whether a piped transfer with it has begun or moved since that was last asked.
    pub heard: bool,
    pub transfers: usize,
    /// Our device copies that touch its memory or serve its transfers.
    pub copies: usize,
    pub offers: usize,
    /// The last handle in our announcements to it, and in its announcements to us.
    pub announced: Option<Arc<Handle>>,
    pub last_handle: Option<Arc<Handle>>,
    /// The entry of its table that our last transfer used.
    pub last_entry: u32,
    /// Whether an import has waited for its descriptors since it last had no transfer.
    pub has_fetched: bool,
    /// The feeds to it that are under way, and the transfers that wait to be among them.
    pub feeds: usize,
    pub waiting_feeds: VecDeque<usize>,
    pub absences_seen: u64,
    /// Transfers from it, many at a time, that we have left to it since we last had the turn.
    pub streamed: u32,
    /// Our buffers that it has been told to read, by loan number.
    pub loans: VecDeque<(u64, Carrier)>,
    /// The wide and the bounce buffers that are being filled for it or are on loan to it.
    pub units: [usize; 2],
    /// The serial numbers of our puts that have not landed, and the first failure of one that
    /// had already completed here.
    pub unlanded: BTreeSet<u64>,
    pub put_error: Option<Error>,
    /// Our registration of its wide buffers, once tried. It must drop before `connection`.
    pub pin: Option<Option<Pin>>,
    pub connection: Connection,
}

impl Peer {
    pub fn new(id: usize, connection: Connection, words: [Mapped; 2], core: &Core) -> Self {
        let (settings, theirs) = (&core.settings, connection.abilities);
        Self {
            id,
            standing: Standing::Open,
            gone: false,
            hung_up: false,
            limits: Limits {
                rungs: Rungs(settings.rungs.0 & theirs as u8),
                inline_max: (MAX_INLINE as u64).min(settings.eager_limit),
                kernel_push: settings.kernel_copy_push && theirs & PUSH != 0,
                kernel_copy_min: settings.kernel_copy_min.unwrap_or(KERNEL_COPY_FROM),
                gpu_ipc_max: settings.gpu_ipc_limit.min(theirs >> GPU_LIMIT_SHIFT),
                gpu_bounce_min: settings.gpu_bounce_min,
            },
            same_process: connection.process == core.process,
            table: table_of(&connection.inbox),
            words,
            backlog: VecDeque::new(),
            assembly: Vec::new(),
            heap: Vec::new(),
            refused: Default::default(),
            refused_allocations: FxHashSet::default(),
            contests: Contests::default(),
            heard: false,
            transfers: 0,
            copies: 0,
            offers: 0,
            announced: None,
            last_handle: None,
            last_entry: 0,
            has_fetched: false,
            feeds: 0,
            waiting_feeds: VecDeque::new(),
            absences_seen: 0,
            streamed: 0,
            loans: VecDeque::new(),
            units: [0; 2],
            unlanded: BTreeSet::new(),
            put_error: None,
            pin: None,
            connection,
        }
    }

    pub fn is_severed(&self) -> bool {
        matches!(self.standing, Standing::Severed(_))
    }

    /// The entry of one of its exposures.
    #[inline]
    pub fn entry(&self, key: &Key) -> Option<Entry<Mapped>> {
        Entry::new(&self.table, key.fixed.exposure, key.fixed.generation)
    }

    pub fn remember(&mut self, outbound: bool, route: Option<Route>, scope: Scope) {
        match (scope, route) {
            (Scope::Pair, _) => self.refused[usize::from(outbound)].add(route),
            (Scope::Allocation(id), Some(route)) => {
                if self.refused_allocations.len() == MAX_REFUSED_ALLOCATIONS {
                    self.refused_allocations.clear();
                }
                self.refused_allocations.insert((outbound, route, id));
            }
            _ => {}
        }
    }

    /// What has been refused for a transfer between these two allocations.
    #[inline]
    pub fn refused(&self, outbound: bool, source: u64, target: u64) -> Routes {
        let mut routes = self.refused[usize::from(outbound)];
        if !self.refused_allocations.is_empty() {
            for (route, opened) in [(Route::GpuPull, source), (Route::GpuPush, target)] {
                let known = self.refused_allocations.contains(&(outbound, route, opened));
                routes.add(known.then_some(route));
            }
        }
        routes
    }
}

impl Core {
    /// The peer on a lane that a record, a transfer or a copy refers to, which keeps it there.
    #[inline(always)]
    pub(super) fn peer(&self, lane: usize) -> &Peer {
        self.peers[lane].as_deref().expect("a peer stays until nothing refers to it")
    }

    #[inline(always)]
    pub(super) fn peer_mut(&mut self, lane: usize) -> &mut Peer {
        self.peers[lane].as_deref_mut().expect("a peer stays until nothing refers to it")
    }

    /// The number of the peer that a record came from.
    #[inline(always)]
    pub fn sender(&self, lane: usize) -> usize {
        self.peer(lane).id
    }

    /// The lane of a peer whose records may still come.
    #[inline]
    pub fn reach(&self, id: usize) -> Result<usize> {
        match self.peers.get(lane_of(id)) {
            Some(Some(peer)) if peer.id == id && !peer.is_severed() => Ok(lane_of(id)),
            _ => Err(self.why_unreachable(id)),
        }
    }

    #[cold]
    fn why_unreachable(&self, id: usize) -> Error {
        let lane = lane_of(id);
        let known = self.peers.get(lane).and_then(Option::as_ref).filter(|peer| peer.id == id);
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

    /// The peers whose records may still come, this endpoint included.
    pub fn connected(&self) -> impl Iterator<Item = usize> {
        self.peers.iter().flatten().filter(|peer| !peer.is_severed()).map(|peer| peer.id)
    }
}
