//! What a task can await beside requests and arrays.

use std::sync::Arc;
use std::task::Waker;

use nearwire::SharedEndpoint;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::arguments::Wanted;
use crate::bell::Bell;
use crate::failure::Failure;
use crate::hub::Hub;
use crate::status::Status;
use crate::wait::{Pace, Pending, Probe};

enum Work {
    Probe(Probe),
    Connect(Pending<usize>),
    Barrier(Pending<()>),
}

#[derive(IntoPyObject)]
enum Answer {
    Found(Status),
    Peer(usize),
    /// The barrier's, which its coroutine drops.
    Met(bool),
}

impl Work {
    fn poll(
        &mut self,
        endpoint: &SharedEndpoint,
        waker: &Waker,
    ) -> nearwire::Result<Option<Answer>> {
        Ok(match self {
            // It declines every message.
            Self::Probe(probe) => match probe.step(endpoint, Pace::Wake(waker)) {
                Ok(_) => None,
                Err(why) => Some(Answer::Found(Status::received(why.status().ok_or(why)?))),
            },
            Self::Connect(pending) => pending.poll(waker)?.map(Answer::Peer),
            Self::Barrier(pending) => pending.poll(waker)?.map(|()| Answer::Met(true)),
        })
    }
}

#[pyclass(name = "_Errand", module = "nearwire._native")]
pub struct Errand {
    hub: Arc<Hub>,
    /// `None` once it has ended.
    work: Option<Work>,
}

impl Errand {
    fn new(hub: &Arc<Hub>, work: Work) -> Self {
        Self { hub: Arc::clone(hub), work: Some(work) }
    }

    pub fn probe(hub: &Arc<Hub>, wanted: Wanted) -> Self {
        let probe = Probe::new(wanted.within(None), |_| false);
        Self::new(hub, Work::Probe(probe))
    }

    pub fn connect(hub: &Arc<Hub>, pending: Pending<usize>) -> Self {
        Self::new(hub, Work::Connect(pending))
    }

    pub fn barrier(hub: &Arc<Hub>, pending: Pending<()>) -> Self {
        Self::new(hub, Work::Barrier(pending))
    }
}

#[pymethods]
impl Errand {
    fn _poll(&mut self, py: Python<'_>, bell: &Bell, key: u64) -> PyResult<Option<Py<PyAny>>> {
        let mut work = self.work.take().ok_or(Failure::Cancelled)?;
        let waker = bell.waker(&self.hub, key);
        let answer = self.hub.call(py, |endpoint| work.poll(endpoint, &waker))?;
        let answer = answer.map_err(Failure::Core)?;
        self.work = answer.is_none().then_some(work);
        answer.map(|answer| answer.into_py_any(py)).transpose()
    }

    fn cancel(&mut self) {
        self.work = None;
    }
}
