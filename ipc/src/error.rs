//! The crate's one error type.

use std::fmt;
use std::sync::Arc;

use crate::Stream;

/// Why something could not be done, with the driver's call and code where a driver refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Arc<Cause>);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Cause {
    text: String,
    call: Option<&'static str>,
    code: Option<u32>,
    bad_buffer: bool,
    capturing: bool,
    extent: Extent,
}

/// How widely a failure to open a peer's memory holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Extent {
    /// For now: the next try may work.
    Moment,
    /// For that allocation.
    #[default]
    Allocation,
    /// For every allocation of that peer on that GPU.
    Pair,
}

impl Error {
    /// An error that no driver call reported.
    pub fn new(text: impl Into<String>) -> Error {
        Error(Arc::new(Cause { text: text.into(), ..Cause::default() }))
    }

    /// The failure of a driver call. `code` is in the numbering that CUDA and HIP share.
    pub fn driver(call: &'static str, code: u32) -> Error {
        let text = match meaning(code) {
            Some(meaning) => format!("{call} failed with code {code} ({meaning})"),
            None => format!("{call} failed with code {code}"),
        };
        Error(Arc::new(Cause { text, call: Some(call), code: Some(code), ..Cause::default() }))
    }

    /// A range that is not memory of the kind that it should be.
    pub fn bad_buffer(text: String) -> Error {
        Error(Arc::new(Cause { text, bad_buffer: true, ..Cause::default() }))
    }

    pub(crate) fn capturing(stream: Stream) -> Error {
        let text = format!(
            "{stream} is being captured into a graph, which cannot hold this call; use a channel, \
             or make the call before or after the capture"
        );
        Error(Arc::new(Cause { text, capturing: true, ..Cause::default() }))
    }

    /// Puts what was being attempted in front of the cause.
    pub(crate) fn during(mut self, attempt: impl fmt::Display) -> Error {
        let cause = Arc::make_mut(&mut self.0);
        cause.text = format!("{attempt}: {}", cause.text);
        self
    }

    pub(crate) fn holding_for(mut self, extent: Extent) -> Error {
        Arc::make_mut(&mut self.0).extent = extent;
        self
    }

    /// The driver call that failed.
    pub fn call(&self) -> Option<&'static str> {
        self.0.call
    }

    /// The code that the driver returned.
    pub fn code(&self) -> Option<u32> {
        self.0.code
    }

    /// Whether the context is lost, so that no other route through it can work either.
    pub fn is_sticky(&self) -> bool {
        matches!(self.0.code, Some(4 | 214 | 220 | 700 | 702 | 709 | 710 | 714..=719 | 810))
    }

    /// Whether the caller's buffer is at fault: too short, or not the kind that was stated.
    pub fn is_bad_buffer(&self) -> bool {
        self.0.bad_buffer
    }

    /// Whether the caller named a stream that is being captured.
    pub fn is_about_capture(&self) -> bool {
        self.0.capturing
    }

    /// How widely it holds, if it is a failure to import.
    pub fn extent(&self) -> Extent {
        self.0.extent
    }
}

fn meaning(code: u32) -> Option<&'static str> {
    Some(match code {
        1 => "invalid value",
        2 => "out of memory",
        3 => "the application has not initialised the driver",
        4 => "the driver has shut down",
        34 => "the driver library is a stub",
        100 => "no device",
        101 => "invalid device",
        201 => "invalid context",
        205 => "mapping failed",
        208 => "already mapped",
        214 => "uncorrectable memory error",
        217 => "no peer access between these GPUs",
        218 => "invalid PTX",
        222 => "unsupported PTX version",
        304 => "a system call failed",
        400 => "invalid handle",
        500 => "this driver lacks the symbol",
        700 => "illegal address",
        702 => "a kernel timed out",
        709 => "the context was destroyed",
        712 => "already registered",
        719 => "a kernel failed",
        800 => "not permitted",
        801 => "not supported",
        900 => "not permitted during a graph capture",
        906 => "a blocking stream is being captured",
        _ => return None,
    })
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}

impl std::error::Error for Error {}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;
