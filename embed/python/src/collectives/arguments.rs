//! From the arguments of a collective to the core's description of it.

use std::ops::Range;

use nearwire::RawBuffer;
use nearwire_groups::{Collective, Op, Pattern, parts};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use super::element::Element;
use crate::arguments::Number;
use crate::view::{Access, Terms, View};

/// An argument as it came, unless that is None.
pub type Given<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

pub struct Arguments<'a, 'py> {
    pub pattern: Pattern,
    pub buffer: Given<'a, 'py>,
    pub root: Given<'a, 'py>,
    pub op: Given<'a, 'py>,
    pub out: Given<'a, 'py>,
    pub counts: Given<'a, 'py>,
    pub out_counts: Given<'a, 'py>,
}

impl<'py> Arguments<'_, 'py> {
    #[inline]
    pub fn of(pattern: Pattern) -> Self {
        let (buffer, root, op, out, counts, out_counts) = Default::default();
        Self { pattern, buffer, root, op, out, counts, out_counts }
    }

    /// `view` gives an array's bytes, and keeps them for as long as the call needs them.
    #[inline]
    pub fn read(
        &self,
        (rank, size): (usize, usize),
        terms: Terms<'_>,
        mut view: impl FnMut(&Bound<'py, PyAny>, Access) -> PyResult<RawBuffer>,
    ) -> PyResult<Collective<'static>> {
        let Self { pattern, buffer, out, .. } = *self;
        let root = match self.root {
            None if pattern.has_root() => return Err(PyTypeError::new_err("None is no root")),
            root => root.map_or(Ok(0), |root| index(root, "root"))?,
        };
        let writes = match pattern {
            Pattern::Gather | Pattern::Reduce => rank == root,
            Pattern::Broadcast | Pattern::Scatter => rank != root || out.is_some(),
            _ => true,
        };
        let mut raw = |array: Given<'_, 'py>, access| match array {
            Some(array) => view(array, access),
            None => Ok(View::empty().raw()),
        };
        let source = out.map(|_| raw(buffer, Access::Read)).transpose()?;
        let target = raw(out.or(buffer), if writes { Access::Write } else { Access::Read })?;
        let mut call = Collective::raw(pattern, source, target).root(root);
        let Some(element) = Element::shared(buffer, out, terms)? else { return Ok(call) };
        if pattern.reduces() {
            call = call.op(element.op(self.op.map_or(Ok(Op::Sum), op)?)?);
        }
        if let Some(number) = element.number {
            call = call.element(number);
        }
        // The core cuts bytes, which could leave half an element in a part.
        let cuts_target = match pattern {
            Pattern::Gather | Pattern::Scatter => rank == root && out.is_none(),
            _ => matches!(pattern, Pattern::Allgather | Pattern::Alltoall),
        };
        let is_even = cuts_target && self.counts.or(self.out_counts).is_none();
        if is_even && !target.len().is_multiple_of(size * element.size) {
            let count = target.len() / element.size.max(1);
            let text = format!("{count} elements make no {size} equal parts; give counts=");
            return Err(PyValueError::new_err(text));
        }
        if let Some(counts) = self.counts {
            let ranges = ranges(counts, element.size)?;
            let cuts_source = pattern == Pattern::Alltoall && out.is_some();
            call = if cuts_source { call.source_parts(ranges) } else { call.parts(ranges) };
        }
        match (self.out_counts, out) {
            (None, _) => Ok(call),
            (Some(counts), Some(_)) => Ok(call.parts(ranges(counts, element.size)?)),
            (Some(_), None) => {
                Err(PyValueError::new_err("out_counts= cuts out=, which is missing"))
            }
        }
    }
}

fn index(number: &Bound<'_, PyAny>, what: &str) -> PyResult<usize> {
    number.extract::<Number>().map(|it| it.0 as usize).map_err(|why| {
        match why.is_instance_of::<PyValueError>(number.py()) {
            true => PyValueError::new_err(format!("{number} is out of range for a {what}")),
            false => why,
        }
    })
}

fn op(name: &Bound<'_, PyAny>) -> PyResult<Op> {
    let text = name.extract::<&str>().unwrap_or_default();
    Op::ALL.iter().copied().find(|op| op.name() == text).ok_or_else(|| {
        let names: Vec<_> = Op::ALL.iter().map(|op| op.name()).collect();
        PyValueError::new_err(format!("op={name:?} is none of {names:?}"))
    })
}

fn ranges(counts: &Bound<'_, PyAny>, item: usize) -> PyResult<Vec<Range<usize>>> {
    let bytes = counts.try_iter()?.map(|count| Ok(index(&count?, "count")?.saturating_mul(item)));
    Ok(parts::<u8>(&bytes.collect::<PyResult<Vec<_>>>()?))
}
