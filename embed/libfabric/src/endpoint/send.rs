//! Starting sends, injects, reads and writes.

use nearwire::{To, from, to};

use super::core::Ep;
use super::ops::Op;
use super::report::Report;
use super::rma::Remote;
use crate::abi::*;
use crate::failure::{Result, code};
use crate::memory::{Pieces, Scratch, Span};
use crate::shared::Shared;
use crate::space;

/// The longest inject. It always fits a lane, so that none is left half sent. Longer messages gain
/// little from being injected, and those on a GPU would lose their direct rungs.
pub const INJECT_SIZE: usize = 256;
/// How often a full lane is tried before its first message is kept. Its reader is often just late.
const TRIES: u32 = 16;
/// `MPI_Send` injects too, so without a limit a loop of those could use up the machine's memory.
const MOST_KEPT: usize = 1 << 18;
/// A message is known to have been delivered only once a receive has it, so that serves for both.
const AWAITS_RECEIVE: u64 = FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
/// The flags that no send or write may have.
pub const UNSUPPORTED: u64 = FI_FENCE | FI_TRIGGER | FI_COMMIT_COMPLETE;

#[derive(Clone, Copy, Debug)]
pub struct Send {
    pub address: u64,
    /// `None` for an untagged message.
    pub tag: Option<u64>,
    pub data: Option<u64>,
}

impl Send {
    #[inline(always)]
    fn to(&self, peer: usize) -> To {
        let to = to(peer).data(self.data.unwrap_or(0) as u32);
        match self.tag {
            Some(tag) => to.space(space::TAGGED).tag(tag),
            None => to.space(space::UNTAGGED).tag(self.data.is_some().into()),
        }
    }

    #[inline(always)]
    fn kind(&self) -> u64 {
        FI_SEND | if self.tag.is_some() { FI_TAGGED } else { FI_MSG }
    }
}

impl Ep {
    #[inline(always)]
    pub fn send(
        &mut self,
        shared: &mut Shared,
        pieces: Pieces,
        send: Send,
        (context, flags): (usize, u64),
    ) -> Result {
        let report = self.reporter.report(send.kind(), (context, flags));
        let to = match self.peers.get(&mut self.endpoint, shared, send.address) {
            Ok(peer) => send.to(peer),
            Err(failure) => return self.reporter.refuse(shared, report, failure),
        };
        const UNUSUAL: u64 = FI_INJECT | AWAITS_RECEIVE | UNSUPPORTED;
        if flags & UNUSUAL != 0 {
            return self.send_unusual(shared, pieces, to, report, flags);
        }
        let (buffer, is_host) = pieces.buffer(&self.endpoint);
        if is_host && self.endpoint.try_send(buffer, to).is_some() {
            self.reporter.succeed(shared, report.entry());
        } else {
            self.start_send(shared, buffer, to, Op::Send(report, pieces));
        }
        Ok(())
    }

    #[inline(never)]
    fn send_unusual(
        &mut self,
        shared: &mut Shared,
        pieces: Pieces,
        to: To,
        report: Report,
        flags: u64,
    ) -> Result {
        check(flags, &pieces)?;
        let to = if flags & AWAITS_RECEIVE != 0 { to.synchronous() } else { to };
        if flags & FI_INJECT == 0 {
            self.start_send(shared, pieces.buffer(&self.endpoint).0, to, Op::Send(report, pieces));
            return Ok(());
        }
        match Scratch::injected(&mut self.endpoint, &pieces) {
            Ok(mut copy) => self.start_send(shared, copy.buffer(), to, Op::SendCopy(report, copy)),
            Err(failure) => return self.reporter.refuse(shared, report, failure),
        }
        Ok(())
    }

    /// Returns whether the message was kept. It has no completion, so a failure is the call's.
    ///
    /// One that cannot be left with its receiver is kept as a copy, since `FI_EAGAIN` would make
    /// `MPI_Isend` wait for that receiver. The caller takes it to be sent, and may never call
    /// again, so the domain's courier sees it off.
    #[inline(always)]
    pub fn inject(&mut self, shared: &mut Shared, span: Span, send: Send) -> Result<bool> {
        if span.len > INJECT_SIZE {
            return Err(FI_EMSGSIZE);
        }
        let peer =
            self.peers.get(&mut self.endpoint, shared, send.address).map_err(|it| it.code)?;
        let (to, (buffer, is_host)) = (send.to(peer), span.buffer(&self.endpoint));
        let is_kept = !(is_host && self.endpoint.try_send(buffer, to).is_some())
            && self.inject_slowly(shared, span, to)?;
        self.reporter.succeed(shared, Report { context: 0, flags: send.kind() }.entry());
        Ok(is_kept)
    }

