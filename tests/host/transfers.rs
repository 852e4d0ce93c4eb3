//! Put and get on a link's exposed buffers.
#![allow(unsafe_code, reason = "put and get take raw buffers")]

use nearwire::ErrorKind::{Cancelled, InvalidInput, PeerLost, Withdrawn};
use nearwire::link::{Access, Event, Exposure, Key, Link, Operation};
use nearwire::{BufferMut, RawBuffer, Result, Rung};

use crate::common::*;
use crate::restrictions::deny;

const LONG: usize = 32 * MIB;

/// Bytes that are never freed, so that no copy can outlive them.
#[derive(Clone, Copy)]
struct Region(RawBuffer);

impl Region {
    fn of(bytes: Vec<u8>) -> Self {
        // SAFETY: they are allocated for ever, and touched only while at rest.
        Self(unsafe { bytes.leak().raw_mut() })
    }

    /// Call it only while no copy is running.
    fn bytes(self) -> Vec<u8> {
        // SAFETY: they are allocated for ever, and at rest.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len()) }.to_vec()
    }

    fn has_either_end(self) -> bool {
        // SAFETY: both words lie within it, and only this thread copies into it.
        let word = |at| unsafe { self.0.as_ptr().byte_add(at).cast::<u64>().read_unaligned() };
        word(0) != 0 || word(self.0.len() - 8) != 0
    }

    fn expose(self, me: &Rank, link: &mut Link, access: Access) -> Exposure {
        let exposure = link.expose(self.0, access, 99).unwrap();
        me.post("key", &exposure.key().to_bytes());
        exposure
    }

    fn get(self, link: &mut Link, key: &Key, offset: usize) -> Result<Operation> {
        // SAFETY: the key is as rank 0 made it, and the bytes are allocated for ever.
        unsafe { link.get(0, key, offset as u64, self.0, 1) }
    }

    fn put(self, link: &mut Link, key: &Key, offset: usize) -> Result<Operation> {
        // SAFETY: as for `get`.
        unsafe { link.put(0, key, offset as u64, self.0, 1) }
    }
}

fn key(me: &Rank) -> Key {
    Key::from_bytes(&me.take("key")).unwrap()
}

#[track_caller]
fn transferred(link: &mut Link) -> Result<Rung> {
    loop {
        match event(link) {
            Event::Transferred { context: 1, result, .. } => return result,
            Event::Lost { .. } => {}
            other => panic!("{other:?} is not the end of the transfer"),
        }
    }
}

#[track_caller]
fn flush(link: &mut Link) -> Result<()> {
    link.flush(0, 2)?;
    match event(link) {
        Event::Flushed { context: 2, result, .. } => result,
        other => panic!("{other:?} is not the end of the flush"),
    }
}

#[track_caller]
fn withdraw(link: &mut Link, exposure: Exposure) {
    link.withdraw(exposure).unwrap();
    assert!(matches!(event(link), Event::Withdrawn { context: 99, .. }));
}

/// Keeps a link moving until `news` is told.
fn serve_until(me: &Rank, link: &mut Link, news: &str) {
    while !me.is_posted(news) {
        assert!(link.wait(Some(BRIEF / 10)).unwrap().is_none());
    }
}

/// Offsets and lengths, with gaps between them and the last at the very end of 8 MiB.
const PARTS: [(usize, usize); 3] = [(1, MIB), (MIB + 4099, 3 * MIB + 7), (7 * MIB - 1, MIB + 1)];

#[test]
fn a_get_reads_just_its_part() {
    on_each_large_rung(|me, rung| {
        let (mut link, whole) = (me.link(), pattern(1, 8 * MIB));
        if me.rank == 0 {
            let exposure = Region::of(whole).expose(me, &mut link, Access::Read);
            serve_until(me, &mut link, "done");
            withdraw(&mut link, exposure);
            return me.meet("end");
        }
        for (offset, len) in PARTS.into_iter().chain([(5, 1), (8 * MIB, 0)]) {
            let target = Region::of(vec![0; len]);
            target.get(&mut link, &key(me), offset).unwrap();
            let taken = transferred(&mut link).unwrap();
            assert!(taken == rung || len < MIB, "{len} bytes went by {taken}");
            assert!(target.bytes() == whole[offset..][..len]);
        }
        me.tell("done");
        me.meet("end");
    });
}

