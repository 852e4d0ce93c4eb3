//! Gives a rank a terminal for its standard output when ours is one.
//!
//! Programs hold back what they write to a pipe, and lose it when they abort or are ended.

use std::os::fd::OwnedFd;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::stdio::stdout;
use rustix::termios::{
    OptionalActions, OutputModes, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize,
};

/// A machine has a few thousand terminals for all its users.
const MOST: u32 = 512;

/// Our end and the rank's, unless a pipe has to do.
pub fn open_for(rank: u32) -> Option<(OwnedFd, OwnedFd)> {
    if rank < MOST { open_like_ours().ok() } else { None }
}

fn open_like_ours() -> rustix::io::Result<(OwnedFd, OwnedFd)> {
    let size = tcgetwinsize(stdout())?;
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = openpt(flags)?;
    unlockpt(&ours)?;
    let theirs = ioctl_tiocgptpeer(&ours, flags)?;
    tcsetwinsize(&theirs, size)?;
    // The real terminal adds the carriage returns.
    let mut modes = tcgetattr(&theirs)?;
    modes.output_modes.remove(OutputModes::OPOST);
    tcsetattr(&theirs, OptionalActions::Now, &modes)?;
    Ok((ours, theirs))
}
