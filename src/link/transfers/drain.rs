//! The receiving side of the rungs that pass through a buffer, and uploads of eager messages.
#![allow(unsafe_code, reason = "writes the caller's buffer")]

use std::ptr::NonNull;
use std::task::{Poll, ready};

use bytemuck::bytes_of;
use nearwire_fallback::piped::{Arrived, Drain, State};
use nearwire_fallback::tuning::Way;
use nearwire_ipc::{Buffer, Extent, Handle, Import, Operand, Place, Side};
use nearwire_shm::{Mapped, Memory, Record};

use super::context::{Cx, Job, Purpose};
use super::transfer::{Phase, Stepped, Transfer};
use crate::link::gpu::pipe_buffers::{PipeBuffer, wide_of};
use crate::link::wire::{self, Checked, Chunk, Corrupt, kind};
use crate::memory::HostBytes;
use crate::{Error, Rung};

/// Where a buffer is worked on, unless the CPU may touch it.
fn gpu_of(buffer: &Buffer) -> Option<Place> {
    buffer.place().filter(|_| HostBytes::of(buffer).is_none())
}

impl Transfer {
    /// Whether bytes that have come are to be copied, which must be followed by `Drain::copied`.
    #[inline]
    fn admit(&mut self, offset: u64, len: u64) -> Checked<bool> {
        let Phase::Drain(drain) = &mut self.phase else { return Ok(false) };
        match drain.arrived(offset, len) {
            Arrived::Copy => Ok(true),
            Arrived::Drop => Ok(false),
            Arrived::OutOfPlace => Err(Corrupt("it sent bytes that are not the next of a message")),
        }
    }

    #[inline]
    fn landed(&mut self) {
        if let Phase::Drain(drain) = &mut self.phase {
            drain.copied();
        }
    }

    /// Copies admitted bytes to a host buffer.
    #[inline]
    fn land_on_host(&mut self, offset: u64, bytes: &Mapped) {
        match HostBytes::of(&self.buffer) {
            Some(host) if self.way() == Some(Way::Streamed) => {
                host.stream_at(offset as usize, bytes)
            }
            Some(host) => host.write_at(offset as usize, bytes),
            None => {}
        }
        self.landed();
    }
}

#[inline]
pub fn step_drain(cx: &mut Cx<'_>, transfer: &mut Transfer) -> Stepped {
    while let Some((chunk, handle)) = transfer.bounced.pop_front() {
        if land_bounced(cx, transfer, &chunk, &handle).is_pending() {
            transfer.bounced.push_front((chunk, handle));
            return Stepped::Stuck;
        }
    }
    let Phase::Drain(drain) = &transfer.phase else { return Stepped::Ended };
    match drain.state() {
        State::Running => Stepped::Parked,
        State::Done if transfer.rung == Rung::GpuBounce && cx.peer.is_lapsing() => Stepped::Stuck,
        State::Done | State::Stopped => Stepped::Ended,
    }
}

/// Takes the bytes in a record's body.
#[inline]
pub fn land_data(cx: &mut Cx<'_>, transfer: &mut Transfer, offset: u64, bytes: &Mapped) -> Checked {
    cx.pair.heard = true;
    if transfer.admit(offset, bytes.len() as u64)? {
        land(cx, transfer, offset, bytes);
    }
    Ok(())
}

/// Takes admitted bytes out of memory that is about to be released.
fn land(cx: &mut Cx<'_>, transfer: &mut Transfer, offset: u64, bytes: &Mapped) {
    let Some(place) = gpu_of(&transfer.buffer) else {
        return transfer.land_on_host(offset, bytes);
    };
    let len = bytes.len() as u64;
    let mut piped = cx
        .gpu
        .pipe_buffers
        .take_wide(len, cx.env)
        .map_or_else(|| PipeBuffer::Private(vec![0; bytes.len()]), PipeBuffer::Wide);
    let via = cx.gpu.pipe_buffers.side_of(&mut piped, place, cx.env);
    let job = Job { transfer: transfer.index, purpose: Purpose::Land(Some(piped)), import: None };
    // SAFETY: the pipe buffer is host memory of ours that is long enough, and the job holds it.
    // The drain keeps within the caller's buffer, and holds that until the job has ended.
    unsafe {
        nearwire_shm::copy(bytes.as_ptr(), via.address() as *mut u8, bytes.len());
        cx.copy([Operand::of(&transfer.buffer, offset), via.into()], len, place, job);
    }
}

