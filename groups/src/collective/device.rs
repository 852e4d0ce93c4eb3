//! A blocking collective with buffers on a GPU. If all ranks' are, it runs on a channel of the
//! group's own. Otherwise those buffers pass through host memory.
#![allow(unsafe_code, reason = "runs the host's algorithm on its copies")]

use std::sync::Arc;
use std::task::Poll;

use nearwire::Result;
use nearwire::extension::{driver_error, within};
use nearwire_ipc::{Buffer, Fence, Kind, Place};
use nearwire_shm::Memory;

use super::deputy::{self, Offer};
use super::flow::Flow;
use super::host::{self, Workspace};
use super::session::flag;
use super::staging::Staging;
use super::{Session, Venue};
use crate::channel::{State, fits};
use crate::{ChannelOptions, lock};

/// Up to here, copies through the host beat a kernel that makes a shared GPU change process.
const STAGED_UP_TO: usize = 128 << 10;

/// What the driver says of a call's source and target.
#[derive(Debug, Default)]
pub struct Whereabouts {
    on_device: [Option<Buffer>; 2],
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
        self.on_device.iter().any(Option::is_some) || self.fences.iter().any(Option::is_some)
    }

    fn ask_driver(venue: &Venue, flow: &Flow<'_>) -> Result<Self> {
        let (mut found, mut places) = (Self::default(), [None; 2]);
        for (index, raw) in [&flow.source, &flow.target].into_iter().enumerate() {
            if index == 1 && flow.is_in_place && places[0].is_some() {
                found.on_device[1] = found.on_device[0].filter(|_| !raw.is_empty());
            } else if !raw.is_empty() {
                let (buffer, after) = venue.origin.classify(raw)?;
                found.on_device[index] =
                    Some(buffer).filter(|it| !matches!(it.kind(), Kind::Host | Kind::Pinned));
                found.fences[index] =
                    lock(&venue.readiness).check(&buffer, after).map_err(driver_error)?;
                let buffer = found.on_device[index].filter(|it| it.kind() != Kind::Mixed);
                places[index] = Some(buffer.and_then(|it| it.place()));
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
    /// The rank that has run the last call for all.
    deputy: usize,
    staging: Option<Staging>,
}

impl Device {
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
        let is_near = |place: &Place| self.channel.as_ref().is_none_or(|it| it.place == *place);
        let may_try = venue.may_use_kernels && !self.is_hopeless && fits(flow);
        if let Some(place) = found.place.filter(|it| may_try && is_near(it)) {
            let takes_turns = self
                .channel
                .as_ref()
                .map_or_else(|| venue.origin.gpus.shares_by_time(place), |it| it.takes_turns);
            let offer = takes_turns.then(|| Offer::new(session, flow, &found.on_device)).flatten();
            if offer.is_some() || !(takes_turns && is_small) {
                let outcome = self.on_device(session, flow, place, offer.as_ref());
                // A peer that has seen this rank's stamp would wait on the channel for ever.
                if let Some(channel) = self.channel.take_if(|_| venue.board.has_failed()) {
                    channel.fail(crate::invalid("its group is broken"));
                }
                if outcome.is_err() && offer.is_some() {
                    venue.outwait_claims();
                }
                if outcome? {
                    return Ok(());
                }
            }
        }
        let staging = match &mut self.staging {
            Some(staging) => Ok(staging),
            empty => Staging::new(&venue.origin).map(|it| empty.insert(it)),
        };
        let ends = staging
            .and_then(|it| it.begin(flow, found.on_device.map(|it| it.is_some())))
            .map_err(|why| session.refuse(why))?;
        // SAFETY: each end is the caller's host memory, or a copy of the same length.
        unsafe { host::run(session, workspace, flow, ends) }?;
        self.staging.as_mut().map_or(Ok(()), |it| it.finish(flow))
    }

    /// False if it has to go through the host after all.
    fn on_device(
        &mut self,
        session: &mut Session<'_, '_>,
        flow: &Flow<'_>,
        place: Place,
        offer: Option<&Offer>,
    ) -> Result<bool> {
        let (venue, _spinner) = (session.venue, session.venue.origin.gpus.spinner());
        let (mut first, mut now) = (flow.signature.0 | flag::ON_DEVICE, 0);
        if let Some(offer) = offer {
            session.outgoing(offer.bytes.len())?.write(0, &offer.bytes);
            (first, now) = (first | flag::OFFERS, deputy::now());
        }
        session.meet([first, flow.balance(), now])?;
        let all = session.verdict(|| Some(flow.clone()))?.all;
        if all & flag::ON_DEVICE == 0 {
            return Ok(false);
        }
        let offers = (all & flag::OFFERS != 0).then(|| deputy::hear(session, &mut self.deputy));
        if self.channel.is_none() {
            match State::open(session, &ChannelOptions::for_group(place)) {
                Ok(channel) => self.channel = Some(channel),
                Err(why) => {
                    tracing::info!("a group's collectives will go through the host: {why}");
                    self.is_hopeless = true;
                }
            }
        }
        let Some(channel) = &self.channel else { return venue.check().map(|()| false) };
        if let Some(offers) = offers.filter(|_| channel.takes_turns)
            && deputy::run(session, channel, flow, self.deputy, &offers)?
        {
            return Ok(true);
        }
        let ended =
            channel.enqueue_flow(flow, None).and_then(|call| channel.finish(&call, session.member));
        ended.map(|()| true).map_err(|why| venue.board.fail(why))
    }
}
