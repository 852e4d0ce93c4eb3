//! A transfer starts after the application's work on its buffer, and ends after its own copies.
#![allow(unsafe_code, reason = "names the application's streams")]

use nearwire::{RawBuffer, Rung, from, to};
use nearwire_ipc::Stream;

use crate::buf::{Mem, Part};
use crate::rig::{Gpu, KIB, MIB, PATIENCE, recv, send};
use crate::routes::{self, ANNOUNCED, Route, SETTINGS, UPLOAD};
use crate::rules::Rules;
use crate::support::pattern;

fn after(part: Part, stream: Stream) -> RawBuffer {
    // SAFETY: the application's streams last as long as its process.
    unsafe { part.raw().after_stream(stream.as_raw()) }
}

fn a_send_waits_for_the_stream_that_it_names(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (mut endpoint, rules) = (rig.open(SETTINGS), Rules::new(rig, SETTINGS));
        let streams = [rig.app.create_stream().unwrap(), Stream::DEFAULT];
        let more = [(Mem::Pinned, 100), (Mem::Pinned, 300 * KIB), (Mem::Managed, 100)];
        let more = more.map(|(source, len)| Route {
            source,
            target: Mem::Host,
            len,
            rung: rules.transfer(source, Mem::Host, len),
        });
        let routes = ANNOUNCED.into_iter().filter(|it| it.source != Mem::Host).chain(more);
        for ((byte, route), stream) in (1..).zip(routes).zip(streams.into_iter().cycle()) {
            let buf = route.end(rig);
            let part = buf.all();
            part.blank();
            rig.meet();
            let status = if rig.rank == 0 {
                rig.app.slow_fill(stream, part.address, part.len as u64, byte).unwrap();
                endpoint.send(&after(part, stream), to(1)).unwrap()
            } else {
                endpoint.recv(&mut part.raw(), from(0)).unwrap()
            };
            assert_eq!(status.rung(), route.rung, "{route:?}");
            part.check_bytes(&vec![byte; part.len]);
        }
    });
}

fn a_receive_waits_for_the_stream_that_it_names(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (mut endpoint, stream) = (rig.open(SETTINGS), rig.app.create_stream().unwrap());
        let inline = |target| Route { source: Mem::Host, target, len: 99, rung: Rung::Inline };
        let more = [UPLOAD, inline(Mem::Pinned), inline(Mem::Device)];
        for route in ANNOUNCED.into_iter().filter(|it| it.target != Mem::Host).chain(more) {
            let buf = route.end(rig);
            let part = buf.all();
            if rig.rank == 0 {
                assert_eq!(send(&mut endpoint, 1, part, 1).rung(), route.rung);
                continue;
            }
            part.blank();
            endpoint.peek(from(0).tag(1)).unwrap();
            rig.app.slow_fill(stream, part.address, part.len as u64, 7).unwrap();
            let status = endpoint.recv(&mut after(part, stream), from(0).tag(1)).unwrap();
            assert_eq!(status.rung(), route.rung);
            rig.app.synchronize(stream).unwrap();
            part.check(1);
        }
    });
}

fn a_send_straight_after_a_blocking_copy_carries_the_new_bytes(gpu: Gpu) {
    const LEN: usize = 60 * KIB;
    // A process of its own for each, because only its first GPU message meets a driver that has
    // not yet been told to make such copies block.
    let senders: Vec<_> = Mem::ALL.into_iter().filter(|mem| *mem != Mem::Host).collect();
    gpu.ranks(senders.len() + 1, |rig| {
        let (mut endpoint, rules) = (rig.open(&[]), Rules::new(rig, &[]));
        let other = rig.alloc(Mem::Device, 32 * MIB);
        let Some(&mem) = senders.get(rig.rank) else {
            for (rank, mem) in senders.iter().enumerate() {
                for seed in 0..6 {
                    let status = recv(&mut endpoint, rank, other.part(0, LEN), seed);
                    assert_eq!(status.rung(), rules.message(*mem, Mem::Device, LEN));
                }
            }
            return;
        };
        let buf = rig.alloc(mem, LEN);
        let (part, spare) = (buf.all(), other.part(0, LEN));
        for seed in 0..6 {
            if seed % 2 == 0 {
                spare.fill(seed);
                // A long copy in front keeps the one that matters waiting.
                let (far, len) = (spare.address + MIB as u64, 15 * MIB as u64);
                rig.app.copy_plain(far + len, far, len).unwrap();
                rig.app.copy_plain(part.address, spare.address, LEN as u64).unwrap();
            } else {
                rig.app.write_plain(part.address, &pattern(seed, LEN)).unwrap();
            }
            endpoint.send(&part.raw(), to(senders.len()).tag(seed)).unwrap();
        }
    });
}

fn both_buffers_are_free_the_moment_a_transfer_completes(gpu: Gpu) {
    let len = if gpu == Gpu::Cuda { 256 * MIB } else { 16 * MIB };
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(SETTINGS);
        for route in [routes::PULL, routes::PUSH, routes::BOUNCE] {
            let buf = Route { len, ..route }.end(rig);
            let (part, tail) = (buf.all(), buf.part(len - KIB, KIB));
            if rig.rank == 0 {
                assert_eq!(send(&mut endpoint, 1, part, 1).rung(), route.rung);
                tail.blank();
            } else {
                part.blank();
                endpoint.recv(&mut part.raw(), from(0).tag(1)).unwrap();
                let (at_once, wanted) = (tail.read(), pattern(1, len));
                assert!(at_once == wanted[len - KIB..], "{route:?} completed early");
                part.check_bytes(&wanted);
            }
            rig.meet();
        }
    });
}

fn a_kernel_that_spins_on_the_receive_buffer_gets_its_message(gpu: Gpu) {
    gpu.ranks_alone(2, |rig| {
        // A new endpoint each time, so that setting up happens beside the kernel too.
        for route in [routes::SMALL_PULL, routes::PUSH, routes::VMM_PULL, routes::BOUNCE, UPLOAD] {
            let (mut endpoint, buf) = (rig.open(SETTINGS), route.end(rig));
            let part = buf.all();
            if rig.rank == 0 {
                part.write(&vec![1; part.len]);
                rig.meet();
                assert_eq!(endpoint.send(&part.raw(), to(1)).unwrap().rung(), route.rung);
            } else {
                part.blank();
                let blank = buf.part(0, 1).read()[0];
                rig.app.spin_while(part.address, blank, PATIENCE / 3).unwrap();
                rig.meet();
                let mut request = endpoint.irecv(part.raw(), from(0));
                // The simulator's time passes in polls, and a blocked receive makes few.
                while gpu == Gpu::Simulated && endpoint.test(&mut request).is_none() {}
                assert_eq!(endpoint.wait(&mut request).unwrap().rung(), route.rung);
                assert!(rig.app.finish_spin().unwrap(), "{route:?} waited for the kernel");
                part.check_bytes(&vec![1; part.len]);
            }
            rig.meet();
        }
    });
}

on_both_drivers!(
    a_send_waits_for_the_stream_that_it_names,
    a_receive_waits_for_the_stream_that_it_names,
    a_send_straight_after_a_blocking_copy_carries_the_new_bytes,
    both_buffers_are_free_the_moment_a_transfer_completes,
    a_kernel_that_spins_on_the_receive_buffer_gets_its_message,
);
