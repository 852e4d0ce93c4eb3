//! Plain descriptions of memory: its kind, its GPU and its bounds.

use std::ffi::c_void;
use std::fmt;
use std::hash::{Hash, Hasher};

use nearwire_layout::{Cursor, End};

use crate::driver::{Context, Span};

/// The allocator that a buffer came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// Memory that no GPU driver knows.
    Host,
    /// Page-locked or registered host memory.
    Pinned,
    /// `cudaMallocManaged`.
    Managed,
    /// `cudaMalloc`.
    Device,
    /// `cudaMallocAsync`, from any pool.
    Pool,
    /// `cuMemCreate` and `cuMemMap`, also when located on the host: the CPU may lack access.
    Vmm,
    /// A list of pieces in several allocations, of which some are GPU memory.
    Mixed,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Kind::Host => "host",
            Kind::Pinned => "pinned",
            Kind::Managed => "managed",
            Kind::Device => "device",
            Kind::Pool => "pool",
            Kind::Vmm => "vmm",
            Kind::Mixed => "mixed",
        })
    }
}

/// A GPU's UUID. Unlike an ordinal, it means the same in every process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GpuId(pub [u8; 16]);

impl fmt::Display for GpuId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("GPU")?;
        for (index, byte) in self.0.iter().enumerate() {
            let dash = if matches!(index, 0 | 4 | 6 | 8 | 10) { "-" } else { "" };
            write!(f, "{dash}{byte:02x}")?;
        }
        Ok(())
    }
}

/// The driver, GPU and context that work on a buffer. It has meaning only for the
/// [`Gpus`](crate::Gpus) that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub(crate) context: Context,
    pub(crate) gpu: GpuId,
    pub(crate) ordinal: u32,
    pub(crate) backend: u8,
}

impl Place {
    /// The GPU.
    pub fn gpu(&self) -> GpuId {
        self.gpu
    }

    /// Its number in this process.
    pub fn ordinal(&self) -> u32 {
        self.ordinal
    }

    /// The context.
    pub fn context(&self) -> Context {
        self.context
    }
}

impl Hash for Place {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.context.0.hash(state);
    }
}

/// Bytes whose kind of memory is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    pub(crate) address: u64,
    pub(crate) len: u64,
    pub(crate) cursor: Cursor,
    pub(crate) kind: Kind,
    pub(crate) exportable: bool,
    /// Whether it is marked so that blocking copies of it finish before they return.
    pub(crate) copies_block: bool,
    pub(crate) place: Option<Place>,
    pub(crate) allocation: u64,
    /// The allocation, or for VMM the physical piece, that holds the first byte.
    pub(crate) extent: Span,
}

impl Buffer {
    /// Host memory, on the caller's word.
    pub const fn host(address: u64, len: u64) -> Buffer {
        Buffer::host_at((address, Cursor::CONTIGUOUS), len)
    }

    /// The same with any layout.
    pub const fn host_at((address, cursor): End, len: u64) -> Buffer {
        Buffer {
            address,
            len,
            cursor,
            kind: Kind::Host,
            exportable: false,
            copies_block: false,
            place: None,
            allocation: 0,
            extent: Span { start: address, len },
        }
    }

    /// The lowest byte, or with a layout the lowest of all its message.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The bytes of memory, from that address on, that it lies in.
    #[inline]
    pub fn span(&self) -> u64 {
        self.cursor.span(self.len)
    }

    /// Its layout.
    #[inline]
    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    /// Its bytes from `offset` on, as the end of a copy.
    #[inline]
    pub fn at(&self, offset: u64) -> End {
        self.cursor.after(self.address, offset)
    }

    /// The length in bytes.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The allocator that it came from.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Where it is worked on; `None` only for [`Kind::Host`].
    pub fn place(&self) -> Option<Place> {
        self.place
    }

    /// The id of its allocation (for VMM, of the first piece). A process never uses an id twice.
    pub fn allocation(&self) -> u64 {
        self.allocation
    }

    /// Its allocation, or for VMM the piece that holds its first byte.
    pub fn extent(&self) -> Span {
        self.extent
    }

    /// Whether its attributes allow an export. The driver may still refuse one.
    pub fn is_exportable(&self) -> bool {
        self.exportable
    }

    /// A part of this buffer, or `None` if the part does not lie within it.
    pub fn slice(&self, offset: u64, len: u64) -> Option<Buffer> {
        (offset.checked_add(len)? <= self.len).then(|| {
            let (address, cursor) = self.at(offset);
            Buffer { address, len, cursor, ..*self }
        })
    }
}

/// A `CUstream` or `hipStream_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream(pub(crate) u64);

impl Stream {
    /// The default stream of the buffer's context, and of the thread's.
    pub const DEFAULT: Stream = Stream(0);
    pub(crate) const PER_THREAD: Stream = Stream(2);

    /// Wraps a caller's stream. Null and the two special handles mean the default streams.
    ///
    /// # Safety
    /// Whenever the result is used, `raw` must be one of those or a live stream of the driver that
    /// owns the buffer.
    #[allow(unsafe_code, reason = "drivers follow this pointer")]
    pub unsafe fn from_raw(raw: *mut c_void) -> Stream {
        Stream(raw as u64)
    }

    /// The driver's handle.
    pub fn as_raw(&self) -> *mut c_void {
        self.0 as *mut c_void
    }

    /// The same as a number.
    pub fn handle(self) -> u64 {
        self.0
    }

    /// Whether it means another stream in each context: a default stream, by any of its handles.
    pub fn is_default(self) -> bool {
        self.0 <= Stream::PER_THREAD.0
    }
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Stream::PER_THREAD => f.write_str("the per-thread default stream"),
            _ if self.is_default() => f.write_str("the default stream"),
            Stream(handle) => write!(f, "stream {handle:#x}"),
        }
    }
}

/// The application's work that a transfer comes after.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum After {
    /// Every blocking copy that has returned.
    BlockingCopies,
    /// All that has been queued on this stream.
    Stream(Stream),
    /// None.
    Nothing,
}
