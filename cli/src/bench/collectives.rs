//! The modes that are collectives of a group, on doubles.

use anyhow::{Result, bail};
use nearwire::Endpoint;
use nearwire_groups::{Collective, Group, Op, Pattern, Type};

use super::Mode;
use crate::memory::Memory;

/// One mode at one size.
pub struct Together<'a> {
    pub group: &'a Group,
    pub mode: Mode,
    /// The bytes of one rank's part.
    pub len: usize,
    /// The source and the target.
    pub buffers: &'a mut [Memory; 2],
}

fn value(rank: usize, at: usize) -> f64 {
    (rank * 1_000_003 + at % 9973) as f64
}

impl Together<'_> {
    /// The bytes of the source and of the target.
    fn lens(&self) -> [usize; 2] {
        let all = self.len * self.group.size();
        match self.mode {
            Mode::Alltoall => [all; 2],
            Mode::Allgather => [self.len, all],
            _ => [self.len; 2],
        }
    }

    #[inline]
    pub fn call(&self, round: u64) -> Collective<'static> {
        let lens = self.lens();
        let [source, target] = [0, 1].map(|end| self.buffers[end].raw(0..lens[end]));
        let of = |pattern| Collective::raw(pattern, Some(source), target);
        match self.mode {
            Mode::Barrier => Collective::barrier(),
            Mode::Bcast => {
                let root = round as usize % self.group.size();
                let buffer = if root == self.group.rank() { source } else { target };
                Collective::raw(Pattern::Broadcast, None, buffer).root(root)
            }
            Mode::Allgather => of(Pattern::Allgather),
            Mode::Alltoall => of(Pattern::Alltoall),
            _ => of(Pattern::Allreduce).op(Op::Sum).element(Type::F64),
        }
    }

    /// Has `run` make one call, and checks every value.
    pub fn check(&mut self, run: impl FnOnce(Collective<'static>) -> Result<()>) -> Result<()> {
        let (rank, size, count) = (self.group.rank(), self.group.size(), self.len / 8);
        let [given, taken] = self.lens().map(|len| len / 8);
        let bytes = |values: &mut dyn Iterator<Item = f64>| {
            values.flat_map(f64::to_ne_bytes).collect::<Vec<_>>()
        };
        self.buffers[0].write(&bytes(&mut (0..given).map(|at| value(rank, at))))?;
        self.buffers[1].write(&bytes(&mut (0..taken).map(|_| -1.0)))?;
        run(self.call(0))?;
        let wanted = bytes(&mut (0..taken).map(|at| match self.mode {
            Mode::Bcast if rank > 0 => value(0, at),
            Mode::Bcast | Mode::Barrier => -1.0,
            Mode::Allgather => value(at / count, at % count),
            Mode::Alltoall => value(at / count, rank * count + at % count),
            _ => (0..size).map(|rank| value(rank, at)).sum(),
        }));
        let mut found = vec![0; wanted.len()];
        self.buffers[1].read(&mut found)?;
        if found != wanted {
            bail!("wrong data at {} bytes", self.len);
        }
        Ok(())
    }

    /// Runs so many calls, each after writing its source.
    pub fn run(&mut self, endpoint: &mut Endpoint, count: u64) -> Result<u64> {
        let [given, _] = self.lens();
        for round in 0..count {
            self.buffers[0].produce(given, 0x3f)?;
            self.group.run(&mut *endpoint, self.call(round))?;
        }
        Ok(count)
    }
}
