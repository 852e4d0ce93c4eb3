//! An open channel: its calls, its waits and its end, on any rung.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, TryLockError};
use std::thread::Thread;
use std::time::Duration;

use nearwire::extension::{Bytes, Dependant, driver_error, end_of, error, within};
use nearwire::{Error, ErrorKind, RawBuffer, Result};
use nearwire_ipc::{Gpus, Life, Place, Stream};
use nearwire_layout::End;

use super::blocking::Blocking;
use super::opening::Opening;
use super::planning::{Reduction, Transfer};
use super::queue::Queue;
use super::reach::Reach;
use super::{ChannelOptions, ChannelRung, Enqueued, Progress, collective, rings, watcher};
use crate::board::{Board, COLLECTIVE_LEN_BITS, MESSAGE_LEN_BITS};
use crate::collective::flow::Flow;
use crate::collective::{Client, Session};
use crate::{Collective, Member, Patience, invalid, lock};

/// How long a wait goes on after a failure, for the launches that are left to end.
const DRAIN: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub enum Carrier {
    Slots(Box<Queue>),
    Blocking(Box<Blocking>),
    Closed,
}

#[derive(Debug)]
pub struct State {
    pub board: Arc<Board>,
    pub peers: Vec<usize>,
    pub place: Place,
    pub rung: ChannelRung,
    pub passed_over: Vec<(ChannelRung, String)>,
    pub takes_turns: bool,
    pub linger: Duration,
    call_timeout: Option<Duration>,
    gpus: Arc<Gpus>,
    life: Life,
    /// With the list that each call fills.
    carrier: Mutex<(Carrier, Vec<Transfer>)>,
    /// Whether a call has been made since the last report. Relaxed, since it guards no data.
    is_unreported: AtomicBool,
    watcher: Thread,
}

impl State {
    pub fn open(session: &mut Session<'_, '_>, options: &ChannelOptions) -> Result<Self> {
        let venue = session.venue;
        let mut opening = Opening::begin(session, options)?;
        let (board, gpus) = (Arc::clone(&opening.board), Arc::clone(&venue.origin.gpus));
        let opened = opening.climb().and_then(|(rung, carrier)| {
            let life = gpus.life(opening.place).map_err(driver_error)?;
            let contacts = venue.contacts.clone();
            Ok(Self {
                watcher: watcher::start(
                    board.clone(),
                    contacts,
                    gpus.clone(),
                    life.clone(),
                    options.call_timeout,
                )?,
                call_timeout: options.call_timeout,
                board: Arc::clone(&board),
                peers: opening.peers_of(board.rank),
                place: opening.place,
                rung,
                takes_turns: opening.takes_turns(),
                linger: venue.origin.linger(),
                passed_over: opening.passed_over,
                gpus,
                life,
                carrier: Mutex::new((carrier, Vec::new())),
                is_unreported: AtomicBool::new(false),
            })
        });
        // The others may have got through the last round.
        let context = format_args!("rank {} could not open it", board.rank);
        opened.inspect_err(|why| _ = board.fail(within(why.clone(), context)))
    }

    /// Fails unless the board and the carrier may be used.
    #[inline]
    fn check_open(&self) -> Result<()> {
        if self.board.is_inherited() {
            let text = "this channel was opened before a fork and belongs to the parent";
            return Err(error(ErrorKind::Forked, text, None));
        }
        if self.board.is_closed(self.board.rank) {
            return Err(error(ErrorKind::Withdrawn, "the channel has been closed", None));
        }
        Ok(())
    }

    #[cold]
    fn report(&self, why: Error) -> Error {
        self.is_unreported.store(false, Relaxed);
        within(why, "the channel has failed")
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.check_open()?;
        self.board.check().map_err(|why| self.report(why))
    }

    /// Fails an open channel. Returns the failure that holds.
    pub fn fail(&self, why: Error) -> Error {
        self.check_open().map_or_else(|closed| closed, |()| self.report(self.board.fail(why)))
    }

    /// The same for a call that was not made, and that the peers would wait for.
    pub fn refuse(&self, why: Error) -> Error {
        let rank = self.board.rank;
        let text = format!("a call of rank {rank} was refused: {}", why.reason());
        self.fail(error(why.kind(), text, Some(rank)))
    }

