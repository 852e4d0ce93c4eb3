//! Operations on borrowed buffers, all of which end before their scope does.

use std::fmt;
use std::marker::PhantomData;

use super::calls::Calls;
use super::endpoint::Endpoint;
use super::engine::Engine;
use super::op::Started;
use super::withdraw::cancelled;
use crate::buffer::{source, target};
use crate::{Buffer, BufferMut, Error, Match, Result, Status, To};

/// A lifetime that can be neither shortened nor lengthened.
type Fixed<'a> = PhantomData<fn(&'a ()) -> &'a ()>;

/// Starts sends and receives on buffers that are borrowed for `'env`. See [`Endpoint::scope`].
pub struct Scope<'scope, 'env> {
    endpoint: &'scope mut Endpoint,
    /// Each operation, and whether the caller has been given its result.
    ops: Vec<(Started, bool)>,
    /// Every operation before this one has been given.
    settled: usize,
    _lifetimes: (Fixed<'scope>, Fixed<'env>),
}

/// An operation of one [`Scope`].
#[derive(Clone, Copy, Debug)]
pub struct Ticket<'scope>(usize, Fixed<'scope>);

impl<'scope, 'env> Scope<'scope, 'env> {
    pub(super) fn new(endpoint: &'scope mut Endpoint) -> Self {
        let ops = endpoint.engine().map(|engine| std::mem::take(&mut engine.tickets));
        Self { endpoint, ops: ops.unwrap_or_default(), settled: 0, _lifetimes: Default::default() }
    }

    #[inline(always)]
    fn start(&mut self, start: impl FnOnce(&mut Engine) -> Started) -> Ticket<'scope> {
        let started = self.endpoint.engine().map_or_else(|it| Started::Done(Err(it)), start);
        self.ops.push((started, false));
        Ticket(self.ops.len() - 1, PhantomData)
    }

    /// Starts a send.
    #[inline]
    pub fn isend<B: Buffer + ?Sized>(&mut self, buffer: &'env B, to: To) -> Ticket<'scope> {
        let raw = source(buffer);
        self.start(|engine| engine.start_send(&raw, &to, false))
    }

    /// Starts a receive.
    #[inline]
    pub fn irecv<B: BufferMut + ?Sized>(
        &mut self,
        buffer: &'env mut B,
        from: Match,
    ) -> Ticket<'scope> {
        let raw = target(buffer);
        self.start(|engine| engine.start_receive(&raw, &from, false))
    }

    /// [`Endpoint::send`], while the scope's operations go on.
    pub fn send<B: Buffer + ?Sized>(&mut self, buffer: &B, to: To) -> Result<Status> {
        self.endpoint.send(buffer, to)
    }

    /// [`Endpoint::recv`], while the scope's operations go on.
    pub fn recv<B: BufferMut + ?Sized>(&mut self, buffer: &mut B, from: Match) -> Result<Status> {
        self.endpoint.recv(buffer, from)
    }

    /// Waits for one operation.
    #[inline]
    pub fn wait(&mut self, ticket: Ticket<'scope>) -> Result<Status> {
        let (started, given) = &mut self.ops[ticket.0];
        *given = true;
        match started {
            Started::Done(result) => result.clone(),
            &mut Started::Pending(index) => {
                let engine = self.endpoint.engine()?;
                let result = engine.collect(index).unwrap_or_else(|| engine.finish_pending(index));
                *started = Started::Done(result.clone());
                result
            }
        }
    }

    /// Makes progress, and gives an operation's result if it has ended.
    pub fn test(&mut self, ticket: Ticket<'scope>) -> Option<Result<Status>> {
        if let (Started::Pending(index), Ok(engine)) =
            (&self.ops[ticket.0].0, self.endpoint.engine())
        {
            self.ops[ticket.0].0 = Started::Done(engine.test(*index)?);
        }
        Some(self.wait(ticket))
    }

    /// Cancels an operation as [`Endpoint::cancel`] does, waits for it, and gives its result.
    pub fn cancel(&mut self, ticket: Ticket<'scope>) -> Result<Status> {
        if let Started::Pending(index) = self.ops[ticket.0].0 {
            self.endpoint.engine()?.abort(index, cancelled());
        }
        self.wait(ticket)
    }

    /// Waits for every operation, and returns the first error that has not been given already.
    #[inline]
    pub fn wait_all(&mut self) -> Result<()> {
        let mut first: Option<Error> = None;
        for at in std::mem::replace(&mut self.settled, self.ops.len())..self.ops.len() {
            if !matches!(self.ops[at], (Started::Done(Ok(_)), _) | (Started::Done(_), true)) {
                first = first.or(self.wait(Ticket(at, PhantomData)).err());
            }
        }
        first.map_or(Ok(()), Err)
    }
}

/// Only an error or a panic leaves anything pending here.
impl Drop for Scope<'_, '_> {
    fn drop(&mut self) {
        let Ok(engine) = self.endpoint.engine() else { return };
        let pending = || {
            let unsettled = self.ops[self.settled..].iter();
            unsettled.filter_map(|(started, _)| {
                if let Started::Pending(index) = started { Some(*index) } else { None }
            })
        };
        // The newest first, so that a message that one gives back does not go to the next.
        pending().rev().for_each(|index| engine.abort(index, cancelled()));
        pending().for_each(|index| drop(engine.finish_pending(index)));
        self.ops.clear();
        engine.tickets = std::mem::take(&mut self.ops);
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("operations", &self.ops.len()).finish_non_exhaustive()
    }
}
