//! Peers that came and went before their endpoint had taken their connection.
//!
//! The service thread copies out what such a peer has sent, and frees its lane, socket and
//! mappings. When the endpoint comes back, the copy is laid in a free lane and in a private inbox,
//! and arrives as a peer that is gone. So its records are read and checked as any others are.

use std::any::Any;
use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::task::Poll;

use rustix::io::Errno;

use super::Switchboard;
use super::heap::FarSegment;
use super::segment::Mapping;
use super::state::{Key, PortState};
use crate::mailbox::staged_ranges;
use crate::{
    Arrival, Connection, CopyError, Health, LOST, Layout, Line, Memory, Sleep, Stretches, Wake,
};

/// The bytes that one port keeps. Past this, a departed peer keeps its lane and its socket.
const MAX_SAVED: usize = 256 << 20;
/// How many are given lanes at a time.
const MAX_RESTORED: usize = 64;

#[derive(Debug, Default)]
pub(super) struct Departed {
    saved: VecDeque<Saved>,
    bytes: usize,
    restored: usize,
}

#[derive(Debug)]
struct Saved {
    endpoint: u128,
    process: u128,
    abilities: u64,
    /// Its lane, without the zeroes at the end.
    lane: Vec<u8>,
    /// The parts of its inbox that its records name, each with its offset.
    staged: Vec<(usize, Vec<u8>)>,
}

impl Saved {
    fn bytes(&self) -> usize {
        let staged = self.staged.iter().map(|part| size_of_val(part) + part.1.len());
        size_of::<Self>() + self.lane.len() + staged.sum::<usize>()
    }
}

fn copy_of(memory: &impl Memory, range: Range<usize>) -> Vec<u8> {
    let mut bytes = vec![0; range.len()];
    memory.read(range.start, &mut bytes);
    bytes
}

impl PortState {
    /// Saves what the peer on a lane has sent before it hung up, if its connection still waits to
    /// be taken. Returns that, to be dropped once the switchboard is unlocked.
    pub fn save_departed(&mut self, lane: usize) -> Option<Arrival> {
        if !self.home.options.saves_departed || self.home.job().is_some_and(|it| lane < it.size()) {
            return None;
        }
        let (at, peer) = self.arrivals.iter().enumerate().rev().find_map(|(at, it)| match it {
            Arrival::Connected(peer) if peer.lane == lane => Some((at, peer)),
            _ => None,
        })?;
        let (layout, inbox) = (Layout::STANDARD, self.home.inbox.view());
        let mut copy = copy_of(&inbox, layout.lane(lane));
        copy.truncate(copy.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1));
        copy.shrink_to_fit();
        let staged = staged_ranges(&inbox, &layout, lane).into_iter();
        let staged = staged.map(|range| (range.start, copy_of(&peer.inbox, range))).collect();
        let Connection { endpoint, process, abilities, .. } = *peer;
        let saved = Saved { endpoint, process, abilities, lane: copy, staged };
        self.departed.bytes =
            Some(self.departed.bytes + saved.bytes()).filter(|bytes| *bytes <= MAX_SAVED)?;
        self.departed.saved.push_back(saved);
        self.arrivals.remove(at)
    }

    /// The next saved peer, unless enough of them are being read.
    pub fn restore_next(&mut self, board: &Arc<Switchboard>) -> Option<Arrival> {
        (self.departed.restored < MAX_RESTORED).then(|| self.restore(0, board))?
    }

    /// A saved peer out of its turn, for an endpoint that wants its number.
    pub fn restore_endpoint(&mut self, id: u128, board: &Arc<Switchboard>) -> Option<Arrival> {
        self.restore(self.departed.saved.iter().rposition(|it| it.endpoint == id)?, board)
    }

    /// With no lane or no memory to be had, it stays saved.
    fn restore(&mut self, at: usize, board: &Arc<Switchboard>) -> Option<Arrival> {
        self.departed.saved.get(at)?;
        let inbox = Arc::new(Mapping::private(Layout::STANDARD.bytes()).ok()?);
        let lane = self.take_lane(None).ok()?;
        let saved = self.departed.saved.remove(at)?;
        self.departed.bytes -= saved.bytes();
        self.departed.restored += 1;
        self.home.inbox.view().write(Layout::STANDARD.lane(lane).start, &saved.lane);
        saved.staged.iter().for_each(|(at, bytes)| inbox.view().write(*at, bytes));
        Some(Arrival::Connected(Connection {
            lane,
            remote_lane: 0,
            endpoint: saved.endpoint,
            process: saved.process,
            abilities: saved.abilities,
            light_fences: false,
            inbox: inbox.view(),
            line: Arc::new(DeadLine { inbox, board: Arc::clone(board), port: self.home.key, lane }),
        }))
    }

    /// A lane has become free, which a saved peer may be waiting for.
    pub fn offer_lane(&self) {
        if !self.departed.saved.is_empty() {
            self.home.ring_news();
        }
    }
}

/// The line to a restored peer. Dropping it takes the switchboard's lock.
struct DeadLine {
    inbox: Arc<Mapping>,
    board: Arc<Switchboard>,
    port: Key,
    lane: usize,
}

impl Wake for DeadLine {
    fn wake(&self, _: Sleep) {}
}

#[allow(unsafe_code, reason = "the trait's copies are unsafe, though these touch nothing")]
impl Line for DeadLine {
    fn loss_words(&self) -> [&AtomicU64; 2] {
        static GONE: AtomicU64 = AtomicU64::new(LOST);
        [&GONE; 2]
    }

    fn health(&self) -> Health {
        Health::Gone
    }

    unsafe fn read(&self, _: Stretches<'_>) -> Result<(), CopyError> {
        Err(CopyError { call: "process_vm_readv", source: Errno::SRCH.into() })
    }

    unsafe fn write(&self, _: Stretches<'_>) -> Result<(), CopyError> {
        Err(CopyError { call: "process_vm_writev", source: Errno::SRCH.into() })
    }

    fn fetch(&self, _: u64) -> Poll<io::Result<OwnedFd>> {
        Poll::Ready(Err(Errno::SRCH.into()))
    }

    fn keep_inbox(&self) -> Box<dyn Any + Send> {
        Box::new(Arc::clone(&self.inbox))
    }

    fn open_heap(&self, _: u8) -> Poll<io::Result<FarSegment>> {
        Poll::Ready(Err(Errno::SRCH.into()))
    }

    fn hang_up(&self) {}
}

impl Drop for DeadLine {
    fn drop(&mut self) {
        if let Some(port) = self.board.lock().ports.get_mut(&self.port) {
            port.lanes[self.lane] = false;
            port.departed.restored -= 1;
            port.offer_lane();
        }
    }
}
