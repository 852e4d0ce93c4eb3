//! Two small protocols, each with a planted bug, for the checks in `tests/` to find.
//!
//! - [`sum`] uses whole endpoints, and is checked with `nearwire::sim`.
//! - [`board`] uses the mailbox and memory of its own, and is checked with loom.

pub mod board;
pub mod sum;

/// Which version of a protocol to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// The one with the planted bug.
    Planted,
    /// The one without.
    Corrected,
}

/// Runs the manual's examples of the two kits.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/verification.md")]
struct Manual;
