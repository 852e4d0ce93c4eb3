//! Takes every part through a peer's coming and going.

use std::sync::Arc;
use std::time::Duration;

use nearwire_shm::{Arrival, Connection, Job, Joining, Name, Target};

use super::core::Core;
use super::env::Report;
use super::wire::Corrupt;
use crate::{Address, Error, ErrorKind, Result};

/// How often a polling endpoint reads its peers' life words.
const PULSE: Duration = Duration::from_millis(10);

/// Asked between the steps of a join, if given.
pub type GoOn<'a> = Option<&'a mut dyn FnMut() -> bool>;

impl Core {
    pub(super) fn join(&mut self, job: Job, mut go_on: GoOn<'_>) -> Result<()> {
        let port = Arc::clone(&self.env.port);
        let mut joining = Joining::new(&*port, job, self.env.settings.join_timeout);
        while let Some(pause) =
            joining.step(&*port, |it| self.attach(it)).map_err(Error::of_system)?
        {
            self.wait_for_news(if go_on.is_some() { pause.min(super::SLICE) } else { pause });
            if go_on.as_mut().is_some_and(|go_on| !go_on()) {
                return Err(Error::new(ErrorKind::Cancelled, "joining was interrupted"));
            }
        }
        self.take_news();
        Ok(())
    }

    fn wait_for_news(&mut self, limit: Duration) {
        if self.records.arm_for_news() {
            self.env.port.sleep(limit);
        }
    }

    /// Connects to an address, unless that is done already, and returns the peer's number.
    pub fn connect(&mut self, address: &Address) -> Result<usize> {
        let started = self.env.port.now();
        loop {
            if let Some(peer) = self.try_connect(address, started)? {
                return Ok(peer);
            }
            self.wait_for_news(Duration::from_millis(5));
        }
    }

    /// One step of a `connect` that began at `started`.
    pub fn try_connect(&mut self, address: &Address, started: Duration) -> Result<Option<usize>> {
        self.take_news();
        if let Some(name) = address.name() {
            let step = self.dial_name(name, started);
            return step.map_err(|error| error.within(format!("could not connect to {name}")));
        }
        let failed = |error: Error| error.within("could not connect");
        let address = address.inner()?;
        if !address.is_near(self.env.port.address()) {
            let why = "that endpoint is on another machine, and nearwire works within one";
            return Err(failed(Error::new(ErrorKind::Incompatible, why)));
        }
        self.dial(address.endpoint, started).map_err(failed)
    }

    fn dial_name(&mut self, name: Name, started: Duration) -> Result<Option<usize>> {
        let Some(endpoint) = self.dials.look_up(name, started, &self.env)? else { return Ok(None) };
        let step = self.dial(endpoint, started);
        if !matches!(step, Ok(None)) {
            self.dials.forget(name);
        }
        // If its holder has just gone, the next step looks for a successor.
        step.or_else(|why| if why.kind() == ErrorKind::PeerLost { Ok(None) } else { Err(why) })
    }

    fn dial(&mut self, endpoint: u128, started: Duration) -> Result<Option<usize>> {
        // An earlier connection to the same endpoint may still be ending.
        self.tend();
        let known = self.peers.find(endpoint);
        if known.is_some() || self.dials.dial(endpoint, started, &self.env)? {
            return Ok(known);
        }
        self.take_news();
        self.dials.departed(endpoint).map(Some)
    }

    /// Ends a connection from our side. What was sent to the peer can still be received there.
    pub fn disconnect(&mut self, id: usize) -> Result<()> {
        if id == self.env.rank {
            return Err(Error::invalid("an endpoint cannot disconnect from itself"));
        }
        match self.peers.reach(id) {
            Ok(lane) => self.sever(lane, "this endpoint has disconnected from the peer".into()),
            Err(error) if error.kind() != ErrorKind::PeerLost => return Err(error),
            Err(_) => {}
        }
        Ok(())
    }

