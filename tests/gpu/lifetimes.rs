//! How long a peer's memory stays open, and what accumulates.

use nearwire::{Endpoint, Rung, from, to};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::buf::{Buf, Mem};
use crate::rig::{Gpu, KIB, MIB, Rig, eventually};
use crate::routes::{ANNOUNCED, SETTINGS};

/// Each exportable kind opposite a buffer that is not, so that it is clear who opens what.
fn each_opening() -> impl Iterator<Item = (Mem, Mem, usize)> {
    Mem::EXPORTABLE.into_iter().flat_map(|mem| [(mem, Mem::Pool, 1), (Mem::Pool, mem, 0)])
}

#[track_caller]
fn pass_by_ipc(rig: &Rig, endpoint: &mut Endpoint, buf: &Buf, seed: u64) {
    assert_eq!(rig.pass(endpoint, buf.all(), seed).rung(), Rung::GpuIpc, "{}", buf.all());
}

fn a_reused_address_gives_the_new_bytes(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (mut endpoint, mut reused) = (rig.open(&[]), 0);
        for (source, target, _) in each_opening() {
            let mut last = 0;
            for seed in 0..4 {
                let buf = rig.ends(source, target, 3 * MIB);
                pass_by_ipc(rig, &mut endpoint, &buf, seed);
                let same = std::mem::replace(&mut last, buf.base) == buf.base;
                reused += usize::from(same && buf.mem.is_exportable());
            }
            let two = [(); 2].map(|()| rig.ends(source, target, 3 * MIB));
            (4..).zip(&two).for_each(|(seed, buf)| pass_by_ipc(rig, &mut endpoint, buf, seed));
            drop(two);
            pass_by_ipc(rig, &mut endpoint, &rig.ends(source, target, 7 * MIB), 6);
        }
        assert!(reused > 0, "no address came back, so nothing was shown");
    });
}

fn freed_memory_returns_without_another_message(gpu: Gpu) {
    gpu.ranks_alone(2, |rig| {
        let (mut endpoint, pool) = (rig.open(&[]), rig.alloc(Mem::Pool, KIB));
        pass_by_ipc(rig, &mut endpoint, &rig.ends(Mem::Device, Mem::Pool, KIB), 0);
        rig.meet();
        let baseline = rig.app.free_memory().unwrap();
        for round in 0..500 {
            let mem = if round % 4 == 0 { Mem::Vmm } else { Mem::Device };
            let grown = (rig.rank == 0).then(|| rig.alloc(mem, 2 * MIB + round * 4 * KIB));
            let part = grown.as_ref().unwrap_or(&pool).part(0, KIB);
            assert_eq!(rig.pass(&mut endpoint, part, round as u64).rung(), Rung::GpuIpc);
        }
        // Neither rank calls the library from here on.
        eventually("every import was closed", || rig.imports() == 0);
        eventually("the memory came back", || {
            rig.app.free_memory().unwrap() + 4 * MIB as u64 >= baseline
        });
        rig.meet();
    });
}

fn a_handle_that_is_left_out_of_later_keys_is_opened_again_after_a_release(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(&[]);
        for mem in Mem::EXPORTABLE {
            let bufs = [(); 2].map(|()| rig.ends(mem, Mem::Pool, 3 * MIB));
            for (seed, which) in (0..).zip([0, 0, 0, 1, 1, 0, 0, 1, 0, 0]) {
                let part = bufs[which].part(seed * 70_001, KIB + seed);
                assert_eq!(rig.pass(&mut endpoint, part, seed as u64).rung(), Rung::GpuIpc);
                if seed == 8 {
                    bufs.iter().for_each(|buf| endpoint.release_device(buf.base as _).unwrap());
                    eventually("the released memory was closed", || rig.imports() == 0);
                    rig.meet();
                }
            }
            drop(bufs);
            eventually("the freed memory was closed", || rig.imports() == 0);
            rig.meet();
        }
    });
}

