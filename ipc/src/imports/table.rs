//! The bookkeeping of imports. Nothing here opens or closes anything.

use std::sync::{Arc, Weak};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::ImportOptions;
use super::lease::{Lease, Leases};
use super::mapping::{Mapping, Opened, Unfinished};
use crate::backend::Life;
use crate::driver::Span;
use crate::{Handle, Place};

/// Names a mapping by identity, never by address: addresses come back with other contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub exporter: u128,
    /// An allocation's id, or a pool's token.
    pub id: u64,
    /// Tells VMM ranges with the same first piece apart. Zero for a pool.
    pub len: u64,
    pub place: Place,
}

impl Key {
    pub fn of(exporter: u128, handle: &Handle, place: Place) -> Key {
        Key { exporter, id: handle.allocation, len: handle.extent.len, place }
    }
}

#[derive(Debug)]
struct Slot {
    mapping: Arc<Mapping>,
    used: u64,
    /// For a pool, the length and last use of each allocation seen, by the exporter's address. The
    /// pool keeps their memory mapped after the pointers are closed.
    members: FxHashMap<u64, (u64, u64)>,
    bytes: u64,
    /// `None` until the table first ages with it.
    lease: Option<Lease>,
}

#[derive(Debug, Default)]
pub(super) struct Table {
    cached: FxHashMap<Key, Slot>,
    cached_bytes: u64,
    clock: u64,
    uncached: FxHashMap<Key, Weak<Mapping>>,
    /// With whether it was only evicted, and so may serve again.
    retired: Vec<(Arc<Mapping>, bool)>,
    leases: Leases,
    unfinished: Vec<(Key, Unfinished)>,
}

impl Table {
    /// Finds a cached mapping.
    #[inline]
    pub fn hit(&mut self, key: &Key, handle: &Handle) -> Option<Arc<Mapping>> {
        let slot = self.cached.get_mut(key).filter(|slot| slot.mapping.serves(handle))?;
        self.clock += 1;
        slot.used = self.clock;
        Some(slot.mapping.clone())
    }

    /// Finds a cached mapping, or takes an evicted one back.
    pub fn find(
        &mut self,
        key: &Key,
        handle: &Handle,
        options: &ImportOptions,
    ) -> Option<Arc<Mapping>> {
        if let found @ Some(_) = self.hit(key, handle) {
            return found;
        }
        self.retire(key, false);
        let at = self.retired.iter().position(|(mapping, evicted)| {
            *evicted && mapping.key == *key && mapping.serves(handle)
        })?;
        let (mapping, _) = self.retired.swap_remove(at);
        self.insert(&mapping, options);
        Some(mapping)
    }

    /// Finds a mapping that only its users hold. The caller must hold the `opening` lock.
    pub fn find_uncached(&self, key: &Key) -> Option<Arc<Mapping>> {
        self.uncached.get(key)?.upgrade()
    }

    pub fn insert(&mut self, mapping: &Arc<Mapping>, options: &ImportOptions) {
        if !mapping.cached {
            if self.uncached.len() == self.uncached.capacity() {
                self.uncached.retain(|_, mapping| mapping.strong_count() > 0);
            }
            self.uncached.insert(mapping.key, Arc::downgrade(mapping));
            return;
        }
        self.retire(&mapping.key, false);
        self.clock += 1;
        let (members, bytes) = (FxHashMap::default(), mapping.span.len);
        self.cached_bytes += bytes;
        let slot = Slot { mapping: mapping.clone(), used: self.clock, members, bytes, lease: None };
        self.cached.insert(mapping.key, slot);
        self.evict(options);
    }

    /// Charges a pool for one of its allocations, which the driver has confirmed to be `len` long.
    pub fn add_member(&mut self, pool: &Key, handle: &Handle, len: u64, options: &ImportOptions) {
        if let Some(slot) = self.cached.get_mut(pool) {
            let before = slot.members.insert(handle.extent.start, (len, self.clock));
            let before = before.map_or(0, |(len, _)| len);
            slot.bytes = slot.bytes - before + len;
            self.cached_bytes = self.cached_bytes - before + len;
            self.evict(options);
        }
    }

    /// Whether `len` more bytes can be opened without anything having to close.
    pub fn has_room(&self, len: u64, options: &ImportOptions) -> bool {
        let retired = self.retired.iter().map(|(mapping, _)| mapping.span.len).sum::<u64>();
        options.cache
            && self.cached.len() + self.retired.len() < options.max_entries
            && (self.cached_bytes + retired).saturating_add(len) <= options.max_bytes
    }

    /// A number that grows with each use of a cached mapping.
    pub fn clock(&self) -> u64 {
        self.clock
    }

