//! Exposed buffers, from the owner's side.

pub mod offers;

use nearwire_fallback::Verdict;
use nearwire_ipc::{Buffer, Hold};
use nearwire_shm::claim::{Entry, Readiness};
use nearwire_shm::{Layout, Mapped, Memory};
use slab::Slab;

use super::env::{Env, Lanes, Lent, Report};
use super::gpu::Gpu;
use super::gpu::fences::{Fences, LOOKS};
use super::key::{Fixed, Key, Segment, class_of};
use super::peers::{Peer, table_of};
use super::records::Records;
use super::wire::{Checked, Corrupt};
use crate::memory::{FenceId, Region};
use crate::{Error, ErrorKind, Result};

/// The table gets memory for this many entries at a time.
const RESERVE_STEP: usize = 64;

#[derive(Debug)]
struct Exposed {
    buffer: Buffer,
    entry: Entry<Mapped>,
    generation: u64,
    writable: bool,
    context: u64,
    /// The lane that it is offered to.
    audience: Option<usize>,
    /// The caller's work that it has had to wait for.
    fence: Option<FenceId>,
    _hold: Hold,
    /// Our own transfers that use it.
    users: usize,
    is_closed: bool,
    /// How a closed offer has ended.
    outcome: Option<Result<Verdict>>,
}

pub struct Exposures {
    all: Slab<Exposed>,
    /// The closed ones that something still touches.
    withdrawing: Vec<usize>,
    /// By lane: the offers to its peer.
    offers: Lanes<usize>,
    /// The lanes that may have some.
    offering: Vec<usize>,
    no_search_before: Option<std::time::Duration>,
    inbox: Mapped,
    table: Mapped,
    /// The entries of the table that have memory behind them.
    reserved: usize,
}

