//! Requests, threads and forks, and what a rank does while it waits in a collective.
#![allow(unsafe_code, reason = "forks")]

use std::thread;
use std::time::{Duration, Instant};

use nearwire::{ErrorKind, from, to};
use nearwire_groups::{Collective, CollectiveRequest, Group, Groups, Op};
use rustix::time::{ClockId, clock_gettime};

use crate::rig::{MIB, PATIENCE};
use crate::support::{Cast, assert_pattern, block_on, pattern, ranks};
use crate::team::Team;

fn start_sum(group: &Group, value: u32) -> CollectiveRequest<Vec<u32>> {
    let values = vec![value; 20_000];
    group.start(values, Some(PATIENCE), |it| Collective::allreduce(it, Op::Sum)).unwrap()
}

#[test]
fn requests_and_blocking_calls_keep_their_order() {
    ranks(3, |rank| {
        let mut team = Team::new(rank.join());
        for round in 0..30 {
            // The ranks mix the ways differently.
            let mut kept = Vec::new();
            for value in 1..5 {
                match (round + value * rank.rank as u32) % 3 {
                    0 => drop(start_sum(&team.group, value)),
                    1 => kept.push((value, start_sum(&team.group, value))),
                    _ => {
                        let mut values = vec![value; 20_000];
                        team.run(Collective::allreduce(&mut values, Op::Sum)).unwrap();
                        assert_eq!(values, [3 * value; 20_000]);
                    }
                }
            }
            for (value, pending) in kept.into_iter().rev() {
                let (outcome, values) = block_on(pending);
                assert_eq!(outcome.map(|()| values).unwrap(), Some(vec![3 * value; 20_000]));
            }
        }
        let _last = start_sum(&team.group, 0);
        team.endpoint.close().unwrap();
    });
}

#[test]
fn a_destructor_that_panics_holds_up_no_later_request() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("on purpose");
        }
    }
    ranks(2, |rank| {
        let mut team = Team::new(rank.join());
        if rank.rank == 0 {
            drop(team.group.start(Bomb, None, |_| Collective::barrier()));
            rank.post("dropped", b"");
        } else {
            rank.take("dropped");
            team.run(Collective::barrier()).unwrap();
        }
        start_sum(&team.group, 1).wait(team.endpoint.within(PATIENCE)).unwrap();
    });
}

#[test]
fn threads_run_collectives_on_different_groups() {
    ranks(3, |rank| {
        let endpoint = &rank.join().into_shared();
        let groups = [1, 2, 3].map(|factor| (factor, endpoint.group().unwrap()));
        thread::scope(|threads| {
            for (factor, group) in &groups {
                threads.spawn(move || {
                    for round in 0..100_u32 {
                        let mut values = [factor * round; 100];
                        group.allreduce(endpoint.within(PATIENCE), &mut values, Op::Sum).unwrap();
                        assert_eq!(values, [3 * factor * round; 100]);
                    }
                });
            }
        });
    });
}

#[test]
fn a_forked_child_is_refused_and_harms_nothing() {
    ranks(2, |rank| {
        let mut team = Team::new(rank.join());
        if rank.rank == 1 {
            rank.take("forked");
        }
        let pending = start_sum(&team.group, 1);
        // SAFETY: the child ends without returning.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let started = team.group.start((), None, |()| Collective::barrier()).map(drop);
            let outcomes =
                [started, pending.wait(&mut team.endpoint), team.run(Collective::barrier())];
            pending.cancel();
            team.group.abort();
            drop((pending, team));
            let is_refused =
                outcomes.map(|it| it.map_err(|why| why.kind())) == [Err(ErrorKind::Forked); 3];
            // SAFETY: it takes no pointer.
            unsafe { libc::_exit((!is_refused).into()) };
        }
        let mut status = -1;
        // SAFETY: the status is ours to write.
        unsafe { libc::waitpid(child, &raw mut status, 0) };
        assert_eq!(status, 0);
        if rank.rank == 0 {
            rank.post("forked", b"");
        }
        assert_eq!(block_on(pending).1, Some(vec![2; 20_000]));
    });
}

#[test]
fn pending_sends_move_on() {
    // So the receiver cannot fetch the bytes by itself.
    Cast::new(2).env("NEARWIRE_KERNEL_COPY_MIN", "1GiB").run(|rank| {
        let mut team = Team::new(rank.join());
        for is_request in [false, true] {
            let send = (rank.rank == 0).then(|| team.endpoint.isend(pattern(1, 8 * MIB), to(1)));
            if rank.rank == 1 {
                assert_pattern(&team.endpoint.recv_vec(from(0).timeout(PATIENCE)).unwrap().0, 1);
            }
            match is_request {
                true => start_sum(&team.group, 1).wait(team.endpoint.within(PATIENCE)).unwrap(),
                false => team.run(Collective::barrier()).unwrap(),
            }
            send.into_iter().for_each(|mut send| _ = team.endpoint.wait(&mut send).unwrap());
        }
    });
}

/// It prints the share, which is to be under 1% on a quiet machine.
#[test]
fn a_rank_that_waits_sleeps() {
    let logs = Cast::new(3).run(|rank| {
        let mut team = Team::new(rank.join());
        let cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        let (started, used) = (Instant::now(), cpu());
        if rank.rank == 0 {
            thread::sleep(Duration::from_secs(2));
        }
        match rank.rank {
            1 => start_sum(&team.group, 1).wait(team.endpoint.within(PATIENCE)).unwrap(),
            _ => team.run(Collective::allreduce(&mut vec![1_u32; 20_000], Op::Sum)).unwrap(),
        }
        let share = (cpu() - used).div_duration_f64(started.elapsed());
        eprintln!("rank {} used {:.2}% of a core", rank.rank, 100.0 * share);
        assert!(share < 0.03);
    });
    logs.iter().flatten().for_each(|log| print!("{log}"));
}
