//! A simulated driver that is as harsh as a real one.
//!
//! Its device memory faults when the CPU or the kernel touches it. Addresses are reused, stale
//! mappings stay readable and hold the exporter's memory, copies finish late and in two halves, and
//! any call can be made to fail. Careless calls spoil graph captures, a close waits for running
//! kernels and holds up copies, and a query that meets a free is a misuse. Handles work between real processes, and between several drivers
//! in one process, each of which acts as a process of its own. Work advances only when its driver
//! is polled, so a run can be repeated exactly.
//!
//! ```
//! use nearwire_testbed::app::{Allocator, App};
//! use nearwire_testbed::sim::{Call, SimDriver};
//!
//! let sim = SimDriver::builder().build();
//! let gpus = sim.gpus();
//! let buffer = gpus.classify(sim.alloc(Allocator::Device, 4096)?, 4096)?;
//! sim.fail_always(Call::ExportLegacy, 801);
//! assert_eq!(gpus.export(&buffer).unwrap_err().call(), Some("cuIpcGetMemHandle"));
//! # Ok::<(), nearwire_ipc::Error>(())
//! ```
#![allow(unsafe_code, reason = "plays a device that reads and writes raw memory")]

mod app;
mod backing;
mod captures;
mod driver;
mod faults;
mod memory;
mod programs;
mod sharing;
mod state;
mod streams;
mod work;

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use nearwire_ipc::{GpuId, Gpus};

pub use self::faults::Call;
use self::state::State;
use crate::lock;

/// How one simulated GPU reaches another's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeerAccess {
    /// It works.
    Works,
    /// The driver says that there is none, and handles from another GPU do not open.
    Absent,
    /// The driver says that it works, and copies finish without moving a byte.
    Broken,
    /// The driver says that it works, and copies never finish.
    Hangs,
}

/// The settings of a [`SimDriver`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    visible: Vec<u8>,
    peer_access: PeerAccess,
    lateness: u32,
    memory: u64,
    rocm: bool,
    mps: bool,
    pageable_access: bool,
    free_time: Duration,
    initialised: bool,
    in_one_process: bool,
}

impl Builder {
    /// Shows the machine's first `count` GPUs, in order. The default is one.
    pub fn gpus(self, count: u8) -> Builder {
        Builder { visible: (0..count).collect(), ..self }
    }

    /// Shows these GPUs of the machine in this order, as `CUDA_VISIBLE_DEVICES` does.
    pub fn visible(self, gpus: &[u8]) -> Builder {
        Builder { visible: gpus.to_vec(), ..self }
    }

    /// Sets how GPUs reach each other. By default it works.
    pub fn peer_access(self, peer_access: PeerAccess) -> Builder {
        Builder { peer_access, ..self }
    }

    /// Sets how many polls a copy takes. The default is three.
    pub fn lateness(self, polls: u32) -> Builder {
        Builder { lateness: polls, ..self }
    }

    /// Sets how much this driver may allocate on each GPU. The default is 4 GiB.
    pub fn memory(self, bytes: u64) -> Builder {
        Builder { memory: bytes, ..self }
    }

    /// Poses as ROCm: legacy handles only, no VMM, only plain copies, and HIP's names in errors.
    pub fn rocm(self) -> Builder {
        Builder { rocm: true, ..self }
    }

    /// Says that processes share the GPU through MPS.
    pub fn mps(self) -> Builder {
        Builder { mps: true, ..self }
    }

    /// Says that kernels can use memory from `malloc`.
    pub fn pageable_access(self) -> Builder {
        Builder { pageable_access: true, ..self }
    }

    /// Has each free of the application take this long. A query of that memory meanwhile, which can
    /// crash a real driver, counts among the [misuses](Live::misuses).
    pub fn free_time(self, time: Duration) -> Builder {
        Builder { free_time: time, ..self }
    }

    /// Leaves the driver uninitialised until its first use as an [`App`](crate::app::App).
    pub fn uninitialised(self) -> Builder {
        Builder { initialised: false, ..self }
    }

