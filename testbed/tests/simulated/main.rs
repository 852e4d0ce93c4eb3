//! What only the simulator can show: its own harshness, failing drivers and several GPUs.
//! Two drivers in this process play two processes.
#![allow(unsafe_code, reason = "copies take raw addresses")]

mod detours;
mod failures;
mod harshness;
mod several_gpus;

use std::io;
use std::sync::Arc;
use std::task::Poll;

use nearwire_ipc::{
    After, Buffer, Copier, CopyOp, Error, Extent, Gpus, Import, ImportOptions, Place, Readiness,
    Side,
};
use nearwire_testbed::app::{Allocator, App};
use nearwire_testbed::sim::{Builder, SimDriver};

const MIB: u64 = 1 << 20;

struct Process {
    sim: Arc<SimDriver>,
    gpus: Arc<Gpus>,
}

fn start(builder: Builder) -> Process {
    let sim = builder.build();
    Process { gpus: sim.gpus(), sim }
}

fn two() -> [Process; 2] {
    [SimDriver::builder(), SimDriver::builder()].map(start)
}

impl Process {
    fn filled(&self, allocator: Allocator, byte: u8, len: u64) -> Buffer {
        let address = self.sim.alloc(allocator, len).unwrap();
        self.sim.write(address, &vec![byte; len as usize]).unwrap();
        self.gpus.classify(address, len).unwrap()
    }

    fn holds(&self, address: u64, byte: u8, len: u64) -> bool {
        self.sim.read_vec(address, len as usize).unwrap().iter().all(|seen| *seen == byte)
    }

    fn import(&self, from: &Process, buffer: &Buffer, place: Place) -> Result<Import, Error> {
        let ((handle, _hold), options) = (from.gpus.export(buffer)?, ImportOptions::default());
        let mut fetch = |token| Poll::Ready(from.gpus.descriptor(token).map_err(io::Error::other));
        match self.gpus.import(1, &handle, place, &options, &mut fetch) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => panic!("every descriptor was given at once"),
        }
    }
}

/// Returns whether there was anything to wait for.
fn wait_until_ready(readiness: &mut Readiness, buffer: &Buffer) -> Result<bool, Error> {
    let Some(fence) = readiness.check(buffer, After::BlockingCopies)? else { return Ok(false) };
    loop {
        if let Poll::Ready(outcome) = fence.poll() {
            return outcome.map(|()| true);
        }
    }
}

/// Polls until the copier is idle, and returns the first error. Each token must come back once.
fn finish(copier: &mut Copier, tokens: u64) -> Result<(), Error> {
    copier.flush();
    let mut finished: Vec<_> = (0..10_000).filter_map(|_| copier.poll()).collect();
    finished.sort_by_key(|(token, _)| *token);
    assert!(
        copier.is_idle() && finished.iter().map(|(token, _)| *token).eq(0..tokens),
        "{finished:?}"
    );
    finished.into_iter().try_for_each(|(_, outcome)| outcome)
}

/// Queues a range as `parts` copies. Every test keeps its buffers until the copier is idle or gone.
fn push(
    copier: &mut Copier,
    place: Place,
    to: impl Fn(u64) -> Side,
    from: impl Fn(u64) -> Side,
    len: u64,
    parts: u64,
) {
    let len = len / parts;
    for token in 0..parts {
        // SAFETY: see above.
        unsafe {
            copier.push(CopyOp::contiguous([to(token * len), from(token * len)], len, place, token))
        };
    }
}

fn device(start: u64) -> impl Fn(u64) -> Side {
    move |offset| Side::Device(start + offset)
}
