//! Sending records without ever waiting for space.
//!
//! The link's own records wait in one queue for each peer, and nothing overtakes that queue. A
//! record that finds no staging buffer is queued too, and trickles through the lane in pieces.
#![allow(unsafe_code, reason = "views a record that was put together in private memory")]

use std::ptr::NonNull;

use bytemuck::bytes_of;
use nearwire_shm::{Full, MAX_HEAD, Mailbox, Mapped, Memory, Record};

use super::core::Core;
use super::peer::lane_of;
use super::wire::{self, Checked, Corrupt, Piece, kind};
use crate::Rung;

/// The longest payload that travels in the lane. It could take four times that, but a stream of
/// such records would keep waiting for room.
pub(crate) const MAX_INLINE: usize = 256;

/// A record that waits for space.
#[derive(Debug)]
pub(super) struct Queued {
    kind: u8,
    head_len: usize,
    /// The head, then the body.
    bytes: Vec<u8>,
    /// For a record that goes in pieces, the bytes that have gone.
    trickled: Option<usize>,
}

impl Queued {
    /// Sends what there is room for, and returns whether that was all.
    fn send(&mut self, mailbox: &mut Mailbox<Mapped>, lane: usize, moved: &mut bool) -> bool {
        let Some(sent) = &mut self.trickled else {
            let (head, body) = self.bytes.split_at(self.head_len);
            let sent = mailbox.send(lane, self.kind, head, body).is_ok();
            *moved |= sent;
            return sent;
        };
        for part in self.bytes[*sent..].chunks(mailbox.max_inline()) {
            let (total, head_len) = (self.bytes.len() as u32, self.head_len as u8);
            let piece = Piece { total, kind: self.kind, head_len, first: (*sent == 0).into() };
            if mailbox.send(lane, kind::PIECE, bytes_of(&piece), part).is_err() {
                return false;
            }
            *sent += part.len();
            *moved = true;
        }
        true
    }
}

/// What became of a record of the layer above.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sent {
    Inline,
    Staged,
    /// It was copied, and is the peer's once [`Core::is_trickling`] is false.
    Trickling,
    /// Not sent. Try again after a turn.
    Full,
}

impl Core {
    /// The lane of a peer that can be sent to with no further checks.
    #[inline(always)]
    pub fn clear_lane(&self, peer: usize) -> Option<usize> {
        (self.clear.get(lane_of(peer)) == Some(&peer)).then_some(lane_of(peer))
    }

    #[inline(always)]
    pub(super) fn is_clear(&self, lane: usize) -> bool {
        self.clear[lane] != usize::MAX
    }

    /// The longest body of a record.
    pub fn max_body(&self) -> usize {
        self.mailbox.max_body()
    }

    /// What the peer on a lane has last posted with `post_notice`.
    #[inline(always)]
    pub fn notice(&self, lane: usize) -> u64 {
        self.mailbox.notice(lane)
    }

    pub fn post_notice(&self, notice: u64) {
        self.mailbox.post_notice(notice);
    }

    /// Whether a payload of this length travels in the lane.
    #[inline(always)]
    pub fn is_inline(&self, len: usize) -> bool {
        len <= MAX_INLINE && self.settings.rungs.has(Rung::Inline)
    }

    /// Sends a record on a clear lane.
    #[inline]
    pub fn send(&mut self, lane: usize, kind: u8, head: &[u8], body: &[u8]) -> Sent {
        match self.send_whole(lane, kind, head, body) {
            Ok(false) => Sent::Inline,
            Ok(true) => Sent::Staged,
            Err(full) => self.not_sent(full, lane, kind, head, body),
        }
    }

    /// The same in one piece or not at all. Returns whether it was staged.
    #[inline(always)]
    fn send_whole(
        &mut self,
        lane: usize,
        kind: u8,
        head: &[u8],
        body: &[u8],
    ) -> Result<bool, Full> {
        match self.is_inline(body.len()) {
            true => self.mailbox.send(lane, kind, head, body),
            false => {
                self.mailbox.send_staged(lane, [kind::PREVIEW, kind], head, body).map(|()| true)
            }
        }
    }

    /// The same, but it waits a moment for a peer that may be reading just now, since queueing
    /// costs more.
    #[inline(always)]
    pub fn send_soon(
        &mut self,
        lane: usize,
        kind: u8,
        head: &[u8],
        body: &[u8],
    ) -> Result<bool, Full> {
        loop {
            match self.send_whole(lane, kind, head, body) {
                Err(Full::Lane) if self.spin_for_room(lane) => {}
                sent => return sent,
            }
        }
    }

