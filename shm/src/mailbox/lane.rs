//! A ring of 64-byte slots with one producer and one consumer.
//!
//! A frame takes one or more neighbouring slots. Its first word is a stamp, and the one release
//! store of that stamp publishes it, so a producer that stops anywhere leaves nothing half done.
//! The consumer looks only at the word where the next stamp will be.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::Memory;
use crate::layout::{LANE_CONTROL, SLOT};

/// Control word, written by the consumer: the slots that it has finished with.
const HEAD: usize = 0;
pub(super) const STAMP: usize = 8;
/// How far ahead of its tail the producer asks for cache lines: past where the consumer spins.
const PREFETCH_SLOTS: u64 = 4;
/// The length in the stamp of a frame that only says "go on at slot zero".
const SKIP: u16 = u16::MAX;

/// A stamp holds the low half of its position. That cannot mislead: the word that it replaces
/// is zero or a stamp from exactly one lap before (see `Producer::suspect`). The extra bit keeps
/// it from ever being zero.
#[inline(always)]
fn mark(position: u64) -> u32 {
    position as u32 | 1 << 31
}

#[inline(always)]
fn slots_for(len: usize) -> u64 {
    (STAMP + len).div_ceil(SLOT) as u64
}

/// The most bytes in one frame. A skip, such a frame, the free slot after it and the slots that
/// the consumer has not yet reported always fit together, so an idle consumer blocks nobody.
pub(super) fn max_frame(slots: usize) -> usize {
    (slots / 4 + 1) * SLOT - STAMP
}

#[derive(Clone, Debug)]
struct Ring<M> {
    control: M,
    slots: M,
    count: u64,
}

impl<M: Memory> Ring<M> {
    fn new(lane: &M) -> Self {
        let slots = lane.slice(LANE_CONTROL, lane.len() - LANE_CONTROL);
        let count = (slots.len() / SLOT) as u64;
        assert!(count.is_power_of_two() && (4..=64).contains(&count), "unusable lane size");
        Self { control: lane.slice(0, LANE_CONTROL), slots, count }
    }

    #[inline(always)]
    fn index(&self, position: u64) -> u64 {
        position & (self.count - 1)
    }

    /// The mask is made from the length, so that the compiler sees that a slot is within bounds.
    #[inline(always)]
    fn offset(&self, position: u64) -> usize {
        (position as usize).wrapping_mul(SLOT) & (self.slots.len() - SLOT)
    }

    #[inline(always)]
    fn slot(&self, position: u64) -> M {
        self.slots.slice(self.offset(position), SLOT)
    }
}

/// The sending end.
#[derive(Debug)]
pub(super) struct Producer<M> {
    ring: Ring<M>,
    tail: u64,
    /// The consumer's head when it was last read.
    head: u64,
    /// Slots whose first word is payload, or a stamp older than one lap. Such a word is zeroed
    /// before the consumer can get to it.
    suspect: u64,
}

impl<M: Memory> Producer<M> {
    pub fn new(lane: &M, position: u64) -> Self {
        Self { ring: Ring::new(lane), tail: position, head: position, suspect: 0 }
    }

    #[inline(always)]
    pub fn tail(&self) -> u64 {
        self.tail
    }

    #[inline(always)]
    pub fn head(&self) -> u64 {
        self.head
    }

    /// Reads the consumer's head again. One that makes no sense is ignored.
    pub fn refresh(&mut self) -> u64 {
        // Acquire: pairs with the Release in `Consumer::release`, after which the slots and the
        // staging buffers that they name may be written again.
        let head = self.ring.control.load(HEAD, Acquire);
        if head.wrapping_sub(self.head) <= self.tail.wrapping_sub(self.head) {
            self.head = head;
        }
        self.head
    }

    /// Whether `slots` and one more are free: publishing may have to zero the next stamp.
    #[inline(always)]
    fn has(&self, slots: u64) -> bool {
        self.tail.wrapping_sub(self.head) + slots < self.ring.count
    }

