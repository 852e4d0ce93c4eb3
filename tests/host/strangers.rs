//! What is not a peer of this version, on sockets in the test's own folder.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::{fs, thread};

use nearwire::{Builder, Endpoint, ErrorKind, Rung};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};

use crate::common::*;

/// The start of a greeting in wire version 999.
const FROM_THE_FUTURE: &[u8] = b"nwir\xe7\x03\0\0\x01\0\0\0";

fn socket() -> OwnedFd {
    net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap()
}

pub fn call(name: &SocketAddrUnix) -> OwnedFd {
    let socket = socket();
    net::connect(&socket, name).unwrap();
    socket
}

/// The next message, or nothing if the other side has hung up.
pub fn hear(socket: &OwnedFd) -> Vec<u8> {
    let mut bytes = [0; 1024];
    match rustix::io::read(socket, &mut bytes) {
        Err(Errno::CONNRESET) => hear(socket),
        len => bytes[..len.unwrap()].to_vec(),
    }
}

/// An endpoint with a folder to itself, and the name of its socket.
fn listener(dir: &Path) -> (Endpoint, SocketAddrUnix) {
    let endpoint = Builder::new().set("dir", dir).open().unwrap();
    let path = fs::read_dir(dir).unwrap().next().unwrap().unwrap().path();
    (endpoint, SocketAddrUnix::new(path).unwrap())
}

#[test]
fn strangers_who_say_nothing_or_nonsense_block_nobody() {
    ranks(2, |me| {
        let dir = me.board.join("sockets");
        if me.rank == 1 {
            let address = me.address_of(0);
            let mut endpoint = Builder::new().set("dir", dir).open().unwrap();
            let peer = endpoint.connect(&address).unwrap();
            give(&mut endpoint, peer, 1, 10);
            return swap_every_way(&mut endpoint, peer);
        }
        fs::create_dir(&dir).unwrap();
        let (mut endpoint, name) = listener(&dir);
        let before = open_descriptors();
        let silent: Vec<_> = (0..200).map(|_| call(&name)).collect();
        for nonsense in [&b"hello?"[..], &pattern(1, 5000), b"nwir\x04\0\0\0\x01\0\0\0short"] {
            let babbler = call(&name);
            rustix::io::write(&babbler, nonsense).unwrap();
            assert_eq!(hear(&babbler), []);
        }
        assert!(open_descriptors() - before - silent.len() < 64, "strangers hold descriptors");
        me.publish(endpoint.address());
        let peer = expect(&mut endpoint, nearwire::from_any(), 1, 10).peer();
        assert_eq!(endpoint.peers().unwrap(), [peer]);
        swap_every_way(&mut endpoint, peer);
    });
}

#[test]
fn a_caller_of_another_wire_version_is_told_so() {
    let dir = tempfile::tempdir().unwrap();
    let (mut endpoint, name) = listener(dir.path());
    let caller = call(&name);
    rustix::io::write(&caller, FROM_THE_FUTURE).unwrap();
    let answer = hear(&caller);
    assert!(answer.starts_with(b"nwir"));
    assert!(String::from_utf8_lossy(&answer).contains("version 999"));
    assert_eq!(endpoint.peers().unwrap(), []);
    assert_eq!(swap(&mut endpoint, 0, MIB), Rung::Local);
}

/// Connects to a stand-in that makes this `answer` to the greeting, or none.
fn connect_to(answer: fn(Vec<u8>) -> Option<Vec<u8>>, patience: &str) -> nearwire::Result<usize> {
    let dir = tempfile::tempdir().unwrap();
    let (real, name) = listener(dir.path());
    let address = real.address();
    drop(real);
    let stand_in = socket();
    net::bind(&stand_in, &name).unwrap();
    net::listen(&stand_in, 8).unwrap();
    let answering = thread::spawn(move || {
        let caller = net::accept(&stand_in).unwrap();
        if let Some(answer) = answer(hear(&caller)) {
            rustix::io::write(&caller, &answer).unwrap();
        }
        (stand_in, caller)
    });
    let builder = Builder::new().set("dir", dir.path()).set("join_timeout", patience);
    let result = builder.open().unwrap().connect(&address);
    answering.join().unwrap();
    result
}

#[test]
fn a_listener_of_another_wire_version_or_layout_is_refused_clearly() {
    let newer = connect_to(|_| Some(FROM_THE_FUTURE.to_vec()), "60s");
    fails(newer, ErrorKind::Incompatible, &["version 999", "same release"]);
    let with_other_lanes = |mut greeting: Vec<u8>| {
        // The type becomes "welcome", and the layout follows three ids.
        greeting[8] = 2;
        greeting[12 + 3 * 16] ^= 1;
        Some(greeting)
    };
    fails(connect_to(with_other_lanes, "60s"), ErrorKind::Incompatible, &["layout"]);
}

#[test]
fn a_listener_that_never_answers_is_given_up_on() {
    fails(connect_to(|_| None, "100ms"), ErrorKind::TimedOut, &["did not answer within 100ms"]);
}
