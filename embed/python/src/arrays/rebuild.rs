//! Making the value that a header describes. Nothing in a header is trusted.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyComplex, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, intern};

use super::describe::Describer;
use super::description::{Kind, MAX_DEPTH, Reader, form, node};
use super::header::Header;
use super::{Helper, LOCATE};
use crate::array_wire::Content;
use crate::failure::Failure;
use crate::guarded::Guarded;
use crate::stream_work::StreamWork;
use crate::view::{Access, Readiness, Terms, View};

static NDARRAY: Helper = Helper::new("numpy", "ndarray");
static DTYPE_OF: Helper = Helper::new("nearwire._numpy", "dtype_of");
static ALLOCATE: Helper = Helper::new("nearwire._arrays", "allocate");
static SLOT: Helper = Helper::new("nearwire._arrays", "Slot");
static FIT: Helper = Helper::new("nearwire._arrays", "fit");

/// Why a message was not received.
pub enum Fault {
    /// Another receive may still get it.
    Left(PyErr),
    Lost(Failure),
}

impl Fault {
    pub fn into_error(self) -> PyErr {
        match self {
            Self::Left(error) => error,
            Self::Lost(failure) => failure.into(),
        }
    }
}

impl<E: Into<PyErr>> From<E> for Fault {
    fn from(error: E) -> Self {
        Self::Left(error.into())
    }
}

fn unusable(why: &str) -> Fault {
    Fault::Lost(Failure::Unusable(why.into()))
}

fn malformed() -> Fault {
    unusable("its header is malformed")
}

fn misfit() -> Fault {
    unusable("its shapes do not fit its bytes")
}

/// Where a receive wants its arrays.
pub struct Placement {
    pub content: Content,
    pub device: Option<Py<PyAny>>,
    pub out: Option<Py<PyAny>>,
}

/// An array to fill, and its index among the message's.
type Target<'py> = (usize, Bound<'py, PyAny>);

/// A message's value, whose arrays are there but may not be full yet.
pub struct Tree {
    /// With whether each stands for a NumPy scalar. They are in the order of the kinds, or with
    /// `out` in that of the leaves.
    arrays: Vec<(Py<PyAny>, bool)>,
    by_leaf: bool,
    /// The nodes of the description.
    nodes: Vec<u8>,
    pub nbytes: usize,
    pub work: StreamWork,
    /// The arrays that a part of the message must fill.
    pub fetches: Vec<(usize, View)>,
    /// The arrays that the CPU cannot fill, each with its bytes.
    pub uploads: Vec<[View; 2]>,
}

impl Tree {
    /// Finds or makes the arrays, and fills those that it can from the header.
    pub fn new(
        py: Python<'_>,
        core: &Guarded,
        (header, parts): (&[u8], &[usize]),
        placement: &Placement,
    ) -> Result<Self, Fault> {
        let header = Header::read(header, parts.iter().copied()).ok_or_else(malformed)?;
        let mut nodes = Reader(header.description);
        let kinds: Option<Vec<_>> = header.arrays.iter().map(|_| nodes.kind()).collect();
        let kinds = kinds.ok_or_else(malformed)?;
        let terms = Terms { gpus: core.gpus(), readiness: Readiness::Implied };
        let mut maker = Maker { py, header: &header, kinds: &kinds, last_dtype: None };
        let (targets, places) = match &placement.out {
            None => (maker.all(core, placement)?, Vec::new()),
            Some(out) => maker.fit(nodes, out.bind(py), terms)?,
        };

        let mut views = Vec::with_capacity(targets.len());
        for (at, (index, array)) in targets.iter().enumerate() {
            // Nobody else has a new `bytes` yet, so it may still be written.
            let access = match &kinds[*index] {
                Kind { form: form::BYTES, .. } => Access::Read,
                kind => Access::WriteInOrder(&kind.order),
            };
            let view = View::of(array, access, terms);
            if let (Err(error), Some(place)) = (&view, places.get(at)) {
                LOCATE.get(py)?.call1((error.value(py), "out", place))?;
            }
            views.push(view?);
            if views[at].len() != header.arrays[*index].0 {
                return Err(misfit());
            }
        }
        // The core would refuse a capturing stream only once other arrays had been written.
        let work = StreamWork::on(py, core, &mut views)?;

        let unpacked = (0..kinds.len()).filter(|index| header.arrays[*index].1.is_none());
        let unpacked: Vec<_> = unpacked.collect();
        let (mut fetches, mut uploads) = (Vec::new(), Vec::new());
        for (mut view, (index, _)) in views.into_iter().zip(&targets) {
            match header.arrays[*index].1 {
                None => fetches.push((unpacked.partition_point(|it| it <= index), view)),
                Some(bytes) if view.fill(bytes) => {}
                Some(bytes) => uploads.push([view, View::owning(bytes.to_vec())]),
            }
        }
        let array =
            |(index, array): Target<'_>| (array.unbind(), kinds[index].form == form::NUMPY_SCALAR);
        Ok(Self {
            arrays: targets.into_iter().map(array).collect(),
            by_leaf: placement.out.is_some(),
            nodes: nodes.0.to_vec(),
            nbytes: header.arrays.iter().map(|(len, _)| len).sum(),
            work,
            fetches,
            uploads,
        })
    }

