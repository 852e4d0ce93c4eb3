//! How endpoints find each other.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use nearwire::{Address, Builder, Endpoint, ErrorKind, Rung, from, from_any};

use crate::common::*;

#[test]
fn ranks_that_join_by_name_reach_every_other() {
    ranks(5, |me| {
        let mut endpoint = Endpoint::join_job(&me.job, me.rank, 5).unwrap();
        assert_eq!((endpoint.rank(), endpoint.size()), (me.rank, 5));
        let others: Vec<_> = (0..5).filter(|rank| *rank != me.rank).collect();
        assert_eq!(endpoint.peers().unwrap(), others);
        me.meet("counted");
        others.into_iter().for_each(|peer| swap_every_way(&mut endpoint, peer));
    });
}

#[test]
fn two_that_dial_each_other_at_once_make_one_connection() {
    ranks(2, |me| {
        for round in 0..60 {
            let mut endpoint = Endpoint::open().unwrap();
            me.post(&format!("{round}-{}", me.rank), endpoint.address().to_string().as_bytes());
            let theirs = format!("{round}-{}", me.other());
            // Spinning brings the two dials as close together as they can be.
            while !me.is_posted(&theirs) {
                std::thread::yield_now();
            }
            let address: Address = String::from_utf8(me.take(&theirs)).unwrap().parse().unwrap();
            let peer = endpoint.connect(&address).unwrap();
            assert_eq!(endpoint.connect(&address).unwrap(), peer);
            assert_eq!(endpoint.peers().unwrap(), [peer]);
            assert_eq!(swap(&mut endpoint, peer, MIB), Rung::KernelCopy);
        }
    });
}

#[test]
fn a_peer_that_is_busy_elsewhere_can_be_connected_to_and_answers_without_connecting() {
    ranks(2, |me| {
        let mut endpoint = Endpoint::open().unwrap();
        me.publish(endpoint.address());
        let peer = if me.rank == 0 {
            let peer = endpoint.connect(&me.address_of(1)).unwrap();
            give(&mut endpoint, peer, 1, 50);
            me.tell("sent");
            peer
        } else {
            me.take("sent");
            expect(&mut endpoint, from_any(), 1, 50).peer()
        };
        swap_every_way(&mut endpoint, peer);
    });
}

#[test]
fn what_a_peer_sent_before_it_exited_is_there_for_one_that_connects_afterwards() {
    ranks(2, |me| {
        let mut endpoint = Endpoint::open().unwrap();
        me.publish(endpoint.address());
        if me.rank == 1 {
            let peer = endpoint.connect(&me.address_of(0)).unwrap();
            give(&mut endpoint, peer, 1, 50);
            give(&mut endpoint, peer, 2, 9 * KIB);
            return;
        }
        me.await_exit(1);
        let peer = endpoint.connect(&me.address_of(1)).unwrap();
        expect(&mut endpoint, from(peer), 1, 50);
        expect(&mut endpoint, from(peer), 2, 9 * KIB);
        fails(endpoint.recv(&mut [0_u8], from(peer)), ErrorKind::PeerLost, &["exited"]);
    });
}

#[test]
fn two_jobs_side_by_side_never_meet() {
    ranks(4, |me| {
        let (job, rank) = (me.rank / 2, me.rank % 2);
        let mut endpoint = Endpoint::join_job(&format!("{}-{job}", me.job), rank, 2).unwrap();
        give(&mut endpoint, 1 - rank, me.rank as u64, 100);
        me.meet("sent");
        expect(&mut endpoint, from_any(), me.rank as u64 ^ 1, 100);
        assert_eq!(endpoint.try_peek(from_any()).unwrap(), None);
        assert_eq!(endpoint.peers().unwrap(), [1 - rank]);
        me.meet("checked");
    });
}

fn sockets_in(dir: &Path) -> usize {
    let entries = fs::read_dir(dir).unwrap().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_socket())).count()
}

#[test]
fn sockets_in_a_folder_are_removed_at_close() {
    Cast::new(2).env("NEARWIRE_DIR", "{board}").run(|me| {
        let mut endpoint = me.join();
        assert!(sockets_in(&me.board) >= 2);
        swap_every_way(&mut endpoint, me.other());
        drop(endpoint);
        me.meet("closed");
        assert_eq!(sockets_in(&me.board), 0);
    });
}

