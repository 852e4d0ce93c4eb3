//! The futures of a shared endpoint.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::awaited::{Ending, Made};
use super::calls::new_vec;
use super::engine::Engine;
use super::op::{Held, Started};
use super::turns::{Shared, Turns};
use super::undo::Undo;
use super::withdraw::closed;
use crate::buffer::{source, target};
use crate::guard::Guarded;
use crate::{
    Address, BufferMut, Match, Message, OwnedBuffer, Pod, RawBuffer, Request, Result,
    SharedEndpoint, Status, To,
};

/// The buffer of an operation that has none.
type Nothing = &'static [u8];

/// What a future holds.
struct Operation<B: OwnedBuffer> {
    shared: Guarded<Arc<Shared>>,
    /// `None` once the future has given its output.
    request: Option<Request<B>>,
    undo: Undo,
}

/// An owned buffer may be moved, and is never pinned.
impl<B: OwnedBuffer> Unpin for Operation<B> {}

impl<B: OwnedBuffer> Operation<B> {
    /// `begin` starts it, and says how to undo it.
    fn start(
        endpoint: &SharedEndpoint,
        buffer: B,
        raw: impl FnOnce(&mut B) -> RawBuffer,
        begin: impl FnOnce(&mut Engine, &RawBuffer) -> (Started, Undo),
    ) -> Self {
        let mut undo = Undo::Nothing;
        let begin = |engine: &mut Engine, raw: &RawBuffer, _| {
            let started;
            (started, undo) = begin(engine, raw);
            started
        };
        let shared = match endpoint.owner() {
            Ok(owner) => &owner.shared,
            Err(error) => {
                let request = Some(Request::start(Err(error), buffer, raw, begin));
                return Self { shared: Guarded::empty(), request, undo };
            }
        };
        let mut turns = shared.lock();
        let request = Request::start(Ok(turns.engine()), buffer, raw, begin);
        if let Ok(Started::Pending(index)) = request.at(&shared.orphans) {
            turns.engine().take_events();
            turns.engine().watch(index);
            shared.see_through(&mut turns, index);
        }
        shared.release(turns);
        Self { shared: Guarded::new(Arc::clone(shared)), request: Some(request), undo }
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
            Ok(shared) => std::task::ready!(shared.poll(request, context)),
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
        Self::start(endpoint, &[], |it| source(it), |it, _| (Started::Pending(begin(it)), undo))
    }
}

impl<B: OwnedBuffer> Drop for Operation<B> {
    fn drop(&mut self) {
        let request = self.request.take().filter(|request| request.result().is_none());
        let (Some(request), Ok(shared)) = (request, self.shared.get()) else { return };
        let mut turns = shared.lock();
        if turns.engine.is_none() {
            return drop(turns);
        }
        if let Some((index, buffer)) = request.into_parts() {
            turns.engine().forsake(index, buffer, self.undo);
        }
        shared.release(turns);
    }
}

impl Shared {
    /// Has the background thread end a watched operation, unless it has ended.
    fn see_through(self: &Arc<Self>, turns: &mut Turns, index: usize) {
        if turns.engine().ops[index].awaited
            && let Err(error) = self.summon(turns)
        {
            turns.engine().abort(index, error);
        }
    }

    pub(super) fn poll<B: OwnedBuffer>(
        self: &Arc<Self>,
        request: &mut Request<B>,
        context: &Context<'_>,
    ) -> Poll<Ending> {
        let index = match request.at(&self.orphans) {
            Ok(Started::Pending(index)) => index,
            Ok(Started::Done(result)) => return Poll::Ready(Ending::of(result)),
            Err(error) => return Poll::Ready(Ending::of(Err(error))),
        };
        // Made before the lock is taken, and dropped after it.
        let mut waker = Some(context.waker().clone());
        let mut turns = self.lock();
        let ending = if let Some(engine) = &mut turns.engine {
            let is_new = engine.watch(index);
            if is_new {
                engine.progress();
                self.see_through(&mut turns, index);
            }
            let ending = turns.engine().collect_ending(index);
            waker = waker.and_then(|waker| turns.engine().awaited.set_waker(index, waker));
            if is_new {
                self.release(turns)
            } else {
                drop(turns)
            }
            ending
        } else {
            let ending = turns.last_endings.remove(&index);
            drop(turns);
            ending.or_else(|| {
                self.orphans.poll_closed(index, waker.take()?).then(|| Ending::of(Err(closed())))
            })
        };
        drop(waker);
        ending.inspect(|it| request.settle(&it.result)).map_or(Poll::Pending, Poll::Ready)
    }
}

