//! The endpoint of one thread.

use std::ffi::c_void;
use std::fmt;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::calls::Calls;
use super::engine::Engine;
use super::turns::Owner;
use crate::buffer::{source, target};
use crate::guard::Guarded;
use crate::link::Core;
use crate::{
    Address, Buffer, BufferMut, Builder, Counters, DeviceBuffer, Error, HostBuffer, Match, Message,
    OwnedBuffer, Pod, RawBuffer, Request, Result, Scope, SharedEndpoint, Status, To,
};

/// Sends and receives tagged messages, by MPI's point-to-point rules.
///
/// A message matches the oldest receive that takes its space, source and tag, and messages
/// between two endpoints never overtake each other. A peer is a number: its rank, or what
/// [`connect`](Self::connect) or a [`Status`] gave.
///
/// Work moves only during calls, unless the [`Setting`](crate::Setting) `NEARWIRE_PROGRESS_THREAD`
/// is on. An endpoint can pass between threads, and
/// [`into_shared`](Self::into_shared) makes one that many can use at once. Dropping it withdraws
/// pending operations; sends that have completed can still be received.
pub struct Endpoint {
    engine: Guarded<Engine>,
    /// With a progress thread the engine is here instead.
    owner: Guarded<Owner>,
    address: Address,
    rank: usize,
    size: usize,
}

impl Endpoint {
    pub(crate) fn new(core: Core) -> Result<Self> {
        let (address, rank, size) = (core.address(), core.env.rank, core.env.size);
        let has_thread = core.env.settings.progress_thread;
        let (engine, owner) = (Guarded::new(Engine::new(core)), Guarded::empty());
        let mut endpoint = Self { engine, owner, address, rank, size };
        if has_thread {
            endpoint.owner = endpoint.take_owner();
            endpoint.owner.get()?.shared.keep_background()?;
        }
        Ok(endpoint)
    }

    /// The engine, if it needs no lock.
    #[inline(always)]
    pub(super) fn own_engine(&mut self) -> Option<&mut Engine> {
        self.engine.usable()
    }

