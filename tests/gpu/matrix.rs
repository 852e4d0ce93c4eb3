//! Every kind of buffer to every other, on both sides of every limit.

use nearwire::sim::Allocator;
use nearwire::{Rung, from, to};

use crate::buf::{Buf, Mem};
use crate::rig::{Gpu, KIB, MIB, Rig, Settings};
use crate::rules::{EARLY_BOUNCE_MIN, LOW_LIMITS, Rules};

/// Managed memory is kept small, because a card that runs out of it can hang.
const MAX_MANAGED: usize = 12 * MIB;

fn buffers(rig: &Rig, len: usize) -> [Buf; 9] {
    let len = |mem| if mem == Mem::Managed { len.min(MAX_MANAGED) } else { len };
    Mem::ALL.map(|mem| rig.alloc(mem, len(mem) + 16))
}

/// Sends every pair at the edges of the limits, and at `more` lengths.
pub fn sweep(rig: &Rig, settings: Settings, more: &[usize]) {
    let rules = Rules::new(rig, settings);
    let lens = [&rules.edges(), more].concat();
    let (mut endpoint, bufs) = (rig.open(settings), buffers(rig, *lens.iter().max().unwrap()));
    let mut seed = 0;
    for (source, target) in Mem::pairs() {
        let buf = &bufs[[source, target][rig.rank] as usize];
        let managed = [source, target].contains(&Mem::Managed);
        for &len in lens.iter().filter(|len| !managed || **len <= MAX_MANAGED) {
            seed += 1;
            let offset = seed as usize * [3, 7][rig.rank] % 16;
            let status = rig.pass(&mut endpoint, buf.part(offset, len), seed);
            let wanted = rules.message(source, target, len);
            assert_eq!(
                status.rung(),
                wanted,
                "{source:?} to {target:?}, {len} bytes, {settings:?}"
            );
        }
    }
    let counters = endpoint.counters().unwrap();
    assert_eq!([counters.sent(), counters.received()][rig.rank], seed);
}

fn every_pair_with_low_limits(gpu: Gpu) {
    let powers = [32 * KIB, 64 * KIB, 128 * KIB, 256 * KIB, 512 * KIB];
    let around = powers.iter().flat_map(|len| [len - 1, *len, len + 1]);
    let more: Vec<_> = [0, 1, 2, 7, 8].into_iter().chain(around).collect();
    gpu.ranks(2, |rig| sweep(rig, &LOW_LIMITS, &more));
}

fn every_pair_with_the_default_limits(gpu: Gpu) {
    gpu.ranks(2, |rig| sweep(rig, &[], &[1, EARLY_BOUNCE_MIN - 1, EARLY_BOUNCE_MIN, MIB + 1]));
}

fn every_pair_with_each_rung_off(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        for rung in Rung::ALL.iter().filter(|rung| **rung != Rung::Staged) {
            let off = format!("-{rung}");
            sweep(rig, &[&LOW_LIMITS[..], &[("rungs", &off)]].concat(), &[0, 1]);
        }
    });
}

fn a_rung_that_one_rank_switches_off_is_off_for_both(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        for (strict, setting) in [0, 1].into_iter().flat_map(|rank| {
            [("rungs", "-gpu-ipc"), ("gpu_ipc_limit", "1000")].map(|setting| (rank, setting))
        }) {
            let mut endpoint = rig.open(&[setting][..usize::from(rig.rank == strict)]);
            let buf = rig.alloc(Mem::Device, 5000);
            assert_eq!(rig.pass(&mut endpoint, buf.all(), 1).rung(), Rung::Staged, "{setting:?}");
            assert_eq!(rig.imports(), 0);
        }
    });
}

fn messages_longer_than_the_librarys_buffers_arrive(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(&[("gpu_bounce_min", "8MiB")]);
        let rules = Rules::new(rig, &[]);
        for (source, target, mib, rung) in [
            (Mem::Host, Mem::Host, 20, rules.message(Mem::Host, Mem::Host, 20 * MIB)),
            (Mem::Host, Mem::Device, 36, Rung::Staged),
            (Mem::Device, Mem::Host, 36, Rung::Staged),
            (Mem::Device, Mem::Device, 20, Rung::GpuIpc),
            (Mem::Pool, Mem::PrivateVmm, 100, Rung::GpuBounce),
        ] {
            let buf = rig.ends(source, target, mib * MIB + 16);
            let status = rig.pass(&mut endpoint, buf.part(1 + rig.rank, mib * MIB + 3), mib as u64);
            assert_eq!(status.rung(), rung, "{source:?} to {target:?}");
        }
    });
}