    /// `lists` are the receives and the sends.
    pub fn exchange(
        &self,
        lists: [&[(RawBuffer, Option<usize>)]; 2],
        stream: Stream,
        patience: Option<Patience<'_>>,
    ) -> Result<Enqueued> {
        let mut guard = self.check().map(|()| lock(&self.carrier))?;
        let (carrier, transfers) = &mut *guard;
        let calls = || {
            let lists = lists.into_iter().zip([false, true]);
            lists.flat_map(|(list, is_send)| {
                list.iter().filter_map(move |it| Some((it.0, it.1?, is_send)))
            })
        };
        let call = || {
            let driver = self.life.enter().map_err(driver_error)?;
            let mut reach = Reach::new(&self.gpus, self.place, &driver);
            transfers.clear();
            for (buffer, peer, is_send) in calls() {
                let transfer = self.admit(&mut reach, &buffer, peer, is_send);
                let verb = if is_send { "its send to" } else { "its receive from" };
                transfers
                    .push(transfer.map_err(|why| within(why, format_args!("{verb} rank {peer}")))?);
            }
            self.is_unreported.store(true, Relaxed);
            match carrier {
                _ if transfers.is_empty() => {}
                Carrier::Slots(queue) => {
                    return queue.enqueue(&driver, transfers, None, reach.on_host, stream);
                }
                Carrier::Blocking(blocking) => {
                    Blocking::check_stream(&driver, stream)?;
                    let patience = patience.unwrap_or_else(|| Patience::new(None));
                    let mut patience = patience.or_within(self.call_timeout);
                    blocking.exchange(
                        &self.board,
                        &calls().collect::<Vec<_>>(),
                        stream,
                        &mut patience,
                    )?;
                }
                Carrier::Closed => self.check_open()?,
            }
            Ok(Enqueued(Progress::Over))
        };
        call().map_err(|why| self.refuse(why))
    }

    fn admit(
        &self,
        reach: &mut Reach<'_>,
        buffer: &RawBuffer,
        peer: usize,
        is_send: bool,
    ) -> Result<Transfer> {
        if self.peers.binary_search(&peer).is_err() {
            return Err(invalid(match peer < self.board.size {
                true => "neither of the two named the other when the channel was opened".to_owned(),
                false => format!("the channel has only {} ranks", self.board.size),
            }));
        }
        let len = buffer.len() as u64;
        let end = reach_end(reach, buffer, !is_send, MESSAGE_LEN_BITS)?;
        Ok(Transfer { route: 2 * peer + usize::from(is_send), end, len, label: len })
    }

    pub fn collective(
        &self,
        call: &Collective<'_>,
        stream: Stream,
        patience: Patience<'_>,
    ) -> Result<Enqueued> {
        self.check()?;
        let refused = |why| self.refuse(within(why, format_args!("its {}", call.pattern)));
        let flow = Flow::new(call, self.board.rank, self.board.size).map_err(refused)?;
        if self.rung != ChannelRung::Blocking {
            return self.enqueue_flow(&flow, Some(stream));
        }
        let run = || {
            let (guard, driver) = (lock(&self.carrier), self.life.enter().map_err(driver_error)?);
            reach_ends(&mut Reach::new(&self.gpus, self.place, &driver), &flow)?;
            Blocking::check_stream(&driver, stream)?;
            let Carrier::Blocking(blocking) = &guard.0 else { return self.check_open() };
            let group = blocking.group.as_ref().ok_or_else(needs_all_peers)?;
            let patience = patience.or_within(self.call_timeout);
            Blocking::collective(group, &self.board, &driver, (call, stream), patience)
        };
        run().map(|()| Enqueued(Progress::Over)).map_err(refused)
    }

    /// With no stream it takes the channel's own.
    pub fn enqueue_flow(&self, flow: &Flow<'_>, stream: Option<Stream>) -> Result<Enqueued> {
        self.enqueue_calls(flow, stream, None)
    }

    /// The same for a deputy.
    pub fn enqueue_for(&self, flow: &Flow<'_>, clients: &[Client]) -> Result<Enqueued> {
        self.enqueue_calls(flow, None, Some(clients))
    }

    fn enqueue_calls(
        &self,
        flow: &Flow<'_>,
        stream: Option<Stream>,
        clients: Option<&[Client]>,
    ) -> Result<Enqueued> {
        let mut guard = self.check().map(|()| lock(&self.carrier))?;
        let mut enqueue = || {
            let mut last = Enqueued(Progress::Over);
            let (Carrier::Slots(queue), transfers) = &mut *guard else {
                return self.check_open().map(|()| last);
            };
            let (cells, driver) = (
                queue.cells.ok_or_else(needs_all_peers)?,
                self.life.enter().map_err(driver_error)?,
            );
            let mut reach = Reach::new(&self.gpus, self.place, &driver);
            let ends = reach_ends(&mut reach, flow)?;
            let stream = stream.or(queue.rings.stream).unwrap_or(Stream::DEFAULT);
            self.is_unreported.store(true, Relaxed);
            let call = |transfers: &mut [Transfer], reduction: Option<Reduction>| {
                if !transfers.is_empty() || reduction.is_some() {
                    last = queue.enqueue(&driver, transfers, reduction, reach.on_host, stream)?;
                }
                Ok(())
            };
            match clients {
                Some(clients) => collective::calls_for(flow, clients, cells, transfers, call),
                None => collective::calls(flow, ends, cells, transfers, call),
            }
            .map(|()| last)
        };
        enqueue().map_err(|why| self.refuse(within(why, format_args!("its {}", flow.pattern))))
    }

    /// Waits for its last call, which is mostly about to end.
    pub fn finish(&self, call: &Enqueued, member: &mut Member<'_>) -> Result<()> {
        const SOON: Duration = Duration::from_micros(500);
        let is_over = || {
            self.life.let_time_pass();
            call.is_over().then_some(())
        };
        match Patience::new(Some(SOON)).until(is_over) {
            Ok(()) => self.check(),
            Err(_) => self.wait(None, member),
        }
    }

