//! The sending side of the rungs that pass through a buffer: `staged` and `gpu-bounce`.
#![allow(unsafe_code, reason = "reads the caller's buffer")]

use bytemuck::bytes_of;
use nearwire_fallback::Rung;
use nearwire_fallback::piped::{Drain, Feed, State};
use nearwire_ipc::{Buffer, Side};
use nearwire_shm::{Full, Mapped, Memory, Record};

use super::carrier::{BOUNCE_UNIT, Carrier, Shortage, WIDE_UNIT, wide_of};
use super::core::Core;
use super::device::{Job, Purpose};
use super::exposure::withdrawn;
use super::key::class_of;
use super::transfer::{Ending, Goal, Phase, Quest, Role, Stepped, Transfer};
use super::wire::{self, Checked, Corrupt, Data, End, Loan, Pipe, TO_OWNER, kind};
use crate::{Error, ErrorKind};

/// Chunks started in one step, so that records and other transfers get their turn.
const BURST: usize = 8;
/// The chunk of GPU memory that goes through the heap when no wide buffer is free.
const PRIVATE_CHUNK: u64 = 64 << 10;

/// The feeds to one peer that are under way at once. Each is stepped in every pass, and more
/// could only wait for the same lane.
const MAX_FEEDS: usize = 64;

/// Whether a feed is among those.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Seniority {
    New,
    Waiting,
    Admitted,
}

/// The buffers that a piped transfer passes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Via {
    /// The staging buffers: small, so that they stay in the processors' caches.
    Narrow,
    /// The wide ones, for GPU memory at either end.
    Wide,
    Bounce,
}

impl Via {
    /// The bytes of each chunk of a message of `len`. Smaller chunks fill the pipe sooner, and
    /// larger ones cost less each.
    fn chunk(self, len: u64) -> u64 {
        match self {
            Self::Narrow => (len / 16).next_power_of_two().clamp(8 << 10, 32 << 10),
            // Each costs the two copy engines about 5 µs.
            Self::Wide => (len / 3).next_multiple_of(WIDE_UNIT).clamp(WIDE_UNIT, 2 << 20),
            // A shared GPU changes process for each one.
            Self::Bounce => 32 * BOUNCE_UNIT,
        }
    }
}

/// # Safety
/// The range must lie in `buffer`, which must be host memory that a caller has given us to read.
unsafe fn bytes<'a>(buffer: &Buffer, offset: u64, len: u64) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts((buffer.address() + offset) as *const u8, len as usize) }
}

impl Core {
    pub(super) fn on_pipe(&mut self, record: &Record<Mapped>) -> Checked {
        let Pipe { id, generation, offset, len, exposure, put, via } = wire::head(record)?;
        let (lane, put) = (record.lane, put != 0);
        let via = [Via::Narrow, Via::Wide, Via::Bounce].get(usize::from(via)).copied();
        let via = via.filter(|_| id & TO_OWNER == 0 && !self.served.contains_key(&(lane, id)));
        let via = via.ok_or(Corrupt("it began a transfer wrongly"))?;
        match self.lend((exposure, generation), (offset, len), put)? {
            Ok(buffer) => {
                let phase = if put {
                    Phase::Drain(Drain::new(len))
                } else {
                    Phase::Feed(Feed::new(len), via)
                };
                let rung = if via == Via::Bounce { Rung::GpuBounce } else { Rung::Staged };
                let mut transfer =
                    Transfer::new(lane, buffer, !put, Role::Owner(exposure as usize), phase);
                (transfer.id, transfer.rung) = (id, rung);
                self.start(transfer);
            }
            Err(why) => {
                let end = End { id, outcome: End::FAILED };
                self.post(lane, kind::END, bytes_of(&end), &wire::encode_error(&why));
            }
        }
        Ok(())
    }

    /// Fails our piped transfers whose exposures have been withdrawn. Their owners say so too, but
    /// only when they next poll.
    pub(super) fn check_gates(&mut self) -> bool {
        let is_shut = |transfer: &Transfer| match (&transfer.role, &transfer.phase) {
            (
                Role::Initiator(Quest { goal: Goal::Remote(key, _), .. }),
                Phase::Drain(_) | Phase::Feed(..),
            ) => transfer.ending.is_none() && !self.is_offered(transfer.lane, key),
            _ => false,
        };
        let shut = self.transfers.iter().filter(|(_, it)| it.as_deref().is_some_and(is_shut));
        let shut: Vec<_> = shut.map(|(index, _)| index).collect();
        shut.iter().for_each(|index| self.stop_at(*index, withdrawn()));
        !shut.is_empty()
    }

