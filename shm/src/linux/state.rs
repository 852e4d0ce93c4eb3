//! What the switchboard knows, behind its one lock.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use super::departed::Departed;
use super::fork::Fd;
use super::line::Peer;
use super::segment::Mapping;
use super::socket::{self, Listener, Names};
use super::wire::{Greeting, Message};
use super::{futex, segment};
use crate::mailbox::Doorbell;
use crate::{Address, Arrival, Error, Job, Layout, Memory, PortOptions, Sleep, Target};

/// Messages kept for a peer that does not read. Past this, notices of released memory are
/// dropped, which leaves that memory to its lease.
const MAX_UNSENT: usize = 1024;

/// Names a port, a listener or a socket. Never used twice.
pub(super) type Key = u64;

/// The unchanging part of a port.
#[derive(Debug)]
pub(super) struct Home {
    pub key: Key,
    pub address: Address,
    pub options: PortOptions,
    pub names: Names,
    pub file: Fd,
    pub inbox: Mapping,
    pub pollable: OnceLock<Fd>,
}

impl Home {
    pub fn job(&self) -> Option<&Job> {
        self.options.job.as_ref()
    }

    pub fn ring_news(&self) {
        if let Some(how) = Doorbell::new(&self.inbox.view(), &Layout::STANDARD).ring_news() {
            self.wake(how);
        }
    }

    pub fn wake(&self, how: Sleep) {
        match (how, self.pollable.get()) {
            (Sleep::Futex, _) => futex::wake(&self.inbox.view()),
            // It fails only when the count is full, and then it is readable already.
            (Sleep::Descriptor, Some(fd)) => drop(rustix::io::write(fd, &1_u64.to_ne_bytes())),
            (Sleep::Descriptor, None) => {}
        }
    }

    /// Makes a lane ready for a new sender.
    pub fn clear_lane(&self, lane: usize) -> Result<(), Error> {
        let range = Layout::STANDARD.lane(lane);
        segment::reserve(&self.file, range.clone())
            .map_err(|error| Error::system("reserve shared memory for a lane", error))?;
        self.inbox.view().write(range.start, &vec![0; range.len()]);
        Ok(())
    }
}

#[derive(Debug)]
pub(super) struct PortState {
    pub home: Arc<Home>,
    pub arrivals: VecDeque<Arrival>,
    pub departed: Departed,
    /// Which lanes are spoken for. That of a rank stays so once the rank has joined.
    pub lanes: Vec<bool>,
    /// The socket that leads, or is about to lead, to each endpoint.
    pub by_endpoint: FxHashMap<u128, Key>,
}

impl PortState {
    pub fn post(&mut self, arrival: Arrival) {
        // Strangers must not be able to fill the queue of an endpoint that does not poll.
        if !matches!(arrival, Arrival::Turned(_)) || self.arrivals.len() < crate::MAX_LANES {
            self.arrivals.push_back(arrival);
            self.home.ring_news();
        }
    }
}

#[derive(Debug)]
pub(super) enum Stage {
    /// Accepted at this time, and waiting for a hello.
    Silent(Duration),
    /// Waiting for the answer to our hello.
    Dialling(Target),
    /// Waiting for the dialler to be ready.
    Welcomed(Arc<Peer>),
    Open(Arc<Peer>),
}

#[derive(Debug)]
pub(super) struct Socket {
    pub fd: Arc<Fd>,
    pub port: Key,
    pub stage: Stage,
    pub lane: Option<usize>,
    pub endpoint: Option<u128>,
    pub unsent: VecDeque<(Message, Option<Fd>)>,
    /// The other side has hung up.
    pub ended: bool,
    /// Our side has dropped its line.
    pub dropped: bool,
}

