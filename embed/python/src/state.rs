//! What an endpoint and its requests share: the core, and whatever has outlived its call.
//!
//! The mutexes are taken only with the GIL, and no Python code runs under them, so a fork never
//! finds one held.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;
use std::time::Duration;

use nearwire::{Message, SharedEndpoint};
use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;

use crate::arguments::Timeout;
use crate::failure::Failure;
use crate::guarded::{Guarded, lock};
use crate::loop_waker::{LoopWaker, WakeQueue};
use crate::operation::Operation;
use crate::ranks::Ranks;
use crate::status::Status;
use crate::stream_work::{SEND_TIMED_OUT, StreamWork};
use crate::wait::{WaitMode, in_slices};

/// Bounds how long a close that lingers holds up another that does not.
const LINGER_SLICE: Duration = Duration::from_millis(10);

static STATES: Mutex<Vec<Weak<EndpointState>>> = Mutex::new(Vec::new());

pub struct EndpointState {
    core: Guarded,
    /// Pending operations that nobody waits for, with their buffers.
    orphans: Mutex<VecDeque<Operation>>,
    /// Relaxed, since the GIL orders it.
    has_orphans: AtomicBool,
    /// How many of those were sends that failed, and why the first did.
    undelivered: Mutex<Option<(usize, Failure)>>,
    /// Whether closing has said that sends were lost. Requests dropped later add nothing to that.
    has_reported: AtomicBool,
    /// The last few array messages whose receives were cancelled.
    cancelled: Mutex<VecDeque<Message>>,
    /// The event loops to tell of a close.
    wake_queues: Mutex<Vec<Weak<WakeQueue>>>,
}

impl EndpointState {
    pub fn new(endpoint: SharedEndpoint) -> Arc<Self> {
        let state = Arc::new(Self {
            core: Guarded::new(endpoint),
            orphans: Mutex::default(),
            has_orphans: AtomicBool::new(false),
            undelivered: Mutex::default(),
            has_reported: AtomicBool::new(false),
            cancelled: Mutex::default(),
            wake_queues: Mutex::default(),
        });
        enrol(&STATES, &state);
        state
    }

    #[inline]
    pub fn core(&self) -> &Guarded {
        &self.core
    }

    pub fn call<T: Send>(
        &self,
        py: Python<'_>,
        action: impl Send + FnOnce(&SharedEndpoint) -> nearwire::Result<T>,
    ) -> PyResult<T> {
        self.reap(py);
        Ok(self.core.call(py, action)?.map_err(Failure::Core)?)
    }

