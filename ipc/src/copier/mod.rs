//! Asynchronous copies, each by the route that suits its direction and size.
#![allow(unsafe_code, reason = "copies take raw addresses")]

mod crowd;
mod events;
mod kernel;
mod op;
mod queue;
mod routes;
mod rows;
mod scratch;
mod station;

use std::collections::VecDeque;
use std::sync::Arc;

pub use self::op::{CopyOp, Operand, Side};
use self::station::Station;
use crate::error::Result;
use crate::{Gpus, Place, Stream};

/// How many copies took each route.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Routes {
    /// One driver call each.
    pub plain: u64,
    /// To the device as two rows.
    pub rows: u64,
    /// To the host as part of a list.
    pub listed: u64,
    /// By the copy kernel.
    pub kernel: u64,
    /// The launches that carried those.
    pub launches: u64,
    /// Within the device, but through the host, because other processes kept taking the GPU.
    pub detours: u64,
    /// With a layout, by the scatter kernel.
    pub scattered: u64,
    /// With a layout, as 2D copies.
    pub in_rows: u64,
}

/// What stations hand back to their copier.
#[derive(Debug, Default)]
struct Report {
    finished: VecDeque<(u64, Result<()>)>,
    routes: Routes,
}

/// Runs copies on private streams. They may finish in any order. Dropping it waits for those that
/// have started.
#[derive(Debug)]
pub struct Copier {
    stations: Vec<Station>,
    report: Report,
    /// Tokens that `poll` has yet to return.
    owed: usize,
    gpus: Arc<Gpus>,
}

impl Copier {
    /// Makes a copier, without calling any driver.
    pub fn new(gpus: Arc<Gpus>) -> Copier {
        Copier { stations: Vec::new(), report: Report::default(), owed: 0, gpus }
    }

    /// Queues a copy for the next [`flush`](Copier::flush).
    ///
    /// # Safety
    /// Both ends must be what their [`Side`] says, `len` bytes long and apart from each other, and
    /// must stay valid until `poll` has returned the token or the copier has been dropped.
    pub unsafe fn push(&mut self, op: CopyOp) {
        self.owed += 1;
        if op.len == 0 {
            return self.report.finished.push_back((op.token, Ok(())));
        }
        match self.station(op.place) {
            Ok(at) => self.stations[at].push(op),
            Err(error) => self.report.finished.push_back((op.token, Err(error))),
        }
    }

    /// Hands the queued copies to the driver. Some may be held back for a shared launch, which
    /// `poll` then starts.
    #[inline]
    pub fn flush(&mut self) {
        if self.owed > self.report.finished.len() {
            self.stations.iter_mut().for_each(|station| station.flush(&mut self.report));
        }
    }

    /// Returns a token whose buffers the device no longer touches. Each comes back exactly once.
    #[inline]
    pub fn poll(&mut self) -> Option<(u64, Result<()>)> {
        if self.owed == 0 {
            return None;
        }
        if self.report.finished.is_empty() {
            self.stations.iter_mut().for_each(|station| station.poll(&mut self.report));
        }
        let finished = self.report.finished.pop_front()?;
        self.owed -= 1;
        Some(finished)
    }

    /// Whether every token has been returned.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.owed == 0
    }

    /// How many copies took each route.
    pub fn routes(&self) -> Routes {
        self.report.routes
    }

    /// Loads the copy kernel now, if the thread has a context and its default stream is idle. That
    /// waits for running kernels, so it is for a moment at which none spins for a message.
    pub fn warm_up(&mut self) {
        let mut backends = self.gpus.backends.iter().filter(|it| it.driver.has_kernel());
        let place = backends.find_map(|backend| backend.place_of(Stream::DEFAULT).ok()?);
        if let Some(at) = place.and_then(|place| self.station(place).ok()) {
            self.stations[at].warm_up();
        }
    }

    /// The index of the station for a place. One whose context was reset is replaced.
    fn station(&mut self, place: Place) -> Result<usize> {
        if let Some(at) = self.stations.iter().position(|station| station.life.place == place) {
            if !self.stations[at].life.is_over() {
                return Ok(at);
            }
            self.stations.swap_remove(at).abandon(&mut self.report);
        }
        self.stations.push(Station::new(&self.gpus, place)?);
        Ok(self.stations.len() - 1)
    }
}