    /// Finds room for a frame of `len` bytes, at most `max_frame`, and returns them.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> Option<M> {
        let need = slots_for(len);
        let to_end = self.ring.count - self.ring.index(self.tail);
        if need > to_end || !self.has(need) {
            self.make_room(need, to_end)?;
        }
        // Now and not at the commit, which may never come.
        if need > 1 {
            self.suspect |= self.followers(need);
        }
        Some(self.ring.slots.slice(self.ring.offset(self.tail) + STAMP, len))
    }

    #[cold]
    fn make_room(&mut self, need: u64, to_end: u64) -> Option<()> {
        let skipped = if need > to_end { to_end } else { 0 };
        if !self.has(skipped + need) {
            self.refresh();
            self.has(skipped + need).then_some(())?;
        }
        if skipped != 0 {
            self.suspect |= self.followers(skipped);
            self.publish(skipped, SKIP, 0);
        }
        Some(())
    }

    /// Publishes the frame that was just reserved with this `len`.
    #[inline(always)]
    pub fn commit(&mut self, len: usize, label: u16) {
        self.publish(slots_for(len), len as u16, label);
    }

    /// The slots after the first of a frame at the tail.
    #[inline(always)]
    fn followers(&self, slots: u64) -> u64 {
        ((1 << slots) - 2) << self.ring.index(self.tail)
    }

    /// Whether this many frames of one slot will go, reading the consumer's head if need be.
    #[inline(always)]
    pub fn has_slots(&mut self, slots: u64) -> bool {
        self.has(slots) || {
            self.refresh();
            self.has(slots)
        }
    }

    /// Reserves, fills and publishes a frame of one slot. False if no room is known of.
    #[inline(always)]
    pub fn push_slot<const N: usize>(&mut self, label: u16, parts: [&[u8]; N]) -> bool {
        if !self.has(1) {
            return false;
        }
        let len: usize = parts.iter().map(|part| part.len()).sum();
        self.publish_with(
            1,
            len as u16,
            label,
            #[inline(always)]
            |slot| {
                let mut at = STAMP;
                for part in parts {
                    slot.write(at, part);
                    at += part.len();
                }
            },
        );
        true
    }

    #[inline(always)]
    fn publish(&mut self, slots: u64, len: u16, label: u16) {
        self.publish_with(slots, len, label, |_| {});
    }

    #[inline(always)]
    fn publish_with(&mut self, slots: u64, len: u16, label: u16, fill: impl FnOnce(&M)) {
        // A copy, since the compiler takes each store to shared memory to change the original.
        let (ring, tail) = (self.ring.clone(), self.tail);
        let next = tail.wrapping_add(slots);
        self.tail = next;
        if self.suspect >> ring.index(next) & 1 != 0 {
            self.suspect &= !(1 << ring.index(next));
            // Relaxed: the consumer comes here only after it has acquired the stamp below.
            ring.slot(next).store(0, 0, Relaxed);
        }
        let slot = ring.slot(tail);
        fill(&slot);
        let stamp = u64::from(mark(tail)) | u64::from(len) << 32 | u64::from(label) << 48;
        // Release: pairs with the Acquire in `Consumer::stamp`, which may then read the payload.
        slot.store(0, stamp, Release);
        // The consumer last had that line, and any locked instruction after a store would wait for it.
        ring.slots.prefetch(ring.offset(next.wrapping_add(PREFETCH_SLOTS)));
    }
}

/// A published frame, valid until it is released.
#[derive(Debug)]
pub(super) struct Frame<M> {
    pub label: u16,
    pub bytes: M,
}

/// The producer wrote something that no correct producer writes.
#[derive(Debug)]
pub(super) struct Corrupt;

/// The receiving end.
#[derive(Debug)]
pub(super) struct Consumer<M> {
    ring: Ring<M>,
    head: u64,
    /// The head as the producer can see it.
    reported: u64,
}

impl<M: Memory> Consumer<M> {
    pub fn new(lane: &M, position: u64) -> Self {
        Self { ring: Ring::new(lane), head: position, reported: position }
    }

