//! The shipped code, one access at a time.
//!
//! A block's state is its `Launch` and the answers that it has had in this turn. To find its next
//! access, the turn is run again with those answers. That is done once for each such state.

use rustc_hash::FxHashMap;

use crate::case::{Case, Launch};
use crate::mutants::Mutation;
use crate::protocol::plan::Header;
use crate::protocol::{self, Block, Fence, NOTES};

/// As on a GPU, only a launch that spins looks at the board.
const PATIENCE: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Load(u64),
    Store(u64, u64),
    Swap(u64, u64),
    Add(u64, u64),
    Fence(Fence),
    Copy([u64; 2], u32),
    /// A turn is over, and this is what the next starts with.
    Again(protocol::Launch),
    End,
}

/// A rank, one of its launches, and one of that's blocks.
type Place = (usize, usize, u32);

/// A block's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Point(u32);

pub struct Replays<'a> {
    case: &'a Case,
    pub streams: Vec<Vec<Launch>>,
    points: Vec<(Op, Place, protocol::Launch, Vec<u64>)>,
    turns: FxHashMap<(Place, protocol::Launch), Point>,
    answers: FxHashMap<(Point, u64), Point>,
}

impl<'a> Replays<'a> {
    pub fn new(case: &'a Case) -> Self {
        let streams = (0..case.size()).map(|rank| case.stream(rank)).collect();
        Self { case, streams, points: vec![], turns: <_>::default(), answers: <_>::default() }
    }

    pub fn op(&self, point: Point) -> Op {
        self.points[point.0 as usize].0
    }

    pub fn turn(&mut self, place: Place, launch: protocol::Launch) -> Point {
        self.turns.get(&(place, launch)).copied().unwrap_or_else(|| {
            let point = self.replay(place, launch, Vec::new());
            *self.turns.entry((place, launch)).or_insert(point)
        })
    }

    pub fn after(&mut self, point: Point, answer: u64) -> Point {
        self.answers.get(&(point, answer)).copied().unwrap_or_else(|| {
            let next = match self.points[point.0 as usize] {
                (Op::Again(launch), place, ..) => self.turn(place, launch),
                (_, place, launch, ref answers) => {
                    self.replay(place, launch, [answers, &[answer][..]].concat())
                }
            };
            *self.answers.entry((point, answer)).or_insert(next)
        })
    }

    fn replay(&mut self, place: Place, start: protocol::Launch, answers: Vec<u64>) -> Point {
        let (rank, index, block) = place;
        let mut thread = Thread {
            launch: &self.streams[rank][index],
            block,
            notes: [u64::MAX; NOTES],
            answers: answers.iter(),
            next: None,
            mutation: self.case.mutant.map(|mutant| Mutation::new(mutant, self.case, rank)),
        };
        let mut launch = start;
        let has_ended = launch.turn(&mut thread, PATIENCE);
        let op = thread.next.unwrap_or(if has_ended { Op::End } else { Op::Again(launch) });
        self.points.push((op, place, start, answers));
        Point(self.points.len() as u32 - 1)
    }
}

struct Thread<'a> {
    launch: &'a Launch,
    block: u32,
    notes: [u64; NOTES],
    answers: std::slice::Iter<'a, u64>,
    next: Option<Op>,
    mutation: Option<Mutation>,
}

impl Thread<'_> {
    /// Past the answers the turn runs on zeros, to no effect. It ends, since a turn never waits.
    fn ask(&mut self, op: Op) -> u64 {
        let mut ask = |op| {
            self.answers.next().copied().unwrap_or_else(|| {
                self.next.get_or_insert(op);
                0
            })
        };
        match &mut self.mutation {
            Some(mutation) => mutation.ask(op, ask),
            None => ask(op),
        }
    }
}

impl Block for Thread<'_> {
    fn block(&self) -> (u32, u32) {
        (self.block, self.launch.blocks)
    }

    fn load_vector(&mut self, _: u64, _: u32) -> [u64; 2] {
        unreachable!("the model has no reductions")
    }

    fn store_vector(&mut self, _: u64, _: u32, _: [u64; 2]) {
        unreachable!("the model has no reductions")
    }

    fn header(&self, at: u32) -> u64 {
        self.launch.parameter[at as usize]
    }

    fn word(&self, at: u32) -> u64 {
        self.header(Header::WORDS + at)
    }

    fn note(&mut self, at: usize, value: u64) {
        self.notes[at] = value;
    }

    fn noted(&self, at: usize) -> u64 {
        self.notes[at]
    }

    fn load(&mut self, address: u64) -> u64 {
        self.ask(Op::Load(address))
    }

    fn store(&mut self, address: u64, value: u64) {
        self.ask(Op::Store(address, value));
    }

    fn swap(&mut self, address: u64, value: u64) -> u64 {
        self.ask(Op::Swap(address, value))
    }

    fn add(&mut self, address: u64, value: u64) -> u64 {
        self.ask(Op::Add(address, value))
    }

    fn fence(&mut self, fence: Fence) {
        self.ask(Op::Fence(fence));
    }

    fn copy_units(&mut self, _: u32, _: u32, _: impl Fn(&Self, u32) -> [u64; 2]) {
        unreachable!("the model's buffers are contiguous");
    }

    fn copy(&mut self, ends: [u64; 2], len: u32) {
        if len > 0 {
            self.ask(Op::Copy(ends, len));
        }
    }
}