    /// Repeats a call of the core that is given a slice of time.
    pub fn wait<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Timeout>,
        mut slice: impl Send + FnMut(&SharedEndpoint, Duration) -> nearwire::Result<Option<T>>,
    ) -> PyResult<Option<T>> {
        in_slices(py, timeout, |limit| self.call(py, |endpoint| slice(endpoint, limit)))
    }

    /// Waits for an operation. A signal's exception cancels it, and so does `timeout`.
    #[inline]
    pub fn run(
        &self,
        py: Python<'_>,
        ranks: &Ranks,
        mut operation: Operation,
        work: &StreamWork,
        timeout: Option<Timeout>,
    ) -> PyResult<Status> {
        let mut ended = Ok(Some(()));
        if !operation.has_ended() {
            ended = operation.wait(py, &self.core, timeout);
        }
        // A handler that raised as the call returns would take the message, or its fate, with it.
        if ended.is_ok() {
            ended = py.check_signals().and(ended);
        }
        match ended {
            Ok(Some(())) => Ok(ranks.tell(operation.conclude(py, &self.core))?),
            other => {
                self.give_up(py, ranks, operation, other.map(|_| work.timed_out(SEND_TIMED_OUT)))
            }
        }
    }

    /// `why` is the timeout to report if the cancel is in time, or what a signal's handler raised.
    #[cold]
    fn give_up(
        &self,
        py: Python<'_>,
        ranks: &Ranks,
        mut operation: Operation,
        why: PyResult<PyErr>,
    ) -> PyResult<Status> {
        operation.cancel(py, &self.core);
        // Only a copy that the peer has begun holds this up, and another signal leaves that behind.
        if let Err(error) = operation.wait(py, &self.core, None) {
            self.adopt(py, operation);
            return Err(why.err().unwrap_or(error));
        }
        let timed_out = why.inspect_err(|raised| {
            if operation.is_send() {
                let delivered = operation.conclude(py, &self.core).is_ok();
                // An exception that takes no attributes is still raised.
                let _ = raised.value(py).setattr("delivered", delivered);
            }
            operation.take_back(py, &self.core);
        })?;
        let result = ranks.tell(operation.conclude(py, &self.core));
        result.map_err(|failure| if failure.is_cancelled() { timed_out } else { failure.into() })
    }

    /// Keeps an operation's buffers until it has ended.
    pub fn adopt(&self, py: Python<'_>, mut operation: Operation) {
        if operation.has_ended() || operation.wind_up(py, &self.core, WaitMode::NOW) {
            return self.let_go(py, &operation);
        }
        lock(&self.orphans).push_back(operation);
        self.has_orphans.store(true, Relaxed);
    }

    /// Notes the failure of a send that has ended with nobody to tell.
    fn let_go(&self, py: Python<'_>, orphan: &Operation) {
        if orphan.is_send()
            && self.core.check_process().is_ok()
            && let Err(why) = orphan.conclude(py, &self.core)
            && !why.is_cancelled()
        {
            lock(&self.undelivered).get_or_insert((0, why)).0 += 1;
        }
    }

    /// Lets go of the orphans that have ended, up to the first that has not. That goes to the back.
    #[inline]
    pub fn reap(&self, py: Python<'_>) {
        if self.has_orphans.load(Relaxed) {
            self.reap_some(py);
        }
    }

    #[cold]
    fn reap_some(&self, py: Python<'_>) {
        let next = || lock(&self.orphans).pop_front();
        while let Some(mut orphan) = next() {
            if !orphan.wind_up(py, &self.core, WaitMode::NOW) {
                lock(&self.orphans).push_back(orphan);
                return self.has_orphans.store(true, Relaxed);
            }
            self.let_go(py, &orphan);
        }
        self.has_orphans.store(false, Relaxed);
    }

    pub fn note_cancel(&self, message: Message) {
        let mut cancelled = lock(&self.cancelled);
        cancelled.retain(|other| *other != message);
        cancelled.truncate(63);
        cancelled.push_front(message);
    }

    pub fn is_retry(&self, message: Message) -> bool {
        lock(&self.cancelled).contains(&message)
    }

    /// A waker for a task, which also hears of a close.
    pub fn waker(&self, event_loop: &LoopWaker, key: u64) -> Waker {
        enrol(&self.wake_queues, event_loop.queue());
        event_loop.waker(key)
    }

    /// Waits for pending sends, until a signal's handler raises.
    fn linger(&self, py: Python<'_>) -> PyResult<()> {
        if !self.core.recall(py) {
            return Ok(());
        }
        let slice = |_| {
            let is_over = self.core.call(py, |it| it.linger_for(LINGER_SLICE));
            Ok((!matches!(is_over, Ok(Ok(false)))).then_some(()))
        };
        in_slices(py, None, slice).map(drop)
    }

    /// Lingers and closes, and fails if a send was not delivered.
    pub fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.linger(py).inspect_err(|_| self.abort_and_warn(py))?;
        self.abort(py).map_or(Ok(()), |lost| Err(lost.into()))
    }

    pub fn abort_and_warn(&self, py: Python<'_>) {
        if let Some(Failure::Undelivered(text, _)) = self.abort(py) {
            warn(py, &text);
        }
    }

    /// Closes at once, and says what was not delivered.
    pub fn abort(&self, py: Python<'_>) -> Option<Failure> {
        let pending = self.core.close(py);
        if self.core.check_process().is_ok() {
            let queues = std::mem::take(&mut *lock(&self.wake_queues));
            queues.iter().filter_map(Weak::upgrade).for_each(|queue| queue.wake_all());
        }
        self.reap_some(py);
        crate::kept::sweep_strays();
        let dropped = lock(&self.undelivered).take().filter(|_| self.core.check_process().is_ok());
        let (text, first) = match (dropped, pending) {
            (Some((count, first)), _) => {
                let cause = match &first {
                    Failure::Core(error) => error.to_string(),
                    other => PyErr::from(other.clone()).value(py).to_string(),
                };
                let sends = match count {
                    1 => "the send of a dropped request was".into(),
                    _ => format!("the sends of {count} dropped requests were"),
                };
                (format!("{sends} not delivered: {cause}"), first)
            }
            (None, Err(error)) => (error.to_string(), error.into()),
            (None, Ok(())) => return None,
        };
        (!self.has_reported.swap(true, Relaxed)).then(|| Failure::Undelivered(text, first.into()))
    }
}

pub fn warn(py: Python<'_>, text: &str) {
    let warning = (format!("nearwire: {text}"), py.get_type::<PyRuntimeWarning>());
    if let Err(error) = py.import("warnings").and_then(|it| it.call_method1("warn", warning)) {
        error.write_unraisable(py, None);
    }
}

impl Drop for EndpointState {
    fn drop(&mut self) {
        Python::attach(|py| {
            // The last reference may go while an exception is on its way up.
            let raised = PyErr::take(py);
            self.linger(py).unwrap_or_else(|raised| raised.write_unraisable(py, None));
            self.abort_and_warn(py);
            raised.into_iter().for_each(|raised| raised.restore(py));
        });
    }
}

fn enrol<T>(list: &Mutex<Vec<Weak<T>>>, member: &Arc<T>) {
    let mut list = lock(list);
    list.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(member));
    list.push(Arc::downgrade(member));
}

/// Closes every endpoint, while the buffers and the GPU's driver are still there.
#[pyfunction]
#[pyo3(name = "_close_all")]
pub fn close_all(py: Python<'_>) -> PyResult<()> {
    crate::failure::note_exit();
    let states = std::mem::take(&mut *lock(&STATES));
    let states: Vec<_> = states.iter().filter_map(Weak::upgrade).collect();
    // All stop receiving first, so that none waits for another of this process.
    states.iter().for_each(|state| _ = state.core.call(py, |it| it.linger_for(Duration::ZERO)));
    let lingered = states.iter().try_for_each(|state| state.linger(py));
    states.iter().for_each(|state| state.abort_and_warn(py));
    lingered
}