    /// Makes a call. The test for a fork is also the one for a progress thread.
    #[inline(always)]
    pub(super) fn with<T>(&mut self, call: impl FnOnce(Result<&mut Engine>) -> T) -> T {
        match self.engine.usable() {
            Some(engine) => call(Ok(engine)),
            None => self.with_lock(call),
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn with_lock<T>(&self, call: impl FnOnce(Result<&mut Engine>) -> T) -> T {
        match self.owner.get() {
            Ok(owner) => owner.shared.lend(|engine| call(Ok(engine))),
            Err(error) => call(Err(error)),
        }
    }

    #[inline]
    fn with_core<T>(&self, call: impl FnOnce(&Core) -> T) -> Result<T> {
        match self.engine.get() {
            Ok(engine) => Ok(call(&engine.core)),
            Err(_) => self.with_lock(|engine| Ok(call(&engine?.core))),
        }
    }

    // The short calls have their locked forms apart, so that the plain ones are still inlined whole.
    #[cold]
    #[inline(never)]
    fn send_with_lock(&self, raw: RawBuffer, to: To) -> Result<Status> {
        self.with_lock(|engine| engine?.send(&raw, &to))
    }

    #[cold]
    #[inline(never)]
    fn receive_with_lock(&self, raw: RawBuffer, from: Match) -> Result<Status> {
        self.with_lock(|engine| engine?.receive_soon(&raw, &from))
    }

    #[cfg(feature = "fuzz")]
    pub(crate) fn core(&mut self) -> Result<&mut Core> {
        self.engine.get_mut().map(|engine| &mut engine.core)
    }

    pub(super) fn take_owner(&mut self) -> Guarded<Owner> {
        match self.engine.take() {
            Some(engine) => Guarded::new(Owner::new(engine)),
            None => std::mem::replace(&mut self.owner, Guarded::empty()),
        }
    }

    /// Joins the ranks that this process's launcher started. See [`Builder::launch`].
    pub fn join() -> Result<Self> {
        Builder::new().launch().open()
    }

    /// Joins a job by name. See [`Builder::job`].
    pub fn join_job(name: &str, rank: usize, size: usize) -> Result<Self> {
        Builder::new().job(name, rank, size).open()
    }

    /// Opens an endpoint that is in no job, to [`connect`](Self::connect) by address.
    pub fn open() -> Result<Self> {
        Builder::new().open()
    }

    /// For other settings than those of the environment.
    pub fn builder() -> Builder {
        Builder::new()
    }

    /// Its number in its job, which is also the peer number that reaches itself.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks in its job; 1 if it is in none.
    pub fn size(&self) -> usize {
        self.size
    }

    /// What another endpoint needs to connect to this one.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Connects, unless that is done already, and returns the peer's number. The other side need
    /// not be in the library, and need not connect in turn to receive or to answer.
    pub fn connect(&mut self, address: &Address) -> Result<usize> {
        self.with(|engine| engine?.core.connect(address))
    }

    /// Ends a connection. Pending operations with that peer fail on both sides; sends that have
    /// completed can still be received there.
    pub fn disconnect(&mut self, peer: usize) -> Result<()> {
        self.with(|engine| engine?.disconnect(peer))
    }

    /// The numbers of the peers that are connected now, without its own.
    pub fn peers(&mut self) -> Result<Vec<usize>> {
        self.with(|engine| engine.map(Engine::peers))
    }

    /// Sends a message, and returns once the receiver can get it without this process. That is at
    /// once for a short host message, and otherwise when a receive has taken it.
    #[inline]
    pub fn send<B: Buffer + ?Sized>(&mut self, buffer: &B, to: To) -> Result<Status> {
        let raw = source(buffer);
        match self.engine.usable() {
            Some(engine) => engine.send(&raw, &to),
            None => self.send_with_lock(raw, to),
        }
    }

    /// Receives a message into the start of `buffer`. A longer message fills the buffer and is
    /// [`ErrorKind::Truncated`](crate::ErrorKind::Truncated).
    #[inline]
    pub fn recv<B: BufferMut + ?Sized>(&mut self, buffer: &mut B, from: Match) -> Result<Status> {
        let raw = target(buffer);
        match self.engine.usable() {
            Some(engine) => engine.receive_soon(&raw, &from),
            None => self.receive_with_lock(raw, from),
        }
    }

    /// Receives a message of any length into a new vector.
    pub fn recv_vec<T: Pod>(&mut self, from: Match) -> Result<(Vec<T>, Status)> {
        self.with(|engine| engine?.receive_vec(&from))
    }

    /// Starts a send that owns its buffer. Any error is the request's result.
    #[inline]
    pub fn isend<B: OwnedBuffer>(&mut self, buffer: B, to: To) -> Request<B> {
        match self.engine.usable() {
            Some(engine) => Request::send(Ok(engine), buffer, &to),
            None => self.with_lock(move |engine| Request::send(engine, buffer, &to)),
        }
    }

    /// Starts a receive that owns its buffer. Any error is the request's result.
    ///
    /// ```
    /// # use nearwire::{Endpoint, from, to};
    /// let mut endpoint = Endpoint::open()?;
    /// let mut request = endpoint.irecv(vec![0_u32; 100_000], from(0));
    /// endpoint.send(&vec![7_u32; 100_000], to(0))?;
    /// endpoint.wait(&mut request)?;
    /// assert_eq!(request.into_buffer().unwrap()[99_999], 7);
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    #[inline]
    pub fn irecv<B: OwnedBuffer + BufferMut>(&mut self, buffer: B, from: Match) -> Request<B> {
        match self.engine.usable() {
            Some(engine) => Request::receive(Ok(engine), buffer, &from),
            None => self.with_lock(move |engine| Request::receive(engine, buffer, &from)),
        }
    }

    /// Waits for a request to end.
    pub fn wait<B: OwnedBuffer>(&mut self, request: &mut Request<B>) -> Result<Status> {
        match self.engine.usable() {
            Some(engine) => engine.finish_request(request),
            None => self.with_lock(|engine| engine?.finish_request(request)),
        }
    }

    /// Waits for a request for this long at most. After `None` it goes on.
    pub fn wait_for<B: OwnedBuffer>(
        &mut self,
        request: &mut Request<B>,
        timeout: Duration,
    ) -> Option<Result<Status>> {
        self.with(|engine| {
            engine.map_or_else(|it| Some(Err(it)), |it| it.wait_request(request, Some(timeout)))
        })
    }

    /// Waits until one of the requests has ended, and returns its index. `None` if the time is up
    /// or there are no requests.
    pub fn wait_any<B: OwnedBuffer>(
        &mut self,
        requests: &mut [Request<B>],
        timeout: Option<Duration>,
    ) -> Result<Option<usize>> {
        self.with(|engine| engine?.wait_any(requests, timeout))
    }

    /// Makes progress without waiting, and gives a request's result if it has ended.
    pub fn test<B: OwnedBuffer>(&mut self, request: &mut Request<B>) -> Option<Result<Status>> {
        self.with(|engine| engine.map_or_else(|it| Some(Err(it)), |it| it.test_request(request)))
    }

    /// Withdraws what is unclaimed of a request, without the peer's help. It then ends as
    /// [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled), unless it was too late.
    ///
    /// A cancelled receive leaves its message for the next one. A send that is cancelled after a
    /// receive has matched it fails that receive.
    pub fn cancel<B: OwnedBuffer>(&mut self, request: &Request<B>) -> Result<()> {
        self.with(|engine| engine?.cancel_request(request))
    }

    /// Runs operations on borrowed buffers side by side. If `work` succeeds they are all waited
    /// for, and the first error that it has not seen is returned. If it fails or panics they are
    /// cancelled.
    ///
    /// ```
    /// # use nearwire::{Endpoint, from, to};
    /// let mut endpoint = Endpoint::open()?;
    /// let (mine, mut theirs) = (vec![1_u8; 1 << 20], vec![0_u8; 1 << 20]);
    /// endpoint.scope(|scope| {
    ///     scope.irecv(&mut theirs, from(0));
    ///     scope.isend(&mine, to(0));
    ///     Ok(())
    /// })?;
    /// assert_eq!(mine, theirs);
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    #[inline]
    pub fn scope<'env, T>(
        &mut self,
        work: impl for<'scope> FnOnce(&mut Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        let mut scope = Scope::new(self);
        let value = work(&mut scope)?;
        scope.wait_all().map(|()| value)
    }

    /// Waits for a message, and claims it without receiving it.
    pub fn probe(&mut self, from: Match) -> Result<Message> {
        self.with(|engine| engine?.look_for("probe of", &from, Engine::claim))
    }

    /// Claims a message if one has come.
    pub fn try_probe(&mut self, from: Match) -> Result<Option<Message>> {
        self.with(|engine| engine?.try_look_for(&from, Engine::claim))
    }

    /// Waits for a message, and leaves it for any receive.
    pub fn peek(&mut self, from: Match) -> Result<Status> {
        self.with(|engine| engine?.look_for("probe of", &from, Engine::peek))
    }

    /// Says whether a message has come, and leaves it for any receive.
    pub fn try_peek(&mut self, from: Match) -> Result<Option<Status>> {
        self.with(|engine| engine?.try_look_for(&from, Engine::peek))
    }

    /// Waits until every rank of the job has called this. It fails once a rank has been lost.
    pub fn barrier(&mut self) -> Result<()> {
        self.with(|engine| engine?.meet(None))
    }

    /// The same, for this long at most. After a timeout, the next call goes on with this barrier.
    pub fn barrier_for(&mut self, timeout: Duration) -> Result<()> {
        self.with(|engine| engine?.meet(Some(timeout)))
    }

    /// Moves pending operations on, without waiting.
    pub fn progress(&mut self) -> Result<()> {
        self.with(|engine| engine.map(Engine::settle))
    }

    /// A descriptor for event loops. See [`arm`](Self::arm).
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        let own = self.engine.get().map(|engine| &engine.core.env.port);
        let port = own.or_else(|_| self.owner.get().map(|owner| &owner.port))?;
        port.descriptor().map_err(Error::of_system)
    }

