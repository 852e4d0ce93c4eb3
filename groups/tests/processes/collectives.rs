//! Every collective, bit for bit, in every way that it can run.

use nearwire::sim::SimDriver;
use nearwire::{ErrorKind, Layout};
use nearwire_groups::{ChannelRung, Collective, Groups, Op, Pattern, Type};

use crate::buf::Mem;
use crate::cases::{Case, Runner, Way};
use crate::rig::{Gpu, KIB, MIB, PATIENCE, Rig, simulate};
use crate::station::{Station, each_way};
use crate::views::Dice;

on_both_drivers!(
    every_reduction_on_a_channel,
    random_calls_on_a_channel,
    random_calls_on_the_lower_rungs,
    random_blocking_calls_on_device_memory,
    random_calls_on_mixed_memory,
    long_calls_on_the_device,
    a_captured_allreduce,
    a_list_too_long_for_a_channel_goes_through_the_host,
    a_target_of_another_length_fails_the_channel,
);

/// `COLLECTIVE_CASES` multiplies them.
fn count(usual: u64) -> u64 {
    usual * std::env::var("COLLECTIVE_CASES").map_or(1, |it| it.parse().unwrap())
}

fn reductions() -> impl Iterator<Item = (Op, Type)> {
    let all = Op::ALL.iter().flat_map(|op| Type::ALL.iter().map(move |element| (*op, *element)));
    all.filter(|(op, element)| op.applies_to(*element))
}

pub fn every_reduction(runner: &mut Runner, lens: &[usize]) {
    assert_eq!(reductions().count(), 130);
    for (seed, reduction) in (0..).zip(reductions()) {
        // The long tiers do not depend on the reduction, so each size of group takes a fifth.
        let takes_long = (seed + runner.rig.size as u64).is_multiple_of(5);
        for &len in lens.iter().filter(|len| takes_long || **len < 4 * KIB) {
            let case = Case::new(Pattern::Allreduce, seed, len);
            runner.check(&Case { reduction, is_in_place: seed % 2 == 0, ..case });
        }
    }
}

/// The lengths lie on both sides of every tier.
pub fn random_calls(runner: &mut Runner, cases: u64, lens: &[usize]) {
    let (all, mut dice): (Vec<_>, _) = (reductions().collect(), Dice::new(runner.rig.size as u64));
    for seed in 0..count(cases) {
        let pattern = Pattern::ALL[seed as usize % Pattern::ALL.len()];
        let case = Case::new(pattern, seed, dice.pick(lens));
        runner.check(&Case {
            reduction: dice.pick(&all),
            root: dice.below(runner.rig.size),
            is_in_place: dice.below(2) == 0,
            is_uneven: dice.below(2) == 0,
            has_layouts: dice.below(2) == 0,
            ..case
        });
    }
}

const SHORT: [usize; 9] = [0, 1, 16, 48, 104, 112, 1000, 5000, 20_000];
const LONG: [usize; 5] = [32 * KIB, 32 * KIB + 16, 70_000, 140_000, 600_000];

fn on_host(size: usize, body: impl Fn(&mut Runner)) {
    simulate(
        size,
        |_| SimDriver::builder(),
        |rig| body(&mut Runner::new(rig, Way::Blocking, &[Mem::Host])),
    );
}

#[test]
fn every_reduction_on_the_host() {
    for size in [1, 2, 3, 5, 17] {
        let lens: &[usize] = if size < 5 { &[48, 3000, 70_000] } else { &[48, 400, 9000] };
        on_host(size, |runner| every_reduction(runner, lens));
    }
}

#[test]
fn random_calls_on_the_host() {
    for size in [1, 2, 3, 5, 17] {
        on_host(size, |runner| {
            random_calls(runner, if size < 5 { 220 } else { 55 }, &SHORT);
            random_calls(
                runner,
                if size < 5 { 55 } else { 22 },
                &LONG[..if size < 17 { 5 } else { 3 }],
            );
        });
    }
}

