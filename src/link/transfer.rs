//! The one transfer engine: every put, get and large message is a [`Transfer`] on each side.
//!
//! The *initiator* asks the ladder, runs the rung, and on a refusal drains it and asks again.
//! The *owner* of the exposed buffer only does what each attempt asks of it.

use std::collections::VecDeque;

use bytemuck::bytes_of;
use nearwire_fallback::piped::{Drain, Feed};
use nearwire_fallback::{Routes, Rung, Verdict};
use nearwire_ipc::{Buffer, Extent, Handle};

use super::carrier::Carrier;
use super::core::{Core, CoreEvent, Ended};
use super::device::Purpose;
use super::direct::DirectRun;
use super::feed::{Seniority, Via};
use super::fences::FenceId;
use super::key::Key;
use super::pace::Pace;
use super::wire::{self, End, Loan, TO_OWNER, kind};
use crate::error::Bytes;
use crate::{Error, ErrorKind, Result};

/// Names a transfer that this link has begun.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TransferId {
    pub(super) index: usize,
    pub(super) serial: u64,
}

/// What the caller has asked for.
#[derive(Debug)]
pub(super) struct Quest {
    pub goal: Goal,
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
    pub pace: Pace,
}

impl Quest {
    #[inline(always)]
    pub fn new(goal: Goal, serial: u64, context: u64) -> Self {
        Self {
            goal,
            serial,
            context,
            fence: None,
            excluded: Routes::default(),
            verdict: Verdict::of(Rung::Staged),
            reported: false,
            last_chance: None,
            pace: Pace::Untimed,
        }
    }
}

#[derive(Debug)]
pub(super) enum Goal {
    /// A put or a get, at this offset of a peer's exposure.
    Remote(Key, u64),
    /// Copying the caller's own host bytes, at this address, into the buffer.
    Upload(u64),
}

#[derive(Debug)]
pub(super) enum Role {
    Initiator(Quest),
    /// The index of our exposure.
    Owner(usize),
}

#[derive(Debug)]
pub(super) enum Phase {
    /// Between attempts, or before the first.
    Choosing,
    Direct(DirectRun),
    Feed(Feed<Carrier>, Via),
    Drain(Drain),
    /// A piped put has left, and waits to hear that it has landed.
    Landing,
}

/// Why an attempt is being wound down.
#[derive(Debug)]
pub(super) enum Ending {
    /// Its rung was refused. `for_pair` says that it would be for any buffer.
    Refused {
        cause: Error,
        for_pair: bool,
    },
    Failed(Error),
}

#[derive(Debug)]
pub(super) struct Transfer {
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
    /// Whether it is listed in `Core::running`.
    pub due: bool,
    pub seniority: Seniority,
    /// The admitted loans from the peer's bounce buffer whose copies have not been queued.
    pub bounced: VecDeque<(Loan, Handle)>,
}

/// What a step came to.
#[derive(Debug)]
pub(super) enum Stepped {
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
                seniority: Seniority::New,
                bounced: VecDeque::new(),
            },
        )
    }

    pub fn is_with(&self, lane: usize) -> bool {
        self.lane == lane
    }

    pub fn serves(&self, exposure: usize) -> bool {
        matches!(self.role, Role::Owner(index) if index == exposure)
    }

    /// The id for records that we send.
    pub fn outgoing_id(&self) -> u64 {
        if matches!(self.role, Role::Initiator(_)) { self.id | TO_OWNER } else { self.id }
    }

    /// About how many bytes of this attempt nobody has begun to copy.
    fn left(&self) -> u64 {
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
        let Role::Initiator(quest) = &self.role else { return false };
        matches!(quest.goal, Goal::Upload(_)) && quest.excluded == Routes::default()
    }
}

impl Core {
    /// Takes a transfer in, and gives it its first step.
    pub(super) fn start(&mut self, mut transfer: Box<Transfer>) -> usize {
        let index = self.transfers.insert(None);
        transfer.index = index;
        self.peer_mut(transfer.lane).transfers += 1;
        if let Role::Owner(exposure) = transfer.role {
            self.exposures[exposure].users += 1;
            if !matches!(transfer.phase, Phase::Direct(_)) {
                self.served.insert((transfer.lane, transfer.id), index);
            }
        }
        self.step(transfer);
        index
    }

    /// Takes out the transfer that a peer's record names, if that attempt is still going.
    /// It must be passed to `step`.
    #[inline]
    pub(super) fn take_named(&mut self, lane: usize, id: u64) -> Option<Box<Transfer>> {
        if id & TO_OWNER != 0 {
            return self.transfers[*self.served.get(&(lane, id & !TO_OWNER))?].take();
        }
        self.transfers.get_mut(id as u32 as usize)?.take_if(|it| {
            let remote = matches!(&it.role, Role::Initiator(Quest { goal: Goal::Remote(..), .. }));
            remote && it.id == id && it.lane == lane
        })
    }

