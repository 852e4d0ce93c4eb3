//! What is checked: messages, the calls that they are in, and the launches that those become.

use nearwire_layout::Cursor;

use crate::area::Area;
use crate::mutants::Mutant;
use crate::planning::{Plan, Transfer};
use crate::protocol::plan::{Header, Route, flag};
use crate::protocol::words::{SLOTS, board, line, mark, own};

/// The bytes of a slot.
pub const SLOT: u64 = 16 << 10;
const STRIPES: u64 = 2;

/// Addresses. Each rank's area, and each message's buffer, has a `SPAN` to itself.
pub const SPAN: u64 = 1 << 24;
pub const BOARD: u64 = 1 << 32;
pub const AREAS: u64 = 2 << 32;
pub const SOURCES: u64 = 3 << 32;
pub const TARGETS: u64 = 4 << 32;
pub const FAILED: u64 = BOARD + board::FAILED;

pub fn on_board(rank: usize, word: u64) -> u64 {
    BOARD + board::entry(rank as u64) + word
}

/// Each pair has the sender's value and then the receiver's.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub ranks: [usize; 2],
    pub lens: [u64; 2],
    /// Which of its rank's calls has that end, if any does.
    pub calls: [Option<usize>; 2],
}

/// A message in the first call of both.
pub fn message(sender: usize, receiver: usize, len: u64) -> Message {
    Message { ranks: [sender, receiver], lens: [len; 2], calls: [Some(0); 2] }
}

/// What can happen to one rank, at any step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Event {
    Death,
    Abort,
    /// It dies after it has failed the channel, and before it has rung.
    DeathInAbort,
    Close,
}

/// What runs with nothing in between.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Grain {
    /// One access, whose store is delayed for as long as the fences allow.
    #[default]
    Buffered,
    Access,
    Turn,
    /// One rank, until its stream waits.
    Slice,
}

#[derive(Clone, Debug, Default)]
pub struct Case {
    pub messages: Vec<Message>,
    pub has_bells: bool,
    pub is_captured: bool,
    /// The most blocks of a launch, less one.
    pub more_blocks: u64,
    /// The pieces that every ring has carried before.
    pub count: u64,
    /// Whether the first call of rank 0 has ended before the search begins.
    pub has_head_start: bool,
    pub events: &'static [Event],
    pub grain: Grain,
    pub mutant: Option<Mutant>,
}

#[derive(Debug)]
pub struct Launch {
    pub call: usize,
    pub ticket: u64,
    pub flags: u64,
    pub blocks: u32,
    pub parameter: Vec<u64>,
}

impl Case {
    pub fn size(&self) -> usize {
        self.messages.iter().flat_map(|it| it.ranks).max().unwrap() + 1
    }

    /// See [`Transfer::route`].
    pub fn routes(&self, rank: usize) -> Vec<Route> {
        let area = |budget| Area::new((0..self.size()).collect(), budget, STRIPES).unwrap();
        let slots = self.size() as u64 * STRIPES * SLOTS * SLOT;
        let area = area(area(u64::MAX).plan_start() + 8 * crate::area::PLAN_WORDS as u64 + slots);
        let end = |rank| (rank, &area, AREAS + rank as u64 * SPAN);
        (0..2 * self.size()).map(|at| Area::route(at % 2 == 1, end(rank), end(at / 2))).collect()
    }

    /// The words that do not start as zero.
    pub fn words(&self) -> Vec<(u64, u64)> {
        let mut words: Vec<_> = (0..self.size()).map(|it| (on_board(it, board::BELL), 1)).collect();
        for &Message { ranks: [sender, receiver], .. } in &self.messages {
            let ends = [self.routes(sender)[2 * receiver + 1], self.routes(receiver)[2 * sender]];
            for (route, stripe) in ends.iter().flat_map(|it| (0..STRIPES).map(move |at| (it, at))) {
                words.push((route.own + stripe * own::BYTES + own::COUNT, self.count));
                let marks = route.near + stripe * line::BYTES + line::MARKS;
                let lap = self.count.saturating_sub(SLOTS)..self.count;
                words.extend(lap.map(|count| (marks + 8 * (count % SLOTS), mark(count, 1))));
            }
        }
        words
    }

    /// A rank's launches, as `Queue::launch` makes them.
    pub fn stream(&self, rank: usize) -> Vec<Launch> {
        let (mut launches, mut plan, routes) = (Vec::new(), Plan::default(), self.routes(rank));
        for call in 0.. {
            let mut transfers = Vec::new();
            for (index, it) in (0..).zip(&self.messages) {
                for end in
                    (0..2).filter(|end| (it.ranks[*end], it.calls[*end]) == (rank, Some(call)))
                {
                    transfers.push(Transfer {
                        route: 2 * it.ranks[1 - end] + 1 - end,
                        end: ([SOURCES, TARGETS][end] + index * SPAN, Cursor::CONTIGUOUS),
                        len: it.lens[end],
                        label: it.lens[end],
                    });
                }
            }
            if transfers.is_empty() {
                break;
            }
            plan.make(&mut transfers, &routes).unwrap();
            let is_alone = transfers.iter().all(|it| it.route / 2 == rank);
            let waits = if self.has_bells && !is_alone { plan.waits } else { 0 };
            for turn in 0..=waits {
                let flags = (u64::from(self.has_bells) * flag::BELLS)
                    | (u64::from(plan.bursts && !self.has_bells) * flag::BURSTS)
                    | (u64::from(turn == 0) * flag::FIRST)
                    | (u64::from(turn == waits) * flag::LAST);
                let ticket = if self.is_captured { 0 } else { call as u64 + 1 };
                let header = Header {
                    state: AREAS + rank as u64 * SPAN,
                    board: BOARD,
                    ticket,
                    flags,
                    rank: rank as u64,
                    count: plan.routes,
                    words: plan.words.len() as u64,
                    ..Header::default()
                };
                let parameter = [&header.packed()[..], &plan.words].concat();
                let blocks = plan.jobs.min(self.more_blocks + 1) as u32;
                launches.push(Launch { call, ticket, flags, blocks, parameter });
            }
        }
        launches
    }
}
