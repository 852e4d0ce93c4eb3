//! Every byte of what a channel carries.

use nearwire::Layout;
use nearwire_groups::{ChannelOptions, ChannelRung};

use crate::buf::Mem;
use crate::rig::{Gpu, KIB, MIB, Rig};
use crate::station::{Station, each_way};
use crate::views::{Dice, ROOM, View};

on_both_drivers!(
    halos_of_every_size_among_2_ranks,
    halos_of_every_size_among_3_ranks,
    halos_of_every_size_among_8_ranks,
    the_lower_rungs_carry_halos,
    any_allocator_to_any_other,
    random_layouts,
    any_legal_order_of_calls,
    a_call_too_long_for_a_parameter,
    a_peer_may_be_the_rank_itself_or_none,
    calls_come_after_their_stream_and_keep_their_order_across_streams,
);

const SIZES: [usize; 10] =
    [0, 1, 7, 4 * KIB, 16 * KIB, 65_537, 300_000, MIB, 5 * MIB + 3, 33 * MIB];

fn halos(station: &Station, sizes: &[usize]) {
    let buffers = [(); 4].map(|()| station.device(sizes.iter().max().unwrap() + 16));
    let [up, down] = station.neighbours();
    for (step, &len) in sizes.iter().enumerate() {
        let seed = |rank: usize, way: usize| (1000 * step + 2 * rank + way) as u64;
        let offsets = if len > 33 * MIB { [0; 4] } else { [0, step, 16 - step, 4] };
        let [upward, downward, below, above] =
            [0, 1, 2, 3].map(|it| buffers[it].part(offsets[it], len));
        upward.fill(seed(station.rank(), 0));
        downward.fill(seed(station.rank(), 1));
        below.blank();
        above.blank();
        let sends = [(upward.raw(), Some(up)), (downward.raw(), Some(down))];
        let recvs = [(below.raw(), Some(down)), (above.raw(), Some(up))];
        station.exchange(&sends, &recvs, station.stream).unwrap();
        station.finish();
        below.check(seed(down, 0));
        above.check(seed(up, 1));
    }
}

fn halos_among(gpu: Gpu, size: usize) {
    let sizes = match gpu {
        Gpu::Cuda => [&SIZES[..], &[256 * MIB]].concat(),
        Gpu::Simulated if size > 2 => SIZES[..9].to_vec(),
        Gpu::Simulated => SIZES.to_vec(),
    };
    each_way(gpu, size, |rig| halos(&Station::new(rig), &sizes));
}

fn halos_of_every_size_among_2_ranks(gpu: Gpu) {
    halos_among(gpu, 2);
}

fn halos_of_every_size_among_3_ranks(gpu: Gpu) {
    halos_among(gpu, 3);
}

fn halos_of_every_size_among_8_ranks(gpu: Gpu) {
    halos_among(gpu, 8);
}

fn the_lower_rungs_carry_halos(gpu: Gpu) {
    each_way(gpu, 3, |rig| {
        for rung in [ChannelRung::HostSlots, ChannelRung::Blocking] {
            halos(&Station::on(rig, rung), &SIZES[..9]);
        }
    });
}

fn any_allocator_to_any_other(gpu: Gpu) {
    each_way(gpu, 2, |rig| {
        let kinds: Vec<_> = Mem::ALL[1..].iter().copied().chain([Mem::HostVmm]).collect();
        let alloc = || kinds.iter().map(|mem| rig.alloc(*mem, 70_000)).collect::<Vec<_>>();
        let (sources, targets) = (alloc(), alloc());
        let station = Station::new(rig);
        for (at, target) in targets.iter().enumerate() {
            for (seed, source) in (100 * at as u64..).zip(&sources) {
                source.all().fill(2 * seed + rig.rank as u64);
                target.all().blank();
                station.shift(source.all(), target.all(), station.stream);
                station.finish();
                target.all().check(2 * seed + rig.other() as u64);
            }
        }
    });
}

fn random_layouts(gpu: Gpu) {
    each_way(gpu, 2, |rig| {
        let kinds = [Mem::Device, Mem::Pool, Mem::Pieces, Mem::Pinned];
        let buffers = kinds.map(|mem| rig.alloc(mem, ROOM));
        for rung in ChannelRung::ALL {
            let (station, mut dice) = (Station::on(rig, rung), Dice::new(rung as u64));
            for seed in 0..60 {
                let len = dice.pick(&[1, 40, 3000, 70_000, 200_000]);
                let (view, side) = (View::random(&mut dice, len, false), dice.below(2));
                let (buf, plain) =
                    (&buffers[dice.below(4)], buffers[0].part(dice.below(17), view.len));
                // One side has the layout, and the other its bytes in order.
                match (rig.rank, side) {
                    (0, 0) => view.fill(buf, seed),
                    (0, _) => plain.fill(seed),
                    (_, 0) => plain.blank(),
                    _ => view.blank(buf),
                }
                let raw = if rig.rank == side { view.raw(buf) } else { plain.raw() };
                match rig.rank {
                    0 => station.send(raw, 1, station.stream),
                    _ => station.recv(raw, 0, station.stream),
                }
                .unwrap();
                station.finish();
                match (rig.rank, side) {
                    (0, _) => {}
                    (_, 0) => plain.check_bytes(&view.message(seed)),
                    _ => view.check(buf, 0, &crate::support::pattern(seed, view.len)),
                }
            }
        }
    });
}

