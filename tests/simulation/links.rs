//! With any limits, buffers and faults, a link's records arrive whole and in order, each of its
//! operations ends exactly once, and success means the right bytes.
#![allow(unsafe_code, reason = "a put and a get take a key on trust")]

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use nearwire::link::{Access, Event, Exposure, Key, Link, Operation};
use nearwire::sim::{Live, Outcome, Rank, SimDriver};
use nearwire::{Error, ErrorKind, RawBuffer, Result, Rung};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::memory::{Memory, POISON, payload};
use crate::plan::{Message, Plan, message, plans};

/// What surrounds the part of an exposed buffer that a transfer is for.
const MARGIN: u8 = 0x3c;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Record,
    Get,
    /// It is flushed at once, or else once it has ended.
    Put(bool),
}

/// The source of `message` acts on a buffer of its target. Its timeouts say when the one cancels
/// and the other withdraws.
#[derive(Clone, Debug)]
struct Errand {
    kind: Kind,
    margin: usize,
    message: Message,
}

impl Errand {
    /// The whole exposed buffer, with or without the payload.
    fn exposed(&self, id: usize, is_filled: bool) -> Vec<u8> {
        let mut bytes = vec![MARGIN; self.message.len + 2 * self.margin];
        if is_filled {
            bytes[self.margin..][..self.message.len].copy_from_slice(payload(id, self.message.len));
        }
        bytes
    }
}

fn errand(size: usize, on_gpu: f64, hasty: f64) -> impl Strategy<Value = Errand> {
    let kind = select(&[Kind::Record, Kind::Get, Kind::Put(true), Kind::Put(false)][..]);
    let (margin, is_alike) = (select(&[0, 1, 64, 4099][..]), prop::bool::weighted(0.3));
    (kind, margin, is_alike, message(size, on_gpu, hasty)).prop_map(
        |(kind, margin, is_alike, mut message)| {
            // Without this, few transfers would go by `gpu-bounce`.
            if is_alike {
                message.memory[1] = message.memory[0];
            }
            if kind == Kind::Record {
                message.len = message.len.min(Link::MAX_RECORD);
            }
            Errand { kind, margin, message }
        },
    )
}

/// What a record is. Its label has this above the index of its errand.
const DATA: u64 = 0;
/// It is empty if the buffer could not be exposed.
const KEY: u64 = 1;
const DONE: u64 = 2;
const FAREWELL: u64 = 3;

/// What all ranks have done. It outlives their links.
#[derive(Default)]
struct Board {
    /// The buffers, by errand and side: 0 for the source, 1 for the target.
    buffers: HashMap<(usize, usize), Memory>,
    /// What each exposed buffer held when it was handed back.
    withdrawn: HashMap<usize, Option<Vec<u8>>>,
    /// By sender and receiver.
    streams: HashMap<(usize, usize), Stream>,
    rungs: Vec<(Kind, Rung)>,
    /// Each with its rank, its peer and the errands that it may be about.
    errors: Vec<(usize, usize, Vec<usize>, Error)>,
    gpus: HashMap<usize, Arc<SimDriver>>,
    finished: Vec<usize>,
}

/// The labels of one rank's records to another.
#[derive(Debug, Default)]
struct Stream {
    sent: Vec<u64>,
    /// How many of those a flush has vouched for.
    flushed: usize,
    received: Vec<u64>,
}

struct Flush {
    peer: usize,
    records: usize,
    /// The puts that began since the last flush to that peer.
    puts: Vec<usize>,
}

#[derive(Default)]
struct Peer {
    outbox: VecDeque<(u64, Vec<u8>)>,
    unflushed: Vec<usize>,
    has_said_farewell: bool,
    is_lost: bool,
}

#[derive(Default)]
struct Pending {
    /// The errands whose keys are still to come.
    keys: Vec<usize>,
    operations: HashMap<usize, Operation>,
    /// The puts that have succeeded, and wait for their flush.
    unlanded: Vec<usize>,
    /// `None` once it is being withdrawn.
    exposures: HashMap<usize, Option<Exposure>>,
    flushes: HashMap<u64, Flush>,
    /// When to give up on which side of which errand.
    timers: Vec<(Duration, usize, usize)>,
}

