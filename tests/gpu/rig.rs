//! One rank's GPU, and its ways to open endpoints and to keep in step with the other ranks.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::{Arc, PoisonError, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use nearwire::sim::{self, SimDriver};
use nearwire::{Builder, Endpoint, Status, from, to};
use nearwire_testbed::app::App;

use crate::buf::{Buf, Mem, Part};
use crate::support::{Cast, Rank};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// How long something that must happen may take on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub type Settings<'a> = &'a [(&'a str, &'a str)];

/// Casts share the real card, except those that measure it or fill it.
static CARD: RwLock<()> = RwLock::new(());

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gpu {
    Simulated,
    Cuda,
}

impl Gpu {
    /// Runs `body` in `size` processes on one GPU.
    pub fn ranks(self, size: usize, body: impl FnOnce(&Rig)) {
        self.cast(Cast::new(size), |rank| body(&self.rig(rank)));
    }

    /// The same, while no other test uses the real card.
    pub fn ranks_alone(self, size: usize, body: impl FnOnce(&Rig)) {
        let _card =
            (self == Self::Cuda).then(|| CARD.write().unwrap_or_else(PoisonError::into_inner));
        Cast::new(size).run(|rank| body(&self.rig(rank)));
    }

    /// Runs a cast whose ranks start their drivers themselves.
    pub fn cast(self, cast: Cast, body: impl FnOnce(&Rank)) -> Option<Vec<String>> {
        let _card =
            (self == Self::Cuda).then(|| CARD.read().unwrap_or_else(PoisonError::into_inner));
        cast.run(body)
    }

    pub fn rig(self, rank: &Rank) -> Rig<'_> {
        match self {
            Self::Simulated => Rig::simulated(rank, SimDriver::builder()),
            Self::Cuda => {
                let app = nearwire_testbed::app::cuda().unwrap();
                Rig { process: rank, app, sim: None, base: Builder::new() }
            }
        }
    }
}

/// Runs `body` in `size` processes, each with the simulated driver that `driver` gives its rank.
pub fn simulate(size: usize, driver: impl FnOnce(usize) -> sim::Builder, body: impl FnOnce(&Rig)) {
    Cast::new(size).run(|rank| body(&Rig::simulated(rank, driver(rank.rank))));
}

pub struct Rig<'a> {
    process: &'a Rank,
    pub app: Arc<dyn App>,
    pub sim: Option<Arc<SimDriver>>,
    base: Builder,
}

impl Deref for Rig<'_> {
    type Target = Rank;

    fn deref(&self) -> &Rank {
        self.process
    }
}

/// A number that is the same in every rank, as long as they all take the same steps.
fn next_step() -> u64 {
    thread_local!(static STEPS: Cell<u64> = const { Cell::new(0) });
    STEPS.replace(STEPS.get() + 1)
}

impl<'a> Rig<'a> {
    pub fn simulated(rank: &'a Rank, driver: sim::Builder) -> Self {
        let sim = driver.build();
        let base = Builder::new().simulated_gpu(sim.clone());
        Self { process: rank, app: sim.clone(), sim: Some(sim), base }
    }

    pub fn sim(&self) -> &SimDriver {
        self.sim.as_ref().expect("this needs the simulated driver")
    }

    /// Whether processes take turns on its GPU.
    pub fn takes_turns(&self) -> bool {
        match &self.sim {
            Some(sim) => nearwire_ipc::driver::Driver::shares_by_time(&**sim, 0),
            None => std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").is_none(),
        }
    }

    /// A builder of an endpoint that is in no job.
    pub fn solo(&self, settings: Settings) -> Builder {
        settings.iter().fold(self.base.clone(), |builder, (name, value)| builder.set(name, value))
    }

    /// A builder for a new job of all the ranks.
    pub fn together(&self, settings: Settings) -> Builder {
        self.solo(settings).job(&format!("{}-{}", self.job, next_step()), self.rank, self.size)
    }

    pub fn open(&self, settings: Settings) -> Endpoint {
        self.together(settings).open().unwrap()
    }

    /// The other of two ranks.
    pub fn other(&self) -> usize {
        self.rank ^ 1
    }

    /// Gives every rank what each has said, without the library.
    pub fn gather(&self, text: &str) -> Vec<String> {
        let step = next_step();
        self.post(&format!("step-{step}-{}", self.rank), text.as_bytes());
        let said = |rank| String::from_utf8(self.take(&format!("step-{step}-{rank}"))).unwrap();
        (0..self.size).map(said).collect()
    }

    /// Waits for every rank, without the library.
    pub fn meet(&self) {
        self.gather("");
    }

    pub fn alloc(&self, mem: Mem, len: usize) -> Buf {
        Buf::new(&self.app, mem, len)
    }

    /// A buffer of `source` in rank 0, and of `target` elsewhere.
    pub fn ends(&self, source: Mem, target: Mem, len: usize) -> Buf {
        self.alloc(if self.rank == 0 { source } else { target }, len)
    }

    /// Sends a checked message from rank 0 to rank 1.
    #[track_caller]
    pub fn pass(&self, endpoint: &mut Endpoint, part: Part, seed: u64) -> Status {
        if self.rank == 0 { send(endpoint, 1, part, seed) } else { recv(endpoint, 0, part, seed) }
    }

    /// How many mappings and pools of other processes this one has open.
    pub fn imports(&self) -> usize {
        let real = || self.app.gpus().counts().imports as usize;
        self.sim.as_ref().map_or_else(real, |sim| sim.live().opens)
    }
}

#[track_caller]
pub fn send(endpoint: &mut Endpoint, peer: usize, part: Part, seed: u64) -> Status {
    part.fill(seed);
    let status = endpoint.send(&part.raw(), to(peer).tag(seed));
    status.unwrap_or_else(|error| panic!("sending {part}: {error:?}"))
}

#[track_caller]
pub fn recv(endpoint: &mut Endpoint, peer: usize, part: Part, seed: u64) -> Status {
    part.blank();
    let status = endpoint.recv(&mut part.raw(), from(peer).tag(seed));
    let status = status.unwrap_or_else(|error| panic!("receiving {part}: {error:?}"));
    assert_eq!(status.len(), part.len);
    part.check(seed);
    status
}

/// Waits, outside the library, until something is true.
#[track_caller]
pub fn eventually(what: &str, mut is_true: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_true() {
        assert!(started.elapsed() < PATIENCE, "it never happened that {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Moves an endpoint on for a while.
pub fn linger(endpoint: &mut Endpoint, time: Duration) {
    let started = Instant::now();
    while started.elapsed() < time {
        endpoint.progress().unwrap();
        thread::yield_now();
    }
}
