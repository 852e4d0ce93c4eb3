//! The bytes behind simulated memory.
//!
//! Exportable memory is a System V segment that is marked for removal at once. Linux lets any
//! process attach it by its id for as long as somebody has it attached, and removes it after the
//! last. That is how a legacy handle behaves, and it takes no descriptor and no file.

use std::hash::{BuildHasher, RandomState};
use std::mem::MaybeUninit;
use std::ptr;

use memmap2::{MmapOptions, MmapRaw};

/// A segment starts with a page that holds its nonce, its GPU and its length.
const HEADER: u64 = 4096;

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
    /// Set for a segment.
    pub name: Option<Name>,
    _private: Option<MmapRaw>,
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
        segment_size(self.id) == Some(HEADER + len)
    }
}

impl Backing {
    pub fn private(len: u64, gpu: u8) -> Option<Backing> {
        let map =
            MmapRaw::from(MmapOptions::new().len(len as usize).no_reserve_swap().map_anon().ok()?);
        Some(Backing { bytes: map.as_mut_ptr() as u64, len, gpu, name: None, _private: Some(map) })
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
        Some(Backing { bytes: header as u64 + HEADER, len, gpu, name, _private: None })
    }

    pub fn open(name: Name) -> Option<Backing> {
        (name.nonce << 32 == seal(name.id) << 32).then_some(())?;
        let size = segment_size(name.id).filter(|size| *size > HEADER)?;
        let header = attach(name.id as i32)?;
        // SAFETY: the segment is attached and longer than its header.
        let [nonce, gpu, len] = unsafe { header.read_volatile() };
        let bytes = header as u64 + HEADER;
        let backing = Backing { bytes, len, gpu: gpu as u8, name: Some(name), _private: None };
        (nonce == name.nonce && len == size - HEADER).then_some(backing)
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        if self.name.is_some() {
            // SAFETY: this is the address that `attach` returned, and its last user is going.
            unsafe { libc::shmdt((self.bytes - HEADER) as *const _) };
        }
    }
}

/// Addresses that fault when touched, which device pointers are taken from.
#[derive(Debug)]
pub(super) struct Arena {
    pub start: u64,
    pub len: u64,
}

impl Arena {
    /// An arena that the system refuses is empty, so every allocation runs out of memory.
    pub fn reserve(len: u64) -> Arena {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the kernel picks an unused address.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), len as usize, libc::PROT_NONE, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            Arena { start: 0, len: 0 }
        } else {
            Arena { start: start as u64, len }
        }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the range is this arena's own, and nothing can point into it usefully.
            unsafe { libc::munmap(self.start as *mut _, self.len as usize) };
        }
    }
}
