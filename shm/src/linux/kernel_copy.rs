//! Copies between two processes' memory through the kernel.
//!
//! A pid can pass to another program, so a peer is known by a random token at an address that
//! it gave us. The token's page is not inherited, so not even its forked child can pass for it.
#![allow(unsafe_code, reason = "process_vm_readv and process_vm_writev take raw addresses")]

use std::cell::Cell;
use std::io;

use arrayvec::ArrayVec;
use libc::{iovec, pid_t};

use super::identity;
use super::segment::Mapping;
use crate::{CopyError, Memory, Stretches};

/// The ranges of one call, and the bytes of each. The kernel cuts a call short near 2 GiB.
const RANGES: usize = 64;
const LONGEST: u64 = 16 << 20;
const READ: &str = "process_vm_readv";
const WRITE: &str = "process_vm_writev";

/// This process's token.
#[derive(Debug)]
pub(super) struct Token {
    page: Mapping,
    pub value: u64,
}

impl Token {
    pub fn new() -> io::Result<Self> {
        let (page, value) = (Mapping::private(8)?, identity::random()? as u64);
        page.view().write(0, &value.to_ne_bytes());
        Ok(Self { page, value })
    }

    pub fn address(&self) -> u64 {
        self.page.view().as_ptr() as u64
    }
}

/// Another process's memory.
#[derive(Debug)]
pub(super) struct Remote {
    /// Zero if it is outside our PID namespace.
    pub pid: pid_t,
    pub token_address: u64,
    pub token: u64,
}

fn span(address: u64, len: u64) -> iovec {
    iovec { iov_base: address as *mut _, iov_len: len as usize }
}

/// The ranges of one call: ours, and the peer's.
#[derive(Default)]
struct Batch {
    local: ArrayVec<iovec, RANGES>,
    remote: ArrayVec<iovec, RANGES>,
    len: u64,
}

impl Batch {
    fn push(&mut self, local: u64, remote: u64, len: u64) {
        self.local.push(span(local, len));
        self.remote.push(span(remote, len));
        self.len += len;
    }

    fn keep_first(&mut self, count: usize) {
        self.local.truncate(count);
        self.remote.truncate(count);
        self.len = self.local.iter().map(|it| it.iov_len as u64).sum();
    }

    /// Makes the calls for all the stretches, each after the ranges that are there already.
    fn run(
        &mut self,
        stretches: Stretches<'_>,
        mut call: impl FnMut(&Self) -> Result<(), CopyError>,
    ) -> Result<(), CopyError> {
        let kept = self.local.len();
        for stretch in stretches {
            for at in (0..stretch.len).step_by(LONGEST as usize) {
                if self.local.is_full() {
                    call(self)?;
                    self.keep_first(kept);
                }
                let len = (stretch.len - at).min(LONGEST);
                self.push(stretch.local + at, stretch.remote.wrapping_add(at), len);
            }
        }
        call(self)
    }
}

impl Remote {
    /// # Safety
    /// As for [`Line::read`](crate::Line::read).
    pub unsafe fn read(&self, stretches: Stretches<'_>) -> Result<(), CopyError> {
        let failed = |source| Err(CopyError { call: READ, source });
        if self.pid == 0 {
            return failed(io::Error::other("the peer is in another PID namespace"));
        }
        let (token, mut batch) = (Cell::new(0), Batch::default());
        batch.push(token.as_ptr() as u64, self.token_address, 8);
        batch.run(stretches, |Batch { local, remote, len }| {
            let count = local.len() as _;
            token.set(!self.token);
            // SAFETY: the kernel writes only `token` and the caller's buffer.
            let got = unsafe {
                libc::process_vm_readv(self.pid, local.as_ptr(), count, remote.as_ptr(), count, 0)
            };
            let error = io::Error::last_os_error();
            if got < 0 && error.raw_os_error() != Some(libc::EFAULT) {
                failed(error)
            } else if token.get() != self.token {
                failed(io::Error::other("the pid no longer names the peer"))
            } else if got as u64 != *len {
                failed(io::Error::from_raw_os_error(libc::EFAULT))
            } else {
                Ok(())
            }
        })
    }

    /// # Safety
    /// As for [`Line::write`](crate::Line::write).
    pub unsafe fn write(&self, stretches: Stretches<'_>) -> Result<(), CopyError> {
        Batch::default().run(stretches, |Batch { local, remote, len }| {
            // SAFETY: no bytes but the token's are read.
            unsafe { self.read(&mut std::iter::empty()) }?;
            let count = local.len() as _;
            // SAFETY: the kernel only reads our memory, and the caller holds a claim on theirs.
            let put = unsafe {
                libc::process_vm_writev(self.pid, local.as_ptr(), count, remote.as_ptr(), count, 0)
            };
            if put as u64 == *len {
                return Ok(());
            }
            let short = io::Error::from_raw_os_error(libc::EFAULT);
            Err(CopyError {
                call: WRITE,
                source: if put < 0 { io::Error::last_os_error() } else { short },
            })
        })
    }
}
