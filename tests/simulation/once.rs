//! Whatever either side gives up, each message is delivered once or its sender is told, and the
//! receiver is left with nothing. Rank 0 receives, and the others send.
#![allow(unsafe_code, reason = "buffers are given by their addresses")]

use std::cell::RefCell;
use std::time::Duration;

use nearwire::ErrorKind::{Cancelled, Declined, PeerLost, TimedOut, Withdrawn};
use nearwire::sim::{Allocator, Fault, GpuRuntime, Rank, SimDriver, Simulation};
use nearwire::{Endpoint, Message, Parts, RawBuffer, Request, Result, Status, from_any, to};
use proptest::prelude::*;

const LONGEST: usize = 140_000;

#[derive(Default)]
struct Sent {
    sender: usize,
    lens: Vec<usize>,
    /// Whether it completes only once it is received.
    waits: bool,
    is_cancelled: bool,
    result: Option<Result<Status>>,
    is_delivered: bool,
}

#[derive(Default)]
struct Log {
    /// By the data of their envelopes.
    messages: Vec<Sent>,
    /// The senders whose `close` has succeeded.
    closed: Vec<usize>,
    /// Whether the receiver has lived to its end, and whether that came after every message.
    receiver: Option<bool>,
    /// It outlives the ranks.
    memory: Vec<Vec<u8>>,
}

/// A buffer, and whether it is the GPU driver's.
#[derive(Clone, Copy)]
struct Block(u64, usize, bool);

impl Block {
    fn raw(self) -> RawBuffer {
        // SAFETY: it is never freed during a run, and is touched only while no operation has it.
        unsafe { RawBuffer::new(self.0 as _, self.1) }
    }
}

enum Pending {
    Plain(Request<RawBuffer>),
    Parts(Request<Parts<RawBuffer>>),
    Submitted,
}

fn bytes_of(id: usize, part: usize, len: usize) -> Vec<u8> {
    let mut bytes = (0..251).map(|at| (at + id * 5 + part) as u8).collect::<Vec<_>>();
    bytes = bytes.repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

struct Party<'a> {
    rank: &'a Rank,
    log: &'a RefCell<Log>,
    endpoint: Endpoint,
}