    pub(super) fn attach(&mut self, connection: Connection) {
        let (lane, endpoint) = (connection.lane, connection.endpoint);
        let id = self.peers.attach(connection, &self.env.settings);
        let words = self.records.attach(&self.peers[lane]);
        self.gpu.attach(&self.peers[lane], words, &self.env);
        self.exposures.reset(lane);
        self.transfers.reset(lane);
        if lane >= self.env.size {
            self.dials.connected(endpoint, id);
            self.env.reports.push_back(Report::Connected(id));
        }
    }

    /// Takes what the service thread has for us.
    pub(super) fn take_news(&mut self) {
        while let Some(arrival) = self.env.port.arrival() {
            match arrival {
                Arrival::Connected(connection) => self.attach(connection),
                Arrival::Failed(Target::Endpoint(id), error) => self.dials.failed(id, error),
                Arrival::Found(name, endpoint) => self.dials.answered(name, Ok(endpoint)),
                Arrival::Failed(Target::Name(name), error) => self.dials.answered(name, Err(error)),
                Arrival::Failed(_, error) | Arrival::Turned(error) => {
                    self.env.counters.tracer.turned_away(&error);
                }
            }
        }
        self.check_health();
    }

    #[inline]
    pub(super) fn take_pulses(&mut self) -> bool {
        let now = self.env.port.coarse_now();
        now >= self.next_pulse && {
            self.next_pulse = now + PULSE;
            self.check_health() | self.with_transfers(|it, parts| it.check_senders(now, parts))
        }
    }

    #[cold]
    pub fn cut_off(&mut self, lane: usize, Corrupt(what): Corrupt) {
        self.sever(lane, format!("the peer was cut off, because {what}"));
    }

    fn check_health(&mut self) -> bool {
        let lapsed = self.peers.check_health();
        // One may have died between publishing a record and ringing.
        lapsed.iter().for_each(|&lane| self.records.visit(lane));
        !lapsed.is_empty()
    }

    fn sever(&mut self, lane: usize, why: String) {
        let Some(why) = self.peers.sever(lane, why) else { return };
        let id = self.peers[lane].id;
        self.env.counters.tracer.lost(id, &why);
        self.records.mute(lane);
        self.with_transfers(|transfers, parts| transfers.stop_all(Some(lane), &why, parts));
        self.withdraw_all(self.exposures.offers_to(lane), &why);
        self.env.reports.push_back(Report::Lost(id, why.clone()));
        self.transfers.fail_flushes(lane, &why, &mut self.env);
        self.hang_up(lane);
    }

    /// Tells a severed peer that we touch nothing of its any more, once that is so.
    fn hang_up(&mut self, lane: usize) {
        if !self.transfers.is_copying(lane)
            && self.dependants.let_go(self.peers[lane].connection.endpoint)
            && self.peers.hang_up(lane)
        {
            self.gpu.forget_imports(self.peers[lane].connection.process, &self.env);
        }
    }

    /// Moves each leaving peer on as far as it can go.
    pub(super) fn see_off(&mut self) -> bool {
        let mut moved = false;
        for lane in self.peers.leaving().to_vec() {
            if !self.peers[lane].is_severed() {
                // Its records come before the report of its loss.
                if self.records.has_record(lane) {
                    continue;
                }
                self.sever(lane, "the peer exited or closed its endpoint".into());
                moved = true;
            }
            self.hang_up(lane);
            // Vacating a seat also ends our own claim on it, so our copies must have ended.
            if self.peers.check_gone(lane) {
                self.exposures.vacate_seats(lane);
                moved = true;
            }
            let is_used = self.transfers.has_any_with(lane) || self.exposures.has_offers_to(lane);
            // Whoever handles the reports that name it may still read its inbox.
            if self.peers[lane].gone && !is_used && self.env.reports.is_empty() {
                self.records.detach(lane);
                self.gpu.detach(&self.peers[lane], &self.env);
                self.transfers.reset(lane);
                self.peers.remove(lane);
                moved = true;
            }
        }
        moved
    }
}
