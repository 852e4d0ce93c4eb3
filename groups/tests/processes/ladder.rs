//! Which rung a channel takes, why, and what it costs.

use std::thread;

use nearwire::sim::{Call, PeerAccess, SimDriver};
use nearwire::{ErrorKind, from, to};
use nearwire_groups::ChannelRung::{self, Blocking, DeviceSlots, HostSlots};
use nearwire_groups::{ChannelOptions, Groups};
use nearwire_testbed::sim::Live;

use crate::buf::Mem;
use crate::rig::{Gpu, KIB, MIB, PATIENCE, Rig, eventually, simulate};
use crate::station::{Station, each_way};

on_both_drivers!(
    rings_take_64_mib_at_most_and_go_when_it_closes,
    two_channels_and_plain_messages_side_by_side,
    ranks_of_one_process_take_host_slots,
);

fn check_shift(station: &Station, seed: u64) {
    let buffers = [(); 2].map(|()| station.device(300 * KIB));
    let [source, target] = buffers.each_ref().map(|it| it.all());
    source.fill(seed + station.rank() as u64);
    target.blank();
    station.shift(source, target, station.stream);
    station.finish();
    target.check(seed + station.neighbours()[1] as u64);
}

#[track_caller]
fn expect_rung(rig: &Rig, rung: ChannelRung, words: &str) {
    let station = Station::with(rig, &ChannelOptions::new());
    let passed = station.passed_over();
    assert_eq!((station.rung(), passed.len()), (rung, rung as usize), "{passed:?}");
    assert!(passed.iter().all(|(_, why)| why.contains(words)), "{passed:?}");
    check_shift(&station, 1);
}

#[test]
fn one_ranks_failing_call_moves_all_down() {
    let cases = [
        (Call::Alloc, 2, HostSlots),
        (Call::ExportLegacy, 801, HostSlots),
        (Call::OpenLegacy, 205, HostSlots),
        (Call::LoadKernel, 222, Blocking),
        (Call::WaitWord, 801, Blocking),
        (Call::Pin, 1, Blocking),
    ];
    simulate(
        3,
        |_| SimDriver::builder(),
        |rig| {
            for (call, code, rung) in cases {
                if rig.rank == 1 {
                    rig.sim().fail_always(call, code);
                }
                expect_rung(rig, rung, call.name());
                rig.sim().clear_faults();
                rig.meet();
                eventually("nothing is left", || rig.sim().live() == Live::default());
            }
        },
    );
}

#[test]
fn any_failing_call_of_the_opening_leaks_nothing() {
    simulate(
        2,
        |_| SimDriver::builder(),
        |rig| {
            let (stream, mut endpoint) = (rig.app.create_stream().unwrap(), rig.open(&[]));
            let group = endpoint.group().unwrap();
            // The first opening also loads what the endpoint keeps.
            drop(group.channel(&mut endpoint).unwrap());
            let before = rig.sim().live();
            for nth in 0..60 {
                if rig.rank == 0 {
                    rig.sim().fail_nth(nth, 1);
                }
                let opened = group.channel(endpoint.within(PATIENCE));
                rig.sim().clear_faults();
                assert_eq!(
                    rig.gather(&opened.is_ok().to_string()),
                    vec![opened.is_ok().to_string(); 2]
                );
                if let Ok(channel) = opened {
                    let station = Station { channel, group: group.clone(), endpoint, stream, rig };
                    check_shift(&station, nth);
                    endpoint = station.endpoint;
                }
                eventually("nothing is left", || rig.sim().live() == before);
            }
        },
    );
}

#[test]
fn hip_blocks() {
    simulate(2, |_| SimDriver::builder().rocm(), |rig| expect_rung(rig, Blocking, "no kernels"));
}

#[test]
fn ranks_with_a_gpu_each_spin_and_prove_their_reach() {
    for (access, rung) in [(PeerAccess::Works, DeviceSlots), (PeerAccess::Broken, HostSlots)] {
        let driver = |rank| SimDriver::builder().visible(&[rank as u8]).peer_access(access);
        simulate(3, driver, |rig| {
            expect_rung(rig, rung, "test pattern was lost");
            assert!(!Station::with(rig, &ChannelOptions::new()).takes_turns());
        });
    }
}

#[test]
fn a_buffer_on_another_gpu_is_refused() {
    simulate(
        1,
        |_| SimDriver::builder().gpus(2),
        |rig| {
            let station = Station::new(rig);
            rig.app.select(1).unwrap();
            let why = station.send(station.device(8).all().raw(), 0, station.stream).unwrap_err();
            assert!(
                why.kind() == ErrorKind::BadBuffer && why.reason().contains("on GPU 1"),
                "{why}"
            );
        },
    );
}

