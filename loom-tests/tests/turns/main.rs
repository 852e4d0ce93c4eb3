//! Loom models of how threads and tasks take turns with a shared endpoint.
//!
//! The three files from `src` are the shipped ones. What they ask of their crate is answered by
//! stand-ins under the same names.

// So that the background thread signals the stand-in for the descriptor.
extern crate self as libc;

#[path = "../../../src/endpoint/background.rs"]
mod background;
#[path = "../../../src/tagged/ops/dropped.rs"]
mod dropped;
#[allow(unexpected_cfgs, reason = "this crate has no feature `sim`")]
#[path = "../../../src/endpoint/lock.rs"]
mod lock;

mod link;
mod sync;
mod tagged;

#[allow(dead_code, unused_imports, reason = "most of it is for the mailbox")]
#[path = "../models/support.rs"]
mod support;

mod callers;
mod tasks;

use link::eventfd_write;
use sync::thread as service;
use tagged as calls;
use tagged as completions;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Error {
    Closed,
    Cancelled,
}

type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn closed() -> Self {
        Self::Closed
    }

    fn invalid(why: &str) -> Self {
        panic!("{why}")
    }

    fn of_system(error: nearwire_shm::Error) -> Self {
        panic!("{error}")
    }
}
