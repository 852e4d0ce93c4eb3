//! The seam between this crate and a GPU driver.
//!
//! A driver is thin: one method is about one call of CUDA or HIP. Caching, choosing routes and
//! recovering from failures happen above it, so the simulator exercises the code that ships.
#![allow(unsafe_code, reason = "copies and pins take raw host addresses")]

use std::fmt::Debug;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use crate::error::Result;
use crate::program::Programs;
use crate::{CopyOp, Error, GpuId, Kind, Side, Stream};

/// A driver's context. Zero means none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Context(pub u64);

/// A driver's event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event(pub u64);

/// A legacy handle, or the export data of a pool pointer.
pub type Opaque = [u8; 64];

/// A range of addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// The first address.
    pub start: u64,
    /// The length in bytes.
    pub len: u64,
}

impl Span {
    /// The address after the last.
    pub fn end(&self) -> u64 {
        self.start.saturating_add(self.len)
    }

    /// Whether all of `len` bytes from `start` lie within.
    pub fn holds(&self, start: u64, len: u64) -> bool {
        start >= self.start && start.checked_add(len).is_some_and(|end| end <= self.end())
    }

    /// Whether the two have an address in common.
    pub fn overlaps(&self, other: Span) -> bool {
        self.start < other.end() && other.start < self.end()
    }
}

/// What a driver knows about an address.
#[derive(Clone, Copy, Debug)]
pub struct Attributes {
    /// Never [`Kind::Host`].
    pub kind: Kind,
    /// Whether the kind's way of exporting is open to this allocation.
    pub exportable: bool,
    /// Whether [`Driver::make_copies_block`] is in force for it.
    pub copies_block: bool,
    /// The owning context, or none for pool and VMM memory.
    pub context: Context,
    /// The GPU, in this process's numbering.
    pub ordinal: u32,
    /// The id of `extent`: below 2^60, and never used twice.
    pub id: u64,
    /// The allocation, or for VMM one physical piece.
    pub extent: Span,
    /// The allocation, or for VMM the reserved range.
    pub reservation: Span,
    /// The pool, for pool memory.
    pub pool: u64,
}

/// A thread's `CUstreamCaptureMode`, which HIP numbers alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CaptureMode(pub u32);

impl CaptureMode {
    /// In the other modes, a query, a wait or a free spoils graph captures on unrelated streams.
    pub const RELAXED: CaptureMode = CaptureMode(2);
}

/// A limit on a wait, which is over only when both parts are.
#[derive(Clone, Copy, Debug)]
pub struct Patience {
    /// The least number of polls.
    pub polls: u32,
    /// The least time.
    pub time: Duration,
}

/// A 2D copy.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    /// The first row of the destination, and of the source.
    pub sides: [Side; 2],
    /// The bytes of a row.
    pub width: u64,
    /// The number of rows.
    pub count: u64,
    /// The bytes from one row to the next at each end: the width at least.
    pub pitches: [u64; 2],
}

/// The loaded kernels: one carries a list of device-to-device copies in a launch, and one a copy
/// between any two layouts.
pub trait CopyKernel: Send + Debug {
    /// Launches the first few of `copies`, and returns how many. Zero means that the first needs a
    /// plain copy, and that nothing was launched.
    ///
    /// # Safety
    /// As for [`Driver::copy`]. Every launch must name the same stream.
    unsafe fn launch(&mut self, stream: Stream, copies: &[CopyOp]) -> Result<usize>;

    /// Launches a copy that has a layout. It is among the launches that `finished` counts only if
    /// it is `counted`. After a failure, or false, it must be made in another way.
    ///
    /// # Safety
    /// As for `launch`, except that one which is not counted may name any stream.
    unsafe fn scatter(&mut self, stream: Stream, copy: &CopyOp, counted: bool) -> Result<bool>;

    /// How many launches have finished. This does not notice a failed context.
    fn finished(&mut self) -> u64;

    /// Unloads the kernel. It is only dropped if its context has gone.
    fn unload(&mut self);
}

fn lacks<T>(what: &str) -> Result<T> {
    Err(Error::new(format!("this driver has no {what}")))
}

