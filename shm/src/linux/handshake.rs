//! Hello, welcome, ready: how two ports become connected.
//!
//! Each side sets a lane aside for the other and passes its inbox and life word. A dial that
//! fails at any step leaves no trace on the other side, so it can simply be made again.

use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::io::Errno;

use super::fork::Fd;
use super::line::Peer;
use super::state::{Key, PortState, Stage, State};
use super::wire::{Greeting, Message, VERSION};
use super::{Switchboard, identity, socket};
use crate::{Arrival, Error, Job, Layout, MAX_LANES, Name, Target};

pub(super) fn endpoint_name(endpoint: u128) -> String {
    format!("nw-{endpoint:032x}")
}

pub(super) fn rank_name(job: &Job, rank: usize, is_abstract: bool) -> String {
    per_user(format!("nw-{:032x}-{rank}", job.id()), is_abstract)
}

pub(super) fn chosen_name(name: Name, is_abstract: bool) -> String {
    per_user(format!("nw-{:032x}-name", name.id), is_abstract)
}

/// Abstract names are shared by all users, so each user gets their own.
fn per_user(name: String, is_abstract: bool) -> String {
    if is_abstract { format!("{name}-{}", rustix::process::geteuid().as_raw()) } else { name }
}

fn other_version(theirs: u32) -> Error {
    Error::Refused(format!(
        "the other process speaks version {theirs} of nearwire's wire format and this one version \
         {VERSION}; use the same release in both"
    ))
}

fn no_descriptors() -> Error {
    Error::Busy("a process has run out of descriptors; raise `ulimit -n`".to_owned())
}

/// Checks who is at the other end of a socket, and returns its pid.
pub(super) fn admit(fd: &Fd) -> Result<i32, Error> {
    let who = socket::credentials(fd).map_err(|e| Error::system("read a peer's user id", e))?;
    identity::check_user(who.uid).map_err(Error::Refused)?;
    Ok(who.pid)
}

impl PortState {
    /// Sets aside a rank's own lane, or else the lowest that is free.
    pub fn take_lane(&mut self, rank: Option<usize>) -> Result<usize, Error> {
        let first = self.home.job().map_or(1, Job::size);
        let lane = rank.or_else(|| (first..MAX_LANES).find(|lane| !self.lanes[*lane]));
        let lane = lane.ok_or_else(|| {
            Error::Limit(format!("an endpoint has at most {} peers at a time", MAX_LANES - 1))
        })?;
        self.home.clear_lane(lane)?;
        self.lanes[lane] = true;
        Ok(lane)
    }
}

impl Switchboard {
    pub(super) fn dial(&self, state: &mut State, port: Key, target: Target) -> Result<(), Error> {
        let Some(known) = state.ports.get(&port) else { return Err(Error::Absent) };
        let home = Arc::clone(&known.home);
        let (name, rank, endpoint) = match (target, home.job()) {
            (Target::Endpoint(id), _) if known.by_endpoint.contains_key(&id) => return Ok(()),
            (Target::Endpoint(id), _) => (endpoint_name(id), None, Some(id)),
            (Target::Rank(rank), Some(job)) if rank < job.size() => {
                if known.lanes[rank] {
                    return Ok(());
                }
                (rank_name(job, rank, home.options.dir.is_none()), Some(rank), None)
            }
            (Target::Rank(rank), _) => return Err(Error::Invalid(format!("no rank {rank}"))),
            (Target::Name(name), _) => (chosen_name(name, home.options.dir.is_none()), None, None),
        };
        let fd = home.names.connect(&name).map_err(|error| match error {
            Errno::CONNREFUSED | Errno::NOENT => Error::Absent,
            Errno::AGAIN => Error::Busy("the other process is not accepting connections".into()),
            _ => Error::system("connect to a peer's socket", error),
        })?;
        admit(&fd)?;
        let key = state.add_socket(port, fd, Stage::Dialling(target))?;
        if let Target::Name(_) = target {
            if state.send(key, Message::Who, None) {
                self.kick();
            }
            return Ok(());
        }
        self.greet(state, key, rank, endpoint, Message::Hello).inspect_err(|_| state.remove(key))
    }

