//! The arithmetic of reductions, which the CPU and the GPU share so that they give the same bits.
#![allow(unsafe_code, reason = "views words as numbers")]

use core::mem::transmute_copy;

/// Defines an enum whose variants have names, and codes that count from zero.
macro_rules! named {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $variant:ident $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $(#[doc = concat!("`", $text, "`")] $(#[$about])* $variant,)*
        }

        impl $name {
            /// All of them, in the order of their codes.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its name in errors.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }

        impl core::fmt::Display for $name {
            #[inline]
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.pad(self.name())
            }
        }
    };
}
pub(crate) use named;

named! {
    /// What a buffer's elements are.
    Type {
        U8 "u8", U16 "u16", U32 "u32", U64 "u64", I8 "i8", I16 "i16", I32 "i32", I64 "i64",
        /// is summed in 32 bits.
        F16 "f16",
        /// is summed in 32 bits.
        Bf16 "bf16",
        F32 "f32", F64 "f64",
        /// is two of `f32`.
        Complex64 "complex64",
        /// is two of `f64`.
        Complex128 "complex128",
    }
}

named! {
    /// How a reduction combines the ranks' elements, in the order of the ranks. Integers wrap, and
    /// a NaN wins.
    Op {
        Sum "sum", Product "product", Min "min", Max "max",
        /// is the sum over the number of its terms, for floats and complex numbers.
        Average "average",
        /// is bitwise.
        And "and",
        /// is bitwise.
        Or "or",
        /// is bitwise.
        Xor "xor",
        /// gives zero or one.
        LogicalAnd "logical-and",
        /// gives zero or one.
        LogicalOr "logical-or",
        /// gives zero or one.
        LogicalXor "logical-xor",
        /// is for C's `struct { T value; int32_t index; }`. Of equal values the lowest index wins.
        MinLocation "min-location",
        /// likewise.
        MaxLocation "max-location",
    }
}

impl Type {
    /// The bytes of one.
    pub const fn size(self) -> usize {
        [1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16][self as usize]
    }
}

impl Op {
    /// Whether it is defined for a type.
    pub const fn applies_to(self, element: Type) -> bool {
        let is_integer = element as u8 <= Type::I64 as u8;
        match self {
            Self::Sum | Self::Product => true,
            Self::Average => !is_integer,
            Self::Min | Self::Max | Self::MinLocation | Self::MaxLocation => {
                (element as u8) < Type::Complex64 as u8
            }
            _ => is_integer,
        }
    }

    /// The bytes of each thing that it combines.
    pub const fn item_size(self, element: Type) -> usize {
        match self {
            Self::MinLocation | Self::MaxLocation if element.size() > 4 => 16,
            Self::MinLocation | Self::MaxLocation => 8,
            _ => element.size(),
        }
    }

    /// The type whose code does the same, of those that [`visit`] has.
    pub fn simplest(self, element: Type) -> Type {
        match (self, element) {
            (Self::And | Self::Or | Self::Xor, _) => Type::U8,
            (Self::Sum | Self::Average, Type::Complex64) => Type::F32,
            (Self::Sum | Self::Average, Type::Complex128) => Type::F64,
            (Self::Min | Self::Max | Self::MinLocation | Self::MaxLocation, _) => element,
            (_, Type::I8 | Type::I16 | Type::I32 | Type::I64) => Type::ALL[element as usize - 4],
            _ => element,
        }
    }
}

/// Sixteen bytes of elements.
pub type Vector = [u64; 2];

/// An element, for which any bits are a value.
pub trait Number: Copy {
    /// What a result is kept in while terms are still to come.
    type Wide: Copy;
    /// A first term.
    fn widen(self) -> Self::Wide;
    /// What has been kept, and the next term.
    fn combine(op: Op, kept: Self::Wide, next: Self::Wide) -> Self::Wide;
    /// The result of so many terms.
    fn narrow(op: Op, kept: Self::Wide, terms: u32) -> Self;
}

/// Whether the next term replaces what has been kept, in a minimum or a maximum.
#[inline(always)]
#[allow(clippy::eq_op, reason = "finds a NaN of any type")]
fn wins<T: PartialOrd>(op: Op, kept: T, next: T) -> bool {
    let is_better = if matches!(op, Op::Min | Op::MinLocation) { next < kept } else { next > kept };
    is_better | (next != next) & (kept == kept)
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            type Wide = Self;

            #[inline(always)]
            fn widen(self) -> Self {
                self
            }

            #[inline(always)]
            fn combine(op: Op, kept: Self, next: Self) -> Self {
                match op {
                    Op::Sum => kept.wrapping_add(next),
                    Op::Product => kept.wrapping_mul(next),
                    Op::And => kept & next,
                    Op::Or | Op::LogicalOr => kept | next,
                    Op::Xor => kept ^ next,
                    Op::LogicalAnd => ((kept != 0) & (next != 0)).into(),
                    Op::LogicalXor => ((kept != 0) ^ (next != 0)).into(),
                    _ => if wins(op, kept, next) { next } else { kept },
                }
            }

            #[inline(always)]
            fn narrow(op: Op, kept: Self, _: u32) -> Self {
                match op {
                    Op::LogicalAnd | Op::LogicalOr | Op::LogicalXor => (kept != 0).into(),
                    _ => kept,
                }
            }
        }
    )*};
}
integers!(u8, u16, u32, u64, i8, i16, i32, i64);

