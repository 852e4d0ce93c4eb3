//! Faults that are put between the shipped code and memory. They go by what an access touches, and
//! know nothing of the code's lines.

use crate::case::{AREAS, Case, FAILED, SPAN, on_board};
use crate::protocol::Fence;
use crate::protocol::plan::Route;
use crate::protocol::words::{SLOTS, board, line, state};
use crate::replay::Op;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    /// That a slot has been filled.
    Filled,
    /// That it has been emptied.
    Emptied,
    Wanted,
    Arrivals,
    Bell,
    Done,
    Closed,
    Failed,
}

/// What is left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mutant {
    FenceBefore(Word),
    FenceAfter(Word),
    /// The fence before it is only for the GPU.
    SystemBefore(Word),
    SystemAfter(Word),
    Store(Word),
    /// It reads as zero.
    Load(Word),
    /// The same, once the bell has been cleared.
    Reread(Word),
    /// Ringing a peer's bell.
    KernelRing,
    /// A sender takes its own marks for the receiver's.
    LapCheck,
    /// Marks are read before `CLOSED`.
    ClosedFirst,
    WatcherRing,
    HostRing,
}

/// A mutant in one turn.
pub struct Mutation {
    mutant: Mutant,
    rank: usize,
    routes: Vec<Route>,
    /// It is held back until the next access is known.
    fence: Option<Fence>,
    last: Option<Word>,
    has_cleared_bell: bool,
    early: Vec<(u64, u64)>,
}

impl Mutation {
    pub fn new(mutant: Mutant, case: &Case, rank: usize) -> Self {
        let routes = case.routes(rank);
        Self {
            mutant,
            rank,
            routes,
            fence: None,
            last: None,
            has_cleared_bell: false,
            early: vec![],
        }
    }

    /// Of a ring, only the first stripe is known.
    fn word(&self, address: u64) -> Option<Word> {
        let lines =
            self.routes.iter().flat_map(|it| [(it.near, it.is_send), (it.far, 1 - it.is_send)]);
        let mut lines = lines.filter(|it| (it.0..it.0 + line::BYTES).contains(&address));
        if let Some((start, is_senders)) = lines.next() {
            let mark = [Word::Filled, Word::Emptied][is_senders as usize];
            return Some(if address - start == line::WANTED { Word::Wanted } else { mark });
        }
        match (address < AREAS, address % board::ENTRY) {
            _ if address == FAILED => Some(Word::Failed),
            (true, board::BELL) => Some(Word::Bell),
            (true, board::DONE) => Some(Word::Done),
            (true, board::CLOSED) => Some(Word::Closed),
            _ => (address >= AREAS && address % SPAN == state::ARRIVALS).then_some(Word::Arrivals),
        }
    }

    pub fn ask(&mut self, op: Op, mut ask: impl FnMut(Op) -> u64) -> u64 {
        let word = match op {
            Op::Load(at) | Op::Store(at, _) | Op::Swap(at, _) | Op::Add(at, _) => self.word(at),
            _ => None,
        };
        let (held, last) = (self.fence.take(), std::mem::replace(&mut self.last, word));
        match (held, self.mutant) {
            (_, Mutant::FenceBefore(it)) if Some(it) == word => {}
            (Some(_), Mutant::SystemBefore(it)) if Some(it) == word => {
                _ = ask(Op::Fence(Fence::Gpu))
            }
            (Some(fence), _) => _ = ask(Op::Fence(fence)),
            (None, _) => {}
        }
        let own_bell = on_board(self.rank, board::BELL);
        self.has_cleared_bell |= op == Op::Store(own_bell, 0);
        match (op, self.mutant) {
            (Op::Fence(_), Mutant::FenceAfter(it)) if Some(it) == last => 0,
            (Op::Fence(_), Mutant::SystemAfter(it)) if Some(it) == last => {
                ask(Op::Fence(Fence::Gpu))
            }
            (Op::Fence(fence), Mutant::FenceBefore(_) | Mutant::SystemBefore(_)) => {
                self.fence = Some(fence);
                0
            }
            (Op::Store(..), Mutant::Store(it)) | (Op::Load(_), Mutant::Load(it))
                if Some(it) == word =>
            {
                0
            }
            (Op::Load(_), Mutant::Reread(it)) if Some(it) == word && self.has_cleared_bell => 0,
            (Op::Store(at, _), Mutant::KernelRing)
                if word == Some(Word::Bell) && at != own_bell =>
            {
                0
            }
            (Op::Load(at), Mutant::LapCheck) if word == Some(Word::Emptied) => {
                let route = self.routes.iter().find(|it| at.wrapping_sub(it.near) < line::BYTES);
                ask(Op::Load(route.map_or(at, |it| at - it.near + it.far)))
            }
            (Op::Load(at), Mutant::ClosedFirst) => {
                if word == Some(Word::Closed) && self.early.is_empty() {
                    let marks = self.routes.iter().map(|it| it.near + line::MARKS);
                    let marks =
                        marks.flat_map(|start| (0..SLOTS).map(move |slot| start + 8 * slot));
                    self.early = marks.map(|mark| (mark, ask(Op::Load(mark)))).collect();
                }
                self.early.iter().find(|it| it.0 == at).map_or_else(|| ask(op), |it| it.1)
            }
            _ => ask(op),
        }
    }
}
