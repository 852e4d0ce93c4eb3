//! The heavy half of the asymmetric fence.

use rustix::thread::{MembarrierCommand, membarrier};

/// Asks that other processes' heavy fences interrupt this one. It is quick while the process has
/// one thread, and takes some milliseconds after that.
pub(super) fn register() -> bool {
    membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok()
}

pub(super) fn heavy() -> bool {
    membarrier(MembarrierCommand::GlobalExpedited).is_ok()
}
