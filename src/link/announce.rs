//! The keys in announcements.
//!
//! A GPU handle takes two more cache lines and a look in the export table. So a key leaves it out
//! if its buffer lies in the same allocation as that of the last key to that peer which had one.

use std::sync::Arc;

use nearwire_ipc::{Buffer, Handle};
use nearwire_shm::{Mapped, Memory, Record};

use super::core::Core;
use super::key::Key;
use super::wire::{self, Checked, Corrupt};

/// The last handle that was announced to a peer.
#[derive(Debug)]
pub(super) struct Announced {
    handle: Arc<Handle>,
    /// [`Gpus::withdrawals`](nearwire_ipc::Gpus::withdrawals) before it was made.
    withdrawals: u64,
}

impl Core {
    /// Whether the peer's last handle from us serves for this buffer too.
    #[inline]
    pub(super) fn has_announced(&self, lane: usize, buffer: &Buffer) -> bool {
        self.peer(lane).announced.as_ref().is_some_and(|last| {
            last.handle.covers(buffer) && last.withdrawals == self.device.gpus.withdrawals()
        })
    }

    /// A handle for a key. If there is an audience, that key must be the next announced to it.
    pub(super) fn export_key(
        &mut self,
        buffer: &Buffer,
        audience: Option<usize>,
    ) -> Option<Arc<Handle>> {
        let withdrawals = self.device.gpus.withdrawals();
        let handle = Arc::new(self.export(buffer)?);
        if let Some(lane) = audience {
            self.peer_mut(lane).announced =
                Some(Announced { handle: Arc::clone(&handle), withdrawals });
        }
        Some(handle)
    }

    /// Reads the key of each announcement, in their order.
    #[inline]
    pub fn read_key(&mut self, record: &Record<Mapped>) -> Checked<Key> {
        let key = match record.body.len() {
            Key::HOST_BYTES => Key::from_bytes(wire::body(record, &mut [0; Key::HOST_BYTES])?),
            _ => Key::from_bytes(wire::body(record, &mut [0; Key::MAX_BYTES])?),
        };
        let malformed = || Corrupt("it announced a message with a malformed key");
        let mut key = key.map_err(|_| malformed())?;
        if key.handle.is_some() {
            self.peer_mut(record.lane).last_handle.clone_from(&key.handle);
        } else if key.has(Key::AS_BEFORE) {
            let last = self.peer_mut(record.lane).last_handle.as_mut().ok_or_else(malformed)?;
            if let Some(whole) = last.widened() {
                *last = Arc::new(whole);
            }
            key.take_handle(last).ok_or_else(malformed)?;
        }
        Ok(key)
    }
}
