//! Spacing out the tries at something that waits for running kernels, and pays only in the long run.

/// The chances that pass before the first try. Each try doubles that, up to the second number.
const GAPS: [u32; 2] = [32, 4096];

#[derive(Debug)]
pub(crate) struct Backoff {
    gap: u32,
    left: u32,
}

impl Default for Backoff {
    fn default() -> Backoff {
        Backoff { gap: GAPS[0], left: GAPS[0] }
    }
}

impl Backoff {
    pub fn is_due(&mut self) -> bool {
        self.left -= 1;
        if self.left > 0 {
            return false;
        }
        self.gap = (2 * self.gap).min(GAPS[1]);
        self.left = self.gap;
        true
    }
}
