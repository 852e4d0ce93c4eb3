//! The two rungs with slots: a call becomes launches on the caller's stream.
#![allow(unsafe_code, reason = "queues launches on the caller's buffers")]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use nearwire::Result;
use nearwire::extension::{driver_error, within};
use nearwire_ipc::{Entered, Spinner, Stream};

use super::area::Area;
use super::collective::Cells;
use super::planning::{Plan, Reduction, Transfer};
use super::rings::{Rings, programs};
use super::{Enqueued, Progress};
use crate::board;
use crate::protocol::PARAMETERS;
use crate::protocol::plan::{Header, Route, flag};
use crate::protocol::words::{SLOTS, board as on_board, line, may_move, own};

/// Past these, the last launch spins for the rest.
const MOST_LAUNCHES: u64 = 1024;

/// The words of a plan that fit the parameter of a kernel that can do what these flags say.
fn room(flags: u64) -> usize {
    PARAMETERS[usize::from(flags & flag::FOLDS == 0)] - Header::WORDS as usize
}

/// Those of one call.
#[derive(Clone, Copy)]
struct Launches {
    flags: u64,
    blocks: u64,
    waits: u64,
}

#[derive(Debug)]
pub struct Queue {
    pub rings: Rings,
    area: Area,
    /// See [`Transfer::route`].
    routes: Vec<Route>,
    /// Those that every launch has.
    flags: u64,
    most_blocks: u64,
    /// The stream of the last plain call, if the driver can name it.
    last_stream: Option<u64>,
    /// The capture of the last captured call.
    last_capture: Option<u64>,
    plan: Plan,
    parameter: Vec<u64>,
    /// `None` unless all ranks have rings with each other, and room.
    pub cells: Option<Cells>,
    /// A group's own channel spins only during its calls.
    _spinner: Option<Spinner>,
}

impl Queue {
    /// `areas` are those of all ranks, of which `rings` has the peers'.
    pub fn new(rings: Rings, areas: &[Area], flags: u64, most_blocks: u64, is_users: bool) -> Self {
        let rank = rings.board.rank;
        let route = |index: usize| {
            let (peer, near) = (index / 2, (rank, &areas[rank], rings.own_area()));
            let route =
                |it: &(_, u64)| Area::route(index % 2 == 1, near, (peer, &areas[peer], it.1));
            rings.areas[peer].as_ref().map(route).unwrap_or_default()
        };
        let room = areas.iter().map(|area| area.cell_room).min().unwrap_or(0);
        let start = rings.own_area() + areas[rank].bytes() - areas[rank].cell_room;
        Self {
            cells: Some(Cells::new(start, room, areas.len())).filter(|cells| cells.bytes > 0),
            routes: (0..2 * areas.len()).map(route).collect(),
            area: areas[rank].clone(),
            flags,
            most_blocks,
            last_stream: None,
            last_capture: None,
            plan: Plan::default(),
            parameter: Vec::new(),
            _spinner: is_users.then(|| rings.gpus.spinner()),
            rings,
        }
    }

    /// Queues a call. With `on_host`, the CPU can reach one of its buffers.
    pub fn enqueue(
        &mut self,
        driver: &Entered<'_>,
        transfers: &mut [Transfer],
        reduction: Option<Reduction>,
        on_host: bool,
        stream: Stream,
    ) -> Result<Enqueued> {
        self.plan.make(transfers, &self.routes)?;
        let mut blocks = self.plan.jobs.min(self.most_blocks);
        if let Some(it) = &reduction {
            let needed = self.plan.add(it, (transfers, &self.routes), self.most_blocks)?;
            let Some(needed) = needed.filter(|_| self.plan.words.len() <= room(flag::FOLDS)) else {
                self.enqueue(driver, transfers, None, on_host, stream)?;
                return self.enqueue(driver, &mut [], reduction, on_host, stream);
            };
            blocks = needed;
        }
        let is_alone = transfers.iter().all(|it| it.route / 2 == self.rings.board.rank);
        let common = if is_alone { self.flags & !flag::BELLS } else { self.flags };
        let waits = if common & flag::BELLS == 0 { 0 } else { self.plan.waits };
        let folds = u64::from(reduction.is_some()) * flag::FOLDS;
        let bursts =
            self.plan.bursts && common & flag::BELLS == 0 && self.plan.words.len() <= room(folds);
        let flags = common
            | folds
            | (u64::from(on_host) * flag::SYSTEM)
            | (u64::from(bursts) * flag::BURSTS);
        let launches = Launches { flags, blocks, waits: waits.min(MOST_LAUNCHES - 1) };
        self.launch_in_order(driver, launches, stream)
            .map_err(|why| within(driver_error(why), format_args!("queueing on {stream}")))
    }

