//! The only source of chance in a simulation.

use std::ops::Range;

/// SplitMix64. It is written out so that no update of a dependency changes what a seed does.
#[derive(Debug)]
pub(super) struct Dice(pub u64);

impl Dice {
    pub fn roll(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// The start of an empty range.
    pub fn within(&mut self, range: Range<u64>) -> u64 {
        range.start + self.roll() % range.end.saturating_sub(range.start).max(1)
    }

    pub fn one_in(&mut self, chances: u64) -> bool {
        self.within(0..chances) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.within(0..choices.len() as u64) as usize]
    }
}
