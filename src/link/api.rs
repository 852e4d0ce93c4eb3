//! The public face of the link.
#![allow(unsafe_code, reason = "a key is an address that the caller vouches for")]

use std::os::fd::BorrowedFd;
use std::time::Duration;

use nearwire_shm::{Mapped, Memory, Record};

use super::common::{Identity, common_methods};
use super::core::{Core, Progress};
use super::env::{Lent, Report};
use super::gpu::Gpu;
use super::idle::Waiter;
use super::key::Key;
use super::records::{Payload, Reservation};
use super::transfers::TransferId;
use super::wire::{self, Corrupt, kind};
use crate::guard::Guarded;
use crate::{Address, Error, ErrorKind, RawBuffer, Result, Rung};

/// What [`Link::poll`] has found.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A record has come. Its bytes are the link's [`payload`](Link::payload).
    #[non_exhaustive]
    Record {
        /// Who sent it.
        peer: usize,
        /// The label that it was committed with.
        label: u64,
    },
    /// A put or a get has finished with the caller's buffer.
    #[non_exhaustive]
    Transferred {
        /// What the call was given.
        context: u64,
        /// The rung that carried it.
        result: Result<Rung>,
    },
    /// A [`flush`](Link::flush) has ended.
    #[non_exhaustive]
    Flushed {
        /// What the call was given.
        context: u64,
        /// The first failure among the puts since the flush before it that had completed here but
        /// not yet landed.
        result: Result<()>,
    },
    /// A buffer that was withdrawn is the caller's again.
    #[non_exhaustive]
    Withdrawn {
        /// What [`Link::expose`] was given.
        context: u64,
    },
    /// An endpoint outside the job has connected, whichever side began it.
    #[non_exhaustive]
    Connected {
        /// Its number.
        peer: usize,
    },
    /// A peer has exited, closed or been cut off. All of its records came before this.
    #[non_exhaustive]
    Lost {
        /// Its number, which is never used again.
        peer: usize,
        /// What happened.
        error: Error,
    },
}

/// What peers may do with an exposed buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Get from it.
    Read,
    /// Get from it, and put into it.
    ReadWrite,
}

/// A buffer that peers can reach, until it is [withdrawn](Link::withdraw) or the link is dropped.
#[derive(Debug)]
#[must_use = "the buffer stays exposed until it is withdrawn"]
pub struct Exposure {
    index: usize,
    key: Key,
}

impl Exposure {
    /// What a peer needs for its put or get.
    pub fn key(&self) -> &Key {
        &self.key
    }
}

/// A put or a get, for [`Link::cancel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operation(TransferId);

/// Records, put and get between endpoints. [`Builder::open_link`](crate::Builder::open_link)
/// makes one, and the [module](super) has an example.
///
/// Dropping it withdraws what is unclaimed, and waits for claimed copies to end. A long record
/// that found the link's buffers full goes piece by piece as the link is polled, and is lost if the
/// link is dropped first: [`flush`](Self::flush) before closing.
pub struct Link {
    pub(super) core: Guarded<Core>,
    /// The record that the last poll gave.
    current: Option<Record<Mapped>>,
    /// Whether a reservation has found no room since the last wait.
    refused: bool,
    identity: Identity,
}

impl Link {
    /// The most bytes in one record.
    pub const MAX_RECORD: usize = 64 << 10;

    pub(crate) fn new(core: Core) -> Self {
        let identity = Identity::of(&core);
        Self { core: Guarded::new(core), current: None, refused: false, identity }
    }

    fn with_core<T>(&self, call: impl FnOnce(&Core) -> T) -> Result<T> {
        self.core.get().map(call)
    }

    common_methods!();

    /// Connects, unless that is done already, and returns the peer's number. The other side need
    /// not be polling.
    pub fn connect(&mut self, address: &Address) -> Result<usize> {
        self.core.get_mut()?.connect(address)
    }

    /// Ends a connection, and releases the current record.
    pub fn disconnect(&mut self, peer: usize) -> Result<()> {
        self.release();
        self.core.get_mut()?.disconnect(peer)
    }

