//! The interfaces for tagged messages.
#![allow(unsafe_code, reason = "a submitted operation takes a raw buffer")]

use anyhow::{Context, Result};
use nearwire::{BufferMut, Endpoint, RawBuffer, Request, SharedEndpoint, Status, from, to};
use tokio::runtime::{Builder, Runtime};

use crate::{Buffers, Interface};

/// Requests that own their buffers.
pub struct Posted(pub Endpoint, pub Vec<Request<Vec<u8>>>);

impl Posted {
    fn each(
        &mut self,
        buffers: &mut Buffers,
        start: impl Fn(&mut Endpoint, Vec<u8>, usize) -> Request<Vec<u8>>,
    ) -> Result<()> {
        let (peer, Self(endpoint, requests)) = (1 - self.rank(), self);
        requests.extend(buffers.drain(..).map(|buffer| start(endpoint, buffer, peer)));
        for mut request in requests.drain(..) {
            endpoint.wait(&mut request)?;
            buffers.extend(request.into_buffer());
        }
        Ok(())
    }
}

impl Interface for Posted {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn send(&mut self, buffers: &mut Buffers) -> Result<()> {
        self.each(buffers, |endpoint, buffer, peer| endpoint.isend(buffer, to(peer)))
    }

    fn recv(&mut self, buffers: &mut Buffers) -> Result<()> {
        self.each(buffers, |endpoint, buffer, peer| endpoint.irecv(buffer, from(peer)))
    }
}

/// Raw buffers, and a queue of completions.
pub struct Submitted(pub Endpoint);

impl Submitted {
    fn each(
        &mut self,
        buffers: &mut Buffers,
        start: impl Fn(&mut Endpoint, RawBuffer, usize) -> Option<nearwire::Result<Status>>,
    ) -> Result<()> {
        let (peer, mut pending) = (1 - self.rank(), 0);
        for buffer in buffers {
            // SAFETY: it is left alone until its operation has ended, or the process does.
            let ended = start(&mut self.0, unsafe { buffer.raw_mut() }, peer).transpose()?;
            pending += usize::from(ended.is_none());
        }
        for _ in 0..pending {
            self.0.poll_for(None)?.context("no completion came")?.result?;
        }
        Ok(())
    }
}

impl Interface for Submitted {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn send(&mut self, buffers: &mut Buffers) -> Result<()> {
        self.each(buffers, |endpoint, buffer, peer| endpoint.submit_send(buffer, to(peer), 0))
    }

    fn recv(&mut self, buffers: &mut Buffers) -> Result<()> {
        self.each(buffers, |endpoint, buffer, peer| endpoint.submit_recv(buffer, from(peer), 0))
    }
}

/// Blocking calls on an endpoint that threads could share.
pub struct Shared(pub SharedEndpoint);

impl Interface for Shared {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn send(&mut self, buffers: &mut Buffers) -> Result<()> {
        Ok(buffers.iter().try_for_each(|it| self.0.send(it, to(1 - self.rank())).map(drop))?)
    }

    fn recv(&mut self, buffers: &mut Buffers) -> Result<()> {
        Ok(buffers
            .iter_mut()
            .try_for_each(|it| self.0.recv(it, from(1 - self.rank())).map(drop))?)
    }
}

/// Futures, on a runtime with one thread.
pub struct Async(SharedEndpoint, Runtime);

impl Async {
    pub fn new(endpoint: SharedEndpoint) -> Result<Self> {
        Ok(Self(endpoint, Builder::new_current_thread().build()?))
    }

    fn each<F: Future<Output = (nearwire::Result<Status>, Vec<u8>)>>(
        &self,
        buffers: &mut Buffers,
        start: impl FnMut(Vec<u8>) -> F,
    ) -> Result<()> {
        self.1.block_on(async {
            for future in buffers.drain(..).map(start).collect::<Vec<_>>() {
                let (result, buffer) = future.await;
                buffers.push(result.map(|_| buffer)?);
            }
            Ok(())
        })
    }
}

impl Interface for Async {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn send(&mut self, buffers: &mut Buffers) -> Result<()> {
        self.each(buffers, |buffer| self.0.send_async(buffer, to(1 - self.rank())))
    }

    fn recv(&mut self, buffers: &mut Buffers) -> Result<()> {
        self.each(buffers, |buffer| self.0.recv_async(buffer, from(1 - self.rank())))
    }
}
