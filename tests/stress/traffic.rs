//! Checked messages on every rung, both ways between a rank and each rank of its job.
//!
//! A buffer is poisoned the moment that it is handed back, and must still be so at its next use.
//! A late write spoils the poison, and a late read delivers it.
#![allow(unsafe_code, reason = "hands raw pointers to the library")]

use std::collections::VecDeque;
use std::ops::DerefMut;
use std::sync::Arc;
use std::time::Duration;

use nearwire::sim::{Allocator, GpuRuntime, SimDriver};
use nearwire::{Endpoint, Error, ErrorKind, RawBuffer, Request, Status, from, to};

use self::Kind::{Gpu, Heap, Host};
use crate::measure::{agreed, now};
use crate::support::{Rank, assert_pattern, pattern};

const POISON: u8 = 0xdd;
const SENDS_AT_ONCE: usize = 3;
/// The user data of the message that ends a stream.
const LAST: u32 = 1;

#[derive(Clone, Copy)]
enum Kind {
    Host,
    Heap,
    Gpu(Allocator),
}

/// Messages take these in turn: the sender's memory, the receiver's, and the length.
const SHAPES: [(Kind, Kind, usize); 11] = [
    (Host, Host, 24),
    (Host, Host, 600_000),
    (Gpu(Allocator::Device), Gpu(Allocator::Device), 100_000),
    (Host, Host, 9000),
    (Heap, Heap, 400_000),
    (Gpu(Allocator::Pool), Gpu(Allocator::Pool), 150_000),
    (Host, Host, 70_000),
    (Gpu(Allocator::VmmPrivate), Gpu(Allocator::Vmm), 30_000),
    (Host, Gpu(Allocator::Device), 700),
    (Host, Heap, 50_000),
    (Gpu(Allocator::Pool), Host, 40_000),
];
/// A stream that has carried this many messages has had every shape.
pub const ROUND: usize = SHAPES.len();

struct Block {
    driver: Arc<SimDriver>,
    /// Empty for device memory.
    host: Box<dyn DerefMut<Target = [u8]>>,
    address: u64,
    len: usize,
    poisoned: bool,
}

impl Block {
    fn new(driver: &Arc<SimDriver>, endpoint: &Endpoint, kind: Kind, len: usize) -> Self {
        let mut host: Box<dyn DerefMut<Target = [u8]>> = match kind {
            Host => Box::new(vec![0; len]),
            Heap => Box::new(endpoint.alloc(len).unwrap()),
            Gpu(_) => Box::new(Vec::new()),
        };
        let address = match kind {
            Gpu(allocator) => driver.alloc(allocator, len as u64).unwrap(),
            Host | Heap => host.as_mut_ptr() as u64,
        };
        Self { driver: driver.clone(), host, address, len, poisoned: false }
    }

    fn write(&mut self, bytes: &[u8]) {
        match self.host.is_empty() {
            true => self.driver.write(self.address, bytes).unwrap(),
            false => self.host.copy_from_slice(bytes),
        }
    }

    fn read(&self) -> Vec<u8> {
        match self.host.is_empty() {
            true => self.driver.read_vec(self.address, self.len).unwrap(),
            false => self.host.to_vec(),
        }
    }

    fn poison(&mut self) {
        self.write(&vec![POISON; self.len]);
        self.poisoned = true;
    }

    fn check_poison(&self) {
        let intact = !self.poisoned || self.read() == vec![POISON; self.len];
        assert!(intact, "a buffer of {} bytes was written after it was handed back", self.len);
    }

    fn raw(&self) -> RawBuffer {
        // SAFETY: a block outlives the endpoint, and is touched only between its operations.
        unsafe { RawBuffer::new(self.address as _, self.len) }
    }
}

/// One direction between this rank and one peer.
struct Stream {
    /// The number of its first message, which picks that one's shape and bytes.
    first: usize,
    ended: usize,
    pending: VecDeque<Request<RawBuffer>>,
    closed: bool,
    blocks: Vec<Block>,
}

impl Stream {
    fn next(&mut self) -> (u64, &mut Block) {
        let number = self.first + self.ended + self.pending.len();
        let block = &mut self.blocks[number % ROUND];
        block.check_poison();
        (number as u64, block)
    }

    /// Takes the oldest operation if it has ended, and checks the bytes of a success.
    fn collect(&mut self, endpoint: &mut Endpoint) -> Option<Result<Status, Error>> {
        let result = endpoint.test(self.pending.front_mut()?)?;
        drop(self.pending.pop_front());
        let number = self.first + self.ended;
        let block = &mut self.blocks[number % ROUND];
        if let Ok(status) = &result {
            assert_eq!(status.len(), block.len);
            assert_pattern(&block.read(), number as u64);
        }
        block.poison();
        // A cancelled receive leaves its message for the next.
        self.ended +=
            usize::from(!result.as_ref().is_err_and(|it| it.kind() == ErrorKind::Cancelled));
        Some(result)
    }
}

