//! One endpoint's inbox and listening sockets.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::handshake::{chosen_name, endpoint_name, rank_name};
use super::line::Loopback;
use super::segment::{self, Mapping};
use super::socket::{Listener, Names};
use super::state::{Home, PortState};
use super::switchboard::new_eventfd;
use super::{Switchboard, fence, futex, identity};
use crate::{
    Address, Arrival, Connection, Error, Job, Layout, MAX_LANES, Port, PortOptions, System, Target,
};

/// Beside one for each peer: the standard streams, the service thread's, and those in passing.
const SPARE_DESCRIPTORS: u64 = 16;

impl System for Arc<Switchboard> {
    fn open(&self, options: PortOptions) -> Result<Box<dyn Port>, Error> {
        let job = options.job.clone();
        check_descriptors(job.as_ref().map_or(1, Job::size))?;
        let names = Names::new(options.dir.as_deref())?;
        let endpoint = identity::random().map_err(|e| Error::system("draw an endpoint id", e))?;
        let mut listeners = vec![listen(&names, &endpoint_name(endpoint), None)?];
        if let Some(job) = &job {
            let name = rank_name(job, job.rank(), options.dir.is_none());
            listeners.push(listen(&names, &name, Some(job.taken()))?);
        }
        if let Some(name) = options.name {
            let taken = Some(Error::NameTaken(name));
            listeners.push(listen(&names, &chosen_name(name, options.dir.is_none()), taken)?);
        }

        let layout = Layout::STANDARD;
        let failed = |error| Error::system("create an inbox", error);
        let file = segment::create("nearwire-inbox", layout.bytes()).map_err(failed)?;
        let inbox = Mapping::of(&file, layout.bytes(), true).map_err(failed)?;
        let (key, address) =
            (self.lock().new_key(), Address { endpoint, machine: identity::machine() });
        let pollable = OnceLock::new();
        let home = Arc::new(Home { key, address, options, names, file, inbox, pollable });
        let port = LinuxPort { board: Arc::clone(self), home: Arc::clone(&home) };
        port.reserve(layout.header())?;
        home.clear_lane(port.own_lane())?;

        let mut state = self.lock();
        let lanes = (0..MAX_LANES).map(|lane| lane == port.own_lane()).collect();
        let (arrivals, departed, by_endpoint) = Default::default();
        state.ports.insert(key, PortState { home, arrivals, departed, lanes, by_endpoint });
        let watched = listeners.into_iter().try_for_each(|listener| {
            let listener_key = state.new_key();
            state.watch(&listener.socket, listener_key)?;
            state.listeners.insert(listener_key, (key, listener));
            Ok(())
        });
        drop(state);
        watched.map(|()| Box::new(port) as Box<dyn Port>)
    }
}

fn check_descriptors(ranks: usize) -> Result<(), Error> {
    let need = ranks as u64 + SPARE_DESCRIPTORS;
    match getrlimit(Resource::Nofile).current {
        Some(limit) if limit < need => Err(Error::Limit(format!(
            "a job of {ranks} needs {need} descriptors in each rank and the limit is {limit}; \
             raise `ulimit -n`"
        ))),
        _ => Ok(()),
    }
}

/// `taken` is the error for a name that others may want too.
fn listen(names: &Names, name: &str, mut taken: Option<Error>) -> Result<Listener, Error> {
    // A name that was just given up can live on in a child between its `vfork` and its `exec`.
    const LINGER: Duration = Duration::from_millis(250);
    const LOCKED: Duration = Duration::from_secs(10);
    let started = Instant::now();
    loop {
        match (names.listen(name), taken.take()) {
            (Ok(listener), _) => return Ok(listener),
            (Err(Errno::ADDRINUSE), Some(taken)) if started.elapsed() > LINGER => {
                return Err(taken);
            }
            (Err(Errno::WOULDBLOCK), _) if started.elapsed() > LOCKED => {
                return Err(Error::Busy("another process keeps NEARWIRE_DIR locked".to_owned()));
            }
            (Err(Errno::ADDRINUSE), kept @ Some(_)) | (Err(Errno::WOULDBLOCK), kept) => {
                taken = kept;
                std::thread::sleep(Duration::from_millis(1));
            }
            (Err(error), _) => return Err(Error::system("listen on a socket", error)),
        }
    }
}

