//! The routes that have been refused between two ranks.

use nearwire_fallback::{Route, Routes};
use rustc_hash::FxHashSet;

/// Refused allocations that are remembered for one peer. Past this, all are tried afresh.
const MAX_REFUSED_ALLOCATIONS: usize = 1024;

/// How widely a refusal holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalExtent {
    Message,
    /// An allocation of the side that does not copy.
    Allocation(u64),
    Pair,
}

#[derive(Default)]
pub struct Refusals {
    /// By direction: toward us, and toward the peer.
    routes: [Routes; 2],
    allocations: FxHashSet<(bool, Route, u64)>,
}

impl Refusals {
    pub fn remember(&mut self, outbound: bool, route: Option<Route>, scope: RefusalExtent) {
        match (scope, route) {
            (RefusalExtent::Pair, _) => self.routes[usize::from(outbound)].add(route),
            (RefusalExtent::Allocation(id), Some(route)) => {
                if self.allocations.len() == MAX_REFUSED_ALLOCATIONS {
                    self.allocations.clear();
                }
                self.allocations.insert((outbound, route, id));
            }
            _ => {}
        }
    }

    /// What has been refused for a transfer between these two allocations.
    #[inline]
    pub fn between(&self, outbound: bool, source: u64, target: u64) -> Routes {
        let mut routes = self.routes[usize::from(outbound)];
        if !self.allocations.is_empty() {
            for (route, opened) in [(Route::GpuPull, source), (Route::GpuPush, target)] {
                let known = self.allocations.contains(&(outbound, route, opened));
                routes.add(known.then_some(route));
            }
        }
        routes
    }
}
