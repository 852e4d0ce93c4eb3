//! The simulator as an application sees it.

use std::sync::{Arc, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use nearwire_ipc::{Error, Gpus, Kind, Side, Stream};

use super::SimDriver;
use super::memory::Owner;
use super::state::{State, context_of};
use super::streams::{Task, stream_of};
use crate::app::{Allocator, App, Graph, VMM_GRANULE};
use crate::{Result, lock};

impl State {
    /// The application's work takes this many times as long as a copy, so that it loses any race.
    fn slowness(&self) -> u32 {
        self.config.lateness.saturating_add(1).saturating_mul(15)
    }

    fn check(&self, address: u64, len: u64) -> Result<()> {
        self.memory.resolve(address, len).map(drop).ok_or_else(|| unmapped(address, len))
    }

    fn app_stream(&self, stream: Stream) -> Result<u64> {
        let key = self.streams.key(stream, Some(self.selected));
        key.ok_or_else(|| Error::new("the selected GPU has no such stream"))
    }

    fn push_checked(
        &mut self,
        stream: Stream,
        address: u64,
        len: u64,
        task: Task,
        polls: u32,
    ) -> Result<()> {
        self.check(address, len)?;
        self.app_stream(stream).map(|key| self.push(key, task, polls))
    }

    fn add_app_stream(&mut self, blocking: bool) -> Stream {
        let key = self.new_handle();
        self.streams.add(key, self.selected, Owner::App, blocking);
        stream_of(key)
    }

    fn spin(
        &mut self,
        stream: Stream,
        address: u64,
        byte: Option<u8>,
        limit: Duration,
    ) -> Result<()> {
        let (key, until) = (self.app_stream(stream)?, Instant::now().checked_add(limit));
        self.streams.push(key, Task::Spin { address, byte, until }, 0);
        Ok(())
    }

    fn app_alloc(&mut self, allocator: Allocator, len: u64, piece: u64) -> Result<u64> {
        let (ordinal, kind) = (self.selected, allocator.kind());
        if self.config.rocm && !on_rocm(allocator) {
            return Err(Error::new(format!("simulated ROCm has no {allocator} memory")));
        }
        let pool = if kind == Kind::Pool {
            self.app_pool(allocator == Allocator::ExportablePool)
        } else {
            0
        };
        let shared =
            allocator.is_exportable() || self.pools.get(&pool).is_some_and(|pool| pool.exportable);
        let granule = if kind == Kind::Vmm { VMM_GRANULE } else { 1 };
        piece
            .max(1)
            .checked_next_multiple_of(granule)
            .and_then(|piece| {
                self.allocate(
                    kind,
                    ordinal,
                    (len.max(1).div_ceil(piece), piece),
                    shared,
                    pool,
                    Owner::App,
                )
            })
            .ok_or_else(|| self.error(super::Call::Alloc, 2))
    }

    fn app_pool(&mut self, exportable: bool) -> u64 {
        let at = self.selected as usize;
        let known =
            if exportable { self.cards[at].exportable_pool } else { self.cards[at].current_pool };
        let pool = if known == 0 { self.create_pool(self.selected, exportable) } else { known };
        let card = &mut self.cards[at];
        *(if exportable { &mut card.exportable_pool } else { &mut card.current_pool }) = pool;
        pool
    }
}

fn on_rocm(allocator: Allocator) -> bool {
    matches!(
        allocator,
        Allocator::Pinned | Allocator::Managed | Allocator::Device | Allocator::Pool
    )
}

fn unmapped(address: u64, len: u64) -> Error {
    Error::bad_buffer(format!("the {len} bytes at {address:#x} are not in one allocation"))
}

impl SimDriver {
    /// Starts an application's call: initialises the driver and makes the selected GPU current.
    fn as_app(&self) -> Result<MutexGuard<'_, State>> {
        let mut state = lock(&self.state);
        let refusal = if state.gone { Some(4) } else { state.sticky };
        if let Some(code) = refusal.or(state.cards.is_empty().then_some(100)) {
            return Err(Error::driver("the application's call", code));
        }
        state.config.initialised = true;
        let selected = state.selected;
        state.cards[selected as usize].started = true;
        state.current.insert(thread::current().id(), selected);
        Ok(state)
    }

    /// Queues a blocking copy, which is late unless the library has asked otherwise.
    fn plain(&self, mut state: MutexGuard<'_, State>, ends: &[u64], task: Task) {
        let (key, polls) = (state.selected.into(), state.slowness());
        state.streams.push(key, task, polls);
        let mut regions = ends.iter().filter_map(|end| state.memory.find(*end));
        if state.cards[key as usize].blocking
            || regions.any(|region| region.blocking || region.kind == Kind::Pinned)
        {
            drop(state);
            drop(self.drain(lock(&self.state), key));
        }
    }
}

