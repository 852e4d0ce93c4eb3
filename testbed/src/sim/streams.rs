//! Simulated streams and events, and the device that works through them.

use std::collections::{BTreeMap, VecDeque};
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use nearwire_ipc::driver::Span;
use nearwire_ipc::{Side, Stream};

use super::memory::Owner;
use super::programs::Launch;
use super::state::State;
use super::{PeerAccess, SimDriver};
use crate::lock;

const ILLEGAL_ADDRESS: u32 = 700;

#[derive(Clone, Debug)]
pub(super) enum Task {
    Copy {
        to: Side,
        from: Side,
        len: u64,
    },
    Write {
        to: u64,
        bytes: Vec<u8>,
    },
    Word {
        address: u64,
        value: u32,
    },
    /// With no byte to watch, it only takes its time.
    Spin {
        address: u64,
        byte: Option<u8>,
        until: Option<Instant>,
    },
    Add {
        to: u64,
        len: u64,
        byte: u8,
    },
    Launch(Launch),
    AwaitWord {
        address: u64,
        value: u32,
    },
    AwaitMarks(Vec<Mark>),
    /// Ends a replay, which keeps its graph's tokens alive.
    Keep {
        _tokens: Vec<Arc<()>>,
    },
}

impl Task {
    fn may_wait(&self) -> bool {
        use Task::*;
        matches!(self, Spin { .. } | Launch(_) | AwaitWord { .. } | AwaitMarks(_))
    }
}

#[derive(Debug)]
pub(super) struct Line {
    pub ordinal: u32,
    pub owner: Owner,
    /// Whether it takes turns with its GPU's default stream.
    blocking: bool,
    /// Each task, with the polls that it still takes.
    tasks: VecDeque<(Task, u32)>,
    finished: u64,
}

/// A stream, and how many of its tasks must have finished.
pub(super) type Mark = (u64, u64);

#[derive(Debug)]
pub(super) struct Streams {
    /// A GPU's default stream has its ordinal for a key.
    pub all: BTreeMap<u64, Line>,
    /// Each event's GPU, and what it was last recorded behind.
    pub events: BTreeMap<u64, (u32, Vec<Mark>)>,
    pub spin_saw_change: bool,
    /// The threads in a call that waits for running kernels. No copy of the library's moves meanwhile.
    pub stalls: usize,
}

impl Streams {
    pub fn new(gpus: u32) -> Streams {
        let mut streams = Streams {
            all: BTreeMap::new(),
            events: BTreeMap::new(),
            spin_saw_change: false,
            stalls: 0,
        };
        (0..gpus).for_each(|ordinal| streams.add(ordinal.into(), ordinal, Owner::App, false));
        streams
    }

    pub fn add(&mut self, key: u64, ordinal: u32, owner: Owner, blocking: bool) {
        self.all
            .insert(key, Line { ordinal, owner, blocking, tasks: VecDeque::new(), finished: 0 });
    }

    /// The key of a live stream, given the thread's GPU.
    pub fn key(&self, stream: Stream, current: Option<u32>) -> Option<u64> {
        let key = if stream.is_default() { current?.into() } else { stream.handle() };
        self.all.contains_key(&key).then_some(key)
    }

    pub fn push(&mut self, key: u64, task: Task, polls: u32) {
        if let Some(line) = self.all.get_mut(&key) {
            line.tasks.push_back((task, polls));
        }
    }

    pub fn mark(&self, key: u64) -> Mark {
        (key, self.all.get(&key).map_or(0, |line| line.finished + line.tasks.len() as u64))
    }

    /// The stream itself and, if it is a default stream, the blocking streams of its GPU.
    pub fn ordered_with(&self, key: u64) -> impl Iterator<Item = u64> {
        let blocking =
            self.all.iter().filter(move |(_, it)| it.blocking && key == it.ordinal.into());
        blocking.map(|(other, _)| *other).chain([key])
    }

    /// What a query of a stream asks about.
    pub fn marks(&self, key: u64) -> Vec<Mark> {
        self.ordered_with(key).map(|key| self.mark(key)).collect()
    }

    /// What an event that is recorded on a stream comes after. A query does not see as much.
    pub fn marks_for_event(&self, key: u64) -> Vec<Mark> {
        let mut marks = self.marks(key);
        let line = self.all.get(&key).filter(|line| line.blocking);
        marks.extend(line.map(|line| self.mark(line.ordinal.into())));
        marks
    }

