//! Kernels that spin until their message lands, in programs that state their buffers to be ready.

use std::thread::sleep;
use std::time::Duration;

use nearwire::{Endpoint, RawBuffer, Rung, from, to};
use nearwire_ipc::Stream;

use crate::buf::{Mem, Part};
use crate::rig::{Gpu, KIB, MIB, PATIENCE, Rig, eventually, linger, recv, send};
use crate::routes::{self, SETTINGS, UPLOAD};

/// Sends from rank 0 to a kernel in rank 1, after `meanwhile`.
fn pass_to_kernel(
    rig: &Rig,
    endpoint: &mut Endpoint,
    (part, mut raw): (Part, RawBuffer),
    stream: Stream,
    meanwhile: impl FnOnce(&mut Endpoint),
) -> Rung {
    part.blank();
    if rig.rank == 0 {
        part.write(&vec![1; part.len]);
        rig.meet();
        meanwhile(endpoint);
        return endpoint.send(&raw, to(1)).unwrap().rung();
    }
    rig.app.spin_while(stream, part.address, part.read()[0], PATIENCE / 3).unwrap();
    rig.meet();
    meanwhile(endpoint);
    let rung = endpoint.recv(&mut raw, from(0)).unwrap().rung();
    assert!(rig.app.finish_spin(stream).unwrap(), "{part} waited for the kernel");
    part.check_bytes(&vec![1; part.len]);
    rung
}

fn a_kernel_that_spins_on_the_receive_buffer_gets_its_message(gpu: Gpu) {
    gpu.ranks_alone(2, |rig| {
        // A new endpoint each time, so that setting up happens beside the kernel too.
        for route in [routes::SMALL_PULL, routes::PUSH, routes::VMM_PULL, routes::BOUNCE, UPLOAD] {
            for setting in ["off", "on"] {
                let mut endpoint = rig.open(&[SETTINGS, &[("gpu_ready", setting)]].concat());
                let buf = route.end(rig);
                let part = buf.all();
                let raw = if setting == "on" { part.raw() } else { part.raw().ready() };
                let rung = pass_to_kernel(rig, &mut endpoint, (part, raw), Stream::DEFAULT, |_| {});
                assert_eq!(rung, route.rung);
                rig.meet();
            }
        }
    });
}

fn nothing_closes_or_loads_beside_a_kernel_that_no_stream_query_can_see(gpu: Gpu) {
    gpu.ranks_alone(2, |rig| {
        let (mut endpoint, stream) = (rig.open(&[]), rig.app.create_stream().unwrap());
        let [first, second, last] = [(); 3].map(|()| rig.ends(Mem::Device, Mem::Pool, 3 * MIB));
        let part = last.part(0, KIB);
        let rung =
            pass_to_kernel(rig, &mut endpoint, (part, part.raw().ready()), stream, |endpoint| {
                for buf in [&first, &second].repeat(50) {
                    let mut raw = buf.part(0, KIB).raw().ready();
                    let status = match rig.rank {
                        0 => endpoint.send(&raw, to(1)),
                        _ => endpoint.recv(&mut raw, from(0)),
                    };
                    assert_eq!(status.unwrap().rung(), Rung::GpuIpc);
                }
                if rig.rank == 0 {
                    endpoint.release_device(first.base as _).unwrap();
                    sleep(Duration::from_millis(1200));
                }
            });
        assert_eq!((rung, rig.imports()), (Rung::GpuIpc, 3 * rig.rank));
        endpoint.release_device(std::ptr::null()).unwrap();
        assert_eq!(rig.imports(), 0);
        rig.meet();
    });
}

fn a_peer_that_leaves_holds_up_no_message(gpu: Gpu) {
    gpu.ranks_alone(3, |rig| {
        let mut endpoint = rig.open(&[]);
        let buf = rig.alloc(if rig.rank == 1 { Mem::Pool } else { Mem::Host }, 100 * KIB);
        let (part, flag) = (buf.all(), rig.alloc(Mem::Pinned, 1));
        match rig.rank {
            // A staged message, for which rank 1 pins this rank's buffers.
            2 => assert_eq!(send(&mut endpoint, 1, part, 2).rung(), Rung::Staged),
            1 => _ = recv(&mut endpoint, 2, part, 2),
            _ => {}
        }
        flag.all().write(&[0]);
        part.blank();
        if rig.rank == 1 {
            rig.app.spin_while(Stream::DEFAULT, flag.all().address, 0, PATIENCE / 3).unwrap();
        }
        rig.meet();
        match rig.rank {
            2 => {}
            1 => {
                eventually("rank 2 had left", || endpoint.peers().unwrap() == [0]);
                linger(&mut endpoint, Duration::from_millis(200));
                endpoint.send(&[0_u8], to(0)).unwrap();
                endpoint.recv(&mut part.raw().ready(), from(0).tag(1)).unwrap();
                flag.all().write(&[1]);
                assert!(rig.app.finish_spin(Stream::DEFAULT).unwrap(), "the receive waited");
                part.check(1);
            }
            _ => {
                endpoint.recv(&mut [0_u8], from(1)).unwrap();
                send(&mut endpoint, 1, part, 1);
            }
        }
    });
}

#[test]
fn host_memory_that_is_stated_to_be_ready_counts_too() {
    Gpu::Simulated.ranks(1, |rig| {
        let (mut endpoint, buf) = (rig.open(&[]), rig.alloc(Mem::Pinned, 8));
        #[allow(unsafe_code, reason = "states a kind")]
        // SAFETY: pinned memory is host memory.
        endpoint.send(&unsafe { buf.all().raw().host() }.ready(), to(0)).unwrap();
        assert!(rig.app.gpus().expects_spinning());
    });
}

fn a_full_cache_stages_until_memory_is_released(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(&[("gpu_ready", "on"), ("gpu_cache_entries", "2")]);
        let bufs = [(); 3].map(|()| rig.ends(Mem::Device, Mem::Pool, 3 * MIB));
        let rungs =
            [0, 1, 2, 0].map(|at| rig.pass(&mut endpoint, bufs[at].all(), at as u64).rung());
        assert_eq!(rungs, [Rung::GpuIpc, Rung::GpuIpc, Rung::Staged, Rung::GpuIpc]);
        endpoint.release_device(bufs[0].base as _).unwrap();
        assert_eq!(rig.pass(&mut endpoint, bufs[2].all(), 5).rung(), Rung::GpuIpc);
        drop(endpoint);
        assert_eq!(rig.imports(), 0);
    });
}

on_both_drivers!(
    a_kernel_that_spins_on_the_receive_buffer_gets_its_message,
    nothing_closes_or_loads_beside_a_kernel_that_no_stream_query_can_see,
    a_peer_that_leaves_holds_up_no_message,
    a_full_cache_stages_until_memory_is_released,
);
