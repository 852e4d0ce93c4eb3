//! A peer that is stopped holds up nothing that can be done without it.

use std::time::Duration;

use nearwire::{Rung, from, to};
use rustix::process::Signal;

use crate::buf::Mem;
use crate::rig::{Gpu, MIB, eventually, linger, recv, send};
use crate::routes::{EITHER, PUSH, SETTINGS};
use crate::support::pattern;

fn the_receiver_copies_when_the_sender_has_stopped(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (mut endpoint, buf) = (rig.open(&[]), EITHER.end(rig));
        for seed in 0..6 {
            if rig.rank == 0 {
                buf.all().fill(seed);
                // Coming back from an absence takes the turn.
                std::thread::sleep(Duration::from_millis(2));
                let mut request = endpoint.isend(buf.all().raw(), to(1).tag(seed));
                rig.meet();
                rig.meet();
                assert_eq!(endpoint.wait(&mut request).unwrap().rung(), Rung::GpuIpc);
            } else {
                buf.all().blank();
                let mut request = endpoint.irecv(buf.all().raw(), from(0).tag(seed));
                rig.meet();
                // In the other rounds it is merely away from the library.
                if seed % 2 == 1 {
                    rig.signal(0, Signal::STOP);
                }
                assert_eq!(endpoint.wait(&mut request).unwrap().rung(), Rung::GpuIpc);
                buf.all().check(seed);
                rig.signal(0, Signal::CONT);
                rig.meet();
            }
            rig.meet();
        }
    });
}

fn a_receiver_may_go_away_once_it_has_matched(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(&[]);
        for (seed, route) in (0..).zip([EITHER, PUSH, EITHER, PUSH]) {
            let buf = route.end(rig);
            if rig.rank == 0 {
                assert_eq!(send(&mut endpoint, 1, buf.all(), seed).rung(), Rung::GpuIpc);
                continue;
            }
            buf.all().blank();
            endpoint.peek(from(0).tag(seed)).unwrap();
            // Coming back from an absence takes the turn.
            std::thread::sleep(Duration::from_millis(2));
            let mut request = endpoint.irecv(buf.all().raw(), from(0).tag(seed));
            if route.source.is_exportable() {
                std::thread::sleep(Duration::from_millis(20));
            } else {
                let wanted = pattern(seed, route.len);
                eventually("the sender pushed by itself", || buf.all().read() == wanted);
            }
            assert_eq!(endpoint.wait(&mut request).unwrap().rung(), Rung::GpuIpc);
            buf.all().check(seed);
        }
    });
}

fn peers_that_hold_all_the_librarys_buffers_starve_nobody(gpu: Gpu) {
    const HOLDERS: std::ops::Range<usize> = 2..5;
    // Each is more than one peer may hold, of the bounce buffer and of the staging buffers.
    const HELD: [(Mem, usize, Rung); 2] =
        [(Mem::Pool, 40 * MIB, Rung::GpuBounce), (Mem::Host, 12 * MIB, Rung::Staged)];
    gpu.ranks(HOLDERS.end, |rig| {
        let mut endpoint = rig.open(SETTINGS);
        if HOLDERS.contains(&rig.rank) {
            let bufs = HELD.map(|(mem, len, _)| rig.alloc(mem, len));
            let requests = [0, 1].map(|tag| {
                bufs[tag].all().blank();
                endpoint.peek(from(0).tag(1)).unwrap();
                endpoint.irecv(bufs[tag].all().raw(), from(0).tag(tag as u64))
            });
            rig.meet();
            rig.take("go on");
            for ((mut request, buf), (.., best)) in requests.into_iter().zip(&bufs).zip(HELD) {
                assert!(
                    [best, Rung::Staged].contains(&endpoint.wait(&mut request).unwrap().rung())
                );
                buf.all().check(7);
            }
            return endpoint.barrier().unwrap();
        }
        let held = rig.alloc(Mem::Pool, HELD[0].1);
        let mut requests = Vec::new();
        if rig.rank == 0 {
            held.all().fill(7);
            for (peer, tag) in HOLDERS.flat_map(|peer| [(peer, 0), (peer, 1)]) {
                let part = held.part(0, HELD[tag].1);
                requests.push(endpoint.isend(part.raw(), to(peer).tag(tag as u64)));
            }
        }
        rig.meet();
        if rig.rank == 0 {
            HOLDERS.for_each(|peer| rig.signal(peer, Signal::STOP));
            linger(&mut endpoint, Duration::from_millis(300));
        }
        for (ours, theirs) in
            [(Mem::Pool, Mem::Pool), (Mem::Device, Mem::Host), (Mem::Host, Mem::Pool)]
        {
            let buf = rig.ends(ours, theirs, 3 * MIB + 1);
            let there = rig.pass(&mut endpoint, buf.all(), 2).rung();
            let back = [recv, send][rig.rank](&mut endpoint, rig.other(), buf.all(), 3).rung();
            assert!([there, back].iter().all(|it| [Rung::GpuBounce, Rung::Staged].contains(it)));
        }
        let small = rig.ends(Mem::Device, Mem::Host, 5000);
        [recv, send][rig.rank](&mut endpoint, rig.other(), small.all(), 4);
        if rig.rank == 0 {
            assert!(requests.iter_mut().all(|request| endpoint.test(request).is_none()));
            HOLDERS.for_each(|peer| rig.signal(peer, Signal::CONT));
            rig.post("go on", &[]);
            for request in &mut requests {
                endpoint.wait(request).unwrap();
            }
        }
        endpoint.barrier().unwrap();
        let buf = rig.alloc(Mem::Pool, MIB);
        assert_eq!(rig.pass(&mut endpoint, buf.all(), 5).rung(), Rung::GpuBounce);
    });
}

on_both_drivers!(
    the_receiver_copies_when_the_sender_has_stopped,
    a_receiver_may_go_away_once_it_has_matched,
    peers_that_hold_all_the_librarys_buffers_starve_nobody,
);
