//! Memory that several processes share for a purpose of their own. It lasts until the last has
//! unmapped it, so a peer's late write harms nobody.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use rustix::io::fcntl_dupfd_cloexec;

use super::fork::{self, Fd, PerProcess};
use super::lock;
use super::segment::{self, Mapping};
use crate::{Error, Mapped, Memory};

/// The top two bits of these tokens. The heap's are far above any that is issued.
const TOKEN: u64 = 3 << 62;

/// The last loan's number, and the files that are on offer.
static FILES: PerProcess<Mutex<(u32, BTreeMap<u32, Fd>)>> = PerProcess::new();

/// While it lives, peers can [fetch](crate::Line::fetch) a segment by its token.
#[derive(Debug)]
pub struct Loan {
    number: u32,
    epoch: u32,
}

impl Loan {
    /// What a fetch is told once it has been dropped.
    pub const MISSING: &str = "it no longer lends that memory";

    /// No other live loan of the process has it.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// What a peer fetches the loan with a number by.
    pub fn token_of(number: u32) -> u64 {
        TOKEN | u64::from(number)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if self.epoch == fork::epoch() {
            let file = lock(FILES.get()).1.remove(&self.number);
            drop(file);
        }
    }
}

/// A mapping of such memory. A forked child does not have it.
#[derive(Debug)]
pub struct Segment(Mapping);

impl Segment {
    /// Makes zeroed bytes, with memory behind them.
    pub fn new(len: usize) -> Result<(Self, Loan), Error> {
        Self::sparse(len, len)
    }

    /// The same, with memory behind only the first `reserved`.
    pub fn sparse(len: usize, reserved: usize) -> Result<(Self, Loan), Error> {
        let make = || {
            let file = segment::create("nearwire-group", len)?;
            segment::reserve(&file, 0..reserved)?;
            Ok::<_, io::Error>((Mapping::of(&file, len, true)?, file))
        };
        let (mapping, file) = make().map_err(|why| Error::system("allocate shared memory", why))?;
        let (issued, files) = &mut *lock(FILES.get());
        *issued = issued.wrapping_add(1);
        files.insert(*issued, file);
        Ok((Self(mapping), Loan { number: *issued, epoch: fork::epoch() }))
    }

    /// Maps what a peer has lent, if it has this length.
    pub fn map(file: OwnedFd, len: usize) -> Result<Self, Error> {
        let mapping = Fd::new(|| Ok(file)).and_then(|file| Mapping::of(&file, len, true));
        mapping.map(Self).map_err(|why| Error::system("map a peer's shared memory", why))
    }

    /// Puts memory behind part of its view, so that touching that cannot fail.
    pub fn reserve(&self, part: Mapped) -> Result<(), Error> {
        let start = part.as_ptr().addr() - self.0.view().as_ptr().addr();
        self.0
            .populate(start, part.len())
            .map_err(|why| Error::system("allocate shared memory", why))
    }

    /// The bytes.
    ///
    /// # Safety
    /// The view must not outlive the segment, nor be used in a forked child.
    #[allow(unsafe_code, reason = "the view does not keep the memory mapped")]
    pub unsafe fn view(&self) -> Mapped {
        self.0.view()
    }
}

/// The descriptor for a token, unless that is of another kind.
pub(super) fn descriptor(token: u64) -> Option<Result<Fd, String>> {
    (token & TOKEN == TOKEN).then(|| match lock(FILES.get()).1.get(&(token as u32)) {
        Some(file) => Fd::new(|| fcntl_dupfd_cloexec(file, 0)).map_err(|it| it.to_string()),
        None => Err(Loan::MISSING.into()),
    })
}
