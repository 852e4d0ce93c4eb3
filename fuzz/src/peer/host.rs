//! One party's simulated process and GPU, and its buffers.

use std::ops::Range;
use std::sync::Arc;

use nearwire::sim::{Allocator, GpuRuntime, Machine, Process, SimDriver};
use nearwire::{Builder, Layout, RawBuffer};
use nearwire_shm::linux::heap;

use crate::input::Input;

const GUARD: usize = 64;
const BLANK: u8 = 0xee;
/// On both sides of the limits that [`Host::builder`] sets.
const LENGTHS: [usize; 6] = [3000, 5000, 0, 24, 1500, 9000];
/// These also take several chunks. Fresh pages are most of a run's cost, so few runs use them.
const LONG_LENGTHS: [usize; 6] = [3000, 20_000, 0, 24, 1500, 140_000];

/// What a party uses on some inputs only.
#[derive(Clone, Copy)]
pub struct Extras {
    pub shared_endpoint: bool,
    /// Messages in parts, probes and lingering.
    pub parts: bool,
    /// So few exposures that messages are promised.
    pub promises: bool,
    /// An eager limit so high that messages have previews.
    previews: bool,
    shared_heap: bool,
    layouts: bool,
}

impl Extras {
    pub fn of(byte: u8, is_corrupt: bool) -> Self {
        Self {
            shared_endpoint: byte & 1 != 0 && !is_corrupt,
            parts: byte & 32 != 0,
            promises: byte & 64 != 0,
            layouts: byte & 128 != 0,
            previews: byte >> 1 & 3 == 3,
            // Simulated processes have one heap between them. If both sides used it, a damaged
            // address in the corrupt peer's heap could be that of a victim's buffer.
            shared_heap: byte >> 3 & 3 == if is_corrupt { 3 } else { 2 },
        }
    }
}

pub struct Host {
    pub extras: Extras,
    pub process: Process,
    driver: Arc<SimDriver>,
    options: u8,
    blocks: Vec<Block>,
}

/// A buffer with guards around it, and between its runs.
struct Block {
    memory: Memory,
    base: u64,
    span: usize,
    runs: Vec<Range<usize>>,
    _layout: Layout,
    /// What it must hold in the end, if that is known.
    outcome: Option<u8>,
}

enum Memory {
    Private(Vec<u8>),
    SharedHeap(heap::Block),
    Driver,
}

impl Host {
    pub fn new(machine: &Machine, options: u8, extras: Extras) -> Self {
        let (process, driver) =
            (machine.process(), SimDriver::builder().memory(256 << 20).in_one_process());
        let driver = if options & 1 != 0 { driver.mps() } else { driver }.lateness(1).build();
        process.map(0..0);
        Self { extras, process, driver, options, blocks: Vec::new() }
    }

    pub fn builder(&self) -> Builder {
        let rungs =
            ["all", "-kernel-copy", "-gpu-ipc", "staged"][usize::from(self.options >> 1 & 3)];
        Builder::new()
            .simulated_process(self.process.clone())
            .simulated_gpu(self.driver.clone())
            .set("rungs", rungs)
            .set("eager_limit", if self.extras.previews { "32k" } else { "2k" })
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
        let (layout, runs) = lay_out(len, if self.extras.layouts { input.below(6) } else { 0 });
        let span = layout.bounds().len();
        let mut bytes = vec![BLANK; span + 2 * GUARD];
        runs.iter().for_each(|run| bytes[GUARD..][run.clone()].fill(byte));
        let allocator = Allocator::ALL.get(input.below(10).wrapping_sub(3)).copied();
        let (base, memory) = match allocator {
            None if self.extras.shared_heap => {
                let block = heap::Block::new(bytes.len()).unwrap();
                // SAFETY: the block is new, and at least that long.
                unsafe { block.start().as_ptr().copy_from(bytes.as_ptr(), bytes.len()) };
                (block.start().as_ptr() as u64, Memory::SharedHeap(block))
            }
            None => (bytes.as_mut_ptr() as u64, Memory::Private(bytes)),
            Some(allocator) => {
                let base = self.driver.alloc(allocator, bytes.len() as u64).unwrap();
                self.driver.write(base, &bytes).unwrap();
                (base, Memory::Driver)
            }
        };
        let start = base + GUARD as u64;
        if matches!(allocator, None | Some(Allocator::Pinned)) {
            self.process.map(start..start + span as u64);
        }
        let origin = start as isize - layout.bounds().start;
        // SAFETY: the block outlives the parties, and is read only when their work has ended.
        let raw = unsafe { RawBuffer::with_layout(origin as _, &layout) };
        self.blocks.push(Block { memory, base, span, runs, _layout: layout, outcome });
        raw.slice(0..len).unwrap()
    }

    pub fn check(&self) {
        for Block { memory, base, span, runs, outcome, .. } in &self.blocks {
            let mut whole = match memory {
                Memory::Private(bytes) => bytes.clone(),
                // SAFETY: the block is that long, and the operations on it have ended.
                Memory::SharedHeap(block) => unsafe {
                    std::slice::from_raw_parts(block.start().as_ptr(), span + 2 * GUARD).to_vec()
                },
                Memory::Driver => self.driver.read_vec(*base, span + 2 * GUARD).unwrap(),
            };
            for run in runs {
                let bytes = &mut whole[GUARD..][run.clone()];
                assert!(outcome.is_none_or(|byte| is_full_of(bytes, byte)), "wrong bytes");
                bytes.fill(BLANK);
            }
            assert!(is_full_of(&whole, BLANK), "a write went outside a buffer");
        }
    }

    pub fn check_driver(&self) {
        assert_eq!(self.driver.live().misuses, 0, "a call could have crashed a real driver");
    }
}

fn is_full_of(bytes: &[u8], byte: u8) -> bool {
    bytes.chunks(256).all(|it| *it == [byte; 256][..it.len()])
}

/// A layout of one of six forms, and where its first `len` bytes lie from its lowest.
fn lay_out(len: usize, form: usize) -> (Layout, Vec<Range<usize>>) {
    let item = [len, 40, 300, len.div_ceil(2), len.div_ceil(3), len.div_ceil(20)][form].max(1);
    let (count, pitch, is_reversed) = (len.div_ceil(item), item + 8, form == 2);
    let start = |index| pitch * if is_reversed { count - 1 - index } else { index };
    let layout = match form {
        0..=3 => {
            Layout::strided(item, &[count], &[pitch as isize * if is_reversed { -1 } else { 1 }])
        }
        _ => Layout::pieces((0..count).map(|index| (start(index) as isize, item))),
    };
    let run = |index| start(index)..start(index) + item.min(len - index * item);
    (layout.unwrap(), (0..count).map(run).collect())
}
