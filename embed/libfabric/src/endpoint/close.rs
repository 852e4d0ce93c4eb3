//! Closing: the sends go on for as long as their peers may still receive them.
//!
//! libfabric would let them be dropped, but MPICH closes with the sends of freed requests pending,
//! and any caller takes an injected message to be sent.
//!
//! Each of those peers is sent a question, which only a closing endpoint receives. So that send
//! ends when the peer closes or dies, and endpoints that close never wait for each other.

use std::time::Duration;

use nearwire::{Completion, from_any, to};
use rustc_hash::FxHashMap;

use super::{Ep, is_final, space};
use crate::domain::Domain;
use crate::memory::Span;

/// The context of a question, with the peer's number in the other bits.
const ASKED: u64 = 1 << 63;
/// The context of the receive for the next question.
const ANSWERED: u64 = ASKED - 1;
/// The longest that the domain's other endpoints go without a turn.
const TURN: Duration = Duration::from_millis(1);

impl Ep {
    /// Nothing has a completion. It has left `domain`, whose other endpoints can post no receive
    /// meanwhile, so they are not waited for.
    pub fn close(mut self, domain: &mut Domain) {
        let shared = &domain.shared;
        let neighbours: Vec<_> = domain.endpoints.iter().map(|(_, it)| it.name(shared)).collect();
        let mut owed = self.sends_by_peer();
        owed.remove(&self.endpoint.rank());
        let names = self.vector.into_iter().flat_map(|vector| &shared.vectors[vector]);
        for (name, peer) in names.zip(&self.peers) {
            if name.is_some_and(|name| neighbours.contains(&name)) {
                owed.remove(peer);
            }
        }
        if !owed.is_empty() {
            self.linger(owed, domain);
        }
    }

    fn sends_by_peer(&self) -> FxHashMap<usize, usize> {
        let mut counts = FxHashMap::default();
        for (index, _) in self.ops.iter().filter(|(_, op)| op.is_send()) {
            *counts.entry(self.targets[index]).or_default() += 1;
        }
        counts
    }

    fn linger(&mut self, mut owed: FxHashMap<usize, usize>, domain: &mut Domain) {
        self.await_question();
        owed.retain(|&peer, _| {
            let question = to(peer).space(space::CLOSING).synchronous();
            self.endpoint.submit_send(Span::nothing(), question, ASKED | peer as u64).is_none()
        });
        let patience = (!domain.endpoints.is_empty()).then_some(TURN);
        while !owed.is_empty() {
            // A peer may want their messages before ours, and this call keeps the courier out.
            domain.settle();
            let Ok(next) = self.endpoint.poll_for(patience) else { return };
            let Some(Completion { context, .. }) = next else { continue };
            if context == ANSWERED {
                self.await_question();
            } else if context & ASKED != 0 {
                owed.remove(&((context & !ASKED) as usize));
            } else if self.ops.remove(context as usize).is_send()
                && let peer = self.targets[context as usize]
                && let Some(left) = owed.get_mut(&peer)
            {
                *left -= 1;
                if *left == 0 {
                    owed.remove(&peer);
                }
            }
        }
    }

    /// Answers the questions that have come, and posts a receive for the next.
    fn await_question(&mut self) {
        let from = from_any().space(space::CLOSING);
        while let Some(ended) = self.endpoint.submit_recv(Span::nothing(), from, ANSWERED)
            && !is_final(&ended)
        {}
    }
}
