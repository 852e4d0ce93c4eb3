//! Tagged messages with MPI's point-to-point rules, on top of the link.
//!
//! A short host message is sent *eagerly*, in one record. Any other is *announced*: its buffer is
//! offered, and the receive that matches it gets it.

mod awaited;
mod background;
mod barrier;
mod binding;
mod calls;
mod chain;
mod completions;
mod deliver;
mod endpoint;
mod engine;
mod envelope;
mod futures;
mod op;
mod queue;
mod quick;
mod receive;
mod request;
mod scope;
mod send;
mod shared;
mod turns;
mod undo;
mod unexpected;
mod withdraw;

pub use binding::Receipt;
pub use completions::Completion;
pub use endpoint::Endpoint;
pub use envelope::{Match, Message, Status, To, from, from_any, to};
pub use request::Request;
pub use scope::{Scope, Ticket};
pub use shared::SharedEndpoint;

/// The kinds of record that endpoints exchange. Changing one means a new wire version.
mod kind {
    pub const EAGER: u8 = 1;
    pub const ANNOUNCE: u8 = 2;
    pub const SPOILT: u8 = 3;
    pub const BARRIER: u8 = 4;
    /// The start of the next `EAGER`.
    pub const PREVIEW: u8 = 5;
}
