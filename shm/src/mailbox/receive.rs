//! Receiving: which lanes are polled, and how the owner of an inbox falls asleep.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use super::lane::{Consumer, Corrupt, Frame};
use super::send::label;
use super::watch::Watch;
use super::{LABEL_HEAD_SHIFT, LABEL_STAGED, MAX_HEAD, Mailbox, Pair, REFERENCE, Sleep};
use crate::{Layout, Memory};

/// Each watched lane costs every poll a load. Senders beyond these use the doorbell.
const MAX_WATCHED: usize = 16;
/// A heavy fence interrupts every rank, so a lane must carry about this many laps of records
/// to earn one. The tiny lanes of models get there at once.
const HOT_AFTER_LAPS: usize = 4;
/// Lanes that carry nothing for this many polls stop being watched.
const SWEEP_EVERY: u32 = 1 << 14;

/// A received record. Its bytes are the sender's until it is [released](Mailbox::release).
#[derive(Clone, Copy, Debug)]
pub struct Record<M> {
    /// The lane that it came by.
    pub lane: usize,
    /// The sender's choice.
    pub kind: u8,
    /// Whether the body lies in a staging buffer.
    pub staged: bool,
    /// The head. Copy it out once, and check the copy.
    pub head: M,
    /// The body.
    pub body: M,
}

/// What [`Mailbox::poll`] found.
#[derive(Debug)]
pub enum Polled<M> {
    /// Nothing.
    Empty,
    /// The oldest record of some lane. It comes again until it is released.
    Record(Record<M>),
    /// The doorbell rang for something other than a lane.
    News,
    /// This lane holds what no correct peer writes. Mute it.
    Corrupt(usize),
}

/// What the owner may do after [`Mailbox::arm`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Armed {
    /// Sleep: whatever comes will wake it.
    Sleep,
    /// Sleep only briefly: the heavy fence failed, so a sender may not have seen us go.
    Nap,
    /// Poll again.
    Work,
}

impl<M: Memory> Mailbox<M> {
    /// Looks for a record, taking the lanes in turn.
    #[inline(always)]
    pub fn poll(&mut self) -> Polled<M> {
        if self.doorbell.is_due() && self.answer_doorbell() {
            return Polled::News;
        }
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(SWEEP_EVERY) {
            self.sweep();
        }
        for _ in 0..self.active.len() {
            self.cursor = if self.cursor + 1 < self.active.len() { self.cursor + 1 } else { 0 };
            let lane = self.active[self.cursor];
            let Some(pair) = &mut self.pairs[lane] else { continue };
            match pair.peek(lane) {
                Ok(Some(record)) => return Polled::Record(record),
                Ok(None) if pair.watch == Watch::Off => {
                    pair.active = false;
                    self.active.remove(self.cursor);
                    self.cursor = self.cursor.checked_sub(1).unwrap_or(self.active.len());
                }
                Ok(None) => {}
                Err(Corrupt) => return Polled::Corrupt(lane),
            }
        }
        Polled::Empty
    }

