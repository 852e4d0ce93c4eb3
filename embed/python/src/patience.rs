//! The waits of groups and channels, which cannot be cut into slices and so call back instead.

use nearwire_groups::Patience;
use pyo3::prelude::*;

use crate::arguments::Timeout;
use crate::wait::run_errands;

/// For a wait that is without the GIL. It gives up when it `is_over`, or when a signal's handler
/// raises, whose exception comes beside the answer.
pub fn patiently<W, T>(
    is_over: impl Fn() -> bool,
    timeout: Option<Timeout>,
    waiter: &W,
    wait: impl for<'a> FnOnce(&'a W, Patience<'a>) -> T,
) -> (T, PyResult<()>) {
    let mut signals = Ok(());
    let mut go_on = || {
        if signals.is_ok() {
            let attend = |py: Python<'_>| py.check_signals().and_then(|()| run_errands(py));
            signals = Python::try_attach(attend).transpose().map(drop);
        }
        signals.is_ok() && !is_over()
    };
    let answer = wait(waiter, Patience::new(timeout.map(|it| it.0)).asking(&mut go_on));
    (answer, signals)
}
