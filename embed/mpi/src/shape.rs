//! Where a datatype's bytes lie, in a form that its constructors can combine.

use nearwire::Layout;

/// A list takes 16 bytes for each, and a layout as many again.
const MOST_RUNS: usize = 1 << 24;

/// A list of runs, repeated on a grid.
#[derive(Clone, Debug, Default)]
pub struct Shape {
    /// Offsets and lengths, in the message's order. None is empty.
    runs: Vec<(isize, usize)>,
    /// Counts and strides, from the innermost.
    axes: Vec<(usize, isize)>,
}

impl Shape {
    pub fn run(offset: isize, len: usize) -> Self {
        Self { runs: Vec::from_iter((len != 0).then_some((offset, len))), axes: Vec::new() }
    }

    /// Its offset and length, if it is one run.
    pub fn as_run(&self) -> Option<(isize, usize)> {
        (self.runs.len() == 1 && self.axes.is_empty()).then(|| self.runs[0])
    }

    pub fn repeat(mut self, count: usize, stride: isize) -> Self {
        match self.as_run() {
            _ if count == 0 || self.runs.is_empty() => return Self::default(),
            _ if count == 1 => {}
            Some((_, len)) if len as isize == stride => self.runs[0].1 = len.saturating_mul(count),
            _ => self.axes.push((count, stride)),
        }
        self
    }

    pub fn shift(mut self, by: isize) -> Self {
        self.runs.iter_mut().for_each(|run| run.0 = run.0.wrapping_add(by));
        self
    }

    /// One after another. `None` if one is, or if that takes too many runs.
    pub fn join(shapes: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        let mut joined = Self::default();
        for shape in shapes {
            match shape? {
                shape if shape.runs.is_empty() => {}
                shape if joined.runs.is_empty() => joined = shape,
                shape => {
                    joined = joined.flat()?;
                    shape.list(&mut joined.runs)?;
                }
            }
        }
        Some(joined)
    }

    fn flat(self) -> Option<Self> {
        if self.axes.is_empty() {
            return Some(self);
        }
        let mut flat = Self::default();
        self.list(&mut flat.runs).map(|()| flat)
    }

    /// Adds its runs to a list, and merges those that touch.
    fn list(&self, list: &mut Vec<(isize, usize)>) -> Option<()> {
        let points = self.axes.iter().try_fold(1_usize, |all, axis| all.checked_mul(axis.0))?;
        if points.checked_mul(self.runs.len())? > MOST_RUNS.saturating_sub(list.len()) {
            return None;
        }
        for point in 0..points {
            let step = |(rest, origin): (usize, isize), &(count, stride): &(usize, isize)| {
                (rest / count, origin.wrapping_add(stride.wrapping_mul((rest % count) as isize)))
            };
            let (_, origin) = self.axes.iter().fold((point, 0), step);
            for &(offset, len) in &self.runs {
                let offset = origin.wrapping_add(offset);
                match list.last_mut() {
                    Some(last) if last.0.wrapping_add_unsigned(last.1) == offset => last.1 += len,
                    _ => list.push((offset, len)),
                }
            }
        }
        Some(())
    }

    /// A layout, and the offset from which that counts.
    pub fn into_layout(self) -> Option<(isize, Layout)> {
        if let [(offset, len)] = self.runs[..] {
            let (counts, strides): (Vec<_>, Vec<_>) = self.axes.iter().rev().copied().unzip();
            if let Ok(layout) = Layout::strided(len, &counts, &strides) {
                return Some((offset, layout));
            }
        }
        Some((0, Layout::pieces(self.flat()?.runs).ok()?))
    }
}
