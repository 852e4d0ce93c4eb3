//! The bytes behind simulated memory.
//!
//! Exportable memory is a System V segment that is marked for removal at once. Linux lets any
//! process attach it by its id for as long as somebody has it attached, and removes it after the
//! last. That is how a legacy handle behaves, and it takes no descriptor and no file.
//!
//! Drivers that all live in one process can use *local* memory instead, which is found in a table.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Arc, Mutex, Weak};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::lock;

/// A segment starts with a page that holds its nonce, its GPU and its length.
const HEADER: u64 = 4096;
/// Local memory up to this length is from the heap. Longer allocations are seldom touched all over.
const LONGEST_IN_HEAP: u64 = 192 << 10;
/// What local memory has in place of a segment's id.
const LOCAL_ID: u64 = u64::MAX - 1;

/// By nonce.
static LOCAL: Mutex<BTreeMap<u64, Weak<Backing>>> = Mutex::new(BTreeMap::new());

/// Names a segment to other processes. The nonce tells it from a later one with the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Name {
    pub id: u64,
    pub nonce: u64,
}

#[derive(Debug)]
pub(super) struct Backing {
    /// Where the bytes really are.
    pub bytes: u64,
    pub len: u64,
    /// The machine's GPU that it is on.
    pub gpu: u8,
    /// Set if it can be exported.
    pub name: Option<Name>,
    store: Store,
}

#[derive(Debug)]
enum Store {
    Segment,
    Mapping { _held: Mapping },
    Heap { _held: Vec<Line> },
}

/// Aligned as a driver's allocations are.
#[derive(Debug)]
#[repr(align(256))]
struct Line {
    _bytes: [u8; 256],
}

pub(super) fn nonce() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

/// The low half of a segment's nonce, so that a damaged name opens no other program's segment.
fn seal(id: u64) -> u64 {
    !id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32
}

/// The size of a segment that still exists.
fn segment_size(id: u64) -> Option<u64> {
    let mut status = MaybeUninit::<libc::shmid_ds>::uninit();
    // SAFETY: the kernel fills the structure when the call succeeds, and only then is it read.
    unsafe {
        (libc::shmctl(id.try_into().ok()?, libc::IPC_STAT, status.as_mut_ptr()) == 0)
            .then(|| status.assume_init().shm_segsz as u64)
    }
}

fn attach(id: i32) -> Option<*mut [u64; 3]> {
    // SAFETY: the kernel picks an unused address.
    let start = unsafe { libc::shmat(id, ptr::null(), 0) };
    (start as isize != -1).then_some(start.cast())
}

impl Name {
    /// Whether any process still holds the segment, which had `len` bytes.
    pub fn is_held(&self, len: u64) -> bool {
        match self.id {
            LOCAL_ID => lock(&LOCAL).contains_key(&self.nonce),
            id => segment_size(id) == Some(HEADER + len),
        }
    }
}

impl Backing {
    pub fn private(len: u64, gpu: u8) -> Option<Backing> {
        let map = Mapping::zeroed(len)?;
        Some(Backing {
            bytes: map.start,
            len,
            gpu,
            name: None,
            store: Store::Mapping { _held: map },
        })
    }

    pub fn local(len: u64, gpu: u8, shared: bool) -> Option<Arc<Backing>> {
        let mut backing = if len <= LONGEST_IN_HEAP {
            let mut lines = Vec::<Line>::with_capacity(len.div_ceil(256).max(1) as usize);
            // SAFETY: the vector has that much room.
            unsafe { lines.as_mut_ptr().write_bytes(0, lines.capacity()) };
            let bytes = lines.as_mut_ptr() as u64;
            Backing { bytes, len, gpu, name: None, store: Store::Heap { _held: lines } }
        } else {
            Backing::private(len, gpu)?
        };
        backing.name = shared.then(|| Name { id: LOCAL_ID, nonce: nonce() });
        let backing = Arc::new(backing);
        lock(&LOCAL).extend(backing.name.map(|name| (name.nonce, Arc::downgrade(&backing))));
        Some(backing)
    }

    pub fn shared(len: u64, gpu: u8) -> Option<Backing> {
        let flags = libc::SHM_NORESERVE | 0o600;
        // SAFETY: creating a private segment touches no memory.
        let id =
            unsafe { libc::shmget(libc::IPC_PRIVATE, HEADER.checked_add(len)? as usize, flags) };
        let header = attach(id);
        // SAFETY: removal takes no buffer, and the segment is the one just made, if any.
        unsafe { libc::shmctl(id, libc::IPC_RMID, ptr::null_mut()) };
        let (header, nonce) = (header?, nonce() << 32 | seal(id as u64));
        // SAFETY: the header page is mapped, and nobody else knows the segment yet.
        unsafe { header.write([nonce, gpu.into(), len]) };
        let name = Some(Name { id: id as u64, nonce });
        Some(Backing { bytes: header as u64 + HEADER, len, gpu, name, store: Store::Segment })
    }

    pub fn open(name: Name) -> Option<Arc<Backing>> {
        if name.id == LOCAL_ID {
            return lock(&LOCAL).get(&name.nonce)?.upgrade();
        }
        (name.nonce << 32 == seal(name.id) << 32).then_some(())?;
        let size = segment_size(name.id).filter(|size| *size > HEADER)?;
        let header = attach(name.id as i32)?;
        // SAFETY: the segment is attached and longer than its header.
        let [nonce, gpu, len] = unsafe { header.read_volatile() };
        let bytes = header as u64 + HEADER;
        let backing =
            Backing { bytes, len, gpu: gpu as u8, name: Some(name), store: Store::Segment };
        (nonce == name.nonce && len == size - HEADER).then(|| Arc::new(backing))
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        if let Store::Segment = self.store {
            // SAFETY: this is the address that `attach` returned, and its last user is going.
            unsafe { libc::shmdt((self.bytes - HEADER) as *const _) };
        } else if let Some(name) = self.name {
            lock(&LOCAL).remove(&name.nonce);
        }
    }
}

/// Fresh addresses. It asks the kernel itself, because a sanitizer's `mmap` remaps its own shadow
/// of the whole range each time.
#[derive(Debug)]
pub(super) struct Mapping {
    pub start: u64,
    pub len: u64,
}

impl Mapping {
    fn new(len: u64, access: ProtFlags) -> Option<Mapping> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len as usize, access, flags) };
        start.ok().map(|start| Mapping { start: start as u64, len })
    }

    /// Addresses that fault when touched, which device pointers are taken from. If the system
    /// refuses, there are none, so every allocation runs out of memory.
    pub fn arena(len: u64) -> Mapping {
        Mapping::new(len, ProtFlags::empty()).unwrap_or(Mapping { start: 0, len: 0 })
    }

    fn zeroed(len: u64) -> Option<Mapping> {
        Mapping::new(len.max(1), ProtFlags::READ | ProtFlags::WRITE)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the range is this mapping's own, and its last user is going.
            _ = unsafe { munmap(self.start as *mut _, self.len as usize) };
        }
    }
}