    /// Has its handles open only in drivers of this process, so that most allocations take no system
    /// call. Only a sanitizer then notices a use of its host memory after a free.
    #[doc(hidden)]
    pub fn in_one_process(self) -> Builder {
        Builder { in_one_process: true, ..self }
    }

    /// Makes the driver.
    pub fn build(self) -> Arc<SimDriver> {
        let state = Mutex::new(State::new(self));
        Arc::new_cyclic(|this| SimDriver { this: this.clone(), gpus: Mutex::default(), state })
    }
}

/// One process's simulated GPU driver. It is a [`Driver`](nearwire_ipc::Driver) to the library and an
/// [`App`](crate::app::App) to a test; faults and counts concern only the library's calls.
#[derive(Debug)]
pub struct SimDriver {
    this: Weak<SimDriver>,
    gpus: Mutex<Weak<Gpus>>,
    state: Mutex<State>,
}

/// What the library holds of a simulated driver's. All zeros means that nothing has leaked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Live {
    /// Streams.
    pub streams: usize,
    /// Events.
    pub events: usize,
    /// Registered host ranges.
    pub pins: usize,
    /// Mappings, pieces and pools of other processes.
    pub opens: usize,
    /// Device allocations.
    pub allocations: usize,
    /// Loaded kernels.
    pub kernels: usize,
    /// Calls that could have crashed a real driver: dead handles, device memory as host memory, or
    /// a query of memory that is being freed.
    pub misuses: usize,
}

impl SimDriver {
    /// Starts with one working GPU.
    pub fn builder() -> Builder {
        Builder {
            visible: vec![0],
            peer_access: PeerAccess::Works,
            lateness: 3,
            memory: 4 << 30,
            rocm: false,
            mps: false,
            pageable_access: false,
            free_time: Duration::ZERO,
            initialised: true,
            in_one_process: false,
        }
    }

    /// The UUID of one of the machine's GPUs.
    #[doc(hidden)]
    pub fn gpu_id(gpu: u8) -> GpuId {
        let mut id = *b"simulated GPU \0\0";
        id[15] = gpu;
        GpuId(id)
    }

    /// Fails every call of one kind. A sticky code also ruins the context, as with the others.
    pub fn fail_always(&self, call: Call, code: u32) {
        lock(&self.state).faults.add(call, code, false);
    }

    /// Fails the next call of one kind.
    pub fn fail_once(&self, call: Call, code: u32) {
        lock(&self.state).faults.add(call, code, true);
    }

    /// Fails the `n`th call from now, whatever it is; zero is the next. A call that gives something
    /// back does so even when it fails, so that any leak is the library's.
    pub fn fail_nth(&self, n: u64, code: u32) {
        lock(&self.state).faults.set_nth(n, code);
    }

    /// Stops all work, and fails every later call that needs a context until the GPU is reset.
    pub fn fail_sticky(&self, code: u32) {
        lock(&self.state).ruin(code);
    }

    /// Withdraws the faults that are waiting. A sticky error stays.
    pub fn clear_faults(&self) {
        lock(&self.state).faults.clear();
    }

    /// Changes how GPUs reach each other, also for copies that have been queued.
    pub fn set_peer_access(&self, peer_access: PeerAccess) {
        lock(&self.state).config.peer_access = peer_access;
    }

    /// The GPUs on which the application or the library has made a context, by ordinal.
    pub fn contexts(&self) -> Vec<u32> {
        let state = lock(&self.state);
        (0..).zip(&state.cards).filter(|(_, card)| card.started).map(|(at, _)| at).collect()
    }

    /// Makes the driver go away, as it does while a process exits.
    pub fn shut_down(&self) {
        lock(&self.state).shut_down();
    }

    /// The calls that have been made to fail, in order.
    pub fn failed_calls(&self) -> Vec<Call> {
        lock(&self.state).faults.failed.clone()
    }

    /// How often the library has made a call.
    pub fn calls(&self, call: Call) -> u64 {
        lock(&self.state).faults.counts[call as usize]
    }

    /// How many calls the library has made.
    pub fn total_calls(&self) -> u64 {
        lock(&self.state).faults.counts.iter().sum()
    }

    /// What the library holds.
    pub fn live(&self) -> Live {
        lock(&self.state).live()
    }
}