    /// Sets a lane aside for the other end of a socket, and sends it our greeting.
    fn greet(
        &self,
        state: &mut State,
        key: Key,
        rank: Option<usize>,
        endpoint: Option<u128>,
        wrap: fn(Greeting) -> Message,
    ) -> Result<(), Error> {
        let mut greeting = state.greeting;
        let (socket, port) = state.get(key).ok_or(Error::Absent)?;
        let lane = port.take_lane(rank)?;
        (socket.lane, socket.endpoint) = (Some(lane), endpoint);
        port.by_endpoint.extend(endpoint.map(|endpoint| (endpoint, key)));
        let home = &port.home;
        (greeting.endpoint, greeting.lane) = (home.address.endpoint, lane as u32);
        greeting.abilities = home.options.abilities;
        if let Some(job) = home.job().filter(|_| rank.is_some()) {
            (greeting.job, greeting.rank) = (job.id(), job.rank() as u32);
            greeting.size = job.size() as u32;
        }
        let fds = [home.file.as_fd(), self.life.file.as_fd()];
        match socket::send(&socket.fd, &wrap(greeting), &fds) {
            // If it has hung up, reading finds out why.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
            Err(Errno::TOOMANYREFS) => {
                Err(Error::Busy("too many descriptors are in flight".into()))
            }
            Err(error) => Err(Error::system("greet a peer", error)),
        }
    }

    /// Handles a message on a socket that is not yet open.
    pub(super) fn shake(
        self: &Arc<Self>,
        state: &mut State,
        key: Key,
        message: Option<(Message, Option<Vec<Fd>>)>,
    ) {
        let Some(socket) = state.sockets.get(&key) else { return };
        match (&socket.stage, message) {
            (Stage::Silent(_), Some((Message::Hello(hello), fds))) => {
                if let Err(error) = self.welcome(state, key, &hello, fds) {
                    turn_away(state, key, error);
                }
            }
            (Stage::Silent(_), Some((Message::Who, _))) => {
                if let Some(id) = state.get(key).map(|(_, port)| port.home.address.endpoint) {
                    state.send(key, Message::Id(id), None);
                }
                state.remove(key);
            }
            (Stage::Silent(_), Some((Message::Mismatch(theirs), _))) => {
                turn_away(state, key, other_version(theirs));
            }
            (Stage::Welcomed(peer), Some((Message::Ready, _))) => {
                let peer = Arc::clone(peer);
                self.establish(state, key, peer);
            }
            (&Stage::Dialling(target), answer) => {
                if let Err(error) = self.take_answer(state, key, target, answer) {
                    if let Some((_, port)) = state.get(key) {
                        port.post(Arrival::Failed(target, error));
                    }
                    state.remove(key);
                }
            }
            _ => state.remove(key),
        }
    }

    fn welcome(
        &self,
        state: &mut State,
        key: Key,
        hello: &Greeting,
        fds: Option<Vec<Fd>>,
    ) -> Result<(), Error> {
        let (socket, port) = state.get(key).ok_or(Error::Absent)?;
        let fd = Arc::clone(&socket.fd);
        let rank = (hello.job != 0).then(|| check_rank(port, hello)).transpose()?;
        let ours = port.home.address.endpoint;
        if let Some(&other) = port.by_endpoint.get(&hello.endpoint) {
            // When two dial each other at once, the dial of the lower id goes on.
            let stage = state.sockets.get(&other).map(|other| &other.stage);
            match stage {
                Some(Stage::Dialling(_)) if hello.endpoint < ours => state.remove(other),
                _ => {
                    state.send(key, Message::Crossed, None);
                    state.remove(key);
                    return Ok(());
                }
            }
        }
        let peer = meet(self.process, fd, hello, fds)?;
        self.greet(state, key, rank, Some(hello.endpoint), Message::Welcome)?;
        state.get(key).ok_or(Error::Absent)?.0.stage = Stage::Welcomed(peer);
        Ok(())
    }

