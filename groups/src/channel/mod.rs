//! Channels: messages that are enqueued on a GPU's stream.

mod area;
mod blocking;
mod collective;
mod opening;
mod options;
mod planning;
mod program;
mod queue;
mod reach;
mod rings;
mod state;
mod watcher;

use std::sync::{Arc, Weak};
use std::time::Duration;

use nearwire::extension::{Dependant, error};
use nearwire::{ErrorKind, RawBuffer, Result};
use nearwire_ipc::Stream;

pub(crate) use self::collective::fits;
pub use self::options::{ChannelOptions, ChannelRung};
use self::state::Carrier;
pub(crate) use self::state::State;
use crate::board::Board;
use crate::{Collective, Group, Member, Patience};

/// Sends and receives that take their place in a stream, and can be captured in a graph.
///
/// A call only enqueues. There are no tags: each pair's messages match in order, and their lengths
/// must agree. Any order of calls works that would complete with no buffering. A peer is a rank of
/// the group, which may be this one, or `None` for no message.
///
/// Any error fails the channel for good, on every rank, and frees every stream. Work that was queued
/// behind a failed call runs on a target that was not filled, so results count only after
/// [`check`](Self::check) or [`synchronize`](Self::synchronize).
///
/// A buffer's operation ends when its stream has passed the call, also after an error. Its layout
/// is needed only during the call. Dropping the channel, or closing its endpoint, closes it.
#[derive(Debug)]
pub struct Channel(Arc<State>);

/// A call that has been enqueued.
#[derive(Clone, Debug)]
pub struct Enqueued(Progress);

#[derive(Clone, Debug)]
enum Progress {
    Over,
    Plain(Arc<Board>, u64),
    Captured(Weak<()>),
}

impl Enqueued {
    /// Whether it will never touch its buffers again: it has run, or its graph has been destroyed.
    /// The plain calls of a channel are over in their order.
    pub fn is_over(&self) -> bool {
        match &self.0 {
            Progress::Over => true,
            Progress::Plain(board, ticket) => board.is_inherited() || board.has_ended(*ticket),
            Progress::Captured(graph) => graph.strong_count() == 0,
        }
    }

    /// Whether it is part of a graph.
    pub fn is_captured(&self) -> bool {
        matches!(self.0, Progress::Captured(_))
    }
}

impl Channel {
    pub(crate) fn open(
        group: &Group,
        member: &mut Member<'_>,
        options: &ChannelOptions,
    ) -> Result<Self> {
        member.inside(|mut inside| {
            inside.warm_up();
            Ok(())
        })?;
        let state = group.venue.session(member, |session| State::open(session, options))?;
        let channel = Self(Arc::new(state));
        let dependant = Arc::downgrade(&channel.0);
        member.inside(|mut inside| {
            inside.adopt(dependant);
            Ok(channel)
        })
    }

    /// This member's rank in the group.
    pub fn rank(&self) -> usize {
        self.0.board.rank
    }

    /// The size of the group.
    pub fn size(&self) -> usize {
        self.0.board.size
    }

    /// The ranks that a call may name, in order.
    pub fn peers(&self) -> &[usize] {
        &self.0.peers
    }

    /// The ordinal of its GPU.
    pub fn gpu(&self) -> u32 {
        self.0.place.ordinal()
    }

    /// How it carries its messages.
    pub fn rung(&self) -> ChannelRung {
        self.0.rung
    }

    /// The higher rungs, each with the reason why it is not used.
    pub fn passed_over(&self) -> &[(ChannelRung, String)] {
        &self.0.passed_over
    }

    /// Whether its ranks take turns on a GPU, as they do without MPS. A call then leaves the GPU to
    /// the others while it waits. Otherwise it is one kernel that spins.
    pub fn takes_turns(&self) -> bool {
        self.0.takes_turns
    }

