//! A buffer that an operation has been given, and the copies to and from it by the CPU.
#![allow(unsafe_code, reason = "reads and writes the caller's buffer")]

use nearwire_ipc::{Buffer, Kind};
use nearwire_shm::{Mapped, Memory};

use super::RawBuffer;

/// Names some GPU work of the caller's that a link is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FenceId(pub u64);

/// A caller's buffer whose kind is known.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub buffer: Buffer,
    /// The caller's earlier work on it, if that had not finished when the buffer was given.
    pub fence: Option<FenceId>,
}

impl Region {
    #[inline(always)]
    pub fn host(address: u64, len: usize) -> Self {
        Self { buffer: Buffer::host(address, len as u64), fence: None }
    }

    /// Its bytes, if the CPU may touch them now.
    #[inline(always)]
    pub fn span(&self) -> Option<Span> {
        Span::of(&self.buffer).filter(|_| self.fence.is_none())
    }
}

/// Host memory that a caller has lent to an operation, by the promises of [`RawBuffer::new`]. The
/// operation keeps it no longer than that, and writes it only if it is a target.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    address: u64,
    len: usize,
}

impl RawBuffer {
    /// Its bytes, if it is known to be host memory, of which nothing more is said.
    #[inline(always)]
    pub(crate) fn span(&self) -> Option<Span> {
        self.is_plain().then_some(Span { address: self.address, len: self.len })
    }
}

impl Span {
    /// `None` for memory that only a GPU may touch.
    #[inline(always)]
    pub fn of(buffer: &Buffer) -> Option<Self> {
        // An empty buffer may be null, which no slice may be.
        matches!(buffer.kind(), Kind::Host | Kind::Pinned)
            .then(|| Self { address: buffer.address().max(1), len: buffer.len() as usize })
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn region(self) -> Region {
        Region::host(self.address, self.len)
    }

    #[inline(always)]
    fn at(self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset, "a copy leaves its buffer");
        (self.address as usize + offset) as *mut u8
    }

    #[inline(always)]
    pub fn read_at(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: the range lies in the buffer, which nobody writes during a send.
        unsafe { std::slice::from_raw_parts(self.at(offset, len), len) }
    }

    /// Copies in what fits of a message, but for the start that is there already. Returns how many
    /// bytes of the message it then has.
    #[inline(always)]
    pub fn fill(self, message: &Mapped, there: usize) -> usize {
        let end = message.len().min(self.len);
        let (start, len) = (there.min(end), end.saturating_sub(there));
        // SAFETY: the range lies in the buffer, which nobody else touches during a receive.
        message.read(start, unsafe { std::slice::from_raw_parts_mut(self.at(start, len), len) });
        end
    }

    /// # Safety
    /// `len` bytes must be readable at `from`.
    #[inline]
    pub unsafe fn write_at(self, offset: usize, from: *const u8, len: usize) {
        let to = self.at(offset, len);
        // SAFETY: the caller's promise, and as for `fill`.
        unsafe {
            match from.addr().abs_diff(to.addr()) < len {
                true => std::ptr::copy(from, to, len),
                false => nearwire_shm::copy(from, to, len),
            }
        }
    }

    /// Copies in what fits of some bytes.
    pub fn write(self, bytes: &[u8]) {
        // SAFETY: the slice is at least that long.
        unsafe { self.write_at(0, bytes.as_ptr(), bytes.len().min(self.len)) };
    }
}

/// # Safety
/// Both must be `len` bytes of host memory, and nobody else may touch those at `to`.
#[inline]
pub unsafe fn copy(to: u64, from: u64, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { Span { address: to, len }.write_at(0, from as *const u8, len) };
}

/// The bytes of a record, unless there is no memory for them.
pub fn copy_of(body: &Mapped) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(body.len()).ok()?;
    // SAFETY: there is room for the body, which is mapped, and it is all copied.
    unsafe {
        nearwire_shm::copy(body.as_ptr(), bytes.as_mut_ptr(), body.len());
        bytes.set_len(body.len());
    }
    Some(bytes)
}
