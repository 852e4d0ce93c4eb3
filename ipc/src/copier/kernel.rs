//! When the copy kernel is loaded.
//!
//! Loading waits for running kernels, and holds up every copy meanwhile. So it is put off until
//! plain copies have shown that it would pay or a layout needs it, and while the default stream is
//! busy.

use std::sync::Arc;

use crate::Gpus;
use crate::backend::Life;
use crate::backoff::Backoff;
use crate::driver::CopyKernel;

#[derive(Debug)]
pub(super) enum Kernel {
    Untried { gpus: Arc<Gpus>, backoff: Backoff },
    Missing,
    Loaded { kernel: Box<dyn CopyKernel>, launches: u64 },
}

impl Kernel {
    pub fn new(gpus: Arc<Gpus>, life: &Life) -> Kernel {
        if !life.driver.has_kernel() {
            return Kernel::Missing;
        }
        Kernel::Untried { gpus, backoff: Backoff::default() }
    }

    pub fn loaded(&mut self) -> Option<&mut Box<dyn CopyKernel>> {
        match self {
            Kernel::Loaded { kernel, .. } => Some(kernel),
            _ => None,
        }
    }

    /// A copy would suit the kernel, or `needs` it.
    pub fn load_if_due(&mut self, life: &Life, needs: bool) {
        if let Kernel::Untried { gpus, backoff } = self
            && (needs || backoff.is_due())
            && !gpus.expects_spinning()
        {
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
