//! Sending: each fragment is one record, whose label is Open MPI's tag.

use std::collections::VecDeque;

use nearwire::Result;
use nearwire::link::Link;
use rustc_hash::FxHashMap;

use crate::fragment::Fragment;

/// By peer: the fragments that have found no room, in order. No queue is empty.
#[derive(Default)]
pub struct Outbox(FxHashMap<usize, VecDeque<Fragment>>);

impl Outbox {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline(always)]
    pub fn has_backlog(&self, peer: usize) -> bool {
        !self.is_empty() && self.0.contains_key(&peer)
    }

    /// Gives the fragment back if it has gone, and else queues it.
    #[inline]
    pub fn send(&mut self, link: &mut Link, peer: usize, fragment: Fragment) -> Option<Fragment> {
        if !self.has_backlog(peer)
            && link.send_parts(peer, fragment.label(), fragment.pieces()).unwrap_or(false)
        {
            return Some(fragment);
        }
        self.0.entry(peer).or_default().push_back(fragment);
        None
    }

    /// Sends those for which there is room now, and gives back each that has gone or failed.
    pub fn retry(&mut self, link: &mut Link, mut ended: impl FnMut(usize, Fragment, Result<()>)) {
        self.0.retain(|&peer, backlog| {
            while let Some(fragment) = backlog.pop_front() {
                let sent = link.send_parts(peer, fragment.label(), fragment.pieces());
                if let Ok(false) = sent {
                    backlog.push_front(fragment);
                    return true;
                }
                ended(peer, fragment, sent.map(drop));
            }
            false
        });
    }
}
