//! What an *application* does with a GPU: allocating, writing, reading and running kernels.
//!
//! The library never does these things, but tests, demos and benchmarks must. An [`App`] checks
//! every range against its own allocations, which is what makes its methods safe.
#![allow(unsafe_code, reason = "calls GPU drivers")]

mod cuda;
mod hip;
mod ledger;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use nearwire_ipc::{Error, Gpus, Kind, Stream};

use crate::Result;

/// VMM memory comes in multiples of this.
pub const VMM_GRANULE: u64 = 2 << 20;

/// A way to allocate memory that a GPU driver knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Allocator {
    /// `cudaMallocHost`.
    Pinned,
    /// `cudaMallocManaged`.
    Managed,
    /// `cudaMalloc`.
    Device,
    /// `cudaMallocAsync`, from the GPU's current pool.
    Pool,
    /// A pool with descriptor handles.
    ExportablePool,
    /// VMM with descriptor handles, in one piece.
    Vmm,
    /// VMM with no handle type.
    VmmPrivate,
}

impl Allocator {
    /// Every allocator.
    pub const ALL: &[Allocator] = &[
        Allocator::Pinned,
        Allocator::Managed,
        Allocator::Device,
        Allocator::Pool,
        Allocator::ExportablePool,
        Allocator::Vmm,
        Allocator::VmmPrivate,
    ];

    /// How its memory is classified.
    #[doc(hidden)]
    pub fn kind(self) -> Kind {
        match self {
            Allocator::Pinned => Kind::Pinned,
            Allocator::Managed => Kind::Managed,
            Allocator::Device => Kind::Device,
            Allocator::Pool | Allocator::ExportablePool => Kind::Pool,
            Allocator::Vmm | Allocator::VmmPrivate => Kind::Vmm,
        }
    }

    /// Whether its memory can be exported, with the default pool left as it is.
    pub fn is_exportable(self) -> bool {
        matches!(self, Allocator::Device | Allocator::ExportablePool | Allocator::Vmm)
    }
}

impl fmt::Display for Allocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Allocator::ExportablePool => f.pad("exportable-pool"),
            Allocator::VmmPrivate => f.pad("private-vmm"),
            _ => self.kind().fmt(f),
        }
    }
}

/// A captured graph, ready to be replayed.
#[derive(Debug)]
pub struct Graph(pub(crate) u64);

fn lacks<T>(what: &str) -> Result<T> {
    Err(Error::new(format!("this application has no {what}")))
}

/// An application's use of a GPU. Like CUDA's runtime, each call makes the selected GPU's primary
/// context current on its thread. GPU 0 is selected at first.
pub trait App: Send + Sync + fmt::Debug {
    /// The library's view of the same driver.
    fn gpus(&self) -> Arc<Gpus>;
    /// The name of the selected card.
    fn name(&self) -> String;
    /// How many GPUs are visible.
    fn gpu_count(&self) -> u32;
    /// Selects the GPU for later calls, on every thread.
    fn select(&self, ordinal: u32) -> Result<()>;
    /// The context that is current on this thread, or zero. This changes nothing.
    fn current_context(&self) -> u64;

    /// Whether the driver has this allocator.
    fn supports(&self, allocator: Allocator) -> bool;
    /// Allocates memory that is ready for use, and returns its address.
    fn alloc(&self, allocator: Allocator, len: u64) -> Result<u64>;
    /// Allocates exportable VMM memory in pieces of `piece` bytes, rounded up to [`VMM_GRANULE`].
    fn alloc_pieces(&self, len: u64, piece: u64) -> Result<u64>;
    /// Allocates VMM memory that lies on the host but that only the GPU may touch. To the library
    /// that is [`Allocator::VmmPrivate`] memory, which is what drivers without it give.
    fn alloc_host_vmm(&self, len: u64) -> Result<u64> {
        self.alloc(Allocator::VmmPrivate, len)
    }
    /// Frees an allocation. This may wait for the device.
    fn free(&self, address: u64) -> Result<()>;
    /// The free memory on the selected GPU, in bytes.
    fn free_memory(&self) -> Result<u64>;
    /// Resets the selected GPU, which ends all its allocations and streams.
    ///
    /// # Safety
    /// No other thread may be using that GPU, and its streams and host-side allocations must not
    /// be used again.
    unsafe fn reset(&self) -> Result<()>;

