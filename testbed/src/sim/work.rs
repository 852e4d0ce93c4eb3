//! Queueing the library's copies, and answering its polls.

use std::collections::VecDeque;
use std::sync::Arc;

use nearwire_ipc::driver::CopyKernel;
use nearwire_ipc::{CopyOp, Side, Stream};

use super::SimDriver;
use super::faults::Call;
use super::memory::Owner;
use super::state::State;
use super::streams::{Mark, Task, stream_of};
use crate::{Result, lock};

impl State {
    pub fn create_stream(&mut self, blocking: bool) -> Result<Stream> {
        let (ordinal, key) = (self.begin_in_context(Call::CreateStream)?, self.new_handle());
        self.streams.add(key, ordinal, Owner::Library, blocking);
        Ok(stream_of(key))
    }

    /// The key of a stream that a call touches.
    pub fn stream_key(&mut self, call: Call, stream: Stream) -> Result<u64> {
        let key = self.streams.key(stream, self.current_ordinal());
        let key = key.ok_or_else(|| self.misuse(call))?;
        self.touch_stream(call, key).map(|()| key)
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

pub(super) fn ends(copy: &CopyOp) -> (Side, Side, u64) {
    (copy.to, copy.from, copy.len)
}

#[derive(Debug)]
pub(super) struct Kernel {
    sim: Arc<SimDriver>,
    ordinal: u32,
    running: VecDeque<Mark>,
    finished: u64,
}

impl Kernel {
    pub fn new(sim: Arc<SimDriver>, ordinal: u32) -> Kernel {
        Kernel { sim, ordinal, running: VecDeque::new(), finished: 0 }
    }
}

impl CopyKernel for Kernel {
    unsafe fn launch(&mut self, stream: Stream, copies: &[CopyOp]) -> Result<usize> {
        self.running.push_back(lock(&self.sim.state).enqueue(
            Call::Launch,
            stream,
            copies.iter().map(ends),
        )?);
        Ok(copies.len())
    }

    fn finished(&mut self) -> u64 {
        let mut state = lock(&self.sim.state);
        state.tick();
        while self.running.pop_front_if(|mark| state.streams.has_passed(*mark)).is_some() {
            self.finished += 1;
        }
        self.finished
    }

    fn unload(&mut self) {
        let mut state = self.sim.after_kernels();
        match state.cards[self.ordinal as usize].kernels.checked_sub(1) {
            Some(left) => state.cards[self.ordinal as usize].kernels = left,
            None => state.misuses += 1,
        }
    }
}
