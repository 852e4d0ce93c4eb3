//! Finding out whether two buffers have bytes in common.

use std::ops::Range;

use arrayvec::ArrayVec;

use crate::overlap::MOST_STEPS;
use crate::{Axis, End, Form, Layout, Piece, blocks};

/// Whether the next `len` bytes of two messages are the same bytes, in the same order.
pub fn coincide(ends: [End; 2], len: u64) -> bool {
    blocks(ends, len).all(|block| {
        let repeats = [block.rows, block.planes];
        block.starts[0] == block.starts[1]
            && repeats.iter().all(|it| it.count == 1 || it.pitches[0] == it.pitches[1])
    })
}

/// Whether two buffers, each an end and a length, have a byte in common. All of a layout counts.
/// Two grids that are still in doubt after many steps are taken to have one.
#[inline]
pub fn intersect(buffers: [(End, u64); 2]) -> bool {
    let [a, b] = buffers.map(|((start, cursor), len)| match len {
        0 => 0..0,
        _ => start..start.saturating_add(cursor.span(len)),
    });
    a.start.max(b.start) < a.end.min(b.end) && runs_intersect(&buffers)
}

/// Runs of one length, from the lowest address on.
#[derive(Clone, Copy)]
struct Grid<'a> {
    start: u64,
    item: u64,
    axes: &'a [Axis],
}

enum Runs<'a> {
    Grid(Grid<'a>),
    List(Vec<Range<u64>>),
}

fn runs_intersect(buffers: &[(End, u64); 2]) -> bool {
    let runs = buffers.each_ref().map(|((start, cursor), len)| {
        let start = *start;
        match cursor.shape().map(|shape| &shape.form) {
            None => Runs::Grid(Grid { start, item: *len, axes: &[] }),
            Some(Form::Strided { item, axes, .. }) => Runs::Grid(Grid { start, item: *item, axes }),
            Some(Form::Pieces(pieces)) => {
                let mut before = 0;
                let run = |&Piece { end, limit }| {
                    start + limit - (end - std::mem::replace(&mut before, end))..start + limit
                };
                Runs::List(pieces.iter().map(run).collect())
            }
        }
    });
    match runs {
        [Runs::Grid(a), Runs::Grid(b)] => grids_intersect([a, b]),
        [Runs::Grid(grid), Runs::List(list)] | [Runs::List(list), Runs::Grid(grid)] => {
            list.into_iter().any(|Range { start, end }| {
                grids_intersect([grid, Grid { start, item: end - start, axes: &[] }])
            })
        }
        [Runs::List(a), Runs::List(b)] => {
            let mut all: Vec<_> =
                a.iter().map(|it| (it, 0)).chain(b.iter().map(|it| (it, 1))).collect();
            all.sort_unstable_by_key(|it| it.0.start);
            let mut reached = [0; 2];
            all.into_iter().any(|(run, side)| {
                reached[side] = run.end.max(reached[side]);
                run.start < reached[1 - side]
            })
        }
    }
}

/// A stride of either grid, and what the shorter ones can make up.
struct Step {
    stride: u64,
    /// How often it can be taken.
    most: u64,
    reach: u64,
    /// Divides it and all the shorter ones.
    divisor: u64,
}

/// They meet if steps up from the first one's lowest byte, and down from the other's highest, can
/// cover the distance between those.
fn grids_intersect(grids @ [a, b]: [Grid<'_>; 2]) -> bool {
    let length = |axis: &Axis| axis.stride.unsigned_abs();
    let span = b.axes.iter().fold(b.item, |span, axis| span + (axis.count - 1) * length(axis));
    let Some(distance) = (b.start + span - 1).checked_sub(a.start) else { return false };
    let mut axes: ArrayVec<_, { 2 * Layout::MAX_DIMENSIONS }> =
        grids.iter().flat_map(|grid| grid.axes).filter(|axis| axis.stride != 0).collect();
    axes.sort_unstable_by_key(|axis| length(axis));
    let slack = a.item + b.item - 2;
    let (mut steps, mut reach, mut divisor) =
        (ArrayVec::<_, { 2 * Layout::MAX_DIMENSIONS }>::new(), slack, 0);
    for alike in axes.chunk_by(|a, b| length(a) == length(b)) {
        let (stride, most) = (length(alike[0]), alike.iter().map(|axis| axis.count - 1).sum());
        divisor = gcd(divisor, stride);
        steps.push(Step { stride, most, reach, divisor });
        reach += stride * most;
    }
    covers(&steps, distance, slack, &mut { MOST_STEPS })
}

/// Whether these steps, and at most `slack` bytes within the two runs, add up to `distance`.
fn covers(steps: &[Step], distance: u64, slack: u64, steps_left: &mut u32) -> bool {
    let Some((step, shorter)) = steps.split_last() else { return distance <= slack };
    let least = distance.saturating_sub(step.reach).div_ceil(step.stride);
    distance % step.divisor <= slack
        && (least..=(distance / step.stride).min(step.most)).any(|times| {
            *steps_left = steps_left.saturating_sub(1);
            *steps_left == 0 || covers(shorter, distance - times * step.stride, slack, steps_left)
        })
}

fn gcd(a: u64, b: u64) -> u64 {
    if a == 0 { b } else { gcd(b % a, a) }
}
