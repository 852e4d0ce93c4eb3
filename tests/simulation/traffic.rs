//! One rank's part in a [`Plan`]. It checks the bytes, and logs what each call said.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use nearwire::sim::{Rank, SimDriver};
use nearwire::{Endpoint, ErrorKind, RawBuffer, Request, Result, SharedEndpoint, Status, from, to};

use crate::memory::{Memory, POISON, payload};
use crate::plan::{Message, Plan};

/// The space of the message that follows the end of all of a rank's sends.
const FAREWELL: u32 = 1;

/// What the calls of one rank have said. A message's `data` is its index in the plan.
#[derive(Clone, Debug, Default)]
pub struct Log {
    pub sends: Vec<(usize, Result<Status>)>,
    /// Each with its source and tag, and its number in the order of posting.
    pub receives: Vec<((usize, u64), usize, Result<Status>)>,
    pub finished: bool,
    pub gpu: Option<Arc<SimDriver>>,
}

enum AnyEndpoint {
    Own(Endpoint),
    Shared(SharedEndpoint),
}

/// Calls a method that both kinds of endpoint have.
macro_rules! call {
    ($endpoint:expr, $($call:tt)*) => {
        match &mut $endpoint {
            AnyEndpoint::Own(it) => it.$($call)*,
            AnyEndpoint::Shared(it) => it.$($call)*,
        }
    };
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Send(usize),
    Receive((usize, u64)),
    Farewell,
}

struct Traffic<'a> {
    /// First, so that a killed rank drops it before its buffers.
    endpoint: AnyEndpoint,
    requests: Vec<Request<RawBuffer>>,
    /// For each request, what it is for and the index of its buffer.
    purposes: Vec<(Purpose, usize)>,
    buffers: Vec<Memory>,
    /// The receives that are still to be posted.
    unposted: Vec<Message>,
    plan: &'a Plan,
    rank: &'a Rank,
    log: &'a RefCell<Log>,
}

pub fn take_part(plan: &Plan, rank: &Rank, log: &RefCell<Log>) {
    let (me, size) = (rank.index(), rank.size());
    log.borrow_mut().gpu = Some(Arc::clone(rank.gpu()));
    let endpoint = match plan.builder(rank).open() {
        Ok(endpoint) if plan.ranks[me].shared => AnyEndpoint::Shared(endpoint.into_shared()),
        Ok(endpoint) => AnyEndpoint::Own(endpoint),
        Err(error) => return assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}"),
    };
    let unposted = plan.messages.iter().filter(|it| it.target == me).cloned().collect();
    let (requests, purposes, buffers) = Default::default();
    let mut traffic = Traffic { endpoint, requests, purposes, buffers, unposted, plan, rank, log };

    plan.messages
        .iter()
        .enumerate()
        .filter(|(_, it)| it.source == me)
        .for_each(|(id, _)| traffic.send(id));
    rank.sleep(Duration::from_micros(plan.ranks[me].delay));
    traffic.finish_all(|purpose| matches!(purpose, Purpose::Send(_)));
    (0..size).for_each(|peer| traffic.say_farewell(peer));
    traffic.finish_all(|purpose| purpose == Purpose::Farewell);
    traffic.take_leftovers();

    rank.sleep(Duration::from_micros(rank.random(0..500)));
    call!(traffic.endpoint, progress()).unwrap();
    traffic.buffers.iter().for_each(|it| it.check_poison(rank.gpu()));
    log.borrow_mut().finished = true;
}

