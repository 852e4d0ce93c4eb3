//! The one transfer engine: every put, get and large message is a [`Transfer`] on each side.
//!
//! The *initiator* asks the ladder, runs the rung, and on a refusal drains it and asks again.
//! The *owner* of the exposed buffer only does what each attempt asks of it.
//!
//! [`Transfers`] is the table. The rungs are functions of one transfer and its [`Cx`].

mod ahead;
mod assist;
mod at_once;
mod attempt;
mod context;
mod direct;
mod drain;
mod far;
mod far_heap;
mod feed;
mod incoming;
mod pull;
mod puts;
mod refusals;
mod stopping;
mod transfer;
mod tuning;

use nearwire_fallback::Routes;
use nearwire_shm::claim::Entry;
use rustc_hash::FxHashMap;
use slab::Slab;

use self::context::{Cx, Job, Pair};
use self::feed::Admission;
use self::pull::Pull;
use self::transfer::{Ending, Initiator, OtherEnd, Phase, Role, Stepped, Transfer};
use self::tuning::Trial;
use super::env::{Env, Lanes, Lent, Report};
use super::exposures::Exposures;
use super::gpu::Gpu;
use super::key::Key;
use super::peers::Peers;
use super::records::Records;
use crate::Error;

/// Names a transfer that this link has begun.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransferId {
    index: usize,
    serial: u64,
}

/// The parts that transfers call.
pub struct Parts<'a> {
    pub peers: &'a Peers,
    pub exposures: &'a mut Exposures,
    pub gpu: &'a mut Gpu,
    pub records: &'a mut Records,
    pub env: &'a mut Env,
}

#[allow(clippy::large_enum_variant, reason = "a pull is there to need no allocation")]
enum Slot {
    /// Empty while it is being stepped.
    Transfer(Option<Box<Transfer>>),
    Pull(Pull),
}

#[derive(Default)]
pub struct Transfers {
    table: Slab<Slot>,
    jobs: Slab<Job>,
    pairs: Lanes<Pair>,
    /// The transfers that are stepped in each pass. The others wait for a record or a copy.
    running: Vec<usize>,
    /// The allocation that `running` swaps with.
    spare: Vec<usize>,
    /// The piped transfers that we serve, by lane and id.
    served: FxHashMap<(usize, u64), usize>,
    /// The lanes that may have flushes.
    flushing: Vec<usize>,
    next_check: std::time::Duration,
}

