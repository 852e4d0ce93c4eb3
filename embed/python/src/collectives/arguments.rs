//! From the arguments of a collective to the core's description of it.

use std::ops::Range;

use nearwire::RawBuffer;
use nearwire_groups::{Collective, Op, Pattern, part_ranges};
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
        let mut source = out.map(|_| raw(buffer, Access::Read)).transpose()?;
        let mut target = raw(out.or(buffer), if writes { Access::Write } else { Access::Read })?;
        let Some(element) = Element::shared(buffer, out, terms)? else {
            if pattern.reduces() {
                return Err(PyTypeError::new_err("None is no buffer"));
            }
            return Ok(Collective::raw(pattern, source, target).root(root));
        };
        let cut = |counts: Given<'_, 'py>| counts.map(|it| ranges(it, element.size)).transpose();
        let (mut parts, mut source_parts) = (cut(self.counts)?, cut(self.out_counts)?);
        match out {
            Some(_) if pattern == Pattern::Alltoall => {
                std::mem::swap(&mut parts, &mut source_parts)
            }
            _ if source_parts.is_some() => {
                return Err(bad("out_counts= cuts out=, which is missing"));
            }
            _ => {}
        }
        let has_parts = !pattern.has_root() || rank == root;
        // A call in place has quicker ways. The core refuses what overlaps otherwise.
        if let Some(given) = source.filter(|it| it.is_contiguous() && target.is_contiguous()) {
            let is_own_part = |part: &RawBuffer, whole: &RawBuffer| {
                let even = whole.len() / size * rank..whole.len() / size * (rank + 1);
                let own = parts.as_ref().map_or(Some(&even), |parts| parts.get(rank));
                let start = (part.as_ptr() as usize).wrapping_sub(whole.as_ptr() as usize);
                own == Some(&(start..start.wrapping_add(part.len())))
            };
            let is_same = (given.as_ptr(), given.len()) == (target.as_ptr(), target.len());
            (source, target) = match pattern {
                Pattern::Gather | Pattern::Scatter if !has_parts => (source, target),
                Pattern::Gather | Pattern::Allgather if is_own_part(&given, &target) => {
                    (None, target)
                }
                Pattern::Scatter | Pattern::ReduceScatter if is_own_part(&target, &given) => {
                    (None, given)
                }
                Pattern::Gather
                | Pattern::Allgather
                | Pattern::Scatter
                | Pattern::ReduceScatter => (source, target),
                _ if is_same && parts == source_parts => {
                    source_parts = None;
                    (None, target)
                }
                _ => (source, target),
            };
        }
        // The core cuts bytes, which could leave half an element in a part.
        let (given, taken) = (source.unwrap_or(target).len(), target.len());
        let count = |len: usize| len / element.size.max(1);
        let whole = match pattern {
            Pattern::Gather | Pattern::Allgather | Pattern::Alltoall => taken,
            Pattern::Scatter | Pattern::ReduceScatter => given,
            Pattern::Reduce | Pattern::Allreduce | Pattern::Scan if writes && given != taken => {
                let (given, taken) = (count(given), count(taken));
                return Err(bad(format!("the buffer has {given} elements, but out= has {taken}")));
            }
            _ => 0,
        };
        if has_parts && parts.is_none() && !whole.is_multiple_of(size * element.size) {
            let count = count(whole);
            return Err(bad(format!("{count} elements make no {size} equal parts; give counts=")));
        }
        let op = pattern.reduces().then(|| self.op.map_or(Ok(Op::Sum), op)).transpose()?;
        let mut call = element.describe(Collective::raw(pattern, source, target).root(root), op)?;
        if let Some(parts) = parts {
            call = call.parts(parts);
        }
        if let Some(parts) = source_parts {
            call = call.source_parts(parts);
        }
        Ok(call)
    }
}

#[cold]
fn bad(why: impl Into<String>) -> PyErr {
    PyValueError::new_err(why.into())
}

fn index(number: &Bound<'_, PyAny>, what: &str) -> PyResult<usize> {
    number.extract::<Number>().map(|it| it.0 as usize).map_err(|why| {
        match why.is_instance_of::<PyValueError>(number.py()) {
            true => bad(format!("{number} is out of range for a {what}")),
            false => why,
        }
    })
}

fn op(name: &Bound<'_, PyAny>) -> PyResult<Op> {
    let text = name.extract::<&str>().unwrap_or_default();
    Op::ALL.iter().copied().find(|op| op.name() == text).ok_or_else(|| {
        let names: Vec<_> = Op::ALL.iter().map(|op| op.name()).collect();
        bad(format!("op={name:?} is none of {names:?}"))
    })
}

fn ranges(counts: &Bound<'_, PyAny>, item: usize) -> PyResult<Vec<Range<usize>>> {
    let bytes = counts.try_iter()?.map(|count| Ok(index(&count?, "count")?.saturating_mul(item)));
    Ok(part_ranges::<u8>(&bytes.collect::<PyResult<Vec<_>>>()?))
}
