//! The keys in announcements.
//!
//! A GPU handle takes two more cache lines. So a key leaves it out
//! if its buffer lies in the same allocation as that of the last key to that peer which had one.

use std::sync::Arc;

use nearwire_ipc::Handle;
use nearwire_shm::{Mapped, Memory, Record};

use crate::link::env::Lanes;
use crate::link::key::Key;
use crate::link::wire::{self, Checked, Corrupt};

/// By lane: the last handle in our announcements, and the last in the peer's.
#[derive(Default)]
pub struct Announced {
    ours: Lanes<Option<Arc<Handle>>>,
    theirs: Lanes<Option<Arc<Handle>>>,
}

impl Announced {
    pub(super) fn reset(&mut self, lane: usize) {
        self.ours.reset(lane);
        self.theirs.reset(lane);
    }

    /// The handle for a key, unless the last one to its audience serves again. If there is an
    /// audience, that key must be the next announced to it.
    #[inline]
    pub(super) fn handle_for_key(
        &mut self,
        handle: Handle,
        audience: Option<usize>,
    ) -> Option<Arc<Handle>> {
        let Some(lane) = audience else { return Some(Arc::new(handle)) };
        let last = &mut self.ours[lane];
        if last.as_ref().is_some_and(|last| last.opens_same(&handle)) {
            return None;
        }
        Some(Arc::clone(last.insert(Arc::new(handle))))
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
            self.theirs[record.lane].clone_from(&key.handle);
        } else if key.has(Key::AS_BEFORE) {
            let last = self.theirs[record.lane].as_mut().ok_or_else(malformed)?;
            if let Some(whole) = last.widened() {
                *last = Arc::new(whole);
            }
            key.take_handle(last).ok_or_else(malformed)?;
        }
        Ok(key)
    }
}
