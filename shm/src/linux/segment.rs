//! Nameless shared memory that cannot change size, so that touching it cannot raise SIGBUS.
#![allow(unsafe_code, reason = "views a mapping")]

use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::NonNull;

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Resource, getrlimit};

use super::fork::{self, Fd, NoFork};
use crate::Mapped;

/// Makes a sealed file of `len` bytes with no pages yet.
pub(super) fn create(name: &str, len: usize) -> io::Result<Fd> {
    // Growing a file past this limit would raise SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
        return Err(Errno::FBIG.into());
    }
    let file = Fd::new(|| fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))?;
    fs::ftruncate(&file, len as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Puts pages behind part of a file.
pub(super) fn reserve(file: &Fd, range: Range<usize>) -> io::Result<()> {
    // A call that a signal interrupts starts afresh, so a timer could defeat a long one for ever.
    const STEP: usize = 1 << 20;
    for start in range.clone().step_by(STEP) {
        let len = STEP.min(range.end - start) as u64;
        match retry_on_intr(|| fs::fallocate(file, FallocateFlags::empty(), start as u64, len)) {
            // Some sandboxes lack the call. Their files have no size limit to run into either.
            Ok(()) | Err(Errno::OPNOTSUPP | Errno::NOSYS) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// A mapping that children do not inherit, unless it is bequeathed.
#[derive(Debug)]
pub(super) struct Mapping {
    map: ManuallyDrop<MmapRaw>,
    epoch: u32,
}

impl Mapping {
    /// Maps a file that may come from a peer.
    pub fn of(file: &Fd, len: usize, writable: bool) -> io::Result<Self> {
        let sealed = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        if !sealed || fs::fstat(file)?.st_size != len as i64 {
            return Err(io::Error::other("it is not a sealed file of the agreed size"));
        }
        let (mut options, fd) = (MmapOptions::new(), file.as_fd().as_raw_fd());
        options.len(len);
        Self::new(|| if writable { options.map_raw(fd) } else { options.map_raw_read_only(fd) })
    }

    /// Maps memory that no other process has.
    pub fn private(len: usize) -> io::Result<Self> {
        let mapping = Self::new(|| MmapOptions::new().len(len).map_anon().map(MmapRaw::from))?;
        // Little of it is ever touched. A kernel with no huge pages refuses.
        let _ = mapping.map.advise(Advice::NoHugePage);
        Ok(mapping)
    }

    fn new(map: impl FnOnce() -> io::Result<MmapRaw>) -> io::Result<Self> {
        let _no_fork = NoFork::new();
        let map = map()?;
        map.advise(Advice::DontFork)?;
        // A core dump would fill in every hole. That is only a nuisance, so this may fail.
        let _ = map.advise(Advice::DontDump);
        Ok(Self { map: ManuallyDrop::new(map), epoch: fork::epoch() })
    }

    /// Puts pages behind part of it.
    pub fn populate(&self, start: usize, len: usize) -> io::Result<()> {
        match self.map.advise_range(Advice::PopulateWrite, start, len) {
            // Before Linux 5.14 they come as they are touched.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
            outcome => outcome,
        }
    }

    /// Gives children a private mapping of `file` in its place. Neither may ever be dropped.
    pub fn bequeath(&self, file: &Fd) -> io::Result<()> {
        let mut no_fork = NoFork::new();
        self.map.advise(Advice::DoFork)?;
        let start = self.map.as_ptr() as usize;
        no_fork.remap_in_child(file, start..start + self.map.len());
        Ok(())
    }

    /// The bytes. The view must not outlive the mapping, nor write to a read-only one.
    pub fn view(&self) -> Mapped {
        NonNull::new(self.map.as_mut_ptr()).map_or(Mapped::EMPTY, |base| {
            // SAFETY: every holder of a view in this crate also holds the mapping.
            unsafe { Mapped::new(base, self.map.len()) }
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // In a child the addresses may have gone to something else.
        if self.epoch == fork::epoch() {
            // SAFETY: dropped once, here.
            unsafe { ManuallyDrop::drop(&mut self.map) };
        }
    }
}
