//! The receiving side of the rungs that pass through a buffer, and uploads of eager messages.
#![allow(unsafe_code, reason = "writes the caller's buffer")]

use std::ptr::NonNull;
use std::task::{Poll, ready};

use bytemuck::bytes_of;
use nearwire_fallback::piped::{Arrived, Drain, State};
use nearwire_ipc::{Buffer, Extent, Handle, Import, Place, Side};
use nearwire_shm::{Mapped, Memory, Record};

use super::carrier::{Carrier, wide_of};
use super::core::Core;
use super::device::{Job, Purpose};
use super::key::class_of;
use super::transfer::{Phase, Stepped, Transfer};
use super::wire::{self, Checked, Corrupt, Data, Loan, kind};
use crate::{Error, Rung};

/// Where a buffer is worked on, unless the CPU may touch it.
fn gpu_of(buffer: &Buffer) -> Option<Place> {
    buffer.place().filter(|_| !class_of(buffer.kind()).is_host())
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
        let to = (self.buffer.address() + offset) as *mut u8;
        // SAFETY: the caller has given us its buffer to write, and the drain keeps within it.
        unsafe { nearwire_shm::copy(bytes.as_ptr(), to, bytes.len()) };
        self.landed();
    }
}

impl Core {
    #[inline]
    pub(super) fn step_drain(&mut self, transfer: &mut Transfer) -> Stepped {
        while let Some((loan, handle)) = transfer.bounced.pop_front() {
            if self.land_bounced(transfer, &loan, &handle).is_pending() {
                transfer.bounced.push_front((loan, handle));
                return Stepped::Stuck;
            }
        }
        let Phase::Drain(drain) = &transfer.phase else { return Stepped::Ended };
        match drain.state() {
            State::Running => Stepped::Parked,
            State::Done if transfer.rung == Rung::GpuBounce && self.is_lapsing(transfer.lane) => {
                Stepped::Stuck
            }
            State::Done | State::Stopped => Stepped::Ended,
        }
    }

    pub(super) fn on_data(&mut self, record: &Record<Mapped>) -> Checked {
        let Data { id, offset } = wire::head(record)?;
        let Some(mut transfer) = self.take_named(record.lane, id) else { return Ok(()) };
        self.peer_mut(record.lane).heard = true;
        let admitted = transfer.admit(offset, record.body.len() as u64);
        if matches!(admitted, Ok(true)) {
            self.land(&mut transfer, offset, &record.body);
        }
        self.step(transfer);
        admitted.map(drop)
    }

    /// Takes admitted bytes out of memory that is about to be released.
    fn land(&mut self, transfer: &mut Transfer, offset: u64, bytes: &Mapped) {
        let Some(place) = gpu_of(&transfer.buffer) else {
            return transfer.land_on_host(offset, bytes);
        };
        let len = bytes.len() as u64;
        let mut carrier = self
            .take_wide(len)
            .map_or_else(|| Carrier::Private(vec![0; bytes.len()]), Carrier::Wide);
        let sides = [Side::of(&transfer.buffer, offset), self.side_of(&mut carrier, place)];
        let job =
            Job { transfer: transfer.index, purpose: Purpose::Land(Some(carrier)), import: None };
        // SAFETY: the carrier is host memory of ours that is long enough, and the job holds it.
        // The drain keeps within the caller's buffer, and holds that until the job has ended.
        unsafe {
            nearwire_shm::copy(bytes.as_ptr(), sides[1].address() as *mut u8, bytes.len());
            self.copy(transfer.lane, sides, len, place, job);
        }
    }

    pub(super) fn begin_upload(
        &mut self,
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
            None => self.land(transfer, 0, &unsafe { Mapped::new(start, len as usize) }),
            Some(place) => {
                let job =
                    Job { transfer: transfer.index, purpose: Purpose::Land(None), import: None };
                // SAFETY: as above, and the drain holds the caller's buffer.
                unsafe {
                    self.copy(
                        transfer.lane,
                        [Side::of(&buffer, 0), Side::Host(source)],
                        len,
                        place,
                        job,
                    )
                };
            }
        }
        Stepped::Moved
    }

    pub(super) fn on_loan(&mut self, record: &Record<Mapped>) -> Checked {
        let loan: Loan = wire::head(record)?;
        let mut kept = Ok(false);
        if let Some(mut transfer) = self.take_named(record.lane, loan.id) {
            kept = self.land_loan(&mut transfer, &loan, record);
            self.step(transfer);
        }
        if !kept? {
            self.post(record.lane, kind::RETURN, bytes_of(&loan.loan), &[]);
        }
        Ok(())
    }

    /// Returns whether a copy, in flight or to come, keeps the peer's buffer.
    fn land_loan(
        &mut self,
        transfer: &mut Transfer,
        loan: &Loan,
        record: &Record<Mapped>,
    ) -> Checked<bool> {
        let (Loan { offset, len, at, .. }, lane) = (*loan, record.lane);
        let bad = Corrupt("it lent a buffer that it does not have");
        let wide = wide_of(&self.peer(lane).connection.inbox);
        let handle = match wire::body(record, &mut [0; Handle::MAX_BYTES])? {
            [] => None,
            bytes if transfer.rung == Rung::GpuBounce => {
                Handle::decode(bytes).ok().map(Some).ok_or(Corrupt(bad.0))?
            }
            _ => return Err(bad),
        };
        let (room, place) =
            (handle.as_ref().map_or(wide.len() as u64, Handle::len), gpu_of(&transfer.buffer));
        if at.checked_add(len).is_none_or(|end| end > room) || (handle.is_some() && place.is_none())
        {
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
            Some(handle) => transfer.bounced.push_back((*loan, handle)),
            None => {
                let from = self.wide_side(lane, at, place);
                self.copy_loan(transfer, loan, (from, None), place);
            }
        }
        Ok(true)
    }

    /// Opens the peer's bounce buffer for an admitted loan. That waits the first time that it lies
    /// on another GPU.
    fn land_bounced(&mut self, transfer: &mut Transfer, loan: &Loan, handle: &Handle) -> Poll<()> {
        if let (Some(place), None) = (gpu_of(&transfer.buffer), &transfer.ending) {
            match ready!(self.import(transfer.lane, handle, place)) {
                Ok(import) => {
                    let from = Side::Device(import.address() + loan.at);
                    self.copy_loan(transfer, loan, (from, Some(import)), place);
                    return Poll::Ready(());
                }
                Err(cause) => {
                    let for_pair = cause.extent() == Extent::Pair;
                    transfer.copy_failed(Error::of_driver(cause), for_pair);
                }
            }
        }
        transfer.landed();
        self.post(transfer.lane, kind::RETURN, bytes_of(&loan.loan), &[]);
        Poll::Ready(())
    }

    fn copy_loan(
        &mut self,
        transfer: &Transfer,
        loan: &Loan,
        (from, import): (Side, Option<Import>),
        place: Place,
    ) {
        let job = Job { transfer: transfer.index, purpose: Purpose::LandLoan(loan.loan), import };
        let sides = [Side::of(&transfer.buffer, loan.offset), from];
        // SAFETY: `land_loan` has checked both ranges. The drain holds the caller's buffer, and the
        // peer's stays mapped while it has copies in flight.
        unsafe { self.copy(transfer.lane, sides, loan.len, place, job) };
    }
}
