//! An endpoint for many threads.
//!
//! Of the threads that wait, one *leads*: it makes progress and sleeps on the doorbell. The others
//! sleep on a condition variable until something has moved. Nobody sleeps with the lock.

use std::ffi::c_void;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nearwire_shm::Port;

use super::calls::{Calls, GaveUp};
use super::engine::Engine;
use super::envelope::Filter;
use crate::buffer::{source, target};
use crate::guard::Guarded;
use crate::link::{Pause, Waiter};
use crate::{
    Address, Buffer, BufferMut, Counters, DeviceBuffer, Endpoint, HostBuffer, Match, Message,
    OwnedBuffer, Pod, Request, Result, Status, To,
};

struct Turns {
    engine: Option<Box<Engine>>,
    has_leader: bool,
    leader_sleeps: bool,
    followers: usize,
}

struct Shared {
    turns: Mutex<Turns>,
    moved: Condvar,
    /// Threads that want the lock. Only a hint, so it is Relaxed.
    contenders: AtomicUsize,
    port: Arc<dyn Port>,
}

impl Turns {
    fn engine(&mut self) -> &mut Engine {
        self.engine.as_mut().expect("the engine is there until the endpoint is dropped")
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Turns> {
        self.contenders.fetch_add(1, Relaxed);
        let turns = self.turns.lock().unwrap_or_else(PoisonError::into_inner);
        self.contenders.fetch_sub(1, Relaxed);
        turns
    }

    fn rouse_followers(&self, turns: &Turns) {
        if turns.followers != 0 {
            self.moved.notify_all();
        }
    }

    /// Whoever has used the engine may have disarmed the doorbell, or ended the leader's wait.
    fn rouse_leader(&self, turns: &Turns) {
        if turns.leader_sleeps {
            self.port.interrupt();
        }
    }

    fn follow<'a>(
        &self,
        mut turns: MutexGuard<'a, Turns>,
        deadline: Option<Duration>,
    ) -> MutexGuard<'a, Turns> {
        self.rouse_leader(&turns);
        turns.followers += 1;
        let left = deadline.map_or(Duration::MAX, |at| at.saturating_sub(self.port.now()));
        let (mut turns, _) =
            self.moved.wait_timeout(turns, left).unwrap_or_else(PoisonError::into_inner);
        turns.followers -= 1;
        turns
    }

    fn lead<'a>(
        &'a self,
        mut turns: MutexGuard<'a, Turns>,
        waiter: &mut Waiter,
    ) -> MutexGuard<'a, Turns> {
        let moved = turns.engine().progress();
        let pause = if moved { Pause::Moved } else { turns.engine().core.pause(waiter) };
        if moved {
            waiter.stir();
        }
        if pause == Pause::Moved {
            self.rouse_followers(&turns);
        }
        if !matches!(pause, Pause::Yield | Pause::Sleep(_)) && self.contenders.load(Relaxed) == 0 {
            return turns;
        }
        turns.leader_sleeps = matches!(pause, Pause::Sleep(_));
        drop(turns);
        match pause {
            Pause::Sleep(limit) => self.port.sleep(limit),
            _ => self.port.yield_now(),
        }
        let mut turns = self.lock();
        turns.leader_sleeps = false;
        turns.engine().core.note_presence();
        turns
    }
}

impl Calls for &Shared {
    fn with<T>(&mut self, action: impl FnOnce(&mut Engine) -> T) -> T {
        let mut turns = self.lock();
        let answer = action(turns.engine());
        self.rouse_leader(&turns);
        self.rouse_followers(&turns);
        answer
    }