fn messages_on_different_rungs_keep_their_order(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (mut endpoint, rules) = (rig.open(&LOW_LIMITS), Rules::new(rig, &LOW_LIMITS));
        let lens = [9, 30 * KIB, 3000, 150 * KIB];
        let plan: Vec<_> = Mem::pairs().zip(lens.into_iter().cycle()).collect();
        let bufs = buffers(rig, plan.len() * 160 * KIB / 9 + 9 * 160 * KIB);
        let (mut requests, mut parts, mut used) = (Vec::new(), Vec::new(), [0; 9]);
        for (seed, &((source, target), len)) in (0..).zip(&plan) {
            let kind = [source, target][rig.rank] as usize;
            parts.push(bufs[kind].part(used[kind], len));
            used[kind] += len + 129;
            let part = parts[seed as usize];
            if rig.rank == 0 { part.fill(seed) } else { part.blank() }
        }
        for part in &parts {
            requests.push(match rig.rank {
                0 => endpoint.isend(part.raw(), to(1)),
                _ => endpoint.irecv(part.raw(), from(0)),
            });
        }
        for (request, &((source, target), len)) in requests.iter_mut().zip(&plan) {
            let status = endpoint.wait(request).unwrap();
            assert_eq!((status.len(), status.rung()), (len, rules.message(source, target, len)));
        }
        if rig.rank == 1 {
            (0..).zip(&parts).for_each(|(seed, part)| part.check(seed));
        }
    });
}

fn every_pair_within_one_process(gpu: Gpu) {
    gpu.ranks(1, |rig| {
        let (sources, targets) = (buffers(rig, 101 * KIB), buffers(rig, 101 * KIB));
        for rungs in ["all", "-local"] {
            let settings = [&LOW_LIMITS[..], &[("rungs", rungs)]].concat();
            let rules = Rules::new(rig, &settings);
            let [mut sender, mut receiver] = [(); 2].map(|()| rig.solo(&settings).open().unwrap());
            let there = sender.connect(&receiver.address()).unwrap();
            let back = receiver.connect(&sender.address()).unwrap();
            let cases = Mem::pairs().flat_map(|it| rules.edges().into_iter().map(move |n| (it, n)));
            for (seed, ((source, target), len)) in (0..).zip(cases) {
                let out = sources[source as usize].part(seed as usize % 5, len);
                let into = targets[target as usize].part(seed as usize % 7, len);
                out.fill(seed);
                into.blank();
                let statuses = if seed % 3 == 0 {
                    let mut receive = sender.irecv(into.raw(), from(0));
                    [sender.send(&out.raw(), to(0)), sender.wait(&mut receive)]
                } else {
                    let mut send = sender.isend(out.raw(), to(there));
                    let mut receive = receiver.irecv(into.raw(), from(back));
                    loop {
                        if let [Some(sent), Some(got)] =
                            [sender.test(&mut send), receiver.test(&mut receive)]
                        {
                            break [sent, got];
                        }
                    }
                };
                let wanted = rules.message(source, target, len);
                let found = statuses.map(|status| status.unwrap().rung());
                assert_eq!(found, [wanted; 2], "{out} to {into}, {rungs}");
                into.check(seed);
            }
        }
        assert_eq!(rig.imports(), 0);
    });
}

#[test]
fn the_matrix_has_every_allocator() {
    for &allocator in Allocator::ALL {
        assert!(Mem::ALL.iter().any(|mem| mem.allocator() == Some(allocator)), "{allocator}");
    }
}

on_both_drivers!(
    every_pair_with_low_limits,
    every_pair_with_the_default_limits,
    every_pair_with_each_rung_off,
    a_rung_that_one_rank_switches_off_is_off_for_both,
    messages_longer_than_the_librarys_buffers_arrive,
    messages_on_different_rungs_keep_their_order,
    every_pair_within_one_process,
);
