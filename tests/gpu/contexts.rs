//! The library fits in with however the application sets up its GPU, or does not.

use std::thread;

use nearwire::sim::{Call, Live, SimDriver};
use nearwire::{Rung, from, to};
use nearwire_ipc::Kind;

use crate::buf::Mem;
use crate::rig::{Gpu, MIB, Rig, simulate};
use crate::routes::{ANNOUNCED, FROM_HOST, SETTINGS, TO_HOST, UPLOAD};
use crate::support::Cast;

fn a_thread_without_a_context_can_do_everything_and_gets_none(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (mut endpoint, app, sends) = (rig.open(SETTINGS), &*rig.app, rig.rank == 0);
        for route in ANNOUNCED.into_iter().chain([UPLOAD]) {
            let buf = route.end(rig);
            if sends {
                buf.all().fill(1)
            } else {
                buf.all().blank()
            }
            let mut raw = buf.all().raw();
            let work = || {
                let result = if sends {
                    endpoint.send(&raw, to(1))
                } else {
                    endpoint.recv(&mut raw, from(0))
                };
                (result.unwrap().rung(), app.current_context())
            };
            assert_eq!(thread::scope(|it| it.spawn(work).join().unwrap()), (route.rung, 0));
            if !sends {
                buf.all().check(1);
            }
        }
        let close = move || {
            drop(endpoint);
            app.current_context()
        };
        assert_eq!(thread::scope(|it| it.spawn(close).join().unwrap()), 0);
    });
}

fn the_gpu_may_be_started_after_the_endpoint(gpu: Gpu) {
    gpu.cast(Cast::new(2), |rank| {
        let sim = SimDriver::builder().uninitialised();
        let early = (gpu == Gpu::Simulated).then(|| Rig::simulated(rank, sim));
        let mut endpoint = early.as_ref().map_or_else(|| rank.join(), |rig| rig.open(&[]));
        let mut host = [rank.rank as u8; 8];
        let mut unstated = crate::buf::raw(host.as_mut_ptr() as u64, 8);
        match rank.rank {
            0 => drop(endpoint.send(&unstated, to(1)).unwrap()),
            _ => drop(endpoint.recv(&mut unstated, from(0)).unwrap()),
        }
        assert_eq!(host, [0; 8]);
        let said = endpoint.describe_gpus().unwrap();
        assert!(said.contains("not initialised"), "{said}");

        let rig = early.unwrap_or_else(|| gpu.rig(rank));
        assert_eq!(rig.app.current_context(), 0);
        let buf = rig.alloc(Mem::Device, MIB);
        let context = rig.app.current_context();
        assert_eq!(rig.pass(&mut endpoint, buf.all(), 1).rung(), Rung::GpuIpc);
        assert_eq!(rig.app.current_context(), context);
    });
}

fn memory_from_before_the_endpoint_is_recognised_stated_or_not(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let bufs = Mem::EXPORTABLE.map(|mem| rig.alloc(mem, 5000));
        let mut endpoint = rig.open(&[]);
        for part in bufs.iter().map(|buf| buf.all()) {
            assert_eq!(rig.pass(&mut endpoint, part, 1).rung(), Rung::GpuIpc);
            if rig.rank == 0 {
                part.fill(2);
                assert_eq!(endpoint.send(&part.raw().gpu(), to(1)).unwrap().rung(), Rung::GpuIpc);
            } else {
                endpoint.recv(&mut part.raw().gpu(), from(0)).unwrap();
                part.check(2);
            }
        }
    });
}

fn vmm_memory_on_the_host_is_kept_from_the_cpu(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(&[]);
        let rules = crate::rules::Rules::new(rig, &[]);
        for other in [Mem::HostVmm, Mem::Device] {
            for (source, target) in [(Mem::HostVmm, other), (other, Mem::HostVmm)] {
                for len in [8, 5001, MIB + 1] {
                    let buf = rig.ends(source, target, len);
                    let rung = rig.pass(&mut endpoint, buf.all(), len as u64).rung();
                    assert_eq!(rung, rules.message(source, target, len));
                }
            }
        }
    });
}

fn the_callers_host_memory_is_never_pinned(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(&[]);
        let round = |seed| {
            for route in [TO_HOST, FROM_HOST] {
                let buf = rig.ends(route.source, route.target, 3 * MIB);
                assert_eq!(rig.pass(&mut endpoint, buf.all(), seed).rung(), Rung::Staged);
                let kind = rig.app.gpus().classify(buf.all().address, 1).unwrap().kind();
                assert_eq!(kind == Kind::Host, buf.mem == Mem::Host);
            }
            rig.sim.as_ref().map(|sim| sim.calls(Call::Pin))
        };
        let pins: Vec<_> = (0..4).map(round).collect();
        assert_eq!(pins, [pins[0]; 4]);
    });
}

#[test]
fn a_rank_that_has_no_gpu_is_never_asked_to_use_one() {
    for absent in [SimDriver::builder().gpus(0), SimDriver::builder().uninitialised()] {
        let driver = |rank| if rank == 0 { SimDriver::builder() } else { absent };
        simulate(2, driver, |rig| {
            let mut endpoint = rig.open(SETTINGS);
            for (seed, mem) in (0..).zip(Mem::ALL.into_iter().filter(|mem| !mem.is_host())) {
                let buf = rig.ends(mem, Mem::Host, MIB);
                assert_eq!(rig.pass(&mut endpoint, buf.all(), seed).rung(), Rung::Staged);
                let back = [crate::rig::recv, crate::rig::send][rig.rank];
                assert_eq!(back(&mut endpoint, rig.other(), buf.all(), 99).rung(), Rung::Staged);
            }
            if rig.rank == 1 {
                assert_eq!(rig.sim().live(), Live::default());
                assert_eq!(rig.sim().total_calls(), rig.sim().calls(Call::Query));
                assert!(endpoint.alloc_device(0, 1).is_err());
            }
        });
    }
}

/// With the machine's own drivers: none at all, or CUDA that is shown no device.
fn a_host_job_without_a_gpu_is_silent_and_can_say_why(gpu: Gpu) {
    let logs = gpu.cast(Cast::new(2).env("CUDA_VISIBLE_DEVICES", ""), |rank| {
        assert!(gpu == Gpu::Simulated || nearwire_testbed::app::cuda().is_err());
        let (mut endpoint, mut bytes) = (rank.join(), vec![rank.rank as u8; MIB]);
        let mut unstated = crate::buf::raw(bytes.as_mut_ptr() as u64, MIB);
        match rank.rank {
            0 => drop(endpoint.send(&unstated, to(1)).unwrap()),
            _ => drop(endpoint.recv(&mut unstated, from(0)).unwrap()),
        }
        assert!(bytes.iter().all(|byte| *byte == 0));
        assert!(endpoint.describe_gpus().unwrap().contains("CUDA"));
        assert!(endpoint.alloc_device(0, 1).is_err());
    });
    logs.into_iter().for_each(|logs| assert_eq!(logs, ["", ""]));
}

on_both_drivers!(
    a_thread_without_a_context_can_do_everything_and_gets_none,
    the_gpu_may_be_started_after_the_endpoint,
    memory_from_before_the_endpoint_is_recognised_stated_or_not,
    vmm_memory_on_the_host_is_kept_from_the_cpu,
    the_callers_host_memory_is_never_pinned,
    a_host_job_without_a_gpu_is_silent_and_can_say_why,
);