    /// No wait here is a dead end, since another thread may yet do the other half.
    fn until<T>(
        &mut self,
        deadline: Option<Duration>,
        _: impl Fn(&Engine) -> Option<Filter>,
        mut ready: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Result<T, GaveUp> {
        let (mut turns, mut waiter, mut leading) = (self.lock(), Waiter::until(deadline), false);
        let answer = loop {
            if let Some(answer) = ready(turns.engine()) {
                break Ok(answer);
            }
            if turns.engine().core.is_past(deadline) {
                break turns.engine().catch_up(&mut ready).ok_or(GaveUp::TimedOut);
            }
            leading |= !std::mem::replace(&mut turns.has_leader, true);
            turns =
                if leading { self.lead(turns, &mut waiter) } else { self.follow(turns, deadline) };
        };
        turns.has_leader &= !leading;
        self.rouse_leader(&turns);
        self.rouse_followers(&turns);
        answer
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let turns = self.turns.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Some(engine) = turns.engine.take() {
            engine.close();
        }
    }
}

/// An [`Endpoint`] that many threads can use at once. Each method does what the one of the same
/// name does there.
pub struct SharedEndpoint {
    shared: Guarded<Result<Shared>>,
    address: Address,
    rank: usize,
    size: usize,
}

impl SharedEndpoint {
    pub(super) fn new(endpoint: Endpoint) -> Self {
        let (address, rank, size) = (endpoint.address(), endpoint.rank(), endpoint.size());
        let shared = endpoint.into_engine().map(|engine| Shared {
            port: Arc::clone(&engine.core.port),
            turns: Mutex::new(Turns {
                engine: Some(engine),
                has_leader: false,
                leader_sleeps: false,
                followers: 0,
            }),
            moved: Condvar::new(),
            contenders: AtomicUsize::new(0),
        });
        Self { shared: Guarded::new(shared), address, rank, size }
    }

    fn calls(&self) -> Result<&Shared> {
        self.shared.get()?.as_ref().map_err(Clone::clone)
    }

    /// See [`Endpoint::rank`].
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// See [`Endpoint::size`].
    pub fn size(&self) -> usize {
        self.size
    }

    /// See [`Endpoint::address`].
    pub fn address(&self) -> Address {
        self.address
    }