    pub(super) fn on_stop(&mut self, record: &Record<Mapped>) -> Checked {
        if let Some(mut transfer) =
            self.take_named(record.lane, wire::head::<u64>(record)? | TO_OWNER)
        {
            transfer.end(Ending::Failed(Error::new(ErrorKind::Withdrawn, "it was stopped")));
            self.step(transfer);
        }
        Ok(())
    }

    pub(super) fn on_end(&mut self, record: &Record<Mapped>) -> Checked {
        let End { id, outcome } = wire::head(record)?;
        let cause =
            (outcome != End::LANDED).then(|| wire::decode_error(record, self.sender(record.lane)));
        let cause = cause.transpose()?;
        let Some(mut transfer) = self.take_named(record.lane, id & !TO_OWNER) else {
            return Ok(());
        };
        let refusable = transfer.rung == Rung::GpuBounce;
        match (cause, &transfer.phase) {
            (None, Phase::Landing) => {
                self.finish(transfer);
                return Ok(());
            }
            (Some(cause), Phase::Feed(..) | Phase::Drain(_) | Phase::Landing) => {
                transfer.end(match outcome {
                    End::REFUSED | End::REFUSED_FOR_PAIR if refusable => {
                        Ending::Refused { cause, for_pair: outcome == End::REFUSED_FOR_PAIR }
                    }
                    _ => Ending::Failed(cause),
                });
            }
            // The answer to an attempt that we have left since.
            _ => {}
        }
        self.step(transfer);
        Ok(())
    }

    pub(super) fn on_return(&mut self, record: &Record<Mapped>) -> Checked {
        let (loan, loans) = (wire::head::<u64>(record)?, &mut self.peer_mut(record.lane).loans);
        let returned = loans.iter().position(|it| it.0 == loan).and_then(|at| loans.remove(at));
        let (_, carrier) = returned.ok_or(Corrupt("it returned a buffer that it did not have"))?;
        self.give_back(record.lane, carrier);
        Ok(())
    }

    pub(super) fn step_feed(&mut self, transfer: &mut Transfer) -> Stepped {
        if transfer.ending.is_none() && !self.admit_feed(transfer) {
            return Stepped::Parked;
        }
        let mut moved = false;
        for _ in 0..BURST {
            if !(self.publish_chunk(transfer) | self.start_chunk(transfer)) {
                break;
            }
            moved = true;
        }
        let Phase::Feed(feed, _) = &mut transfer.phase else { return Stepped::Ended };
        match feed.state() {
            State::Running if moved => Stepped::Moved,
            State::Running => Stepped::Stuck,
            State::Done | State::Stopped => {
                feed.take_buffers().for_each(|carrier| self.give_back(transfer.lane, carrier));
                self.dismiss_feed(transfer);
                Stepped::Ended
            }
        }
    }

    fn admit_feed(&mut self, transfer: &mut Transfer) -> bool {
        let peer = self.peer_mut(transfer.lane);
        if transfer.seniority == Seniority::New && peer.feeds < MAX_FEEDS {
            (peer.feeds, transfer.seniority) = (peer.feeds + 1, Seniority::Admitted);
        } else if transfer.seniority == Seniority::New {
            peer.waiting_feeds.push_back(transfer.index);
            transfer.seniority = Seniority::Waiting;
        }
        transfer.seniority == Seniority::Admitted
    }

    /// Passes the place of a feed that has ended to the next that waits.
    fn dismiss_feed(&mut self, transfer: &mut Transfer) {
        let lane = transfer.lane;
        if std::mem::replace(&mut transfer.seniority, Seniority::New) != Seniority::Admitted {
            return;
        }
        while let Some(index) = self.peer_mut(lane).waiting_feeds.pop_front() {
            // One that was stopped while it waited is still listed.
            if let Some(Some(next)) = self.transfers.get_mut(index)
                && next.lane == lane
                && next.seniority == Seniority::Waiting
            {
                (next.seniority, next.due) = (Seniority::Admitted, true);
                return self.running.push(index);
            }
        }
        self.peer_mut(lane).feeds -= 1;
    }

