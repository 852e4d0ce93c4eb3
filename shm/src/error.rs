//! What can go wrong while endpoints find each other.

use std::io;
use std::time::Duration;

use crate::Name;

/// A failure to open, join or connect.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument or a variable makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// A stated limit was reached.
    #[error("{0}")]
    Limit(String),
    /// A system call failed.
    #[error("could not {what}: {source}{}", advice(source))]
    System {
        /// What was being done.
        what: String,
        /// The system's answer.
        source: io::Error,
    },
    /// Another endpoint has this rank.
    #[error(
        "rank {rank} of job {job:?} is already taken; give each process its own rank, and each \
         job its own name"
    )]
    RankTaken {
        /// The job's name.
        job: String,
        /// The rank.
        rank: usize,
    },
    /// A live endpoint has this name.
    #[error("the name {0} is taken by a live endpoint; close that one, or choose another name")]
    NameTaken(Name),
    /// Two ranks of one job gave different sizes.
    #[error(
        "the ranks disagree on the size of the job: this one says {ours}, and rank {rank} says \
         {theirs}"
    )]
    SizeMismatch {
        /// The size given here.
        ours: usize,
        /// The other rank.
        rank: usize,
        /// The size given there.
        theirs: usize,
    },
    /// Some ranks had not come by the deadline.
    #[error("{missing} of job {job:?} did not join within {waited:?}{detail}")]
    NeverJoined {
        /// The job's name.
        job: String,
        /// The ranks, as in "ranks 2, 5".
        missing: String,
        /// The deadline.
        waited: Duration,
        /// The last obstacle that was met, or else advice, with its leading punctuation.
        detail: String,
    },
    /// The other endpoint cannot work with this one.
    #[error("{0}")]
    Refused(String),
    /// Nothing listens under that name or address.
    #[error(
        "no endpoint answers there: it has closed, or its sockets are in another NEARWIRE_DIR or network namespace"
    )]
    Absent,
    /// Something is in the way that may pass.
    #[error("{0}")]
    Busy(String),
}

impl Error {
    pub(crate) fn system(what: impl Into<String>, source: impl Into<io::Error>) -> Self {
        Self::System { what: what.into(), source: source.into() }
    }
}

fn advice(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::EMFILE) => "; each peer takes one descriptor, so raise `ulimit -n`",
        Some(libc::EFBIG) => "; an inbox is a sparse file of 50 MiB, so raise `ulimit -f`",
        Some(libc::EACCES) => "; if NEARWIRE_DIR is set, give each user a folder of its own",
        _ => "",
    }
}