    /// Enqueues a send.
    pub fn send(
        &self,
        buffer: RawBuffer,
        peer: impl Into<Option<usize>>,
        stream: Stream,
    ) -> Result<Enqueued> {
        self.exchange(&[(buffer, peer.into())], &[], stream)
    }

    /// Enqueues a receive.
    pub fn recv(
        &self,
        buffer: RawBuffer,
        peer: impl Into<Option<usize>>,
        stream: Stream,
    ) -> Result<Enqueued> {
        self.exchange(&[], &[(buffer, peer.into())], stream)
    }

    /// Enqueues sends and receives that move side by side.
    pub fn exchange(
        &self,
        sends: &[(RawBuffer, Option<usize>)],
        recvs: &[(RawBuffer, Option<usize>)],
        stream: Stream,
    ) -> Result<Enqueued> {
        self.0.exchange([recvs, sends], stream, None)
    }

    /// The same, for a front end. Only [`ChannelRung::Blocking`] needs patience.
    #[doc(hidden)]
    pub fn exchange_with(
        &self,
        sends: &[(RawBuffer, Option<usize>)],
        recvs: &[(RawBuffer, Option<usize>)],
        stream: Stream,
        patience: Patience<'_>,
    ) -> Result<Enqueued> {
        self.0.exchange([recvs, sends], stream, Some(patience))
    }

    /// Enqueues a collective, for which all ranks must have rings with each other. Its buffers are
    /// [raw](Collective::raw).
    pub fn enqueue(&self, call: Collective<'static>, stream: Stream) -> Result<Enqueued> {
        self.enqueue_with(&call, stream, Patience::new(None))
    }

    /// The same, for a front end, whose buffers must be raw.
    #[doc(hidden)]
    pub fn enqueue_with(
        &self,
        call: &Collective<'_>,
        stream: Stream,
        patience: Patience<'_>,
    ) -> Result<Enqueued> {
        self.0.collective(call, stream, patience)
    }

    /// Fails if the channel has, on any rank. It does not wait.
    pub fn check(&self) -> Result<()> {
        self.0.check()
    }

    /// Waits for the plain calls on any stream, and for all that is queued on `stream`, such as a
    /// graph's replays. Then it checks. A timeout fails the channel.
    pub fn synchronize(&self, stream: Stream, timeout: Option<Duration>) -> Result<()> {
        self.0.synchronize(Some(stream), Patience::new(timeout))
    }

    /// The same, for a front end.
    #[doc(hidden)]
    pub fn synchronize_with(&self, stream: Option<Stream>, patience: Patience<'_>) -> Result<()> {
        self.0.synchronize(stream, patience)
    }

    /// Fails the channel on every rank.
    pub fn abort(&self) {
        let text = format!("rank {} has aborted it", self.rank());
        self.0.fail(error(ErrorKind::Cancelled, text, Some(self.rank())));
    }

    /// The same, for a front end that cannot make a call which the peers will wait for.
    #[doc(hidden)]
    pub fn refuse(&self, why: &str) {
        self.0.refuse(crate::invalid(why));
    }

    /// Closes this rank's end. The others go on, and fail only if they need it. It waits for its
    /// plain calls, up to `NEARWIRE_LINGER`, and fails with what no call has reported about them.
    /// It cannot see a graph's replays, so [`synchronize`](Self::synchronize) those first.
    pub fn close(&self) -> Result<()> {
        self.close_with(Patience::new(None))
    }

    /// The same, for a front end. It gives up when either patience or lingering ends.
    #[doc(hidden)]
    pub fn close_with(&self, mut patience: Patience<'_>) -> Result<()> {
        let mut linger = Patience::new(Some(self.0.linger));
        let _ = patience.until(|| (!self.0.is_busy() || linger.slice().is_err()).then_some(()));
        self.0.close()
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let _ = if std::thread::panicking() { self.0.close() } else { self.close() };
        if self.0.board.is_inherited() {
            std::mem::forget(Arc::clone(&self.0));
        }
    }
}
