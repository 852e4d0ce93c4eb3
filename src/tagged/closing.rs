//! The sends that closing waits for, and the report of those that were not delivered.

use std::time::Duration;

use super::ops::{Op, Ops, State};
use crate::link::Core;
use crate::{Error, ErrorKind, Result};

pub struct Closing {
    pub deadline: Option<Duration>,
    /// The sends that were pending when it began.
    sends: Vec<usize>,
    /// How many of those are known to have ended.
    ended: usize,
}

impl Closing {
    pub fn begin(core: &Core, ops: &Ops) -> Self {
        let deadline = core.env.deadline(Some(core.env.settings.linger));
        Self { deadline, sends: ops.indices(Op::is_pending_send), ended: 0 }
    }

    pub fn next_pending(&mut self, ops: &Ops) -> Option<usize> {
        self.ended +=
            self.sends[self.ended..].iter().take_while(|it| !ops[**it].is_pending_send()).count();
        self.sends.get(self.ended).copied()
    }

    /// Counts the failures of those that still have a request, which nobody can wait for now.
    pub fn report(&mut self, ops: &mut Ops) -> Result<()> {
        for index in std::mem::take(&mut self.sends) {
            match &ops[index].state {
                State::Done(Err(why)) => ops.note_unseen(why.clone()),
                _ if ops[index].is_pending_send() => ops.note_unseen(unsent()),
                _ => {}
            }
        }
        self.ended = 0;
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
