//! What can go wrong, and the exception that each becomes.

use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};

use nearwire::ErrorKind;
use pyo3::exceptions::{PyBaseException, PySystemExit, PyTimeoutError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::array_wire::OWN_SPACE;
use crate::ranks::Ranks;
use crate::status::Status;

/// The thread that is ending the interpreter.
static EXITING: OnceLock<ThreadId> = OnceLock::new();

pub fn note_exit() {
    EXITING.get_or_init(|| thread::current().id());
}

/// Kept in place of an exception, whose traceback would keep the caller's frames alive.
#[derive(Clone, Debug)]
pub enum Failure {
    Core(nearwire::Error),
    /// The probe with which a receive begins has failed.
    Unmet(nearwire::Error),
    /// One of those two, to be told in the ranks of a group.
    InGroup(Box<Self>, Ranks),
    /// A question to a GPU's driver, or the work that a buffer waits for, has failed.
    Gpu(nearwire_ipc::Error),
    Closed,
    /// What closing reports, with the first cause.
    Undelivered(String, Box<Self>),
    Forked,
    Cancelled,
    /// PyTorch has freed the bytes under an operation.
    Moved,
    /// An array message has been dropped, for this reason.
    Unusable(String),
    /// What making the arrays of a request has raised.
    Raised(Arc<Py<PyBaseException>>),
}

impl Failure {
    pub fn is_cancelled(&self) -> bool {
        match self {
            Self::Core(error) => error.kind() == ErrorKind::Cancelled,
            Self::InGroup(failure, _) => failure.is_cancelled(),
            other => matches!(other, Self::Cancelled),
        }
    }
}

impl From<nearwire::Error> for Failure {
    fn from(error: nearwire::Error) -> Self {
        Self::Core(error)
    }
}

impl From<Failure> for PyErr {
    #[cold]
    fn from(failure: Failure) -> Self {
        let (failure, ranks) = match failure {
            Failure::InGroup(failure, ranks) => (*failure, ranks),
            other => (other, Ranks::PEERS),
        };
        match failure {
            Failure::InGroup(..) => failure.into(),
            Failure::Core(error) | Failure::Unmet(error) if is_closed(&error) => {
                Failure::Closed.into()
            }
            Failure::Core(error) => of_core(&error, None, &ranks),
            Failure::Unmet(error) => of_core(&error, Some("receive from"), &ranks),
            Failure::Undelivered(text, first) => match *first {
                Failure::Core(first) => {
                    let is_lost = first.kind() == ErrorKind::PeerLost;
                    ours(
                        if is_lost { "PeerLost" } else { "Error" },
                        &text,
                        Some((first.peer(), None)),
                    )
                }
                _ => ours("Error", &text, None),
            },
            Failure::Gpu(error) if error.is_bad_buffer() || error.is_about_capture() => {
                PyValueError::new_err(error.to_string())
            }
            Failure::Gpu(error) => ours("Error", &error.to_string(), None),
            // A daemon thread then ends without a traceback.
            Failure::Closed if EXITING.get().is_some_and(|it| *it != thread::current().id()) => {
                PySystemExit::new_err(())
            }
            Failure::Closed => ours("Error", "the endpoint is closed", None),
            Failure::Forked => ours(
                "Error",
                "this endpoint was made before a fork and belongs to the parent; open a new one here",
                None,
            ),
            Failure::Cancelled => ours("Cancelled", "the request was cancelled", None),
            Failure::Moved => ours(
                "Error",
                "the tensor's storage was moved while its request was pending, as by resize_ or \
                 share_memory_, so the message's bytes cannot be trusted",
                None,
            ),
            Failure::Raised(error) => {
                Python::attach(|py| PyErr::from_value(error.bind(py).clone().into_any()))
            }
            Failure::Unusable(why) => {
                ours("Error", &format!("an array message was dropped: {why}"), None)
            }
        }
    }
}

/// Whether our own closing has ended it. `Withdrawn` would blame the peer.
fn is_closed(error: &nearwire::Error) -> bool {
    error.kind() == ErrorKind::Withdrawn && error.reason().starts_with("the endpoint was closed")
}

fn of_core(error: &nearwire::Error, own_verb: Option<&str>, ranks: &Ranks) -> PyErr {
    let (reason, mut status) =
        (error.reason(), error.status().map(|it| ranks.status(Status::received(it))));
    let text = match error.operation() {
        Some((verb, part)) if part.matching_space() == OWN_SPACE => {
            status = None;
            format!(
                "{verb} rank {} (an array) failed: {reason}",
                ranks.of(part.source().unwrap_or(0))
            )
        }
        Some((verb, envelope)) => {
            format!("{} {} failed: {reason}", own_verb.unwrap_or(verb), ranks.spell(envelope))
        }
        None => reason.into(),
    };
    if let (ErrorKind::Declined, Some(left)) = (error.kind(), &status) {
        return other_kind(left);
    }
    let class = match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::BadBuffer => return PyValueError::new_err(text),
        ErrorKind::TimedOut => return PyTimeoutError::new_err(text),
        ErrorKind::PeerLost => "PeerLost",
        ErrorKind::Truncated => "Truncated",
        ErrorKind::Cancelled => "Cancelled",
        ErrorKind::Withdrawn => "Withdrawn",
        ErrorKind::NameTaken => "NameTaken",
        _ => "Error",
    };
    ours(class, &text, Some((error.peer().map(|peer| ranks.of(peer)), status)))
}

/// A receive has met a message that is for the other call, and has left it waiting.
fn other_kind(Status { source, tag, is_array, is_object, .. }: &Status) -> PyErr {
    let (sent, wanted) = match (is_array, is_object) {
        (true, _) => ("send_array", "recv_array"),
        (_, true) => ("send_object", "recv_object"),
        _ => ("send", "recv"),
    };
    PyTypeError::new_err(format!(
        "the next message from rank {source} (tag {tag}) was sent with {sent}, and is still \
         waiting; take it with {wanted}"
    ))
}

fn ours(class: &str, text: &str, about: Option<(Option<usize>, Option<Status>)>) -> PyErr {
    let make = |py: Python<'_>| {
        // After Ctrl-C on a terminal, a peer's exit may come before our own signal is handled.
        py.check_signals()?;
        let error = py.import("nearwire._errors")?.call_method1(class, (text,))?;
        if let Some((peer, status)) = about {
            error.setattr("peer", peer)?;
            error.setattr("status", status)?;
        }
        Ok(PyErr::from_value(error))
    };
    Python::attach(make).unwrap_or_else(|failed: PyErr| failed)
}