fn make_vec<T: Pod + Send>(bytes: usize) -> Result<Made> {
    let mut values = new_vec::<T>(bytes)?;
    let raw = target(&mut values);
    Ok((Box::new(values), raw))
}

impl SharedEndpoint {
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
        self.owner()?.shared.poll(request, context).map(|ending| ending.result)
    }

    /// Starts a [`send`](Self::send). The future gives its result and the buffer.
    ///
    /// If the future is dropped the send goes on. [`To::timeout`] withdraws it.
    pub fn send_async<B: OwnedBuffer>(
        &self,
        buffer: B,
        to: To,
    ) -> impl Future<Output = (Result<Status>, B)> + Send + Unpin + use<B> {
        let begin = |engine: &mut Engine, raw: &RawBuffer| {
            (engine.start_send(raw, &to, raw.contained), Undo::Nothing)
        };
        Operation::start(self, buffer, |it| source(it), begin)
            .into_future(|ending, buffer| (ending.result, buffer))
    }

    /// Starts a [`recv`](Self::recv). The future gives its result and the buffer.
    ///
    /// If the future is dropped its message goes to the next receive, even if all of it had
    /// arrived. One that was truncated or has failed cannot, and fails that receive. A copy that
    /// is under way starts again, so keep the future outside a `select!` loop.
    pub fn recv_async<B: OwnedBuffer + BufferMut>(
        &self,
        buffer: B,
        from: Match,
    ) -> impl Future<Output = (Result<Status>, B)> + Send + Unpin + use<B> {
        let begin = |engine: &mut Engine, raw: &RawBuffer| {
            let held = engine.hold(raw);
            let index = engine.place_receive(held, &from, raw.contained);
            (Started::Pending(index), Undo::Receive(from, Some(*raw)))
        };
        Operation::start(self, buffer, target, begin)
            .into_future(|ending, buffer| (ending.result, buffer))
    }

    /// Starts a [`recv_vec`](Self::recv_vec). If the future is dropped its message goes to the
    /// next receive.
    pub fn recv_vec_async<T: Pod + Send>(
        &self,
        from: Match,
    ) -> impl Future<Output = Result<(Vec<T>, Status)>> + Send + Unpin + use<T> {
        let held = Held::Deferred(Some(make_vec::<T>));
        let begin = |engine: &mut Engine| engine.place_receive(held, &from, true);
        Operation::without_buffer(self, Undo::Receive(from, None), begin).into_future(|it, _| {
            let status = it.result?;
            let values = it.made.and_then(|(values, _)| values.downcast().ok());
            Ok((*values.expect("its message was received into a vector of this type"), status))
        })
    }

    /// Starts a [`probe`](Self::probe), which takes its place in line as a receive does. If the
    /// future is dropped its message is not claimed.
    pub fn probe_async(
        &self,
        from: Match,
    ) -> impl Future<Output = Result<Message>> + Send + Unpin + use<> {
        self.probe_holding(Held::Deferred(None), from)
    }

    pub(super) fn probe_holding(
        &self,
        held: Held,
        from: Match,
    ) -> impl Future<Output = Result<Message>> + Send + Unpin + use<> {
        let begin = |engine: &mut Engine| engine.place_receive(held, &from, true);
        Operation::without_buffer(self, Undo::Probe(from), begin).into_future(move |it, _| {
            Ok(Message { status: it.result?, space: from.filter.space, arrival: it.arrival })
        })
    }

    /// Enters the [`barrier`](Self::barrier). If the future is dropped, the next call goes on with
    /// this barrier. Until it has given its output or is dropped, another barrier call fails.
    pub fn barrier_async(&self) -> impl Future<Output = Result<()>> + Send + Unpin + use<> {
        Operation::without_buffer(self, Undo::Barrier, Engine::begin_barrier)
            .into_future(|ending, _| ending.result.map(drop))
    }

    /// Starts a [`connect`](Self::connect). If the future is dropped it goes on.
    pub fn connect_async(
        &self,
        address: &Address,
    ) -> impl Future<Output = Result<usize>> + Send + Unpin + use<> {
        Operation::without_buffer(self, Undo::Nothing, |engine| engine.begin_connect(address))
            .into_future(|ending, _| ending.result.map(|status| status.peer))
    }
}