    pub fn has_passed(&self, (key, count): Mark) -> bool {
        self.all.get(&key).is_none_or(|line| line.finished >= count)
    }

    /// Drops all work. What was waiting for it never sees it finish.
    pub fn stop(&mut self) {
        self.all.values_mut().for_each(|line| line.tasks.clear());
    }

    pub fn reset(&mut self, ordinal: u32) {
        self.all.retain(|_, line| line.ordinal != ordinal);
        self.events.retain(|_, (on, _)| *on != ordinal);
        self.add(ordinal.into(), ordinal, Owner::App, false);
    }

    /// Where each kernel that spins, on one stream or on any of the application's, ends.
    fn spins(&self, key: Option<u64>) -> Vec<Mark> {
        let lines = self
            .all
            .iter()
            .filter(|(at, it)| key.map_or(it.owner == Owner::App, |key| key == **at));
        let last_spin = |(key, line): (&u64, &Line)| {
            let at = line.tasks.iter().rposition(|(task, _)| task.may_wait())?;
            Some((*key, line.finished + at as u64 + 1))
        };
        lines.filter_map(last_spin).collect()
    }

    /// Whether any of these is still to come.
    fn awaits(&self, marks: &[Mark]) -> bool {
        let is_queued = |mark: &Mark| self.all.get(&mark.0).is_some_and(|it| !it.tasks.is_empty());
        marks.iter().any(|mark| is_queued(mark) && !self.has_passed(*mark))
    }
}

impl State {
    /// Queues work that a capture may record instead.
    pub fn push(&mut self, key: u64, task: Task, polls: u32) {
        let graph = self.captures.members.get(&key).and_then(|it| self.captures.graphs.get_mut(it));
        match graph {
            Some(graph) => graph.tasks.push((task, polls)),
            None => self.streams.push(key, task, polls),
        }
    }

    /// Lets one poll's worth of time pass on every stream.
    pub fn tick(&mut self) {
        let may_run = |line: &Line| line.owner == Owner::App || self.streams.stalls == 0;
        let busy = self.streams.all.iter().filter(|(_, it)| !it.tasks.is_empty() && may_run(it));
        for key in busy.map(|(key, _)| *key).collect::<Vec<_>>() {
            self.advance(key, false);
        }
    }

    /// Runs a stream's tasks that are due, or with `hurry` all up to a kernel that still spins.
    pub fn advance(&mut self, key: u64, hurry: bool) {
        while let Some(line) = self.streams.all.get_mut(&key)
            && let Some((mut task, polls)) = line.tasks.pop_front()
        {
            let gpu = self.config.visible[line.ordinal as usize];
            let due = hurry || polls == 0;
            let finished = match &mut task {
                &mut Task::Copy { to, from, len } if due => {
                    self.transfer(to, from, len, Some(gpu)).map(|ended| ended || hurry)
                }
                &mut Task::Copy { to, from, len } if polls == 1 => {
                    self.transfer(to, from, len / 2, Some(gpu)).map(|_| false)
                }
                Task::Write { to, bytes } if due => self.write(*to, bytes).map(|()| true),
                &mut Task::Word { address, value } => {
                    // SAFETY: whoever queued it keeps the word until now. Release: pairs with the
                    // Acquire of the copier, which may be on another thread.
                    unsafe { AtomicU32::from_ptr(address as *mut u32) }.store(value, Release);
                    Some(true)
                }
                &mut Task::Spin { address, byte, until } => {
                    let mut seen = [0];
                    byte.map_or(Some(()), |_| self.read(address, &mut seen)).map(|()| {
                        let changed = byte.is_some_and(|byte| seen != [byte]);
                        self.streams.spin_saw_change = changed;
                        changed || until.is_some_and(|until| Instant::now() >= until)
                    })
                }
                &mut Task::Add { to, len, byte } => {
                    let mut bytes = vec![0; len as usize];
                    self.read(to, &mut bytes).and_then(|()| {
                        bytes.iter_mut().for_each(|it| *it = it.wrapping_add(byte));
                        self.write(to, &bytes).map(|()| true)
                    })
                }
                Task::Launch(launch) => launch.run(self, gpu),
                &mut Task::AwaitWord { address, value } => self.has_reached(address, value),
                Task::AwaitMarks(marks) => {
                    Some(marks.iter().all(|it| self.streams.has_passed(*it)))
                }
                Task::Keep { .. } => Some(true),
                _ => Some(false),
            };
            match (finished, self.streams.all.get_mut(&key)) {
                (Some(true), Some(line)) => line.finished += 1,
                (Some(false), Some(line)) => {
                    return line.tasks.push_front((task, polls.saturating_sub(1)));
                }
                _ => return self.ruin(ILLEGAL_ADDRESS),
            }
        }
    }

