//! What `/proc` shows of the processes above this one.

use std::collections::HashMap;
use std::{fs, io};

use crate::join::fingerprint;

pub(crate) struct Process {
    /// As `/proc` numbers it, which need not be as this process's system calls do.
    pub pid: u32,
    /// The kernel's name for it, of at most 15 bytes.
    pub command: String,
    parent: u32,
    started: u64,
}

impl Process {
    /// This process, then its ancestors for as far as they show.
    pub fn lineage() -> impl Iterator<Item = Self> {
        // Pids that are reused during the walk could make a circle.
        const MOST: usize = 256;
        std::iter::successors(Self::read("self"), |process| Self::read(process.parent)).take(MOST)
    }

    pub fn read(pid: impl std::fmt::Display) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (pid, rest) = stat.split_once(" (")?;
        let (command, rest) = rest.rsplit_once(')')?;
        // `rest` starts at the third field of proc_pid_stat(5).
        let field = |number: usize| rest.split_whitespace().nth(number - 3);
        let (parent, started) = (field(4)?.parse().ok()?, field(22)?.parse().ok()?);
        Some(Self { pid: pid.parse().ok()?, command: command.to_owned(), parent, started })
    }

    /// The variables that it was started with, if we may read them.
    pub fn environment(&self) -> Option<HashMap<String, String>> {
        let bytes = fs::read(format!("/proc/{}/environ", self.pid)).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        let pairs = text.split('\0').filter_map(|pair| pair.split_once('='));
        Some(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
    }

    /// Those of its main thread, the oldest first.
    pub fn children(&self) -> io::Result<Vec<u32>> {
        let list = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.pid))?;
        Ok(list.split_whitespace().filter_map(|pid| pid.parse().ok()).collect())
    }

    /// A name that no other process of its PID namespace has had since the machine started.
    pub fn identity(&self) -> String {
        format!("{}-{}", self.pid, self.started)
    }

    /// A short form of its command line.
    pub fn arguments_digest(&self) -> u64 {
        fingerprint(&fs::read(format!("/proc/{}/cmdline", self.pid)).unwrap_or_default()) as u64
    }
}
