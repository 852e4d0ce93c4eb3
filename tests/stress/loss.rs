//! How soon a waiting rank hears that its peer has gone, however that peer goes.
#![allow(unsafe_code, reason = "forks")]

use std::hint::black_box;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;
use std::time::Duration;

use nearwire::{Endpoint, Error, ErrorKind, from};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process};

use crate::measure::{self, now, random, reported, take_number};
use crate::support::{Cast, Rank};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Victim {
    Small,
    /// Its sockets close only after the kernel has freed its memory.
    Large,
    /// Its child lives on.
    Forked,
    /// Its child ran no fork handlers and so keeps its sockets open. This is a large rank's
    /// case with the clock taken out: the loss must be known although the sockets never close.
    SocketsHeld,
    /// Its pid lives on.
    Execs,
}

#[test]
fn a_loss_is_heard_of_without_waiting_for_sockets_children_or_the_pid() {
    let mut in_time = true;
    for victim in [Victim::Small, Victim::Large, Victim::Forked, Victim::SocketsHeld, Victim::Execs]
    {
        for by_descriptor in [false, true] {
            let play = |rank: &Rank| match rank.rank {
                0 => survive(rank, victim, by_descriptor),
                _ => perish(rank, victim),
            };
            let casts = 0..measure::size("STRESS_LOSSES", 1);
            let logs: Vec<_> =
                casts.filter_map(|_| Cast::new(2).mortal(1).run(play)).flatten().collect();
            if !logs.is_empty() {
                let what = format!(
                    "{victim:?}, by {}",
                    if by_descriptor { "descriptor" } else { "futex" }
                );
                in_time &= measure::report_delays(&what, reported(&logs, "delay"));
            }
        }
    }
    assert!(in_time, "a loss was heard of too late");
}

fn survive(rank: &Rank, victim: Victim, by_descriptor: bool) {
    let mut endpoint = rank.join();
    let heir = Pid::from_raw(take_number(rank, "heir") as i32);
    let (error, heard) = thread::scope(|threads| {
        threads.spawn(|| {
            let pid = rank.pid_of(1);
            // Long enough to be asleep, and at any phase of the periodic looks.
            thread::sleep(Duration::from_micros(10_000 + random(50_000)));
            if victim == Victim::Execs {
                return rank.post("go", &[]);
            }
            let at = now();
            kill_process(pid, Signal::KILL).unwrap();
            rank.post("gone", &at.to_le_bytes());
        });
        (wait(&mut endpoint, by_descriptor), now())
    });
    if let Some(heir) = heir {
        let state = measure::status(heir, "State");
        kill_process(heir, Signal::KILL).unwrap();
        assert_ne!(state, "Z", "the loss was heard of only when the heir had gone too");
    }
    assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(1)), "{error}");
    eprintln!("delay {}", heard - take_number(rank, "gone"));
}

fn wait(endpoint: &mut Endpoint, by_descriptor: bool) -> Error {
    let mut request = endpoint.irecv(vec![0_u8; 8], from(1));
    while by_descriptor && endpoint.test(&mut request).is_none() {
        let limit = endpoint.arm().unwrap().map(|limit| Timespec::try_from(limit).unwrap());
        let descriptor = endpoint.descriptor().unwrap();
        poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], limit.as_ref()).unwrap();
    }
    endpoint.wait(&mut request).unwrap_err()
}

fn perish(rank: &Rank, victim: Victim) {
    let _endpoint = rank.join();
    let mib = if victim == Victim::Large { measure::size("STRESS_LARGE_MIB", 128) } else { 0 };
    let _ballast = black_box(vec![1_u8; (mib << 20) as usize]);
    let heir = match victim {
        Victim::Small | Victim::Large => 0,
        Victim::Forked | Victim::SocketsHeld => fork(victim == Victim::Forked),
        Victim::Execs => std::process::id().into(),
    };
    rank.post("heir", &heir.to_le_bytes());
    rank.take("go");
    rank.post("gone", &now().to_le_bytes());
    panic!("{}", Command::new("sleep").arg("60").exec());
}

/// Starts a child that only sleeps.
fn fork(with_handlers: bool) -> u64 {
    // SAFETY: with no flag but its exit signal, `clone` is a fork. The child makes only calls that
    // are safe after one.
    unsafe {
        let pid = match with_handlers {
            true => libc::fork().into(),
            false => libc::syscall(
                libc::SYS_clone,
                libc::SIGCHLD as usize,
                0_usize,
                0_usize,
                0_usize,
                0_usize,
            ),
        };
        if pid == 0 {
            libc::sleep(60);
            libc::_exit(0);
        }
        pid.try_into().expect("could not fork")
    }
}
