//! The state of all ranks, and the steps that lead on from it.
//!
//! The hosts' steps restate `Board::fail`, `Board::close`, `State::close` and the watcher.

use rustc_hash::FxHashMap;

use crate::case::{AREAS, Case, Event, FAILED, Grain, SPAN, on_board};
use crate::memory::{Buffer, Delayed, Memory};
use crate::mutants::Mutant;
use crate::properties::{self, Verdict};
use crate::protocol::Fence;
use crate::protocol::plan::flag;
use crate::protocol::words::{board, state};
use crate::replay::{Op, Point, Replays};

#[derive(Clone, Debug, Default, Hash)]
struct Rank {
    /// The launch that runs or is waited for, and the end of those that are queued.
    launch: usize,
    end: usize,
    /// Empty while the stream waits.
    blocks: Vec<(Point, Buffer)>,
    /// The stores that its host is about to make, the next one last.
    host: Vec<(u64, u64)>,
    is_dead: bool,
}

#[derive(Clone, Debug, Hash)]
pub struct World {
    memory: Memory,
    ranks: Vec<Rank>,
    has_had_event: bool,
    /// Whether a rank has closed before the end of its last call.
    has_closed_early: bool,
}

impl World {
    pub fn is_over(&self) -> bool {
        self.ranks.iter().all(|it| it.launch == it.end)
    }
}

/// What a rank does.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    Block(usize),
    /// A block's delayed store lands.
    Land(usize, usize),
    Slice,
    Host,
    Watcher,
    Event(Event),
}

pub struct Model<'a> {
    case: &'a Case,
    replays: Replays<'a>,
    /// For each word, a bit for everyone who has touched it, and whether any has written it.
    users: FxHashMap<u64, (u32, bool)>,
    /// The words that have turned out to be shared. Only accesses to them are interleaved, so a
    /// search is whole only if it has found no more of them.
    pub shared: usize,
    /// A walk cannot start again, so it takes every word for shared.
    pub shares_all: bool,
}

impl<'a> Model<'a> {
    pub fn new(case: &'a Case) -> Self {
        let mut users = FxHashMap::from_iter([(FAILED, (u32::MAX, false))]);
        for rank in 0..case.size() {
            // The stream, the host or a call on another stream reads these.
            let state = (0..state::BYTES).step_by(8).map(|word| AREAS + rank as u64 * SPAN + word);
            let entry = [board::BELL, board::DONE, board::FAULT].map(|word| on_board(rank, word));
            users.extend(state.chain(entry).map(|address| (address, (u32::MAX, true))));
        }
        Self { case, replays: Replays::new(case), users, shared: 0, shares_all: false }
    }

    pub fn start(&mut self) -> Verdict<World> {
        let mut memory = Memory::default();
        self.case.words().into_iter().for_each(|(address, value)| memory.set(address, value));
        let ranks = self.replays.streams.iter().map(|it| Rank { end: it.len(), ..Rank::default() });
        let mut world =
            World { memory, ranks: ranks.collect(), has_had_event: false, has_closed_early: false };
        self.run_streams(&mut world)?;
        while self.case.has_head_start && self.replays.streams[0][world.ranks[0].launch].call == 0 {
            let step = self.steps(&world)[0];
            self.take(&mut world, step)?;
        }
        Ok(world)
    }

    pub fn interleaves_accesses(&self) -> bool {
        matches!(self.case.grain, Grain::Buffered | Grain::Access)
    }

    pub fn steps(&self, world: &World) -> Vec<(usize, Step)> {
        let mut steps = Vec::new();
        for (index, rank) in world.ranks.iter().enumerate().filter(|it| !it.1.is_dead) {
            let mut offer = |step, is_open: bool| steps.extend(is_open.then_some((index, step)));
            if self.case.grain == Grain::Slice {
                offer(Step::Slice, !rank.blocks.is_empty());
                continue;
            }
            for (block, (point, buffer)) in rank.blocks.iter().enumerate() {
                offer(Step::Block(block), can_do(self.replays.op(*point), buffer));
                for (at, delayed) in buffer.0.iter().enumerate() {
                    let can_land = delayed.target().is_some_and(|to| buffer.lets_pass(at, to));
                    offer(Step::Land(block, at), can_land);
                }
            }
            offer(Step::Host, !rank.host.is_empty());
            offer(Step::Watcher, rank.host.is_empty() && self.has_watcher_work(world, index));
            for event in self.case.events {
                offer(Step::Event(*event), !world.has_had_event);
            }
        }
        steps
    }

