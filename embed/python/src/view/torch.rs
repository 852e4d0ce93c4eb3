//! PyTorch's tensors, asked directly.
//!
//! Their `__cuda_array_interface__` names no stream, and their `__dlpack__` is slow Python that
//! refuses parameters and tensors on any GPU but the current one.

use nearwire_ipc::Kind;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;

use super::{Access, Extent, Grid, Owner, Place, Readiness, Terms, View, data_ptr};
use crate::failure::Failure;

struct Torch {
    module: Py<PyAny>,
    tensor: Py<PyAny>,
    strided: Py<PyAny>,
    uses_gpu: Py<PyAny>,
    /// Tells autograd of a write in place. Releases before 2.1 have none.
    increment_version: Option<Py<PyAny>>,
    /// Private, but many times quicker than the public call, which serves without it.
    raw_stream: Option<Py<PyAny>>,
}

/// `None` until the application has imported it.
fn torch(py: Python<'_>) -> Option<&'static Torch> {
    static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
    TORCH.get(py).or_else(|| {
        let module = super::imported(intern!(py, "torch"))?;
        let raw_stream =
            module.getattr("_C").and_then(|it| it.getattr("_cuda_getCurrentRawStream"));
        let graph = module.getattr("autograd").and_then(|it| it.getattr("graph"));
        let increment_version = graph.and_then(|it| it.getattr("increment_version"));
        let torch = Torch {
            increment_version: increment_version.ok().map(Bound::unbind),
            tensor: module.getattr("Tensor").ok()?.unbind(),
            strided: module.getattr("strided").ok()?.unbind(),
            uses_gpu: module.getattr("cuda").ok()?.getattr("is_initialized").ok()?.unbind(),
            raw_stream: raw_stream.ok().map(Bound::unbind),
            module: module.unbind(),
        };
        Some(TORCH.get_or_init(py, || torch))
    })
}

impl Torch {
    fn current_stream(&self, gpu: &Bound<'_, PyAny>) -> PyResult<usize> {
        let py = gpu.py();
        match &self.raw_stream {
            Some(raw_stream) => raw_stream.bind(py).call1((gpu,))?.extract(),
            None => {
                let cuda = self.module.bind(py).getattr("cuda")?;
                cuda.call_method1("current_stream", (gpu,))?.getattr("cuda_stream")?.extract()
            }
        }
    }

    /// The current GPU, if it may have a copy pending on this host memory.
    fn gpu_for<'py>(
        &self,
        py: Python<'py>,
        view: &View,
        terms: Terms<'_>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        if !self.uses_gpu.bind(py).call0()?.is_truthy()? {
            return Ok(None);
        }
        // `is_pinned` would make a context if there were none.
        let buffer = terms.gpus.classify(view.span().0 as u64, 1);
        if buffer.map_err(Failure::Gpu)?.kind() == Kind::Host {
            return Ok(None);
        }
        let cuda = self.module.bind(py).getattr(intern!(py, "cuda"))?;
        cuda.call_method0(intern!(py, "current_device")).map(Some)
    }
}

/// Its current stream on a GPU, if it has started on any.
pub(super) fn current_stream(py: Python<'_>, gpu: u32) -> PyResult<Option<usize>> {
    match torch(py) {
        Some(torch) if torch.uses_gpu.bind(py).call0()?.is_truthy()? => {
            torch.current_stream(gpu.into_pyobject(py)?.as_any()).map(Some)
        }
        _ => Ok(None),
    }
}

fn extent_of(tensor: &Bound<'_, PyAny>, access: Access) -> PyResult<Extent> {
    let py = tensor.py();
    let item: isize = tensor.call_method0(intern!(py, "element_size"))?.extract()?;
    let shape: Vec<usize> = tensor.getattr(intern!(py, "shape"))?.extract()?;
    let mut strides: Vec<isize> = tensor.call_method0(intern!(py, "stride"))?.extract()?;
    strides.iter_mut().for_each(|stride| *stride = stride.saturating_mul(item));
    Grid { item: item.cast_unsigned(), shape: &shape, strides: &strides }.extent(access)
}

pub(super) fn view(
    tensor: &Bound<'_, PyAny>,
    access: Access,
    terms: Terms<'_>,
) -> PyResult<Option<View>> {
    let py = tensor.py();
    let Some(torch) = torch(py) else { return Ok(None) };
    if !tensor.is_instance(torch.tensor.bind(py))? {
        return Ok(None);
    }
    let has = |name: &Bound<'_, PyString>| tensor.getattr(name)?.is_truthy();
    let says = |name: &Bound<'_, PyString>| tensor.call_method0(name)?.is_truthy();
    let refuse = |why: &str| Err(PyValueError::new_err(format!("the tensor {why}")));

    let layout = tensor.getattr(intern!(py, "layout"))?;
    if !layout.is(&torch.strided) {
        return refuse(&format!("has the layout {layout}; use tensor.to_dense()"));
    }
    if says(intern!(py, "is_conj"))? {
        return refuse("is a conjugate view of other values; use tensor.resolve_conj()");
    }
    if says(intern!(py, "is_neg"))? {
        return refuse("is a negative view of other values; use tensor.resolve_neg()");
    }
    if access.writes() && has(intern!(py, "requires_grad"))? {
        return refuse("requires grad, and autograd would miss the write; use tensor.detach()");
    }
    let place = if has(intern!(py, "is_cuda"))? {
        Place::Gpu
    } else if has(intern!(py, "is_cpu"))? {
        Place::Host
    } else {
        return refuse(&format!("is on {}, not the CPU or a GPU", tensor.getattr("device")?));
    };
    // Assigning to `tensor.data` would otherwise free it under a pending request.
    let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
    let address = data_ptr(tensor)?;
    let extent = match access.order().is_empty() && says(intern!(py, "is_contiguous"))? {
        true => Extent::Dense(tensor.getattr(intern!(py, "nbytes"))?.extract()?),
        false => extent_of(tensor, access)?,
    };
    if matches!(extent, Extent::Dense(0)) {
        return Ok(Some(View::empty()));
    }
    if address == 0 {
        return refuse("has no memory of its own");
    }
    let start = data_ptr(&storage)?;
    let room: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
    let owner = Owner::Tensor(tensor.clone().unbind(), storage.unbind(), start);
    // SAFETY: it is given out only if the bytes lie within the storage. PyTorch has no way to pin
    // them, so the manual forbids the calls that move a storage under a request.
    let view = unsafe { View::new(address, extent, place, owner) };
    let (lowest, span) = view.span();
    if lowest.checked_sub(start).is_none_or(|offset| offset.saturating_add(span) > room) {
        return refuse("lies outside its storage, which has been freed or shrunk");
    }
    if let Some(increment_version) = &torch.increment_version
        && access.writes()
        && !says(intern!(py, "is_inference"))?
    {
        increment_version.call1(py, (tensor,))?;
    }
    let gpu = match place {
        _ if terms.readiness != Readiness::Implied => None,
        Place::Gpu => Some(tensor.call_method0(intern!(py, "get_device"))?),
        Place::Host => torch.gpu_for(py, &view, terms)?,
    };
    Ok(Some(match gpu {
        Some(gpu) => view.after(torch.current_stream(&gpu)?),
        None => view,
    }))
}
