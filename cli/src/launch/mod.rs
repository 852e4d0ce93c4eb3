//! Starts the ranks of a job and sees them to their end.
//!
//! ```text
//! launcher ── supervisor ─┬─ rank 0 ── its children
//!                         └─ rank 1
//! ```
//!
//! A process cannot clean up after its own SIGKILL, so there are two, and each
//! ends the job if the other dies. The launcher is the caller of [`Job::run`];
//! it passes signals on. The supervisor is this program started again; it starts
//! the ranks, merges their output and adopts whatever they leave behind.
//!
//! Ranks stay in the launcher's process group, so that a terminal treats them as
//! part of the shell's job: rank 0 may read it, and Ctrl-C reaches all of them.

mod cores;
mod descendants;
mod descriptors;
mod job;
mod lines;
mod output;
mod rank;
mod signals;
mod supervisor;
mod terminal;

pub use job::{Job, parse_ranks};
pub use supervisor::{SUPERVISE, Supervise, supervise};
