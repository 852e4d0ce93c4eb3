//! Ranks on separate GPUs, and ranks that share one through MPS. Only the simulator has these.

use nearwire::Rung;
use nearwire::sim::{self, Call, PeerAccess, SimDriver};

use crate::buf::Mem;
use crate::matrix::sweep;
use crate::rig::{Rig, recv, send, simulate};
use crate::routes::{ANNOUNCED, EITHER, PULL, SETTINGS};
use crate::rules::LOW_LIMITS;

/// Each rank's ordinal 0 is another GPU, and each sees the other's as 1.
fn crossed(rank: usize) -> sim::Builder {
    SimDriver::builder().visible(&[[0, 1], [1, 0]][rank])
}

/// Each rank sees only its own GPU, as under most schedulers.
fn hidden(rank: usize) -> sim::Builder {
    SimDriver::builder().visible(&[rank as u8])
}

fn mps(_rank: usize) -> sim::Builder {
    SimDriver::builder().mps()
}

#[test]
fn every_pair_between_gpus_that_the_ranks_number_differently() {
    simulate(2, crossed, |rig| sweep(rig, &LOW_LIMITS, &[1]));
}

#[test]
fn every_route_works_between_gpus_with_no_context_on_the_other() {
    for driver in [hidden, crossed] {
        simulate(2, driver, |rig| {
            let mut endpoint = rig.open(SETTINGS);
            for route in ANNOUNCED {
                assert_eq!(rig.pass(&mut endpoint, route.end(rig).all(), 1).rung(), route.rung);
            }
            assert_eq!(rig.sim().contexts(), [0]);
        });
    }
}

#[test]
fn a_slow_proof_costs_messages_their_rung_only_until_it_ends() {
    simulate(
        2,
        |rank| hidden(rank).peer_access(PeerAccess::Hangs),
        |rig| {
            let (mut endpoint, buf) = (rig.open(&[]), PULL.end(rig));
            assert_eq!(rig.pass(&mut endpoint, buf.all(), 1).rung(), Rung::Staged);
            rig.sim().set_peer_access(PeerAccess::Works);
            let rungs = [2, 3, 4].map(|seed| rig.pass(&mut endpoint, buf.all(), seed).rung());
            assert_eq!(rungs[2], Rung::GpuIpc);
        },
    );
}

#[test]
fn pool_memory_bounces_early_under_mps() {
    simulate(2, mps, |rig| {
        let (mut endpoint, least) = (rig.open(&[]), crate::rules::EARLY_BOUNCE_MIN);
        for (len, rung) in [(least - 1, Rung::Staged), (least, Rung::GpuBounce)] {
            let buffer = rig.alloc(Mem::Pool, len);
            assert_eq!(rig.pass(&mut endpoint, buffer.all(), 1).rung(), rung);
        }
    });
}

#[test]
fn every_pair_under_mps() {
    simulate(2, mps, |rig| sweep(rig, &LOW_LIMITS, &[1]));
}

#[test]
fn one_gpu_is_recognised_under_two_ordinals() {
    let driver = |rank| SimDriver::builder().visible([&[0, 1][..], &[1]][rank]);
    simulate(
        2,
        |rank| driver(rank).peer_access(PeerAccess::Absent),
        |rig| {
            let mut endpoint = rig.open(SETTINGS);
            rig.app.select([1, 0][rig.rank]).unwrap();
            for route in ANNOUNCED {
                assert_eq!(rig.pass(&mut endpoint, route.end(rig).all(), 1).rung(), route.rung);
            }
        },
    );
}

#[test]
fn the_receiver_pulls_between_gpus_and_under_mps() {
    for (driver, opens) in [(crossed as fn(_) -> _, 2), (mps, 1)] {
        simulate(2, driver, |rig| {
            let (mut endpoint, buf) = (rig.open(&[]), EITHER.end(rig));
            for seed in 0..20 {
                assert_eq!(rig.pass(&mut endpoint, buf.all(), seed).rung(), Rung::GpuIpc);
            }
            assert_eq!(rig.sim().calls(Call::OpenLegacy), opens * rig.rank as u64);
        });
    }
}