    /// The same for a body that [`is_inline`](Self::is_inline). False if there was no room.
    #[inline(always)]
    pub fn send_inline(&mut self, lane: usize, kind: u8, head: &[u8], body: &[u8]) -> bool {
        self.mailbox.send(lane, kind, head, body).is_ok()
    }

    #[cold]
    fn not_sent(&mut self, full: Full, lane: usize, kind: u8, head: &[u8], body: &[u8]) -> Sent {
        if full != Full::Staging {
            return Sent::Full;
        }
        if self.trickle(lane, kind, head, body) { Sent::Staged } else { Sent::Trickling }
    }

    /// Sends a record in pieces, and returns whether they have all gone already.
    pub(super) fn trickle(&mut self, lane: usize, kind: u8, head: &[u8], body: &[u8]) -> bool {
        let bytes = [head, body].concat();
        let mut queued = Queued { kind, head_len: head.len(), bytes, trickled: Some(0) };
        queued.send(&mut self.mailbox, lane, &mut false) || {
            self.enqueue(lane, queued);
            false
        }
    }

    /// Whether the record that was `Sent::Trickling` is still here. It is first in its queue.
    pub fn is_trickling(&self, lane: usize) -> bool {
        self.peer(lane).backlog.front().is_some_and(|queued| queued.trickled.is_some())
    }

    /// Drops the rest of that record. The peer drops its start.
    pub fn stop_trickling(&mut self, lane: usize) {
        self.peer_mut(lane).backlog.pop_front_if(|queued| queued.trickled.is_some());
    }

    /// Whether records wait in a lane's queue.
    pub fn has_backlog(&self, lane: usize) -> bool {
        !self.peer(lane).backlog.is_empty()
    }

    /// Sends a record whose body fits a lane, now or as soon as there is room.
    #[inline(always)]
    pub fn post(&mut self, lane: usize, kind: u8, head: &[u8], body: &[u8]) {
        debug_assert!(body.len() <= self.mailbox.max_inline());
        let sent = self.is_clear(lane) && self.mailbox.send(lane, kind, head, body).is_ok();
        if !sent {
            self.post_later(lane, kind, head, body);
        }
    }

    #[cold]
    fn post_later(&mut self, lane: usize, kind: u8, head: &[u8], body: &[u8]) {
        if !self.peer(lane).is_severed() {
            let bytes = [head, body].concat();
            self.enqueue(lane, Queued { kind, head_len: head.len(), bytes, trickled: None });
        }
    }

    fn enqueue(&mut self, lane: usize, queued: Queued) {
        if self.is_clear(lane) {
            self.clear[lane] = usize::MAX;
            self.backlogged.push(lane);
        }
        self.peer_mut(lane).backlog.push_back(queued);
    }

    pub(super) fn flush_backlogs(&mut self) -> bool {
        let mut moved = false;
        self.backlogged.retain(|&lane| {
            let Some(peer) = self.peers[lane].as_mut().filter(|it| !it.is_severed()) else {
                return false;
            };
            while peer
                .backlog
                .pop_front_if(|it| it.send(&mut self.mailbox, lane, &mut moved))
                .is_some()
            {}
            if peer.backlog.is_empty() {
                (self.clear[lane], moved) = (peer.id, true);
            }
            !peer.backlog.is_empty()
        });
        moved
    }

    /// Adds a piece to its record, and returns that record once it is whole.
    pub(super) fn on_piece(&mut self, record: &Record<Mapped>) -> Checked<Option<Record<Mapped>>> {
        let Piece { total, kind, head_len, first } = wire::head(record)?;
        let (total, head_len, most) = (total as usize, usize::from(head_len), self.max_body());
        let assembly = &mut self.peer_mut(record.lane).assembly;
        if first != 0 {
            assembly.clear();
        }
        let (start, end) = (assembly.len(), assembly.len() + record.body.len());
        if kind >= kind::OWN
            || head_len > MAX_HEAD.min(total)
            || total > head_len + most
            || end > total
        {
            return Err(Corrupt("the pieces of a record do not fit together"));
        }
        assembly.resize(end, 0);
        record.body.read(0, &mut assembly[start..]);
        if end < total {
            return Ok(None);
        }
        self.assembled.0 = std::mem::take(assembly);
        // SAFETY: `assembled` is left alone until the next turn, by when the record is released.
        let whole = unsafe { Mapped::new(NonNull::from(&mut self.assembled.0[..]).cast(), total) };
        let (head, body) = (whole.slice(0, head_len), whole.slice(head_len, total - head_len));
        Ok(Some(Record { lane: record.lane, kind, staged: true, head, body }))
    }
}
