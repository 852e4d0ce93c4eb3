//! The shared heap: host memory of this process that peers can map.
//!
//! It is a row of sealed files, each twice as long as the last. A segment is never unmapped or
//! shortened, so a peer's mapping of it cannot go stale. Freeing punches a hole, which takes the
//! pages out of every process at once.
#![allow(unsafe_code, reason = "zeroes a block that the system would not take back")]

use std::io;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Mutex, OnceLock};

use range_alloc::RangeAllocator;
use rustix::fs::{self, FallocateFlags};
use rustix::io::{Errno, fcntl_dupfd_cloexec, retry_on_intr};
use rustix::param::page_size;

use super::fork::{self, Fd, PerProcess};
use super::lock;
use super::segment::{self, Mapping};
use crate::{Error, Mapped, Memory};

const MAX_SEGMENTS: usize = 64;
const FIRST_SEGMENT: usize = 64 << 20;
/// Segments double up to this, since each takes address space in every peer that maps it.
const LONG_SEGMENT: usize = 16 << 30;
/// The system is asked whether it has the memory for a block of this length or more.
const CHECKED_FROM: usize = 16 << 20;

static HEAP: PerProcess<Heap> = PerProcess::new();

struct Heap {
    /// Filled from the first, under the lock of `free`.
    segments: [OnceLock<Segment>; MAX_SEGMENTS],
    /// By segment.
    free: Mutex<Vec<RangeAllocator<usize>>>,
}

impl Default for Heap {
    fn default() -> Self {
        Self { segments: [const { OnceLock::new() }; MAX_SEGMENTS], free: Mutex::default() }
    }
}

/// Its first page holds no block. The first word of that says where its owner has it.
struct Segment {
    file: Fd,
    mapping: Mapping,
}

impl Segment {
    fn new(len: usize) -> io::Result<Self> {
        let file = segment::create("nearwire-heap", len)?;
        segment::reserve(&file, 0..8)?;
        let mapping = Mapping::of(&file, len, true)?;
        mapping.view().write(0, &(mapping.view().as_ptr() as u64).to_ne_bytes());
        mapping.bequeath(&file)?;
        Ok(Self { file, mapping })
    }
}

impl Heap {
    fn segments(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().map_while(OnceLock::get)
    }

    fn take(&self, len: usize) -> Result<(usize, Range<usize>), Error> {
        let mut free = lock(&self.free);
        let fit = |(index, free): (usize, &mut RangeAllocator<usize>)| {
            Some((index, free.allocate_range(len).ok()?))
        };
        if let Some(found) = free.iter_mut().enumerate().find_map(fit) {
            return Ok(found);
        }
        let (index, least) = (free.len(), page_size() + len);
        let slot = self.segments.get(index).ok_or_else(|| {
            Error::Limit(format!("the shared heap has all of its {MAX_SEGMENTS} segments"))
        })?;
        let roomy = (FIRST_SEGMENT << index.min(16)).min(LONG_SEGMENT).max(least);
        // A limit on address space or on the size of files may still allow the least.
        let segment = Segment::new(roomy).or_else(|_| Segment::new(least));
        let segment = segment.map_err(|error| Error::system("grow the shared heap", error))?;
        let len_of_segment = slot.get_or_init(|| segment).mapping.view().len();
        free.push(RangeAllocator::new(page_size()..len_of_segment));
        fit((index, &mut free[index])).ok_or_else(no_memory)
    }
}

fn no_memory() -> Error {
    Error::system("allocate from the shared heap", Errno::NOMEM)
}

/// The bytes that the machine can give without killing a process, if it says.
fn available() -> Option<usize> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes = |name: &str| {
        let line = text.lines().find_map(|line| line.strip_prefix(name))?;
        line.split_whitespace().next()?.parse::<usize>().ok()
    };
    Some((kibibytes("MemAvailable:")? + kibibytes("SwapFree:").unwrap_or(0)) << 10)
}

/// Whole pages of the heap, zeroed at first.
///
/// A forked child has them at the same addresses, but not as part of its own heap. A page that it
/// writes becomes its own. In the others it sees what its parent writes or frees later.
#[derive(Debug)]
pub struct Block {
    start: NonNull<u8>,
    segment: usize,
    range: Range<usize>,
    epoch: u32,
}

// SAFETY: it owns its pages, and any thread may free them.
unsafe impl Send for Block {}
// SAFETY: a shared reference gives only the address.
unsafe impl Sync for Block {}

