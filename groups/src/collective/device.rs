//! A blocking collective with buffers on a GPU. If all ranks' are, it runs on a channel of the
//! group's own. Otherwise those buffers pass through host memory.
#![allow(unsafe_code, reason = "runs the host's algorithm on its copies")]

use std::sync::Arc;
use std::task::Poll;

use nearwire::Result;
use nearwire::extension::{driver_error, within};
use nearwire_ipc::{Fence, Kind, Place};

use super::flow::Flow;
use super::host::{self, Workspace};
use super::session::flag;
use super::staging::Staging;
use super::{Session, Venue};
use crate::channel::State;
use crate::{ChannelOptions, lock};

/// Up to here, copies through the host beat a kernel that makes a shared GPU change process.
const STAGED_UP_TO: usize = 128 << 10;

/// What the driver says of a call's source and target.
#[derive(Debug, Default)]
pub struct Whereabouts {
    on_device: [bool; 2],
    /// Where they are, if that is one place for all that are used.
    place: Option<Place>,
    /// The application's work that they wait for.
    fences: [Option<Arc<Fence>>; 2],
}

impl Whereabouts {
    #[inline]
    pub fn of(venue: &Venue, flow: &Flow<'_>) -> Result<Option<Self>> {
        let is_plain = nearwire::extension::is_plain;
        if is_plain(&flow.source) && is_plain(&flow.target) {
            return Ok(None);
        }
        Self::ask_driver(venue, flow).map(|it| Some(it).filter(Self::matters))
    }

    fn matters(&self) -> bool {
        self.on_device.contains(&true) || self.fences.iter().any(Option::is_some)
    }

    fn ask_driver(venue: &Venue, flow: &Flow<'_>) -> Result<Self> {
        let (mut found, mut places) = (Self::default(), [None; 2]);
        for (index, raw) in [&flow.source, &flow.target].into_iter().enumerate() {
            if index == 1 && flow.is_in_place && places[0].is_some() {
                found.on_device[1] = found.on_device[0] && !raw.is_empty();
            } else if !raw.is_empty() {
                let (buffer, after) = venue.origin.classify(raw)?;
                found.on_device[index] = !matches!(buffer.kind(), Kind::Host | Kind::Pinned);
                found.fences[index] =
                    lock(&venue.readiness).check(&buffer, after).map_err(driver_error)?;
                places[index] = Some(
                    buffer
                        .place()
                        .filter(|_| found.on_device[index] && buffer.kind() != Kind::Mixed),
                );
            }
        }
        let mut places = places.into_iter().flatten();
        found.place = places.next().flatten().filter(|first| places.all(|it| it == Some(*first)));
        Ok(found)
    }

    fn wait(&self, session: &mut Session<'_, '_>) -> Result<()> {
        for fence in self.fences.iter().flatten() {
            let poll = || match fence.poll() {
                Poll::Ready(outcome) => Some(outcome.map_err(driver_error)),
                Poll::Pending => session.venue.check().err().map(Err),
            };
            let outcome = session.member.until(poll);
            outcome.map_err(|why| within(why, format_args!("waiting for {fence}")))??;
        }
        Ok(())
    }
}

/// What a group keeps for it between calls. All ranks have a channel, or none has.
#[derive(Debug, Default)]
pub struct Device {
    channel: Option<State>,
    /// Whether opening one has failed.
    is_hopeless: bool,
    /// Whether enqueueing a call early has turned out wrong.
    is_wary: bool,
    staging: Option<Staging>,
}

impl Device {
    /// Follows a first round. If some rank has enqueued a call that will not run, all drop the channel.
    /// So does a rank of a broken group, since a peer that saw its stamp would wait there for ever.
    pub fn note_miss(&mut self, session: &mut Session<'_, '_>) {
        let is_enqueued = std::mem::take(&mut session.seat.flags) & flag::ENQUEUED != 0;
        if is_enqueued || session.venue.board.has_failed() {
            self.channel
                .iter()
                .for_each(|channel| _ = channel.refuse(crate::invalid("the ranks differ")));
            (self.channel, self.is_wary) = (None, true);
        }
    }

