//! Tagged messages with MPI's point-to-point rules, on top of the link.
//!
//! A short host message is sent *eagerly*, in one record. Any other is *announced*: its buffer is
//! offered, and the receive that matches it gets it.

mod barrier;
mod engine;
mod envelope;
mod matching;
mod ops;
mod peer_events;
mod receiving;
mod sending;

pub use envelope::{Match, Message, Status, To, from, from_any, to};
pub use ops::Completion;
pub use peer_events::PeerEvent;

pub(crate) use engine::Engine;
pub(crate) use ops::{AfterUnlock, Ending, Held, KeptBuffer, Made, Orphans, Started, UndoToken};
pub(crate) use receiving::Landed;

/// The kinds of record that endpoints exchange. Changing one means a new wire version.
mod kind {
    pub const EAGER: u8 = 1;
    pub const ANNOUNCE: u8 = 2;
    pub const UNDELIVERABLE: u8 = 3;
    pub const BARRIER: u8 = 4;
    /// The start of the next `EAGER`.
    pub const PREVIEW: u8 = 5;
}