/// A GPU driver. Methods after [`leave`](Driver::leave) work in the thread's current context, and
/// are called in [`CaptureMode::RELAXED`].
///
/// # Safety
/// Memory safety rests on the answers: `query` must not take device memory for host memory, and
/// nothing may be reported finished while the device still touches its buffers.
pub unsafe trait Driver: Send + Sync + Debug {
    /// The driver's name and state, in one line.
    fn describe(&self) -> String;
    /// Looks an address up. `None` means host memory. It must not initialise the driver. It may crash
    /// if another thread frees that memory meanwhile, so only an operation's buffers are looked up.
    fn query(&self, address: u64) -> Result<Option<Attributes>>;
    /// The visible GPUs, by ordinal.
    fn devices(&self) -> Result<Vec<GpuId>>;
    /// A GPU's primary context, retained for good.
    fn primary_context(&self, ordinal: u32) -> Result<Context>;
    /// A number that changes when the context is reset; `None` once it or the driver has gone.
    fn epoch(&self, context: Context) -> Option<u64>;
    /// Whether processes take turns on this GPU.
    fn shares_by_time(&self, ordinal: u32) -> bool;
    /// Whether the first GPU claims to reach the second one's memory.
    fn can_reach(&self, ordinal: u32, peer: u32) -> Result<bool>;
    /// Whether a running driver has a GPU whose kernels can use memory from `malloc`.
    fn has_pageable_access(&self) -> bool;
    /// A stream's context and GPU; for a default stream, the thread's. `None` if the thread has no
    /// context, or the application has not started the driver.
    fn locate(&self, stream: Stream) -> Result<Option<(Context, u32)>>;
    /// Sets the thread's capture mode, and returns the one that it had.
    fn exchange_capture_mode(&self, mode: CaptureMode) -> CaptureMode;
    /// How long to wait for work that may never finish.
    fn patience(&self) -> Patience {
        Patience { polls: 2, time: Duration::from_secs(1) }
    }
    /// Makes a context current, and returns the one that was.
    fn enter(&self, context: Context) -> Result<Context>;
    /// Restores what `enter` returned.
    fn leave(&self, previous: Context);

    /// Gives the current context access to the memory of another.
    fn enable_peer(&self, peer: Context) -> Result<()>;
    /// Allocates memory that has legacy handles.
    fn alloc(&self, len: u64) -> Result<u64>;
    /// Frees what `alloc` returned.
    fn free(&self, address: u64) -> Result<()>;
    /// Registers host memory with every context.
    ///
    /// # Safety
    /// The range must stay mapped until `unpin`.
    unsafe fn pin(&self, span: Span) -> Result<()>;
    /// Undoes `pin`.
    fn unpin(&self, address: u64) -> Result<()>;
    /// Marks a [`Kind::Device`] allocation so that blocking copies to and from it finish before they
    /// return, and says whether that works. It must not wait for running kernels.
    fn make_copies_block(&self, _address: u64) -> bool {
        false
    }
    /// The thread's context, if that is marked in the same way for all its memory. No capture notices
    /// this, so it is called in any mode.
    fn marked_context(&self) -> Option<Context> {
        None
    }
    /// False only if no stream of the process can be being captured.
    fn may_be_capturing(&self) -> bool {
        true
    }
    /// Marks the context. This waits for running kernels, and spoils every capture in any mode.
    fn make_all_copies_block(&self) -> Result<()> {
        lacks("mark on contexts")
    }

    /// Makes a legacy handle for the allocation that starts at `address`.
    fn export_legacy(&self, address: u64) -> Result<Opaque>;
    /// Maps another process's allocation.
    fn open_legacy(&self, handle: &Opaque) -> Result<u64>;
    /// Undoes `open_legacy`.
    fn close_legacy(&self, address: u64) -> Result<()>;

    /// Makes a descriptor for the VMM piece at an address, which nobody may be freeing.
    fn export_piece(&self, _address: u64) -> Result<OwnedFd> {
        lacks("VMM")
    }
    /// Takes a reference to the piece behind a descriptor.
    fn open_piece(&self, _descriptor: BorrowedFd<'_>) -> Result<u64> {
        lacks("VMM")
    }
    /// Undoes `open_piece`. Mappings of the piece stay valid.
    fn close_piece(&self, _piece: u64) -> Result<()> {
        lacks("VMM")
    }
    /// Maps pieces, each given with its length, one after another for a GPU to read and write.
    fn map_pieces(&self, _pieces: &[(u64, u64)], _ordinal: u32) -> Result<u64> {
        lacks("VMM")
    }
    /// Undoes `map_pieces`.
    fn unmap_pieces(&self, _span: Span) -> Result<()> {
        lacks("VMM")
    }

