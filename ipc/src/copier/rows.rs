//! A copy with a layout as 2D copies, which need no kernel.

use nearwire_layout::{Block, Repeat};

use super::{CopyOp, Side};
use crate::driver::{Driver, Rows};
use crate::error::Result;
use crate::{Kind, Stream};

/// The most calls, and rows, that take the copy engines less time than a change of process.
const FEW_CALLS: u64 = 4;
const FEW_ROWS: u64 = 8192;

/// A block as 2D copies, each of the first repeat, unless no pitch of its is at least its width.
/// The order of the rows does not matter, so two pitches that are negative are turned round.
fn as_rows(block: &Block) -> Option<([u64; 2], [Repeat; 2])> {
    let Block { starts, width, rows, planes } = *block;
    let upward = |[rows, planes]: [Repeat; 2]| {
        let (starts, rows) = match rows.pitches {
            [..0, ..0] => (
                rows.at(starts, rows.count - 1),
                Repeat { pitches: rows.pitches.map(i64::wrapping_neg), ..rows },
            ),
            _ => (starts, rows),
        };
        let fits = rows.count > 1 && rows.pitches.iter().all(|pitch| *pitch >= width as i64);
        fits.then_some((starts, [rows, planes]))
    };
    [[rows, planes], [planes, rows]].into_iter().filter_map(upward).max_by_key(|it| it.1[0].count)
}

/// Whether it is a few short 2D copies.
pub(super) fn are_few(op: &CopyOp) -> bool {
    let (mut calls, mut rows) = (0, 0);
    op.blocks().all(|block| {
        let all = block.rows.count * block.planes.count;
        rows += all;
        calls += as_rows(&block).map_or(all, |(_, [_, planes])| planes.count);
        calls <= FEW_CALLS && rows <= FEW_ROWS
    })
}

/// Queues it. What cannot be a 2D copy, or is refused as one, goes row by row.
///
/// # Safety
/// As for [`Driver::copy`].
pub(super) unsafe fn copy(driver: &dyn Driver, stream: Stream, op: &CopyOp) -> Result<()> {
    for block in op.blocks() {
        // A block lies within one piece of a list.
        let kind_at = |side, address| match side {
            Side::Mixed(_) => driver.query(address).map(|found| match found.map(|it| it.kind) {
                // The piece may reach past what is pinned.
                None | Some(Kind::Pinned) => Side::Host(address),
                Some(kind) => Side::of_kind(kind, address),
            }),
            _ => Ok(side),
        };
        let (to, from) = (kind_at(op.to, block.starts[0])?, kind_at(op.from, block.starts[1])?);
        let (sides, width) = (|at: [u64; 2]| [to.at(at[0]), from.at(at[1])], block.width);
        // SAFETY: each row lies within the ends that the caller vouches for.
        let one =
            |at| unsafe { driver.copy(stream, &CopyOp::contiguous(sides(at), width, op.place, 0)) };
        let Some((starts, [rows, planes])) = as_rows(&block) else {
            block.each_row().try_for_each(one)?;
            continue;
        };
        for plane in planes.each(starts) {
            let (count, pitches) = (rows.count, rows.pitches.map(|pitch| pitch as u64));
            // SAFETY: as above.
            unsafe {
                driver.copy_rows(stream, &Rows { sides: sides(plane), width, count, pitches })
            }
            .or_else(|_| rows.each(plane).try_for_each(one))?;
        }
    }
    Ok(())
}