#[test]
fn what_one_rank_lacks_is_named_on_all() {
    let driver =
        |rank| if rank == 1 { SimDriver::builder().uninitialised() } else { SimDriver::builder() };
    simulate(2, driver, |rig| {
        let mut endpoint = rig.open(&[]);
        let group = endpoint.group().unwrap();
        let mut expect = |options: ChannelOptions, kind, words| {
            let options = if rig.rank == 1 { options } else { ChannelOptions::new().gpu(0) };
            let why = group.channel_with(&mut endpoint, &options).unwrap_err();
            assert!(why.kind() == kind && why.reason().contains(words), "{why:?}");
        };
        expect(ChannelOptions::new(), ErrorKind::InvalidInput, "no GPU context");
        assert!(rig.rank == 0 || rig.sim().contexts().is_empty());
        rig.app.select(0).unwrap();
        expect(ChannelOptions::new().gpu(4), ErrorKind::Driver, "there is no GPU 4");
        expect(ChannelOptions::new().peers(&[2]), ErrorKind::InvalidInput, "no rank 2");
        expect(ChannelOptions::new().memory(KIB), ErrorKind::Limit, "for its rings, which need");
        group.channel(&mut endpoint).unwrap();
    });
}

#[test]
fn a_rank_that_never_comes_breaks_the_group() {
    simulate(
        2,
        |_| SimDriver::builder(),
        |rig| {
            rig.app.select(0).unwrap();
            let mut endpoint = rig.open(&[]);
            let group = endpoint.group().unwrap();
            if rig.rank == 0 {
                let why = group.channel(endpoint.within(PATIENCE / 1000)).unwrap_err();
                assert!(why.kind() == ErrorKind::TimedOut && why.reason().contains("[1]"), "{why}");
            }
            rig.meet();
            let why = group.channel(&mut endpoint).unwrap_err();
            assert!(why.reason().contains("timeout ran out"), "{why}");
            rig.meet();
            endpoint.group().unwrap().channel(&mut endpoint).unwrap();
        },
    );
}

fn rings_take_64_mib_at_most_and_go_when_it_closes(gpu: Gpu) {
    for size in [2, if gpu == Gpu::Cuda { 16 } else { 40 }] {
        gpu.ranks_alone(size, |rig| {
            let free = || {
                rig.meet();
                let free = rig.app.free_memory().unwrap();
                rig.meet();
                free
            };
            let Station { channel, group, mut endpoint, stream, .. } = Station::new(rig);
            drop(channel);
            let before = free();
            let channel = group.channel(&mut endpoint).unwrap();
            // A real card counts all ranks.
            let taken = (before - free()) as usize / if gpu == Gpu::Cuda { size } else { 1 };
            assert!((32 * MIB..=64 * MIB).contains(&taken), "{taken}");
            let station = Station { channel, group, endpoint, stream, rig };
            check_shift(&station, 0);
            station.close().unwrap();
            assert!(before.saturating_sub(free()) < 2 * (size * MIB) as u64);
        });
    }
}

fn two_channels_and_plain_messages_side_by_side(gpu: Gpu) {
    each_way(gpu, 2, |rig| {
        let mut first = Station::new(rig);
        let second = Station::new(rig);
        for seed in 0..10 {
            let buffer = rig.alloc(Mem::Device, MIB);
            buffer.all().blank();
            let (mut raw, endpoint) = (buffer.all().raw(), &mut first.endpoint);
            if rig.rank == 0 {
                buffer.all().fill(seed);
                endpoint.send(&raw, to(1)).unwrap();
            } else {
                endpoint.recv(&mut raw, from(0)).unwrap();
            }
            buffer.all().check(seed);
            check_shift(if seed % 2 == 0 { &first } else { &second }, seed);
        }
        // Only a wait closes what the plain messages have opened.
        eventually("the leases end", || {
            first.finish();
            rig.imports() == 2
        });
    });
}

fn ranks_of_one_process_take_host_slots(gpu: Gpu) {
    gpu.ranks(1, |rig| {
        let name = &rig.job;
        let buffers = [(); 2].map(|()| rig.alloc(Mem::Device, MIB));
        buffers[0].all().fill(3);
        buffers[1].all().blank();
        thread::scope(|threads| {
            for (rank, buffer) in buffers.iter().enumerate() {
                let (builder, stream) =
                    (rig.solo(&[]).job(name, rank, 2), rig.app.create_stream().unwrap());
                let raw = buffer.all().raw();
                threads.spawn(move || {
                    let mut endpoint = builder.open().unwrap();
                    let (group, options) =
                        (endpoint.group().unwrap(), ChannelOptions::new().gpu(0));
                    let channel = group.channel_with(&mut endpoint, &options).unwrap();
                    assert_eq!(channel.rung(), HostSlots);
                    assert!(channel.passed_over()[0].1.contains("in the same process"));
                    if rank == 0 {
                        channel.send(raw, 1, stream)
                    } else {
                        channel.recv(raw, 0, stream)
                    }
                    .unwrap();
                    channel.synchronize(stream, Some(PATIENCE)).unwrap();
                    endpoint.barrier().unwrap();
                });
            }
        });
        buffers[1].all().check(3);
    });
}
