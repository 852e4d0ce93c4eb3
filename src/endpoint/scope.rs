//! Operations on borrowed buffers, all of which end before their scope does.

use std::fmt;
use std::marker::PhantomData;

use super::calls::Calls;
use super::single::Endpoint;
use crate::memory::{source, target};
use crate::tagged::{Engine, Started};
use crate::{Buffer, BufferMut, Error, Match, Result, Status, To};

/// A lifetime that can be neither shortened nor lengthened.
type Fixed<'a> = PhantomData<fn(&'a ()) -> &'a ()>;

/// Starts sends and receives on buffers that are borrowed for `'env`. See [`Endpoint::scope`].
pub struct Scope<'scope, 'env> {
    endpoint: &'scope mut Endpoint,
    ops: Vec<Entry>,
    /// Each with whether the caller has been given it.
    errors: Vec<(Error, bool)>,
    /// Every operation before this one has been given.
    settled: usize,
    _lifetimes: (Fixed<'scope>, Fixed<'env>),
}

/// How an operation stands.
#[derive(Clone, Copy, Debug)]
pub(super) enum Entry {
    Pending(usize),
    Succeeded(Status),
    /// With this error of its scope.
    Failed(usize),
}

/// An operation of one [`Scope`].
#[derive(Clone, Copy, Debug)]
pub struct Ticket<'scope>(usize, Fixed<'scope>);

impl<'scope, 'env> Scope<'scope, 'env> {
    pub(super) fn new(endpoint: &'scope mut Endpoint) -> Self {
        Self {
            ops: std::mem::take(&mut endpoint.tickets),
            endpoint,
            errors: Vec::new(),
            settled: 0,
            _lifetimes: Default::default(),
        }
    }

    #[inline(always)]
    fn issue(&mut self, entry: Entry) -> Ticket<'scope> {
        self.ops.push(entry);
        Ticket(self.ops.len() - 1, PhantomData)
    }

    #[inline(never)]
    fn start(&mut self, start: impl FnOnce(&mut Engine) -> Started) -> Ticket<'scope> {
        let started = self.endpoint.call(|it| it.map_or_else(|it| Started::Done(Err(it)), start));
        let entry = match started {
            Started::Pending(index) => Entry::Pending(index),
            Started::Done(result) => self.enter(result),
        };
        self.issue(entry)
    }

    #[inline(always)]
    fn enter(&mut self, result: Result<Status>) -> Entry {
        result.map_or_else(|error| self.enter_failure(error), Entry::Succeeded)
    }

    #[cold]
    fn enter_failure(&mut self, error: Error) -> Entry {
        self.errors.push((error, false));
        Entry::Failed(self.errors.len() - 1)
    }

    /// Starts a send.
    #[inline(always)]
    pub fn isend<B: Buffer + ?Sized>(&mut self, buffer: &'env B, to: To) -> Ticket<'scope> {
        let raw = source(buffer);
        if let Some(engine) = self.endpoint.own_engine()
            && let Some(status) = engine.send_now(&raw, &to)
        {
            return self.issue(Entry::Succeeded(status));
        }
        self.start(move |engine| engine.begin_send(raw, to, false))
    }

    /// Starts a receive.
    #[inline(always)]
    pub fn irecv<B: BufferMut + ?Sized>(
        &mut self,
        buffer: &'env mut B,
        from: Match,
    ) -> Ticket<'scope> {
        let raw = target(buffer);
        if let Some(engine) = self.endpoint.own_engine()
            && let Some(index) = engine.post_now(&raw, &from, false)
        {
            return self.issue(Entry::Pending(index));
        }
        self.start(move |engine| Started::Pending(engine.begin_receive(raw, from, false)))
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
        loop {
            match self.ops[ticket.0] {
                Entry::Succeeded(status) => return Ok(status),
                Entry::Failed(at) => {
                    self.errors[at].1 = true;
                    return Err(self.errors[at].0.clone());
                }
                Entry::Pending(index) => self.finish(ticket.0, index),
            }
        }
    }

    fn finish(&mut self, at: usize, index: usize) {
        let result = self.endpoint.call(|engine| engine?.result_of(index));
        self.ops[at] = self.enter(result);
    }

    /// Makes progress, and gives an operation's result if it has ended.
    pub fn test(&mut self, ticket: Ticket<'scope>) -> Option<Result<Status>> {
        if let Entry::Pending(index) = self.ops[ticket.0] {
            let test = |engine: Result<&mut Engine>| {
                Ok(engine?.catch_up(|it| it.ops.collect(index)).map(|it| it.result))
            };
            let result = self.endpoint.call(test).transpose()?.flatten();
            self.ops[ticket.0] = self.enter(result);
        }
        Some(self.wait(ticket))
    }

    /// Cancels an operation as [`Endpoint::cancel`] does, waits for it, and gives its result.
    pub fn cancel(&mut self, ticket: Ticket<'scope>) -> Result<Status> {
        if let Entry::Pending(index) = self.ops[ticket.0] {
            self.endpoint.call(|engine| engine.map(|it| it.abort(index, Error::cancelled())))?;
        }
        self.wait(ticket)
    }

    /// Waits for every operation, and returns the first error that has not been given already.
    #[inline]
    pub fn wait_all(&mut self) -> Result<()> {
        let mut at = self.settled;
        loop {
            at += self.collect_successes(at);
            match self.ops.get(at) {
                Some(&Entry::Pending(index)) => self.finish(at, index),
                _ => break,
            }
        }
        let from = std::mem::replace(&mut self.settled, at);
        if self.errors.is_empty() { Ok(()) } else { self.first_error(from) }
    }

    /// Returns how many operations from `at` are then known to have ended.
    #[inline]
    fn collect_successes(&mut self, at: usize) -> usize {
        let mut engine = self.endpoint.own_engine();
        let ended = |entry: &mut Entry| {
            let Entry::Pending(index) = *entry else { return true };
            let status = engine.as_mut().and_then(|engine| engine.ops.collect_success(index));
            status.map(|status| *entry = Entry::Succeeded(status)).is_some()
        };
        self.ops[at..].iter_mut().map(ended).take_while(|ended| *ended).count()
    }

    #[cold]
    fn first_error(&mut self, from: usize) -> Result<()> {
        let mut first = None;
        for entry in &self.ops[from..] {
            if let Entry::Failed(at) = *entry
                && !std::mem::replace(&mut self.errors[at].1, true)
            {
                first = first.or(Some(at));
            }
        }
        first.map_or(Ok(()), |at| Err(self.errors[at].0.clone()))
    }
}

/// Only an error or a panic leaves anything pending here.
impl Drop for Scope<'_, '_> {
    fn drop(&mut self) {
        self.endpoint.call(|engine| {
            let Ok(engine) = engine else { return };
            let pending = || {
                let unsettled = self.ops[self.settled..].iter();
                unsettled.filter_map(|entry| {
                    if let Entry::Pending(index) = entry { Some(*index) } else { None }
                })
            };
            // The newest first, so that a message that one gives back does not go to the next.
            pending().rev().for_each(|index| engine.abort(index, Error::cancelled()));
            pending().for_each(|index| drop(engine.finish(index)));
        });
        self.ops.clear();
        self.endpoint.tickets = std::mem::take(&mut self.ops);
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("operations", &self.ops.len()).finish_non_exhaustive()
    }
}
