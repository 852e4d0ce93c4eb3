//! A connected peer, and an endpoint's connection to itself.
#![allow(unsafe_code, reason = "passes on the kernel copy")]

use std::any::Any;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::task::Poll;

use rustix::net::{Shutdown, shutdown};

use super::fork::Fd;
use super::heap::{self, FarSegment};
use super::kernel_copy::Remote;
use super::life::Pulse;
use super::segment::Mapping;
use super::state::{Home, Key};
use super::wire::{Greeting, Message};
use super::{Switchboard, futex, lock, socket};
use crate::{Connection, CopyError, Health, Layout, Line, Sleep, Stretch, Stretches, Wake};

/// Answers kept for an endpoint that has not come for them. Older ones are fetched again.
const MAX_ANSWERS: usize = 16;
/// How long an abandoned one is kept, for a receive that has timed out and is made again.
const ABANDONED_TICKS: u32 = 12;

/// One descriptor that we have asked for.
#[derive(Debug)]
pub(super) struct Fetch {
    pub token: u64,
    pub answer: Option<io::Result<Fd>>,
    /// The times that it came while this process had no room for it.
    pub dropped: u32,
    /// Set once it is abandoned.
    ticks_left: Option<u32>,
}

/// What the service thread and the endpoint share about a peer.
#[derive(Debug)]
pub(super) struct Peer {
    socket: Arc<Fd>,
    pub greeting: Greeting,
    inbox: Arc<Mapping>,
    pub pulse: Pulse,
    memory: Remote,
    pub gone: AtomicU64,
    /// Whether a sleeping event loop has been told that the pulse has stopped.
    pub mourned: AtomicBool,
    pub fetches: Mutex<Vec<Fetch>>,
}

impl Peer {
    pub fn new(
        socket: Arc<Fd>,
        greeting: Greeting,
        pid: i32,
        inbox: &Fd,
        life: &Fd,
    ) -> io::Result<Self> {
        Ok(Self {
            socket,
            inbox: Arc::new(Mapping::of(inbox, Layout::STANDARD.bytes(), true)?),
            pulse: Pulse::new(life)?,
            memory: Remote { pid, token_address: greeting.token_address, token: greeting.token },
            greeting,
            gone: AtomicU64::new(0),
            mourned: AtomicBool::new(false),
            fetches: Mutex::default(),
        })
    }

    /// Ages the abandoned fetches by one tick, and returns whether any is left.
    pub fn age_fetches(&self) -> bool {
        let mut fetches = lock(&self.fetches);
        fetches.retain_mut(|fetch| {
            fetch.ticks_left = fetch.ticks_left.map(|left| left - 1);
            fetch.ticks_left != Some(0)
        });
        fetches.iter().any(|fetch| fetch.ticks_left.is_some())
    }

    pub fn connection(
        self: Arc<Self>,
        board: &Arc<Switchboard>,
        key: Key,
        lane: usize,
    ) -> Connection {
        let greeting = self.greeting;
        Connection {
            lane,
            remote_lane: greeting.lane as usize,
            endpoint: greeting.endpoint,
            process: greeting.process,
            abilities: greeting.abilities,
            light_fences: board.light_fences && greeting.light_fences != 0,
            inbox: self.inbox.view(),
            line: Arc::new(PeerLine { peer: self, board: Arc::clone(board), key }),
        }
    }
}

/// Dropping it takes the switchboard's lock.
struct PeerLine {
    peer: Arc<Peer>,
    board: Arc<Switchboard>,
    key: Key,
}

impl PeerLine {
    /// [`Line::fetch`], with the descriptor still kept from forked children.
    fn fetch_kept(&self, token: u64) -> Poll<io::Result<Fd>> {
        let mut fetches = lock(&self.peer.fetches);
        if let Some(at) = fetches.iter().position(|fetch| fetch.token == token) {
            fetches[at].ticks_left = None;
            let Some(answer) = fetches[at].answer.take() else { return Poll::Pending };
            fetches.remove(at);
            return Poll::Ready(answer);
        }
        if fetches.len() >= MAX_ANSWERS {
            match fetches.iter().position(|fetch| fetch.answer.is_some()) {
                Some(unclaimed) => drop(fetches.remove(unclaimed)),
                None => return Poll::Pending,
            }
        }
        fetches.push(Fetch { token, answer: None, dropped: 0, ticks_left: None });
        drop(fetches);
        self.board.send(self.key, Message::Fetch(token));
        Poll::Pending
    }
}

