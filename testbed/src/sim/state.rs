//! Everything that a simulated driver knows, and the checks that each call starts with.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::thread::{self, ThreadId};

use nearwire_ipc::driver::{Context, Span};
use nearwire_ipc::program::Program;
use nearwire_ipc::{Error, Kind};

use super::backing::{self, Backing};
use nearwire_ipc::{Side, Stream};

use super::captures::Captures;
use super::faults::{Call, Faults};
use super::memory::{Memory, Owner};
use super::sharing::Pool;
use super::streams::Streams;
use super::streams::{Mark, Task, stream_of};
use super::{Builder, Live};
use crate::Result;

/// One visible GPU, with its primary context.
#[derive(Debug, Default)]
pub(super) struct Card {
    pub epoch: u64,
    /// Whether anybody has made its context.
    pub started: bool,
    /// Whether all blocking copies finish before they return.
    pub blocking: bool,
    /// The pool of `cudaMallocAsync`, and the application's exportable one. Zero until needed.
    pub current_pool: u64,
    pub exportable_pool: u64,
    pub kernels: usize,
}

#[derive(Debug)]
pub(super) struct State {
    pub config: Builder,
    /// Tells this simulated process from the others.
    pub process: u64,
    pub gone: bool,
    pub sticky: Option<u32>,
    pub faults: Faults,
    pub misuses: usize,
    pub cards: Vec<Card>,
    pub selected: u32,
    pub current: HashMap<ThreadId, u32>,
    pub memory: Memory,
    pub streams: Streams,
    pub captures: Captures,
    /// What the application is in the middle of freeing.
    pub freeing: Vec<Span>,
    pub pools: BTreeMap<u64, Pool>,
    pub pieces: BTreeMap<u64, Arc<Backing>>,
    /// Each loaded program, with its GPU.
    pub programs: BTreeMap<u64, (&'static Program, u32)>,
    handles: u64,
}

pub(super) fn context_of(ordinal: u32) -> Context {
    Context(0x1000 + u64::from(ordinal))
}

impl State {
    pub fn new(config: Builder) -> State {
        // Room for this process's memory and for what it imports.
        let addresses =
            config.memory.saturating_mul(config.visible.len() as u64).min(1 << 40) + (28 << 30);
        State {
            process: backing::nonce(),
            gone: false,
            sticky: None,
            faults: Faults::new(),
            misuses: 0,
            cards: config.visible.iter().map(|_| Card::default()).collect(),
            selected: 0,
            current: HashMap::new(),
            memory: Memory::new(addresses),
            streams: Streams::new(config.visible.len() as u32),
            captures: Captures::default(),
            freeing: Vec::new(),
            pools: BTreeMap::new(),
            pieces: BTreeMap::new(),
            programs: BTreeMap::new(),
            handles: 0x10000,
            config,
        }
    }

    /// A number for a stream, an event, a piece or a pool.
    pub fn new_handle(&mut self) -> u64 {
        self.handles += 1;
        self.handles
    }

    pub fn ordinal_of(&self, context: Context) -> Option<u32> {
        (0..self.cards.len() as u32).find(|ordinal| context_of(*ordinal) == context)
    }

    pub fn error(&self, call: Call, code: u32) -> Error {
        let names = call.names();
        Error::driver(if self.config.rocm { names[names.len() - 1] } else { names[0] }, code)
    }

    /// The error for a handle that is dead, or was never alive.
    pub fn misuse(&mut self, call: Call) -> Error {
        self.misuses += 1;
        self.error(call, 400)
    }

    /// A real driver can crash on such a call.
    pub fn check_not_freeing(&mut self, call: Call, address: u64) -> Result<()> {
        match self.freeing.iter().any(|span| span.holds(address, 1)) {
            true => Err(self.misuse(call)),
            false => Ok(()),
        }
    }

    /// Starts a call that needs no context.
    pub fn begin(&mut self, call: Call) -> Result<()> {
        let code = match self.faults.strike(call) {
            Some(code) => code,
            None if self.gone => 4,
            None if !self.config.initialised => 3,
            None if self.config.rocm && call.names().len() == 1 => 801,
            None => return self.captures.check_mode(call).map_err(|code| self.error(call, code)),
        };
        let error = self.error(call, code);
        if error.is_sticky() {
            self.ruin(code);
        }
        Err(error)
    }

    /// Starts a call on a stream or an event, which knows its own context.
    pub fn begin_work(&mut self, call: Call) -> Result<()> {
        self.begin(call)?;
        self.sticky.map_or(Ok(()), |code| Err(self.error(call, code)))
    }

    /// Starts a call in the thread's context, and returns that GPU's ordinal.
    pub fn begin_in_context(&mut self, call: Call) -> Result<u32> {
        self.begin_work(call)?;
        self.current_ordinal().ok_or_else(|| self.error(call, 201))
    }

    pub fn current_ordinal(&self) -> Option<u32> {
        self.current.get(&thread::current().id()).copied()
    }

