//! What the library's own threads do about GPU memory while the endpoint's caller is elsewhere.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use nearwire_ipc::Upkeep;
use nearwire_shm::Agent;

use super::fences::Watches;

pub struct GpuAgent {
    pub watches: Arc<Watches>,
    pub gpus: Upkeep,
}

impl Agent for GpuAgent {
    fn descriptor(&self, token: u64) -> Result<OwnedFd, String> {
        self.gpus.descriptor(token).map_err(|error| error.to_string())
    }

    fn released(&self, process: u128, address: u64) -> bool {
        self.gpus.forget(process, address)
    }

    fn parted(&self, process: u128) -> bool {
        self.gpus.forget_all(process)
    }

    fn chores(&self, now: Duration) -> Option<Duration> {
        self.watches.tend(now).into_iter().chain(self.gpus.tend(now)).min()
    }
}