    /// Has the [`descriptor`](Self::descriptor) become readable when a call could make progress.
    /// Call it last before waiting on that. Returns the longest that the caller may wait, if there
    /// is a limit: zero if there is work already, and short while a GPU copy is under way.
    pub fn arm(&mut self) -> Result<Option<Duration>> {
        let Some(engine) = self.engine.usable() else { return self.owner.get()?.shared.arm() };
        if engine.progress() {
            return Ok(Some(Duration::ZERO));
        }
        Ok(engine.core.arm_descriptor()?.into_iter().chain(engine.until_completion()).min())
    }

    /// Allocates `len` zeroed values in the shared heap, in whole pages. This costs system calls
    /// and page faults, so keep a buffer for many messages.
    ///
    /// ```
    /// let endpoint = nearwire::Endpoint::open()?;
    /// let mut samples = endpoint.alloc::<f32>(1 << 20)?;
    /// samples.fill(0.5);
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<HostBuffer<T>> {
        self.with_core(|_| ()).and_then(|()| HostBuffer::new(len))
    }

    /// Allocates memory on the GPU with this ordinal, of the kind that takes the best rung. The
    /// application must have initialised its driver.
    pub fn alloc_device(&self, gpu: u32, len: usize) -> Result<DeviceBuffer> {
        self.with_core(|core| core.gpu.alloc_device(gpu, len))?
    }

    /// Makes what `cudaMallocAsync` allocates on this GPU from now on exportable, so that it goes
    /// by `gpu-ipc`. It replaces the device's current pool, for the whole process.
    pub fn make_pool_exportable(&self, gpu: u32) -> Result<()> {
        self.with_core(|core| core.gpu.make_pool_exportable(gpu))?
    }

    /// Has peers close what they keep open of the GPU allocation at `ptr`, without waiting for their
    /// leases to end. Once [`RawBuffer::ready`] has been used, this is also the call in which this
    /// process closes all that it keeps open of theirs, and so it waits for running kernels.
    pub fn release_device(&self, ptr: *const c_void) -> Result<()> {
        self.with_core(|core| core.gpu.release_device(ptr as u64, &core.env))
    }

    /// Whether a buffer is ordinary host memory, which no GPU driver knows; pinned and managed
    /// memory are not. It may then be stated as [`RawBuffer::host`], which saves asking again.
    #[inline]
    pub fn is_host_memory(&self, buffer: RawBuffer) -> Result<bool> {
        self.with_core(move |core| core.gpu.is_host_memory(&buffer))
    }

    /// Says which GPU drivers this process has, or what is missing.
    pub fn describe_gpus(&self) -> Result<String> {
        self.with_core(|core| core.gpu.describe_gpus())
    }

    /// What it has carried, and what was refused.
    pub fn counters(&self) -> Result<Counters> {
        self.with_core(|core| core.env.counters.clone())
    }

    /// Turns it into one that many threads can use at once. Its requests stay good.
    pub fn into_shared(self) -> SharedEndpoint {
        SharedEndpoint::new(self)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Some(engine) = self.engine.take() {
            engine.close();
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("rank", &self.rank)
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}