/// The second of two equal calls follows a recipe on the ranks whose buffers allow that.
#[test]
fn repeated_calls() {
    for size in [1, 2, 3, 5] {
        let body = |rig: &Rig| {
            let mut runner = Runner::new(rig, Way::Blocking, &[Mem::Host]);
            for (seed, len) in (0..).zip([8, 48, 112, 5000, 30_000, 70_000, 5000]) {
                if seed == 6 {
                    runner.use_kinds(&[Mem::Host, Mem::Host, Mem::Pinned, Mem::Device]);
                }
                for (pattern, kind) in
                    Pattern::ALL.iter().flat_map(|it| (0..4).map(move |kind| (*it, kind)))
                {
                    for again in 0..3 {
                        let case = Case::new(pattern, 3 * seed + again * u64::from(kind < 2), len);
                        let (is_in_place, is_uneven) = (kind % 2 == 0, kind >= 2);
                        runner.check(&Case {
                            root: kind % size,
                            is_in_place,
                            is_uneven,
                            has_layouts: again == 2,
                            ..case
                        });
                    }
                }
            }
        };
        simulate(size, |_| SimDriver::builder(), body);
    }
}

#[test]
fn random_requests() {
    simulate(
        3,
        |_| SimDriver::builder(),
        |rig| {
            let mut runner = Runner::new(rig, Way::Request, &[Mem::Host, Mem::Heap, Mem::Device]);
            random_calls(&mut runner, 110, &[0, 48, 5000, 140_000]);
        },
    );
}

fn sizes(gpu: Gpu) -> &'static [usize] {
    if gpu == Gpu::Cuda { &[2, 3, 8] } else { &[1, 2, 3, 5] }
}

const ON_DEVICE: [Mem; 4] = [Mem::Device, Mem::Pool, Mem::Pieces, Mem::PrivateVmm];

fn every_reduction_on_a_channel(gpu: Gpu) {
    for &size in sizes(gpu) {
        each_way(gpu, size, |rig| {
            let mut runner =
                Runner::new(rig, Way::Channel(ChannelRung::DeviceSlots), &[Mem::Device]);
            every_reduction(&mut runner, if size == 2 { &[48, 20_000] } else { &[1000] });
        });
    }
}

fn on_rung(rig: &Rig, rung: ChannelRung, cases: u64) {
    let mut runner = Runner::new(rig, Way::Channel(rung), &[Mem::Device, Mem::Pool, Mem::Pinned]);
    random_calls(&mut runner, 3 * cases, &SHORT);
    random_calls(&mut runner, cases, &LONG[..if rig.size < 5 { 5 } else { 4 }]);
}

fn random_calls_on_a_channel(gpu: Gpu) {
    for &size in sizes(gpu) {
        each_way(gpu, size, |rig| {
            on_rung(rig, ChannelRung::DeviceSlots, if size < 5 { 33 } else { 11 })
        });
    }
}

fn random_calls_on_the_lower_rungs(gpu: Gpu) {
    each_way(gpu, 3, |rig| {
        on_rung(rig, ChannelRung::HostSlots, 11);
        on_rung(rig, ChannelRung::Blocking, 11);
    });
}

fn random_blocking_calls_on_device_memory(gpu: Gpu) {
    for &size in sizes(gpu) {
        each_way(gpu, size, |rig| {
            let mut runner = Runner::new(rig, Way::Blocking, &ON_DEVICE);
            random_calls(
                &mut runner,
                if size < 5 { 66 } else { 22 },
                &[0, 8, 5000, 140_000, 140_000],
            );
            // Its own channel has been opened.
            assert!(rig.imports() >= size - 1);
            // A deputy can open all of these.
            runner.use_kinds(&[Mem::Device, Mem::Pieces]);
            random_calls(&mut runner, if size < 5 { 66 } else { 22 }, &[8, 5000, 140_000]);
        });
    }
}

fn random_calls_on_mixed_memory(gpu: Gpu) {
    each_way(gpu, 3, |rig| {
        let mut runner = Runner::new(rig, Way::Blocking, &[Mem::Device]);
        let sum = Case { is_in_place: true, ..Case::new(Pattern::Allreduce, 1, 200_000) };
        (0..2).for_each(|_| runner.check(&sum));
        runner.use_kinds(if rig.rank == 1 { &[Mem::Host] } else { &[Mem::Device] });
        runner.check(&sum);
        runner.use_kinds(&[
            Mem::Device,
            Mem::Device,
            Mem::Host,
            Mem::Pinned,
            Mem::Managed,
            Mem::Pool,
        ]);
        random_calls(&mut runner, 110, &[8, 5000, 140_000]);
    });
}

