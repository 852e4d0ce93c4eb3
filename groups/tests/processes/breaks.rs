//! What breaks a group breaks it for all, and hangs nobody.

use std::thread;
use std::time::{Duration, Instant};

use nearwire::Endpoint;
use nearwire::ErrorKind::{self, Cancelled, PeerLost, TimedOut, Withdrawn};
use nearwire::sim::SimDriver;
use nearwire_groups::{Collective, Groups, Op, Patience, Pattern};

use crate::buf::Mem;
use crate::deaths::now;
use crate::rig::{Gpu, KIB, PATIENCE, Rig};
use crate::station::each_way;
use crate::support::{Cast, block_on, ranks};
use crate::team::{Team, expect, sum};
use crate::views::Dice;

on_both_drivers!(
    a_timeout_names_the_late,
    a_rank_whose_stream_is_late_hears_of_a_timeout,
    a_rank_that_gives_up_as_the_last_arrives,
    a_rank_that_is_killed_fails_every_survivor,
);

const BRIEF: Duration = Duration::from_millis(50);

fn a_timeout_names_the_late(gpu: Gpu) {
    each_way(gpu, 3, |rig| {
        for mem in [Mem::Host, Mem::Device] {
            let (mut team, buffer) = (Team::new(rig.open(&[])), rig.alloc(mem, 200 * KIB));
            (0..2).for_each(|_| team.check_sum(buffer.all()));
            buffer.all().fill(1);
            rig.meet();
            if rig.rank == 2 {
                rig.meet();
            }
            let limit = if rig.rank == 0 { BRIEF } else { PATIENCE };
            let outcome = team.group.run(team.endpoint.within(limit), sum(buffer.all()));
            expect(outcome, TimedOut, &["on rank 0", "waited for the ranks [", "2]"]);
            // No peer and no kernel that is left over may touch it now.
            buffer.all().fill(2);
            if rig.rank != 2 {
                rig.meet();
            }
            expect(team.run(Collective::barrier()), TimedOut, &["the group is broken"]);
            rig.meet();
            buffer.all().check(2);
            team.group = team.endpoint.within(PATIENCE).group().unwrap();
            team.check_sum(buffer.all());
        }
    });
}

fn a_rank_whose_stream_is_late_hears_of_a_timeout(gpu: Gpu) {
    each_way(gpu, 2, |rig| {
        let (mut team, buffer) = (Team::new(rig.open(&[])), rig.alloc(Mem::Device, 200 * KIB));
        let stream = rig.app.create_stream().unwrap();
        team.check_sum(buffer.all());
        rig.meet();
        if rig.rank == 1 {
            rig.app.keep_busy(stream, 4 * BRIEF).unwrap();
        }
        let call = Collective::raw(Pattern::Broadcast, None, buffer.all().after(stream));
        let (started, limit) = (Instant::now(), [BRIEF, PATIENCE / 3][rig.rank]);
        let outcome = team.group.run(team.endpoint.within(limit), call);
        assert!(started.elapsed() < PATIENCE / 3);
        // On a busy machine rank 0 may be as late.
        outcome.err().inspect(|why| assert_eq!(why.kind(), TimedOut));
        rig.meet();
    });
}

/// The other has seen its stamp, and must not wait for it on the GPU.
fn a_rank_that_gives_up_as_the_last_arrives(gpu: Gpu) {
    each_way(gpu, 2, |rig| {
        let (mut team, buffer) = (Team::new(rig.open(&[])), rig.alloc(Mem::Device, 200 * KIB));
        team.check_sum(buffer.all());
        let mut go_on = || {
            rig.post("waiting", b"");
            thread::sleep(2 * BRIEF);
            false
        };
        let patience = if rig.rank == 0 {
            Patience::new(None).asking(&mut go_on)
        } else {
            rig.take("waiting");
            Patience::new(Some(PATIENCE / 3))
        };
        let call = Collective::raw(Pattern::Allgather, None, buffer.all().raw());
        let started = Instant::now();
        let outcome = team.group.run(team.endpoint.with_patience(patience), call);
        assert!(started.elapsed() < PATIENCE / 3);
        expect(outcome, Cancelled, &["on rank 0: it was interrupted"]);
        rig.meet();
    });
}

/// Rank 0 does `harm`, and stays alive, while the others wait for it.
fn harmed(kind: ErrorKind, words: &str, harm: impl FnOnce(Team) -> Option<Team>) {
    ranks(3, |rank| {
        let mut team = Team::new(rank.join());
        team.run(Collective::barrier()).unwrap();
        if rank.rank == 0 {
            thread::sleep(BRIEF);
            let _kept = harm(team);
            rank.take("told-1");
        } else if rank.rank == 1 {
            expect(team.run(Collective::barrier()), kind, &["rank 0", words]);
            rank.post("told-1", b"");
        } else {
            rank.take("told-1");
            expect(team.run(Collective::barrier()), kind, &["the group is broken", words]);
        }
    });
}