/// All ranks draw one list of messages. Each cuts its part of that into calls as it likes, which is
/// legal because the first message that is left can always go.
fn in_random_calls(rig: &Rig, station: &Station, seed: u64) {
    let (mut common, mut own) = (Dice::new(seed), Dice::new(seed * 100 + rig.rank as u64 + 1));
    let draw = |_| {
        let len = common.pick(&[0, 8, 5000, 20_000, 100_000, 900_000]);
        (common.below(rig.size), common.below(rig.size), len)
    };
    let messages: Vec<_> = (0..40).map(draw).collect();
    let mut buffers = Vec::new();
    for (index, &(from, to, len)) in (0..).zip(&messages) {
        let end = |rank| (rank == rig.rank).then(|| station.device(len));
        let (source, target) = (end(from), end(to));
        source.iter().for_each(|it| it.all().fill(seed + index));
        target.iter().for_each(|it| it.all().blank());
        buffers.push((source, target));
    }
    let (mut sends, mut recvs) = (Vec::new(), Vec::new());
    for (index, (&(from, to, _), (source, target))) in messages.iter().zip(&buffers).enumerate() {
        sends.extend(source.iter().map(|it| (it.all().raw(), Some(to))));
        recvs.extend(target.iter().map(|it| (it.all().raw(), Some(from))));
        if own.below(3) == 0 || index + 1 == messages.len() {
            station.exchange(&sends, &recvs, station.stream).unwrap();
            (sends, recvs) = Default::default();
        }
    }
    station.finish();
    for (index, (_, target)) in (0..).zip(&buffers) {
        target.iter().for_each(|it| it.all().check(seed + index));
    }
}

fn any_legal_order_of_calls(gpu: Gpu) {
    each_way(gpu, 3, |rig| {
        // Rings of 300 KB, so that messages go round them.
        let station = Station::with(rig, &ChannelOptions::new().memory(2 * MIB));
        (1..9).for_each(|seed| in_random_calls(rig, &station, seed));
    });
}

#[allow(unsafe_code, reason = "hands a raw pointer to the library")]
fn a_call_too_long_for_a_parameter(gpu: Gpu) {
    const COUNT: usize = 5000;
    each_way(gpu, 2, |rig| {
        let station = Station::new(rig);
        let (source, target) = (station.device(16 * COUNT), station.device(16 * COUNT));
        let other = Some(rig.other());
        source.all().fill(rig.rank as u64);
        target.all().blank();
        let many = |buf: &crate::buf::Buf| {
            (0..COUNT).map(|at| (buf.part(16 * at, 16).raw(), other)).collect::<Vec<_>>()
        };
        station.exchange(&many(&source), &many(&target), station.stream).unwrap();
        station.finish();
        target.all().check(rig.other() as u64);

        let backwards = Layout::pieces((0..COUNT as isize).rev().map(|at| (16 * at, 16))).unwrap();
        // SAFETY: the buffer outlives the wait.
        let list =
            unsafe { nearwire::RawBuffer::with_layout(source.all().address as _, &backwards) };
        station.exchange(&[(list, other)], &[(target.all().raw(), other)], station.stream).unwrap();
        station.finish();
        let theirs = crate::support::pattern(rig.other() as u64, 16 * COUNT);
        target.all().check_bytes(&theirs.rchunks(16).flatten().copied().collect::<Vec<_>>());
    });
}

fn a_peer_may_be_the_rank_itself_or_none(gpu: Gpu) {
    for size in [1, 2] {
        each_way(gpu, size, |rig| {
            for rung in ChannelRung::ALL {
                let station =
                    Station::with(rig, &ChannelOptions::new().memory(8 * MIB).highest(rung));
                let [source, target, spare] = [(); 3].map(|()| station.device(9 * MIB));
                source.all().fill(1);
                target.all().blank();
                spare.all().blank();
                let (own, source) = (Some(rig.rank), source.all().raw());
                let recvs = [(spare.all().raw(), None), (target.all().raw(), own)];
                station.exchange(&[(source, own), (source, None)], &recvs, station.stream).unwrap();
                assert!(station.send(source, None, station.stream).unwrap().is_over());
                station.finish();
                target.all().check(1);
                spare.all().check_blank();
            }
        });
    }
}

fn calls_come_after_their_stream_and_keep_their_order_across_streams(gpu: Gpu) {
    each_way(gpu, 2, |rig| {
        for rung in ChannelRung::ALL {
            let station = Station::on(rig, rung);
            let streams = [
                station.stream,
                rig.app.create_stream().unwrap(),
                nearwire_groups::Stream::DEFAULT,
            ];
            let buffers = [(); 3].map(|()| station.device(20 * KIB));
            let parts = buffers.each_ref().map(|it| it.all());
            parts.iter().for_each(|it| it.blank());
            let mut calls = Vec::new();
            for (at, (part, stream)) in parts.iter().zip(streams).enumerate() {
                if rig.rank == 1 {
                    calls.push(station.recv(part.raw(), 0, streams[2 - at]).unwrap());
                    continue;
                }
                match at {
                    0 => rig.app.slow_fill(stream, part.address, part.len as u64, 0),
                    _ => rig.app.fill_on(stream, part.address, part.len as u64, at as u8),
                }
                .unwrap();
                calls.push(station.send(part.raw(), 1, stream).unwrap());
            }
            station.finish();
            assert!(calls.iter().all(|it| it.is_over()));
            (0..).zip(parts).for_each(|(at, part)| part.check_bytes(&vec![at; part.len]));
        }
    });
}
