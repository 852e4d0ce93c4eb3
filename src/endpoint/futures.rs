//! The futures of a shared endpoint.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::calls::{Calls, new_vec};
use super::lock::Shared;
use super::next_peer_event::NextPeerEvent;
use super::request::Progress;
use super::shared::SPINS;
use crate::guard::{Guarded, forked};
use crate::memory::{source, target};
use crate::tagged::{Ending, Engine, Held, KeptBuffer, Landed, Made, Started};
use crate::{
    Address, BufferMut, Error, Match, Message, OwnedBuffer, PeerEvent, Pod, RawBuffer, Request,
    Result, SharedEndpoint, Status, To,
};

/// The buffer of an operation that has none.
type Nothing = &'static [u8];

/// What dropping a future must undo.
#[derive(Clone, Copy)]
enum Undo {
    /// A send or a connect, which goes on.
    Nothing,
    /// A receive into the future's buffer, or into a vector that is made for it.
    Receive(Match),
    Probe(Match),
    Barrier,
}

/// What a future holds.
struct Operation<B: OwnedBuffer> {
    shared: Guarded<Arc<Shared>>,
    /// `None` once the future has given its output.
    request: Option<Request<B>>,
    raw: Option<RawBuffer>,
    undo: Undo,
}

/// An owned buffer may be moved, and is never pinned.
impl<B: OwnedBuffer> Unpin for Operation<B> {}

impl<B: OwnedBuffer> Operation<B> {
    fn start(
        endpoint: &SharedEndpoint,
        (buffer, bytes): (B, fn(&mut B) -> RawBuffer),
        undo: Undo,
        begin: impl FnOnce(&mut Engine, &RawBuffer) -> Started,
    ) -> Self {
        let mut raw = None;
        let begin = |engine: &mut Engine, bytes: &RawBuffer| {
            let started = begin(engine, raw.insert(*bytes));
            if let Started::Pending(index) = started {
                if matches!(undo, Undo::Receive(_) | Undo::Probe(_)) {
                    engine.ops.allow_undo(index);
                }
                engine.take_reports();
                if matches!(undo, Undo::Receive(_)) && !engine.ops.has_tasks() {
                    await_briefly(engine, index);
                }
                engine.ops.await_with(index, None);
            }
            Progress::of(started, engine)
        };
        let Ok(shared) = endpoint.owner.get().map(|owner| &owner.shared) else {
            let request = Request::start(Err::<&mut Engine, _>(forked()), buffer, bytes, begin);
            return Self { shared: Guarded::empty(), request: Some(request), raw, undo };
        };
        let mut state = shared.lock();
        let request = Request::start(Ok(state.engine()), buffer, bytes, begin);
        if let Ok(Some(index)) = request.index(&shared.orphans) {
            shared.see_through(&mut state, index);
        }
        shared.release(state);
        Self { shared: Guarded::new(Arc::clone(shared)), request: Some(request), raw, undo }
    }

    /// Hands the operation to the engine, with its buffer, and puts back what it has taken.
    fn adopt_future(&self, engine: &mut Engine, index: usize, buffer: KeptBuffer) {
        engine.adopt_orphans();
        engine.take_reports();
        let Some(mut ending) = engine.ops.collect(index) else {
            return engine.adopt(Some((index, buffer)));
        };
        match (self.undo, ending.made.as_ref().map(|made| made.0).or(self.raw)) {
            (Undo::Receive(wanted), Some(raw)) => {
                let landed = Landed::Buffer(raw, Box::new((buffer, ending.made.take())));
                engine.unreceive(&ending.result, ending.token, wanted.claim.is_some(), landed);
                return;
            }
            (Undo::Probe(wanted), _) if wanted.claim.is_none() => {
                ending.into_message().into_iter().for_each(|message| engine.unprobe(message));
            }
            (Undo::Barrier, _) if ending.result.is_ok() => engine.keep_barrier(),
            _ => {}
        }
        engine.ops.let_go(buffer);
    }

    fn into_future<T, F>(
        mut self,
        output: F,
    ) -> impl Future<Output = T> + Send + Unpin + use<B, T, F>
    where
        F: Fn(Ending, B) -> T + Send + Unpin,
    {
        poll_fn(move |context| self.poll(context).map(|(ending, buffer)| output(ending, buffer)))
    }

