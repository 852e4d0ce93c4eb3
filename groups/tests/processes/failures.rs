//! What goes wrong is named on every rank, and frees every stream.

use std::thread;
use std::time::Duration;

use nearwire::ErrorKind::{self, BadBuffer, Cancelled, InvalidInput, PeerLost, TimedOut};
use nearwire::{Layout, RawBuffer};
use nearwire_groups::{ChannelOptions, ChannelRung};

use crate::buf::{Buf, Mem, raw};
use crate::rig::{Gpu, KIB, MIB, Rig, eventually};
use crate::station::{Station, each_way};

on_both_drivers!(
    lengths_that_disagree,
    refused_calls,
    an_abort,
    a_timeout,
    a_peer_that_closes_with_work_queued_for_it,
    a_message_that_is_never_received,
    a_rank_may_leave_while_the_others_go_on,
    closing_an_endpoint_waits_for_its_channel,
);

/// Queues receives that rank 0 will never serve, directly or through the rank before.
fn queue_work(station: &Station, buffer: &Buf) {
    for _ in 0..30 {
        // A blocking call, or a late one, has the error at once.
        let _ = station.recv(buffer.all().raw(), station.rank() - 1, station.stream);
    }
}

/// Rank 0 does `harm` while the two others have work queued.
fn on_each_rung(rig: &Rig, (kind, words): (ErrorKind, &str), harm: impl Fn(&Station)) {
    for rung in ChannelRung::ALL {
        let station = Station::with(rig, &ChannelOptions::new().highest(rung).peers(&[1]));
        let buffer = station.device(100 * KIB);
        rig.meet();
        if rig.rank == 0 {
            thread::sleep(Duration::from_millis(30));
            harm(&station);
            eventually("it fails", || station.check().is_err());
        } else {
            queue_work(&station, &buffer);
        }
        station.expect_failure(kind, words);
        station.close().unwrap();
        rig.meet();
    }
}

fn lengths_that_disagree(gpu: Gpu) {
    each_way(gpu, 3, |rig| {
        let source = rig.alloc(Mem::Device, 40 * MIB);
        for (len, text) in [(0, "0 bytes"), (100 * KIB - 1, "102399 bytes"), (40 * MIB, "40 MiB")] {
            let words = format!("rank 0 sent {text} to rank 1, whose receive is of 100 KiB");
            on_each_rung(rig, (InvalidInput, &words), |station| {
                let _ = station.send(source.part(0, len).raw(), 1, station.stream);
            });
        }
    });
}

#[allow(unsafe_code, reason = "hands raw pointers to the library")]
fn refused_calls(gpu: Gpu) {
    each_way(gpu, 3, |rig| {
        let (device, host) = (rig.alloc(Mem::Device, KIB), rig.alloc(Mem::Host, KIB));
        let broadcast = Layout::strided(8, &[4], &[0]).unwrap();
        // SAFETY: it is refused.
        let broadcast = unsafe { RawBuffer::with_layout(device.base as _, &broadcast) };
        let cases = [
            (
                device.all().raw(),
                3,
                InvalidInput,
                "receive from rank 3: the channel has only 3 ranks",
            ),
            (device.all().raw(), 2, InvalidInput, "neither of the two named the other"),
            (host.all().raw(), 1, BadBuffer, "which are ordinary host memory"),
            (raw(device.base, 1 << 30), 1, BadBuffer, "run past their device allocation"),
            (broadcast, 1, InvalidInput, "overlaps itself"),
        ];
        for (buffer, peer, kind, words) in cases {
            on_each_rung(rig, (kind, words), |station| {
                let why = station.recv(buffer, peer, station.stream).unwrap_err();
                assert!(why.reason().contains("a call of rank 0 was refused"), "{why}");
            });
        }
    });
}

fn an_abort(gpu: Gpu) {
    each_way(gpu, 3, |rig| {
        on_each_rung(rig, (Cancelled, "rank 0 has aborted it"), |it| it.abort())
    });
}

