//! The words of a description, which is the [`Kind`] of each array and then the tree.
//!
//! A node of the tree is one of the codes in [`node`], followed by what that code names. Numbers
//! take seven bits a byte, lowest first, and a run of bytes starts with its length.

pub const MAX_DEPTH: usize = 32;
const MAX_AXES: u64 = 64;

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

    pub fn kind(&mut self, form: u8, dtype: &str, shape: &[i64]) {
        self.code(form).bytes(dtype.as_bytes()).number(shape.len() as u64);
        shape.iter().for_each(|extent| _ = self.number(*extent as u64));
    }
}

/// An array without its values.
pub struct Kind<'a> {
    pub form: u8,
    pub dtype: &'a str,
    pub shape: Vec<u64>,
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

    pub fn kind(&mut self) -> Option<Kind<'a>> {
        let form = self.code().filter(|form| *form <= form::BYTES)?;
        let dtype = str::from_utf8(self.bytes()?).ok()?;
        let most = if form <= form::GPU_TENSOR { MAX_AXES } else { 0 };
        let axes = self.number().filter(|axes| *axes <= most)?;
        let shape: Vec<_> = (0..axes).map(|_| self.number()).collect::<Option<_>>()?;
        // No library makes even an empty array whose other extents overflow.
        let product = |all: i64, extent: &u64| all.checked_mul(i64::try_from(*extent).ok()?.max(1));
        shape.iter().try_fold(1, product).map(|_| Kind { form, dtype, shape })
    }
}