#[derive(Debug)]
pub(super) struct State {
    pub epoll: Arc<Fd>,
    /// What is the same in every greeting of this process.
    pub greeting: Greeting,
    pub ports: FxHashMap<Key, PortState>,
    pub listeners: FxHashMap<Key, (Key, Listener)>,
    pub sockets: FxHashMap<Key, Socket>,
    /// Listeners that are out of the epoll set until there may be descriptors again.
    pub paused: Vec<Key>,
    /// Sockets with unsent messages.
    pub clogged: Vec<Key>,
    /// Sockets with abandoned fetches.
    pub abandoned: FxHashSet<Key>,
    pub last_key: Key,
}

impl State {
    pub fn new_key(&mut self) -> Key {
        self.last_key += 1;
        self.last_key
    }

    pub fn watch(&self, fd: &Fd, key: Key) -> Result<(), Error> {
        epoll::add(&*self.epoll, fd, EventData::new_u64(key), EventFlags::IN)
            .map_err(|error| Error::system("watch a socket", error))
    }

    /// Closing is not enough: a child between its `vfork` and its `exec` holds a copy.
    pub fn unwatch(&self, fd: &Fd) {
        let _ = epoll::delete(&*self.epoll, fd);
    }

    pub fn add_socket(&mut self, port: Key, fd: Fd, stage: Stage) -> Result<Key, Error> {
        let key = self.new_key();
        self.watch(&fd, key)?;
        let (fd, unsent) = (Arc::new(fd), VecDeque::new());
        let (lane, endpoint, ended, dropped) = (None, None, false, false);
        self.sockets
            .insert(key, Socket { fd, port, stage, lane, endpoint, unsent, ended, dropped });
        Ok(key)
    }

    /// A socket and its port.
    pub fn get(&mut self, key: Key) -> Option<(&mut Socket, &mut PortState)> {
        let socket = self.sockets.get_mut(&key)?;
        let port = self.ports.get_mut(&socket.port)?;
        Some((socket, port))
    }

    /// Lets the endpoint at the other end be dialled, or dial, afresh.
    pub fn unlink(&mut self, key: Key) {
        if let Some((socket, port)) = self.get(key)
            && let Some(endpoint) = socket.endpoint.take()
        {
            port.by_endpoint.remove(&endpoint);
        }
    }

    /// Closes a socket whose other side can no longer write to its lane.
    pub fn remove(&mut self, key: Key) {
        self.unlink(key);
        let Some(socket) = self.sockets.remove(&key) else { return };
        self.unwatch(&socket.fd);
        let _ = rustix::net::shutdown(&*socket.fd, rustix::net::Shutdown::Both);
        if let Stage::Open(peer) = &socket.stage {
            // Release: pairs with the Acquire in `Line::health`.
            peer.gone.store(crate::LOST, Release);
        }
        if let (Some(port), Some(lane)) = (self.ports.get_mut(&socket.port), socket.lane) {
            let is_rank = port.home.job().is_some_and(|job| lane < job.size());
            port.lanes[lane] = is_rank && matches!(socket.stage, Stage::Open(_));
            port.offer_lane();
        }
    }

    /// Sends now, or when the peer has made room. Returns whether the service thread must retry.
    pub fn send(&mut self, key: Key, message: Message, fd: Option<Fd>) -> bool {
        let Some(socket) = self.sockets.get_mut(&key) else { return false };
        if socket.unsent.len() < MAX_UNSENT || !matches!(message, Message::Released(_)) {
            socket.unsent.push_back((message, fd));
        }
        let clogged = socket.unsent.len() == 1 && !socket.flush();
        self.clogged.extend(clogged.then_some(key));
        clogged
    }
}

impl Socket {
    /// Returns whether nothing is left to send.
    pub fn flush(&mut self) -> bool {
        while let Some((message, fd)) = self.unsent.front() {
            match socket::send(&self.fd, message, fd.as_ref().map(AsFd::as_fd).as_slice()) {
                Err(Errno::AGAIN | Errno::TOOMANYREFS | Errno::NOBUFS | Errno::NOMEM) => {
                    return false;
                }
                // Any other failure means a hang-up, which is seen by reading.
                _ => drop(self.unsent.pop_front()),
            }
        }
        true
    }
}
