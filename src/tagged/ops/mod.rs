//! The table of operations, their timers, and the one way in which they end.

mod dropped;
mod state;

use std::collections::{BTreeSet, VecDeque};
use std::mem::{forget, replace};
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

pub use self::dropped::{AfterUnlock, KeptBuffer, Orphans};
use self::state::Notify;
pub use self::state::{Held, Made};
pub(super) use self::state::{InTransfer, Kind, Op, Read, State};
use crate::memory::Region;
use crate::{Counters, Error, ErrorKind, Message, Result, Status, from_any};

/// The end of an operation that [`Endpoint::submit_send`](crate::Endpoint::submit_send) or
/// [`submit_recv`](crate::Endpoint::submit_recv) left pending. Its buffer is the caller's again.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// What the call was given.
    pub context: u64,
    /// How it ended.
    pub result: Result<Status>,
    /// The matching space that it named.
    pub space: u32,
    /// Whether it was a send.
    pub is_send: bool,
}

/// An operation's result, or the index under which to collect it, once.
pub enum Started {
    Done(Result<Status>),
    Pending(usize),
}

/// The place in line that a received message had. No message has the default one.
#[derive(Clone, Copy, Default)]
pub struct UndoToken {
    pub(super) arrival: u64,
    pub(super) space: u32,
}

pub struct Ending {
    pub result: Result<Status>,
    pub token: UndoToken,
    pub made: Option<Made>,
}

impl Ending {
    #[inline(always)]
    pub fn of(result: Result<Status>) -> Self {
        Self { result, token: UndoToken::default(), made: None }
    }

    /// That of a probe.
    pub fn into_message(self) -> Result<Message> {
        let UndoToken { arrival, space } = self.token;
        self.result.map(|status| Message { status, space, arrival })
    }
}

