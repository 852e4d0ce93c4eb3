//! The promised messages whose senders have yet to answer.

use std::collections::hash_map::Entry;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use super::Body;
use crate::tagged::wire::Promise;

#[derive(Debug)]
struct Open {
    answer: Arc<OnceLock<Body>>,
    /// The operations that have wanted it. They may have ended since.
    wanted_by: Vec<usize>,
}

/// By peer, and then by serial.
#[derive(Debug, Default)]
pub struct Promises(FxHashMap<usize, FxHashMap<u64, Open>>);

impl Promises {
    #[cfg(feature = "sim")]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `None` if the peer has made it already.
    pub fn open(&mut self, peer: usize, promise: Promise) -> Option<Body> {
        let Entry::Vacant(place) = self.0.entry(peer).or_default().entry(promise.serial) else {
            return None;
        };
        let open = place.insert(Open { answer: Arc::default(), wanted_by: Vec::new() });
        Some(Body::Promised(promise, Arc::clone(&open.answer)))
    }

    /// Returns whether the peer has yet to be told.
    pub fn want(&mut self, peer: usize, serial: u64, index: usize) -> bool {
        let Some(open) = self.0.get_mut(&peer).and_then(|it| it.get_mut(&serial)) else {
            return false;
        };
        let is_first = open.wanted_by.is_empty();
        if !open.wanted_by.contains(&index) {
            open.wanted_by.push(index);
        }
        is_first
    }

    /// Returns the operations that may be waiting for it. `None` if there is no such promise.
    pub fn answer(&mut self, peer: usize, serial: u64, body: Body) -> Option<Vec<usize>> {
        let Open { answer, wanted_by } = self.0.get_mut(&peer)?.remove(&serial)?;
        answer.get_or_init(|| body);
        Some(wanted_by)
    }

    /// The same for all that a peer has made.
    pub fn answer_all(&mut self, peer: usize, body: &Body) -> Vec<usize> {
        let all = self.0.remove(&peer).into_iter().flat_map(FxHashMap::into_values);
        all.inspect(|open| _ = open.answer.set(body.clone()))
            .flat_map(|open| open.wanted_by)
            .collect()
    }
}
