//! Setting a direct transfer up, on each side.

use bytemuck::bytes_of;
use nearwire_fallback::direct::{Chunks, Direct, Duty};
use nearwire_fallback::{Choice, Copiers, Routes, Rung};
use nearwire_shm::claim::{Entry, NoSeat};
use nearwire_shm::{Mapped, Memory, Record};

use super::at_once::AT_ONCE;
use super::context::Cx;
use super::direct::{DirectRun, step_direct};
use super::far::{Far, Reach};
use super::refusals::RefusalExtent;
use super::transfer::{OtherEnd, Phase, Role, Stepped, Transfer};
use crate::Result;
use crate::link::exposures::withdrawn;
use crate::link::gpu::role::STREAM_WINDOW;
use crate::link::key::{Key, Segment, class_of, decode_reach, encode_reach};
use crate::link::wire::{self, Assist, Checked, Corrupt, Refused, kind};

pub fn begin_direct(
    cx: &mut Cx<'_>,
    transfer: &mut Transfer,
    entry: Entry<Mapped>,
    choice: Choice,
) -> Result<Stepped> {
    let Transfer { lane, buffer, outbound, rung, .. } = *transfer;
    let Role::Initiator(initiator) = &mut transfer.role else { return Ok(Stepped::Ended) };
    let OtherEnd::Remote(key, offset) = &initiator.other_end else { return Ok(Stepped::Ended) };
    let is_streaming =
        !outbound && cx.pair.transfers > STREAM_WINDOW && !cx.exposures.has_offers_to(lane);
    let (ours, theirs) = match (choice.copiers, outbound) {
        (Copiers::Both, _) => (Duty::Always, Duty::Always),
        // We are polling now, so with the role we need not give the owner a chance.
        (Copiers::Either, _) if cx.gpu.role.keep(lane, is_streaming) => (Duty::Always, Duty::Never),
        (Copiers::Either, _) => (Duty::OnTurn, Duty::OnTurn),
        (Copiers::Source, false) | (Copiers::Target, true) => (Duty::Never, Duty::Always),
        _ => (Duty::Always, Duty::Never),
    };
    let len = buffer.len();
    let (mut handle, mut hold) = (None, None);
    if rung == Rung::GpuIpc && theirs != Duty::Never {
        (handle, hold) = cx.gpu.export(&buffer, cx.env).unzip();
        if handle.is_none() {
            transfer.exclude(false);
            return Ok(Stepped::Moved);
        }
    }
    let far = Far::of(key, (*offset, len), (ours != Duty::Never).then_some(rung));
    let solitary = cx.pair.transfers == 1;
    let chunks = match (rung, theirs) {
        (Rung::SharedHeap | Rung::KernelCopy, Duty::Never) => Chunks::alone(len),
        _ => shared_chunks(rung, len, solitary),
    };
    let seat = match entry.sit(cx.peer.connection.remote_lane, chunks.count()) {
        Ok(seat) => seat,
        Err(NoSeat::Withdrawn) => return Err(withdrawn()),
        Err(NoSeat::Crowded { ours: true }) => return Ok(Stepped::Stuck),
        // The others may be stopped, and staging needs no seat.
        Err(NoSeat::Crowded { ours: false }) => {
            initiator.excluded = Routes::ALL;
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
            flags: (u8::from(theirs == Duty::OnTurn) * Assist::ON_TURN)
                | (u8::from(solitary) * Assist::SOLITARY)
                | (u8::from(!buffer.cursor().is_contiguous()) * Assist::HAS_LAYOUT),
            segment: Segment::of(&buffer),
        };
        let body = encode_reach(&[], buffer.cursor(), handle.as_ref());
        cx.records.post(lane, kind::ASSIST, bytes_of(&assist), &body);
    }
    let mut run = DirectRun::new(Direct::initiator(ours), seat, chunks, len, far);
    run.hold = hold.unwrap_or_default();
    transfer.phase = Phase::Direct(run);
    // A device copy is only queued. A shared one waits for the next pass, so that the peer
    // first hears of every transfer that the records at hand begin.
    Ok(if rung == Rung::GpuIpc || theirs == Duty::Never && len <= AT_ONCE {
        step_direct(cx, transfer)
    } else {
        Stepped::Moved
    })
}