    fn launch_in_order(
        &mut self,
        driver: &Entered<'_>,
        launches: Launches,
        stream: Stream,
    ) -> Result<Enqueued, nearwire_ipc::Error> {
        let programs = programs(driver)?;
        let Some(capture) = programs.capture_of(stream)? else {
            let (id, before) = (programs.stream_id(stream), self.rings.issued);
            // The last stream may be gone by now, so it is never touched.
            if (id.is_none() || id != self.last_stream) && !self.rings.board.has_ended(before) {
                let done = self.rings.own_word(on_board::DONE);
                // SAFETY: the rings keep the board pinned until this call has ended.
                unsafe { programs.wait_word(stream, done, before as u32) }?;
            }
            self.launch(driver, launches, before + 1, stream)?;
            (self.last_stream, self.rings.issued) = (id, before + 1);
            self.rings.board.issued.store(before + 1, Relaxed);
            return Ok(Enqueued(Progress::Plain(Arc::clone(&self.rings.board), before + 1)));
        };
        let event = self.rings.event.expect("rings have their event");
        if self.last_capture == Some(capture.id) {
            // Within a capture this is only an edge of the graph.
            programs.wait_event(stream, event)?;
        } else {
            let token = Arc::new(());
            self.rings.graphs.retain(|it| it.strong_count() > 0);
            self.rings.graphs.push(Arc::downgrade(&token));
            programs.keep_with(capture, token)?;
        }
        self.launch(driver, launches, 0, stream)?;
        driver.record(event, stream)?;
        self.last_capture = Some(capture.id);
        Ok(Enqueued(Progress::Captured(self.rings.graphs.last().cloned().unwrap_or_default())))
    }

    fn launch(
        &mut self,
        driver: &Entered<'_>,
        Launches { flags, blocks, waits }: Launches,
        ticket: u64,
        stream: Stream,
    ) -> Result<(), nearwire_ipc::Error> {
        let Self { rings, plan, parameter, .. } = self;
        let mut launch = |header: Header, words: &[u64], blocks: u64| {
            parameter.clear();
            parameter.extend(header.packed());
            parameter.extend_from_slice(words);
            // SAFETY: the buffers have been checked, and whoever made them keeps them.
            unsafe { rings.launch(driver, blocks as u32, stream, parameter) }
        };
        let mut header = Header {
            state: rings.own_area(),
            board: rings.board_address,
            ticket,
            rank: rings.board.rank as u64,
            count: plan.routes,
            words: plan.words.len() as u64,
            ..Header::default()
        };
        let mut words = &plan.words[..];
        if words.len() > room(flags) {
            header.body = rings.own_area() + self.area.plan_start();
            for (body, words) in (header.body..).step_by(8 * room(0)).zip(words.chunks(room(0))) {
                let stage =
                    Header { body, flags: flag::STAGE, words: words.len() as u64, ..header };
                launch(stage, words, 1)?;
            }
            words = &[];
        }
        for turn in 0..=waits {
            if turn > 0 {
                // SAFETY: as for the other wait.
                unsafe { programs(driver)?.wait_word(stream, rings.own_word(on_board::BELL), 1) }?;
            }
            let ends = [(0, flag::FIRST), (waits, flag::LAST)];
            header.flags = ends.iter().filter(|it| it.0 == turn).fold(flags, |all, it| all | it.1);
            launch(header, words, blocks)?;
        }
        Ok(())
    }

    /// Fails if a message lies in the ring of a rank that has closed. Our calls must have ended.
    pub fn audit(&self) -> Result<()> {
        let board = &self.rings.board;
        // Before the marks are read, since a peer may take its last message and close meanwhile.
        let closed: Vec<_> = self.area.peers.iter().filter(|it| board.is_closed(**it)).collect();
        if closed.is_empty() {
            return Ok(());
        }
        let head = self.rings.read_head(self.area.head()).map_err(driver_error)?;
        // Every message has a piece in the first stripe.
        let is_left_over = |peer, is_send| {
            let [words, line] = self.area.ends(peer, is_send);
            let count = head[(words + own::COUNT) as usize / 8];
            // A sender could go a whole lap on, if all had been taken.
            let next = if is_send { count + SLOTS - 1 } else { count };
            let mark = head[(line + line::MARKS) as usize / 8 + (next % SLOTS) as usize];
            may_move(next, is_send, mark) != is_send
        };
        for &peer in &self.area.peers {
            for (receiver, sender, is_send) in [(peer, board.rank, true), (board.rank, peer, false)]
            {
                if closed.contains(&&receiver) && is_left_over(peer, is_send) {
                    return Err(board::closed_early(receiver, sender));
                }
            }
        }
        Ok(())
    }
}
