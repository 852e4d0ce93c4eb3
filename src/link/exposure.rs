//! Exposed buffers, from the owner's side.

use std::sync::Arc;

use nearwire_fallback::{Class, Rung, Verdict};
use nearwire_ipc::{Buffer, Handle, Hold};
use nearwire_shm::claim::{Entry, Readiness};
use nearwire_shm::{Layout, Mapped, Memory};

use super::core::{Core, CoreEvent, Ended};
use super::device::Region;
use super::fences::{FenceId, LOOKS};
use super::key::{Fixed, Key, Segment, class_of};
use super::wire::{Checked, Corrupt};
use crate::{Error, ErrorKind, Result};

/// The table gets memory for this many entries at a time.
const RESERVE_STEP: usize = 64;

#[derive(Debug)]
pub(super) struct Exposed {
    pub buffer: Buffer,
    pub entry: Entry<Mapped>,
    generation: u64,
    writable: bool,
    context: u64,
    /// The lane that it is offered to.
    pub audience: Option<usize>,
    /// The caller's work that it has had to wait for.
    fence: Option<FenceId>,
    _hold: Hold,
    /// Our own transfers that use it.
    pub users: usize,
    /// Set once it is being withdrawn.
    outcome: Option<Result<Verdict>>,
}

impl Exposed {
    /// Whether it is on offer, and none of our own transfers uses it.
    pub fn is_idle(&self) -> bool {
        self.users == 0 && self.outcome.is_none()
    }
}

impl Core {
    /// Exposes a region, and returns the exposure's index. Its end is an event with `context`. With
    /// an audience, the key must be announced to that peer next.
    pub fn expose(
        &mut self,
        region: Region,
        writable: bool,
        audience: Option<usize>,
        context: u64,
    ) -> Result<(usize, Key)> {
        let Region { buffer, fence } = region;
        let fence = self.device.fences.pending(fence)?;
        let index = self.exposures.vacant_key();
        if index >= self.exposures_reserved {
            self.reserve_entries()?;
        }
        let generation = self.next_serial();
        let entry = Entry::new(&self.table, index as u32, generation).ok_or_else(too_many)?;
        let (handle, about_handle, _hold) = self.export_for(&buffer, audience);
        entry.open(if fence.is_some() { Readiness::Waiting } else { Readiness::Ready });
        if let Some(fence) = fence {
            self.device.fences.watch(fence, index, entry, audience);
            self.port.request_chores(LOOKS[0]);
        }
        let (users, outcome) = (0, None);
        let flags = about_handle
            | (u16::from(writable) * Key::WRITABLE)
            | (u16::from(fence.is_some()) * Key::WAITING);
        self.exposures.insert(Exposed {
            buffer,
            entry,
            generation,
            writable,
            context,
            audience,
            fence,
            _hold,
            users,
            outcome,
        });
        if let Some(lane) = audience {
            self.peer_mut(lane).offers += 1;
            if self.peer(lane).offers == 1 && !self.offering.contains(&lane) {
                self.offering.push(lane);
            }
        }
        let fixed = Fixed {
            generation,
            address: buffer.address(),
            len: buffer.len(),
            exposure: index as u32,
            class: Key::class_code(class_of(buffer.kind())),
            segment: Segment::of(&buffer),
            flags,
        };
        Ok((index, Key { fixed, handle, within: 0 }))
    }

    #[cold]
    fn reserve_entries(&mut self) -> Result<()> {
        let (table, from) = (Layout::STANDARD.exposure_table(), self.exposures_reserved);
        let range = [from, from + RESERVE_STEP].map(|n| table.start + Entry::<Mapped>::bytes(n));
        if range[1] > table.end {
            return Err(too_many());
        }
        self.port.reserve(range[0]..range[1]).map_err(Error::of_system)?;
        // A seat that a corrupt peer took here was not vacated when that peer went.
        self.inbox.write(range[0], &[0; Entry::<Mapped>::bytes(RESERVE_STEP)]);
        self.exposures_reserved += RESERVE_STEP;
        Ok(())
    }

    /// A handle, if a peer could use one and needs it, or else the key's flag that says why not.
    fn export_for(
        &mut self,
        buffer: &Buffer,
        audience: Option<usize>,
    ) -> (Option<Arc<Handle>>, u16, Hold) {
        let wanted = class_of(buffer.kind()) == Class::Device
            && !audience.is_some_and(|lane| self.peer(lane).same_process)
            // Exporting with the rung off would defeat a user who switched it off to avoid that.
            && self.settings.rungs.has(Rung::GpuIpc);
        let Some((handle, hold)) = wanted.then(|| self.export(buffer)).flatten() else {
            return (None, u16::from(buffer.is_exportable()) * Key::REFUSED, Hold::default());
        };
        let handle = self.handle_for_key(handle, audience);
        let flag = u16::from(handle.is_none()) * Key::AS_BEFORE;
        (handle, flag, hold)
    }

