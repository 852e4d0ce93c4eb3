//! The state of a link, and the turn in which it makes progress.
//!
//! It never calls upward: [`Core::turn`] returns records, and everything else is an event.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, bytes_of_mut};
use nearwire_fallback::Verdict;
use nearwire_ipc::Gpus;
use nearwire_shm::{
    Job, Layout, Mailbox, Mapped, Memory, Polled, Port, PortOptions, Record, System,
};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::agent::GpuAgent;
use super::device::Device;
use super::exposure::Exposed;
use super::fences::Watches;
use super::flush::Flush;
use super::peer::{Peer, abilities};
use super::transfer::Transfer;
use super::wait::Habit;
use super::wire::{Checked, Corrupt, kind};
use crate::service::Service;
use crate::settings::Settings;
use crate::trace::Tracer;
use crate::{Address, Counters, Error, Result, Rung};

/// Records taken in a row before transfers and queues get their turn.
const STREAK: u32 = 64;

/// Records taken from one lane before the others get theirs.
const BURST: u32 = 64;

/// What the layer above is told.
#[derive(Debug)]
pub(crate) enum CoreEvent {
    /// A transfer, an offer, a withdrawal or a flush has ended, and its buffer is free.
    Done {
        context: u64,
        what: Ended,
        result: Result<Verdict>,
    },
    Connected(usize),
    /// All of its records have been passed up.
    Lost(usize, Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ended {
    Get,
    Put,
    Exposure,
    Flush,
}

/// What one turn came to.
#[derive(Debug)]
pub(crate) enum Turn {
    /// Nothing happened.
    Idle,
    /// Something did, perhaps an event.
    Moved,
    /// A record for the layer above, which must release it before the next turn.
    Record(Record<Mapped>),
}

/// Fields drop in this order: copies drain before their buffers go, and those before the port.
pub(crate) struct Core {
    pub(super) device: Device,
    pub(super) transfers: Slab<Option<Box<Transfer>>>,
    /// The transfers that are stepped in each pass. The others wait for a record or a copy.
    pub(super) running: Vec<usize>,
    /// The allocation that `running` swaps with.
    pub(super) spare: Vec<usize>,
    /// The piped transfers that we serve, by lane and id.
    pub(super) served: FxHashMap<(usize, u64), usize>,
    pub(super) exposures: Slab<Exposed>,
    /// The entries of our table that have memory behind them.
    pub(super) exposures_reserved: usize,
    pub(super) withdrawing: Vec<usize>,
    pub(super) flushes: Vec<Flush>,
    /// By lane.
    pub(super) peers: Vec<Option<Box<Peer>>>,
    /// By lane: the number of its peer if a record can go straight into it, else `usize::MAX`.
    pub(super) clear: Vec<usize>,
    /// By lane: how many peers it has had.
    pub(super) tenants: Vec<usize>,
    /// Why each lost rank of the job was lost.
    pub(super) lost_ranks: FxHashMap<usize, Error>,
    /// The lanes with queued records, those with offers, and those on their way out.
    pub(super) backlogged: Vec<usize>,
    pub(super) offering: Vec<usize>,
    pub(super) leaving: Vec<usize>,
    pub(super) dial_failures: Vec<(u128, nearwire_shm::Error)>,
    /// The endpoints that have connected by address lately, each with its number.
    pub(super) recent: VecDeque<(u128, usize)>,
    pub(super) mailbox: Mailbox<Mapped>,
    /// The record that was last put together from pieces, and whether it is the one passed up.
    pub(super) assembled: (Vec<u8>, bool),
    pub(super) inbox: Mapped,
    pub(super) table: Mapped,
    pub(super) events: VecDeque<CoreEvent>,
    pub(super) serial: u64,
    pub(super) next_pulse: Duration,
    /// Whether something that no peer will wake us for needs looking at again soon.
    pub(super) restless: bool,
    pub(super) habit: Habit,
    /// What is left of each.
    streak: u32,
    burst: u32,
    pub counters: Counters,
    pub settings: Settings,
    pub rank: usize,
    pub size: usize,
    pub(super) process: u128,
    pub(super) endpoint: u128,
    pub port: Arc<dyn Port>,
    service: Option<Arc<Service>>,
}

impl Core {
    pub fn open(
        system: Option<Arc<dyn System>>,
        gpus: Arc<Gpus>,
        settings: Settings,
        job: Option<Job>,
        go_on: super::GoOn<'_>,
    ) -> Result<Self> {
        let watches = Arc::<Watches>::default();
        let options = PortOptions {
            job: job.clone(),
            dir: settings.dir.clone(),
            abilities: abilities(&settings),
            agent: Arc::new(GpuAgent { watches: Arc::clone(&watches), gpus: gpus.upkeep() }),
        };
        let (service, port) = match system {
            Some(system) => (None, system.open(options)),
            None => Service::get().map(|it| (Some(Arc::clone(&it)), it.board.open(options)))?,
        };
        let port: Arc<dyn Port> = port.map_err(Error::of_system)?.into();
        let (own, layout, fencer) = (port.loopback(), Layout::STANDARD, Arc::clone(&port));
        let mut core = Self {
            device: Device::new(gpus, watches, &settings),
            transfers: Slab::new(),
            running: Vec::new(),
            spare: Vec::new(),
            served: FxHashMap::default(),
            exposures: Slab::new(),
            exposures_reserved: 0,
            withdrawing: Vec::new(),
            flushes: Vec::new(),
            peers: Vec::new(),
            clear: Vec::new(),
            tenants: Vec::new(),
            lost_ranks: FxHashMap::default(),
            backlogged: Vec::new(),
            offering: Vec::new(),
            leaving: Vec::new(),
            dial_failures: Vec::new(),
            recent: VecDeque::new(),
            mailbox: Mailbox::new(own.inbox, layout)
                .timing_stores(service.is_some())
                .with_heavy_fence(move || fencer.heavy_fence()),
            assembled: (Vec::new(), false),
            inbox: own.inbox,
            table: table_of(&own.inbox),
            events: VecDeque::new(),
            // The id is random on a real machine. A simulated one counts up, so it is spread out.
            serial: (own.endpoint as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 10,
            next_pulse: Duration::ZERO,
            restless: false,
            habit: Habit::default(),
            streak: STREAK,
            burst: BURST,
            counters: Counters::default(),
            rank: own.lane,
            size: job.as_ref().map_or(1, Job::size),
            process: own.process,
            endpoint: own.endpoint,
            settings,
            port,
            service,
        };
        core.counters.tracer = Tracer { rank: core.rank, prints: core.settings.trace };
        core.attach(own);
        if let Some(job) = job {
            core.join(job, go_on)?;
        }
        Ok(core)
    }

    pub fn address(&self) -> Address {
        Address::new(self.port.address())
    }

    /// A number far from that of any other link, with room to count up from.
    pub fn unique_base(&self) -> u64 {
        self.serial
    }

    /// Whether it may hand work to a new thread. A simulated process has only one.
    pub fn has_threads(&self) -> bool {
        self.service.is_some()
    }

    /// The lanes that have been in use.
    pub fn lanes(&self) -> usize {
        self.peers.len()
    }

    /// A number that this link has not used before.
    pub(super) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Takes one record, or failing that gives everything else a step.
    #[inline(always)]
    pub fn turn(&mut self) -> Turn {
        if self.streak == 0 {
            self.tend();
            return Turn::Moved;
        }
        self.burst = BURST;
        match self.mailbox.poll() {
            Polled::Record(record) if record.kind < kind::OWN => {
                self.streak -= 1;
                Turn::Record(record)
            }
            Polled::Empty => {
                if self.tend() {
                    Turn::Moved
                } else {
                    Turn::Idle
                }
            }
            Polled::Record(record) => self.handle(record),
            Polled::News => self.on_news(),
            Polled::Corrupt(lane) => {
                self.cut_off(lane, Corrupt("its lane is malformed"));
                Turn::Moved
            }
        }
    }

    /// Passes `take` the next records of one lane, for as long as they are of this kind and it takes
    /// them: the sender's number, the head, the body and whether that is staged. It is cheaper than
    /// turns, but stops when one is due. Returns whether any was taken, and counts those.
    #[inline(always)]
    pub fn take_quickly<H: Pod>(
        &mut self,
        lane: usize,
        kind: u8,
        most: u32,
        mut take: impl FnMut(usize, H, Mapped, bool) -> bool,
    ) -> bool {
        let Some(Some(peer)) = self.peers.get(lane) else { return false };
        let (peer, most) = (peer.id, most.min(self.burst));
        let taken = self.mailbox.take_quickly(
            lane,
            (kind, size_of::<H>()),
            most,
            #[inline(always)]
            |record| {
                let mut head = H::zeroed();
                record.head.read(0, bytes_of_mut(&mut head));
                take(peer, head, record.body, record.staged) && {
                    self.counters.count_received(if record.staged {
                        Rung::Staged
                    } else {
                        Rung::Inline
                    });
                    true
                }
            },
        );
        if taken != 0 {
            (self.burst, self.streak) = (self.burst - taken, self.streak.saturating_sub(taken));
        }
        taken != 0
    }

    /// Whether the record that the last turn gave comes again if it is not released.
    pub fn is_in_lane(&self) -> bool {
        !self.assembled.1
    }

    pub fn has_transfers(&self) -> bool {
        !self.transfers.is_empty()
    }

    #[inline(never)]
    fn on_news(&mut self) -> Turn {
        self.take_news();
        if self.tend() || self.mailbox.is_ready() { Turn::Moved } else { Turn::Idle }
    }

    /// Takes a record of the link's own.
    #[inline(never)]
    fn handle(&mut self, record: Record<Mapped>) -> Turn {
        self.streak -= 1;
        let handled = self.dispatch(&record);
        self.mailbox.release(&record);
        match handled {
            Ok(Some(whole)) => {
                self.assembled.1 = true;
                return Turn::Record(whole);
            }
            Ok(None) => {}
            Err(corrupt) => self.cut_off(record.lane, corrupt),
        }
        Turn::Moved
    }

    fn dispatch(&mut self, record: &Record<Mapped>) -> Checked<Option<Record<Mapped>>> {
        match record.kind {
            kind::PIECE => return self.on_piece(record),
            kind::DATA => self.on_data(record),
            kind::PIPE => self.on_pipe(record),
            kind::LOAN => self.on_loan(record),
            kind::RETURN => self.on_return(record),
            kind::STOP => self.on_stop(record),
            kind::END => self.on_end(record),
            kind::ASSIST => self.on_assist(record),
            kind::REFUSED => self.on_refused(record),
            kind::DELIVERED | kind::REJECTED => self.on_receipt(record),
            _ => Err(Corrupt("a record is of no known kind")),
        }
        .map(|()| None)
    }

    /// Finishes with the record that the last turn gave.
    #[inline(always)]
    pub fn release(&mut self, record: &Record<Mapped>) {
        if !std::mem::take(&mut self.assembled.1) {
            self.mailbox.release(record);
        }
    }

    #[inline(always)]
    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    #[inline(always)]
    pub fn next_event(&mut self) -> Option<CoreEvent> {
        self.events.pop_front()
    }

    /// Whether anything but the mailbox needs polling.
    #[inline(always)]
    pub fn has_chores(&self) -> bool {
        let lists =
            [&self.running, &self.backlogged, &self.offering, &self.withdrawing, &self.leaving];
        lists.iter().any(|list| !list.is_empty())
            || !self.flushes.is_empty()
            || self.device.is_busy()
    }

    /// Gives everything but the mailbox a step, and returns whether anything moved.
    pub(super) fn tend(&mut self) -> bool {
        (self.streak, self.restless) = (STREAK, false);
        self.note_turn();
        let mut moved = self.take_pulses();
        if self.has_chores() {
            moved |= self.flush_backlogs();
            moved |= self.poll_device();
            moved |= self.step_transfers();
            self.device.flush();
            moved |= self.check_offers();
            moved |= self.check_withdrawals();
            moved |= self.check_flushes();
            moved |= self.see_off();
        }
        moved || !self.events.is_empty()
    }

    /// Withdraws everything that is unclaimed, and takes no new work from peers.
    pub fn begin_closing(&mut self, why: &Error) {
        self.flush_backlogs();
        self.stop_transfers(|_| true, why);
        for index in self.exposures.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            self.withdraw(index, Some(why.clone()));
        }
    }

    /// Whether no copy, ours or a peer's, can touch a caller's buffer any more.
    pub fn is_drained(&self) -> bool {
        self.transfers.is_empty() && self.exposures.is_empty()
    }

    /// Waits, after `begin_closing`, until the link is drained or the deadline has come.
    pub fn drain(&mut self, deadline: Option<Duration>) {
        let mut waiter = super::Waiter::until(deadline);
        while !self.is_drained() {
            self.events.clear();
            match self.turn() {
                Turn::Record(record) => self.release(&record),
                Turn::Moved => {}
                Turn::Idle if self.idle(&mut waiter) => {}
                Turn::Idle => return,
            }
        }
        for peer in self.peers.iter().flatten() {
            self.device.gpus.forget_all(peer.connection.process);
        }
        self.device.gpus.close_retired();
    }

    pub fn print_stats(&self) {
        if self.settings.stats {
            // One write, so that the lines of several ranks do not mix. There is nowhere to
            // report a failure.
            let _ = std::io::stderr().write_all(self.counters.summary().as_bytes());
        }
    }
}

pub(super) fn table_of(inbox: &Mapped) -> Mapped {
    let range = Layout::STANDARD.exposure_table();
    inbox.slice(range.start, range.len())
}
