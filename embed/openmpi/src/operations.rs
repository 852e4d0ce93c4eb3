//! The gets, puts and atomic operations that are under way.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};

use nearwire::link::Link;
use nearwire::{Error, Result};
use rustc_hash::FxHashMap;
use slab::Slab;

use crate::abi::{Endpoint, RdmaCallback};
use crate::host::module;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Get,
    Put,
    /// With the bytes of its result.
    Atomic(usize),
}

/// A get, a put or an atomic that is under way, and what its callback is given.
pub struct Operation {
    pub kind: Kind,
    pub peer: usize,
    pub local: *mut c_void,
    pub local_handle: *mut c_void,
    pub callback: Option<RdmaCallback>,
    pub context: *mut c_void,
    pub data: *mut c_void,
}

impl Operation {
    pub fn finish(self, status: c_int) {
        let Self { peer, local, local_handle, callback, context, data, .. } = self;
        if let Some(callback) = callback {
            // SAFETY: this is the call that Open MPI asked for.
            unsafe {
                callback(module(), Endpoint::of(peer), local, local_handle, context, data, status);
            }
        }
    }
}

/// The puts to one peer that have left. Open MPI takes a put's callback to mean that its bytes
/// have landed, so each waits for a flush. One flush at a time serves all that came before it.
#[derive(Default)]
struct Landing {
    flushing: Vec<usize>,
    later: Vec<usize>,
}

#[derive(Default)]
pub struct Operations {
    all: Slab<Operation>,
    landings: FxHashMap<usize, Landing>,
    ended: VecDeque<(Operation, Result<()>)>,
}

impl Operations {
    /// Returns the context by which the link or the peer is to name it.
    pub fn insert(&mut self, operation: Operation) -> usize {
        self.all.insert(operation)
    }

    pub fn end(&mut self, index: usize, result: Result<()>) {
        self.ended.extend(self.all.try_remove(index).map(|operation| (operation, result)));
    }

    pub fn next_ended(&mut self) -> Option<(Operation, Result<()>)> {
        self.ended.pop_front()
    }

    pub fn on_transferred(&mut self, link: &mut Link, index: usize, result: Result<()>) {
        match self.all.get(index) {
            Some(&Operation { kind: Kind::Put, peer, .. }) if result.is_ok() => {
                self.landings.entry(peer).or_default().later.push(index);
                self.flush(link, peer);
            }
            _ => self.end(index, result),
        }
    }

    fn flush(&mut self, link: &mut Link, peer: usize) {
        let Landing { flushing, later } = self.landings.entry(peer).or_default();
        if flushing.is_empty() && !later.is_empty() {
            std::mem::swap(flushing, later);
            if let Err(error) = link.flush(peer, peer as u64) {
                self.on_flushed(link, peer, &Err(error));
            }
        }
    }

    pub fn on_flushed(&mut self, link: &mut Link, peer: usize, result: &Result<()>) {
        for index in std::mem::take(&mut self.landings.entry(peer).or_default().flushing) {
            self.end(index, result.clone());
        }
        self.flush(link, peer);
    }

    /// Writes the result of an atomic operation, and gives that back.
    pub fn on_answer(&mut self, index: usize, old: i64) -> Option<Operation> {
        let &Operation { kind: Kind::Atomic(len), local, .. } = self.all.get(index)? else {
            return None;
        };
        // SAFETY: Open MPI keeps the place for the result until the callback.
        unsafe {
            match len {
                4 => local.cast::<i32>().write_unaligned(old as i32),
                _ => local.cast::<i64>().write_unaligned(old),
            }
        }
        Some(self.all.remove(index))
    }

    /// Ends the operations that a lost peer will never answer.
    pub fn fail_atomics(&mut self, peer: usize, error: &Error) {
        let waits = |it: &Operation| it.peer == peer && matches!(it.kind, Kind::Atomic(_));
        let waiting = self.all.iter().filter(|(_, it)| waits(it)).map(|(index, _)| index);
        for index in waiting.collect::<Vec<_>>() {
            self.end(index, Err(error.clone()));
        }
    }
}