    pub fn describe(&self, world: &World, (rank, step): (usize, Step)) -> String {
        let Rank { launch, blocks, .. } = &world.ranks[rank];
        let what = match step {
            Step::Block(block) => format!("{:x?}", self.replays.op(blocks[block].0)),
            Step::Land(block, at) => format!("{:x?}", blocks[block].1.0[at]),
            _ => String::new(),
        };
        format!("rank {rank}, launch {launch}: {step:?} {what}\n")
    }

    pub fn take(&mut self, world: &mut World, (rank, step): (usize, Step)) -> Verdict {
        match step {
            Step::Block(block) => self.run_block(world, rank, block)?,
            Step::Land(block, at) => {
                let delayed = world.ranks[rank].blocks[block].1.take(at);
                self.land(world, rank, delayed)?;
            }
            Step::Slice => self.run_slice(world, rank)?,
            Step::Host => self.run_host(world, rank),
            Step::Watcher if world.memory.get(FAILED) != 0 => {
                world.memory.set(on_board(rank, board::BELL), 1);
            }
            Step::Watcher => self.tell_all(world, rank, &[failure(rank)]),
            Step::Event(event) => self.strike(world, rank, event),
        }
        self.run_streams(world)
    }

    /// Ends and starts launches. Only its own blocks clear a bell, so no order is lost by haste.
    fn run_streams(&mut self, world: &mut World) -> Verdict {
        for (index, rank) in world.ranks.iter_mut().enumerate() {
            let has_ended =
                |it: &(_, Buffer)| self.replays.op(it.0) == Op::End && it.1.0.is_empty();
            let stream = &self.replays.streams[index];
            if !rank.blocks.is_empty() && rank.blocks.iter().all(has_ended) {
                if stream[rank.launch].flags & flag::LAST != 0 {
                    properties::call_has_ended(
                        self.case,
                        &world.memory,
                        index,
                        &stream[rank.launch],
                    )?;
                }
                rank.blocks.clear();
                rank.launch += 1;
            }
            if rank.blocks.is_empty()
                && rank.launch < rank.end
                && (stream[rank.launch].flags & flag::FIRST != 0
                    || world.memory.get(on_board(index, board::BELL)) != 0)
            {
                let blocks = 0..stream[rank.launch].blocks;
                let mut start = |at| self.replays.turn((index, rank.launch, at), <_>::default());
                rank.blocks = blocks.map(|at| (start(at), Buffer::default())).collect();
            }
        }
        Ok(())
    }

    fn run_slice(&mut self, world: &mut World, rank: usize) -> Verdict {
        for _ in 0..1000 {
            if world.ranks[rank].blocks.is_empty() {
                return Ok(());
            }
            for block in 0..world.ranks[rank].blocks.len() {
                self.run_block(world, rank, block)?;
            }
            self.run_streams(world)?;
        }
        Err(format!("rank {rank} spins while it holds the GPU"))
    }

    /// Does a grain of its work, and whatever follows in its turn that nobody else can notice.
    fn run_block(&mut self, world: &mut World, rank: usize, block: usize) -> Verdict {
        let (user, grain) = (2 << (4 * rank + block), self.case.grain);
        let mut has_shown = false;
        loop {
            let (point, buffer) = &mut world.ranks[rank].blocks[block];
            let op = self.replays.op(*point);
            let is_shared = match op {
                Op::Load(at) => self.touch(at, user, false),
                Op::Store(at, _) | Op::Swap(at, _) | Op::Add(at, _) => self.touch(at, user, true),
                Op::Copy(..) => true,
                _ => false,
            };
            let is_delayed =
                is_shared && grain == Grain::Buffered && matches!(op, Op::Store(..) | Op::Copy(..));
            // `Fence::Loads` reads slots, which others write.
            let shows =
                is_shared && !is_delayed || op == Op::Fence(Fence::Loads) && !buffer.0.is_empty();
            if !can_do(op, buffer) || self.interleaves_accesses() && shows && has_shown {
                return Ok(());
            }
            has_shown |= shows;
            let old = |at| buffer.latest(at).unwrap_or_else(|| world.memory.get(at));
            let (answer, write) = match op {
                Op::Load(at) => (old(at), None),
                Op::Store(at, value) => (0, Some(Delayed::Store(at, value))),
                Op::Swap(at, value) => (old(at), Some(Delayed::Store(at, value))),
                Op::Add(at, more) => {
                    (old(at), Some(Delayed::Store(at, old(at).wrapping_add(more))))
                }
                Op::Copy([to, from], len) => (0, Some(Delayed::Copy(to, from, len))),
                _ => (0, None),
            };
            *point = self.replays.after(*point, answer);
            match (op, write) {
                (Op::Again(_), _) => return Ok(()),
                (Op::Fence(Fence::Loads), _) => buffer.read_sources(&world.memory),
                (Op::Fence(Fence::Gpu), _) => buffer.push(Delayed::Fence),
                (_, Some(write)) if is_delayed => buffer.push(write),
                (_, Some(write)) => self.land(world, rank, write)?,
                _ => {}
            }
        }
    }

