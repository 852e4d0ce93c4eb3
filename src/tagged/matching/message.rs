//! A message whose first record has come.

use std::sync::{Arc, OnceLock};

use nearwire_fallback::Verdict;

use crate::link::{Core, Key, lane_of};
use crate::tagged::wire::Promise;
use crate::{Error, ErrorKind, Status};

/// What a kept message costs beside its bytes: its entry, its index and the allocator's share.
const OVERHEAD: u64 = 192;

#[derive(Clone, Debug)]
pub enum Body {
    Eager(Vec<u8>),
    /// Its bytes are still with the sender. If it has parts, the key is that of their manifest.
    Offer(Key, Option<Box<Parts>>),
    /// The sender has yet to offer it. Its answer becomes the body.
    Promised(Promise, Arc<OnceLock<Body>>),
    /// It cannot be delivered, and fails the receive that it matches.
    Undeliverable(Error),
}

/// What is known of a message's parts.
#[derive(Clone, Debug, Default)]
pub struct Parts {
    /// The first part and the keys of the others, once the manifest has come.
    pub manifest: Option<(Vec<u8>, Vec<Key>)>,
}

#[derive(Clone, Debug)]
pub struct Arrived {
    pub status: Status,
    pub space: u32,
    pub arrival: u64,
    pub body: Body,
    /// Whether this endpoint offers it to itself, as it does once a dropped future has had it.
    pub is_returned: bool,
    /// Whether a probe has claimed it.
    pub claimed: bool,
    /// Whether a receive has given up while it was on its way.
    pub is_retry: bool,
    /// The length of the longest part that has been read, as far as it fits, and how it came.
    pub longest_read: (u32, Verdict),
    /// The memory that it counts for while it is kept.
    pub cost: u32,
}

const _: () = assert!(size_of::<Arrived>() <= 128, "each move of a longer one calls memcpy");

impl Arrived {
    #[inline]
    pub fn new(status: Status, space: u32, arrival: u64, body: Body) -> Self {
        let cost = OVERHEAD
            + match &body {
                Body::Eager(bytes) => bytes.len(),
                Body::Offer(_, Some(parts)) => {
                    parts.manifest.as_ref().map_or(0, |it| it.0.len() + size_of_val(&*it.1))
                }
                _ => 0,
            } as u64;
        Self {
            status,
            space,
            arrival,
            body,
            is_returned: false,
            claimed: false,
            is_retry: false,
            longest_read: (0, status.verdict()),
            cost: cost.try_into().unwrap_or(u32::MAX),
        }
    }

    /// The peer whose offer it is.
    #[inline]
    pub fn holder(&self, core: &Core) -> usize {
        if self.is_returned { core.env.rank } else { self.status.peer }
    }

    /// Whether its sender has cancelled it.
    pub fn is_withdrawn(&self, core: &Core) -> bool {
        let answer = if let Body::Promised(_, answer) = &self.body { answer.get() } else { None };
        match (answer.unwrap_or(&self.body), answer.is_some()) {
            (Body::Offer(key, _), _) => !core.peers[lane_of(self.holder(core))].is_offered(key),
            (Body::Undeliverable(why), true) => why.kind() == ErrorKind::Withdrawn,
            _ => false,
        }
    }

    /// Keeps its sender from cancelling it unnoticed. False if that has happened already.
    pub fn accept(&self, core: &Core) -> bool {
        match &self.body {
            Body::Offer(key, _) if !self.claimed => {
                core.peers[lane_of(self.holder(core))].accept(key)
            }
            Body::Promised(..) => !self.is_withdrawn(core),
            _ => true,
        }
    }

    pub fn unaccept(&self, core: &Core) {
        if let (Body::Offer(key, _), false) = (&self.body, self.claimed) {
            core.peers[lane_of(self.holder(core))].unaccept(key);
        }
    }

    /// Gives an accepted message that was promised its sender's answer, if that has come.
    #[inline]
    pub fn take_answer(&mut self, core: &Core) {
        if let Body::Promised(_, answer) = &self.body
            && let Some(answer) = answer.get()
        {
            self.body = match answer {
                Body::Offer(key, _) if !core.peers[lane_of(self.holder(core))].accept(key) => {
                    Body::Undeliverable(crate::link::withdrawn())
                }
                answer => answer.clone(),
            };
        }
    }

    /// Its holder is lost.
    pub(super) fn spoil(&mut self, why: &Error) {
        if matches!(self.body, Body::Offer(..) | Body::Promised(..)) {
            self.body = Body::Undeliverable(why.clone());
        }
    }
}
