//! Hands out runs of equal buffers. Private to the buffers' owner, so it needs no atomics.

/// Neighbouring buffers of a [`Pool`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    first: u8,
    count: u8,
}

impl Run {
    /// The index of the first buffer.
    pub fn first(self) -> usize {
        self.first.into()
    }

    /// The number of buffers.
    pub fn count(self) -> usize {
        self.count.into()
    }

    fn bits(self) -> u128 {
        (u128::MAX >> (128 - u32::from(self.count))) << self.first
    }
}

/// Which of up to 128 buffers are free.
///
/// ```
/// let mut pool = nearwire_shm::Pool::new(4);
/// let run = pool.take(3).unwrap();
/// assert!(pool.take(2).is_none());
/// pool.give(run);
/// assert!(pool.take(4).is_some());
/// ```
#[derive(Debug)]
pub struct Pool {
    free: u128,
    next: u8,
}

impl Pool {
    /// A pool of `units` free buffers; more than 128 count as 128.
    pub fn new(units: usize) -> Self {
        Self { free: u128::MAX.checked_shr(128 - units.min(128) as u32).unwrap_or(0), next: 0 }
    }

    /// How many are free.
    #[inline]
    pub fn free(&self) -> usize {
        self.free.count_ones() as usize
    }

    /// Takes the lowest run of `count` free buffers, so that few of them are ever touched.
    #[inline]
    pub fn take(&mut self, count: usize) -> Option<Run> {
        self.take_from(0, count)
    }

    /// Takes the first such run behind the last one. Its last reader has had the longest to let go
    /// of its cache lines.
    #[inline]
    pub fn take_next(&mut self, count: usize) -> Option<Run> {
        let run = self.take_from(self.next, count)?;
        self.next = (run.first + run.count) % 128;
        Some(run)
    }

    #[inline]
    fn take_from(&mut self, from: u8, count: usize) -> Option<Run> {
        if !(1..=128).contains(&count) {
            return None;
        }
        // A bit of `starts` stays set while `found` free buffers begin there.
        let (mut starts, mut found) = (self.free, 1);
        while found < count {
            let step = found.min(count - found);
            starts &= starts >> step;
            found += step;
        }
        let first = match starts >> from {
            0 => starts.trailing_zeros() as u8,
            later => from + later.trailing_zeros() as u8,
        };
        let run = Run { first, count: count as u8 };
        (starts != 0).then(|| {
            self.free &= !run.bits();
            run
        })
    }

    /// Returns a run that [`take`](Self::take) gave.
    #[inline]
    pub fn give(&mut self, run: Run) {
        debug_assert_eq!(self.free & run.bits(), 0, "a buffer came back twice");
        self.free |= run.bits();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_is_never_made_of_scattered_buffers() {
        let mut pool = Pool::new(128);
        let runs: Vec<_> = (0..128).map(|_| pool.take(1).unwrap()).collect();
        assert_eq!(pool.take(1), None);
        runs.iter().step_by(2).for_each(|run| pool.give(*run));
        assert_eq!(pool.take(2), None);
        pool.give(runs[125]);
        assert_eq!(pool.take(3), Some(Run { first: 124, count: 3 }));
    }

    #[test]
    fn the_whole_pool_is_one_run_and_an_empty_pool_has_none() {
        assert_eq!(Pool::new(128).take(128), Some(Run { first: 0, count: 128 }));
        assert_eq!(Pool::new(0).take(1), None);
    }
}
