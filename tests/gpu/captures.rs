//! No graph capture notices the library, and no transfer notices a capture.

use std::sync::Barrier;
use std::thread;

use nearwire::{ErrorKind, from, to};

use crate::buf::Mem;
use crate::rig::{Gpu, MIB, Rig, eventually};
use crate::routes::{self, ANNOUNCED, SETTINGS, UPLOAD};

/// Runs `work` during the capture of each kind of stream, on this thread and on another.
fn during_captures(rig: &Rig, mut work: impl FnMut()) {
    for stream in [rig.app.create_stream(), rig.app.create_blocking_stream()].map(Result::unwrap) {
        rig.app.begin_capture(stream).unwrap();
        work();
        rig.app.end_capture(stream).unwrap();

        let (app, step) = (&rig.app, Barrier::new(2));
        thread::scope(|threads| {
            threads.spawn(|| {
                app.begin_capture(stream).unwrap();
                step.wait();
                step.wait();
                app.end_capture(stream).unwrap();
            });
            step.wait();
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(&mut work));
            step.wait();
            outcome.unwrap();
        });
    }
}

fn every_route_is_set_up_used_and_closed_during_a_capture(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let routes: Vec<_> = ANNOUNCED.into_iter().chain([UPLOAD]).collect();
        let bufs: Vec<_> = routes.iter().map(|route| route.end(rig)).collect();
        let stream = rig.app.create_stream().unwrap();
        // The application's own reads and writes would spoil the captures, so they stay outside.
        bufs.iter().for_each(|it| if rig.rank == 0 { it.all().fill(1) } else { it.all().blank() });
        during_captures(rig, || {
            let mut endpoint = rig.open(SETTINGS);
            // Enough for the copy kernel to be loaded.
            for (round, (route, buf)) in
                (0..8).flat_map(|it| [it; 13]).zip(routes.iter().zip(&bufs).cycle())
            {
                let mut raw =
                    if round % 2 == 0 { buf.all().raw() } else { buf.all().after(stream) };
                let status = match rig.rank {
                    0 => endpoint.send(&raw, to(1)),
                    _ => endpoint.recv(&mut raw, from(0)),
                };
                assert_eq!(status.unwrap().rung(), route.rung, "{route:?}");
            }
            rig.meet();
        });
        bufs.iter().filter(|_| rig.rank == 1).for_each(|buf| buf.all().check(1));
    });
}

fn a_lease_ends_during_a_capture(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(&[]);
        let mut bufs = Vec::new();
        for _ in 0..4 {
            bufs.push([Mem::Device, Mem::Vmm].map(|mem| rig.ends(mem, Mem::Pool, MIB)));
        }
        let mut bufs = bufs.iter();
        during_captures(rig, || {
            for buf in bufs.next().unwrap() {
                match rig.rank {
                    0 => endpoint.send(&buf.all().raw(), to(1)),
                    _ => endpoint.recv(&mut buf.all().raw(), from(0)),
                }
                .unwrap();
            }
            assert_eq!(rig.imports() > 0, rig.rank == 1);
            let gpus = rig.app.gpus();
            eventually("all had aged", || (rig.imports(), gpus.counts().exports) == (0, 0));
            rig.meet();
        });
    });
}

fn a_transfer_on_a_capturing_stream_is_refused_and_harms_nothing(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (mut endpoint, stream) = (rig.open(SETTINGS), rig.app.create_stream().unwrap());
        for (route, capturer) in
            [routes::PULL, routes::TO_HOST, UPLOAD].map(|it| [(it, 0), (it, 1)]).concat()
        {
            let buf = route.end(rig);
            if rig.rank == capturer {
                if capturer == 1 {
                    endpoint.peek(from(0).tag(1)).unwrap();
                }
                rig.app.begin_capture(stream).unwrap();
                let error = match capturer {
                    0 => endpoint.send(&buf.all().after(stream), to(1).tag(1)),
                    _ => endpoint.recv(&mut buf.all().after(stream), from(0).tag(1)),
                };
                rig.app.end_capture(stream).unwrap();
                let error = error.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::InvalidInput);
                assert!(error.to_string().contains("being captured into a graph"), "{error}");
            }
            assert_eq!(rig.pass(&mut endpoint, buf.all(), 1).rung(), route.rung);
        }
    });
}

on_both_drivers!(
    every_route_is_set_up_used_and_closed_during_a_capture,
    a_lease_ends_during_a_capture,
    a_transfer_on_a_capturing_stream_is_refused_and_harms_nothing,
);
