//! Layouts that are refused, before any byte moves.
#![allow(unsafe_code, reason = "hands raw pointers to the library")]

use nearwire::link::Access;
use nearwire::sim::Call;
use nearwire::{Error, ErrorKind, Layout, RawBuffer, Rung, Strided, from, to};

use crate::buf::Mem;
use crate::rig::{Gpu, KIB, MIB, recv, send};
use crate::views::View;

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>, kind: ErrorKind, words: &str) {
    let why = result.unwrap_err();
    assert!(why.kind() == kind && why.to_string().contains(words), "{why:?}");
}

fn a_target_that_overlaps_itself_leaves_its_message_waiting(gpu: Gpu) {
    gpu.ranks(2, |rig| {
        let (mut endpoint, mut link) = (rig.open(&[]), rig.solo(&[]).open_link().unwrap());
        for (mem, len) in [(Mem::Host, 64), (Mem::Host, MIB), (Mem::Device, 64)] {
            let buf = rig.alloc(mem, len);
            if rig.rank == 0 {
                send(&mut endpoint, 1, buf.all(), 1);
                continue;
            }
            buf.all().blank();
            endpoint.peek(from(0)).unwrap();
            for view in [View::grid(8, &[len / 8], &[0]), View::grid(4, &[3, 3], &[8, 16])] {
                let (kind, words) = (ErrorKind::InvalidInput, "overlaps itself");
                assert_refused(endpoint.recv(&mut view.raw(&buf), from(0)), kind, words);
                assert_refused(link.expose(view.raw(&buf), Access::ReadWrite, 0), kind, words);
            }
            buf.all().check_blank();
            recv(&mut endpoint, 0, buf.all(), 1);
        }
    });
}

fn a_message_to_oneself_is_not_spoilt_by_its_target(gpu: Gpu) {
    gpu.ranks(1, |rig| {
        let (mut endpoint, count) = (rig.open(&[]), MIB / 8);
        let [flat, reversed] = [8, -8].map(|stride| View::grid(8, &[count], &[stride]));
        for mem in [Mem::Host, Mem::Device, Mem::Pool] {
            let buf = rig.alloc(mem, MIB + 8);
            let (source, shifted) = (buf.part(0, MIB), buf.part(8, MIB));
            let mut refused = vec![reversed.raw(&buf)];
            refused.extend((!mem.is_host()).then(|| shifted.raw()));
            source.fill(1);
            for mut target in refused {
                let mut sent = endpoint.isend(flat.raw(&buf), to(0));
                let (kind, words) =
                    (ErrorKind::InvalidInput, "overlaps the one that is being sent");
                assert_refused(endpoint.recv(&mut target, from(0)), kind, words);
                assert_refused(endpoint.wait(&mut sent), kind, words);
                assert!(source.read() == flat.message(1), "in {source}");
            }

            let mut sent = endpoint.isend(flat.raw(&buf), to(0));
            let target = if mem.is_host() { shifted } else { source };
            let status = endpoint.recv(&mut target.raw(), from(0)).unwrap();
            assert_eq!(status.rung(), Rung::Local);
            assert!(target.read() == flat.message(1), "in {target}");
            endpoint.wait(&mut sent).unwrap();
        }
    });
}

fn a_layout_that_leaves_its_allocation_is_refused(gpu: Gpu) {
    gpu.ranks(1, |rig| {
        let (mut endpoint, buf) = (rig.open(&[]), rig.alloc(Mem::Device, 4 * KIB));
        let far = 1 << 36;
        for layout in [
            Layout::strided(8, &[2], &[8 << 10]),
            Layout::strided(8, &[2], &[-8 << 10]),
            Layout::strided(8, &[2, 2], &[far, -far - 64]),
            Layout::pieces([(64, 8), (128, 8 << 10)]),
        ] {
            let layout = layout.unwrap();
            // SAFETY: the driver reports it, so nothing is touched.
            let raw = unsafe { RawBuffer::with_layout(buf.base as _, &layout) };
            assert_refused(
                endpoint.send(&raw, to(0)),
                ErrorKind::BadBuffer,
                "leaves its allocation",
            );
            assert!(endpoint.recv(&mut [0_u8; 32], from(0)).is_err());
        }
    });
}

on_both_drivers!(
    a_target_that_overlaps_itself_leaves_its_message_waiting,
    a_message_to_oneself_is_not_spoilt_by_its_target,
    a_layout_that_leaves_its_allocation_is_refused,
);

#[test]
fn a_failing_driver_is_not_blamed_on_the_layout() {
    Gpu::Simulated.ranks(1, |rig| {
        let mut link = rig.solo(&[]).open_link().unwrap();
        let buf = rig.alloc(Mem::Device, 4 * KIB);
        rig.sim().fail_always(Call::Query, 999);
        for layout in [Layout::strided(8, &[2], &[64]), Layout::pieces([(64, 8), (0, 8)])] {
            let layout = layout.unwrap();
            // SAFETY: the layout lies within the buffer, and no peer has a key.
            let raw = unsafe { RawBuffer::with_layout(buf.base as _, &layout) };
            let why = link.expose(raw, Access::Read, 0).unwrap_err();
            assert!(
                why.kind() == ErrorKind::Driver && !why.to_string().contains("leaves"),
                "{why}"
            );
        }
        rig.sim().clear_faults();
    });
}

#[test]
fn a_safe_view_stays_within_its_buffer() {
    let values = [0_u32; 12];
    let view = |first, stride| Strided::new(&values, Layout::of::<u32>(first, &[3], &[stride])?);
    assert!(view(3, 4).is_ok() && view(8, -4).is_ok());
    assert_refused(view(4, 4), ErrorKind::InvalidInput, "leaves its buffer");
    assert_refused(view(7, -4), ErrorKind::InvalidInput, "leaves its buffer");
    assert_refused(view(0, isize::MAX), ErrorKind::InvalidInput, "overflows");
    let twice = Strided::new(view(0, 4).unwrap(), Layout::of::<u32>(0, &[2], &[2]).unwrap());
    assert_refused(twice, ErrorKind::InvalidInput, "has a layout already");
}
