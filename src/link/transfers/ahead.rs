//! Starting the first copy of a staged GPU message before its receiver has asked for it.
//!
//! The sender guesses that a peer will stage a message that is no longer than the last that it
//! staged. Such a feed fills one chunk and publishes nothing. The peer's request then takes it over,
//! or else it is dropped when its offer ends or it has grown old.

use std::time::Duration;

use nearwire_fallback::Class;
use nearwire_fallback::piped::Feed;
use nearwire_ipc::Buffer;

use super::feed::Via;
use super::transfer::{Ending, Phase, Role, Transfer};
use super::{Parts, Transfers};
use crate::link::exposures::withdrawn;
use crate::link::key::Key;
use crate::link::wire::TO_OWNER;

/// The id of such a feed, which no record can name.
const UNASKED: u64 = TO_OWNER;
/// How long it is kept at least.
const KEPT: Duration = Duration::from_millis(10);

impl Transfer {
    pub fn is_unasked(&self) -> bool {
        self.id == UNASKED
    }
}

impl Transfers {
    /// Follows the offer of a buffer that cannot be exported.
    pub fn feed_ahead(&mut self, lane: usize, key: &Key, buffer: Buffer, parts: &mut Parts<'_>) {
        // Behind other transfers it would gain nothing, and so there is one such feed at most.
        if key.end().class == Class::Device
            && !key.has(Key::WAITING)
            && self.is_empty()
            && (1..=std::mem::take(&mut self.pairs[lane].staged_len)).contains(&buffer.len())
        {
            let role = Role::Owner(key.fixed.exposure as usize);
            let phase = Phase::Feed(Feed::new(buffer.len()), Via::Wide);
            let mut transfer = Transfer::new(lane, buffer, true, role, phase);
            transfer.id = UNASKED;
            self.start(transfer, parts);
            parts.gpu.flush();
            self.next_check = parts.env.port.coarse_now() + KEPT;
        }
    }

    /// Starts the owner's side of a piped transfer, from a feed that has begun if there is one.
    pub(super) fn serve(&mut self, asked: Box<Transfer>, parts: &mut Parts<'_>) {
        let (lane, id) = (asked.lane, asked.id);
        let is_staged = matches!(asked.phase, Phase::Feed(_, Via::Wide));
        self.pairs[lane].staged_len = if is_staged { asked.buffer.len() } else { 0 };
        let is_same = |it: &mut Box<Transfer>| {
            let is_served = matches!(asked.role, Role::Owner(exposure) if it.serves(exposure));
            is_staged && is_served && it.buffer == asked.buffer && it.ending.is_none()
        };
        let index = self.served.get(&(lane, UNASKED)).copied();
        let Some(mut begun) = index.and_then(|it| self.place(it)?.take_if(is_same)) else {
            self.start(asked, parts);
            return;
        };
        self.served.remove(&(lane, UNASKED));
        self.served.insert((lane, id), begun.index);
        begun.id = id;
        self.step(begun, parts);
    }

    /// Drops the feed that nobody has asked for, whose buffer others may be waiting for.
    pub(super) fn drop_unasked(&mut self, parts: &mut Parts<'_>) -> bool {
        let unasked = self.select(|it| it.is_unasked() && it.ending.is_none());
        unasked.iter().for_each(|&index| self.end(index, Ending::Failed(withdrawn()), parts));
        !unasked.is_empty()
    }
}
