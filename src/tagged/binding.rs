//! What the Python module needs so that Ctrl-C, a cancel and a wrong call lose no message, and so
//! that a short message need not release the GIL. None of it is part of the API.

use super::calls::Calls;
use super::engine::Engine;
use super::op::{Started, State};
use super::unexpected::{Arrived, Body};
use crate::{
    ErrorKind, Match, Message, OwnedBuffer, RawBuffer, Request, Result, SharedEndpoint, Status, To,
};

/// The brief spins of a quick receive, which together outlast a round trip between interpreters.
const SPINS: usize = 3;

#[doc(hidden)]
impl SharedEndpoint {
    /// Sends an eager message, unless that would mean waiting.
    #[inline]
    pub fn send_quickly(&self, buffer: RawBuffer, to: To) -> Option<Status> {
        self.if_free(|engine| engine.send_at_once(&buffer, &to))
    }

    /// Receives an eager message that comes within microseconds, if nothing else is under way.
    #[inline]
    pub fn recv_quickly(&self, buffer: RawBuffer, from: Match) -> Option<Status> {
        self.if_free(|engine| {
            (0..SPINS)
                .find_map(|_| (!engine.is_busy()).then(|| engine.receive_now(&buffer, &from))?)
        })
    }

    #[inline(always)]
    fn if_free<T>(&self, action: impl FnOnce(&mut Engine) -> Option<T>) -> Option<T> {
        let shared = self.calls().ok()?;
        let mut turns = shared.try_lock()?;
        shared.note_visit(&turns);
        let answer = action(turns.engine());
        shared.release(turns);
        answer
    }

    /// Has a message that was received in space 0 wait for the next receive. It is ahead of all
    /// that have never been received, and `order` ranks it among those that were put back.
    pub fn put_back(&self, status: Status, bytes: Vec<u8>, order: u64) -> Result<()> {
        let (status, body) = (Status { len: bytes.len(), ..status }, Body::Eager(bytes));
        let (arrival, holder) = (order, status.peer);
        self.calls()?.with(|engine| {
            engine.adopt_orphans();
            engine.give_back(Arrived { status, space: 0, arrival, body, holder, claimed: false });
        });
        Ok(())
    }

    /// Undoes a probe.
    pub fn unclaim(&self, message: &Message) -> Result<()> {
        self.calls().map(|mut calls| calls.with(|engine| engine.unclaim(message)))
    }

    /// Fails if `wanted` takes any rank's message, and every other rank of the job is lost.
    pub fn check_company(&self, wanted: Match) -> Result<()> {
        let why = self.calls()?.with(|engine| engine.dead_end(&wanted.filter));
        why.filter(|why| why.kind() == ErrorKind::PeerLost).map_or(Ok(()), Err)
    }

    /// Ends an unmatched receive in the same case, and says whether it did.
    pub fn fail_if_alone<B: OwnedBuffer>(&self, request: &Request<B>) -> bool {
        let Ok(mut calls) = self.calls() else { return false };
        calls.with(|engine| {
            let Ok(Started::Pending(index)) = request.with(engine) else { return false };
            let op = &engine.ops[index];
            let why = matches!(op.state, State::Posted(_)).then(|| engine.dead_end(&op.filter));
            let why = why.flatten().filter(|why| why.kind() == ErrorKind::PeerLost);
            why.map(|why| engine.abort(index, why)).is_some()
        })
    }
}
