//! The rungs that take one copy: `local`, `shared-heap`, `kernel-copy` and `gpu-ipc`.
#![allow(unsafe_code, reason = "copies between the two buffers of a transfer")]

use std::task::Poll;
use std::time::Duration;

use bytemuck::bytes_of;
use nearwire_fallback::direct::{Chunks, Direct, Seen, Step};
use nearwire_fallback::{Class, Route, Rung};
use nearwire_ipc::{Buffer, Extent, Hold, Import, Operand};
use nearwire_layout::{End, blocks};
use nearwire_shm::claim::{self, Seat};
use nearwire_shm::{Mapped, Stretch, Stretches};

use super::context::{Cx, Job, Purpose};
use super::far::{Far, Reach, imported};
use super::far_heap::Failure;
use super::refusals::RefusalExtent;
use super::transfer::{Ending, Phase, Role, Stepped, Transfer};
use crate::link::exposures::withdrawn;
use crate::link::key::class_of;
use crate::link::records::Records;
use crate::link::wire::{self, Refused, kind};
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub struct DirectRun {
    machine: Direct,
    seat: Seat<Mapped>,
    chunks: Chunks,
    len: u64,
    pub far: Far,
    /// Since when we have left it to the side that has the copying role.
    since: Option<Duration>,
    /// Whether it was our own copy that failed.
    pub failed_here: bool,
    /// On our buffer, if the owner has been sent a handle to it.
    pub hold: Hold,
}

impl DirectRun {
    pub fn new(machine: Direct, seat: Seat<Mapped>, chunks: Chunks, len: u64, far: Far) -> Self {
        Self {
            machine,
            seat,
            chunks,
            len,
            far,
            since: None,
            failed_here: false,
            hold: Hold::default(),
        }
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

impl Transfer {
    fn claimant(&self) -> claim::Role {
        match self.role {
            Role::Initiator(_) => claim::Role::Initiator,
            Role::Owner(_) => claim::Role::Owner,
        }
    }

    /// Rules out, for this message, the route on which we copy or else that on which the peer does.
    pub fn exclude(&mut self, ours: bool) {
        if let Role::Initiator(initiator) = &mut self.role {
            initiator.excluded.add(Route::of(self.rung, self.outbound == ours));
        }
    }
}

pub fn step_direct(cx: &mut Cx<'_>, transfer: &mut Transfer) -> Stepped {
    let (lane, role) = (transfer.lane, transfer.claimant());
    let other =
        if role == claim::Role::Owner { claim::Role::Initiator } else { claim::Role::Owner };
    let mut stepped = Stepped::Stuck;
    loop {
        let Phase::Direct(run) = &mut transfer.phase else { return stepped };
        let gone = cx.peer.gone;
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
                cx.records.notify(lane);
            }
            // One chunk a pass, so that records and other transfers get their turn.
            Step::Claim | Step::ClaimOnTurn if matches!(stepped, Stepped::Moved) => {
                return stepped;
            }
            Step::ClaimOnTurn if !cx.gpu.role.take_if_lain(lane, &mut run.since, cx.env) => {
                return stepped;
            }
            Step::Claim | Step::ClaimOnTurn => match claim_and_copy(cx, transfer) {
                Poll::Ready(()) => stepped = Stepped::Moved,
                Poll::Pending => return stepped,
            },
            _ if role == claim::Role::Owner => return Stepped::Ended,
            end => return conclude(cx, transfer, end),
        }
    }
}

