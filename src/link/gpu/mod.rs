//! The link's use of GPUs: asking what a buffer is, handles, and copies in flight.
#![allow(unsafe_code, reason = "queues copies between raw addresses")]

mod agent;
mod announced;
pub mod fences;
pub mod pipe_buffers;
pub mod role;

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use nearwire_fallback::{Class, Rung};
use nearwire_ipc::{
    After, Buffer, Copier, CopyOp, Gpus, Handle, Hold, Import, ImportOptions, Kind, Place,
};
use nearwire_shm::{Connection, Mapped};

pub use self::agent::GpuAgent;
use self::announced::Announced;
use self::fences::{Fences, Watches};
use self::pipe_buffers::PipeBuffers;
use self::role::CopyRole;
use super::env::{Env, Lanes};
use super::key::{Key, class_of};
use super::peers::Peer;
use crate::memory::{Region, Stated};
use crate::settings::Settings;
use crate::{DeviceBuffer, Error, RawBuffer, Result};

/// How soon a new export or import is first looked at by the chores, which age it.
pub const UPKEEP: Duration = Duration::from_millis(50);

pub struct Gpu {
    /// First, so that copies drain before anything that they touch is dropped.
    copier: Copier,
    pub pipe_buffers: PipeBuffers,
    pub fences: Fences,
    pub role: CopyRole,
    pub announced: Announced,
    /// By lane: whether an import has waited for its descriptors since there was no transfer.
    has_fetched: Lanes<bool>,
    /// By lane: the tokens of the descriptors that were asked for again since a transfer ended.
    asked_again: Lanes<Vec<u64>>,
    options: ImportOptions,
    /// The last kind of memory that could not be exported, with the reason.
    unexportable: Option<(Kind, Error)>,
    /// Whether the last buffer that the driver was asked about was its own.
    expects_gpu: bool,
    endpoint: u128,
    gpus: Arc<Gpus>,
}

impl Settings {
    pub fn import_options(&self) -> ImportOptions {
        ImportOptions {
            cache: self.gpu_cache,
            max_entries: self.gpu_cache_entries.try_into().unwrap_or(usize::MAX),
            max_bytes: self.gpu_cache_bytes,
            closes_safely: false,
        }
    }
}

