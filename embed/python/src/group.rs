//! The class `Group`.

use std::sync::Arc;
use std::time::Duration;

use nearwire_groups::{ChannelOptions, ChannelRung, Collective, Groups, Member};
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;

use crate::arguments::{Number, Timeout};
use crate::channel::Channel;
use crate::collectives::{Arguments, CollectiveRequest, Given};
use crate::failure::Failure;
use crate::messenger::Messenger;
use crate::patience::patiently;
use crate::ranks::Ranks;
use crate::state::EndpointState;
use crate::view::{Readiness, Terms, View};

/// How long a rank whose timeout is bad waits to tell the others. Giving up breaks the group.
const GRACE: Timeout = Timeout(Duration::from_secs(5));

/// An ordered set of endpoints, with collectives, and messages that no receive outside it can match.
#[pyclass(frozen, extends = Messenger, module = "nearwire")]
pub struct Group {
    state: Arc<EndpointState>,
    group: nearwire_groups::Group,
}

/// Makes a call that involves every member. Its errors speak in the group's ranks already.
pub fn together<T: Send>(
    py: Python<'_>,
    state: &EndpointState,
    timeout: Option<Timeout>,
    call: impl Send + FnOnce(Member<'_>) -> nearwire::Result<T>,
) -> PyResult<T> {
    state.reap(py);
    let (core, mut signals) = (state.core(), Ok(()));
    let answer = core.lend(py, |endpoint| {
        let answer;
        (answer, signals) = patiently(
            || core.is_recalled(),
            timeout,
            endpoint,
            |it, patience| call(it.with_patience(patience)),
        );
        answer
    });
    // A signal's handler that has closed the endpoint could only mark it so.
    let closed = if core.is_closed() { state.close(py) } else { Ok(()) };
    signals.and(closed)?;
    Ok(answer?.map_err(Failure::Core)?)
}

impl Group {
    pub fn form(
        py: Python<'_>,
        state: &Arc<EndpointState>,
        peers: &[usize],
        timeout: Option<Timeout>,
    ) -> PyResult<Py<Self>> {
        let group = together(py, state, timeout, |member| member.group_of(peers))?;
        let messenger = Messenger::base(state, Ranks::in_group(group.clone()));
        Py::new(py, messenger.add_subclass(Self { state: Arc::clone(state), group }))
    }

    /// The call and its timeout, which is [`GRACE`] if that is bad.
    #[inline]
    fn read(
        &self,
        given: &Arguments<'_, '_>,
        [timeout, ready, stream]: [Given<'_, '_>; 3],
        views: &mut Vec<View>,
    ) -> (PyResult<Collective<'static>>, Option<Timeout>) {
        let mut read = || {
            let readiness = Readiness::of(ready.map_or(Ok(false), |it| it.extract())?, stream)?;
            let terms = Terms { gpus: self.state.core().gpus(), readiness };
            given.read((self.rank(), self.size()), terms, |array, access| {
                views.push(View::of(array, access, terms)?);
                Ok(views[views.len() - 1].raw())
            })
        };
        match timeout.map(|it| it.extract()).transpose() {
            Ok(timeout) => (read(), timeout),
            Err(why) => (Err(why), Some(GRACE)),
        }
    }

    /// What the others must hear in place of a call, since they wait for it.
    #[cold]
    fn refusal(&self, py: Python<'_>, why: &PyErr) -> Collective<'static> {
        if !why.is_instance_of::<PyException>(py) {
            self.group.abort();
        }
        Collective::invalid(&why.to_string())
    }

    pub fn run(
        &self,
        py: Python<'_>,
        given: &Arguments<'_, '_>,
        options: [Given<'_, '_>; 3],
    ) -> PyResult<()> {
        let mut views = Vec::new();
        let (call, timeout) = self.read(given, options, &mut views);
        let run = |call| together(py, &self.state, timeout, |member| self.group.run(member, call));
        match call {
            Ok(call) => run(call),
            Err(why) => match run(self.refusal(py, &why)) {
                Err(signal) if !signal.is_instance_of::<PyException>(py) => Err(signal),
                _ => Err(why),
            },
        }
    }

    pub fn start(
        &self,
        py: Python<'_>,
        given: &Arguments<'_, '_>,
        options: [Given<'_, '_>; 3],
    ) -> PyResult<CollectiveRequest> {
        let mut views = Vec::new();
        let (call, timeout) = self.read(given, options, &mut views);
        let start = |call: Collective<'static>| {
            self.state.call(py, |_| self.group.start((), timeout.map(|it| it.0), |()| call))
        };
        let call = call.inspect_err(|why| drop(start(self.refusal(py, why))))?;
        Ok(CollectiveRequest::new(&self.state, start(call)?, views))
    }
}

#[pymethods]
impl Group {
    /// This member's place in it.
    #[getter]
    fn rank(&self) -> usize {
        self.group.rank()
    }

    /// The number of its members.
    #[getter]
    fn size(&self) -> usize {
        self.group.size()
    }

    /// By rank, the endpoint's peer number for each member.
    #[getter]
    fn members(&self) -> Vec<usize> {
        (0..self.size()).flat_map(|rank| self.group.peer(rank)).collect()
    }

    /// Opens a channel, by default on the current GPU of PyTorch or CuPy. Every member must call it.
    #[pyo3(signature = (peers = None, *, gpu = None, memory = None, highest = None, call_timeout = None, timeout = None))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn channel(
        &self,
        py: Python<'_>,
        peers: Option<&Bound<'_, PyAny>>,
        gpu: Option<&Bound<'_, PyAny>>,
        memory: Option<&Bound<'_, PyAny>>,
        highest: Option<&Bound<'_, PyAny>>,
        call_timeout: Option<&Bound<'_, PyAny>>,
        timeout: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Channel> {
        let open = |options: &ChannelOptions, timeout| {
            together(py, &self.state, timeout, |member| self.group.channel_with(member, options))
        };
        // The others wait for this rank, so they must hear of its bad arguments.
        let refuse = |why: &PyErr, timeout| {
            let _ = open(&ChannelOptions::new().refusing(why.to_string()), timeout);
        };
        let timeout = timeout.map(|it| it.extract::<Timeout>()).transpose();
        let timeout = timeout.inspect_err(|why| refuse(why, Some(GRACE)))?;
        let options = options(py, peers, gpu, memory, highest, call_timeout)
            .inspect_err(|why| refuse(why, timeout))?;
        Ok(Channel::new(&self.state, open(&options, timeout)?))
    }

    /// Breaks it for all its members, so that their collectives fail. Messages are not affected.
    fn abort(&self) {
        self.group.abort();
    }

    fn __repr__(&self) -> String {
        format!("<nearwire.Group: rank {} of {}>", self.rank(), self.size())
    }
}

fn options(
    py: Python<'_>,
    peers: Option<&Bound<'_, PyAny>>,
    gpu: Option<&Bound<'_, PyAny>>,
    memory: Option<&Bound<'_, PyAny>>,
    highest: Option<&Bound<'_, PyAny>>,
    call_timeout: Option<&Bound<'_, PyAny>>,
) -> PyResult<ChannelOptions> {
    let mut options = ChannelOptions::new();
    if let Some(peers) = peers {
        let mut ranks = Vec::new();
        for peer in peers.try_iter()? {
            ranks.extend(peer?.extract::<Option<Number>>()?.map(|rank| rank.0 as usize));
        }
        options = options.peers(&ranks);
    }
    let current = || py.import("nearwire._libraries")?.call_method0("current_gpu");
    if let Some(gpu) = gpu.cloned().map_or_else(current, Ok)?.extract()? {
        options = options.gpu(gpu);
    }
    if let Some(memory) = memory {
        options = options.memory(memory.extract()?);
    }
    if let Some(timeout) = call_timeout {
        options = options.call_timeout(timeout.extract::<Timeout>()?.0);
    }
    if let Some(highest) = highest {
        let (name, names) = (highest.str()?, ChannelRung::ALL.map(ChannelRung::name));
        let unknown = || PyValueError::new_err(format!("highest={name:?} is none of {names:?}"));
        let rung = ChannelRung::ALL.into_iter().find(|rung| name == rung.name());
        options = options.highest(rung.ok_or_else(unknown)?);
    }
    Ok(options)
}
