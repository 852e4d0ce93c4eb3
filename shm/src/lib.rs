//! The shared-memory half of nearwire: the mailbox, and the system that it rests on.
//!
//! - [`Mailbox`] moves records between inboxes. It and [`claim`] are generic over [`Memory`],
//!   so the code that runs on mapped pages is the code that loom checks. With the feature
//!   `loom`, the module `model` lets any crate do that.
//! - [`System`] is everything asked of the operating system: joining, descriptors, kernel copy,
//!   death, the clock and sleep. [`linux`] implements it, and so does `sim`.
//!
//! This crate knows no tags and no GPU. Most programs want the crate `nearwire`.

mod address;
pub mod claim;
mod copy;
mod error;
mod join;
mod launch;
mod layout;
pub mod linux;
mod mailbox;
mod memory;
#[cfg(feature = "loom")]
pub mod model;
mod name;
mod pool;
#[cfg(feature = "sim")]
pub mod sim;
mod system;

pub use address::Address;
pub use copy::{copy, stream};
pub use error::Error;
#[doc(hidden)]
pub use join::fingerprint;
pub use join::{Job, Joining};
pub use launch::Launch;
pub use layout::{Layout, MAX_LANES};
pub use mailbox::{Armed, Full, MAX_HEAD, Mailbox, Polled, Record, Sleep, Space, Wake};
pub use memory::{Mapped, Memory};
pub use name::Name;
pub use pool::{Pool, Run};
pub use system::{
    Agent, Arrival, Connection, CopyError, Health, LOST, Line, Port, PortOptions, Stretch,
    Stretches, System, Target,
};
