//! A libfabric endpoint, on top of one of nearwire's.
//!
//! `send`, `receive` and `close` start work on the `Ep` of `core`, which owns the other parts and
//! passes each operation's end to the one that it concerns.

mod close;
mod core;
mod ops;
mod peers;
mod receive;
mod report;
mod rma;
mod send;
mod untagged;

pub use self::core::Ep;
pub use self::receive::{Cancel, Receive};
pub use self::rma::{QUEUE_SIZE, Remote};
pub use self::send::{INJECT_SIZE, Send, UNSUPPORTED};