#[test]
fn one_rank_may_use_several_gpus_and_keeps_its_current_one() {
    simulate(
        2,
        |_| SimDriver::builder().gpus(3),
        |rig| {
            let mut endpoint = rig.open(SETTINGS);
            for (ordinal, route) in (0..).zip(ANNOUNCED.repeat(3)) {
                rig.app.select([ordinal / 12, ordinal % 3][rig.rank]).unwrap();
                let buf = route.end(rig);
                rig.app.select(1).unwrap();
                let context = rig.app.current_context();
                assert_eq!(rig.pass(&mut endpoint, buf.all(), 1).rung(), route.rung, "{route:?}");
                assert_eq!(rig.app.current_context(), context);
            }
        },
    );
}

#[test]
fn the_threads_default_stream_counts_for_a_buffer_on_another_gpu() {
    simulate(
        1,
        |_| SimDriver::builder().gpus(2),
        |rig| {
            let mut endpoint = rig.open(&[]);
            let (buf, host) = (rig.alloc(Mem::Pool, 1000), rig.alloc(Mem::Host, 1000));
            rig.app.select(1).unwrap();
            let part = buf.all();
            for (byte, raw) in [(1, part.raw()), (2, part.after(nearwire_ipc::Stream::DEFAULT))] {
                host.all().blank();
                rig.app.write_plain(part.address, &[byte; 1000]).unwrap();
                let mut request = endpoint.isend(raw, nearwire::to(0));
                endpoint.recv(&mut host.all().raw(), nearwire::from(0)).unwrap();
                endpoint.wait(&mut request).unwrap();
                host.all().check_bytes(&[byte; 1000]);
            }
        },
    );
}

/// Sends every route both ways, and returns the reasons given.
fn everything_is_staged(rig: &Rig, rungs: &str) -> String {
    let mut endpoint = rig.open(&[SETTINGS, &[("rungs", rungs)]].concat());
    for route in ANNOUNCED {
        let buf = route.end(rig);
        assert_eq!(rig.pass(&mut endpoint, buf.all(), 1).rung(), Rung::Staged, "{route:?}");
        let back = [recv, send][rig.rank](&mut endpoint, rig.other(), buf.all(), 2);
        assert_eq!(back.rung(), Rung::Staged, "{route:?}");
    }
    format!("{:?}", endpoint.counters().unwrap().refusals())
}

#[test]
fn gpus_that_cannot_reach_each_other_stage_and_say_why() {
    let cases = [
        (hidden as fn(_) -> _, PeerAccess::Absent, "peer access"),
        (crossed, PeerAccess::Absent, "peer access"),
        (crossed, PeerAccess::Broken, "pattern"),
        (crossed, PeerAccess::Hangs, "has not finished"),
    ];
    for (driver, access, words) in cases {
        simulate(
            2,
            |rank| driver(rank).peer_access(access),
            |rig| {
                let said = everything_is_staged(rig, "all");
                assert!(said.contains(words), "{said}");
                assert!(rig.sim().calls(Call::OpenLegacy) <= 1, "the pair was proved again");
            },
        );
    }
}

#[test]
fn switching_ipc_off_leaves_broken_peer_access_untouched() {
    simulate(
        2,
        |rank| crossed(rank).peer_access(PeerAccess::Hangs),
        |rig| {
            everything_is_staged(rig, "-gpu-ipc");
            let calls = [Call::CanReach, Call::EnablePeer, Call::ExportLegacy, Call::OpenLegacy];
            assert_eq!(calls.map(|call| rig.sim().calls(call)), [0; 4]);
        },
    );
}

#[test]
fn a_copy_between_two_gpus_of_one_process_is_right_whatever_their_peer_access() {
    for access in [PeerAccess::Works, PeerAccess::Absent, PeerAccess::Broken] {
        simulate(
            1,
            |_| SimDriver::builder().gpus(2).peer_access(access),
            |rig| {
                let [out, into] = [0, 1].map(|ordinal| {
                    rig.app.select(ordinal).unwrap();
                    rig.alloc(Mem::Device, 70_001)
                });
                let mut endpoint = rig.open(&[]);
                out.all().fill(1);
                let mut request = endpoint.isend(out.all().raw(), nearwire::to(0).tag(1));
                let rung = recv(&mut endpoint, 0, into.all(), 1).rung();
                assert_eq!(endpoint.wait(&mut request).unwrap().rung(), rung);
                assert!(access != PeerAccess::Works || rung == Rung::Local);
            },
        );
    }
}
