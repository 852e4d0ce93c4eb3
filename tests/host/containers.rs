//! Ranks in namespaces of their own. These need `unshare`, and the right to make user namespaces.

use std::fs;
use std::time::Duration;

use nearwire::{Endpoint, ErrorKind, Rung};
use rustix::process::{Signal, kill_process};

use crate::common::*;
use crate::process::{fork, reap};

const WITH_TINY_SHM: &str = r#"mount -t tmpfs -o size=64k tiny /dev/shm && exec "$0" "$@""#;

#[test]
fn a_tiny_dev_shm_of_each_ranks_own_does_not_matter() {
    Cast::new(2).under(&["unshare", "-Urm", "sh", "-c", WITH_TINY_SHM]).run(|me| {
        assert!(fs::write("/dev/shm/filler", vec![1; 128 * KIB]).is_err());
        let mut endpoint = me.join();
        let rungs = [200, 9 * KIB, 100 * KIB].map(|len| swap(&mut endpoint, me.other(), len));
        assert_eq!(rungs, [Rung::Inline, Rung::Staged, Rung::Staged]);
        // Each is in a user namespace of its own too, which rules out kernel copy.
        assert_eq!(swap(&mut endpoint, me.other(), 16 * MIB), Rung::Staged);
    });
}

#[test]
fn containers_that_are_both_pid_one_meet_through_a_shared_folder() {
    let cast = Cast::new(2).under(&["unshare", "-Urnmiupf", "--kill-child"]);
    cast.env("NEARWIRE_DIR", "{board}").run(|me| {
        assert_eq!(std::process::id(), 1);
        rustix::system::sethostname(format!("host-{}", me.rank).as_bytes()).unwrap();
        let mut endpoint = me.join();
        assert_eq!(swap(&mut endpoint, me.other(), 200), Rung::Inline);
        assert_eq!(swap(&mut endpoint, me.other(), 4 * MIB), Rung::Staged);
        let counters = endpoint.counters().unwrap();
        assert!(counters.refusals()[0].to_string().contains("PID namespace"), "{counters:?}");
        if me.rank == 1 {
            std::process::exit(0);
        }
        fails(endpoint.recv(&mut [0_u8], nearwire::from(1)), ErrorKind::PeerLost, &[]);
    });
}

#[test]
fn network_namespaces_with_no_shared_folder_are_told_about_it() {
    Cast::new(2).under(&["unshare", "-Urn"]).run(|me| {
        let mut endpoint = Endpoint::open().unwrap();
        me.publish(endpoint.address());
        let words = ["NEARWIRE_DIR", "network namespace"];
        fails(endpoint.connect(&me.address_of(me.other())), ErrorKind::PeerLost, &words);
        me.meet("tried");
    });
}

#[test]
fn an_unmapped_user_is_refused() {
    Cast::new(2).under(&["unshare", "-U"]).run(|me| {
        let mut endpoint = Endpoint::open().unwrap();
        me.publish(endpoint.address());
        let refused = endpoint.connect(&me.address_of(me.other()));
        fails(refused, ErrorKind::Incompatible, &["not mapped", "map the user"]);
        me.meet("tried");
    });
}

#[test]
fn jobs_that_are_killed_as_they_start_leave_nothing_behind() {
    Cast::new(1).under(&["unshare", "-Urnm", "sh", "-c", WITH_TINY_SHM]).run(|me| {
        let join = |rank| Endpoint::join_job(&me.job, rank, 2).unwrap();
        for round in 0..100 {
            let children = [0, 1].map(|rank| {
                fork(|| {
                    let _endpoint = join(rank);
                    me.await_death()
                })
            });
            // Not to wait for anything, but to move the kill through the start-up.
            std::thread::sleep(Duration::from_micros(round * 40));
            children.into_iter().for_each(|child| kill_process(child, Signal::KILL).unwrap());
            for child in children {
                assert_eq!(reap(child).terminating_signal(), Some(libc::SIGKILL));
            }
        }
        assert_eq!(fs::read_dir("/dev/shm").unwrap().count(), 0);
        let sockets = fs::read_to_string("/proc/self/net/unix").unwrap();
        assert!(!sockets.contains("@nw-"), "{sockets}");
        let last = [0, 1].map(|rank| fork(|| _ = swap(&mut join(rank), 1 - rank, MIB)));
        assert_eq!(last.map(|child| reap(child).exit_status()), [Some(0); 2]);
    });
}
