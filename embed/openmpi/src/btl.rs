//! The BTL's parts, and what passes between them.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::time::Duration;

use bytemuck::{Pod, bytes_of, bytes_of_mut};
use nearwire::link::{Event, Link};
use nearwire::yielding::IdleYield;
use nearwire::{Error, ErrorKind};

use crate::abi::{self, Segment};
use crate::atomics::{self, Answer, Request};
use crate::fragment::{Fragment, Pool};
use crate::host::Host;
use crate::operations::{Kind, Operation, Operations};
use crate::outbox::Outbox;
use crate::peers::{Failure, Peers};
use crate::registration::Registrations;

/// The labels of the BTL's own records, which lie above Open MPI's tags.
mod label {
    /// The sender is about to close, as it should.
    pub const GOODBYE: u64 = 256;
    pub const ATOMIC: u64 = 257;
    pub const ATOMIC_ANSWER: u64 = 258;
}

/// What `send` returns for a fragment that has gone, and will get no callback.
const COMPLETE: c_int = 1;

/// A record of up to this length is left for the next poll to release. A longer one holds staging
/// buffers, which its sender needs for other peers too.
const KEPT: usize = 256;

/// Something that Open MPI is yet to be told.
pub enum Upcall {
    Sent { peer: usize, fragment: Fragment, status: c_int },
    Finished { operation: Operation, status: c_int },
    Failed(Failure),
}

pub enum Step {
    Idle,
    /// Idle for so long that another thread should have the core.
    Yield,
    /// The BTL has dealt with something by itself, or has queued an upcall.
    Other,
    Record {
        host: &'static Host,
        peer: usize,
        tag: u8,
        segment: Segment,
        was_awaited: bool,
    },
}

/// Open MPI yields only if its launcher counted more ranks than cores. That count misses CPU sets,
/// other jobs and a host file's own numbers.
pub type Yielding = IdleYield<1024, 8, 2000>;

pub struct Btl {
    pub link: Link,
    pub host: &'static Host,
    pub pool: Pool,
    pub outbox: Outbox,
    pub peers: Peers,
    pub operations: Operations,
    pub registrations: Registrations,
    pub yielding: Yielding,
    /// What the next progress tells Open MPI.
    upcalls: VecDeque<Upcall>,
    /// Whether a thread is in an upcall, and so may be reading the link's current record.
    is_calling_up: bool,
}

impl Btl {
    pub fn new(host: &'static Host, link: Link) -> Self {
        let (pool, outbox, operations, registrations, upcalls, is_calling_up) = Default::default();
        let (peers, yielding) = (Peers::new(host), Yielding::START);
        Self {
            link,
            host,
            pool,
            outbox,
            peers,
            operations,
            registrations,
            yielding,
            upcalls,
            is_calling_up,
        }
    }

    /// The next step of a call that has taken `count` so far.
    #[inline(always)]
    pub fn step(&mut self, count: c_int) -> Step {
        if count == 0 {
            if self.is_calling_up {
                return Step::Idle;
            }
            if !self.outbox.is_empty() {
                self.send_backlogs();
            }
        }
        self.is_calling_up = true;
        if !self.upcalls.is_empty() {
            return Step::Other;
        }
        match self.link.poll() {
            Ok(Some(Event::Record { peer, label, .. })) if label < abi::TAG_MAX => {
                self.peers.note_heard(peer);
                let (payload, was_awaited) = (self.link.payload(), self.yielding.note_work());
                let segment = Segment { address: payload.as_ptr().cast_mut(), len: payload.len() };
                Step::Record { host: self.host, peer, tag: label as u8, segment, was_awaited }
            }
            Ok(Some(event)) => {
                self.yielding.note_work();
                self.handle(event);
                Step::Other
            }
            // Only a forked child gets an error, and it has no part in the job.
            Ok(None) | Err(_) => {
                self.is_calling_up = false;
                if count != 0 {
                    return Step::Idle;
                }
                self.yielding.note_idle();
                // SAFETY: the flag lives as long as Open MPI.
                let yields = self.yielding.is_due() && !unsafe { *self.host.yields };
                if yields { Step::Yield } else { Step::Idle }
            }
        }
    }

    /// Ends a call that has not polled in vain.
    #[inline(always)]
    pub fn pause(&mut self) {
        self.is_calling_up = false;
        if self.link.payload().len() > KEPT {
            self.link.release();
        }
    }

    pub fn next_upcall(&mut self) -> Option<Upcall> {
        self.upcalls.pop_front()
    }

    #[inline(never)]
    fn handle(&mut self, event: Event) {
        match event {
            Event::Record { peer, label: label::GOODBYE, .. } => self.peers.on_goodbye(peer),
            Event::Record { peer, label: label::ATOMIC, .. } => {
                let Some(request) = self.record() else { return };
                let answer = atomics::serve(&request, &self.registrations);
                self.post(peer, label::ATOMIC_ANSWER, bytes_of(&answer));
            }
            Event::Record { label: label::ATOMIC_ANSWER, .. } => self.on_atomic_answer(),
            Event::Transferred { context, result, .. } => {
                self.operations.on_transferred(&mut self.link, context as usize, result.map(drop));
            }
            Event::Flushed { context, result, .. } => {
                self.operations.on_flushed(&mut self.link, context as usize, &result);
            }
            Event::Lost { peer, error, .. } => {
                if self.peers.owes_goodbye(peer) {
                    fail(&mut self.peers, &mut self.upcalls, peer, "lost", &error);
                }
                self.operations.fail_atomics(peer, &error);
            }
            _ => {}
        }
        self.queue_ended();
    }

