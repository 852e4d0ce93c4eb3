//! The application's GPU work that a call's buffers wait for.
//!
//! The core waits for it too. This is for what the core cannot do: refusing a whole array message
//! before any of it has started, packing by CPU, and naming the stream while a request goes on.

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use nearwire::SharedEndpoint;
use nearwire_ipc::{After, Fence, Readiness};
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;

use crate::arguments::Timeout;
use crate::failure::Failure;
use crate::guarded::Guarded;
use crate::view::View;
use crate::wait::in_slices;

/// A fence for each stream that was busy at the call.
#[derive(Default)]
pub struct StreamWork(Vec<Arc<Fence>>);

impl StreamWork {
    /// Refuses a stream that is being captured. Host memory whose stream is idle becomes plain.
    #[inline]
    pub fn on(py: Python<'_>, core: &Guarded, views: &mut [View]) -> Result<Self, Failure> {
        if views.iter().all(|view| view.stream().is_none()) {
            return Ok(Self::default());
        }
        core.check_process()?;
        py.detach(|| Self::find(core, views)).map_err(Failure::Gpu)
    }

    fn find(core: &Guarded, views: &mut [View]) -> Result<Self, nearwire_ipc::Error> {
        let (mut readiness, mut seen) = (Readiness::new(Arc::clone(core.gpus())), Vec::new());
        for view in views {
            let Some(stream) = view.stream() else { continue };
            let (lowest, span) = view.span();
            let buffer = core.gpus().classify(lowest as u64, span as u64)?;
            let key = (stream, buffer.place(), buffer.kind());
            let at = seen.iter().position(|(other, _)| *other == key).unwrap_or(seen.len());
            if at == seen.len() {
                seen.push((key, readiness.check(&buffer, After::Stream(stream))?));
            }
            if seen[at].1.is_none() {
                view.settle();
            }
        }
        Ok(Self(seen.into_iter().filter_map(|(_, fence)| fence).collect()))
    }

    /// Lets a blocking send of host memory that [`is_short`] go eagerly, as it would with no stream,
    /// by waiting here. Returns what is left of the timeout.
    pub fn outwait(
        &self,
        py: Python<'_>,
        core: &Guarded,
        views: &mut [View],
        timeout: Option<Timeout>,
    ) -> PyResult<Option<Timeout>> {
        let started = Instant::now();
        if self.0.is_empty() || !is_short(views) {
            return Ok(timeout);
        }
        let slice = |limit| Ok(core.call(py, |endpoint| self.wait(endpoint, started, limit))??);
        in_slices(py, timeout, slice)?.ok_or_else(|| self.timed_out(SEND_TIMED_OUT))?;
        views.iter_mut().for_each(View::settle);
        Ok(timeout.map(|timeout| Timeout(timeout.0.saturating_sub(started.elapsed()))))
    }

    fn wait(
        &self,
        endpoint: &SharedEndpoint,
        started: Instant,
        limit: Duration,
    ) -> Result<Option<()>, Failure> {
        let end = Instant::now() + limit;
        for fence in &self.0 {
            while fence.poll().map_err(Failure::Gpu)? == Poll::Pending {
                if Instant::now() >= end {
                    return Ok(None);
                }
                // The work may itself be waiting for a message.
                endpoint.progress()?;
                match started.elapsed() / 16 {
                    pause if pause < SHORTEST_SLEEP => std::thread::yield_now(),
                    pause => std::thread::sleep(pause.min(LONGEST_SLEEP)),
                }
            }
        }
        Ok(Some(()))
    }

    /// A timeout that names the stream which is still busy, if one is.
    pub fn timed_out(&self, text: &str) -> PyErr {
        PyTimeoutError::new_err(match self.0.iter().find(|fence| fence.poll().is_pending()) {
            Some(fence) => format!("{text} while {fence} was busy"),
            None => text.into(),
        })
    }
}

pub const SEND_TIMED_OUT: &str = "the send was withdrawn: its timeout ran out";
const SHORTEST_SLEEP: Duration = Duration::from_micros(50);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// Whether they are host memory, and within the default eager limit together.
pub fn is_short(views: &[View]) -> bool {
    views.iter().all(View::is_on_host) && views.iter().map(View::len).sum::<usize>() <= 64 << 10
}
