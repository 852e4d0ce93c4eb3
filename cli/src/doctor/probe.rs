//! The doctor's end of a probe: starting it, asking it, and ending it.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, ErrorKind, PipeReader, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process_group};
use serde::de::DeserializeOwned;
use signal_hook::low_level::signal_name;

use super::errands::{ANSWER, Errand, PROBE};
use super::report::{Finding, Level};
use super::system::System;

/// How long a killed probe is waited for. One that is stuck in a driver may never end.
const DYING: Duration = Duration::from_secs(3);
const LONGEST_LINE: u64 = 1 << 20;

pub const HUNG: &str = "hung";
pub const CRASHED: &str = "crashed";

/// Starts probes.
#[derive(Clone, Debug)]
pub struct Prober {
    patience: Duration,
    /// The variables that probes do not get.
    withheld: BTreeSet<String>,
}

impl Prober {
    pub fn new(patience: Duration) -> Self {
        Self { patience, withheld: BTreeSet::new() }
    }

    pub fn without<'a>(&self, variables: impl IntoIterator<Item = &'a str>) -> Self {
        let mut prober = self.clone();
        prober.withheld.extend(variables.into_iter().map(str::to_owned));
        prober
    }

    pub fn start(&self) -> Result<Probe, Finding> {
        self.spawn().map_err(|error| {
            Finding::new(Level::Error, "failed", error).during("cannot start a process")
        })
    }

    /// Has a probe of its own do one errand.
    pub fn once<T: DeserializeOwned>(&self, errand: &Errand) -> Result<T, Finding> {
        let mut probe = self.start()?;
        probe.ask(errand);
        probe.answer()
    }

    fn spawn(&self) -> io::Result<Probe> {
        let (output, writer) = io::pipe()?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("nearwire").arg(PROBE).process_group(0);
        command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
        for name in &self.withheld {
            command.env_remove(name);
        }
        let output = BufReader::new(Timed { pipe: output, deadline: Instant::now() });
        Ok(Probe { child: command.spawn()?, output, patience: self.patience, killed: false })
    }
}

/// A pipe that is read only until a deadline. What has come by then is still read.
struct Timed {
    pipe: PipeReader,
    deadline: Instant,
}

impl Read for Timed {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        let left = Timespec::try_from(left).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&self.pipe, PollFlags::IN)], Some(&left))? {
            0 => Err(ErrorKind::TimedOut.into()),
            _ => self.pipe.read(bytes),
        }
    }
}

/// A process that does errands. Dropping it kills it and all that it has started.
pub struct Probe {
    child: Child,
    output: BufReader<Timed>,
    patience: Duration,
    killed: bool,
}

impl Probe {
    pub fn ask(&mut self, errand: &Errand) {
        self.output.get_mut().deadline = Instant::now() + self.patience;
        if let (Some(input), Ok(line)) = (&mut self.child.stdin, serde_json::to_string(errand)) {
            // A probe that has died shows it by giving no answer.
            let _ = input.write_all((line + "\n").as_bytes());
        }
    }

    /// What it answers, or else that it has hung or crashed.
    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T, Finding> {
        let mut last_words = String::new();
        // Lines that are ready pass the deadline, so this ends a probe that prints without end.
        let limit = self.output.get_ref().deadline.max(Instant::now()) + Duration::from_secs(1);
        while Instant::now() < limit {
            let mut line = Vec::new();
            match (&mut self.output).take(LONGEST_LINE).read_until(b'\n', &mut line) {
                Ok(0) => return Err(self.crash(&last_words)),
                Ok(_) => {}
                Err(_) => break,
            }
            let line = String::from_utf8_lossy(&line);
            match line.strip_prefix(ANSWER).map(serde_json::from_str) {
                Some(Ok(answer)) => return answer,
                _ if line.trim().is_empty() || line.starts_with("note: run with") => {}
                _ => last_words = line.trim().chars().take(200).collect(),
            }
        }
        let cause = format!("the process gave no answer within {:?}", self.patience);
        Err(Finding::new(Level::Error, HUNG, cause))
    }

    fn crash(&mut self, last_words: &str) -> Finding {
        let status = self.end();
        let signal = status.and_then(|status| status.signal());
        let mut cause = match (signal.and_then(signal_name), status) {
            (Some(name), _) => format!("the process was killed by {name}"),
            (None, Some(status)) => format!("the process ended ({status})"),
            (None, None) => "the process closed its output".to_owned(),
        };
        if !last_words.is_empty() {
            cause += &format!(" after printing {last_words:?}");
        }
        let crash = Finding::new(Level::Error, CRASHED, cause);
        if signal != Some(libc::SIGSYS) || !System::of_this_process().seccomp {
            return crash;
        }
        crash.because(CRASHED, "the seccomp filter forbids a call that it made").cured_by(
            "allow that call, which `strace -f` shows, or switch its rung off in NEARWIRE_RUNGS",
        )
    }

    pub fn kill(&mut self) {
        // Only once, since after it has been reaped its number may be another group's.
        if !std::mem::replace(&mut self.killed, true) {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        }
    }

    fn end(&mut self) -> Option<ExitStatus> {
        self.kill();
        let started = Instant::now();
        loop {
            match self.child.try_wait() {
                Ok(None) if started.elapsed() < DYING => thread::sleep(Duration::from_millis(1)),
                ended => return ended.ok().flatten(),
            }
        }
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.end();
    }
}
