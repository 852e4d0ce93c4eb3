//! What can be done to a rank.

use std::time::Duration;

/// Something that happens to a rank. See [`Simulation::fault`](super::Simulation::fault).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// It ends on the spot, as by `kill -9`, whatever it has claimed.
    ///
    /// Its stack is unwound only once the run is over, when no peer can notice.
    Kill,
    /// It begins to die, as a process of many threads does: peers see its death, and yet it runs
    /// for this many more steps, so its claimed copies may still land. Then it is killed.
    Die(u64),
    /// It is stopped, and resumed after this time. Its service thread goes on.
    Stop(Duration),
    /// Its kernel copies are denied after this many more, as by a seccomp filter.
    DenyKernelCopyAfter(u64),
    /// Its reservations of shared memory fail after this many more.
    ExhaustMemoryAfter(u64),
    /// One call of its GPU driver fails.
    FailDriverCall {
        /// How many more calls pass first.
        after: u64,
        /// The CUDA error code. A sticky one, such as 700, ruins the context.
        code: u32,
    },
}
