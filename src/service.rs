//! The service thread: one for each process, asleep unless a peer needs it.
#![allow(unsafe_code, reason = "masks signals, and keeps this library loaded")]

use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::JoinHandle;

use nearwire_shm::linux::Switchboard;
use nearwire_shm::linux::fork::PerProcess;

use crate::{Error, ErrorKind, Result};

static CURRENT: PerProcess<Mutex<Weak<Service>>> = PerProcess::new();

/// Runs for as long as this process has an endpoint.
#[derive(Debug)]
pub(crate) struct Service {
    pub board: Arc<Switchboard>,
    thread: Option<JoinHandle<()>>,
}

impl Service {
    pub fn get() -> Result<Arc<Self>> {
        let mut current = CURRENT.get().lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(service) = current.upgrade() {
            return Ok(service);
        }
        let board = Switchboard::new().map_err(Error::of_system)?;
        let served = Arc::clone(&board);
        let thread = Some(spawn("nearwire", move || served.serve())?);
        let service = Arc::new(Self { board, thread });
        *current = Arc::downgrade(&service);
        Ok(service)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.board.stop();
        // A panic of the thread has been reported already.
        drop(self.thread.take().map(JoinHandle::join));
    }
}

/// Starts a thread that the application's signals never go to.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    stay_loaded();
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` fills `all` and the first mask call fills `before`; neither can fail.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let thread = std::thread::Builder::new().name(name.to_owned()).spawn(work);
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    thread.map_err(|e| Error::new(ErrorKind::System, format!("could not start a thread: {e}")))
}

/// Makes `dlclose` leave this library's code in place, since a thread may be running it.
fn stay_loaded() {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills `info` when it succeeds, and `RTLD_NOLOAD` loads nothing new.
    unsafe {
        if libc::dladdr(stay_loaded as *const _, info.as_mut_ptr()) != 0 {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            if libc::dlopen(info.assume_init().dli_fname, flags).is_null() {
                // We are part of the program itself. The application must not find our error.
                libc::dlerror();
            }
        }
    }
}
