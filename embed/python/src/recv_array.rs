//! One receive of an array message or an object.
//!
//! One that gives up puts its message back whole, and the next starts again.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nearwire::{ErrorKind, Message, SharedEndpoint, from};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::arguments::{Timeout, Wanted};
use crate::array_wire::{Content, OWN_SPACE};
use crate::arrays::{EAGER, Fault, Helper, Incoming, Placement, Tree};
use crate::failure::Failure;
use crate::loop_waker::LoopWaker;
use crate::operation::{Kind, Operation};
use crate::state::EndpointState;
use crate::status::Status;
use crate::stream_work::StreamWork;
use crate::view::View;
use crate::wait::{Pending, Probe, SLICE, WaitMode, in_slices, in_time};

static LOADS: Helper = Helper::new("nearwire._objects", "loads");
static UNWRAP: Helper = Helper::new("nearwire._asyncio", "unwrap");

/// How long a sender may be silent before others' messages pass its own. The second is for one
/// whose bytes have begun to come, since those are then lost.
const STALL: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(20)];
/// The same, before a receive whose time is up gives up.
const OVERTIME: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(50)];

thread_local! {
    /// Where a short message lands.
    static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

#[pyclass(name = "_ArrayReceive", module = "nearwire._native")]
pub struct ArrayReceive {
    state: Arc<EndpointState>,
    wanted: Wanted,
    placement: Placement,
    with_status: bool,
    probe: Probe,
    incoming: Option<Incoming>,
    /// The senders that have been passed over in this round, and the rounds before it.
    stalled: Vec<usize>,
    rounds: u32,
    /// Wakes a task to see whether its sender has stalled.
    alarm: Option<Pending<Message>>,
}

impl ArrayReceive {
    pub fn array(
        state: &Arc<EndpointState>,
        wanted: Wanted,
        (device, out): (Option<Py<PyAny>>, Option<Py<PyAny>>),
        with_status: bool,
    ) -> PyResult<Self> {
        if device.is_some() && out.is_some() {
            let text = "the arrays of out= are on their devices already; give no device=";
            return Err(PyValueError::new_err(text));
        }
        Ok(Self::new(
            state,
            wanted,
            Placement { content: Content::Array, device, out },
            with_status,
        ))
    }

    pub fn object(state: &Arc<EndpointState>, wanted: Wanted, with_status: bool) -> Self {
        let placement = Placement { content: Content::Object, device: None, out: None };
        Self::new(state, wanted, placement, with_status)
    }

    fn new(
        state: &Arc<EndpointState>,
        wanted: Wanted,
        placement: Placement,
        with_status: bool,
    ) -> Self {
        let probe = Probe::new(wanted.within(None), placement.content.filter());
        let (incoming, stalled, rounds, alarm) = Default::default();
        let state = Arc::clone(state);
        Self { state, wanted, placement, with_status, probe, incoming, stalled, rounds, alarm }
    }

    /// Takes its place in line among the receives.
    pub fn post(&mut self, py: Python<'_>) -> Result<(), Failure> {
        self.state.core().call(py, |endpoint| _ = self.probe.post(endpoint))
    }

    /// Receives a short message that is there or comes at once, without letting go of the GIL.
    fn take_quickly(&self, py: Python<'_>) -> PyResult<Option<(Py<PyAny>, Status)>> {
        let core = self.state.core();
        let mut scratch = SCRATCH.take();
        scratch.resize(EAGER, 0);
        let scratch = View::owning(scratch);
        let wanted = self.wanted.within(None).only_if(self.placement.content.filter());
        let mut taken = Ok(None);
        if let Some(mut request) = core.call_briefly(py, |it| it.try_recv(scratch.raw(), wanted))?
            && let Some(Ok(status)) = request.result()
        {
            let header = &scratch.bytes().unwrap_or_default()[..status.len()];
            let made = Tree::new(py, core, (header, &[]), &self.placement).and_then(|tree| {
                let value = tree.uploads.is_empty().then(|| tree.build(py)).transpose()?;
                // A handler that raised as the call returns would take the message with it.
                py.check_signals()?;
                let status = self.wanted.ranks.status(Status::received(status));
                Ok(value.map(|value| (value, status.of_array(tree.nbytes))))
            });
            if matches!(made, Ok(None) | Err(Fault::Left(_))) {
                let _ = core.call(py, |it| it.unreceive(&mut request, header.to_vec()));
            }
            taken = made.map_err(Fault::into_error);
        }
        SCRATCH.set(scratch.into_bytes());
        taken
    }

    /// Says whether a message is whole. `take` then gives it.
    pub fn step(&mut self, py: Python<'_>, mode: WaitMode<'_>) -> PyResult<bool> {
        self.state.reap(py);
        loop {
            if self.incoming.is_none() {
                let found = self.state.core().call(py, |it| self.probe.step(it, mode))?;
                self.incoming = found.map_err(|why| self.wanted.unmet(why))?.map(Incoming::new);
            }
            if self.incoming.is_none() {
                return Ok(false);
            }
            if self.advance(py, mode)? {
                return Ok(true);
            }
            if self.incoming.is_none() {
                continue;
            }
            if self.wanted.source.is_some() {
                return Ok(false);
            }
            if !self.pass_stalled(py)? && self.set_alarm(py, mode)? {
                return Ok(false);
            }
        }
    }

    /// The same for the message that it holds, which it lets go after an error.
    fn advance(&mut self, py: Python<'_>, mode: WaitMode<'_>) -> PyResult<bool> {
        let mode = match mode {
            WaitMode::Block(limit) if self.wanted.source.is_none() => {
                WaitMode::Block(limit.min(self.next_look()))
            }
            other => other,
        };
        let Some(incoming) = &mut self.incoming else { return Ok(false) };
        match incoming.advance(py, self.state.core(), &self.placement, mode) {
            Ok(is_whole) => Ok(is_whole),
            Err(fault) => {
                let was_seen = incoming.work().is_some();
                self.release(py, matches!(fault, Fault::Lost(_)))?;
                match fault {
                    Fault::Lost(Failure::Core(why))
                        if why.kind() == ErrorKind::Withdrawn && !was_seen =>
                    {
                        Ok(false)
                    }
                    Fault::Lost(why) => Err(self.wanted.ranks.failure(why).into()),
                    fault => Err(fault.into_error()),
                }
            }
        }
    }

    fn next_look(&self) -> Duration {
        self.incoming.as_ref().map_or(SLICE, |it| (it.stall().0 / 8).clamp(STALL[0], SLICE))
    }

    /// Whether its sender has been silent for less than one of these, doubled so many times.
    fn keeps_up(&self, patience: [Duration; 2], doublings: u32) -> bool {
        let stall = self.incoming.as_ref().map(Incoming::stall);
        stall.is_some_and(|(time, has_moved)| {
            time < patience[usize::from(has_moved)] * (1 << doublings)
        })
    }

    /// Changes to another sender's message if this one's has stalled, and says whether it did.
    fn pass_stalled(&mut self, py: Python<'_>) -> PyResult<bool> {
        let peer = self.incoming.as_ref().map(|it| it.message.status().peer());
        let Some(peer) = peer.filter(|_| !self.keeps_up(STALL, self.rounds)) else {
            return Ok(false);
        };
        if !self.stalled.contains(&peer) {
            self.stalled.push(peer);
        }
        let found = self.state.core().call(py, |endpoint| self.find_other(endpoint))?;
        let Some(other) = found.map_err(|why| self.wanted.unmet(why))? else {
            // All have had their turn. Each gets longer in the next, so that slow ones finish.
            if self.stalled.len() > 1 {
                (self.stalled, self.rounds) = (vec![peer], (self.rounds + 1).min(8));
            }
            return Ok(false);
        };
        let released = self.release(py, false);
        self.incoming = Some(Incoming::new(other));
        released.map(|()| true)
    }

    /// Claims the oldest message that is the first of its sender, who has not stalled.
    fn find_other(&self, endpoint: &SharedEndpoint) -> nearwire::Result<Option<Message>> {
        let (mut passed, mut held) = (self.stalled.clone(), Vec::new());
        let found = loop {
            let found = endpoint.try_probe(self.wanted.within(None));
            let Ok(Some(message)) = found else { break found };
            let status = message.status();
            if !passed.contains(&status.peer()) {
                if Content::of(&status) == self.placement.content {
                    break found;
                }
                passed.push(status.peer());
            }
            held.push(message);
        };
        held.into_iter().for_each(|message| _ = endpoint.unprobe(message));
        found
    }

    /// Has a task woken for its next look. False if that is due already.
    fn set_alarm(&mut self, py: Python<'_>, mode: WaitMode<'_>) -> Result<bool, Failure> {
        let WaitMode::Wake(waker) = mode else { return Ok(true) };
        let core = self.state.core();
        // No copy has the tag 0, so this probe ends by its timeout.
        let nothing = from(core.rank()).space(OWN_SPACE).tag(0).timeout(self.next_look());
        core.call(py, |endpoint| {
            let alarm = self.alarm.insert(Pending::new(endpoint.probe_async(nothing)));
            Ok(in_time(alarm.poll(waker))?.is_some())
        })?
    }

    /// Goes on for as long as the sender keeps up.
    fn finish(&mut self, py: Python<'_>) -> PyResult<bool> {
        let started = Instant::now();
        while self.keeps_up(OVERTIME, 0) {
            if self.advance(py, WaitMode::Block(STALL[0]))? {
                return Ok(true);
            }
            if started.elapsed() > STALL[1] {
                py.check_signals()?;
            }
        }
        Ok(false)
    }

    /// `step` for a task, which finishes a message that has been given up on before.
    pub fn poll(&mut self, py: Python<'_>, mode: WaitMode<'_>) -> PyResult<bool> {
        if self.step(py, mode)? {
            return Ok(true);
        }
        let is_retry = self.incoming.as_ref().is_some_and(|it| self.state.is_retry(it.message));
        // Waiting takes the task's waker from the copies, so it needs another step.
        Ok(is_retry && (self.finish(py)? || self.step(py, mode)?))
    }

    /// Whether the sender of its message may be waiting for it to be taken.
    pub fn holds_sender(&self) -> bool {
        self.incoming
            .as_ref()
            .is_some_and(|it| it.message.status().rung() != nearwire::Rung::Inline)
    }

    /// After `cancel` it gives `Cancelled`.
    pub fn take(&mut self, py: Python<'_>) -> Result<(Py<PyAny>, Status), Failure> {
        let taken = self.incoming.take().ok_or(Failure::Cancelled)?.consume(py, self.state.core());
        let (value, status) = taken.map_err(|why| self.wanted.ranks.failure(why))?;
        Ok((value, self.wanted.ranks.status(status)))
    }

    fn answer(&self, py: Python<'_>, taken: (Py<PyAny>, Status)) -> PyResult<Py<PyAny>> {
        let (mut value, status) = taken;
        if self.placement.content == Content::Object {
            value = LOADS.get(py)?.call1((value, status.clone()))?.unbind();
        }
        match self.with_status {
            true => Ok((value, status).into_pyobject(py)?.into_any().unbind()),
            false => Ok(value),
        }
    }

    pub fn run(mut self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Py<PyAny>> {
        self.state.reap(py);
        if self.placement.device.is_none()
            && self.placement.out.is_none()
            && let Some(taken) = self.take_quickly(py)?
        {
            return self.answer(py, taken);
        }
        let step = |limit| Ok(self.step(py, WaitMode::Block(limit))?.then_some(()));
        if in_slices(py, timeout, step)?.is_none() && !self.finish(py)? {
            let (work, idle) =
                (self.incoming.as_ref().and_then(Incoming::work), StreamWork::default());
            let timed_out = work.unwrap_or(&idle).timed_out(&self.wanted.timed_out("receive from"));
            return self.release(py, false).and(Err(timed_out));
        }
        // A handler that raised as the call returns would take the message with it.
        py.check_signals()?;
        let taken = self.take(py)?;
        self.answer(py, taken)
    }

    pub fn coroutine(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        UNWRAP.get(py)?.call1((self,))
    }

    /// Stops copying, and puts the message back unless it `is_lost`.
    fn release(&mut self, py: Python<'_>, is_lost: bool) -> PyResult<()> {
        let Some(mut incoming) = self.incoming.take() else { return Ok(()) };
        let (core, message) = (self.state.core(), incoming.message);
        // Only a copy that the sender has begun holds this up. New arrays can be left to it.
        let limit = self.placement.out.is_none().then_some(Timeout(STALL[0]));
        let stopped =
            in_slices(py, limit, |limit| Ok(incoming.stop(py, core, limit).then_some(())));
        let _ = core.call(py, |it| {
            if is_lost { it.consume(message).map(drop) } else { it.unprobe(message) }
        });
        for copy in incoming.into_copies() {
            self.state.adopt(py, Operation::new(Kind::Drain, copy));
        }
        stopped.map(drop)
    }
}

#[pymethods]
impl ArrayReceive {
    /// The answer is in a tuple, since it may be `None`.
    fn _poll(
        &mut self,
        py: Python<'_>,
        waker: &LoopWaker,
        key: u64,
    ) -> PyResult<Option<(Py<PyAny>,)>> {
        let waker = self.state.waker(waker, key);
        if !self.poll(py, WaitMode::Wake(&waker)).inspect_err(|_| _ = self.cancel(py))? {
            return Ok(None);
        }
        let taken = self.take(py)?;
        Ok(Some((self.answer(py, taken)?,)))
    }

    /// Leaves the message, if one has been met, for the next receive.
    pub fn cancel(&mut self, py: Python<'_>) -> PyResult<()> {
        self.probe = Probe::new(self.wanted.within(None), self.placement.content.filter());
        self.alarm = None;
        if let Some(incoming) = &self.incoming {
            self.state.note_cancel(incoming.message);
        }
        self.release(py, false)
    }
}

impl Drop for ArrayReceive {
    fn drop(&mut self) {
        if self.incoming.is_some() {
            Python::attach(|py| {
                // It may be dropped while an exception is on its way up.
                let raised = PyErr::take(py);
                self.cancel(py).unwrap_or_else(|error| error.write_unraisable(py, None));
                raised.into_iter().for_each(|raised| raised.restore(py));
            });
        }
    }
}
