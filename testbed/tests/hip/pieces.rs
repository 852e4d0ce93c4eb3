//! Buffers over several pieces of `hipMemMap`.

use nearwire_ipc::{Copier, Kind, Side};
use nearwire_testbed::app::{Allocator, VMM_GRANULE as PIECE};

use crate::rig::{Hip, classify, copy, major, on_new_thread};

fn a_buffer_over_pieces_is_staged() {
    let app = Hip::load().start();
    if major() < 6 {
        return assert!(app.alloc_pieces(2 * PIECE, PIECE).is_err());
    }
    let (len, mut back) = (PIECE + 300, vec![0u8; PIECE as usize + 300]);
    let bytes: Vec<_> = (0..len).map(|at| (at % 251) as u8).collect();
    // The two are cut at different offsets.
    let [first, second] = [100, 200]
        .map(|lead| classify(app.alloc_pieces(3 * PIECE, PIECE).unwrap() + PIECE - lead, len));
    assert_eq!((first.kind(), first.is_exportable()), (Kind::Vmm, false));

    let copier = &mut Copier::new(app.gpus());
    copy(copier, Side::of(&first, 0), Side::Host(bytes.as_ptr() as u64), len).unwrap();
    copy(copier, Side::of(&second, 0), Side::of(&first, 0), len).unwrap();
    copy(copier, Side::Host(back.as_mut_ptr() as u64), Side::of(&second, 0), len).unwrap();
    assert!(back == bytes);
    assert_eq!(app.read_vec(second.address() + 200, 10).unwrap(), bytes[200..210]);
}

fn a_range_stops_where_its_pieces_or_its_allocation_do() {
    let app = Hip::load().start();
    let [first, second] = [(); 2].map(|()| app.alloc(Allocator::Device, PIECE).unwrap());
    assert_eq!((second, classify(first, PIECE).kind()), (first + PIECE, Kind::Device));
    assert!(app.gpus().classify(first, PIECE + 1).unwrap_err().is_bad_buffer());
    let Ok(start) = app.alloc_pieces(2 * PIECE, PIECE) else { return };
    assert!(app.gpus().classify(start, 2 * PIECE + 1).unwrap_err().is_bad_buffer());

    // As if the piece after it had been unmapped since. The first part must not land later.
    let (last, copier) = (classify(start + 2 * PIECE - 1, 1), &mut Copier::new(app.gpus()));
    app.write(last.address(), &[7]).unwrap();
    assert!(copy(copier, Side::Device(first), Side::of(&last, 0), 2).is_err());
    assert_eq!(app.read_vec(first, 2).unwrap(), [7, 0]);
}

fn another_threads_pieces_are_known() {
    let hip = Hip::load();
    match on_new_thread(|| hip.start().alloc_pieces(2 * PIECE, PIECE)) {
        Ok(start) => assert_eq!(classify(start + PIECE + 1, 8).kind(), Kind::Vmm),
        Err(error) => assert!(major() < 6, "{error}"),
    }
}

cases!(
    a_buffer_over_pieces_is_staged,
    a_range_stops_where_its_pieces_or_its_allocation_do,
    another_threads_pieces_are_known,
);
