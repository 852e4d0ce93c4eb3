//! The CPU's copy between any two layouts.
#![allow(unsafe_code, reason = "copies between raw addresses")]

use std::mem::MaybeUninit;
use std::ptr;

use nearwire_layout::{Block, Cursor, End, Form, Repeat, blocks};

/// The bytes that pass at a time between two layouts that do not fit each other.
const RELAY: u64 = 8 << 10;

/// Copies `len` bytes to the first end from the second.
///
/// # Safety
/// Both must be host memory, and nobody else may touch the target's bytes.
#[inline]
pub unsafe fn copy(ends: [End; 2], len: u64) {
    let [(to, to_cursor), (from, from_cursor)] = ends;
    // SAFETY: the caller's promise.
    unsafe {
        match to_cursor.is_contiguous() && from_cursor.is_contiguous() {
            true => copy_run(to, from, len),
            false => copy_laid_out(ends, len),
        }
    }
}

/// # Safety
/// As for [`copy`].
#[inline]
unsafe fn copy_run(to: u64, from: u64, len: u64) {
    let (is_apart, to, from) = (to.abs_diff(from) >= len, to as *mut u8, from as *const u8);
    // SAFETY: the caller's promise.
    unsafe {
        if is_apart {
            nearwire_shm::copy(from, to, len as usize)
        } else {
            ptr::copy(from, to, len as usize)
        }
    }
}

/// # Safety
/// As for [`copy`].
unsafe fn copy_laid_out(ends: [End; 2], len: u64) {
    // SAFETY: the caller's promise, and the relay is ours and long enough.
    unsafe {
        if !are_at_odds(ends) {
            return blocks(ends, len).for_each(|block| copy_block(block));
        }
        let mut relay = MaybeUninit::<[u8; RELAY as usize]>::uninit();
        let relay = (relay.as_mut_ptr() as u64, Cursor::CONTIGUOUS);
        for at in (0..len).step_by(RELAY as usize) {
            let [to, from] = ends.map(|(address, cursor)| cursor.after(address, at));
            copy_laid_out([relay, from], RELAY.min(len - at));
            copy_laid_out([to, relay], RELAY.min(len - at));
        }
    }
}

/// Whether both are grids of short runs that differ, between which each block would be tiny.
fn are_at_odds(ends: [End; 2]) -> bool {
    let item = |(_, cursor): End| match cursor.shape()?.form {
        Form::Strided { item, .. } => Some((item, cursor.offset() % item)),
        Form::Pieces(_) => None,
    };
    item(ends[0]).zip(item(ends[1])).is_some_and(|(to, from)| to != from && to.0.max(from.0) < 256)
}

/// # Safety
/// As for [`copy`].
#[inline]
unsafe fn copy_block(block: Block) {
    // SAFETY: the caller's promise. Each width is from the first number to twice that.
    unsafe {
        match block.width {
            _ if block.rows.count == 1 && block.planes.count == 1 => {
                copy_run(block.starts[0], block.starts[1], block.width)
            }
            1 => copy_tiles::<1, false>(block),
            2 => copy_tiles::<2, false>(block),
            3 => copy_tiles::<2, true>(block),
            4 => copy_tiles::<4, false>(block),
            5..8 => copy_tiles::<4, true>(block),
            8 => copy_tiles::<8, false>(block),
            9..16 => copy_tiles::<8, true>(block),
            16 => copy_tiles::<16, false>(block),
            17..=32 => copy_tiles::<16, true>(block),
            33..=64 => copy_tiles::<32, true>(block),
            width => block.each_row().for_each(|[to, from]| copy_run(to, from, width)),
        }
    }
}

/// The longer loop goes inside. If that crosses the cache lines that the other runs along, as in a
/// transpose, it is cut into strips, so that each line is finished while it is at hand.
///
/// # Safety
/// As for [`copy_rows`].
#[inline(never)]
unsafe fn copy_tiles<const N: usize, const WIDER: bool>(block: Block) {
    let Block { starts, width, mut rows, mut planes } = block;
    if rows.count < 8 && planes.count > rows.count {
        (rows, planes) = (planes, rows);
    }
    let crosses = |end: &usize| {
        planes.pitches[*end].unsigned_abs() < rows.pitches[*end].unsigned_abs().min(64)
    };
    let strip = match [0, 1].into_iter().find(crosses).filter(|_| planes.count > 1) {
        None => rows.count,
        // Such rows all fall into a few sets of the cache.
        Some(end) if rows.pitches[end] % 1024 == 0 => 8,
        Some(_) => 256,
    };
    for first in (0..rows.count).step_by(strip as usize) {
        let part = Repeat { count: strip.min(rows.count - first), ..rows };
        for plane in planes.each(rows.at(starts, first)) {
            // SAFETY: the caller's promise.
            unsafe { copy_rows::<N, WIDER>(plane, part, width as usize) };
        }
    }
}

/// # Safety
/// As for [`copy`]. The width must be `N`, or if `WIDER` from that to twice that.
#[inline(always)]
unsafe fn copy_rows<const N: usize, const WIDER: bool>(
    [to, from]: [u64; 2],
    rows: Repeat,
    width: usize,
) {
    // With pitches that it knows, the compiler moves many rows at once.
    macro_rules! each_row {
        ($to_pitch:expr, $from_pitch:expr) => {{
            let (mut to, mut from) = (to as *mut u8, from as *const u8);
            for _ in 0..rows.count {
                // SAFETY: the caller's promise.
                unsafe {
                    ptr::copy(from, to, N);
                    if WIDER {
                        ptr::copy(from.add(width - N), to.add(width - N), N);
                    }
                }
                to = to.wrapping_offset($to_pitch as isize);
                from = from.wrapping_offset($from_pitch as isize);
            }
        }};
    }
    let (n, is_narrow) = (N as i64, !WIDER && N <= 8 && rows.count >= 32);
    match rows.pitches {
        [to, from] if is_narrow && to == n && from == -n => each_row!(n, -n),
        [to, from] if is_narrow && to == -n && from == n => each_row!(-n, n),
        [to, from] if is_narrow && to == n && from == 2 * n => each_row!(n, 2 * n),
        [to, from] if is_narrow && to == n => each_row!(n, from),
        [to, from] if is_narrow && from == n => each_row!(to, n),
        [to, from] => each_row!(to, from),
    }
}
