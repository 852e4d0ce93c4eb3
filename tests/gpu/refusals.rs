//! What the driver refuses costs a rung, is remembered, and can be read back.

use nearwire::sim::{Allocator, Call, SimDriver};
use nearwire::{Endpoint, ErrorKind, Rung, Why, from, to};

use crate::buf::Mem;
use crate::rig::{Gpu, KIB, MIB, Rig, simulate};
use crate::routes::{self, ANNOUNCED, Route, SETTINGS, UPLOAD};
use crate::support::Cast;

const NOT_SUPPORTED: u32 = 801;
const OUT_OF_MEMORY: u32 = 2;

#[track_caller]
fn assert_refused(endpoint: &Endpoint, rung: Rung, call: Call, code: u32) {
    let counters = endpoint.counters().unwrap();
    let mut causes = counters.refusals().iter().filter(|it| it.rung() == rung).map(|it| it.cause());
    let found = causes.any(|it| (it.call(), it.code()) == (Some(call.name()), Some(code)));
    assert!(found, "{rung} and {call:?} are not in {:?}", counters.refusals());
}

#[test]
fn a_refused_export_or_open_is_staged_remembered_and_readable() {
    use routes::{POOL_PULL, POOL_PUSH, PULL, PUSH, VMM_PULL, VMM_PUSH};
    let cases = [
        ([PULL, PUSH], &[Call::ExportLegacy][..], &[Call::OpenLegacy][..]),
        ([VMM_PULL, VMM_PUSH], &[Call::ExportPiece], &[Call::OpenPiece, Call::MapPieces]),
        (
            [POOL_PULL, POOL_PUSH],
            &[Call::ExportPool, Call::ExportPointer],
            &[Call::OpenPool, Call::OpenPointer],
        ),
    ];
    Gpu::Simulated.ranks(2, |rig| {
        for (routes, exports, opens) in cases {
            for (exporter, route) in routes.into_iter().enumerate() {
                let exports = exports.iter().map(|call| (*call, exporter));
                for (call, victim) in exports.chain(opens.iter().map(|it| (*it, exporter ^ 1))) {
                    refuse(rig, Route { len: 5000, ..route }, call, victim);
                }
            }
        }
    });
}

fn refuse(rank: &Rig, route: Route, call: Call, victim: usize) {
    let rig = Rig::simulated(rank, SimDriver::builder());
    let (mut endpoint, buf) = (rig.open(&[]), route.end(&rig));
    if rig.rank == victim {
        rig.sim().fail_always(call, NOT_SUPPORTED);
    }
    let mut asked = Vec::new();
    for seed in 0..3 {
        let status = rig.pass(&mut endpoint, buf.all(), seed);
        assert_eq!(status.rung(), Rung::Staged, "{call:?}");
        let passed: Vec<_> = status.passed_over().collect();
        assert!(passed.contains(&(Rung::GpuIpc, Why::Refused)), "{call:?}, {route:?}: {passed:?}");
        asked.push(rig.sim().failed_calls().len());
    }
    assert_eq!(asked, [asked[0]; 3], "{call:?} was asked again");
    if rig.rank == victim {
        assert_refused(&endpoint, Rung::GpuIpc, call, NOT_SUPPORTED);
    }
}

#[test]
fn the_other_side_copies_when_one_cannot_open_a_handle() {
    Gpu::Simulated.ranks(2, |rig| {
        for victim in [0, 1] {
            let (mut endpoint, buf) = (rig.open(&[]), rig.alloc(Mem::Device, 5000));
            rig.sim().clear_faults();
            if rig.rank == victim {
                rig.sim().fail_always(Call::OpenLegacy, NOT_SUPPORTED);
            }
            for seed in 0..10 {
                assert_eq!(rig.pass(&mut endpoint, buf.all(), seed).rung(), Rung::GpuIpc);
            }
        }
    });
}

#[test]
fn a_pair_that_cannot_open_handles_stops_trying() {
    for driver in [SimDriver::builder(), SimDriver::builder().rocm()] {
        simulate(
            2,
            |_| driver,
            |rig| {
                let mut endpoint = rig.open(SETTINGS);
                rig.sim().fail_always(Call::OpenLegacy, NOT_SUPPORTED);
                for seed in 0..8 {
                    let buf = rig.alloc(Mem::Device, 300 * KIB);
                    assert_eq!(rig.pass(&mut endpoint, buf.all(), seed).rung(), Rung::Staged);
                }
                // Once for a caller's buffer, and once for the bounce buffer.
                assert!((1..=2).contains(&rig.sim().calls(Call::OpenLegacy)));
                assert!(endpoint.counters().unwrap().refused() > 0);
            },
        );
    }
}

