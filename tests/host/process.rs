//! The library leaves the rest of its process alone, forked children included.
#![allow(unsafe_code, reason = "forks")]

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nearwire::{Endpoint, ErrorKind, Rung, from, to};
use rustix::process::{Pid, WaitOptions, WaitStatus, waitpid};

use crate::common::*;

/// Runs `work` in a forked child, which exits with zero unless it panics.
pub fn fork(work: impl FnOnce()) -> Pid {
    // SAFETY: the rank's other threads only wait, and hold no lock that the child takes.
    match Pid::from_raw(unsafe { libc::fork() }) {
        Some(child) => child,
        // SAFETY: ends the child without running the parent's exit handlers.
        None => unsafe { libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into()) },
    }
}

pub fn reap(child: Pid) -> WaitStatus {
    waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1
}

#[test]
fn a_forked_child_inherits_nothing_gets_errors_and_can_open_its_own() {
    ranks(2, |me| {
        let before = open_descriptors();
        let (mut endpoint, peer) = (Some(me.join()), me.other());
        let mut send = endpoint.as_mut().map(|it| it.isend(pattern(1, MIB), to(peer).tag(1)));
        let child = fork(|| {
            assert_eq!((open_descriptors(), shared_mappings()), (before, vec![]));
            let (mut inherited, mut send) = (endpoint.take().unwrap(), send.take().unwrap());
            fails(inherited.send("x", to(peer)), ErrorKind::Forked, &["fork", "open a new one"]);
            fails(inherited.recv(&mut [0_u8], from(peer)), ErrorKind::Forked, &[]);
            fails(inherited.wait(&mut send), ErrorKind::Forked, &[]);
            let mut own = Endpoint::join_job(&format!("{}-children", me.job), me.rank, 2).unwrap();
            drop((inherited, send));
            assert_eq!(swap(&mut own, peer, 100 * KIB), Rung::Staged);
        });
        assert_eq!(reap(child).exit_status(), Some(0));
        let mut endpoint = endpoint.unwrap();
        assert_eq!(expect(&mut endpoint, from(peer), 1, MIB).rung(), Rung::KernelCopy);
        endpoint.wait(&mut send.unwrap()).unwrap();
    });
}

#[test]
fn a_child_that_lives_on_does_not_hide_its_parents_death() {
    Cast::new(2).mortal(1).run(|me| {
        let mut endpoint = me.join();
        if me.rank == 1 {
            fork(|| until(|| me.is_posted("noticed") || !me.board.exists()));
            me.die();
        }
        fails(endpoint.recv(&mut [0_u8], from(1)), ErrorKind::PeerLost, &[]);
        me.tell("noticed");
    });
}

#[test]
fn a_program_that_a_rank_starts_gets_none_of_its_descriptors() {
    ranks(2, |me| {
        let listed = || std::process::Command::new("ls").arg("/proc/self/fd").output().unwrap();
        let before = listed();
        let endpoint = me.join();
        endpoint.descriptor().unwrap();
        assert!(before.status.success());
        assert_eq!(listed(), before);
    });
}

pub fn signal_mask(status: &str, field: &str) -> u64 {
    let mask = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    u64::from_str_radix(mask.trim(), 16).unwrap()
}

#[test]
fn no_signal_is_caught_ignored_or_taken_by_the_service_thread() {
    ranks(2, |me| {
        let handling = || {
            let status = fs::read_to_string("/proc/thread-self/status").unwrap();
            ["SigCgt:", "SigIgn:", "SigBlk:"].map(|field| signal_mask(&status, field))
        };
        let before = handling();
        let (mut endpoint, _second) = (me.join(), Endpoint::open().unwrap());
        swap_every_way(&mut endpoint, me.other());
        assert_eq!(handling(), before);
        let ours: Vec<_> = fs::read_dir("/proc/self/task")
            .unwrap()
            .map(|task| fs::read_to_string(task.unwrap().path().join("status")).unwrap())
            .filter(|status| status.starts_with("Name:\tnearwire"))
            .collect();
        assert_eq!(ours.len(), 1);
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGCHLD, libc::SIGUSR1, libc::SIGALRM] {
            assert_ne!(signal_mask(&ours[0], "SigBlk:") & 1 << (signal - 1), 0, "signal {signal}");
        }
    });
}

#[test]
fn closing_the_last_endpoint_leaves_no_descriptor_mapping_or_thread() {
    ranks(2, |me| {
        let threads = || fs::read_dir("/proc/self/task").unwrap().count();
        let before = (open_descriptors(), threads());
        let mut endpoint = me.join();
        swap_every_way(&mut endpoint, me.other());
        assert!(!shared_mappings().is_empty());
        drop(endpoint);
        assert_eq!((open_descriptors(), shared_mappings()), (before.0, vec![]));
        // The kernel lists a thread for a moment after it has been joined.
        until(|| threads() == before.1);
    });
}
