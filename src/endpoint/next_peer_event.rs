//! The future of the next peer event.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::lock::Shared;
use crate::guard::Guarded;
use crate::{Error, PeerEvent, Result};

/// It takes an event only in the poll that gives it, so dropping it loses none.
pub(super) struct NextPeerEvent {
    shared: Guarded<Arc<Shared>>,
    /// The operation that wakes it.
    listener: Option<usize>,
}

impl NextPeerEvent {
    pub fn new(shared: Guarded<Arc<Shared>>) -> Self {
        Self { shared, listener: None }
    }
}

impl Future for NextPeerEvent {
    type Output = Result<PeerEvent>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { shared, listener } = self.get_mut();
        let shared = shared.get()?;
        loop {
            if let Some(index) = *listener {
                let Some(ending) = shared.poll(index, context.waker().clone()) else {
                    return Poll::Pending;
                };
                *listener = None;
                ending.result?;
            }
            let mut state = shared.lock();
            let engine = state.engine.as_mut().ok_or_else(Error::closed)?;
            let event = engine.peer_events.pop();
            *listener = event.is_none().then(|| engine.peer_events.listen(&mut engine.ops));
            shared.release(state);
            if let Some(event) = event {
                return Poll::Ready(Ok(event));
            }
        }
    }
}

impl Drop for NextPeerEvent {
    fn drop(&mut self) {
        let (Some(index), Ok(shared)) = (self.listener, self.shared.get()) else { return };
        let mut state = shared.lock();
        let Some(engine) = &mut state.engine else { return };
        // The task that drops it needs no waking.
        let (waker, _) = engine.ops.await_with(index, None);
        engine.abort(index, Error::cancelled());
        engine.ops.collect(index);
        shared.release(state);
        drop(waker);
    }
}
