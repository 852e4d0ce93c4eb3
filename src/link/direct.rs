//! The rungs that take one copy: `local`, `kernel-copy` and `gpu-ipc`.
#![allow(unsafe_code, reason = "copies between the two buffers of a transfer")]

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytemuck::bytes_of;
use nearwire_fallback::direct::{Chunks, Direct, Duty, Seen, Step};
use nearwire_fallback::{Choice, Class, Copiers, Route, Routes, Rung};
use nearwire_ipc::{Buffer, Handle, Import, Side};
use nearwire_shm::claim::{self, Entry, NoSeat, Seat};
use nearwire_shm::{Mapped, Record};

use super::core::Core;
use super::device::{Job, Purpose};
use super::exposure::withdrawn;
use super::key::class_of;
use super::peer::Scope;
use super::transfer::{Ending, Goal, Phase, Role, Stepped, Transfer};
use super::wire::{self, Assist, Checked, Corrupt, Refused, kind};
use crate::{Error, ErrorKind, Result};

/// Why a side could not copy, and whether it could not for any buffer of the pair.
type Failure = (Error, bool);

/// The other side's buffer.
#[derive(Debug)]
enum Far {
    /// We do not copy.
    Unreached,
    /// In this process.
    Local(Buffer),
    /// In the peer's host memory, at this address.
    Kernel(u64),
    /// At this offset of the range that a handle names.
    Handle(Arc<Handle>, u64),
}

#[derive(Debug)]
pub(super) struct DirectRun {
    machine: Direct,
    seat: Seat<Mapped>,
    chunks: Chunks,
    len: u64,
    far: Far,
    /// Since when we have left it to the side that has the turn.
    since: Option<Duration>,
    /// Whether it was our own copy that failed.
    failed_here: bool,
}

impl DirectRun {
    fn new(machine: Direct, seat: Seat<Mapped>, chunks: Chunks, len: u64, far: Far) -> Self {
        Self { machine, seat, chunks, len, far, since: None, failed_here: false }
    }

    /// Withdraws what is unclaimed.
    pub fn stop(&mut self) {
        self.machine.stop();
    }

    /// About how many bytes that is.
    pub fn left(&self) -> u64 {
        let unclaimed = self.seat.state().map_or(0, |state| state.unclaimed());
        self.chunks.range(unclaimed).map_or(self.len, |chunk| chunk.start)
    }
}

fn chunks_of(rung: Rung, len: u64) -> Chunks {
    if rung == Rung::KernelCopy { Chunks::shared(len) } else { Chunks::whole(len) }
}

impl Transfer {
    fn claimant(&self) -> claim::Role {
        match self.role {
            Role::Initiator(_) => claim::Role::Initiator,
            Role::Owner(_) => claim::Role::Owner,
        }
    }

    /// Rules out, for this message, the route on which we copy or else that on which the peer does.
    fn exclude(&mut self, ours: bool) {
        if let Role::Initiator(quest) = &mut self.role {
            quest.excluded.add(Route::of(self.rung, self.outbound == ours));
        }
    }
}

