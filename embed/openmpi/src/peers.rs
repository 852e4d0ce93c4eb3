//! Peers: which ranks are ours, and how they leave.

use std::ffi::{CString, c_int, c_void};
use std::fmt::Display;
use std::sync::Once;
use std::time::Duration;

use nearwire::link::Event;
use nearwire::{Address, Error, ErrorKind, MAX_RANKS};

use crate::abi::{self, Endpoint, ErrorCallback, Module, Name, Proc};
use crate::component::module;
use crate::host::{self, Host, Series};
use crate::progress::Upcall;
use crate::rdma::Landing;
use crate::send::label;
use crate::state::{self, Btl};
use crate::{report, tcp};

/// How long the launcher is given to end the job over a rank's death. It knows that rank's exit
/// status or signal, which our own abort would hide, and it may take two seconds over its killing.
const LAUNCHER_FIRST: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Peer {
    /// Known once Open MPI has added it. Its records may come sooner.
    name: Option<Name>,
    /// Null once Open MPI has deleted it.
    process: *mut Proc,
    has_said_goodbye: bool,
    /// Whether its death has been reported.
    is_mourned: bool,
    pub landing: Landing,
}

/// The peers that have sent us a fragment.
///
/// The link cannot tell a peer that has closed from one that has died, so a rank says goodbye. One
/// that has sent nothing does not, or its counters would show traffic that nearwire never carried.
pub struct Heard(Box<[usize; MAX_RANKS]>);

impl Heard {
    pub fn new() -> Self {
        Self(Box::new([usize::MAX; MAX_RANKS]))
    }

    #[inline(always)]
    pub fn note(&mut self, peer: usize) {
        self.0[peer % MAX_RANKS] = peer;
    }

    fn has(&self, peer: usize) -> bool {
        self.0[peer % MAX_RANKS] == peer
    }
}

/// Connects to those of the processes that are on this machine. `reachable` may be null.
pub unsafe extern "C" fn add_procs(
    _: *mut Module,
    count: usize,
    processes: *const *mut Proc,
    endpoints: *mut Endpoint,
    reachable: *mut c_void,
) -> c_int {
    let Ok(host) = host::find() else { return abi::ERROR };
    let is_first = state::with(|btl| !std::mem::replace(&mut btl.is_chosen, true));
    if is_first == Some(true) && host.series == Series::V5 {
        // SAFETY: the first processes come while the PML starts, which is after the BTLs.
        unsafe { tcp::screen(host) };
    }
    for index in 0..count {
        // SAFETY: both arrays, and the bitmap if there is one, have `count` entries.
        unsafe {
            let process = *processes.add(index);
            let Some(peer) = connect(host, process) else { continue };
            *endpoints.add(index) = Endpoint::of(peer);
            if !reachable.is_null() {
                (host.set_bit)(reachable, index as c_int);
            }
        }
    }
    abi::SUCCESS
}

/// # Safety
/// The process must be one of Open MPI's.
unsafe fn connect(host: &Host, process: *mut Proc) -> Option<usize> {
    static DECLINED: Once = Once::new();
    // SAFETY: the caller's promise.
    let (name, locality) = unsafe { ((*process).name, (*process).locality) };
    let ours = host.name();
    if name == ours || locality & abi::PROC_ON_NODE != abi::PROC_ON_NODE {
        return None;
    }
    let why = match host.modex.look_up(name, name.job == ours.job) {
        // Another job need not have been started with nearwire.
        None if name.job != ours.job => return None,
        None => "that rank has not started the BTL".to_owned(),
        Some(bytes) => match state::with(|btl| btl.connect(&bytes, name, process))? {
            Ok(peer) => return Some(peer),
            Err(error) => error.to_string(),
        },
    };
    DECLINED.call_once(|| {
        let theirs = describe(Some(name), ours);
        report::decline(&format!("rank {} cannot reach {theirs} on its machine: {why}", ours.rank));
    });
    None
}

fn describe(name: Option<Name>, ours: Name) -> String {
    match name {
        Some(Name { job, rank }) if job == ours.job => format!("rank {rank}"),
        Some(Name { job, rank }) => format!("rank {rank} of job {job}"),
        None => "a process of another job".to_owned(),
    }
}