    /// The value, once its arrays are full.
    pub fn build(&self, py: Python<'_>) -> Result<Py<PyAny>, Fault> {
        let mut leaves = 0..;
        let mut leaf = |index| {
            let at = leaves.next().filter(|_| self.by_leaf).unwrap_or(index);
            let (array, is_scalar) = self.arrays.get(at).ok_or_else(malformed)?;
            Ok(if *is_scalar { array.bind(py).get_item(())? } else { array.bind(py).clone() })
        };
        build(py, Reader(&self.nodes), &mut leaf).map(Bound::unbind)
    }
}

struct Maker<'a, 'py> {
    py: Python<'py>,
    header: &'a Header<'a>,
    kinds: &'a [Kind<'a>],
    /// Its name, itself and the bytes of an element.
    last_dtype: Option<(&'a str, Bound<'py, PyAny>, usize)>,
}

impl<'py> Maker<'_, 'py> {
    /// New arrays, in the order of the kinds.
    fn all(&mut self, core: &Guarded, placement: &Placement) -> Result<Vec<Target<'py>>, Fault> {
        let py = self.py;
        let device = placement.device.as_ref().map(|device| device.bind(py));
        let on_host = device.is_none_or(|it| it.cast::<PyString>().is_ok_and(|it| it == "cpu"));
        let (mut targets, mut others) = (Vec::with_capacity(self.kinds.len()), Vec::new());
        for (index, kind) in self.kinds.iter().enumerate() {
            let is_ours = kind.form == form::ARRAY && on_host || kind.form > form::GPU_TENSOR;
            match if is_ours { self.one(index)? } else { None } {
                Some(array) => targets.push((index, array)),
                None => others.push(index),
            }
        }
        if others.is_empty() {
            return Ok(targets);
        }
        let slots = others.iter().map(|index| self.slot(*index)).collect::<Result<Vec<_>, _>>()?;
        let is_object = placement.content == Content::Object;
        let allocate = || ALLOCATE.get(py)?.call1((slots, device, is_object));
        let made = core.gpus().sparing_captures(allocate)?;
        if let Ok(why) = made.cast::<PyString>() {
            return Err(unusable(&why.to_string()));
        }
        targets.extend(others.into_iter().zip(made.extract::<Vec<_>>()?));
        targets.sort_by_key(|(index, _)| *index);
        Ok(targets)
    }

    /// A new `bytes` or NumPy array. `None` if another library may have the dtype.
    fn one(&mut self, index: usize) -> Result<Option<Bound<'py, PyAny>>, Fault> {
        let (py, kind, len) = (self.py, &self.kinds[index], self.header.arrays[index].0);
        if kind.form == form::BYTES {
            return Ok(Some(PyBytes::new_with(py, len, |_| Ok(()))?.into_any()));
        }
        let (_, dtype, item) = match self.last_dtype.take() {
            Some(last) if last.0 == kind.dtype => self.last_dtype.insert(last),
            _ => {
                let dtype = DTYPE_OF.get(py)?.call1((kind.dtype,))?;
                if dtype.is_none() && kind.form == form::ARRAY {
                    return Ok(None);
                } else if dtype.is_none() {
                    return Err(unusable(&format!("its dtype {} is unknown here", kind.dtype)));
                }
                let item = dtype.getattr(intern!(py, "itemsize"))?.extract()?;
                self.last_dtype.insert((kind.dtype, dtype, item))
            }
        };
        if kind.shape.iter().product::<usize>().checked_mul(*item) != Some(len) {
            return Err(misfit());
        }
        let (ndarray, shape) = (NDARRAY.get(py)?, PyTuple::new(py, &kind.shape)?);
        let made = match kind.strides(*item) {
            None => ndarray.call1((shape, &*dtype)),
            Some(strides) => ndarray.call1((shape, &*dtype, py.None(), 0, strides)),
        };
        match made {
            Err(error) if error.is_instance_of::<PyValueError>(py) => Err(malformed()),
            made => Ok(Some(made?)),
        }
    }

    /// What the Python half knows of an array.
    fn slot(&self, index: usize) -> Result<Bound<'py, PyAny>, Fault> {
        let kind = self.kinds.get(index).ok_or_else(malformed)?;
        let (shape, len) = (&kind.shape, self.header.arrays[index].0);
        Ok(SLOT.get(self.py)?.call1((index, kind.form, kind.dtype, shape, kind.strides(1), len))?)
    }

    /// For each leaf that is an array, the one of `out` to fill, and its place there.
    fn fit(
        &mut self,
        nodes: Reader<'_>,
        out: &Bound<'py, PyAny>,
        terms: Terms<'_>,
    ) -> Result<(Vec<Target<'py>>, Vec<Bound<'py, PyAny>>), Fault> {
        let sent = build(self.py, nodes, &mut |index| self.slot(index))?;
        let found = FIT.get(self.py)?.call1((sent, out, Describer::new(terms)))?;
        let (mut targets, mut places) = (Vec::new(), Vec::new());
        for (index, array, place) in found.extract::<Vec<(_, Option<_>, _)>>()? {
            let array = if array.is_some() { array } else { self.one(index)? };
            targets.push((index, array.ok_or_else(malformed)?));
            places.push(place);
        }
        Ok((targets, places))
    }
}