impl Core {
    pub(super) fn begin_direct(
        &mut self,
        transfer: &mut Transfer,
        entry: Entry<Mapped>,
        choice: Choice,
    ) -> Result<Stepped> {
        let Transfer { lane, buffer, outbound, rung, .. } = *transfer;
        let Role::Initiator(quest) = &mut transfer.role else { return Ok(Stepped::Ended) };
        let Goal::Remote(key, offset) = &quest.goal else { return Ok(Stepped::Ended) };
        let (ours, theirs) = match (choice.copiers, outbound) {
            (Copiers::Both, _) => (Duty::Always, Duty::Always),
            // We are polling now, so with the turn we need not give the owner a chance.
            (Copiers::Either, _) if self.keeps_turn(lane, outbound) => (Duty::Always, Duty::Never),
            (Copiers::Either, _) => (Duty::OnTurn, Duty::OnTurn),
            (Copiers::Source, false) | (Copiers::Target, true) => (Duty::Never, Duty::Always),
            _ => (Duty::Always, Duty::Never),
        };
        let (address, len) = (key.fixed.address + offset, buffer.len());
        let mut handle = None;
        if rung == Rung::GpuIpc && theirs != Duty::Never {
            handle = self.export(&buffer);
            if handle.is_none() {
                transfer.exclude(false);
                return Ok(Stepped::Moved);
            }
        }
        let far = match (rung, &key.handle) {
            _ if ours == Duty::Never => Far::Unreached,
            (Rung::KernelCopy, _) => Far::Kernel(address),
            (Rung::GpuIpc, Some(handle)) => Far::Handle(handle.clone(), *offset),
            _ if key.end().class == Class::Host => Far::Local(Buffer::host(address, len)),
            _ => match self.device.gpus.classify_device(address, len) {
                Ok(far) => Far::Local(far),
                Err(cause) => {
                    self.note_refusal(
                        lane,
                        outbound,
                        (rung, outbound),
                        Scope::Message,
                        &Error::of_driver(cause),
                    );
                    transfer.exclude(true);
                    return Ok(Stepped::Moved);
                }
            },
        };
        let chunks = chunks_of(rung, len);
        let seat = match entry.sit(self.peer(lane).connection.remote_lane, chunks.count()) {
            Ok(seat) => seat,
            Err(NoSeat::Withdrawn) => return Err(withdrawn()),
            Err(NoSeat::Crowded { ours: true }) => return Ok(Stepped::Stuck),
            // The others may be stopped, and staging needs no seat.
            Err(NoSeat::Crowded { ours: false }) => {
                quest.excluded = Routes::ALL;
                return Ok(Stepped::Moved);
            }
        };
        if theirs != Duty::Never {
            let assist = Assist {
                generation: key.fixed.generation,
                ticket: seat.ticket(),
                offset: *offset,
                len,
                address: buffer.address(),
                exposure: key.fixed.exposure,
                put: outbound.into(),
                rung: rung as u8,
                on_turn: (theirs == Duty::OnTurn).into(),
            };
            self.post_with_handle(lane, kind::ASSIST, bytes_of(&assist), handle.as_ref());
        }
        transfer.phase =
            Phase::Direct(DirectRun::new(Direct::initiator(ours), seat, chunks, len, far));
        // A device copy is only queued. Any other waits for the next pass, so that the peer first
        // hears of every transfer that the records at hand begin.
        Ok(if rung == Rung::GpuIpc { self.step_direct(transfer) } else { Stepped::Moved })
    }

    pub(super) fn on_assist(&mut self, record: &Record<Mapped>) -> Checked {
        let Assist { generation, ticket, offset, len, address, exposure, put, rung, on_turn } =
            wire::head(record)?;
        let (lane, put) = (record.lane, put != 0);
        // If the buffer has been withdrawn, so has the seat been closed.
        let Ok(buffer) = self.lend((exposure, generation), (offset, len), put)? else {
            return Ok(());
        };
        let (limits, rung) = (self.peer(lane).limits, rung_from(rung.into())?);
        let far = match rung {
            _ if !limits.rungs.has(rung) => None,
            Rung::KernelCopy if class_of(buffer.kind()).is_host() => {
                (put || limits.kernel_push).then_some(Far::Kernel(address))
            }
            Rung::GpuIpc if buffer.place().is_some() => {
                let handle = Handle::decode(wire::body(record, &mut [0; Handle::MAX_BYTES])?).ok();
                handle
                    .filter(|handle| handle.len() == len)
                    .map(|handle| Far::Handle(Arc::new(handle), 0))
            }
            _ => None,
        };
        let seat = self.exposures[exposure as usize].entry.seat(lane, ticket);
        let (far, seat) =
            far.zip(seat).ok_or(Corrupt("it asked for a copy that cannot be made"))?;
        let machine = Direct::owner(if on_turn != 0 { Duty::OnTurn } else { Duty::Always });
        let phase = Phase::Direct(DirectRun::new(machine, seat, chunks_of(rung, len), len, far));
        let role = Role::Owner(exposure as usize);
        self.start(Transfer { rung, ..Transfer::new(lane, buffer, !put, role, phase) });
        #[cfg(feature = "sim")]
        crate::sim::end_if_killed();
        Ok(())
    }

