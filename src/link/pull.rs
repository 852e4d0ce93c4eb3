//! The short way for a get from GPU memory that this process already has open.
//!
//! Such a get is claimed and queued in one step, and there is nothing to decide until its copy
//! ends. So it is kept as a few words beside that copy. If anything else happens to it, it is first
//! made into the [`Transfer`] that it would have been.
#![allow(unsafe_code, reason = "queues a copy between the two buffers")]

use std::sync::Arc;

use nearwire_fallback::direct::{Chunks, Direct, Duty};
use nearwire_fallback::{Choice, Copiers, Routes, Rung, Verdict, choose};
use nearwire_ipc::{Buffer, Side};
use nearwire_shm::Mapped;
use nearwire_shm::claim::{self, Seat};

use super::core::{Core, CoreEvent, Ended};
use super::device::{Job, Purpose, Region};
use super::direct::{DirectRun, Far};
use super::key::Key;
use super::transfer::{Goal, Phase, Quest, Role, Transfer, TransferId};
use crate::Result;

const ROLE: claim::Role = claim::Role::Initiator;

/// A get whose one chunk is being copied. Its place in `Core::transfers` is empty.
#[derive(Debug)]
pub(super) struct Pull {
    lane: usize,
    key: Key,
    offset: u64,
    buffer: Buffer,
    seat: Seat<Mapped>,
    serial: u64,
    context: u64,
    verdict: Verdict,
}

impl Core {
    /// Starts a get as a pull, or else leaves no trace.
    #[inline]
    pub(super) fn try_pull(
        &mut self,
        lane: usize,
        (key, offset): (&Key, u64),
        &Region { buffer, fence }: &Region,
        context: u64,
    ) -> Option<TransferId> {
        let (handle, place) = key.handle.as_ref().zip(buffer.place())?;
        if fence.is_some() || key.has(Key::WAITING) || buffer.is_empty() {
            return None;
        }
        let facts = self.facts(lane, &buffer, key, false, Routes::default());
        let Choice { verdict, copiers } = choose(&facts);
        let ours =
            copiers == Copiers::Target || copiers == Copiers::Either && self.holds_turn(lane);
        if verdict.rung() != Rung::GpuIpc || !ours {
            return None;
        }
        let import = self.cached_import(lane, handle, place)?;
        let peer = self.peer(lane);
        let seat = peer.entry(key)?.sit(peer.connection.remote_lane, 1).ok()?;
        if seat.claim(ROLE) != Some(0) {
            seat.leave();
            return None;
        }
        let before = Verdict::of(Rung::Staged);
        self.counters.tracer.ladder((peer.id, false), &facts, [before, verdict]);
        let (index, serial) = (self.transfers.insert(None), self.next_serial());
        self.peer_mut(lane).transfers += 1;
        self.device.pulls += 1;
        let from = Side::Device(import.address() + key.within + offset);
        let pull = Pull { lane, key: key.clone(), offset, buffer, seat, serial, context, verdict };
        let job = Job { transfer: index, purpose: Purpose::Pull(pull), import: Some(import) };
        // SAFETY: the range lies within both buffers, and our claim keeps them until the job ends.
        unsafe { self.copy(lane, [Side::of(&buffer, 0), from], buffer.len(), place, job) };
        Some(TransferId { index, serial })
    }

    /// The copy of a pull has ended.
    pub(super) fn pulled(&mut self, index: usize, pull: Pull, result: Result<()>) {
        self.device.pulls -= 1;
        let Pull { lane, seat, context, verdict, .. } = pull;
        let is_open = || seat.state().is_some_and(|state| !state.is_closed());
        if result.is_err() || !is_open() || self.is_lapsing(lane) {
            self.transfers[index] = Some(pull.into_transfer(index));
            return self.copied(index, Purpose::Direct, result);
        }
        seat.finish(ROLE, true);
        // An owner that wants its buffer back may be asleep.
        if !is_open() {
            self.mailbox.notify(lane);
        }
        seat.leave();
        self.transfers.remove(index);
        self.peer_mut(lane).copies -= 1;
        self.transfer_ended(lane);
        self.events.push_back(CoreEvent::Done { context, what: Ended::Get, result: Ok(verdict) });
    }

    /// Makes every pull into a transfer.
    pub(super) fn unfold_pulls(&mut self) {
        if std::mem::take(&mut self.device.pulls) == 0 {
            return;
        }
        for (_, job) in &mut self.device.jobs {
            match std::mem::replace(&mut job.purpose, Purpose::Direct) {
                Purpose::Pull(pull) => {
                    self.transfers[job.transfer] = Some(pull.into_transfer(job.transfer));
                }
                other => job.purpose = other,
            }
        }
    }
}

impl Pull {
    fn into_transfer(self, index: usize) -> Box<Transfer> {
        let Self { lane, key, offset, buffer, seat, serial, context, verdict } = self;
        let handle = key.handle.as_ref().map(Arc::clone);
        let far = handle.map_or(Far::Unreached, |it| Far::Handle(it, key.within + offset));
        let mut machine = Direct::initiator(Duty::Always);
        machine.set_copying(true);
        let run = DirectRun::new(machine, seat, Chunks::whole(buffer.len()), buffer.len(), far);
        let quest = Quest { verdict, ..Quest::new(Goal::Remote(key, offset), serial, context) };
        let mut transfer =
            Transfer::new(lane, buffer, false, Role::Initiator(quest), Phase::Direct(run));
        (transfer.index, transfer.rung) = (index, Rung::GpuIpc);
        transfer
    }
}