    /// Part of an exposure, for a transfer that a peer has begun. The inner error is the peer's.
    pub(super) fn lend(
        &self,
        (index, generation): (u32, u64),
        (offset, len): (u64, u64),
        put: bool,
    ) -> Checked<Result<Buffer>> {
        let exposed = self.exposures.get(index as usize);
        let Some(exposed) =
            exposed.filter(|it| it.generation == generation && it.outcome.is_none())
        else {
            return Ok(Err(withdrawn()));
        };
        let part = exposed.buffer.slice(offset, len).filter(|_| exposed.writable || !put);
        let part = part.ok_or(Corrupt("it asked for more of a buffer than was exposed"))?;
        match self.device.fences.pending(exposed.fence) {
            Ok(None) => Ok(Ok(part)),
            Ok(Some(_)) => Err(Corrupt("it asked for a buffer that is not ready")),
            Err(error) => Ok(Err(error)),
        }
    }

    pub(super) fn is_exposure(&self, index: usize, generation: u64) -> bool {
        self.exposures.get(index).is_some_and(|exposed| exposed.generation == generation)
    }

    /// Takes a buffer back, once claimed copies have ended. It ends with `why`, if there is one,
    /// unless it is an offer that has been delivered.
    pub fn withdraw(&mut self, index: usize, why: Option<Error>) {
        let fence = self.exposures.get(index).and_then(|exposed| exposed.fence);
        let why = why.map(|why| self.device.fences.explain(fence, why));
        self.end_exposure(index, why.map_or(Ok(Verdict::of(Rung::Staged)), Err));
    }

    pub(super) fn end_exposure(&mut self, index: usize, outcome: Result<Verdict>) {
        let Some(exposed) = self.exposures.get_mut(index).filter(|it| it.outcome.is_none()) else {
            return;
        };
        let delivered = exposed.entry.withdraw().map(|rung| Verdict::from_bits(rung.into()));
        exposed.outcome = Some(outcome.or_else(|why| delivered.ok_or(why)));
        // An initiator may be asleep, waiting for us to copy.
        exposed.entry.seats().for_each(|seat| self.mailbox.notify(seat.lane()));
        if exposed.users != 0 {
            self.stop_transfers(|transfer| transfer.serves(index), &withdrawn());
        }
        if !self.release_exposure(index) {
            self.withdrawing.push(index);
        }
    }

    fn release_exposure(&mut self, index: usize) -> bool {
        let exposed = &self.exposures[index];
        if exposed.users != 0 || exposed.entry.is_held() {
            return false;
        }
        let outcome = self.exposures[index].outcome.take();
        self.remove_exposure(index, outcome.unwrap_or_else(|| Err(withdrawn())));
        true
    }

    /// Ends an offer whose gate its receiver has shut, without waiting for that cache line.
    pub(super) fn end_delivered(&mut self, index: usize, verdict: Verdict) {
        // The next exposure takes this entry.
        Entry::prefetch(&self.table, index as u32);
        self.remove_exposure(index, Ok(verdict));
    }

    #[inline]
    fn remove_exposure(&mut self, index: usize, result: Result<Verdict>) {
        let Exposed { context, audience, fence, .. } = self.exposures.remove(index);
        if fence.is_some() {
            self.device.fences.unwatch(index);
        }
        if let Some(lane) = audience {
            self.peer_mut(lane).offers -= 1;
        }
        self.events.push_back(CoreEvent::Done { context, what: Ended::Exposure, result });
    }

    pub(super) fn check_withdrawals(&mut self) -> bool {
        let mut waiting = std::mem::take(&mut self.withdrawing);
        let before = waiting.len();
        waiting.retain(|&index| !self.release_exposure(index));
        self.withdrawing = waiting;
        self.withdrawing.len() != before
    }
}

pub(crate) fn withdrawn() -> Error {
    Error::new(ErrorKind::Withdrawn, "the peer took its buffer back before the transfer had ended")
}

fn too_many() -> Error {
    let most = Layout::STANDARD.exposures;
    let text =
        format!("an endpoint has at most {most} exposed buffers and sends that await a receive");
    Error::new(ErrorKind::Limit, text)
}
