//! The sends that closing waits for, and the report of those that were not delivered.

use std::time::Duration;

use super::ops::{Kind, Op, Ops, State};
use super::wire::kind;
use crate::link::{Core, lane_of};
use crate::{Error, ErrorKind, Result};

pub struct Closing {
    pub deadline: Option<Duration>,
    /// Where the pending sends were at the last search.
    sends: Vec<usize>,
    has_told_peers: bool,
    has_reported: bool,
}

impl Closing {
    pub fn begin(core: &Core) -> Self {
        let deadline = core.env.deadline(Some(core.env.settings.linger));
        Self { deadline, sends: Vec::new(), has_told_peers: false, has_reported: false }
    }

    /// Whether a send is pending, however late it was started.
    pub fn is_lingering(&mut self, core: &mut Core, ops: &Ops) -> bool {
        while self.sends.pop_if(|index| !ops[*index].is_pending_send()).is_some() {}
        if self.sends.is_empty() && !self.has_reported {
            self.sends = ops.indices(Op::is_pending_send);
        }
        // With nothing to wait for, they see the endpoint go at once.
        if !self.sends.is_empty() && !std::mem::replace(&mut self.has_told_peers, true) {
            for peer in core.peers.connected().filter(|peer| *peer != core.env.rank) {
                core.records.post(lane_of(peer), kind::CLOSING, &[], &[]);
            }
        }
        !self.sends.is_empty()
    }

    /// Counts, once, the failures that the caller has not collected.
    pub fn report(&mut self, ops: &mut Ops) -> Result<()> {
        self.sends.clear();
        if std::mem::replace(&mut self.has_reported, true) {
            return Ok(());
        }
        let held = ops.indices(|op| op.kind == Kind::Send).into_iter();
        let held = held.filter_map(|index| match &ops[index].state {
            State::Done(result) => result.clone().err(),
            _ => Some(unsent()),
        });
        let submitted = ops.completions.iter().filter_map(|it| it.result.clone().err());
        let submitted = submitted.filter(|why| why.operation().map(|it| it.0) == Kind::Send.verb());
        for why in held.chain(submitted).collect::<Vec<_>>() {
            ops.note_unseen(why);
        }
        ops.take_unseen().map_or(Ok(()), |(count, first)| {
            let sends =
                if count == 1 { "a send was".into() } else { format!("{count} sends were") };
            Err(first.flattened().within(format_args!("{sends} not delivered")))
        })
    }
}

pub fn unsent() -> Error {
    Error::new(ErrorKind::Withdrawn, "the endpoint was closed before it was received")
}
