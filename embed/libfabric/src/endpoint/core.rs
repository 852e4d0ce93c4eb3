//! An endpoint's parts, and what the end of each operation brings about.

use nearwire::{Builder, Completion, Endpoint, ErrorKind, Match, Message, RawBuffer, To, from_any};
use rustc_hash::FxHashMap;

use super::ops::{Op, Ops};
use super::peers::Peers;
use super::report::{Ended, Report, Reporter, entry_of};
use super::rma::{Answer, Request, Rma};
use super::untagged::{Post, Untagged, Waiting};
use crate::abi::*;
use crate::failure::{Result, code};
use crate::memory::{Pieces, Scratch, Span};
use crate::name::Name;
use crate::queue::Entry;
use crate::shared::Shared;
use crate::space;

#[derive(Debug)]
pub struct Ep {
    /// First, so that it has stopped copying when the buffers below are dropped.
    pub(super) endpoint: Endpoint,
    pub(super) ops: Ops,
    pub(super) peers: Peers,
    pub(super) reporter: Reporter,
    pub(super) untagged: Untagged,
    pub(super) rma: Rma,
    /// Messages that peeks have claimed, by their contexts.
    pub(super) claims: FxHashMap<usize, Message>,
    /// How many injected messages have yet to leave.
    pub kept: usize,
    /// The flags of the calls that take none.
    pub tx_defaults: u64,
    pub rx_defaults: u64,
    /// A multi-receive buffer with less room than this is full.
    pub min_room: usize,
}

impl Ep {
    pub fn open(builder: Builder, caps: u64, [tx, rx]: [u64; 2]) -> Result<Self> {
        Ok(Self {
            endpoint: builder.set("linger", "unlimited").open().map_err(code)?,
            ops: Ops::default(),
            peers: Peers::new(caps & FI_DIRECTED_RECV != 0),
            reporter: Reporter::default(),
            untagged: Untagged::default(),
            rma: Rma::new(),
            claims: FxHashMap::default(),
            kept: 0,
            tx_defaults: tx,
            rx_defaults: rx,
            min_room: 16 << 10,
        })
    }

    pub fn name(&self, shared: &Shared) -> Name {
        Name::new(&self.endpoint.address(), shared.site)
    }

    pub fn bind(&mut self, class: usize, index: usize, flags: u64) -> Result {
        match class {
            FI_CLASS_AV => self.peers.bind(index),
            _ => self.reporter.bind(class, index, flags),
        }
    }

    pub fn is_bound_to(&self, class: usize, index: usize) -> bool {
        match class {
            FI_CLASS_AV => self.peers.is_bound_to(index),
            _ => self.reporter.is_bound_to(class, index),
        }
    }

    pub fn enable(&mut self, shared: &mut Shared) -> Result {
        self.peers.enable().map(|()| self.listen(shared))
    }

    /// `FI_COMPLETION`, unless the completions of reads and writes are selective.
    pub fn tx_forced(&self) -> u64 {
        self.reporter.report(FI_RMA, (0, 0)).flags & FI_COMPLETION
    }

    pub fn forget(&mut self, vector: usize, address: u64) {
        self.peers.forget(vector, address);
    }

    /// Takes a turn, and sees to all that it has completed.
    #[inline(always)]
    pub fn progress(&mut self, shared: &mut Shared) {
        if let Ok(Some(completion)) = self.endpoint.poll() {
            self.complete(shared, completion);
            self.catch_up(shared);
        }
    }

    /// Sees to what has completed already. A tagged call that ends at once does this first, since
    /// MPICH counts on hearing of earlier untagged messages before it.
    #[inline]
    pub(super) fn catch_up(&mut self, shared: &mut Shared) {
        while let Some(completion) = self.endpoint.take_completion() {
            self.complete(shared, completion);
        }
    }

    pub fn settle(&mut self, shared: &mut Shared) {
        if self.endpoint.progress().is_ok() {
            self.progress(shared);
        }
    }

    #[inline(always)]
    pub(super) fn start_send(&mut self, shared: &mut Shared, buffer: RawBuffer, to: To, op: Op) {
        if let Some((op, ended)) = self.ops.send(&mut self.endpoint, buffer, to, op) {
            self.finish(shared, op, ended);
        }
    }

    #[inline(always)]
    pub(super) fn start_receive(
        &mut self,
        shared: &mut Shared,
        into: RawBuffer,
        from: Match,
        op: Op,
    ) {
        if let Some((op, ended)) = self.ops.receive(&mut self.endpoint, into, from, op) {
            if op.is_tagged_receive() {
                self.catch_up(shared);
            }
            self.finish(shared, op, ended);
        }
    }

