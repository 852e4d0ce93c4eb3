//! Copying bytes.
#![allow(unsafe_code, reason = "copies between raw addresses")]

use std::ptr;

/// glibc takes `rep movsb` only for more bytes than this.
pub(crate) const PIECE: usize = 2 << 10;
/// Up to this length, starting `rep movsb` takes longer than it saves, unless the target is in
/// another core's cache.
pub(crate) const SHORT: usize = 2 * PIECE;

/// `memcpy`, without the call for the lengths that fit a record's first cache line, and
/// without the way in which it can be 25 times too slow.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the same promise.
    unsafe { copy_cut::<0>(from, to, len) }
}

/// The same, in pieces up to `CUT` bytes.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline(always)]
pub(crate) unsafe fn copy_cut<const CUT: usize>(from: *const u8, to: *mut u8, len: usize) {
    macro_rules! both_ends {
        ($n:literal) => {{
            ptr::copy_nonoverlapping(from, to, $n);
            ptr::copy_nonoverlapping(from.add(len - $n), to.add(len - $n), $n);
        }};
    }
    // SAFETY: each arm copies the first and the last `n <= len` bytes, and `2n >= len`.
    unsafe {
        match len {
            8..=16 => both_ends!(8),
            17..=32 => both_ends!(16),
            33..=64 => both_ends!(32),
            4..=7 => both_ends!(4),
            2..=3 => both_ends!(2),
            1 => to.write(from.read()),
            0 => {}
            _ if len > PIECE && (len <= CUT || is_just_behind(from, to)) => {
                copy_in_pieces(from, to, len)
            }
            _ => ptr::copy_nonoverlapping(from, to, len),
        }
    }
}

/// From Zen 3 on, `rep movsb` crawls if the source is less than 32 bytes behind the target within
/// their pages. That is how a staging buffer lies to any large block from `malloc`.
#[inline(always)]
fn is_just_behind(from: *const u8, to: *mut u8) -> bool {
    cfg!(target_arch = "x86_64") && (1..32).contains(&(to.addr().wrapping_sub(from.addr()) % 4096))
}

/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline(never)]
unsafe fn copy_in_pieces(from: *const u8, to: *mut u8, len: usize) {
    for at in (0..len).step_by(PIECE) {
        // SAFETY: the caller's promise, for part of the bytes.
        unsafe { ptr::copy_nonoverlapping(from.add(at), to.add(at), PIECE.min(len - at)) };
    }
}

/// `memcpy` with stores that pass the caches by, where the processor has them.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
pub unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_mut))]
    let mut at = 0;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: everything lies within the `len` bytes, each streaming store is aligned, and SSE2 is
    // part of x86-64. Nothing touches those lines again before the fence.
    unsafe {
        use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};
        at += to.align_offset(64).min(len);
        copy(from, to, at);
        while len - at >= 64 {
            for at in [at, at + 16, at + 32, at + 48] {
                _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
            }
            at += 64;
        }
        // Without it a later release store could pass them.
        _mm_sfence();
    }
    // SAFETY: the caller's promise, for the rest.
    unsafe { copy(from.add(at), to.add(at), len - at) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_distance_copies_every_byte_and_no_other() {
        let source: Vec<u8> = (0..12_000_u32).map(|at| (at % 251) as u8 + 1).collect();
        for len in (0..70).chain([PIECE, PIECE + 1, 3 * PIECE, 9001]) {
            for distance in [0, 1, 16, 31, 32, 4095] {
                let mut room = vec![0_u8; len + 4097];
                let at = (source.as_ptr().addr() + distance).wrapping_sub(room.as_ptr().addr());
                let target = &mut room[at % 4096..][..len];
                // SAFETY: both have `len` bytes.
                unsafe { copy(source.as_ptr(), target.as_mut_ptr(), len) };
                assert_eq!(*target, source[..len]);
                assert_eq!(room.iter().filter(|byte| **byte != 0).count(), len);
            }
        }
    }
}