#[test]
fn a_folder_may_have_a_path_of_any_length() {
    Cast::new(3).mortal(2).run(|me| {
        let dir = me.board.join("kubelet/pods/0123456789abcdef/volumes/".repeat(20));
        fs::create_dir_all(&dir).unwrap();
        if me.rank == 2 {
            let _stale = Builder::new().job(&me.job, 0, 1).set("dir", &dir).open().unwrap();
            me.die();
        }
        me.await_exit(2);
        // The other rank has the same folder under a short name.
        let short = me.board.join(format!("short-{}", me.rank));
        std::os::unix::fs::symlink(&dir, &short).unwrap();
        for (round, dirs) in [[&dir, &dir], [&dir, &short], [&short, &dir]].iter().enumerate() {
            let name = if round == 0 { me.job.clone() } else { format!("{}-{round}", me.job) };
            let builder = Builder::new().job(&name, me.rank, 2).set("dir", dirs[me.rank]);
            swap_every_way(&mut builder.open().unwrap(), 1 - me.rank);
        }
        me.tell(&format!("closed-{}", me.rank));
        me.take(&format!("closed-{}", 1 - me.rank));
        assert_eq!(sockets_in(&dir), 1, "only the killed endpoint's own address is left");
    });
}

#[test]
fn the_socket_files_of_a_killed_job_do_not_stop_the_next() {
    Cast::new(4).env("NEARWIRE_DIR", "{board}").mortal(2).mortal(3).run(|me| {
        if me.rank >= 2 {
            let _endpoint = Endpoint::join_job(&me.job, me.rank - 2, 2).unwrap();
            me.tell(&format!("joined-{}", me.rank));
            me.take(&format!("joined-{}", me.rank ^ 1));
            me.die();
        }
        (2..4).for_each(|rank| me.await_exit(rank));
        assert!(sockets_in(&me.board) >= 2);
        swap_every_way(&mut Endpoint::join_job(&me.job, me.rank, 2).unwrap(), me.other());
    });
}

#[test]
fn a_rank_that_is_stopped_and_then_killed_while_joining_can_be_started_again() {
    Cast::new(3).env("NEARWIRE_DIR", "{board}").mortal(2).run(|me| {
        let join = |rank| Builder::new().job(&me.job, rank, 2);
        match me.rank {
            2 => panic!("nobody could join, and yet: {:?}", join(0).open()),
            0 => drop(me.take("killed")),
            _ => {
                until(|| sockets_in(&me.board) == 2);
                me.stop(2);
                let late = join(1).set("join_timeout", "100ms").open();
                fails(late, ErrorKind::TimedOut, &["rank 0", "did not join"]);
                me.kill(2);
                me.tell("killed");
            }
        }
        swap_every_way(&mut join(me.rank).open().unwrap(), me.other());
    });
}

#[test]
fn a_process_that_is_stopped_while_it_makes_its_socket_holds_up_no_other() {
    Cast::new(2).env("NEARWIRE_DIR", "{board}").run(|me| {
        // What such a process holds.
        let folder = std::fs::File::open(&me.board).unwrap();
        folder.lock_shared().unwrap();
        swap_every_way(&mut me.join(), me.other());
    });
}

#[test]
fn a_name_serves_one_job_after_another() {
    ranks(3, |me| {
        for round in 0..20 {
            let mut endpoint = me.join();
            give(&mut endpoint, (me.rank + 1) % 3, round, 100);
            expect(&mut endpoint, from((me.rank + 2) % 3), round, 100);
        }
    });
}

#[test]
fn clients_that_come_and_go_get_numbers_of_their_own() {
    ranks(11, |me| {
        let mut endpoint = Endpoint::open().unwrap();
        me.publish(endpoint.address());
        if me.rank != 0 {
            me.take(&format!("turn-{}", me.rank));
            let server = endpoint.connect(&me.address_of(0)).unwrap();
            give(&mut endpoint, server, me.rank as u64, 10);
            return swap_every_way(&mut endpoint, server);
        }
        let mut earlier = Vec::new();
        for client in 1..11 {
            me.tell(&format!("turn-{client}"));
            let peer = expect(&mut endpoint, from_any(), client as u64, 10).peer();
            for &old in &earlier {
                assert_ne!(old, peer);
                fails(endpoint.send("stale", nearwire::to(old)), ErrorKind::PeerLost, &[]);
            }
            swap_every_way(&mut endpoint, peer);
            fails(endpoint.recv(&mut [0_u8], from(peer)), ErrorKind::PeerLost, &[]);
            earlier.push(peer);
        }
    });
}

#[test]
fn disconnecting_fails_what_is_pending_and_keeps_what_was_sent() {
    ranks(2, |me| {
        let mut endpoint = Endpoint::open().unwrap();
        me.publish(endpoint.address());
        let address = me.address_of(me.other());
        let peer = endpoint.connect(&address).unwrap();
        let mut pending = endpoint.irecv(vec![0_u8; 8], from(peer).tag(9));
        me.meet("posted");
        if me.rank == 0 {
            give(&mut endpoint, peer, 1, 9 * KIB);
            endpoint.disconnect(peer).unwrap();
        }
        fails(endpoint.wait(&mut pending), ErrorKind::PeerLost, &["tag 9"]);
        if me.rank == 1 {
            expect(&mut endpoint, from(peer), 1, 9 * KIB);
        }
        me.meet("parted");
        let again = endpoint.connect(&address).unwrap();
        assert_ne!(again, peer);
        swap_every_way(&mut endpoint, again);
    });
}