    /// Whether [`poll`](Self::poll) has something to do. Cheaper, for spinning on.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.doorbell.is_due() || self.active.iter().any(|&lane| self.has_record(lane))
    }

    /// Whether a lane holds a record, whether or not its sender lived to ring.
    #[inline(always)]
    pub fn has_record(&self, lane: usize) -> bool {
        self.pair(lane).is_some_and(|pair| pair.rx.is_ready())
    }

    /// Has [`poll`](Self::poll) visit a lane until it is empty.
    pub fn visit(&mut self, lane: usize) {
        if let Some(Some(pair)) = self.pairs.get_mut(lane)
            && !std::mem::replace(&mut pair.active, true)
        {
            self.active.push(lane);
        }
    }

    /// Hands a record's room back to its sender.
    #[inline(always)]
    pub fn release(&mut self, record: &Record<M>) {
        let Some(Some(pair)) = self.pairs.get_mut(record.lane) else { return };
        let len = record.head.len() + if record.staged { REFERENCE } else { record.body.len() };
        pair.heat = pair.heat.wrapping_add(1);
        if pair.rx.release(len, record.staged) {
            pair.reported(self.layout.slots, self.heavy_fence.is_some());
        }
    }

    /// Passes `take` a lane's oldest records, and releases them, for as long as they have this kind
    /// and length of head and it returns true. Returns how many it took, up to `most`. It is
    /// quicker than polls, but does not replace them.
    #[inline(always)]
    pub fn take_quickly(
        &mut self,
        lane: usize,
        (kind, head_len): (u8, usize),
        most: u32,
        mut take: impl FnMut(Record<M>) -> bool,
    ) -> u32 {
        let Some(Some(pair)) = self.pairs.get_mut(lane) else { return 0 };
        let (mut taken, mut urgent) = (0, false);
        while taken < most
            && let Some(Frame { label: found, bytes }) = pair.rx.peek_at_head()
            && let Some(rest) = bytes.len().checked_sub(head_len)
        {
            let (head, body) = (bytes.slice(0, head_len), bytes.slice(head_len, rest));
            // Twice, so that each is compiled for its own case.
            if found == label(kind, head_len) {
                if !take(Record { lane, kind, staged: false, head, body }) {
                    break;
                }
            } else if found == label(kind, head_len) | LABEL_STAGED
                && let Ok(body) = pair.staged_body(&body)
                && take(Record { lane, kind, staged: true, head, body })
            {
                urgent = true;
            } else {
                break;
            }
            taken += 1;
            if pair.rx.release(bytes.len(), false) {
                pair.reported(self.layout.slots, self.heavy_fence.is_some());
            }
        }
        pair.heat = pair.heat.wrapping_add(taken);
        if urgent {
            pair.rx.report();
            pair.reported(self.layout.slots, self.heavy_fence.is_some());
        }
        taken
    }

    #[inline(never)]
    fn answer_doorbell(&mut self) -> bool {
        self.doorbell.collect(|lane| {
            let Some(Some(pair)) = self.pairs.get_mut(lane) else { return };
            if !std::mem::replace(&mut pair.active, true) {
                self.active.push(lane);
            }
            if pair.watch == Watch::Off && self.watched < MAX_WATCHED {
                self.watched += 1;
                (pair.heat, pair.swept_heat) = (0, u32::MAX);
                pair.set_watch(Watch::Warm);
            }
        })
    }

    /// Stops watching the lanes that have gone quiet, once there are enough to slow a poll.
    #[cold]
    pub fn sweep(&mut self) {
        let quiet = |pair: &Pair<M>| pair.heat == pair.swept_heat;
        if self.watched > 2 {
            self.unwatch(quiet);
        }
        for &lane in &self.active {
            if let Some(pair) = &mut self.pairs[lane] {
                pair.swept_heat = pair.heat;
            }
        }
    }

    /// Has the senders of the chosen lanes ring from now on. The lanes stay active, so they are
    /// looked at once more after the fence. Hot ones stay watched if the heavy fence fails.
    fn unwatch(&mut self, chosen: impl Fn(&Pair<M>) -> bool) {
        let mut hot = Vec::new();
        for &lane in &self.active {
            let Some(pair) = &mut self.pairs[lane] else { continue };
            if pair.watch != Watch::Off && chosen(pair) {
                hot.extend((pair.watch == Watch::Hot).then_some(lane));
                pair.set_watch(Watch::Off);
                self.watched -= 1;
            }
        }
        // Pairs with the fences in `Flags::needs_ring` and `Flags::take_starved`.
        M::fence(SeqCst);
        // Pairs with the light fence in `Flags::is_hot`.
        if hot.is_empty() || self.heavy_fence.as_ref().is_some_and(|fence| fence()) {
            return;
        }
        // A record that was sent with no fence may still be on its way, whenever we next sleep.
        (self.heavy_fence, self.nap_owed) = (None, true);
        for lane in hot {
            if let Some(pair) = &mut self.pairs[lane] {
                pair.set_watch(Watch::Warm);
                self.watched += 1;
            }
        }
    }

    /// Prepares to sleep until there is news, leaving records where they are. False if some
    /// came first.
    pub fn arm_for_news(&mut self, how: Sleep) -> bool {
        !self.answer_doorbell() && self.doorbell.arm(how)
    }

    /// Prepares to sleep until a record, space for a refused one, or a
    /// [`notify`](Self::notify) comes. Words that peers notify about must be read again between
    /// this and sleeping. The next [`poll`](Self::poll) ends the arming.
    pub fn arm(&mut self, how: Sleep) -> Armed {
        for pair in self.wanting.iter().filter_map(|&lane| self.pairs[lane].as_ref()) {
            pair.tx_flags.set_starved();
        }
        self.unwatch(|_| true);
        let work = self.active.iter().any(|&lane| self.has_record(lane)) | self.look_for_room();
        match !work && self.doorbell.arm(how) {
            false => Armed::Work,
            true if std::mem::take(&mut self.nap_owed) => Armed::Nap,
            true => Armed::Sleep,
        }
    }
}