/// They take several cells.
fn long_calls_on_the_device(gpu: Gpu) {
    for size in [2, 3] {
        each_way(gpu, size, |rig| {
            let mut runner =
                Runner::new(rig, Way::Channel(ChannelRung::DeviceSlots), &[Mem::Device]);
            runner.shrink_channel(4 * MIB);
            for (seed, pattern) in (0..).zip(Pattern::ALL) {
                let case = Case::new(*pattern, seed, MIB + 48);
                runner.check(&Case { is_in_place: seed % 2 == 1, is_uneven: size == 3, ..case });
            }
        });
    }
}

fn a_captured_allreduce(gpu: Gpu) {
    each_way(gpu, 3, |rig| {
        let mut station = Station::new(rig);
        let (buffer, stream) = (station.device(30 * KIB + 1), station.stream);
        let bytes = buffer.all();
        bytes.blank();
        bytes.write(&vec![rig.rank as u8; bytes.len]);
        rig.app.begin_capture(stream).unwrap();
        rig.app.add_on(stream, bytes.address, bytes.len as u64, 1).unwrap();
        let sum =
            || Collective::raw(Pattern::Allreduce, None, bytes.raw()).op(Op::Sum).element(Type::U8);
        station.enqueue(sum(), stream).unwrap();
        let graph = rig.app.finish_graph(stream).unwrap();
        let mut wanted = 1_u8;
        for _ in 0..200 {
            rig.app.replay(&graph, stream).unwrap();
            wanted = wanted.wrapping_add(1).wrapping_mul(3);
        }
        // It comes after the stream that it names.
        let after = Collective::raw(Pattern::Allreduce, None, bytes.after(stream));
        station
            .group
            .run(station.endpoint.within(PATIENCE), after.op(Op::Sum).element(Type::U8))
            .unwrap();
        station.finish();
        bytes.check_bytes(&vec![wanted.wrapping_mul(3); bytes.len]);
    });
}

/// No message has that length: a slice's has the source's, and a scan's first rank takes none.
fn a_target_of_another_length_fails_the_channel(gpu: Gpu) {
    each_way(gpu, 3, |rig| {
        for pattern in [Pattern::Allreduce, Pattern::Scan] {
            let mut station = Station::new(rig);
            let (source, target) = (station.device(MIB), station.device(MIB));
            let len = if rig.rank == 0 { MIB / 2 } else { MIB };
            let target = target.all().raw().slice(0..len).unwrap();
            let call = Collective::raw(pattern, Some(source.all().raw()), target);
            station.group.barrier(&mut station.endpoint).unwrap();
            let _ = station.enqueue(call.op(Op::Sum).element(Type::U8), station.stream);
            station.expect_failure(ErrorKind::InvalidInput, "to itself, but expects 512 KiB");
        }
    });
}

#[allow(unsafe_code, reason = "describes a raw buffer")]
fn a_list_too_long_for_a_channel_goes_through_the_host(gpu: Gpu) {
    each_way(gpu, 2, |rig| {
        let (mut endpoint, count) = (rig.open(&[]), 70_000);
        let (group, buffer) =
            (endpoint.within(PATIENCE).group().unwrap(), rig.alloc(Mem::Device, 4 * count));
        let (bytes, pieces) = (buffer.all(), (0..count).map(|at| 4 * at..4 * at + 2 + at % 2));
        bytes.blank();
        bytes.write(&vec![1; bytes.len]);
        let layout =
            Layout::pieces(pieces.clone().map(|it| (it.start as isize, it.len()))).unwrap();
        // SAFETY: the buffer outlives the call.
        let list = unsafe { nearwire::RawBuffer::with_layout(bytes.address as _, &layout) };
        let sum = Collective::raw(Pattern::Allreduce, None, list).op(Op::Sum).element(Type::U8);
        group.run(endpoint.within(PATIENCE), sum).unwrap();
        let mut wanted = vec![1; bytes.len];
        pieces.for_each(|piece| wanted[piece].fill(2));
        bytes.check_bytes(&wanted);
    });
}
