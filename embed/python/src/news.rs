//! Peer events and counters, as the named tuples of `nearwire._news`.

use nearwire::{Counters, PeerEvent, Rung};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

pub struct Event(pub PeerEvent);

impl<'py> IntoPyObject<'py> for Event {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let fields = match self.0 {
            PeerEvent::Joined(peer) => ("joined", Some(peer), String::new()),
            PeerEvent::Left(peer, why) => ("left", Some(peer), why.reason().into()),
            PeerEvent::Missed(count) => ("missed", None, format!("{count} events were dropped")),
            other => ("missed", None, format!("{other:?}")),
        };
        py.import("nearwire._news")?.call_method1("PeerEvent", fields)
    }
}

pub fn counters<'py>(py: Python<'py>, counters: &Counters) -> PyResult<Bound<'py, PyAny>> {
    let by_rung = |count: fn(&Counters, Rung) -> u64| {
        let counts = Rung::ALL.iter().map(|rung| (rung.name(), count(counters, *rung)));
        counts.filter(|(_, count)| *count != 0).into_py_dict(py)
    };
    let refusals: Vec<_> = counters.refusals().iter().map(ToString::to_string).collect();
    let (sent_by, received_by) = (by_rung(Counters::sent_by)?, by_rung(Counters::received_by)?);
    let fields =
        (counters.sent(), counters.received(), sent_by, received_by, counters.refused(), refusals);
    py.import("nearwire._news")?.call_method1("Counters", fields)
}
