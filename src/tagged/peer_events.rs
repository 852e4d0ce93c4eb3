//! The news of peers that join and leave, kept until it is asked for.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use super::ops::{Kind, Op, Ops, State};
use crate::{Error, Status, from_any};

/// Enough for every peer that an endpoint can have to come and go twice.
const KEPT: usize = 4 * crate::MAX_RANKS;

/// A change among an endpoint's peers. See [`Endpoint::peer_event`](crate::Endpoint::peer_event).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum PeerEvent {
    /// A peer outside the job has connected, whichever side began it.
    Joined(usize),
    /// A peer or a rank has exited, closed, been disconnected or been cut off. The messages that it
    /// had sent can still be received.
    Left(usize, Error),
    /// This many events were dropped here, because only the newest 16,384 are kept.
    /// [`peers`](crate::Endpoint::peers) says who is connected now.
    Missed(usize),
}

#[derive(Default)]
pub struct PeerEvents {
    events: VecDeque<PeerEvent>,
    missed: usize,
    /// Events share it while they have its reason, so that one takes no allocation.
    last_cause: Option<Error>,
    /// The operations that may be [`State::Listening`].
    listeners: FxHashSet<usize>,
}

impl PeerEvents {
    pub(super) fn push(&mut self, mut event: PeerEvent, ops: &mut Ops) {
        if let PeerEvent::Left(_, why) = &mut event {
            self.last_cause.take_if(|last| last.reason() != why.reason());
            *why = self.last_cause.get_or_insert_with(|| why.clone()).clone();
        }
        if self.events.len() == KEPT {
            self.events.pop_front();
            self.missed += 1;
        }
        self.events.push_back(event);
        for index in std::mem::take(&mut self.listeners) {
            if matches!(ops[index].state, State::Listening) {
                ops.finish(index, Ok(Status::of_peer(0)));
            }
        }
    }

    pub fn pop(&mut self) -> Option<PeerEvent> {
        match std::mem::take(&mut self.missed) {
            0 => self.events.pop_front().map(|event| match event {
                PeerEvent::Left(peer, why) => PeerEvent::Left(peer, why.with_peer(peer)),
                other => other,
            }),
            missed => Some(PeerEvent::Missed(missed)),
        }
    }

    /// Starts an operation that ends with the next event, and does not take it.
    pub fn listen(&mut self, ops: &mut Ops) -> usize {
        let index = ops.insert(|| Op::new(State::Listening, Kind::Other, from_any().filter, true));
        self.listeners.insert(index);
        index
    }
}
