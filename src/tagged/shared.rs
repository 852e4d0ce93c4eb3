//! An endpoint for many threads and tasks.

use std::ffi::c_void;
use std::time::Duration;

use super::calls::Calls;
use super::engine::Engine;
use super::turns::{Owner, Shared};
use crate::buffer::{source, target};
use crate::guard::Guarded;
use crate::{
    Address, Buffer, BufferMut, Counters, DeviceBuffer, Endpoint, HostBuffer, Match, Message,
    OwnedBuffer, Pod, RawBuffer, Request, Result, Status, To,
};

/// An [`Endpoint`] that many threads and async tasks can use at once. Each method does what the one
/// of the same name does there.
///
/// # Futures
///
/// The methods whose names end in `_async` start their operation at once, and return a future that
/// borrows nothing and runs on any executor. While one is pending, a thread of the library's own
/// moves it on, and sleeps when there is nothing to do. Dropping the endpoint ends those that are
/// pending with [`ErrorKind::Withdrawn`](crate::ErrorKind::Withdrawn).
pub struct SharedEndpoint {
    owner: Guarded<Owner>,
    address: Address,
    rank: usize,
    size: usize,
}

impl SharedEndpoint {
    pub(super) fn new(mut endpoint: Endpoint) -> Self {
        let (address, rank, size) = (endpoint.address(), endpoint.rank(), endpoint.size());
        Self { owner: endpoint.take_owner(), address, rank, size }
    }

    pub(super) fn owner(&self) -> Result<&Owner> {
        self.owner.get()
    }

    pub(super) fn calls(&self) -> Result<&Shared> {
        self.owner().map(|owner| &*owner.shared)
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
        let started = &mut None;
        loop {
            if let Some(peer) = self.try_connect(address, started)? {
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
        self.calls()?.with(|engine| engine.core.gpu.alloc_device(gpu, len))
    }

    /// See [`Endpoint::make_pool_exportable`].
    pub fn make_pool_exportable(&self, gpu: u32) -> Result<()> {
        self.calls()?.with(|engine| engine.core.gpu.make_pool_exportable(gpu))
    }

    /// See [`Endpoint::release_device`].
    pub fn release_device(&self, ptr: *const c_void) -> Result<()> {
        self.calls().map(|mut calls| {
            calls.with(|engine| engine.core.gpu.release_device(ptr as u64, &engine.core.env))
        })
    }

    /// See [`Endpoint::is_host_memory`].
    pub fn is_host_memory(&self, buffer: RawBuffer) -> Result<bool> {
        Ok(self.calls()?.with(|engine| engine.core.gpu.is_host_memory(&buffer)))
    }

    /// See [`Endpoint::describe_gpus`].
    pub fn describe_gpus(&self) -> Result<String> {
        Ok(self.calls()?.with(|engine| engine.core.gpu.describe_gpus()))
    }

    /// See [`Endpoint::counters`].
    pub fn counters(&self) -> Result<Counters> {
        Ok(self.calls()?.with(|engine| engine.core.env.counters.clone()))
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
