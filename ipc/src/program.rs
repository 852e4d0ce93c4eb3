//! Kernels that another crate brings, and runs on the application's streams.
#![allow(unsafe_code, reason = "launches take raw addresses")]

use std::ffi::CStr;
use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use crate::driver::{Context, Event};
use crate::error::Result;
use crate::{Side, Stream};

/// Some kernels that each take one parameter, of words.
#[derive(Debug)]
pub struct Program {
    /// Their PTX.
    pub text: &'static str,
    /// Their names.
    pub kernels: &'static [&'static CStr],
    /// Starts a launch of so many blocks on the CPU, for the simulated driver.
    pub simulate: fn(u32, &[u64]) -> Box<dyn SimulatedLaunch>,
}

/// A program in one context.
#[derive(Debug)]
pub struct Module {
    /// The driver's handle.
    pub handle: u64,
    /// Those of its kernels.
    pub kernels: Vec<u64>,
}

/// A launch that runs on the CPU.
pub trait SimulatedLaunch: Send + Debug {
    /// Runs for a bounded time, and returns whether it has ended.
    fn run(&mut self, memory: &dyn SimulatedMemory) -> bool;
}

/// What such a launch can reach. A bad address ruins the context, and is otherwise harmless.
pub trait SimulatedMemory {
    /// An aligned word.
    fn word(&self, address: u64) -> &AtomicU64;
    /// Loads bytes.
    fn read(&self, from: u64, bytes: &mut [u8]);
    /// Stores bytes.
    fn write(&self, to: u64, bytes: &[u8]);
    /// Moves bytes.
    fn copy(&self, to: u64, from: u64, len: u64);
}

/// A graph that is being captured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capture {
    /// A process never uses one twice.
    pub id: u64,
    /// The driver's handle.
    pub graph: u64,
}

/// The part of a [`Driver`](crate::Driver) that runs programs. It is called in the same way. What
/// it queues, a capture records.
///
/// # Safety
/// `reach` must pass only what a kernel can touch without a fault.
pub unsafe trait Programs {
    /// How many blocks a GPU can run side by side, if each is as large as can be.
    fn multiprocessors(&self, ordinal: u32) -> Result<u32>;
    /// Loads a program. This waits for running kernels, and so may a kernel's first launch.
    fn load(&self, program: &'static Program) -> Result<Module>;
    /// Undoes `load`.
    fn unload(&self, module: &Module) -> Result<()>;
    /// Where a kernel of a context finds `span` bytes, if it may touch them.
    fn reach(&self, context: Context, side: Side, span: u64) -> Option<u64>;
    /// Queues a launch of so many blocks and threads.
    ///
    /// # Safety
    /// The parameter must be as long as the kernel's, and what it names must outlast the launch.
    unsafe fn launch(
        &self,
        kernel: u64,
        shape: [u32; 2],
        stream: Stream,
        parameter: &[u64],
    ) -> Result<()>;
    /// Has a stream wait until a word is `value`, or less than 2^31 past it.
    ///
    /// # Safety
    /// The address must come from `reach`, and stay pinned until the stream has passed this point.
    unsafe fn wait_word(&self, stream: Stream, address: u64, value: u32) -> Result<()>;
    /// Has a stream wait for an event.
    fn wait_event(&self, stream: Stream, event: Event) -> Result<()>;
    /// A number that no other stream of the process ever has, unlike a handle.
    fn stream_id(&self, stream: Stream) -> Option<u64>;
    /// The capture that a stream is part of.
    fn capture_of(&self, stream: Stream) -> Result<Option<Capture>>;
    /// Keeps a token until the graph and its copies have been destroyed, and their launches ended.
    fn keep_with(&self, capture: Capture, token: Arc<()>) -> Result<()>;
}
