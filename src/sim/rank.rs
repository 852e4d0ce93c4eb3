//! A simulated process, as its own code sees it.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use nearwire_shm::sim::{Machine, Point};

use super::dice::Dice;
use super::{SimDriver, task};
use crate::{Builder, Endpoint, Result};

/// One process of a [`Simulation`](super::Simulation). It exits when its code returns.
#[derive(Debug)]
pub struct Rank {
    pub(super) index: usize,
    pub(super) size: usize,
    pub(super) builder: Builder,
    pub(super) gpu: Arc<SimDriver>,
    pub(super) machine: Machine,
    pub(super) dice: RefCell<Dice>,
}

impl Rank {
    /// Its number, from zero.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Joins the other ranks, in place of [`Endpoint::join`].
    pub fn join(&self) -> Result<Endpoint> {
        self.builder().launch().open()
    }

    /// In place of [`Endpoint::builder`]: for links, settings of its own, other jobs or none.
    pub fn builder(&self) -> Builder {
        self.builder.clone().simulated_place(self.index, self.size)
    }

    /// Its GPU driver, to allocate from as a [`GpuRuntime`](super::GpuRuntime).
    pub fn gpu(&self) -> &Arc<SimDriver> {
        &self.gpu
    }

    /// The simulated time since the run began.
    pub fn now(&self) -> Duration {
        self.machine.now()
    }

    /// Stays out of the library for this much simulated time, as if it were computing.
    pub fn sleep(&self, time: Duration) {
        let until = self.now().saturating_add(time);
        task::reach(Point::Yielding);
        while let Some(left) = until.checked_sub(self.now()).filter(|left| !left.is_zero()) {
            if !task::reach(Point::Sleeping(left)) {
                self.machine.advance(left);
            }
        }
    }

    /// A number that the seed decides. An empty range gives its start.
    pub fn random(&self, range: Range<u64>) -> u64 {
        self.dice.borrow_mut().within(range)
    }
}