    /// Writes bytes, and returns when they have landed. It does not wait for the default stream.
    fn write(&self, address: u64, bytes: &[u8]) -> Result<()>;
    /// Reads bytes. It does not wait for the default stream.
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()>;
    /// Writes as a plain blocking `cudaMemcpy` does, which may return before the bytes land.
    fn write_plain(&self, address: u64, bytes: &[u8]) -> Result<()>;
    /// Copies between allocations as a plain blocking `cudaMemcpy` does, which may return at once.
    fn copy_plain(&self, to: u64, from: u64, len: u64) -> Result<()>;
    /// Adds one to a byte with a kernel of one thread, and waits for it.
    fn touch(&self, address: u64) -> Result<()>;

    /// Creates a non-blocking stream, which lasts until a reset.
    fn create_stream(&self) -> Result<Stream>;
    /// The same for a stream that takes turns with the default stream.
    fn create_blocking_stream(&self) -> Result<Stream>;
    /// Starts capturing a stream into a graph, in the global mode.
    fn begin_capture(&self, stream: Stream) -> Result<()>;
    /// Ends that on the same thread, and fails if some call has spoilt the capture.
    fn end_capture(&self, stream: Stream) -> Result<()>;
    /// The same, and keeps the graph. The memory that it uses must outlast its replays.
    fn finish_graph(&self, _stream: Stream) -> Result<Graph> {
        lacks("graphs")
    }
    /// Queues a graph's work.
    fn replay(&self, _graph: &Graph, _stream: Stream) -> Result<()> {
        lacks("graphs")
    }
    /// Destroys a graph. Its queued replays go on.
    fn destroy_graph(&self, _graph: Graph) -> Result<()> {
        lacks("graphs")
    }
    /// Has a stream wait for what is queued on another, and so join its capture.
    fn follow(&self, _stream: Stream, _earlier: Stream) -> Result<()> {
        lacks("events")
    }
    /// Queues a kernel that fills a range. Up to 8 bytes it has one thread.
    fn fill_on(&self, _stream: Stream, _address: u64, _len: u64, _byte: u8) -> Result<()> {
        lacks("kernels")
    }
    /// The same for one that adds to each byte.
    fn add_on(&self, _stream: Stream, _address: u64, _len: u64, _byte: u8) -> Result<()> {
        lacks("kernels")
    }
    /// Clears `SYNC_MEMOPS` on an allocation, and on the context as `cudaSetDeviceFlags` does.
    fn unmark(&self, address: u64) -> Result<()>;
    /// Waits for a stream of this application's, or for [`Stream::DEFAULT`].
    fn synchronize(&self, stream: Stream) -> Result<()>;
    /// Queues work that idles for a while (50 ms on a real card) and then fills a range.
    fn slow_fill(&self, stream: Stream, address: u64, len: u64, byte: u8) -> Result<()>;
    /// Queues a copy between allocations.
    fn copy_on(&self, stream: Stream, to: u64, from: u64, len: u64) -> Result<()>;
    /// Queues a kernel that only takes this long.
    fn keep_busy(&self, stream: Stream, time: Duration) -> Result<()>;
    /// Queues a kernel that spins while a byte equals `byte`, up to `limit`.
    fn spin_while(&self, stream: Stream, address: u64, byte: u8, limit: Duration) -> Result<()>;
    /// Waits for that kernel, and says whether it saw the byte change in time.
    fn finish_spin(&self, stream: Stream) -> Result<bool>;

    /// Reads bytes into a new vector.
    fn read_vec(&self, address: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.read(address, &mut bytes).map(|()| bytes)
    }
}

/// Initialises CUDA, and creates no context until one is needed.
pub fn cuda() -> Result<Arc<dyn App>> {
    Ok(Arc::new(cuda::CudaApp::start()?))
}

/// Loads and initialises HIP, unless the process has loaded a copy already.
pub fn hip() -> Result<Arc<dyn App>> {
    Ok(Arc::new(hip::HipApp::start()?))
}
