//! What an application has allocated.

use std::collections::BTreeMap;

use nearwire_ipc::Error;
use nearwire_ipc::driver::Span;

use super::Allocator;
use crate::Result;

#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub span: Span,
    pub allocator: Allocator,
    pub ordinal: u32,
}

#[derive(Debug, Default)]
pub(super) struct Ledger(BTreeMap<u64, Entry>);

impl Ledger {
    pub fn add(&mut self, start: u64, len: u64, allocator: Allocator, ordinal: u32) -> u64 {
        self.0.insert(start, Entry { span: Span { start, len }, allocator, ordinal });
        start
    }

    pub fn check(&self, address: u64, len: u64) -> Result<()> {
        match self.0.range(..=address).next_back() {
            Some((_, entry)) if entry.span.holds(address, len) => Ok(()),
            _ => Err(Error::bad_buffer(format!(
                "the {len} bytes at {address:#x} are not in one of this application's allocations"
            ))),
        }
    }

    pub fn remove(&mut self, address: u64) -> Result<Entry> {
        let unknown = || Error::bad_buffer(format!("no allocation starts at {address:#x}"));
        self.0.remove(&address).ok_or_else(unknown)
    }

    pub fn forget_gpu(&mut self, ordinal: u32) {
        self.0.retain(|_, entry| entry.ordinal != ordinal);
    }
}
