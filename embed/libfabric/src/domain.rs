//! A domain, which owns all that was opened on it.

use nearwire::Builder;
use slab::Slab;

use crate::abi::*;
use crate::endpoint::Ep;
use crate::failure::{Failure, Result};
use crate::memory::Regions;
use crate::name::{Name, Site};
use crate::shared::{Shared, Yielding};

/// Where launchers put a process's rank in `MPI_COMM_WORLD`, the innermost first.
const WORLD_RANKS: [&str; 5] =
    ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PMI_ID", "SLURM_PROCID"];

#[derive(Debug)]
pub struct Domain {
    pub endpoints: Slab<Ep>,
    pub shared: Shared,
    pub builder: Builder,
}

impl Domain {
    pub fn new(mr_mode: i32) -> Self {
        let rank = WORLD_RANKS.iter().find_map(|name| std::env::var(name).ok()?.parse().ok());
        let builder = rank.map_or_else(Builder::new, |rank| Builder::new().known_as(rank));
        #[cfg(feature = "sim")]
        let builder = crate::calls::sim::share_with_layer(builder);
        let shared = Shared {
            queues: Slab::new(),
            counters: Slab::new(),
            vectors: Slab::new(),
            regions: Regions::new(mr_mode),
            yielding: Yielding::START,
            site: Site::here(),
        };
        Self { endpoints: Slab::new(), shared, builder }
    }

    /// Moves the work of every endpoint on, whichever queue or counter the caller is watching.
    #[inline(always)]
    pub fn progress(&mut self) {
        self.shared.yielding.note_idle();
        for (_, endpoint) in &mut self.endpoints {
            endpoint.progress(&mut self.shared);
        }
    }

    /// Does all that can be done without a peer, and returns whether it is still time to yield.
    pub fn settle(&mut self) -> bool {
        for (_, endpoint) in &mut self.endpoints {
            endpoint.settle(&mut self.shared);
        }
        self.shared.yielding.is_due()
    }

    /// How many injected messages have yet to leave.
    pub fn kept(&self) -> usize {
        self.endpoints.iter().map(|(_, endpoint)| endpoint.kept).sum()
    }

    pub fn insert_name(&mut self, vector: usize, name: Name) -> std::result::Result<u64, Failure> {
        name.check(self.shared.site)?;
        let names = &mut self.shared.vectors[vector];
        names.push(Some(name));
        Ok(names.len() as u64 - 1)
    }

    /// The connection stays, since the same name may be inserted again.
    pub fn remove_name(&mut self, vector: usize, address: u64) -> Result {
        let name = self.shared.vectors[vector].get_mut(address as usize);
        name.and_then(Option::take).ok_or(FI_EINVAL)?;
        self.endpoints.iter_mut().for_each(|(_, endpoint)| endpoint.forget(vector, address));
        Ok(())
    }

    /// Returns once no peer can touch the region.
    pub fn close_region(&mut self, key: u64) {
        self.shared.regions.remove(key);
        for (_, endpoint) in &mut self.endpoints {
            endpoint.stop_serving(&mut self.shared, key);
        }
    }

    /// Closes a queue, a counter, an address vector or an endpoint.
    pub fn close(&mut self, class: usize, index: usize) -> Result {
        if self.endpoints.iter().any(|(_, endpoint)| endpoint.is_bound_to(class, index)) {
            return Err(FI_EBUSY);
        }
        match class {
            FI_CLASS_CQ => drop(self.shared.queues.remove(index)),
            FI_CLASS_CNTR => drop(self.shared.counters.remove(index)),
            FI_CLASS_AV => drop(self.shared.vectors.remove(index)),
            _ => self.endpoints.remove(index).close(&mut self.endpoints, &mut self.shared),
        }
        Ok(())
    }
}
