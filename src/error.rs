//! Errors: what happened, to what, and what to do.

use std::fmt;
use std::sync::Arc;

use crate::{Match, Status};

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, a setting or a variable makes no sense.
    InvalidInput,
    /// A stated limit was reached.
    Limit,
    /// Another endpoint has this rank of this job.
    RankTaken,
    /// The other endpoint cannot work with this one: another size of job, user, machine or
    /// version.
    Incompatible,
    /// The time ran out. No message was lost.
    TimedOut,
    /// The caller cancelled it. No message was lost.
    Cancelled,
    /// The receive buffer was too short, and has what fits. See [`Error::status`].
    Truncated,
    /// The peer exited, closed its endpoint, or was cut off.
    PeerLost,
    /// The peer took its buffer back while it was being read or written.
    Withdrawn,
    /// A buffer runs past its allocation, or is not the kind of memory that was stated.
    BadBuffer,
    /// The GPU driver failed, and no rung was left. See [`Error::call`] and [`Error::code`].
    Driver,
    /// A system call failed, or memory ran out.
    System,
    /// The endpoint was made before a `fork`, and this is the child.
    Forked,
    /// The next message was left waiting, by [`Match::only_if`] or because it has parts. See
    /// [`Error::status`].
    Declined,
    /// A live endpoint has this [name](crate::Builder::name).
    NameTaken,
}

/// Why an operation failed. The endpoint goes on working, and other messages are not affected.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    text: String,
    peer: Option<usize>,
    status: Option<Status>,
    call: Option<(String, u32)>,
    operation: Option<(&'static str, Match)>,
    /// What a binding may have no use for.
    advice: String,
    /// Whether the failure has used up the message that a receive had matched.
    is_loss: bool,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        let (peer, status, call, operation, advice, is_loss) = Default::default();
        Self(Arc::new(Details {
            kind,
            text: text.into(),
            peer,
            status,
            call,
            operation,
            advice,
            is_loss,
        }))
    }

    #[cold]
    pub(crate) fn invalid(text: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, text)
    }

    pub(crate) fn timed_out() -> Self {
        Self::new(ErrorKind::TimedOut, "its timeout ran out")
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "it was cancelled")
    }

    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Withdrawn, "the endpoint was closed")
    }

    fn edit(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    /// Puts `context` in front of the cause.
    #[cold]
    pub(crate) fn within(self, context: impl fmt::Display) -> Self {
        self.edit(|details| details.text = format!("{context}: {}", details.text))
    }

    /// Puts `detail` behind the cause.
    pub(crate) fn and(self, detail: impl fmt::Display) -> Self {
        self.edit(|details| details.text = format!("{} {detail}", details.text))
    }

    #[cold]
    pub(crate) fn of_operation(self, verb: &'static str, envelope: Match) -> Self {
        self.edit(|details| details.operation = Some((verb, envelope)))
    }

    /// Makes the operation part of the cause.
    pub(crate) fn flattened(self) -> Self {
        let text = self.to_string();
        self.edit(|details| {
            (details.text, details.operation, details.advice) = (text, None, String::new())
        })
    }

    pub(crate) fn with_advice(self, advice: String) -> Self {
        self.edit(|details| details.advice = advice)
    }

    pub(crate) fn having_lost(self, message: Status) -> Self {
        self.edit(|details| (details.status, details.is_loss) = (Some(message), true))
    }

    pub(crate) fn is_by_choice(&self) -> bool {
        matches!(self.kind(), ErrorKind::TimedOut | ErrorKind::Cancelled)
    }

    pub(crate) fn lost_message(&self) -> Option<Status> {
        self.0.status.filter(|_| self.0.is_loss)
    }

    pub(crate) fn with_peer(self, peer: usize) -> Self {
        self.edit(|details| details.peer = Some(peer))
    }

    pub(crate) fn with_status(self, status: Status) -> Self {
        self.edit(|details| details.status = Some(status))
    }

    pub(crate) fn with_call(self, call: Option<(&str, u32)>) -> Self {
        self.edit(|details| details.call = call.map(|(call, code)| (call.to_owned(), code)))
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Its cause in words, without the operation and without advice about vectors or spaces.
    pub fn reason(&self) -> &str {
        &self.0.text
    }

    /// The operation that has failed, such as "send to" or "receive from", and its envelope.
    #[doc(hidden)]
    pub fn operation(&self) -> Option<(&'static str, Match)> {
        self.0.operation
    }

    /// The peer that it concerns, if it concerns one.
    pub fn peer(&self) -> Option<usize> {
        self.0.peer
    }

    /// The message that a failed receive had matched, with its true length.
    pub fn status(&self) -> Option<Status> {
        self.0.status
    }

    /// The driver call or system call that failed, in this process or the peer's.
    pub fn call(&self) -> Option<&str> {
        self.0.call.as_ref().map(|(call, _)| call.as_str())
    }

    /// What that call returned.
    pub fn code(&self) -> Option<u32> {
        self.0.call.as_ref().map(|(_, code)| *code)
    }

    // These are not `From`, which would make the inner crates' errors part of this crate's API.
    #[cold]
    pub(crate) fn of_system(error: nearwire_shm::Error) -> Self {
        use nearwire_shm::Error as Shm;
        let kind = match error {
            Shm::Invalid(_) => ErrorKind::InvalidInput,
            Shm::Limit(_) => ErrorKind::Limit,
            Shm::RankTaken { .. } => ErrorKind::RankTaken,
            Shm::NameTaken(_) => ErrorKind::NameTaken,
            Shm::SizeMismatch { .. } | Shm::Refused(_) => ErrorKind::Incompatible,
            Shm::NeverJoined { .. } => ErrorKind::TimedOut,
            Shm::Absent => ErrorKind::PeerLost,
            _ => ErrorKind::System,
        };
        Self::new(kind, error.to_string())
    }

    #[cold]
    pub(crate) fn of_driver(error: nearwire_ipc::Error) -> Self {
        let kind = match () {
            () if error.is_bad_buffer() => ErrorKind::BadBuffer,
            () if error.is_about_capture() => ErrorKind::InvalidInput,
            () => ErrorKind::Driver,
        };
        Self::new(kind, error.to_string()).with_call(error.call().zip(error.code()))
    }

    #[cold]
    pub(crate) fn of_kernel_copy(error: &nearwire_shm::CopyError) -> Self {
        let call = error.source.raw_os_error().map(|code| (error.call, code as u32));
        Self::new(ErrorKind::System, error.to_string()).with_call(call)
    }
}

impl From<crate::LayoutError> for Error {
    fn from(why: crate::LayoutError) -> Self {
        Self::invalid(why.to_string())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((verb, envelope)) = &self.0.operation {
            write!(f, "{verb} {envelope} failed: ")?;
        }
        write!(f, "{}{}", self.0.text, self.0.advice)
    }
}

/// One line, because this is what a `main` that returns an error prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.0.kind)
    }
}

impl std::error::Error for Error {}

/// A number of bytes as people write it.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
        match units.iter().find(|(shift, _)| self.0 != 0 && self.0.trailing_zeros() >= *shift) {
            Some((shift, unit)) => write!(f, "{} {unit}", self.0 >> shift),
            None if self.0 == 1 => f.write_str("1 byte"),
            None => write!(f, "{} bytes", self.0),
        }
    }
}
