//! Calls that are captured, and replayed.

use std::time::Duration;

use nearwire::ErrorKind;
use nearwire_groups::ChannelRung;
use nearwire_testbed::app::Graph;

use crate::buf::Part;
use crate::rig::{Gpu, KIB, PATIENCE, eventually};
use crate::station::{Station, each_way};
use crate::support::pattern;

on_both_drivers!(
    replays_between_plain_calls,
    calls_on_the_branches_of_a_capture_keep_their_order,
    rings_outlive_their_graphs,
    replays_that_overlap_fail_the_channel,
    a_blocking_channel_leaves_a_capture_unharmed,
);

fn capture(station: &Station, work: impl FnOnce()) -> Graph {
    station.rig.app.begin_capture(station.stream).unwrap();
    work();
    station.rig.app.finish_graph(station.stream).unwrap()
}

/// Adds one to each byte, and passes them up the ring twice. A stale or lost message shows for good.
fn step(station: &Station, [bytes, spare]: [Part; 2]) {
    station.rig.app.add_on(station.stream, bytes.address, bytes.len as u64, 1).unwrap();
    station.shift(bytes, spare, station.stream);
    station.shift(spare, bytes, station.stream);
}

fn replays_between_plain_calls(gpu: Gpu) {
    let replays = if gpu == Gpu::Cuda { 10_000 } else { 300 };
    for (size, rung) in [(2, ChannelRung::DeviceSlots), (3, ChannelRung::HostSlots)] {
        let replays = if size == 2 { replays } else { replays / 10 };
        each_way(gpu, size, |rig| {
            let station = Station::on(rig, rung);
            let buffers = [(); 2].map(|()| station.device(40 * KIB + 3));
            let parts @ [bytes, _] = buffers.each_ref().map(|it| it.all());
            bytes.blank();
            bytes.fill(rig.rank as u64);
            let (graph, mut steps) = (capture(&station, || step(&station, parts)), 0);
            for replay in 0..replays {
                rig.app.replay(&graph, station.stream).unwrap();
                steps += 1;
                if replay % 7 == rig.rank {
                    step(&station, parts);
                    steps += 1;
                }
                if replay % 100 == 0 {
                    station.finish();
                }
            }
            let all = replays + replays.div_ceil(7) + 1;
            (steps..all).for_each(|_| step(&station, parts));
            station.finish();
            let origin = (rig.rank + (size - 1) * 2 * all) % size;
            let wanted =
                pattern(origin as u64, bytes.len).into_iter().map(|it| it.wrapping_add(all as u8));
            bytes.check_bytes(&wanted.collect::<Vec<_>>());
        });
    }
}

fn calls_on_the_branches_of_a_capture_keep_their_order(gpu: Gpu) {
    each_way(gpu, 2, |rig| {
        let (station, branch) = (Station::new(rig), rig.app.create_stream().unwrap());
        let buffers = [(); 4].map(|()| station.device(100 * KIB));
        let [first, second, third, fourth] = buffers.each_ref().map(|it| it.all());
        let graph = capture(&station, || {
            rig.app.follow(branch, station.stream).unwrap();
            station.shift(first, third, station.stream);
            station.shift(second, fourth, branch);
            rig.app.follow(station.stream, branch).unwrap();
        });
        for seed in (0..200).step_by(4) {
            first.fill(seed + rig.rank as u64);
            second.fill(seed + 2 + rig.rank as u64);
            third.blank();
            fourth.blank();
            rig.app.replay(&graph, station.stream).unwrap();
            station.finish();
            third.check(seed + rig.other() as u64);
            fourth.check(seed + 2 + rig.other() as u64);
        }
    });
}

fn rings_outlive_their_graphs(gpu: Gpu) {
    each_way(gpu, 2, |rig| {
        let station = Station::new(rig);
        let (buffer, mut call) = (station.device(KIB), None);
        let graph = capture(&station, || {
            call = station.recv(buffer.all().raw(), rig.other(), station.stream).ok()
        });
        let call = call.unwrap();
        station.close().unwrap();
        rig.meet();
        // Nobody sends, and yet no replay stays blocked.
        (0..20).for_each(|_| rig.app.replay(&graph, station.stream).unwrap());
        rig.app.synchronize(station.stream).unwrap();
        assert!(call.is_captured() && !call.is_over());
        assert_eq!(rig.imports(), 1);
        rig.app.destroy_graph(graph).unwrap();
        eventually("the rings are freed", || call.is_over() && rig.imports() == 0);
        rig.meet();
    });
}

fn replays_that_overlap_fail_the_channel(gpu: Gpu) {
    each_way(gpu, 2, |rig| {
        let (station, second) = (Station::new(rig), rig.app.create_stream().unwrap());
        let buffer = station.device(KIB);
        let recv = || drop(station.recv(buffer.all().raw(), rig.other(), station.stream).unwrap());
        let graphs = [(); 2].map(|()| capture(&station, recv));
        rig.meet();
        if rig.rank == 0 {
            rig.app.replay(&graphs[0], station.stream).unwrap();
            rig.app.replay(&graphs[1], second).unwrap();
            assert!(station.synchronize(second, Some(PATIENCE)).is_err());
        }
        eventually("it fails", || station.check().is_err());
        station.expect_failure(ErrorKind::InvalidInput, "two calls of rank 0 ran at once");
        rig.app.synchronize(second).unwrap();
    });
}

fn a_blocking_channel_leaves_a_capture_unharmed(gpu: Gpu) {
    gpu.ranks(1, |rig| {
        let station = Station::on(rig, ChannelRung::Blocking);
        let buffer = station.device(KIB);
        capture(&station, || {
            let why = station.synchronize(station.stream, Some(Duration::ZERO)).unwrap_err();
            assert!(why.reason().contains("during a capture") && station.check().is_ok(), "{why}");
            let why = station.send(buffer.all().raw(), 0, station.stream).unwrap_err();
            assert!(why.reason().contains("a blocking channel cannot be"), "{why}");
        });
    });
}
