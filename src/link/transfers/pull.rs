//! The short way for a get from GPU memory that this process already has open.
//!
//! Such a get is claimed and queued in one step, and there is nothing to decide until its copy
//! ends. So it is kept as a few words in the table. If anything else happens to it, it is first
//! made into the [`Transfer`] that it would have been.
#![allow(unsafe_code, reason = "queues a copy between the two buffers")]

use nearwire_fallback::direct::{Chunks, Direct, Duty};
use nearwire_fallback::{Choice, Copiers, Routes, Rung, Verdict, choose};
use nearwire_ipc::{Buffer, Operand};
use nearwire_shm::Mapped;
use nearwire_shm::claim::Seat;

use super::context::{Cx, Job, Purpose};
use super::direct::{DirectRun, finish_alone};
use super::far::{Far, imported};
use super::transfer::{Initiator, OtherEnd, Phase, Role, Transfer};
use crate::link::env::{Env, Lent, Report};
use crate::link::key::Key;
use crate::link::peers::Peers;
use crate::link::records::Records;
use crate::memory::Region;

/// A get whose one chunk is being copied.
#[derive(Debug)]
pub struct Pull {
    pub lane: usize,
    key: Key,
    offset: u64,
    buffer: Buffer,
    seat: Seat<Mapped>,
    pub serial: u64,
    context: u64,
    verdict: Verdict,
}

impl Pull {
    /// Starts the get that will have `index` in the table, or else leaves no trace.
    #[inline]
    pub fn begin(
        cx: &mut Cx<'_>,
        index: usize,
        (key, offset): (&Key, u64),
        lent: &Lent,
    ) -> Option<Self> {
        let Lent { region: Region { buffer, fence }, context, .. } = *lent;
        let (handle, place) = key.handle.as_ref().zip(buffer.place())?;
        if fence.is_some() || key.has(Key::WAITING) || buffer.is_empty() {
            return None;
        }
        let lane = cx.peer.lane;
        let facts = cx.facts(&buffer, key, false, Routes::default());
        let Choice { verdict, copiers } = choose(&facts);
        let ours =
            copiers == Copiers::Target || copiers == Copiers::Either && cx.gpu.role.is_ours(lane);
        if verdict.rung() != Rung::GpuIpc || !ours {
            return None;
        }
        let import = cx.gpu.cached_import(cx.peer, handle, place)?;
        let peer = cx.peer;
        let seat = peer.entry(key)?.sit_and_claim(peer.connection.remote_lane)?;
        let before = Verdict::of(Rung::Staged);
        cx.env.counters.tracer.ladder((peer.id, false), &facts, [before, verdict]);
        let serial = cx.env.next_serial();
        let from = imported(&import, handle, (key.fixed.address, key.cursor()), offset);
        let job = Job { transfer: index, purpose: Purpose::Direct, import: Some(import) };
        // SAFETY: the range lies within both buffers, and our claim keeps them until the job ends.
        // The clone of the key keeps its layout.
        unsafe { cx.copy([Operand::of(&buffer, 0), from], buffer.len(), place, job) };
        Some(Self { lane, key: key.clone(), offset, buffer, seat, serial, context, verdict })
    }

    /// Ends it after its copy has succeeded. False if something has happened to it meanwhile.
    #[inline]
    pub fn finish(&self, peers: &Peers, records: &mut Records, env: &mut Env) -> bool {
        let is_open = self.seat.state().is_some_and(|state| !state.is_closed());
        if !is_open || peers[self.lane].is_lapsing() {
            return false;
        }
        finish_alone(&self.seat, self.lane, records);
        env.reports.push_back(Report::Got(self.context, Ok(self.verdict)));
        true
    }

    pub fn into_transfer(self, index: usize) -> Box<Transfer> {
        let Self { lane, key, offset, buffer, seat, serial, context, verdict } = self;
        let far = Far::of(&key, (offset, buffer.len()), Some(Rung::GpuIpc));
        let mut machine = Direct::initiator(Duty::Always);
        machine.set_copying(true);
        let run = DirectRun::new(machine, seat, Chunks::whole(buffer.len()), buffer.len(), far);
        let initiator =
            Initiator { verdict, ..Initiator::new(OtherEnd::Remote(key, offset), serial, context) };
        let mut transfer =
            Transfer::new(lane, buffer, false, Role::Initiator(initiator), Phase::Direct(run));
        (transfer.index, transfer.rung) = (index, Rung::GpuIpc);
        transfer
    }
}
