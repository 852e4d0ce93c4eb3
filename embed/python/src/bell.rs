//! How the core's thread wakes an event loop, without the GIL.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use rustix::event::{EventfdFlags, eventfd};

use crate::hub::{Hub, lock};

/// The key that stands for every waiter.
const ALL: u64 = 0;

pub struct Chime {
    descriptor: OwnedFd,
    rung: Mutex<Vec<u64>>,
}

impl Chime {
    fn ring(&self, key: u64) {
        let mut rung = lock(&self.rung);
        rung.push(key);
        if rung.len() == 1 {
            // It can fail only when its count is full, and then it is readable.
            let _ = rustix::io::write(&self.descriptor, &1_u64.to_ne_bytes());
        }
    }

    pub fn ring_all(&self) {
        self.ring(ALL);
    }
}

struct Pull(Arc<Chime>, u64);

impl Wake for Pull {
    fn wake(self: Arc<Self>) {
        self.0.ring(self.1);
    }
}

/// A descriptor that becomes readable when waiters should poll again, and their keys.
#[pyclass(frozen, name = "_Bell", module = "nearwire._native")]
pub struct Bell(Arc<Chime>);

impl Bell {
    pub fn waker(&self, hub: &Hub, key: u64) -> Waker {
        hub.ring_at_close(&self.0);
        Arc::new(Pull(Arc::clone(&self.0), key)).into()
    }
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> std::io::Result<Self> {
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(Chime { descriptor, rung: Mutex::default() })))
    }

    fn fileno(&self) -> RawFd {
        self.0.descriptor.as_raw_fd()
    }

    /// The keys that have rung since the last call. Zero stands for all.
    fn take(&self) -> Vec<u64> {
        let mut rung = lock(&self.0.rung);
        // It fails when nothing has rung.
        let _ = rustix::io::read(&self.0.descriptor, &mut [0_u8; 8]);
        std::mem::take(&mut rung)
    }
}

/// A coroutine that polls `pending` until it has an answer.
pub fn finish<'py>(pending: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    static FINISH: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    FINISH.import(pending.py(), "nearwire._asyncio", "finish")?.call1((pending,))
}
