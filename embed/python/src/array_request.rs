//! What a `Request` from `irecv_array` holds.
//!
//! Making arrays takes the GIL, so no thread of the library can do it. It is an errand of every
//! blocking wait instead: two ranks that post one and then send to each other both get through.

use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;
use std::time::Duration;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::failure::Failure;
use crate::guarded::lock;
use crate::recv_array::ArrayReceive;
use crate::status::Status;
use crate::wait::{Errand, WaitMode, add_errand};

pub struct ArrayRequest {
    /// Held by the one thread that takes a step, also while that is without the GIL.
    receive: Mutex<Option<ArrayReceive>>,
    result: OnceLock<Result<(Py<PyAny>, Status), Failure>>,
    /// The task that awaits it, which must hear of steps that others take.
    awaiter: Mutex<Option<Waker>>,
}

impl ArrayRequest {
    pub fn start(py: Python<'_>, mut receive: ArrayReceive) -> Result<Arc<Self>, Failure> {
        receive.post(py)?;
        let (result, awaiter) = Default::default();
        let request = Arc::new(Self { receive: Mutex::new(Some(receive)), result, awaiter });
        add_errand(Arc::downgrade(&request) as _);
        Ok(request)
    }

    pub fn value(&self) -> Option<&Py<PyAny>> {
        self.result.get()?.as_ref().ok().map(|(value, _)| value)
    }

    /// Its value or its exception, whose traceback leads back to whoever holds the request.
    pub fn collectable(&self) -> Option<&Py<PyAny>> {
        match self.result.get()? {
            Ok((value, _)) => Some(value),
            Err(Failure::Raised(error)) => Some(error.as_any()),
            Err(_) => None,
        }
    }

    /// Its result, if it has one after this step. An interrupt is an error too, but ends nothing.
    pub fn step(
        &self,
        py: Python<'_>,
        mode: WaitMode<'_>,
        cancelling: bool,
    ) -> Option<Result<Status, Failure>> {
        let stepped = self.with_receive(py, mode, |receive| match mode {
            _ if cancelling => receive.cancel(py).map(|()| true),
            WaitMode::Block(_) => receive.step(py, mode),
            WaitMode::Wake(_) => receive.poll(py, mode),
        });
        let result = self.result.get().map(|it| it.as_ref().map(|it| it.1.clone()));
        match (stepped, result) {
            (Err(interrupt), _) => Some(Err(Failure::Raised(Arc::new(interrupt.into_value(py))))),
            (_, result) => result.map(|result| result.map_err(Failure::clone)),
        }
    }

    /// Takes the message if `step` says to.
    fn with_receive(
        &self,
        py: Python<'_>,
        mode: WaitMode<'_>,
        step: impl FnOnce(&mut ArrayReceive) -> PyResult<bool>,
    ) -> PyResult<()> {
        if let WaitMode::Wake(waker) = mode {
            *lock(&self.awaiter) = Some(waker.clone());
        }
        let Ok(mut held) = self.receive.try_lock() else {
            if let WaitMode::Block(limit) = mode {
                py.detach(|| std::thread::sleep(limit.min(Duration::from_millis(1))));
            }
            return Ok(());
        };
        let Some(receive) = held.as_mut() else { return Ok(()) };
        let result = match step(receive) {
            Ok(is_whole) => is_whole.then(|| receive.take(py)),
            Err(error) if !error.is_instance_of::<PyException>(py) => return Err(error),
            Err(error) => Some(Err(Failure::Raised(Arc::new(error.into_value(py))))),
        };
        let ended = result.map(|result| (self.result.set(result), held.take()));
        drop(held);
        if ended.is_some() || matches!(mode, WaitMode::Block(_)) {
            lock(&self.awaiter).take().into_iter().for_each(Waker::wake);
        }
        Ok(())
    }
}

impl Errand for ArrayRequest {
    fn run(&self, py: Python<'_>) -> PyResult<()> {
        // A message that nobody waits for stays undelivered, so that a cancel can still put it back.
        self.with_receive(py, WaitMode::NOW, |it| {
            Ok(it.step(py, WaitMode::NOW)? && it.holds_sender())
        })
    }

    fn is_done(&self) -> bool {
        self.result.get().is_some()
    }
}
