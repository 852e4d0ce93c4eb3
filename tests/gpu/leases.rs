//! Peers let go of memory by age, and nobody asks the driver about memory that may be freed.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use nearwire::Rung;
use nearwire::sim::SimDriver;
use nearwire_ipc::Stream;

use crate::buf::Mem;
use crate::rig::{Gpu, KIB, MIB, PATIENCE, eventually, simulate};

/// The second thread does what the chore thread does, but with no pause and a racing clock.
fn memory_may_be_freed_while_the_upkeep_runs_without_pause(gpu: Gpu) {
    let rounds = if gpu == Gpu::Cuda { 4000 } else { 200 };
    gpu.ranks(1, |rig| {
        let (gpus, done) = (rig.app.gpus(), AtomicBool::new(false));
        let failure = thread::scope(|threads| {
            threads.spawn(|| {
                let running = (0..).take_while(|_| !done.load(Relaxed));
                running.for_each(|second| _ = gpus.tend(Duration::from_secs(second)));
            });
            let export_and_free = |mem| {
                let buf = rig.alloc(mem, KIB);
                gpus.classify(buf.all().address, 1).and_then(|it| gpus.export(&it)).err()
            };
            let kinds = [Mem::Vmm, Mem::Vmm, Mem::Device, Mem::Vmm, Mem::ExportablePool];
            let failure = kinds.into_iter().cycle().take(rounds).find_map(export_and_free);
            eventually("every export had aged", || gpus.counts().exports == 0);
            done.store(true, Relaxed);
            failure
        });
        assert!(failure.is_none(), "{failure:?}");
    });
}

#[test]
fn no_query_meets_a_slow_free() {
    simulate(
        2,
        |_| SimDriver::builder().free_time(Duration::from_millis(150)),
        |rig| {
            let mut endpoint = rig.open(&[]);
            for mem in Mem::EXPORTABLE {
                let buf = rig.alloc(mem, KIB);
                assert_eq!(rig.pass(&mut endpoint, buf.all(), 1).rung(), Rung::GpuIpc);
            }
            assert_eq!(rig.sim().live().misuses, 0);
        },
    );
}

fn freed_memory_returns_while_its_importer_never_pauses(gpu: Gpu) {
    const LEN: usize = 256 * MIB;
    const KERNEL: Duration = Duration::from_millis(20);
    gpu.ranks_alone(2, |rig| {
        let (mut endpoint, small) = (rig.open(&[]), rig.alloc(Mem::Pool, KIB));
        let own = rig.app.create_stream().unwrap();
        for (mem, stream) in [(Mem::Device, Stream::DEFAULT), (Mem::Vmm, own)] {
            let big = (rig.rank == 0).then(|| rig.alloc(mem, LEN));
            let part = big.as_ref().unwrap_or(&small).part(0, KIB);
            assert_eq!(rig.pass(&mut endpoint, part, 1).rung(), Rung::GpuIpc);
            if rig.rank == 0 {
                let allocated = rig.app.free_memory().unwrap();
                drop(big);
                let is_back = || rig.app.free_memory().unwrap() >= allocated + LEN as u64 / 2;
                eventually("the memory came back", is_back);
            }
            // The next kernel is always queued, as in a training loop.
            let started = Instant::now();
            while rig.imports() > 0 {
                assert!(started.elapsed() < PATIENCE, "{mem:?} memory stayed open");
                rig.app
                    .keep_busy(stream, if gpu == Gpu::Cuda { KERNEL } else { 3 * KERNEL })
                    .unwrap();
                thread::sleep(KERNEL * 3 / 4);
            }
            rig.app.synchronize(stream).unwrap();
            rig.meet();
        }
    });
}

fn a_reused_address_does_not_wait_for_an_unrelated_kernel(gpu: Gpu) {
    gpu.ranks_alone(2, |rig| {
        let (mut endpoint, stream) = (rig.open(&[]), rig.app.create_stream().unwrap());
        let (target, flag) = (rig.alloc(Mem::Pool, 8 * MIB), rig.alloc(Mem::Pinned, 1));
        flag.all().write(&[0]);
        let addresses = [1, 2].map(|seed| {
            let source = (rig.rank == 0).then(|| rig.alloc(Mem::Device, 8 * MIB));
            let part = source.as_ref().unwrap_or(&target).part(0, KIB);
            if rig.rank == 0 {
                assert_eq!(rig.pass(&mut endpoint, part, seed).rung(), Rung::GpuIpc);
            } else {
                part.blank();
                endpoint.recv(&mut part.after(stream), nearwire::from(0).tag(seed)).unwrap();
                part.check(seed);
            }
            if (rig.rank, seed) == (1, 1) {
                rig.app.spin_while(Stream::DEFAULT, flag.all().address, 0, PATIENCE / 3).unwrap();
            }
            rig.meet();
            part.address
        });
        assert_eq!(addresses[0], addresses[1], "no address came back, so nothing was shown");
        flag.all().write(&[1]);
        assert!(
            rig.rank == 0 || rig.app.finish_spin(Stream::DEFAULT).unwrap(),
            "the receive waited"
        );
    });
}