#[test]
fn a_dropped_group() {
    harmed(PeerLost, "dropped the group", |Team { mut endpoint, .. }| {
        Some(Team { group: endpoint.group_of(&[0]).unwrap(), endpoint })
    });
}

#[test]
fn a_closed_endpoint() {
    harmed(PeerLost, "closed its endpoint", |Team { group, endpoint }| {
        endpoint.close().unwrap();
        let mut team = Team { group, endpoint: Endpoint::open().unwrap() };
        expect(team.run(Collective::barrier()), Withdrawn, &["has been closed"]);
        Some(team)
    });
}

#[test]
fn an_endpoint_that_ends_with_a_request_pending() {
    harmed(PeerLost, "closed its endpoint", |Team { group, endpoint }| {
        let pending = group.start((), None, |()| Collective::barrier()).unwrap();
        endpoint.abort();
        block_on(pending).0.unwrap_err();
        None
    });
}

#[test]
fn an_abort() {
    harmed(Cancelled, "the group was aborted", |team| {
        team.group.abort();
        Some(team)
    });
}

#[test]
fn a_cancelled_request() {
    harmed(Cancelled, "a collective was cancelled", |mut team| {
        let start = || team.group.start(vec![1_u8], None, |_| Collective::barrier());
        let [first, second] = [(); 2].map(|()| start().unwrap());
        expect(first.wait(team.endpoint.within(Duration::ZERO)), TimedOut, &["still pending"]);
        first.cancel();
        for pending in [first, second] {
            expect(pending.wait(team.endpoint.within(PATIENCE)), Cancelled, &["was cancelled"]);
            assert_eq!(pending.take_buffers(), Some(vec![1]));
        }
        expect(start(), Cancelled, &["the group is broken"]);
        Some(team)
    });
}

#[test]
fn a_request_that_times_out() {
    harmed(TimedOut, "waited for the ranks", |mut team| {
        let pending = team.group.start((), Some(BRIEF), |()| Collective::barrier()).unwrap();
        expect(pending.wait(team.endpoint.within(PATIENCE)), TimedOut, &["2]"]);
        Some(team)
    });
}

/// `KILLS` says how many, and `KILL_SEED` where their seeds start. Each cast prints how many
/// microseconds after the kill a survivor's call failed.
fn a_rank_that_is_killed_fails_every_survivor(gpu: Gpu) {
    let number = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let first = number("KILL_SEED", 0);
    for seed in first..first + number("KILLS", if gpu == Gpu::Cuda { 4 } else { 18 }) {
        let mut dice = Dice::new(seed);
        let (victim, delay) = (dice.below(3), dice.below(20_000) as u64);
        let (mem, is_request) =
            ([Mem::Device, Mem::Host, Mem::Heap][seed as usize / 2 % 3], seed % 2 == 1);
        let len = if mem == Mem::Heap {
            600 * KIB
        } else {
            dice.pick(&[8, 140 * KIB, 140 * KIB, 600 * KIB])
        };
        let logs = gpu.cast(Cast::new(3).mortal(victim), |rank| {
            let rig = &match gpu {
                Gpu::Simulated if seed % 4 == 0 => Rig::simulated(rank, SimDriver::builder().mps()),
                _ => gpu.rig(rank),
            };
            let (mut team, buffer) = (Team::new(rig.open(&[])), rig.alloc(mem, len));
            let part = buffer.all();
            // Otherwise it may die while the group opens its channel.
            if dice.below(4) > 0 {
                team.check_sum(part);
            }
            part.blank();
            rig.meet();
            let why = thread::scope(|threads| {
                if rank.rank == victim {
                    threads.spawn(|| {
                        thread::sleep(Duration::from_micros(delay));
                        rank.post("killed", now().to_string().as_bytes());
                        rank.die();
                    });
                }
                let mut step = |round: u8| {
                    part.write(&vec![round.wrapping_add(rank.rank as u8); len]);
                    if is_request {
                        team.group.start((), None, |()| sum(part))?.wait(&mut team.endpoint)?;
                    } else {
                        team.group.run(&mut team.endpoint, sum(part))?;
                    }
                    part.check_bytes(&vec![round.wrapping_add(1).wrapping_mul(3); len]);
                    Ok(())
                };
                (0..=u8::MAX).cycle().try_for_each(&mut step)
            });
            let killed: u128 = String::from_utf8(rank.take("killed")).unwrap().parse().unwrap();
            let waited = now() - killed;
            eprintln!("failed after {waited}");
            // It is a few milliseconds if there is a free core.
            assert!(waited < 5_000_000);
            part.fill(seed);
            assert_eq!(expect(why, PeerLost, &[]).peer(), Some(victim));
            let survivors: Vec<_> = (0..3).filter(|it| *it != victim).collect();
            let group = team.endpoint.within(PATIENCE).group_of(&survivors).unwrap();
            let mut count = [1_u8];
            group.allreduce(team.endpoint.within(PATIENCE), &mut count, Op::Sum).unwrap();
            assert_eq!(count, [2]);
            part.check(seed);
        });
        logs.iter().flatten().for_each(|log| print!("{log}"));
    }
}