    /// Whether a word is shared.
    fn touch(&mut self, address: u64, user: u32, writes: bool) -> bool {
        let is_shared = |(users, is_written): (u32, bool)| is_written && !users.is_power_of_two();
        let entry = self.users.entry(address).or_insert((user, writes));
        let before = std::mem::replace(entry, (entry.0 | user, entry.1 | writes));
        self.shared += usize::from(is_shared(*entry) != is_shared(before));
        self.shares_all || is_shared(*entry)
    }

    fn land(&self, world: &mut World, rank: usize, write: Delayed) -> Verdict {
        let (to, value) = match write {
            Delayed::Store(to, value) => (to, value),
            Delayed::Copy(to, from, len) => (to, world.memory.read(from, len)),
            Delayed::Fence => unreachable!(),
        };
        let launch = &self.replays.streams[rank][world.ranks[rank].launch];
        properties::may_store(self.case, &world.memory, rank, launch, [to, value])?;
        world.memory.set(to, value);
        match to {
            FAILED => properties::is_true_cause(self.case, &world.memory, world.has_closed_early),
            _ => Ok(()),
        }
    }

    fn has_watcher_work(&self, world: &World, rank: usize) -> bool {
        let is_set = |word| world.memory.get(on_board(rank, word)) != 0;
        !is_set(board::CLOSED)
            && match world.memory.get(FAILED) {
                0 => world.ranks.iter().any(|it| it.is_dead),
                _ => !is_set(board::BELL) && self.case.mutant != Some(Mutant::WatcherRing),
            }
    }

    /// Has a host make each store and then ring every bell. The first is made now.
    fn tell_all(&mut self, world: &mut World, rank: usize, stores: &[(u64, u64)]) {
        let rings = self.case.has_bells && self.case.mutant != Some(Mutant::HostRing);
        let bells =
            (0..self.case.size()).filter(|_| rings).map(|it| (on_board(it, board::BELL), 1));
        let all = stores.iter().flat_map(|store| [*store].into_iter().chain(bells.clone()));
        world.ranks[rank].host.splice(..0, all.rev());
        self.run_host(world, rank);
    }

    /// At the coarser grains it makes all its stores at once.
    fn run_host(&mut self, world: &mut World, rank: usize) {
        while let Some((address, value)) = world.ranks[rank].host.pop() {
            self.touch(address, 1, true);
            if world.memory.get(address) == 0 {
                world.memory.set(address, value);
            }
            if self.interleaves_accesses() {
                break;
            }
        }
    }

    fn strike(&mut self, world: &mut World, index: usize, event: Event) {
        world.has_had_event = true;
        match event {
            Event::Death => {}
            Event::Abort => self.tell_all(world, index, &[failure(index)]),
            Event::DeathInAbort => {
                world.ranks[index].host = vec![failure(index)];
                self.run_host(world, index);
            }
            Event::Close => self.close(world, index),
        }
        if matches!(event, Event::Death | Event::DeathInAbort) {
            world.ranks[index] = Rank { is_dead: true, ..Rank::default() };
        }
    }

    /// A plain call that has not begun is never made. Replays stay queued.
    fn close(&mut self, world: &mut World, index: usize) {
        let (rank, stream) = (&mut world.ranks[index], &self.replays.streams[index]);
        let done = world.memory.get(on_board(index, board::DONE));
        let mut has_work = false;
        if let Some(launch) = stream.get(rank.launch) {
            world.has_closed_early = self.case.is_captured || done < stream[rank.end - 1].ticket;
            let is_first = launch.flags & flag::FIRST != 0;
            has_work = done < launch.ticket;
            let mut start = |at| self.replays.turn((index, rank.launch, at), <_>::default());
            if has_work && is_first && (0..).zip(&rank.blocks).all(|(at, it)| it.0 == start(at)) {
                (rank.end, has_work) = (rank.launch, false);
                rank.blocks.clear();
            }
        }
        let stores = [failure(index), (on_board(index, board::CLOSED), 1)];
        self.tell_all(world, index, &stores[usize::from(!has_work)..]);
    }
}

fn failure(rank: usize) -> (u64, u64) {
    (FAILED, board::blame(rank as u64, false))
}

fn can_do(op: Op, buffer: &Buffer) -> bool {
    match op {
        Op::End => false,
        Op::Fence(Fence::System) => buffer.0.is_empty(),
        Op::Swap(at, _) | Op::Add(at, _) => buffer.lets_pass(buffer.0.len(), at),
        _ => true,
    }
}