pub fn begin_upload(
    cx: &mut Cx<'_>,
    transfer: &mut Transfer,
    source: u64,
    pinned: bool,
) -> Stepped {
    let (buffer, len) = (transfer.buffer, transfer.buffer.len());
    let Some(start) = NonNull::new(source as *mut u8).filter(|_| len != 0) else {
        return Stepped::Ended;
    };
    let mut drain = Drain::new(len);
    drain.arrived(0, len);
    transfer.phase = Phase::Drain(drain);
    match gpu_of(&buffer).filter(|_| !pinned) {
        // SAFETY: whoever began the upload keeps the bytes there until it has ended.
        None => land(cx, transfer, 0, &unsafe { Mapped::new(start, len as usize) }),
        Some(place) => {
            let job = Job { transfer: transfer.index, purpose: Purpose::Land(None), import: None };
            // SAFETY: as above, and the drain holds the caller's buffer.
            unsafe {
                cx.copy([Operand::of(&buffer, 0), Side::Host(source).into()], len, place, job)
            };
        }
    }
    Stepped::Moved
}

/// Returns whether a copy, in flight or to come, keeps the peer's buffer.
pub fn land_chunk(
    cx: &mut Cx<'_>,
    transfer: &mut Transfer,
    chunk: &Chunk,
    record: &Record<Mapped>,
) -> Checked<bool> {
    let (Chunk { offset, len, at, .. }, lane) = (*chunk, record.lane);
    let bad = Corrupt("it lent a buffer that it does not have");
    let wide = wide_of(&cx.peer.inbox);
    let handle = match wire::body(record, &mut [0; Handle::MAX_BYTES])? {
        [] => None,
        bytes if transfer.rung == Rung::GpuBounce => {
            Handle::decode(bytes).ok().map(Some).ok_or(Corrupt(bad.0))?
        }
        _ => return Err(bad),
    };
    let (room, place) =
        (handle.as_ref().map_or(wide.len() as u64, Handle::len), gpu_of(&transfer.buffer));
    if at.checked_add(len).is_none_or(|end| end > room) || (handle.is_some() && place.is_none()) {
        return Err(bad);
    }
    if !transfer.admit(offset, len)? {
        return Ok(false);
    }
    let Some(place) = place else {
        transfer.land_on_host(offset, &wide.slice(at as usize, len as usize));
        return Ok(false);
    };
    match handle {
        Some(handle) => transfer.bounced.push_back((*chunk, handle)),
        None => {
            let from = cx.gpu.pipe_buffers.wide_side((lane, cx.peer.inbox), at, place, cx.env);
            copy_chunk(cx, transfer, chunk, (from, None), place);
        }
    }
    Ok(true)
}

/// Opens the peer's bounce buffer for an admitted chunk. That waits the first time that it lies
/// on another GPU.
fn land_bounced(
    cx: &mut Cx<'_>,
    transfer: &mut Transfer,
    chunk: &Chunk,
    handle: &Handle,
) -> Poll<()> {
    if let (Some(place), None) = (gpu_of(&transfer.buffer), &transfer.ending) {
        match ready!(cx.gpu.import(cx.peer, handle, place, cx.env)) {
            Ok(import) => {
                let from = Side::Device(import.address() + chunk.at);
                copy_chunk(cx, transfer, chunk, (from, Some(import)), place);
                return Poll::Ready(());
            }
            Err(cause) => {
                let for_pair = cause.extent() == Extent::Pair;
                transfer.copy_failed(Error::of_driver(cause), for_pair);
            }
        }
    }
    transfer.landed();
    cx.records.post(transfer.lane, kind::RETURN, bytes_of(&chunk.number), &[]);
    Poll::Ready(())
}

fn copy_chunk(
    cx: &mut Cx<'_>,
    transfer: &Transfer,
    chunk: &Chunk,
    (from, import): (Side, Option<Import>),
    place: Place,
) {
    let job = Job { transfer: transfer.index, purpose: Purpose::LandChunk(chunk.number), import };
    let sides = [Operand::of(&transfer.buffer, chunk.offset), from.into()];
    // SAFETY: `land_chunk` has checked both ranges. The drain holds the caller's buffer, and the
    // peer's stays mapped while it has copies in flight.
    unsafe { cx.copy(sides, chunk.len, place, job) };
}
