//! The words of a description, which is the [`Kind`] of each array and then the tree.
//!
//! A node of the tree is one of the codes in [`node`], followed by what that code names. Numbers
//! take seven bits a byte, lowest first, and a run of bytes starts with its length.

use crate::view::dense_strides;

pub const MAX_DEPTH: usize = 32;
const MAX_AXES: usize = 64;

pub mod node {
    pub const NONE: u8 = 0;
    pub const FALSE: u8 = 1;
    pub const TRUE: u8 = 2;
    /// A number, whose bits are those of an `i64`.
    pub const INT: u8 = 3;
    /// Hexadecimal text.
    pub const LONG_INT: u8 = 4;
    /// A number, whose bits are those of an `f64`.
    pub const FLOAT: u8 = 5;
    /// Two of those.
    pub const COMPLEX: u8 = 6;
    /// UTF-8, in which surrogates are allowed.
    pub const TEXT: u8 = 7;
    /// An index among the kinds.
    pub const ARRAY: u8 = 8;
    /// A count, and that many nodes.
    pub const LIST: u8 = 9;
    pub const TUPLE: u8 = 10;
    /// A count, and that many pairs of a key and a value.
    pub const DICT: u8 = 11;
}

/// What an array was at its sender. `nearwire._arrays` has the same numbers.
pub mod form {
    /// On the host, and of any library but PyTorch. One more is the same on a GPU, then a tensor.
    pub const ARRAY: u8 = 0;
    pub const GPU_TENSOR: u8 = 3;
    pub const NUMPY_SCALAR: u8 = 4;
    pub const BYTES: u8 = 5;
}

#[derive(Default)]
pub struct Writer(pub Vec<u8>);

impl Writer {
    pub fn code(&mut self, code: u8) -> &mut Self {
        self.0.push(code);
        self
    }

    pub fn number(&mut self, mut number: u64) -> &mut Self {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.code(number as u8)
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.number(bytes.len() as u64).0.extend_from_slice(bytes);
        self
    }

    pub fn numbers(&mut self, numbers: impl ExactSizeIterator<Item = u64>) {
        self.number(numbers.len() as u64);
        numbers.for_each(|number| _ = self.number(number));
    }

    /// A kind up to its order, whose [`numbers`](Self::numbers) must follow.
    pub fn kind(&mut self, form: u8, dtype: &str, shape: &[i64]) {
        self.code(form).bytes(dtype.as_bytes()).numbers(shape.iter().map(|it| *it as u64));
    }
}

/// An array without its values.
pub struct Kind<'a> {
    pub form: u8,
    pub dtype: &'a str,
    pub shape: Vec<usize>,
    /// The axes of its bytes from the outermost, or none for C order.
    pub order: Vec<usize>,
}

impl Kind<'_> {
    /// Those of a new array with elements of `item` bytes, unless it is in C order.
    pub fn strides(&self, item: usize) -> Option<Vec<isize>> {
        (!self.order.is_empty()).then(|| dense_strides(item, &self.shape, &self.order))
    }
}

/// Each method gives `None` for what is malformed.
#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn code(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub fn number(&mut self) -> Option<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.code()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }

    pub fn bytes(&mut self) -> Option<&'a [u8]> {
        let len = self.number()? as usize;
        self.0.split_off(..len)
    }

    fn numbers(&mut self, most: usize) -> Option<Vec<usize>> {
        let count = self.number().filter(|count| *count <= most as u64)?;
        (0..count).map(|_| Some(self.number()? as usize)).collect()
    }

    pub fn kind(&mut self) -> Option<Kind<'a>> {
        let form = self.code().filter(|form| *form <= form::BYTES)?;
        let dtype = str::from_utf8(self.bytes()?).ok()?;
        let shape = self.numbers(if form <= form::GPU_TENSOR { MAX_AXES } else { 0 })?;
        let order = self.numbers(if shape.contains(&0) { 0 } else { shape.len() })?;
        // No library makes even an empty array whose other extents overflow.
        let product = |all: i64, it: &usize| all.checked_mul(i64::try_from(*it).ok()?.max(1));
        shape.iter().try_fold(1, product)?;
        let is_permutation = (0..order.len()).all(|axis| order.contains(&axis));
        is_permutation.then_some(Kind { form, dtype, shape, order })
    }
}
