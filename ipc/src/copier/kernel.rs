//! When the copy kernel is loaded.
//!
//! Loading waits for running kernels, and holds up every copy meanwhile. So it is put off until
//! plain copies have shown that it would pay, and while the default stream is busy.

use std::sync::Arc;

use crate::Gpus;
use crate::backend::Life;
use crate::driver::CopyKernel;

/// The plain copies before the first try. Each try doubles that, up to the second number.
const GAPS: [u32; 2] = [32, 4096];

#[derive(Debug)]
pub(super) enum Kernel {
    Untried { gpus: Arc<Gpus>, gap: u32, left: u32 },
    Missing,
    Loaded { kernel: Box<dyn CopyKernel>, launches: u64 },
}

impl Kernel {
    pub fn new(gpus: Arc<Gpus>, life: &Life) -> Kernel {
        if !life.driver.has_kernel() {
            return Kernel::Missing;
        }
        Kernel::Untried { gpus, gap: GAPS[0], left: GAPS[0] }
    }

    pub fn loaded(&mut self) -> Option<&mut Box<dyn CopyKernel>> {
        match self {
            Kernel::Loaded { kernel, .. } => Some(kernel),
            _ => None,
        }
    }

    /// A copy would suit the kernel.
    pub fn load_if_due(&mut self, life: &Life) {
        let Kernel::Untried { gpus, gap, left } = self else { return };
        *left = left.saturating_sub(1);
        if *left == 0 && !gpus.expects_spinning() {
            *gap = (2 * *gap).min(GAPS[1]);
            *left = *gap;
            self.load(life);
        }
    }

    pub fn load(&mut self, life: &Life) {
        if matches!(self, Kernel::Untried { .. }) && life.lasting_work().is_none() {
            let loaded = life.enter().and_then(|driver| driver.load_kernel());
            *self = loaded.map_or(Kernel::Missing, |kernel| Kernel::Loaded { kernel, launches: 0 });
        }
    }
}
