//! Buffers that are not what the caller says. Each fails its own message, and nothing else.

use nearwire::sim::Allocator;
use nearwire::{ErrorKind, RawBuffer, Rung, from, to};

use crate::buf::{Buf, Mem, raw};
use crate::rig::{Gpu, MIB, Rig, recv, send};

const LEN: usize = 5000;

/// Runs `case` with each bad buffer, and words that its error must have.
fn with_each_bad_buffer(rig: &Rig, mut case: impl FnMut(RawBuffer, &str)) {
    for allocator in Allocator::ALL.iter().copied().filter(|it| *it != Allocator::Pinned) {
        let address = rig.app.alloc(allocator, 2 * MIB as u64).unwrap();
        case(raw(address + 2 * MIB as u64 - 100, LEN), "run past");
        rig.app.free(address).unwrap();
        // A real pool keeps what has been freed mapped, until it is trimmed.
        if allocator.kind() != nearwire_ipc::Kind::Pool {
            case(raw(address, LEN).gpu(), "freed");
        }
    }
    let host = rig.alloc(Mem::Host, LEN);
    case(host.all().raw().gpu(), "host memory");
    case(raw(0, LEN), "0x0");
}

#[track_caller]
fn assert_bad(error: &nearwire::Error, words: &str) {
    assert_eq!(error.kind(), ErrorKind::BadBuffer, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

/// Makes the library's own allocations first, so that none takes an address that is freed later.
fn warmed_up(rig: &Rig) -> (nearwire::Endpoint, Buf) {
    let (mut endpoint, good) = (rig.open(&[]), rig.alloc(Mem::Device, LEN));
    assert_eq!(rig.pass(&mut endpoint, good.all(), 0).rung(), Rung::GpuIpc);
    (endpoint, good)
}

fn a_bad_send_buffer_fails_the_send_at_once_and_its_receive_too(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (mut endpoint, good) = warmed_up(rig);
        with_each_bad_buffer(rig, |bad, words| {
            if rig.rank == 0 {
                assert_bad(&endpoint.send(&bad, to(1)).unwrap_err(), words);
            }
            rig.meet();
            if rig.rank == 1 {
                good.all().blank();
                assert_bad(&endpoint.recv(&mut good.all().raw(), from(0)).unwrap_err(), words);
                good.all().check_blank();
            }
        });
        assert_eq!(rig.pass(&mut endpoint, good.all(), 1).rung(), Rung::GpuIpc);
    });
}

fn a_bad_receive_buffer_fails_an_announced_send_too(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (mut endpoint, good) = warmed_up(rig);
        with_each_bad_buffer(rig, |mut bad, words| {
            let result = match rig.rank {
                0 => endpoint.send(&good.all().raw(), to(1)),
                _ => endpoint.recv(&mut bad, from(0)),
            };
            assert_bad(&result.unwrap_err(), words);
        });
        assert_eq!(rig.pass(&mut endpoint, good.all(), 1).rung(), Rung::GpuIpc);
    });
}

fn a_bad_receive_buffer_leaves_an_eager_message_for_the_next(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (mut endpoint, good) = warmed_up(rig);
        let (host, mut seed) = (rig.alloc(Mem::Host, 100), 0);
        with_each_bad_buffer(rig, |mut bad, words| {
            seed += 1;
            if rig.rank == 0 {
                assert_eq!(send(&mut endpoint, 1, host.all(), seed).rung(), Rung::Inline);
            } else {
                assert_bad(&endpoint.recv(&mut bad, from(0).tag(seed)).unwrap_err(), words);
                assert_eq!(recv(&mut endpoint, 0, good.part(0, 100), seed).rung(), Rung::Inline);
            }
        });
    });
}

fn an_allocation_that_cannot_fit_names_the_drivers_call(gpu: Gpu) {
    gpu.ranks(1, |rig| {
        let (endpoint, _context) = (rig.open(&[]), rig.alloc(Mem::Device, 1));
        let error = endpoint.alloc_device(0, 1 << 44).unwrap_err();
        let cause = (error.kind(), error.call(), error.code());
        assert_eq!(cause, (ErrorKind::Driver, Some("cuMemAlloc"), Some(2)), "{error}");
        assert_eq!(endpoint.alloc_device(0, MIB).unwrap().len(), MIB);
    });
}

#[test]
fn an_empty_message_makes_no_driver_call() {
    Gpu::Simulated.ranks(2, |rig| {
        let (mut endpoint, buf) = (rig.open(&[]), rig.alloc(Mem::Device, 8));
        assert_eq!(rig.pass(&mut endpoint, buf.part(0, 0), 1).rung(), Rung::Inline);
        assert_eq!(rig.sim().total_calls(), 0);
    });
}

on_both_drivers!(
    a_bad_send_buffer_fails_the_send_at_once_and_its_receive_too,
    a_bad_receive_buffer_fails_an_announced_send_too,
    a_bad_receive_buffer_leaves_an_eager_message_for_the_next,
    an_allocation_that_cannot_fit_names_the_drivers_call,
);
