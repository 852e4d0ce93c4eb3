//! Put and get between every pair of buffer kinds, at offsets in the exposed buffer.
#![allow(unsafe_code, reason = "put and get take a key on trust")]

use nearwire::link::{Access, Event, Key, Link};
use nearwire::{RawBuffer, Rung};

use crate::buf::{Buf, Mem};
use crate::rig::{Gpu, KIB, PATIENCE, Rig, Settings};
use crate::rules::{LOW_LIMITS, Rules};

const EXPOSED: usize = 103 * KIB;

pub fn next(link: &mut Link) -> Event {
    link.wait(Some(PATIENCE)).unwrap().expect("no event came")
}

pub fn tell(link: &mut Link, peer: usize, bytes: &[u8]) {
    assert!(link.send(peer, 0, bytes).unwrap());
}

pub fn hear(link: &mut Link) -> Vec<u8> {
    let event = next(link);
    assert!(matches!(event, Event::Record { .. }), "{event:?}");
    link.payload().to_vec()
}

/// Runs a put or a get until its bytes have landed.
pub fn transfer(link: &mut Link, key: &Key, offset: usize, raw: RawBuffer, put: bool) -> Rung {
    let start = if put { Link::put } else { Link::get };
    // SAFETY: rank 0's link made the key, and the buffer outlives the events that are awaited here.
    unsafe { start(link, 0, key, offset as u64, raw, 7) }.unwrap();
    let rung = match next(link) {
        Event::Transferred { context: 7, result, .. } => result.unwrap(),
        other => panic!("{other:?}"),
    };
    if put {
        link.flush(0, 8).unwrap();
        let event = next(link);
        assert!(matches!(event, Event::Flushed { context: 8, result: Ok(()), .. }), "{event:?}");
    }
    rung
}

/// Rank 0 exposes. The last rank, which may be the same, puts and gets.
fn sweep(rig: &Rig, bufs: &[[Buf; 2]; 9], settings: Settings) {
    let (mut link, rules) =
        (rig.together(settings).open_link().unwrap(), Rules::new(rig, settings));
    let (owns, acts, actor) = (rig.rank == 0, rig.rank == rig.size - 1, rig.size - 1);
    let lens = [1, 8 * KIB - 1, 8 * KIB, 20 * KIB - 1, 20 * KIB, 100 * KIB, 100 * KIB + 1];
    let mut seed = 0;
    for (far, near) in Mem::pairs() {
        let exposed = &bufs[far as usize][0];
        let exposure = owns
            .then(|| link.expose(exposed.part(3, EXPOSED).raw(), Access::ReadWrite, 9).unwrap());
        exposure.iter().for_each(|it| tell(&mut link, actor, &it.key().to_bytes()));
        let key = acts.then(|| Key::from_bytes(&hear(&mut link)).unwrap());
        for (len, put) in lens.into_iter().flat_map(|len| [(len, false), (len, true)]) {
            seed += 1;
            let offset = [0, 5, 1031, EXPOSED - len, 11][seed as usize % 5];
            let theirs = exposed.part(3 + offset, len);
            let ours = bufs[near as usize][1].part(seed as usize % 3, len);
            if owns {
                if put {
                    theirs.blank()
                } else {
                    theirs.fill(seed)
                }
                tell(&mut link, actor, &[]);
            }
            if let Some(key) = &key {
                if put {
                    ours.fill(seed)
                } else {
                    ours.blank()
                }
                hear(&mut link);
                let (source, target) = if put { (near, far) } else { (far, near) };
                let rung = transfer(&mut link, key, offset, ours.raw(), put);
                let wanted = rules.transfer(source, target, len);
                assert_eq!(rung, wanted, "put: {put}, {ours} and {theirs}, {settings:?}");
                tell(&mut link, 0, &[]);
                if !put {
                    ours.check(seed);
                }
            }
            if owns {
                hear(&mut link);
                if put {
                    theirs.check(seed);
                }
            }
        }
        if let Some(exposure) = exposure {
            link.withdraw(exposure).unwrap();
            assert!(matches!(next(&mut link), Event::Withdrawn { context: 9, .. }));
        }
    }
    rig.meet();
}

fn sweep_with(rig: &Rig, choices: &[&str]) {
    let bufs = Mem::ALL.map(|mem| [(); 2].map(|()| rig.alloc(mem, EXPOSED + 3)));
    for rungs in choices {
        sweep(rig, &bufs, &[&LOW_LIMITS[..], &[("rungs", *rungs)]].concat());
    }
}

fn every_pair_between_processes(gpu: Gpu) {
    gpu.ranks(2, |rig| sweep_with(rig, &["all", "-kernel-copy,-gpu-bounce", "-gpu-ipc"]));
}

fn every_pair_within_one_process(gpu: Gpu) {
    gpu.ranks(1, |rig| sweep_with(rig, &["all", "-local"]));
}

on_both_drivers!(every_pair_between_processes, every_pair_within_one_process);