    pub fn run(
        &mut self,
        session: &mut Session<'_, '_>,
        workspace: &mut Workspace,
        flow: &Flow<'_>,
        found: &Whereabouts,
    ) -> Result<()> {
        let venue = session.venue;
        found.wait(session).map_err(|why| venue.give_up(why))?;
        let is_small = flow.source.len().max(flow.target.len()) <= STAGED_UP_TO;
        let place = found.place.filter(|place| {
            let is_near = self.channel.as_ref().is_none_or(|channel| channel.place == *place);
            is_near
                && venue.may_use_kernels
                && !self.is_hopeless
                && !(is_small && venue.origin.gpus.shares_by_time(*place))
        });
        if let Some(place) = place
            && self.on_channel(session, flow, place)?
        {
            return Ok(());
        }
        let staging = match &mut self.staging {
            Some(staging) => Ok(staging),
            empty => Staging::new(&venue.origin).map(|it| empty.insert(it)),
        };
        let ends = staging
            .and_then(|it| it.begin(flow, found.on_device))
            .map_err(|why| session.refuse(why))?;
        // SAFETY: each end is the caller's host memory, or a copy of the same length.
        unsafe { self.on_host(session, workspace, flow, ends) }?;
        self.staging.as_mut().map_or(Ok(()), |it| it.finish(flow))
    }

    /// # Safety
    /// As for [`host::run`].
    #[inline(always)]
    pub unsafe fn on_host(
        &mut self,
        session: &mut Session<'_, '_>,
        workspace: &mut Workspace,
        flow: &Flow<'_>,
        ends: [nearwire_layout::End; 2],
    ) -> Result<()> {
        // A rank that had hoped for the GPU has its bytes on the host by the second try.
        // SAFETY: the caller's promise.
        while !unsafe { host::run(session, workspace, flow, ends) }? {
            self.note_miss(session);
        }
        Ok(())
    }

    /// False if it has to go through the host after all.
    fn on_channel(
        &mut self,
        session: &mut Session<'_, '_>,
        flow: &Flow<'_>,
        place: Place,
    ) -> Result<bool> {
        let (venue, _spinner) = (session.venue, session.venue.origin.gpus.spinner());
        // Where ranks take turns, one that waited for the others first would need two turns.
        let is_early =
            |channel: &&State| channel.takes_turns && !self.is_wary && channel.is_one_step(flow);
        let early = self.channel.as_ref().filter(is_early);
        let flags = flag::ON_DEVICE | (u64::from(early.is_some()) * flag::ENQUEUED);
        let rounds = &mut session.seat.rounds;
        rounds.stamp([flow.signature.0 | flags, flow.balance(), flow.source.len() as u64]);
        // Two calls that differ would fail the channel under a rank that is still in the last one.
        let early = early.filter(|_| rounds.is_unopposed()).map(|it| it.enqueue_flow(flow, None));
        let verdict = session.wait().and_then(|()| session.verdict(Some(flow)));
        if !verdict.as_ref().is_ok_and(|it| it.all & flag::ON_DEVICE != 0) {
            session.seat.flags |= flags;
            verdict?;
            self.note_miss(session);
            return Ok(false);
        }
        session.seat.flags = 0;
        if self.channel.is_none() {
            match State::open(session, &ChannelOptions::for_group(place)) {
                Ok(channel) => self.channel = Some(channel),
                Err(_) => self.is_hopeless = true,
            }
        }
        let Some(channel) = &self.channel else { return venue.check().map(|()| false) };
        let enqueued = early.unwrap_or_else(|| channel.enqueue_flow(flow, None));
        let ended = enqueued.and_then(|call| channel.finish(&call, session.member));
        ended.map(|()| true).map_err(|why| venue.board.fail(why))
    }
}
