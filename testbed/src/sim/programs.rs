//! Other crates' kernels, which run on the CPU when their turn on a stream comes.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use nearwire_ipc::driver::{Context, Event};
use nearwire_ipc::program::{Capture, Module, Program, Programs, SimulatedLaunch, SimulatedMemory};
use nearwire_ipc::{Kind, Side, Stream};

use super::SimDriver;
use super::faults::Call;
use super::state::State;
use super::streams::Task;
use crate::{Result, lock};

/// Few, so that blocks have several jobs.
const MULTIPROCESSORS: u32 = 12;

#[derive(Debug)]
pub(super) struct Launch {
    program: &'static Program,
    blocks: u32,
    parameter: Arc<[u64]>,
    running: Option<Box<dyn SimulatedLaunch>>,
}

/// The clone starts afresh.
impl Clone for Launch {
    fn clone(&self) -> Launch {
        Launch { parameter: self.parameter.clone(), running: None, ..*self }
    }
}

impl Launch {
    /// Whether it has ended. `None` is a fault.
    pub fn run(&mut self, state: &State, gpu: u8) -> Option<bool> {
        let start = || (self.program.simulate)(self.blocks, &self.parameter);
        let memory = Reach { state, gpu, faulted: Cell::new(false), nowhere: AtomicU64::new(0) };
        let ended = self.running.get_or_insert_with(start).run(&memory);
        (!memory.faulted.get()).then_some(ended)
    }
}

struct Reach<'a> {
    state: &'a State,
    gpu: u8,
    faulted: Cell<bool>,
    nowhere: AtomicU64,
}

impl SimulatedMemory for Reach<'_> {
    fn word(&self, address: u64) -> &AtomicU64 {
        self.state.word(address).unwrap_or_else(|| {
            self.faulted.set(true);
            &self.nowhere
        })
    }

    fn read(&self, from: u64, bytes: &mut [u8]) {
        self.note(self.state.read(from, bytes));
    }

    fn write(&self, to: u64, bytes: &[u8]) {
        self.note(self.state.write(to, bytes));
    }

    fn copy(&self, to: u64, from: u64, len: u64) {
        self.note(self.state.transfer(Side::Device(to), Side::Device(from), len, Some(self.gpu)));
    }
}

impl Reach<'_> {
    fn note<T>(&self, outcome: Option<T>) {
        self.faulted.set(self.faulted.get() || outcome.is_none());
    }
}

impl State {
    fn word(&self, address: u64) -> Option<&AtomicU64> {
        let (part, _) =
            *self.memory.resolve(address, 8)?.first().filter(|_| address.is_multiple_of(8))?;
        // SAFETY: it is aligned, and mapped while the state is borrowed. All who share such a word
        // use atomics, or copy it while it rests.
        Some(unsafe { AtomicU64::from_ptr(part.start as *mut u64) })
    }

    pub fn has_reached(&self, address: u64, value: u32) -> Option<bool> {
        // Acquire: as on a GPU, the stream's next work sees what came before the word's store.
        Some((self.word(address)?.load(Acquire) as u32).wrapping_sub(value) as i32 >= 0)
    }

    /// The key of a stream for work that a capture may record.
    fn recording_key(&mut self, call: Call, stream: Stream) -> Result<u64> {
        self.begin_in_context(call)?;
        let key = self.streams.key(stream, self.current_ordinal());
        match key.filter(|key| self.captures.members.contains_key(key)) {
            Some(key) => Ok(key),
            None => self.stream_key(call, stream),
        }
    }

    /// Records an event in the capture of a stream that has run a program, if there is one. Any
    /// other event of the library's would spoil the capture.
    pub fn record_in_capture(&mut self, event: Event, stream: Stream) -> bool {
        let graph = self.captures.members.get(&stream.handle()).copied();
        let graph = graph.filter(|it| !self.captures.graphs[it].tokens.is_empty());
        match graph {
            Some(graph) => self.captures.members.insert(event.0, graph),
            None => self.captures.members.remove(&event.0),
        };
        graph.is_some()
    }
}

