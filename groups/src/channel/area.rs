//! How a rank's memory for a channel is cut up. Every rank can work that out for every other.
//!
//! It has the rank's state, the own words and the lines of each ring's end, room for a long plan,
//! the slots of the rings that lead to it, and the cells of collectives.

use nearwire::extension::{Bytes, error};
use nearwire::{ErrorKind, Result};

use crate::protocol::plan::Route;
use crate::protocol::words::{SLOTS, line, own, state};

/// The most stripes of one direction.
pub const STRIPES: u64 = 32;
/// The longest plan.
pub const PLAN_WORDS: usize = 1 << 17;
/// Shares and slots are multiples of this, so that a warp's accesses are whole lines.
pub const GRAIN: u64 = 512;
/// There are fewer stripes, rather than slots that are shorter than this.
const GOOD_SLOT: u64 = 16 << 10;
const LONGEST_SLOT: u64 = 1 << 20;
/// The bytes of one direction's ends.
const ENDS: u64 = STRIPES * (own::BYTES + line::BYTES);

#[derive(Clone, Debug)]
pub struct Area {
    /// The ranks that it has rings with, in order. Its own is among them.
    pub peers: Vec<usize>,
    stripes: u64,
    slot_bytes: u64,
    /// The bytes at its end for the cells of collectives.
    pub cell_room: u64,
}

impl Area {
    pub fn new(peers: Vec<usize>, budget: u64, most_stripes: u64) -> Result<Self> {
        let mut area = Self { peers, stripes: 0, slot_bytes: 0, cell_room: 0 };
        let (fixed, slots) = (area.slots_start(), area.peers.len() as u64 * SLOTS);
        let room = budget.saturating_sub(fixed) / slots;
        if room < GRAIN {
            let (budget, least) = (Bytes(budget), Bytes(fixed + slots * GRAIN));
            let text = format!("its memory leaves {budget} for its rings, which need {least}");
            return Err(error(ErrorKind::Limit, text, None));
        }
        area.stripes = (room / GOOD_SLOT).clamp(1, most_stripes.min(STRIPES));
        area.slot_bytes = (room / area.stripes / GRAIN * GRAIN).min(LONGEST_SLOT);
        Ok(area)
    }

    pub fn with_cells(self, cell_room: u64) -> Self {
        Self { cell_room, ..self }
    }

    /// The bytes at its start, which must be zero at first.
    pub fn head(&self) -> u64 {
        state::BYTES + 2 * ENDS * self.peers.len() as u64
    }

    /// Where a long plan goes.
    pub fn plan_start(&self) -> u64 {
        self.head().next_multiple_of(GRAIN)
    }

    fn slots_start(&self) -> u64 {
        self.plan_start() + 8 * PLAN_WORDS as u64
    }

    fn ring_bytes(&self) -> u64 {
        self.stripes * SLOTS * self.slot_bytes
    }

    pub fn bytes(&self) -> u64 {
        self.slots_start() + self.peers.len() as u64 * self.ring_bytes() + self.cell_room
    }

    fn index(&self, peer: usize) -> u64 {
        self.peers.partition_point(|other| *other < peer) as u64
    }

    /// Where the own words of the ends for a peer start, and their lines.
    pub fn ends(&self, peer: usize, is_send: bool) -> [u64; 2] {
        let start = state::BYTES + (2 * self.index(peer) + u64::from(is_send)) * ENDS;
        [start, start + STRIPES * own::BYTES]
    }

    /// A route with all its stripes and no messages. Each end is a rank, its area, and where the
    /// first of them has that.
    pub fn route(is_send: bool, near: (usize, &Self, u64), far: (usize, &Self, u64)) -> Route {
        let (sender, (_, area, start)) = if is_send { (near.0, far) } else { (far.0, near) };
        let [own, line] = near.1.ends(far.0, is_send).map(|offset| near.2 + offset);
        Route {
            own,
            near: line,
            far: far.2 + far.1.ends(near.0, !is_send)[1],
            slots: start + area.slots_start() + area.index(sender) * area.ring_bytes(),
            slot_bytes: area.slot_bytes,
            stripes: area.stripes,
            is_send: is_send.into(),
            peer: far.0 as u64,
            ..Route::default()
        }
    }
}
