//! Operations that own their buffers, and so can be dropped or forgotten at any time.
#![allow(unsafe_code, reason = "keeps a buffer untouched while the library uses its bytes")]

use std::fmt;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use nearwire_shm::linux::fork;
use rustc_hash::FxHashMap;

use super::awaited::Due;
use super::engine::Engine;
use super::op::{Parked, Started};
use crate::buffer::{source, target};
use crate::{BufferMut, Error, Match, OwnedBuffer, RawBuffer, Result, Status, To};

type Dropped = Vec<(usize, Box<dyn Parked>)>;

/// Where the buffers of dropped requests wait until their endpoint has finished with them.
#[derive(Debug)]
pub(super) struct Orphans {
    any: AtomicBool,
    /// `None` once the endpoint has closed and touches no buffer.
    dropped: Mutex<Option<Dropped>>,
    /// The futures that wait for that, by index.
    wakers: Mutex<FxHashMap<usize, Waker>>,
    epoch: u32,
}

impl Default for Orphans {
    fn default() -> Self {
        Self {
            any: AtomicBool::new(false),
            dropped: Mutex::new(Some(Vec::new())),
            wakers: Mutex::default(),
            epoch: fork::epoch(),
        }
    }
}

// `any` is only a hint, so it is Relaxed; the lock orders the list.
impl Orphans {
    #[inline(always)]
    pub fn has_any(&self) -> bool {
        self.any.load(Relaxed)
    }

    fn lock(&self) -> MutexGuard<'_, Option<Dropped>> {
        self.dropped.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn take(&self) -> Dropped {
        let mut dropped = self.lock();
        self.any.store(false, Relaxed);
        dropped.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub fn close(&self) {
        let buffers = self.lock().take();
        drop(buffers);
        let wakers = std::mem::take(&mut *self.wakers());
        Due { wakers: wakers.into_values().collect(), spent: Vec::new() }.run();
    }

    fn wakers(&self) -> MutexGuard<'_, FxHashMap<usize, Waker>> {
        self.wakers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the endpoint has closed. If not, `waker` is woken when it has.
    pub fn poll_closed(&self, index: usize, waker: Waker) -> bool {
        // Registered before looking, so that `close` cannot fall between the two.
        let earlier = self.wakers().insert(index, waker);
        drop(earlier);
        let closed = self.is_closed();
        let unneeded = closed.then(|| self.wakers().remove(&index));
        drop(unneeded);
        closed
    }

    /// In a forked child the buffers are copies that nobody touches.
    fn is_closed(&self) -> bool {
        self.epoch != fork::epoch() || self.lock().is_none()
    }

    pub fn leave(&self, index: usize, buffer: Box<dyn Parked>) {
        if self.epoch == fork::epoch()
            && let Some(dropped) = &mut *self.lock()
        {
            dropped.push((index, buffer));
            self.any.store(true, Relaxed);
        }
    }
}

/// A buffer whose bytes are in use. As `MaybeUninit`, moving it asserts nothing about them.
struct InUse<B>(MaybeUninit<B>);

impl<B> Drop for InUse<B> {
    fn drop(&mut self) {
        // SAFETY: it is always initialised.
        unsafe { self.0.assume_init_drop() };
    }
}

enum Progress {
    Pending(usize, Arc<Orphans>),
    Done(Result<Status>),
}

/// A send or a receive in progress, with its buffer. [`Endpoint::wait`](crate::Endpoint::wait)
/// gives its result, and then [`into_buffer`](Self::into_buffer) the buffer.
///
/// Dropping a pending receive cancels it, and leaves a message that is still arriving for the next
/// one. A dropped send goes on for as long as its endpoint is used. Either way the endpoint frees
/// the buffer when no copy can touch it any more.
#[must_use = "a dropped receive is cancelled, and a dropped send's result is lost"]
pub struct Request<B: OwnedBuffer> {
    /// `None` only while the request is taken apart.
    buffer: Option<InUse<B>>,
    progress: Progress,
}

impl<B: OwnedBuffer> Request<B> {
    #[inline(always)]
    pub(super) fn send(engine: Result<&mut Engine>, buffer: B, to: &To) -> Self {
        Self::start(
            engine,
            buffer,
            |it| source(it),
            #[inline(always)]
            |engine, raw, owned| engine.start_send(raw, to, owned),
        )
    }

