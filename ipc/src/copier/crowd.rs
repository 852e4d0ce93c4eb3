//! Noticing that other processes keep taking the GPU, so that a copy by its SMs waits its turn.
//!
//! Such a copy then costs one change of process or many, where two trips through the host on the
//! copy engines cost none.

use std::time::{Duration, Instant};

use crate::driver::Driver;

/// A short copy that takes this long, while it is being polled, has waited for another process.
const SLOW: Duration = Duration::from_micros(100);
const SLOW_POLLS: u32 = 32;
/// One that takes this long has waited for several, which repays a far longer detour.
const VERY_SLOW: Duration = Duration::from_micros(500);
/// The longest copy that takes the detour after each of those two.
pub(super) const DETOUR_MAX: [u64; 2] = [256 << 10, 2 << 20];
/// A slow copy adds two to the score and a quick one takes one off.
const CROWDED: u32 = 6;
/// The copies that take the detour before the SMs are tried again: at first, and at most.
const SPANS: [u32; 2] = [64, 4096];

#[derive(Debug, Default)]
pub(super) struct Crowd {
    /// When the timed copies were started, and the polls since.
    timing: Option<(Instant, u32)>,
    score: u32,
    span: u32,
    detours_left: u32,
    /// Whether the last slow copy was very slow.
    is_packed: bool,
}

impl Crowd {
    pub fn wants_detour(&self, len: u64) -> bool {
        self.detours_left != 0 && len <= DETOUR_MAX[usize::from(self.is_packed)]
    }

    pub fn took_detour(&mut self) {
        self.detours_left = self.detours_left.saturating_sub(1);
    }

    /// Copies that could have taken the detour are starting on an idle queue.
    pub fn start_timing(&mut self) {
        self.timing = Some((Instant::now(), 0));
    }

    /// After each poll of that queue. A driver whose patience takes no time has no real clock.
    pub fn polled(&mut self, finished: bool, driver: &dyn Driver) {
        let Some((started, polls)) = &mut self.timing else { return };
        *polls += 1;
        if finished {
            let (took, most) = (started.elapsed(), driver.patience().time);
            let slow = *polls >= SLOW_POLLS && took >= SLOW.min(most);
            if slow {
                self.is_packed = took >= VERY_SLOW.min(most);
            }
            self.timing = None;
            self.judge(slow);
        }
    }

    fn judge(&mut self, slow: bool) {
        self.score = if slow { self.score + 2 } else { self.score.saturating_sub(1) };
        if self.score == 0 {
            self.span = 0;
        }
        if self.score >= CROWDED {
            self.span = (2 * self.span).clamp(SPANS[0], SPANS[1]);
            self.detours_left = self.span;
            // The first copy after a detour is slow wherever the GPU was left, so it takes two.
            self.score = CROWDED - 3;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detours_after(crowd: &mut Crowd, copies: &[bool]) -> u32 {
        copies.iter().for_each(|slow| crowd.judge(*slow));
        std::mem::take(&mut crowd.detours_left)
    }

    #[test]
    fn detours_lengthen_while_the_gpu_stays_crowded_and_end_when_it_does_not() {
        let crowd = &mut Crowd::default();
        assert_eq!(detours_after(crowd, &[true, false, false, true, false, false]), 0);
        assert_eq!(detours_after(crowd, &[true, true, true]), 64);
        assert_eq!(detours_after(crowd, &[true, true]), 128);
        assert_eq!(detours_after(crowd, &[true, false, false, false, false, false]), 0);
        assert_eq!(detours_after(crowd, &[true, true, true]), 64);
    }
}
