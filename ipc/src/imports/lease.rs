//! How long a mapping that no transfer uses stays open.
//!
//! Nobody tells an importer that memory has been freed, and its mapping keeps that memory from the
//! exporter. So leases are short. But closing waits for running kernels, so a mapping that turns
//! out to be needed again earns one that spans the gap.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::table::Key;

const SHORTEST: Duration = Duration::from_millis(500);
const LONGEST: Duration = Duration::from_secs(60);
/// Bounds the record of ended leases. Forgetting one costs one more close.
const MAX_ENDED: usize = 4096;

#[derive(Debug)]
pub(super) struct Lease {
    length: Duration,
    /// The last use of what has lain longest, and of the mapping itself. They differ for a pool.
    idlest: Use,
    latest: Use,
}

/// The table's clock at a use, and when that was noticed.
#[derive(Clone, Copy, Debug)]
struct Use(u64, Duration);

impl Lease {
    pub fn has_run_out(&mut self, clocks: [u64; 2], in_use: bool, now: Duration) -> bool {
        for (last, clock) in [&mut self.idlest, &mut self.latest].into_iter().zip(clocks) {
            if in_use || clock != last.0 {
                *last = Use(clock, now);
            }
        }
        now.saturating_sub(self.idlest.1) >= self.length
    }
}

/// When each mapping whose lease has ended was last used.
#[derive(Debug, Default)]
pub(super) struct Leases(FxHashMap<Key, Duration>);

impl Leases {
    pub fn grant(&mut self, key: &Key, now: Duration) -> Lease {
        let gap = self.0.remove(key).map_or(Duration::ZERO, |used| now.saturating_sub(used));
        Lease {
            length: gap.saturating_mul(2).clamp(SHORTEST, LONGEST),
            idlest: Use(0, now),
            latest: Use(0, now),
        }
    }

    pub fn note_end(&mut self, key: Key, lease: &Lease) {
        if self.0.len() == MAX_ENDED {
            self.0.clear();
        }
        self.0.insert(key, lease.latest.1);
    }
}
