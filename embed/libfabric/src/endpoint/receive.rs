//! Starting receives, peeks, claims and discards, and cancelling.

use nearwire::Match;

use super::core::Ep;
use super::ops::Op;
use super::report::{FROM_ANY, Report, entry_of};
use super::untagged::Waiting;
use crate::abi::*;
use crate::failure::{Failure, Result, code};
use crate::memory::{Pieces, Span};
use crate::shared::Shared;
use crate::space;

#[derive(Clone, Copy, Debug)]
pub struct Receive {
    pub address: u64,
    pub tag: u64,
    pub ignore: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum Cancel {
    Done,
    /// With the operation that had the context, unless it has ended.
    TooLate(Option<u64>),
}

impl Ep {
    #[inline(always)]
    pub fn receive(
        &mut self,
        shared: &mut Shared,
        pieces: Pieces,
        receive: Receive,
        (context, flags): (usize, u64),
    ) -> Result {
        let any = if receive.address == FI_ADDR_UNSPEC { FROM_ANY } else { 0 };
        let report = self.reporter.report(FI_RECV | FI_TAGGED | any, (context, flags));
        if flags & (FI_PEEK | FI_CLAIM) == FI_CLAIM {
            return self.receive_claimed(shared, pieces, report, flags);
        }
        let from = match self.peers.source(&mut self.endpoint, shared, receive.address) {
            Ok(from) => from.space(space::TAGGED).tag_ignoring(receive.tag, receive.ignore),
            Err(failure) => return self.reporter.refuse(shared, report, failure),
        };
        match flags & (FI_PEEK | FI_DISCARD | FI_TRIGGER) {
            0 => self.receive_into(shared, pieces, from, report),
            _ => self.peek(shared, from, report, flags)?,
        }
        Ok(())
    }

    /// A peek ends at once, and always has a completion.
    #[inline(never)]
    fn peek(&mut self, shared: &mut Shared, from: Match, report: Report, flags: u64) -> Result {
        if flags & (FI_PEEK | FI_TRIGGER) != FI_PEEK {
            return Err(FI_EBADFLAGS);
        }
        if flags & FI_CLAIM != 0
            && (report.context == 0 || self.claims.contains_key(&report.context))
        {
            return Err(FI_EINVAL);
        }
        let report = Report { flags: report.flags | FI_COMPLETION, ..report };
        let found = match flags & (FI_CLAIM | FI_DISCARD) {
            0 => self.endpoint.try_peek(from).map(|it| it.map(|status| (status, None))),
            _ => self.endpoint.try_probe(from).map(|it| it.map(|it| (it.status(), Some(it)))),
        };
        self.catch_up(shared);
        match found {
            Ok(Some((_, Some(message)))) if flags & FI_DISCARD != 0 => {
                self.discard(shared, message.claimed(), report);
            }
            Ok(Some((status, claim))) => {
                self.claims.extend(claim.map(|message| (report.context, message)));
                self.reporter.tell(shared, entry_of(report, Span::EMPTY, &status));
            }
            Ok(None) => {
                // A caller that peeks in a loop never finds its queue empty.
                shared.yielding.note_idle();
                self.progress(shared);
                let failure = Failure::new(FI_ENOMSG, "no message matches");
                self.reporter.fail(shared, report.entry(), failure, 0);
            }
            Err(error) => self.reporter.fail(shared, report.entry(), error.into(), 0),
        }
        Ok(())
    }

    #[inline(never)]
    fn receive_claimed(
        &mut self,
        shared: &mut Shared,
        pieces: Pieces,
        report: Report,
        flags: u64,
    ) -> Result {
        let from = self.claims.get(&report.context).ok_or(FI_EINVAL)?.claimed();
        match flags & FI_DISCARD {
            0 => self.receive_into(shared, pieces, from, report),
            _ => self.discard(shared, from, report),
        }
        self.claims.remove(&report.context);
        Ok(())
    }

    fn discard(&mut self, shared: &mut Shared, from: Match, report: Report) {
        self.start_receive(shared, Span::nothing(), from, Op::Discard(report));
    }

    pub fn receive_untagged(
        &mut self,
        shared: &mut Shared,
        room: Pieces,
        address: u64,
        (context, flags): (usize, u64),
    ) -> Result {
        if flags & (FI_PEEK | FI_CLAIM | FI_DISCARD | FI_TRIGGER) != 0 {
            return Err(FI_EBADFLAGS);
        }
        if flags & FI_MULTI_RECV != 0 && room.layout.is_some() {
            return Err(FI_EINVAL);
        }
        let report =
            self.reporter.report(FI_RECV | FI_MSG | flags & FI_MULTI_RECV, (context, flags));
        let from = match self.peers.source(&mut self.endpoint, shared, address) {
            Ok(from) => from.space(space::UNTAGGED),
            Err(failure) => return self.reporter.refuse(shared, report, failure),
        };
        self.untagged.push(Waiting { report, from, room });
        self.post_untagged(shared);
        Ok(())
    }

    /// Cancels a receive that no message has matched, or a send of which the peer has seen nothing.
    pub fn cancel(&mut self, shared: &mut Shared, context: usize) -> Result<Cancel> {
        let found: Vec<_> = match self.untagged.cancel(context) {
            Some(Some(report)) => {
                let failure = Failure::new(FI_ECANCELED, "it was cancelled");
                self.reporter.fail(shared, report.entry(), failure, 0);
                self.post_untagged(shared);
                return Ok(Cancel::Done);
            }
            Some(None) => {
                // It may have ended already, with a message that must be reported first.
                for posted in self.ops.find(|op| matches!(op, Op::Multi)) {
                    self.endpoint.cancel_unmatched(posted).map_err(code)?;
                }
                return Ok(Cancel::Done);
            }
            None => self.ops.named(context),
        };
        for &index in &found {
            if self.endpoint.cancel_unmatched(index).map_err(code)? {
                return Ok(Cancel::Done);
            }
        }
        Ok(Cancel::TooLate(found.first().copied()))
    }

    /// Follows a cancel that came too late. `FI_EAGAIN` while its receive has yet to end.
    ///
    /// MPICH posts a receive from any source twice: here, and in its own shared memory. To cancel
    /// it, it calls `fi_cancel`, reads the queue once, and takes the receive for cancelled unless
    /// that read has brought its end. So the receive is finished first, and is the next one read.
    pub fn report_next(&self, shared: &mut Shared, context: usize, op: Option<u64>) -> Result {
        if let Some(Op::Receive(report, _)) = op.and_then(|index| self.ops.get(index))
            && report.context == context
            && report.flags & FROM_ANY != 0
        {
            return Err(FI_EAGAIN);
        }
        self.reporter.put_first(shared, context);
        Ok(())
    }
}
