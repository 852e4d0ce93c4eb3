//! The endpoint of one thread.

use std::os::fd::BorrowedFd;

use super::lock::Owner;
use super::scope::Entry;
use crate::guard::Guarded;
use crate::link::{Core, Identity};
use crate::memory::Stated;
use crate::tagged::Engine;
use crate::{Builder, Scope, SharedEndpoint};

/// Sends and receives tagged messages, by MPI's point-to-point rules.
///
/// A message matches the oldest receive that takes its space, source and tag, and messages
/// between two endpoints never overtake each other. A peer is a number: its rank, or what
/// [`connect`](Self::connect) or a [`Status`] gave.
///
/// Work moves only during calls, unless the [`Setting`](crate::Setting) `NEARWIRE_PROGRESS_THREAD`
/// is on. An endpoint can pass between threads, and
/// [`into_shared`](Self::into_shared) makes one that many can use at once. Dropping it
/// [closes](Self::close) it; sends that have completed can still be received.
pub struct Endpoint {
    engine: Guarded<Engine>,
    /// With a progress thread the engine is here instead.
    owner: Guarded<Owner>,
    identity: Identity,
    /// The allocation that scopes use.
    pub(super) tickets: Vec<Entry>,
}

super::methods::endpoint_methods!(Endpoint, &mut Self);

impl Endpoint {
    pub(crate) fn new(core: Core) -> Result<Self> {
        let (identity, has_thread) = (Identity::of(&core), core.env.settings.progress_thread);
        let (engine, owner) = (Guarded::new(Engine::new(core)), Guarded::empty());
        let mut endpoint = Self { engine, owner, identity, tickets: Vec::new() };
        if has_thread {
            endpoint.owner = endpoint.take_owner();
            endpoint
                .owner
                .get()?
                .shared
                .keep_background()
                .map_err(|why| why.within("NEARWIRE_PROGRESS_THREAD is on"))?;
        }
        Ok(endpoint)
    }

    /// The engine, if it needs no lock.
    #[inline(always)]
    pub(crate) fn own_engine(&mut self) -> Option<&mut Engine> {
        self.engine.usable()
    }

    /// The test for a fork is also the one for a progress thread.
    #[inline(always)]
    pub(super) fn call<T>(&mut self, call: impl FnOnce(Result<&mut Engine>) -> T) -> T {
        call_inline!(self, |engine| call(engine))
    }

    #[cold]
    #[inline(never)]
    pub(super) fn call_with_lock<T>(&self, call: impl FnOnce(Result<&mut Engine>) -> T) -> T {
        match self.owner.get() {
            Ok(owner) => owner.shared.lend(|engine| call(Ok(engine))),
            Err(error) => call(Err(error)),
        }
    }

    #[inline]
    fn with_core<T>(&self, call: impl FnOnce(&Core) -> T) -> Result<T> {
        match self.engine.get() {
            Ok(engine) => Ok(call(&engine.core)),
            Err(_) => self.call_with_lock(|engine| Ok(call(&engine?.core))),
        }
    }

    /// The same buffer, stated to be host memory if that is quickly found out. For front ends
    /// whose callers state nothing, so that their messages take the quickest ways.
    #[doc(hidden)]
    #[inline(always)]
    pub fn stating(&mut self, raw: RawBuffer) -> RawBuffer {
        let is_plain = self.own_engine().is_some_and(|it| it.core.gpu.finds_plain(&raw));
        RawBuffer { stated: if is_plain { Stated::Host } else { raw.stated }, ..raw }
    }

    fn take_owner(&mut self) -> Guarded<Owner> {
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
        Ok(engine
            .core
            .arm_descriptor()?
            .into_iter()
            .chain(super::completions::longest_wait(engine))
            .min())
    }

    /// Turns it into one that many threads can use at once. Its requests stay good.
    pub fn into_shared(mut self) -> SharedEndpoint {
        SharedEndpoint { owner: self.take_owner(), identity: self.identity }
    }
}

#[cfg(feature = "sim")]
#[doc(hidden)]
impl Endpoint {
    /// Has it promise its messages past this many more exposures.
    pub fn promise_past(&mut self, exposures: usize) {
        let _ = self.briefly(|engine| engine.promise_past(exposures));
    }

    /// Whether it has no operation, transfer, message, claim or promise.
    pub fn holds_nothing(&mut self) -> bool {
        self.briefly(|engine| engine.holds_nothing()).unwrap_or(true)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.close_unless_panicking();
        if let Some(engine) = self.engine.take() {
            engine.close();
        }
    }
}
