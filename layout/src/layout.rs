//! The description, and its making.

use std::ops::Range;
use std::sync::Arc;

use arrayvec::ArrayVec;

use crate::overlap;

/// Why no buffer can have a layout.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LayoutError {
    /// This many dimensions are left once those that are contiguous have been merged.
    #[error("the layout has {0} dimensions that cannot be merged, and {max} is the most", max = Layout::MAX_DIMENSIONS)]
    Dimensions(usize),
    /// The shape has the first number of dimensions, and the strides the second.
    #[error("the layout has a shape of {0} dimensions, and {1} strides")]
    Mismatch(usize, usize),
    /// Its length, or the distance between two of its bytes, is past `isize::MAX`.
    #[error("the layout overflows: no buffer has so many bytes, or bytes so far apart")]
    Overflow,
}

/// Where the bytes of a message lie, counted from a buffer's pointer.
///
/// The message is those bytes in C order, so a sender's layout and a receiver's are independent.
/// Dimensions that follow each other in memory are merged. A clone shares the
/// description, which stays in place while any of them lives.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout(pub(crate) Arc<Shape>);

/// What a [`Layout`] holds. Its offsets count from the lowest byte.
#[derive(Debug, PartialEq, Eq)]
pub struct Shape {
    /// The bytes of the message.
    pub len: u64,
    /// Where the lowest byte lies from the buffer's pointer.
    pub low: i64,
    /// The bytes from the lowest to the highest.
    pub span: u64,
    /// How many runs of adjacent bytes the message has.
    pub runs: u64,
    /// Every offset, length and stride, ored together: its lowest bit divides them all.
    pub alignment: u64,
    /// Whether two bytes of the message may lie at one place.
    pub overlaps: bool,
    /// Its runs.
    pub form: Form,
}

/// The two ways to list runs.
#[derive(Debug, PartialEq, Eq)]
pub enum Form {
    /// Runs of one length, on a grid. With no axes there is one.
    Strided {
        /// The offset of the message's first byte.
        first: u64,
        /// The bytes of a run.
        item: u64,
        /// From the innermost. Each has a count of two at least.
        axes: ArrayVec<Axis, { Layout::MAX_DIMENSIONS }>,
    },
    /// Two or more runs, none of them empty.
    Pieces(Box<[Piece]>),
}

/// A dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// Its extent.
    pub count: u64,
    /// The bytes from one index to the next.
    pub stride: i64,
}

/// A run of a list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The bytes of the message up to its end.
    pub end: u64,
    /// Where it ends in memory.
    pub limit: u64,
}

impl Layout {
    /// The most dimensions, not counting those that merge and those of one index.
    pub const MAX_DIMENSIONS: usize = 8;

    /// An array of elements of `item` bytes, whose first lies at the buffer's pointer. The last
    /// dimension is the innermost, and `strides` count bytes, with any sign, as NumPy's do.
    pub fn strided(item: usize, shape: &[usize], strides: &[isize]) -> Result<Self, LayoutError> {
        Self::array(0, item, shape, strides, 1)
    }

    /// The same for elements of type `T`, which `strides` then count. The first is the buffer's
    /// element with the index `first`.
    pub fn of<T>(first: usize, shape: &[usize], strides: &[isize]) -> Result<Self, LayoutError> {
        Self::array(first, size_of::<T>(), shape, strides, size_of::<T>() as i64)
    }

    fn array(
        first: usize,
        item: usize,
        shape: &[usize],
        strides: &[isize],
        unit: i64,
    ) -> Result<Self, LayoutError> {
        if shape.len() != strides.len() {
            return Err(LayoutError::Mismatch(shape.len(), strides.len()));
        }
        if item == 0 || shape.contains(&0) {
            return Ok(Self::contiguous(0, 0));
        }
        let (mut item, mut axes, mut excess) = (item as u64, ArrayVec::new(), 0);
        let mut inner: Option<Axis> = None;
        for (&count, &stride) in shape.iter().zip(strides).rev().filter(|it| *it.0 != 1) {
            let (count, stride) = (count as u64, checked((stride as i64).checked_mul(unit))?);
            match &mut inner {
                None if i128::from(stride) == item.into() => {
                    item = checked(item.checked_mul(count))?;
                }
                Some(it) if i128::from(it.stride) * i128::from(it.count) == stride.into() => {
                    it.count = checked(it.count.checked_mul(count))?;
                }
                _ => {
                    let done = inner.replace(Axis { count, stride });
                    excess += usize::from(done.is_some_and(|it| axes.try_push(it).is_err()));
                }
            }
        }
        excess += usize::from(inner.is_some_and(|it| axes.try_push(it).is_err()));
        if excess != 0 {
            return Err(LayoutError::Dimensions(Self::MAX_DIMENSIONS + excess));
        }
        let origin = i64::try_from(first).ok().and_then(|it| it.checked_mul(unit));
        checked(Self::grid(checked(origin)?, item, axes))
    }