    #[inline(always)]
    pub(super) fn receive_into(
        &mut self,
        shared: &mut Shared,
        pieces: Pieces,
        from: Match,
        report: Report,
    ) {
        let into = pieces.buffer(&self.endpoint).0;
        self.start_receive(shared, into, from, Op::Receive(report, pieces));
    }

    #[inline(always)]
    fn complete(&mut self, shared: &mut Shared, completion: Completion) {
        let op = self.ops.remove(completion.context);
        if !matches!(op, Op::Kept(_) | Op::Owed(_)) {
            shared.yielding.note_work();
        }
        if let (&Op::Receive(report, Pieces { span, layout: None }), &Ok(status)) =
            (&op, &completion.result)
            && report.flags & FI_TAGGED != 0
        {
            // Neither owns anything, which their drop code would take a call to find out.
            std::mem::forget((op, completion));
            return self.reporter.succeed(shared, entry_of(report, span, &status));
        }
        self.finish(shared, op, completion.result);
        self.listen(shared);
        self.post_untagged(shared);
    }

    #[inline(never)]
    fn finish(&mut self, shared: &mut Shared, op: Op, ended: Ended) {
        match op {
            Op::Send(report, _) | Op::SendCopy(report, _) => match ended {
                Ok(_) => self.reporter.succeed(shared, report.entry()),
                Err(error) => self.reporter.fail(shared, report.entry(), error.into(), 0),
            },
            // A peer that has gone misses nothing. Any other loss is an error with no context.
            Op::Kept(_) => {
                self.kept -= 1;
                if let Err(error) = ended
                    && !matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Cancelled)
                {
                    let entry = Entry { flags: FI_SEND, ..Entry::default() };
                    self.reporter.fail(shared, entry, error.into(), 0);
                }
            }
            Op::Owed(_) => {}
            Op::Receive(report, into) => self.reporter.received(shared, report, into.span, ended),
            Op::Discard(report) => {
                let ended = ended.or_else(|error| {
                    error.status().filter(|_| error.kind() == ErrorKind::Truncated).ok_or(error)
                });
                self.reporter.received(shared, report, Span::EMPTY, ended);
            }
            Op::Multi => {
                if let Some((report, room)) = self.untagged.fill(&ended, self.min_room) {
                    self.reporter.received(shared, report, room, ended);
                }
            }
            Op::Listen => {
                if let Some(request) = self.rma.take_request(&shared.regions, ended) {
                    self.answer(shared, request.answer(), request);
                }
            }
            Op::Write(report, end) if ended.is_ok() => {
                self.start_receive(shared, Span::nothing(), end.0, Op::WriteEnd(report));
            }
            Op::Write(report, _) | Op::WriteEnd(report) => {
                self.rma.end_write();
                self.reporter.received(shared, report, Span::EMPTY, ended);
            }
            Op::Serve(mut request) => {
                let Some((answer, entry)) = request.served(ended) else { return };
                self.answer(shared, answer, request);
                entry.into_iter().for_each(|entry| self.reporter.tell(shared, entry));
            }
        }
    }

    /// Posts the untagged receives whose turn has come.
    pub(super) fn post_untagged(&mut self, shared: &mut Shared) {
        while let Some(post) = self.untagged.next_to_post() {
            match post {
                Post::Multi(room, from) => {
                    self.start_receive(shared, room.buffer(&self.endpoint).0, from, Op::Multi);
                }
                Post::Single(Waiting { report, from, room }) => {
                    self.receive_into(shared, room, from, report);
                }
            }
        }
    }

    /// Keeps a receive posted for the next request.
    fn listen(&mut self, shared: &mut Shared) {
        while self.peers.is_enabled()
            && let Some(inbox) = self.rma.next_to_post()
        {
            self.start_receive(shared, inbox, from_any().space(space::REQUEST), Op::Listen);
        }
    }

    fn answer(&mut self, shared: &mut Shared, answer: Answer, request: Box<Request>) {
        let op = Op::Serve(request);
        match answer {
            Answer::Receive(span, from) => {
                self.start_receive(shared, span.buffer(&self.endpoint).0, from, op);
            }
            Answer::Send(span, to) => {
                self.start_send(shared, span.buffer(&self.endpoint).0, to, op);
            }
            Answer::Reply(to) => {
                self.start_send(shared, Span::nothing(), to, Op::Owed(Scratch::default()));
            }
        }
    }

    /// Withdraws what is under way on a region, and waits for claimed copies to end.
    pub fn stop_serving(&mut self, shared: &mut Shared, key: u64) {
        let uses = |op: &Op| matches!(op, Op::Serve(request) if request.uses(key));
        self.ops.find(uses).for_each(|context| drop(self.endpoint.cancel_submitted(context)));
        while self.ops.find(uses).next().is_some() {
            let Ok(Some(completion)) = self.endpoint.poll_for(None) else { return };
            self.complete(shared, completion);
        }
    }
}
