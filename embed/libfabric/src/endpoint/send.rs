//! Sends that have completions.

use nearwire::{To, to};

use super::finish::{Op, Report};
use super::{Ep, INJECT_SIZE, space};
use crate::abi::*;
use crate::domain::Shared;
use crate::failure::Result;
use crate::memory::{Pieces, gather};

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
    pub(super) fn to(&self, peer: usize) -> To {
        let to = to(peer).data(self.data.unwrap_or(0) as u32);
        match self.tag {
            Some(tag) => to.space(space::TAGGED).tag(tag),
            None => to.space(space::UNTAGGED).tag(self.data.is_some().into()),
        }
    }

    #[inline(always)]
    pub(super) fn report(&self, context: usize, flags: u64) -> Report {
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
            Ok(peer) => (peer, send.to(peer)),
            Err(failure) => return self.refuse(shared, report, failure),
        };
        const UNUSUAL: u64 = FI_INJECT | AWAITS_RECEIVE | UNSUPPORTED;
        let (&Pieces::One(span), 0) = (&pieces, flags & UNUSUAL) else {
            return self.send_unusual(shared, pieces, to, report, flags);
        };
        let (buffer, is_host) = span.buffer(&self.endpoint);
        if is_host && self.endpoint.try_send(buffer, to.1).is_some() {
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
        (peer, to): (usize, To),
        report: Report,
        flags: u64,
    ) -> Result {
        check(flags, &pieces)?;
        let to = (peer, if flags & AWAITS_RECEIVE != 0 { to.synchronous() } else { to });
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
}

/// Checks the flags of a send or a write.
pub(super) fn check(flags: u64, pieces: &Pieces) -> Result {
    match flags {
        _ if flags & UNSUPPORTED != 0 => Err(FI_EBADFLAGS),
        _ if flags & FI_INJECT != 0 && pieces.len() > INJECT_SIZE => Err(FI_EMSGSIZE),
        _ => Ok(()),
    }
}