fn release_closes_an_allocation_that_is_still_alive(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(&[]);
        for (source, target, importer) in each_opening() {
            let buf = rig.ends(source, target, MIB);
            for seed in 0..2 {
                pass_by_ipc(rig, &mut endpoint, &buf, seed);
                assert_eq!(rig.imports() > 0, rig.rank == importer);
                rig.meet();
                if rig.rank != importer {
                    endpoint.release_device(buf.base as _).unwrap();
                }
                eventually("the released memory was closed", || rig.imports() == 0);
                rig.meet();
            }
        }
    });
}

fn disconnecting_closes_the_peers_memory(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        for ((source, target, importer), leaver) in each_opening().zip([0, 0, 1, 1].repeat(2)) {
            let (mut endpoint, buf) = (rig.open(&[]), rig.ends(source, target, MIB));
            pass_by_ipc(rig, &mut endpoint, &buf, 1);
            assert_eq!(rig.imports() > 0, rig.rank == importer);
            rig.meet();
            if rig.rank == leaver {
                endpoint.disconnect(rig.other()).unwrap();
            }
            eventually("the peer's memory was closed", || {
                endpoint.progress().unwrap();
                rig.imports() == 0
            });
            rig.meet();
        }
    });
}

fn the_cache_keeps_within_its_entries_and_bytes(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        for limit in [("gpu_cache_entries", "3"), ("gpu_cache_bytes", "13MiB")] {
            let mut endpoint = rig.open(&[limit]);
            let bufs = [(); 10].map(|()| rig.ends(Mem::Device, Mem::Pool, 4 * MIB - KIB));
            for (seed, buf) in (0..30).zip(bufs.iter().cycle()) {
                assert_eq!(rig.pass(&mut endpoint, buf.part(0, KIB), seed).rung(), Rung::GpuIpc);
            }
            eventually("three imports were left", || rig.imports() == 3 * rig.rank);
            rig.meet();
        }
    });
}

fn with_the_cache_off_a_handle_is_closed_before_the_send_ends(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(&[("gpu_cache", "off")]);
        for (seed, (source, target, _)) in (0..).zip(each_opening()) {
            let buf = rig.ends(source, target, MIB);
            pass_by_ipc(rig, &mut endpoint, &buf, seed);
            assert_eq!(rig.imports(), 0, "{source:?} to {target:?}");
        }
    });
}

fn a_mapping_in_use_outlives_a_tiny_cache(gpu: Gpu) {
    const LEN: usize = 40_001;
    gpu.ranks(2, |rig| {
        let limits = [("gpu_cache", "off"), ("gpu_cache_entries", "0"), ("gpu_cache_bytes", "1")];
        for limit in limits.into_iter().chain([("gpu_cache_entries", "1")]) {
            let mut endpoint = rig.open(&[limit]);
            for (source, target, _) in each_opening() {
                let bufs = [(); 2].map(|()| rig.ends(source, target, 32 * (LEN + 128)));
                let parts: Vec<_> =
                    (0..64).map(|at| bufs[at % 2].part(at / 2 * (LEN + 128), LEN)).collect();
                for (seed, part) in (0..).zip(&parts) {
                    if rig.rank == 0 { part.fill(seed) } else { part.blank() }
                }
                let requests = parts.iter().map(|part| match rig.rank {
                    0 => endpoint.isend(part.raw(), to(1)),
                    _ => endpoint.irecv(part.raw(), from(0)),
                });
                for mut request in requests.collect::<Vec<_>>() {
                    let status = endpoint.wait(&mut request).unwrap();
                    assert_eq!(status.rung(), Rung::GpuIpc, "{limit:?}: {:?}", endpoint.counters());
                }
                if rig.rank == 1 {
                    (0..).zip(&parts).for_each(|(seed, part)| part.check(seed));
                }
            }
        }
    });
}

pub fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

fn limit_descriptors(most: u64) {
    setrlimit(Resource::Nofile, Rlimit { current: Some(most), ..getrlimit(Resource::Nofile) })
        .unwrap();
}

/// The descriptors, and on the simulator the streams, pins and allocations, and then the events.
fn holdings(rig: &Rig) -> ([usize; 4], usize) {
    let live = rig.sim.as_ref().map(|sim| sim.live()).unwrap_or_default();
    ([descriptors(), live.streams, live.pins, live.allocations], live.events)
}