    /// Runs a call that gives something back. `release` says whether the thing existed.
    pub fn give_back(
        &mut self,
        call: Call,
        release: impl FnOnce(&mut State) -> bool,
    ) -> Result<()> {
        let outcome = self.begin_work(call);
        if release(self) { outcome } else { Err(self.misuse(call)) }
    }

    /// Allocates `count` pieces of `len` bytes. `None` means out of memory.
    pub fn allocate(
        &mut self,
        kind: Kind,
        ordinal: u32,
        (count, len): (u64, u64),
        shared: bool,
        pool: u64,
        owner: Owner,
    ) -> Option<u64> {
        let on_host = matches!(kind, Kind::Pinned | Kind::Managed);
        if !on_host && count.checked_mul(len)? > self.free_memory(ordinal) {
            return None;
        }
        let gpu = self.config.visible[ordinal as usize];
        let make = |_| match (self.config.in_one_process, shared) {
            (true, _) => Backing::local(len, gpu, shared),
            (false, true) => Backing::shared(len, gpu).map(Arc::new),
            (false, false) => Backing::private(len, gpu).map(Arc::new),
        };
        let backings = (0..count).map(make).collect::<Option<_>>()?;
        self.memory.map(backings, kind, ordinal, pool, owner)
    }

    pub fn free_memory(&mut self, ordinal: u32) -> u64 {
        self.config.memory.saturating_sub(self.memory.used(ordinal))
    }

    pub fn ruin(&mut self, code: u32) {
        self.sticky.get_or_insert(code);
        self.streams.stop();
    }

    pub fn shut_down(&mut self) {
        (0..self.cards.len() as u32).for_each(|ordinal| self.reset(ordinal));
        self.gone = true;
    }

    pub fn reset(&mut self, ordinal: u32) {
        self.sticky = None;
        self.streams.reset(ordinal);
        self.captures.streams.retain(|key, _| self.streams.all.contains_key(key));
        self.memory.unmap_where(|region| region.ordinal == ordinal);
        self.pools.retain(|_, pool| pool.ordinal != ordinal);
        let card = &mut self.cards[ordinal as usize];
        *card = Card { epoch: card.epoch + 1, ..Card::default() };
    }

    pub fn live(&self) -> Live {
        let regions = || {
            self.memory
                .regions
                .values()
                .filter(|region| region.span.start == region.reservation.start)
        };
        let owned = |on_device| {
            regions()
                .filter(|region| {
                    region.owner == Owner::Library && region.is_on_device() == on_device
                })
                .count()
        };
        let mapped: usize = regions()
            .map(|region| if let Owner::Import(opens) = region.owner { opens } else { 0 })
            .sum();
        Live {
            streams: self
                .streams
                .all
                .values()
                .filter(|stream| stream.owner == Owner::Library)
                .count(),
            events: self.streams.events.len(),
            pins: owned(false),
            opens: mapped
                + self.pieces.len()
                + self.pools.values().filter(|pool| pool.imported).count(),
            allocations: owned(true),
            kernels: self.cards.iter().map(|card| card.kernels).sum(),
            misuses: self.misuses,
        }
    }

    pub fn create_stream(&mut self, blocking: bool) -> Result<Stream> {
        let (ordinal, key) = (self.begin_in_context(Call::CreateStream)?, self.new_handle());
        self.streams.add(key, ordinal, Owner::Library, blocking);
        Ok(stream_of(key))
    }

    /// The key of a stream that a call touches.
    pub fn stream_key(&mut self, call: Call, stream: Stream) -> Result<u64> {
        let key = self.streams.key(stream, self.current_ordinal());
        let key = key.ok_or_else(|| self.misuse(call))?;
        self.captures
            .touch_stream(&self.streams, call, key)
            .map(|()| key)
            .map_err(|code| self.error(call, code))
    }

    /// Queues copies that take the time of one.
    pub fn enqueue(
        &mut self,
        call: Call,
        stream: Stream,
        copies: impl Iterator<Item = (Side, Side, u64)> + Clone,
    ) -> Result<Mark> {
        self.begin_in_context(call)?;
        let key = self.stream_key(call, stream)?;
        for (side, len) in copies.clone().flat_map(|(to, from, len)| [(to, len), (from, len)]) {
            if self.locate(side, len).is_none() {
                self.misuses += usize::from(matches!(side, Side::Host(_) | Side::Pinned(_)));
                return Err(self.error(call, 1));
            }
        }
        let mut polls = self.config.lateness;
        for (to, from, len) in copies {
            self.streams.push(key, Task::Copy { to, from, len }, std::mem::take(&mut polls));
        }
        Ok(self.streams.mark(key))
    }

    /// Lets time pass, and answers a query.
    pub fn poll(&mut self, call: Call, marks: &[Mark]) -> Result<bool> {
        self.tick();
        let passed = marks.iter().all(|mark| self.streams.has_passed(*mark));
        self.sticky.map_or(Ok(passed), |code| Err(self.error(call, code)))
    }
}
