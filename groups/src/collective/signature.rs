//! What the ranks of a collective must agree in, as the bits that they compare.

use super::{Collective, Pattern};
use crate::protocol::words::{LABEL_BITS, LABEL_TYPE};
use crate::{Op, Type};

/// From the top: a hash of the type's name, a code for the pattern, whether there is a name, and the
/// codes of the operation, the type and the root. Zero is a channel's plain message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature(pub u64);

const _: () = {
    assert!(Type::ALL.len() < 1 << (Signature::OP - Signature::TYPE));
    assert!(Op::ALL.len() <= 1 << (Signature::NAMED - Signature::OP));
    assert!(Signature::ELEMENTS << (LABEL_BITS - Signature::CODES) == LABEL_TYPE);
};

impl Signature {
    pub const BITS: u32 = 44;
    /// The bits below the hash, which is zero if there is no name. A channel's labels have only so many.
    pub const CODES: u32 = 25;
    const PATTERN: u32 = 21;
    const NAMED: u32 = 20;
    const OP: u32 = 16;
    /// One more than the type's code, or zero.
    const TYPE: u32 = 12;
    /// The bits that are all zero in a call that gives no type.
    const ELEMENTS: u64 = (1 << Self::PATTERN) - (1 << Self::TYPE);
    /// A round in which a channel is opened.
    pub const OPENING: Self = Self(15 << Self::PATTERN);

    /// The root must be a rank.
    #[inline]
    pub fn of(call: &Collective<'_>) -> Self {
        let op = call.op.filter(|_| call.pattern.reduces()).map_or(0, |op| op as u64);
        let element = call.element.map_or(0, |element| element as u64 + 1);
        let root = if call.pattern.has_root() { call.root as u64 } else { 0 };
        Self(
            call.element_name.as_deref().map_or(0, Self::name_bits)
                | (call.pattern as u64 + 1) << Self::PATTERN
                | op << Self::OP
                | element << Self::TYPE
                | root,
        )
    }

    #[cold]
    fn name_bits(name: &str) -> u64 {
        let hash = nearwire_shm::fingerprint(name.as_bytes()) % (1 << (Self::BITS - Self::CODES));
        (hash as u64) << Self::CODES | 1 << Self::NAMED
    }

    fn field(self, shift: u32, above: u32) -> usize {
        ((self.0 % (1 << above)) >> shift) as usize
    }

    fn pattern(self) -> Option<Pattern> {
        Pattern::ALL.get(self.field(Self::PATTERN, Self::CODES).wrapping_sub(1)).copied()
    }

    fn reduces(self) -> bool {
        self.pattern().is_some_and(Pattern::reduces)
    }

    fn element(self) -> Option<Type> {
        Type::ALL.get(self.field(Self::TYPE, Self::OP).wrapping_sub(1)).copied()
    }

    pub fn is_named(self) -> bool {
        self.0 & 1 << Self::NAMED != 0
    }

    pub fn is_typed(self) -> bool {
        self.0 & Self::ELEMENTS != 0
    }

    /// What a label has room for. Unless it reduces, a part of the name's hash replaces the operation
    /// and the type.
    pub fn shortened(self) -> Self {
        let (codes, room) = (self.0 % (1 << Self::CODES), (1 << Self::NAMED) - (1 << Self::TYPE));
        match self.is_named() && !self.reduces() {
            true => Self(codes & !room | self.0 >> Self::CODES << Self::TYPE & room),
            false => Self(codes),
        }
    }

    /// Whether two may be one collective.
    pub fn fits(self, other: Self) -> bool {
        let untyped = |it: Self| (it.0 % (1 << Self::CODES)) & !Self::ELEMENTS;
        self == other || !(self.is_typed() && other.is_typed()) && untyped(self) == untyped(other)
    }

    /// As [`spell`](Self::spell) for a shortened one, whose name is not at hand.
    pub fn spell_shortened(self) -> String {
        self.spell(self.is_named().then(|| match self.element().filter(|_| self.reduces()) {
            Some(element) => format!("a named type held in {element}"),
            None => format!("a named type with the hash {}", self.field(Self::TYPE, Self::NAMED)),
        }))
    }

    /// As in "reduce (sum of f32, root 2)". `name` is the one that it has the hash of.
    pub fn spell(self, name: Option<String>) -> String {
        let Some(pattern) = self.pattern() else {
            return if self.0 == 0 { "send or receive" } else { "channel" }.into();
        };
        let op = Op::ALL.get(self.field(Self::OP, Self::NAMED)).filter(|_| pattern.reduces());
        let element = name.or_else(|| self.element().map(|it| it.to_string()));
        let what = element.map(|it| op.map_or(it.clone(), |op| format!("{op} of {it}")));
        let root = pattern.has_root().then(|| format!("root {}", self.field(0, Self::TYPE)));
        match [what, root].into_iter().flatten().collect::<Vec<_>>().join(", ") {
            details if details.is_empty() => pattern.to_string(),
            details => format!("{pattern} ({details})"),
        }
    }
}