fn nothing_accumulates_over_many_imports(gpu: Gpu) {
    let rounds = if gpu == Gpu::Cuda { 60 } else { 300 };
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(&[SETTINGS, &[("gpu_cache", "off")]].concat());
        limit_descriptors(256);
        let bufs = ANNOUNCED.map(|route| route.end(rig));
        let mut run = |rounds: u64| {
            for (seed, (route, buf)) in (0..rounds * 12).zip(ANNOUNCED.iter().zip(&bufs).cycle()) {
                let part = buf.part(0, route.len.min(64 * KIB));
                assert_eq!(rig.pass(&mut endpoint, part, seed).rung(), route.rung);
            }
            rig.meet();
        };
        run(5);
        let (before, events) = holdings(rig);
        run(rounds);
        eventually("the holdings were as before", || {
            holdings(rig).0.iter().zip(before).all(|(now, before)| *now <= before)
        });
        // The pool of events grows to the most that were ever in use at once.
        assert!(holdings(rig).1 <= events + 8);
    });
}

fn nothing_accumulates_over_many_connections(gpu: Gpu) {
    let rounds = if gpu == Gpu::Cuda { 20 } else { 150 };
    gpu.ranks(2, |rig| {
        let bufs =
            [Mem::Pieces, Mem::ExportablePool, Mem::Host].map(|it| rig.ends(it, Mem::Pool, KIB));
        limit_descriptors(256);
        let cycle = |seed| {
            let mut endpoint = rig.open(&[]);
            bufs.iter()
                .for_each(|buf| assert_eq!(rig.pass(&mut endpoint, buf.all(), seed).len(), KIB));
        };
        (0..3).for_each(cycle);
        let before = holdings(rig);
        (0..rounds).for_each(cycle);
        assert_eq!((holdings(rig), rig.imports()), (before, 0));
    });
}

fn a_rank_with_no_descriptor_to_spare_still_gets_its_message(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(&[]);
        let warm = rig.alloc(Mem::Pool, KIB);
        assert_eq!(rig.pass(&mut endpoint, warm.all(), 0).rung(), Rung::Staged);
        for starved in [0, 1] {
            let buf = rig.ends(Mem::Vmm, Mem::Pool, KIB);
            // The application's own driver calls may need descriptors, so they stay outside.
            let part = buf.all();
            if rig.rank == 0 {
                part.fill(1)
            } else {
                part.blank()
            }
            rig.meet();
            // A limit of zero would also fail `poll` in the driver's own thread, and so the context.
            limit_descriptors(256);
            let open = || std::fs::File::open("/dev/null").ok().filter(|_| rig.rank == starved);
            let hoard: Vec<_> = std::iter::from_fn(open).collect();
            let result = match rig.rank {
                0 => endpoint.send(&part.raw(), to(1)),
                _ => endpoint.recv(&mut part.raw(), from(0)),
            };
            drop(hoard);
            assert_eq!(result.unwrap().rung(), Rung::Staged);
            if rig.rank == 1 {
                part.check(1);
            }
            assert!(rig.rank != starved || endpoint.counters().unwrap().refused() > 0);
            rig.meet();
        }
        pass_by_ipc(rig, &mut endpoint, &rig.ends(Mem::Vmm, Mem::Pool, KIB), 2);
    });
}

on_both_drivers!(
    a_reused_address_gives_the_new_bytes,
    freed_memory_returns_without_another_message,
    a_handle_that_is_left_out_of_later_keys_is_opened_again_after_a_release,
    release_closes_an_allocation_that_is_still_alive,
    disconnecting_closes_the_peers_memory,
    the_cache_keeps_within_its_entries_and_bytes,
    with_the_cache_off_a_handle_is_closed_before_the_send_ends,
    a_mapping_in_use_outlives_a_tiny_cache,
    nothing_accumulates_over_many_imports,
    nothing_accumulates_over_many_connections,
    a_rank_with_no_descriptor_to_spare_still_gets_its_message,
);
