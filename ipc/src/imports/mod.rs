//! Opening other processes' memory, and keeping it open for the next message.
//!
//! Closing a mapping waits for every running kernel, and holds up other threads' copies meanwhile.
//! So the table's lock is never held across a driver call that can block, and a mapping that is
//! evicted, replaced, released or out of its lease is only *retired*. It closes in the upkeep.

mod lease;
mod mapping;
mod open;
mod table;

use std::any::Any;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use self::mapping::{Mapping, Tally};
pub(crate) use self::open::ask;
use self::table::{Key, Table};
use crate::backend::Life;
use crate::error::Result;
use crate::{Counts, Error, Gpus, Handle, Pin, Place, lock};

/// Asks the exporter for the descriptor behind a token.
pub(crate) type Fetch<'a> = dyn FnMut(u64) -> Poll<io::Result<OwnedFd>> + 'a;

/// How imports are cached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImportOptions {
    /// Whether a mapping stays open after its last [`Import`] is dropped.
    pub cache: bool,
    /// The most mappings to keep.
    pub max_entries: usize,
    /// The most bytes of other processes' memory to keep mapped.
    pub max_bytes: u64,
    /// Whether the caller will drop its import only when no kernel spins for a message.
    pub closes_safely: bool,
}

impl Default for ImportOptions {
    fn default() -> ImportOptions {
        ImportOptions { cache: true, max_entries: 1024, max_bytes: 16 << 30, closes_safely: false }
    }
}

/// A counted reference to another process's memory.
#[derive(Clone, Debug)]
pub struct Import {
    /// `None` only while it is dropped.
    mapping: Option<Arc<Mapping>>,
    address: u64,
}

impl Import {
    /// Where the handle's range starts in this process.
    pub fn address(&self) -> u64 {
        self.address
    }

    fn of(mapping: Arc<Mapping>, handle: &Handle) -> Result<Import> {
        let opened = mapping.span;
        let import =
            Import { address: opened.start.wrapping_add(handle.offset), mapping: Some(mapping) };
        if !opened.holds(import.address, handle.len) {
            return Err(Error::new(format!(
                "the handle names {} bytes at offset {}, but its allocation has {}",
                handle.len, handle.offset, opened.len
            )));
        }
        Ok(import)
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if let Some(mapping) = self.mapping.take_if(|mapping| !mapping.cached) {
            // This may be the last reference, and a close must not race with a new open.
            let tally = mapping.tally.clone();
            let _turn = lock(&tally.opening);
            drop(mapping);
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Imports {
    table: Mutex<Table>,
    /// Each with what keeps its range mapped. Unpinning waits for kernels as closing does.
    retired_pins: Mutex<Vec<(Pin, Box<dyn Any + Send>)>>,
    tally: Arc<Tally>,
}

impl Imports {
    pub fn counts(&self) -> Counts {
        self.tally.counts()
    }

    pub fn needs_upkeep(&self, may_close: bool) -> bool {
        may_close && !lock(&self.retired_pins).is_empty()
            || lock(&self.table).needs_upkeep(may_close)
    }

    /// A number that grows with each use of a mapping.
    pub fn clock(&self) -> u64 {
        lock(&self.table).clock()
    }

    /// Retires the mappings whose lease has run out.
    pub fn expire(&self, now: Duration) {
        lock(&self.table).expire(now);
    }

    /// Lets go of the half-opened ranges that were abandoned before the last call, or of all.
    pub fn drop_abandoned(&self, all: bool) {
        let abandoned = lock(&self.table).take_abandoned(all);
        drop(abandoned);
    }

    /// The contexts in which retired mappings could be closed.
    pub fn unused_lives(&self) -> Vec<Life> {
        let mut lives = lock(&self.table).unused_lives();
        lives.extend(lock(&self.retired_pins).iter().map(|(pin, _)| pin.life.clone()));
        lives
    }

    /// Closes the unused retired mappings of the contexts that `wanted` picks.
    pub fn close_retired(&self, wanted: impl Fn(&Life) -> bool) {
        // Relaxed: an opener reads it after taking the table's lock.
        self.tally.closers.fetch_add(1, Relaxed);
        let unused = lock(&self.table).take_unused(|mapping| wanted(&mapping.life));
        drop(unused);
        self.tally.closers.fetch_sub(1, Relaxed);
        let pins: Vec<_> =
            lock(&self.retired_pins).extract_if(.., |it| wanted(&it.0.life)).collect();
        drop(pins);
    }
}

impl Gpus {
    /// Makes a handle's range usable at `place`.
    ///
    /// `exporter` identifies the process that made the handle. VMM and pool memory, and the first
    /// import from another GPU, need descriptors from its [`descriptor`](Gpus::descriptor): `fetch`
    /// asks for one without blocking, for at most four tokens at a time. After `Pending`, call again.
    pub fn import(
        &self,
        exporter: u128,
        handle: &Handle,
        place: Place,
        options: &ImportOptions,
        fetch: &mut dyn FnMut(u64) -> Poll<io::Result<OwnedFd>>,
    ) -> Poll<Result<Import>> {
        let key = Key::of(exporter, handle, place);
        let cached = lock(&self.imports.table).find(&key, handle, options);
        let mapping = match cached {
            Some(mapping) => Ok(Some(mapping)),
            None => open::Request { gpus: self, key, handle, options }.open(fetch),
        };
        match mapping.transpose() {
            Some(mapping) => Poll::Ready(mapping.and_then(|mapping| Import::of(mapping, handle))),
            None => Poll::Pending,
        }
    }

    /// The same, if the mapping is in the cache. It changes nothing else there.
    pub fn cached_import(&self, exporter: u128, handle: &Handle, place: Place) -> Option<Import> {
        let mapping = lock(&self.imports.table).hit(&Key::of(exporter, handle, place), handle)?;
        Import::of(mapping, handle).ok()
    }

    /// Retires the imports of the allocation at an address, which its exporter has released.
    /// Returns whether [`tend`](Gpus::tend) has anything to close.
    pub fn forget(&self, exporter: u128, address: u64) -> bool {
        let any = lock(&self.imports.table).release(exporter, address);
        self.hurry_if(any)
    }

    /// The same for everything from one exporter.
    pub fn forget_all(&self, exporter: u128) -> bool {
        let mut table = lock(&self.imports.table);
        table.retire_where(|mapping| mapping.key.exporter == exporter);
        let any = table.has_retired();
        drop(table);
        self.hurry_if(any)
    }

    /// Says that no transfer waits for an exporter's descriptors any more. What has been half opened
    /// with them is soon let go of.
    pub fn abandon(&self, exporter: u128) {
        lock(&self.imports.table).abandon(exporter);
    }

    /// Has a pin dropped when retired imports close, and after it what keeps its range mapped.
    pub fn retire_pin(&self, pin: Pin, mapping: Box<dyn Any + Send>) {
        lock(&self.imports.retired_pins).push((pin, mapping));
    }

    /// Closes the retired imports that are not in use, here and now. This waits for running kernels.
    pub fn close_retired(&self) {
        self.imports.close_retired(|_| true);
    }

    /// The same for all imports that are not in use.
    pub fn close_imports(&self) {
        lock(&self.imports.table).retire_where(|_| true);
        self.imports.drop_abandoned(true);
        self.close_retired();
    }
}
