//! Limits on open descriptors, for the supervisor and for the ranks.

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// What a process needs besides its descriptors per rank.
const SPARE: u64 = 64;

/// Makes room here for two pipes per rank, and returns the limit that the ranks should get.
pub fn make_room(ranks: u32) -> Result<Rlimit> {
    let limit = getrlimit(Resource::Nofile);
    let soft = limit.current.unwrap_or(u64::MAX);
    let hard = limit.maximum.unwrap_or(u64::MAX);

    let ours = 2 * u64::from(ranks) + SPARE;
    ensure!(
        ours <= hard,
        "{ranks} ranks need {ours} open files, but the hard limit is {hard}; raise it (ulimit -Hn) or start fewer"
    );
    // All of the hard limit, since any number of descriptors may have been inherited.
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })
        .context("cannot raise the limit on open files")?;

    let theirs = u64::from(ranks) + SPARE;
    if theirs <= soft {
        return Ok(limit);
    }
    // Added to the old limit, so that the program keeps room for its own files.
    Ok(Rlimit { current: Some((soft + theirs).min(hard)), ..limit })
}
