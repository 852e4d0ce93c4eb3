//! The library's kernels.

use std::collections::VecDeque;
use std::sync::Arc;

use nearwire_ipc::driver::CopyKernel;
use nearwire_ipc::{CopyOp, Side, Stream};

use super::SimDriver;
use super::faults::Call;
use super::streams::Mark;
use crate::{Result, lock};

pub(super) fn ends(copy: &CopyOp) -> (Side, Side, u64) {
    assert!(copy.is_contiguous(), "a copy with a layout took a route for contiguous ones");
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

    unsafe fn scatter(&mut self, stream: Stream, copy: &CopyOp, counted: bool) -> Result<bool> {
        let mut state = lock(&self.sim.state);
        if [copy.to, copy.from].iter().any(|side| matches!(side, Side::Host(_))) {
            return Err(state.misuse(Call::Launch));
        }
        let row = |[to, from]: [u64; 2], width| (copy.to.at(to), copy.from.at(from), width);
        let rows = copy.blocks().flat_map(|it| it.each_row().map(move |at| row(at, it.width)));
        let mark = state.enqueue(Call::Launch, stream, rows.collect::<Vec<_>>().into_iter())?;
        self.running.extend(counted.then_some(mark));
        Ok(true)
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
