//! How peers come and go.
//!
//! A peer that has died is first *drained*: the records that it had published are passed up. It
//! is then *severed*: its operations fail, except that a buffer under its claim waits until it is
//! gone for good. Only then are its lane and the buffers that it was lent used again.

use std::sync::Arc;
use std::time::Duration;

use nearwire_shm::claim::Entry;
use nearwire_shm::{Arrival, Connection, Health, Job, Joining, Mapped, Sleep, Target};

use super::core::{Core, CoreEvent};
use super::peer::{LANE_BITS, Peer, Standing};
use super::wire::Corrupt;
use crate::{Address, Error, ErrorKind, Result};

/// How often a polling endpoint reads its peers' life words.
const PULSE: Duration = Duration::from_millis(10);

/// Asked between the steps of a join, if given.
pub(crate) type GoOn<'a> = Option<&'a mut dyn FnMut() -> bool>;

impl Core {
    pub(super) fn join(&mut self, job: Job, mut go_on: GoOn<'_>) -> Result<()> {
        let port = Arc::clone(&self.port);
        let mut joining = Joining::new(&*port, job, self.settings.join_timeout);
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
        if self.mailbox.arm_for_news(Sleep::Futex) {
            self.port.sleep(limit);
        }
    }

    /// Connects to an address, unless that is done already, and returns the peer's number.
    pub fn connect(&mut self, address: &Address) -> Result<usize> {
        let started = self.port.now();
        loop {
            if let Some(peer) = self.try_connect(address, started)? {
                return Ok(peer);
            }
            self.wait_for_news(Duration::from_millis(5));
        }
    }

    /// One step of a `connect` that began at `started`.
    pub fn try_connect(&mut self, address: &Address, started: Duration) -> Result<Option<usize>> {
        use nearwire_shm::Error as Shm;
        let failed = |error: Error| error.within("could not connect");
        let address = address.inner()?;
        if !address.is_near(self.port.address()) {
            let why = "that endpoint is on another machine, and nearwire works within one";
            return Err(failed(Error::new(ErrorKind::Incompatible, why)));
        }
        self.take_news();
        // An earlier connection to the same endpoint may still be ending.
        self.tend();
        let mut open =
            self.peers.iter().flatten().filter(|it| matches!(it.standing, Standing::Open));
        if let Some(peer) = open.find(|peer| peer.connection.endpoint == address.endpoint) {
            return Ok(Some(peer.id));
        }
        let failure = self.dial_failures.extract_if(.., |it| it.0 == address.endpoint).last();
        let obstacle = match failure {
            Some((_, error)) => Some(error),
            None => self.port.dial(Target::Endpoint(address.endpoint)).err(),
        };
        let waited = self.settings.join_timeout;
        match obstacle {
            Some(Shm::Absent) => self.departed(address.endpoint).map(Some).map_err(failed),
            Some(error) if !matches!(error, Shm::Busy(_)) => Err(failed(Error::of_system(error))),
            _ if self.port.now().saturating_sub(started) < waited => Ok(None),
            _ => {
                let why = obstacle.map_or("its process may be stopped".into(), |it| it.to_string());
                let text = format!("the endpoint did not answer within {waited:?}: {why}");
                Err(failed(Error::new(ErrorKind::TimedOut, text)))
            }
        }
    }

    /// An endpoint may connect to us, send and close before we have connected to it. Its number
    /// is still needed, to receive what it sent.
    fn departed(&mut self, endpoint: u128) -> Result<usize> {
        self.take_news();
        let found = self.recent.iter().rev().find(|(other, _)| *other == endpoint);
        found.map(|(_, id)| *id).ok_or_else(|| Error::of_system(nearwire_shm::Error::Absent))
    }

    /// Ends a connection from our side. What was sent to the peer can still be received there.
    pub fn disconnect(&mut self, id: usize) -> Result<()> {
        if id == self.rank {
            return Err(Error::invalid("an endpoint cannot disconnect from itself"));
        }
        match self.reach(id) {
            Ok(lane) => self.sever(lane, "this endpoint has disconnected from the peer".into()),
            Err(error) if error.kind() != ErrorKind::PeerLost => return Err(error),
            Err(_) => {}
        }
        Ok(())
    }

    pub(super) fn attach(&mut self, connection: Connection) {
        let lane = connection.lane;
        if self.peers.len() <= lane {
            self.peers.resize_with(lane + 1, || None);
            self.clear.resize(lane + 1, usize::MAX);
            self.tenants.resize(lane + 1, 0);
        }
        let id = lane | self.tenants[lane] << LANE_BITS;
        self.tenants[lane] += 1;
        let (remote_lane, waker) = (connection.remote_lane, Arc::clone(&connection.line));
        self.mailbox.attach(lane, remote_lane, connection.inbox, waker, connection.light_fences);
        let words =
            [true, false].map(|ours| self.mailbox.pair_words(lane, ours).unwrap_or(Mapped::EMPTY));
        if lane >= self.size {
            if self.recent.len() == crate::MAX_RANKS {
                self.recent.pop_front();
            }
            self.recent.push_back((connection.endpoint, id));
            self.events.push_back(CoreEvent::Connected(id));
        }
        self.peers[lane] = Some(Box::new(Peer::new(id, connection, words, self)));
        self.clear[lane] = id;
    }

