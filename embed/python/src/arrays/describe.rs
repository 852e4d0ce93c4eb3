//! Taking a value apart into its description and its arrays.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;

use nearwire::LayoutError;
use nearwire_ipc::Gpus;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{
    PyBool, PyBytes, PyComplex, PyDict, PyFloat, PyInt, PyList, PyMapping, PyString, PyTuple,
};

use super::description::{MAX_DEPTH, Writer, form, node};
use super::{Helper, LOCATE};
use crate::view::{Access, Readiness, Terms, View, dlpack, is_ndarray, refusal};

static NAME_OF: Helper = Helper::new("nearwire._numpy", "name_of");
static KIND_OF: Helper = Helper::new("nearwire._arrays", "kind_of");

/// Describes an array that has only DLPack, and asks its producer no more than the transfer will.
#[pyclass(frozen, name = "_DlpackDescriber", module = "nearwire._native")]
pub struct Describer(Arc<Gpus>, Readiness);

impl Describer {
    pub fn new(terms: Terms<'_>) -> Self {
        Self(Arc::clone(terms.gpus), terms.readiness)
    }
}

#[pymethods]
impl Describer {
    fn __call__(&self, array: &Bound<'_, PyAny>) -> PyResult<dlpack::Description> {
        dlpack::describe(array, Terms { gpus: &self.0, readiness: self.1 })
    }
}