fn no_close_begins_under_a_long_kernel_on_the_default_stream(gpu: Gpu) {
    gpu.ranks_alone(2, |rig| {
        let (mut endpoint, flag) = (rig.open(&[]), rig.alloc(Mem::Pinned, 1));
        let bufs = [(); 2].map(|()| rig.ends(Mem::Device, Mem::Pool, 3 * MIB));
        let stream = rig.app.create_stream().unwrap();
        flag.all().write(&[0]);
        rig.pass(&mut endpoint, bufs[0].all(), 1);
        if rig.rank == 0 {
            thread::sleep(Duration::from_millis(1300));
            return assert_eq!(rig.pass(&mut endpoint, bufs[1].all(), 2).rung(), Rung::GpuIpc);
        }
        bufs[1].all().blank();
        rig.app.spin_while(Stream::DEFAULT, flag.all().address, 0, PATIENCE / 3).unwrap();
        endpoint.recv(&mut bufs[1].all().after(stream), nearwire::from(0).tag(2)).unwrap();
        flag.all().write(&[1]);
        assert!(rig.app.finish_spin(Stream::DEFAULT).unwrap(), "the receive waited");
        bufs[1].all().check(2);
    });
}

fn no_close_begins_under_a_long_kernel_that_a_transfer_waits_for(gpu: Gpu) {
    gpu.ranks_alone(2, |rig| {
        let (mut endpoint, flag) = (rig.open(&[]), rig.alloc(Mem::Pinned, 1));
        let (buf, stream) =
            (rig.ends(Mem::Device, Mem::Pool, MIB), rig.app.create_stream().unwrap());
        if rig.rank == 0 {
            return (1..3).for_each(|seed| _ = rig.pass(&mut endpoint, buf.all(), seed));
        }
        flag.all().write(&[0]);
        rig.app.spin_while(stream, flag.all().address, 0, PATIENCE / 3).unwrap();
        let other = rig.alloc(Mem::Pool, MIB);
        let mut waiting = endpoint.irecv(other.all().after(stream), nearwire::from(0).tag(2));
        rig.pass(&mut endpoint, buf.all(), 1);
        thread::sleep(Duration::from_millis(1200));
        // A close that had begun would hold this copy up.
        let mut own = endpoint.isend(buf.part(0, KIB).raw(), nearwire::to(1));
        endpoint.recv(&mut buf.part(KIB, KIB).raw(), nearwire::from(1)).unwrap();
        endpoint.wait(&mut own).unwrap();
        flag.all().write(&[1]);
        assert!(rig.app.finish_spin(stream).unwrap(), "the copy waited");
        assert_eq!(endpoint.wait(&mut waiting).unwrap().rung(), Rung::GpuIpc);
    });
}

#[test]
fn a_receive_that_gives_up_leaves_nothing_half_open() {
    Gpu::Simulated.ranks(2, |rig| {
        let (mut endpoint, buf) = (rig.open(&[]), rig.ends(Mem::Pieces, Mem::Pool, 40 * MIB));
        if rig.rank == 0 {
            let mut request = endpoint.isend(buf.all().raw(), nearwire::to(1));
            rig.meet();
            endpoint.cancel(&request).unwrap();
            return assert!(endpoint.wait(&mut request).is_err());
        }
        endpoint.peek(nearwire::from(0)).unwrap();
        let before = crate::lifetimes::descriptors();
        let mut request = endpoint.irecv(buf.all().raw(), nearwire::from(0));
        while rig.imports() == 0 {
            endpoint.progress().unwrap();
        }
        endpoint.cancel(&request).unwrap();
        let _ = endpoint.wait(&mut request);
        eventually("all was closed", || {
            (rig.imports(), crate::lifetimes::descriptors()) == (0, before)
        });
        rig.meet();
    });
}

on_both_drivers!(
    memory_may_be_freed_while_the_upkeep_runs_without_pause,
    freed_memory_returns_while_its_importer_never_pauses,
    a_reused_address_does_not_wait_for_an_unrelated_kernel,
    no_close_begins_under_a_long_kernel_on_the_default_stream,
    no_close_begins_under_a_long_kernel_that_a_transfer_waits_for,
);
