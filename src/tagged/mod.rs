//! Tagged messages with MPI's point-to-point rules, on top of the link.
//!
//! A short host message is sent *eagerly*, in one record. Any other is *announced*: its buffer is
//! offered, and the receive that matches it gets it. When no more buffers can be offered, it is
//! *promised* instead, and announced once a receive wants it.

mod barrier;
mod closing;
mod engine;
mod envelope;
mod matching;
mod ops;
mod peer_events;
mod receiving;
mod sending;
mod wire;

pub use envelope::{Match, Message, Status, To, from, from_any, to};
pub use ops::Completion;
pub use peer_events::PeerEvent;

pub(crate) use engine::Engine;
pub(crate) use ops::{AfterUnlock, Ending, Held, KeptBuffer, Made, Orphans, Started, UndoToken};
pub(crate) use receiving::Landed;
