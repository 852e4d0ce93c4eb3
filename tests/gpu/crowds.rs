//! Ranks that keep taking the GPU from each other, so that short copies go round by the host.

use std::time::Duration;

use nearwire::sim::{Call, SimDriver};
use nearwire::{Rung, from, to};

use crate::buf::Mem;
use crate::rig::{Gpu, KIB, Rig, simulate};

const LENS: [usize; 10] = [2, 8, 126, 1001, 4096, 32 * KIB - 2, 32 * KIB, 72_001, 256 * KIB, 7];

/// In each step every rank runs a kernel, and then swaps with both of its neighbours.
fn halo(rig: &Rig, steps: usize, pause: Option<Duration>) {
    let mut endpoint = rig.open(&[]);
    let [outs, intos] = [(); 2].map(|()| [(); 2].map(|()| rig.alloc(Mem::Device, 257 * KIB)));
    let (work, peers) = (rig.alloc(Mem::Device, 1), [rig.rank + 1, rig.rank + rig.size - 1]);
    let peers = peers.map(|peer| peer % rig.size);
    for step in 0..steps {
        let len = LENS[step % LENS.len()];
        let seed = |sender: usize, way: usize| ((step * rig.size + sender) * 2 + way) as u64;
        let out = outs.each_ref().map(|buf| buf.part(step % 7, len));
        let into = intos.each_ref().map(|buf| buf.part(step % 3, len));
        for way in 0..2 {
            out[way].fill(seed(rig.rank, way));
            into[way].blank();
        }
        rig.app.touch(work.all().address).unwrap();
        let requests = [0, 1].map(|way| {
            let tag = way as u64;
            let receive = endpoint.irecv(into[way].raw(), from(peers[1 - way]).tag(tag));
            [receive, endpoint.isend(out[way].raw(), to(peers[way]).tag(tag))]
        });
        for mut request in requests.into_iter().flatten() {
            while let Some(pause) = pause.filter(|_| endpoint.test(&mut request).is_none()) {
                std::thread::sleep(pause);
            }
            assert_eq!(endpoint.wait(&mut request).unwrap().rung(), Rung::GpuIpc);
        }
        (0..2).for_each(|way| into[way].check(seed(peers[1 - way], way)));
    }
}

#[test]
fn a_halo_on_a_slow_gpu_goes_by_the_host_and_keeps_every_byte() {
    let slow = |_| SimDriver::builder().lateness(40);
    simulate(3, slow, |rig| {
        halo(rig, 100, Some(Duration::from_micros(100)));
        // Between device buffers, only the way by the host copies in rows.
        let rows = rig.gather(&rig.sim().calls(Call::CopyRows).to_string());
        assert!(rows.iter().any(|count| count != "0"), "no copy went by the host");
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_halo_among_eight_cuda_ranks_keeps_every_byte() {
    Gpu::Cuda.ranks(8, |rig| halo(rig, 300, None));
}
