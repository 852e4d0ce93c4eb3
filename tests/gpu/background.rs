//! GPU buffers that the library's own thread moves.

use std::thread;
use std::time::Duration;

use nearwire::sim::{Call, SimDriver};
use nearwire::{ErrorKind, Rung, from, to};

use crate::buf::Mem;
use crate::rig::{Gpu, MIB, eventually, simulate};
use crate::support::block_on;

const WAYS: [(Mem, Mem, usize, Rung); 5] = [
    (Mem::Device, Mem::Device, 2 * MIB, Rung::GpuIpc),
    (Mem::Pool, Mem::PrivateVmm, 7 * MIB, Rung::GpuBounce),
    (Mem::Device, Mem::Host, 3 * MIB, Rung::Staged),
    (Mem::Host, Mem::Device, 3 * MIB, Rung::Staged),
    (Mem::Host, Mem::Device, 100, Rung::Inline),
];

fn the_progress_thread_serves_a_sender_that_makes_no_call(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(&[("progress_thread", ["on", "off"][rig.rank])]);
        for (seed, (source, target, len, rung)) in (0..).zip(WAYS) {
            let buf = rig.ends(source, target, len);
            if rig.rank == 1 {
                assert_eq!(rig.pass(&mut endpoint, buf.all(), seed).rung(), rung);
                rig.meet();
                continue;
            }
            buf.all().fill(seed);
            let mut send = endpoint.isend(buf.all().raw(), to(1).tag(seed));
            rig.meet();
            assert_eq!(endpoint.wait(&mut send).unwrap().rung(), rung);
        }
    });
}

fn a_dropped_future_passes_its_message_on_from_any_memory(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let endpoint = rig.open(&[]).into_shared();
        let mut dropped = Vec::new();
        for (seed, (source, target, len, rung)) in (0..).zip(WAYS) {
            let buf = rig.ends(source, target, len);
            if rig.rank == 0 {
                buf.all().fill(seed);
                let (sent, _) = block_on(endpoint.send_async(buf.all().raw(), to(1)));
                assert_eq!(sent.unwrap().rung(), rung);
                continue;
            }
            let future = endpoint.recv_async(buf.all().raw(), from(0));
            eventually("it arrived", || endpoint.counters().unwrap().received() > seed);
            drop(future);
            dropped.push(buf);
            let next = rig.alloc([Mem::Host, Mem::Device][seed as usize % 2], len);
            next.all().blank();
            let (received, _) = block_on(endpoint.recv_async(next.all().raw(), from(0)));
            assert_eq!(received.unwrap().rung(), rung);
            next.all().check(seed);
        }
        drop(endpoint);
    });
}

#[test]
fn a_future_keeps_its_buffer_past_closing_while_a_peer_copies_from_it() {
    let driver = |rank| SimDriver::builder().lateness([0, 30][rank]);
    simulate(2, driver, |rig| {
        let (mut endpoint, buf) =
            (rig.open(&[]), rig.alloc([Mem::Device, Mem::Managed][rig.rank], MIB));
        if rig.rank == 1 {
            let copies = || rig.sim().calls(Call::Copy) + rig.sim().calls(Call::Launch);
            let mut receive = endpoint.irecv(buf.all().raw(), from(0));
            eventually("it began to copy", || endpoint.poll().is_ok() && copies() != 0);
            rig.meet();
            rig.meet();
            return drop(endpoint.wait(&mut receive));
        }
        let endpoint = endpoint.into_shared();
        let send = endpoint.send_async(buf.all().raw(), to(1));
        rig.meet();
        let (send, closing) =
            (thread::spawn(|| block_on(send)), thread::spawn(|| endpoint.abort()));
        thread::sleep(Duration::from_millis(200));
        assert!(!send.is_finished());
        rig.meet();
        assert_eq!(send.join().unwrap().0.unwrap_err().kind(), ErrorKind::Withdrawn);
        closing.join().unwrap();
    });
}

on_both_drivers!(
    the_progress_thread_serves_a_sender_that_makes_no_call,
    a_dropped_future_passes_its_message_on_from_any_memory,
);
