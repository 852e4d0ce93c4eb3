//! A transfer starts after the application's work on its buffer, and ends after its own copies.

use std::time::Duration;

use nearwire::{ErrorKind, Rung, from, to};
use nearwire_ipc::Stream;

use crate::buf::Mem;
use crate::rig::{Gpu, KIB, MIB, eventually, recv, send};
use crate::routes::{self, ANNOUNCED, Route, SETTINGS, UPLOAD};
use crate::rules::Rules;
use crate::support::pattern;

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
                endpoint.send(&part.after(stream), to(1)).unwrap()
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
            let status = endpoint.recv(&mut part.after(stream), from(0).tag(1)).unwrap();
            assert_eq!(status.rung(), route.rung);
            rig.app.synchronize(stream).unwrap();
            part.check(1);
        }
    });
}

fn a_send_straight_after_a_blocking_copy_carries_the_new_bytes(gpu: Gpu) {
    const LEN: usize = 60 * KIB;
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

fn a_blocking_copy_is_waited_for_however_long_its_queue(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(&[]);
        for (seed, mem) in [(1, Mem::Device), (2, Mem::Pool)] {
            let [new, buf] = [(); 2].map(|()| rig.ends(mem, Mem::Host, MIB));
            if rig.rank == 1 {
                recv(&mut endpoint, 0, buf.all(), seed);
                continue;
            }
            new.all().fill(seed);
            rig.app.keep_busy(Stream::DEFAULT, Duration::from_millis(1300)).unwrap();
            rig.app.copy_plain(buf.all().address, new.all().address, MIB as u64).unwrap();
            let mut request = endpoint.isend(buf.all().raw(), to(1).tag(seed));
            while endpoint.test(&mut request).map(Result::unwrap).is_none() {}
        }
    });
}

fn marked_memory_does_not_wait_for_unrelated_kernels(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (mut endpoint, buf) = (rig.open(&[]), rig.ends(Mem::Device, Mem::Host, KIB));
        let flag = rig.alloc(Mem::Device, 1);
        // The default stream is busy at each send, as when a halo travels beside its interior.
        rig.app.keep_busy(Stream::DEFAULT, Duration::from_millis(50)).unwrap();
        rig.pass(&mut endpoint, buf.all(), 1);
        flag.all().write(&[0]);
        rig.app
            .spin_while(Stream::DEFAULT, flag.all().address, 0, Duration::from_secs(10))
            .unwrap();
        rig.pass(&mut endpoint, buf.all(), 2);
        flag.all().write(&[1]);
        assert!(rig.app.finish_spin(Stream::DEFAULT).unwrap(), "the send waited for the kernel");
    });
}

fn a_receive_comes_after_work_that_still_reads_its_buffer(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(SETTINGS);
        for route in [routes::EITHER, routes::PUSH, routes::STAGED, UPLOAD] {
            let (buf, copy) = (route.end(rig), route.end(rig));
            if rig.rank == 0 {
                assert_eq!(send(&mut endpoint, 1, buf.all(), 2).rung(), route.rung);
                continue;
            }
            let (part, len) = (buf.all(), route.len as u64);
            [part, copy.all()].iter().for_each(|part| part.blank());
            part.fill(1);
            endpoint.peek(from(0).tag(2)).unwrap();
            rig.app.keep_busy(Stream::DEFAULT, Duration::from_millis(50)).unwrap();
            rig.app.copy_on(Stream::DEFAULT, copy.all().address, part.address, len).unwrap();
            endpoint.recv(&mut part.after(Stream::DEFAULT), from(0).tag(2)).unwrap();
            rig.app.synchronize(Stream::DEFAULT).unwrap();
            copy.all().check(1);
            part.check(2);
        }
    });
}

/// Such memory is what a copy of a partly registered range, or a host function, works on.
fn plain_host_memory_waits_for_the_stream_that_it_names(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (mut endpoint, flag) = (rig.open(&[]), rig.alloc(Mem::Device, 1));
        let streams = [rig.app.create_stream().unwrap(), Stream::DEFAULT];
        for (seed, len) in [(1, 8), (2, 20 * KIB), (3, MIB)] {
            for (stream, waiter) in streams.into_iter().flat_map(|it| [(it, 0), (it, 1)]) {
                let buf = rig.alloc(Mem::Host, len);
                let part = buf.all();
                if rig.rank != waiter {
                    rig.pass(&mut endpoint, part, seed);
                    continue;
                }
                part.blank();
                flag.all().write(&[0]);
                rig.app.spin_while(stream, flag.all().address, 0, Duration::from_secs(10)).unwrap();
                let mut request = match waiter {
                    0 => endpoint.isend(part.after(stream), to(1).tag(seed)),
                    _ => endpoint.irecv(part.after(stream), from(0).tag(seed)),
                };
                assert!(endpoint.wait_for(&mut request, Duration::from_millis(30)).is_none());
                part.check_blank();
                part.fill([seed, 0][waiter]);
                flag.all().write(&[1]);
                endpoint.wait(&mut request).unwrap();
                part.check(seed);
            }
        }
    });
}