    pub(super) fn on_refused(&mut self, record: &Record<Mapped>) -> Checked {
        let Refused { allocation, rung, put, scope } = wire::head(record)?;
        let cause = wire::decode_error(record, self.sender(record.lane))?;
        let scopes = [Scope::Message, Scope::Allocation(allocation), Scope::Pair];
        let scope = *scopes.get(scope as usize).ok_or(Corrupt("a refusal is malformed"))?;
        self.note_refusal(record.lane, put != 0, (rung_from(rung)?, put == 0), scope, &cause);
        Ok(())
    }

    pub(super) fn step_direct(&mut self, transfer: &mut Transfer) -> Stepped {
        let (lane, role) = (transfer.lane, transfer.claimant());
        let other =
            if role == claim::Role::Owner { claim::Role::Initiator } else { claim::Role::Owner };
        let mut stepped = Stepped::Stuck;
        loop {
            let Phase::Direct(run) = &mut transfer.phase else { return stepped };
            let gone = self.peer(lane).gone;
            let seen = run.seat.state().map(|state| Seen {
                unclaimed: state.unclaimed() != 0,
                other_busy: state.is_busy(other),
                closed: state.is_closed(),
                failed: state.has_failed(),
            });
            match run.machine.step(seen, gone) {
                Step::Wait if run.machine.is_copying() => return Stepped::Parked,
                Step::Wait => return stepped,
                Step::Close => {
                    run.seat.close();
                    self.mailbox.notify(lane);
                }
                // One chunk a pass, so that records and other transfers get their turn.
                Step::Claim | Step::ClaimOnTurn if matches!(stepped, Stepped::Moved) => {
                    return stepped;
                }
                Step::ClaimOnTurn if !self.has_turn(lane, &mut run.since) => return stepped,
                Step::Claim | Step::ClaimOnTurn => match self.claim_and_copy(transfer) {
                    Poll::Ready(()) => stepped = Stepped::Moved,
                    Poll::Pending => return stepped,
                },
                _ if role == claim::Role::Owner => return Stepped::Ended,
                end => return self.conclude(transfer, end),
            }
        }
    }

    /// The initiator's end of an attempt.
    fn conclude(&mut self, transfer: &mut Transfer, end: Step) -> Stepped {
        let Phase::Direct(run) = &transfer.phase else { return Stepped::Ended };
        let (failed_here, doubtful) =
            (run.failed_here, transfer.rung == Rung::GpuIpc || end == Step::Over);
        if doubtful && transfer.ending.is_none() && self.is_lapsing(transfer.lane) {
            return Stepped::Stuck;
        }
        run.seat.leave();
        match end {
            _ if transfer.ending.is_some() => {}
            Step::Done => {}
            Step::Failed => {
                transfer.exclude(failed_here);
                transfer.phase = Phase::Choosing;
                return Stepped::Moved;
            }
            _ => transfer.ending = Some(Ending::Failed(withdrawn())),
        }
        Stepped::Ended
    }