impl Transfers {
    /// Forgets a lane's peer, which has no transfer left.
    pub fn reset(&mut self, lane: usize) {
        self.pairs.reset(lane);
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    #[inline(always)]
    pub fn has_chores(&self) -> bool {
        !self.running.is_empty() || !self.flushing.is_empty()
    }

    pub fn has_any_with(&self, lane: usize) -> bool {
        self.pairs[lane].transfers != 0
    }

    /// Whether a device copy is in flight for one of those.
    pub fn is_copying(&self, lane: usize) -> bool {
        self.pairs[lane].copies != 0
    }

    #[inline(always)]
    fn cx<'a>(&'a mut self, lane: usize, parts: &'a mut Parts<'_>) -> Cx<'a> {
        let Parts { peers, exposures, gpu, records, env } = parts;
        let (pair, jobs) = (&mut self.pairs[lane], &mut self.jobs);
        Cx { peer: &peers[lane], pair, jobs, exposures, gpu, records, env }
    }

    /// Starts moving a whole region to or from `offset` in a peer's exposure. The range must lie
    /// within the exposure.
    pub fn begin(
        &mut self,
        lane: usize,
        (key, offset): (&Key, u64),
        lent: Lent,
        parts: &mut Parts<'_>,
    ) -> TransferId {
        let index = self.table.vacant_key();
        let cx = &mut self.cx(lane, parts);
        cx.gpu.role.take_if_back(lane);
        // A peer that streams exposes neighbouring entries, upward or downward.
        let entry = key.fixed.exposure;
        let step = entry.wrapping_sub(std::mem::replace(&mut cx.pair.last_entry, entry));
        if cx.pair.transfers > 1 && matches!(step, 1 | u32::MAX) {
            Entry::prefetch(&cx.peer.table, entry.wrapping_add(step.wrapping_mul(2)));
        }
        if lent.writable && at_once::get(cx, (key, offset), &lent).is_some() {
            return TransferId { index: usize::MAX, serial: 0 };
        }
        if lent.writable
            && let Some(pull) = Pull::begin(cx, index, (key, offset), &lent)
        {
            cx.pair.transfers += 1;
            return TransferId { serial: pull.serial, index: self.table.insert(Slot::Pull(pull)) };
        }
        self.launch(lane, OtherEnd::Remote(key.clone(), offset), lent, parts)
    }

    /// Starts copying host bytes into a region. They must stay at `source` until the report.
    pub fn upload(&mut self, source: *const u8, lent: Lent, parts: &mut Parts<'_>) -> TransferId {
        self.launch(parts.env.rank, OtherEnd::Upload(source as u64), lent, parts)
    }

    fn launch(
        &mut self,
        lane: usize,
        other_end: OtherEnd,
        lent: Lent,
        parts: &mut Parts<'_>,
    ) -> TransferId {
        let (Lent { region, context, .. }, put) = (lent, !lent.writable);
        let serial = parts.env.next_serial();
        let initiator =
            Initiator { fence: region.fence, ..Initiator::new(other_end, serial, context) };
        if put {
            self.pairs[lane].puts.begin(serial);
        }
        let transfer =
            Transfer::new(lane, region.buffer, put, Role::Initiator(initiator), Phase::Choosing);
        TransferId { index: self.start(transfer, parts), serial }
    }

    /// Takes a transfer in, and gives it its first step.
    fn start(&mut self, mut transfer: Box<Transfer>, parts: &mut Parts<'_>) -> usize {
        let index = self.table.insert(Slot::Transfer(None));
        transfer.index = index;
        self.pairs[transfer.lane].transfers += 1;
        if let Role::Owner(exposure) = transfer.role {
            parts.exposures.enter(exposure);
            if !matches!(transfer.phase, Phase::Direct(_)) {
                self.served.insert((transfer.lane, transfer.id), index);
            }
        }
        self.step(transfer, parts);
        index
    }

    /// The place of a transfer, unless it has ended or is a pull.
    #[inline]
    fn place(&mut self, index: usize) -> Option<&mut Option<Box<Transfer>>> {
        match self.table.get_mut(index)? {
            Slot::Transfer(place) => Some(place),
            Slot::Pull(_) => None,
        }
    }

    /// The same, but a pull is made into the transfer that it would have been.
    fn unfold(&mut self, index: usize) -> Option<&mut Option<Box<Transfer>>> {
        if let slot @ Slot::Pull(_) = self.table.get_mut(index)?
            && let Slot::Pull(pull) = std::mem::replace(slot, Slot::Transfer(None))
        {
            *slot = Slot::Transfer(Some(pull.into_transfer(index)));
        }
        self.place(index)
    }

    /// Steps a transfer that was taken out, and puts it back unless it has ended.
    /// Returns whether it moved.
    fn step(&mut self, mut transfer: Box<Transfer>, parts: &mut Parts<'_>) -> bool {
        let (index, lane, mut moved) = (transfer.index, transfer.lane, false);
        let stepped = loop {
            let stepped = attempt::step(&mut self.cx(lane, parts), &mut transfer);
            if !matches!(stepped, Stepped::Ended) {
                break stepped;
            }
            if std::mem::replace(&mut transfer.admission, Admission::New) == Admission::Admitted {
                self.admit_next_feed(lane);
            }
            if !attempt::attempt_ended(&mut self.cx(lane, parts), &mut transfer) {
                self.finish(transfer, parts);
                return true;
            }
            moved = true;
        };
        if !matches!(stepped, Stepped::Parked) && !std::mem::replace(&mut transfer.due, true) {
            self.running.push(index);
        }
        if let Some(place) = self.place(index) {
            *place = Some(transfer);
        }
        moved || matches!(stepped, Stepped::Moved)
    }

    pub fn step_running(&mut self, parts: &mut Parts<'_>) -> bool {
        let mut moved = false;
        let mut due = std::mem::replace(&mut self.running, std::mem::take(&mut self.spare));
        for index in due.drain(..) {
            // The index may be that of a transfer that has ended since it was listed.
            if let Some(mut transfer) = self.place(index).and_then(|it| it.take_if(|it| it.due)) {
                transfer.due = false;
                moved |= self.step(transfer, parts);
            }
        }
        self.spare = due;
        #[cfg(feature = "sim")]
        crate::sim::end_if_killed();
        moved
    }

    /// Passes the place of a feed that has ended to the next that waits.
    fn admit_next_feed(&mut self, lane: usize) {
        while let Some(index) = self.pairs[lane].waiting_feeds.pop_front() {
            // One that was stopped while it waited is still listed.
            if let Some(Some(next)) = self.place(index)
                && next.lane == lane
                && next.admission == Admission::Waiting
            {
                (next.admission, next.due) = (Admission::Admitted, true);
                return self.running.push(index);
            }
        }
        self.pairs[lane].feeds -= 1;
    }

    fn finish(&mut self, mut transfer: Box<Transfer>, parts: &mut Parts<'_>) {
        let Transfer { index, lane, id, outbound, .. } = *transfer;
        self.remove(index, lane, parts);
        let (ending, len) = (transfer.ending.take(), transfer.buffer.len());
        let mut failure =
            ending.map(|(Ending::Failed(cause) | Ending::Refused { cause, .. })| cause);
        match &mut transfer.role {
            &mut Role::Owner(exposure) => {
                parts.exposures.leave(exposure);
                if !matches!(transfer.phase, Phase::Direct(_)) {
                    self.served.remove(&(lane, id));
                }
            }
            Role::Initiator(initiator) => {
                let pair = &mut self.pairs[lane];
                if initiator.trial != Trial::Untimed {
                    let as_planned = failure.is_none() && initiator.excluded == Routes::default();
                    pair.tuner.end(as_planned.then_some(len), || parts.env.port.now());
                }
                if !initiator.reported {
                    initiator.report(outbound, failure.take().map_or(Ok(()), Err), parts.env);
                }
                if outbound {
                    pair.puts.end(initiator.serial, failure);
                }
            }
        }
    }

    #[inline]
    fn remove(&mut self, index: usize, lane: usize, parts: &mut Parts<'_>) {
        self.table.remove(index);
        self.pairs[lane].transfers -= 1;
        parts.gpu.transfer_ended(&parts.peers[lane], self.pairs[lane].transfers == 0, parts.env);
    }

    /// Has it reported when every earlier put to a peer has landed.
    pub fn flush(&mut self, lane: usize, context: u64, env: &mut Env) {
        self.pairs[lane].puts.flush(env.next_serial(), context);
        if !self.flushing.contains(&lane) {
            self.flushing.push(lane);
        }
    }

    pub fn check_flushes(&mut self, records: &Records, env: &mut Env) -> bool {
        let before = env.reports.len();
        self.flushing.retain(|&lane| {
            let puts = &mut self.pairs[lane].puts;
            while !records.is_trickling(lane)
                && let Some((context, result)) = puts.next_flushed()
            {
                env.reports.push_back(Report::Flushed(context, result));
            }
            puts.is_flushing()
        });
        env.reports.len() != before
    }

    pub fn fail_flushes(&mut self, lane: usize, why: &Error, env: &mut Env) {
        let contexts = self.pairs[lane].puts.abandon_flushes();
        env.reports.extend(contexts.map(|context| Report::Flushed(context, Err(why.clone()))));
    }
}
