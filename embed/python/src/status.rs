//! What a call says of its message.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::array_wire::Content;

/// A rung's name, and the names of those passed over with the reasons.
type Words = (String, Vec<(String, String)>);

#[derive(Clone, Debug)]
enum Route {
    Of(nearwire::Status),
    Unpickled(Arc<Words>),
}

/// A message that was sent, received or found.
#[pyclass(module = "nearwire")]
#[derive(Clone, Debug)]
pub struct Status {
    /// The sender's peer number, or its rank in the group.
    #[pyo3(get)]
    pub source: usize,
    /// The other end: the source of a received message, and the destination of a sent one.
    #[pyo3(get)]
    pub peer: usize,
    /// The tag that it was sent with.
    #[pyo3(get)]
    pub tag: u64,
    /// Its length in bytes, as it was sent.
    #[pyo3(get)]
    pub nbytes: usize,
    /// Whether it was sent with `send_array`.
    #[pyo3(get)]
    pub is_array: bool,
    /// Whether it was sent with `send_object`.
    #[pyo3(get)]
    pub is_object: bool,
    route: Route,
}

impl Status {
    #[inline]
    pub fn received(status: nearwire::Status) -> Self {
        Self::from(status.peer(), status)
    }

    #[inline]
    pub fn from(source: usize, status: nearwire::Status) -> Self {
        let content = Content::of(&status);
        let (is_array, is_object) = (content == Content::Array, content == Content::Object);
        let (peer, tag) = (status.peer(), status.tag());
        let nbytes = if content == Content::Plain { status.len() } else { 0 };
        Self { source, peer, tag, nbytes, is_array, is_object, route: Route::Of(status) }
    }

    /// Gives an array message's status the bytes of its arrays.
    pub fn of_array(self, nbytes: usize) -> Self {
        Self { nbytes, ..self }
    }

    /// Gives its two ends other numbers.
    #[inline(always)]
    pub fn renumbered(self, number: impl Fn(usize) -> usize) -> Self {
        Self { source: number(self.source), peer: number(self.peer), ..self }
    }

    fn reasons(&self) -> Vec<(String, String)> {
        match &self.route {
            Route::Of(status) => status
                .passed_over()
                .map(|(rung, why)| (rung.to_string(), why.to_string()))
                .collect(),
            Route::Unpickled(words) => words.1.clone(),
        }
    }
}

#[pymethods]
impl Status {
    /// The rung that carried it, such as "inline" or "gpu-ipc".
    #[getter]
    fn rung(&self) -> &str {
        match &self.route {
            Route::Of(status) => status.rung().name(),
            Route::Unpickled(words) => &words.0,
        }
    }

    /// The higher rungs that did not carry it, each with the reason.
    #[getter]
    fn passed_over<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.reasons().into_py_dict(py).map(Bound::into_any)
    }

    fn __repr__(&self) -> String {
        let Self { source, tag, nbytes, .. } = self;
        format!("Status(source={source}, tag={tag}, nbytes={nbytes}, rung='{}')", self.rung())
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let words = (self.rung(), self.reasons());
        let state =
            (self.source, self.peer, self.tag, self.nbytes, (self.is_array, self.is_object), words);
        Ok((py.get_type::<Self>().getattr("_unpickle")?, state).into_pyobject(py)?.into_any())
    }

    #[staticmethod]
    fn _unpickle(
        source: usize,
        peer: usize,
        tag: u64,
        nbytes: usize,
        content: (bool, bool),
        words: Words,
    ) -> Self {
        let (is_array, is_object) = content;
        Self {
            source,
            peer,
            tag,
            nbytes,
            is_array,
            is_object,
            route: Route::Unpickled(Arc::new(words)),
        }
    }
}
