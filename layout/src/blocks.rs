//! Cutting a copy between two layouts into regular parts.

use arrayvec::ArrayVec;

use crate::{End, Form, Layout};

/// How something is repeated at both ends of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Repeat {
    /// How often: once at least.
    pub count: u64,
    /// The bytes from one to the next, in the target and in the source.
    pub pitches: [i64; 2],
}

impl Repeat {
    /// The addresses of the one with this index, given those of the first.
    #[inline(always)]
    pub fn at(&self, starts: [u64; 2], index: u64) -> [u64; 2] {
        [0, 1].map(|end| starts[end].wrapping_add((self.pitches[end] as u64).wrapping_mul(index)))
    }

    /// Those of each.
    #[inline]
    pub fn each(self, starts: [u64; 2]) -> impl Iterator<Item = [u64; 2]> {
        (0..self.count).map(move |index| self.at(starts, index))
    }
}

/// Planes of rows of adjacent bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// The first byte, in the target and in the source.
    pub starts: [u64; 2],
    /// The bytes of a row.
    pub width: u64,
    /// The rows of a plane.
    pub rows: Repeat,
    /// The planes.
    pub planes: Repeat,
}

impl Block {
    /// Where each row starts, in the message's order.
    pub fn each_row(self) -> impl Iterator<Item = [u64; 2]> {
        self.planes.each(self.starts).flat_map(move |plane| self.rows.each(plane))
    }
}

/// The parts of a copy of `len` bytes to the first end from the second, in the message's order.
///
/// # Panics
/// If either layout has fewer bytes left.
#[inline]
pub fn blocks(ends: [End; 2], len: u64) -> impl Iterator<Item = Block> {
    for (_, cursor) in &ends {
        let left = cursor.shape().map_or(u64::MAX, |it| it.len.saturating_sub(cursor.offset));
        assert!(len <= left, "a copy leaves its layout");
    }
    let (mut done, mut pieces) = (0, [0; 2]);
    std::iter::from_fn(move || {
        let left = Some(len - done).filter(|left| *left != 0)?;
        let to = Place::of(&ends[0], done, &mut pieces[0]);
        let from = Place::of(&ends[1], done, &mut pieces[1]);
        let width = left.min(to.run).min(from.run);
        let repeat = |bytes: u64| {
            let (to, from) = (to.repeat(bytes), from.repeat(bytes));
            let most = to.0.min(from.0);
            Repeat {
                count: if most == 1 { 1 } else { most.min(left / bytes) },
                pitches: [to.1, from.1],
            }
        };
        let rows = repeat(width);
        let planes = repeat(width * rows.count);
        done += width * rows.count * planes.count;
        Some(Block { starts: [to.address, from.address], width, rows, planes })
    })
}

/// A byte of a message, and how the layout goes on from there.
struct Place {
    address: u64,
    /// The bytes that are left of its run.
    run: u64,
    /// The axes along which whole steps follow, from the innermost.
    levels: ArrayVec<Level, { Layout::MAX_DIMENSIONS }>,
}

struct Level {
    /// The bytes of the message in one step.
    bytes: u64,
    steps_left: u64,
    stride: i64,
}

impl Place {
    /// `piece` is where the last search of a list ended.
    #[inline]
    fn of((address, cursor): &End, done: u64, piece: &mut usize) -> Self {
        let (offset, mut levels) = (cursor.offset + done, ArrayVec::new());
        let (at, run) = match cursor.shape().map(|shape| &shape.form) {
            None => (done, u64::MAX),
            Some(Form::Pieces(pieces)) => {
                *piece += usize::from(pieces[*piece].end <= offset);
                if pieces[*piece].end <= offset {
                    *piece = pieces.partition_point(|it| it.end <= offset);
                }
                let run = pieces[*piece].end - offset;
                (pieces[*piece].limit - run, run)
            }
            Some(Form::Strided { first, item, axes }) => {
                let (mut outer, within) = (offset / item, offset % item);
                let (mut at, mut bytes, mut is_whole) = (first + within, *item, within == 0);
                for axis in axes {
                    let (index, stride) = (outer % axis.count, axis.stride);
                    at = at.wrapping_add((stride as u64).wrapping_mul(index));
                    if is_whole {
                        levels.push(Level { bytes, steps_left: axis.count - index, stride });
                    }
                    (outer, bytes) = (outer / axis.count, bytes * axis.count);
                    is_whole &= index == 0;
                }
                (at, item - within)
            }
        };
        Self { address: address.wrapping_add(at), run, levels }
    }

    /// How many evenly spaced groups of `bytes` follow, and their pitch. The first must be a part of
    /// the run, or whole steps along one axis.
    #[inline]
    fn repeat(&self, bytes: u64) -> (u64, i64) {
        match self.levels.iter().rfind(|level| level.bytes <= bytes) {
            None if self.run == u64::MAX => (u64::MAX, bytes as i64),
            None if self.run == bytes => (1, bytes as i64),
            None => (self.run / bytes, bytes as i64),
            Some(level) if level.bytes == bytes => (level.steps_left, level.stride),
            Some(level) => {
                let steps = bytes / level.bytes;
                (level.steps_left / steps, level.stride.wrapping_mul(steps as i64))
            }
        }
    }
}