    fn poll(&mut self, context: &Context<'_>) -> Poll<(Ending, B)> {
        let request = self.request.as_mut().expect("this future has given its output already");
        let ending = match self.shared.get() {
            Ok(shared) => std::task::ready!(poll_request(shared, request, context)),
            Err(error) => Ending::of(Err(error)),
        };
        let buffer = self.request.take().and_then(|request| request.into_buffer().ok());
        Poll::Ready((ending, buffer.expect("nothing uses the buffer of a request that has ended")))
    }
}

impl Operation<Nothing> {
    fn without_buffer(
        endpoint: &SharedEndpoint,
        undo: Undo,
        begin: impl FnOnce(&mut Engine) -> usize,
    ) -> Self {
        Self::start(endpoint, (&[], |it| source(it)), undo, |it, _| Started::Pending(begin(it)))
    }
}

impl<B: OwnedBuffer> Drop for Operation<B> {
    fn drop(&mut self) {
        let request = self.request.take().filter(|request| request.result().is_none());
        let (Some(request), Ok(shared)) = (request, self.shared.get()) else { return };
        let Some((index, buffer)) = request.into_parts() else { return };
        let mut state = shared.lock();
        if let Some(engine) = state.engine.as_mut().filter(|engine| engine.is_retry(index)) {
            engine.give_up(index, Error::cancelled(), false);
            engine.until(None, &[], |it| {
                (!it.is_retry(index) || !it.ops[index].has_timer()).then_some(())
            });
        }
        if state.engine.is_none() {
            drop(state);
            return shared.orphans.leave(index, buffer);
        }
        self.adopt_future(state.engine(), index, buffer);
        shared.release(state);
    }
}

/// Spins for about as long as a wait through the background thread would cost.
fn await_briefly(engine: &mut Engine, index: usize) {
    for _ in 0..SPINS {
        if !engine.ops.is_pending(index) || engine.is_busy() {
            return;
        }
        engine.core.spin();
        engine.progress();
    }
}

fn poll_request<B: OwnedBuffer>(
    shared: &Arc<Shared>,
    request: &mut Request<B>,
    context: &Context<'_>,
) -> Poll<Ending> {
    let index = match request.index(&shared.orphans) {
        Ok(Some(index)) => index,
        Ok(None) => {
            return request.result().map_or(Poll::Pending, |it| Poll::Ready(Ending::of(it)));
        }
        Err(error) => return Poll::Ready(Ending::of(Err(error))),
    };
    let ending = shared.poll(index, context.waker().clone());
    ending.inspect(|it| request.settle(it)).map_or(Poll::Pending, Poll::Ready)
}

fn make_vec<T: Pod + Send>(bytes: usize) -> Result<Made> {
    let mut values = new_vec::<T>(bytes)?;
    let raw = target(&mut values);
    Ok(Box::new((raw, Box::new(values))))
}

/// How the requests of a [`SharedEndpoint`] had ended by the time that it closed.
#[doc(hidden)]
pub struct Endings(Guarded<Arc<Shared>>);

impl Endings {
    /// Gives a request its [result](Request::result). Call it once the endpoint has closed.
    pub fn settle<B: OwnedBuffer>(&self, request: &mut Request<B>) {
        if let Ok(shared) = self.0.get() {
            let _ = poll_request(shared, request, &Context::from_waker(Waker::noop()));
        }
    }
}

impl std::fmt::Debug for Endings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Endings").finish_non_exhaustive()
    }
}

impl SharedEndpoint {
    fn share(&self) -> Guarded<Arc<Shared>> {
        self.owner.get().map_or(Guarded::empty(), |it| Guarded::new(Arc::clone(&it.shared)))
    }

    /// Lets requests that outlive the endpoint learn their results.
    ///
    /// ```
    /// # use nearwire::{Endpoint, from};
    /// let endpoint = Endpoint::open()?.into_shared();
    /// let (endings, mut request) = (endpoint.endings(), endpoint.irecv(vec![0_u8], from(0)));
    /// endpoint.close()?;
    /// endings.settle(&mut request);
    /// assert!(request.result().unwrap().is_err());
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    #[doc(hidden)]
    pub fn endings(&self) -> Endings {
        Endings(self.share())
    }

