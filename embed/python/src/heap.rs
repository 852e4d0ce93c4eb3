//! Memory from the shared heap, for NumPy to lay an array over.
#![allow(unsafe_code, reason = "exports the buffer protocol")]

use std::ffi::c_int;

use nearwire::HostBuffer;
use pyo3::ffi;
use pyo3::prelude::*;

#[pyclass(name = "_Block", module = "nearwire._native")]
pub struct Block(pub HostBuffer);

#[pymethods]
impl Block {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let bytes: *mut [u8] = &raw mut this.try_borrow_mut()?.0[..];
        // SAFETY: Python has given us the view, which takes a reference to the bytes' owner.
        let filled = unsafe {
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), bytes.cast(), bytes.len() as _, 0, flags)
        };
        if filled == 0 { Ok(()) } else { Err(PyErr::fetch(this.py())) }
    }
}
