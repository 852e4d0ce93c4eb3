//! What the ranks of a collective must agree in, as the bits that they compare.

use super::{Collective, Pattern};
use crate::{Op, Type};

/// From the top: a hash of the type's name, a code for the pattern, and those of the operation, the
/// type and the root. Zero is a channel's plain message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature(pub u64);

impl Signature {
    pub const BITS: u32 = 44;
    /// The bits below the hash, which is zero if there is no name. A channel's labels have only those.
    pub const CODES: u32 = 25;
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
            call.element_name.as_deref().map_or(0, Self::hash) << Self::CODES
                | (call.pattern as u64 + 1) << Self::PATTERN
                | op << Self::OP
                | element << Self::TYPE
                | root,
        )
    }

    /// It is never zero.
    #[cold]
    fn hash(name: &str) -> u64 {
        let values = (1 << (Self::BITS - Self::CODES)) - 1;
        (nearwire_shm::fingerprint(name.as_bytes()) % values) as u64 + 1
    }

    fn field(self, shift: u32, above: u32) -> usize {
        ((self.0 % (1 << above)) >> shift) as usize
    }

    fn pattern(self) -> Option<Pattern> {
        Pattern::ALL.get(self.field(Self::PATTERN, Self::CODES).wrapping_sub(1)).copied()
    }

    fn element(self) -> Option<Type> {
        Type::ALL.get(self.field(Self::TYPE, Self::OP).wrapping_sub(1)).copied()
    }

    pub fn is_named(self) -> bool {
        self.0 >> Self::CODES != 0
    }

    pub fn is_typed(self) -> bool {
        self.is_named() || self.element().is_some()
    }

    /// Without its name, and without its type unless it needs one.
    pub fn loosened(self) -> Self {
        let codes = self.0 % (1 << Self::CODES);
        match self.pattern().is_some_and(Pattern::reduces) {
            true => Self(codes),
            false => Self(codes & !((1 << Self::OP) - (1 << Self::TYPE))),
        }
    }

    /// Whether two may be one collective.
    pub fn fits(self, other: Self) -> bool {
        self == other
            || !(self.is_typed() && other.is_typed()) && self.loosened() == other.loosened()
    }

    /// As in "reduce (sum of f32, root 2)". `name` is the one that it has the hash of.
    pub fn spell(self, name: Option<String>) -> String {
        let Some(pattern) = self.pattern() else {
            return if self.0 == 0 { "send or receive" } else { "channel" }.into();
        };
        let op = Op::ALL.get(self.field(Self::OP, Self::PATTERN)).filter(|_| pattern.reduces());
        let element = name.or_else(|| self.element().map(|it| it.to_string()));
        let what = element.map(|it| op.map_or(it.clone(), |op| format!("{op} of {it}")));
        let root = pattern.has_root().then(|| format!("root {}", self.field(0, Self::TYPE)));
        match [what, root].into_iter().flatten().collect::<Vec<_>>().join(", ") {
            details if details.is_empty() => pattern.to_string(),
            details => format!("{pattern} ({details})"),
        }
    }
}