    /// Queues the callback of each operation that has ended, behind the report of its failure.
    pub fn queue_ended(&mut self) {
        while let Some((operation, result)) = self.operations.next_ended() {
            let what = match operation.kind {
                Kind::Get => "could not get from",
                Kind::Put => "could not put to",
                Kind::Atomic(_) => "could not finish an atomic operation on",
            };
            let status = result.map_or_else(
                |error| fail(&mut self.peers, &mut self.upcalls, operation.peer, what, &error),
                |()| abi::SUCCESS,
            );
            self.upcalls.push_back(Upcall::Finished { operation, status });
        }
    }

    /// The current record, if it has the length of a `T`.
    fn record<T: Pod>(&self) -> Option<T> {
        let (payload, mut value) = (self.link.payload(), T::zeroed());
        (payload.len() == size_of::<T>()).then(|| {
            payload.read(0, bytes_of_mut(&mut value));
            value
        })
    }

    fn on_atomic_answer(&mut self) {
        let Some(Answer { operation, old, status }) = self.record() else { return };
        let Some(operation) = self.operations.on_answer(operation as usize, old) else { return };
        let status = status as c_int;
        if status != abi::SUCCESS {
            let what = "could not finish an atomic operation on";
            let why = "its address is not aligned, or lies outside the window";
            let failure = self.peers.failure(operation.peer, what, &why, false);
            self.upcalls.extend(failure.map(Upcall::Failed));
        }
        self.upcalls.push_back(Upcall::Finished { operation, status });
    }

    /// Sends a fragment, or queues it. Callbacks wait for the next progress, because Open MPI may
    /// be holding a lock that they take.
    #[inline]
    pub fn send(&mut self, peer: usize, fragment: Fragment) -> c_int {
        let Some(fragment) = self.outbox.send(&mut self.link, peer, fragment) else {
            return abi::SUCCESS;
        };
        if fragment.descriptor().flags & abi::DES_ALWAYS_CALLBACK == 0 {
            self.pool.retire(fragment);
            return COMPLETE;
        }
        self.upcalls.push_back(Upcall::Sent { peer, fragment, status: abi::SUCCESS });
        abi::SUCCESS
    }

    /// Sends a record of the BTL's own.
    fn post(&mut self, peer: usize, label: u64, bytes: &[u8]) {
        let fragment = self.pool.take_filled(label, bytes);
        self.send(peer, fragment);
    }

    pub fn send_atomic(&mut self, peer: usize, request: &Request) {
        self.post(peer, label::ATOMIC, bytes_of(request));
    }

    #[inline(never)]
    fn send_backlogs(&mut self) {
        let Self { link, outbox, peers, upcalls, .. } = self;
        outbox.retry(link, |peer, fragment, result| {
            // Nobody will miss what is sent to a rank that has finalised.
            let status = match result {
                Err(error) if !peers.has_left(peer) => {
                    fail(peers, upcalls, peer, "could not send to", &error)
                }
                _ => abi::SUCCESS,
            };
            upcalls.push_back(Upcall::Sent { peer, fragment, status });
        });
    }

    /// Returns once the peers can read all that was sent to them. Open MPI's upper layers have
    /// ended by now, so nothing more is passed up.
    pub fn take_leave(&mut self) {
        const FINAL: u64 = u64::MAX;
        let peers = self.peers.numbers();
        if self.link.counters().is_ok_and(|counters| counters.sent() != 0) {
            peers.iter().for_each(|&peer| self.post(peer, label::GOODBYE, &[]));
        }
        loop {
            self.send_backlogs();
            if self.outbox.is_empty() || self.link.wait(Some(Duration::from_millis(10))).is_err() {
                break;
            }
        }
        let mut left = peers.iter().filter(|&&peer| self.link.flush(peer, FINAL).is_ok()).count();
        while left != 0 {
            match self.link.wait(None) {
                Ok(Some(Event::Flushed { context: FINAL, .. })) => left -= 1,
                Ok(_) => {}
                Err(_) => return,
            }
        }
    }
}

/// Queues the report of a failure, and returns the status for the operation that met it.
#[cold]
fn fail(
    peers: &mut Peers,
    upcalls: &mut VecDeque<Upcall>,
    peer: usize,
    what: &str,
    error: &Error,
) -> c_int {
    let is_death = error.kind() == ErrorKind::PeerLost;
    upcalls.extend(peers.failure(peer, what, error, is_death).map(Upcall::Failed));
    if is_death { abi::ERR_UNREACH } else { abi::ERROR }
}