#[test]
fn a_descriptor_that_the_exporter_cannot_make_is_answered() {
    Gpu::Simulated.ranks(2, |rig| {
        let buf = rig.ends(Mem::Vmm, Mem::Pool, 5000);
        let mut endpoint = rig.open(&[("gpu_cache", "off")]);
        assert_eq!(rig.pass(&mut endpoint, buf.all(), 1).rung(), Rung::GpuIpc);
        rig.sim().fail_always(Call::ExportPiece, 304);
        rig.meet();
        assert_eq!(rig.pass(&mut endpoint, buf.all(), 2).rung(), Rung::Staged);
        let said = format!("{:?}", endpoint.counters().unwrap().refusals());
        assert!(rig.rank == 0 || said.contains(Call::ExportPiece.name()), "{said}");
    });
}

#[test]
fn staging_goes_on_unpinned_when_pinning_is_refused() {
    Gpu::Simulated.ranks(2, |rig| {
        let mut endpoint = rig.open(SETTINGS);
        rig.sim().fail_always(Call::Pin, 304);
        let mut round = |seed| {
            for route in ANNOUNCED.into_iter().chain([UPLOAD]) {
                assert_eq!(rig.pass(&mut endpoint, route.end(rig).all(), seed).rung(), route.rung);
            }
            rig.sim().calls(Call::Pin)
        };
        assert_eq!(round(1), round(2), "pinning was tried again");
        assert_eq!(rig.sim().live().pins, 0);
        assert_refused(&endpoint, Rung::Staged, Call::Pin, 304);
    });
}

#[test]
fn a_full_device_costs_the_bounce_rung_until_there_is_room() {
    simulate(
        2,
        |_| SimDriver::builder().memory(512 * MIB as u64),
        |rig| {
            let (mut endpoint, buf) = (rig.open(SETTINGS), routes::BOUNCE.end(rig));
            let hog = rig.app.alloc(Allocator::Pool, rig.app.free_memory().unwrap()).unwrap();
            assert_eq!(rig.pass(&mut endpoint, buf.all(), 1).rung(), Rung::Staged);
            if rig.rank == 1 {
                assert_refused(&endpoint, Rung::GpuBounce, Call::Alloc, OUT_OF_MEMORY);
            }
            rig.app.free(hog).unwrap();
            rig.meet();
            assert_eq!(rig.pass(&mut endpoint, buf.all(), 2).rung(), Rung::GpuBounce);
        },
    );
}

#[test]
fn a_failure_of_the_last_rung_reaches_both_sides() {
    Gpu::Simulated.ranks(2, |rig| {
        let mut endpoint = rig.open(SETTINGS);
        for (route, victim) in [(routes::TO_HOST, 0), (routes::FROM_HOST, 1), (routes::BOUNCE, 1)] {
            let buf = route.end(rig);
            if rig.rank == victim {
                let copies = [Call::Copy, Call::CopyList, Call::CopyRows, Call::Launch];
                copies.into_iter().for_each(|call| rig.sim().fail_always(call, 999));
            }
            let result = match rig.rank {
                0 => endpoint.send(&buf.all().raw(), to(1)),
                _ => endpoint.recv(&mut buf.all().raw(), from(0)),
            };
            let error = result.unwrap_err();
            let cause = (error.kind(), error.call(), error.code());
            assert_eq!(cause, (ErrorKind::Driver, Some(Call::Copy.name()), Some(999)), "{error}");
            rig.sim().clear_faults();
            assert_eq!(rig.pass(&mut endpoint, buf.all(), 1).rung(), route.rung);
        }
    });
}

fn the_closing_line_has_the_rungs_and_the_refusals(gpu: Gpu) {
    let logs = gpu.cast(Cast::new(2).env("NEARWIRE_STATS", "1"), |rank| {
        let rig = gpu.rig(rank);
        let mut endpoint = rig.open(&[]);
        for mem in [Mem::Device, Mem::Pool] {
            rig.pass(&mut endpoint, rig.alloc(mem, 5000).all(), 1);
        }
    });
    let Some(logs) = logs else { return };
    assert!(logs[0].starts_with("nearwire: rank 0 sent 2 messages gpu-ipc=1 staged=1"), "{logs:?}");
    assert!(logs.iter().all(|log| log.contains("pool") && log.lines().count() == 1), "{logs:?}");
}

on_both_drivers!(the_closing_line_has_the_rungs_and_the_refusals);