/// The offset and the length of a staged body, within `staging` bytes.
#[inline(always)]
fn follow(reference: &impl Memory, staging: usize) -> Result<(usize, usize), Corrupt> {
    let mut word = [0; REFERENCE];
    (reference.len() == REFERENCE).then(|| reference.read(0, &mut word)).ok_or(Corrupt)?;
    let word = u64::from_ne_bytes(word);
    let (offset, len) = (word as u32 as usize, (word >> 32) as usize);
    (offset + len <= staging).then_some((offset, len)).ok_or(Corrupt)
}

/// The parts of its sender's inbox that the records of a lane name, in order and with no overlap.
/// The lane must never have been read. What is malformed is left for its reader to find.
pub(crate) fn staged_ranges(
    inbox: &impl Memory,
    layout: &Layout,
    lane: usize,
) -> Vec<Range<usize>> {
    let (mut rx, staging) =
        (Consumer::new(&super::part(inbox, layout.lane(lane)), 0), layout.staging());
    let mut ranges = Vec::new();
    for _ in 0..layout.slots {
        let Ok(Some(Frame { label, bytes })) = rx.peek() else { break };
        if let Some(at) = bytes.len().checked_sub(REFERENCE).filter(|_| label & LABEL_STAGED != 0)
            && let Ok((offset, len)) = follow(&bytes.slice(at, REFERENCE), staging.len())
        {
            ranges.push(staging.start + offset..staging.start + offset + len);
        }
        rx.pass(bytes.len());
    }
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let overlaps = next.start <= kept.end;
        if overlaps {
            kept.end = kept.end.max(next.end);
        }
        overlaps
    });
    ranges
}

impl<M: Memory> Pair<M> {
    #[inline(always)]
    fn peek(&mut self, lane: usize) -> Result<Option<Record<M>>, Corrupt> {
        let Some(Frame { label, bytes }) = self.rx.peek()? else { return Ok(None) };
        let head_len = usize::from((label & !LABEL_STAGED) >> LABEL_HEAD_SHIFT);
        let rest =
            bytes.len().checked_sub(head_len).filter(|_| head_len <= MAX_HEAD).ok_or(Corrupt)?;
        let staged = label & LABEL_STAGED != 0;
        let mut body = bytes.slice(head_len, rest);
        if staged {
            body = self.staged_body(&body)?;
        }
        Ok(Some(Record { lane, kind: label as u8, staged, head: bytes.slice(0, head_len), body }))
    }

    #[inline]
    fn staged_body(&self, reference: &M) -> Result<M, Corrupt> {
        follow(reference, self.staging.len()).map(|(offset, len)| self.staging.slice(offset, len))
    }

    fn set_watch(&mut self, watch: Watch) {
        self.watch = watch;
        self.rx_flags.set_watch(watch);
    }

    /// After our head was reported.
    #[inline(never)]
    fn reported(&mut self, slots: usize, has_heavy_fence: bool) {
        // A peer that watches our lane as hot runs the heavy fence, and reads our head again,
        // before it sleeps.
        if !self.tx_flags.is_hot() && self.rx_flags.take_starved() {
            self.ring();
        }
        let earned = self.heat as usize > HOT_AFTER_LAPS * (slots - 4);
        if self.watch == Watch::Warm && earned && self.may_be_hot && has_heavy_fence {
            self.set_watch(Watch::Hot);
        }
    }
}

#[cfg(test)]
#[allow(unsafe_code, reason = "lays an inbox over a vector")]
mod tests {
    use std::ptr::NonNull;

    use super::super::lane::Producer;
    use super::*;
    use crate::Mapped;

    #[test]
    fn forged_references_name_no_byte_twice_and_none_outside_the_staging_buffers() {
        let layout = Layout::mailbox(1).unwrap();
        let mut words = vec![0_u64; layout.bytes() / 8];
        // SAFETY: `words` outlives the view, and is reached only through it.
        let inbox = unsafe { Mapped::new(NonNull::from(&mut words[..]).cast(), layout.bytes()) };
        let mut tx = Producer::new(&super::super::part(&inbox, layout.lane(0)), 0);
        let (start, all) = (layout.staging().start, layout.staging().len() as u64);
        for (offset, len) in
            [(500, 10), (0, 100), (all, 1), (20, 10), (0, u32::MAX.into()), (90, 20)]
        {
            assert!(tx.push_slot(LABEL_STAGED, [&(offset | len << 32).to_ne_bytes()]));
        }
        assert!(tx.push_slot(LABEL_STAGED, [b"short"]));
        assert_eq!(
            staged_ranges(&inbox, &layout, 0),
            [start..start + 110, start + 500..start + 510]
        );
    }
}