struct Party<'a> {
    link: Link,
    peers: Vec<Peer>,
    pending: Pending,
    flushes: u64,
    plan: &'a Plan<Errand>,
    rank: &'a Rank,
    board: &'a RefCell<Board>,
}

fn take_part(plan: &Plan<Errand>, rank: &Rank, board: &RefCell<Board>) {
    let (me, size) = (rank.index(), rank.size());
    board.borrow_mut().gpus.insert(me, Arc::clone(rank.gpu()));
    let link = match plan.builder(rank).open_link() {
        Ok(link) => link,
        Err(error) => return assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}"),
    };
    let peers = (0..size).map(|_| Peer::default()).collect();
    let mut party =
        Party { link, peers, pending: Pending::default(), flushes: 0, plan, rank, board };
    (0..plan.messages.len()).for_each(|id| party.prepare(id));
    party.send_queued();
    rank.sleep(Duration::from_micros(plan.ranks[me].delay));

    party.run_until(Party::is_idle);
    (0..size).for_each(|peer| party.queue(peer, FAREWELL, 0, Vec::new()));
    party.run_until(Party::is_idle);
    (0..size).for_each(|peer| party.flush(peer));
    party.run_until(|it| {
        it.is_idle() && it.peers.iter().all(|peer| peer.has_said_farewell || peer.is_lost)
    });

    // Nothing is pending, so an operation that ends now ends twice.
    rank.sleep(Duration::from_micros(rank.random(0..500)));
    while let Some(event) = party.link.poll().unwrap() {
        party.handle(event);
    }
    drop(party);
    let mut board = board.borrow_mut();
    for (&(id, side), memory) in &board.buffers {
        let Message { source, target, .. } = plan.messages[id].message;
        if [source, target][side] == me {
            memory.check_poison(rank.gpu());
        }
    }
    board.finished.push(me);
}