impl Block {
    /// At least `len` bytes, with memory behind them.
    pub fn new(len: usize) -> Result<Self, Error> {
        // A file in memory has no limit of its own: filling it would wake the OOM killer.
        let fits = len < CHECKED_FROM || len < available().unwrap_or(isize::MAX as usize / 2);
        let len = fits.then(|| len.max(1).next_multiple_of(page_size())).ok_or_else(no_memory)?;
        let heap = HEAP.get();
        let (index, range) = heap.take(len)?;
        let segment = heap.segments[index].get().ok_or_else(no_memory)?;
        let start = segment.mapping.view().slice(range.start, len).as_ptr();
        let start = NonNull::new(start).ok_or_else(no_memory)?;
        let block = Self { start, segment: index, range, epoch: fork::epoch() };
        segment::reserve(&segment.file, block.range.clone())
            .map_err(|error| Error::system("allocate from the shared heap", error))?;
        Ok(block)
    }

    /// The first byte.
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// Whether it was made before a `fork`, and this is the child.
    pub fn is_inherited(&self) -> bool {
        self.epoch != fork::epoch()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let heap = HEAP.get();
        let segment = heap.segments[self.segment].get().filter(|_| !self.is_inherited());
        let Some(segment) = segment else { return };
        let (start, len) = (self.range.start as u64, self.range.len());
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if retry_on_intr(|| fs::fallocate(&segment.file, punch, start, len as u64)).is_err() {
            // SAFETY: the pages are ours and stay mapped. The next block expects zeroes.
            unsafe { self.start.write_bytes(0, len) };
        }
        lock(&heap.free)[self.segment].free_range(self.range.clone());
    }
}

/// The segment of this process's heap that holds all of a range.
#[inline]
pub fn segment_of(address: u64, len: u64) -> Option<u8> {
    let holds = |segment: &Segment| {
        let view = segment.mapping.view();
        part(&view, view.as_ptr() as u64, address, len).is_some()
    };
    HEAP.get().segments().position(holds).map(|index| index as u8)
}

/// The bytes of `view` that a process which has it at `base` has at `address`.
#[inline]
fn part(view: &Mapped, base: u64, address: u64, len: u64) -> Option<Mapped> {
    let at = address.checked_sub(base)?;
    (at.checked_add(len)? <= view.len() as u64).then(|| view.slice(at as usize, len as usize))
}

/// What a peer fetches a segment by. No GPU's token comes so high.
pub(super) fn token(segment: u8) -> u64 {
    !u64::from(segment)
}

/// The descriptor for a token, unless that is not one of the heap's.
pub(super) fn descriptor(token: u64) -> Option<Result<Fd, String>> {
    let index = u8::try_from(!token).ok()?;
    Some(match HEAP.get().segments().nth(index.into()) {
        Some(segment) => {
            Fd::new(|| fcntl_dupfd_cloexec(&segment.file, 0)).map_err(|it| it.to_string())
        }
        None => Err(format!("its shared heap has no segment {index}")),
    })
}

/// A segment of a peer's heap, mapped here for as long as this lives.
#[derive(Debug)]
pub struct FarSegment {
    view: Mapped,
    /// Where its owner has it.
    base: u64,
    _mapping: Option<Mapping>,
}

impl FarSegment {
    pub(super) fn map(file: Fd) -> io::Result<Self> {
        let len = usize::try_from(fs::fstat(&file)?.st_size).ok().filter(|len| *len >= 8);
        let mapping = Mapping::of(&file, len.ok_or(Errno::INVAL)?, true)?;
        let (view, mut base) = (mapping.view(), [0; 8]);
        view.read(0, &mut base);
        Ok(Self { view, base: u64::from_ne_bytes(base), _mapping: Some(mapping) })
    }

    /// A segment of this very process.
    pub(crate) fn own(segment: u8) -> io::Result<Self> {
        let view = HEAP.get().segments().nth(segment.into()).ok_or(Errno::NOENT)?.mapping.view();
        Ok(Self { view, base: view.as_ptr() as u64, _mapping: None })
    }

    /// Where this process has what its owner has at `address`, if all of that lies within it.
    #[inline]
    pub fn locate(&self, address: u64, len: u64) -> Option<u64> {
        part(&self.view, self.base, address, len).map(|part| part.as_ptr() as u64)
    }
}