struct Walk<'a, 'py> {
    terms: Terms<'a>,
    kinds: Writer,
    tree: Writer,
    arrays: Vec<View>,
    /// Each array's index by its address, and the reference that keeps that from being reused.
    seen: HashMap<usize, (u64, Bound<'py, PyAny>)>,
    last_dtype: Option<(Bound<'py, PyAny>, PyBackedStr)>,
    /// The way from what has failed up to the root.
    place: Vec<Bound<'py, PyAny>>,
}

pub fn describe(value: &Bound<'_, PyAny>, terms: Terms<'_>) -> PyResult<(Vec<u8>, Vec<View>)> {
    let [kinds, tree] = [(); 2].map(|()| Writer(Vec::with_capacity(128)));
    let (arrays, seen, last_dtype, place) = Default::default();
    let mut walk = Walk { terms, kinds, tree, arrays, seen, last_dtype, place };
    if let Err(error) = walk.value(value, 0) {
        walk.place.reverse();
        LOCATE.get(value.py())?.call1((error.value(value.py()), "value", walk.place))?;
        return Err(error);
    }
    // Broadcasts can be longer than any memory.
    let add = |all: isize, array: &View| all.checked_add_unsigned(array.len());
    walk.arrays.iter().try_fold(0, add).ok_or_else(|| refusal(LayoutError::Overflow))?;
    walk.kinds.0.extend(walk.tree.0);
    Ok((walk.kinds.0, walk.arrays))
}

impl<'py> Walk<'_, 'py> {
    fn value(&mut self, value: &Bound<'py, PyAny>, depth: usize) -> PyResult<()> {
        if depth > MAX_DEPTH {
            let text = format!("dicts, lists and tuples can nest {MAX_DEPTH} deep at most");
            return Err(PyValueError::new_err(text));
        }
        if is_ndarray(value) || value.is_exact_instance_of::<PyBytes>() {
            self.array(value)?;
        } else if value.is_none() {
            self.tree.code(node::NONE);
        } else if value.is_exact_instance_of::<PyString>()
            || value.is_exact_instance_of::<PyInt>()
            || value.is_exact_instance_of::<PyBool>()
        {
            self.text_or_integer(value)?;
        } else if let Ok(float) = value.cast_exact::<PyFloat>() {
            self.tree.code(node::FLOAT).number(float.value().to_bits());
        } else if let Ok(complex) = value.cast_exact::<PyComplex>() {
            let (real, imaginary) = (complex.real().to_bits(), complex.imag().to_bits());
            self.tree.code(node::COMPLEX).number(real).number(imaginary);
        } else if let Ok(tuple) = value.cast::<PyTuple>() {
            self.items(node::TUPLE, tuple, depth)?;
        } else if let Ok(list) = value.cast::<PyList>() {
            // Copies, since describing an array runs code that could change the container.
            self.items(node::LIST, &list.to_tuple(), depth)?;
        } else if let Ok(dict) = value.cast_exact::<PyDict>() {
            self.entries(&dict.copy()?, depth)?;
        } else if let Ok(mapping) = value.cast::<PyMapping>() {
            self.entries(&PyDict::from_sequence(mapping.items()?.as_any())?, depth)?;
        } else {
            self.array(value)?;
        }
        Ok(())
    }

    fn text_or_integer(&mut self, value: &Bound<'py, PyAny>) -> PyResult<()> {
        if let Ok(text) = value.cast::<PyString>() {
            let tree = self.tree.code(node::TEXT);
            match text.to_str() {
                Ok(text) => tree.bytes(text.as_bytes()),
                Err(_) => {
                    tree.bytes(text.call_method1("encode", ("utf-8", "surrogatepass"))?.extract()?)
                }
            };
        } else if let Ok(truth) = value.cast_exact::<PyBool>() {
            self.tree.code(if truth.is_true() { node::TRUE } else { node::FALSE });
        } else if !value.is_instance_of::<PyInt>() {
            return Err(PyTypeError::new_err("the keys of a dict must be strings or integers"));
        } else if let Ok(integer) = value.extract::<i64>() {
            self.tree.code(node::INT).number(integer as u64);
        } else {
            let digits: String = value.call_method1("__format__", ("x",))?.extract()?;
            self.tree.code(node::LONG_INT).bytes(digits.as_bytes());
        }
        Ok(())
    }

    fn items(&mut self, code: u8, items: &Bound<'py, PyTuple>, depth: usize) -> PyResult<()> {
        self.tree.code(code).number(items.len() as u64);
        items.iter().enumerate().try_for_each(|(at, item)| {
            let step = || PyInt::new(items.py(), at).into_any();
            self.value(&item, depth + 1).inspect_err(|_| self.place.push(step()))
        })
    }

    fn entries(&mut self, dict: &Bound<'py, PyDict>, depth: usize) -> PyResult<()> {
        self.tree.code(node::DICT).number(dict.len() as u64);
        dict.iter().try_for_each(|(key, value)| {
            self.text_or_integer(&key)?;
            self.value(&value, depth + 1).inspect_err(|_| self.place.push(key))
        })
    }

    fn array(&mut self, array: &Bound<'py, PyAny>) -> PyResult<()> {
        let next = self.arrays.len() as u64;
        let (index, _) = *self.seen.entry(array.as_ptr() as usize).or_insert((next, array.clone()));
        self.tree.code(node::ARRAY).number(index);
        if index == next {
            self.kind(array)?;
            let order = Cell::default();
            self.arrays.push(View::of(array, Access::ReadAsStored(&order), self.terms)?);
            self.kinds.numbers(order.into_inner().into_iter().map(|axis| axis as u64));
        }
        Ok(())
    }

    fn kind(&mut self, array: &Bound<'py, PyAny>) -> PyResult<()> {
        let py = array.py();
        if array.is_exact_instance_of::<PyBytes>() {
            self.kinds.kind(form::BYTES, "", &[]);
        } else if is_ndarray(array) {
            let dtype = array.getattr(intern!(py, "dtype"))?;
            let name = match self.last_dtype.take() {
                Some((last, name)) if last.is(&dtype) => name,
                _ => NAME_OF.get(py)?.call1((&dtype,))?.extract()?,
            };
            let shape: Vec<i64> = array.getattr(intern!(py, "shape"))?.extract()?;
            self.kinds.kind(form::ARRAY, &name, &shape);
            self.last_dtype = Some((dtype, name));
        } else {
            let (form, dtype, shape): (u8, PyBackedStr, Vec<i64>) =
                KIND_OF.get(py)?.call1((array, Describer::new(self.terms)))?.extract()?;
            self.kinds.kind(form, &dtype, &shape);
        }
        Ok(())
    }
}
