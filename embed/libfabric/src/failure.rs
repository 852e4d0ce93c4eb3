//! Errors, as libfabric's numbers with nearwire's words.

use std::ffi::c_int;
use std::fmt;
use std::io::Write;
use std::sync::{Mutex, PoisonError};

use nearwire::ErrorKind;

use crate::abi::*;

/// A call's result. The error is positive here, and negated on its way to C.
pub type Result<T = ()> = std::result::Result<T, c_int>;

/// Why an operation ended in an error completion.
#[derive(Clone, Debug)]
pub struct Failure {
    pub code: c_int,
    cause: Cause,
}

#[derive(Clone, Debug)]
enum Cause {
    Fixed(&'static str),
    Nearwire(nearwire::Error),
}

impl Failure {
    pub const fn new(code: c_int, text: &'static str) -> Self {
        Self { code, cause: Cause::Fixed(text) }
    }

    /// Prints it, the first time that its number comes up in this process. An MPI shows only the
    /// number, which says too little about a job that cannot work as it was started.
    pub fn announced(self) -> Self {
        static SAID: Mutex<Vec<c_int>> = Mutex::new(Vec::new());
        let mut said = SAID.lock().unwrap_or_else(PoisonError::into_inner);
        if !said.contains(&self.code) {
            said.push(self.code);
            // One write, so that the lines of several ranks do not mix.
            let _ = std::io::stderr().write_all(format!("nearwire: {self}\n").as_bytes());
        }
        self
    }
}

impl From<nearwire::Error> for Failure {
    #[cold]
    fn from(error: nearwire::Error) -> Self {
        let (code, speaks_for_itself) = match error.kind() {
            ErrorKind::Truncated => (FI_ETRUNC, true),
            ErrorKind::Cancelled => (FI_ECANCELED, true),
            ErrorKind::PeerLost => (FI_ECONNRESET, true),
            ErrorKind::InvalidInput => (FI_EINVAL, false),
            ErrorKind::Limit => (FI_ENOSPC, false),
            ErrorKind::Incompatible => (FI_EHOSTUNREACH, false),
            ErrorKind::TimedOut => (FI_ETIMEDOUT, false),
            ErrorKind::BadBuffer => (FI_EFAULT, false),
            ErrorKind::Forked => (FI_EOPBADSTATE, false),
            _ => (FI_EIO, false),
        };
        let failure = Self { code, cause: Cause::Nearwire(error) };
        if speaks_for_itself { failure } else { failure.announced() }
    }
}

/// The number of one of nearwire's errors.
pub fn code(error: nearwire::Error) -> c_int {
    Failure::from(error).code
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Cause::Fixed(text) => f.write_str(text),
            Cause::Nearwire(error) => error.fmt(f),
        }
    }
}
