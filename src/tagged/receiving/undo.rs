//! Returning the message of a receive that has ended to its place in line.

use super::Receiving;
use crate::link::{Lent, lane_of};
use crate::memory::Region;
use crate::tagged::matching::{Arrived, Body};
use crate::tagged::ops::{KeptBuffer, Kind, Op, State, UndoToken};
use crate::{Error, ErrorKind, RawBuffer, Result, Status, from};

/// Where the bytes of such a message are.
pub enum Landed {
    Copy(Vec<u8>),
    Buffer(RawBuffer, KeptBuffer),
}

impl Receiving<'_> {
    /// If the receive has failed and that has cost its message, the next one fails instead. False
    /// if there is nothing to return.
    pub fn unreceive(
        &mut self,
        result: &Result<Status>,
        token: UndoToken,
        claimed: bool,
        landed: Landed,
    ) -> bool {
        let mut unused = None;
        let found = match (result, landed) {
            (Ok(status), Landed::Copy(bytes)) => Some((*status, Body::Eager(bytes))),
            (Ok(status), Landed::Buffer(raw, buffer)) => {
                Some((*status, self.offer_to_self(raw, *status, buffer)))
            }
            (Err(why), landed) => {
                unused = Some(landed);
                let text =
                    "a receive, since dropped or cancelled, had taken it into too short a buffer";
                let cut = (why.kind() == ErrorKind::Truncated)
                    .then(|| Error::new(ErrorKind::Withdrawn, text));
                why.lost_message()
                    .map(|it| (it, Body::Undeliverable(cut.unwrap_or_else(|| why.clone()))))
            }
        };
        if let Some(Landed::Buffer(_, buffer)) = unused {
            self.ops.let_go(buffer);
        }
        let Some((status, body)) = found else { return false };
        if result.as_ref().err().is_none_or(|why| why.kind() == ErrorKind::Truncated) {
            self.core.env.counters.uncount_received(status.rung());
        }
        let UndoToken { arrival, space } = token;
        let mut message =
            Arrived { is_returned: true, ..Arrived::new(status, space, arrival, body) };
        message.accept(self.core);
        message.claimed = claimed;
        self.requeue(message);
        true
    }

    /// Gives up a probe's claim.
    pub fn unprobe(&mut self, arrival: u64) {
        if let Some(mut message) = self.matching.release_probed(self.core, arrival) {
            message.claimed = false;
            self.requeue(message);
        }
    }

    /// Offers the bytes to this endpoint itself, whatever memory they are in, and keeps their buffer
    /// until another receive has them.
    fn offer_to_self(&mut self, raw: RawBuffer, status: Status, buffer: KeptBuffer) -> Body {
        let (index, rank) = (self.ops.next_index(), self.core.env.rank);
        // The receive has waited for the stream, which may be gone by now.
        let region = match status.len {
            0 => Ok(Region::host(0, 0)),
            len => self
                .core
                .gpu
                .classify(&RawBuffer { len, ..raw })
                .map(|buffer| Region { buffer, fence: None }),
        };
        let lent = region.map(|region| Lent { region, writable: false, context: index as u64 });
        match lent.and_then(|lent| self.core.expose(lent, Some(lane_of(rank)))) {
            Ok((exposure, key)) => {
                let state = State::Offered(exposure, status);
                self.ops.insert(|| Op::new(state, Kind::Other, from(rank).filter, raw.contained));
                self.ops.disown(index, buffer);
                Body::Offer(key, None)
            }
            Err(why) => {
                self.ops.let_go(buffer);
                Body::Undeliverable(why.within("a dropped future's message could not be kept"))
            }
        }
    }
}