/// The connections stay until either side closes: the peer may not have finished with them.
pub unsafe extern "C" fn del_procs(
    _: *mut Module,
    count: usize,
    _: *const *mut Proc,
    endpoints: *const Endpoint,
) -> c_int {
    state::with(|btl| {
        for index in 0..count {
            // SAFETY: the array has `count` entries.
            let endpoint = unsafe { *endpoints.add(index) };
            if let Some(peer) = btl.peers.get_mut(&endpoint.peer()) {
                peer.process = std::ptr::null_mut();
            }
        }
    });
    abi::SUCCESS
}

pub extern "C" fn register_error(_: *mut Module, callback: Option<ErrorCallback>) -> c_int {
    state::with(|btl| btl.on_error = callback);
    abi::SUCCESS
}

impl Btl {
    fn connect(&mut self, address: &[u8], name: Name, process: *mut Proc) -> Result<usize, Error> {
        let number = self.link.connect(&Address::from_bytes(address)?)?;
        let peer = self.peers.entry(number).or_default();
        (peer.name, peer.process) = (Some(name), process);
        Ok(number)
    }

    /// # Safety
    /// The process must be one of Open MPI's.
    pub unsafe fn has_taken(&self, process: *mut Proc) -> bool {
        // SAFETY: the caller's promise.
        let is_here = unsafe { (*process).locality } & abi::PROC_ON_NODE == abi::PROC_ON_NODE;
        is_here && self.peers.values().any(|peer| peer.process == process)
    }

    pub fn on_goodbye(&mut self, peer: usize) {
        self.peers.entry(peer).or_default().has_said_goodbye = true;
    }

    pub fn has_left(&self, peer: usize) -> bool {
        self.peers.get(&peer).is_some_and(|peer| peer.has_said_goodbye)
    }

    pub fn on_lost(&mut self, peer: usize, error: &Error) {
        if self.heard.has(peer) && !self.has_left(peer) {
            self.fail(peer, "lost", error);
        }
        self.fail_atomics(peer, error);
    }

    /// Queues the report of a failure, and returns the status for the operation that met it.
    #[cold]
    pub fn fail(&mut self, peer: usize, what: &str, error: &Error) -> c_int {
        let is_death = error.kind() == ErrorKind::PeerLost;
        self.queue_failure(peer, what, error, is_death);
        if is_death { abi::ERR_UNREACH } else { abi::ERROR }
    }

    /// Each death is reported once.
    pub fn queue_failure(&mut self, peer: usize, what: &str, why: &dyn Display, is_death: bool) {
        let (ours, peer) = (self.host.name(), self.peers.entry(peer).or_default());
        if !(is_death && std::mem::replace(&mut peer.is_mourned, true)) {
            self.upcalls.push_back(Upcall::Failed(Failure {
                text: format!("rank {} {what} {}: {why}", ours.rank, describe(peer.name, ours)),
                // A fault-tolerant Open MPI takes the process that it is given for dead.
                dead: is_death.then_some(peer.process),
                callback: self.on_error,
            }));
        }
    }

    /// Returns once the peers can read all that was sent to them. Open MPI's upper layers have
    /// ended by now, so nothing more is passed up.
    pub fn take_leave(&mut self) {
        const FINAL: u64 = u64::MAX;
        let peers: Vec<usize> = self.peers.keys().copied().collect();
        if self.link.counters().is_ok_and(|counters| counters.sent() != 0) {
            peers.iter().for_each(|&peer| self.post(peer, label::GOODBYE, &[]));
        }
        loop {
            self.send_backlogs();
            if self.backlogs.is_empty() || self.link.wait(Some(Duration::from_millis(10))).is_err()
            {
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

pub struct Failure {
    text: String,
    /// The process that has died, if that is the cause.
    dead: Option<*mut Proc>,
    callback: Option<ErrorCallback>,
}

impl Failure {
    /// ob1 ends the job, unless it was started to tolerate faults.
    pub fn report(self) {
        static WAITED: Once = Once::new();
        if self.dead.is_some() {
            WAITED.call_once(|| std::thread::sleep(LAUNCHER_FIRST));
        }
        // Open MPI's own report may not get out before the job is killed.
        report::say(&self.text);
        let Some(callback) = self.callback else { report::exit() };
        // 4.1 uses the text as a `printf` format.
        let text = format!("the BTL nearwire: {}", self.text.replace(['%', '\0'], " "));
        let text = CString::new(text).unwrap_or_default();
        let process = self.dead.unwrap_or_default();
        // SAFETY: it is the function that ob1 registered, and takes a null process.
        unsafe { callback(module(), abi::ERROR_FLAGS_FATAL, process, text.as_ptr()) };
    }
}
