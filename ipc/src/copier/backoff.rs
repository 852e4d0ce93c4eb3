//! Spacing out tries at something that is slow to refuse.

const LONGEST_GAP: u32 = 4096;

/// Lets twice as many chances pass after each try.
#[derive(Debug, Default)]
pub(super) struct Backoff {
    gap: u32,
    left: u32,
}

impl Backoff {
    pub fn is_due(&mut self) -> bool {
        if self.left > 0 {
            self.left -= 1;
            return false;
        }
        (self.left, self.gap) = (self.gap, (2 * self.gap).clamp(1, LONGEST_GAP));
        true
    }
}
