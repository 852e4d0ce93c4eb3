//! Non-blocking Unix sockets that keep message boundaries and carry descriptors.
#![allow(unsafe_code, reason = "reads a peer's credentials")]

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::fork::{Fd, NoFork};
use super::wire::{MAX_MESSAGE, Message};
use crate::Error;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const CONTROL: usize = rustix::cmsg_space!(ScmRights(2));
/// The bytes of a path that a socket's address holds.
const MAX_PATH: usize = 107;

/// Where sockets are named: in a folder, or in the abstract namespace.
#[derive(Clone, Debug)]
pub(super) struct Names(Option<PathBuf>);

impl Names {
    pub fn new(dir: Option<&Path>) -> Result<Self, Error> {
        let Some(dir) = dir else { return Ok(Self(None)) };
        let failed =
            |error| Error::system(format!("use {} for NEARWIRE_DIR", dir.display()), error);
        // The process may change its working directory later.
        let absolute = std::path::absolute(dir).map_err(failed)?;
        std::fs::read_dir(&absolute).map_err(failed)?;
        Ok(Self(Some(absolute)))
    }

    /// Calls `act` with the address of `name`, which is good only for that call.
    fn at(
        &self,
        name: &str,
        act: impl FnOnce(&SocketAddrUnix) -> rustix::io::Result<()>,
    ) -> rustix::io::Result<()> {
        let Some(dir) = &self.0 else {
            return act(&SocketAddrUnix::new_abstract_name(name.as_bytes())?);
        };
        let path = dir.join(name);
        if path.as_os_str().len() <= MAX_PATH {
            return act(&SocketAddrUnix::new(path)?);
        }
        // A descriptor gives any folder a short path.
        let folder = open_folder(dir)?;
        let fd = folder.as_fd().as_raw_fd();
        act(&SocketAddrUnix::new(format!("/proc/thread-self/fd/{fd}/{name}"))?)
    }

    pub fn connect(&self, name: &str) -> rustix::io::Result<Fd> {
        let socket = open()?;
        self.at(name, |address| net::connect(&socket, address))?;
        Ok(socket)
    }

    /// Fails with `ADDRINUSE` or `WOULDBLOCK` if somebody else has the name or is taking it.
    pub fn listen(&self, name: &str) -> rustix::io::Result<Listener> {
        let socket = open()?;
        let path = self.0.as_ref().map(|dir| dir.join(name));
        // A file that refuses connections was left by a killed process, unless its maker is
        // between `bind` and `listen`. Makers share the folder's lock, so that a stopped one holds
        // up no other, and only the removal of such a file needs it alone.
        let is_stale = || match self.connect(name) {
            // It is another user's, and whether that one still lives cannot be known.
            Err(Errno::ACCESS) => Err(Errno::ACCESS),
            answer => Ok(answer.is_err_and(|error| error == Errno::CONNREFUSED)),
        };
        let lock = |how| self.0.as_deref().map(|dir| lock_folder(dir, how)).transpose();
        if let Some(path) = &path
            && is_stale()?
        {
            let _alone = lock(FlockOperation::NonBlockingLockExclusive)?;
            if is_stale()? {
                fs::unlink(path)?;
            }
        }
        let _shared = lock(FlockOperation::NonBlockingLockShared)?;
        self.at(name, |address| net::bind(&socket, address))?;
        let listener = Listener { socket, path };
        net::listen(&listener.socket, i32::MAX)?;
        Ok(listener)
    }
}

fn open_folder(dir: &Path) -> rustix::io::Result<Fd> {
    Fd::new(|| fs::open(dir, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()))
}

fn lock_folder(dir: &Path, how: FlockOperation) -> rustix::io::Result<Fd> {
    let folder = open_folder(dir)?;
    match fs::flock(&folder, how) {
        Err(Errno::WOULDBLOCK) => Err(Errno::WOULDBLOCK),
        // A file system with no locks leaves only the narrow race.
        _ => Ok(folder),
    }
}

fn open() -> rustix::io::Result<Fd> {
    Fd::new(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None))
}

#[derive(Debug)]
pub(super) struct Listener {
    pub socket: Fd,
    path: Option<PathBuf>,
}

impl Listener {
    pub fn accept(&self) -> rustix::io::Result<Fd> {
        Fd::new(|| net::accept_with(&self.socket, FLAGS))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            // If this fails, the next process to want the name removes the file.
            let _ = fs::unlink(path);
        }
    }
}

pub(super) fn send(socket: &Fd, message: &Message, fds: &[BorrowedFd<'_>]) -> Result<(), Errno> {
    let mut space = [MaybeUninit::uninit(); CONTROL];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(Errno::INVAL);
    }
    let bytes = message.encode();
    net::sendmsg(socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)
}

pub(super) enum Received {
    Nothing,
    /// The other side has hung up.
    End,
    /// It has sent what is no message, or the socket cannot be read.
    Garbage,
    /// `None` in place of the descriptors means that this process had no room for them.
    Message(Message, Option<Vec<Fd>>),
}

pub(super) fn receive(socket: &Fd) -> Received {
    let (mut bytes, mut space) = ([0; MAX_MESSAGE], [MaybeUninit::uninit(); CONTROL]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut no_fork = NoFork::new();
    let buffers = &mut [IoSliceMut::new(&mut bytes)];
    let result = net::recvmsg(socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC);
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights.map(|fd| no_fork.keep(fd)));
        }
    }
    drop(no_fork);
    match result {
        // A reset is reported once, ahead of the messages that the peer left. They still count.
        Err(Errno::AGAIN | Errno::INTR | Errno::NOMEM | Errno::CONNRESET) => Received::Nothing,
        Err(_) => Received::Garbage,
        Ok(got) if got.bytes == 0 => Received::End,
        Ok(got) => Message::decode(&bytes[..got.bytes]).map_or(Received::Garbage, |message| {
            Received::Message(message, (!got.flags.contains(ReturnFlags::CTRUNC)).then_some(fds))
        }),
    }
}

/// The peer's pid and user id, as this process sees them. Not through rustix, whose pid cannot
/// be the zero that stands for a process outside our PID namespace.
pub(super) fn credentials(socket: &Fd) -> io::Result<libc::ucred> {
    let mut who = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut len = size_of_val(&who) as libc::socklen_t;
    let (fd, out) = (socket.as_fd().as_raw_fd(), (&raw mut who).cast());
    // SAFETY: `out` has room for `len` bytes.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut len) } {
        0 => Ok(who),
        _ => Err(io::Error::last_os_error()),
    }
}
