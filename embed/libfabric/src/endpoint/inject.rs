//! Injects, whose buffers are the caller's again when the call returns.
//!
//! One that cannot be left with its receiver is kept as a copy, since `FI_EAGAIN` would make
//! `MPI_Isend` wait for that receiver. The caller takes it to be sent, and may never call again, so
//! the domain's courier sees it off.

use nearwire::{ErrorKind, To};

use super::Ep;
use super::finish::{Ended, Op};
use super::send::Send;
use crate::abi::*;
use crate::domain::Shared;
use crate::failure::{Result, code};
use crate::memory::{Pieces, Span, gather};
use crate::queue::Entry;

/// The longest inject. It always fits a lane, so that none is left half sent. Longer messages gain
/// little from being injected, and those on a GPU would lose their direct rungs.
pub const INJECT_SIZE: usize = 256;
/// How often a full lane is tried before its first message is kept. Its reader is often just late.
const TRIES: u32 = 16;
/// `MPI_Send` injects too, so without a limit a loop of those could use up the machine's memory.
const MOST_KEPT: usize = 1 << 18;

impl Ep {
    /// Returns whether the message was kept. It has no completion, so a failure is the call's.
    #[inline(always)]
    pub fn inject(&mut self, shared: &mut Shared, span: Span, send: Send) -> Result<bool> {
        if span.len > INJECT_SIZE {
            return Err(FI_EMSGSIZE);
        }
        let peer = self.peer(shared, send.address).map_err(|failure| failure.code)?;
        let (to, (buffer, is_host)) = (send.to(peer), span.buffer(&self.endpoint));
        let is_kept = !(is_host && self.endpoint.try_send(buffer, to).is_some())
            && self.inject_slowly(shared, span, (peer, to))?;
        self.succeed(shared, send.report(0, 0).entry());
        Ok(is_kept)
    }

    #[inline(never)]
    fn inject_slowly(
        &mut self,
        shared: &mut Shared,
        span: Span,
        (peer, to): (usize, To),
    ) -> Result<bool> {
        self.progress(shared);
        let (buffer, is_host) = span.buffer(&self.endpoint);
        for _ in 0..if is_host && self.kept == 0 { TRIES } else { 0 } {
            if self.endpoint.try_send(buffer, to).is_some() {
                return Ok(false);
            }
            std::thread::yield_now();
            self.progress(shared);
        }
        let mut copy = gather(&mut self.endpoint, &Pieces::One(span)).map_err(|it| it.code)?;
        let index = self.ops.vacant_key() as u64;
        if let Some((_, ended)) = self.submit_send(copy.buffer(), (peer, to), Op::Kept(copy)) {
            return ended.map(|_| false).map_err(code);
        }
        self.kept += 1;
        // One that its peer has seen waits for its receive, so trying it again would not help.
        if self.kept > MOST_KEPT && self.endpoint.cancel_unmatched(index).map_err(code)? {
            return Err(FI_EAGAIN);
        }
        Ok(true)
    }

    /// A peer that has gone misses nothing. Any other loss is an error completion with no context.
    pub(super) fn kept_ended(&mut self, shared: &mut Shared, ended: Ended) {
        self.kept -= 1;
        if let Err(error) = ended
            && !matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Cancelled)
        {
            self.fail(shared, Entry { flags: FI_SEND, ..Entry::default() }, error.into(), 0);
        }
    }
}