impl Party<'_> {
    fn pick<T: Copy>(&self, all: &[T]) -> T {
        all[self.rank.random(0..all.len() as u64) as usize]
    }

    fn one_in(&self, count: u64) -> bool {
        self.rank.random(0..count) == 0
    }

    fn moment(&self) -> Duration {
        Duration::from_micros(self.rank.random(0..self.pick(&[1, 10, 100, 1000])))
    }

    fn block(&self, mut bytes: Vec<u8>, on_host: bool) -> Block {
        let (len, kind) = (bytes.len(), self.pick(&[Allocator::Device, Allocator::Managed]));
        if on_host || len == 0 || self.one_in(2) {
            let address = bytes.as_mut_ptr() as u64;
            self.log.borrow_mut().memory.push(bytes);
            return Block(address, len, false);
        }
        let address = self.rank.gpu().alloc(kind, len as u64).unwrap();
        self.rank.gpu().write(address, &bytes).unwrap();
        Block(address, len, true)
    }

    fn wipe(&self, Block(address, len, is_gpu): Block) {
        match is_gpu {
            true => self.rank.gpu().write(address, &vec![0; len]).unwrap(),
            // SAFETY: its send has ended.
            false => unsafe { (address as *mut u8).write_bytes(0, len) },
        }
    }

    fn has_part(&self, Block(address, _, is_gpu): Block, status: Status, part: usize) -> bool {
        let id = status.data() as usize;
        let len = self.log.borrow().messages[id].lens[part];
        let found = match is_gpu {
            true => self.rank.gpu().read_vec(address, len).unwrap(),
            // SAFETY: its receive has ended, and it is at least that long.
            false => unsafe { std::slice::from_raw_parts(address as *const u8, len) }.to_vec(),
        };
        status.len() == len && found == bytes_of(id, part, len)
    }

    fn start_send(&mut self) -> (usize, Vec<Block>, Pending) {
        let (id, way) = (self.log.borrow().messages.len(), self.rank.random(0..3));
        let count = if way == 0 { self.rank.random(1..5) } else { 1 };
        let lens: Vec<_> = (0..count).map(|_| self.pick(&[0, 24, 3000, 20_000, LONGEST])).collect();
        let (sender, waits) = (self.rank.index(), way == 0 || self.one_in(2));
        let sent = Sent { sender, lens: lens.clone(), waits, ..Sent::default() };
        self.log.borrow_mut().messages.push(sent);
        let to = to(0).data(id as u32);
        let to = if waits { to.synchronous() } else { to };
        let to = if self.one_in(4) { to.timeout(self.moment()) } else { to };
        let mut parts = lens.iter().enumerate().map(|(part, len)| bytes_of(id, part, *len));
        let first = (way == 0).then(|| parts.next()).flatten();
        let blocks: Vec<_> = parts.map(|bytes| self.block(bytes, false)).collect();
        let raws: Vec<_> = blocks.iter().map(|it| it.raw()).collect();
        let pending = match first {
            Some(first) => Pending::Parts(self.endpoint.isend_parts(first, raws, to)),
            None if way == 1 => Pending::Plain(self.endpoint.isend(raws[0], to)),
            None => {
                let result = self.endpoint.submit_send(raws[0], to, id as u64);
                self.log.borrow_mut().messages[id].result = result;
                Pending::Submitted
            }
        };
        (id, blocks, pending)
    }

    /// Drops a send, or waits for it, perhaps after a cancel.
    fn end_send(&mut self, (id, blocks, mut pending): (usize, Vec<Block>, Pending)) {
        let (cancels, drops, endpoint) = (self.one_in(3), self.one_in(3), &mut self.endpoint);
        match &pending {
            _ if !cancels => {}
            Pending::Plain(request) => endpoint.cancel(request).unwrap(),
            Pending::Parts(request) => endpoint.cancel(request).unwrap(),
            Pending::Submitted => _ = endpoint.cancel_submitted(id as u64).unwrap(),
        }
        self.log.borrow_mut().messages[id].is_cancelled = cancels;
        let result = match &mut pending {
            _ if drops => return,
            Pending::Plain(request) => endpoint.wait(request),
            Pending::Parts(request) => endpoint.wait(request),
            Pending::Submitted => match endpoint.poll_any(&[id as u64], None).unwrap() {
                Some(completion) => completion.result,
                None => return,
            },
        };
        self.log.borrow_mut().messages[id].result = Some(result);
        blocks.into_iter().for_each(|block| self.wipe(block));
    }

    fn send_all(mut self) {
        let mut pending = Vec::new();
        for _ in 0..self.rank.random(1..16) {
            match self.rank.random(0..16) {
                0..8 => pending.push(self.start_send()),
                8..11 if !pending.is_empty() => {
                    let at = self.rank.random(0..pending.len() as u64);
                    self.end_send(pending.remove(at as usize));
                }
                11 if self.one_in(3) => _ = self.endpoint.linger_for(self.moment()).unwrap(),
                12 | 13 => self.rank.sleep(self.moment()),
                _ => _ = self.endpoint.peer_event(Some(self.moment())).unwrap(),
            }
        }
        if self.one_in(8) {
            self.endpoint.abort();
        } else if self.endpoint.close().is_ok() {
            self.log.borrow_mut().closed.push(self.rank.index());
        }
    }

    fn note_delivery(&self, status: Status) {
        let (id, messages) = (status.data() as usize, &mut self.log.borrow_mut().messages);
        let is_late = messages[id..].iter().any(|it| it.sender == status.peer() && it.is_delivered);
        assert!(!is_late, "message {id} came twice, or was overtaken");
        messages[id].is_delivered = true;
    }

    /// Waits for a receive or a read, or gives it up. `None` if it was dropped.
    fn finish(&mut self, mut request: Request<RawBuffer>) -> Option<Result<Status>> {
        if self.one_in(4) && self.endpoint.wait_for(&mut request, self.moment()).is_none() {
            // One that has ended would take its message with it.
            if self.one_in(2) && self.endpoint.bytes_left(&request).unwrap() != Some(0) {
                return None;
            }
            self.endpoint.cancel(&request).unwrap();
        }
        let result = self.endpoint.wait(&mut request);
        let kind = result.as_ref().err().map(|why| why.kind());
        let expected = [Cancelled, Declined, PeerLost, TimedOut, Withdrawn];
        assert!(kind.is_none_or(|kind| expected.contains(&kind)), "{result:?}");
        Some(result)
    }

    fn receive_parts(&mut self, message: Message) {
        let id = message.status().data() as usize;
        let (lens, mut is_right) = (self.log.borrow().messages[id].lens.clone(), true);
        let mut last = None;
        for (part, len) in lens.into_iter().enumerate() {
            let block = self.block(vec![0; len], part == 0);
            let mut read = self.endpoint.read_part(&message, part, block.raw());
            if self.one_in(8) {
                // The message ends under this read.
                self.endpoint.wait_for(&mut read, self.moment());
                last = Some((read, block, part));
                break;
            }
            match self.finish(read) {
                Some(Ok(status)) => is_right &= self.has_part(block, status, part),
                Some(Err(why)) if why.kind() != Cancelled => {
                    return assert!(self.endpoint.consume(message).is_err(), "{why}");
                }
                _ => return self.endpoint.unprobe(message).unwrap(),
            }
        }
        if self.one_in(4) {
            self.endpoint.unprobe(message).unwrap();
        } else if let Ok(status) = self.endpoint.consume(message) {
            assert!(is_right, "a part of message {id} is wrong");
            self.note_delivery(status);
        } else {
            // A promised message stays claimed until its first part has been read.
            self.endpoint.unprobe(message).unwrap();
        }
        if let Some((mut read, block, part)) = last {
            self.rank.sleep(self.moment());
            let result = self.endpoint.wait(&mut read);
            assert!(result.ok().is_none_or(|it| self.has_part(block, it, part)), "a late read");
        }
    }

    fn receive_all(mut self) {
        let turns = if self.one_in(4) { self.rank.random(0..8) } else { u64::MAX };
        let is_drained = (0..turns).any(|_| {
            let wanted = from_any().timeout(self.moment());
            if self.one_in(8) {
                self.rank.sleep(self.moment());
            } else if self.one_in(2) {
                let block = self.block(vec![0; LONGEST], false);
                let receive = self.endpoint.irecv(block.raw(), wanted);
                if let Some(Ok(status)) = self.finish(receive) {
                    assert!(self.has_part(block, status, 0), "{status:?} is wrong");
                    self.note_delivery(status);
                }
            } else if let Ok(message) = self.endpoint.probe(wanted) {
                self.receive_parts(message);
            }
            self.endpoint.peers().unwrap().is_empty()
                && self.endpoint.peek(from_any().timeout(Duration::from_secs(1))).is_err()
        });
        if is_drained {
            while self.endpoint.peer_event(Some(Duration::from_millis(20))).unwrap().is_some() {}
            assert!(self.endpoint.holds_nothing(), "the receiver still holds something");
        }
        self.log.borrow_mut().receiver = Some(is_drained);
        self.endpoint.close().unwrap();
    }
}

