//! One party's simulated process and GPU, and its buffers.

use std::sync::Arc;

use nearwire::sim::{Allocator, GpuRuntime, Machine, Process, SimDriver};
use nearwire::{Builder, RawBuffer};

use crate::input::Input;

const GUARD: usize = 64;
const BLANK: u8 = 0xee;
/// On both sides of the limits that [`Host::builder`] sets.
const LENGTHS: [usize; 6] = [3000, 5000, 0, 24, 1500, 9000];
/// These also take several chunks. Fresh pages are most of a run's cost, so few runs use them.
const LONG_LENGTHS: [usize; 6] = [3000, 20_000, 0, 24, 1500, 140_000];

pub struct Host {
    pub process: Process,
    driver: Arc<SimDriver>,
    options: u8,
    blocks: Vec<Block>,
}

/// A buffer between two guards.
struct Block {
    /// Empty for the driver's memory.
    heap: Vec<u8>,
    base: u64,
    len: usize,
    /// What it must hold in the end, if that is known.
    outcome: Option<u8>,
}

impl Host {
    pub fn new(machine: &Machine, options: u8) -> Self {
        let (process, driver) = (machine.process(), SimDriver::builder().memory(256 << 20));
        let driver = if options & 1 != 0 { driver.mps() } else { driver }.lateness(1).build();
        process.map(0..0);
        Self { process, driver, options, blocks: Vec::new() }
    }

    pub fn builder(&self) -> Builder {
        let rungs =
            ["all", "-kernel-copy", "-gpu-ipc", "staged"][usize::from(self.options >> 1 & 3)];
        Builder::new()
            .simulated_process(self.process.clone())
            .simulated_gpu(self.driver.clone())
            .set("rungs", rungs)
            .set("eager_limit", "2k")
            .set("kernel_copy_min", "4k")
            .set("gpu_bounce_min", "4k")
            .set("gpu_cache", if self.options & 8 != 0 { "off" } else { "on" })
            .set("unexpected_limit", if self.options & 16 != 0 { "2k" } else { "1M" })
    }

    pub fn length(&self, input: &mut Input<'_>) -> usize {
        input.pick(if self.options >> 5 == 7 { &LONG_LENGTHS } else { &LENGTHS })
    }

    /// A buffer of any kind that is full of `byte`, and must end up full of `outcome`.
    pub fn buffer(
        &mut self,
        input: &mut Input<'_>,
        len: usize,
        byte: u8,
        outcome: Option<u8>,
    ) -> RawBuffer {
        let mut heap = vec![byte; len + 2 * GUARD];
        for at in [0, GUARD + len] {
            heap[at..at + GUARD].copy_from_slice(&[BLANK; GUARD]);
        }
        let allocator = Allocator::ALL.get(input.below(10).wrapping_sub(3)).copied();
        let base = match allocator {
            None => heap.as_mut_ptr() as u64,
            Some(allocator) => {
                let base = self.driver.alloc(allocator, heap.len() as u64).unwrap();
                self.driver.write(base, &std::mem::take(&mut heap)).unwrap();
                base
            }
        };
        let start = base + GUARD as u64;
        if matches!(allocator, None | Some(Allocator::Pinned)) {
            self.process.map(start..start + len as u64);
        }
        self.blocks.push(Block { heap, base, len, outcome });
        // SAFETY: the block outlives the parties, and is read only when their work has ended.
        unsafe { RawBuffer::new(start as _, len) }
    }

    pub fn check(&self) {
        for Block { heap, base, len, outcome } in &self.blocks {
            let read =
                heap.is_empty().then(|| self.driver.read_vec(*base, len + 2 * GUARD).unwrap());
            let (before, rest) = read.as_ref().unwrap_or(heap).split_at(GUARD);
            let (bytes, after) = rest.split_at(*len);
            assert_eq!([before, after], [[BLANK; GUARD]; 2], "a write went outside a buffer");
            let is_full_of = |byte| bytes.chunks(4096).all(|it| *it == [byte; 4096][..it.len()]);
            assert!(outcome.is_none_or(is_full_of), "wrong bytes");
        }
    }

    pub fn check_driver(&self) {
        assert_eq!(self.driver.live().misuses, 0, "a call could have crashed a real driver");
    }
}