    #[inline(always)]
    pub(super) fn receive(engine: Result<&mut Engine>, buffer: B, from: &Match) -> Self
    where
        B: BufferMut,
    {
        Self::start(
            engine,
            buffer,
            target,
            #[inline(always)]
            |engine, raw, owned| engine.start_receive(raw, from, owned),
        )
    }

    #[inline(always)]
    pub(super) fn start(
        engine: Result<&mut Engine>,
        buffer: B,
        raw: impl FnOnce(&mut B) -> RawBuffer,
        start: impl FnOnce(&mut Engine, &RawBuffer, bool) -> Started,
    ) -> Self {
        let mut buffer = InUse(MaybeUninit::new(buffer));
        // SAFETY: it has just been initialised.
        let raw = raw(unsafe { buffer.0.assume_init_mut() });
        let progress = match engine {
            Err(error) => Progress::Done(Err(error)),
            Ok(engine) => match start(engine, &raw, raw.contained) {
                Started::Done(result) => Progress::Done(result),
                Started::Pending(index) => Progress::Pending(index, Arc::clone(&engine.orphans)),
            },
        };
        Self { buffer: Some(buffer), progress }
    }

    /// Where it stands with `engine`.
    #[inline]
    pub(super) fn with(&self, engine: &Engine) -> Result<Started> {
        self.at(&engine.orphans)
    }

    /// Where it stands with the endpoint that has these orphans.
    #[inline]
    pub(super) fn at(&self, orphans: &Arc<Orphans>) -> Result<Started> {
        match &self.progress {
            Progress::Done(result) => Ok(Started::Done(result.clone())),
            Progress::Pending(index, home) if Arc::ptr_eq(home, orphans) => {
                Ok(Started::Pending(*index))
            }
            Progress::Pending(..) => {
                Err(Error::invalid("this request belongs to another endpoint"))
            }
        }
    }

    /// Takes a pending one apart, for a caller that gives its index and buffer to the engine.
    pub(super) fn into_parts(mut self) -> Option<(usize, Box<dyn Parked>)> {
        let Progress::Pending(index, _) = self.progress else { return None };
        Some((index, Box::new(self.buffer.take()?)))
    }

    /// Notes the result that has been collected for it.
    #[inline]
    pub(super) fn settle(&mut self, result: &Result<Status>) {
        self.progress = Progress::Done(result.clone());
    }

    /// Its result, once a test or a wait has seen it end.
    pub fn result(&self) -> Option<Result<Status>> {
        match &self.progress {
            Progress::Done(result) => Some(result.clone()),
            Progress::Pending(..) => None,
        }
    }

    /// The buffer, once the request has been seen to end or its endpoint has closed. Until then
    /// the request comes back.
    pub fn into_buffer(mut self) -> Result<B, Self> {
        let in_use = matches!(&self.progress, Progress::Pending(_, home) if !home.is_closed());
        match self.buffer.take_if(|_| !in_use) {
            // SAFETY: it is initialised, and its `InUse` is not dropped.
            Some(buffer) => Ok(unsafe { ManuallyDrop::new(buffer).0.assume_init_read() }),
            None => Err(self),
        }
    }
}

impl<B: OwnedBuffer> Drop for Request<B> {
    #[inline]
    fn drop(&mut self) {
        if let Progress::Pending(index, home) = &self.progress
            && let Some(buffer) = self.buffer.take()
        {
            home.leave(*index, Box::new(buffer));
        }
    }
}

impl<B: OwnedBuffer> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("result", &self.result()).finish_non_exhaustive()
    }
}
