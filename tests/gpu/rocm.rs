//! What ROCm does otherwise than CUDA.

use nearwire::Rung;
use nearwire::sim::{Call, SimDriver};

use crate::rig::simulate;
use crate::routes::{PULL, SETTINGS};

/// `hipErrorInvalidDevicePointer`, which HIP gives whatever made an attach fail.
const ATTACH_FAILED: u32 = 17;

#[test]
fn a_failed_attach_condemns_only_its_allocation() {
    simulate(
        2,
        |_| SimDriver::builder().rocm(),
        |rig| {
            let mut endpoint = rig.open(SETTINGS);
            let [unlucky, next] = [(); 2].map(|()| PULL.end(rig));
            if rig.rank == 1 {
                rig.sim().fail_once(Call::OpenLegacy, ATTACH_FAILED);
            }
            for seed in [1, 3] {
                assert_ne!(rig.pass(&mut endpoint, unlucky.all(), seed).rung(), Rung::GpuIpc);
                assert_eq!(rig.pass(&mut endpoint, next.all(), seed + 1).rung(), Rung::GpuIpc);
            }
            if rig.rank == 1 {
                let counters = endpoint.counters().unwrap();
                let mut causes = counters.refusals().iter().map(|refusal| refusal.cause());
                let attach = (Some("hipIpcOpenMemHandle"), Some(ATTACH_FAILED));
                assert!(causes.any(|cause| (cause.call(), cause.code()) == attach));
            }
        },
    );
}
