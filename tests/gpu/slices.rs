//! cudarc's slices as buffers, in safe code.

use nearwire::cudarc::driver::CudaContext;
use nearwire::{ErrorKind, Rung, from, to};

use crate::buf::Mem;
use crate::rig::Gpu;
use crate::rules::Rules;

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_slices_and_views_are_sent_and_received() {
    const COUNT: usize = 100_003;
    Gpu::Cuda.ranks(2, |rig| {
        let (mut endpoint, rules) = (rig.open(&[]), Rules::new(rig, &[]));
        let context = CudaContext::new(0).unwrap();
        let values = |seed: u32| (0..COUNT as u32).map(|at| at * 7 + seed).collect::<Vec<_>>();
        // cudarc allocates from the device's current pool.
        for (seed, pool) in [(1, Mem::Pool), (2, Mem::ExportablePool)] {
            if pool == Mem::ExportablePool {
                endpoint.make_pool_exportable(0).unwrap();
            }
            let rung = |count: usize| rules.message(pool, pool, count * 4);
            for stream in [context.default_stream(), context.new_stream().unwrap()] {
                if rig.rank == 0 {
                    let slice = stream.clone_htod(&values(seed)).unwrap();
                    assert_eq!(endpoint.send(&slice, to(1)).unwrap().rung(), rung(COUNT));
                    assert_eq!(endpoint.send(&slice.slice(5..12), to(1)).unwrap().rung(), rung(7));
                    assert_eq!(endpoint.send(&slice, to(1)).unwrap().rung(), Rung::Staged);
                    let mut request = endpoint.isend(slice, to(1));
                    endpoint.wait(&mut request).unwrap();
                    continue;
                }
                let mut slice = stream.alloc_zeros::<u32>(COUNT).unwrap();
                assert_eq!(endpoint.recv(&mut slice, from(0)).unwrap().rung(), rung(COUNT));
                let status = endpoint.recv(&mut slice.slice_mut(100..107), from(0)).unwrap();
                assert_eq!(status.rung(), rung(7));
                let mut wanted = values(seed);
                wanted.copy_within(5..12, 100);
                assert!(stream.clone_dtoh(&slice).unwrap() == wanted);
                assert!(endpoint.recv_vec::<u32>(from(0)).unwrap().0 == values(seed));

                let mut request = endpoint.irecv(stream.alloc_zeros::<u32>(9).unwrap(), from(0));
                assert_eq!(endpoint.wait(&mut request).unwrap_err().kind(), ErrorKind::Truncated);
                let short = request.into_buffer().unwrap();
                assert_eq!(stream.clone_dtoh(&short).unwrap(), values(seed)[..9]);
            }
        }
    });
}
