//! The parts of a link, and the poll in which they make progress.
//!
//! It never calls upward: [`Core::poll`] returns records, and everything else is a report.
#![allow(unsafe_code, reason = "views the link's own inbox")]

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use nearwire_fallback::Verdict;
use nearwire_ipc::{Buffer, Gpus};
use nearwire_shm::{Job, Layout, Mailbox, Mapped, Name, Polled, Port, PortOptions, Record, System};

use super::env::{Env, Lent};
use super::exposures::{Exposures, withdrawn};
use super::gpu::fences::Watches;
use super::gpu::{Gpu, GpuAgent};
use super::idle::{Waiter, YieldHistory};
use super::key::Key;
use super::peers::{Dials, Peers, abilities};
use super::records::Records;
use super::transfers::{Parts, TransferId, Transfers};
use super::wire::{Checked, Corrupt, kind};
use crate::extension::Dependants;
use crate::service::Service;
use crate::settings::Settings;
use crate::{Error, Result, Rung};

/// What one poll came to.
#[derive(Debug)]
pub enum Progress {
    /// Nothing happened.
    Idle,
    /// Something did, perhaps a report.
    Moved,
    /// A record for the layer above, which must release it before the next poll.
    Record(Record<Mapped>),
}

/// Fields drop in this order: copies drain before their buffers go, pins go before their
/// connections, and all of those before the port.
pub struct Core {
    pub gpu: Gpu,
    pub transfers: Transfers,
    pub exposures: Exposures,
    pub peers: Peers,
    pub records: Records,
    pub(super) dials: Dials,
    pub(super) next_pulse: Duration,
    pub(super) history: YieldHistory,
    pub(crate) dependants: Dependants,
    pub env: Env,
    service: Option<Arc<Service>>,
}

impl Core {
    pub fn open(
        system: Option<Arc<dyn System>>,
        gpus: Arc<Gpus>,
        settings: Settings,
        job: Option<Job>,
        name: Option<Name>,
        is_link: bool,
        go_on: super::GoOn<'_>,
    ) -> Result<Self> {
        let watches = Arc::<Watches>::default();
        let options = PortOptions {
            job: job.clone(),
            name,
            // Whoever has a link's key can claim a seat in its buffer without being attached.
            saves_departed: !is_link,
            dir: settings.dir.clone(),
            abilities: abilities(&settings),
            agent: Arc::new(GpuAgent { watches: Arc::clone(&watches), gpus: gpus.upkeep() }),
        };
        let (service, port) = match system {
            Some(system) => (None, system.open(options)),
            None => Service::get().map(|it| (Some(Arc::clone(&it)), it.board.open(options)))?,
        };
        let port: Arc<dyn Port> = port.map_err(Error::of_system)?.into();
        let (own, fencer, size) =
            (port.loopback(), Arc::clone(&port), job.as_ref().map_or(1, Job::size));
        // SAFETY: the port keeps its own inbox mapped, and is dropped after the parts.
        let inbox = unsafe { own.inbox() };
        let mailbox = Mailbox::new(inbox, Layout::STANDARD)
            .timing_stores(service.is_some())
            .with_heavy_fence(move || fencer.heavy_fence());
        let mut core = Self {
            gpu: Gpu::new(gpus, watches, &own, inbox, &settings),
            transfers: Transfers::default(),
            exposures: Exposures::new(inbox),
            peers: Peers::new(size, own.process),
            records: Records::new(mailbox, settings.rungs.has(Rung::Inline)),
            dials: Dials::default(),
            next_pulse: Duration::ZERO,
            history: YieldHistory::default(),
            dependants: Dependants::default(),
            env: Env::new(port, settings, &own, size),
            service,
        };
        core.attach(own);
        if let Some(job) = job {
            core.join(job, go_on)?;
        }
        Ok(core)
    }

    /// Whether it may hand work to a new thread. A simulated process has only one.
    pub fn has_threads(&self) -> bool {
        self.service.is_some()
    }