/// The owner's side of the transfer, unless its buffer has been withdrawn.
pub fn on_assist(cx: &Cx<'_>, record: &Record<Mapped>) -> Checked<Option<Box<Transfer>>> {
    let Assist { generation, ticket, offset, len, address, exposure, put, rung, flags, segment } =
        wire::head(record)?;
    let (lane, put) = (record.lane, put != 0);
    // If the buffer has been withdrawn, so has the seat been closed.
    let Ok(buffer) =
        cx.exposures.lend((exposure, generation), (offset, len), put, &cx.gpu.fences)?
    else {
        return Ok(None);
    };
    let (limits, rung) = (cx.peer.limits, rung_from(rung.into())?);
    let (has_layout, impossible) =
        (flags & Assist::HAS_LAYOUT != 0, "it asked for a copy that cannot be made");
    let (layout, handle) = match record.body.is_empty() && !has_layout {
        true => (None, None),
        false => {
            decode_reach(wire::body(record, &mut [0; Key::MAX_BYTES])?, has_layout, (address, len))
                .ok_or(Corrupt(impossible))?
        }
    };
    let reach = match rung {
        _ if !limits.rungs.has(rung) => None,
        Rung::KernelCopy if class_of(buffer.kind()).is_host() => {
            (put || limits.kernel_push).then_some(Reach::Kernel)
        }
        Rung::SharedHeap if class_of(buffer.kind()).is_host() => Reach::heap(segment),
        Rung::GpuIpc if buffer.place().is_some() => handle.map(Reach::Handle),
        _ => None,
    };
    let seat = cx.exposures.entry(exposure as usize).seat(lane, ticket);
    let (reach, seat) = reach.zip(seat).ok_or(Corrupt(impossible))?;
    let far = Far::new(reach, address, layout);
    let machine =
        Direct::owner(if flags & Assist::ON_TURN != 0 { Duty::OnTurn } else { Duty::Always });
    let phase = Phase::Direct(DirectRun::new(
        machine,
        seat,
        shared_chunks(rung, len, flags & Assist::SOLITARY != 0),
        len,
        far,
    ));
    let role = Role::Owner(exposure as usize);
    let mut transfer = Transfer::new(lane, buffer, !put, role, phase);
    transfer.rung = rung;
    Ok(Some(transfer))
}

pub fn on_refused(cx: &mut Cx<'_>, record: &Record<Mapped>) -> Checked {
    let Refused { allocation, rung, put, scope } = wire::head(record)?;
    let cause = wire::decode_error(record, cx.peer.id)?;
    let scopes =
        [RefusalExtent::Message, RefusalExtent::Allocation(allocation), RefusalExtent::Pair];
    let scope = *scopes.get(scope as usize).ok_or(Corrupt("a refusal is malformed"))?;
    cx.note_refusal(put != 0, (rung_from(rung)?, put == 0), scope, &cause);
    Ok(())
}

/// How a transfer is cut when its owner is asked to copy. The owner starts later, which matters if
/// the transfer is `solitary`. Short chunks let the faster rank do more, but each costs a claim.
fn shared_chunks(rung: Rung, len: u64, solitary: bool) -> Chunks {
    let lead = if solitary { 16 << 10 } else { 0 };
    match rung {
        Rung::SharedHeap => Chunks::shared(len, 128 << 10, lead),
        Rung::KernelCopy => Chunks::shared(len, 2 << 20, lead),
        _ => Chunks::whole(len),
    }
}

fn rung_from(code: u16) -> Checked<Rung> {
    Rung::ALL.get(usize::from(code)).copied().ok_or(Corrupt("it named an unknown rung"))
}