macro_rules! floats {
    ($($type:ty: $wide:ty, $widen:expr, $narrow:expr;)*) => {$(
        impl Number for $type {
            type Wide = $wide;

            #[inline(always)]
            fn widen(self) -> $wide {
                $widen(self)
            }

            #[inline(always)]
            fn combine(op: Op, kept: $wide, next: $wide) -> $wide {
                match op {
                    Op::Sum | Op::Average => kept + next,
                    Op::Product => kept * next,
                    _ => if wins(op, kept, next) { next } else { kept },
                }
            }

            /// Processors make different NaNs, so all become one.
            #[inline(always)]
            fn narrow(op: Op, kept: $wide, terms: u32) -> Self {
                let result = if op == Op::Average { kept / terms as $wide } else { kept };
                $narrow(if result.is_nan() { <$wide>::NAN } else { result })
            }
        }
    )*};
}
floats! {
    f32: f32, core::convert::identity, core::convert::identity;
    f64: f64, core::convert::identity, core::convert::identity;
    Half: f32, Half::to_f32, Half::nearest;
    Brain: f32, Brain::to_f32, Brain::nearest;
}

/// IEEE's 16-bit float. Its conversions only select, so that they can be vectorised.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Half(u16);

impl Half {
    /// The difference between the two exponents' biases, where an `f32` has its exponent.
    const REBIAS: u32 = 112 << 23;
    const LEAST_NORMAL: u32 = 113 << 23;

    #[inline(always)]
    fn to_f32(self) -> f32 {
        let (sign, bits) = (u32::from(self.0 & 0x8000) << 16, u32::from(self.0 & 0x7fff) << 13);
        let small = f32::from_bits(bits + Self::LEAST_NORMAL) - f32::from_bits(Self::LEAST_NORMAL);
        let large = bits + if bits >= 31 << 23 { 2 * Self::REBIAS } else { Self::REBIAS };
        f32::from_bits(sign | if bits < 1 << 23 { small.to_bits() } else { large })
    }

    #[inline(always)]
    fn nearest(value: f32) -> Self {
        let (sign, bits) = (value.to_bits() >> 16 & 0x8000, value.to_bits() & 0x7fff_ffff);
        // Beside one half, an `f32` has the steps of a subnormal.
        let small = (f32::from_bits(bits) + 0.5).to_bits().wrapping_sub(0.5_f32.to_bits());
        let normal = (bits.wrapping_sub(Self::REBIAS).wrapping_add(0xfff + (bits >> 13 & 1))) >> 13;
        let large = if value.is_nan() { 0x7e00 } else { normal.min(0x7c00) };
        Self((sign | if bits < Self::LEAST_NORMAL { small } else { large }) as u16)
    }
}

/// The upper half of an `f32`.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Brain(u16);

impl Brain {
    #[inline(always)]
    fn to_f32(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    #[inline(always)]
    fn nearest(value: f32) -> Self {
        Self((value.to_bits().wrapping_add(0x7fff + (value.to_bits() >> 16 & 1)) >> 16) as u16)
    }
}

/// A complex number. Only its product differs from that of two reals.
impl<T> Number for [T; 2]
where
    T: Number<Wide = T> + core::ops::Neg<Output = T>,
{
    type Wide = Self;

    #[inline(always)]
    fn widen(self) -> Self {
        self
    }

    #[inline(always)]
    fn combine(_: Op, [a, b]: Self, [c, d]: Self) -> Self {
        let times = |x, y| T::combine(Op::Product, x, y);
        [
            T::combine(Op::Sum, times(a, c), -times(b, d)),
            T::combine(Op::Sum, times(a, d), times(b, c)),
        ]
    }

    #[inline(always)]
    fn narrow(op: Op, [real, imaginary]: Self, terms: u32) -> Self {
        [T::narrow(op, real, terms), T::narrow(op, imaginary, terms)]
    }
}

/// A value of type `T` in the first half of `Halves`, and an index in the second.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Pair<T, Half>([Half; 2], core::marker::PhantomData<T>);

impl<T: Number<Wide: PartialOrd>, H: Copy> Number for Pair<T, H> {
    type Wide = Self;