    /// See [`Endpoint::connect`].
    pub fn connect(&self, address: &Address) -> Result<usize> {
        let mut calls = self.calls()?;
        let started = calls.port.now();
        loop {
            if let Some(peer) = calls.with(|engine| engine.core.try_connect(address, started))? {
                return Ok(peer);
            }
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// See [`Endpoint::disconnect`].
    pub fn disconnect(&self, peer: usize) -> Result<()> {
        self.calls()?.with(|engine| engine.disconnect(peer))
    }

    /// See [`Endpoint::peers`].
    pub fn peers(&self) -> Result<Vec<usize>> {
        Ok(self.calls()?.with(Engine::peers))
    }

    /// See [`Endpoint::send`].
    pub fn send<B: Buffer + ?Sized>(&self, buffer: &B, to: To) -> Result<Status> {
        self.calls()?.send(&source(buffer), &to)
    }

    /// See [`Endpoint::recv`].
    pub fn recv<B: BufferMut + ?Sized>(&self, buffer: &mut B, from: Match) -> Result<Status> {
        self.calls()?.receive(&target(buffer), &from)
    }

    /// See [`Endpoint::recv_vec`].
    pub fn recv_vec<T: Pod>(&self, from: Match) -> Result<(Vec<T>, Status)> {
        self.calls()?.receive_vec(&from)
    }

    /// See [`Endpoint::isend`].
    pub fn isend<B: OwnedBuffer>(&self, buffer: B, to: To) -> Request<B> {
        match self.calls() {
            Ok(mut calls) => calls.with(|engine| Request::send(Ok(engine), buffer, &to)),
            Err(error) => Request::send(Err(error), buffer, &to),
        }
    }

    /// See [`Endpoint::irecv`].
    pub fn irecv<B: OwnedBuffer + BufferMut>(&self, buffer: B, from: Match) -> Request<B> {
        match self.calls() {
            Ok(mut calls) => calls.with(|engine| Request::receive(Ok(engine), buffer, &from)),
            Err(error) => Request::receive(Err(error), buffer, &from),
        }
    }

    /// See [`Endpoint::wait`].
    pub fn wait<B: OwnedBuffer>(&self, request: &mut Request<B>) -> Result<Status> {
        self.calls()?.finish_request(request)
    }

    /// See [`Endpoint::wait_for`].
    pub fn wait_for<B: OwnedBuffer>(
        &self,
        request: &mut Request<B>,
        timeout: Duration,
    ) -> Option<Result<Status>> {
        self.calls()
            .map_or_else(|it| Some(Err(it)), |mut it| it.wait_request(request, Some(timeout)))
    }

    /// See [`Endpoint::wait_any`].
    pub fn wait_any<B: OwnedBuffer>(
        &self,
        requests: &mut [Request<B>],
        timeout: Option<Duration>,
    ) -> Result<Option<usize>> {
        self.calls()?.wait_any(requests, timeout)
    }

    /// See [`Endpoint::test`].
    pub fn test<B: OwnedBuffer>(&self, request: &mut Request<B>) -> Option<Result<Status>> {
        self.calls().map_or_else(|it| Some(Err(it)), |mut it| it.test_request(request))
    }

    /// See [`Endpoint::cancel`].
    pub fn cancel<B: OwnedBuffer>(&self, request: &Request<B>) -> Result<()> {
        self.calls()?.cancel_request(request)
    }

    /// See [`Endpoint::probe`].
    pub fn probe(&self, from: Match) -> Result<Message> {
        self.calls()?.look_for("probe of", &from, Engine::claim)
    }

    /// See [`Endpoint::try_probe`].
    pub fn try_probe(&self, from: Match) -> Result<Option<Message>> {
        self.calls()?.try_look_for(&from, Engine::claim)
    }

    /// See [`Endpoint::peek`].
    pub fn peek(&self, from: Match) -> Result<Status> {
        self.calls()?.look_for("probe of", &from, Engine::peek)
    }

    /// See [`Endpoint::try_peek`].
    pub fn try_peek(&self, from: Match) -> Result<Option<Status>> {
        self.calls()?.try_look_for(&from, Engine::peek)
    }

    /// See [`Endpoint::barrier`]. One thread at a time may be in it.
    pub fn barrier(&self) -> Result<()> {
        self.calls()?.meet(None)
    }

    /// See [`Endpoint::barrier_for`].
    pub fn barrier_for(&self, timeout: Duration) -> Result<()> {
        self.calls()?.meet(Some(timeout))
    }

    /// See [`Endpoint::progress`].
    pub fn progress(&self) -> Result<()> {
        self.calls().map(|mut calls| calls.with(Engine::settle))
    }

    /// See [`Endpoint::alloc`].
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<HostBuffer<T>> {
        self.calls().and_then(|_| HostBuffer::new(len))
    }

    /// See [`Endpoint::alloc_device`].
    pub fn alloc_device(&self, gpu: u32, len: usize) -> Result<DeviceBuffer> {
        self.calls()?.with(|engine| engine.core.alloc_device(gpu, len))
    }

    /// See [`Endpoint::make_pool_exportable`].
    pub fn make_pool_exportable(&self, gpu: u32) -> Result<()> {
        self.calls()?.with(|engine| engine.core.make_pool_exportable(gpu))
    }

    /// See [`Endpoint::release_device`].
    pub fn release_device(&self, ptr: *const c_void) -> Result<()> {
        self.calls().map(|mut calls| calls.with(|engine| engine.core.release_device(ptr as u64)))
    }

    /// See [`Endpoint::counters`].
    pub fn counters(&self) -> Result<Counters> {
        Ok(self.calls()?.with(|engine| engine.core.counters.clone()))
    }
}

impl std::fmt::Debug for SharedEndpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SharedEndpoint")
            .field("rank", &self.rank)
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}
