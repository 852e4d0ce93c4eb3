//! What nearwire has pending.

use nearwire::{Endpoint, Match, RawBuffer, To};
use slab::Slab;

use super::report::{Ended, Report};
use super::rma::Request;
use crate::abi::*;
use crate::memory::{Scratch, Span};

/// A send or a receive of nearwire's.
#[derive(Debug)]
pub enum Op {
    Send(Report),
    /// A receive or a read.
    Receive(Report, Span),
    /// A send from a copy of the caller's buffer.
    SendCopy(Report, #[expect(dead_code, reason = "nearwire reads it")] Scratch),
    /// An inject, which the caller takes to have ended.
    Kept(#[expect(dead_code, reason = "nearwire reads it")] Scratch),
    /// A send that the caller knows nothing of.
    Owed(#[expect(dead_code, reason = "nearwire reads it")] Scratch),
    /// A receive or a read into several pieces: where its message arrives, and the pieces.
    Scatter(Report, Box<(Scratch, Vec<Span>)>),
    Discard(Report),
    /// The next message for the first multi-receive buffer.
    Multi,
    /// The next request to read or write.
    Listen,
    /// The bytes of a write, with the receive that will bring its end.
    Write(Report, Box<(Match, Scratch)>),
    WriteEnd(Report),
    /// The bytes of a peer's read or write.
    Serve(Box<Request>),
}

impl Op {
    pub fn is_send(&self) -> bool {
        match self {
            Self::Send(_)
            | Self::SendCopy(..)
            | Self::Kept(_)
            | Self::Owed(_)
            | Self::Write(..) => true,
            Self::Serve(request) => !request.is_write(),
            _ => false,
        }
    }

    pub fn is_tagged_receive(&self) -> bool {
        matches!(self, Self::Receive(it, _) | Self::Scatter(it, _) if it.flags & FI_TAGGED != 0)
    }

    pub fn is_cancelled_by(&self, context: usize) -> bool {
        match self {
            Self::Send(it)
            | Self::SendCopy(it, _)
            | Self::Receive(it, _)
            | Self::Scatter(it, _) => it.context == context && it.flags & FI_RMA == 0,
            _ => false,
        }
    }
}

#[derive(Debug, Default)]
pub struct Ops {
    /// By the context that nearwire was given.
    all: Slab<Op>,
    /// The peer of each of those that is a send.
    targets: Vec<usize>,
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
        (peer, to): (usize, To),
        op: Op,
    ) -> Option<(Op, Ended)> {
        let index = self.all.vacant_key();
        if let Some(ended) = endpoint.submit_send(buffer, to, index as u64) {
            return Some((op, ended));
        }
        self.all.insert(op);
        self.targets.resize(self.all.capacity(), 0);
        self.targets[index] = peer;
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
        self.all.insert(op);
        None
    }

    #[inline(always)]
    pub fn remove(&mut self, context: u64) -> Op {
        self.all.remove(context as usize)
    }

    pub fn get(&self, context: u64) -> Option<&Op> {
        self.all.get(context as usize)
    }

    /// The contexts of those that are wanted.
    pub fn find(&self, is_wanted: impl Fn(&Op) -> bool) -> impl Iterator<Item = u64> {
        self.all.iter().filter(move |(_, op)| is_wanted(op)).map(|(index, _)| index as u64)
    }

    /// The peer of the last send that had this context.
    pub fn target(&self, context: u64) -> usize {
        self.targets[context as usize]
    }
}