    fn take_answer(
        self: &Arc<Self>,
        state: &mut State,
        key: Key,
        target: Target,
        answer: Option<(Message, Option<Vec<Fd>>)>,
    ) -> Result<(), Error> {
        let (socket, port) = state.get(key).ok_or(Error::Absent)?;
        let (welcome, fds) = match (answer, target, port.home.job()) {
            (Some((Message::Id(endpoint), _)), Target::Name(name), _) => {
                port.post(Arrival::Found(name, endpoint));
                state.remove(key);
                return Ok(());
            }
            (Some((Message::Welcome(welcome), fds)), ..) if socket.lane.is_some() => (welcome, fds),
            (Some((Message::Mismatch(theirs), _)), ..) => return Err(other_version(theirs)),
            (Some((Message::Busy(why), _)), ..) => return Err(Error::Busy(why)),
            (Some((Message::Refused(why), _)), ..) => {
                return Err(Error::Refused(format!("the other endpoint refused, saying: {why}")));
            }
            (Some((Message::OtherSize(theirs), _)), Target::Rank(rank), Some(job)) => {
                return Err(Error::SizeMismatch {
                    ours: job.size(),
                    rank,
                    theirs: theirs as usize,
                });
            }
            (Some((Message::Crossed, _)), ..) => {
                return Err(Error::Busy("the other endpoint is still busy with us".into()));
            }
            _ => return Err(Error::Busy("the other process hung up while connecting".into())),
        };
        let peer = meet(self.process, Arc::clone(&socket.fd), &welcome, fds)?;
        if socket.endpoint.is_none() && !port.by_endpoint.contains_key(&welcome.endpoint) {
            socket.endpoint = Some(welcome.endpoint);
            port.by_endpoint.insert(welcome.endpoint, key);
        }
        state.send(key, Message::Ready, None);
        self.establish(state, key, peer);
        Ok(())
    }

    fn establish(self: &Arc<Self>, state: &mut State, key: Key, peer: Arc<Peer>) {
        if let Some((socket, port)) = state.get(key)
            && let Some(lane) = socket.lane
        {
            socket.stage = Stage::Open(Arc::clone(&peer));
            port.post(Arrival::Connected(peer.connection(self, key, lane)));
        }
    }
}

/// Checks a greeting and maps what came with it.
fn meet(
    process: u128,
    fd: Arc<Fd>,
    greeting: &Greeting,
    fds: Option<Vec<Fd>>,
) -> Result<Arc<Peer>, Error> {
    let refused = |why: &str| Err(Error::Refused(why.to_owned()));
    if greeting.layout != Layout::STANDARD.fingerprint() {
        return refused("the two inboxes differ in layout; use the same release in both processes");
    }
    let fds = fds.ok_or_else(no_descriptors)?;
    let ([inbox, life], ..MAX_LANES) = (&fds[..], greeting.lane as usize) else {
        return refused("the other process's greeting is malformed");
    };
    let pid = socket::credentials(&fd).map_or(0, |who| who.pid);
    // The layer above takes a peer's word that it is this very process, and copies directly.
    if greeting.process == process && pid != rustix::process::getpid().as_raw_nonzero().get() {
        return refused("the other process claims to be this one");
    }
    let peer = Peer::new(fd, *greeting, pid, inbox, life);
    peer.map(Arc::new).map_err(|error| Error::system("map a peer's inbox", error))
}

fn check_rank(port: &PortState, hello: &Greeting) -> Result<usize, Error> {
    let (rank, theirs) = (hello.rank as usize, hello.size as usize);
    let job = port.home.job().filter(|job| job.id() == hello.job);
    let job = job.ok_or_else(|| Error::Refused("this endpoint is not in that job".into()))?;
    if rank < job.size() && port.lanes[rank] {
        let ours = job.rank();
        return Err(Error::Busy(format!(
            "rank {ours} has already met a rank {rank}, so it belongs to an earlier job of this name"
        )));
    }
    if theirs != job.size() {
        return Err(Error::SizeMismatch { ours: job.size(), rank, theirs });
    }
    if !(job.rank() + 1..job.size()).contains(&rank) {
        return Err(Error::Refused(format!("rank {rank} may not dial rank {}", job.rank())));
    }
    Ok(rank)
}

/// Tells both the dialler and our endpoint why a dial to us has failed.
pub(super) fn turn_away(state: &mut State, key: Key, error: Error) {
    let answer = match &error {
        Error::SizeMismatch { ours, .. } => Message::OtherSize(*ours as u32),
        Error::Busy(why) => Message::Busy(why.clone()),
        other => Message::Refused(other.to_string()),
    };
    // The answer goes first, because our endpoint may exit on hearing of this.
    state.send(key, answer, None);
    if let Some((_, port)) = state.get(key) {
        port.post(Arrival::Turned(error));
    }
    state.remove(key);
}
