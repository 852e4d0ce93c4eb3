//! The first copy of a staged message starts with its offer, whatever becomes of that.

use std::time::Duration;

use nearwire::sim::{Call, SimDriver};
use nearwire::{Endpoint, ErrorKind, RawBuffer, Request, Rung, from, to};

use crate::buf::{Buf, Mem};
use crate::rig::{Gpu, KIB, MIB, Rig, linger, recv, simulate};

/// Stages a message, so that rank 0 expects the same of the one that it then offers, with tag 1.
fn offer(rig: &Rig, endpoint: &mut Endpoint, buf: &Buf) -> Option<Request<RawBuffer>> {
    assert_eq!(rig.pass(endpoint, buf.all(), 0).rung(), Rung::Staged);
    (rig.rank == 0).then(|| {
        buf.all().fill(1);
        // Its periodic checks are overdue then.
        std::thread::sleep(Duration::from_millis(30));
        endpoint.isend(ready(buf), to(1).tag(1))
    })
}

/// With no wait for a stream, which would keep the copy from starting.
fn ready(buf: &Buf) -> RawBuffer {
    buf.all().read();
    buf.all().raw().ready()
}

#[test]
fn a_prompt_receive_takes_the_copy_over_and_a_late_one_has_it_made_again() {
    simulate(
        2,
        |_| SimDriver::builder(),
        |rig| {
            let (mut endpoint, buf) = (rig.open(&[]), rig.alloc(Mem::Pool, 64 * KIB));
            for is_late in [false, true] {
                let Some(mut request) = offer(rig, &mut endpoint, &buf) else {
                    rig.meet();
                    endpoint.peek(from(0).tag(1)).unwrap();
                    buf.all().blank();
                    let mut request = endpoint.irecv(ready(&buf), from(0).tag(1));
                    rig.meet();
                    assert_eq!(endpoint.wait(&mut request).unwrap().rung(), Rung::Staged);
                    buf.all().check(1);
                    continue;
                };
                let copies = rig.sim().calls(Call::Copy);
                if is_late {
                    linger(&mut endpoint, Duration::from_millis(100));
                }
                rig.meet();
                rig.meet();
                endpoint.wait(&mut request).unwrap();
                assert_eq!(rig.sim().calls(Call::Copy) - copies, u64::from(is_late));
            }
        },
    );
}

fn guess_wrongly(rig: &Rig) {
    let mut endpoint = rig.open(&[("rungs", "-gpu-bounce")]);
    for len in [KIB, 200 * KIB, 3 * MIB + 1] {
        let buf = rig.alloc(Mem::Pool, len);
        // The receiver has another kind of memory, or too little, or takes a later message first.
        for (mem, room, rung) in [
            (Mem::Device, len, Rung::GpuIpc),
            (Mem::Host, len, Rung::Staged),
            (Mem::Pool, len / 2, Rung::Staged),
        ] {
            let target = rig.alloc(mem, room);
            let request = offer(rig, &mut endpoint, &buf);
            assert_eq!(
                rig.pass(&mut endpoint, rig.alloc(Mem::Pool, len).all(), 2).rung(),
                Rung::Staged
            );
            match request {
                Some(mut request) => {
                    assert_eq!(endpoint.wait(&mut request).unwrap().rung(), rung)
                }
                None if room == len => {
                    assert_eq!(recv(&mut endpoint, 0, target.all(), 1).rung(), rung)
                }
                None => {
                    target.all().blank();
                    let error = endpoint.recv(&mut target.all().raw(), from(0).tag(1)).unwrap_err();
                    assert_eq!(error.kind(), ErrorKind::Truncated);
                    target.all().check_bytes(&crate::support::pattern(1, len)[..room]);
                }
            }
        }
    }
}

fn a_wrong_guess_costs_no_message(gpu: Gpu) {
    gpu.ranks(2, guess_wrongly);
}

#[test]
fn a_wrong_guess_costs_no_message_under_mps() {
    simulate(2, |_| SimDriver::builder().mps(), guess_wrongly);
}

fn a_cancel_waits_for_the_copy_and_the_next_message_is_its_own(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let mut endpoint = rig.open(&[]);
        for len in [KIB, 200 * KIB] {
            let buf = rig.alloc(Mem::Pool, len);
            if let Some(mut request) = offer(rig, &mut endpoint, &buf) {
                endpoint.cancel(&request).unwrap();
                assert_eq!(endpoint.wait(&mut request).unwrap_err().kind(), ErrorKind::Cancelled);
            }
            drop(buf);
            assert_eq!(
                rig.pass(&mut endpoint, rig.alloc(Mem::Pool, len).all(), 2).rung(),
                Rung::Staged
            );
        }
    });
}

on_both_drivers!(
    a_wrong_guess_costs_no_message,
    a_cancel_waits_for_the_copy_and_the_next_message_is_its_own,
);
