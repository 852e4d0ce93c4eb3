//! The module `nearwire._native`. `python/nearwire/_native.pyi` describes it.
//!
//! Imports go one way: the classes use `state`, which uses `operation`. That and `arrays` use
//! `guarded` and `view`, which use `failure`, `status` and `array_wire`.
#![allow(missing_debug_implementations, reason = "nothing here is a Rust API")]

mod arguments;
mod array_request;
mod array_wire;
mod arrays;
mod async_call;
mod channel;
mod channel_call;
mod collectives;
mod endpoint;
mod failure;
mod group;
mod guarded;
mod heap;
mod kept;
mod loop_waker;
mod messenger;
mod news;
mod open;
mod operation;
mod patience;
mod quick;
mod ranks;
mod recv_array;
mod recv_bytes;
mod request;
#[cfg(feature = "sim")]
mod sim;
mod state;
mod status;
mod stream_work;
mod subclass;
mod view;
mod wait;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<messenger::Messenger>()?;
    subclass::add_subclass::<endpoint::Endpoint>(module)?;
    subclass::add_subclass::<group::Group>(module)?;
    module.add_class::<channel::Channel>()?;
    module.add_class::<request::Request>()?;
    module.add_class::<collectives::CollectiveRequest>()?;
    module.add_class::<status::Status>()?;
    module.add_class::<loop_waker::LoopWaker>()?;
    module.add_function(wrap_pyfunction!(open::join, module)?)?;
    module.add_function(wrap_pyfunction!(open::open, module)?)?;
    module.add_function(wrap_pyfunction!(wait::run_errands, module)?)?;
    module.add_function(wrap_pyfunction!(view::refuse_objects, module)?)?;
    #[cfg(feature = "sim")]
    module.setattr("_SimulatedGpu", module.py().get_type::<sim::SimulatedGpu>())?;
    module.add_function(wrap_pyfunction!(state::close_all, module)?)
}
