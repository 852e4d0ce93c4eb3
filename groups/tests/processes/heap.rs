//! Long collectives in the shared heap, whose bytes are read where they lie.

use std::thread;
use std::time::Duration;

use nearwire::ErrorKind::{Cancelled, InvalidInput, PeerLost};
use nearwire::sim::SimDriver;
use nearwire_groups::{Collective, Groups, Pattern};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};

use crate::buf::Mem;
use crate::cases::{Case, Runner, Way};
use crate::collectives::{every_reduction, random_calls};
use crate::rig::{KIB, MIB, PATIENCE, Rig, eventually, simulate};
use crate::team::{Team, expect, sum};

const LEAST: usize = 512 * KIB;

fn with_ranks(size: usize, body: impl FnOnce(&Rig)) {
    simulate(size, |_| SimDriver::builder(), body);
}

/// How many other processes' heaps this one has mapped. Each has one segment here.
fn mapped() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let heaps = maps.lines().filter(|it| it.contains("nearwire-heap"));
    let files = heaps.map(|it| it.split_whitespace().nth(4));
    files.collect::<std::collections::HashSet<_>>().len() - 1
}

#[test]
fn every_pattern_is_read_in_place_from_a_length_on() {
    with_ranks(2, |rig| {
        for (seed, &pattern) in (0..).zip(Pattern::ALL).filter(|it| *it.1 != Pattern::Barrier) {
            let mut runner = Runner::new(rig, Way::Blocking, &[Mem::Heap]);
            runner.check(&Case::new(pattern, seed, LEAST - 4));
            assert_eq!(mapped(), 0, "{pattern}");
            runner.check(&Case::new(pattern, seed, LEAST));
            assert!(rig.gather(&mapped().to_string()).contains(&"1".into()), "{pattern}");
        }
    });
}

#[test]
fn random_calls_and_reductions() {
    for size in [2, 3, 5] {
        with_ranks(size, |rig| {
            let way = if size == 3 { Way::Request } else { Way::Blocking };
            let mut runner = Runner::new(rig, way, &[Mem::Heap]);
            random_calls(
                &mut runner,
                if size < 5 { 66 } else { 22 },
                &[LEAST + 8, 2 * MIB / size + LEAST],
            );
            if size == 2 {
                every_reduction(&mut runner, &[LEAST + 3]);
            }
            assert_eq!(mapped(), size - 1);
            if size == 3 {
                runner.use_kinds(if rig.rank == 1 {
                    &[Mem::Host, Mem::Device]
                } else {
                    &[Mem::Heap]
                });
                random_calls(&mut runner, 22, &[LEAST + 8]);
            }
        });
    }
}

#[test]
fn seventeen_ranks_sum_and_hear_of_a_length_that_differs() {
    with_ranks(17, |rig| {
        let (mut team, buffer) = (Team::new(rig.open(&[])), rig.alloc(Mem::Heap, LEAST + 1));
        for len in [LEAST, 8] {
            let own = if rig.rank == 9 { buffer.part(0, len) } else { buffer.all() };
            expect(team.run(sum(own)), InvalidInput, &["rank 9", "which expects"]);
            team.check_sum(buffer.all());
        }
        assert_eq!(mapped(), 16);
    });
}

#[test]
fn a_rank_that_cannot_map_a_heap_or_may_not_costs_only_time() {
    with_ranks(3, |rig| {
        let buffer = rig.alloc(Mem::Heap, MIB);
        let rungs = if rig.rank == 1 { "inline,staged" } else { "inline,shared-heap,staged" };
        Team::new(rig.open(&[("NEARWIRE_RUNGS", rungs)])).check_sum(buffer.all());
        assert_eq!(mapped(), 0);

        let (mut team, before) = (Team::new(rig.open(&[])), getrlimit(Resource::Nofile));
        if rig.rank == 1 {
            setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..before }).unwrap();
        }
        team.check_sum(buffer.all());
        setrlimit(Resource::Nofile, before).unwrap();
        assert!(rig.rank != 1 || mapped() == 0);
        team.check_sum(buffer.all());
        assert_eq!(mapped(), 2);
    });
}

/// Watches the first byte of a broadcast's target.
#[allow(unsafe_code, reason = "reads a buffer that is being written")]
fn await_first_piece(first: usize) {
    // SAFETY: the caller keeps the buffer, and either value will do.
    while unsafe { (first as *const u8).read_volatile() } == 0 {
        thread::yield_now();
    }
}

/// Its buffer fills a segment to the last byte.
#[test]
fn a_reader_that_disconnects_reads_no_further() {
    with_ranks(2, |rig| {
        let mut team = Team::new(rig.open(&[]));
        let mut bytes = team.endpoint.alloc::<u8>(256 * MIB).unwrap();
        bytes.fill(1 - rig.rank as u8);
        let first = bytes.as_ptr() as usize;
        let call = team.group.start(bytes, None, |it| Collective::broadcast(it, 0)).unwrap();
        if rig.rank == 1 {
            await_first_piece(first);
            team.endpoint.disconnect(0).unwrap();
        }
        let outcome = call.wait(team.endpoint.within(PATIENCE));
        let mut bytes = call.take_buffers().unwrap();
        if rig.rank == 0 {
            return bytes.fill(2);
        }
        assert!(mapped() == 1 && !bytes.contains(&2));
        // On a busy machine it may have read all by then.
        match outcome {
            Ok(()) => assert!(!bytes.contains(&0)),
            failed => _ = expect(failed, PeerLost, &["rank 0"]),
        }
    });
}

/// The reader is stopped in the middle of a piece, and the root uses its buffer again at once.
#[test]
fn a_call_that_fails_waits_for_its_readers() {
    with_ranks(2, |rig| {
        let mut team = Team::new(rig.open(&[]));
        let mut bytes = team.endpoint.alloc::<u8>(48 * MIB).unwrap();
        bytes.fill(1 - rig.rank as u8);
        let (group, first) = (team.group.clone(), bytes.as_ptr() as usize);
        rig.meet();
        let outcome = thread::scope(|threads| {
            if rig.rank == 1 {
                threads.spawn(|| {
                    await_first_piece(first);
                    rig.signal(1, Signal::STOP);
                });
            } else {
                threads.spawn(|| {
                    let stat = format!("/proc/{}/stat", rig.pid_of(1).as_raw_nonzero());
                    eventually("it stopped", || {
                        std::fs::read_to_string(&stat).unwrap().contains(") T ")
                    });
                    group.abort();
                    thread::sleep(Duration::from_millis(200));
                    rig.signal(1, Signal::CONT);
                });
            }
            let outcome = team
                .group
                .run(team.endpoint.within(PATIENCE), Collective::broadcast(&mut bytes, 0));
            if rig.rank == 0 {
                bytes.fill(2);
            }
            outcome
        });
        // On a busy machine the stop may come after the last piece.
        match outcome {
            Ok(()) => assert!(rig.rank == 0 || bytes.iter().all(|it| *it == 1)),
            failed => _ = expect(failed, Cancelled, &["aborted"]),
        }
        assert!(rig.rank == 0 || !bytes.contains(&2));
    });
}
