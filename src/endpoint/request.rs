//! Operations that own their buffers, and so can be dropped or forgotten at any time.
#![allow(unsafe_code, reason = "keeps a buffer untouched while the library uses its bytes")]

use std::fmt;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::Arc;

use super::calls::Calls;
use crate::memory::{source, target};
use crate::tagged::{Ending, Engine, KeptBuffer, Landed, Orphans, Started, UndoToken};
use crate::{BufferMut, Error, Match, Message, OwnedBuffer, Parts, RawBuffer, Result, Status, To};

/// A buffer whose bytes are in use. As `MaybeUninit`, moving it asserts nothing about them.
struct InUse<B>(MaybeUninit<B>);

impl<B> Drop for InUse<B> {
    fn drop(&mut self) {
        // SAFETY: it is always initialised.
        unsafe { self.0.assume_init_drop() };
    }
}

pub(super) enum Progress {
    Pending(usize, Arc<Orphans>),
    Done(Result<Status>, UndoToken),
}

impl Progress {
    #[inline(always)]
    pub fn of(started: Started, engine: &mut Engine) -> Self {
        let index = match started {
            Started::Done(Ok(status)) => return Self::Done(Ok(status), UndoToken::default()),
            Started::Done(Err(why)) => engine.ops.keep_failure(why),
            Started::Pending(index) => index,
        };
        Self::Pending(index, Arc::clone(&engine.ops.orphans))
    }
}

/// A send or a receive in progress, with its buffer. [`Endpoint::wait`](crate::Endpoint::wait)
/// gives its result, and then [`into_buffer`](Self::into_buffer) the buffer.
///
/// Dropping a pending receive cancels it, and leaves a message that is still arriving for the next
/// one. A dropped send goes on, and closing the endpoint waits for it and reports its failure.
/// Either way the endpoint frees
/// the buffer when no copy can touch it any more.
#[must_use = "a dropped receive is cancelled, and a dropped send fails only when its endpoint closes"]
pub struct Request<B: OwnedBuffer> {
    /// `None` only while the request is taken apart.
    buffer: Option<InUse<B>>,
    progress: Progress,
}

impl<B: OwnedBuffer> Request<B> {
    #[inline(always)]
    pub(super) fn send(calls: Result<&mut impl Calls>, buffer: B, to: &To) -> Self {
        Self::start(
            calls,
            buffer,
            |it| source(it),
            #[inline(always)]
            |engine, raw| Progress::of(engine.start_send(raw, to, raw.contained), engine),
        )
    }

    #[inline(always)]
    pub(super) fn receive(calls: Result<&mut impl Calls>, buffer: B, from: &Match) -> Self
    where
        B: BufferMut,
    {
        Self::start(
            calls,
            buffer,
            target,
            #[inline(always)]
            |engine, raw| {
                let index = engine.start_receive(raw, from, raw.contained);
                if engine.ops.after_unlock.is_some() {
                    engine.ops.allow_undo(index);
                }
                match engine.ops.collect(index) {
                    Some(Ending { result, token, .. }) => Progress::Done(result, token),
                    None => Progress::of(Started::Pending(index), engine),
                }
            },
        )
    }

    pub(super) fn read(
        calls: Result<&mut impl Calls>,
        buffer: B,
        message: &Message,
        part: usize,
    ) -> Self
    where
        B: BufferMut,
    {
        let start = |engine: &mut Engine, raw: &RawBuffer| {
            Started::Pending(engine.start_read(raw, message, part))
        };
        Self::start(calls, buffer, target, |engine, raw| Progress::of(start(engine, raw), engine))
    }

    pub(super) fn received(buffer: B, status: Status, token: UndoToken) -> Self {
        Self {
            buffer: Some(InUse(MaybeUninit::new(buffer))),
            progress: Progress::Done(Ok(status), token),
        }
    }

    #[inline(always)]
    pub(super) fn start(
        calls: Result<&mut impl Calls>,
        buffer: B,
        raw: impl FnOnce(&mut B) -> RawBuffer,
        start: impl FnOnce(&mut Engine, &RawBuffer) -> Progress,
    ) -> Self {
        let mut buffer = InUse(MaybeUninit::new(buffer));
        // SAFETY: it has just been initialised.
        let raw = raw(unsafe { buffer.0.assume_init_mut() });
        let progress = match calls {
            Ok(calls) => calls.with(
                #[inline(always)]
                |engine| start(engine, &raw),
            ),
            Err(why) => Progress::Done(Err(why), UndoToken::default()),
        };
        Self { buffer: Some(buffer), progress }
    }

