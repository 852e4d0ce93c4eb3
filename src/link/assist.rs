//! Setting a direct transfer up on both sides, and telling the initiator of the owner's refusal.

use super::core::Core;
use super::direct::{DirectRun, Failure, Far};
use super::exposure::withdrawn;
use super::key::{Segment, class_of};
use super::peer::Scope;
use super::transfer::{Goal, Phase, Role, Stepped, Transfer};
use super::wire::{self, Assist, Checked, Corrupt, Refused, kind};
use crate::Result;
use bytemuck::bytes_of;
use nearwire_fallback::direct::{Chunks, Direct, Duty};
use nearwire_fallback::{Choice, Class, Copiers, Routes, Rung};
use nearwire_ipc::{Buffer, Extent, Handle};
use nearwire_shm::claim::{Entry, NoSeat};
use nearwire_shm::{Mapped, Record};
use std::sync::Arc;

/// A host copy that nobody shares is made as soon as it is begun, up to this length.
const AT_ONCE: u64 = 128 << 10;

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
        let (mut handle, mut hold) = (None, None);
        if rung == Rung::GpuIpc && theirs != Duty::Never {
            (handle, hold) = self.export(&buffer).unzip();
            if handle.is_none() {
                transfer.exclude(false);
                return Ok(Stepped::Moved);
            }
        }
        let far = match (rung, &key.handle) {
            _ if ours == Duty::Never => Far::Unreached,
            (Rung::KernelCopy, _) => Far::Kernel(address),
            (Rung::SharedHeap, _) => {
                Far::heap(key.fixed.segment, address).unwrap_or(Far::Unreached)
            }
            (Rung::GpuIpc, Some(handle)) => Far::Handle(handle.clone(), key.within + offset),
            _ if key.end().class == Class::Host => Far::Local(Buffer::host(address, len)),
            _ => Far::Unclassified(address),
        };
        let solitary = self.peer(lane).transfers == 1;
        let chunks = match (rung, theirs) {
            (Rung::SharedHeap | Rung::KernelCopy, Duty::Never) => Chunks::alone(len),
            _ => shared_chunks(rung, len, solitary),
        };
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
                flags: (u8::from(theirs == Duty::OnTurn) * Assist::ON_TURN)
                    | (u8::from(solitary) * Assist::SOLITARY),
                segment: Segment::of(&buffer),
            };
            self.post_with_handle(lane, kind::ASSIST, bytes_of(&assist), handle.as_ref());
        }
        let mut run = DirectRun::new(Direct::initiator(ours), seat, chunks, len, far);
        run.hold = hold.unwrap_or_default();
        transfer.phase = Phase::Direct(run);
        // A device copy is only queued. A shared one waits for the next pass, so that the peer
        // first hears of every transfer that the records at hand begin.
        Ok(if rung == Rung::GpuIpc || theirs == Duty::Never && len <= AT_ONCE {
            self.step_direct(transfer)
        } else {
            Stepped::Moved
        })
    }

    pub(super) fn on_assist(&mut self, record: &Record<Mapped>) -> Checked {
        let Assist {
            generation,
            ticket,
            offset,
            len,
            address,
            exposure,
            put,
            rung,
            flags,
            segment,
        } = wire::head(record)?;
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
            Rung::SharedHeap if class_of(buffer.kind()).is_host() => Far::heap(segment, address),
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
        self.start(transfer);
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

    /// Counts our own failure, and tells the side that chooses rungs.
    pub(super) fn copy_refused(&mut self, transfer: &mut Transfer, (cause, extent): Failure) {
        let Transfer { lane, outbound, rung, .. } = *transfer;
        let Phase::Direct(run) = &mut transfer.phase else { return };
        run.failed_here = true;
        let (scope, code, allocation) = match &run.far {
            _ if extent == Extent::Pair => (Scope::Pair, 2, 0),
            Far::Handle(handle, _) if extent == Extent::Allocation => {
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