impl Party<'_> {
    fn is_idle(&self) -> bool {
        let Pending { keys, operations, exposures, flushes, .. } = &self.pending;
        keys.len() + operations.len() + exposures.len() + flushes.len() == 0
            && self.peers.iter().all(|peer| peer.outbox.is_empty())
    }

    fn run_until(&mut self, is_done: fn(&Self) -> bool) {
        loop {
            let now = self.rank.now();
            let due: Vec<_> = self.pending.timers.extract_if(.., |it| it.0 <= now).collect();
            for (_, id, side) in due {
                match (side, self.pending.operations.get(&id)) {
                    (0, Some(operation)) => self.link.cancel(*operation).unwrap(),
                    (0, None) => {}
                    _ => self.withdraw(id),
                }
            }
            self.send_queued();
            if is_done(self) {
                return;
            }
            let timeout = self.pending.timers.iter().map(|it| it.0 - now).min();
            if let Some(event) = self.link.wait(timeout).unwrap() {
                self.handle(event);
            }
        }
    }

    fn note_error(&self, peer: usize, ids: &[usize], error: Error) {
        self.board.borrow_mut().errors.push((self.rank.index(), peer, ids.to_vec(), error));
    }

    fn with_stream<T>(&self, ranks: (usize, usize), use_it: impl FnOnce(&mut Stream) -> T) -> T {
        use_it(self.board.borrow_mut().streams.entry(ranks).or_default())
    }

    fn queue(&mut self, peer: usize, what: u64, id: usize, bytes: Vec<u8>) {
        self.peers[peer].outbox.push_back((what << 32 | id as u64, bytes));
    }

    fn send_queued(&mut self) {
        for peer in 0..self.peers.len() {
            while let Some((label, bytes)) = self.peers[peer].outbox.front() {
                let parts = bytes.split_at(bytes.len().min(*label as usize % 40));
                match self.link.send_parts(peer, *label, parts.into()) {
                    Ok(true) => {
                        self.with_stream((self.rank.index(), peer), |it| it.sent.push(*label))
                    }
                    Ok(false) => break,
                    Err(error) => self.note_error(peer, &[], error),
                }
                self.peers[peer].outbox.pop_front();
            }
        }
    }

    /// Makes the buffer of one side of an errand, and starts that side's timer.
    fn buffer(&mut self, id: usize, side: usize, bytes: &[u8]) -> RawBuffer {
        let message = &self.plan.messages[id].message;
        let heap = message.in_heap[side].then(|| self.link.alloc(bytes.len()).unwrap());
        let memory = Memory::new(self.rank.gpu(), message.memory[side], heap, bytes);
        let due = message.timeouts[side].map(|us| self.rank.now() + Duration::from_micros(us));
        self.pending.timers.extend(due.map(|due| (due, id, side)));
        self.board.borrow_mut().buffers.entry((id, side)).or_insert(memory).raw()
    }

    /// Returns what the buffer held.
    fn take_back(&self, id: usize, side: usize) -> Option<Vec<u8>> {
        let mut board = self.board.borrow_mut();
        let memory = board.buffers.get_mut(&(id, side)).unwrap();
        let bytes = memory.read(self.rank.gpu());
        memory.poison(self.rank.gpu());
        bytes
    }

    fn prepare(&mut self, id: usize) {
        let errand @ Errand { kind, message, .. } = &self.plan.messages[id];
        if message.source == self.rank.index() {
            match kind {
                Kind::Record => {
                    self.queue(message.target, DATA, id, payload(id, message.len).into())
                }
                _ => self.pending.keys.push(id),
            }
        }
        if message.target != self.rank.index() || *kind == Kind::Record {
            return;
        }
        let buffer = self.buffer(id, 1, &errand.exposed(id, *kind == Kind::Get));
        let access = if *kind == Kind::Get { Access::Read } else { Access::ReadWrite };
        match self.link.expose(buffer, access, id as u64) {
            Ok(exposure) => {
                self.queue(message.source, KEY, id, exposure.key().to_bytes());
                self.pending.exposures.insert(id, Some(exposure));
            }
            Err(error) => {
                self.queue(message.source, KEY, id, Vec::new());
                self.note_error(message.target, &[], error);
                self.take_back(id, 1);
            }
        }
    }

    fn withdraw(&mut self, id: usize) {
        if let Some(exposure) = self.pending.exposures.get_mut(&id).and_then(Option::take) {
            self.link.withdraw(exposure).unwrap();
        }
    }

    fn start(&mut self, id: usize, key: &Key) {
        let Errand { kind, margin, message: Message { target, len, .. } } = self.plan.messages[id];
        let (start, buffer) = match kind {
            Kind::Get => (
                Link::get as unsafe fn(_, _, _, _, _, _) -> _,
                self.buffer(id, 0, &vec![POISON; len]),
            ),
            _ => (Link::put as _, self.buffer(id, 0, payload(id, len))),
        };
        // SAFETY: the key is as its link made it, and the board keeps the buffer.
        match unsafe { start(&mut self.link, target, key, margin as u64, buffer, id as u64) } {
            Ok(operation) => drop(self.pending.operations.insert(id, operation)),
            Err(error) => return self.conclude(id, Err(error)),
        }
        self.peers[target].unflushed.extend((kind != Kind::Get).then_some(id));
        if kind == Kind::Put(true) {
            self.flush(target);
        }
    }

    fn conclude(&mut self, id: usize, result: Result<Rung>) {
        let Errand { kind, message: Message { target, len, .. }, .. } = self.plan.messages[id];
        let bytes = self.take_back(id, 0);
        let is_right = bytes.is_none_or(|bytes| bytes == payload(id, len));
        assert!(is_right || kind == Kind::Get && result.is_err(), "errand {id} has wrong bytes");
        match result {
            Ok(rung) => self.board.borrow_mut().rungs.push((kind, rung)),
            Err(error) => {
                self.note_error(target, &[id], error);
                return self.queue(target, DONE, id, Vec::new());
            }
        }
        if kind == Kind::Get {
            return self.queue(target, DONE, id, Vec::new());
        }
        self.pending.unlanded.push(id);
        if self.peers[target].unflushed.contains(&id) {
            self.flush(target);
        }
    }

    fn flush(&mut self, peer: usize) {
        self.flushes += 1;
        let puts = std::mem::take(&mut self.peers[peer].unflushed);
        let records = self.with_stream((self.rank.index(), peer), |it| it.sent.len());
        match self.link.flush(peer, self.flushes) {
            Ok(()) => {
                drop(self.pending.flushes.insert(self.flushes, Flush { peer, records, puts }))
            }
            Err(error) => self.note_error(peer, &[], error),
        }
    }

    fn on_flushed(&mut self, Flush { peer, records, puts }: Flush, result: Result<()>) {
        let puts: Vec<_> = puts
            .into_iter()
            .inspect(|id| {
                let is_open = self.pending.operations.contains_key(id);
                assert!(!is_open || result.is_err(), "a flush has overtaken put {id}");
            })
            .filter(|id| self.pending.unlanded.contains(id))
            .collect();
        puts.iter().for_each(|id| self.queue(peer, DONE, *id, Vec::new()));
        if let Err(error) = result {
            return self.note_error(peer, &puts, error);
        }
        self.with_stream((self.rank.index(), peer), |it| it.flushed = records);
        // The owner's memory is read from here, so its link gets no turn in which to catch up.
        let board = self.board.borrow();
        for id in puts {
            let read = || board.buffers[&(id, 1)].read(&board.gpus[&peer]);
            let bytes = board.withdrawn.get(&id).cloned().unwrap_or_else(read);
            let wanted = self.plan.messages[id].exposed(id, true);
            assert!(bytes.is_none_or(|it| it == wanted), "put {id} is flushed, and has not landed");
        }
    }

    fn on_record(&mut self, peer: usize, label: u64) {
        assert!(!self.peers[peer].is_lost, "a record has come after its sender's loss");
        self.with_stream((peer, self.rank.index()), |it| {
            it.received.push(label);
            assert!(it.sent.starts_with(&it.received), "records are out of order: {it:x?}");
        });
        let (id, bytes) = (label as u32 as usize, self.link.payload().to_vec());
        match label >> 32 {
            DATA => {
                let len = self.plan.messages[id].message.len;
                assert!(bytes == payload(id, len), "record {id} has wrong bytes");
            }
            KEY => {
                self.pending.keys.retain(|other| *other != id);
                if !bytes.is_empty() {
                    self.start(id, &Key::from_bytes(&bytes).unwrap());
                }
            }
            DONE => self.withdraw(id),
            _ => self.peers[peer].has_said_farewell = true,
        }
    }

    fn on_withdrawn(&mut self, id: usize) {
        let exposure = self.pending.exposures.remove(&id);
        assert!(matches!(exposure, Some(None)), "exposure {id} has ended twice, or unasked");
        let (errand, bytes) = (&self.plan.messages[id], self.take_back(id, 1));
        if let Some(bytes) = &bytes {
            let mut wanted = errand.exposed(id, true);
            if errand.kind != Kind::Get {
                let part = errand.margin..errand.margin + errand.message.len;
                wanted[part.clone()].copy_from_slice(&bytes[part]);
            }
            assert!(*bytes == wanted, "exposure {id} was written where no put was due");
        }
        self.board.borrow_mut().withdrawn.insert(id, bytes);
    }

    fn on_lost(&mut self, peer: usize, error: Error) {
        assert!(!std::mem::replace(&mut self.peers[peer].is_lost, true), "a peer is lost twice");
        if !self.peers[peer].has_said_farewell {
            self.note_error(peer, &[], error);
        }
        let errands = &self.plan.messages;
        self.pending.keys.retain(|id| errands[*id].message.target != peer);
        let theirs = (0..errands.len()).filter(|id| errands[*id].message.source == peer);
        theirs.for_each(|id| self.withdraw(id));
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Record { peer, label, .. } => self.on_record(peer, label),
            Event::Transferred { context, result, .. } => {
                let id = context as usize;
                self.pending.operations.remove(&id).expect("a transfer has ended twice");
                self.conclude(id, result);
            }
            Event::Flushed { context, result, .. } => {
                let flush = self.pending.flushes.remove(&context).expect("a flush has ended twice");
                self.on_flushed(flush, result);
            }
            Event::Withdrawn { context, .. } => self.on_withdrawn(context as usize),
            Event::Lost { peer, error, .. } => self.on_lost(peer, error),
            other => panic!("{other:?}"),
        }
    }
}

