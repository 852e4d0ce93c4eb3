//! Events for `tracing` subscribers.

/// Like `tracing::event!`. A subscriber runs in the middle of progress, which cannot be unwound
/// while buffers are lent, so its panic goes no further.
macro_rules! event {
    ($level:ident, $($fields:tt)*) => {
        drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            tracing::event!(tracing::Level::$level, $($fields)*);
        })))
    };
}

pub(crate) use event;
