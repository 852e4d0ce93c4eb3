//! Truncation, cancelling, timeouts and death on each route.

use std::time::Duration;

use nearwire::{ErrorKind, Rung, from, to};

use crate::buf::Mem;
use crate::rig::{Gpu, MIB, eventually, recv, send};
use crate::routes::{self, ANNOUNCED, Route, SETTINGS, UPLOAD};
use crate::support::Cast;

fn a_short_buffer_gets_what_fits(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(SETTINGS);
        for route in ANNOUNCED.into_iter().chain([UPLOAD]) {
            let buf = route.end(rig);
            for room in [route.len - 1, route.len / 2, 100, 0] {
                let status = if rig.rank == 0 {
                    send(&mut endpoint, 1, buf.all(), 1)
                } else {
                    let part = buf.part(0, room);
                    part.blank();
                    let error = endpoint.recv(&mut part.raw(), from(0).tag(1)).unwrap_err();
                    assert_eq!(error.kind(), ErrorKind::Truncated, "{route:?}: {error}");
                    part.check(1);
                    error.status().unwrap()
                };
                assert_eq!(status.len(), route.len);
                assert!(room <= 100 || status.rung() == route.rung, "{route:?}: {status:?}");
            }
            assert_eq!(rig.pass(&mut endpoint, buf.all(), 2).rung(), route.rung);
        }
    });
}

fn a_cancelled_receive_leaves_its_message_and_its_buffer_alone(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (mut endpoint, mut cancelled) = (rig.open(SETTINGS), 0);
        for route in ANNOUNCED.into_iter().chain([UPLOAD]) {
            let [first, second] = [(); 2].map(|()| route.end(rig));
            for polls in [0, 1, 2, 3, 5, 8, 30] {
                if rig.rank == 0 {
                    assert_eq!(send(&mut endpoint, 1, first.all(), polls).rung(), route.rung);
                    continue;
                }
                first.all().blank();
                endpoint.peek(from(0).tag(polls)).unwrap();
                let mut request = endpoint.irecv(first.all().raw(), from(0).tag(polls));
                (0..polls).for_each(|_| endpoint.progress().unwrap());
                endpoint.cancel(&request).unwrap();
                let Err(error) = endpoint.wait(&mut request) else {
                    first.all().check(polls);
                    continue;
                };
                assert_eq!(error.kind(), ErrorKind::Cancelled, "{route:?}: {error}");
                cancelled += 1;
                first.all().blank();
                assert_eq!(recv(&mut endpoint, 0, second.all(), polls).rung(), route.rung);
                first.all().check_blank();
            }
        }
        assert!(rig.rank == 0 || cancelled > 0);
    });
}

fn a_cancelled_send_arrives_whole_or_fails_on_both_sides(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (mut endpoint, mut cancelled) = (rig.open(SETTINGS), 0);
        for route in ANNOUNCED {
            let buf = route.end(rig);
            let part = buf.all();
            for polls in [0, 1, 3, 8, 100] {
                let mut request = if rig.rank == 0 {
                    part.fill(polls);
                    endpoint.isend(part.raw(), to(1).tag(polls))
                } else {
                    part.blank();
                    endpoint.peek(from(0).tag(polls)).unwrap();
                    endpoint.irecv(part.raw(), from(0).tag(polls))
                };
                rig.meet();
                if rig.rank == 0 {
                    (0..polls).for_each(|_| endpoint.progress().unwrap());
                    endpoint.cancel(&request).unwrap();
                }
                let result = endpoint.wait(&mut request);
                match (&result, rig.rank) {
                    (_, 0) => part.blank(),
                    (Ok(_), _) => part.check(polls),
                    (Err(_), _) => {}
                }
                cancelled += usize::from(result.is_err());
                let said = result.map(|it| it.rung()).map_err(|it| it.kind());
                let said = rig.gather(&format!("{said:?}"));
                let whole = vec![format!("Ok({:?})", route.rung); 2];
                let failed = ["Err(Cancelled)", "Err(Withdrawn)"];
                assert!(said == whole || said == failed, "{route:?} after {polls}: {said:?}");
            }
            assert_eq!(rig.pass(&mut endpoint, part, 1000).rung(), route.rung);
        }
        assert!(cancelled > 0);
    });
}

fn a_timeout_loses_no_message(gpu: Gpu) {
    const SOON: Duration = Duration::from_millis(20);
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(SETTINGS);
        for route in ANNOUNCED {
            let buf = route.end(rig);
            let part = buf.all();
            if rig.rank == 0 {
                let error = endpoint.send(&part.raw(), to(1).tag(1).timeout(SOON)).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::TimedOut);
                part.fill(1);
                let mut request = endpoint.isend(part.raw(), to(1).tag(1));
                rig.meet();
                rig.meet();
                assert_eq!(endpoint.wait(&mut request).unwrap().rung(), route.rung);
                continue;
            }
            part.blank();
            rig.meet();
            let result = endpoint.recv(&mut part.raw(), from(0).tag(1).timeout(SOON));
            rig.meet();
            let status = result.unwrap_or_else(|error| {
                assert_eq!(error.kind(), ErrorKind::TimedOut, "{route:?}: {error}");
                recv(&mut endpoint, 0, part, 1)
            });
            assert_eq!(status.rung(), route.rung);
            part.check(1);
        }
    });
}