    /// Its operation in the endpoint that has these orphans, unless it has been seen to end.
    #[inline]
    pub(super) fn index(&self, orphans: &Arc<Orphans>) -> Result<Option<usize>> {
        match &self.progress {
            Progress::Done(..) => Ok(None),
            Progress::Pending(index, home) if Arc::ptr_eq(home, orphans) => Ok(Some(*index)),
            Progress::Pending(..) => Err(foreign()),
        }
    }

    /// Whether it has ended. It must be this engine's.
    #[inline(always)]
    pub(super) fn collect(&mut self, engine: &mut Engine) -> bool {
        let Progress::Pending(index, _) = self.progress else { return true };
        let Some(Ending { result, token, .. }) = engine.ops.collect(index) else { return false };
        self.progress = Progress::Done(result, token);
        true
    }

    #[inline]
    pub(super) fn settle(&mut self, ending: &Ending) {
        self.progress = Progress::Done(ending.result.clone(), ending.token);
    }

    pub(super) fn test(&mut self, engine: &mut Engine) -> Result<Option<Status>> {
        self.index(&engine.ops.orphans)?;
        engine.catch_up(|engine| self.collect(engine).then_some(()));
        self.result().transpose()
    }

    pub(super) fn cancel(&self, engine: &mut Engine) -> Result<()> {
        if let Some(index) = self.index(&engine.ops.orphans)? {
            engine.give_up(index, Error::cancelled(), false);
        }
        Ok(())
    }

    pub(super) fn undo(&mut self, engine: &mut Engine, landed: Landed) -> Result<bool> {
        let Progress::Done(result, token) = &self.progress else { return Ok(false) };
        if !engine.ops.has_issued(*token).ok_or_else(foreign)? {
            return Ok(false);
        }
        let is_back = engine.unreceive(result, *token, false, landed);
        if is_back {
            self.settle(&Ending::of(Err(Error::cancelled())));
        }
        Ok(is_back)
    }

    /// Takes a pending one apart, for a caller that gives its index and buffer to the engine.
    pub(super) fn into_parts(mut self) -> Option<(usize, KeptBuffer)> {
        let Progress::Pending(index, _) = self.progress else { return None };
        Some((index, Box::new(self.buffer.take()?)))
    }

    /// Its result, once a test or a wait has seen it end.
    pub fn result(&self) -> Option<Result<Status>> {
        match &self.progress {
            Progress::Done(result, _) => Some(result.clone()),
            Progress::Pending(..) => None,
        }
    }

    /// The buffer, once the request has been seen to end or its endpoint has closed. Until then
    /// the request comes back.
    pub fn into_buffer(mut self) -> Result<B, Self> {
        let in_use = matches!(&self.progress, Progress::Pending(_, home) if !home.is_closed());
        match self.buffer.take_if(|_| !in_use) {
            // SAFETY: it is initialised, and its `InUse` is not dropped.
            Some(buffer) => Ok(unsafe { ManuallyDrop::new(buffer).0.assume_init_read() }),
            None => Err(self),
        }
    }
}

impl<B: OwnedBuffer> Request<Parts<B>> {
    pub(super) fn send_parts(
        calls: Result<&mut impl Calls>,
        first: Vec<u8>,
        others: Parts<B>,
        to: &To,
    ) -> Self {
        let raws: Vec<_> = others.0.iter().map(source).collect();
        let start = |engine: &mut Engine, _: &RawBuffer| {
            Progress::of(engine.start_parts(first, &raws, to), engine)
        };
        Self::start(calls, others, |it| source(it), start)
    }
}

/// Raw parts own nothing, so their send can be kept and waited for among plain requests.
impl From<Request<Parts<RawBuffer>>> for Request<RawBuffer> {
    fn from(mut parts: Request<Parts<RawBuffer>>) -> Self {
        let buffer = parts.buffer.take().map(|_| InUse(MaybeUninit::new(source::<[u8]>(&[]))));
        let moved = Progress::Done(Err(Error::cancelled()), UndoToken::default());
        Self { buffer, progress: std::mem::replace(&mut parts.progress, moved) }
    }
}

fn foreign() -> Error {
    Error::invalid("this request belongs to another endpoint")
}

impl<B: OwnedBuffer> Drop for Request<B> {
    #[inline]
    fn drop(&mut self) {
        if let Progress::Pending(index, home) = &self.progress
            && let Some(buffer) = self.buffer.take()
        {
            home.leave(*index, Box::new(buffer));
        }
    }
}

impl<B: OwnedBuffer> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("result", &self.result()).finish_non_exhaustive()
    }
}