    /// Gives a request's result if it has ended. Otherwise the task of `context` is woken when it
    /// has, when its timeout has ended it, or when the endpoint is dropped.
    ///
    /// This is for building other futures. Only the last waker that a request was polled with is
    /// woken, from any thread and with no lock held. Unlike a future, a request that is dropped
    /// after a message has arrived in it takes that message with it.
    pub fn poll_wait<B: OwnedBuffer>(
        &self,
        request: &mut Request<B>,
        context: &mut Context<'_>,
    ) -> Poll<Result<Status>> {
        poll_request(&self.owner.get()?.shared, request, context).map(|ending| ending.result)
    }

    /// Starts a [`send`](Self::send). The future gives its result and the buffer.
    ///
    /// If the future is dropped the send goes on. [`To::timeout`] withdraws it.
    pub fn send_async<B: OwnedBuffer>(
        &self,
        buffer: B,
        to: To,
    ) -> impl Future<Output = (Result<Status>, B)> + Send + Unpin + use<B> {
        let begin =
            |engine: &mut Engine, raw: &RawBuffer| engine.start_send(raw, &to, raw.contained);
        Operation::start(self, (buffer, |it| source(it)), Undo::Nothing, begin)
            .into_future(|ending, buffer| (ending.result, buffer))
    }

    /// Starts a [`recv`](Self::recv). The future gives its result and the buffer.
    ///
    /// If the future is dropped its message goes to the next receive, even if all of it had
    /// arrived. One that was truncated or has failed cannot, and fails that receive. A copy that
    /// is under way starts again. The second time, dropping finishes it first, so that a loop ends.
    pub fn recv_async<B: OwnedBuffer + BufferMut>(
        &self,
        buffer: B,
        from: Match,
    ) -> impl Future<Output = (Result<Status>, B)> + Send + Unpin + use<B> {
        let begin = |engine: &mut Engine, raw: &RawBuffer| {
            Started::Pending(engine.start_receive(raw, &from, raw.contained))
        };
        Operation::start(self, (buffer, target), Undo::Receive(from), begin)
            .into_future(|ending, buffer| (ending.result, buffer))
    }

    /// Starts a [`recv_vec`](Self::recv_vec). If the future is dropped its message goes to the
    /// next receive.
    pub fn recv_vec_async<T: Pod + Send>(
        &self,
        from: Match,
    ) -> impl Future<Output = Result<(Vec<T>, Status)>> + Send + Unpin + use<T> {
        let begin = |engine: &mut Engine| engine.place(Held::Deferred(make_vec::<T>), &from, true);
        Operation::without_buffer(self, Undo::Receive(from), begin).into_future(|it, _| {
            let status = it.result?;
            let values = it.made.and_then(|made| made.1.downcast().ok());
            Ok((*values.expect("its message was received into a vector of this type"), status))
        })
    }

    /// Starts a [`probe`](Self::probe), which takes its place in line as a receive does. If the
    /// future is dropped its message is not claimed.
    pub fn probe_async(
        &self,
        from: Match,
    ) -> impl Future<Output = Result<Message>> + Send + Unpin + use<> {
        let begin = |engine: &mut Engine| engine.place(Held::Probe, &from, true);
        Operation::without_buffer(self, Undo::Probe(from), begin)
            .into_future(|it, _| it.into_message())
    }

    /// Enters the [`barrier`](Self::barrier). If the future is dropped, the next call goes on with
    /// this barrier. Until it has given its output or is dropped, another barrier call fails.
    pub fn barrier_async(&self) -> impl Future<Output = Result<()>> + Send + Unpin + use<> {
        Operation::without_buffer(self, Undo::Barrier, |it| it.start_barrier(None))
            .into_future(|ending, _| ending.result.map(drop))
    }

    /// Waits for a [`peer_event`](Self::peer_event). If the future is dropped no event is lost.
    pub fn peer_event_async(
        &self,
    ) -> impl Future<Output = Result<PeerEvent>> + Send + Unpin + use<> {
        NextPeerEvent::new(self.share())
    }

    /// Starts a [`connect`](Self::connect). If the future is dropped it goes on.
    pub fn connect_async(
        &self,
        address: &Address,
    ) -> impl Future<Output = Result<usize>> + Send + Unpin + use<> {
        Operation::without_buffer(self, Undo::Nothing, |engine| engine.start_connect(address))
            .into_future(|ending, _| ending.result.map(|status| status.peer()))
    }
}
