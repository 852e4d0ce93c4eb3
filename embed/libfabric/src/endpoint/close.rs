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
use slab::Slab;

use super::core::Ep;
use super::ops::Op;
use super::report::is_final;
use crate::memory::Span;
use crate::shared::Shared;
use crate::space;

/// The context of a question, with the peer's number in the other bits.
const ASKED: u64 = 1 << 63;
/// The context of the receive for the next question.
const ANSWERED: u64 = ASKED - 1;
/// The longest that the domain's other endpoints go without a turn.
const TURN: Duration = Duration::from_millis(1);

impl Ep {
    /// Nothing has a completion. The domain's `others` can post no receive meanwhile, so they are
    /// not waited for.
    pub fn close(mut self, others: &mut Slab<Ep>, shared: &mut Shared) {
        let mut owed = FxHashMap::<usize, usize>::default();
        for send in self.ops.find(Op::is_send) {
            *owed.entry(self.ops.target(send)).or_default() += 1;
        }
        owed.remove(&self.endpoint.rank());
        let neighbours: Vec<_> = others.iter().map(|(_, it)| it.name(shared)).collect();
        for (_, peer) in self.peers.named(shared).filter(|(name, _)| neighbours.contains(name)) {
            owed.remove(&peer);
        }
        if owed.is_empty() {
            return;
        }
        self.await_question();
        owed.retain(|&peer, _| {
            let question = to(peer).space(space::CLOSING).synchronous();
            self.endpoint.submit_send(Span::nothing(), question, ASKED | peer as u64).is_none()
        });
        let patience = (!others.is_empty()).then_some(TURN);
        while !owed.is_empty() {
            // A peer may want their messages before ours, and this call keeps the courier out.
            others.iter_mut().for_each(|(_, other)| other.settle(shared));
            let Ok(next) = self.endpoint.poll_for(patience) else { return };
            let Some(Completion { context, .. }) = next else { continue };
            if context == ANSWERED {
                self.await_question();
            } else if context & ASKED != 0 {
                owed.remove(&((context & !ASKED) as usize));
            } else if self.ops.remove(context).is_send()
                && let peer = self.ops.target(context)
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
