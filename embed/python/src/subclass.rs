//! Subclasses whose inherited methods are as quick to call as their own.
#![allow(unsafe_code, reason = "makes method descriptors")]

use std::ffi::CStr;

use pyo3::prelude::*;
use pyo3::{PyClass, PyTypeInfo, ffi};

/// Adds a class, with descriptors of its own for its base's methods. The interpreter takes its fast
/// path only for an object of exactly the descriptor's class, which saves a tenth of a short send.
pub fn add_subclass<T: PyClass>(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    let (class, base) = (T::type_object(py), T::BaseType::type_object(py));
    // SAFETY: the table lives as long as the base and ends with a null name. Its methods take any
    // instance of the base.
    unsafe {
        let mut method: *mut ffi::PyMethodDef =
            ffi::PyType_GetSlot(base.as_type_ptr(), ffi::Py_tp_methods).cast();
        while !method.is_null() && !(*method).ml_name.is_null() {
            let own = ffi::PyDescr_NewMethod(class.as_type_ptr(), method);
            let name = CStr::from_ptr((*method).ml_name).to_string_lossy();
            class.setattr(name, Bound::from_owned_ptr_or_err(py, own)?)?;
            method = method.add(1);
        }
    }
    module.add_class::<T>()
}