    /// Steps a transfer that was taken out, and puts it back unless it has ended.
    /// Returns whether it moved.
    pub(super) fn step(&mut self, mut transfer: Box<Transfer>) -> bool {
        let mut moved = false;
        let stepped = loop {
            let stepped = match transfer.phase {
                Phase::Choosing => self.begin_attempt(&mut transfer),
                Phase::Direct(_) => self.step_direct(&mut transfer),
                Phase::Feed(..) => self.step_feed(&mut transfer),
                Phase::Drain(_) => self.step_drain(&mut transfer),
                Phase::Landing if transfer.ending.is_some() => Stepped::Ended,
                Phase::Landing => Stepped::Parked,
            };
            if !matches!(stepped, Stepped::Ended) {
                break stepped;
            }
            if !self.attempt_ended(&mut transfer) {
                self.finish(transfer);
                return true;
            }
            moved = true;
        };
        if !matches!(stepped, Stepped::Parked) && !std::mem::replace(&mut transfer.due, true) {
            self.running.push(transfer.index);
        }
        let index = transfer.index;
        self.transfers[index] = Some(transfer);
        moved || matches!(stepped, Stepped::Moved)
    }

    pub(super) fn step_transfers(&mut self) -> bool {
        let mut moved = false;
        let mut due = std::mem::replace(&mut self.running, std::mem::take(&mut self.spare));
        for index in due.drain(..) {
            // The index may be that of a transfer that has ended since it was listed.
            if let Some(mut transfer) =
                self.transfers.get_mut(index).and_then(|it| it.take_if(|it| it.due))
            {
                transfer.due = false;
                moved |= self.step(transfer);
            }
        }
        self.spare = due;
        #[cfg(feature = "sim")]
        crate::sim::end_if_killed();
        moved
    }

    /// Tells the other side of a piped attempt what it needs to know. Returns whether the
    /// transfer goes on: to another attempt, or to wait for its landing.
    fn attempt_ended(&mut self, transfer: &mut Transfer) -> bool {
        let piped = matches!(transfer.phase, Phase::Feed(..) | Phase::Drain(_) | Phase::Landing);
        let fed = matches!(transfer.phase, Phase::Feed(..));
        let (lane, id) = (transfer.lane, transfer.outgoing_id());
        let Role::Initiator(quest) = &mut transfer.role else {
            let (outcome, cause) = match &transfer.ending {
                None => (End::LANDED, None),
                Some(Ending::Failed(cause)) => (End::FAILED, Some(cause)),
                Some(Ending::Refused { cause, for_pair }) => {
                    (End::REFUSED + u64::from(*for_pair), Some(cause))
                }
            };
            if piped && (cause.is_some() || !fed) {
                let body = cause.map(wire::encode_error).unwrap_or_default();
                self.post(lane, kind::END, bytes_of(&End { id, outcome }), &body);
            }
            return false;
        };
        if piped && transfer.ending.is_some() && matches!(quest.goal, Goal::Remote(..)) {
            self.post(lane, kind::STOP, bytes_of(&id), &[]);
        }
        match transfer.ending.take_if(|it| matches!(it, Ending::Refused { .. })) {
            Some(Ending::Refused { cause, for_pair }) => {
                if piped && quest.pace != Pace::Impatient {
                    self.pipe_refused(lane, transfer.outbound, quest, &cause, for_pair);
                }
                transfer.phase = Phase::Choosing;
                true
            }
            _ if fed && transfer.ending.is_none() => {
                // On any higher rung the bytes may be needed again, for the next one.
                if transfer.rung == Rung::Staged {
                    self.report(quest, true, Ok(()));
                }
                transfer.phase = Phase::Landing;
                true
            }
            _ => false,
        }
    }

    fn report(&mut self, quest: &mut Quest, outbound: bool, result: Result<()>) {
        quest.reported = true;
        let (context, result) = (quest.context, result.map(|()| quest.verdict));
        let what = if outbound { Ended::Put } else { Ended::Get };
        self.events.push_back(CoreEvent::Done { context, what, result });
    }

