//! The numbers that a call speaks in: an endpoint's for its peers, or the ranks of a group.

use nearwire::{Match, To, from, from_any, to};
use nearwire_groups::Group;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::arguments::{Number, Space, Wanted};
use crate::failure::Failure;
use crate::status::Status;

#[derive(Clone, Debug)]
pub struct Ranks(Option<Group>);

impl Ranks {
    pub const PEERS: Self = Self(None);

    pub fn in_group(group: Group) -> Self {
        Self(Some(group))
    }

    #[inline(always)]
    pub fn to(&self, dest: Number, tag: Number, space: Space) -> PyResult<To> {
        let to = match &self.0 {
            None => to(dest.0 as usize).space(space.0),
            Some(group) => without(space, group.to(dest.0 as usize))?,
        };
        Ok(to.tag(tag.0))
    }

    #[inline(always)]
    pub fn from(
        &self,
        source: Option<Number>,
        tag: Option<Number>,
        space: Space,
    ) -> PyResult<Match> {
        let any_tag = match (&self.0, source.map(|source| source.0 as usize)) {
            (None, peer) => peer.map_or(from_any(), from).space(space.0),
            (Some(group), None) => without(space, Ok(group.from_any()))?,
            (Some(group), Some(rank)) => without(space, group.from(rank))?,
        };
        Ok(tag.map_or(any_tag, |tag| any_tag.tag(tag.0)))
    }

    pub fn wanted(
        &self,
        source: Option<Number>,
        tag: Option<Number>,
        space: Space,
    ) -> PyResult<Wanted> {
        let from = self.from(source, tag, space)?;
        Ok(Wanted { ranks: self.clone(), from, source, tag, space })
    }

    /// The caller's number for a peer.
    #[inline(always)]
    pub fn of(&self, peer: usize) -> usize {
        self.0.as_ref().and_then(|group| group.rank_of(peer)).unwrap_or(peer)
    }

    #[inline(always)]
    pub fn status(&self, status: Status) -> Status {
        status.renumbered(|peer| self.of(peer))
    }

    #[cold]
    pub fn failure(&self, failure: Failure) -> Failure {
        if self.0.is_none() { failure } else { Failure::InGroup(failure.into(), self.clone()) }
    }

    #[inline(always)]
    pub fn tell(&self, result: Result<Status, Failure>) -> Result<Status, Failure> {
        result.map(|status| self.status(status)).map_err(|why| self.failure(why))
    }

    /// What follows a rank in a message.
    pub fn suffix(&self) -> &'static str {
        if self.0.is_none() { "" } else { " of the group" }
    }

    /// As in `rank 1 of the group (tag 7)`.
    pub fn spell(&self, envelope: Match) -> String {
        let text = if self.0.is_none() { envelope } else { envelope.space(0) }.to_string();
        let (any, tag) = text.split_at(text.find(" (").unwrap_or(text.len()));
        let rank = envelope.source().map_or(any.into(), |peer| format!("rank {}", self.of(peer)));
        format!("{rank}{}{tag}", self.suffix())
    }
}

/// A group's envelope, unless the call has named a space too.
fn without<T>(space: Space, envelope: nearwire::Result<T>) -> PyResult<T> {
    if space.0 != 0 {
        return Err(PyValueError::new_err("a group is a space of its own; give no space="));
    }
    Ok(envelope.map_err(Failure::Core)?)
}
