//! The MPI layer: a preloaded library that stands in front of the calls in `table.rs`.
//!
//! It defines each of them under its profiling name too. So it lies beneath any other profiling
//! tool, and beneath Fortran's bindings, which often call those names.
//!
//! Every argument of those calls is an integer or a pointer, and takes one word. The two C
//! interfaces then differ only in the values in `abi.rs`, and one wrapper serves both.

#[cfg(not(all(target_pointer_width = "64", target_endian = "little")))]
compile_error!("the layer reads an int as the first half of a word");

mod abi;
mod attached;
mod buffers;
mod call;
mod collectives;
mod comms;
mod datatypes;
mod failure;
mod handles;
mod layer;
mod messages;
mod pairs;
mod passing;
mod probes;
mod queries;
mod relays;
mod requests;
mod shape;
mod sharing;
#[cfg(feature = "sim")]
mod sim;
mod symbols;
mod table;
mod trial;
mod unserved;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks state that is whole between any two statements that can panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
