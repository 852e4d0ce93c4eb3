//! What a step of one transfer works with.
#![allow(unsafe_code, reason = "queues copies between raw addresses")]

use std::collections::VecDeque;

use nearwire_fallback::tuning::{CopyTuner, Way};
use nearwire_fallback::{Facts, Route, Routes, Rung};
use nearwire_ipc::{Buffer, CopyOp, Import, Operand, Place};
use slab::Slab;

use super::far_heap::FarHeap;
use super::puts::Puts;
use super::refusals::{RefusalExtent, Refusals};
use crate::Error;
use crate::link::env::Env;
use crate::link::exposures::Exposures;
use crate::link::gpu::Gpu;
use crate::link::gpu::pipe_buffers::PipeBuffer;
use crate::link::key::{Key, end_of};
use crate::link::peers::Peer;
use crate::link::records::Records;

/// What the transfers with one peer share.
#[derive(Default)]
pub struct Pair {
    pub transfers: usize,
    /// Our device copies that touch the peer's memory or serve its transfers.
    pub copies: usize,
    /// The entry of its table that our last transfer used.
    pub last_entry: u32,
    /// Whether a piped transfer has begun or moved since that was last asked.
    pub heard: bool,
    /// The length of its last request, if that was a get through the wide buffers. A guess uses it up.
    pub staged_len: u64,
    /// The feeds that are under way, and the transfers that wait to be among them.
    pub feeds: usize,
    pub waiting_feeds: VecDeque<usize>,
    pub heap: FarHeap,
    pub refusals: Refusals,
    pub tuner: CopyTuner,
    pub puts: Puts,
}

/// What a copy in flight is for.
#[derive(Debug)]
pub enum Purpose {
    /// A claimed chunk of a direct transfer, or the whole of a pull.
    Direct,
    /// Filling this chunk of a feed.
    Fill(u64),
    /// Emptying a buffer of ours into the caller's, or the caller's own bytes.
    Land(Option<PipeBuffer>),
    /// Emptying the peer's buffer with this chunk number.
    LandChunk(u64),
}

#[derive(Debug)]
pub struct Job {
    pub transfer: usize,
    pub purpose: Purpose,
    /// Kept open until the copy has ended.
    pub import: Option<Import>,
}

pub struct Cx<'a> {
    pub peer: &'a Peer,
    pub pair: &'a mut Pair,
    /// By the token of their copies.
    pub jobs: &'a mut Slab<Job>,
    pub exposures: &'a Exposures,
    pub gpu: &'a mut Gpu,
    pub records: &'a mut Records,
    pub env: &'a mut Env,
}

impl Cx<'_> {
    /// Queues a device copy.
    ///
    /// # Safety
    /// Both sides must be `len` bytes long, and stay valid until the transfer is told of the end.
    #[inline]
    pub unsafe fn copy(&mut self, ends: [Operand; 2], len: u64, place: Place, job: Job) {
        self.pair.copies += 1;
        let token = self.jobs.insert(job) as u64;
        // SAFETY: the caller's promise.
        unsafe { self.gpu.copy(CopyOp::new(ends, len, place, token)) };
    }

    #[inline]
    pub fn facts(&self, buffer: &Buffer, key: &Key, outbound: bool, excluded: Routes) -> Facts {
        let ours = (end_of(buffer), buffer.allocation());
        let theirs = (key.end(), key.handle.as_ref().map_or(0, |handle| handle.allocation()));
        let (mut source, mut target) = if outbound { (ours, theirs) } else { (theirs, ours) };
        let mut refused = excluded | self.pair.refusals.between(outbound, source.1, target.1);
        if key.has(Key::REFUSED) {
            // It is of a kind that can be exported, so the reason given is the refusal, or the
            // layout if that kept its owner from asking.
            let theirs = &mut if outbound { &mut target } else { &mut source }.0;
            theirs.exportable = true;
            refused.add(Route::of(Rung::GpuIpc, outbound).filter(|_| theirs.addressable));
        }
        let place = buffer.place();
        let takes_turns = place.map(|place| self.gpu.driver().shares_by_time(place));
        let is_one_gpu = key.handle.as_ref().zip(place).is_some_and(|it| it.0.gpu() == it.1.gpu());
        Facts {
            len: buffer.len(),
            source: source.0,
            target: target.0,
            same_process: self.peer.same_process,
            shared_gpu: is_one_gpu && takes_turns == Some(true),
            concurrent_gpu: takes_turns == Some(false),
            refused,
            way: Way::Both,
            limits: self.peer.limits,
        }
    }

    /// Counts and remembers a refusal of the route on which the source, or the target, copies.
    pub fn note_refusal(
        &mut self,
        outbound: bool,
        (rung, source_copies): (Rung, bool),
        scope: RefusalExtent,
        cause: &Error,
    ) {
        self.pair.refusals.remember(outbound, Route::of(rung, source_copies), scope);
        // Every rung fails with a peer that has died, and that is reported as what it is.
        if !self.peer.is_lapsing() {
            let peer = (self.peer.id != self.env.rank).then_some(self.peer.id);
            self.env.counters.count_refusal(rung, peer, cause);
        }
    }
}
