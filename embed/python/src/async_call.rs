//! What a task can await beside requests and arrays.

use std::sync::Arc;
use std::task::Waker;

use nearwire::{PeerEvent, SharedEndpoint};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::arguments::Wanted;
use crate::failure::Failure;
use crate::loop_waker::LoopWaker;
use crate::news::Event;
use crate::ranks::Ranks;
use crate::state::EndpointState;
use crate::status::Status;
use crate::wait::{Pending, Probe, WaitMode};

pub enum Call {
    Probe(Probe, Ranks),
    Connect(Pending<usize>),
    Barrier(Pending<()>),
    PeerEvent(Pending<PeerEvent>),
}

#[derive(IntoPyObject)]
enum Answer {
    Found(Status),
    Peer(usize),
    News(Event),
    /// The barrier's, which its coroutine drops.
    Passed(bool),
}

impl Call {
    pub fn probe(wanted: Wanted) -> Self {
        Self::Probe(Probe::new(wanted.within(None), |_| false), wanted.ranks)
    }

    fn poll(
        &mut self,
        endpoint: &SharedEndpoint,
        waker: &Waker,
    ) -> Result<Option<Answer>, Failure> {
        Ok(match self {
            // It declines every message.
            Self::Probe(probe, ranks) => match probe.step(endpoint, WaitMode::Wake(waker)) {
                Ok(_) => None,
                Err(why) => {
                    let found = why.status().map(Status::received).ok_or(Failure::Core(why));
                    Some(Answer::Found(ranks.tell(found)?))
                }
            },
            Self::Connect(pending) => pending.poll(waker)?.map(Answer::Peer),
            Self::PeerEvent(pending) => pending.poll(waker)?.map(|it| Answer::News(Event(it))),
            Self::Barrier(pending) => pending.poll(waker)?.map(|()| Answer::Passed(true)),
        })
    }
}

#[pyclass(name = "_AsyncCall", module = "nearwire._native")]
pub struct AsyncCall {
    state: Arc<EndpointState>,
    /// `None` once it has ended.
    call: Option<Call>,
}

impl AsyncCall {
    pub fn new(state: &Arc<EndpointState>, call: Call) -> Self {
        Self { state: Arc::clone(state), call: Some(call) }
    }
}

#[pymethods]
impl AsyncCall {
    fn _poll(
        &mut self,
        py: Python<'_>,
        waker: &LoopWaker,
        key: u64,
    ) -> PyResult<Option<Py<PyAny>>> {
        let mut call = self.call.take().ok_or(Failure::Cancelled)?;
        let waker = self.state.waker(waker, key);
        let answer = self.state.core().call(py, |endpoint| call.poll(endpoint, &waker))??;
        self.call = answer.is_none().then_some(call);
        answer.map(|answer| answer.into_py_any(py)).transpose()
    }

    fn cancel(&mut self) {
        self.call = None;
    }
}