    pub(super) fn finish(&mut self, mut transfer: Box<Transfer>) {
        let Transfer { index, lane, id, outbound, .. } = *transfer;
        self.transfers.remove(index);
        self.transfer_ended(lane);
        let (ending, len) = (transfer.ending.take(), transfer.buffer.len());
        let failure = ending.map(|(Ending::Failed(cause) | Ending::Refused { cause, .. })| cause);
        match &mut transfer.role {
            &mut Role::Owner(exposure) => {
                self.exposures[exposure].users -= 1;
                if !matches!(transfer.phase, Phase::Direct(_)) {
                    self.served.remove(&(lane, id));
                }
            }
            Role::Initiator(quest) => {
                self.clock_off(lane, quest, failure.is_none().then_some(len));
                if outbound {
                    self.peer_mut(lane).unlanded.remove(&quest.serial);
                }
                if !quest.reported {
                    self.report(quest, outbound, failure.map_or(Ok(()), Err));
                } else if let Some(failure) = failure {
                    self.peer_mut(lane).put_error.get_or_insert(failure);
                }
            }
        }
    }

    /// A device copy of a transfer has ended.
    pub(super) fn copied(&mut self, index: usize, purpose: Purpose, result: Result<()>) {
        let Some(mut transfer) = self.transfers[index].take() else { return };
        let lane = transfer.lane;
        self.peer_mut(lane).copies -= 1;
        match (purpose, &mut transfer.phase) {
            (Purpose::Direct, _) => {
                self.chunk_copied(
                    &mut transfer,
                    result.map_err(|cause| (cause, Extent::Allocation)),
                );
                self.step(transfer);
                return;
            }
            (Purpose::Fill(chunk), Phase::Feed(feed, _)) => feed.filled(chunk),
            (Purpose::Land(carrier), Phase::Drain(drain)) => {
                drain.copied();
                carrier.into_iter().for_each(|carrier| self.device.carriers.give(carrier));
            }
            (Purpose::LandLoan(loan), Phase::Drain(drain)) => {
                drain.copied();
                self.post(lane, kind::RETURN, bytes_of(&loan), &[]);
            }
            _ => debug_assert!(false, "a transfer changed phase under its copy"),
        }
        if let Err(cause) = result {
            transfer.copy_failed(cause, false);
        }
        self.step(transfer);
    }

    /// Fails the chosen transfers, each as soon as its claimed work has ended.
    pub(super) fn stop_transfers(&mut self, chosen: impl Fn(&Transfer) -> bool, why: &Error) {
        self.unfold_pulls();
        let all = self.transfers.iter().filter(|(_, it)| it.as_deref().is_some_and(&chosen));
        for index in all.map(|(index, _)| index).collect::<Vec<_>>() {
            self.stop_at(index, why.clone());
        }
    }

    /// Lets a transfer end by itself if all that is left of it is claimed work, which must be
    /// waited for anyway. Returns whether that is so.
    pub fn let_finish(&mut self, id: TransferId, why: &Error) -> bool {
        self.unfold_pulls();
        let Some(Some(transfer)) = self.transfers.get_mut(id.index) else { return false };
        let copying = matches!(transfer.phase, Phase::Direct(_) | Phase::Drain(_));
        let too_late = copying && transfer.ending.is_none() && transfer.left() == 0;
        match &mut transfer.role {
            Role::Initiator(quest) if quest.serial == id.serial && too_late => {
                quest.last_chance = Some(why.clone());
                true
            }
            _ => false,
        }
    }

    /// Has a timeout say which stream was busy, if a transfer waits for one.
    pub fn explain(&self, id: TransferId, why: Error) -> Error {
        let role = self.transfers.get(id.index).and_then(Option::as_ref).map(|it| &it.role);
        match role {
            Some(Role::Initiator(quest)) if quest.serial == id.serial => match &quest.goal {
                Goal::Remote(key, _)
                    if quest.fence.is_none()
                        && key.has(Key::WAITING)
                        && why.kind() == ErrorKind::TimedOut =>
                {
                    why.and("while the peer's buffer was waiting for a busy GPU stream")
                }
                _ => self.device.fences.explain(quest.fence, why),
            },
            _ => why,
        }
    }

    /// Does what `stop_transfers` does to one transfer, unless it has ended.
    pub fn stop_transfer(&mut self, id: TransferId, why: Error) {
        self.unfold_pulls();
        let role = self.transfers.get(id.index).and_then(Option::as_ref).map(|it| &it.role);
        if matches!(role, Some(Role::Initiator(quest)) if quest.serial == id.serial) {
            self.stop_at(id.index, why);
        }
    }

    pub(super) fn stop_at(&mut self, index: usize, why: Error) {
        if let Some(mut transfer) = self.transfers.get_mut(index).and_then(Option::take) {
            transfer.end(Ending::Failed(why));
            self.step(transfer);
        }
    }
}
