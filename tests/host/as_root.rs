//! Ranks that belong to other users. As root, run these with `--ignored as_root`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use nearwire::{Endpoint, ErrorKind};
use rustix::fs::Mode;
use rustix::net::SocketAddrUnix;
use rustix::process::{self, DumpableBehavior, Signal};

use crate::common::*;
use crate::strangers::{call, hear};

/// Makes this rank an ordinary process of another user.
#[allow(unsafe_code, reason = "only the C library changes the user of every thread")]
fn become_user(me: &Rank, id: u32) {
    assert!(process::geteuid().is_root(), "this test needs root, to run ranks as other users");
    fs::set_permissions(&me.board, fs::Permissions::from_mode(0o777)).unwrap();
    process::umask(Mode::WGRP | Mode::WOTH);
    // SAFETY: neither call takes a pointer.
    assert_eq!(unsafe { [libc::setgid(id), libc::setuid(id)] }, [0, 0]);
    // A change of user resets these two.
    process::set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
    process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
}

#[test]
#[ignore = "needs root"]
fn an_unprivileged_user_has_every_rung() {
    for user in [54_321, 65_534] {
        ranks(2, |me| {
            become_user(me, user);
            swap_every_way(&mut me.join(), me.other());
        });
    }
}

#[test]
#[ignore = "needs root"]
fn another_user_is_refused_by_both_sides() {
    ranks(2, |me| {
        become_user(me, 54_321 + me.rank as u32);
        let mut endpoint = Endpoint::open().unwrap();
        me.publish(endpoint.address());
        let address = me.address_of(me.other());
        fails(endpoint.connect(&address), ErrorKind::Incompatible, &["user 54321", "user 54322"]);
        // A caller that skips its own check meets the listener's.
        let id = nearwire_shm::Address::from_bytes(address.as_bytes()).unwrap().endpoint;
        let name = SocketAddrUnix::new_abstract_name(format!("nw-{id:032x}").as_bytes()).unwrap();
        assert!(String::from_utf8_lossy(&hear(&call(&name))).contains("belongs to user"));
        me.meet("refused");
        assert_eq!(endpoint.peers().unwrap(), []);
    });
}

#[test]
#[ignore = "needs root"]
fn another_user_can_take_the_name_of_a_killed_job() {
    Cast::new(4).mortal(2).mortal(3).run(|me| {
        become_user(me, 54_321 + me.rank as u32 / 2);
        if me.rank < 2 {
            (2..4).for_each(|rank| me.await_exit(rank));
        }
        let mut endpoint = Endpoint::join_job(&me.job, me.rank % 2, 2).unwrap();
        swap_every_way(&mut endpoint, 1 - me.rank % 2);
        if me.rank >= 2 {
            me.die();
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_socket_file_of_another_user_is_not_taken_for_a_rank_of_this_job() {
    Cast::new(2).env("NEARWIRE_DIR", "{board}").mortal(1).run(|me| {
        become_user(me, 54_321 + me.rank as u32);
        if me.rank == 1 {
            let _endpoint = Endpoint::join_job(&me.job, 0, 1).unwrap();
            me.die();
        }
        me.await_exit(1);
        let words = ["Permission denied", "NEARWIRE_DIR", "each user"];
        fails(Endpoint::join_job(&me.job, 0, 1), ErrorKind::System, &words);
    });
}
