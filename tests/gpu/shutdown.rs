//! Closing is clean in any order, also after the driver has gone.
#![allow(unsafe_code, reason = "resets the GPU, and registers an exit handler")]

use std::sync::Mutex;

use nearwire::sim::Live;
use nearwire::{Endpoint, ErrorKind, from, to};

use crate::buf::Buf;
use crate::rig::{Gpu, Rig, eventually};
use crate::routes::{ANNOUNCED, SETTINGS, UPLOAD};
use crate::support::Cast;

/// Leaves the endpoint with everything that it can hold: imports, pins, streams and buffers.
fn use_every_route(rig: &Rig, endpoint: &mut Endpoint) -> Vec<Buf> {
    let pass = |route: crate::routes::Route| {
        let buf = route.end(rig);
        assert_eq!(rig.pass(endpoint, buf.all(), 1).rung(), route.rung, "{route:?}");
        buf
    };
    let bufs = ANNOUNCED.into_iter().chain([UPLOAD]).map(pass).collect();
    rig.meet();
    bufs
}

fn silently(gpu: Gpu, body: impl FnOnce(&Rig)) {
    let logs = gpu.cast(Cast::new(2), |rank| body(&gpu.rig(rank)));
    logs.into_iter().for_each(|logs| assert_eq!(logs, ["", ""]));
}

fn assert_nothing_is_left(rig: &Rig) {
    eventually("every import was closed", || rig.imports() == 0);
    rig.sim.iter().for_each(|sim| assert_eq!(sim.live(), Live::default()));
}

fn buffers_and_endpoints_may_go_in_any_order(gpu: Gpu) {
    silently(gpu, |rig| {
        for (first, buffers_first) in [(0, false), (0, true), (1, false), (1, true)] {
            let mut endpoint = rig.open(SETTINGS);
            let mut bufs = use_every_route(rig, &mut endpoint);
            if rig.rank != first {
                rig.meet();
            }
            if buffers_first {
                bufs.clear();
            }
            drop((endpoint, bufs));
            if rig.rank == first {
                rig.meet();
            }
            assert_nothing_is_left(rig);
        }
    });
}

fn an_endpoint_may_close_with_transfers_under_way(gpu: Gpu) {
    silently(gpu, |rig| {
        for (closer, polls) in [(0, 0), (1, 0), (0, 4), (1, 4)] {
            let (mut endpoint, bufs) = (rig.open(SETTINGS), ANNOUNCED.map(|route| route.end(rig)));
            let mut requests = bufs.each_ref().map(|buf| {
                if rig.rank == 0 {
                    buf.all().fill(1);
                    endpoint.isend(buf.all().raw(), to(1))
                } else {
                    buf.all().blank();
                    endpoint.irecv(buf.all().raw(), from(0))
                }
            });
            rig.meet();
            if rig.rank == closer {
                (0..polls).for_each(|_| endpoint.progress().unwrap());
                drop(endpoint);
                bufs.iter().for_each(|buf| buf.all().blank());
                rig.meet();
                bufs.iter().for_each(|buf| buf.all().check_blank());
            } else {
                for (request, buf) in requests.iter_mut().zip(&bufs) {
                    match endpoint.wait(request).map_err(|error| error.kind()) {
                        Ok(_) if rig.rank == 1 => buf.all().check(1),
                        Ok(_) | Err(ErrorKind::PeerLost | ErrorKind::Withdrawn) => {}
                        Err(other) => panic!("{other:?} for {}", buf.all()),
                    }
                }
                rig.meet();
                drop(endpoint);
            }
            assert_nothing_is_left(rig);
        }
    });
}

fn an_endpoint_survives_a_reset_and_may_close_after_one(gpu: Gpu) {
    silently(gpu, |rig| {
        let mut endpoint = rig.open(SETTINGS);
        for _ in 0..2 {
            std::mem::forget(use_every_route(rig, &mut endpoint));
            // SAFETY: the buffers have been forgotten, and no operation is pending.
            unsafe { rig.app.reset() }.unwrap();
            rig.meet();
        }
        drop(endpoint);
        rig.sim.iter().for_each(|sim| assert_eq!(sim.live(), Live::default()));
    });
}

#[test]
fn an_endpoint_may_close_after_the_driver_has_gone() {
    silently(Gpu::Simulated, |rig| {
        let mut endpoint = rig.open(SETTINGS);
        let _bufs = use_every_route(rig, &mut endpoint);
        rig.sim().shut_down();
        endpoint.barrier().unwrap();
        drop(endpoint);
        assert_nothing_is_left(rig);
    });
}

fn an_endpoint_may_close_in_an_exit_handler_or_never(gpu: Gpu) {
    static LEFT: Mutex<Option<Endpoint>> = Mutex::new(None);
    extern "C" fn close() {
        drop(LEFT.lock().unwrap().take());
    }
    let logs = gpu.cast(Cast::new(2), |rank| {
        if rank.rank == 0 {
            // SAFETY: it is a plain function. It comes before the driver's handler, so it runs after.
            assert_eq!(unsafe { libc::atexit(close) }, 0);
        }
        let rig = gpu.rig(rank);
        let mut endpoint = rig.open(SETTINGS);
        std::mem::forget(use_every_route(&rig, &mut endpoint));
        *LEFT.lock().unwrap() = Some(endpoint);
    });
    logs.into_iter().for_each(|logs| assert_eq!(logs, ["", ""]));
}

on_both_drivers!(
    buffers_and_endpoints_may_go_in_any_order,
    an_endpoint_may_close_with_transfers_under_way,
    an_endpoint_survives_a_reset_and_may_close_after_one,
    an_endpoint_may_close_in_an_exit_handler_or_never,
);
