//! The two ways to wait: in slices, between which Python handles signals, and by being woken.

use std::cell::Cell;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use nearwire::{ErrorKind, Match, Message, RawBuffer, Request, SharedEndpoint, Status};
use pyo3::prelude::*;

use crate::arguments::Timeout;
use crate::guarded::lock;

/// Bounds how late a wait notices Ctrl-C or `close`. Each slice starts by spinning.
pub const SLICE: Duration = Duration::from_millis(100);

/// What one step of a wait does if its answer is not there.
#[derive(Clone, Copy)]
pub enum WaitMode<'a> {
    Block(Duration),
    Wake(&'a Waker),
}

impl WaitMode<'_> {
    pub const NOW: Self = Self::Block(Duration::ZERO);

    /// Whether the request has ended.
    #[inline]
    pub fn request(self, endpoint: &SharedEndpoint, request: &mut Request<RawBuffer>) -> bool {
        request.result().is_some()
            || match self {
                Self::Block(limit) => endpoint.wait_for(request, limit).is_some(),
                Self::Wake(waker) => {
                    endpoint.poll_wait(request, &mut Context::from_waker(waker)).is_ready()
                }
            }
    }

    /// Whether all have ended, which may take as long as one may.
    pub fn requests<'r>(
        self,
        endpoint: &SharedEndpoint,
        mut requests: impl Iterator<Item = &'r mut Request<RawBuffer>>,
    ) -> bool {
        let started = Instant::now();
        requests.all(|request| match self {
            Self::Block(limit) if request.result().is_none() => {
                Self::Block(limit.saturating_sub(started.elapsed())).request(endpoint, request)
            }
            other => other.request(endpoint, request),
        })
    }
}

/// A future of the core. The mutex only makes it `Sync`, as a class must be.
pub struct Pending<T>(Mutex<Box<dyn Future<Output = nearwire::Result<T>> + Send + Unpin>>);

impl<T> Pending<T> {
    pub fn new(future: impl Future<Output = nearwire::Result<T>> + Send + Unpin + 'static) -> Self {
        Self(Mutex::new(Box::new(future)))
    }

    /// It must not be polled after an answer or an error.
    pub fn poll(&mut self, waker: &Waker) -> nearwire::Result<Option<T>> {
        let future = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        match Pin::new(future).poll(&mut Context::from_waker(waker)) {
            Poll::Ready(result) => result.map(Some),
            Poll::Pending => Ok(None),
        }
    }

    /// The same, with a sleep of this long at most if there is no answer yet.
    pub fn wait(&mut self, limit: Duration) -> nearwire::Result<Option<T>> {
        struct Unpark(Thread);
        impl Wake for Unpark {
            fn wake(self: Arc<Self>) {
                self.0.unpark();
            }
        }
        let answer = self.poll(&Arc::new(Unpark(thread::current())).into())?;
        if answer.is_none() {
            thread::park_timeout(limit);
        }
        Ok(answer)
    }
}

/// A wait for a message, which it claims only if it `takes` it. Dropping it claims none.
pub struct Probe {
    wanted: Match,
    pending: Option<Pending<Message>>,
}

impl Probe {
    pub fn new(wanted: Match, takes: fn(&Status) -> bool) -> Self {
        Self { wanted: wanted.only_if(takes), pending: None }
    }

    /// Takes its place in line, which a step that blocks would hold only while it lasts.
    pub fn post(&mut self, endpoint: &SharedEndpoint) -> &mut Pending<Message> {
        self.pending.get_or_insert_with(|| Pending::new(endpoint.probe_async(self.wanted)))
    }

    pub fn step(
        &mut self,
        endpoint: &SharedEndpoint,
        mode: WaitMode<'_>,
    ) -> nearwire::Result<Option<Message>> {
        let found = match (mode, &mut self.pending) {
            (WaitMode::Block(limit), None) => in_time(endpoint.probe(self.wanted.timeout(limit))),
            (WaitMode::Block(limit), Some(pending)) => {
                endpoint.progress().and_then(|()| pending.wait(limit))
            }
            (WaitMode::Wake(waker), _) => self.post(endpoint).poll(waker),
        };
        self.pending.take_if(|_| !matches!(found, Ok(None)));
        found
    }
}

/// `None` for a slice that has run out.
pub fn in_time<T>(result: nearwire::Result<T>) -> nearwire::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::TimedOut => Ok(None),
        other => other.map(Some),
    }
}

/// Work that needs the GIL, and that a blocking wait for something else may depend on.
pub trait Errand: Send + Sync {
    /// Takes a step without waiting. It fails only for an interrupt.
    fn run(&self, py: Python<'_>) -> PyResult<()>;
    fn is_done(&self) -> bool;
}

/// Locked only with the GIL, and no Python code runs under it.
static ERRANDS: Mutex<Vec<Weak<dyn Errand>>> = Mutex::new(Vec::new());
const SHORTEST_SLICE: Duration = Duration::from_micros(200);

pub fn add_errand(errand: Weak<dyn Errand>) {
    let mut errands = lock(&ERRANDS);
    if errands.len() == errands.capacity() {
        errands.retain(|it| it.strong_count() > 0);
    }
    errands.push(errand);
}

/// Says whether there were any.
#[pyfunction]
#[pyo3(name = "_run_errands")]
pub fn run_errands(py: Python<'_>) -> PyResult<bool> {
    thread_local!(static IS_RUNNING: Cell<bool> = const { Cell::new(false) });
    let mut errands = Vec::new();
    lock(&ERRANDS).retain(|errand| {
        let Some(errand) = errand.upgrade() else { return false };
        let is_pending = !errand.is_done();
        errands.push(errand);
        is_pending
    });
    // An errand may wait too.
    if errands.is_empty() || IS_RUNNING.replace(true) {
        return Ok(false);
    }
    let ran = errands.iter().try_for_each(|errand| errand.run(py));
    IS_RUNNING.set(false);
    ran.map(|()| true)
}

/// Takes steps until one has an answer, the time is up (`None`), or a signal's handler raises.
pub fn in_slices<T>(
    py: Python<'_>,
    timeout: Option<Timeout>,
    mut step: impl FnMut(Duration) -> PyResult<Option<T>>,
) -> PyResult<Option<T>> {
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout.0));
    let left = || deadline.map_or(SLICE, |at| at.saturating_duration_since(Instant::now()));
    let mut slice = SHORTEST_SLICE;
    loop {
        slice = if run_errands(py)? { (slice + slice / 8).min(SLICE) } else { SLICE };
        if let Some(answer) = step(left().min(slice))? {
            return Ok(Some(answer));
        }
        py.check_signals()?;
        if left().is_zero() {
            return Ok(None);
        }
    }
}
