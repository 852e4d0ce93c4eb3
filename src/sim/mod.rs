//! Checks programs that use nearwire, under many schedules and faults, with no GPU.
//!
//! A [`Simulation`] runs every rank of a job in the calling thread, each on a stack of its own, so
//! a rank's code is ordinary blocking code. The endpoints are the shipped ones; the machine, the
//! clock and the GPU driver are simulated. A seed decides who runs when, and when each [`Fault`]
//! strikes, and the same seed does the same again.
//!
//! ```
//! use nearwire::sim::{Fault, Simulation};
//! use nearwire::{ErrorKind, from, to};
//!
//! let simulation = Simulation::new(2).fault(1, Fault::Kill, 0..60);
//! simulation.check(0..100, |rank| {
//!     let Ok(mut endpoint) = rank.join() else { return };
//!     let mut values = vec![rank.index() as u32; 100_000];
//!     if rank.index() == 1 {
//!         endpoint.send(&values, to(0)).unwrap();
//!         return;
//!     }
//!     match endpoint.recv(&mut values, from(1)) {
//!         Ok(_) => assert!(values.iter().all(|value| *value == 1)),
//!         Err(error) => assert_eq!(error.kind(), ErrorKind::PeerLost),
//!     }
//! })?;
//! # Ok::<(), nearwire::sim::Failure>(())
//! ```
//!
//! A rank can be overtaken whenever it sends, polls, waits or makes a kernel copy; each
//! such point is a *step*. Finer races, between single loads and stores, are for
//! `nearwire_shm::model`. A rank must not start threads, wait for another rank by any means but
//! nearwire, or hold a lock that another takes across a step. Statics and thread-locals are shared.
//!
//! A [`SimDriver`] also works in real processes: see
//! [`Builder::simulated_gpu`](crate::Builder::simulated_gpu).

mod dice;
mod fault;
mod outcome;
mod rank;
mod runtime;
mod schedule;
mod simulation;
mod task;

pub use fault::Fault;
#[doc(hidden)]
pub use nearwire_shm::sim::{Machine, Process};
pub use nearwire_testbed::app::Allocator;
pub use nearwire_testbed::sim::{Builder, Call, Live, PeerAccess, SimDriver};
pub use outcome::{Failure, FailureKind, Outcome};
pub use rank::Rank;
pub use runtime::GpuRuntime;
pub use simulation::Simulation;
pub(crate) use task::{before_send, catch_kill, end_if_killed, waiting_in};