    /// Finds room for a record of `len` bytes. `None` means that the peer has yet to read earlier
    /// ones: poll, and try again. [`wait`](Self::wait) returns when it has.
    #[inline(always)]
    pub fn reserve(&mut self, peer: usize, len: usize) -> Result<Option<Reservation<'_>>> {
        self.reserve_after(peer, 0, len)
    }

    /// The same, where the first `header` bytes are not payload.
    #[inline(always)]
    fn reserve_after(
        &mut self,
        peer: usize,
        header: usize,
        len: usize,
    ) -> Result<Option<Reservation<'_>>> {
        let core = self.core.get_mut()?;
        let Some(lane) = core.records.clear_lane(peer) else {
            self.refused = true;
            return core.peers.reach(peer).map(|_| None);
        };
        if len > Self::MAX_RECORD {
            let text = format!("a record has at most {} bytes, not {len}", Self::MAX_RECORD);
            return Err(Error::new(ErrorKind::Limit, text));
        }
        let room = Reservation::new(&mut core.records, &mut core.env.counters, lane, header, len);
        self.refused |= room.is_none();
        Ok(room)
    }

    /// Reserves, fills and commits. False if there was no room.
    #[inline]
    pub fn send(&mut self, peer: usize, label: u64, bytes: &[u8]) -> Result<bool> {
        self.send_parts(peer, label, [bytes, &[]])
    }

    /// The same for a record that is a header and then a payload. A header under 32 bytes does not
    /// count towards the limit of [`Rung::Inline`].
    #[inline(always)]
    pub fn send_parts(&mut self, peer: usize, label: u64, parts: [&[u8]; 2]) -> Result<bool> {
        #[cfg(feature = "sim")]
        crate::sim::before_send();
        let core = self.core.get_mut()?;
        if let Some(lane) = core.records.clear_lane(peer)
            && core.records.is_inline(0)
            && core.records.send_in_slot(lane, kind::USER, &label.to_ne_bytes(), parts)
        {
            core.env.counters.count_sent(Rung::Inline);
            return Ok(true);
        }
        self.send_long(peer, label, parts)
    }

    #[inline(never)]
    fn send_long(&mut self, peer: usize, label: u64, [head, body]: [&[u8]; 2]) -> Result<bool> {
        let header = if head.len() < 32 { head.len() } else { 0 };
        let Some(mut record) = self.reserve_after(peer, header, head.len() + body.len())? else {
            return Ok(false);
        };
        // The peer spins on the first line, so that is written last.
        record.write(head.len(), body);
        record.write(0, head);
        record.commit(label);
        Ok(true)
    }

    /// Releases the current record, makes progress, and returns the next event. It never blocks.
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Event>> {
        self.step().map(|(event, _)| event)
    }

    /// Also says whether anything moved.
    #[inline(always)]
    fn step(&mut self) -> Result<(Option<Event>, bool)> {
        self.release();
        let core = self.core.get_mut()?;
        if let Some(event) = core.env.reports.pop_front() {
            return Ok((Some(translate(core, event)), true));
        }
        let record = match core.poll() {
            Progress::Record(record) => record,
            Progress::Moved => {
                return Ok((core.env.reports.pop_front().map(|it| translate(core, it)), true));
            }
            Progress::Idle => return Ok((None, false)),
        };
        let is_valid = record.kind == kind::USER && record.body.len() <= Self::MAX_RECORD;
        let label = wire::head(&record).ok().filter(|_| is_valid);
        let Some(label) = label else {
            core.records.release(&record);
            core.cut_off(record.lane, Corrupt("it is not a link, or sent a malformed record"));
            return Ok((None, true));
        };
        core.env.counters.count_received(if record.staged { Rung::Staged } else { Rung::Inline });
        self.current = Some(record);
        Ok((Some(Event::Record { peer: core.peers[record.lane].id, label }), true))
    }

    /// Polls until there is an event. It returns `None` when the time is up, and may do so sooner
    /// once a record that found no room could be tried again.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Option<Event>> {
        let mut waiter = Waiter::until(self.core.get()?.env.deadline(timeout));
        #[cfg(feature = "sim")]
        let _call = crate::sim::waiting_in(|| "Link::wait".into());
        loop {
            let (event, moved) = self.step()?;
            let core = self.core.get_mut()?;
            if event.is_some() || !core.carry_on(&mut waiter, moved) {
                return Ok(event);
            }
            if self.refused && (moved || core.records.take_new_room()) {
                self.refused = false;
                return Ok(None);
            }
        }
    }

    /// The bytes of the current record: that of the last event, until it is released.
    #[inline(always)]
    pub fn payload(&self) -> Payload<'_> {
        let current = self.current.as_ref().filter(|_| self.core.get().is_ok());
        Payload(current.map_or(&Mapped::EMPTY, |record| &record.body))
    }

    /// Gives the current record's room back to its sender, without waiting for the next poll.
    #[inline(always)]
    pub fn release(&mut self) {
        if let (Some(record), Ok(core)) = (self.current.take(), self.core.get_mut()) {
            core.records.release(&record);
        }
    }

    /// Lets every peer that is given the key reach a buffer. It is in use until
    /// [`Event::Withdrawn`] comes with `context`.
    pub fn expose(&mut self, buffer: RawBuffer, access: Access, context: u64) -> Result<Exposure> {
        let core = self.core.get_mut()?;
        let (index, key) = lend(core, &buffer, access == Access::ReadWrite, context)
            .and_then(|lent| core.expose(lent, None))?;
        Ok(Exposure { index, key })
    }

    /// Takes an exposed buffer back, without any peer's help. Transfers that are under way fail,
    /// once their claimed copies have ended.
    pub fn withdraw(&mut self, exposure: Exposure) -> Result<()> {
        let core = self.core.get_mut()?;
        if !core.exposures.contains(exposure.index, exposure.key.fixed.generation) {
            return Err(Error::invalid("this exposure belongs to another link"));
        }
        core.end_exposure(exposure.index, None);
        Ok(())
    }

    /// Starts filling `buffer` from `offset` in a peer's exposed buffer.
    ///
    /// # Safety
    /// `key` must be one that a link made, unaltered. `buffer` must be writable, and is in use
    /// until [`Event::Transferred`] comes with `context`.
    pub unsafe fn get(
        &mut self,
        peer: usize,
        key: &Key,
        offset: u64,
        buffer: RawBuffer,
        context: u64,
    ) -> Result<Operation> {
        self.transfer(peer, (key, offset), buffer, false, context)
    }

    /// Starts copying `buffer` to `offset` in a peer's exposed buffer. The event says only that
    /// `buffer` is free; [`flush`](Self::flush) says that the bytes have landed.
    ///
    /// # Safety
    /// `key` must be one that a link made, unaltered. `buffer` is in use until
    /// [`Event::Transferred`] comes with `context`.
    pub unsafe fn put(
        &mut self,
        peer: usize,
        key: &Key,
        offset: u64,
        buffer: RawBuffer,
        context: u64,
    ) -> Result<Operation> {
        if !key.has(Key::WRITABLE) {
            return Err(Error::invalid("that buffer was exposed for reading only"));
        }
        self.transfer(peer, (key, offset), buffer, true, context)
    }

    fn transfer(
        &mut self,
        peer: usize,
        (key, offset): (&Key, u64),
        buffer: RawBuffer,
        put: bool,
        context: u64,
    ) -> Result<Operation> {
        let core = self.core.get_mut()?;
        let (lane, len) = (core.peers.reach(peer)?, buffer.len as u64);
        if core.peers.disowns(lane, key) {
            return Err(Error::invalid(format!(
                "this key is another peer's, not peer {peer}'s; name the peer that exposed the buffer"
            )));
        }
        if offset.checked_add(len).is_none_or(|end| end > key.len()) {
            return Err(Error::invalid(format!(
                "{len} bytes at offset {offset} run past the exposed buffer, which has {}",
                key.len()
            )));
        }
        let lent = lend(core, &buffer, !put, context)?;
        Ok(Operation(core.transfer(lane, (key, offset), lent)))
    }

    /// Withdraws the unclaimed part of a put or a get. Its event comes as usual.
    pub fn cancel(&mut self, operation: Operation) -> Result<()> {
        let why = Error::new(ErrorKind::Cancelled, "the transfer was cancelled");
        self.core.get_mut().map(|core| core.stop_transfer(operation.0, why))
    }

    /// Has [`Event::Flushed`] come once every earlier put to this peer has landed, and every
    /// earlier record can be read there even if this process exits.
    pub fn flush(&mut self, peer: usize, context: u64) -> Result<()> {
        let core = self.core.get_mut()?;
        core.peers.reach(peer).map(|lane| core.transfers.flush(lane, context, &mut core.env))
    }

    /// A descriptor for event loops. See [`arm`](Self::arm).
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.core.get()?.env.port.descriptor().map_err(Error::of_system)
    }

    /// Has the [`descriptor`](Self::descriptor) become readable when there is something to poll
    /// for. Returns the longest that the caller may wait on it, if there is a limit: zero if there
    /// is work already, and short while a GPU copy, which cannot signal, is under way.
    pub fn arm(&mut self) -> Result<Option<Duration>> {
        self.release();
        self.core.get_mut()?.arm_descriptor()
    }
}

