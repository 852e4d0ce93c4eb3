//! Copies between two processes' memory through the kernel.
//!
//! A pid can pass to another program, so a peer is known by a random token at an address that
//! it gave us. The token's page is not inherited, so not even its forked child can pass for it.
#![allow(unsafe_code, reason = "process_vm_readv and process_vm_writev take raw addresses")]

use std::io;

use libc::{iovec, pid_t};

use super::identity;
use super::segment::Mapping;
use crate::{CopyError, Memory};

/// The kernel cuts a call short near 2 GiB.
const MOST: u64 = 1 << 30;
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

impl Remote {
    /// # Safety
    /// As for [`Line::read`](crate::Line::read).
    pub unsafe fn read(&self, remote: u64, local: u64, len: u64) -> Result<(), CopyError> {
        let failed = |source| Err(CopyError { call: READ, source });
        if self.pid == 0 {
            return failed(io::Error::other("the peer is in another PID namespace"));
        }
        let mut done = 0;
        loop {
            let (mut token, step) = (!self.token, (len - done).min(MOST));
            let to = [span(&raw mut token as u64, 8), span(local + done, step)];
            let from = [span(self.token_address, 8), span(remote.wrapping_add(done), step)];
            // SAFETY: the kernel writes only `token` and the caller's buffer.
            let got =
                unsafe { libc::process_vm_readv(self.pid, to.as_ptr(), 2, from.as_ptr(), 2, 0) };
            let error = io::Error::last_os_error();
            if got < 0 && error.raw_os_error() != Some(libc::EFAULT) {
                return failed(error);
            }
            if token != self.token {
                return failed(io::Error::other("the pid no longer names the peer"));
            }
            if got as u64 != step + 8 {
                return failed(io::Error::from_raw_os_error(libc::EFAULT));
            }
            done += step;
            if done == len {
                return Ok(());
            }
        }
    }

    /// # Safety
    /// As for [`Line::write`](crate::Line::write).
    pub unsafe fn write(&self, remote: u64, local: u64, len: u64) -> Result<(), CopyError> {
        let mut done = 0;
        while done < len {
            // SAFETY: no bytes but the token's are read.
            unsafe { self.read(0, 0, 0) }?;
            let step = (len - done).min(MOST);
            let (from, to) = (span(local + done, step), span(remote.wrapping_add(done), step));
            // SAFETY: the kernel only reads our memory, and the caller holds a claim on theirs.
            let put = unsafe { libc::process_vm_writev(self.pid, &from, 1, &to, 1, 0) };
            if put as u64 != step {
                let short = io::Error::from_raw_os_error(libc::EFAULT);
                let source = if put < 0 { io::Error::last_os_error() } else { short };
                return Err(CopyError { call: WRITE, source });
            }
            done += step;
        }
        Ok(())
    }
}
