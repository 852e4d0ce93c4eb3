//! Words, and the stores that are on their way to them.

use crate::case::{AREAS, SOURCES};

/// The words that are not zero. A piece of a message is one word at its first byte: see `read`.
#[derive(Clone, Debug, Default, Hash)]
pub struct Memory {
    addresses: Vec<u64>,
    values: Vec<u64>,
}

/// Stands for the bytes that a sender has at an address.
pub fn piece(source: u64, len: u64) -> u64 {
    (source - SOURCES) << 32 | len
}

impl Memory {
    pub fn get(&self, address: u64) -> u64 {
        self.addresses.binary_search(&address).map_or(0, |at| self.values[at])
    }

    pub fn set(&mut self, address: u64, value: u64) {
        match (self.addresses.binary_search(&address), value) {
            (Ok(at), 0) => _ = (self.addresses.remove(at), self.values.remove(at)),
            (Ok(at), _) => self.values[at] = value,
            (Err(_), 0) => {}
            (Err(at), _) => _ = (self.addresses.insert(at, address), self.values.insert(at, value)),
        }
    }

    /// What a copy takes from a sender's buffer or from a slot.
    pub fn read(&self, from: u64, len: u32) -> u64 {
        if from >= SOURCES {
            return piece(from, len.into());
        }
        Some(self.get(from)).filter(|piece| *piece as u32 == len).unwrap_or(u64::MAX)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Delayed {
    Store(u64, u64),
    /// It has not read its source yet.
    Copy(u64, u64, u32),
    /// A `Fence::Gpu`. It holds back later stores, but not loads.
    Fence,
}

impl Delayed {
    pub fn target(&self) -> Option<u64> {
        match *self {
            Self::Store(to, _) | Self::Copy(to, ..) => Some(to),
            Self::Fence => None,
        }
    }
}

/// A block's stores. They land in any order, but for those to one word and for fences.
#[derive(Clone, Debug, Default, Hash)]
pub struct Buffer(pub Vec<Delayed>);

impl Buffer {
    pub fn push(&mut self, delayed: Delayed) {
        self.0.push(delayed);
        self.lift_fences();
    }

    pub fn take(&mut self, index: usize) -> Delayed {
        let delayed = self.0.remove(index);
        self.lift_fences();
        delayed
    }

    /// A fence for the GPU does not wait for stores to the board, which is the host's.
    fn lift_fences(&mut self) {
        let is_for_host = |it: &Delayed| it.target().is_some_and(|to| to < AREAS);
        while let Some(at) = self.0.iter().position(|it| !is_for_host(it))
            && self.0[at] == Delayed::Fence
        {
            self.0.remove(at);
        }
    }

    /// Whether a store to a word could land, if it came after so many others.
    pub fn lets_pass(&self, index: usize, to: u64) -> bool {
        self.0[..index].iter().all(|it| it.target().is_some_and(|other| other != to))
    }

    pub fn latest(&self, address: u64) -> Option<u64> {
        self.0.iter().rev().find_map(|it| match *it {
            Delayed::Store(to, value) if to == address => Some(value),
            _ => None,
        })
    }

    /// A `Fence::Loads`.
    pub fn read_sources(&mut self, memory: &Memory) {
        for delayed in &mut self.0 {
            if let Delayed::Copy(to, from, len) = *delayed {
                *delayed = Delayed::Store(to, memory.read(from, len));
            }
        }
    }
}