/// An operation that never ends is a deadlock of the simulation.
fn check(plan: &Plan<Errand>) -> (Outcome<()>, Board) {
    let board = RefCell::default();
    let outcome = plan.simulation().run(plan.seed, |rank| take_part(plan, rank, &board));
    let board = board.into_inner();
    let outcome = outcome.unwrap_or_else(|failure| panic!("{failure}\n{:?}", board.errors));
    assert!(board.finished.len() == plan.ranks.len() || plan.has_death());
    for rank in &board.finished {
        assert_eq!(board.gpus[rank].live(), Live::default(), "rank {rank} leaked");
    }
    for (&(sender, receiver), stream) in &board.streams {
        if board.finished.contains(&receiver) && !plan.is_dying(sender) {
            assert!(stream.received.len() >= stream.flushed, "records are lost: {stream:x?}");
        }
    }
    for (rank, peer, ids, error) in board.errors.iter().filter(|it| !plan.is_dying(it.0)) {
        let gives_up =
            |side: usize| ids.iter().any(|id| plan.messages[*id].message.timeouts[side].is_some());
        let has_left = || {
            let farewell = board.streams.get(&(*rank, *peer)).and_then(|it| it.received.last());
            farewell == Some(&(FAREWELL << 32)) || !board.finished.contains(peer)
        };
        let is_explained = match error.kind() {
            ErrorKind::Cancelled => gives_up(0),
            ErrorKind::Withdrawn => gives_up(1) || has_left(),
            ErrorKind::PeerLost if has_left() => true,
            kind => plan.explains(&[*rank, *peer], kind),
        };
        assert!(is_explained, "rank {rank}, errands {ids:?}: {error:?}");
    }
    plan.check_wake_ups(&outcome);
    (outcome, board)
}

