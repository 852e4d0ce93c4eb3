//! The arrays of a channel's calls and of dropped collectives, which live until those are over.
//!
//! A caching allocator gives a freed block to the next array at once, whichever stream still has a
//! use for it. The mutexes are taken only with the GIL, and no array is dropped under them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use nearwire_groups::{CollectiveRequest, Enqueued};

use crate::guarded::lock;
use crate::view::View;

enum Call {
    Enqueued(Enqueued),
    Started(Arc<CollectiveRequest<()>>),
}

impl Call {
    fn is_over(&self) -> bool {
        match self {
            Self::Enqueued(call) => call.is_over(),
            Self::Started(call) => call.test().is_some(),
        }
    }
}

type Calls = Mutex<VecDeque<(Call, Vec<View>)>>;

/// The calls that end in no order: those of graphs, and of channels and requests that are gone.
static STRAYS: Calls = Mutex::new(VecDeque::new());

/// The plain calls of one channel, in their order.
#[derive(Default)]
pub struct Kept(Calls);

impl Kept {
    /// Also lets go of calls that are over, except during a capture, which freeing could spoil.
    pub fn keep(&self, call: Enqueued, views: Vec<View>) {
        if call.is_captured() {
            return lock(&STRAYS).push_back((Call::Enqueued(call), views));
        }
        lock(&self.0).push_back((Call::Enqueued(call), views));
        drop_front(&self.0);
        pass_stray();
    }

    /// Lets go of every call that is over.
    pub fn sweep(&self) {
        drop_front(&self.0);
        sweep_strays();
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        lock(&STRAYS).append(&mut lock(&self.0));
        sweep_strays();
    }
}

pub fn keep_started(call: Arc<CollectiveRequest<()>>, views: Vec<View>) {
    lock(&STRAYS).push_back((Call::Started(call), views));
}

/// Lets go of calls up to the first that is not over, and says how many.
fn drop_front(calls: &Calls) -> usize {
    let next = || {
        let mut calls = lock(calls);
        calls.front().is_some_and(|(call, _)| call.is_over()).then(|| calls.pop_front())
    };
    std::iter::from_fn(next).count()
}

/// The same for strays, where that first one goes to the back.
pub fn pass_stray() -> usize {
    let dropped = drop_front(&STRAYS);
    let mut strays = lock(&STRAYS);
    let live = strays.pop_front();
    strays.extend(live);
    dropped + 1
}

pub fn sweep_strays() {
    let mut left = lock(&STRAYS).len();
    while left > 0 {
        left = left.saturating_sub(pass_stray());
    }
}
