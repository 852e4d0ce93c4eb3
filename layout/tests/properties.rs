//! Layouts against a list of the offset of every byte.
#![allow(unsafe_code, reason = "makes cursors")]

use std::collections::HashSet;

use nearwire_layout::{Cursor, Form, Layout, LayoutError, blocks, coincide, intersect};
use proptest::collection::vec;
use proptest::prelude::*;

fn grid(item: usize, axes: Vec<(usize, isize)>) -> (Layout, Vec<isize>) {
    let mut offsets: Vec<isize> = (0..item as isize).collect();
    for &(count, stride) in axes.iter().rev() {
        let step = |index| offsets.iter().map(move |it| it + index * stride);
        offsets = (0..count as isize).flat_map(step).collect();
    }
    let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
    (Layout::strided(item, &shape, &strides).unwrap(), offsets)
}

fn layouts() -> impl Strategy<Value = (Layout, Vec<isize>)> {
    let stride = prop_oneof![-12..13_isize, -300..300_isize];
    let list = |pieces: Vec<(isize, usize)>| {
        let offsets = pieces.iter().flat_map(|&(at, len)| at..at + len as isize).collect();
        (Layout::pieces(pieces).unwrap(), offsets)
    };
    prop_oneof![
        3 => (1..7_usize, vec((1..6_usize, stride), 0..5)).prop_map(|it| grid(it.0, it.1)),
        1 => vec((-200..200_isize, 0..20_usize), 0..24).prop_map(list),
    ]
}

fn buffer(base: isize, layout: &Layout) -> ((u64, Cursor), u64) {
    // SAFETY: every layout outlives its test.
    (((base + layout.bounds().start) as u64, unsafe { Cursor::new(layout) }), layout.len() as u64)
}

