//! The simulated GPU driver, for the tests. No wheel has it.

use std::sync::{Arc, OnceLock};

use nearwire::Builder;
use nearwire::sim::{Allocator, GpuRuntime, SimDriver};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

static SIMULATED: OnceLock<(Arc<SimDriver>, Builder)> = OnceLock::new();

/// The builder to start from.
pub fn builder() -> Builder {
    SIMULATED.get().map_or_else(Builder::new, |(_, builder)| builder.clone())
}

fn failed(error: impl ToString) -> PyErr {
    PyRuntimeError::new_err(error.to_string())
}

/// Once one is made, the process's later endpoints use it in place of the real drivers.
#[pyclass(frozen)]
pub struct SimulatedGpu(Arc<SimDriver>);

#[pymethods]
impl SimulatedGpu {
    #[new]
    fn new() -> Self {
        let (driver, _) = SIMULATED.get_or_init(|| {
            let driver = SimDriver::builder().build();
            (Arc::clone(&driver), Builder::new().simulated_gpu(driver))
        });
        Self(Arc::clone(driver))
    }

    fn alloc(&self, len: u64) -> PyResult<u64> {
        self.0.alloc(Allocator::Device, len).map_err(failed)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> PyResult<()> {
        self.0.write(address, bytes).map_err(failed)
    }

    fn read(&self, address: u64, len: usize) -> PyResult<Vec<u8>> {
        self.0.read_vec(address, len).map_err(failed)
    }

    /// Queues a slow fill on a new stream, and returns that.
    fn slow_fill(&self, address: u64, len: u64, byte: u8) -> PyResult<usize> {
        self.0.fill_later(address, len, byte).map(|stream| stream as usize).map_err(failed)
    }
}
