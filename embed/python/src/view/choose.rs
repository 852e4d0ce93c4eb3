//! Which of an object's protocols gives its bytes. Those that know of streams come first.

use pyo3::exceptions::{PyException, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyMemoryView};

use super::readiness::{DEFAULT_STREAM, is_integer};
use super::{Access, Owner, Readiness, Terms, View};
use super::{cuda_array, dlpack, jax, numpy, protocol, read_only, torch};

impl View {
    /// Takes the buffer protocol, a PyTorch tensor, `__cuda_array_interface__` or DLPack.
    #[inline(always)]
    pub fn of(object: &Bound<'_, PyAny>, access: Access, terms: Terms<'_>) -> PyResult<Self> {
        if terms.readiness == Readiness::Implied
            && let Some(view) = numpy::contiguous(object, access)
        {
            return Ok(view);
        }
        Self::of_any(object, access, terms)
    }

    #[inline(never)]
    fn of_any(object: &Bound<'_, PyAny>, access: Access, terms: Terms<'_>) -> PyResult<Self> {
        let view = view(object, access, terms)?;
        Ok(match terms.readiness {
            Readiness::Implied | Readiness::Enqueued => view,
            Readiness::Ready => view.ready(),
            Readiness::After(stream) => view.after(stream),
        })
    }
}

/// Why the first protocol that the object has would not give it. Another still may.
#[derive(Default)]
struct Refusal(Option<PyErr>);

impl Refusal {
    /// Passes on only what is no refusal, such as Ctrl-C.
    fn note<T>(&mut self, py: Python<'_>, answer: PyResult<Option<T>>) -> PyResult<Option<T>> {
        answer.or_else(|error| {
            if !error.is_instance_of::<PyException>(py) {
                return Err(error);
            }
            self.0.get_or_insert(error);
            Ok(None)
        })
    }
}

#[inline]
pub(super) fn view(object: &Bound<'_, PyAny>, access: Access, terms: Terms<'_>) -> PyResult<View> {
    numpy::learn(object.py());
    if let Some(view) = numpy::strided(object, access) {
        return view;
    }
    if is_plain(object)
        && let Ok(view) = protocol::view(object, access)
    {
        return view;
    }
    of_array(object, access, terms)
}

#[inline(never)]
fn of_array(object: &Bound<'_, PyAny>, access: Access, terms: Terms<'_>) -> PyResult<View> {
    let (py, mut refusal) = (object.py(), Refusal::default());
    if let Some(view) = torch::view(object, access, terms)? {
        return Ok(view);
    }
    if jax::is_array(object) {
        if access.writes() {
            return Err(read_only());
        }
        if let Some(copy) = jax::unpacked(object)? {
            return view(&copy, access, terms);
        }
    }
    if let Some(interface) = refusal.note(py, cuda_array::interface_of(object))? {
        return of_interface(object, &interface, access, terms);
    }
    let device = refusal.note(py, dlpack::Device::of(object))?;
    if let Some(device) = device.filter(|device| !device.is_cpu()) {
        let export = dlpack::Export::of(object, device, terms)?;
        if let Some(export) = refusal.note(py, export.map(Some))? {
            return export.view(object, access);
        }
    }
    match (protocol::view(object, access), device) {
        (Ok(view), Some(device)) if !device.is_cpu() => Ok(view?.after(DEFAULT_STREAM)),
        (Ok(view), _) if numpy::is_subclass(object) => of_subclass(object, view?),
        (Ok(view), _) => view,
        (Err(_), Some(device)) if device.is_cpu() => {
            dlpack::Export::of(object, device, terms)??.view(object, access)
        }
        (Err(why), _) => Err(refusal.0.or(why).map_or_else(|| no_buffer(object), Ok)?),
    }
}

/// Whether its type is known to have no protocol for GPUs, which takes long to find out.
fn is_plain(object: &Bound<'_, PyAny>) -> bool {
    object.is_exact_instance_of::<PyBytes>()
        || object.is_exact_instance_of::<PyByteArray>()
        || object.is_exact_instance_of::<PyMemoryView>()
        || numpy::is_exact(object)
}

/// With no stream in its interface, a producer may order its work only when DLPack asks it to.
/// The interface still describes the array, since DLPack has fewer types and may lose flags.
fn of_interface(
    object: &Bound<'_, PyAny>,
    interface: &cuda_array::Interface<'_>,
    access: Access,
    terms: Terms<'_>,
) -> PyResult<View> {
    let (py, mut view) = (object.py(), interface.view(object, access)?);
    let mut ignored = Refusal::default();
    if terms.readiness != Readiness::Ready
        && view.len() > 0
        && interface.stream()?.is_none()
        && !numpy::is_subclass(object)
        && let Some(device) = ignored.note(py, dlpack::Device::of(object))?
        && let Some(export) =
            ignored.note(py, dlpack::Export::of(object, device, terms)?.map(Some))?
    {
        view.owner = export.into_owner(object);
    }
    Ok(view)
}

/// A slice of Numba's mapped or managed array has no interface, but its base has.
fn of_subclass(array: &Bound<'_, PyAny>, mut view: View) -> PyResult<View> {
    let py = array.py();
    if matches!(&view.owner, Owner::Exported(it) if it.is_of(array)) {
        view.owner = Owner::Subclass(array.clone().unbind());
    }
    let base = array.getattr(intern!(py, "base"))?;
    Ok(match Refusal::default().note(py, cuda_array::interface_of(&base))? {
        Some(interface) => view.after(interface.stream()?.unwrap_or(DEFAULT_STREAM)),
        None => view,
    })
}

/// An address, or that of a buffer's lowest byte. It waits for nothing.
pub fn address_of(object: &Bound<'_, PyAny>, terms: Terms<'_>) -> PyResult<usize> {
    if is_integer(object)? {
        return object.extract();
    }
    Ok(view(object, Access::Read, terms)?.span().0)
}

fn no_buffer(object: &Bound<'_, PyAny>) -> PyResult<PyErr> {
    Ok(PyTypeError::new_err(format!(
        "{} is not a buffer: it has none of the buffer protocol, DLPack and \
         __cuda_array_interface__; send_array carries containers and plain values",
        object.get_type().name()?
    )))
}
