//! The sending side of the rungs that pass through a buffer: `staged` and `gpu-bounce`.
#![allow(unsafe_code, reason = "queues copies from the caller's buffer")]

use bytemuck::bytes_of;
use nearwire_fallback::Rung;
use nearwire_fallback::piped::{Drain, Feed, State};
use nearwire_ipc::Operand;
use nearwire_layout::Cursor;

use super::context::{Cx, Job, Purpose};
use super::transfer::{Phase, Role, Stepped, Transfer};
use crate::link::gpu::pipe_buffers::{BOUNCE_UNIT, PipeBuffer, Shortage, WIDE_UNIT};
use crate::link::key::encode_reach;
use crate::link::wire::{self, Checked, Chunk, Corrupt, Data, End, Pipe, TO_OWNER, kind};
use crate::memory::HostBytes;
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
pub enum Admission {
    New,
    Waiting,
    Admitted,
}

/// The buffers that a piped transfer passes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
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
            Self::Narrow => (len / 16).next_power_of_two().clamp(16 << 10, 32 << 10),
            // Each costs the two copy engines as long as 192 KiB take to cross the bus, and the pipe
            // fills in the time of one. The square root makes the sum of those least.
            Self::Wide => {
                let chunks = (len / (192 << 10)).isqrt().max(1);
                len.div_ceil(chunks).next_multiple_of(WIDE_UNIT).min(2 << 20)
            }
            // A shared GPU changes process for each one.
            Self::Bounce => 32 * BOUNCE_UNIT,
        }
    }
}

/// The owner's side of the transfer, unless it has been refused. `is_served` says whether its id is
/// in use already.
pub fn on_pipe(cx: &mut Cx<'_>, pipe: Pipe, is_served: bool) -> Checked<Option<Box<Transfer>>> {
    let Pipe { id, generation, offset, len, exposure, put, via } = pipe;
    let (lane, put) = (cx.peer.lane, put != 0);
    let via = [Via::Narrow, Via::Wide, Via::Bounce].get(usize::from(via)).copied();
    let via = via.filter(|_| id & TO_OWNER == 0 && !is_served);
    let via = via.ok_or(Corrupt("it began a transfer wrongly"))?;
    match cx.exposures.lend((exposure, generation), (offset, len), put, &cx.gpu.fences)? {
        Ok(buffer) => {
            let phase =
                if put { Phase::Drain(Drain::new(len)) } else { Phase::Feed(Feed::new(len), via) };
            let rung = if via == Via::Bounce { Rung::GpuBounce } else { Rung::Staged };
            let mut transfer =
                Transfer::new(lane, buffer, !put, Role::Owner(exposure as usize), phase);
            (transfer.id, transfer.rung) = (id, rung);
            Ok(Some(transfer))
        }
        Err(why) => {
            let end = End { id, outcome: End::FAILED };
            cx.records.post(lane, kind::END, bytes_of(&end), &wire::encode_error(&why));
            Ok(None)
        }
    }
}

pub fn step_feed(cx: &mut Cx<'_>, transfer: &mut Transfer) -> Stepped {
    if transfer.ending.is_none() && !admit_feed(cx, transfer) {
        return Stepped::Parked;
    }
    if transfer.ending.is_none() && transfer.is_unasked() {
        if matches!(&transfer.phase, Phase::Feed(feed, _) if feed.is_clear()) {
            start_chunk(cx, transfer);
        }
        return Stepped::Parked;
    }
    let mut moved = false;
    for _ in 0..BURST {
        if !(publish_chunk(cx, transfer) | start_chunk(cx, transfer)) {
            break;
        }
        moved = true;
    }
    let Phase::Feed(feed, _) = &mut transfer.phase else { return Stepped::Ended };
    match feed.state() {
        State::Running if moved => Stepped::Moved,
        State::Running => Stepped::Stuck,
        State::Done | State::Stopped => {
            feed.take_buffers()
                .for_each(|piped| cx.gpu.pipe_buffers.give_back(transfer.lane, piped));
            Stepped::Ended
        }
    }
}

