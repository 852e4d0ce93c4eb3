//! What the Python module needs so that Ctrl-C, a cancel and a wrong call lose no message, and so
//! that a short message need not release the GIL. None of it is part of the API.

use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::awaited::Ending;
use super::calls::Calls;
use super::engine::Engine;
use super::op::{Held, Started, State, Takes};
use super::unexpected::Body;
use crate::{
    Address, Error, ErrorKind, Match, Message, OwnedBuffer, RawBuffer, Request, Result,
    SharedEndpoint, Status, To, from_any,
};

/// What it takes to undo a receive in space 0 that has ended.
#[doc(hidden)]
#[derive(Clone, Debug, Default)]
pub struct Receipt {
    arrival: u64,
    spoilt: Option<Error>,
}

impl Receipt {
    fn of(ending: Ending) -> Self {
        Self { arrival: ending.arrival, spoilt: ending.spoilt }
    }
}

impl Engine {
    #[cold]
    fn put_back(&mut self, status: Status, bytes: Vec<u8>, arrival: u64) {
        self.adopt_orphans();
        self.take_back(&from_any(), status, arrival, Body::Eager(bytes));
    }

    #[cold]
    fn unreceive(&mut self, status: Status, bytes: Vec<u8>, arrival: u64) {
        self.core.env.counters.uncount_received(status.rung());
        self.put_back(status, bytes, arrival);
    }
}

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
    /// `takes` is as for `irecv_if`, but may leave only empty messages.
    #[inline]
    pub fn recv_quickly(
        &self,
        buffer: RawBuffer,
        from: Match,
        takes: impl Fn(&Status) -> bool,
    ) -> Option<(Status, Receipt)> {
        self.if_free(|engine| {
            let status = (0..SPINS)
                .find_map(|_| (!engine.is_busy()).then(|| engine.receive_now(&buffer, &from))?)?;
            let arrival = engine.tick();
            if status.is_empty() && !takes(&status) {
                engine.unreceive(status, Vec::new(), arrival);
            }
            Some((status, Receipt { arrival, spoilt: None }))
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

    /// Starts a receive that leaves a message unless it `takes` it, and gives its status either way.
    /// There is a receipt if it has ended.
    pub fn irecv_if(
        &self,
        buffer: RawBuffer,
        from: Match,
        takes: Takes,
    ) -> (Request<RawBuffer>, Option<Receipt>) {
        let mut receipt = None;
        let begin = |engine: &mut Engine, raw: &RawBuffer, owned| {
            let region = engine.hold(raw).region();
            let held = Held::Picky(takes, Some(engine.spare_regions.boxed(region)));
            let index = engine.place_receive(held, &from, owned);
            let Some(ending) = engine.collect_ending(index) else { return Started::Pending(index) };
            let result = ending.result.clone();
            receipt = Some(Receipt::of(ending));
            Started::Done(result)
        };
        let start = |engine: Result<&mut Engine>| Request::start(engine, buffer, |it| *it, begin);
        let request = match self.calls() {
            Ok(mut calls) => calls.with(|engine| start(Ok(engine))),
            Err(error) => start(Err(error)),
        };
        (request, receipt)
    }

    /// `wait_for` for a pending request of `irecv_if`.
    pub fn wait_for_receipt(
        &self,
        request: &mut Request<RawBuffer>,
        limit: Duration,
    ) -> Option<Receipt> {
        let mut calls = self.calls().ok()?;
        let (started, limit) =
            calls.with(|it| (request.with(it), it.core.env.deadline(Some(limit))));
        let Ok(Started::Pending(index)) = started else { return None };
        let ending = calls.collect_by(index, limit, |engine| engine.collect_ending(index))?;
        request.settle(&ending.result);
        Some(Receipt::of(ending))
    }

    /// `poll_wait` for the same.
    pub fn poll_receipt(&self, request: &mut Request<RawBuffer>, waker: &Waker) -> Option<Receipt> {
        match self.owner().ok()?.shared.poll(request, &Context::from_waker(waker)) {
            Poll::Ready(ending) => Some(Receipt::of(ending)),
            Poll::Pending => None,
        }
    }

    /// Returns a message that was received, with a copy of its bytes, to its place in line.
    pub fn put_back(&self, receipt: &Receipt, status: Status, bytes: Vec<u8>) -> Result<()> {
        assert_eq!(bytes.len(), status.len);
        self.calls().map(|mut calls| calls.with(|it| it.unreceive(status, bytes, receipt.arrival)))
    }

    /// The same for an empty message that was claimed, and whose receive has begun.
    pub fn put_back_empty(&self, message: &Message) -> Result<()> {
        let status = Status { len: 0, ..message.status };
        self.calls()
            .map(|mut calls| calls.with(|it| it.put_back(status, Vec::new(), message.arrival)))
    }

    /// Has the next receive fail, if this failure has cost a message. Says whether it has.
    pub fn hand_on_loss(&self, receipt: &Receipt, why: &Error) -> bool {
        let Receipt { arrival, spoilt } = receipt.clone();
        self.calls().is_ok_and(|mut calls| {
            calls.with(|engine| {
                engine.adopt_orphans();
                engine.hand_on_loss(&from_any(), why, arrival, spoilt)
            })
        })
    }

    /// A `probe` that claims its message only if it `takes` it.
    pub fn probe_if(&self, from: Match, takes: Takes) -> Result<Message> {
        self.calls()?.look_for("probe of", &from, |engine, wanted| {
            engine.unexpected.claim(&engine.core, &wanted.filter, takes)
        })
    }

    /// The same as a future.
    pub fn probe_if_async(
        &self,
        from: Match,
        takes: Takes,
    ) -> impl Future<Output = Result<Message>> + Send + Unpin + use<> {
        self.probe_holding(Held::Picky(takes, None), from)
    }

    /// One step of a connect. The first sets `started`.
    pub fn try_connect(
        &self,
        address: &Address,
        started: &mut Option<Duration>,
    ) -> Result<Option<usize>> {
        self.calls()?.with(|engine| {
            let started = *started.get_or_insert_with(|| engine.core.env.port.now());
            engine.core.try_connect(address, started)
        })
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