#[test]
fn flushed_puts_have_landed_in_just_their_parts() {
    on_each_large_rung(|me, rung| {
        let mut link = me.link();
        if me.rank == 0 {
            let (target, mut wanted) = (Region::of(vec![7; 8 * MIB]), vec![7; 8 * MIB]);
            let _exposure = target.expose(me, &mut link, Access::ReadWrite);
            for (offset, len) in PARTS {
                wanted[offset..][..len].copy_from_slice(&pattern(offset as u64, len));
            }
            assert_eq!(record(&mut link).2, b"flushed");
            assert!(target.bytes() == wanted);
            return;
        }
        for (offset, len) in PARTS {
            Region::of(pattern(offset as u64, len)).put(&mut link, &key(me), offset).unwrap();
        }
        PARTS.iter().for_each(|_| assert_eq!(transferred(&mut link).unwrap(), rung));
        flush(&mut link).unwrap();
        assert!(link.send(0, 0, b"flushed").unwrap());
    });
}

#[test]
fn a_flush_waits_for_a_staged_put_that_is_complete_only_here() {
    staged_only(2).run(|me| {
        let mut link = me.link();
        if me.rank == 0 {
            let target = Region::of(vec![0; 20 * KIB]);
            let _exposure = target.expose(me, &mut link, Access::ReadWrite);
            me.take("unflushed");
            serve_until(me, &mut link, "flushed");
            assert_pattern(&target.bytes(), 1);
        } else {
            Region::of(pattern(1, 20 * KIB)).put(&mut link, &key(me), 0).unwrap();
            assert_eq!(transferred(&mut link).unwrap(), Rung::Staged);
            link.flush(0, 2).unwrap();
            assert!(link.wait(Some(BRIEF)).unwrap().is_none());
            me.tell("unflushed");
            assert!(matches!(event(&mut link), Event::Flushed { result: Ok(()), .. }));
            me.tell("flushed");
        }
        me.meet("end");
    });
}

#[test]
fn a_key_gives_no_more_than_was_exposed_and_no_longer() {
    on_each_large_rung(|me, _| {
        let mut link = me.link();
        if me.rank == 0 {
            let exposure = Region::of(pattern(1, MIB)).expose(me, &mut link, Access::Read);
            withdraw(&mut link, exposure);
            // This one takes the place of the first in the table.
            let _next = link.expose(Region::of(pattern(2, MIB)).0, Access::Read, 0).unwrap();
            me.tell("withdrawn");
            serve_until(me, &mut link, "done");
        } else {
            let (key, target) = (key(me), Region::of(vec![0; MIB]));
            fails(target.put(&mut link, &key, 0), InvalidInput, &["reading only"]);
            fails(target.get(&mut link, &key, 1), InvalidInput, &["run past"]);
            fails(target.get(&mut link, &key, usize::MAX), InvalidInput, &["run past"]);
            me.take("withdrawn");
            target.get(&mut link, &key, 0).unwrap();
            fails(transferred(&mut link), Withdrawn, &[]);
            assert!(target.bytes() == vec![0; MIB]);
            me.tell("done");
        }
        me.meet("end");
    });
}

/// Rank 0 exposes a long pattern and rank 1 gets a part of it. Each then does its own.
fn midway(
    cast: Cast,
    owner: impl FnOnce(&Rank, &mut Link, Exposure),
    getter: impl FnOnce(&Rank, &mut Link, Operation, Region),
) {
    cast.run(|me| {
        let mut link = me.link();
        if me.rank == 0 {
            let exposure = Region::of(pattern(1, LONG)).expose(me, &mut link, Access::Read);
            me.take("asked");
            if std::env::var_os("NEARWIRE_RUNGS").is_some() {
                (0..8).for_each(|_| assert!(link.poll().unwrap().is_none()));
            }
            me.meet("fed");
            me.meet("midway");
            return owner(me, &mut link, exposure);
        }
        let target = Region::of(vec![0; LONG]);
        let get = target.get(&mut link, &key(me), 0).unwrap();
        assert!(link.poll().unwrap().is_none());
        me.tell("asked");
        me.meet("fed");
        while !target.has_either_end() {
            assert!(link.poll().unwrap().is_none());
        }
        me.meet("midway");
        getter(me, &mut link, get, target);
    });
}

#[test]
fn a_buffer_that_is_withdrawn_midway_from_a_stopped_peer_comes_back_and_fails_the_get() {
    for cast in [Cast::new(2), staged_only(2)] {
        midway(
            cast,
            |me, link, exposure| {
                me.stop(1);
                withdraw(link, exposure);
                me.resume(1);
                me.tell("withdrawn");
                serve_until(me, link, "failed");
                me.meet("end");
            },
            |me, link, _, _| {
                me.take("withdrawn");
                fails(transferred(link), Withdrawn, &["took its buffer back"]);
                me.tell("failed");
                me.meet("end");
            },
        );
    }
}

