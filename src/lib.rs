//! Moves any host or GPU buffer between processes on one Linux machine.
//!
//! Hand an [`Endpoint`] a buffer, and it arrives by the fastest [`Rung`] that is valid for the
//! two buffers. A fast path that fails costs time, never the message.
//!
//! ```
//! use nearwire::{Endpoint, from, to};
//! use std::hash::{BuildHasher, RandomState};
//!
//! # fn main() -> nearwire::Result<()> {
//! // Each rank is usually a process that calls `Endpoint::join()` under `nearwire run`.
//! let job = format!("doc-{:x}", RandomState::new().hash_one(0)); // new for each run
//! std::thread::scope(|threads| {
//!     let sender = threads.spawn(|| {
//!         Endpoint::join_job(&job, 0, 2)?.send(&[1.5_f64, 2.5], to(1).tag(7))
//!     });
//!     let mut values = [0.0_f64; 2];
//!     let status = Endpoint::join_job(&job, 1, 2)?.recv(&mut values, from(0).tag(7))?;
//!     assert_eq!((values, status.len()), ([1.5, 2.5], 16));
//!     sender.join().expect("the sender panicked").map(drop)
//! })
//! # }
//! ```
//!
//! - [`Endpoint`] has tagged messages, with MPI's point-to-point rules.
//! - [`SharedEndpoint`] is the same for many threads, and has futures for any executor.
//! - [`link::Link`] is the layer below, for embedders who do their own matching: records, put
//!   and get.

mod address;
mod builder;
mod counters;
mod endpoint;
mod error;
#[doc(hidden)]
pub mod extension;
mod guard;
pub mod link;
mod memory;
mod service;
mod settings;
#[cfg(feature = "sim")]
pub mod sim;
mod sync;
mod tagged;
mod trace;
#[doc(hidden)]
pub mod yielding;

pub use address::Address;
pub use builder::Builder;
pub use bytemuck::Pod;
pub use counters::{Counters, Refusal};
pub use endpoint::{Endings, Endpoint, Request, Scope, SharedEndpoint, Ticket};
pub use error::{Error, ErrorKind, Result};
#[cfg(feature = "ndarray")]
pub use memory::ArrayBuffer;
pub use memory::{
    Buffer, BufferMut, DeviceBuffer, HostBuffer, OwnedBuffer, Parts, RawBuffer, Strided,
};
pub use nearwire_fallback::{Rung, Why};
#[cfg(feature = "cudarc")]
pub use nearwire_ipc::cudarc;
pub use nearwire_layout::{Layout, LayoutError};
pub use settings::Setting;
pub use tagged::{Completion, Match, Message, PeerEvent, Status, To, from, from_any, to};

/// The most ranks of a job, and the most endpoints that one can be connected to, itself included.
pub const MAX_RANKS: usize = nearwire_shm::MAX_LANES;

/// The most parts of one message.
pub const MAX_PARTS: usize = 1 << 15;

/// Compiles the README's example.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

/// Runs the manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../docs/messages.md")]
struct Messages;

#[cfg(doctest)]
#[doc = include_str!("../docs/async.md")]
struct Async;

#[cfg(doctest)]
#[doc = include_str!("../docs/link.md")]
struct Embedding;