impl Gpu {
    pub fn new(
        gpus: Arc<Gpus>,
        watches: Arc<Watches>,
        own: &Connection,
        inbox: Mapped,
        settings: &Settings,
    ) -> Self {
        let mut copier = Copier::new(Arc::clone(&gpus));
        if settings.gpu_ready && !gpus.expects_spinning() {
            copier.warm_up();
            gpus.expect_spinning();
        }
        Self {
            copier,
            pipe_buffers: PipeBuffers::new(Arc::clone(&gpus), own.lane, inbox),
            fences: Fences::new(Arc::clone(&gpus), watches),
            role: CopyRole::default(),
            announced: Announced::default(),
            has_fetched: Lanes::default(),
            asked_again: Lanes::default(),
            options: settings.import_options(),
            unexportable: None,
            expects_gpu: false,
            endpoint: own.endpoint,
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

    pub fn attach(&mut self, peer: &Peer, words: [Mapped; 2], env: &Env) {
        self.detach(peer, env);
        self.role.attach(peer.lane, words, self.endpoint > peer.connection.endpoint);
    }

    /// Must come before the peer's connection is dropped.
    pub fn detach(&mut self, peer: &Peer, env: &Env) {
        self.pipe_buffers.reset(peer, env);
        self.announced.reset(peer.lane);
        self.has_fetched.reset(peer.lane);
        self.asked_again.reset(peer.lane);
    }

    #[inline]
    pub fn driver(&self) -> &Arc<Gpus> {
        &self.gpus
    }

    /// Loads the copy kernel, unless some kernel may be spinning already.
    pub fn warm_up(&mut self) {
        if !self.gpus.expects_spinning() {
            self.copier.warm_up();
        }
    }

    /// Finds out what a caller's buffer is, and notes the work that it must wait for.
    #[inline]
    pub fn admit(&mut self, raw: &RawBuffer, env: &Env) -> Result<Region> {
        if raw.span().is_some() || raw.len == 0 {
            return Ok(Region::host(raw.address, raw.len));
        }
        self.ask_driver(raw, env)
    }

    /// The same for one that will be written.
    #[inline]
    pub fn admit_target(&mut self, raw: &RawBuffer, env: &Env) -> Result<Region> {
        raw.check_target().and_then(|()| self.admit(raw, env))
    }

    fn ask_driver(&mut self, raw: &RawBuffer, env: &Env) -> Result<Region> {
        let buffer = self.classify(raw)?;
        self.expects_gpu = buffer.place().is_some();
        if self.expects_gpu {
            self.role.note_return(env);
        }
        let after = match raw.after {
            After::BlockingCopies if env.settings.gpu_ready => After::Nothing,
            after => after,
        };
        Ok(Region { buffer, fence: self.fences.raise(&buffer, after)? })
    }

    /// Whether a buffer of which nothing is stated proves to be ordinary host memory. After a GPU
    /// buffer it does not ask, since the operation would most likely have to ask again.
    #[inline(always)]
    pub fn finds_plain(&self, raw: &RawBuffer) -> bool {
        raw.stated == Stated::Nothing
            && !self.expects_gpu
            && raw.is_contiguous()
            && raw.is_sound()
            && self.gpus.is_unknown(raw.address)
    }

    /// Finds out what a caller's buffer is.
    #[inline]
    pub fn classify(&self, raw: &RawBuffer) -> Result<Buffer> {
        raw.classify(&self.gpus)
    }

    /// A handle to one of our buffers. A failure is counted as a refusal.
    pub fn export(&mut self, buffer: &Buffer, env: &mut Env) -> Option<(Handle, Hold)> {
        let Self { gpus, unexportable, .. } = self;
        if let Some((kind, why)) = unexportable
            && *kind == buffer.kind()
            && !buffer.is_exportable()
        {
            env.counters.count_refusal(Rung::GpuIpc, None, why);
            return None;
        }
        let handle = gpus.export(buffer).map_err(Error::of_driver);
        if buffer.is_exportable() {
            env.port.request_chores(UPKEEP);
        }
        if let Err(why) = &handle {
            env.counters.count_refusal(Rung::GpuIpc, None, why);
            if !buffer.is_exportable() {
                *unexportable = Some((buffer.kind(), why.clone()));
            }
        }
        handle.ok()
    }

    /// A handle, if a peer could use one and needs it, or else the key's flag that says why not.
    #[inline]
    pub fn export_for(
        &mut self,
        buffer: &Buffer,
        audience: Option<&Peer>,
        env: &mut Env,
    ) -> (Option<Arc<Handle>>, u8, Hold) {
        let wanted = class_of(buffer.kind()) == Class::Device
            && !audience.is_some_and(|peer| peer.same_process)
            && buffer.cursor().shape().is_none_or(|shape| shape.travels())
            // Exporting with the rung off would defeat a user who switched it off to avoid that.
            && env.settings.rungs.has(Rung::GpuIpc);
        let Some((handle, hold)) = wanted.then(|| self.export(buffer, env)).flatten() else {
            return (None, u8::from(buffer.is_exportable()) * Key::REFUSED, Hold::default());
        };
        let handle = self.announced.handle_for_key(handle, audience.map(|peer| peer.lane));
        let flag = u8::from(handle.is_none()) * Key::AS_BEFORE;
        (handle, flag, hold)
    }

    /// Opens a peer's handle. After `Pending` it must be called again.
    pub fn import(
        &mut self,
        peer: &Peer,
        handle: &Handle,
        place: Place,
        env: &mut Env,
    ) -> Poll<Result<Import, nearwire_ipc::Error>> {
        let (connection, asked_again) = (&peer.connection, &mut self.asked_again[peer.lane]);
        let fetch = &mut |token| match connection.line.fetch(token) {
            // That may have been asked for an earlier transfer, which ended first.
            Poll::Ready(Err(error))
                if error.to_string() == Hold::MISSING && !asked_again.contains(&token) =>
            {
                asked_again.push(token);
                connection.line.fetch(token)
            }
            answer => answer,
        };
        let import = self.gpus.import(connection.process, handle, place, &self.options, fetch);
        self.has_fetched[peer.lane] |= import.is_pending();
        env.port.request_chores(UPKEEP);
        env.restless |= import.is_pending();
        import
    }

    /// The same, if it is open already.
    #[inline]
    pub fn cached_import(&self, peer: &Peer, handle: &Handle, at: Place) -> Option<Import> {
        self.gpus.cached_import(peer.connection.process, handle, at)
    }

    /// After the last transfer with a peer, what is half opened must not keep its memory.
    #[inline]
    pub fn transfer_ended(&mut self, peer: &Peer, was_last: bool, env: &Env) {
        self.asked_again[peer.lane].clear();
        if was_last && std::mem::take(&mut self.has_fetched[peer.lane]) {
            peer.connection.line.abandon_fetches();
            self.gpus.abandon(peer.connection.process);
            env.port.request_chores(UPKEEP);
        }
    }

    /// Has what we have open of a process's memory closed.
    pub fn forget_imports(&self, process: u128, env: &Env) {
        if self.gpus.forget_all(process) {
            env.port.request_chores(Duration::ZERO);
        }
    }

    /// Queues a device copy.
    ///
    /// # Safety
    /// Both sides must be long enough, and stay valid until `next_copied` gives its token.
    #[inline]
    pub unsafe fn copy(&mut self, copy: CopyOp) {
        // SAFETY: the caller's promise.
        unsafe { self.copier.push(copy) };
    }

    /// The token of a copy that has ended.
    #[inline]
    pub fn next_copied(&mut self) -> Option<(u64, Result<()>)> {
        self.copier.poll().map(|(token, result)| (token, result.map_err(Error::of_driver)))
    }

    pub fn alloc_device(&self, gpu: u32, len: usize) -> Result<DeviceBuffer> {
        let gpus = &self.gpus;
        let memory = gpus.place(gpu).and_then(|place| gpus.alloc(place, len as u64));
        memory.map(DeviceBuffer).map_err(Error::of_driver)
    }

    pub fn make_pool_exportable(&self, gpu: u32) -> Result<()> {
        self.gpus.make_pool_exportable(gpu).map_err(Error::of_driver)
    }

    /// Has peers close what they have open of the allocation at `address`. Where imports do not
    /// close by themselves, this is also when ours do.
    pub fn release_device(&self, address: u64, env: &Env) {
        self.gpus.release(address);
        env.port.announce_release(address);
        if self.gpus.expects_spinning() {
            self.gpus.close_imports();
        }
    }

    pub fn gpu_of(&self, raw: &RawBuffer) -> Result<Option<u32>> {
        let buffer = self.classify(raw)?;
        let is_apart = !matches!(buffer.kind(), Kind::Host | Kind::Pinned | Kind::Managed);
        Ok(buffer.place().filter(|_| is_apart).map(|place| place.ordinal()))
    }

    #[inline]
    pub fn is_host_memory(&self, raw: &RawBuffer) -> bool {
        let raw = &RawBuffer { stated: Stated::Nothing, ..*raw };
        self.finds_plain(raw) || self.classify(raw).is_ok_and(|it| it.kind() == Kind::Host)
    }
}