impl Exposures {
    pub fn new(inbox: Mapped) -> Self {
        let (all, withdrawing, offers, offering, no_search_before) = Default::default();
        Self {
            all,
            withdrawing,
            offers,
            offering,
            no_search_before,
            inbox,
            table: table_of(&inbox),
            reserved: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// How many more there can be.
    #[inline]
    pub fn room(&self) -> usize {
        Layout::STANDARD.exposures - self.all.len()
    }

    #[inline(always)]
    pub fn has_chores(&self) -> bool {
        !self.offering.is_empty() || !self.withdrawing.is_empty()
    }

    pub fn indices(&self) -> Vec<usize> {
        self.all.iter().map(|(index, _)| index).collect()
    }

    /// Returns the exposure's index. With an audience, the key must be announced to that peer next.
    pub fn expose(
        &mut self,
        lent: Lent,
        audience: Option<&Peer>,
        gpu: &mut Gpu,
        env: &mut Env,
    ) -> Result<(usize, Key)> {
        let Lent { region: Region { buffer, fence }, writable, context } = lent;
        let fence = gpu.fences.pending(fence)?;
        let index = self.all.vacant_key();
        if index >= self.reserved {
            self.reserve_entries(env)?;
        }
        let generation = env.next_serial();
        let entry = Entry::new(&self.table, index as u32, generation).ok_or_else(too_many)?;
        let (handle, about_handle, _hold) = gpu.export_for(&buffer, audience, env);
        let (layout, about_layout) = match buffer.cursor().shape() {
            None => (None, 0),
            Some(shape) if shape.travels() => (buffer.cursor().layout(), Key::HAS_LAYOUT),
            Some(_) => (None, Key::UNADDRESSABLE),
        };
        let audience = audience.map(|peer| peer.lane);
        entry.open(if fence.is_some() { Readiness::Waiting } else { Readiness::Ready });
        if let Some(fence) = fence {
            gpu.fences.watch(fence, index, entry, audience);
            env.port.request_chores(LOOKS[0]);
        }
        let flags = about_handle
            | about_layout
            | (u8::from(writable) * Key::WRITABLE)
            | (u8::from(fence.is_some()) * Key::WAITING);
        self.all.insert(Exposed {
            buffer,
            entry,
            generation,
            writable,
            context,
            audience,
            fence,
            _hold,
            users: 0,
            is_closed: false,
            outcome: None,
        });
        if let Some(lane) = audience {
            self.offers[lane] += 1;
            if self.offers[lane] == 1 && !self.offering.contains(&lane) {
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
            run_bits: buffer.cursor().run_len().ilog2() as u8,
        };
        Ok((index, Key { fixed, handle, layout }))
    }

    #[cold]
    fn reserve_entries(&mut self, env: &Env) -> Result<()> {
        let (table, from) = (Layout::STANDARD.exposure_table(), self.reserved);
        let range = [from, from + RESERVE_STEP].map(|n| table.start + Entry::<Mapped>::bytes(n));
        if range[1] > table.end {
            return Err(too_many());
        }
        env.port.reserve(range[0]..range[1]).map_err(Error::of_system)?;
        // A seat that a corrupt peer took here was not vacated when that peer went.
        self.inbox.write(range[0], &[0; Entry::<Mapped>::bytes(RESERVE_STEP)]);
        self.reserved += RESERVE_STEP;
        Ok(())
    }

    /// Part of an exposure, for a transfer that a peer has begun. The inner error is the peer's.
    pub fn lend(
        &self,
        (index, generation): (u32, u64),
        (offset, len): (u64, u64),
        put: bool,
        fences: &Fences,
    ) -> Checked<Result<Buffer>> {
        let exposed = self.all.get(index as usize);
        let Some(exposed) = exposed.filter(|it| it.generation == generation && !it.is_closed)
        else {
            return Ok(Err(withdrawn()));
        };
        let part = exposed.buffer.slice(offset, len).filter(|_| exposed.writable || !put);
        let part = part.ok_or(Corrupt("it asked for more of a buffer than was exposed"))?;
        match fences.pending(exposed.fence) {
            Ok(None) => Ok(Ok(part)),
            Ok(Some(_)) => Err(Corrupt("it asked for a buffer that is not ready")),
            Err(error) => Ok(Err(error)),
        }
    }

    pub fn contains(&self, index: usize, generation: u64) -> bool {
        self.all.get(index).is_some_and(|exposed| exposed.generation == generation)
    }

    pub fn entry(&self, index: usize) -> Entry<Mapped> {
        self.all[index].entry
    }

    /// Counts a transfer of ours that serves an exposure. It is not released until that has left.
    #[inline]
    pub fn enter(&mut self, index: usize) {
        self.all[index].users += 1;
    }

    #[inline]
    pub fn leave(&mut self, index: usize) {
        self.all[index].users -= 1;
    }

    /// Lets no more be claimed of a buffer. An offer ends with `outcome`, unless it was delivered.
    ///
    /// `None` if it was closed already. Otherwise it says whether our own transfers serve it: they
    /// must be stopped, and then [`release_when_free`](Self::release_when_free) called.
    pub fn close(
        &mut self,
        index: usize,
        outcome: Option<Result<Verdict>>,
        fences: &Fences,
        records: &mut Records,
    ) -> Option<bool> {
        let exposed = self.all.get_mut(index).filter(|it| !it.is_closed)?;
        let delivered = exposed.entry.withdraw().map(|rung| Verdict::from_bits(rung.into()));
        let or_delivered = |why| delivered.ok_or_else(|| fences.explain(exposed.fence, why));
        (exposed.outcome, exposed.is_closed) = (outcome.map(|it| it.or_else(or_delivered)), true);
        // An initiator may be asleep, waiting for us to copy.
        exposed.entry.seats().for_each(|seat| records.notify(seat.lane()));
        Some(exposed.users != 0)
    }

    pub fn release_when_free(&mut self, index: usize, fences: &Fences, env: &mut Env) {
        if !self.try_release(index, fences, env) {
            self.withdrawing.push(index);
        }
    }

    pub fn check_withdrawals(&mut self, fences: &Fences, env: &mut Env) -> bool {
        let mut waiting = std::mem::take(&mut self.withdrawing);
        let before = waiting.len();
        waiting.retain(|&index| !self.try_release(index, fences, env));
        self.withdrawing = waiting;
        self.withdrawing.len() != before
    }

    fn try_release(&mut self, index: usize, fences: &Fences, env: &mut Env) -> bool {
        let exposed = &mut self.all[index];
        if exposed.users != 0 || exposed.entry.is_held() {
            return false;
        }
        let outcome = exposed.outcome.take();
        self.remove(index, outcome, fences, env);
        true
    }

    #[inline]
    fn remove(
        &mut self,
        index: usize,
        outcome: Option<Result<Verdict>>,
        fences: &Fences,
        env: &mut Env,
    ) {
        let Exposed { context, audience, fence, .. } = self.all.remove(index);
        if fence.is_some() {
            fences.unwatch(index);
        }
        if let Some(lane) = audience {
            self.offers[lane] -= 1;
        }
        env.reports.push_back(match outcome {
            Some(outcome) => Report::OfferEnded(context, outcome),
            None => Report::Withdrawn(context),
        });
    }

    /// Ends the claims of a peer that can no longer act on them.
    pub fn vacate_seats(&mut self, lane: usize) {
        let entries = (0..self.reserved as u32).filter_map(|at| Entry::new(&self.table, at, 0));
        for entry in entries {
            entry.seats().filter(|seat| seat.lane() == lane).for_each(|seat| seat.leave());
        }
    }
}

pub fn withdrawn() -> Error {
    Error::new(ErrorKind::Withdrawn, "the peer took its buffer back before the transfer had ended")
}

fn too_many() -> Error {
    let most = Layout::STANDARD.exposures;
    let text = format!("a link has at most {most} exposed buffers");
    Error::new(ErrorKind::Limit, text)
}