#[test]
fn a_get_that_is_cancelled_midway_writes_no_more_and_can_be_made_again() {
    for (cast, rung) in [(Cast::new(2), Rung::KernelCopy), (staged_only(2), Rung::Staged)] {
        midway(
            cast,
            |me, link, _| {
                me.take("cancelled");
                serve_until(me, link, "done");
                me.meet("end");
            },
            |me, link, get, target| {
                link.cancel(get).unwrap();
                fails(transferred(link), Cancelled, &[]);
                let (handed_back, again) = (target.bytes(), Region::of(vec![0; LONG]));
                me.tell("cancelled");
                again.get(link, &key(me), 0).unwrap();
                link.cancel(get).unwrap();
                assert_eq!(transferred(link).unwrap(), rung);
                assert_pattern(&again.bytes(), 1);
                assert!(target.bytes() == handed_back);
                me.tell("done");
                me.meet("end");
            },
        );
    }
}

#[test]
fn an_owner_that_dies_midway_fails_the_get() {
    for cast in [Cast::new(2), staged_only(2)] {
        midway(
            cast.mortal(0),
            |me, _, _| me.await_death(),
            |me, link, _, _| {
                me.kill(0);
                fails(transferred(link), PeerLost, &["exited"]);
            },
        );
    }
}

#[test]
fn kernel_copy_that_is_denied_midway_hands_the_same_transfer_to_staged() {
    let forbid = || deny(libc::SYS_process_vm_readv, libc::EPERM);
    midway(
        Cast::new(2),
        |me, link, _| {
            forbid();
            serve_until(me, link, "done");
            me.meet("end");
        },
        |me, link, _, target| {
            forbid();
            assert_eq!(transferred(link).unwrap(), Rung::Staged);
            assert_pattern(&target.bytes(), 1);
            assert_eq!(link.counters().unwrap().refusals()[0].rung(), Rung::KernelCopy);
            me.tell("done");
            me.meet("end");
        },
    );
}

#[test]
fn more_peers_than_an_exposure_has_seats_all_get_through() {
    const PEERS: usize = 11;
    const PART: usize = 4 * MIB;
    ranks(PEERS + 1, |me| {
        let mut link = me.link();
        if me.rank == 0 {
            let target = Region::of(vec![0; PEERS * PART]);
            let exposure = target.expose(me, &mut link, Access::ReadWrite);
            me.meet("seated");
            (1..=PEERS).for_each(|peer| serve_until(me, &mut link, &format!("done-{peer}")));
            withdraw(&mut link, exposure);
            (1..).zip(target.bytes().chunks(PART)).for_each(|(seed, it)| assert_pattern(it, seed));
            return me.meet("end");
        }
        let source = Region::of(pattern(me.rank as u64, PART));
        source.put(&mut link, &key(me), (me.rank - 1) * PART).unwrap();
        assert!(link.poll().unwrap().is_none());
        me.meet("seated");
        let rung = transferred(&mut link).unwrap();
        flush(&mut link).unwrap();
        me.post(&format!("done-{}", me.rank), rung.name().as_bytes());
        me.meet("end");
        let seated = (1..=PEERS).filter(|peer| me.take(&format!("done-{peer}")) == b"kernel-copy");
        assert_eq!(seated.count(), 7);
    });
}

#[test]
fn more_gets_from_one_peer_than_an_exposure_has_seats_keep_their_rung() {
    on_each_large_rung(|me, rung| {
        let mut link = me.link();
        if me.rank == 0 {
            let _exposure = Region::of(pattern(1, LONG)).expose(me, &mut link, Access::Read);
            serve_until(me, &mut link, "done");
        } else {
            let target = Region::of(vec![0; LONG]);
            for at in (0..LONG).step_by(MIB) {
                Region(target.0.slice(at..at + MIB).unwrap()).get(&mut link, &key(me), at).unwrap();
            }
            (0..LONG / MIB).for_each(|_| assert_eq!(transferred(&mut link).unwrap(), rung));
            assert_pattern(&target.bytes(), 1);
            me.tell("done");
        }
        me.meet("end");
    });
}

#[test]
fn a_key_is_turned_down_for_any_peer_but_its_owner() {
    on_each_large_rung(|me, _| {
        let mut link = me.link();
        let region = Region::of(pattern(me.rank as _, MIB));
        if me.rank == 0 {
            let _exposure = region.expose(me, &mut link, Access::ReadWrite);
            serve_until(me, &mut link, "done");
        } else {
            let (theirs, own) = (key(me), link.expose(region.0, Access::ReadWrite, 0).unwrap());
            let words = ["another peer's", "peer 0"];
            fails(region.get(&mut link, own.key(), 0), InvalidInput, &words);
            fails(region.put(&mut link, own.key(), 0), InvalidInput, &words);
            // SAFETY: the key is as rank 0 made it, and the bytes are allocated for ever.
            fails(unsafe { link.get(1, &theirs, 0, region.0, 1) }, InvalidInput, &["peer 1"]);
            region.get(&mut link, &theirs, 0).unwrap();
            transferred(&mut link).unwrap();
            assert!(region.bytes() == pattern(0, MIB));
            me.tell("done");
        }
        me.meet("end");
    });
}
