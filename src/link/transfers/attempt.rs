//! Stepping a transfer, and the initiator's start and end of each attempt.

use bytemuck::bytes_of;
use nearwire_fallback::piped::{Drain, Feed};
use nearwire_fallback::{Choice, Class, Route, Routes, Rung, Verdict, Why};
use nearwire_shm::claim::Readiness;

use super::assist::begin_direct;
use super::context::Cx;
use super::direct::step_direct;
use super::drain::{begin_upload, step_drain};
use super::feed::{Via, step_feed};
use super::refusals::RefusalExtent;
use super::transfer::{Ending, OtherEnd, Phase, Role, Stepped, Transfer};
use super::tuning::{Trial, steer};
use crate::Result;
use crate::link::exposures::withdrawn;
use crate::link::key::{Key, class_of};
use crate::link::wire::{self, End, Pipe, TO_OWNER, kind};

/// Gives the present phase one step.
#[inline]
pub fn step(cx: &mut Cx<'_>, transfer: &mut Transfer) -> Stepped {
    match transfer.phase {
        Phase::Choosing => begin_attempt(cx, transfer),
        Phase::Direct(_) => step_direct(cx, transfer),
        Phase::Feed(..) => step_feed(cx, transfer),
        Phase::Drain(_) => step_drain(cx, transfer),
        Phase::Landing if transfer.ending.is_some() => Stepped::Ended,
        Phase::Landing => Stepped::Parked,
    }
}

fn begin_attempt(cx: &mut Cx<'_>, transfer: &mut Transfer) -> Stepped {
    if transfer.ending.is_some() {
        return Stepped::Ended;
    }
    try_attempt(cx, transfer).unwrap_or_else(|error| {
        transfer.ending = Some(Ending::Failed(error));
        Stepped::Ended
    })
}

fn try_attempt(cx: &mut Cx<'_>, transfer: &mut Transfer) -> Result<Stepped> {
    let Transfer { lane, buffer, outbound, .. } = *transfer;
    let Role::Initiator(initiator) = &mut transfer.role else { return Ok(Stepped::Ended) };
    initiator.last_chance.take().map_or(Ok(()), Err)?;
    initiator.fence = cx.gpu.fences.pending(initiator.fence)?;
    if initiator.fence.is_some() {
        return Ok(Stepped::Stuck);
    }
    let (key, offset) = match &mut initiator.other_end {
        OtherEnd::Remote(key, offset) => (key, *offset),
        &mut OtherEnd::Upload(source) => {
            let pinned = initiator.excluded == Routes::default();
            return Ok(begin_upload(cx, transfer, source, pinned));
        }
    };
    let entry = cx.peer.entry(key).ok_or_else(withdrawn)?;
    if key.has(Key::WAITING) {
        match entry.readiness().ok_or_else(withdrawn)? {
            Readiness::Waiting => {
                cx.env.restless = true;
                return Ok(Stepped::Stuck);
            }
            // Only the staged rung asks the owner, who then says what went wrong.
            Readiness::Spoilt => initiator.excluded = Routes::ALL,
            Readiness::Ready => {}
        }
        key.fixed.flags &= !Key::WAITING;
    }
    if buffer.is_empty() {
        let inline = cx.peer.limits.rungs.has(Rung::Inline);
        initiator.verdict = Verdict::of(if inline { Rung::Inline } else { Rung::Staged });
        return Ok(Stepped::Ended);
    }

    let facts = cx.facts(&buffer, key, outbound, initiator.excluded);
    let choice @ Choice { verdict, .. } = steer(cx, outbound, &mut initiator.trial, facts);
    cx.env.counters.tracer.ladder((cx.peer.id, outbound), &facts, [initiator.verdict, verdict]);
    (initiator.verdict, transfer.rung) = (verdict, verdict.rung());
    let via = match verdict.rung() {
        Rung::GpuBounce => Via::Bounce,
        Rung::Staged if facts.source.class.is_host() && facts.target.class.is_host() => Via::Narrow,
        Rung::Staged => Via::Wide,
        _ => return begin_direct(cx, transfer, entry, choice),
    };
    if class_of(buffer.kind()) == Class::Device
        && !buffer.is_exportable()
        && verdict.passed_over().any(|passed| passed == (Rung::GpuIpc, Why::NotExportable))
    {
        // For the driver's reason, which the user can then read back.
        cx.gpu.export(&buffer, cx.env);
    }
    transfer.id = (transfer.index as u64 | cx.env.next_serial() << 32) & !TO_OWNER;
    let (id, len) = (transfer.id, buffer.len());
    let (generation, exposure) = (key.fixed.generation, key.fixed.exposure);
    let pipe =
        Pipe { id, generation, offset, len, exposure, put: outbound.into(), via: via as u16 };
    cx.pair.heard = true;
    cx.records.post(lane, kind::PIPE, bytes_of(&pipe), &[]);
    transfer.phase =
        if outbound { Phase::Feed(Feed::new(len), via) } else { Phase::Drain(Drain::new(len)) };
    Ok(if outbound { step_feed(cx, transfer) } else { Stepped::Parked })
}

/// Tells the other side of a piped attempt what it needs to know. Returns whether the
/// transfer goes on: to another attempt, or to wait for its landing.
pub fn attempt_ended(cx: &mut Cx<'_>, transfer: &mut Transfer) -> bool {
    let piped = matches!(transfer.phase, Phase::Feed(..) | Phase::Drain(_) | Phase::Landing);
    let fed = matches!(transfer.phase, Phase::Feed(..));
    let (lane, id) = (transfer.lane, transfer.outgoing_id());
    let Role::Initiator(initiator) = &mut transfer.role else {
        let (outcome, cause) = match &transfer.ending {
            None => (End::LANDED, None),
            Some(Ending::Failed(cause)) => (End::FAILED, Some(cause)),
            Some(Ending::Refused { cause, for_pair }) => {
                (End::REFUSED + u64::from(*for_pair), Some(cause))
            }
        };
        if piped && (cause.is_some() || !fed) && !transfer.is_unasked() {
            let body = cause.map(wire::encode_error).unwrap_or_default();
            cx.records.post(lane, kind::END, bytes_of(&End { id, outcome }), &body);
        }
        return false;
    };
    if piped && transfer.ending.is_some() && matches!(initiator.other_end, OtherEnd::Remote(..))
        // Attempts that an absent peer has not heard of must not pile up here.
        && !cx.records.unpost(lane, kind::PIPE, bytes_of(&transfer.id))
    {
        cx.records.post(lane, kind::STOP, bytes_of(&id), &[]);
    }
    match transfer.ending.take_if(|it| matches!(it, Ending::Refused { .. })) {
        Some(Ending::Refused { cause, for_pair }) => {
            if piped && initiator.trial != Trial::Impatient {
                initiator.excluded.add(Some(Route::Bounce));
                let scope = if for_pair { RefusalExtent::Pair } else { RefusalExtent::Message };
                cx.note_refusal(
                    transfer.outbound,
                    (initiator.verdict.rung(), false),
                    scope,
                    &cause,
                );
            }
            transfer.phase = Phase::Choosing;
            true
        }
        _ if fed && transfer.ending.is_none() => {
            // On any higher rung the bytes may be needed again, for the next one.
            if transfer.rung == Rung::Staged {
                initiator.report(true, Ok(()), cx.env);
            }
            transfer.phase = Phase::Landing;
            true
        }
        _ => false,
    }
}