    #[inline(never)]
    fn inject_slowly(&mut self, shared: &mut Shared, span: Span, to: To) -> Result<bool> {
        self.progress(shared);
        let (buffer, is_host) = span.buffer(&self.endpoint);
        for _ in 0..if is_host && self.kept == 0 { TRIES } else { 0 } {
            if self.endpoint.try_send(buffer, to).is_some() {
                return Ok(false);
            }
            std::thread::yield_now();
            self.progress(shared);
        }
        let mut copy =
            Scratch::injected(&mut self.endpoint, &Pieces::one(span)).map_err(|it| it.code)?;
        let (index, buffer, op) = (self.ops.next(), copy.buffer(), Op::Kept(copy));
        if let Some((_, ended)) = self.ops.send(&mut self.endpoint, buffer, to, op) {
            return ended.map(|_| false).map_err(code);
        }
        self.kept += 1;
        // One that its peer has seen waits for its receive, so trying it again would not help.
        if self.kept > MOST_KEPT && self.endpoint.cancel_unmatched(index).map_err(code)? {
            return Err(FI_EAGAIN);
        }
        Ok(true)
    }

    /// `flags` has `FI_READ` or `FI_WRITE`.
    pub fn transfer(
        &mut self,
        shared: &mut Shared,
        pieces: Pieces,
        remote: Remote,
        (context, flags): (usize, u64),
    ) -> Result {
        let (is_write, kept) = (flags & FI_WRITE != 0, FI_READ | FI_WRITE | FI_COMPLETION);
        let flags = if is_write { flags } else { flags & !FI_INJECT };
        check(flags, &pieces)?;
        if self.rma.is_full() {
            self.progress(shared);
            return Err(FI_EAGAIN);
        }
        let report = Report { context, flags: FI_RMA | flags & kept };
        let prepared =
            self.peers.get(&mut self.endpoint, shared, remote.address).and_then(|peer| {
                let copy = (flags & FI_INJECT != 0)
                    .then(|| Scratch::injected(&mut self.endpoint, &pieces));
                Ok((peer, copy.transpose()?))
            });
        let (peer, mut copy) = match prepared {
            Ok(prepared) => prepared,
            Err(failure) => return self.reporter.refuse(shared, report, failure),
        };
        let (name, mut request) = self.rma.begin(remote, pieces.span.len as u64, is_write);
        let reply = from(peer).space(space::REPLY).tag(name);
        if is_write {
            let buffer = copy.as_mut().map(Scratch::buffer);
            let buffer = buffer.unwrap_or_else(|| pieces.buffer(&self.endpoint).0);
            let op = Op::Write(report, Box::new((reply, pieces, copy.unwrap_or_default())));
            self.start_send(shared, buffer, to(peer).space(space::WRITTEN).tag(name), op);
        } else {
            let index = self.ops.next();
            self.receive_into(shared, pieces, reply, report);
            // Its buffer was refused, so nothing would take the peer's bytes.
            if self.ops.get(index).is_none() {
                return Ok(());
            }
        }
        // If this cannot be sent the peer is lost, which also ends the operation above.
        let to = to(peer).space(space::REQUEST).tag(name).data(remote.data.unwrap_or(0) as u32);
        self.start_send(shared, request.buffer(), to, Op::Owed(request));
        Ok(())
    }
}

/// Checks the flags of a send or a write.
fn check(flags: u64, pieces: &Pieces) -> Result {
    match flags {
        _ if flags & UNSUPPORTED != 0 => Err(FI_EBADFLAGS),
        _ if flags & FI_INJECT != 0 && pieces.span.len > INJECT_SIZE => Err(FI_EMSGSIZE),
        _ => Ok(()),
    }
}
