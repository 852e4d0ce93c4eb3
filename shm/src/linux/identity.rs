//! Who and where this process and its peers are.

use std::fs;
use std::io;

use rustix::io::retry_on_intr;
use rustix::process::{geteuid, getppid};
use rustix::rand::{GetRandomFlags, getrandom};

pub(super) fn random() -> io::Result<u128> {
    let mut bytes = [0; 16];
    // Reads of up to 256 bytes are never short.
    retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(u128::from_ne_bytes(bytes))
}

/// The same in every container of one kernel, and zero if it cannot be read.
pub(super) fn machine() -> u128 {
    let text = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    u128::from_str_radix(&text.trim().replace('-', ""), 16).unwrap_or(0)
}

/// Checks that a peer with this user id is this user, and says why not.
pub(super) fn check_user(uid: u32) -> Result<(), String> {
    let ours = geteuid().as_raw();
    if uid != ours {
        return Err(format!(
            "the other process belongs to user {uid}, and this one to user {ours}"
        ));
    }
    let overflow = || fs::read_to_string("/proc/sys/kernel/overflowuid").ok()?.trim().parse().ok();
    if uid == overflow().unwrap_or(65534) && !every_user_is_mapped() {
        return Err(format!(
            "the other process's user shows as {uid}, as does every user who is not mapped into \
             this user namespace; map the user"
        ));
    }
    Ok(())
}

fn every_user_is_mapped() -> bool {
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    map.split_whitespace().eq(["0", "0", "4294967295"])
}

/// Names the process that launched this one: Hydra's proxy if that is among our ancestors, so
/// that wrapper scripts do not matter, and otherwise our parent.
pub(crate) fn launcher_identity() -> String {
    let parent = getppid().map_or(0, |pid| pid.as_raw_nonzero().get());
    let mut ancestors = std::iter::successors(Process::read(parent), |p| Process::read(p.parent));
    let proxy = ancestors.by_ref().take(32).find(|p| p.command.contains("pmi_proxy"));
    match proxy.or_else(|| Process::read(parent)) {
        Some(launcher) => format!("launcher-{}-{}", launcher.pid, launcher.started),
        None => format!("launcher-{parent}"),
    }
}

struct Process {
    pid: i32,
    command: String,
    parent: i32,
    started: u64,
}

impl Process {
    fn read(pid: i32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let (command, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
        // `rest` starts at the third field of proc_pid_stat(5).
        let field = |number: usize| rest.split_whitespace().nth(number - 3);
        let (parent, started) = (field(4)?.parse().ok()?, field(22)?.parse().ok()?);
        Some(Self { pid, command: command.to_owned(), parent, started })
    }
}
