//! The kernel, for a real GPU and for the simulated one.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;

use nearwire_ipc::program::{Program, SimulatedLaunch, SimulatedMemory};

use crate::protocol::element::Vector;
use crate::protocol::plan::{Header, flag, has};
use crate::protocol::{Block, Fence, Launch, NOTES};

pub static PROGRAM: Program = Program {
    text: include_str!("kernel.ptx"),
    kernels: &[c"nearwire_channel", c"nearwire_long"],
    simulate: |blocks, parameter| {
        Box::new(OnCpu {
            parameter: parameter.to_vec(),
            blocks: vec![Some(Launch::default()); blocks as usize],
        })
    },
};

/// Its blocks take turns, until each has ended.
#[derive(Debug)]
struct OnCpu {
    parameter: Vec<u64>,
    blocks: Vec<Option<Launch>>,
}

impl SimulatedLaunch for OnCpu {
    fn run(&mut self, memory: &dyn SimulatedMemory) -> bool {
        const TURNS: u32 = 2;
        let (parameter, count) = (&self.parameter[..], self.blocks.len() as u32);
        for _ in 0..TURNS {
            for (index, launch) in (0..).zip(&mut self.blocks) {
                let mut thread =
                    Thread { memory, parameter, block: (index, count), notes: [0; NOTES] };
                launch.take_if(|launch| launch.turn(&mut thread, TURNS));
            }
        }
        self.blocks.iter().all(Option::is_none)
    }
}

struct Thread<'a> {
    memory: &'a dyn SimulatedMemory,
    parameter: &'a [u64],
    block: (u32, u32),
    notes: [u64; NOTES],
}

/// Each ordering is the one that the trait states.
impl Block for Thread<'_> {
    fn block(&self) -> (u32, u32) {
        self.block
    }

    fn header(&self, at: u32) -> u64 {
        self.parameter[at as usize]
    }

    fn word(&self, at: u32) -> u64 {
        match Header::body(self, 0) {
            body if body == 0 || has(self, flag::STAGE) => self.header(Header::WORDS + at),
            body => self.memory.word(body + 8 * u64::from(at)).load(Relaxed),
        }
    }

    fn note(&mut self, at: usize, value: u64) {
        self.notes[at] = value;
    }

    fn noted(&self, at: usize) -> u64 {
        self.notes[at]
    }

    fn load(&mut self, address: u64) -> u64 {
        self.memory.word(address).load(Acquire)
    }

    fn store(&mut self, address: u64, value: u64) {
        self.memory.word(address).store(value, Relaxed);
    }

    fn load_vector(&mut self, address: u64, len: u32) -> Vector {
        let mut vector = Vector::default();
        let address = if address.is_multiple_of(16) { address } else { 0 };
        self.memory.read(address, &mut bytemuck::bytes_of_mut(&mut vector)[..len as usize]);
        vector
    }

    fn store_vector(&mut self, address: u64, len: u32, vector: Vector) {
        let address = if address.is_multiple_of(16) { address } else { 0 };
        self.memory.write(address, &bytemuck::bytes_of(&vector)[..len as usize]);
    }

    fn swap(&mut self, address: u64, value: u64) -> u64 {
        self.memory.word(address).swap(value, Relaxed)
    }

    fn add(&mut self, address: u64, value: u64) -> u64 {
        self.memory.word(address).fetch_add(value, Relaxed)
    }

    fn fence(&mut self, kind: Fence) {
        fence(if kind == Fence::System { SeqCst } else { AcqRel });
    }

    fn copy_units(&mut self, count: u32, unit: u32, ends: impl Fn(&Self, u32) -> [u64; 2]) {
        for at in 0..count {
            let [to, from] = ends(self, at);
            // A GPU faults on a misaligned access, as the simulated one does at address zero.
            let is_aligned = (to | from).is_multiple_of(unit.into());
            self.copy([if is_aligned { to } else { 0 }, from], unit);
        }
    }

    fn copy(&mut self, [to, from]: [u64; 2], len: u32) {
        self.memory.copy(to, from, len.into());
    }
}
