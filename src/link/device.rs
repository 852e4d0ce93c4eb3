//! The link's use of GPUs: asking what a buffer is, handles, and copies in flight.
#![allow(unsafe_code, reason = "queues copies between raw addresses")]

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use nearwire_fallback::Rung;
use nearwire_ipc::{
    After, Buffer, Copier, CopyOp, Gpus, Handle, Hold, Import, ImportOptions, Kind, Place, Side,
};
use slab::Slab;

use super::carrier::{Carrier, Carriers};
use super::core::Core;
use super::fences::{FenceId, Fences, Watches};
use super::pull::Pull;
use crate::buffer::Stated;
use crate::settings::Settings;
use crate::{DeviceBuffer, Error, ErrorKind, RawBuffer, Result};

/// How soon a new export or import is first looked at by the chores, which age it.
const UPKEEP: Duration = Duration::from_millis(50);

/// A caller's buffer whose kind is known.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Region {
    pub buffer: Buffer,
    /// The caller's earlier work on it, if that had not finished when the buffer was given.
    pub fence: Option<FenceId>,
}

impl Region {
    #[inline(always)]
    pub fn host(address: u64, len: u64) -> Self {
        Self { buffer: Buffer::host(address, len), fence: None }
    }

    /// Whether the CPU may touch it now.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.fence.is_none() && super::key::class_of(self.buffer.kind()).is_host()
    }
}

/// What a copy in flight is for.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a pull is there to need no allocation")]
pub(super) enum Purpose {
    /// A claimed chunk of a direct transfer.
    Direct,
    /// The whole of a get that has no transfer yet.
    Pull(Pull),
    /// Filling this chunk of a feed.
    Fill(u64),
    /// Emptying a buffer of ours into the caller's, or the caller's own bytes.
    Land(Option<Carrier>),
    /// Emptying the peer's buffer with this loan number.
    LandLoan(u64),
}

#[derive(Debug)]
pub(super) struct Job {
    pub transfer: usize,
    pub purpose: Purpose,
    /// Kept open until the copy has ended.
    pub import: Option<Import>,
}

pub(super) struct Device {
    /// First, so that copies drain before anything that they touch is dropped.
    copier: Copier,
    pub jobs: Slab<Job>,
    /// How many of those are pulls.
    pub pulls: usize,
    pub carriers: Carriers,
    pub fences: Fences,
    options: ImportOptions,
    /// The last kind of memory that could not be exported, with the reason.
    unexportable: Option<(Kind, Error)>,
    /// When this endpoint was last known to be in the library, once it has seen GPU memory.
    pub last_seen: Option<Duration>,
    /// How often it has come back from a long absence.
    pub absences: u64,
    pub gpus: Arc<Gpus>,
}

impl Device {
    pub fn new(gpus: Arc<Gpus>, watches: Arc<Watches>, settings: &Settings) -> Self {
        let mut copier = Copier::new(Arc::clone(&gpus));
        if settings.gpu_ready && !gpus.expects_spinning() {
            copier.warm_up();
            gpus.expect_spinning();
        }
        Self {
            copier,
            jobs: Slab::new(),
            pulls: 0,
            carriers: Carriers::default(),
            fences: Fences::new(Arc::clone(&gpus), watches),
            options: ImportOptions {
                cache: settings.gpu_cache,
                max_entries: settings.gpu_cache_entries.try_into().unwrap_or(usize::MAX),
                max_bytes: settings.gpu_cache_bytes,
            },
            unexportable: None,
            last_seen: None,
            absences: 0,
            gpus,
        }
    }

    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        !self.copier.is_idle() || self.fences.any_pending()
    }

    #[inline]
    pub fn flush(&mut self) {
        self.copier.flush();
    }
}

impl Core {
    /// Finds out what a caller's buffer is, and notes the work that it must wait for.
    #[inline]
    pub fn admit(&mut self, raw: &RawBuffer) -> Result<Region> {
        if raw.is_plain() || raw.len == 0 {
            return Ok(Region::host(raw.address, raw.len as u64));
        }
        self.ask_driver(raw)
    }

    fn ask_driver(&mut self, raw: &RawBuffer) -> Result<Region> {
        let buffer = self.classify(raw)?;
        if buffer.place().is_some() {
            self.note_return();
        }
        let after = match raw.after {
            After::BlockingCopies if self.settings.gpu_ready => After::Nothing,
            after => after,
        };
        Ok(Region { buffer, fence: self.device.fences.raise(&buffer, after)? })
    }

    /// Finds out what a caller's buffer is.
    #[inline]
    pub fn classify(&self, raw: &RawBuffer) -> Result<Buffer> {
        let (address, len) = (raw.address, raw.len as u64);
        if address == 0 || address.checked_add(len).is_none_or(|end| end > isize::MAX as u64) {
            let text = format!("there can be no buffer of {len} bytes at {address:#x}");
            return Err(Error::new(ErrorKind::BadBuffer, text));
        }
        match raw.stated {
            Stated::Gpu => self.device.gpus.classify_device(address, len),
            Stated::Host | Stated::Nothing => self.device.gpus.classify(address, len),
        }
        .map_err(Error::of_driver)
    }

