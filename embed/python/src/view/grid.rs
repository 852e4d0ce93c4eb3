//! From an array's shape and strides to the layout of its message.
//!
//! An *order* lists axes from the outermost. Those that it leaves out follow, so C order is empty.

use std::cmp::Reverse;

use nearwire::{Layout, LayoutError};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::Access;

/// An array as its producer describes it. The strides count bytes.
#[derive(Clone, Copy)]
pub(super) struct Grid<'a> {
    pub item: usize,
    pub shape: &'a [usize],
    pub strides: &'a [isize],
}

/// Where a message lies, from the array's first element.
pub(super) enum Extent {
    Dense(usize),
    Strided(Layout),
}

impl Grid<'_> {
    pub fn extent(&self, access: Access<'_>) -> PyResult<Extent> {
        let (Self { item, shape, strides }, order) = (*self, access.order());
        if shape.iter().any(|extent| extent.cast_signed() < 0) || order.len() > shape.len() {
            let shape: Vec<_> = shape.iter().map(|extent| extent.cast_signed()).collect();
            return Err(PyValueError::new_err(format!("no array has the shape {shape:?}")));
        }
        if shape.len() != strides.len() {
            return Err(refusal(LayoutError::Mismatch(shape.len(), strides.len())));
        }
        if let Some(len) = self.dense_len(order) {
            return Ok(Extent::Dense(len));
        }
        if let Access::ReadAsStored(found) = access {
            let mut order: Vec<_> = (0..shape.len()).collect();
            order.sort_by_key(|axis| Reverse(strides[*axis]));
            if let Some(len) = self.dense_len(&order) {
                found.set(order);
                return Ok(Extent::Dense(len));
            }
        }
        let layout = if order.is_empty() {
            Layout::strided(item, shape, strides)
        } else {
            let (shape, strides): (Vec<_>, Vec<_>) =
                axes(order, shape.len()).map(|axis| (shape[axis], strides[axis])).unzip();
            Layout::strided(item, &shape, &strides)
        };
        match layout.map_err(refusal)? {
            layout if access.writes() && layout.overlaps() => Err(PyValueError::new_err(
                "the array overlaps itself, as a broadcast does, so nothing can be received into it",
            )),
            layout => Ok(Extent::Strided(layout)),
        }
    }

    /// Its bytes, if they follow each other in this order.
    fn dense_len(&self, order: &[usize]) -> Option<usize> {
        if self.item == 0 || self.shape.contains(&0) {
            return Some(0);
        }
        let grow = |len: isize, axis: usize| {
            let extent = self.shape[axis].cast_signed();
            len.checked_mul(extent).filter(|_| extent == 1 || self.strides[axis] == len)
        };
        let len = axes(order, self.shape.len()).rev().try_fold(self.item.cast_signed(), grow)?;
        Some(len.cast_unsigned())
    }
}

fn axes(order: &[usize], count: usize) -> impl DoubleEndedIterator<Item = usize> {
    order.iter().copied().chain(order.len()..count)
}

/// The strides of an array that is dense in this order. They are wrong if its length overflows.
pub fn dense_strides(item: usize, shape: &[usize], order: &[usize]) -> Vec<isize> {
    let (mut strides, mut stride) = (vec![0; shape.len()], item);
    for axis in axes(order, shape.len()).rev() {
        strides[axis] = stride.cast_signed();
        stride = stride.wrapping_mul(shape[axis]);
    }
    strides
}

#[cold]
pub fn refusal(why: LayoutError) -> PyErr {
    PyValueError::new_err(why.to_string())
}
