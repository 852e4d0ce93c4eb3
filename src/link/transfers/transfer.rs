//! One side's state of one transfer.

use std::collections::VecDeque;

use nearwire_fallback::piped::{Drain, Feed};
use nearwire_fallback::tuning::Way;
use nearwire_fallback::{Routes, Rung, Verdict};
use nearwire_ipc::{Buffer, Handle};

use super::direct::DirectRun;
use super::feed::{Admission, Via};
use super::tuning::Trial;
use crate::error::Bytes;
use crate::link::env::{Env, Report};
use crate::link::gpu::pipe_buffers::PipeBuffer;
use crate::link::key::Key;
use crate::link::wire::{Chunk, TO_OWNER};
use crate::memory::FenceId;
use crate::{Error, ErrorKind, Result};

/// What the caller has asked for.
#[derive(Debug)]
pub struct Initiator {
    pub other_end: OtherEnd,
    pub serial: u64,
    pub context: u64,
    pub fence: Option<FenceId>,
    /// The routes that have failed for this message.
    pub excluded: Routes,
    pub verdict: Verdict,
    /// Whether the caller has been told that its buffer is free, as it is before a put lands.
    pub reported: bool,
    /// Why it was stopped when that was too late. It fails so if this attempt does not succeed.
    pub last_chance: Option<Error>,
    pub trial: Trial,
}

impl Initiator {
    #[inline(always)]
    pub fn new(other_end: OtherEnd, serial: u64, context: u64) -> Self {
        Self {
            other_end,
            serial,
            context,
            fence: None,
            excluded: Routes::default(),
            verdict: Verdict::of(Rung::Staged),
            reported: false,
            last_chance: None,
            trial: Trial::Untimed,
        }
    }

    /// Tells the caller that its buffer is free.
    pub fn report(&mut self, outbound: bool, result: Result<()>, env: &mut Env) {
        self.reported = true;
        let report = if outbound { Report::Put } else { Report::Got };
        env.reports.push_back(report(self.context, result.map(|()| self.verdict)));
    }
}

#[derive(Debug)]
pub enum OtherEnd {
    /// A put or a get, at this offset of a peer's exposure.
    Remote(Key, u64),
    /// Copying the caller's own host bytes, at this address, into the buffer.
    Upload(u64),
}

#[derive(Debug)]
pub enum Role {
    Initiator(Initiator),
    /// The index of our exposure.
    Owner(usize),
}

#[derive(Debug)]
pub enum Phase {
    /// Between attempts, or before the first.
    Choosing,
    Direct(DirectRun),
    Feed(Feed<PipeBuffer>, Via),
    Drain(Drain),
    /// A piped put has left, and waits to hear that it has landed.
    Landing,
}

/// Why an attempt is being wound down.
#[derive(Debug)]
pub enum Ending {
    /// Its rung was refused. `for_pair` says that it would be for any buffer.
    Refused {
        cause: Error,
        for_pair: bool,
    },
    Failed(Error),
}

#[derive(Debug)]
pub struct Transfer {
    pub index: usize,
    pub lane: usize,
    /// Names the attempt in records: the initiator's index, and above it a serial number.
    pub id: u64,
    /// Our end, cut to the length of the transfer.
    pub buffer: Buffer,
    pub outbound: bool,
    pub rung: Rung,
    pub role: Role,
    pub phase: Phase,
    pub ending: Option<Ending>,
    /// Whether it is listed in `Transfers::running`.
    pub due: bool,
    pub admission: Admission,
    /// The admitted chunks from the peer's bounce buffer whose copies have not been queued.
    pub bounced: VecDeque<(Chunk, Handle)>,
}

/// What a step came to.
#[derive(Debug)]
pub enum Stepped {
    /// Nothing. Step it again in the next pass.
    Stuck,
    /// Something. Step it again in the next pass.
    Moved,
    /// It needs no step until a record comes or a copy ends.
    Parked,
    /// The attempt is over, and none of its copies is in flight.
    Ended,
}

impl Transfer {
    #[inline(always)]
    pub fn new(lane: usize, buffer: Buffer, outbound: bool, role: Role, phase: Phase) -> Box<Self> {
        let (index, id, rung, ending, due) = (0, 0, Rung::Staged, None, false);
        // Allocated first, so that it is made in its place.
        Box::write(
            Box::new_uninit(),
            Self {
                index,
                lane,
                id,
                buffer,
                outbound,
                rung,
                role,
                phase,
                ending,
                due,
                admission: Admission::New,
                bounced: VecDeque::new(),
            },
        )
    }

    pub fn serves(&self, exposure: usize) -> bool {
        matches!(self.role, Role::Owner(index) if index == exposure)
    }

    /// The way that its pair's tuner has chosen for it.
    #[inline]
    pub fn way(&self) -> Option<Way> {
        match self.role {
            Role::Initiator(Initiator { trial: Trial::Timed(way), .. }) => Some(way),
            _ => None,
        }
    }

    /// The id for records that we send.
    pub fn outgoing_id(&self) -> u64 {
        if matches!(self.role, Role::Initiator(_)) { self.id | TO_OWNER } else { self.id }
    }

    /// About how many bytes of this attempt nobody has begun to copy.
    pub fn left(&self) -> u64 {
        match &self.phase {
            Phase::Direct(run) => run.left(),
            Phase::Feed(feed, _) => feed.left(),
            Phase::Drain(drain) => drain.left(),
            Phase::Choosing => self.buffer.len(),
            Phase::Landing => 0,
        }
    }

    /// Starts no more work. A failure replaces a refusal, but not an earlier failure.
    pub fn end(&mut self, mut ending: Ending) {
        let left = self.left();
        match &mut self.phase {
            Phase::Direct(run) => run.stop(),
            Phase::Feed(feed, _) => feed.stop(),
            Phase::Drain(drain) => drain.stop(),
            Phase::Choosing | Phase::Landing => {}
        }
        if let Ending::Failed(error) = &mut ending
            && error.kind() == ErrorKind::PeerLost
            && left != 0
        {
            let (left, len) = (Bytes(left), Bytes(self.buffer.len()));
            *error = error.clone().and(format_args!("while {left} of {len} were still to go"));
        }
        if !matches!(self.ending, Some(Ending::Failed(_))) {
            self.ending = Some(ending);
        }
    }

    /// One of our own copies has failed. Only on the last rung is that the transfer's failure.
    pub fn copy_failed(&mut self, cause: Error, for_pair: bool) {
        let last = self.rung == Rung::Staged && !self.may_upload_again();
        self.end(if last { Ending::Failed(cause) } else { Ending::Refused { cause, for_pair } });
    }

    /// An upload's sender has long completed, so it gets a second try, from pageable memory.
    fn may_upload_again(&self) -> bool {
        let Role::Initiator(initiator) = &self.role else { return false };
        matches!(initiator.other_end, OtherEnd::Upload(_))
            && initiator.excluded == Routes::default()
    }
}