    #[inline(always)]
    fn widen(self) -> Self {
        self
    }

    #[inline(always)]
    fn combine(op: Op, kept: Self, next: Self) -> Self {
        // SAFETY: any bits are a number, and the call checks that a half is long enough.
        let read = |it: Self| unsafe {
            (transmute_copy::<H, T>(&it.0[0]).widen(), transmute_copy::<H, i32>(&it.0[1]))
        };
        let ((old, old_index), (new, new_index)) = (read(kept), read(next));
        let is_tie = !wins(op, new, old) & (new_index < old_index);
        if wins(op, old, new) | is_tie { next } else { kept }
    }

    #[inline(always)]
    fn narrow(_: Op, kept: Self, _: u32) -> Self {
        kept
    }
}

/// Reduces `K` vectors of each term, of which there is one at least. A vector has `LANES` numbers.
#[inline(always)]
pub fn reduce<N: Number, const LANES: usize, const K: usize>(
    op: Op,
    terms: u32,
    mut load: impl FnMut(u32) -> [Vector; K],
) -> [Vector; K] {
    const { assert!(size_of::<[N; LANES]>() == size_of::<Vector>()) };
    // SAFETY: the sizes are equal, and any bits are numbers.
    let mut numbers = |term| unsafe { transmute_copy::<_, [[N; LANES]; K]>(&load(term)) };
    let mut results = numbers(0);
    let mut kept = [[results[0][0].widen(); LANES]; K];
    // The compiler vectorises plain loops over one slice.
    let (kept, flat) = (kept.as_flattened_mut(), results.as_flattened_mut());
    for at in 0..K * LANES {
        kept[at] = flat[at].widen();
    }
    for term in 1..terms {
        let next = numbers(term);
        for (kept, next) in kept.iter_mut().zip(next.as_flattened()) {
            *kept = N::combine(op, *kept, next.widen());
        }
    }
    for at in 0..K * LANES {
        flat[at] = N::narrow(op, kept[at], terms);
    }
    // SAFETY: as above, and no number has padding.
    unsafe { transmute_copy(&results) }
}

/// Something that is compiled once for each reduction.
pub trait Visitor {
    /// What it gives.
    type Output;
    /// `OP` is the code of an [`Op`].
    fn visit<N: Number, const LANES: usize, const OP: usize>(self) -> Self::Output;
}

/// Calls the visitor for the codes of an operation and of its [simplest](Op::simplest) type.
#[inline(always)]
pub fn visit<V: Visitor>(op: u64, element: u64, visitor: V) -> Option<V::Output> {
    macro_rules! table {
        ($($type:ident $number:ty: $($op:ident)*;)*) => {
            $(if element == Type::$type as u64 {
                $(if op == Op::$op as u64 {
                    return Some(visitor.visit::<$number, { 16 / size_of::<$number>() }, { Op::$op as usize }>());
                })*
            })*
        };
    }
    table! {
        F32 f32: Sum Average Min Max Product;
        F64 f64: Sum Average Min Max Product;
        F16 Half: Sum Average Min Max Product;
        Bf16 Brain: Sum Average Min Max Product;
        U8 u8: Sum Min Max Product And Or Xor LogicalAnd LogicalOr LogicalXor;
        U16 u16: Sum Min Max Product LogicalAnd LogicalOr LogicalXor;
        U32 u32: Sum Min Max Product LogicalAnd LogicalOr LogicalXor;
        U64 u64: Sum Min Max Product LogicalAnd LogicalOr LogicalXor;
        I8 i8: Min Max;
        I16 i16: Min Max;
        I32 i32: Min Max;
        I64 i64: Min Max;
        Complex64 [f32; 2]: Product;
        Complex128 [f64; 2]: Product;
        U8 Pair<u8, u32>: MinLocation MaxLocation;
        U16 Pair<u16, u32>: MinLocation MaxLocation;
        U32 Pair<u32, u32>: MinLocation MaxLocation;
        U64 Pair<u64, u64>: MinLocation MaxLocation;
        I8 Pair<i8, u32>: MinLocation MaxLocation;
        I16 Pair<i16, u32>: MinLocation MaxLocation;
        I32 Pair<i32, u32>: MinLocation MaxLocation;
        I64 Pair<i64, u64>: MinLocation MaxLocation;
        F16 Pair<Half, u32>: MinLocation MaxLocation;
        Bf16 Pair<Brain, u32>: MinLocation MaxLocation;
        F32 Pair<f32, u32>: MinLocation MaxLocation;
        F64 Pair<f64, u64>: MinLocation MaxLocation;
    }
    None
}