struct LinuxPort {
    board: Arc<Switchboard>,
    home: Arc<Home>,
}

impl LinuxPort {
    fn own_lane(&self) -> usize {
        self.home.job().map_or(0, Job::rank)
    }
}

/// Through the C library: rustix finds the vDSO by itself, which crashes under Valgrind.
#[allow(unsafe_code, reason = "reads a clock")]
pub(super) fn clock(id: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable. It cannot fail for the clocks used here.
    unsafe { libc::clock_gettime(id, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

impl Port for LinuxPort {
    fn address(&self) -> Address {
        self.home.address
    }

    fn loopback(&self) -> Connection {
        Connection {
            lane: self.own_lane(),
            remote_lane: self.own_lane(),
            endpoint: self.home.address.endpoint,
            process: self.board.process,
            abilities: self.home.options.abilities,
            light_fences: false,
            inbox: self.home.inbox.view(),
            line: Arc::new(Loopback(Arc::clone(&self.home))),
        }
    }

    fn reserve(&self, range: Range<usize>) -> Result<(), Error> {
        let kib = range.len().div_ceil(1024);
        segment::reserve(&self.home.file, range)
            .map_err(|error| Error::system(format!("reserve {kib} KiB of shared memory"), error))
    }

    fn dial(&self, target: Target) -> Result<(), Error> {
        let mut state = self.board.lock();
        let dialled = self.board.dial(&mut state, self.home.key, target);
        if let (Err(Error::Absent), Target::Endpoint(id)) = (&dialled, target)
            && let Some(port) = state.ports.get_mut(&self.home.key)
            && let Some(arrival) = port.restore_endpoint(id, &self.board)
        {
            port.post(arrival);
        }
        dialled
    }

    fn arrival(&self) -> Option<Arrival> {
        let mut state = self.board.lock();
        let port = state.ports.get_mut(&self.home.key)?;
        port.restore_next(&self.board).or_else(|| port.arrivals.pop_front())
    }

    fn now(&self) -> Duration {
        clock(libc::CLOCK_MONOTONIC)
    }

    fn coarse_now(&self) -> Duration {
        clock(libc::CLOCK_MONOTONIC_COARSE)
    }

    fn yield_now(&self) {
        std::thread::yield_now();
    }

    fn sleep(&self, limit: Duration) {
        futex::wait(&self.home.inbox.view(), limit);
    }

    fn interrupt(&self) {
        self.home.ring_news();
        // Another thread may have disarmed the doorbell under the sleeper.
        futex::wake(&self.home.inbox.view());
    }

    fn descriptor(&self) -> Result<BorrowedFd<'_>, Error> {
        if let Some(fd) = self.home.pollable.get() {
            return Ok(fd.as_fd());
        }
        let fd = new_eventfd().map_err(|e| Error::system("create a pollable descriptor", e))?;
        let fd = self.home.pollable.get_or_init(|| fd);
        self.board.kick();
        Ok(fd.as_fd())
    }

    fn clear_descriptor(&self) {
        if let Some(fd) = self.home.pollable.get() {
            // It fails when it is clear already.
            let _ = rustix::io::read(fd, &mut [0; 8]);
        }
    }

    fn heavy_fence(&self) -> bool {
        fence::heavy()
    }

    fn request_chores(&self, within: Duration) {
        self.board.request_chores(within);
    }

    fn announce_release(&self, address: u64) {
        self.board.announce_release(address);
    }
}

impl Drop for LinuxPort {
    fn drop(&mut self) {
        let (mut state, port) = (self.board.lock(), self.home.key);
        for (_, (_, listener)) in
            state.listeners.extract_if(|_, it| it.0 == port).collect::<Vec<_>>()
        {
            state.unwatch(&listener.socket);
        }
        let sockets = state.sockets.iter().filter(|(_, socket)| socket.port == port);
        for key in sockets.map(|(key, _)| *key).collect::<Vec<_>>() {
            state.remove(key);
        }
        // Connections that were never taken lock the state as they drop.
        let unclaimed = state.ports.remove(&port);
        drop(state);
        drop(unclaimed);
    }
}
