//! An endpoint for many threads and tasks.

use super::lock::{Owner, Shared};
use crate::guard::Guarded;
use crate::link::{Core, Identity};
use crate::tagged::{Engine, Landed};

/// The brief spins of `try_recv`, which together outlast a round trip between interpreters.
pub(super) const SPINS: usize = 3;

/// An [`Endpoint`](crate::Endpoint) that many threads and async tasks can use at once.
///
/// # Futures
///
/// The methods whose names end in `_async` start their operation at once, and return a future that
/// borrows nothing and runs on any executor. While one is pending, a thread of the library's own
/// moves it on, and sleeps when there is nothing to do. Closing the endpoint waits for sends, and
/// ends the others with [`ErrorKind::Withdrawn`](crate::ErrorKind::Withdrawn).
pub struct SharedEndpoint {
    pub(super) owner: Guarded<Owner>,
    pub(super) identity: Identity,
}

super::methods::endpoint_methods!(SharedEndpoint, &Self);

impl SharedEndpoint {
    fn own_engine(&self) -> Option<&mut Engine> {
        None
    }

    #[inline]
    fn call<T>(&self, call: impl FnOnce(Result<&mut &Shared>) -> T) -> T {
        self.call_with_lock(call)
    }

    #[inline]
    fn call_with_lock<T>(&self, call: impl FnOnce(Result<&mut &Shared>) -> T) -> T {
        match self.owner.get() {
            Ok(owner) => call(Ok(&mut &*owner.shared)),
            Err(error) => call(Err(error)),
        }
    }

    fn with_core<T>(&self, call: impl FnOnce(&Core) -> T) -> Result<T> {
        self.briefly(|engine| call(&engine.core))
    }

    /// [`abort`](Self::abort), with the report of [`close`](Self::close). It follows
    /// [`linger_for`](Self::linger_for), for a caller that does the waiting in steps.
    pub fn close_now(self) -> Result<()> {
        self.briefly(Engine::end_lingering)?
    }

    /// Sends an eager message if that needs no wait, for room or for another thread. After `None`
    /// nothing has happened, and one of the other sends will do it, or say what is wrong.
    #[inline]
    pub fn try_send(&self, buffer: RawBuffer, to: To) -> Option<Status> {
        self.owner.get().ok()?.shared.try_lend(|engine| engine.try_send(&buffer, &to))
    }

    /// Receives an eager message that comes within microseconds into stated [host](RawBuffer::host)
    /// memory, if nothing else is under way. The request has ended. After `None`, post a receive.
    #[inline]
    #[doc(hidden)]
    pub fn try_recv(&self, buffer: RawBuffer, from: Match) -> Option<Request<RawBuffer>> {
        self.owner.get().ok()?.shared.try_lend(|engine| {
            let receive = |_| (!engine.is_busy()).then(|| engine.receive_now(&buffer, &from))?;
            let status = (0..SPINS).find_map(receive)?;
            Some(Request::received(buffer, status, engine.token_for(&from)))
        })
    }

    /// Whether a request is known to have ended. It makes no progress, and waits for no thread.
    #[doc(hidden)]
    #[inline]
    pub fn try_collect<B: OwnedBuffer>(&self, request: &mut Request<B>) -> bool {
        let collect = |engine: &mut Engine| {
            (request.index(&engine.ops.orphans).is_ok() && request.collect(engine)).then_some(())
        };
        self.owner.get().is_ok_and(|owner| owner.shared.try_lend(collect).is_some())
    }

    /// Undoes a receive that has been seen to end: its message waits for the next one, in the place
    /// that it had, and the request becomes [`Cancelled`](ErrorKind::Cancelled). `bytes` is a copy of
    /// the message, so the buffer is free at once. If the receive has failed and that has cost its
    /// message, the next one fails instead. False if there was nothing to undo.
    #[doc(hidden)]
    pub fn unreceive<B: OwnedBuffer>(
        &self,
        request: &mut Request<B>,
        bytes: Vec<u8>,
    ) -> Result<bool> {
        if request.result().is_some_and(|it| it.is_ok_and(|status| status.len() != bytes.len())) {
            return Err(Error::invalid("the bytes to return are not as many as the message had"));
        }
        self.briefly(|engine| request.undo(engine, Landed::Copy(bytes)))?
    }
}

impl Drop for SharedEndpoint {
    fn drop(&mut self) {
        self.close_unless_panicking();
    }
}