#[inline]
fn lend(core: &mut Core, buffer: &RawBuffer, writable: bool, context: u64) -> Result<Lent> {
    let admit = if writable { Gpu::admit_target } else { Gpu::admit };
    Ok(Lent { region: admit(&mut core.gpu, buffer, &core.env)?, writable, context })
}

fn translate(core: &mut Core, report: Report) -> Event {
    let counters = &mut core.env.counters;
    match report {
        Report::Connected(peer) => Event::Connected { peer },
        Report::Lost(peer, error) => Event::Lost { peer, error },
        Report::Withdrawn(context) | Report::OfferEnded(context, _) => Event::Withdrawn { context },
        Report::Flushed(context, result) => Event::Flushed { context, result },
        Report::Put(context, result) => {
            let result = result.map(|it| it.rung()).inspect(|rung| counters.count_sent(*rung));
            Event::Transferred { context, result }
        }
        Report::Got(context, result) => {
            let result = result.map(|it| it.rung()).inspect(|rung| counters.count_received(*rung));
            Event::Transferred { context, result }
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.release();
        if let Some(mut core) = self.core.take() {
            core.begin_closing(&Error::new(ErrorKind::Withdrawn, "the link was closed"));
            core.drain(None);
            core.print_stats();
        }
    }
}

impl std::fmt::Debug for Link {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.identity.debug("Link", f)
    }
}
