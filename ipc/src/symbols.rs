//! Tables of driver functions that are looked up at run time.

use crate::Error;

/// The code for a function that the library lacks, in CUDA and in HIP.
pub const NOT_FOUND: u32 = 500;
/// The code for work that has not finished.
const NOT_READY: u32 = 600;
/// The code for the default stream while a blocking stream is being captured.
const IMPLICIT_CAPTURE: u32 = 906;

/// A call's failure. Unlike an [`Error`] it costs no allocation, and polls fail all the time.
#[derive(Clone, Copy, Debug)]
pub struct Failure {
    pub call: &'static str,
    pub code: u32,
}

impl From<Failure> for Error {
    #[cold]
    fn from(failure: Failure) -> Error {
        Error::driver(failure.call, failure.code)
    }
}

/// Reads the answer to a query of a stream or an event.
pub(crate) fn has_finished(answer: Result<(), Failure>) -> Result<bool, Error> {
    match answer {
        Ok(()) => Ok(true),
        Err(Failure { code: NOT_READY, .. }) => Ok(false),
        Err(failure) => Err(failure.into()),
    }
}

/// Asks for a stream's capture status. Unlike other calls, being refused does no harm to this one.
pub(crate) fn is_capturing(
    ask: impl FnOnce(&mut u32) -> Result<(), Failure>,
) -> Result<bool, Error> {
    let mut status = 0;
    match ask(&mut status) {
        Ok(()) => Ok(status != 0),
        Err(Failure { code: IMPLICIT_CAPTURE, .. }) => Ok(true),
        Err(failure) => Err(failure.into()),
    }
}

/// Runs a call that has one result, which it writes through a pointer.
pub fn output<T: Default>(call: impl FnOnce(&mut T) -> Result<(), Failure>) -> Result<T, Error> {
    let mut value = T::default();
    call(&mut value)?;
    Ok(value)
}

/// Defines a table with one method for each function. `name | "symbol"` prefers that symbol, for a
/// later version with the same signature. Codes stay plain numbers, since a newer driver has some
/// that no enum of ours would, and a missing function fails with [`NOT_FOUND`].
///
/// A function is `safe` if its references and the driver's own checks rule out harm to host memory,
/// given the promise that `load` takes.
#[doc(hidden)]
#[macro_export]
macro_rules! functions {
    (@method safe $($rest:tt)*) => { pub fn $($rest)* };
    (@method raw $($rest:tt)*) => { pub unsafe fn $($rest)* };
    ($(#[$doc:meta])* $table:ident {
        $($safety:ident $name:ident $(| $symbol:literal)? ($($arg:ident: $type:ty),*);)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        #[allow(non_snake_case, clippy::type_complexity, reason = "the driver's own names and types")]
        pub struct $table {
            $($name: Option<unsafe extern "C" fn($($type),*) -> u32>,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments, reason = "the driver's own signatures")]
        impl $table {
            /// # Safety
            /// The library must be the one that the table describes, and stay loaded for good. The
            /// table must be given only handles that came from it and have not been destroyed.
            pub unsafe fn load(library: &libloading::Library) -> $table {
                $table {$(
                    $name: [$($symbol,)? stringify!($name)].into_iter().find_map(|symbol| {
                        // SAFETY: the caller vouches for the library, and so for the signature.
                        unsafe { library.get(symbol) }.ok().map(|function| *function)
                    }),
                )*}
            }

            $($crate::symbols::functions! { @method $safety
                $name(&self, $($arg: $type),*) -> std::result::Result<(), $crate::symbols::Failure> {
                    let code = match self.$name {
                        // SAFETY: the library stays loaded, and the arguments are valid by their
                        // types or by the caller's promise.
                        Some(function) => unsafe { function($($arg),*) },
                        None => $crate::symbols::NOT_FOUND,
                    };
                    if code == 0 {
                        return Ok(());
                    }
                    Err($crate::symbols::Failure { call: stringify!($name), code })
                }
            })*
        }
    };
}

pub use functions;
