//! Flushes: learning that puts have landed.

use nearwire_fallback::{Rung, Verdict};

use super::core::{Core, CoreEvent, Ended};

#[derive(Debug)]
pub(super) struct Flush {
    peer: usize,
    /// It waits for the puts with lower serial numbers.
    horizon: u64,
    context: u64,
}

impl Core {
    pub(super) fn flush(&mut self, peer: usize, context: u64) {
        let horizon = self.next_serial();
        self.flushes.push(Flush { peer, horizon, context });
    }

    pub(super) fn check_flushes(&mut self) -> bool {
        let mut flushes = std::mem::take(&mut self.flushes);
        let before = flushes.len();
        flushes.retain(|&Flush { peer, horizon, context }| {
            let result = match self.reach(peer) {
                Ok(lane) if self.is_trickling(lane) => return true,
                Ok(lane) if self.peer(lane).unlanded.first().is_some_and(|put| *put < horizon) => {
                    return true;
                }
                Ok(lane) => self.peer_mut(lane).put_error.take().map_or(Ok(()), Err),
                Err(lost) => Err(lost),
            };
            let result = result.map(|()| Verdict::of(Rung::Staged));
            self.events.push_back(CoreEvent::Done { context, what: Ended::Flush, result });
            false
        });
        self.flushes = flushes;
        self.flushes.len() != before
    }
}