/// The initiator's end of an attempt.
fn conclude(cx: &mut Cx<'_>, transfer: &mut Transfer, end: Step) -> Stepped {
    let Phase::Direct(run) = &transfer.phase else { return Stepped::Ended };
    let (failed_here, doubtful) =
        (run.failed_here, transfer.rung == Rung::GpuIpc || end == Step::Over);
    if doubtful && transfer.ending.is_none() && cx.peer.is_lapsing() {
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

/// Maps or imports the other side's buffer, where that is needed.
#[inline]
fn open_far(
    cx: &mut Cx<'_>,
    near: &Buffer,
    far: &mut Far,
) -> Poll<Result<Option<Import>, Failure>> {
    match (&far.reach, near.place()) {
        (&Reach::Heap(segment), _) => {
            let ((address, cursor), len) = (far.end, near.len());
            let here = cx.pair.heap.locate(cx.peer, segment, address, cursor.span(len), cx.env);
            far.reach = Reach::Local(Buffer::host_at((std::task::ready!(here)?, cursor), len));
            Poll::Ready(Ok(None))
        }
        (Reach::Handle(handle), Some(place)) => {
            cx.gpu.import(cx.peer, handle, place, cx.env).map_ok(Some).map_err(|cause| {
                let extent = cause.extent();
                (Error::of_driver(cause), extent)
            })
        }
        _ => Poll::Ready(Ok(None)),
    }
}

/// A local copy opens no handle, so nothing else would prove the path between two GPUs.
fn classify_far(cx: &Cx<'_>, near: &Buffer, end: End) -> Result<Buffer, nearwire_ipc::Error> {
    let gpus = cx.gpu.driver();
    let far = gpus.classify_at(end, near.len(), true)?;
    let place = near.place().filter(|_| class_of(far.kind()) == Class::Device);
    place.map_or(Ok(()), |place| gpus.check_reach(place, &far)).map(|()| far)
}

fn claim_and_copy(cx: &mut Cx<'_>, transfer: &mut Transfer) -> Poll<()> {
    let (Transfer { index, lane, buffer, outbound, .. }, role) = (&*transfer, transfer.claimant());
    let (index, lane, buffer, outbound) = (*index, *lane, *buffer, *outbound);
    let Phase::Direct(run) = &mut transfer.phase else { return Poll::Pending };
    // Opening can wait for the peer, so it comes before the claim.
    let import = match std::task::ready!(open_far(cx, &buffer, &mut run.far)) {
        Ok(import) => import,
        Err(failure) => {
            // The peer may have done the copy and freed its buffer since we looked.
            if run.seat.decline() {
                copy_refused(cx, transfer, failure);
                cx.records.notify(lane);
            }
            return Poll::Ready(());
        }
    };
    let Some(chunk) = run.seat.claim(role) else { return Poll::Ready(()) };
    run.machine.set_copying(true);
    let Some(range) = run.chunks.range(chunk) else {
        let cause = Error::new(ErrorKind::System, "the claim word names no chunk of the transfer");
        chunk_copied(cx, transfer, Err((cause, Extent::Pair)));
        return Poll::Ready(());
    };
    if let Reach::Unclassified = run.far.reach {
        match classify_far(cx, &buffer, run.far.end) {
            Ok(far) => run.far.reach = Reach::Local(far),
            Err(cause) => {
                chunk_copied(cx, transfer, Err((Error::of_driver(cause), Extent::Moment)));
                return Poll::Ready(());
            }
        }
    }
    let (near, len) = (Operand::of(&buffer, range.start), range.end - range.start);
    let (far, place) = match (&run.far.reach, &import) {
        (Reach::Local(far), _) => (Operand::of(far, range.start), buffer.place().or(far.place())),
        (Reach::Handle(handle), Some(import)) => {
            (imported(import, handle, run.far.end, range.start), buffer.place())
        }
        (Reach::Kernel, _) => {
            let ends = [near.end(), run.far.end.1.after(run.far.end.0, range.start)];
            // SAFETY: our buffer is host memory that the caller has given us for this
            // direction, the chunk lies within it, and we hold the chunk's claim.
            let copied = unsafe { copy_by_kernel(cx, ends, len, outbound) };
            chunk_copied(cx, transfer, copied);
            return Poll::Ready(());
        }
        _ => (near, None),
    };
    let [to, from] = if outbound { [far, near] } else { [near, far] };
    match place.filter(|_| !(to.0.is_on_host() && from.0.is_on_host())) {
        // SAFETY: the chunk lies within both buffers, and our claim keeps them until the job ends.
        Some(place) => unsafe {
            cx.copy(
                [to, from],
                len,
                place,
                Job { transfer: index, purpose: Purpose::Direct, import },
            );
        },
        None => {
            // SAFETY: both are host memory that this process maps, and we hold the chunk's claim.
            unsafe { crate::memory::copy([to.end(), from.end()], len) };
            chunk_copied(cx, transfer, Ok(()));
        }
    }
    Poll::Ready(())
}

/// The first end is ours, and the second the peer's.
///
/// # Safety
/// That of [`Line::write`](nearwire_shm::Line::write) if `outbound`, and otherwise of `read`.
unsafe fn copy_by_kernel(
    cx: &Cx<'_>,
    ends: [End; 2],
    len: u64,
    outbound: bool,
) -> Result<(), Failure> {
    let (line, stretch) =
        (&cx.peer.connection.line, |[local, remote]: [u64; 2], len| Stretch { remote, local, len });
    let stretches: Stretches<'_> = match ends.iter().all(|end| end.1.is_contiguous()) {
        true => &mut std::iter::once(stretch(ends.map(|end| end.0), len)),
        false => {
            &mut blocks(ends, len).flat_map(|it| it.each_row().map(move |at| stretch(at, it.width)))
        }
    };
    // SAFETY: the caller's promise.
    let copied = unsafe { if outbound { line.write(stretches) } else { line.read(stretches) } };
    copied.map_err(|it| {
        let extent = if it.is_about_pair() { Extent::Pair } else { Extent::Moment };
        (Error::of_kernel_copy(&it), extent)
    })
}

/// Our copy of a claimed chunk has ended.
pub fn chunk_copied(cx: &mut Cx<'_>, transfer: &mut Transfer, result: Result<(), Failure>) {
    let (role, copied) = (transfer.claimant(), result.is_ok());
    if let Err(failure) = result {
        copy_refused(cx, transfer, failure);
    }
    let Phase::Direct(run) = &mut transfer.phase else { return };
    run.machine.set_copying(false);
    run.seat.finish(role, copied);
    // The initiator waits for every claim; the owner only once it wants its buffer back.
    if role == claim::Role::Owner || run.seat.state().is_some_and(|state| state.is_closed()) {
        cx.records.notify(transfer.lane);
    }
}

/// Counts our own failure, and tells the side that chooses rungs.
fn copy_refused(cx: &mut Cx<'_>, transfer: &mut Transfer, (cause, extent): Failure) {
    let Transfer { lane, outbound, rung, .. } = *transfer;
    let Phase::Direct(run) = &mut transfer.phase else { return };
    run.failed_here = true;
    let (scope, code, allocation) = match &run.far.reach {
        _ if extent == Extent::Pair => (RefusalExtent::Pair, 2, 0),
        Reach::Handle(handle) if extent == Extent::Allocation => {
            (RefusalExtent::Allocation(handle.allocation()), 1, handle.allocation())
        }
        _ => (RefusalExtent::Message, 0, 0),
    };
    cx.note_refusal(outbound, (rung, outbound), scope, &cause);
    if matches!(transfer.role, Role::Owner(_)) {
        let refused =
            Refused { allocation, rung: rung as u16, put: (!outbound).into(), scope: code };
        cx.records.post(lane, kind::REFUSED, bytes_of(&refused), &wire::encode_error(&cause));
    }
}

/// Ends a get whose initiator has claimed and copied all of it as one chunk.
#[inline]
pub fn finish_alone(seat: &Seat<Mapped>, lane: usize, records: &mut Records) {
    seat.finish(claim::Role::Initiator, true);
    // An owner that wants its buffer back may be asleep.
    if seat.state().is_none_or(|state| state.is_closed()) {
        records.notify(lane);
    }
    seat.leave();
}
