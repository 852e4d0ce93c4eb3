//! The initiator's start of a transfer, and of each attempt: ask the ladder, set up the rung.

use bytemuck::bytes_of;
use nearwire_fallback::contest::Way;
use nearwire_fallback::piped::{Drain, Feed};
use nearwire_fallback::{Choice, Class, End, Facts, Route, Routes, Rung, Verdict, Why};
use nearwire_ipc::Buffer;
use nearwire_shm::claim::{Entry, Readiness};

use super::core::Core;
use super::device::Region;
use super::exposure::withdrawn;
use super::feed::Via;
use super::key::{Key, Segment, class_of};
use super::peer::Scope;
use super::transfer::{Ending, Goal, Phase, Quest, Role, Stepped, Transfer, TransferId};
use super::wire::{Pipe, TO_OWNER, kind};
use crate::{Error, Result};

impl Core {
    /// Starts moving a whole region to or from `offset` in a peer's exposure. The range must lie
    /// within the exposure. Its end is an event with `context`.
    pub fn transfer(
        &mut self,
        lane: usize,
        (key, offset): (&Key, u64),
        region: Region,
        put: bool,
        context: u64,
    ) -> TransferId {
        self.claim_turn(lane);
        // A peer that streams exposes neighbouring entries, upward or downward.
        let (peer, entry) = (self.peer_mut(lane), key.fixed.exposure);
        let step = entry.wrapping_sub(std::mem::replace(&mut peer.last_entry, entry));
        if peer.transfers > 1 && matches!(step, 1 | u32::MAX) {
            Entry::prefetch(&peer.table, entry.wrapping_add(step.wrapping_mul(2)));
        }
        if !put && let Some(id) = self.try_pull(lane, (key, offset), &region, context) {
            return id;
        }
        self.launch(lane, Goal::Remote(key.clone(), offset), region, put, context)
    }

    /// Starts copying host bytes into a region. They must stay at `source` until the event.
    pub fn upload(&mut self, source: *const u8, region: Region, context: u64) -> TransferId {
        self.launch(self.rank, Goal::Upload(source as u64), region, false, context)
    }

    fn launch(
        &mut self,
        lane: usize,
        goal: Goal,
        region: Region,
        put: bool,
        context: u64,
    ) -> TransferId {
        let serial = self.next_serial();
        let quest = Quest { fence: region.fence, ..Quest::new(goal, serial, context) };
        if put {
            self.peer_mut(lane).unlanded.insert(serial);
        }
        let transfer =
            Transfer::new(lane, region.buffer, put, Role::Initiator(quest), Phase::Choosing);
        TransferId { index: self.start(transfer), serial }
    }

    pub(super) fn begin_attempt(&mut self, transfer: &mut Transfer) -> Stepped {
        if transfer.ending.is_some() {
            return Stepped::Ended;
        }
        self.try_attempt(transfer).unwrap_or_else(|error| {
            transfer.ending = Some(Ending::Failed(error));
            Stepped::Ended
        })
    }

