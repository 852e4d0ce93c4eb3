//! What surrounds `nearwire-ipc` in tests, demos and benchmarks: the application above it, in
//! [`app`], and a simulated driver below it, in [`sim`].

pub mod app;
pub mod sim;

use std::sync::{Mutex, MutexGuard, PoisonError};

type Result<T, E = nearwire_ipc::Error> = std::result::Result<T, E>;

/// Locks without passing on another thread's panic: every table here is valid between statements.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
