//! Codes, the calling thread's last message, and the barrier that no panic passes.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nearwire::{Error, ErrorKind};

/// The call has done its work.
pub const NW_OK: c_int = 0;
/// The operation has started, and nw_poll() will give its end.
pub const NW_PENDING: c_int = 1;
/// There was nothing to give, or no room. Nothing has happened.
pub const NW_AGAIN: c_int = 2;
/// An argument, a setting or a variable makes no sense.
pub const NW_ERROR_INVALID: c_int = -1;
/// A stated limit was reached.
pub const NW_ERROR_LIMIT: c_int = -2;
/// Another endpoint has this rank of this job.
pub const NW_ERROR_RANK_TAKEN: c_int = -3;
/// The other side has another size of job, user, machine or version.
pub const NW_ERROR_INCOMPATIBLE: c_int = -4;
/// The time ran out. No message was lost.
pub const NW_ERROR_TIMED_OUT: c_int = -5;
/// The caller cancelled it. No message was lost.
pub const NW_ERROR_CANCELLED: c_int = -6;
/// The receive buffer was too short, and has what fits. The status has the true length.
pub const NW_ERROR_TRUNCATED: c_int = -7;
/// The peer exited, closed its endpoint, or was cut off.
pub const NW_ERROR_PEER_LOST: c_int = -8;
/// The peer took its buffer back while it was being read or written.
pub const NW_ERROR_WITHDRAWN: c_int = -9;
/// A buffer is null, runs past its allocation, or is not the kind of memory that was stated.
pub const NW_ERROR_BAD_BUFFER: c_int = -10;
/// The GPU driver failed, and no rung was left.
pub const NW_ERROR_DRIVER: c_int = -11;
/// A system call failed, or memory ran out.
pub const NW_ERROR_SYSTEM: c_int = -12;
/// The handle was made before a fork, and this is the child.
pub const NW_ERROR_FORKED: c_int = -13;
/// A bug in the library. The handle can only be closed.
pub const NW_ERROR_INTERNAL: c_int = -14;
/// A live endpoint has this name.
pub const NW_ERROR_NAME_TAKEN: c_int = -15;

thread_local! {
    /// An array needs no destructor, so calls from exit handlers can still use it.
    static MESSAGE: Cell<[c_char; 1024]> = const { Cell::new([0; 1024]) };
}

/// The message of the last failure that this thread was given, by a call or in a completion or an
/// event. It stays until the next one, and is empty before the first.
#[unsafe(no_mangle)]
pub extern "C" fn nw_last_error() -> *const c_char {
    MESSAGE.with(|message| message.as_ptr().cast())
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn nw_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The code of a failure whose message has been stored.
#[derive(Debug)]
pub(crate) struct Failure(pub c_int);

pub(crate) type Result<T = c_int> = std::result::Result<T, Failure>;

/// Where a call writes a result.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// What the last [`Failure`] of this thread has stored.
pub(crate) fn last_message() -> String {
    // SAFETY: it ends in a zero, and this thread does not change it meanwhile.
    unsafe { CStr::from_ptr(nw_last_error()) }.to_string_lossy().into_owned()
}

/// As much of `text` as fits, with a zero behind it.
pub(crate) fn c_text<const N: usize>(text: &str) -> [c_char; N] {
    let fits = &text.as_bytes()[..text.floor_char_boundary(N - 1)];
    std::array::from_fn(|at| fits.get(at).map_or(0, |byte| *byte as c_char))
}

#[cold]
pub(crate) fn fail(code: c_int, text: impl Display) -> Failure {
    MESSAGE.set(c_text(&text.to_string()));
    Failure(code)
}

#[cold]
pub(crate) fn invalid(text: impl Display) -> Failure {
    fail(NW_ERROR_INVALID, text)
}

/// The argument called `name`, which may not be null.
#[inline(always)]
pub(crate) fn given<T>(pointer: Option<T>, name: &str) -> Result<T> {
    // By value, since a message that borrowed the name would have every call store it.
    #[cold]
    #[inline(never)]
    fn null(name: &str) -> Failure {
        invalid(format_args!("the argument `{name}` is null"))
    }
    pointer.ok_or_else(|| null(name))
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::InvalidInput => NW_ERROR_INVALID,
            ErrorKind::Limit => NW_ERROR_LIMIT,
            ErrorKind::RankTaken => NW_ERROR_RANK_TAKEN,
            ErrorKind::NameTaken => NW_ERROR_NAME_TAKEN,
            ErrorKind::Incompatible => NW_ERROR_INCOMPATIBLE,
            ErrorKind::TimedOut => NW_ERROR_TIMED_OUT,
            ErrorKind::Cancelled => NW_ERROR_CANCELLED,
            ErrorKind::Truncated => NW_ERROR_TRUNCATED,
            ErrorKind::PeerLost => NW_ERROR_PEER_LOST,
            ErrorKind::Withdrawn => NW_ERROR_WITHDRAWN,
            ErrorKind::BadBuffer => NW_ERROR_BAD_BUFFER,
            ErrorKind::Driver => NW_ERROR_DRIVER,
            ErrorKind::Forked => NW_ERROR_FORKED,
            _ => NW_ERROR_SYSTEM,
        };
        fail(code, error)
    }
}

/// Runs the body of a call.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result) -> c_int {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(code) | Err(Failure(code))) => code,
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or_else(|| panic.downcast_ref().copied()).unwrap_or("a panic");
            fail(NW_ERROR_INTERNAL, format_args!("a bug in nearwire: {text}")).0
        }
    }
}

/// A value that is not used again after a panic, which may have left it half changed.
#[derive(Debug)]
pub(crate) struct Fused<T> {
    value: T,
    blown: bool,
}

impl<T> Fused<T> {
    pub fn new(value: T) -> Self {
        Self { value, blown: false }
    }

    /// With whether a panic has met it.
    pub fn into_inner(self) -> (T, bool) {
        (self.value, self.blown)
    }

    /// Runs the body of a call on the handle called `name`.
    #[inline(always)]
    pub fn call(this: Option<&mut Self>, name: &str, body: impl FnOnce(&mut T) -> Result) -> c_int {
        #[cold]
        #[inline(never)]
        fn blown(name: &str) -> Failure {
            let text = format_args!("an earlier call met a bug in nearwire; close this {name}");
            fail(NW_ERROR_INTERNAL, text)
        }
        guard(|| {
            let this = given(this, name)?;
            if std::mem::replace(&mut this.blown, true) {
                return Err(blown(name));
            }
            let result = body(&mut this.value);
            this.blown = false;
            result
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_a_code_and_ends_the_use_of_its_handle() {
        let mut handle = Fused::new(());
        assert_eq!(Fused::call(Some(&mut handle), "link", |()| panic!("oh")), NW_ERROR_INTERNAL);
        assert_eq!(last_message(), "a bug in nearwire: oh");
        assert_eq!(Fused::call(Some(&mut handle), "link", |()| Ok(NW_OK)), NW_ERROR_INTERNAL);
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        invalid("é".repeat(600));
        assert_eq!(last_message(), "é".repeat(511));
    }
}