    /// Retires the mappings whose lease has run out.
    pub fn expire(&mut self, now: Duration) {
        let mut expired = Vec::new();
        for (key, slot) in &mut self.cached {
            // Only closing a pool lets go of its allocations, so the least used one counts.
            let used = slot.members.values().map(|(_, used)| *used).min().unwrap_or(slot.used);
            let is_pool = matches!(slot.mapping.opened, Opened::Pool(_));
            let in_use = !is_pool && Arc::strong_count(&slot.mapping) > 1;
            let lease = slot.lease.get_or_insert_with(|| self.leases.grant(key, now));
            if lease.has_run_out([used, slot.used], in_use, now) {
                self.leases.note_end(*key, lease);
                expired.push(*key);
            }
        }
        expired.iter().for_each(|key| self.retire(key, true));
    }

    fn evict(&mut self, options: &ImportOptions) {
        while self.cached.len() > options.max_entries || self.cached_bytes > options.max_bytes {
            let rank = |slot: &Slot| (Arc::strong_count(&slot.mapping) > 1, slot.used);
            let oldest = self.cached.iter().min_by_key(|(_, slot)| rank(slot));
            let Some((&key, _)) = oldest else { break };
            self.retire(&key, true);
        }
    }

    pub fn retire(&mut self, key: &Key, evicted: bool) {
        if let Some(slot) = self.cached.remove(key) {
            self.cached_bytes -= slot.bytes;
            // A pool that came back would still hold the members that are forgotten here.
            let is_pool = matches!(slot.mapping.opened, Opened::Pool(_));
            self.retired.push((slot.mapping, evicted && !is_pool));
        }
    }

    pub fn retire_where(&mut self, stale: impl Fn(&Mapping) -> bool) {
        for (_, slot) in self.cached.extract_if(|_, slot| stale(&slot.mapping)) {
            self.cached_bytes -= slot.bytes;
            self.retired.push((slot.mapping, false));
        }
        for (mapping, evicted) in &mut self.retired {
            *evicted &= !stale(mapping);
        }
    }

    /// Retires what a handle replaces, and says whether any of that is still open.
    pub fn make_way(&mut self, exporter: u128, handle: &Handle) -> bool {
        let replaced = |mapping: &Mapping| mapping.is_replaced_by(exporter, handle);
        self.retire_where(replaced);
        self.retired.iter().any(|(mapping, _)| replaced(mapping))
    }

    /// Retires what is open of the allocation at an exporter's address. Returns whether any was.
    pub fn release(&mut self, exporter: u128, address: u64) -> bool {
        let has_member = |slot: &Slot| {
            let mut members = slot.members.iter();
            members.any(|(&start, &(len, _))| Span { start, len }.holds(address, 1))
        };
        let pools =
            self.cached.iter().filter(|(key, it)| key.exporter == exporter && has_member(it));
        let pools: Vec<_> = pools.map(|(key, _)| *key).collect();
        self.retire_where(|mapping| {
            pools.contains(&mapping.key)
                || mapping.key.exporter == exporter && mapping.reservation.holds(address, 1)
        });
        self.has_retired()
    }

    pub fn needs_upkeep(&self, may_close: bool) -> bool {
        may_close && !(self.cached.is_empty() && self.retired.is_empty())
            || self.unfinished.iter().any(|(_, range)| range.abandoned.is_some())
    }

    pub fn has_retired(&self) -> bool {
        !self.retired.is_empty()
    }

    /// The contexts in which retired mappings could be closed.
    pub fn unused_lives(&self) -> Vec<Life> {
        let mut lives = Vec::new();
        for (mapping, _) in &self.retired {
            if Arc::strong_count(mapping) == 1 && !lives.contains(&mapping.life) {
                lives.push(mapping.life.clone());
            }
        }
        lives
    }

    /// Hands over the last references to the unused retired mappings that `wanted` picks.
    pub fn take_unused(&mut self, wanted: impl Fn(&Mapping) -> bool) -> Vec<Arc<Mapping>> {
        let unused = self
            .retired
            .extract_if(.., |(mapping, _)| Arc::strong_count(mapping) == 1 && wanted(mapping));
        unused.map(|(mapping, _)| mapping).collect()
    }

    pub fn abandon(&mut self, exporter: u128) {
        for (_, range) in self.unfinished.iter_mut().filter(|(key, _)| key.exporter == exporter) {
            range.abandoned.get_or_insert(0);
        }
    }

    /// Hands over the half-opened ranges that were abandoned before the last call, or all.
    pub fn take_abandoned(&mut self, all: bool) -> Vec<(Key, Unfinished)> {
        let is_due = |(_, range): &mut (Key, Unfinished)| {
            range.abandoned = range.abandoned.map(|age| age + 1);
            all || range.abandoned > Some(1)
        };
        self.unfinished.extract_if(.., is_due).collect()
    }

    pub fn take_unfinished(&mut self, key: &Key) -> Option<Unfinished> {
        let at = self.unfinished.iter().position(|(other, _)| other == key)?;
        Some(self.unfinished.swap_remove(at).1)
    }

    pub fn keep_unfinished(&mut self, key: Key, mut range: Unfinished) {
        range.abandoned = None;
        self.unfinished.push((key, range));
    }
}
