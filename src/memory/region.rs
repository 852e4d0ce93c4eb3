//! A buffer that an operation has been given, and the copies to and from it by the CPU.
#![allow(unsafe_code, reason = "reads and writes the caller's buffer")]

use std::mem::MaybeUninit;

use nearwire_ipc::{Buffer, Kind};
use nearwire_layout::{Cursor, End};
use nearwire_shm::{Mapped, Memory};

use super::{RawBuffer, pack};

/// Stays in the first cache while it is packed and copied on.
const TILE: usize = 16 << 10;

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
    pub fn on_host(&self) -> Option<HostBytes> {
        HostBytes::of(&self.buffer).filter(|_| self.fence.is_none())
    }
}

/// Host memory that a caller has lent to an operation, by the promises of [`RawBuffer::new`]. The
/// operation keeps it no longer than that, and writes it only if it is a target.
#[derive(Clone, Copy, Debug)]
pub struct HostBytes {
    end: End,
    len: usize,
}

/// The same with no layout, which is all that the quickest ways take.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    address: u64,
    len: usize,
}

/// Host memory that a receive fills.
pub trait Target: Copy {
    fn room(self) -> usize;

    /// Copies in what fits of a message, but for the start that is there already. Returns how many
    /// bytes of the message it then has.
    fn fill(self, message: &Mapped, there: usize) -> usize;
}

impl RawBuffer {
    /// Its bytes, if it is [plain](Self::is_plain) and may be written.
    #[inline(always)]
    pub(crate) fn target(&self) -> Option<HostBytes> {
        (self.is_plain() && self.is_sound() && self.check_target().is_ok())
            .then_some(HostBytes { end: self.end(), len: self.len })
    }

    /// Its bytes, if it is [plain](Self::is_plain) and contiguous.
    #[inline(always)]
    pub(crate) fn span(&self) -> Option<Span> {
        (self.is_plain() && self.is_contiguous())
            .then_some(Span { address: self.address, len: self.len })
    }
}

impl HostBytes {
    /// `None` for memory that only a GPU may touch.
    #[inline(always)]
    pub fn of(buffer: &Buffer) -> Option<Self> {
        // An empty buffer may be null, which no slice may be.
        let end = (buffer.address().max(1), buffer.cursor());
        matches!(buffer.kind(), Kind::Host | Kind::Pinned)
            .then(|| Self { end, len: buffer.len() as usize })
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// `None` if it has a layout.
    #[inline(always)]
    pub fn span(self) -> Option<Span> {
        self.end.1.is_contiguous().then_some(Span { address: self.end.0, len: self.len })
    }

    #[inline(always)]
    pub fn slice(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "a copy leaves its buffer");
        Self { end: self.end.1.after(self.end.0, offset as u64), len }
    }

    /// Fills memory of the library's with the bytes from `offset` on.
    #[inline]
    pub fn read_at(self, offset: usize, to: &Mapped) {
        // SAFETY: the range lies in the buffer, which nobody writes during a send, and a view is
        // mapped for its length.
        unsafe {
            pack::copy([end_of(to.as_ptr()), self.slice(offset, to.len()).end], to.len() as u64)
        };
    }

    /// Shows its bytes a tile at a time, each with its offset.
    #[inline(never)]
    pub fn in_tiles(self, mut show: impl FnMut(usize, &[u8])) {
        let mut tile = [MaybeUninit::<u8>::uninit(); TILE];
        for at in (0..self.len).step_by(TILE) {
            let (start, len) = (tile.as_mut_ptr().cast::<u8>(), TILE.min(self.len - at));
            // SAFETY: as for `read_at`, and the copy fills what is shown.
            unsafe {
                pack::copy([end_of(start), self.slice(at, len).end], len as u64);
                show(at, std::slice::from_raw_parts(start, len));
            }
        }
    }

    /// The reverse of [`read_at`](Self::read_at).
    #[inline]
    pub fn write_at(self, offset: usize, from: &Mapped) {
        // SAFETY: as above, and nobody else touches the buffer during a receive.
        unsafe {
            pack::copy(
                [self.slice(offset, from.len()).end, end_of(from.as_ptr())],
                from.len() as u64,
            )
        };
    }

    /// The same, past the caches unless it has a layout.
    pub fn stream_at(self, offset: usize, from: &Mapped) {
        let Some(to) = self.slice(offset, from.len()).span() else {
            return self.write_at(offset, from);
        };
        // SAFETY: as above, and `from` is a staging buffer, which no caller's buffer overlaps.
        unsafe { nearwire_shm::stream(from.as_ptr(), to.address as *mut u8, to.len) };
    }

    /// Copies in what fits of some bytes.
    pub fn write(self, bytes: &[u8]) {
        // SAFETY: both are at least that long, and nobody else touches the buffer.
        unsafe { pack::copy([self.end, end_of(bytes.as_ptr())], bytes.len().min(self.len) as u64) };
    }

    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        // SAFETY: both are that long.
        unsafe { pack::copy([end_of(bytes.as_mut_ptr()), self.end], self.len as u64) };
        bytes
    }
}

impl Target for HostBytes {
    #[inline(always)]
    fn room(self) -> usize {
        self.len
    }

    #[inline]
    fn fill(self, message: &Mapped, there: usize) -> usize {
        let end = message.len().min(self.len);
        let start = there.min(end);
        self.write_at(start, &message.slice(start, end - start));
        end
    }
}

#[inline(always)]
fn end_of(start: *const u8) -> End {
    (start as u64, Cursor::CONTIGUOUS)
}

impl From<Span> for HostBytes {
    #[inline(always)]
    fn from(Span { address, len }: Span) -> Self {
        Self { end: (address, Cursor::CONTIGUOUS), len }
    }
}

impl Span {
    #[inline(always)]
    pub fn region(self) -> Region {
        Region::host(self.address, self.len)
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: nobody writes the buffer during a send.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) }
    }
}

impl Target for Span {
    #[inline(always)]
    fn room(self) -> usize {
        self.len
    }

    #[inline(always)]
    fn fill(self, message: &Mapped, there: usize) -> usize {
        let end = message.len().min(self.len);
        let (start, len) = (there.min(end), end.saturating_sub(there));
        let first = (self.address as usize + start) as *mut u8;
        // SAFETY: the range lies in the buffer, which nobody else touches during a receive.
        message.read(start, unsafe { std::slice::from_raw_parts_mut(first, len) });
        end
    }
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

#[cfg(test)]
mod tests {
    use std::ptr::NonNull;

    use super::*;

    #[test]
    fn streaming_writes_every_byte_and_no_other() {
        let mut source: Vec<u8> = (0..5000_u32).map(|at| (at % 251) as u8 + 1).collect();
        for len in (0..200).chain([4096, 5000]) {
            for offset in 0..70 {
                let mut room = vec![0_u8; offset + len + 64];
                let end = (room.as_mut_ptr() as u64, Cursor::CONTIGUOUS);
                // SAFETY: `source` outlives the view, and is not touched while that is used.
                let from = unsafe { Mapped::new(NonNull::from(&mut source[..]).cast(), len) };
                HostBytes { end, len: room.len() }.stream_at(offset, &from);
                assert_eq!(room[offset..][..len], source[..len]);
                assert_eq!(room.iter().filter(|byte| **byte != 0).count(), len);
            }
        }
    }
}
