//! Closing: the sends go on for as long as their peers may still receive them.
//!
//! libfabric would let them be dropped, but MPICH closes with the sends of freed requests pending,
//! and any caller takes an injected message to be sent.

use std::time::Duration;

use slab::Slab;

use super::core::Ep;
use crate::shared::Shared;

/// The longest that the domain's other endpoints go without a turn.
const TURN: Duration = Duration::from_millis(1);

impl Ep {
    /// Nothing has a completion. The domain's `others` can post no receive meanwhile, so they are
    /// not waited for.
    pub fn close(mut self, others: &mut Slab<Ep>, shared: &mut Shared) {
        let neighbours: Vec<_> = others.iter().map(|(_, it)| it.name(shared)).collect();
        for (_, peer) in self.peers.named(shared).filter(|(name, _)| neighbours.contains(name)) {
            // It fails only for a peer that is not connected.
            let _ = self.endpoint.disconnect(peer);
        }
        while let Ok(false) =
            self.endpoint.linger_for(if others.is_empty() { Duration::MAX } else { TURN })
        {
            // A peer may want their messages before ours, and this call keeps the courier out.
            others.iter_mut().for_each(|(_, other)| other.settle(shared));
        }
        self.endpoint.abort();
    }
}
