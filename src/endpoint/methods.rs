//! The methods that both kinds of endpoint have.

/// `call` for the shortest calls. Its closure would be built even where no lock is needed.
macro_rules! call_inline {
    ($endpoint:ident, |$engine:ident| $call:expr) => {
        match $endpoint.own_engine().map(Ok::<_, crate::Error>) {
            Some($engine) => $call,
            None => $endpoint.call_with_lock(move |$engine| $call),
        }
    };
}
pub(super) use call_inline;

/// For a type whose method `call` lends a way to its engine. `$this` is the type of `self`.
macro_rules! endpoint_methods {
    ($type:ident, $this:ty) => {
        use std::time::Duration;

        use super::calls::Calls;
        use super::methods::call_inline;
        use crate::extension::Inside;
        use crate::memory::{source, target};
        use crate::{Address, Buffer, BufferMut, Error, ErrorKind, Match, Message, OwnedBuffer};
        use crate::{Parts, PeerEvent, Pod, RawBuffer, Request, Result, Status, To};

        impl $type {
            crate::link::common_methods!();

            #[inline]
            fn briefly<T>(self: $this, action: impl FnOnce(&mut Engine) -> T) -> Result<T> {
                self.call(|it| Ok(it?.with(action)))
            }

            #[doc(hidden)]
            pub fn inside<T>(self: $this, call: impl FnOnce(Inside<'_>) -> Result<T>) -> Result<T> {
                self.briefly(|engine| call(Inside(&mut engine.core)))?
            }

            /// [`progress`](Self::progress), for a caller that waits for something else. Returns
            /// whether it has more to do.
            #[doc(hidden)]
            pub fn take_turn(self: $this) -> bool {
                self.briefly(|engine| engine.progress() || engine.is_busy()).unwrap_or(false)
            }

            /// Connects, unless that is done already, and returns the peer's number. The other side need
            /// not be in the library, and need not connect in turn to receive or to answer.
            pub fn connect(self: $this, address: &Address) -> Result<usize> {
                self.call(|it| it?.run(|engine| engine.start_connect(address)).result)
                    .map(|it| it.peer())
            }

            /// Ends a connection. Pending operations with that peer fail on both sides; sends that have
            /// completed can still be received there.
            pub fn disconnect(self: $this, peer: usize) -> Result<()> {
                self.briefly(|engine| engine.core.disconnect(peer).map(|()| engine.settle()))?
            }

            /// The numbers of the peers that are connected now, without its own.
            pub fn peers(self: $this) -> Result<Vec<usize>> {
                self.progress()?;
                self.with_core(|core| {
                    core.peers.connected().filter(|it| *it != core.env.rank).collect()
                })
            }

            /// Waits for the oldest news of a peer that has joined or left. `None` if the time is up.
            /// Each event is given once, and the newest 16,384 are kept until they are asked for.
            pub fn peer_event(self: $this, timeout: Option<Duration>) -> Result<Option<PeerEvent>> {
                self.call(|it| Ok(it?.until(timeout, &[], |engine| engine.peer_events.pop())))
            }

            /// Sends a message, and returns once the receiver can get it without this process. That is at
            /// once for a short host message, and otherwise when a receive has taken it.
            #[inline]
            pub fn send<B: Buffer + ?Sized>(self: $this, buffer: &B, to: To) -> Result<Status> {
                let raw = source(buffer);
                call_inline!(self, |it| it?.send(&raw, &to))
            }

            /// Receives a message into the start of `buffer`. A longer message fills the buffer and is
            /// [`ErrorKind::Truncated`](crate::ErrorKind::Truncated).
            #[inline]
            pub fn recv<B: BufferMut + ?Sized>(
                self: $this,
                buffer: &mut B,
                from: Match,
            ) -> Result<Status> {
                let raw = target(buffer);
                call_inline!(self, |it| it?.receive(&raw, &from))
            }

            /// Receives a message of any length into a new vector.
            pub fn recv_vec<T: Pod>(self: $this, from: Match) -> Result<(Vec<T>, Status)> {
                self.call(|it| it?.receive_vec(&from))
            }

            /// Starts a send that owns its buffer. Any error is the request's result.
            #[inline]
            pub fn isend<B: OwnedBuffer>(self: $this, buffer: B, to: To) -> Request<B> {
                call_inline!(self, |it| Request::send(it, buffer, &to))
            }

            /// Starts a receive that owns its buffer. Any error is the request's result.
            ///
            /// ```
            /// # use nearwire::{Endpoint, from, to};
            /// let mut endpoint = Endpoint::open()?;
            /// let mut request = endpoint.irecv(vec![0_u32; 100_000], from(0));
            /// endpoint.send(&vec![7_u32; 100_000], to(0))?;
            /// endpoint.wait(&mut request)?;
            /// assert_eq!(request.into_buffer().unwrap()[99_999], 7);
            /// # Ok::<(), nearwire::Error>(())
            /// ```
            #[inline]
            pub fn irecv<B: OwnedBuffer + BufferMut>(
                self: $this,
                buffer: B,
                from: Match,
            ) -> Request<B> {
                call_inline!(self, |it| Request::receive(it, buffer, &from))
            }

            /// Waits for a request to end.
            pub fn wait<B: OwnedBuffer>(self: $this, request: &mut Request<B>) -> Result<Status> {
                self.call(|it| it?.wait(request, None))?;
                request.result().expect("a wait with no timeout ends with its answer")
            }

            /// Waits for a request for this long at most. After `None` it goes on.
            pub fn wait_for<B: OwnedBuffer>(
                self: $this,
                request: &mut Request<B>,
                timeout: Duration,
            ) -> Option<Result<Status>> {
                let waited = self.call(|it| it?.wait(request, Some(timeout)));
                waited.map_or_else(|why| Some(Err(why)), |()| request.result())
            }

            /// Waits until one of the requests has ended, and returns its index. `None` if the time is up
            /// or there are no requests.
            pub fn wait_any<B: OwnedBuffer>(
                self: $this,
                requests: &mut [Request<B>],
                timeout: Option<Duration>,
            ) -> Result<Option<usize>> {
                self.call(|it| it?.wait_any(requests, timeout))
            }

            /// Waits until all of the requests have ended, and then fails if one has, with the error of
            /// the first. Each keeps its [result](Request::result). False if the time is up: they go on.
            pub fn wait_all<B: OwnedBuffer>(
                self: $this,
                requests: &mut [Request<B>],
                timeout: Option<Duration>,
            ) -> Result<bool> {
                self.call(|it| it?.wait_all(requests, timeout))
            }

            /// Makes progress without waiting, and gives a request's result if it has ended.
            pub fn test<B: OwnedBuffer>(
                self: $this,
                request: &mut Request<B>,
            ) -> Option<Result<Status>> {
                self.briefly(|engine| request.test(engine)).flatten().transpose()
            }

            /// Withdraws what is unclaimed of a request, without the peer's help. It then ends as
            /// [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled), unless it was too late.
            ///
            /// A cancelled receive leaves its message for the next one. A send that is cancelled after a
            /// receive has matched it fails that receive.
            pub fn cancel<B: OwnedBuffer>(self: $this, request: &Request<B>) -> Result<()> {
                self.briefly(|engine| request.cancel(engine))?
            }

            /// Waits for a message, and claims it without receiving it.
            pub fn probe(self: $this, from: Match) -> Result<Message> {
                self.call(|it| it?.probe(&from))
            }

            /// Claims a message if one has come.
            pub fn try_probe(self: $this, from: Match) -> Result<Option<Message>> {
                self.briefly(|engine| engine.try_probe(&from))?
            }

            /// Waits for a message, and leaves it for any receive.
            pub fn peek(self: $this, from: Match) -> Result<Status> {
                let left = |why: Error| {
                    why.status().filter(|_| why.kind() == ErrorKind::Declined).ok_or(why)
                };
                self.probe(from.only_if(|_| false)).map_or_else(left, |it| Ok(it.status()))
            }

            /// Says whether a message has come, and leaves it for any receive.
            pub fn try_peek(self: $this, from: Match) -> Result<Option<Status>> {
                self.briefly(|engine| engine.try_peek(&from))?
            }

            /// Waits until every rank of the job has called this. It fails once a rank has been lost.
            /// One thread or task at a time may be in it.
            pub fn barrier(self: $this) -> Result<()> {
                self.call(|it| it?.run(|engine| engine.start_barrier(None)).result).map(drop)
            }

            /// The same, for this long at most. After a timeout, the next call goes on with this barrier.
            pub fn barrier_for(self: $this, timeout: Duration) -> Result<()> {
                self.call(|it| it?.run(|engine| engine.start_barrier(Some(timeout))).result)
                    .map(drop)
            }

            /// Starts a message of several parts, of any kinds of memory, which is matched, withdrawn
            /// and delivered as a whole. Its [`Status::len`] is that of `first`, its part 0, which
            /// usually describes the others. It ends once a receiver has [consumed](Self::consume) it.
            ///
            /// ```
            /// # use nearwire::{Endpoint, from, to};
            /// let mut endpoint = Endpoint::open()?;
            /// let _send = endpoint.isend_parts(b"two".to_vec(), vec![vec![1_u8; 9], vec![2; 99]], to(0));
            /// let message = endpoint.probe(from(0))?;
            /// for (part, len) in [3, 9, 99].into_iter().enumerate() {
            ///     let mut read = endpoint.read_part(&message, part, vec![0_u8; len]);
            ///     assert_eq!(endpoint.wait(&mut read)?.len(), len);
            /// }
            /// endpoint.consume(message)?;
            /// # Ok::<(), nearwire::Error>(())
            /// ```
            pub fn isend_parts<B: OwnedBuffer>(
                self: $this,
                first: Vec<u8>,
                others: Vec<B>,
                to: To,
            ) -> Request<Parts<B>> {
                self.call(|it| Request::send_parts(it, first, Parts(others), &to))
            }

            /// Starts copying a part of a probed message, which stays claimed. Part 0 comes first,
            /// into host memory; of an ordinary message it is all. A read that fails on its way, other
            /// than by a cancel, fails the message on both sides.
            pub fn read_part<B: OwnedBuffer + BufferMut>(
                self: $this,
                message: &Message,
                part: usize,
                buffer: B,
            ) -> Request<B> {
                self.call(|it| Request::read(it, buffer, message, part))
            }

            /// The lengths of a probed message's parts after part 0, which must have been read.
            pub fn part_lens(self: $this, message: &Message) -> Result<Vec<usize>> {
                self.briefly(|engine| engine.part_lens(message))?
            }

            /// Ends a probed message as received, whatever has been read of it, and so completes its
            /// send. What was read counts only if this succeeds: the sender may have withdrawn it.
            /// Reads that are still under way are cancelled.
            pub fn consume(self: $this, message: Message) -> Result<Status> {
                self.briefly(|engine| engine.consume(&message))?
            }

            /// Gives up a probe's claim, so that the message waits in its old place.
            pub fn unprobe(self: $this, message: Message) -> Result<()> {
                self.briefly(|engine| engine.unprobe(message))
            }

            /// About how many bytes of a receive or a read are still to be copied, which shows
            /// whether its sender keeps up. `None` until they have begun to.
            #[doc(hidden)]
            pub fn bytes_left<B: OwnedBuffer>(
                self: $this,
                request: &Request<B>,
            ) -> Result<Option<u64>> {
                self.briefly(|engine| {
                    let index = request.index(&engine.ops.orphans)?;
                    Ok(index.map_or(Some(0), |index| engine.bytes_left(index)))
                })?
            }

            /// Closes it. It first tells the peers that no receive will come, and then waits for its
            /// pending sends while their peers may still receive them, up to `NEARWIRE_LINGER`. It
            /// fails if one of those was not delivered, or any send whose result was never collected.
            ///
            /// Dropping it does the same, but for a panic, and reports the failure as a `tracing` event.
            #[allow(unused_mut, reason = "only one of the two types needs it")]
            pub fn close(mut self) -> Result<()> {
                self.call(|it| it?.close())
            }

            /// Closes it at once, and withdraws its pending sends.
            #[allow(unused_mut, reason = "as above")]
            pub fn abort(mut self) {
                let _ = self.briefly(Engine::end_lingering);
            }

            /// Begins to [`close`](Self::close), and waits for this long at most. Returns whether
            /// that has nothing more to wait for.
            pub fn linger_for(self: $this, timeout: Duration) -> Result<bool> {
                self.call(|it| Ok(it?.linger(Some(timeout))))
            }

            fn close_unless_panicking(&mut self) {
                if !std::thread::panicking()
                    && let Ok(Err(why)) = self.call(|it| it.map(|it| it.close()))
                {
                    let _ = self.with_core(|core| core.env.counters.tracer.unsent(&why));
                }
            }

            /// Moves pending operations on, without waiting.
            pub fn progress(self: $this) -> Result<()> {
                self.briefly(Engine::settle)
            }
        }

        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.identity.debug(stringify!($type), f)
            }
        }
    };
}
pub(super) use endpoint_methods;
