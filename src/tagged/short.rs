//! The quick way for messages that lie in their lane and meet one of the oldest receives.
//!
//! It takes only what needs no decision, and leaves the rest to [`Engine::take_record`].
#![allow(unsafe_code, reason = "writes the caller's buffer")]

use nearwire_fallback::Verdict;
use nearwire_shm::Memory;

use super::completions::Completion;
use super::engine::Engine;
use super::envelope::{Envelope, Filter, Status};
use super::op::{Fate, Held, State};
use super::receive::target;
use crate::link::wire::kind;
use crate::{RawBuffer, Rung};

const INLINE: Verdict = Verdict::of(Rung::Inline);

impl Engine {
    /// Receives the next message of a lane into a plain buffer, if `filter` takes it. No receive
    /// may be posted, and no message may be waiting.
    #[inline(always)]
    pub fn receive_short(
        &mut self,
        lane: usize,
        raw: &RawBuffer,
        filter: &Filter,
    ) -> Option<Status> {
        let mut status = None;
        self.core.take_inline(
            lane,
            kind::EAGER,
            1,
            #[inline(always)]
            |peer, envelope: Envelope, body| {
                if body.len() <= raw.len && filter.takes(peer, envelope.space, envelope.tag) {
                    // SAFETY: it is plain host memory, and at least that long.
                    body.read(0, unsafe { target(raw.address, body.len()) });
                    status = Some(Status::new(peer, &envelope, body.len(), INLINE));
                }
                status.is_some()
            },
        );
        status
    }

    /// Gives a lane's next messages to the posted receives, and returns whether there were any.
    #[inline(always)]
    pub fn match_short(&mut self, lane: usize) -> bool {
        let Self { core, ops, posted, completions, .. } = self;
        core.take_inline(
            lane,
            kind::EAGER,
            u32::MAX,
            #[inline(always)]
            |peer, envelope: Envelope, body| {
                let takes =
                    |index: usize| ops[index].filter.takes(peer, envelope.space, envelope.tag);
                let Some(index) = posted.find_in_front(takes) else { return false };
                let op = &mut ops[index];
                let State::Posted(Held::Host { address, len }) = op.state else { return false };
                if body.len() > len {
                    return false;
                }
                // SAFETY: it is plain host memory, and at least that long.
                body.read(0, unsafe { target(address, body.len()) });
                let result = Ok(Status::new(peer, &envelope, body.len(), INLINE));
                if let Fate::Submitted(context) = op.fate {
                    completions.ready.push_back(Completion { context, result });
                    ops.vacate_plain(index);
                } else {
                    // A posted receive is never parked, and a host buffer's state owns nothing.
                    std::mem::forget(std::mem::replace(&mut op.state, State::Done(result)));
                }
                posted.remove(index);
                true
            },
        )
    }
}