/// Rank 0 deals with one victim for each route, and then with rank 1, which lives.
fn kill_on_each_route(gpu: Gpu, victims_send: bool) {
    use routes::{BOUNCE, EITHER, FROM_HOST, POOL_PULL, PULL, PUSH, TO_HOST, VMM_PULL};
    let large = |route, mib| Route { len: mib * MIB, ..route };
    let plan = [EITHER, PULL, PUSH, VMM_PULL, POOL_PULL];
    let plan = [&plan[..], &[large(BOUNCE, 70), large(TO_HOST, 20), large(FROM_HOST, 20)]].concat();
    let cast = (2..plan.len() + 2).fold(Cast::new(plan.len() + 2), Cast::mortal);
    gpu.cast(cast, |rank| {
        let rig = gpu.rig(rank);
        let mut endpoint = rig.open(SETTINGS);
        let sends = victims_send == (rig.rank != 0);
        let own = (2..).zip(&plan).filter(|(victim, _)| [0, *victim].contains(&rig.rank));
        rig.meet();
        for (victim, route) in own {
            let buf = rig.alloc(if sends { route.source } else { route.target }, route.len);
            let (part, peer) = (buf.all(), victim - rig.rank);
            let mut request = if sends {
                part.fill(1);
                let request = endpoint.isend(part.raw(), to(peer));
                rig.take(&format!("matched-{victim}"));
                request
            } else {
                part.blank();
                endpoint.peek(from(peer)).unwrap();
                let request = endpoint.irecv(part.raw(), from(peer));
                rig.post(&format!("matched-{victim}"), &[]);
                request
            };
            // Each side takes a few steps, so that the death finds claims and loans outstanding.
            if rig.rank == 0 {
                (0..3).for_each(|_| endpoint.progress().unwrap());
                rig.post(&format!("begun-{victim}"), &[]);
                rig.take(&format!("dying-{victim}"));
            } else {
                rig.take(&format!("begun-{victim}"));
                (0..2).for_each(|_| endpoint.progress().unwrap());
                rig.post(&format!("dying-{victim}"), &[]);
                rig.die();
            }
            match endpoint.wait(&mut request) {
                Ok(status) => {
                    assert_eq!((status.rung(), route.rung), (Rung::GpuIpc, Rung::GpuIpc));
                    if !sends {
                        part.check(1);
                    }
                }
                Err(error) => assert_eq!(error.kind(), ErrorKind::PeerLost, "{route:?}: {error}"),
            }
        }
        eventually("the dead peers' memory was closed", || {
            endpoint.progress().unwrap();
            rig.imports() == 0
        });
        for route in ANNOUNCED {
            assert_eq!(rig.pass(&mut endpoint, route.end(&rig).all(), 2).rung(), route.rung);
        }
    });
}

/// The mapping outlives the sender, so the copy itself succeeds.
#[test]
fn a_sender_that_dies_under_a_pull_from_open_memory_is_lost() {
    Cast::new(2).mortal(0).run(|rank| {
        let rig = Gpu::Simulated.rig(rank);
        let (mut endpoint, buf) = (rig.open(SETTINGS), routes::SMALL_PULL.end(&rig));
        rig.pass(&mut endpoint, buf.all(), 1);
        if rig.rank == 0 {
            let _request = endpoint.isend(buf.all().raw(), to(1));
            rig.post("pid", &std::process::id().to_le_bytes());
            rig.take("claimed");
            rig.die();
        }
        let pid = u32::from_le_bytes(rig.take("pid").try_into().unwrap());
        endpoint.peek(from(0)).unwrap();
        let mut request = endpoint.irecv(buf.all().raw(), from(0));
        rig.post("claimed", &[]);
        eventually("the sender was dead", || {
            std::fs::read_dir(format!("/proc/{pid}/task")).map_or(0, Iterator::count) <= 1
        });
        assert_eq!(endpoint.wait(&mut request).unwrap_err().kind(), ErrorKind::PeerLost);
    });
}

fn a_sender_killed_in_mid_transfer_never_gives_wrong_bytes(gpu: Gpu) {
    kill_on_each_route(gpu, true);
}

fn a_receiver_killed_in_mid_transfer_releases_its_sender(gpu: Gpu) {
    kill_on_each_route(gpu, false);
}

fn a_send_holds_its_buffer_and_an_early_exit_is_an_error(gpu: Gpu) {
    gpu.cast(Cast::new(2).mortal(0), |rank| {
        let rig = gpu.rig(rank);
        let (mut endpoint, buf) = (rig.open(&[]), rig.alloc(Mem::Device, MIB));
        // This leaves the handle open, so the second message could be read after the exit.
        assert_eq!(rig.pass(&mut endpoint, buf.all(), 1).rung(), Rung::GpuIpc);
        if rig.rank == 0 {
            let mut request = endpoint.isend(buf.all().raw(), to(1).tag(2));
            assert!(endpoint.wait_for(&mut request, Duration::from_millis(50)).is_none());
            rig.meet();
            rig.die();
        }
        endpoint.peek(from(0).tag(2)).unwrap();
        rig.meet();
        for tag in [3, 2] {
            let error = endpoint.recv(&mut buf.all().raw(), from(0).tag(tag)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
        }
    });
}

on_both_drivers!(
    a_short_buffer_gets_what_fits,
    a_cancelled_receive_leaves_its_message_and_its_buffer_alone,
    a_cancelled_send_arrives_whole_or_fails_on_both_sides,
    a_timeout_loses_no_message,
    a_sender_killed_in_mid_transfer_never_gives_wrong_bytes,
    a_receiver_killed_in_mid_transfer_releases_its_sender,
    a_send_holds_its_buffer_and_an_early_exit_is_an_error,
);
