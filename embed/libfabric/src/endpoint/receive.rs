//! Tagged receives: plain ones, peeks, claims and discards.

use nearwire::{ErrorKind, Match, from, from_any};

use super::finish::{Ended, FROM_ANY, Op, Report, entry_of};
use super::{Ep, space};
use crate::abi::*;
use crate::domain::Shared;
use crate::failure::{Failure, Result};
use crate::memory::{Pieces, Scratch, Span, scatter};

#[derive(Clone, Copy, Debug)]
pub struct Receive {
    pub address: u64,
    pub tag: u64,
    pub ignore: u64,
}

/// Where a message for several pieces arrives, and the pieces.
#[derive(Debug)]
pub struct Scattered(Scratch, Vec<Span>);

impl Ep {
    #[inline(always)]
    pub(super) fn source(
        &mut self,
        shared: &Shared,
        address: u64,
    ) -> std::result::Result<Match, Failure> {
        match address != FI_ADDR_UNSPEC && self.directed {
            true => self.peer(shared, address).map(from),
            false => Ok(from_any()),
        }
    }

    #[inline(always)]
    pub fn receive(
        &mut self,
        shared: &mut Shared,
        pieces: Pieces,
        receive: Receive,
        (context, flags): (usize, u64),
    ) -> Result {
        let wanted = (flags | self.rx.forced) & FI_COMPLETION;
        let any = if receive.address == FI_ADDR_UNSPEC { FROM_ANY } else { 0 };
        let report = Report { context, flags: FI_RECV | FI_TAGGED | wanted | any };
        if flags & (FI_PEEK | FI_CLAIM) == FI_CLAIM {
            return self.receive_claimed(shared, pieces, report, flags);
        }
        let from = match self.source(shared, receive.address) {
            Ok(from) => from.space(space::TAGGED).tag_ignoring(receive.tag, receive.ignore),
            Err(failure) => return self.refuse(shared, report, failure),
        };
        match flags & (FI_PEEK | FI_DISCARD | FI_TRIGGER) {
            0 => self.receive_into(shared, pieces, from, report),
            _ => self.peek(shared, from, report, flags),
        }
    }

    #[inline(always)]
    pub(super) fn receive_into(
        &mut self,
        shared: &mut Shared,
        pieces: Pieces,
        from: Match,
        report: Report,
    ) -> Result {
        let Pieces::One(span) = pieces else {
            return self.receive_pieces(shared, &pieces, from, report);
        };
        self.start_receive(shared, span.buffer(&self.endpoint).0, from, Op::Receive(report, span));
        Ok(())
    }

    #[inline(never)]
    fn receive_pieces(
        &mut self,
        shared: &mut Shared,
        pieces: &Pieces,
        from: Match,
        report: Report,
    ) -> Result {
        let scratch = Scratch::new(pieces.len()).map_err(|failure| failure.code)?;
        let mut into = Box::new(Scattered(scratch, pieces.spans().to_vec()));
        self.start_receive(shared, into.0.buffer(), from, Op::Scatter(report, into));
        Ok(())
    }

    pub(super) fn scatter(
        &mut self,
        shared: &mut Shared,
        report: Report,
        into: Scattered,
        ended: Ended,
    ) {
        let Scattered(mut scratch, pieces) = into;
        let room = Span { len: scratch.buffer().len(), ..pieces[0] };
        let written = match &ended {
            Ok(status) => status.len(),
            Err(error) if error.kind() == ErrorKind::Truncated => room.len,
            Err(_) => 0,
        };
        let copied = scatter(&mut self.endpoint, (&mut scratch, written), &pieces);
        self.received(shared, report, room, copied.and(ended));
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
                self.tell(shared, entry_of(report, Span::EMPTY, &status));
            }
            Ok(None) => {
                // A caller that peeks in a loop never finds its queue empty.
                shared.yielding.note_idle();
                self.progress(shared);
                self.fail(shared, report.entry(), Failure::new(FI_ENOMSG, "no message matches"), 0);
            }
            Err(error) => self.fail(shared, report.entry(), error.into(), 0),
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
            0 => self.receive_into(shared, pieces, from, report)?,
            _ => self.discard(shared, from, report),
        }
        self.claims.remove(&report.context);
        Ok(())
    }

    fn discard(&mut self, shared: &mut Shared, from: Match, report: Report) {
        self.start_receive(shared, Span::nothing(), from, Op::Discard(report));
    }

    pub(super) fn discarded(&mut self, shared: &mut Shared, report: Report, ended: Ended) {
        let ended = ended.or_else(|error| {
            error.status().filter(|_| error.kind() == ErrorKind::Truncated).ok_or(error)
        });
        self.received(shared, report, Span::EMPTY, ended);
    }
}
