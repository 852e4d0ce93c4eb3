//! The simulated GPU driver, for the tests. No wheel has it.
#![allow(unsafe_code, reason = "names simulated streams")]

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nearwire::Builder;
use nearwire::sim::{Allocator, SimDriver};
use nearwire_ipc::{Driver, Gpus, Stream};
use nearwire_testbed::app::{App, Graph};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

static SIMULATED: OnceLock<(Arc<SimDriver>, Builder)> = OnceLock::new();

/// The builder to start from.
pub fn builder() -> Builder {
    SIMULATED.get().map_or_else(Builder::new, |(_, builder)| builder.clone())
}

/// The drivers that this builder's endpoints use.
pub fn gpus() -> Arc<Gpus> {
    SIMULATED.get().map_or_else(Gpus::system, |(driver, _)| driver.gpus())
}

fn failed(error: impl ToString) -> PyErr {
    PyRuntimeError::new_err(error.to_string())
}

fn stream_of(handle: usize) -> Stream {
    // SAFETY: the simulator looks up every handle, and refuses one that it does not know.
    unsafe { Stream::from_raw(handle as _) }
}

/// Once one is made, the process's later endpoints use it in place of the real drivers.
#[pyclass(frozen)]
pub struct SimulatedGpu(Arc<SimDriver>);

/// `None` once it has been destroyed.
#[pyclass]
pub struct SimulatedGraph(Option<Graph>);

#[pymethods]
impl SimulatedGpu {
    #[new]
    #[pyo3(signature = (pageable_access = false, mps = false))]
    fn new(pageable_access: bool, mps: bool) -> Self {
        let (driver, _) = SIMULATED.get_or_init(|| {
            let plain = if mps { SimDriver::builder().mps() } else { SimDriver::builder() };
            let driver = if pageable_access { plain.pageable_access() } else { plain }.build();
            (Arc::clone(&driver), Builder::new().simulated_gpu(driver))
        });
        Self(Arc::clone(driver))
    }

    #[pyo3(signature = (len, allocator = "device"))]
    fn alloc(&self, len: u64, allocator: &str) -> PyResult<u64> {
        let found = Allocator::ALL.iter().find(|it| it.to_string() == allocator);
        App::alloc(&*self.0, *found.ok_or_else(|| failed("no such allocator"))?, len)
            .map_err(failed)
    }

    fn free(&self, address: u64) -> PyResult<()> {
        App::free(&*self.0, address).map_err(failed)
    }

    fn free_memory(&self) -> PyResult<u64> {
        self.0.free_memory().map_err(failed)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> PyResult<()> {
        self.0.write(address, bytes).map_err(failed)
    }

    fn read(&self, address: u64, len: usize) -> PyResult<Vec<u8>> {
        self.0.read_vec(address, len).map_err(failed)
    }

    #[pyo3(signature = (blocking = false))]
    fn stream(&self, blocking: bool) -> PyResult<usize> {
        let app: &dyn App = &*self.0;
        let stream = if blocking { app.create_blocking_stream() } else { app.create_stream() };
        stream.map(|stream| stream.as_raw() as usize).map_err(failed)
    }

    fn synchronize(&self, stream: usize) -> PyResult<()> {
        App::synchronize(&*self.0, stream_of(stream)).map_err(failed)
    }

    /// Spoils the captures that a real query would, and stands for any call that does.
    fn query(&self, stream: usize) -> PyResult<bool> {
        self.0.is_idle(stream_of(stream)).map_err(failed)
    }

    fn begin_capture(&self, stream: usize) -> PyResult<()> {
        self.0.begin_capture(stream_of(stream)).map_err(failed)
    }

    /// Fails if the capture has been spoilt.
    fn end_capture(&self, stream: usize) -> PyResult<()> {
        self.0.end_capture(stream_of(stream)).map_err(failed)
    }

    fn finish_graph(&self, stream: usize) -> PyResult<SimulatedGraph> {
        Ok(SimulatedGraph(Some(App::finish_graph(&*self.0, stream_of(stream)).map_err(failed)?)))
    }

    fn replay(&self, graph: &SimulatedGraph, stream: usize) -> PyResult<()> {
        let graph = graph.0.as_ref().ok_or_else(|| failed("the graph is gone"))?;
        App::replay(&*self.0, graph, stream_of(stream)).map_err(failed)
    }

    fn destroy_graph(&self, graph: &mut SimulatedGraph) -> PyResult<()> {
        graph.0.take().map_or(Ok(()), |it| App::destroy_graph(&*self.0, it).map_err(failed))
    }

    /// Queues a kernel that adds to each byte.
    fn add_on(&self, stream: usize, address: u64, len: u64, byte: u8) -> PyResult<()> {
        App::add_on(&*self.0, stream_of(stream), address, len, byte).map_err(failed)
    }

    /// Queues a slow fill, and returns its stream.
    fn slow_fill(&self, stream: usize, address: u64, len: u64, byte: u8) -> PyResult<usize> {
        self.0.slow_fill(stream_of(stream), address, len, byte).map(|()| stream).map_err(failed)
    }

    fn spin_while(&self, stream: usize, address: u64, byte: u8, seconds: f64) -> PyResult<()> {
        let limit = Duration::from_secs_f64(seconds);
        self.0.spin_while(stream_of(stream), address, byte, limit).map_err(failed)
    }

    fn finish_spin(&self, stream: usize) -> PyResult<bool> {
        self.0.finish_spin(stream_of(stream)).map_err(failed)
    }
}
