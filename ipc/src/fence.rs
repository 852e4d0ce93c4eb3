//! Waiting for work that the application has queued.

use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use crate::Stream;
use crate::backend::{Countdown, Life};
use crate::driver::{Context, Driver, Event, Patience};
use crate::error::Result;

/// Long enough for a shared GPU to come round to this process, and pass an event.
const QUIET_WITHIN: Duration = Duration::from_millis(1);

/// Stands behind some of the application's work. Any thread may poll it.
#[derive(Debug, Default)]
pub struct Fence {
    marks: Vec<Mark>,
    outcome: OnceLock<Result<()>>,
}

/// An event behind the work on one stream.
#[derive(Debug)]
struct Mark {
    life: Life,
    event: Event,
    stream: Stream,
    /// Orders the marks of a stream.
    serial: u64,
}

/// One look at many fences. A stream that is busy before one mark is not asked about later ones.
#[derive(Debug, Default)]
pub struct Pass(Vec<(Context, Stream, u64)>);

impl Pass {
    fn has_fired(&mut self, mark: &Mark) -> Result<bool> {
        let (context, stream) = (mark.life.place.context, mark.stream);
        if self.0.iter().any(|busy| (busy.0, busy.1) == (context, stream) && busy.2 < mark.serial) {
            return Ok(false);
        }
        let fired = mark.has_fired()?;
        // That handle means another stream in each thread.
        self.0.extend((!fired && stream != Stream::PER_THREAD).then_some((
            context,
            stream,
            mark.serial,
        )));
        Ok(fired)
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        self.life.release(|driver| driver.destroy_event(self.event));
    }
}

impl Fence {
    /// Whether the work has ended, and how.
    pub fn poll(&self) -> Poll<Result<()>> {
        self.poll_in(&mut Pass::default())
    }

    /// What the last poll has said, on any thread.
    pub fn peek(&self) -> Poll<Result<()>> {
        self.outcome.get().cloned().map_or(Poll::Pending, Poll::Ready)
    }

    /// Polls it as one of many.
    pub fn poll_in(&self, pass: &mut Pass) -> Poll<Result<()>> {
        if let known @ Poll::Ready(_) = self.peek() {
            return known;
        }
        let mut fired = self.marks.iter().map(|mark| pass.has_fired(mark));
        match fired.find(|fired| *fired != Ok(true)) {
            Some(Ok(_)) => Poll::Pending,
            failure => {
                let outcome = || failure.map_or(Ok(()), |failure| failure.map(drop));
                Poll::Ready(self.outcome.get_or_init(outcome).clone())
            }
        }
    }

    pub(crate) fn is_needed(&self) -> bool {
        !self.marks.is_empty()
    }

    /// Has it stand behind a stream's work too. `driver` has entered `life`.
    pub(crate) fn add(&mut self, life: &Life, driver: &dyn Driver, stream: Stream) -> Result<()> {
        // If the query fails, recording either works or gives the cause.
        if driver.is_idle(stream) != Ok(true) {
            self.marks.push(Mark::record(life, driver, stream)?);
        }
        Ok(())
    }

    /// The same for the default stream, without touching it, which would spoil the capture of a
    /// blocking stream. Unlike touching it, this does not cover the work on blocking streams.
    pub(crate) fn follow_default(&mut self, life: &Life, driver: &dyn Driver) -> Result<()> {
        let follower = driver.create_blocking_stream()?;
        let mark = Mark::record(life, driver, follower);
        let _ = driver.destroy_stream(follower);
        let mut mark = mark?;
        mark.stream = Stream::DEFAULT;
        self.marks.push(mark);
        Ok(())
    }
}

impl Mark {
    fn record(life: &Life, driver: &dyn Driver, stream: Stream) -> Result<Mark> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let mut mark =
            Mark { life: life.clone(), event: driver.create_event()?, stream, serial: 0 };
        driver.record(mark.event, stream)?;
        // Relaxed: only the count matters.
        mark.serial = SERIALS.fetch_add(1, Relaxed);
        Ok(mark)
    }

    fn has_fired(&self) -> Result<bool> {
        self.life.enter()?.has_fired(self.event)
    }
}

/// Names the stream that is still busy.
impl fmt::Display for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let busy = self.marks.iter().find(|mark| mark.has_fired() == Ok(false));
        match busy.or(self.marks.last()) {
            Some(mark) => write!(f, "{} of GPU {}", mark.stream, mark.life.place.ordinal),
            None => f.write_str("no stream"),
        }
    }
}

impl Life {
    /// A fence behind the default stream, if that has work that lasts. No call that spares graph
    /// captures can see the other streams.
    pub(crate) fn lasting_work(&self) -> Option<Fence> {
        let mut fence = Fence::default();
        fence.follow_default(self, &*self.enter().ok()?).ok()?;
        let time = QUIET_WITHIN.min(self.driver.patience().time);
        let mut countdown = Countdown::start(Patience { polls: 1, time });
        while fence.poll().is_pending() {
            if countdown.has_run_out() {
                return Some(fence);
            }
        }
        None
    }
}