    #[inline(always)]
    fn stamp(&self) -> Option<u64> {
        let head = self.head;
        // Acquire: pairs with the Release in `Producer::publish`.
        let stamp = self.ring.slot(head).load(0, Acquire);
        (stamp as u32 == mark(head)).then_some(stamp)
    }

    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.stamp().is_some()
    }

    /// The oldest frame that has not been released.
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Frame<M>>, Corrupt> {
        loop {
            let Some(stamp) = self.stamp() else { return Ok(None) };
            let (len, label) = ((stamp >> 32) as u16, (stamp >> 48) as u16);
            let at = self.ring.offset(self.head);
            if at + STAMP + usize::from(len) <= self.ring.slots.len() {
                let bytes = self.ring.slots.slice(at + STAMP, len.into());
                return Ok(Some(Frame { label, bytes }));
            }
            if len != SKIP || at == 0 {
                return Err(Corrupt);
            }
            self.head = self.head.wrapping_add(self.ring.count - self.ring.index(self.head));
        }
    }

    /// The same, unless it follows a skip or is corrupt.
    #[inline(always)]
    pub fn peek_at_head(&self) -> Option<Frame<M>> {
        // Taken first, since the compiler reads them again after the stamp's load.
        let (slots, at) = (self.ring.slots.clone(), self.ring.offset(self.head) + STAMP);
        let stamp = self.stamp()?;
        let (len, label) = (usize::from((stamp >> 32) as u16), (stamp >> 48) as u16);
        (at <= slots.len().checked_sub(len)?).then(|| Frame { label, bytes: slots.slice(at, len) })
    }

    /// Finishes with the frame of `len` bytes that `peek` gave. The producer hears of it every
    /// quarter lap, so that the head's cache line rarely moves, or at once if `urgent`.
    /// Returns whether it was told.
    #[inline(always)]
    pub fn release(&mut self, len: usize, urgent: bool) -> bool {
        self.pass(len);
        let due = urgent || self.head.wrapping_sub(self.reported) >= self.ring.count / 4;
        if due {
            self.report();
        }
        due
    }

    /// Goes on to the next frame, and writes nothing.
    #[inline(always)]
    pub fn pass(&mut self, len: usize) {
        self.head = self.head.wrapping_add(slots_for(len));
    }

    /// Tells the producer of the head.
    #[inline(always)]
    pub fn report(&mut self) {
        self.reported = self.head;
        // Release: pairs with the Acquire in `Producer::refresh`; our reads come first.
        self.ring.control.store(HEAD, self.head, Release);
    }
}

#[cfg(test)]
#[allow(unsafe_code, reason = "lays a lane over a vector")]
mod tests {
    use std::collections::VecDeque;
    use std::ptr::NonNull;

    use super::*;
    use crate::Mapped;

    const SLOTS: usize = 64;

    /// Each word that begins a slot is the stamp which that slot will await in the next lap.
    fn forged_payload(position: u64, len: usize) -> Vec<u8> {
        let awaited = |word: u64| mark(position.wrapping_add(word / 8 + SLOTS as u64));
        (1..).flat_map(|word| u64::from(awaited(word)).to_ne_bytes()).take(len).collect()
    }

    /// Fills the lane with frames of every size and empties it, some laps over.
    fn run_from(start: u64) {
        let mut words = vec![0_u64; (LANE_CONTROL + SLOTS * SLOT) / 8];
        let len = 8 * words.len();
        // SAFETY: `words` outlives the view, and is reached only through it.
        let lane = unsafe { Mapped::new(NonNull::from(&mut words[..]).cast(), len) };
        // Relaxed: one thread plays both ends.
        lane.store(HEAD, start, Relaxed);
        let (mut producer, mut consumer) =
            (Producer::new(&lane, start), Consumer::new(&lane, start));
        let (mut sent, mut label) = (VecDeque::new(), 0_u16);
        while producer.tail().wrapping_sub(start) < 12 * SLOTS as u64 {
            loop {
                let len = [0, 56, 57, 8, 200, max_frame(SLOTS), 56][usize::from(label) % 7];
                let Some(frame) = producer.reserve(len) else { break };
                let payload = forged_payload(producer.tail(), len);
                frame.write(0, &payload);
                producer.commit(len, label);
                sent.push_back((label, payload));
                label += 1;
            }
            assert!(!sent.is_empty(), "an empty lane from {start} has no room");
            while let Some(frame) = consumer.peek().unwrap() {
                let mut payload = vec![0; frame.bytes.len()];
                frame.bytes.read(0, &mut payload);
                consumer.release(payload.len(), false);
                assert_eq!(Some((frame.label, payload)), sent.pop_front(), "from {start}");
            }
            assert!(sent.is_empty(), "a frame from {start} was lost");
        }
    }

    #[test]
    fn counters_pass_two_to_the_31_32_and_64() {
        for limit in [1 << 31, 1 << 32, 0_u64] {
            (0..3 * SLOTS as u64).for_each(|before| run_from(limit.wrapping_sub(before)));
        }
    }
}
