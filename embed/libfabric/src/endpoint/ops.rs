//! What nearwire has pending.

use std::collections::BTreeSet;

use nearwire::{Endpoint, Match, RawBuffer, To};
use slab::Slab;

use super::report::{Ended, Report};
use super::rma::Request;
use crate::abi::*;
use crate::memory::{Pieces, Scratch};

/// A send or a receive of nearwire's.
#[derive(Debug)]
pub enum Op {
    Send(Report, #[expect(dead_code, reason = "nearwire reads its layout")] Pieces),
    /// A receive or a read.
    Receive(Report, Pieces),
    /// A send from a copy of the caller's buffer.
    SendCopy(Report, #[expect(dead_code, reason = "nearwire reads it")] Scratch),
    /// An inject, which the caller takes to have ended.
    Kept(#[expect(dead_code, reason = "nearwire reads it")] Scratch),
    /// A send that the caller knows nothing of.
    Owed(#[expect(dead_code, reason = "nearwire reads it")] Scratch),
    Discard(Report),
    /// The next message for the first multi-receive buffer.
    Multi,
    /// The next request to read or write.
    Listen,
    /// The bytes of a write, with the receive that will bring its end.
    Write(Report, Box<(Match, Pieces, Scratch)>),
    WriteEnd(Report),
    /// The bytes of a peer's read or write.
    Serve(Box<Request>),
}

impl Op {
    pub fn is_tagged_receive(&self) -> bool {
        matches!(self, Self::Receive(it, _) if it.flags & FI_TAGGED != 0)
    }

    /// The caller's context, if it can be cancelled by that.
    fn name(&self) -> Option<usize> {
        match self {
            Self::Send(it, _) | Self::SendCopy(it, _) | Self::Receive(it, _) => {
                (it.flags & FI_RMA == 0).then_some(it.context)
            }
            _ => None,
        }
    }
}

#[derive(Debug, Default)]
pub struct Ops {
    /// By the context that nearwire was given.
    all: Slab<Op>,
    /// Their names, with those contexts. It is kept only from a cancel until they have all ended.
    names: BTreeSet<(usize, u64)>,
}

impl Ops {
    /// The context that the next operation will have.
    #[inline(always)]
    pub fn next(&self) -> u64 {
        self.all.vacant_key() as u64
    }

    /// Gives the operation back if it has ended already.
    #[inline(always)]
    pub fn send(
        &mut self,
        endpoint: &mut Endpoint,
        buffer: RawBuffer,
        to: To,
        op: Op,
    ) -> Option<(Op, Ended)> {
        if let Some(ended) = endpoint.submit_send(buffer, to, self.next()) {
            return Some((op, ended));
        }
        self.insert(op);
        None
    }

    /// The same for a receive.
    #[inline(always)]
    pub fn receive(
        &mut self,
        endpoint: &mut Endpoint,
        into: RawBuffer,
        from: Match,
        op: Op,
    ) -> Option<(Op, Ended)> {
        if let Some(ended) = endpoint.submit_recv(into, from, self.next()) {
            return Some((op, ended));
        }
        self.insert(op);
        None
    }

    #[inline(always)]
    fn insert(&mut self, op: Op) {
        if !self.names.is_empty() {
            self.names.extend(op.name().map(|name| (name, self.all.vacant_key() as u64)));
        }
        self.all.insert(op);
    }

    #[inline(always)]
    pub fn remove(&mut self, context: u64) -> Op {
        if !self.names.is_empty()
            && let Some(name) = self.all[context as usize].name()
        {
            self.names.remove(&(name, context));
        }
        self.all.remove(context as usize)
    }

    pub fn get(&self, context: u64) -> Option<&Op> {
        self.all.get(context as usize)
    }

    /// The contexts of those that are wanted.
    pub fn find(&self, is_wanted: impl Fn(&Op) -> bool) -> impl Iterator<Item = u64> {
        self.all.iter().filter(move |(_, op)| is_wanted(op)).map(|(index, _)| index as u64)
    }

    /// The contexts of those that the caller knows by this name.
    pub fn named(&mut self, name: usize) -> Vec<u64> {
        if self.names.is_empty() {
            self.names =
                self.all.iter().filter_map(|(at, op)| Some((op.name()?, at as u64))).collect();
        }
        self.names.range((name, 0)..=(name, u64::MAX)).map(|it| it.1).collect()
    }
}