pub struct Traffic {
    pub endpoint: Endpoint,
    driver: Arc<SimDriver>,
    /// By peer: to it, and from it.
    streams: Vec<[Stream; 2]>,
    /// The peer that was lost, and when that was first heard.
    pub lost: Option<(usize, u64)>,
}

impl Traffic {
    pub fn join(rank: &Rank) -> Self {
        let driver = SimDriver::builder().build();
        let builder = rank.builder().simulated_gpu(driver.clone()).set("gpu_bounce_min", "128k");
        let endpoint = builder.open().unwrap();
        let stream = |peer: usize, inbound: bool| {
            let block = |(source, target, len)| {
                Block::new(&driver, &endpoint, if inbound { target } else { source }, len)
            };
            let first = agreed(rank, if inbound { (peer, rank.rank) } else { (rank.rank, peer) });
            let blocks = SHAPES.map(block).into();
            Stream { first, ended: 0, pending: VecDeque::new(), closed: false, blocks }
        };
        let streams =
            (0..rank.size).map(|peer| [stream(peer, false), stream(peer, true)]).collect();
        Self { endpoint, driver, streams, lost: None }
    }

    /// The messages that have ended with a peer, in the slower direction.
    pub fn exchanged(&self, peer: usize) -> usize {
        self.streams[peer].iter().map(|stream| stream.ended).min().unwrap()
    }

    /// Cancels the receive from a peer. It is posted again by the first `step` after it has ended.
    pub fn cancel_receive(&mut self, peer: usize) {
        self.streams[peer][1].pending.iter().for_each(|it| self.endpoint.cancel(it).unwrap());
    }

    /// Whether a cancelled receive is still waiting for a copy that the peer has claimed.
    pub fn is_receive_held(&mut self, peer: usize) -> bool {
        let wait = |it| self.endpoint.wait_for(it, Duration::from_millis(5)).is_none();
        self.streams[peer][1].pending.iter_mut().any(wait)
    }

    pub fn step(&mut self) {
        self.advance(false);
    }

    fn advance(&mut self, closing: bool) {
        let (endpoint, mut moved) = (&mut self.endpoint, false);
        for (peer, [outbound, inbound]) in self.streams.iter_mut().enumerate() {
            if !outbound.closed && outbound.pending.len() < SENDS_AT_ONCE {
                let (number, block) = outbound.next();
                block.write(&pattern(number, block.len));
                let request =
                    endpoint.isend(block.raw(), to(peer).data(if closing { LAST } else { 0 }));
                outbound.pending.push_back(request);
                outbound.closed = closing;
            }
            if !inbound.closed && inbound.pending.is_empty() {
                let request = endpoint.irecv(inbound.next().1.raw(), from(peer).tag(0));
                inbound.pending.push_back(request);
            }
            for stream in [outbound, inbound] {
                let Some(result) = stream.collect(endpoint) else { continue };
                moved = true;
                match result {
                    Ok(status) => stream.closed |= status.data() == LAST,
                    Err(error) if error.kind() == ErrorKind::Cancelled => {}
                    Err(error) => {
                        assert_eq!(
                            (error.kind(), error.peer()),
                            (ErrorKind::PeerLost, Some(peer)),
                            "{error}"
                        );
                        assert_eq!(self.lost.get_or_insert((peer, now())).0, peer, "{error}");
                        stream.closed = true;
                    }
                }
            }
        }
        if !moved {
            // Waits in the library for a moment, which leaves the core to the other ranks.
            let idle = from(endpoint.rank()).tag(u64::MAX).timeout(Duration::from_micros(100));
            assert_eq!(endpoint.peek(idle).unwrap_err().kind(), ErrorKind::TimedOut);
        }
    }

    /// Ends every stream, once its peer has too or is lost.
    pub fn finish(&mut self) {
        while self.streams.iter().flatten().any(|it| !it.closed || !it.pending.is_empty()) {
            self.advance(true);
        }
    }

    /// Closes the endpoint, and checks that the buffers are untouched and the GPU is let go of.
    pub fn close(self) {
        drop(self.endpoint);
        self.streams
            .iter()
            .flatten()
            .flat_map(|stream| &stream.blocks)
            .for_each(Block::check_poison);
        assert_eq!(self.driver.live(), Default::default());
    }
}