    fn with_queue<T>(&self, look: impl FnOnce(&Queue) -> T) -> Option<T> {
        // A blocking call holds the lock while it waits.
        let guard = (self.rung != ChannelRung::Blocking).then(|| lock(&self.carrier))?;
        if let Carrier::Slots(queue) = &guard.0 { Some(look(queue)) } else { None }
    }

    pub fn synchronize(&self, stream: Option<Stream>, patience: Patience<'_>) -> Result<()> {
        self.wait(stream, &mut Member::alone(patience))?;
        self.with_queue(Queue::audit).unwrap_or(Ok(())).map_err(|why| self.fail(why))?;
        self.is_unreported.store(false, Relaxed);
        self.gpus.close_retired();
        rings::sweep();
        Ok(())
    }

    fn wait(&self, stream: Option<Stream>, member: &mut Member<'_>) -> Result<()> {
        self.check_open()?;
        let ticket = self.with_queue(|queue| queue.rings.issued).unwrap_or(0);
        let failed =
            |why| self.fail(within(driver_error(why), format_args!("on rank {}", self.board.rank)));
        let driver = self.life.enter().map_err(failed)?;
        if let Some(stream) = stream.filter(|it| driver.is_capturing(*it) == Ok(true)) {
            return Err(invalid(format!("{stream} cannot be waited for during a capture")));
        }
        // With no stream, the event only shows whether the context lives.
        let event = driver.create_event().map_err(failed)?;
        let recorded = stream.map_or(Ok(()), |stream| driver.record(event, stream));
        let poll = || match recorded.clone().and_then(|()| driver.has_fired(event)) {
            Ok(has_fired) => (has_fired && self.board.has_ended(ticket)).then_some(Ok(())),
            Err(why) => Some(Err(why)),
        };
        match member.until(|| poll().or_else(|| self.board.has_failed().then_some(Ok(())))) {
            Ok(Ok(())) => {}
            Ok(Err(why)) => _ = failed(why),
            Err(why) => {
                let text =
                    format!("rank {} gave up waiting for it: {}", self.board.rank, why.reason());
                self.fail(error(why.kind(), text, Some(self.board.rank)));
            }
        }
        if self.board.has_failed() {
            self.board.ring(self.board.rank);
            let _ = Patience::new(Some(DRAIN)).until(poll);
        }
        let _ = driver.destroy_event(event);
        self.check()
    }

    /// Whether a plain call has not ended.
    fn has_work(&self) -> bool {
        self.life.let_time_pass();
        match self.carrier.try_lock() {
            Ok(guard) => {
                matches!(&guard.0, Carrier::Slots(it) if !self.board.has_ended(it.rings.issued))
            }
            Err(why) => matches!(why, TryLockError::WouldBlock),
        }
    }
}

fn needs_all_peers() -> Error {
    invalid("it needs a channel in which all ranks name each other, and that has memory to spare")
}

fn reach_end(
    reach: &mut Reach<'_>,
    buffer: &RawBuffer,
    is_target: bool,
    len_bits: u32,
) -> Result<End> {
    if buffer.len() >> len_bits != 0 {
        let text = format!("a buffer must be shorter than {}", Bytes(1 << len_bits));
        return Err(error(ErrorKind::Limit, text, None));
    }
    reach.end(end_of(buffer, is_target)?, buffer.len() as u64)
}

/// Those of its source and its target.
fn reach_ends(reach: &mut Reach<'_>, flow: &Flow<'_>) -> Result<[End; 2]> {
    let mut end = |buffer| reach_end(reach, buffer, false, COLLECTIVE_LEN_BITS);
    Ok([end(&flow.source)?, end(&flow.target)?])
}

impl Drop for State {
    fn drop(&mut self) {
        let _ = self.close();
    }
}

impl Dependant for State {
    fn is_busy(&self) -> bool {
        self.check_open().is_ok()
            && !self.board.has_failed()
            && self.has_work()
            && !self.life.is_over()
    }

    fn close(&self) -> Result<()> {
        if self.check_open().is_err() {
            return Ok(());
        }
        let rank = self.board.rank;
        if self.has_work() {
            let text = format!("rank {rank} has closed it before its calls had run");
            self.board.fail(error(ErrorKind::PeerLost, text, Some(rank)));
            let _ = Patience::new(Some(DRAIN)).until(|| (!self.has_work()).then_some(()));
        }
        let mut guard = lock(&self.carrier);
        let carrier = std::mem::replace(&mut guard.0, Carrier::Closed);
        self.board.close();
        drop(guard);
        let mut outcome = self.board.check();
        let is_news = outcome.is_ok() || self.is_unreported.load(Relaxed);
        if let Carrier::Slots(queue) = carrier {
            if !self.life.is_over() {
                outcome = outcome.and_then(|()| queue.audit().map_err(|why| self.board.fail(why)));
            }
            queue.rings.retire();
        }
        self.watcher.unpark();
        outcome.or_else(|why| if is_news { Err(self.report(why)) } else { Ok(()) })
    }
}
