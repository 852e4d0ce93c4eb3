//! A record's bytes, on their way out and on their way in.

use bytemuck::bytes_of;
use nearwire_shm::{Full, Mapped, Memory, Space};

use super::Records;
use crate::link::wire::kind;
use crate::{Counters, Rung};

#[derive(Debug)]
enum Room {
    Shared(Space<Mapped>),
    /// No staging buffer is free, so it will trickle through the lane.
    Private(Vec<u8>),
}

/// Room for one record, to be filled in place. Dropping it sends nothing.
#[must_use = "a record is sent by `commit`"]
pub struct Reservation<'link> {
    records: &'link mut Records,
    counters: &'link mut Counters,
    lane: usize,
    room: Option<Room>,
}

impl<'link> Reservation<'link> {
    /// Finds room on a clear lane, for a record whose first `header` bytes are not payload.
    #[inline(always)]
    pub(in crate::link) fn new(
        records: &'link mut Records,
        counters: &'link mut Counters,
        lane: usize,
        header: usize,
        len: usize,
    ) -> Option<Self> {
        // The reader's `memcpy` may crawl from a payload that starts just inside a page: see
        // `nearwire_shm::copy`. The gap keeps the header aligned to eight.
        let gap = if header == 0 { 0 } else { 64 };
        let space = match records.is_inline(len - header) {
            true => records.mailbox.reserve(lane, size_of::<u64>(), len),
            false => records.mailbox.reserve_staged(lane, size_of::<u64>(), gap + len),
        };
        let room = match space {
            Ok(mut space) => {
                space.skip(gap);
                Room::Shared(space)
            }
            Err(Full::Staging) => Room::Private(vec![0; len]),
            Err(_) => return None,
        };
        Some(Self { records, counters, lane, room: Some(room) })
    }

    /// Where the record's bytes go. They are aligned to eight.
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        match &mut self.room {
            Some(Room::Shared(space)) => space.body().as_ptr(),
            Some(Room::Private(bytes)) => bytes.as_mut_ptr(),
            None => std::ptr::null_mut(),
        }
    }

    /// Fills in part of the record.
    ///
    /// # Panics
    /// If that part does not lie within the length that was reserved.
    #[inline(always)]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        match &mut self.room {
            Some(Room::Shared(space)) => self.records.mailbox.fill(space, offset, bytes),
            Some(Room::Private(room)) => room[offset..][..bytes.len()].copy_from_slice(bytes),
            None => {}
        }
    }

    /// Sends the record, with a label of the caller's choosing.
    #[inline(always)]
    pub fn commit(mut self, label: u64) {
        let mut rung = Rung::Staged;
        match self.room.take() {
            Some(Room::Shared(space)) => {
                if !space.is_staged() {
                    rung = Rung::Inline;
                }
                self.records.mailbox.commit(space, kind::USER, bytes_of(&label));
            }
            Some(Room::Private(bytes)) => {
                _ = self.records.trickle(self.lane, kind::USER, bytes_of(&label), &bytes)
            }
            None => {}
        }
        self.counters.count_sent(rung);
    }
}

impl Drop for Reservation<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(Room::Shared(space)) = self.room.take() {
            self.records.mailbox.abandon(space);
        }
    }
}

impl std::fmt::Debug for Reservation<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reservation").field("room", &self.room).finish_non_exhaustive()
    }
}

/// The bytes of a received record. They lie in shared memory, so they are copied out and not
/// borrowed.
#[derive(Clone, Copy, Debug)]
pub struct Payload<'link>(pub(in crate::link) &'link Mapped);

impl Payload<'_> {
    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The first byte. It stays valid until the record is released, even across sends.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.0.as_ptr()
    }

    /// Fills `out` from `offset` on.
    ///
    /// # Panics
    /// If that runs past the end.
    #[inline]
    pub fn read(&self, offset: usize, out: &mut [u8]) {
        self.0.read(offset, out);
    }

    /// A copy of all the bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len()];
        self.read(0, &mut bytes);
        bytes
    }
}
