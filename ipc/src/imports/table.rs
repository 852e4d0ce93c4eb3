//! The bookkeeping of imports. Nothing here opens or closes anything.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::ImportOptions;
use super::mapping::{Mapping, Opened, Unfinished};
use crate::backend::Life;
use crate::driver::Span;
use crate::handle::Form;
use crate::{Handle, Place};

/// Bounds the half-opened VMM ranges that cancelled transfers leave behind.
const MAX_UNFINISHED: usize = 1024;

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
    /// For a pool, the id and length of each allocation seen, by the exporter's address. The pool
    /// keeps their memory mapped after the pointers are closed.
    members: FxHashMap<u64, (u64, u64)>,
    bytes: u64,
}

#[derive(Debug, Default)]
pub(super) struct Table {
    cached: FxHashMap<Key, Slot>,
    cached_bytes: u64,
    clock: u64,
    uncached: FxHashMap<Key, Weak<Mapping>>,
    /// With whether it was only evicted, and so may serve again.
    retired: Vec<(Arc<Mapping>, bool)>,
    /// The exporter and origin of the mappings that are being closed.
    closing: Vec<(u128, Span)>,
    unfinished: VecDeque<(Key, Unfinished)>,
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
        let slot = Slot { mapping: mapping.clone(), used: self.clock, members, bytes };
        self.cached.insert(mapping.key, slot);
        self.evict(options);
    }

    /// Charges a pool for one of its allocations, which the driver has confirmed to be `len` long.
    pub fn add_member(&mut self, pool: &Key, handle: &Handle, len: u64, options: &ImportOptions) {
        if let Some(slot) = self.cached.get_mut(pool) {
            let before = slot.members.insert(handle.extent.start, (handle.allocation, len));
            let before = before.map_or(0, |(_, len)| len);
            slot.bytes = slot.bytes - before + len;
            self.cached_bytes = self.cached_bytes - before + len;
            self.evict(options);
        }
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
            self.retired.push((slot.mapping, evicted));
        }
    }

    fn retire_where(&mut self, stale: impl Fn(&Mapping) -> bool) {
        for (_, slot) in self.cached.extract_if(|_, slot| stale(&slot.mapping)) {
            self.cached_bytes -= slot.bytes;
            self.retired.push((slot.mapping, false));
        }
        for (mapping, evicted) in &mut self.retired {
            *evicted &= !stale(mapping);
        }
    }

    /// Retires what a handle replaces, and says whether a close must finish before it opens.
    pub fn make_way(&mut self, exporter: u128, handle: &Handle) -> bool {
        let replaced = |mapping: &Mapping| mapping.is_replaced_by(exporter, handle);
        self.retire_where(replaced);
        // Descriptors map at addresses of our choosing, so only legacy handles can collide.
        let in_the_way =
            |(from, origin): &(u128, Span)| *from == exporter && origin.overlaps(handle.extent);
        matches!(handle.form, Form::Legacy(_))
            && (self.retired.iter().any(|(mapping, _)| replaced(mapping))
                || self.closing.iter().any(in_the_way))
    }

    /// Retires an exporter's mappings of the ids that are `gone`, and its pools that have no other
    /// allocations. Returns the half-opened ranges, for the caller to drop outside the lock.
    pub fn forget(&mut self, exporter: u128, gone: &dyn Fn(u64) -> bool) -> Vec<Unfinished> {
        self.retire_where(|mapping| mapping.key.exporter == exporter && mapping.has_id(gone));
        let mut emptied = Vec::new();
        for (key, slot) in &mut self.cached {
            if key.exporter == exporter && matches!(slot.mapping.opened, Opened::Pool(_)) {
                for (_, (_, len)) in slot.members.extract_if(|_, (id, _)| gone(*id)) {
                    slot.bytes -= len;
                    self.cached_bytes -= len;
                }
                emptied.extend(slot.members.is_empty().then_some(*key));
            }
        }
        emptied.iter().for_each(|key| self.retire(key, false));
        let (dropped, kept): (VecDeque<_>, _) =
            self.unfinished.drain(..).partition(|(key, range)| {
                key.exporter == exporter && range.pieces.iter().any(|piece| gone(piece.id))
            });
        self.unfinished = kept;
        dropped.into_iter().map(|(_, range)| range).collect()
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
    pub fn start_closing(&mut self, wanted: impl Fn(&Mapping) -> bool) -> Vec<Arc<Mapping>> {
        let unused = self
            .retired
            .extract_if(.., |(mapping, _)| Arc::strong_count(mapping) == 1 && wanted(mapping));
        let unused: Vec<_> = unused.map(|(mapping, _)| mapping).collect();
        self.closing.extend(unused.iter().map(|mapping| (mapping.key.exporter, mapping.origin)));
        unused
    }

    pub fn finish_closing(&mut self) {
        self.closing.clear();
    }

    pub fn take_unfinished(&mut self, key: &Key) -> Option<Unfinished> {
        let at = self.unfinished.iter().position(|(other, _)| other == key)?;
        self.unfinished.remove(at).map(|(_, range)| range)
    }

    /// Keeps a half-opened range. Returns the oldest, to be dropped, if there are too many.
    pub fn keep_unfinished(&mut self, key: Key, range: Unfinished) -> Option<Unfinished> {
        self.unfinished.push_back((key, range));
        let too_many = self.unfinished.len() > MAX_UNFINISHED;
        self.unfinished.pop_front_if(|_| too_many).map(|(_, range)| range)
    }
}
