//! The real [`System`](crate::System).
//!
//! A process has one [`Switchboard`], served by one thread. It answers the sockets of all its
//! ports, so an endpoint that is busy elsewhere can still be connected to.

mod answer;
mod chores;
mod departed;
mod fence;
pub mod fork;
mod futex;
#[cfg(feature = "fuzz")]
#[doc(hidden)]
pub mod fuzz;
mod handshake;
pub mod heap;
mod identity;
mod kernel_copy;
pub mod lent;
mod life;
mod line;
mod port;
mod process;
mod segment;
mod socket;
mod state;
mod switchboard;
mod wire;

pub(crate) use identity::random;
pub(crate) use process::Process;
pub use switchboard::Switchboard;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks state that is whole between any two statements that can panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