    /// Makes a GPU's later stream-ordered allocations exportable.
    fn make_pool_exportable(&self, _ordinal: u32) -> Result<()> {
        lacks("exportable pools")
    }
    /// Makes a descriptor for a pool.
    fn export_pool(&self, _pool: u64) -> Result<OwnedFd> {
        lacks("exportable pools")
    }
    /// Describes an allocation to importers of its pool. Fails until the pool has been exported.
    fn export_pointer(&self, _address: u64) -> Result<Opaque> {
        lacks("exportable pools")
    }
    /// Opens another process's pool for a GPU.
    fn open_pool(&self, _descriptor: BorrowedFd<'_>, _ordinal: u32) -> Result<u64> {
        lacks("exportable pools")
    }
    /// Undoes `open_pool`.
    fn close_pool(&self, _pool: u64) -> Result<()> {
        lacks("exportable pools")
    }
    /// Maps an allocation of an opened pool.
    fn open_pointer(&self, _pool: u64, _data: &Opaque) -> Result<u64> {
        lacks("exportable pools")
    }
    /// Undoes `open_pointer`.
    fn close_pointer(&self, _address: u64) -> Result<()> {
        lacks("exportable pools")
    }

    /// Creates a stream that does not wait for the default stream.
    fn create_stream(&self) -> Result<Stream>;
    /// Creates a stream whose work comes after that of the default stream.
    fn create_blocking_stream(&self) -> Result<Stream>;
    /// Undoes either. Work that is queued goes on.
    fn destroy_stream(&self, stream: Stream) -> Result<()>;
    /// Whether querying a stream, or recording on it, would spoil a graph capture. For the default
    /// stream that is so while any blocking stream is being captured.
    fn is_capturing(&self, stream: Stream) -> Result<bool>;
    /// Whether everything queued on a stream has finished.
    fn is_idle(&self, stream: Stream) -> Result<bool>;
    /// Waits until a stream no longer touches memory, also when it returns an error.
    fn synchronize(&self, stream: Stream) -> Result<()>;
    /// Creates an event without timing.
    fn create_event(&self) -> Result<Event>;
    /// Undoes `create_event`.
    fn destroy_event(&self, event: Event) -> Result<()>;
    /// Queues an event.
    fn record(&self, event: Event, stream: Stream) -> Result<()>;
    /// Whether the work before an event has finished.
    fn has_fired(&self, event: Event) -> Result<bool>;

    /// Queues a store to a word of pinned memory, behind the stream's earlier work and its bytes.
    ///
    /// # Safety
    /// The word must stay pinned until the stream has passed this point.
    unsafe fn write_word(&self, _stream: Stream, _address: u64, _value: u32) -> Result<()> {
        lacks("stream writes")
    }
    /// Precedes each look at such a word. Only a simulated device needs it.
    fn let_time_pass(&self) {}

    /// Queues one contiguous copy.
    ///
    /// # Safety
    /// Both ends must be what their [`Side`] says, and stay valid until it finishes.
    unsafe fn copy(&self, stream: Stream, copy: &CopyOp) -> Result<()>;
    /// Queues a list of copies into pinned memory in one call, or returns `false` if it cannot.
    ///
    /// # Safety
    /// As for `copy`.
    unsafe fn copy_list(&self, _stream: Stream, _copies: &[CopyOp]) -> Result<bool> {
        Ok(false)
    }
    /// Whether `copy_rows`, to or from the host, keeps a shared GPU from changing process.
    fn prefers_rows(&self) -> bool {
        false
    }
    /// Queues a 2D copy.
    ///
    /// # Safety
    /// As for `copy`.
    unsafe fn copy_rows(&self, stream: Stream, rows: &Rows) -> Result<()>;
    /// Whether `load_kernel` exists.
    fn has_kernel(&self) -> bool {
        false
    }
    /// Loads the copy kernel. This waits for running kernels, and holds up other threads' copies.
    fn load_kernel(&self) -> Result<Box<dyn CopyKernel>> {
        lacks("copy kernel")
    }
    /// The part that runs other crates' kernels, if it has one.
    fn programs(&self) -> Option<&dyn Programs> {
        None
    }
}
