//! Buffers over several pieces of `hipMemMap`.

use nearwire_ipc::{Copier, Kind, Operand, Side};
use nearwire_layout::{Cursor, Layout};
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

fn a_layout_goes_as_2d_copies_which_stop_at_the_end_of_a_piece() {
    let app = Hip::load().start();
    let (bytes, copier): (Vec<u8>, _) = ((0..160).collect(), &mut Copier::new(app.gpus()));
    let straddling = app.alloc_pieces(2 * PIECE, PIECE).map(|start| start + PIECE - 100);
    for start in [app.alloc(Allocator::Device, 640).unwrap()].into_iter().chain(straddling) {
        for stride in [32, -32] {
            let (column, mut back) = (Layout::strided(8, &[20], &[stride]).unwrap(), [0_u8; 160]);
            // SAFETY: the layout outlives the copies.
            let device = Operand(Side::Device(start), unsafe { Cursor::new(&column) });
            // The application's own copies cannot cross pieces either.
            let parts = [(start, 100), (start + 100, 540)];
            parts.iter().for_each(|&(at, len)| app.write(at, &vec![0xee; len]).unwrap());
            copy(copier, device, Side::Host(bytes.as_ptr() as u64), 160).unwrap();
            let mut rows: Vec<_> = bytes.chunks(8).map(|row| [row, &[0xee; 24]].concat()).collect();
            (stride < 0).then(|| rows.reverse());
            let landed = parts.map(|(at, len)| app.read_vec(at, len).unwrap());
            assert_eq!(landed.concat(), rows.concat());
            copy(copier, Side::Host(back.as_mut_ptr() as u64), device, 160).unwrap();
            assert_eq!(back[..], bytes);
        }
    }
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
    a_layout_goes_as_2d_copies_which_stop_at_the_end_of_a_piece,
    another_threads_pieces_are_known,
);
