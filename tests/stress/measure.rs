//! The sizes of a run, and what it observes of time and of processes.

use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::time::Duration;
use std::{env, fs};

use rustix::process::Pid;
use rustix::time::{ClockId, clock_gettime};

use crate::support::Rank;

/// The number in a variable, or else the one that suits CI.
pub fn size(variable: &str, quick: u64) -> u64 {
    env::var(variable).map_or(quick, |text| text.parse().expect(variable))
}

pub fn random(below: u64) -> u64 {
    RandomState::new().hash_one(()) % below
}

/// A random number that is the same in every rank of a cast.
pub fn agreed(rank: &Rank, about: impl Hash) -> usize {
    let mut hasher = DefaultHasher::new();
    (&rank.job, about).hash(&mut hasher);
    hasher.finish() as usize >> 8
}

/// Microseconds on a clock that all processes share.
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}

pub fn take_number(rank: &Rank, name: &str) -> u64 {
    u64::from_le_bytes(rank.take(name).try_into().unwrap())
}

/// The numbers that ranks have printed after this word.
pub fn reported(logs: &[String], word: &str) -> Vec<u64> {
    let lines = logs.iter().flat_map(|log| log.lines());
    lines.filter_map(|line| line.strip_prefix(word)?.trim().parse().ok()).collect()
}

/// Prints delays of `PeerLost`. Returns false if they break the bound in `STRESS_BOUND_MS`, which
/// only a machine with idle cores can be held to.
#[must_use]
pub fn report_delays(what: &str, mut micros: Vec<u64>) -> bool {
    micros.sort_unstable();
    let at = |percent: usize| Duration::from_micros(micros[(micros.len() - 1) * percent / 100]);
    let (count, median, high, most) = (micros.len(), at(50), at(99), at(100));
    println!("{what}: {count} losses, median {median:.1?}, 99% {high:.1?}, longest {most:.1?}");
    most <= Duration::from_millis(size("STRESS_BOUND_MS", u64::MAX))
}

/// The first word of a field of `/proc/PID/status`.
pub fn status(pid: Pid, field: &str) -> String {
    let text = fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero())).unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    value.and_then(|value| value.split_whitespace().next()).unwrap().to_owned()
}

pub fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// This process's shared mappings.
pub fn shared_mappings() -> Vec<String> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let is_shared = |line: &&str| line.split(' ').nth(1).is_some_and(|mode| mode.ends_with('s'));
    maps.lines().filter(is_shared).map(str::to_owned).collect()
}