// SAFETY: `reach` passes only what the simulated address space has.
#[doc(hidden)]
unsafe impl Programs for SimDriver {
    fn multiprocessors(&self, _ordinal: u32) -> Result<u32> {
        Ok(MULTIPROCESSORS)
    }

    fn load(&self, program: &'static Program) -> Result<Module> {
        let mut state = self.after_kernels();
        let ordinal = state.begin_in_context(Call::LoadKernel)?;
        state.cards[ordinal as usize].kernels += 1;
        let handle = state.new_handle();
        state.programs.insert(handle, (program, ordinal));
        Ok(Module { handle, kernels: vec![handle; program.kernels.len()] })
    }

    fn unload(&self, module: &Module) -> Result<()> {
        let mut state = self.after_kernels();
        let found = state.programs.remove(&module.handle);
        let (_, ordinal) = found.ok_or_else(|| state.misuse(Call::LoadKernel))?;
        state.cards[ordinal as usize].kernels -= 1;
        Ok(())
    }

    fn reach(&self, context: Context, side: Side, span: u64) -> Option<u64> {
        let state = lock(&self.state);
        let region = state.memory.find(side.address())?;
        let is_near = matches!(region.kind, Kind::Pinned | Kind::Managed)
            || Some(region.ordinal) == state.ordinal_of(context);
        state.memory.resolve(side.address(), span).filter(|_| is_near).map(|_| side.address())
    }

    unsafe fn launch(
        &self,
        kernel: u64,
        [blocks, _]: [u32; 2],
        stream: Stream,
        parameter: &[u64],
    ) -> Result<()> {
        let mut state = lock(&self.state);
        let key = state.recording_key(Call::Launch, stream)?;
        let found = state.programs.get(&kernel).copied();
        let found = found.filter(|(_, ordinal)| *ordinal == state.streams.all[&key].ordinal);
        let (program, _) = found.ok_or_else(|| state.error(Call::Launch, 400))?;
        let launch = Launch { program, blocks, parameter: parameter.into(), running: None };
        state.push(key, Task::Launch(launch), 0);
        Ok(())
    }

    unsafe fn wait_word(&self, stream: Stream, address: u64, value: u32) -> Result<()> {
        let mut state = lock(&self.state);
        let key = state.recording_key(Call::WaitWord, stream)?;
        state.push(key, Task::AwaitWord { address, value }, 0);
        Ok(())
    }

    fn wait_event(&self, stream: Stream, event: Event) -> Result<()> {
        let mut state = lock(&self.state);
        let key = state.recording_key(Call::WaitEvent, stream)?;
        match (state.captures.members.get(&key), state.captures.members.get(&event.0)) {
            (None, None) => {
                let found = state.streams.events.get(&event.0).cloned();
                let (_, marks) = found.ok_or_else(|| state.misuse(Call::WaitEvent))?;
                state.push(key, Task::AwaitMarks(marks), 0);
                Ok(())
            }
            (graph, of_event) if graph == of_event => Ok(()),
            _ => Err(state.error(Call::WaitEvent, 905)),
        }
    }

    fn stream_id(&self, stream: Stream) -> Option<u64> {
        let state = lock(&self.state);
        state.streams.key(stream, state.current_ordinal())
    }

    fn capture_of(&self, stream: Stream) -> Result<Option<Capture>> {
        let mut state = lock(&self.state);
        state.begin_work(Call::CaptureInfo)?;
        let key = state.streams.key(stream, state.current_ordinal());
        let key = key.ok_or_else(|| state.misuse(Call::CaptureInfo))?;
        match state.captures.members.get(&key) {
            Some(&graph) => Ok(Some(Capture { id: graph, graph })),
            None if state.captures.is_captured(&state.streams, key) => {
                Err(state.error(Call::CaptureInfo, 906))
            }
            None => Ok(None),
        }
    }

    fn keep_with(&self, capture: Capture, token: Arc<()>) -> Result<()> {
        let mut state = lock(&self.state);
        state.begin_work(Call::KeepWithGraph)?;
        let graph = state.captures.graphs.get_mut(&capture.graph);
        graph.map(|it| it.tokens.push(token)).ok_or_else(|| state.misuse(Call::KeepWithGraph))
    }
}