type Leaf<'a, 'py> = &'a mut dyn FnMut(usize) -> Result<Bound<'py, PyAny>, Fault>;

fn build<'py>(
    py: Python<'py>,
    mut nodes: Reader<'_>,
    leaf: Leaf<'_, 'py>,
) -> Result<Bound<'py, PyAny>, Fault> {
    let value = branch(py, &mut nodes, leaf, 0)?;
    if nodes.0.is_empty() { Ok(value) } else { Err(malformed()) }
}

fn branch<'py>(
    py: Python<'py>,
    nodes: &mut Reader<'_>,
    leaf: Leaf<'_, 'py>,
    depth: usize,
) -> Result<Bound<'py, PyAny>, Fault> {
    let number = |nodes: &mut Reader<'_>| nodes.number().ok_or_else(malformed);
    let float = |nodes: &mut Reader<'_>| number(nodes).map(f64::from_bits);
    Ok(match nodes.code().filter(|_| depth <= MAX_DEPTH).ok_or_else(malformed)? {
        node::NONE => py.None().into_bound(py),
        node::FLOAT => PyFloat::new(py, float(nodes)?).into_any(),
        node::COMPLEX => PyComplex::from_doubles(py, float(nodes)?, float(nodes)?).into_any(),
        node::ARRAY => leaf(number(nodes)? as usize)?,
        code @ (node::LIST | node::TUPLE) => {
            let items = (0..number(nodes)?).map(|_| branch(py, nodes, leaf, depth + 1));
            let items = items.collect::<Result<Vec<_>, _>>()?;
            match code {
                node::LIST => PyList::new(py, items)?.into_any(),
                _ => PyTuple::new(py, items)?.into_any(),
            }
        }
        node::DICT => {
            let (dict, count) = (PyDict::new(py), number(nodes)?);
            for _ in 0..count {
                let code = nodes.code().ok_or_else(malformed)?;
                let key = text_or_integer(py, code, nodes)?;
                dict.set_item(key, branch(py, nodes, leaf, depth + 1)?)?;
            }
            Some(dict).filter(|it| it.len() as u64 == count).ok_or_else(malformed)?.into_any()
        }
        code => text_or_integer(py, code, nodes)?,
    })
}

fn text_or_integer<'py>(
    py: Python<'py>,
    code: u8,
    nodes: &mut Reader<'_>,
) -> Result<Bound<'py, PyAny>, Fault> {
    let made = match code {
        node::FALSE | node::TRUE => PyBool::new(py, code == node::TRUE).into_bound_py_any(py),
        node::INT => (nodes.number().ok_or_else(malformed)? as i64).into_bound_py_any(py),
        node::LONG_INT => py.get_type::<PyInt>().call1((nodes.bytes().ok_or_else(malformed)?, 16)),
        node::TEXT => {
            let bytes = nodes.bytes().ok_or_else(malformed)?;
            match str::from_utf8(bytes) {
                Ok(text) => text.into_bound_py_any(py),
                Err(_) => {
                    PyBytes::new(py, bytes).call_method1("decode", ("utf-8", "surrogatepass"))
                }
            }
        }
        _ => return Err(malformed()),
    };
    made.map_err(
        |why| if why.is_instance_of::<PyValueError>(py) { malformed() } else { why.into() },
    )
}