proptest! {
    #![proptest_config(crate::config(200))]

    #[test]
    fn any_limits_and_buffers_are_carried(plan in plans(0, errand)) {
        check(&plan);
    }

    #[test]
    fn any_faults_end_each_operation_once_and_truthfully(plan in plans(4, errand)) {
        check(&plan);
    }
}

#[test]
fn plans_replay_exactly_and_reach_every_rung_and_error() {
    let (mut runner, mut rungs, mut kinds) = (TestRunner::deterministic(), Vec::new(), Vec::new());
    for _ in 0..200 {
        let plan = plans(4, errand).new_tree(&mut runner).unwrap().current();
        let [(first, board), (second, _)] = [check(&plan), check(&plan)];
        assert_eq!(first, second, "{plan:?}");
        rungs.extend(board.rungs.iter().map(|(kind, rung)| (*kind == Kind::Get, *rung)));
        kinds.extend(board.errors.iter().filter(|it| !it.2.is_empty()).map(|it| it.3.kind()));
    }
    for rung in Rung::ALL.iter().filter(|it| **it != Rung::Inline) {
        assert!(rungs.contains(&(true, *rung)), "no get went by {rung}");
        assert!(rungs.contains(&(false, *rung)), "no put went by {rung}");
    }
    use ErrorKind::{Cancelled, Driver, PeerLost, Withdrawn};
    for kind in [Cancelled, Driver, PeerLost, Withdrawn] {
        assert!(kinds.contains(&kind), "no transfer failed as {kind:?}");
    }
}
