//! Sends, and injects, whose buffers are the caller's again when the call returns.

use nearwire::{To, to};

use super::finish::{Op, Report};
use super::{Ep, space};
use crate::abi::*;
use crate::domain::Shared;
use crate::failure::{Result, code};
use crate::memory::{Pieces, Span, gather};

/// The longest inject. It always fits a lane, so that none is left half sent. Longer messages gain
/// little from being injected, and those on a GPU would lose their direct rungs.
pub const INJECT_SIZE: usize = 256;
/// How many injects in a row are turned away before we find out whether waiting can help.
const REFUSALS: u32 = 16;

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
    fn report(&self, context: usize, flags: u64) -> Report {
        let kind = if self.tag.is_some() { FI_TAGGED } else { FI_MSG };
        Report { context, flags: FI_SEND | kind | flags & FI_COMPLETION }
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
        let report = send.report(context, flags | self.tx.forced);
        let to = match self.peer(shared, send.address) {
            Ok(peer) => send.to(peer),
            Err(failure) => return self.refuse(shared, report, failure),
        };
        const UNUSUAL: u64 = FI_INJECT | FI_MATCH_COMPLETE | FI_FENCE | FI_TRIGGER;
        let (&Pieces::One(span), 0) = (&pieces, flags & UNUSUAL) else {
            return self.send_unusual(shared, pieces, to, report, flags);
        };
        let (buffer, is_host) = span.buffer(&self.endpoint);
        if is_host && self.endpoint.try_send(buffer, to).is_some() {
            self.succeed(shared, report.entry());
        } else {
            self.start_send(shared, buffer, to, Op::Send(report));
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
        let to = if flags & FI_MATCH_COMPLETE != 0 { to.synchronous() } else { to };
        if let (&Pieces::One(span), 0) = (&pieces, flags & FI_INJECT) {
            self.start_send(shared, span.buffer(&self.endpoint).0, to, Op::Send(report));
            return Ok(());
        }
        match gather(&mut self.endpoint, &pieces) {
            Ok(mut copy) => self.start_send(shared, copy.buffer(), to, Op::SendCopy(report, copy)),
            Err(failure) => return self.refuse(shared, report, failure),
        }
        Ok(())
    }

    /// It has no completion, so any failure is the call's.
    #[inline(always)]
    pub fn inject(&mut self, shared: &mut Shared, span: Span, send: Send) -> Result {
        if span.len > INJECT_SIZE {
            return Err(FI_EMSGSIZE);
        }
        let to = send.to(self.peer(shared, send.address).map_err(|failure| failure.code)?);
        let (buffer, is_host) = span.buffer(&self.endpoint);
        match is_host && self.endpoint.try_send(buffer, to).is_some() {
            true => self.refusals = 0,
            false => self.inject_copy(shared, span, to, is_host)?,
        }
        self.succeed(shared, send.report(0, 0).entry());
        Ok(())
    }

    /// A full lane is `FI_EAGAIN`: kept here, the message would wait for our next call, which an
    /// MPI that takes it to be sent may never make. Only a message that has to wait for its receive
    /// is kept, because trying that again would not help.
    #[inline(never)]
    fn inject_copy(&mut self, shared: &mut Shared, span: Span, to: To, is_host: bool) -> Result {
        self.progress(shared);
        if is_host && self.refusals < REFUSALS {
            self.refusals += 1;
            return Err(FI_EAGAIN);
        }
        let copy = gather(&mut self.endpoint, &Pieces::One(span));
        let (mut copy, index) = (copy.map_err(|failure| failure.code)?, self.ops.vacant_key());
        if let Some(ended) = self.endpoint.submit_send(copy.buffer(), to, index as u64) {
            return ended.map(drop).map_err(code);
        }
        self.ops.insert(Op::Owed(copy));
        if self.endpoint.cancel_unmatched(index as u64).map_err(code)? {
            self.refusals = 0;
            return Err(FI_EAGAIN);
        }
        Ok(())
    }
}

/// Checks the flags of a send or a write.
pub(super) fn check(flags: u64, pieces: &Pieces) -> Result {
    match flags {
        _ if flags & (FI_FENCE | FI_TRIGGER) != 0 => Err(FI_EBADFLAGS),
        _ if flags & FI_INJECT != 0 && pieces.len() > INJECT_SIZE => Err(FI_EMSGSIZE),
        _ => Ok(()),
    }
}
