//! What an array's elements are to a collective.

use std::sync::{Arc, Mutex};

use nearwire_groups::{Collective, Op, Type};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;

use super::Given;
use crate::arrays::{Describer, Helper};
use crate::guarded::lock;
use crate::view::Terms;

static ELEMENT_OF: Helper = Helper::new("nearwire._elements", "element_of");
/// By their dtypes, which libraries mostly have one of each. Locked only with the GIL.
static KNOWN: Mutex<Vec<(Py<PyAny>, Arc<Element>)>> = Mutex::new(Vec::new());
const MOST_KNOWN: usize = 48;
/// How the name of a number in the other byte order starts.
const SWAPPED: &str = if cfg!(target_endian = "little") { "'>" } else { "'<" };

#[derive(PartialEq, Eq)]
pub struct Element {
    /// That of its dtype.
    name: Arc<str>,
    pub size: usize,
    /// `None` for one that can only be moved.
    number: Option<Type>,
    is_located: bool,
}

impl Element {
    /// That of both arrays, if there is either.
    #[inline]
    pub fn shared(
        buffer: Given<'_, '_>,
        out: Given<'_, '_>,
        terms: Terms<'_>,
    ) -> PyResult<Option<Arc<Self>>> {
        let of = |array: Given<'_, '_>| array.map(|it| Self::of(it, terms)).transpose();
        match (of(buffer)?, of(out)?) {
            (Some(ours), Some(theirs)) if ours != theirs => Err(PyTypeError::new_err(format!(
                "the buffer has the dtype {}, but out= has {}",
                ours.name, theirs.name
            ))),
            (ours, theirs) => Ok(ours.or(theirs)),
        }
    }

    fn of(array: &Bound<'_, PyAny>, terms: Terms<'_>) -> PyResult<Arc<Self>> {
        let dtype = array.getattr_opt(intern!(array.py(), "dtype"))?.filter(|it| !it.is_none());
        if let Some(dtype) = &dtype
            && let Some((_, element)) = lock(&KNOWN).iter().find(|it| dtype.is(&it.0))
        {
            return Ok(Arc::clone(element));
        }
        let found = ELEMENT_OF.get(array.py())?.call1((array, Describer::new(terms)))?;
        let (name, size, number, is_located): (String, _, String, _) = found.extract()?;
        let number = Type::ALL.iter().copied().find(|it| it.name() == number);
        let element = Arc::new(Self { name: name.into(), size, number, is_located });
        let mut known = lock(&KNOWN);
        let oldest = (known.len() == MOST_KNOWN).then(|| known.remove(0));
        known.extend(dtype.map(|dtype| (dtype.unbind(), Arc::clone(&element))));
        // Dropping a dtype may run Python code.
        drop((known, oldest));
        Ok(element)
    }

    /// Gives a call their type, and the operation if it reduces.
    #[inline]
    pub fn describe<'a>(&self, call: Collective<'a>, op: Option<Op>) -> PyResult<Collective<'a>> {
        let call = if let Some(op) = op { call.op(self.op(op)?) } else { call };
        let call = if let Some(number) = self.number { call.element(number) } else { call };
        // A reduction's operation says that they are located.
        let is_told =
            self.number.is_some() && !self.is_bool() && (op.is_some() || !self.is_located);
        Ok(if is_told { call } else { call.element_name(Arc::clone(&self.name)) })
    }

    #[inline]
    fn is_bool(&self) -> bool {
        &*self.name == "bool"
    }

    /// The operation that does this to such elements.
    #[inline]
    fn op(&self, op: Op) -> PyResult<Op> {
        let (locates, is_bool) = (matches!(op, Op::MinLocation | Op::MaxLocation), self.is_bool());
        match op {
            _ if self.name.starts_with(SWAPPED) => Err(PyTypeError::new_err(format!(
                "{op} is not defined for {}, whose bytes are not in this machine's order",
                self.name
            ))),
            _ if locates && !self.is_located => Err(PyTypeError::new_err(format!(
                "{op} needs a dtype such as numpy.dtype('f8,i4', align=True), not {}",
                self.name
            ))),
            _ if self.number.is_none()
                || locates != self.is_located
                || is_bool && op == Op::Average =>
            {
                Err(PyTypeError::new_err(format!("{op} is not defined for {}", self.name)))
            }
            Op::Sum if is_bool => Ok(Op::LogicalOr),
            _ => Ok(op),
        }
    }
}
