//! A connected peer, and what the two sides allow.
#![allow(unsafe_code, reason = "views the peer's inbox")]

use nearwire_fallback::{HEAP_RUN_MIN, Limits, Rung, Rungs};
use nearwire_layout::End;
use nearwire_shm::claim::Entry;
use nearwire_shm::linux::heap;
use nearwire_shm::{Connection, Health, Layout, Mapped, Memory};

use crate::Error;
use crate::link::env::first_serial;
use crate::link::key::Key;
use crate::link::wire::MAX_INLINE;
use crate::settings::Settings;

/// The shortest message for which `kernel-copy` is tried when no setting says.
const KERNEL_COPY_FROM: u64 = 4 << 10;

// The abilities that endpoints exchange: the rungs, whether it may be pushed to, its GPU limit.
const PUSH: u64 = 1 << 8;
const GPU_LIMIT_SHIFT: u32 = 16;

pub fn abilities(settings: &Settings) -> u64 {
    let gpu_limit = settings.gpu_ipc_limit.min(u64::MAX >> GPU_LIMIT_SHIFT);
    let push = if settings.kernel_copy_push { PUSH } else { 0 };
    u64::from(settings.rungs.0) | push | gpu_limit << GPU_LIMIT_SHIFT
}

pub fn table_of(inbox: &Mapped) -> Mapped {
    let range = Layout::STANDARD.exposure_table();
    inbox.slice(range.start, range.len())
}

#[derive(Clone, Debug)]
pub(super) enum Standing {
    Open,
    /// It has died or closed, and the records that it left are being read.
    Draining,
    /// Nothing passes any more, for this reason. Copies may still be ending.
    Severed(Error),
}

/// Other parts only ever get a shared reference to it.
pub struct Peer {
    pub id: usize,
    pub lane: usize,
    pub(super) standing: Standing,
    pub(super) hung_up: bool,
    /// Whether it has been seen to be [`Health::Gone`].
    pub gone: bool,
    pub limits: Limits,
    pub same_process: bool,
    /// Mapped by `connection`, so no copy of either view may be used once the peer is dropped.
    pub inbox: Mapped,
    pub table: Mapped,
    pub connection: Connection,
}

impl Peer {
    pub(super) fn new(
        id: usize,
        connection: Connection,
        process: u128,
        settings: &Settings,
    ) -> Self {
        let theirs = connection.abilities;
        // SAFETY: the peer holds the connection, and is dropped only once the link's parts have
        // finished with its lane. A pin of its wide buffers keeps the inbox mapped by itself.
        let inbox = unsafe { connection.inbox() };
        Self {
            id,
            lane: connection.lane,
            standing: Standing::Open,
            hung_up: false,
            gone: false,
            limits: Limits {
                rungs: Rungs(settings.rungs.0 & theirs as u8),
                inline_max: (MAX_INLINE as u64).min(settings.eager_limit),
                kernel_push: settings.kernel_copy_push && theirs & PUSH != 0,
                kernel_copy_min: settings.kernel_copy_min.unwrap_or(KERNEL_COPY_FROM),
                gpu_ipc_max: settings.gpu_ipc_limit.min(theirs >> GPU_LIMIT_SHIFT),
                gpu_bounce_min: settings.gpu_bounce_min,
            },
            same_process: connection.process == process,
            inbox,
            table: table_of(&inbox),
            connection,
        }
    }

    pub fn is_severed(&self) -> bool {
        matches!(self.standing, Standing::Severed(_))
    }

    /// Whether a buffer of ours could go to it by `shared-heap`.
    pub fn has_heap_route(&self, (address, cursor): End, len: usize) -> bool {
        self.limits.rungs.has(Rung::SharedHeap)
            && heap::segment_of(address, cursor.span(len as u64)).is_some()
            && cursor.run_len() >= HEAP_RUN_MIN
    }

    /// The entry of one of its exposures.
    #[inline]
    pub fn entry(&self, key: &Key) -> Option<Entry<Mapped>> {
        Entry::new(&self.table, key.fixed.exposure, key.fixed.generation)
    }

    /// How far past this peer's first number the generation of a key is.
    pub(super) fn age_of(&self, key: &Key) -> u64 {
        key.fixed.generation.wrapping_sub(first_serial(self.connection.endpoint))
    }

    /// Whether its loss is about to be noticed, and to fail its transfers. A GPU mapping
    /// outlives its exporter, so the success of a copy says nothing of such a peer's bytes.
    pub fn is_lapsing(&self) -> bool {
        self.connection.line.health() != Health::Alive
    }

    /// Says that a receive has matched an offer. False if its sender withdrew it first.
    #[inline]
    pub fn accept(&self, key: &Key) -> bool {
        self.entry(key).is_some_and(|entry| entry.set_matched())
    }

    /// Whether an offer still stands.
    pub fn is_offered(&self, key: &Key) -> bool {
        self.entry(key).is_some_and(|entry| entry.readiness().is_some())
    }

    /// Undoes `accept`.
    pub fn unaccept(&self, key: &Key) {
        self.entry(key).inspect(|entry| _ = entry.unset_matched());
    }
}
