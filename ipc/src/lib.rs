//! The GPU side of nearwire: what kind of memory a pointer is, how another process gets at it,
//! and how bytes are copied to and from it.
//!
//! [`Gpus`] classifies, exports and imports. [`Readiness`] finds the application's work that a
//! transfer must wait for. A [`Copier`] runs copies and reports when they have finished. All sit on
//! a [`Driver`]: CUDA, HIP, or the simulator in `nearwire-testbed`.
//!
//! ```
//! use nearwire_ipc::{Gpus, Kind};
//!
//! let bytes = [0u8; 64];
//! let buffer = Gpus::system().classify(bytes.as_ptr() as u64, 64)?;
//! assert_eq!(buffer.kind(), Kind::Host);
//! # Ok::<(), nearwire_ipc::Error>(())
//! ```

pub mod driver;
pub mod program;

// The drivers' function tables, which the application in `nearwire-testbed` loads too.
#[doc(hidden)]
pub mod cuda;
#[doc(hidden)]
pub mod hip;
#[doc(hidden)]
pub mod symbols;

mod backend;
mod backoff;
mod buffer;
mod copier;
mod error;
mod exports;
mod fence;
mod gpus;
mod handle;
mod imports;
mod layouts;
mod memory;
mod proof;
mod readiness;
mod upkeep;

pub use backend::{Entered, Life};
pub use buffer::{After, Buffer, GpuId, Kind, Place, Stream};
pub use copier::{Copier, CopyOp, Operand, Routes, Side};
#[cfg(feature = "cudarc")]
pub use cudarc;
pub use driver::Driver;
pub use error::{Error, Extent};
pub use exports::Hold;
pub use fence::{Fence, Pass};
pub use gpus::{Counts, Gpus, Spinner};
pub use handle::Handle;
pub use imports::{Import, ImportOptions};
pub use memory::{DeviceMemory, Pin};
pub use readiness::Readiness;
pub use upkeep::Upkeep;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks without passing on another thread's panic: every table here is valid between statements.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
