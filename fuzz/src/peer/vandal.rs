//! Damages what the corrupt peer shares with the victim.
//!
//! It keeps to that pair's own lanes and words, and to seats in the corrupt peer's name. Every
//! peer maps the whole inbox, so nothing can protect the honest peer's lane from a stray write.

use std::sync::atomic::Ordering::Relaxed;

use nearwire_shm::claim::Entry;
use nearwire_shm::{Layout, MAX_HEAD, Mapped, Memory};

use super::{CORRUPT, TO_VICTIM};
use crate::input::Input;

const SLOT: usize = 64;
const SLOTS: usize = Layout::STANDARD.slots;
const STAMP: usize = 8;
/// The entries of a table that a run can use.
const ENTRIES: usize = 16;
const SEAT_LANE: u64 = 0xfff << 21;

/// A record that the corrupt peer has sent, and where its frame lies in the ring.
struct Seen {
    at: usize,
    kind: u8,
    head: Vec<u8>,
    body: Vec<u8>,
}

pub struct Vandal {
    /// The corrupt peer's lane in the victim's inbox, and the victim's in its own.
    lanes: [Mapped; 2],
    ring: Mapped,
    /// The tables of exposures, in the same order.
    tables: [Mapped; 2],
    position: usize,
    seen: Vec<Seen>,
}

fn read(memory: &Mapped, at: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    memory.read(at, &mut bytes);
    bytes
}

impl Vandal {
    pub fn new(victim: Mapped, corrupt: Mapped) -> Self {
        let layout = Layout::STANDARD;
        let lanes = [(victim, CORRUPT), (corrupt, TO_VICTIM)]
            .map(|(inbox, lane)| inbox.slice(layout.lane(lane).start, layout.lane(lane).len()));
        let table = (layout.exposure_table().start, Entry::<Mapped>::bytes(ENTRIES));
        let tables = [victim, corrupt].map(|inbox| inbox.slice(table.0, table.1));
        let ring = lanes[0].slice(lanes[0].len() - SLOTS * SLOT, SLOTS * SLOT);
        Self { lanes, ring, tables, position: 0, seen: Vec::new() }
    }

    /// Notes the records that have been published since the last call.
    pub fn watch(&mut self) {
        loop {
            let at = self.position % SLOTS * SLOT;
            let stamp = self.ring.load(at, Relaxed);
            let (len, kind) = (usize::from((stamp >> 32) as u16), (stamp >> 48) as u8);
            if stamp as u32 != self.position as u32 | 1 << 31 {
                return;
            }
            if at + STAMP + len > self.ring.len() {
                self.position = (self.position + 1).next_multiple_of(SLOTS);
                continue;
            }
            let mut head = read(&self.ring, at + STAMP, len);
            let body = head.split_off(((stamp >> 56) as usize & 127).min(len).min(MAX_HEAD));
            self.seen.push(Seen { at, kind, head, body });
            self.position += (STAMP + len).div_ceil(SLOT);
        }
    }

    fn recent(&self, input: &mut Input<'_>) -> Option<&Seen> {
        self.seen.iter().rev().nth(input.below(self.seen.len().max(1)))
    }

    /// Changes a field of a record in place, which the victim may not have read yet.
    pub fn damage_record(&self, input: &mut Input<'_>) {
        let Some(Seen { at, head, body, .. }) = self.recent(input) else { return };
        let mut frame = read(&self.ring, at + STAMP, head.len() + body.len());
        input.damage(&mut frame);
        self.ring.write(at + STAMP, &frame);
    }

    /// A kind, a head and a body: made up, or an earlier record's with changes.
    pub fn forgery(&self, input: &mut Input<'_>) -> (u8, Vec<u8>, Vec<u8>) {
        let (mut kind, mut head, mut body) = match self.recent(input) {
            Some(seen) => (seen.kind, seen.head.clone(), seen.body.clone()),
            None => Default::default(),
        };
        for _ in 0..input.below(5) {
            match input.below(8) {
                0 | 1 => {
                    kind = input.below(28) as u8;
                    head.resize(input.below(7) * 8, 0);
                }
                2 | 3 => input.damage(&mut head),
                4 => input.damage(&mut body),
                5 => head = input.chunk(MAX_HEAD).to_vec(),
                6 => body = input.chunk(255).to_vec(),
                _ => body.resize(input.below(128) * 8, 0),
            }
        }
        body.truncate(1024);
        (kind, head, body)
    }

    /// Changes a control word of either lane, or a stamp, or writes raw bytes.
    pub fn damage_lane(&self, input: &mut Input<'_>) {
        let control = self.lanes[0].len() - self.ring.len();
        let slot = self.position.wrapping_add(input.byte() as i8 as usize) % SLOTS * SLOT;
        let (memory, at) = match input.below(4) {
            side @ (0 | 1) => (self.lanes[side], input.below(control / 8) * 8),
            2 => (self.ring, slot),
            _ => return self.ring.write(slot, input.chunk(SLOT)),
        };
        memory.store(at, input.change(memory.load(at, Relaxed)), Relaxed);
    }

    /// Changes a gate or a seat, in either table.
    pub fn damage_claim(&self, input: &mut Input<'_>) {
        let (side, at) = (input.below(2), input.below(ENTRIES * 8) * 8);
        let mut word = input.change(self.tables[side].load(at, Relaxed));
        if side == 0 && !at.is_multiple_of(Entry::<Mapped>::bytes(1)) {
            word = word & !SEAT_LANE | (CORRUPT as u64) << SEAT_LANE.trailing_zeros();
        }
        self.tables[side].store(at, word, Relaxed);
    }

    /// Frees the corrupt peer of the claims that were made up, so that it can be dropped.
    pub fn clear_up(&self) {
        self.tables[1].write(0, &vec![0; self.tables[1].len()]);
    }
}