#[doc(hidden)]
impl App for SimDriver {
    fn gpus(&self) -> Arc<Gpus> {
        let mut shared = lock(&self.gpus);
        shared.upgrade().unwrap_or_else(|| {
            let gpus = Gpus::with_driver(self.this.upgrade().expect("a driver lives in its Arc"));
            *shared = Arc::downgrade(&gpus);
            gpus
        })
    }

    fn name(&self) -> String {
        format!("simulated {} GPU", if lock(&self.state).config.rocm { "ROCm" } else { "CUDA" })
    }

    fn gpu_count(&self) -> u32 {
        lock(&self.state).cards.len() as u32
    }

    fn select(&self, ordinal: u32) -> Result<()> {
        let count = self.gpu_count();
        if ordinal >= count {
            return Err(Error::new(format!(
                "there is no GPU {ordinal}: this process sees {count}"
            )));
        }
        lock(&self.state).selected = ordinal;
        self.as_app().map(drop)
    }

    fn current_context(&self) -> u64 {
        lock(&self.state).current_ordinal().map_or(0, |ordinal| context_of(ordinal).0)
    }

    fn supports(&self, allocator: Allocator) -> bool {
        !lock(&self.state).config.rocm || on_rocm(allocator)
    }

    fn alloc(&self, allocator: Allocator, len: u64) -> Result<u64> {
        self.as_app()?.app_alloc(allocator, len, len)
    }

    fn alloc_pieces(&self, len: u64, piece: u64) -> Result<u64> {
        self.as_app()?.app_alloc(Allocator::Vmm, len, piece)
    }

    fn free(&self, address: u64) -> Result<()> {
        let mut state = self.outwait_spins(self.as_app()?, None);
        let own = state.streams.all.iter().filter(|(_, line)| line.owner == Owner::App);
        for key in own.map(|(key, _)| *key).collect::<Vec<_>>() {
            state.advance(key, true);
        }
        let (time, span) =
            (state.config.free_time, state.memory.find(address).map(|it| it.reservation));
        if let Some(span) = span.filter(|_| !time.is_zero()) {
            state.freeing.push(span);
            drop(state);
            thread::sleep(time);
            state = lock(&self.state);
            state.freeing.retain(|other| *other != span);
        }
        let freed = state.memory.unmap(address, |region| region.owner == Owner::App);
        freed
            .then_some(())
            .ok_or_else(|| Error::bad_buffer(format!("no allocation starts at {address:#x}")))
    }

    fn free_memory(&self) -> Result<u64> {
        let mut state = self.as_app()?;
        let ordinal = state.selected;
        Ok(state.free_memory(ordinal))
    }

    unsafe fn reset(&self) -> Result<()> {
        let mut state = lock(&self.state);
        let ordinal = state.selected;
        if !state.cards.is_empty() {
            state.reset(ordinal);
        }
        Ok(())
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.as_app()?.write(address, bytes).ok_or_else(|| unmapped(address, bytes.len() as u64))
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.as_app()?.read(address, bytes).ok_or_else(|| unmapped(address, bytes.len() as u64))
    }

    fn write_plain(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let state = self.as_app()?;
        state.check(address, bytes.len() as u64)?;
        self.plain(state, &[address], Task::Write { to: address, bytes: bytes.to_vec() });
        Ok(())
    }

    fn copy_plain(&self, to: u64, from: u64, len: u64) -> Result<()> {
        let state = self.as_app()?;
        state.check(to, len).and(state.check(from, len))?;
        self.plain(
            state,
            &[to, from],
            Task::Copy { to: Side::Device(to), from: Side::Device(from), len },
        );
        Ok(())
    }

    fn touch(&self, address: u64) -> Result<()> {
        let mut byte = [0];
        self.read(address, &mut byte)?;
        self.write(address, &[byte[0].wrapping_add(1)])
    }

    fn create_stream(&self) -> Result<Stream> {
        Ok(self.as_app()?.add_app_stream(false))
    }

    fn create_blocking_stream(&self) -> Result<Stream> {
        Ok(self.as_app()?.add_app_stream(true))
    }

