//! Opening other processes' memory, and keeping it open for the next message.
//!
//! Closing a mapping can wait for every kernel on the device, and one of those may be waiting for a
//! message. So the table's lock is never held across a driver call that can block, and evicted
//! mappings are only *retired* until [`Gpus::reap`] closes them.

mod mapping;
mod open;
mod proof;
mod table;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use self::mapping::{Mapping, Tally};
use self::table::{Key, Table};
use crate::backend::Life;
use crate::error::Result;
use crate::{Buffer, Counts, Error, Gpus, Handle, Place, lock};

/// Asks the exporter for the descriptor behind a token.
type Fetch<'a> = dyn FnMut(u64) -> Poll<io::Result<OwnedFd>> + 'a;

/// How imports are cached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImportOptions {
    /// Whether a mapping stays open after its last [`Import`] is dropped.
    pub cache: bool,
    /// The most mappings to keep.
    pub max_entries: usize,
    /// The most bytes of other processes' memory to keep mapped.
    pub max_bytes: u64,
}

impl Default for ImportOptions {
    fn default() -> ImportOptions {
        ImportOptions { cache: true, max_entries: 1024, max_bytes: 16 << 30 }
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
    /// Held while retired mappings are closed, so that a successor can wait for that.
    closing: Mutex<()>,
    tally: Arc<Tally>,
    proofs: proof::Proofs,
}

impl Imports {
    pub fn counts(&self) -> Counts {
        self.tally.counts()
    }

    /// Closes the unused retired mappings that `wanted` picks.
    fn close_retired(&self, wanted: impl Fn(&Mapping) -> bool) {
        let _turn = lock(&self.closing);
        let unused = lock(&self.table).start_closing(wanted);
        drop(unused);
        lock(&self.table).finish_closing();
    }
}

impl Gpus {
    /// Makes a handle's range usable at `place`.
    ///
    /// `exporter` identifies the process that made the handle. VMM and pool memory need
    /// descriptors from its [`descriptor`](Gpus::descriptor): `fetch` asks for one without
    /// blocking, for at most four tokens at a time. After `Pending`, call again.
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

    /// Checks that copies at `place` really reach a buffer of this process. Between two GPUs the
    /// first call proves that with a pattern.
    pub fn check_reach(&self, place: Place, buffer: &Buffer) -> Result<()> {
        match buffer.place.filter(|far| far.gpu != place.gpu) {
            Some(far) => self.imports.proofs.prove(self, &self.life(place)?, far.gpu),
            None => Ok(()),
        }
    }

    /// Closes the imports of allocations that their exporter has freed or released. One that is in
    /// use is left for the first [`reap`](Gpus::reap) after its last [`Import`] is dropped.
    pub fn forget(&self, exporter: u128, ids: &[u64]) {
        let ids: rustc_hash::FxHashSet<u64> = ids.iter().copied().collect();
        self.forget_where(exporter, &|id| ids.contains(&id));
    }

    /// Like [`forget`](Gpus::forget), for everything from one exporter.
    pub fn forget_all(&self, exporter: u128) {
        self.forget_where(exporter, &|_| true);
    }

    fn forget_where(&self, exporter: u128, gone: &dyn Fn(u64) -> bool) {
        let unfinished = lock(&self.imports.table).forget(exporter, gone);
        drop(unfinished);
        self.reap();
    }

    /// Closes evicted and forgotten imports that are no longer in use. This can wait for the
    /// device, so it does not belong on a thread that delivers messages.
    ///
    /// A close that waits holds up the driver calls of every other thread too. So a context in which
    /// the application's kernels are running is skipped, and `has_retired` stays true.
    pub fn reap(&self) {
        let mut lives = lock(&self.imports.table).unused_lives();
        lives.retain(Life::is_quiet);
        if !lives.is_empty() {
            self.imports.close_retired(|mapping| lives.contains(&mapping.life));
        }
        self.imports.proofs.free_leftovers();
    }

    /// Whether anything waits for [`reap`](Gpus::reap), now or once it is no longer in use.
    pub fn has_retired(&self) -> bool {
        lock(&self.imports.table).has_retired() || self.imports.proofs.has_leftovers()
    }
}
