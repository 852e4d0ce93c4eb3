//! Sending records without ever waiting for space.
//!
//! The link's own records wait in one queue for each peer, and nothing overtakes that queue. A
//! record that finds no staging buffer is queued too, and trickles through the lane in pieces.

use bytemuck::bytes_of;
use nearwire_shm::Full;

use super::pieces::Queued;
use super::{Body, Records};
use crate::link::peers::lane_of;
use crate::link::wire::{Data, MAX_INLINE, kind};

/// What became of a record of the layer above.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    Inline,
    Staged,
    /// It was copied, and is the peer's once [`Records::is_trickling`] is false.
    Trickling,
    /// Not sent. Try again after a poll.
    Full,
}

impl Records {
    /// The lane of a peer that can be sent to with no further checks.
    #[inline(always)]
    pub fn clear_lane(&self, peer: usize) -> Option<usize> {
        (self.clear.get(lane_of(peer))?.0 == peer).then_some(lane_of(peer))
    }

    #[inline(always)]
    fn is_clear(&self, lane: usize) -> bool {
        self.clear[lane].0 != usize::MAX
    }

    /// The longest body of a record.
    pub fn max_body(&self) -> usize {
        self.mailbox.max_body()
    }

    /// What the peer on a lane has last posted with `post_notice`, and the bit
    /// [`LOST`](nearwire_shm::LOST) if it is.
    #[inline(always)]
    pub fn notice(&self, lane: usize) -> u64 {
        self.clear[lane].1.read()
    }

    pub fn post_notice(&self, notice: u64) {
        self.mailbox.post_notice(notice);
    }

    /// Whether a payload of this length travels in the lane.
    #[inline(always)]
    pub fn is_inline(&self, len: usize) -> bool {
        len <= MAX_INLINE && self.may_inline
    }

    /// Sends a record on a clear lane. A staged one may have its start sent ahead, as a record of
    /// the first of `kinds`.
    #[inline]
    pub fn send(&mut self, lane: usize, kinds: [u8; 2], head: &[u8], body: impl Body) -> Sent {
        match self.send_whole(lane, kinds, head, body) {
            Ok(false) => Sent::Inline,
            Ok(true) => Sent::Staged,
            Err(Full::Staging) if self.trickle(lane, kinds[1], head, &body.to_vec()) => {
                Sent::Staged
            }
            Err(Full::Staging) => Sent::Trickling,
            Err(_) => Sent::Full,
        }
    }

    /// The same in one piece or not at all. Returns whether it was staged.
    #[inline(always)]
    pub fn send_whole(
        &mut self,
        lane: usize,
        kinds: [u8; 2],
        head: &[u8],
        body: impl Body,
    ) -> Result<bool, Full> {
        match self.is_inline(body.len()) {
            true => body.send(&mut self.mailbox, lane, kinds[1], head),
            false => body.send_staged(&mut self.mailbox, lane, kinds, head).map(|()| true),
        }
    }

    /// The same for a record that fits one slot, whatever the rungs. False if it does not, or if
    /// there was no room.
    #[inline(always)]
    pub fn send_in_slot(&mut self, lane: usize, kind: u8, head: &[u8], body: [&[u8]; 2]) -> bool {
        self.mailbox.send_in_slot(lane, kind, head, body)
    }

    /// Sends a record whose body fits a lane, unless it would have to be queued.
    #[inline(always)]
    pub fn try_post(&mut self, lane: usize, kind: u8, head: &[u8], body: &[u8]) -> bool {
        debug_assert!(body.len() <= self.mailbox.max_inline());
        self.is_clear(lane) && self.mailbox.send(lane, kind, head, body).is_ok()
    }

    /// Sends it now, or as soon as there is room.
    #[inline(always)]
    pub fn post(&mut self, lane: usize, kind: u8, head: &[u8], body: &[u8]) {
        if !self.try_post(lane, kind, head, body) {
            self.post_later(lane, kind, head, body);
        }
    }

    #[cold]
    fn post_later(&mut self, lane: usize, kind: u8, head: &[u8], body: &[u8]) {
        if !self.lanes[lane].is_muted {
            self.enqueue(lane, Queued::new(kind, head, body, false));
        }
    }

    /// Sends the start of `bytes` in one record, and returns how many went.
    #[inline]
    pub fn send_data(&mut self, lane: usize, head: Data, bytes: impl Body) -> u64 {
        if !self.is_clear(lane) {
            return 0;
        }
        let sent = match bytes.send(&mut self.mailbox, lane, kind::DATA, bytes_of(&head)) {
            Err(Full::Staging) => {
                let piece = bytes.first(self.mailbox.max_inline());
                piece.send(&mut self.mailbox, lane, kind::DATA, bytes_of(&head)).map(|_| piece)
            }
            other => other.map(|_| bytes),
        };
        sent.map_or(0, |bytes| bytes.len() as u64)
    }

    /// Sends a record in pieces, and returns whether they have all gone already.
    #[cold]
    pub(super) fn trickle(&mut self, lane: usize, kind: u8, head: &[u8], body: &[u8]) -> bool {
        let mut queued = Queued::new(kind, head, body, true);
        queued.send(&mut self.mailbox, lane, &mut false) || {
            self.enqueue(lane, queued);
            false
        }
    }

    /// Whether the record that was `Sent::Trickling` is still here. It is first in its queue.
    pub fn is_trickling(&self, lane: usize) -> bool {
        self.lanes[lane].backlog.front().is_some_and(Queued::is_in_pieces)
    }

    /// Drops the rest of that record. The peer drops its start.
    pub fn stop_trickling(&mut self, lane: usize) {
        self.lanes[lane].backlog.pop_front_if(|queued| queued.is_in_pieces());
    }

    /// Takes back one of the last records that were queued, and returns whether it was there.
    pub fn unpost(&mut self, lane: usize, kind: u8, head_start: &[u8]) -> bool {
        let backlog = &mut self.lanes[lane].backlog;
        let back = backlog.iter().rev().take(1024).position(|it| it.begins(kind, head_start));
        back.and_then(|back| backlog.remove(backlog.len() - 1 - back)).is_some()
    }

    /// Whether records wait in a lane's queue.
    pub fn has_backlog(&self, lane: usize) -> bool {
        !self.lanes[lane].backlog.is_empty()
    }

    fn enqueue(&mut self, lane: usize, queued: Queued) {
        if self.is_clear(lane) {
            self.clear[lane].0 = usize::MAX;
            self.backlogged.push(lane);
        }
        self.lanes[lane].backlog.push_back(queued);
    }

    #[inline(always)]
    pub fn any_backlog(&self) -> bool {
        !self.backlogged.is_empty()
    }

    pub fn flush_backlogs(&mut self) -> bool {
        let mut moved = false;
        self.backlogged.retain(|&lane| {
            let state = &mut self.lanes[lane];
            while state
                .backlog
                .pop_front_if(|it| it.send(&mut self.mailbox, lane, &mut moved))
                .is_some()
            {}
            if state.backlog.is_empty() {
                (self.clear[lane].0, moved) = (state.peer, true);
            }
            !state.backlog.is_empty()
        });
        moved
    }
}