fn check(log: &Log) {
    for (id, sent) in log.messages.iter().enumerate() {
        let seems_delivered = match &sent.result {
            Some(Err(why)) => {
                assert!(!sent.is_delivered, "message {id} arrived, and yet {why}");
                false
            }
            Some(Ok(_)) => true,
            None => log.closed.contains(&sent.sender) && !sent.is_cancelled,
        };
        let must_arrive = log.receiver.is_some_and(|is_drained| is_drained || sent.waits);
        assert!(sent.is_delivered || !(seems_delivered && must_arrive), "message {id} is lost");
    }
}

proptest! {
    #![proptest_config(crate::config(300))]

    #[test]
    fn a_message_is_delivered_once_or_its_sender_is_told(
        seed in any::<u64>().no_shrink(),
        rungs in prop::sample::select(&["all", "-kernel-copy", "-gpu-ipc", "staged"][..]),
        linger in prop::sample::select(&["1h", "100us"][..]),
        unexpected_limit in prop::sample::select(&["1M", "2k"][..]),
        exposures in 0..8_usize,
        victim in 0..6_usize,
    ) {
        let mut simulation = Simulation::new(3)
            .gpus(|_| SimDriver::builder().lateness(seed as u32 % 8))
            .set("rungs", rungs)
            .set("eager_limit", "4k")
            .set("join_timeout", "20ms")
            .set("linger", linger)
            .set("unexpected_limit", unexpected_limit);
        if victim < 3 {
            simulation = simulation.fault(victim, Fault::Kill, 0..400);
        }
        let log = RefCell::default();
        let outcome = simulation.run(seed, |rank| {
            let Ok(mut endpoint) = rank.join() else { return };
            endpoint.promise_past(exposures);
            let party = Party { rank, log: &log, endpoint };
            if rank.index() == 0 { party.receive_all() } else { party.send_all() }
        });
        outcome.unwrap_or_else(|failure| panic!("{failure}"));
        check(&log.borrow());
    }
}