    /// Tells the peer of the oldest chunk, if that has been filled.
    fn publish_chunk(&mut self, transfer: &mut Transfer) -> bool {
        let (lane, id) = (transfer.lane, transfer.outgoing_id());
        let Phase::Feed(feed, _) = &mut transfer.phase else { return false };
        let Some((offset, len, carrier)) = feed.ready() else { return false };
        let handle = match carrier {
            Carrier::Private(chunk) => {
                let rest = &chunk[chunk.len() - len as usize..];
                let sent = self.send_data(lane, Data { id, offset }, rest);
                feed.published(sent);
                return sent != 0;
            }
            Carrier::Bounce(index, _) => Some(self.device.carriers.bounce_handle(*index).clone()),
            Carrier::Wide(_) => None,
        };
        let loan = Loan { id, offset, len, at: Self::offset_of(carrier), loan: self.next_serial() };
        self.post_with_handle(lane, kind::LOAN, bytes_of(&loan), handle.as_ref());
        self.peer_mut(lane).loans.extend(feed.published(len).map(|carrier| (loan.loan, carrier)));
        true
    }

    /// Sends the start of `bytes` in one record, and returns how many went.
    #[inline]
    fn send_data(&mut self, lane: usize, head: Data, bytes: &[u8]) -> u64 {
        if !self.is_clear(lane) {
            return 0;
        }
        let sent = match self.mailbox.send(lane, kind::DATA, bytes_of(&head), bytes) {
            Err(Full::Staging) => {
                let piece = &bytes[..self.mailbox.max_inline()];
                self.mailbox.send(lane, kind::DATA, bytes_of(&head), piece).map(|_| piece)
            }
            other => other.map(|_| bytes),
        };
        sent.map_or(0, |bytes| bytes.len() as u64)
    }

    /// Begins the next chunk, if there is a buffer for it.
    fn start_chunk(&mut self, transfer: &mut Transfer) -> bool {
        let (Transfer { index, lane, buffer, .. }, id) = (&*transfer, transfer.outgoing_id());
        let (index, lane, buffer) = (*index, *lane, *buffer);
        let Phase::Feed(feed, via) = &mut transfer.phase else { return false };
        let Some((offset, left)) = feed.unstarted() else { return false };
        let place = buffer.place().filter(|_| !class_of(buffer.kind()).is_host());
        let bounce = place.filter(|_| *via == Via::Bounce);
        let mut len = via.chunk(buffer.len()).min(left);
        let taken = match via {
            Via::Narrow => Err(Shortage::None(None)),
            Via::Wide | Via::Bounce => self.take_for(lane, len, bounce),
        };
        let mut carrier = match (taken, place) {
            (Ok(carrier), _) => carrier,
            (Err(Shortage::Wait), _) => return false,
            (Err(Shortage::None(cause)), _) if bounce.is_some() => {
                let in_use = || Error::new(ErrorKind::Limit, "other peers hold the bounce buffer");
                transfer.copy_failed(cause.unwrap_or_else(in_use), false);
                return false;
            }
            (Err(_), _) if !feed.is_clear() => return false,
            (Err(_), Some(_)) => {
                len = PRIVATE_CHUNK.min(left);
                Carrier::Private(vec![0; len as usize])
            }
            (Err(_), None) => {
                let len = Via::Narrow.chunk(buffer.len()).min(left);
                // SAFETY: it is host memory, and the feed keeps within it.
                let sent = self
                    .send_data(lane, Data { id, offset }, unsafe { bytes(&buffer, offset, len) });
                feed.published(sent);
                return sent != 0;
            }
        };
        let Some(place) = place else {
            // SAFETY: as above.
            wide_of(&self.inbox)
                .write(Self::offset_of(&carrier) as usize, unsafe { bytes(&buffer, offset, len) });
            let chunk = feed.filling(len, carrier);
            feed.filled(chunk);
            return true;
        };
        let sides = [self.side_of(&mut carrier, place), Side::of(&buffer, offset)];
        let job = Job {
            transfer: index,
            purpose: Purpose::Fill(feed.filling(len, carrier)),
            import: None,
        };
        // SAFETY: the feed keeps within the caller's buffer and the carrier is long enough. It
        // holds both until the chunk is filled.
        unsafe { self.copy(lane, sides, len, place, job) };
        true
    }
}
