//! The caller's GPU work that operations wait for, and the exposures that open when it has ended.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;
use std::time::Duration;

use nearwire_ipc::{After, Buffer, Fence, Gpus, Pass, Readiness};
use nearwire_shm::Mapped;
use nearwire_shm::claim::Entry;
use rustc_hash::FxHashMap;

use crate::memory::FenceId;
use crate::{Error, ErrorKind, Result};

/// How often the chore thread looks at a new watch, and at an old one.
pub const LOOKS: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(50)];

#[derive(Debug)]
pub struct Fences {
    readiness: Readiness,
    pending: FxHashMap<FenceId, Arc<Fence>>,
    failed: FxHashMap<FenceId, Error>,
    issued: u64,
    pub watches: Arc<Watches>,
}

impl Fences {
    pub fn new(gpus: Arc<Gpus>, watches: Arc<Watches>) -> Self {
        let (pending, failed) = Default::default();
        Self { readiness: Readiness::new(gpus), pending, failed, issued: 0, watches }
    }

    /// A fence behind the caller's work on a buffer, unless that has finished.
    #[inline]
    pub fn raise(&mut self, buffer: &Buffer, after: After) -> Result<Option<FenceId>> {
        let fence = self.readiness.check(buffer, after).map_err(Error::of_driver)?;
        Ok(fence.map(|fence| {
            self.issued += 1;
            self.pending.insert(FenceId(self.issued), fence);
            FenceId(self.issued)
        }))
    }

    #[inline(always)]
    pub fn any_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// The fence again if it is still pending, or its failure.
    #[inline]
    pub fn pending(&self, fence: Option<FenceId>) -> Result<Option<FenceId>> {
        let Some(id) = fence else { return Ok(None) };
        match self.pending.get(&id).map(|fence| fence.peek()) {
            Some(Poll::Pending) => Ok(fence),
            Some(Poll::Ready(outcome)) => outcome.map(|()| None).map_err(Error::of_driver),
            None => self.failed.get(&id).cloned().map_or(Ok(None), Err),
        }
    }

    /// Has a timeout say which stream was busy, if this fence is what it waited for.
    pub fn explain(&self, fence: Option<FenceId>, why: Error) -> Error {
        match fence.and_then(|id| self.pending.get(&id)) {
            Some(fence) if why.kind() == ErrorKind::TimedOut && fence.poll().is_pending() => {
                why.and(format_args!("while {fence} was busy"))
            }
            _ => why,
        }
    }

    /// Forgets the fences that have ended, and returns whether any has.
    pub fn poll(&mut self) -> bool {
        let (before, pass) = (self.pending.len(), &mut Pass::default());
        self.pending.retain(|id, fence| match fence.poll_in(pass) {
            Poll::Pending => true,
            Poll::Ready(outcome) => {
                self.failed.extend(outcome.err().map(|error| (*id, Error::of_driver(error))));
                false
            }
        });
        self.pending.len() != before
    }

    /// Has an exposure's entry made ready when a pending fence ends, by whichever thread sees that.
    pub fn watch(
        &self,
        id: FenceId,
        exposure: usize,
        entry: Entry<Mapped>,
        audience: Option<usize>,
    ) {
        let mut list = self.watches.lock();
        list.exposures
            .insert(exposure, Watch { fence: self.pending[&id].clone(), entry, audience });
        list.is_fresh = true;
    }

    /// Must precede the next use of that exposure's entry.
    pub fn unwatch(&self, exposure: usize) {
        self.watches.lock().exposures.remove(&exposure);
    }
}

impl Drop for Fences {
    /// The chore thread may outlive the inbox that the entries lie in.
    fn drop(&mut self) {
        self.watches.lock().exposures.clear();
    }
}

#[derive(Debug)]
struct Watch {
    fence: Arc<Fence>,
    entry: Entry<Mapped>,
    /// The lane that it is offered to.
    audience: Option<usize>,
}

/// The exposures that wait for a fence. The chore thread opens them too, so that a peer can pull a
/// buffer whose owner has not come back. It rings no doorbell, so such a peer naps.
#[derive(Debug, Default)]
pub struct Watches(Mutex<List>);

#[derive(Debug, Default)]
struct List {
    exposures: FxHashMap<usize, Watch>,
    /// Whether one has been added since the chore thread's last look, and when it saw the latest.
    is_fresh: bool,
    added: Option<Duration>,
}

impl Watches {
    fn lock(&self) -> MutexGuard<'_, List> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Opens those whose fence has ended, and passes `opened` the audience of each.
    pub fn open_due(&self, mut opened: impl FnMut(Option<usize>)) {
        let pass = &mut Pass::default();
        self.lock().exposures.retain(|_, watch| {
            let Poll::Ready(outcome) = watch.fence.poll_in(pass) else { return true };
            watch.entry.set_ready(outcome.is_ok());
            opened(watch.audience);
            false
        });
    }

    /// The chore thread's look. It keeps coming for a while, which saves the next send waking it.
    pub fn tend(&self, now: Duration) -> Option<Duration> {
        self.open_due(drop);
        let mut list = self.lock();
        if std::mem::take(&mut list.is_fresh) {
            list.added = Some(now);
        }
        let age = now.saturating_sub(list.added?);
        (!list.exposures.is_empty() || age < LOOKS[1]).then(|| (age / 64).clamp(LOOKS[0], LOOKS[1]))
    }
}
