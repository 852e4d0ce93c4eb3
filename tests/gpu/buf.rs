//! Buffers of every kind, with guard bytes around them.
#![allow(unsafe_code, reason = "hands raw pointers to the library")]

use std::fmt;
use std::sync::Arc;

use nearwire::RawBuffer;
use nearwire::sim::Allocator;
use nearwire_ipc::Stream;
use nearwire_shm::linux::heap::Block;
use nearwire_testbed::app::{App, VMM_GRANULE};

use crate::support::pattern;

const GUARD: usize = 64;
pub const BLANK: u8 = 0xee;

/// Where a buffer comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mem {
    Host,
    Pinned,
    Managed,
    Device,
    Pool,
    ExportablePool,
    Vmm,
    /// Exportable VMM memory, with a boundary between pieces 20 bytes in and every 2 MiB after.
    Pieces,
    PrivateVmm,
    /// The same, but on the host, with no access for the CPU. It is not among `ALL`.
    HostVmm,
    /// The shared heap. Nor is that.
    Heap,
}

impl Mem {
    pub const ALL: [Self; 9] = [
        Self::Host,
        Self::Pinned,
        Self::Managed,
        Self::Device,
        Self::Pool,
        Self::ExportablePool,
        Self::Vmm,
        Self::Pieces,
        Self::PrivateVmm,
    ];
    pub const EXPORTABLE: [Self; 4] = [Self::Device, Self::ExportablePool, Self::Vmm, Self::Pieces];

    pub fn is_host(self) -> bool {
        matches!(self, Self::Host | Self::Pinned | Self::Heap)
    }

    pub fn is_exportable(self) -> bool {
        Self::EXPORTABLE.contains(&self)
    }

    pub fn allocator(self) -> Option<Allocator> {
        Some(match self {
            Self::Host | Self::Heap => return None,
            Self::Pinned => Allocator::Pinned,
            Self::Managed => Allocator::Managed,
            Self::Device => Allocator::Device,
            Self::Pool => Allocator::Pool,
            Self::ExportablePool => Allocator::ExportablePool,
            Self::Vmm | Self::Pieces => Allocator::Vmm,
            Self::PrivateVmm | Self::HostVmm => Allocator::VmmPrivate,
        })
    }

    pub fn pairs() -> impl Iterator<Item = (Self, Self)> {
        Self::ALL.into_iter().flat_map(|source| Self::ALL.map(|target| (source, target)))
    }
}

/// An allocation, which dropping frees.
pub struct Buf {
    app: Arc<dyn App>,
    pub mem: Mem,
    /// What the allocator returned.
    pub base: u64,
    start: u64,
    len: usize,
    _heap: Vec<u8>,
    _shared: Option<Block>,
}

impl Buf {
    pub fn new(app: &Arc<dyn App>, mem: Mem, len: usize) -> Self {
        let lead = if mem == Mem::Pieces { VMM_GRANULE - 20 } else { GUARD as u64 };
        let total = lead + (len + GUARD) as u64;
        let mut heap = Vec::new();
        let shared = (mem == Mem::Heap).then(|| Block::new(total as usize).unwrap());
        let base = match mem.allocator() {
            None if mem == Mem::Heap => shared.as_ref().unwrap().start().as_ptr() as u64,
            None => {
                heap = vec![0; total as usize];
                heap.as_mut_ptr() as u64
            }
            Some(_) if mem == Mem::Pieces => app.alloc_pieces(total, VMM_GRANULE).unwrap(),
            Some(_) if mem == Mem::HostVmm => app.alloc_host_vmm(total).unwrap(),
            Some(allocator) => app.alloc(allocator, total).unwrap(),
        };
        Self { app: app.clone(), mem, base, start: base + lead, len, _heap: heap, _shared: shared }
    }

    pub fn all(&self) -> Part<'_> {
        self.part(0, self.len)
    }

    pub fn part(&self, offset: usize, len: usize) -> Part<'_> {
        assert!(offset + len <= self.len);
        Part { buf: self, address: self.start + offset as u64, len }
    }

    fn write(&self, address: u64, bytes: &[u8]) {
        match self.mem {
            _ if bytes.is_empty() => {}
            // SAFETY: parts and their guards lie within the heap block.
            Mem::Host | Mem::Heap => unsafe {
                (address as *mut u8).copy_from(bytes.as_ptr(), bytes.len())
            },
            _ => self.app.write(address, bytes).unwrap(),
        }
    }

    fn read(&self, address: u64, len: usize) -> Vec<u8> {
        match self.mem {
            Mem::Host | Mem::Heap => {
                // SAFETY: as in `write`.
                unsafe { std::slice::from_raw_parts(address as *const u8, len) }.to_vec()
            }
            _ => self.app.read_vec(address, len).unwrap(),
        }
    }
}

impl Drop for Buf {
    fn drop(&mut self) {
        // After a failure an operation may still be using it.
        if std::thread::panicking() {
            std::mem::forget(std::mem::take(&mut self._heap));
        } else if self.mem.allocator().is_some() {
            // This fails in the tests that ruin or reset the GPU.
            let _ = self.app.free(self.base);
        }
    }
}

/// A range of a buffer.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    buf: &'a Buf,
    pub address: u64,
    pub len: usize,
}

impl Part<'_> {
    /// Its pointer, with the kind left for the library to find out.
    pub fn raw(&self) -> RawBuffer {
        raw(self.address, self.len)
    }

    /// The same, with a stream named.
    pub fn after(&self, stream: Stream) -> RawBuffer {
        // SAFETY: the application's streams last as long as its process.
        unsafe { self.raw().after_stream(stream.as_raw()) }
    }

    pub fn write(&self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.len);
        self.buf.write(self.address, bytes);
    }

    pub fn read(&self) -> Vec<u8> {
        self.buf.read(self.address, self.len)
    }

    pub fn fill(&self, seed: u64) {
        self.write(&pattern(seed, self.len));
    }

    /// Wipes it, and the guard bytes on both sides.
    pub fn blank(&self) {
        self.buf.write(self.address - GUARD as u64, &vec![BLANK; self.len + 2 * GUARD]);
    }

    /// Checks that it has the pattern, and that the guard bytes are still blank.
    #[track_caller]
    pub fn check(&self, seed: u64) {
        self.check_bytes(&pattern(seed, self.len));
    }

    #[track_caller]
    pub fn check_blank(&self) {
        self.check_bytes(&vec![BLANK; self.len]);
    }

    #[track_caller]
    pub fn check_bytes(&self, wanted: &[u8]) {
        let found = self.buf.read(self.address - GUARD as u64, self.len + 2 * GUARD);
        let (before, rest) = found.split_at(GUARD);
        let (bytes, after) = rest.split_at(self.len);
        if bytes != wanted {
            let at = bytes.iter().zip(wanted).position(|(found, wanted)| found != wanted);
            panic!("byte {at:?} of {self} is wrong");
        }
        assert_eq!([before, after], [[BLANK; GUARD]; 2], "the guards of {self}");
    }
}

impl fmt::Display for Part<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let offset = self.address - self.buf.start;
        write!(f, "{} bytes at offset {offset} of {:?} memory", self.len, self.buf.mem)
    }
}

/// A pointer for the library. The test keeps its memory until the operation has ended.
pub fn raw(address: u64, len: usize) -> RawBuffer {
    // SAFETY: every test waits for its operations, or drops their endpoint, before it frees. Those
    // that pass a bad range on purpose pass one that the driver reports.
    unsafe { RawBuffer::new(address as _, len) }
}