fn a_timeout(gpu: Gpu) {
    each_way(gpu, 3, |rig| {
        on_each_rung(rig, (TimedOut, "rank 0 gave up waiting"), |station| {
            let buffer = station.device(8);
            match station.rung() {
                ChannelRung::Blocking => {
                    rig.app.keep_busy(station.stream, Duration::from_millis(300)).unwrap()
                }
                _ => drop(station.recv(buffer.all().raw(), 1, station.stream).unwrap()),
            }
            station.synchronize(station.stream, Some(Duration::from_millis(20))).unwrap_err();
        });
    });
}

fn a_peer_that_closes_with_work_queued_for_it(gpu: Gpu) {
    each_way(gpu, 3, |rig| {
        for rung in ChannelRung::ALL {
            let station = Station::on(rig, rung);
            let buffer = station.device(KIB);
            rig.meet();
            if rig.rank == 0 {
                thread::sleep(Duration::from_millis(30));
                let _ = station.close();
                assert_eq!(station.check().unwrap_err().kind(), ErrorKind::Withdrawn);
            } else {
                queue_work(&station, &buffer);
                assert_eq!(station.expect_failure(PeerLost, "rank 0 has closed").peer(), Some(0));
            }
            rig.meet();
        }
    });
}

fn a_message_that_is_never_received(gpu: Gpu) {
    const WORDS: &str =
        "rank 1 has closed the channel, and a message between it and rank 0 is left";
    each_way(gpu, 2, |rig| {
        for rung in [ChannelRung::DeviceSlots, ChannelRung::HostSlots] {
            for closes_first in [true, false] {
                let station = Station::on(rig, rung);
                let buffer = station.device(8);
                if closes_first && rig.rank == 1 {
                    station.close().unwrap();
                }
                rig.meet();
                if rig.rank == 0 {
                    station.send(buffer.all().raw(), 1, station.stream).unwrap();
                    if closes_first {
                        station.expect_failure(PeerLost, WORDS);
                    } else {
                        station.finish();
                    }
                }
                rig.meet();
                if !closes_first && rig.rank == 1 {
                    assert!(station.close().unwrap_err().reason().contains(WORDS));
                }
                rig.meet();
                assert!(station.check().is_err());
            }
        }
    });
}

fn a_rank_may_leave_while_the_others_go_on(gpu: Gpu) {
    each_way(gpu, 3, |rig| {
        let station = Station::new(rig);
        let buffer = station.device(50 * KIB);
        let (part, stream) = (buffer.all(), station.stream);
        part.blank();
        match rig.rank {
            0 => {
                part.fill(7);
                station.send(part.raw(), 1, stream).unwrap();
                station.close().unwrap();
                drop(station);
                return rig.post("gone", b"");
            }
            1 => {
                rig.take("gone");
                thread::sleep(Duration::from_millis(200));
                station.recv(part.raw(), 0, stream).unwrap();
                station.send(part.raw(), 2, stream).unwrap();
            }
            _ => drop(station.recv(part.raw(), 1, stream).unwrap()),
        }
        station.finish();
        part.check(7);
    });
}

fn closing_an_endpoint_waits_for_its_channel(gpu: Gpu) {
    each_way(gpu, 2, |rig| {
        let station = Station::new(rig);
        let buffers = [(); 2].map(|()| station.device(MIB));
        let [source, target] = buffers.each_ref().map(|it| it.all());
        source.fill(rig.rank as u64);
        target.blank();
        thread::sleep(Duration::from_millis(100) * rig.rank as u32);
        station.shift(source, target, station.stream);
        let Station { channel, endpoint, .. } = station;
        endpoint.close().unwrap();
        target.check(rig.other() as u64);
        assert!(channel.check().unwrap_err().reason().contains("has been closed"));
    });
}
