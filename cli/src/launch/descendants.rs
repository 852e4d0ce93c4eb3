//! Finds and signals the processes below one, whatever group or session they moved to.

use std::collections::HashMap;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, wait};

/// How long to go on killing before giving up on a process that is stuck in the kernel.
pub const KILL_PATIENCE: Duration = Duration::from_secs(30);
/// The pause between rounds of SIGKILL, each of which catches what was forked during the last.
pub const KILL_ROUND: Duration = Duration::from_millis(50);

/// Fails unless `/proc` numbers processes as our own system calls do.
pub fn check_visible() -> Result<()> {
    let ours = std::process::id().to_string();
    ensure!(
        fs::read_link("/proc/self").is_ok_and(|pid| pid.as_os_str() == ours.as_str()),
        "/proc does not show this process; mount the one of this pid namespace"
    );
    Ok(())
}

/// Sends `signal` to everything below `root`, parents first.
pub fn signal(root: Pid, signal: Signal) {
    let mut children = children_by_parent();
    let mut next = children.remove(&root).unwrap_or_default();
    while let Some(pid) = next.pop() {
        // It may have exited since the listing.
        let _ = kill_process(pid, signal);
        next.extend(children.remove(&pid).unwrap_or_default());
    }
}

/// Kills and reaps everything below this process, which must be a subreaper.
pub fn kill_all() {
    let deadline = Instant::now() + KILL_PATIENCE;
    while Instant::now() < deadline {
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            Ok(None) => {
                signal(getpid(), Signal::KILL);
                thread::sleep(KILL_ROUND);
            }
            Err(_) => return,
        }
    }
}

fn children_by_parent() -> HashMap<Pid, Vec<Pid>> {
    let mut children = HashMap::<_, Vec<_>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(parse_pid)
            && let Ok(stat) = fs::read(entry.path().join("stat"))
            && let Some(parent) = parent_in(&String::from_utf8_lossy(&stat))
        {
            children.entry(parent).or_default().push(pid);
        }
    }
    children
}

/// Reads `pid (name) state parent ...`, in which the name may hold anything.
fn parent_in(stat: &str) -> Option<Pid> {
    parse_pid(stat.rsplit_once(')')?.1.split_whitespace().nth(1)?)
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|&pid| pid > 0)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_the_parent() {
        assert_eq!(parent_in("7 (a) S 9 (b) R 42 7 7"), Pid::from_raw(42));
        assert_eq!(parent_in("1 (init) S 0 1 1"), None);
    }
}
