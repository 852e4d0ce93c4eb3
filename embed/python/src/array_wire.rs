//! How trees of arrays and pickled objects travel.
//!
//! Each is one message of the core, marked in its `data`. Its first part is laid out by
//! `arrays::header`, and it has a further part for each array that is not packed into that. An
//! object is a tuple of its pickle and the arrays that were left out of it.

use nearwire::Status;

/// For copies that an endpoint makes by sending to itself.
pub const OWN_SPACE: u32 = 0x6e77_0002;
const ARRAY: u32 = 0xee77_0001;
const OBJECT: u32 = 0xee77_0002;

/// Which pair of calls a message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Plain,
    Array,
    Object,
}

impl Content {
    #[inline]
    pub fn of(status: &Status) -> Self {
        match status.data() {
            ARRAY => Self::Array,
            OBJECT => Self::Object,
            _ => Self::Plain,
        }
    }

    pub fn data(self) -> u32 {
        match self {
            Self::Plain => 0,
            Self::Array => ARRAY,
            Self::Object => OBJECT,
        }
    }

    /// Says whether a message has this content.
    pub fn filter(self) -> fn(&Status) -> bool {
        match self {
            Self::Plain => is_plain,
            Self::Array => |status| status.data() == ARRAY,
            Self::Object => |status| status.data() == OBJECT,
        }
    }
}

#[inline]
pub fn is_plain(status: &Status) -> bool {
    Content::of(status) == Content::Plain
}
