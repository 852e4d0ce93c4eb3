//! The quick way for eager messages that meet a blocking receive or one of the oldest posted ones.
//!
//! It takes only what needs no decision, and leaves the rest to the engine's turns.
//!
//! A long eager message is preceded by *previews*: records that show the start of its body while
//! the sender still writes the rest, so that the two copies overlap. They are only hints. The
//! message itself is whole in its own record, so nothing is lost if a receive ends between them.

use std::ops::ControlFlow::{self, Break, Continue};

use nearwire_shm::{Mapped, Memory, Record};

use super::Receiving;
use crate::link::Progress;
use crate::link::wire::{self, Checked};
use crate::memory::Target;
use crate::tagged::envelope::{Envelope, Match, Status};
use crate::tagged::ops::{Held, State};
use crate::tagged::wire::kind;

/// Whether a blocking receive takes a whole message that fits its buffer.
#[inline(always)]
fn takes(
    wanted: &Match,
    span: impl Target,
    peer: usize,
    envelope: &Envelope,
    len: usize,
    staged: bool,
) -> bool {
    len <= span.room()
        && wanted.filter.takes(peer, envelope.space, envelope.tag)
        && wanted.takes.is_none_or(|takes| Status::new(peer, envelope, len, staged).passes(takes))
}

impl Receiving<'_> {
    /// Gives a receive that has no operation the next message of a lane, if it takes that.
    #[inline(always)]
    pub fn take_next(
        &mut self,
        span: impl Target,
        wanted: &Match,
        lane: usize,
        previewed: usize,
    ) -> Option<Status> {
        let mut taken = None;
        self.core.records.take_quickly(
            lane,
            kind::EAGER,
            1,
            &mut self.core.env.counters,
            #[inline(always)]
            |peer, envelope: Envelope, body, staged| {
                if takes(wanted, span, peer, &envelope, body.len(), staged) {
                    let len = span.fill(&body, if staged { previewed } else { 0 });
                    taken = Some(Status::new(peer, &envelope, len, staged));
                }
                taken.is_some()
            },
        );
        taken
    }

    /// Polls for the same, and spins if that finds nothing and it `may_spin`. It goes on, with a lane
    /// and the bytes previewed, when that lane may hold the message. A record that it ends with is
    /// for the engine.
    #[inline(always)]
    pub fn await_next(
        &mut self,
        span: impl Target,
        wanted: &Match,
        (lane, previewed): (usize, usize),
        may_spin: bool,
    ) -> ControlFlow<Option<Record<Mapped>>, (usize, usize)> {
        let record = match self.core.poll() {
            Progress::Record(record) => record,
            Progress::Idle if may_spin && !self.core.has_chores() && self.core.spin() => {
                return Continue((lane, previewed));
            }
            Progress::Idle | Progress::Moved => return Break(None),
        };
        let Ok(envelope) = wire::head::<Envelope>(&record) else { return Break(Some(record)) };
        let (peer, len) = (self.core.peers[record.lane].id, record.body.len());
        match record.kind {
            kind::EAGER
                if takes(wanted, span, peer, &envelope, len, record.staged)
                    && self.core.records.is_in_lane() =>
            {
                Continue((record.lane, previewed))
            }
            kind::PREVIEW if wanted.filter.takes(peer, envelope.space, envelope.tag) => {
                let may_preview = wanted.filter.source().is_some() && self.may_preview();
                let previewed = if may_preview { span.fill(&record.body, previewed) } else { 0 };
                self.core.records.release(&record);
                Continue((lane, previewed))
            }
            _ => Break(Some(record)),
        }
    }

    /// Gives a lane's next messages to the posted receives, and returns whether there were any.
    #[inline(always)]
    pub fn match_quickly(&mut self, lane: usize) -> bool {
        let Self { core, ops, matching } = self;
        core.records.take_quickly(
            lane,
            kind::EAGER,
            u32::MAX,
            &mut core.env.counters,
            #[inline(always)]
            |peer, envelope: Envelope, body, staged| {
                let Some(index) =
                    matching.find_posted_early(ops, peer, envelope.space, envelope.tag)
                else {
                    return false;
                };
                let order = ops.tick();
                let (op, status) =
                    (&mut ops[index], || Status::new(peer, &envelope, body.len(), staged));
                let State::Posted(Held::Host(span)) = op.state else { return false };
                if body.len() > span.room() || op.takes.is_some_and(|takes| !status().passes(takes))
                {
                    return false;
                }
                op.order = order;
                span.fill(&body, if staged { op.previewed as usize } else { 0 });
                ops.finish(index, Ok(status()));
                matching.unpost(index);
                true
            },
        )
    }

    /// Whether no earlier message can be requeued, and get to a previewed receive first.
    fn may_preview(&self) -> bool {
        self.core.transfers.is_empty()
            && self.core.env.reports.is_empty()
            && !self.matching.has_claims()
            && !self.ops.any_undoable()
    }

    /// A receive from any source gets no previews, since another's message might match it first.
    pub fn on_preview(&mut self, record: &Record<Mapped>) -> Checked {
        let (envelope, peer): (Envelope, _) =
            (wire::head(record)?, self.core.peers[record.lane].id);
        if self.may_preview()
            && let Some(index) =
                self.matching.find_posted(self.ops, peer, envelope.space, envelope.tag)
            && let op = &mut self.ops[index]
            && let (State::Posted(held), Some(_), None) = (&op.state, op.filter.source(), op.takes)
            && let Some(bytes) = held.on_host()
        {
            op.previewed = bytes.fill(&record.body, op.previewed as usize) as u32;
        }
        Ok(())
    }
}
