//! Peers, tags, spaces and timeouts as Python gives them.

use std::time::Duration;

use nearwire::Match;
use pyo3::exceptions::{PyOverflowError, PyValueError};
use pyo3::prelude::*;

use crate::failure::Failure;
use crate::ranks::Ranks;

/// A peer, a tag or a count.
#[derive(Clone, Copy)]
pub struct Number(pub u64);

impl FromPyObject<'_, '_> for Number {
    type Error = PyErr;

    #[inline(always)]
    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        object.extract().map(Self).map_err(|error| explain(&object, error))
    }
}

#[cold]
fn explain(number: &Bound<'_, PyAny>, error: PyErr) -> PyErr {
    if !error.is_instance_of::<PyOverflowError>(number.py()) {
        return error;
    }
    PyValueError::new_err(format!(
        "{number} is out of range: ranks and tags go from 0 to 2**64 - 1, and None receives any"
    ))
}

/// A matching space of the application's. The module's own lie above these.
#[derive(Clone, Copy)]
pub struct Space(pub u32);

impl FromPyObject<'_, '_> for Space {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match object.extract() {
            Ok(space) if space < 1 << 30 => Ok(Self(space)),
            Err(error) if !error.is_instance_of::<PyOverflowError>(object.py()) => Err(error),
            _ => Err(PyValueError::new_err(format!(
                "{} is out of range: spaces go from 0 to 2**30 - 1",
                *object
            ))),
        }
    }
}

/// Seconds. What no `Duration` holds is as good as for ever.
#[derive(Clone, Copy)]
pub struct Timeout(pub Duration);

impl FromPyObject<'_, '_> for Timeout {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match object.extract::<f64>()? {
            seconds if seconds >= 0.0 => {
                Ok(Self(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
            }
            other => Err(PyValueError::new_err(format!(
                "a timeout is None or a number of seconds from 0 up, not {other}"
            ))),
        }
    }
}

/// The ranks in any iterable.
pub fn ranks(ranks: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
    ranks.try_iter()?.map(|rank| Ok(rank?.extract::<Number>()?.0 as usize)).collect()
}

/// Which messages a call takes.
pub struct Wanted {
    pub ranks: Ranks,
    /// For the core. The rest is as the caller gave it.
    pub from: Match,
    pub source: Option<Number>,
    pub tag: Option<Number>,
    pub space: Space,
}

impl Wanted {
    #[inline]
    pub fn within(&self, timeout: Option<Timeout>) -> Match {
        timeout.map_or(self.from, |timeout| self.from.timeout(timeout.0))
    }

    /// The failure of the probe with which a receive begins.
    pub fn unmet(&self, why: nearwire::Error) -> Failure {
        self.ranks.failure(Failure::Unmet(why))
    }

    pub fn timed_out(&self, call: &str) -> String {
        let name = |what: &str, number: Option<Number>| {
            number.map_or_else(|| format!("any {what}"), |number| format!("{what} {}", number.0))
        };
        let (source, tag) = (name("rank", self.source), name("tag", self.tag));
        let space = match self.space.0 {
            0 => String::new(),
            space => format!(", space {space}"),
        };
        let within = self.ranks.suffix();
        format!("{call} {source}{within} ({tag}{space}) failed: its timeout ran out")
    }
}