impl Wake for PeerLine {
    fn wake(&self, how: Sleep) {
        match how {
            Sleep::Futex => futex::wake(&self.peer.inbox.view()),
            Sleep::Descriptor => {
                if socket::send(&self.peer.socket, &Message::Wake, &[]).is_err() {
                    self.board.send(self.key, Message::Wake);
                }
            }
        }
    }
}

impl Line for PeerLine {
    fn loss_words(&self) -> [&AtomicU64; 2] {
        [&self.peer.gone, self.peer.pulse.word()]
    }

    fn health(&self) -> Health {
        // Acquire: pairs with the Release of the service thread, which saw the hang-up.
        if self.peer.gone.load(Acquire) != 0 {
            Health::Gone
        } else if self.peer.pulse.has_stopped() {
            Health::Dying
        } else {
            Health::Alive
        }
    }

    unsafe fn read(&self, stretches: Stretches<'_>) -> Result<(), CopyError> {
        // SAFETY: the same contract.
        unsafe { self.peer.memory.read(stretches) }
    }

    unsafe fn write(&self, stretches: Stretches<'_>) -> Result<(), CopyError> {
        // SAFETY: the same contract.
        unsafe { self.peer.memory.write(stretches) }
    }

    fn fetch(&self, token: u64) -> Poll<io::Result<OwnedFd>> {
        self.fetch_kept(token).map_ok(Fd::into_owned)
    }

    fn abandon_fetches(&self) {
        for fetch in lock(&self.peer.fetches).iter_mut() {
            fetch.ticks_left.get_or_insert(ABANDONED_TICKS);
        }
        let mut state = self.board.lock();
        if state.abandoned.insert(self.key) {
            self.board.kick();
        }
    }

    fn keep_inbox(&self) -> Box<dyn Any + Send> {
        Box::new(Arc::clone(&self.peer.inbox))
    }

    fn open_heap(&self, segment: u8) -> Poll<io::Result<FarSegment>> {
        self.fetch_kept(heap::token(segment)).map(|file| FarSegment::map(file?))
    }

    fn hang_up(&self) {
        self.board.lock().unlink(self.key);
        // It fails only if the peer has closed already.
        let _ = shutdown(&*self.peer.socket, Shutdown::Write);
    }
}

impl Drop for PeerLine {
    fn drop(&mut self) {
        self.hang_up();
        let mut state = self.board.lock();
        // The lane is not free until the peer has hung up too.
        if state.sockets.get_mut(&self.key).is_some_and(|socket| {
            socket.dropped = true;
            socket.ended
        }) {
            state.remove(self.key);
        }
    }
}

/// An endpoint's line to itself.
pub(super) struct Loopback(pub Arc<Home>);

impl Wake for Loopback {
    fn wake(&self, how: Sleep) {
        self.0.wake(how);
    }
}

impl Line for Loopback {
    fn health(&self) -> Health {
        Health::Alive
    }

    unsafe fn read(&self, stretches: Stretches<'_>) -> Result<(), CopyError> {
        // SAFETY: both buffers are this process's own, and held for the transfer.
        stretches.for_each(|it| unsafe {
            std::ptr::copy(it.remote as *const u8, it.local as *mut u8, it.len as usize)
        });
        Ok(())
    }

    unsafe fn write(&self, stretches: Stretches<'_>) -> Result<(), CopyError> {
        let mut back = stretches.map(|it| Stretch { remote: it.local, local: it.remote, ..it });
        // SAFETY: as above.
        unsafe { self.read(&mut back) }
    }

    fn fetch(&self, token: u64) -> Poll<io::Result<OwnedFd>> {
        Poll::Ready(self.0.options.agent.descriptor(token).map_err(io::Error::other))
    }

    fn open_heap(&self, segment: u8) -> Poll<io::Result<FarSegment>> {
        Poll::Ready(FarSegment::own(segment))
    }

    fn keep_inbox(&self) -> Box<dyn Any + Send> {
        Box::new(Arc::clone(&self.0))
    }

    fn hang_up(&self) {}
}