    fn claim_and_copy(&mut self, transfer: &mut Transfer) -> Poll<()> {
        let (Transfer { index, lane, buffer, outbound, .. }, role) =
            (&*transfer, transfer.claimant());
        let (index, lane, buffer, outbound) = (*index, *lane, *buffer, *outbound);
        let Phase::Direct(run) = &mut transfer.phase else { return Poll::Pending };
        // Opening can wait for the peer, so it comes before the claim.
        let mut import: Option<Import> = None;
        if let (Far::Handle(handle, _), Some(place)) = (&run.far, buffer.place()) {
            match std::task::ready!(self.import(lane, handle, place)) {
                Ok(opened) => import = Some(opened),
                Err(cause) => {
                    // The peer may have done the copy and freed its buffer since we looked.
                    if run.seat.decline() {
                        let for_pair = cause.is_about_pair();
                        self.copy_refused(transfer, (Error::of_driver(cause), for_pair));
                        self.mailbox.notify(lane);
                    }
                    return Poll::Ready(());
                }
            }
        }
        let Some(chunk) = run.seat.claim(role) else { return Poll::Ready(()) };
        run.machine.set_copying(true);
        let Some(range) = run.chunks.range(chunk) else {
            let cause =
                Error::new(ErrorKind::System, "the claim word names no chunk of the transfer");
            self.chunk_copied(transfer, Err((cause, true)));
            return Poll::Ready(());
        };
        let (near, len) = (Side::of(&buffer, range.start), range.end - range.start);
        let (far, place) = match (&run.far, &import) {
            (Far::Local(far), _) => (Side::of(far, range.start), buffer.place().or(far.place())),
            (Far::Handle(_, offset), Some(import)) => {
                (Side::Device(import.address() + offset + range.start), buffer.place())
            }
            (&Far::Kernel(address), _) => {
                let (line, remote) =
                    (&self.peer(lane).connection.line, address.wrapping_add(range.start));
                // SAFETY: our buffer is host memory that the caller has given us for this
                // direction, the chunk lies within it, and we hold the chunk's claim.
                let copied = unsafe {
                    if outbound {
                        line.write(remote, near.address(), len)
                    } else {
                        line.read(remote, near.address(), len)
                    }
                };
                self.chunk_copied(
                    transfer,
                    copied.map_err(|it| (Error::of_kernel_copy(&it), it.is_about_pair())),
                );
                return Poll::Ready(());
            }
            _ => (near, None),
        };
        let [to, from] = if outbound { [far, near] } else { [near, far] };
        let on_host = [to, from].iter().all(|side| matches!(side, Side::Host(_) | Side::Pinned(_)));
        match place.filter(|_| !on_host) {
            // SAFETY: the chunk lies within both buffers, and our claim keeps them until the job ends.
            Some(place) => unsafe {
                self.copy(
                    lane,
                    [to, from],
                    len,
                    place,
                    Job { transfer: index, purpose: Purpose::Direct, import },
                );
            },
            None => {
                // SAFETY: both are this process's host memory, and we hold the chunk's claim.
                unsafe {
                    std::ptr::copy(
                        from.address() as *const u8,
                        to.address() as *mut u8,
                        len as usize,
                    )
                };
                self.chunk_copied(transfer, Ok(()));
            }
        }
        Poll::Ready(())
    }

    /// Our copy of a claimed chunk has ended.
    pub(super) fn chunk_copied(&mut self, transfer: &mut Transfer, result: Result<(), Failure>) {
        let (role, copied) = (transfer.claimant(), result.is_ok());
        if let Err(failure) = result {
            self.copy_refused(transfer, failure);
        }
        let Phase::Direct(run) = &mut transfer.phase else { return };
        run.machine.set_copying(false);
        run.seat.finish(role, copied);
        // The initiator waits for every claim; the owner only once it wants its buffer back.
        if role == claim::Role::Owner || run.seat.state().is_some_and(|state| state.is_closed()) {
            self.mailbox.notify(transfer.lane);
        }
    }

    /// Counts our own failure, and tells the side that chooses rungs.
    fn copy_refused(&mut self, transfer: &mut Transfer, (cause, for_pair): Failure) {
        let Transfer { lane, outbound, rung, .. } = *transfer;
        let Phase::Direct(run) = &mut transfer.phase else { return };
        run.failed_here = true;
        let (scope, code, allocation) = match &run.far {
            _ if for_pair => (Scope::Pair, 2, 0),
            Far::Handle(handle, _) => {
                (Scope::Allocation(handle.allocation()), 1, handle.allocation())
            }
            _ => (Scope::Message, 0, 0),
        };
        self.note_refusal(lane, outbound, (rung, outbound), scope, &cause);
        if matches!(transfer.role, Role::Owner(_)) {
            let refused =
                Refused { allocation, rung: rung as u16, put: (!outbound).into(), scope: code };
            self.post(lane, kind::REFUSED, bytes_of(&refused), &wire::encode_error(&cause));
        }
    }
}

fn rung_from(code: u16) -> Checked<Rung> {
    Rung::ALL.get(usize::from(code)).copied().ok_or(Corrupt("it named an unknown rung"))
}
