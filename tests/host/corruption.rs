//! A peer that writes what no correct one does is cut off, and the others go on.

use std::fs::File;
use std::os::unix::fs::FileExt;

use nearwire::link::Event;
use nearwire::{ErrorKind, from};
use nearwire_shm::Layout;

use crate::common::*;

/// Replaces the length and the label in the stamp of the unread record that holds `payload`.
fn spoil(me: &Rank, payload: &[u8], (len, label): (u16, u16)) {
    let memory = File::options().read(true).write(true).open("/proc/self/mem").unwrap();
    let lane = Layout::STANDARD.lane(me.rank);
    let inboxes = shared_mappings().into_iter().filter(|line| line.contains("inbox"));
    let mut stamps = inboxes.filter_map(|line| {
        let start = u64::from_str_radix(line.split_once('-')?.0, 16).ok()? + lane.start as u64;
        let mut bytes = vec![0; lane.len()];
        memory.read_exact_at(&mut bytes, start).unwrap();
        let found = bytes.windows(payload.len()).position(|window| window == payload)?;
        Some(start + found as u64 / 64 * 64)
    });
    let upper_half = [len.to_le_bytes(), label.to_le_bytes()].concat();
    memory.write_all_at(&upper_half, stamps.next().unwrap() + 4).unwrap();
}

#[test]
fn a_link_cuts_off_a_peer_whose_record_is_corrupt() {
    let past_the_lane = (60_000, 0x0800);
    let head_past_the_record = (24, 0x7000);
    let unknown_kind = (24, 0x08ff);
    let body_past_the_staging_buffers = (16, 0x8800);
    for stamp in [past_the_lane, head_past_the_record, unknown_kind, body_past_the_staging_buffers]
    {
        ranks(3, |me| {
            let mut link = me.link();
            match me.rank {
                0 => {
                    me.take("spoilt");
                    assert_eq!(record(&mut link), (1, 1, b"sound".to_vec()));
                    let lost = event(&mut link);
                    let Event::Lost { peer: 1, error, .. } = lost else { panic!("{lost:?}") };
                    fails::<()>(Err(error), ErrorKind::PeerLost, &["cut off"]);
                    me.tell("cut-off");
                    assert_eq!(record(&mut link), (2, 4, b"bystander".to_vec()));
                }
                1 => {
                    for (label, bytes) in (1..).zip([&b"sound"[..], &[0x7b; 16], b"unread"]) {
                        assert!(link.send(0, label, bytes).unwrap());
                    }
                    spoil(me, &[0x7b; 16], stamp);
                    me.tell("spoilt");
                    assert!(matches!(event(&mut link), Event::Lost { peer: 0, .. }));
                }
                _ => {
                    me.take("cut-off");
                    assert!(link.send(0, 4, b"bystander").unwrap());
                }
            }
            me.meet("end");
        });
    }
}

#[test]
fn an_endpoint_survives_a_record_of_any_kind_that_makes_no_sense() {
    ranks(2, |me| {
        for kind in 0..=u8::MAX {
            let mut endpoint = me.join();
            if me.rank == 1 {
                give(&mut endpoint, 0, 1, 16);
                spoil(me, &pattern(1, 16), (32, 0x0300 | u16::from(kind)));
            }
            me.meet(&format!("spoilt-{kind}"));
            let result = endpoint.recv(&mut [0_u8; 64], from(me.other()));
            fails(result, ErrorKind::PeerLost, if me.rank == 0 { &["cut off"] } else { &[] });
        }
    });
}

#[test]
fn a_link_and_an_endpoint_that_meet_say_what_is_wrong() {
    ranks(2, |me| {
        if me.rank == 0 {
            let result = me.join().recv(&mut [0_u8; 8], from(1));
            fails(result, ErrorKind::PeerLost, &["it is a link"]);
        } else {
            let mut link = me.link();
            assert!(link.send(0, 0, b"record").unwrap());
            assert!(matches!(event(&mut link), Event::Lost { peer: 0, .. }));
        }
    });
}
