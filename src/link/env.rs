//! What every part of a link works with: the machine, the settings, and where it reports.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use nearwire_fallback::Verdict;
use nearwire_shm::{Connection, Port};

use crate::memory::Region;
use crate::settings::Settings;
use crate::trace::Tracer;
use crate::{Counters, Error, Result};

/// What the layer above is told. A number first is the context that the call was given.
#[derive(Debug)]
pub enum Report {
    Got(u64, Result<Verdict>),
    /// The buffer of a put is free. Its bytes may not have landed yet.
    Put(u64, Result<Verdict>),
    OfferEnded(u64, Result<Verdict>),
    Withdrawn(u64),
    Flushed(u64, Result<()>),
    Connected(usize),
    /// All of the peer's records have been passed up.
    Lost(usize, Error),
}

/// A caller's buffer, which the link has until it reports with `context`.
#[derive(Clone, Copy)]
pub struct Lent {
    pub region: Region,
    /// Whether it may be written. A transfer that may not is a put.
    pub writable: bool,
    pub context: u64,
}

pub struct Env {
    /// Ours, and the number of ranks in the job.
    pub rank: usize,
    pub size: usize,
    pub reports: VecDeque<Report>,
    /// Whether something that no peer will wake us for needs looking at again soon.
    pub restless: bool,
    pub counters: Counters,
    pub settings: Settings,
    pub port: Arc<dyn Port>,
    serial: u64,
}

/// Where the link with this id starts counting, and so where the generations of its keys start.
pub fn first_serial(endpoint: u128) -> u64 {
    // The id is random on a real machine. A simulated one counts up, so it is spread out.
    (endpoint as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 10
}

impl Env {
    pub fn new(port: Arc<dyn Port>, settings: Settings, own: &Connection, size: usize) -> Self {
        let (rank, mut counters) = (own.lane, Counters::default());
        counters.tracer = Tracer { rank, prints: settings.trace };
        Self {
            rank,
            size,
            reports: VecDeque::new(),
            restless: false,
            counters,
            settings,
            port,
            serial: first_serial(own.endpoint),
        }
    }

    /// A number far from that of any other link, with room to count up from.
    pub fn unique_base(&self) -> u64 {
        self.serial
    }

    /// A number that this link has not used before.
    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// The moment at which a timeout that starts now ends.
    #[inline(always)]
    pub fn deadline(&self, timeout: Option<Duration>) -> Option<Duration> {
        timeout.map(|timeout| self.port.now().saturating_add(timeout))
    }

    #[inline(always)]
    pub fn is_past(&self, deadline: Option<Duration>) -> bool {
        deadline.is_some_and(|deadline| self.port.now() >= deadline)
    }
}

/// One part's state for each lane.
#[derive(Debug, Default)]
pub struct Lanes<T>(Vec<T>);

impl<T: Default> Lanes<T> {
    /// Gives a lane a fresh state, and returns the one that it had.
    pub fn reset(&mut self, lane: usize) -> T {
        if self.0.len() <= lane {
            self.0.resize_with(lane + 1, T::default);
        }
        std::mem::take(&mut self.0[lane])
    }
}

impl<T> Deref for Lanes<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for Lanes<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}
