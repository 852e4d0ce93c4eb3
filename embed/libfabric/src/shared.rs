//! What a domain's endpoints have in common.

use nearwire::yielding::IdleYield;
use slab::Slab;

use crate::memory::Regions;
use crate::name::{Name, Site};
use crate::queue::{Counter, Queue};

/// Even on a shared core it lets two polls pass, which an MPI may make on its way to a send.
pub type Yielding = IdleYield<512, 3, 1500>;

#[derive(Debug)]
pub struct Shared {
    pub queues: Slab<Queue>,
    pub counters: Slab<Counter>,
    /// The address vectors. An `fi_addr_t` is an index, and none is used twice.
    pub vectors: Slab<Vec<Option<Name>>>,
    pub regions: Regions,
    pub yielding: Yielding,
    pub site: Site,
}