    fn try_attempt(&mut self, transfer: &mut Transfer) -> Result<Stepped> {
        let Transfer { lane, buffer, outbound, .. } = *transfer;
        let Role::Initiator(quest) = &mut transfer.role else { return Ok(Stepped::Ended) };
        quest.last_chance.take().map_or(Ok(()), Err)?;
        quest.fence = self.device.fences.pending(quest.fence)?;
        if quest.fence.is_some() {
            return Ok(Stepped::Stuck);
        }
        let (key, offset) = match &mut quest.goal {
            Goal::Remote(key, offset) => (key, *offset),
            &mut Goal::Upload(source) => {
                let pinned = quest.excluded == Routes::default();
                return Ok(self.begin_upload(transfer, source, pinned));
            }
        };
        let entry = self.peer(lane).entry(key).ok_or_else(withdrawn)?;
        if key.has(Key::WAITING) {
            match entry.readiness().ok_or_else(withdrawn)? {
                Readiness::Waiting => {
                    self.restless = true;
                    return Ok(Stepped::Stuck);
                }
                // Only the staged rung asks the owner, who then says what went wrong.
                Readiness::Spoilt => quest.excluded = Routes::ALL,
                Readiness::Ready => {}
            }
            key.fixed.flags &= !Key::WAITING;
        }
        if buffer.is_empty() {
            let inline = self.peer(lane).limits.rungs.has(Rung::Inline);
            quest.verdict = Verdict::of(if inline { Rung::Inline } else { Rung::Staged });
            return Ok(Stepped::Ended);
        }

        let facts = self.facts(lane, &buffer, key, outbound, quest.excluded);
        let choice @ Choice { verdict, .. } = self.steer(lane, outbound, &mut quest.pace, facts);
        self.counters.tracer.ladder(
            (self.sender(lane), outbound),
            &facts,
            [quest.verdict, verdict],
        );
        (quest.verdict, transfer.rung) = (verdict, verdict.rung());
        let via = match verdict.rung() {
            Rung::GpuBounce => Via::Bounce,
            Rung::Staged if facts.source.class.is_host() && facts.target.class.is_host() => {
                Via::Narrow
            }
            Rung::Staged => Via::Wide,
            _ => return self.begin_direct(transfer, entry, choice),
        };
        if class_of(buffer.kind()) == Class::Device
            && !buffer.is_exportable()
            && verdict.passed_over().any(|passed| passed == (Rung::GpuIpc, Why::NotExportable))
        {
            // For the driver's reason, which the user can then read back.
            self.export(&buffer);
        }
        transfer.id = (transfer.index as u64 | self.next_serial() << 32) & !TO_OWNER;
        let (id, len) = (transfer.id, buffer.len());
        let (generation, exposure) = (key.fixed.generation, key.fixed.exposure);
        let pipe =
            Pipe { id, generation, offset, len, exposure, put: outbound.into(), via: via as u16 };
        self.peer_mut(lane).heard = true;
        self.post(lane, kind::PIPE, bytes_of(&pipe), &[]);
        transfer.phase =
            if outbound { Phase::Feed(Feed::new(len), via) } else { Phase::Drain(Drain::new(len)) };
        Ok(if outbound { self.step_feed(transfer) } else { Stepped::Parked })
    }

    #[inline]
    pub(super) fn facts(
        &self,
        lane: usize,
        buffer: &Buffer,
        key: &Key,
        outbound: bool,
        excluded: Routes,
    ) -> Facts {
        let peer = self.peer(lane);
        let ours = (
            End {
                class: class_of(buffer.kind()),
                exportable: buffer.is_exportable(),
                in_heap: Segment::of(buffer).index().is_some(),
            },
            buffer.allocation(),
        );
        let theirs = (key.end(), key.handle.as_ref().map_or(0, |handle| handle.allocation()));
        let (mut source, mut target) = if outbound { (ours, theirs) } else { (theirs, ours) };
        let mut refused = excluded | peer.refused(outbound, source.1, target.1);
        if key.has(Key::REFUSED) {
            // It is of a kind that can be exported, so the reason given is the refusal.
            if outbound { &mut target } else { &mut source }.0.exportable = true;
            refused.add(Route::of(Rung::GpuIpc, outbound));
        }
        let shared_gpu = key.handle.as_ref().zip(buffer.place()).is_some_and(|(handle, place)| {
            handle.gpu() == place.gpu() && self.device.gpus.shares_by_time(place)
        });
        let (same_process, limits) = (peer.same_process, peer.limits);
        Facts {
            len: buffer.len(),
            source: source.0,
            target: target.0,
            same_process,
            shared_gpu,
            refused,
            way: Way::Both,
            limits,
        }
    }

    /// A piped attempt has been refused, on either side.
    pub(super) fn pipe_refused(
        &mut self,
        lane: usize,
        outbound: bool,
        quest: &mut Quest,
        cause: &Error,
        for_pair: bool,
    ) {
        let rung = quest.verdict.rung();
        quest.excluded.add(Some(Route::Bounce));
        let scope = if for_pair { Scope::Pair } else { Scope::Message };
        self.note_refusal(lane, outbound, (rung, false), scope, cause);
    }

    /// Counts and remembers a refusal of the route on which the source, or the target, copies.
    pub(super) fn note_refusal(
        &mut self,
        lane: usize,
        outbound: bool,
        (rung, source_copies): (Rung, bool),
        scope: Scope,
        cause: &Error,
    ) {
        self.peer_mut(lane).remember(outbound, Route::of(rung, source_copies), scope);
        // Every rung fails with a peer that has died, and that is reported as what it is.
        if !self.is_lapsing(lane) {
            let peer = (lane != self.rank).then(|| self.sender(lane));
            self.counters.count_refusal(rung, peer, cause);
        }
    }
}