    /// Where one end of a copy really is, or `None` if it is not what its side says.
    pub fn locate(&self, side: Side, len: u64) -> Option<Vec<(Span, Option<u8>)>> {
        match side {
            Side::Device(address) | Side::Managed(address) => self.memory.resolve(address, len),
            Side::Mixed(_) => None,
            Side::Host(start) | Side::Pinned(start) => {
                let span = Span { start, len };
                (!self.memory.arena().overlaps(span)).then(|| vec![(span, None)])
            }
        }
    }

    /// Moves bytes as a GPU would, and says whether that ends. `None` is a fault.
    pub fn transfer(&self, to: Side, from: Side, len: u64, by: Option<u8>) -> Option<bool> {
        let (mut to, mut from) = (self.locate(to, len)?, self.locate(from, len)?);
        let is_remote = |(_, on): &(Span, Option<u8>)| on.zip(by).is_some_and(|(on, by)| on != by);
        match self.config.peer_access {
            PeerAccess::Broken if to.iter().chain(&from).any(is_remote) => return Some(true),
            PeerAccess::Hangs if to.iter().chain(&from).any(is_remote) => return Some(false),
            _ => {}
        }
        // From the back, so that each step only shortens the last parts.
        while let (Some((into, _)), Some((out_of, _))) = (to.last_mut(), from.last_mut()) {
            let step = into.len.min(out_of.len);
            (into.len, out_of.len) = (into.len - step, out_of.len - step);
            // SAFETY: simulated memory is mapped while the state is locked, and whoever queued the
            // copy promised its host memory. No reference points at either.
            unsafe { ptr::copy(out_of.end() as *const u8, into.end() as *mut u8, step as usize) };
            to.pop_if(|(part, _)| part.len == 0);
            from.pop_if(|(part, _)| part.len == 0);
        }
        Some(true)
    }

    pub fn write(&self, to: u64, bytes: &[u8]) -> Option<()> {
        self.transfer(Side::Device(to), Side::Host(bytes.as_ptr() as u64), bytes.len() as u64, None)
            .map(drop)
    }

    pub fn read(&self, from: u64, bytes: &mut [u8]) -> Option<()> {
        self.transfer(
            Side::Host(bytes.as_mut_ptr() as u64),
            Side::Device(from),
            bytes.len() as u64,
            None,
        )
        .map(drop)
    }
}

impl SimDriver {
    /// Waits for the kernels that spin on one stream or on any, while other threads go on.
    pub(super) fn outwait_spins<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        key: Option<u64>,
    ) -> MutexGuard<'a, State> {
        let spins = state.streams.spins(key);
        let started = Instant::now();
        while state.streams.awaits(&spins) {
            drop(state);
            std::thread::sleep((started.elapsed() / 64).min(Duration::from_micros(200)));
            state = lock(&self.state);
            state.tick();
        }
        state
    }

    /// Finishes everything on a stream.
    pub(super) fn drain<'a>(
        &'a self,
        state: MutexGuard<'a, State>,
        key: u64,
    ) -> MutexGuard<'a, State> {
        let mut state = self.outwait_spins(state, Some(key));
        state.advance(key, true);
        state
    }

    /// Locks for a call that waits for running kernels, and holds up the library's copies meanwhile.
    /// Those are not waited for, so one that still uses what such a call takes away faults.
    pub(super) fn after_kernels(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        state.streams.stalls += 1;
        let mut state = self.outwait_spins(state, None);
        state.streams.stalls -= 1;
        state
    }
}

pub(super) fn stream_of(key: u64) -> Stream {
    // SAFETY: the simulator only looks a handle up.
    unsafe { Stream::from_raw(key as _) }
}
