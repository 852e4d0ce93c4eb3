//! One pair of buffers for each way in which a GPU message can travel between processes.

use nearwire::Rung;

use crate::buf::{Buf, Mem};
use crate::rig::{KIB, Rig, Settings};

/// The settings under which each route takes its rung.
pub const SETTINGS: Settings = &[("gpu_bounce_min", "64KiB"), ("eager_limit", "16KiB")];

#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub source: Mem,
    pub target: Mem,
    pub len: usize,
    pub rung: Rung,
}

const fn route(source: Mem, target: Mem, rung: Rung) -> Route {
    Route { source, target, len: 300 * KIB + 1, rung }
}

pub const EITHER: Route = route(Mem::Device, Mem::Device, Rung::GpuIpc);
pub const PULL: Route = route(Mem::Device, Mem::Pool, Rung::GpuIpc);
pub const PUSH: Route = route(Mem::Pool, Mem::Device, Rung::GpuIpc);
pub const SMALL_PULL: Route = Route { len: 1001, ..PULL };
pub const VMM_PULL: Route = route(Mem::Pieces, Mem::Pool, Rung::GpuIpc);
pub const VMM_PUSH: Route = route(Mem::Pool, Mem::Pieces, Rung::GpuIpc);
pub const POOL_PULL: Route = route(Mem::ExportablePool, Mem::Pool, Rung::GpuIpc);
pub const POOL_PUSH: Route = route(Mem::Pool, Mem::ExportablePool, Rung::GpuIpc);
pub const BOUNCE: Route = route(Mem::Pool, Mem::Pool, Rung::GpuBounce);
pub const TO_HOST: Route = route(Mem::Device, Mem::Host, Rung::Staged);
pub const FROM_HOST: Route = route(Mem::Host, Mem::Device, Rung::Staged);
pub const STAGED: Route = Route { len: 3001, ..route(Mem::Pool, Mem::Pool, Rung::Staged) };
/// An eager message, whose sender has completed before the receiver's GPU is asked anything.
pub const UPLOAD: Route = Route { len: 9001, ..FROM_HOST };

/// Those whose sends wait for their receives.
pub const ANNOUNCED: [Route; 12] = [
    EITHER, PULL, PUSH, SMALL_PULL, VMM_PULL, VMM_PUSH, POOL_PULL, POOL_PUSH, BOUNCE, TO_HOST,
    FROM_HOST, STAGED,
];

impl Route {
    /// This rank's end, with rank 0 as the sender.
    pub fn end(&self, rig: &Rig) -> Buf {
        rig.ends(self.source, self.target, self.len)
    }
}