/// Boxes that are kept to be used again. A window of messages frees more of them at a time than
/// the allocator keeps at hand.
pub struct Spares<T>(#[allow(clippy::vec_box, reason = "they are the point")] Vec<Box<T>>);

impl<T> Default for Spares<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Spares<T> {
    const MOST: usize = 256;

    #[inline(always)]
    pub fn boxed(&mut self, value: T) -> Box<T> {
        let Some(mut spare) = self.0.pop() else { return Box::new(value) };
        *spare = value;
        spare
    }

    #[inline(always)]
    pub fn keep(&mut self, spare: Box<T>) {
        if self.0.len() < Self::MOST {
            self.0.push(spare);
        }
    }
}

#[derive(Default)]
pub struct Ops {
    /// Unlike a `Slab` it never moves an operation, in or out. A vacant one owns nothing.
    places: Vec<Op>,
    vacant: usize,
    /// Orders receives and arrivals. It counts up from the start.
    clock: u64,
    start: u64,
    timers: BTreeSet<(Duration, usize)>,
    /// The pending operations that a task waits for, or has waited for.
    tasks: usize,
    /// The receives whose message may yet be requeued.
    undoable: usize,
    /// The submitted operations. It is kept only for a while after a search.
    contexts: BTreeSet<(u64, usize)>,
    /// Zero if it is not kept. It counts down whenever an operation finds it empty, so that making
    /// it again costs each of those little.
    contexts_last: usize,
    /// How many sends have failed with nobody to tell, and the first of them.
    unseen_failures: Option<(usize, Error)>,
    pub completions: VecDeque<Completion>,
    pub orphans: Arc<Orphans>,
    /// `None` unless the engine is behind a lock.
    pub after_unlock: Option<AfterUnlock>,
    pub(super) spare_regions: Spares<Result<Region>>,
    pub(super) spare_transfers: Spares<InTransfer>,
}

impl Ops {
    pub(super) fn new(clock: u64) -> Self {
        Self { clock, start: clock, ..Self::default() }
    }

    #[inline(always)]
    pub(super) fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Whether a token is that of a message, or `None` if it is another endpoint's.
    pub fn has_issued(&self, UndoToken { arrival, .. }: UndoToken) -> Option<bool> {
        (arrival == 0 || (self.start..=self.clock).contains(&arrival)).then_some(arrival != 0)
    }

    #[inline(always)]
    pub(super) fn hold(&mut self, region: Result<Region>) -> Held {
        match region
            .as_ref()
            .ok()
            .filter(|it| it.buffer.place().is_none())
            .and_then(|it| it.on_host()?.span())
        {
            Some(span) => Held::Host(span),
            None => Held::Other(self.spare_regions.boxed(region)),
        }
    }

    /// The index that the next `insert` gives.
    #[inline(always)]
    pub(super) fn next_index(&self) -> usize {
        self.vacant
    }

    /// Makes an operation in its place.
    #[inline(always)]
    pub(super) fn insert(&mut self, op: impl FnOnce() -> Op) -> usize {
        let index = self.vacant;
        let place = if index < self.places.len() {
            &mut self.places[index]
        } else {
            Self::grow(&mut self.places)
        };
        let State::Vacant(next) = place.state else { unreachable!("the list is of vacant places") };
        forget(replace(place, op()));
        self.vacant = next;
        index
    }

    #[cold]
    fn grow(places: &mut Vec<Op>) -> &mut Op {
        let index = places.len();
        places.push(Op::new(State::Vacant(index + 1), Kind::Other, from_any().filter, false));
        &mut places[index]
    }

    /// Frees the place of an operation that owns nothing but its state, and returns that.
    #[inline(always)]
    fn vacate(&mut self, index: usize) -> State {
        replace(&mut self.places[index].state, State::Vacant(replace(&mut self.vacant, index)))
    }

    pub(super) fn get(&self, index: usize) -> Option<&Op> {
        self.places.get(index)
    }

    pub(super) fn indices(&self, chosen: impl Fn(&Op) -> bool) -> Vec<usize> {
        let is_chosen = |op: &Op| !matches!(op.state, State::Vacant(_)) && chosen(op);
        (0..self.places.len()).filter(|index| is_chosen(&self[*index])).collect()
    }

    /// What a caller waits for, in the report of a simulated deadlock.
    #[cfg(feature = "sim")]
    pub fn describe(&self, waited: &[usize]) -> String {
        let describe = |Op { kind, filter, .. }: &Op| match kind.verb() {
            Some(verb) => format!("a {verb} {}", filter.to_match()),
            None => if *kind == Kind::Barrier { "the barrier" } else { "a connect" }.into(),
        };
        let each = waited.iter().map(|index| describe(&self[*index]));
        each.reduce(|all, one| format!("{all} or {one}")).unwrap_or_else(|| "poll_for".into())
    }

    #[inline(always)]
    pub fn is_pending(&self, index: usize) -> bool {
        !matches!(self[index].state, State::Done(_) | State::Vacant(_))
    }

    #[inline(always)]
    pub(super) fn set_timer(&mut self, index: usize, at: Option<Duration>) {
        if let Some(old) = replace(&mut self[index].timer, at) {
            self.timers.remove(&(old, index));
        }
        if let Some(at) = at {
            self.timers.insert((at, index));
        }
    }

    #[inline(always)]
    pub(super) fn has_timers(&self) -> bool {
        !self.timers.is_empty()
    }

    /// When the first timer rings, and for which operation.
    pub(super) fn next_timer(&self) -> Option<(Duration, usize)> {
        self.timers.first().copied()
    }

    /// Has a pending operation end in the queue of completions.
    #[inline(always)]
    pub fn submit(&mut self, index: usize, context: u64) {
        forget(replace(&mut self[index].notify, Notify::Queue(context)));
        if self.contexts_last != 0 {
            self.index_context(index);
        }
    }

    #[inline(never)]
    fn index_context(&mut self, index: usize) {
        let Notify::Queue(context) = self[index].notify else { return };
        self.contexts_last -= usize::from(self.contexts.is_empty());
        if self.contexts_last != 0 {
            self[index].notify = Notify::IndexedQueue(context);
            self.contexts.insert((context, index));
        }
    }

    pub fn submitted_with(&mut self, context: u64) -> Vec<usize> {
        if replace(&mut self.contexts_last, 2 + self.places.len() / 16) == 0 {
            self.indices(|_| true).into_iter().for_each(|index| self.index_context(index));
        }
        self.contexts.range((context, 0)..=(context, usize::MAX)).map(|it| it.1).collect()
    }

    /// Has an operation's end wake a task. Returns the waker that is no longer needed, and whether
    /// no task had waited for it.
    pub fn await_with(&mut self, index: usize, waker: Option<Waker>) -> (Option<Waker>, bool) {
        if !self.is_pending(index) {
            return (waker, false);
        }
        if let Notify::Task(earlier) = replace(&mut self[index].notify, Notify::Task(waker)) {
            return (earlier, false);
        }
        self.tasks += 1;
        (None, true)
    }

    pub fn has_tasks(&self) -> bool {
        self.tasks != 0
    }

    /// Has an operation end unseen, and keeps its buffer until then.
    pub(super) fn disown(&mut self, index: usize, buffer: KeptBuffer) {
        if !self.is_pending(index) {
            return self.discard(index, buffer);
        }
        let nobody = Notify::Nobody(buffer, self[index].is_awaited());
        if let Notify::Task(Some(waker)) = replace(&mut self[index].notify, nobody) {
            self.let_go(Box::new(waker));
        }
    }

    fn discard(&mut self, index: usize, buffer: KeptBuffer) {
        if let (Kind::Send, Some(Ending { result: Err(why), .. })) =
            (self[index].kind, self.collect(index))
        {
            self.note_unseen(why);
        }
        self.let_go(buffer);
    }

    /// A send has failed, and nobody will ask how it has ended.
    pub fn note_unseen(&mut self, why: Error) {
        if why.kind() != ErrorKind::Cancelled {
            self.unseen_failures.get_or_insert((0, why)).0 += 1;
        }
    }

    pub(super) fn take_unseen(&mut self) -> Option<(usize, Error)> {
        self.unseen_failures.take()
    }

    /// Keeps the failure of a send that was refused at once, so that it is not dropped unseen.
    #[cold]
    pub fn keep_failure(&mut self, why: Error) -> usize {
        self.insert(|| Op::new(State::Done(Err(why)), Kind::Send, from_any().filter, true))
    }

    pub fn let_go(&mut self, spent: KeptBuffer) {
        if let Some(later) = &mut self.after_unlock {
            later.spent.push(spent);
        }
    }

    /// Says that a receive's message may be requeued for as long as its end has not been collected.
    pub fn allow_undo(&mut self, index: usize) {
        self[index].is_undoable = true;
        self.undoable += 1;
    }

    pub(super) fn any_undoable(&self) -> bool {
        self.undoable != 0
    }

    /// Counts an operation's result, and [finishes](Self::finish) it.
    #[inline(always)]
    pub(super) fn complete(
        &mut self,
        index: usize,
        result: Result<Status>,
        counters: &mut Counters,
    ) {
        let op = &mut self[index];
        op.state = State::Moving;
        let result = op.kind.outcome(&op.filter, result, counters);
        self.finish(index, result);
    }

    /// Ends an operation whose state owns nothing.
    #[inline(always)]
    pub(super) fn finish(&mut self, index: usize, result: Result<Status>) {
        match &mut self.places[index] {
            Op { timer: None, notify: Notify::Caller, state, .. } => {
                forget(replace(state, State::Done(result)))
            }
            op @ &mut Op { timer: None, notify: Notify::Queue(context), .. } => {
                let (space, is_send) = (op.filter.space, matches!(op.kind, Kind::Send));
                forget(replace(&mut op.state, State::Vacant(replace(&mut self.vacant, index))));
                self.completions.push_back(Completion { context, result, space, is_send });
            }
            _ => self.finish_otherwise(index, result),
        }
    }

    #[inline(never)]
    fn finish_otherwise(&mut self, index: usize, result: Result<Status>) {
        self.set_timer(index, None);
        let notify = match self[index].notify {
            Notify::IndexedQueue(context) => {
                self.contexts.remove(&(context, index));
                self[index].notify = Notify::Queue(context);
                None
            }
            Notify::Caller | Notify::Queue(_) => None,
            _ => Some(replace(&mut self[index].notify, Notify::Caller)),
        };
        self.finish(index, result);
        self.tasks -=
            usize::from(matches!(notify, Some(Notify::Task(_) | Notify::Nobody(_, true))));
        match (notify, &mut self.after_unlock) {
            (Some(Notify::Task(waker)), Some(later)) => later.wakers.extend(waker),
            (Some(Notify::Nobody(buffer, _)), _) => self.discard(index, buffer),
            _ => {}
        }
    }

    /// How an operation has ended, if it has. Its index is then free.
    #[inline(always)]
    pub fn collect(&mut self, index: usize) -> Option<Ending> {
        let op = Some(&mut self.places[index]).filter(|op| matches!(op.state, State::Done(_)))?;
        let arrival = if op.kind == Kind::Send { 0 } else { op.order };
        let (token, made) = (UndoToken { arrival, space: op.filter.space }, op.made.take());
        self.undoable -= usize::from(op.is_undoable);
        let State::Done(result) = self.vacate(index) else { return None };
        Some(Ending { result, token, made })
    }

    /// The same for one that has succeeded, and that no request or future has started.
    #[inline(always)]
    pub fn collect_success(&mut self, index: usize) -> Option<Status> {
        let State::Done(Ok(status)) = self[index].state else { return None };
        forget(self.vacate(index));
        Some(status)
    }
}

impl Index<usize> for Ops {
    type Output = Op;

    #[inline(always)]
    fn index(&self, index: usize) -> &Op {
        &self.places[index]
    }
}

impl IndexMut<usize> for Ops {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut Op {
        &mut self.places[index]
    }
}
