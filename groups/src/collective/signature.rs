//! What the ranks of a collective must agree in, as the bits that they compare.

use std::fmt;

use super::{Collective, Pattern};
use crate::{Op, Type};

/// From the top: a code for the pattern, and those of the operation, the type and the root. Zero is
/// a channel's plain message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature(pub u64);

impl Signature {
    pub const BITS: u32 = 25;
    const PATTERN: u32 = 21;
    const OP: u32 = 17;
    /// One more than the type's code, or zero.
    const TYPE: u32 = 12;
    /// A round in which a channel is opened.
    pub const OPENING: Self = Self(15 << Self::PATTERN);

    /// The root must be a rank.
    #[inline]
    pub fn of(call: &Collective<'_>) -> Self {
        let op = call.op.filter(|_| call.pattern.reduces()).map_or(0, |op| op as u64);
        let element = call.element.map_or(0, |element| element as u64 + 1);
        let root = if call.pattern.has_root() { call.root as u64 } else { 0 };
        Self(
            (call.pattern as u64 + 1) << Self::PATTERN
                | op << Self::OP
                | element << Self::TYPE
                | root,
        )
    }

    fn field(self, shift: u32, above: u32) -> usize {
        ((self.0 % (1 << above)) >> shift) as usize
    }

    fn pattern(self) -> Option<Pattern> {
        Pattern::ALL.get(self.field(Self::PATTERN, Self::BITS).wrapping_sub(1)).copied()
    }

    pub fn element(self) -> Option<Type> {
        Type::ALL.get(self.field(Self::TYPE, Self::OP).wrapping_sub(1)).copied()
    }

    /// Without its type, unless it needs one.
    pub fn loosened(self) -> Self {
        match self.pattern().is_some_and(Pattern::reduces) {
            true => self,
            false => Self(self.0 & !((1 << Self::OP) - (1 << Self::TYPE))),
        }
    }

    /// Whether two may be one collective.
    pub fn fits(self, other: Self) -> bool {
        self == other || self.loosened() == other || self == other.loosened()
    }
}

/// As in "reduce (sum of f32, root 2)".
impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(pattern) = self.pattern() else {
            return f.write_str(if self.0 == 0 { "send or receive" } else { "channel" });
        };
        let op = Op::ALL.get(self.field(Self::OP, Self::PATTERN)).filter(|_| pattern.reduces());
        let what = self.element().map(|it| op.map_or(it.to_string(), |op| format!("{op} of {it}")));
        let root = pattern.has_root().then(|| format!("root {}", self.field(0, Self::TYPE)));
        match [what, root].into_iter().flatten().collect::<Vec<_>>().join(", ") {
            details if details.is_empty() => write!(f, "{pattern}"),
            details => write!(f, "{pattern} ({details})"),
        }
    }
}
