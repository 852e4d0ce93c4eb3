//! What a channel's kernel does. This code is compiled to PTX, run by the simulated driver, and
//! checked by the model, so it uses only `core` and has no way to panic.
//!
//! Each direction of a pair has some rings, its *stripes*. A message is cut into one share for each
//! stripe that it uses, and a share into pieces of a slot at most. Both ends count a ring's pieces.
//! When one has filled or emptied a slot it stores a *mark* at the other: the lap, and the label
//! of the message. Only marks decide what may move.

mod block;
pub mod element;
mod fold;
mod job;
mod launch;
pub mod plan;
pub mod words;

pub use block::{Block, Fence, NOTES};
pub use launch::{Ending, Launch};

/// The threads of a block on a GPU.
pub const THREADS: u32 = 512;
/// The words of each kernel's parameter, which a block copies with one for each thread. The short
/// one launches sooner, and it alone can reduce.
pub const PARAMETERS: [usize; 2] = [80, 500];
