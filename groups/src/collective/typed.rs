//! Finding a reduction's type from its buffer's.
#![allow(unsafe_code, reason = "says that a pair is plain data")]

use bytemuck::{Pod, Zeroable};
use nearwire::{HostBuffer, Strided};

use crate::{Op, Type};

/// A number that reductions know.
pub trait Element: Pod {
    /// Which.
    const TYPE: Type;
    #[doc(hidden)]
    type Padding: Pod + std::fmt::Debug + PartialEq;
}

/// A buffer whose elements have a known type.
pub trait Typed {
    /// That type.
    const TYPE: Type;
    /// Whether each is [`Located`].
    const IS_LOCATED: bool = false;
}

/// What [`Op::MinLocation`] and [`Op::MaxLocation`] combine.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Located<T: Element> {
    /// What is compared.
    pub value: T,
    /// Where it was found.
    pub index: i32,
    padding: T::Padding,
}

impl<T: Element> Located<T> {
    /// A pair.
    pub fn new(value: T, index: i32) -> Self {
        Self { value, index, padding: Zeroable::zeroed() }
    }
}

macro_rules! elements {
    ($($type:ty, $name:ident, $padding:ty $(, $located:ident)?;)*) => {$(
        impl Element for $type {
            const TYPE: Type = Type::$name;
            type Padding = $padding;
        }
        impl Typed for $type {
            const TYPE: Type = Type::$name;
        }
        $(
            impl Typed for $located<$type> {
                const TYPE: Type = Type::$name;
                const IS_LOCATED: bool = true;
            }
            // SAFETY: its fields are plain data, and fill it.
            unsafe impl Zeroable for $located<$type> {}
            // SAFETY: as above.
            unsafe impl Pod for $located<$type> {}
        )?
    )*};
}
elements! {
    u8, U8, ();
    u16, U16, ();
    u32, U32, (), Located;
    u64, U64, u32, Located;
    i8, I8, ();
    i16, I16, ();
    i32, I32, (), Located;
    i64, I64, u32, Located;
    f32, F32, (), Located;
    f64, F64, u32, Located;
    usize, U64, u32;
    isize, I64, u32;
}

macro_rules! containers {
    ($([$($generics:tt)*] $type:ty;)*) => {$(
        impl<$($generics)*> Typed for $type {
            const TYPE: Type = T::TYPE;
            const IS_LOCATED: bool = T::IS_LOCATED;
        }
    )*};
}
containers! {
    [T: Typed] [T];
    [T: Typed, const N: usize] [T; N];
    [T: Typed] Vec<T>;
    [T: Typed + ?Sized] Box<T>;
    [T: Typed + ?Sized] &mut T;
    [T: Typed + Pod] HostBuffer<T>;
    [T: Typed] Strided<T>;
}

/// An [`Op`] for a [`Typed`] buffer, or `(op, type)` for any.
pub trait Reduction<B: ?Sized>: Copy {
    /// The operation.
    fn op(self) -> Op;
    /// The type.
    fn element(self) -> Type;
    /// Whether the buffer's elements are known not to be what the operation combines.
    #[doc(hidden)]
    fn misfits(self) -> bool {
        false
    }
}

impl<B: Typed + ?Sized> Reduction<B> for Op {
    fn op(self) -> Op {
        self
    }

    fn element(self) -> Type {
        B::TYPE
    }

    fn misfits(self) -> bool {
        B::IS_LOCATED != matches!(self, Op::MinLocation | Op::MaxLocation)
    }
}

impl<B: ?Sized> Reduction<B> for (Op, Type) {
    fn op(self) -> Op {
        self.0
    }

    fn element(self) -> Type {
        self.1
    }
}