impl Traffic<'_> {
    fn start(
        &mut self,
        purpose: Purpose,
        mut memory: Memory,
        call: impl FnOnce(&mut AnyEndpoint, RawBuffer) -> Request<RawBuffer>,
    ) {
        let raw = memory.raw();
        self.purposes.push((purpose, self.buffers.len()));
        self.buffers.push(memory);
        self.requests.push(call(&mut self.endpoint, raw));
    }

    fn send(&mut self, id: usize) {
        let message = &self.plan.messages[id];
        let mut to = to(message.target).tag(message.tag).data(id as u32);
        if message.synchronous {
            to = to.synchronous();
        }
        let to = message.timeouts[0].map_or(to, |us| to.timeout(Duration::from_micros(us)));
        let memory = Memory::new(
            self.rank.gpu(),
            message.memory[0],
            message.in_heap[0].then(|| call!(self.endpoint, alloc(message.len)).unwrap()),
            payload(id, message.len),
        );
        self.start(Purpose::Send(id), memory, |it, raw| call!(*it, isend(raw, to)));
    }

    fn say_farewell(&mut self, peer: usize) {
        let empty = || Memory::Host(Box::new(Vec::new()));
        self.start(Purpose::Farewell, empty(), |it, raw| {
            call!(*it, irecv(raw, from(peer).space(FAREWELL)))
        });
        self.start(Purpose::Farewell, empty(), |it, raw| {
            call!(*it, isend(raw, to(peer).space(FAREWELL)))
        });
    }

    fn receive(&mut self, like: &Message) {
        let wanted = from(like.source).tag(like.tag);
        let wanted =
            like.timeouts[1].map_or(wanted, |us| wanted.timeout(Duration::from_micros(us)));
        let room = vec![POISON; like.len / (1 + usize::from(like.cramped))];
        let memory = Memory::new(
            self.rank.gpu(),
            like.memory[1],
            like.in_heap[1].then(|| call!(self.endpoint, alloc(room.len())).unwrap()),
            &room,
        );
        self.start(Purpose::Receive((like.source, like.tag)), memory, |it, raw| {
            call!(*it, irecv(raw, wanted))
        });
    }

    fn fill_windows(&mut self) {
        for like in std::mem::take(&mut self.unposted) {
            let purpose = Purpose::Receive((like.source, like.tag));
            let posted = self.purposes.iter().filter(|(other, _)| *other == purpose).count();
            if posted < self.plan.ranks[self.rank.index()].window {
                self.receive(&like);
            } else {
                self.unposted.push(like);
            }
        }
    }

    fn finish_all(&mut self, such: impl Fn(Purpose) -> bool) {
        while self.purposes.iter().any(|(purpose, _)| such(*purpose)) {
            self.fill_windows();
            let at = call!(self.endpoint, wait_any(&mut self.requests, None)).unwrap().unwrap();
            self.conclude(at);
        }
    }

    /// Every send has ended, so whatever is still posted either has its message or never will.
    fn take_leftovers(&mut self) {
        while let Some(last) = self.requests.last_mut() {
            call!(self.endpoint, wait_for(last, Duration::from_micros(self.rank.random(0..300))));
            call!(self.endpoint, cancel(last)).unwrap();
            self.conclude(self.requests.len() - 1);
        }
        for peer in 0..self.rank.size() {
            while let Ok(Some(status)) = call!(self.endpoint, try_peek(from(peer))) {
                let (tag, len, like) = (status.tag(), status.len(), self.plan.messages[0].clone());
                let (memory, timeouts) = Default::default();
                self.receive(&Message {
                    source: peer,
                    tag,
                    len,
                    cramped: false,
                    memory,
                    timeouts,
                    ..like
                });
                self.conclude(0);
            }
        }
    }

    fn conclude(&mut self, at: usize) {
        let result = call!(self.endpoint, wait(&mut self.requests.remove(at)));
        let ((purpose, buffer), gpu) = (self.purposes.remove(at), self.rank.gpu());
        match purpose {
            Purpose::Farewell => {}
            Purpose::Send(id) => self.log.borrow_mut().sends.push((id, result)),
            Purpose::Receive(stream) => {
                if let Some((status, bytes)) =
                    delivered(&result).zip(self.buffers[buffer].read(gpu))
                {
                    let (id, len) = (status.data() as usize, status.len().min(bytes.len()));
                    assert!(
                        bytes[..len] == *payload(id, len),
                        "message {id} has wrong bytes: {status:?}"
                    );
                    assert_eq!(result.is_ok(), status.len() <= bytes.len());
                } else if result.as_ref().is_err_and(|it| it.kind() != ErrorKind::PeerLost) {
                    self.replace_receive(stream, &result);
                }
                self.log.borrow_mut().receives.push((stream, buffer, result));
            }
        }
        self.buffers[buffer].poison(gpu);
    }

    /// A receive that failed may have left its message, whose sender still waits.
    fn replace_receive(&mut self, (source, tag): (usize, u64), result: &Result<Status>) {
        let me = self.rank.index();
        let stream = self
            .plan
            .messages
            .iter()
            .filter(|it| (it.source, it.target, it.tag) == (source, me, tag));
        let Some(longest) = stream.max_by_key(|it| it.len).filter(|_| delivered(result).is_none())
        else {
            return;
        };
        let hasty = result.as_ref().is_err_and(|it| it.kind() == ErrorKind::TimedOut);
        let memory = if hasty { longest.memory } else { [None; 2] };
        self.unposted.insert(0, Message { memory, timeouts: [None; 2], ..longest.clone() });
    }
}

/// The message that a receive has taken for good.
pub fn delivered(result: &Result<Status>) -> Option<Status> {
    match result {
        Ok(status) => Some(*status),
        Err(error) => error.status().filter(|_| error.kind() == ErrorKind::Truncated),
    }
}
