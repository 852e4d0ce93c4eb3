//! Random layouts, each beside a plain list of its runs.
#![allow(unsafe_code, reason = "hands raw pointers to the library")]

use std::ops::Range;

use nearwire::{Layout, RawBuffer};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::buf::{BLANK, Buf, Mem, Part};
use crate::rules::Side;
use crate::support::pattern;

/// No view spans more.
pub const ROOM: usize = 3 << 20;

/// The same numbers in every rank.
pub struct Dice(TestRng);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(TestRng::from_seed(RngAlgorithm::ChaCha, &pattern(seed, 32)))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.next_u64() as usize % limit
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn shuffled(&mut self, count: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..count).collect();
        (1..count).rev().for_each(|at| order.swap(at, self.below(at + 1)));
        order
    }
}

pub struct View {
    pub layout: Layout,
    /// In the message's order, from the lowest byte.
    runs: Vec<Range<usize>>,
    /// Where that byte lies in a buffer.
    start: usize,
    pub len: usize,
    is_list: bool,
}

impl View {
    /// One of about `len` bytes. Only a source may overlap itself.
    pub fn random(dice: &mut Dice, len: usize, is_source: bool) -> Self {
        let start = dice.pick(&[0, 0, 0, 1, 2, 4, 8]);
        let view = match dice.below(8) {
            0 => Self::grid(len, &[], &[]),
            1 | 2 => Self::random_list(dice, len),
            _ => Self::random_grid(dice, len, is_source),
        };
        if view.span() + start > ROOM {
            Self::random(dice, len, is_source)
        } else {
            Self { start, ..view }
        }
    }

    fn random_grid(dice: &mut Dice, len: usize, is_source: bool) -> Self {
        let item = dice.pick(&[1, 2, 3, 4, 6, 8, 8, 12, 16, 24, 48, 256, 1000, 16 << 10, 20_000]);
        let item = item.clamp(len.div_ceil(20_000), len);
        let (mut shape, mut left) = (vec![1; dice.pick(&[1, 1, 2, 2, 3, 4, 8])], len / item);
        for axis in dice.shuffled(shape.len()).into_iter().skip(1) {
            shape[axis] = (2 + dice.pick(&[0, 1, 3, 14, 40]) * 2 / shape.len()).min(left);
            left /= shape[axis];
        }
        *shape.iter_mut().rfind(|count| **count == 1).unwrap() = left;
        let (mut strides, mut extent) = (vec![0; shape.len()], item);
        for axis in dice.shuffled(shape.len()) {
            let stride = extent + dice.pick(&[0, 0, 0, item, item, 7 * item, 1]);
            strides[axis] = stride as isize * dice.pick(&[1, 1, -1, isize::from(!is_source)]);
            extent = stride * shape[axis];
        }
        Self::grid(item, &shape, &strides)
    }

    pub fn grid(item: usize, shape: &[usize], strides: &[isize]) -> Self {
        let mut starts = vec![0];
        for (&count, &stride) in shape.iter().zip(strides) {
            let along = |start: isize| (0..count as isize).map(move |index| start + index * stride);
            starts = starts.into_iter().flat_map(along).collect();
        }
        let runs: Vec<_> = starts.into_iter().map(|start| (start, item)).collect();
        Self::new(Layout::strided(item, shape, strides).unwrap(), &runs, false)
    }

    fn random_list(dice: &mut Dice, len: usize) -> Self {
        let (count, unit) =
            (dice.pick(&[2, 3, 8, 9, 16, 17, 121, 300]).min(len), dice.pick(&[1, 4, 16]));
        let (mut pieces, mut at) = (vec![(0, 0); count], -77 * unit as isize);
        for index in dice.shuffled(count) {
            pieces[index] = (at, (1 + dice.below(2 * len / count)).next_multiple_of(unit));
            at += (pieces[index].1 + unit * (1 + dice.below(9))) as isize;
        }
        Self::list(&pieces)
    }

    pub fn list(pieces: &[(isize, usize)]) -> Self {
        Self::new(Layout::pieces(pieces.iter().copied()).unwrap(), pieces, true)
    }

    fn new(layout: Layout, runs: &[(isize, usize)], is_list: bool) -> Self {
        let low = runs.iter().map(|run| run.0).min().unwrap();
        let runs: Vec<_> =
            runs.iter().map(|&(at, len)| (at - low) as usize..(at - low) as usize + len).collect();
        Self { len: runs.iter().map(Range::len).sum(), layout, runs, start: 0, is_list }
    }

    fn span(&self) -> usize {
        self.runs.iter().map(|run| run.end).max().unwrap()
    }

    pub fn side(&self, mem: Mem) -> Side {
        // SAFETY: the layout outlives the cursor.
        let run = unsafe { nearwire_layout::Cursor::new(&self.layout) }.run_len() as usize;
        Side { mem, run, travels: !self.is_list || self.runs.len() <= 16 }
    }

    fn part<'a>(&self, buf: &'a Buf) -> Part<'a> {
        buf.part(self.start, self.span())
    }

    pub fn raw(&self, buf: &Buf) -> RawBuffer {
        let origin = self.part(buf).address as isize - self.layout.bounds().start;
        // SAFETY: every test waits for its operations before it drops the buffer or the view.
        unsafe { RawBuffer::with_layout(origin as _, &self.layout) }
    }

    pub fn fill(&self, buf: &Buf, seed: u64) {
        self.part(buf).fill(seed);
    }

    pub fn blank(&self, buf: &Buf) {
        self.part(buf).blank();
    }

    /// Its message, once it has been filled.
    pub fn message(&self, seed: u64) -> Vec<u8> {
        let bytes = pattern(seed, self.span());
        self.runs.iter().flat_map(|run| &bytes[run.clone()]).copied().collect()
    }

    /// Checks that it has what fits of `bytes` from `offset` on, and that all else is blank.
    #[track_caller]
    pub fn check(&self, buf: &Buf, offset: usize, bytes: &[u8]) {
        let mut wanted = vec![BLANK; self.span()];
        let places = self.runs.iter().flat_map(Range::clone).skip(offset);
        places.zip(bytes).for_each(|(at, byte)| wanted[at] = *byte);
        let check = std::panic::AssertUnwindSafe(|| self.part(buf).check_bytes(&wanted));
        assert!(std::panic::catch_unwind(check).is_ok(), "in {:?}", self.layout);
    }
}
