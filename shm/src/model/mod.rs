//! Runs the shipped mailbox and claim words under [loom], in any crate.
//!
//! ```
//! use nearwire_shm::model::{self, loom::thread};
//!
//! model::check(|| {
//!     let [mut receiver, mut sender] = model::ranks();
//!     let sending = thread::spawn(move || sender.send(0, 7, b"hello").unwrap());
//!     let message = receiver.receive();
//!     assert_eq!((message.lane, message.kind, &message.body[..]), (1, 7, &b"hello"[..]));
//!     sending.join().unwrap();
//! });
//! ```
//!
//! A race on a payload fails as a causality violation, and a lost wake-up as a deadlock.
//! [`Region`], [`Futex`] and [`heavy_fence`] stand in for mapped pages and the kernel, and each
//! says where it differs from the real thing. [`Rank`] puts them together.

mod futex;
mod machine;
mod mutant;
mod rank;
mod region;

pub use futex::Futex;
pub use loom;
pub use machine::{check, check_with, heavy_fence, stop_after};
pub use rank::{Message, Rank, ranks, ranks_for_bodies};
pub use region::Region;
