//! How the core's thread wakes an event loop, without the GIL.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use rustix::event::{EventfdFlags, eventfd};

use crate::guarded::lock;

/// The key that stands for every waiter.
const ALL: u64 = 0;

pub struct WakeQueue {
    descriptor: OwnedFd,
    keys: Mutex<Vec<u64>>,
}

impl WakeQueue {
    fn push(&self, key: u64) {
        let mut keys = lock(&self.keys);
        keys.push(key);
        if keys.len() == 1 {
            // It can fail only when its count is full, and then it is readable.
            let _ = rustix::io::write(&self.descriptor, &1_u64.to_ne_bytes());
        }
    }

    pub fn wake_all(&self) {
        self.push(ALL);
    }
}

struct KeyWaker(Arc<WakeQueue>, u64);

impl Wake for KeyWaker {
    fn wake(self: Arc<Self>) {
        self.0.push(self.1);
    }
}

/// A descriptor that becomes readable when waiters should poll again, and their keys.
#[pyclass(frozen, name = "_LoopWaker", module = "nearwire._native")]
pub struct LoopWaker(Arc<WakeQueue>);

impl LoopWaker {
    pub fn queue(&self) -> &Arc<WakeQueue> {
        &self.0
    }

    pub fn waker(&self, key: u64) -> Waker {
        Arc::new(KeyWaker(Arc::clone(&self.0), key)).into()
    }
}

#[pymethods]
impl LoopWaker {
    #[new]
    fn new() -> std::io::Result<Self> {
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(WakeQueue { descriptor, keys: Mutex::default() })))
    }

    fn fileno(&self) -> RawFd {
        self.0.descriptor.as_raw_fd()
    }

    /// The keys that have been woken since the last call. Zero stands for all.
    fn take(&self) -> Vec<u64> {
        let mut keys = lock(&self.0.keys);
        // It fails when nothing has been woken.
        let _ = rustix::io::read(&self.0.descriptor, &mut [0_u8; 8]);
        std::mem::take(&mut keys)
    }
}

/// A coroutine that polls `pending` until it has an answer.
pub fn finish<'py>(
    py: Python<'py>,
    pending: impl IntoPyObject<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    static FINISH: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    FINISH.import(py, "nearwire._asyncio", "finish")?.call1((pending,))
}