/// A search that gave up would call them overlapping.
#[test]
fn large_views_that_lie_between_each_other_share_nothing() {
    const N: usize = 1 << 18;
    let n = N as isize;
    let view = |first, shape: &[usize], strides: &[isize]| {
        Layout::of::<f64>(first, shape, strides).unwrap()
    };
    let pairs = [
        [view(0, &[N * N], &[2]), view(1, &[N * N / 2], &[4])],
        [view(0, &[N, N], &[n * n, n]), view(N - 1, &[N, N], &[n, n * n])],
        [view(0, &[N, N], &[n * n, n]), view(N + 1, &[N, N - 2], &[n * n, 1])],
        [view(0, &[N], &[n + 1]), view(1, &[N - 1], &[n + 1])],
        [view(0, &[N], &[n + 1]), view(1, &[N - 1], &[1])],
    ];
    for pair in &pairs {
        assert!(!intersect(pair.each_ref().map(|it| buffer(4096, it))), "{pair:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(20_000))]

    #[test]
    fn a_layout_knows_its_length_bounds_and_overlap((layout, offsets) in layouts()) {
        prop_assert_eq!(layout.len(), offsets.len());
        let (low, high) = (offsets.iter().min(), offsets.iter().max());
        prop_assert_eq!(layout.bounds(), low.map_or(0, |it| *it)..high.map_or(0, |it| it + 1));
        prop_assert_eq!(layout.overlaps(), offsets.iter().collect::<HashSet<_>>().len() < offsets.len());
        // SAFETY: the layout outlives the test.
        let is_list = unsafe { Cursor::new(&layout) }.shape().is_some_and(|it| matches!(it.form, Form::Pieces(_)));
        let are_adjacent = offsets.windows(2).all(|it| it[1] == it[0] + 1);
        prop_assert_eq!(layout.is_contiguous(), are_adjacent && !is_list);
    }

    #[test]
    fn two_layouts_know_the_bytes_that_they_share(both in [layouts(), layouts()], shift in -20..20_isize) {
        let bases = [1 << 20, (1 << 20) + shift];
        let buffers = [0, 1].map(|it| buffer(bases[it], &both[it].0));
        let [a, b] = [0, 1].map(|it| both[it].1.iter().map(|at| at + bases[it]).collect::<Vec<_>>());
        let of_a: HashSet<_> = a.iter().collect();
        prop_assert_eq!(intersect(buffers), b.iter().any(|it| of_a.contains(it)));
        let same = a.iter().zip(&b).take_while(|it| it.0 == it.1).count();
        let ends = buffers.map(|it| it.0);
        prop_assert!(coincide(ends, same as u64) && coincide([ends[0]; 2], a.len() as u64));
        prop_assert!(same == a.len().min(b.len()) || !coincide(ends, same as u64 + 1));
    }

    #[test]
    fn blocks_pair_each_byte_of_any_range(
        both in [layouts(), layouts()],
        skips: [prop::sample::Index; 2],
        from_start: bool,
        len: prop::sample::Index,
    ) {
        let skips = [0, 1].map(|it| if from_start { 0 } else { skips[it].index(both[it].1.len() + 1) });
        let most = (both[0].1.len() - skips[0]).min(both[1].1.len() - skips[1]);
        let len = if from_start { most } else { len.index(most + 1) };
        let ends = [0, 1].map(|it| {
            let layout = &both[it].0;
            // SAFETY: the layouts outlive the test.
            unsafe { Cursor::new(layout) }.after(layout.bounds().start as u64, skips[it] as u64)
        });
        let mut found = Vec::new();
        for block in blocks(ends, len as u64) {
            for starts in block.each_row() {
                found.extend((0..block.width).map(|at| starts.map(|it| it.wrapping_add(at) as isize)));
            }
        }
        let wanted: Vec<_> = (0..len).map(|at| [0, 1].map(|it| both[it].1[skips[it] + at])).collect();
        prop_assert_eq!(found, wanted);
    }

    #[test]
    fn a_layout_travels_whole_and_damage_keeps_it_within_its_bounds(
        (layout, _) in layouts(),
        at: prop::sample::Index,
        byte: u8,
    ) {
        // SAFETY: the layout outlives the test.
        let cursor = unsafe { Cursor::new(&layout) };
        let Some(shape) = cursor.shape().filter(|it| it.travels()) else { return Ok(()) };
        let mut bytes = shape.encode();
        let (same, rest) = Layout::decode(&bytes).unwrap();
        // SAFETY: as above.
        let theirs = unsafe { Cursor::new(&same) };
        prop_assert_eq!((&theirs.shape().unwrap().form, rest.len()), (&shape.form, 0));
        let at = at.index(bytes.len());
        prop_assert!(Layout::decode(&bytes[..at]).is_none());
        bytes[at] = byte;
        if let Some((damaged, _)) = Layout::decode(&bytes) {
            // SAFETY: as above.
            let (cursor, len) = (unsafe { Cursor::new(&damaged) }, damaged.len() as u64);
            for skip in [0, len / 2, len - 1] {
                for block in blocks([cursor.after(0, skip), (0, Cursor::CONTIGUOUS)], (len - skip).min(99)) {
                    prop_assert!(block.each_row().all(|[at, _]| at + block.width <= cursor.span(len)));
                }
            }
        }
    }
}

#[test]
fn a_face_of_a_cube_is_one_block() {
    let face = Layout::of::<f32>(0, &[100, 100], &[102 * 102, 102]).unwrap();
    // SAFETY: the layout outlives the test.
    let ends = [(0, Cursor::CONTIGUOUS), (0, unsafe { Cursor::new(&face) })];
    assert_eq!(blocks(ends, 40_000).count(), 1);
}

#[test]
fn only_dimensions_that_do_not_merge_count() {
    let strides: Vec<_> = (0..12).rev().map(|axis| 1 << axis).collect();
    assert!(Layout::strided(1, &[2; 12], &strides).unwrap().is_contiguous());
    let apart: Vec<_> = (1..=12).rev().map(|axis| 3_isize.pow(axis)).collect();
    assert_eq!(Layout::strided(1, &[2; 12], &apart), Err(LayoutError::Dimensions(12)));
    assert_eq!(Layout::strided(1, &[2; 8], &apart[..8]).unwrap().len(), 256);
    assert_eq!(Layout::strided(1, &[2; 8], &apart), Err(LayoutError::Mismatch(8, 12)));
}

#[test]
fn what_overflows_is_refused() {
    let (long, far) = (usize::MAX / 2, isize::MAX);
    for layout in [
        Layout::strided(long, &[4], &[0]),
        Layout::strided(long + 1, &[], &[]),
        Layout::strided(1, &[3], &[far]),
        Layout::strided(1, &[2], &[isize::MIN]),
        Layout::strided(2, &[long, long], &[0, 0]),
        Layout::of::<u64>(0, &[2], &[far]),
        Layout::of::<u64>(long, &[2], &[2]),
        Layout::pieces([(far, 1)]),
        Layout::pieces([(0, long), (0, 1)]),
        Layout::pieces([(-far, 1), (far - 1, 1)]),
    ] {
        assert_eq!(layout, Err(LayoutError::Overflow));
    }
}
