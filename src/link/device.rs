//! The link's use of GPUs: asking what a buffer is, handles, and copies in flight.
#![allow(unsafe_code, reason = "queues copies between raw addresses")]

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use nearwire_fallback::Rung;
use nearwire_ipc::{
    Buffer, Copier, CopyOp, Gpus, Handle, Import, ImportOptions, Kind, Place, Side,
};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::carrier::{Carrier, Carriers};
use super::core::Core;
use super::pull::Pull;
use crate::buffer::Stated;
use crate::settings::Settings;
use crate::{DeviceBuffer, Error, ErrorKind, RawBuffer, Result};

/// Marks the copier's tokens that stand for the caller's earlier work, not for a copy.
const FENCE: u64 = 1 << 63;
const SWEEP_EVERY: Duration = Duration::from_millis(40);

/// A caller's buffer whose kind is known.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Region {
    pub buffer: Buffer,
    /// The caller's earlier work on it, if that had not finished when the buffer was given.
    pub fence: Option<u64>,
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
    /// The fences that are pending, and those that failed.
    fences: FxHashMap<u64, Result<()>>,
    /// The exposures that wait for one.
    pub waiting: Vec<usize>,
    options: ImportOptions,
    /// The last kind of memory that could not be exported, with the reason.
    unexportable: Option<(Kind, Error)>,
    /// When this endpoint was last known to be in the library, once it has seen GPU memory.
    pub last_seen: Option<Duration>,
    /// When it may next look for freed exports, if the service thread does not.
    next_sweep: Duration,
    /// How often it has come back from a long absence.
    pub absences: u64,
    pub gpus: Arc<Gpus>,
}

impl Device {
    pub fn new(gpus: Arc<Gpus>, settings: &Settings) -> Self {
        Self {
            copier: Copier::new(Arc::clone(&gpus)),
            jobs: Slab::new(),
            pulls: 0,
            carriers: Carriers::default(),
            fences: FxHashMap::default(),
            waiting: Vec::new(),
            options: ImportOptions {
                cache: settings.gpu_cache,
                max_entries: settings.gpu_cache_entries.try_into().unwrap_or(usize::MAX),
                max_bytes: settings.gpu_cache_bytes,
            },
            unexportable: None,
            last_seen: None,
            next_sweep: Duration::ZERO,
            absences: 0,
            gpus,
        }
    }

    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        !self.copier.is_idle()
    }

    #[inline]
    pub fn flush(&mut self) {
        self.copier.flush();
    }

    /// The fence again if it is still pending, or its failure.
    #[inline]
    pub fn pending(&self, fence: Option<u64>) -> Result<Option<u64>> {
        match fence.and_then(|fence| self.fences.get(&fence)) {
            None => Ok(None),
            Some(state) => state.clone().map(|()| fence),
        }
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
        let (address, len) = (raw.address, raw.len as u64);
        if address == 0 || address.checked_add(len).is_none_or(|end| end > isize::MAX as u64) {
            let text = format!("there can be no buffer of {len} bytes at {address:#x}");
            return Err(Error::new(ErrorKind::BadBuffer, text));
        }
        let buffer = match raw.stated {
            Stated::Gpu => self.device.gpus.classify_device(address, len),
            Stated::Host | Stated::Nothing => self.device.gpus.classify(address, len),
        };
        let buffer = buffer.map_err(Error::of_driver)?;
        if buffer.place().is_none() {
            return Ok(Region { buffer, fence: None });
        }
        self.note_return();
        let stream = match raw.after {
            nearwire_ipc::After::Nothing => return Ok(Region { buffer, fence: None }),
            nearwire_ipc::After::BlockingCopies => None,
            nearwire_ipc::After::Stream(stream) => Some(stream),
        };
        let fence = FENCE | self.next_serial();
        if self.device.copier.prepare(&buffer, stream, fence).map_err(Error::of_driver)? {
            return Ok(Region { buffer, fence: None });
        }
        self.device.fences.insert(fence, Ok(()));
        Ok(Region { buffer, fence: Some(fence) })
    }

    /// A handle to one of our buffers. A failure is counted as a refusal.
    pub(super) fn export(&mut self, buffer: &Buffer) -> Option<Handle> {
        if !self.settings.gpu_watch && self.is_past(Some(self.device.next_sweep)) {
            self.device.next_sweep = self.port.now() + SWEEP_EVERY;
            self.port.announce_freed(&self.device.gpus.sweep());
        }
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
            self.port.request_chores();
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
        let (connection, device) = (&self.peer(lane).connection, &self.device);
        let fetch = &mut |token| connection.line.fetch(token);
        let import = device.gpus.import(connection.process, handle, place, &device.options, fetch);
        if device.gpus.has_retired() {
            self.port.request_chores();
        }
        self.restless |= import.is_pending();
        import
    }

    /// The same, if it is open already.
    #[inline]
    pub(super) fn cached_import(&self, lane: usize, handle: &Handle, at: Place) -> Option<Import> {
        self.device.gpus.cached_import(self.peer(lane).connection.process, handle, at)
    }

    /// Closes what we have open of a process's memory, since it can no longer tell us of frees.
    pub(super) fn forget_imports(&self, process: u128) {
        self.device.gpus.forget_all(process);
        if self.device.gpus.has_retired() {
            self.port.request_chores();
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

    /// Passes finished copies to their transfers.
    pub(super) fn poll_device(&mut self) -> bool {
        let mut moved = false;
        while let Some((token, result)) = self.device.copier.poll() {
            moved = true;
            let result = result.map_err(Error::of_driver);
            if token & FENCE == 0 {
                let Job { transfer, purpose, import } = self.device.jobs.remove(token as usize);
                // With the cache off this closes the handle, which must come before the peer hears.
                drop(import);
                match purpose {
                    Purpose::Pull(pull) => self.pulled(transfer, pull, result),
                    _ => self.copied(transfer, purpose, result),
                }
                continue;
            }
            self.ready_exposures(token, &result);
            match result {
                Ok(()) => self.device.fences.remove(&token),
                Err(_) => self.device.fences.insert(token, result),
            };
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

    /// Has peers close what they have open of the allocation at `address`, and of freed ones.
    pub fn release_device(&self, address: u64) {
        let mut ids = self.device.gpus.release(address);
        ids.extend(self.device.gpus.sweep());
        self.port.announce_freed(&ids);
    }

    #[inline]
    pub fn is_host_memory(&self, raw: &RawBuffer) -> bool {
        let found = self.device.gpus.classify(raw.address, raw.len as u64);
        found.is_ok_and(|buffer| buffer.kind() == nearwire_ipc::Kind::Host)
            && raw.address != 0
            && raw.address | raw.len as u64 <= isize::MAX as u64
    }

    pub fn describe_gpus(&self) -> String {
        self.device.gpus.describe()
    }
}
