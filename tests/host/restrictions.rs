//! A forbidden system call or a tight limit costs a rung or gives a clear error.

use std::fs::File;

use nearwire::{Endpoint, ErrorKind, Rung, Why, from, from_any, to};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::common::*;

const READ: i64 = libc::SYS_process_vm_readv;
const WRITE: i64 = libc::SYS_process_vm_writev;

/// Has a system call fail from now on, in this thread and those that it starts.
#[allow(unsafe_code, reason = "installs a seccomp filter")]
pub fn deny(call: i64, errno: i32) {
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, call as u32, 1),
        step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ERRNO | errno as u32, 0),
        step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the kernel copies the filter, which is whole, during the call.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const filter) }, 0);
}

fn limit(resource: Resource, most: u64) {
    setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) }).unwrap();
}

#[test]
fn kernel_copy_that_is_denied_from_the_start_is_staged_remembered_and_silent() {
    for errno in [libc::EPERM, libc::ENOSYS] {
        let logs = Cast::new(2).run(|me| {
            [READ, WRITE].into_iter().for_each(|call| deny(call, errno));
            let mut endpoint = me.join();
            for _ in 0..20 {
                assert_eq!(swap(&mut endpoint, me.other(), MIB), Rung::Staged);
            }
            let counters = endpoint.counters().unwrap();
            assert!((1..=4).contains(&counters.refused()), "{counters:?}");
            let refusal = &counters.refusals()[0];
            assert_eq!((refusal.rung(), refusal.peer()), (Rung::KernelCopy, Some(me.other())));
            assert_eq!(refusal.cause().call(), Some("process_vm_readv"));
            assert_eq!(refusal.cause().code(), Some(errno as u32));
        });
        assert!(logs.iter().flatten().all(String::is_empty), "{logs:?}");
    }
}

#[test]
fn kernel_copy_that_is_denied_in_one_rank_is_done_by_the_other() {
    ranks(2, |me| {
        if me.rank == 1 {
            [READ, WRITE].into_iter().for_each(|call| deny(call, libc::EPERM));
        }
        let mut endpoint = me.join();
        for _ in 0..4 {
            assert_eq!(swap(&mut endpoint, me.other(), 4 * MIB), Rung::KernelCopy);
        }
    });
}

#[test]
fn kernel_copy_that_is_denied_between_messages_falls_back() {
    ranks(2, |me| {
        let mut endpoint = me.join();
        assert_eq!(swap(&mut endpoint, me.other(), 4 * MIB), Rung::KernelCopy);
        deny(WRITE, libc::EPERM);
        assert_eq!(swap(&mut endpoint, me.other(), 4 * MIB), Rung::KernelCopy);
        deny(READ, libc::EPERM);
        me.meet("denied");
        let mut send = endpoint.isend(pattern(1, 4 * MIB), to(me.other()).tag(1));
        let status = expect(&mut endpoint, from(me.other()), 1, 4 * MIB);
        assert_eq!(status.rung(), Rung::Staged);
        assert!(status.passed_over().any(|it| it == (Rung::KernelCopy, Why::Refused)));
        endpoint.wait(&mut send).unwrap();
    });
}

#[test]
fn sleepers_are_woken_where_membarrier_is_denied() {
    for from_the_start in [true, false] {
        Cast::new(2).env("NEARWIRE_SPIN", "0").run(|me| {
            if from_the_start {
                deny(libc::SYS_membarrier, libc::EPERM);
            }
            let mut endpoint = me.join();
            for round in 0..3000 {
                assert_eq!(swap(&mut endpoint, me.other(), 8), Rung::Inline);
                if round == 1500 {
                    deny(libc::SYS_membarrier, libc::EPERM);
                }
            }
        });
    }
}

#[test]
fn a_shortage_of_shared_memory_is_an_error_with_the_size_needed() {
    ranks(1, |_| {
        let mut earlier = Endpoint::open().unwrap();
        deny(libc::SYS_fallocate, libc::ENOSPC);
        fails(Endpoint::open(), ErrorKind::System, &["KiB of shared memory", "No space"]);
        limit(Resource::Fsize, MIB as u64);
        fails(Endpoint::open(), ErrorKind::System, &["ulimit -f"]);
        assert_eq!(swap(&mut earlier, 0, 9 * KIB), Rung::Staged);
    });
}

#[test]
fn a_thousand_connections_come_and_go_within_256_descriptors() {
    ranks(2, |me| {
        limit(Resource::Nofile, 256);
        let mut endpoint = Endpoint::open().unwrap();
        me.publish(endpoint.address());
        let (address, before) = (me.address_of(0), open_descriptors());
        for round in 0..1000 {
            if me.rank == 0 {
                let peer = expect(&mut endpoint, from_any(), round, 10).peer();
                give(&mut endpoint, peer, round, 2 * KIB);
            } else {
                let peer = endpoint.connect(&address).unwrap();
                give(&mut endpoint, peer, round, 10);
                expect(&mut endpoint, from(peer), round, 2 * KIB);
                endpoint.disconnect(peer).unwrap();
            }
        }
        assert!(open_descriptors() < before + 16);
        assert!(shared_mappings().len() < 32);
    });
}

#[test]
fn running_out_of_descriptors_is_a_clear_error_that_passes() {
    ranks(2, |me| {
        limit(Resource::Nofile, 256);
        fails(Endpoint::join_job(&me.job, me.rank, 300), ErrorKind::Limit, &["256", "ulimit -n"]);
        let mut endpoint = Endpoint::open().unwrap();
        me.publish(endpoint.address());
        let address = me.address_of(me.other());
        if me.rank == 0 {
            let hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
            fails(endpoint.connect(&address), ErrorKind::System, &["ulimit -n"]);
            fails(Endpoint::open(), ErrorKind::System, &["ulimit -n"]);
            drop(hoard);
        }
        me.meet("freed");
        let peer = endpoint.connect(&address).unwrap();
        swap_every_way(&mut endpoint, peer);
    });
}
