//! Peers: which ranks are ours, and how they leave.

use std::ffi::CString;
use std::fmt::Display;
use std::sync::Once;
use std::time::Duration;

use nearwire::MAX_RANKS;
use rustc_hash::FxHashMap;

use crate::abi::{self, ErrorCallback, Name, Proc};
use crate::host::{Host, module};
use crate::report;

/// How long the launcher is given to end the job over a rank's death. It knows that rank's exit
/// status or signal, which our own abort would hide, and it may take two seconds over its killing.
const LAUNCHER_FIRST: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Peer {
    /// Known once Open MPI has added it. Its records may come sooner.
    name: Option<Name>,
    /// Null once Open MPI has deleted it.
    process: *mut Proc,
    has_said_goodbye: bool,
    /// Whether its death has been reported.
    is_mourned: bool,
}

pub struct Peers {
    host: &'static Host,
    all: FxHashMap<usize, Peer>,
    /// Those that have sent us a fragment. The link cannot tell a peer that has closed from one
    /// that has died, so a rank says goodbye. One that has sent nothing does not, or its counters
    /// would show traffic that nearwire never carried.
    heard: Box<[usize; MAX_RANKS]>,
    on_error: Option<ErrorCallback>,
    is_chosen: bool,
}

impl Peers {
    pub fn new(host: &'static Host) -> Self {
        let heard = Box::new([usize::MAX; MAX_RANKS]);
        Self { host, all: FxHashMap::default(), heard, on_error: None, is_chosen: false }
    }

    /// Notes that a PML has given us its processes, and returns whether that is new.
    pub fn choose(&mut self) -> bool {
        !std::mem::replace(&mut self.is_chosen, true)
    }

    pub fn is_chosen(&self) -> bool {
        self.is_chosen
    }

    pub fn report_to(&mut self, callback: Option<ErrorCallback>) {
        self.on_error = callback;
    }

    pub fn add(&mut self, peer: usize, name: Name, process: *mut Proc) {
        let peer = self.all.entry(peer).or_default();
        (peer.name, peer.process) = (Some(name), process);
    }

    pub fn delete(&mut self, peer: usize) {
        self.all.entry(peer).and_modify(|peer| peer.process = std::ptr::null_mut());
    }

    pub fn numbers(&self) -> Vec<usize> {
        self.all.keys().copied().collect()
    }

    #[inline(always)]
    pub fn note_heard(&mut self, peer: usize) {
        self.heard[peer % MAX_RANKS] = peer;
    }

    /// # Safety
    /// The process must be one of Open MPI's.
    pub unsafe fn has_taken(&self, process: *mut Proc) -> bool {
        // SAFETY: the caller's promise.
        let is_here = unsafe { (*process).locality } & abi::PROC_ON_NODE == abi::PROC_ON_NODE;
        is_here && self.all.values().any(|peer| peer.process == process)
    }

    pub fn on_goodbye(&mut self, peer: usize) {
        self.all.entry(peer).or_default().has_said_goodbye = true;
    }

    pub fn has_left(&self, peer: usize) -> bool {
        self.all.get(&peer).is_some_and(|peer| peer.has_said_goodbye)
    }

    /// Whether the loss of this peer is a death.
    pub fn owes_goodbye(&self, peer: usize) -> bool {
        self.heard[peer % MAX_RANKS] == peer && !self.has_left(peer)
    }

    /// The report of a failure, unless it is a death that has had one.
    pub fn failure(
        &mut self,
        peer: usize,
        what: &str,
        why: &dyn Display,
        is_death: bool,
    ) -> Option<Failure> {
        let (ours, peer) = (self.host.name(), self.all.entry(peer).or_default());
        (!(is_death && std::mem::replace(&mut peer.is_mourned, true))).then(|| Failure {
            text: format!("rank {} {what} {}: {why}", ours.rank, describe(peer.name, ours)),
            // A fault-tolerant Open MPI takes the process that it is given for dead.
            dead: is_death.then_some(peer.process),
            callback: self.on_error,
        })
    }
}

pub fn describe(name: Option<Name>, ours: Name) -> String {
    match name {
        Some(Name { job, rank }) if job == ours.job => format!("rank {rank}"),
        Some(Name { job, rank }) => format!("rank {rank} of job {job}"),
        None => "a process of another job".to_owned(),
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