    /// A handle to one of our buffers. A failure is counted as a refusal.
    pub(super) fn export(&mut self, buffer: &Buffer) -> Option<(Handle, Hold)> {
        let Device { gpus, unexportable, .. } = &mut self.device;
        if let Some((kind, why)) = unexportable
            && *kind == buffer.kind()
            && !buffer.is_exportable()
        {
            self.counters.count_refusal(Rung::GpuIpc, None, why);
            return None;
        }
        let handle = gpus.export(buffer).map_err(Error::of_driver);
        if buffer.is_exportable() {
            self.port.request_chores(UPKEEP);
        }
        if let Err(why) = &handle {
            self.counters.count_refusal(Rung::GpuIpc, None, why);
            if !buffer.is_exportable() {
                *unexportable = Some((buffer.kind(), why.clone()));
            }
        }
        handle.ok()
    }

    /// Posts a record whose body is a handle, or nothing.
    pub(super) fn post_with_handle(
        &mut self,
        lane: usize,
        kind: u8,
        head: &[u8],
        handle: Option<&Handle>,
    ) {
        let Some(handle) = handle else { return self.post(lane, kind, head, &[]) };
        let mut body = [0; Handle::MAX_BYTES];
        let len = handle.encode(&mut body);
        self.post(lane, kind, head, &body[..len]);
    }

    /// Opens a peer's handle. After `Pending` it must be called again.
    pub(super) fn import(
        &mut self,
        lane: usize,
        handle: &Handle,
        place: Place,
    ) -> Poll<Result<Import, nearwire_ipc::Error>> {
        let connection = &self.peer(lane).connection;
        let fetch = &mut |token| match connection.line.fetch(token) {
            // That was asked for an earlier transfer, which ended first.
            Poll::Ready(Err(error)) if error.to_string() == Hold::MISSING => {
                connection.line.fetch(token)
            }
            answer => answer,
        };
        let Device { gpus, options, .. } = &self.device;
        let import = gpus.import(connection.process, handle, place, options, fetch);
        self.peer_mut(lane).has_fetched |= import.is_pending();
        self.port.request_chores(UPKEEP);
        self.restless |= import.is_pending();
        import
    }

    /// The same, if it is open already.
    #[inline]
    pub(super) fn cached_import(&self, lane: usize, handle: &Handle, at: Place) -> Option<Import> {
        self.device.gpus.cached_import(self.peer(lane).connection.process, handle, at)
    }

    /// Counts a transfer off. What it has left half opened must not keep the peer's memory.
    #[inline]
    pub(super) fn transfer_ended(&mut self, lane: usize) {
        let peer = self.peer_mut(lane);
        peer.transfers -= 1;
        if peer.transfers == 0 && std::mem::take(&mut peer.has_fetched) {
            peer.connection.line.abandon_fetches();
            self.device.gpus.abandon(self.peer(lane).connection.process);
            self.port.request_chores(UPKEEP);
        }
    }

    /// Has what we have open of a process's memory closed.
    pub(super) fn forget_imports(&self, process: u128) {
        if self.device.gpus.forget_all(process) {
            self.port.request_chores(Duration::ZERO);
        }
    }

    /// Queues a device copy for a transfer with the peer on `lane`.
    ///
    /// # Safety
    /// Both sides must be `len` bytes long, and stay valid until the transfer is told of the end.
    #[inline]
    pub(super) unsafe fn copy(
        &mut self,
        lane: usize,
        [to, from]: [Side; 2],
        len: u64,
        place: Place,
        job: Job,
    ) {
        self.peer_mut(lane).copies += 1;
        let token = self.device.jobs.insert(job) as u64;
        // SAFETY: the caller's promise.
        unsafe { self.device.copier.push(CopyOp { to, from, len, place, token }) };
    }

    /// Passes finished copies to their transfers, and opens the exposures that have become ready.
    pub(super) fn poll_device(&mut self) -> bool {
        let mut moved = false;
        while let Some((token, result)) = self.device.copier.poll() {
            moved = true;
            let result = result.map_err(Error::of_driver);
            let Job { transfer, purpose, import } = self.device.jobs.remove(token as usize);
            // With the cache off this closes the handle, which must come before the peer hears.
            drop(import);
            match purpose {
                Purpose::Pull(pull) => self.pulled(transfer, pull, result),
                _ => self.copied(transfer, purpose, result),
            }
        }
        if self.device.fences.any_pending() && self.device.fences.poll() {
            moved = true;
            let lanes = self.peers.len();
            self.device.fences.watches.open_due(|audience| {
                audience.map_or(0..lanes, |it| it..it + 1).for_each(|it| self.mailbox.notify(it));
            });
        }
        if moved {
            self.note_presence();
        }
        moved
    }

    pub fn alloc_device(&self, gpu: u32, len: usize) -> Result<DeviceBuffer> {
        let gpus = &self.device.gpus;
        let memory = gpus.place(gpu).and_then(|place| gpus.alloc(place, len as u64));
        memory.map(DeviceBuffer).map_err(Error::of_driver)
    }

    pub fn make_pool_exportable(&self, gpu: u32) -> Result<()> {
        self.device.gpus.make_pool_exportable(gpu).map_err(Error::of_driver)
    }

    /// Has peers close what they have open of the allocation at `address`. Where imports do not
    /// close by themselves, this is also when ours do.
    pub fn release_device(&self, address: u64) {
        self.device.gpus.release(address);
        self.port.announce_release(address);
        if self.device.gpus.expects_spinning() {
            self.device.gpus.close_imports();
        }
    }

    #[inline]
    pub fn is_host_memory(&self, raw: &RawBuffer) -> bool {
        let found = self.classify(&RawBuffer { stated: Stated::Nothing, ..*raw });
        found.is_ok_and(|buffer| buffer.kind() == Kind::Host)
    }

    pub fn describe_gpus(&self) -> String {
        self.device.gpus.describe()
    }
}
