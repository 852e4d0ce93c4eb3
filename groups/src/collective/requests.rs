//! Collectives that go on while their caller is elsewhere, on a thread of the group's own.
#![allow(unsafe_code, reason = "keeps a call beside the buffers that it borrows")]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use nearwire::extension::{error, spawn, within};
use nearwire::{ErrorKind, Result};

use super::{Collective, Venue};
use crate::{Member, Patience, lock};

type Job = Box<dyn FnOnce() + Send>;

#[derive(Debug, Default)]
pub(super) struct Requests {
    pending: AtomicUsize,
    /// The thread ends when this is dropped.
    worker: Mutex<Option<Sender<Job>>>,
}

impl Requests {
    #[inline(always)]
    pub fn are_pending(&self) -> bool {
        // Acquire: pairs with the Release of the thread, so the next call comes after its last.
        self.pending.load(Acquire) != 0
    }

    /// Those that are queued still run, to find that the group has closed.
    pub fn close(&self) {
        if let Ok(mut worker) = self.worker.try_lock() {
            *worker = None;
        }
    }

    fn queue(&self, job: Job) -> Result<()> {
        let mut worker = lock(&self.worker);
        if worker.is_none() {
            let (sender, jobs) = channel::<Job>();
            // A caller's waker or destructor may panic, once its request has ended.
            let run = |job| _ = catch_unwind(AssertUnwindSafe(job));
            spawn("nearwire-group", move || jobs.into_iter().for_each(run))?;
            *worker = Some(sender);
        }
        // Relaxed: the caller's later calls see it anyway.
        self.pending.fetch_add(1, Relaxed);
        worker.iter().zip([job]).for_each(|(worker, job)| _ = worker.send(job));
        Ok(())
    }
}

/// Buffers in a place of their own, so that a call can borrow them while they move.
struct Held<B>(NonNull<B>);

// SAFETY: it owns them.
unsafe impl<B: Send> Send for Held<B> {}

impl<B> Held<B> {
    fn take(self) -> B {
        // SAFETY: it came from a box, and is not dropped again.
        *unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl<B> Drop for Held<B> {
    fn drop(&mut self) {
        // SAFETY: it came from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

#[derive(Debug)]
struct Ending<B> {
    result: Option<Result<()>>,
    buffers: Option<B>,
    waker: Option<Waker>,
}

/// A collective that has been [started](crate::Group::start). It goes on if this is dropped.
///
/// As a future it runs on any executor, and gives the result and the buffers.
#[derive(Debug)]
#[must_use = "a collective's failure is told only through this"]
pub struct CollectiveRequest<B> {
    shared: Arc<(Mutex<Ending<B>>, Condvar)>,
    venue: Arc<Venue>,
}

impl<B: Send + 'static> CollectiveRequest<B> {
    pub(crate) fn start(
        venue: &Arc<Venue>,
        buffers: B,
        timeout: Option<Duration>,
        make: impl for<'a> FnOnce(&'a mut B) -> Collective<'a>,
    ) -> Result<Self> {
        venue.check().map_err(|why| within(why, "the group is broken, so form a new one"))?;
        let mut held = Held(NonNull::from(Box::leak(Box::new(buffers))));
        // SAFETY: the call is dropped before they are taken, and `make` cannot keep the borrow.
        let call: Collective<'static> = make(unsafe { held.0.as_mut() });
        let (located, deadline) = (venue.locate(&call), crate::patience::deadline(timeout));
        let ending = Ending { result: None, buffers: None, waker: None };
        let this = Self {
            shared: Arc::new((Mutex::new(ending), Condvar::new())),
            venue: Arc::clone(venue),
        };
        let (shared, own) = (Arc::clone(&this.shared), Arc::clone(venue));
        let job = move || {
            let mut member = Member::alone(Patience::until_deadline(deadline));
            let result = own.check().and_then(|()| own.run_located(&mut member, &call, located));
            let result = result.map_err(|why| within(why, format_args!("{} failed", call.pattern)));
            drop(call);
            // Release: pairs with the Acquire in `are_pending`.
            own.requests.pending.fetch_sub(1, Release);
            let mut ending = lock(&shared.0);
            (ending.result, ending.buffers) = (Some(result), Some(held.take()));
            let waker = ending.waker.take();
            drop(ending);
            shared.1.notify_all();
            waker.into_iter().for_each(Waker::wake);
        };
        venue.requests.queue(Box::new(job)).map(|()| this).map_err(|why| venue.give_up(why))
    }
}

impl<B> CollectiveRequest<B> {
    /// Its result, if it has ended.
    pub fn test(&self) -> Option<Result<()>> {
        match self.venue.board.is_inherited() {
            true => Some(self.venue.check()),
            false => lock(&self.shared.0).result.clone(),
        }
    }

    /// Waits for it, and moves the endpoint's work on meanwhile. A timeout of
    /// [`within`](crate::Groups::within) ends only this wait.
    pub fn wait<'a>(&self, endpoint: impl Into<Member<'a>>) -> Result<()> {
        let mut member = endpoint.into();
        let mut nap = Duration::ZERO;
        loop {
            if let Some(result) = self.test() {
                return result;
            }
            // Before the timeout, so that a loop of waits for no time moves the work on too.
            let has_more = member.progress();
            let left = member
                .patience
                .slice()
                .map_err(|why| within(why, "the collective is still pending"))?;
            nap = match has_more {
                true => Duration::ZERO,
                false if member.has_work() => {
                    (2 * nap).clamp(Duration::from_micros(50), Duration::from_millis(4))
                }
                false => left,
            };
            let is_pending = |it: &mut Ending<B>| it.result.is_none();
            let waited =
                self.shared.1.wait_timeout_while(lock(&self.shared.0), nap.min(left), is_pending);
            drop(waited.unwrap_or_else(PoisonError::into_inner));
        }
    }

    /// Ends it soon, unless it has ended. That breaks the group.
    pub fn cancel(&self) {
        if self.test().is_none() {
            self.venue.give_up(error(ErrorKind::Cancelled, "a collective was cancelled", None));
        }
    }

    /// Its buffers, once, if it has ended.
    pub fn take_buffers(&self) -> Option<B> {
        self.test().and_then(|_| lock(&self.shared.0).buffers.take())
    }

    /// Its result, or else has a waker woken when there is one.
    #[doc(hidden)]
    pub fn poll_result(&self, waker: &Waker) -> Poll<Result<()>> {
        if self.test().is_none() {
            lock(&self.shared.0).waker = Some(waker.clone());
        }
        self.test().map_or(Poll::Pending, Poll::Ready)
    }
}

impl<B> Future for CollectiveRequest<B> {
    /// The buffers are there unless they have been taken.
    type Output = (Result<()>, Option<B>);

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_result(context.waker()).map(|result| (result, self.take_buffers()))
    }
}