    /// Calls the transfers with the parts that they use.
    #[inline(always)]
    pub(super) fn with_transfers<T>(
        &mut self,
        call: impl FnOnce(&mut Transfers, &mut Parts<'_>) -> T,
    ) -> T {
        let Self { transfers, peers, exposures, gpu, records, env, .. } = self;
        call(transfers, &mut Parts { peers, exposures, gpu, records, env })
    }

    /// Takes one record, or failing that gives everything else a step.
    #[inline(always)]
    pub fn poll(&mut self) -> Progress {
        if self.records.is_streak_over() {
            self.tend();
            return Progress::Moved;
        }
        match self.records.poll() {
            Polled::Record(record) if record.kind < kind::OWN => Progress::Record(record),
            Polled::Record(record) => self.on_own_record(record),
            Polled::Empty if self.tend() => Progress::Moved,
            Polled::Empty => Progress::Idle,
            Polled::News => self.on_news(),
            Polled::Corrupt(lane) => {
                self.cut_off(lane, Corrupt("its lane is malformed"));
                Progress::Moved
            }
        }
    }

    #[inline(never)]
    fn on_news(&mut self) -> Progress {
        self.take_news();
        if self.tend() || self.records.is_ready() { Progress::Moved } else { Progress::Idle }
    }

    #[inline(never)]
    fn on_own_record(&mut self, record: Record<Mapped>) -> Progress {
        let handled = match record.kind {
            kind::PIECE => self.records.on_piece(&record),
            _ => {
                let handled = self.dispatch(&record);
                self.records.release(&record);
                handled.map(|()| None)
            }
        };
        match handled {
            Ok(Some(whole)) => return Progress::Record(whole),
            Ok(None) => {}
            Err(corrupt) => self.cut_off(record.lane, corrupt),
        }
        Progress::Moved
    }

    fn dispatch(&mut self, record: &Record<Mapped>) -> Checked {
        if !matches!(record.kind, kind::DELIVERED | kind::REJECTED) {
            return self.with_transfers(|transfers, parts| transfers.on_record(record, parts));
        }
        let Self { exposures, peers, gpu, env, .. } = self;
        if let Some((index, outcome)) =
            exposures.on_receipt(record, &peers[record.lane], &gpu.fences, env)?
        {
            self.end_exposure(index, Some(outcome));
        }
        Ok(())
    }

    /// Whether anything but the mailbox needs polling.
    #[inline(always)]
    pub fn has_chores(&self) -> bool {
        self.transfers.has_chores()
            || self.records.any_backlog()
            || self.exposures.has_chores()
            || !self.peers.leaving().is_empty()
            || self.gpu.is_busy()
    }

    /// Gives everything but the mailbox a step, and returns whether anything moved. Each step may
    /// finish what those before it have left.
    pub(super) fn tend(&mut self) -> bool {
        self.records.end_streak();
        self.env.restless = false;
        self.gpu.role.note_poll(&self.env);
        let mut moved = self.take_pulses();
        if self.has_chores() {
            moved |= self.records.flush_backlogs();
            moved |= self.poll_gpu();
            moved |= self.with_transfers(Transfers::step_running);
            self.gpu.flush();
            if let Some(delivered) = self.exposures.check_offers(&mut self.records, &mut self.env) {
                self.withdraw_all(delivered, &withdrawn());
                moved = true;
            }
            moved |= self.exposures.check_withdrawals(&self.gpu.fences, &mut self.env);
            moved |= self.transfers.check_flushes(&self.records, &mut self.env);
            moved |= self.see_off();
        }
        moved || !self.env.reports.is_empty()
    }

    /// Passes finished copies to their transfers, and opens the exposures that have become ready.
    fn poll_gpu(&mut self) -> bool {
        let mut moved = self.with_transfers(Transfers::take_copies);
        if self.gpu.fences.any_pending() && self.gpu.fences.poll() {
            moved = true;
            let lanes = self.peers.lanes();
            self.gpu.fences.watches.open_due(|audience| {
                audience.map_or(0..lanes, |it| it..it + 1).for_each(|it| self.records.notify(it));
            });
        }
        if moved {
            self.note_presence();
        }
        moved
    }

    /// See [`Exposures::expose`]. The audience is a lane.
    #[inline]
    pub fn expose(&mut self, lent: Lent, audience: Option<usize>) -> Result<(usize, Key)> {
        let audience = audience.map(|lane| &self.peers[lane]);
        self.exposures.expose(lent, audience, &mut self.gpu, &mut self.env)
    }

    /// Follows an offer. See [`Transfers::feed_ahead`].
    #[inline]
    pub fn feed_ahead(&mut self, lane: usize, key: &Key, buffer: &Buffer) {
        if buffer.place().is_some() && !buffer.is_exportable() {
            self.with_transfers(|transfers, parts| transfers.feed_ahead(lane, key, *buffer, parts));
        }
    }

    /// Takes a buffer back, once claimed copies have ended. See [`Exposures::close`].
    pub fn end_exposure(&mut self, index: usize, outcome: Option<Result<Verdict>>) {
        let Some(is_served) =
            self.exposures.close(index, outcome, &self.gpu.fences, &mut self.records)
        else {
            return;
        };
        if is_served {
            self.with_transfers(|transfers, parts| transfers.stop_serving(index, parts));
        }
        self.exposures.release_when_free(index, &self.gpu.fences, &mut self.env);
    }

    pub(super) fn withdraw_all(&mut self, exposures: Vec<usize>, why: &Error) {
        exposures.into_iter().for_each(|index| self.end_exposure(index, Some(Err(why.clone()))));
    }

    /// See [`Transfers::begin`].
    #[inline]
    pub fn transfer(&mut self, lane: usize, at: (&Key, u64), lent: Lent) -> TransferId {
        self.with_transfers(|transfers, parts| transfers.begin(lane, at, lent, parts))
    }

    /// See [`Transfers::upload`].
    pub fn upload(&mut self, source: *const u8, lent: Lent) -> TransferId {
        self.with_transfers(|transfers, parts| transfers.upload(source, lent, parts))
    }

    pub fn stop_transfer(&mut self, id: TransferId, why: Error) {
        self.with_transfers(|transfers, parts| transfers.stop(id, why, parts));
    }

    /// Withdraws everything that is unclaimed, and takes no new work from peers.
    pub fn begin_closing(&mut self, why: &Error) {
        self.records.flush_backlogs();
        self.with_transfers(|transfers, parts| transfers.stop_all(None, why, parts));
        self.withdraw_all(self.exposures.indices(), why);
    }

    /// Whether no copy, ours or a peer's, can touch a caller's buffer any more.
    pub fn is_drained(&self) -> bool {
        self.transfers.is_empty() && self.exposures.is_empty()
    }

    /// Waits, after `begin_closing`, until the link is drained or the deadline has come.
    pub fn drain(&mut self, deadline: Option<Duration>) {
        let mut waiter = Waiter::until(deadline);
        while !self.is_drained() {
            self.env.reports.clear();
            match self.poll() {
                Progress::Record(record) => self.records.release(&record),
                Progress::Moved => {}
                Progress::Idle if self.idle(&mut waiter) => {}
                Progress::Idle => return,
            }
        }
        for peer in self.peers.iter() {
            self.gpu.driver().forget_all(peer.connection.process);
        }
        self.gpu.driver().close_retired();
    }

    pub fn print_stats(&self) {
        if self.env.settings.stats {
            // One write, so that the lines of several ranks do not mix. There is nowhere to
            // report a failure.
            let _ = std::io::stderr().write_all(self.env.counters.summary().as_bytes());
        }
    }
}
