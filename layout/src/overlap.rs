//! Finding out whether two bytes of a message lie at one place.

use std::ops::Range;

use arrayvec::ArrayVec;

use crate::{Axis, Layout};

/// The question is as hard as a knapsack. The views that slicing gives take one step for each axis,
/// and a grid that is still in doubt after this many counts as overlapping.
pub const MOST_STEPS: u32 = 1 << 16;

pub fn in_list(mut runs: Vec<Range<i64>>) -> bool {
    runs.sort_unstable_by_key(|run| run.start);
    runs.windows(2).any(|pair| pair[0].end > pair[1].start)
}

/// The grid's span must fit an `i64`.
pub fn in_grid(item: u64, axes: &[Axis]) -> bool {
    let mut sorted: ArrayVec<_, { Layout::MAX_DIMENSIONS }> = axes
        .iter()
        .map(|it| Step { stride: it.stride.abs(), most: it.count as i64 - 1, reach: 0 })
        .collect();
    sorted.sort_unstable_by_key(|it| it.stride);
    let (mut reach, mut is_nested) = (item as i64 - 1, true);
    for step in &mut sorted {
        is_nested &= step.stride > reach;
        step.reach = reach;
        reach += step.stride * step.most;
    }
    !is_nested && (sorted[0].stride == 0 || meets(&sorted, 0, false, &mut { MOST_STEPS }))
}

struct Step {
    stride: i64,
    /// The greatest difference between two of its indices.
    most: i64,
    /// The greatest distance that the axes with shorter strides, and the item, can make up.
    reach: i64,
}

/// Whether two items that are `distance` apart by the other axes can meet by these.
fn meets(axes: &[Step], distance: i128, differ: bool, steps_left: &mut u32) -> bool {
    let Some((step, inner)) = axes.split_last() else { return differ };
    let [stride, most, reach] = [step.stride, step.most, step.reach].map(i128::from);
    // Of a pair of items, the first to differ is taken to have the greater index.
    let least = (-(reach + distance).div_euclid(stride)).max(if differ { -most } else { 0 });
    (least..=(reach - distance).div_euclid(stride).min(most)).any(|by| {
        *steps_left = steps_left.saturating_sub(1);
        *steps_left == 0 || meets(inner, distance + by * stride, differ || by != 0, steps_left)
    })
}
