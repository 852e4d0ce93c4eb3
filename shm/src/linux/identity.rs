//! Who and where this process and its peers are.

use std::fs;
use std::io;

use rustix::io::retry_on_intr;
use rustix::process::geteuid;
use rustix::rand::{GetRandomFlags, getrandom};

pub(crate) fn random() -> io::Result<u128> {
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
