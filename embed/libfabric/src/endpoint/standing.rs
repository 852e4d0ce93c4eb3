//! The two receives that wait for messages that may never come: for a multi-receive buffer, and
//! for requests to read or write.
//!
//! nearwire matches fastest when a message is for the oldest receive, which these would always be.
//! So they are withdrawn while only tagged messages come, and an occasional peek brings them back.

use nearwire::{Match, from_any};

use super::finish::Op;
use super::{Ep, space};
use crate::domain::Shared;

/// The tagged messages in a row after which they are withdrawn.
const STREAK: u32 = 128;
/// The turns of progress between two peeks.
const TURNS: u32 = 64;

#[derive(Debug, Default)]
pub struct Standing {
    pub resting: bool,
    streak: u32,
    turns: u32,
}

impl Standing {
    /// One of them is wanted.
    pub fn rouse(&mut self) {
        (self.resting, self.streak) = (false, 0);
    }
}

impl Ep {
    #[inline(always)]
    pub(super) fn count_tagged(&mut self) {
        if !self.standing.resting {
            self.standing.streak += 1;
            if self.standing.streak == STREAK {
                self.rest();
            }
        }
    }

    #[cold]
    fn rest(&mut self) {
        self.standing.resting = true;
        let standing = self.ops.iter().filter(|(_, op)| matches!(op, Op::Multi | Op::Listen));
        // One that a message has matched goes on, and its end rouses them.
        standing.for_each(|(index, _)| drop(self.endpoint.cancel_unmatched(index as u64)));
    }

    #[inline(always)]
    pub(super) fn count_turn(&mut self, shared: &mut Shared) {
        self.standing.turns = self.standing.turns.wrapping_add(1);
        if self.standing.turns.is_multiple_of(TURNS) {
            self.look_around(shared);
        }
    }

    /// Posts them again if a message is waiting for either.
    #[inline(never)]
    pub(super) fn look_around(&mut self, shared: &mut Shared) {
        self.look_for(shared, from_any().space(space::REQUEST));
        self.look_for_untagged(shared);
    }

    pub fn look_for_untagged(&mut self, shared: &mut Shared) {
        if let Some(wanted) = self.untagged.first_match() {
            self.look_for(shared, wanted);
        }
    }

    fn look_for(&mut self, shared: &mut Shared, wanted: Match) {
        if self.standing.resting && !matches!(self.endpoint.try_peek(wanted), Ok(None)) {
            self.standing.rouse();
            self.listen(shared);
            self.post_untagged(shared);
        }
    }
}