fn a_send_goes_out_when_its_stream_is_done_with_no_further_call(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (mut endpoint, stream) = (rig.open(SETTINGS), rig.app.create_stream().unwrap());
        for (byte, route) in (1..).zip([routes::EITHER, routes::PULL, routes::VMM_PULL]) {
            let buf = route.end(rig);
            let part = buf.all();
            part.blank();
            if rig.rank == 0 {
                rig.app.slow_fill(stream, part.address, part.len as u64, byte).unwrap();
                let mut request = endpoint.isend(part.after(stream), to(1));
                rig.meet();
                endpoint.wait(&mut request).unwrap();
            } else {
                assert_eq!(endpoint.recv(&mut part.raw(), from(0)).unwrap().rung(), route.rung);
                rig.meet();
            }
            part.check_bytes(&vec![byte; part.len]);
        }
    });
}

fn a_timeout_names_the_busy_stream_and_loses_nothing(gpu: Gpu) {
    const SOON: Duration = Duration::from_millis(50);
    gpu.ranks(2, |rig| {
        let (own, flag) = (rig.app.create_stream().unwrap(), rig.alloc(Mem::Device, 1));
        let names = [format!("stream {:p} of GPU 0", own.as_raw()), "the default stream".into()];
        for (route, waiter) in [(routes::PULL, 0), (routes::PULL, 1), (UPLOAD, 1)] {
            for (stream, name) in [own, Stream::DEFAULT].into_iter().zip(&names) {
                // A new endpoint has no import that could close under the spinning kernel.
                let (mut endpoint, buf) = (rig.open(SETTINGS), route.end(rig));
                let part = buf.all();
                if rig.rank == waiter {
                    flag.all().write(&[0]);
                    rig.app.spin_while(stream, flag.all().address, 0, 200 * SOON).unwrap();
                    let mut raw = if stream == own { part.after(own) } else { part.raw() };
                    let error = match waiter {
                        0 => endpoint.send(&raw, to(1).tag(1).timeout(SOON)),
                        _ => endpoint
                            .peek(from(0).tag(1))
                            .and_then(|_| endpoint.recv(&mut raw, from(0).tag(1).timeout(SOON))),
                    };
                    let error = error.unwrap_err();
                    assert_eq!(error.kind(), ErrorKind::TimedOut);
                    assert!(error.to_string().contains(name), "{error}");
                    flag.all().write(&[1]);
                    assert!(rig.app.finish_spin(stream).unwrap());
                }
                if waiter == 0 {
                    rig.meet();
                }
                assert_eq!(rig.pass(&mut endpoint, part, 1).rung(), route.rung);
            }
        }
    });
}

fn a_timeout_says_that_the_senders_stream_was_busy(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (mut endpoint, flag) = (rig.open(&[]), rig.alloc(Mem::Device, 1));
        let buf = routes::PULL.end(rig);
        let part = buf.all();
        if rig.rank == 0 {
            part.fill(1);
            flag.all().write(&[0]);
            rig.app
                .spin_while(Stream::DEFAULT, flag.all().address, 0, Duration::from_secs(10))
                .unwrap();
            let mut request = endpoint.isend(part.raw(), to(1).tag(1));
            rig.meet();
            flag.all().write(&[1]);
            eventually("the send ended", || {
                endpoint.test(&mut request).map(Result::unwrap).is_some()
            });
        } else {
            endpoint.peek(from(0).tag(1)).unwrap();
            let soon = from(0).tag(1).timeout(Duration::from_millis(50));
            let error = endpoint.recv(&mut part.raw(), soon).unwrap_err();
            assert!(error.to_string().contains("waiting for a busy GPU stream"), "{error}");
            rig.meet();
            assert_eq!(recv(&mut endpoint, 0, part, 1).rung(), Rung::GpuIpc);
        }
    });
}

on_both_drivers!(
    a_send_waits_for_the_stream_that_it_names,
    a_receive_waits_for_the_stream_that_it_names,
    a_send_straight_after_a_blocking_copy_carries_the_new_bytes,
    both_buffers_are_free_the_moment_a_transfer_completes,
    a_blocking_copy_is_waited_for_however_long_its_queue,
    marked_memory_does_not_wait_for_unrelated_kernels,
    a_receive_comes_after_work_that_still_reads_its_buffer,
    plain_host_memory_waits_for_the_stream_that_it_names,
    a_send_goes_out_when_its_stream_is_done_with_no_further_call,
    a_timeout_names_the_busy_stream_and_loses_nothing,
    a_timeout_says_that_the_senders_stream_was_busy,
);