    fn begin_capture(&self, stream: Stream) -> Result<()> {
        let mut state = self.as_app()?;
        let key = state.app_stream(stream)?;
        state.captures.streams.insert(key, None);
        let graph = state.new_handle();
        state.captures.members.insert(key, graph);
        state.captures.graphs.insert(graph, Default::default());
        state.captures.ever_begun = true;
        Ok(())
    }

    fn end_capture(&self, stream: Stream) -> Result<()> {
        self.finish_graph(stream).and_then(|graph| self.destroy_graph(graph))
    }

    fn finish_graph(&self, stream: Stream) -> Result<Graph> {
        let mut state = self.as_app()?;
        let (key, captures) = (state.app_stream(stream)?, &mut state.captures);
        let graph = captures.members.get(&key).copied();
        let graph = graph.ok_or_else(|| Error::new("that stream is not being captured"))?;
        let members = captures.members.extract_if(.., |_, of| *of == graph);
        let spoilers = members.filter_map(|(key, _)| captures.streams.remove(&key)?);
        match spoilers.collect::<Vec<_>>().first() {
            Some(call) => {
                captures.graphs.remove(&graph);
                Err(Error::new(format!("{} has spoilt the capture", call.name())))
            }
            None => Ok(Graph(graph)),
        }
    }

    fn replay(&self, graph: &Graph, stream: Stream) -> Result<()> {
        let mut state = self.as_app()?;
        let key = state.app_stream(stream)?;
        let State { captures, streams, .. } = &mut *state;
        let graph = captures.graphs.get(&graph.0).ok_or_else(|| Error::new("no such graph"))?;
        graph.tasks.iter().for_each(|(task, polls)| streams.push(key, task.clone(), *polls));
        streams.push(key, Task::Keep { _tokens: graph.tokens.clone() }, 0);
        Ok(())
    }

    fn destroy_graph(&self, graph: Graph) -> Result<()> {
        lock(&self.state).captures.graphs.remove(&graph.0);
        Ok(())
    }

    fn follow(&self, stream: Stream, earlier: Stream) -> Result<()> {
        let mut state = self.as_app()?;
        let (key, earlier) = (state.app_stream(stream)?, state.app_stream(earlier)?);
        if let Some(&graph) = state.captures.members.get(&earlier) {
            state.captures.members.insert(key, graph);
            state.captures.streams.entry(key).or_default();
        } else {
            let marks = state.streams.marks_for_event(earlier);
            state.push(key, Task::AwaitMarks(marks), 0);
        }
        Ok(())
    }

    fn fill_on(&self, stream: Stream, address: u64, len: u64, byte: u8) -> Result<()> {
        let task = Task::Write { to: address, bytes: vec![byte; len as usize] };
        self.as_app()?.push_checked(stream, address, len, task, 0)
    }

    fn add_on(&self, stream: Stream, address: u64, len: u64, byte: u8) -> Result<()> {
        self.as_app()?.push_checked(stream, address, len, Task::Add { to: address, len, byte }, 0)
    }

    fn unmark(&self, address: u64) -> Result<()> {
        let mut state = self.as_app()?;
        let at = state.selected as usize;
        state.cards[at].blocking = false;
        state.memory.mark(address, false);
        Ok(())
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        let state = self.as_app()?;
        let key = state.app_stream(stream)?;
        drop(self.drain(state, key));
        self.as_app().map(drop)
    }

    fn slow_fill(&self, stream: Stream, address: u64, len: u64, byte: u8) -> Result<()> {
        let mut state = self.as_app()?;
        let task = Task::Write { to: address, bytes: vec![byte; len as usize] };
        let polls = state.slowness();
        state.push_checked(stream, address, len, task, polls)
    }

    fn copy_on(&self, stream: Stream, to: u64, from: u64, len: u64) -> Result<()> {
        let mut state = self.as_app()?;
        state.check(to, len).and(state.check(from, len))?;
        let (key, polls) = (state.app_stream(stream)?, state.slowness());
        state.push(key, Task::Copy { to: Side::Device(to), from: Side::Device(from), len }, polls);
        Ok(())
    }

    fn keep_busy(&self, stream: Stream, time: Duration) -> Result<()> {
        self.as_app()?.spin(stream, 0, None, time)
    }

    fn spin_while(&self, stream: Stream, address: u64, byte: u8, limit: Duration) -> Result<()> {
        let mut state = self.as_app()?;
        state.check(address, 1)?;
        state.spin(stream, address, Some(byte), limit)
    }

    fn finish_spin(&self, stream: Stream) -> Result<bool> {
        App::synchronize(self, stream)?;
        Ok(lock(&self.state).streams.spin_saw_change)
    }
}