    /// Takes what the service thread has for us.
    pub(super) fn take_news(&mut self) {
        while let Some(arrival) = self.port.arrival() {
            match arrival {
                Arrival::Connected(connection) => self.attach(connection),
                Arrival::Failed(Target::Endpoint(id), error) => {
                    self.dial_failures.push((id, error))
                }
                Arrival::Failed(_, error) | Arrival::Turned(error) => {
                    self.counters.tracer.turned_away(&error);
                }
            }
        }
        self.check_health();
    }

    #[inline]
    pub(super) fn take_pulses(&mut self) -> bool {
        let now = self.port.coarse_now();
        now >= self.next_pulse && {
            self.next_pulse = now + PULSE;
            self.check_health() | self.check_gates() | self.lose_patience(false)
        }
    }

    /// Whether a peer's loss is about to be noticed, and to fail its transfers. A GPU mapping
    /// outlives its exporter, so the success of a copy says nothing of such a peer's bytes.
    pub(super) fn is_lapsing(&self, lane: usize) -> bool {
        self.peer(lane).connection.line.health() != Health::Alive
    }

    fn check_health(&mut self) -> bool {
        let before = self.leaving.len();
        for (lane, peer) in self.peers.iter_mut().enumerate() {
            if let Some(peer) = peer
                && matches!(peer.standing, Standing::Open)
                && peer.connection.line.health() != Health::Alive
            {
                peer.standing = Standing::Draining;
                self.leaving.push(lane);
                // It may have died between publishing a record and ringing.
                self.mailbox.visit(lane);
            }
        }
        self.leaving.len() != before
    }

    #[cold]
    pub fn cut_off(&mut self, lane: usize, Corrupt(what): Corrupt) {
        self.sever(lane, format!("the peer was cut off, because {what}"));
    }

    fn sever(&mut self, lane: usize, why: String) {
        let peer = self.peer_mut(lane);
        let (id, why) = (peer.id, Error::new(ErrorKind::PeerLost, why).with_peer(peer.id));
        match std::mem::replace(&mut peer.standing, Standing::Severed(why.clone())) {
            Standing::Open => self.leaving.push(lane),
            Standing::Draining => {}
            earlier @ Standing::Severed(_) => return self.peer_mut(lane).standing = earlier,
        }
        self.counters.tracer.lost(id, &why);
        self.peer_mut(lane).backlog.clear();
        self.clear[lane] = usize::MAX;
        self.mailbox.mute(lane);
        if lane < self.size {
            self.lost_ranks.insert(id, why.clone());
        }
        self.stop_transfers(|transfer| transfer.is_with(lane), &why);
        self.withdraw_offers(lane, &why);
        self.events.push_back(CoreEvent::Lost(id, why));
        self.hang_up(lane);
    }

    /// Tells a severed peer that we touch nothing of its any more, once that is so.
    fn hang_up(&mut self, lane: usize) {
        let peer = self.peer_mut(lane);
        if peer.copies == 0 && !std::mem::replace(&mut peer.hung_up, true) {
            peer.connection.line.hang_up();
            let process = peer.connection.process;
            self.forget_imports(process);
        }
    }

    /// Moves each leaving peer on as far as it can go.
    pub(super) fn see_off(&mut self) -> bool {
        let mut moved = false;
        for lane in self.leaving.clone() {
            if !self.peer(lane).is_severed() {
                if self.mailbox.has_record(lane) {
                    continue;
                }
                self.sever(lane, "the peer exited or closed its endpoint".into());
                moved = true;
            }
            self.hang_up(lane);
            let peer = self.peer_mut(lane);
            // Vacating a seat also ends our own claim on it, so our copies must have ended.
            if peer.hung_up && !peer.gone && peer.connection.line.health() == Health::Gone {
                (peer.gone, moved) = (true, true);
                self.vacate_seats(lane);
            }
            let peer = self.peer(lane);
            // Whoever handles the events that name it may still read its inbox.
            if peer.gone
                && peer.transfers + peer.copies + peer.offers == 0
                && self.events.is_empty()
            {
                self.remove(lane);
                moved = true;
            }
        }
        moved
    }

    /// Ends the claims of a peer that can no longer act on them.
    fn vacate_seats(&mut self, lane: usize) {
        let entries =
            (0..self.exposures_reserved as u32).filter_map(|at| Entry::new(&self.table, at, 0));
        for entry in entries {
            entry.seats().filter(|seat| seat.lane() == lane).for_each(|seat| seat.leave());
        }
    }

    fn remove(&mut self, lane: usize) {
        for list in [&mut self.leaving, &mut self.backlogged, &mut self.offering] {
            list.retain(|other| *other != lane);
        }
        self.mailbox.detach(lane);
        let Some(mut peer) = self.peers[lane].take() else { return };
        peer.loans.drain(..).for_each(|(_, carrier)| self.device.carriers.give(carrier));
        if let Some(pin) = peer.pin.take().flatten() {
            self.device.gpus.retire_pin(pin, peer.connection.line.keep_inbox());
            self.port.request_chores(Duration::ZERO);
        }
    }
}