    pub(crate) fn grid(
        origin: i64,
        item: u64,
        axes: ArrayVec<Axis, { Self::MAX_DIMENSIONS }>,
    ) -> Option<Self> {
        let (mut runs, mut span, mut first, mut alignment) = (1_u64, item, 0, item);
        for Axis { count, stride } in &axes {
            let reach = (count - 1).checked_mul(stride.unsigned_abs())?;
            (runs, span) = (runs.checked_mul(*count)?, span.checked_add(reach)?);
            first += if *stride < 0 { reach } else { 0 };
            alignment |= *stride as u64;
        }
        let (len, low) = (runs.checked_mul(item)?, origin.checked_sub_unsigned(first)?);
        i64::try_from(len | span).ok().and(low.checked_add_unsigned(span))?;
        let overlaps = span < len || overlap::in_grid(item, &axes);
        let form = Form::Strided { first, item, axes };
        Some(Self(Arc::new(Shape { len, low, span, runs, alignment, overlaps, form })))
    }

    fn contiguous(low: i64, len: u64) -> Self {
        let form = Form::Strided { first: 0, item: len, axes: ArrayVec::new() };
        let (span, alignment) = (len, len);
        Self(Arc::new(Shape { len, low, span, runs: 1, alignment, overlaps: false, form }))
    }

    /// A list of pieces in the message's order, each an offset from the buffer's pointer and a
    /// length. They may lie in different allocations, and in both host and GPU memory, so those
    /// that touch are not merged.
    pub fn pieces(pieces: impl IntoIterator<Item = (isize, usize)>) -> Result<Self, LayoutError> {
        let (mut runs, mut len): (Vec<Range<i64>>, i64) = (Vec::new(), 0);
        for (offset, bytes) in pieces.into_iter().filter(|it| it.1 != 0) {
            let (start, bytes) = (offset as i64, bytes as u64);
            let end = checked(start.checked_add_unsigned(bytes))?;
            len = checked(len.checked_add_unsigned(bytes))?;
            runs.push(start..end);
        }
        let low = runs.iter().map(|run| run.start).min().unwrap_or(0);
        let span = checked(runs.iter().map(|run| run.end).max().unwrap_or(0).checked_sub(low))?;
        if runs.len() < 2 {
            return Ok(Self::contiguous(low, len as u64));
        }
        let (mut end, mut alignment) = (0, 0);
        let piece = |run: &Range<i64>| {
            end += (run.end - run.start) as u64;
            let limit = (run.end - low) as u64;
            alignment |= end | limit;
            Piece { end, limit }
        };
        let form = Form::Pieces(runs.iter().map(piece).collect());
        let (count, overlaps) = (runs.len() as u64, overlap::in_list(runs));
        let (len, span) = (len as u64, span as u64);
        Ok(Self(Arc::new(Shape { len, low, span, runs: count, alignment, overlaps, form })))
    }

    /// The bytes of its message.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len as usize
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// Whether they are one run of adjacent bytes.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.0.runs == 1
    }

    /// Whether two of them lie at one place, as in a broadcast. Such a layout can only be sent.
    #[inline]
    pub fn overlaps(&self) -> bool {
        self.0.overlaps
    }

    /// The offsets of its lowest byte, and of the byte after its highest.
    #[inline]
    pub fn bounds(&self) -> Range<isize> {
        self.0.low as isize..(self.0.low + self.0.span as i64) as isize
    }
}

fn checked<T>(number: Option<T>) -> Result<T, LayoutError> {
    number.ok_or(LayoutError::Overflow)
}
