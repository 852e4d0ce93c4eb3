//! Clients that come and go while their server is outside the library.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use nearwire::{Builder, Endpoint, PeerEvent, RawBuffer, from, from_any, to};

use crate::common::*;

const CLIENTS: u64 = 5000;

fn quiet() -> Endpoint {
    Builder::new().set("progress_thread", "off").open().unwrap()
}

/// Has others hold all of a client's staging buffers, so that its messages go piece by piece.
#[allow(unsafe_code, reason = "makes a raw buffer")]
fn use_up_staging(client: &mut Endpoint) -> [Endpoint; 2] {
    static BYTES: [u8; 32 * KIB] = [0; 32 * KIB];
    [quiet(), quiet()].map(|sink| {
        let peer = client.connect(&sink.address()).unwrap();
        // SAFETY: the bytes are static, and only read.
        let bytes = unsafe { RawBuffer::new(BYTES.as_ptr().cast(), BYTES.len()) };
        while client.try_send(bytes, to(peer)).is_some() {}
        sink
    })
}

fn lengths(client: u64) -> &'static [usize] {
    match client % 100 {
        0 => &[2000],
        1..10 => &[0, 9 * KIB + 1, 700, 30 * KIB, 1500],
        _ => &[8],
    }
}

#[test]
fn they_keep_no_lane_descriptor_or_mapping_and_all_that_they_sent_arrives() {
    ranks(2, |me| {
        if me.rank == 1 {
            let address = me.address_of(0);
            for tag in 0..CLIENTS {
                let mut client = quiet();
                let _sinks = (tag % 100 == 0).then(|| use_up_staging(&mut client));
                let server = client.connect(&address).unwrap();
                lengths(tag).iter().for_each(|len| _ = give(&mut client, server, tag, *len));
                if tag == CLIENTS - 1 {
                    me.publish(client.address());
                }
            }
            return me.tell("gone");
        }
        let mut server = quiet();
        let held = || (open_descriptors(), shared_mappings().len());
        let before = held();
        me.publish(server.address());
        me.take("gone");
        until(|| held() == before);

        let last = server.connect(&me.address_of(1)).unwrap();
        let mut clients = HashMap::new();
        for tag in 0..CLIENTS {
            let (first, others) = lengths(tag).split_first().unwrap();
            let peer = expect(&mut server, from_any().tag(tag), tag, *first).peer();
            others.iter().for_each(|len| _ = expect(&mut server, from(peer).tag(tag), tag, *len));
            assert_eq!(clients.insert(peer, tag), None);
        }
        assert_eq!(clients[&last], CLIENTS - 1);
        let mut joined = HashSet::new();
        while !clients.is_empty() {
            match server.peer_event(None).unwrap().unwrap() {
                PeerEvent::Joined(peer) => assert!(joined.insert(peer)),
                PeerEvent::Left(peer, _) => {
                    assert!(joined.remove(&peer) && clients.remove(&peer).is_some())
                }
                other => panic!("{other:?}"),
            }
        }
        assert!(server.peer_event(Some(Duration::ZERO)).unwrap().is_none());
        assert_eq!(server.peers().unwrap(), []);
    });
}

#[test]
fn a_killed_one_leaves_its_completed_messages_and_no_other() {
    Cast::new(2).mortal(1).run(|me| {
        let mut endpoint = quiet();
        if me.rank == 1 {
            let server = endpoint.connect(&me.address_of(0)).unwrap();
            give(&mut endpoint, server, 1, 9 * KIB);
            let _pending = endpoint.isend(pattern(2, MIB), to(server).tag(2));
            give(&mut endpoint, server, 3, 8);
            me.die();
        }
        let before = open_descriptors();
        me.publish(endpoint.address());
        me.await_exit(1);
        until(|| shared_mappings().len() == 2 && open_descriptors() == before);
        expect(&mut endpoint, from_any().tag(1), 1, 9 * KIB);
        expect(&mut endpoint, from_any().tag(3), 3, 8);
        assert!(endpoint.recv(&mut vec![0_u8; MIB], from_any().tag(2).timeout(BRIEF)).is_err());
    });
}

#[test]
fn a_reply_to_one_fails_while_its_messages_are_still_being_read() {
    ranks(1, |_| {
        let (mut server, mut client) = (quiet(), quiet());
        let before = open_descriptors();
        let peer = client.connect(&server.address()).unwrap();
        (0..2).for_each(|tag| _ = give(&mut client, peer, tag, 8));
        client.disconnect(peer).unwrap();
        until(|| client.progress().is_ok() && open_descriptors() == before);
        let peer = expect(&mut server, from_any(), 0, 8).peer();
        fails(server.send("reply", to(peer)), nearwire::ErrorKind::PeerLost, &[]);
    });
}