fn admit_feed(cx: &mut Cx<'_>, transfer: &mut Transfer) -> bool {
    let pair = &mut *cx.pair;
    if transfer.admission == Admission::New && pair.feeds < MAX_FEEDS {
        (pair.feeds, transfer.admission) = (pair.feeds + 1, Admission::Admitted);
    } else if transfer.admission == Admission::New {
        pair.waiting_feeds.push_back(transfer.index);
        transfer.admission = Admission::Waiting;
    }
    transfer.admission == Admission::Admitted
}

/// Tells the peer of the oldest chunk, if that has been filled.
fn publish_chunk(cx: &mut Cx<'_>, transfer: &mut Transfer) -> bool {
    let (lane, id) = (transfer.lane, transfer.outgoing_id());
    let Phase::Feed(feed, _) = &mut transfer.phase else { return false };
    let Some((offset, len, piped)) = feed.ready() else { return false };
    let handle = match piped {
        PipeBuffer::Private(chunk) => {
            let rest = &chunk[chunk.len() - len as usize..];
            let sent = cx.records.send_data(lane, Data { id, offset }, rest);
            feed.published(sent);
            return sent != 0;
        }
        PipeBuffer::Bounce(index, _) => Some(cx.gpu.pipe_buffers.bounce_handle(*index)),
        PipeBuffer::Wide(_) => None,
    };
    let chunk = Chunk { id, offset, len, at: piped.offset(), number: cx.env.next_serial() };
    cx.records.post(
        lane,
        kind::CHUNK,
        bytes_of(&chunk),
        &encode_reach(&[], Cursor::CONTIGUOUS, handle),
    );
    if let Some(piped) = feed.published(len) {
        cx.gpu.pipe_buffers.lend(lane, chunk.number, piped);
    }
    true
}

/// Begins the next chunk, if there is a buffer for it.
fn start_chunk(cx: &mut Cx<'_>, transfer: &mut Transfer) -> bool {
    let (Transfer { index, lane, buffer, .. }, id) = (&*transfer, transfer.outgoing_id());
    let (index, lane, buffer) = (*index, *lane, *buffer);
    let Phase::Feed(feed, via) = &mut transfer.phase else { return false };
    let Some((offset, left)) = feed.unstarted() else { return false };
    let host = HostBytes::of(&buffer);
    let place = buffer.place().filter(|_| host.is_none());
    let bounce = place.filter(|_| *via == Via::Bounce);
    let mut len = via.chunk(buffer.len()).min(left);
    let taken = match via {
        Via::Narrow => Err(Shortage::None(None)),
        Via::Wide | Via::Bounce => cx.gpu.pipe_buffers.take_for(lane, len, bounce, cx.env),
    };
    let mut piped = match (taken, host) {
        (Ok(piped), _) => piped,
        (Err(Shortage::Wait), _) => return false,
        (Err(Shortage::None(cause)), _) if bounce.is_some() => {
            let in_use = || Error::new(ErrorKind::Limit, "other peers hold the bounce buffer");
            transfer.copy_failed(cause.unwrap_or_else(in_use), false);
            return false;
        }
        (Err(_), _) if !feed.is_clear() => return false,
        (Err(_), None) => {
            len = PRIVATE_CHUNK.min(left);
            PipeBuffer::Private(vec![0; len as usize])
        }
        (Err(_), Some(host)) => {
            let len = Via::Narrow.chunk(buffer.len()).min(left);
            let bytes = host.slice(offset as usize, len as usize);
            let sent = cx.records.send_data(lane, Data { id, offset }, bytes);
            feed.published(sent);
            return sent != 0;
        }
    };
    let Some(place) = place else {
        host.inspect(|it| {
            cx.gpu.pipe_buffers.fill(&piped, it.slice(offset as usize, len as usize))
        });
        let chunk = feed.filling(len, piped);
        feed.filled(chunk);
        return true;
    };
    let sides = [
        cx.gpu.pipe_buffers.side_of(&mut piped, place, cx.env).into(),
        Operand::of(&buffer, offset),
    ];
    let job =
        Job { transfer: index, purpose: Purpose::Fill(feed.filling(len, piped)), import: None };
    // SAFETY: the feed keeps within the caller's buffer and the pipe buffer is long enough. It
    // holds both until the chunk is filled.
    unsafe { cx.copy(sides, len, place, job) };
    true
}
