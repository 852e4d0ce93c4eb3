//! A call of the application's, whose arguments are known by their roles.
#![allow(unsafe_code, reason = "reads and writes what the arguments point at")]

use crate::abi::Abi;
use crate::symbols::{Cached, MOST_WORDS, Words};

/// What an argument is. `A` to `E` are those that the layer only passes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[rustfmt::skip]
pub enum Role {
    Source, SourceCount, SourceCounts, SourcePlaces, SourceType, SourceTypes, SourcePeer,
    Target, TargetCount, TargetCounts, TargetPlaces, TargetType, TargetTypes, TargetPeer,
    /// These three stand for the source's and the target's alike.
    Both, Count, Datatype,
    /// A request that is persistent.
    Persistent,
    /// A count that belongs to no buffer of the caller's.
    Number,
    /// A buffer of which only the address matters.
    Bytes,
    Op, Root, Tag, Comm, Win, File, Info, Message, Request, Status, Flag, Index, Indices, Size, Key,
    Answer, A, B, C, D, E,
}

/// The roles that describe one of a call's two buffers.
#[derive(Clone, Copy, Debug)]
pub struct Side {
    pub address: Role,
    pub count: Role,
    pub counts: Role,
    pub places: Role,
    pub datatype: Role,
    pub datatypes: Role,
    pub peer: Role,
}

pub const SOURCE: Side = Side {
    address: Role::Source,
    count: Role::SourceCount,
    counts: Role::SourceCounts,
    places: Role::SourcePlaces,
    datatype: Role::SourceType,
    datatypes: Role::SourceTypes,
    peer: Role::SourcePeer,
};

pub const TARGET: Side = Side {
    address: Role::Target,
    count: Role::TargetCount,
    counts: Role::TargetCounts,
    places: Role::TargetPlaces,
    datatype: Role::TargetType,
    datatypes: Role::TargetTypes,
    peer: Role::TargetPeer,
};

/// A row of the table.
pub struct Entry {
    pub name: &'static str,
    /// Whether its counts are `MPI_Count`.
    pub is_wide: bool,
    /// By role, the index of its argument.
    places: [u8; Role::E as usize + 1],
    /// The MPI's own function, the same with narrow counts, and another tool's.
    pub own: Cached,
    pub narrow: Cached,
    pub tool: Cached,
}

impl Entry {
    pub const fn new(name: &'static str, roles: &[Role]) -> Self {
        let (mut places, mut index) = ([MOST_WORDS as u8; Role::E as usize + 1], 0);
        while index < roles.len() {
            let [one, other] = match roles[index] {
                Role::Both => [Role::Source, Role::Target],
                Role::Count => [Role::SourceCount, Role::TargetCount],
                Role::Datatype => [Role::SourceType, Role::TargetType],
                Role::Persistent => [Role::Request; 2],
                role => [role; 2],
            };
            places[roles[index] as usize] = index as u8;
            (places[one as usize], places[other as usize]) = (index as u8, index as u8);
            index += 1;
        }
        let is_wide = matches!(name.as_bytes(), [.., b'_', b'c']);
        Self {
            name,
            is_wide,
            places,
            own: Cached::new(),
            narrow: Cached::new(),
            tool: Cached::new(),
        }
    }
}

/// Only the table's wrappers make one, so its arguments are as the standard asks: each pointer that
/// matters on this rank and is not null leads to as many values as the call says.
#[derive(Clone)]
pub struct Call {
    pub entry: &'static Entry,
    pub words: Words,
}

impl Call {
    #[inline(always)]
    fn place(&self, role: Role) -> usize {
        usize::from(self.entry.places[role as usize]).min(MOST_WORDS)
    }

    #[inline(always)]
    pub fn has(&self, role: Role) -> bool {
        self.place(role) != MOST_WORDS
    }

    /// A pointer or an `MPI_Aint`. It is zero if the call has no such argument.
    #[inline(always)]
    pub fn word(&self, role: Role) -> usize {
        self.words[self.place(role)]
    }

    pub fn replace(&mut self, role: Role, word: usize) {
        if self.has(role) {
            self.words[self.place(role)] = word;
        }
    }

    #[inline(always)]
    pub fn int(&self, role: Role) -> i32 {
        self.word(role) as i32
    }

    #[inline(always)]
    pub fn count(&self, role: Role) -> isize {
        if self.entry.is_wide { self.word(role) as isize } else { self.int(role) as isize }
    }

    #[inline(always)]
    pub fn handle(&self, abi: &Abi, role: Role) -> usize {
        self.word(role) & abi.handle_mask
    }

    /// An element of an array of words, or else of `int`. `None` if the pointer is null.
    pub fn element(&self, role: Role, index: usize, is_word: bool) -> Option<isize> {
        let array = self.word(role);
        // SAFETY: the type's promise.
        (array != 0).then(|| unsafe {
            match is_word {
                true => (array as *const isize).add(index).read_unaligned(),
                false => (array as *const i32).add(index).read_unaligned() as isize,
            }
        })
    }

    pub fn int_at(&self, role: Role, index: usize) -> Option<i32> {
        self.element(role, index, false).map(|it| it as i32)
    }

    pub fn handle_at(&self, abi: &Abi, role: Role, index: usize) -> Option<usize> {
        let handle = self.element(role, index, abi.handle_mask == usize::MAX);
        handle.map(|it| it as usize & abi.handle_mask)
    }

    /// Writes a result, which must be of the type that the argument points at.
    pub fn answer<T>(&self, role: Role, value: T) {
        if self.word(role) != 0 {
            // SAFETY: the type's promise.
            unsafe { (self.word(role) as *mut T).write_unaligned(value) };
        }
    }

    pub fn answer_handle(&self, abi: &Abi, role: Role, handle: usize) {
        match abi.handle_mask {
            usize::MAX => self.answer(role, handle),
            _ => self.answer(role, handle as u32),
        }
    }
}
