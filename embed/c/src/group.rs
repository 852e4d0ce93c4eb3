//! Groups, and the way between their ranks and an endpoint's peers.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::{Arc, Weak};
use std::time::Duration;

use nearwire::Endpoint;
use nearwire_groups::{Group, Groups, Member};
use rustc_hash::FxHashMap;

use crate::config::close;
use crate::endpoint::nw_endpoint;
use crate::error::{NW_OK, Result, given, guard, invalid};
use crate::opaque::{Seal, list};
use crate::options::{NW_ANY_PEER, peer_number, timeout};
use crate::status::peer_or_any;

/// An ordered set of endpoints, whose messages no receive outside it can match; see
/// nw_options.group. Its members make the calls that involve them all in the same order.
#[derive(Debug)]
pub struct nw_group {
    pub(crate) inner: Arc<Group>,
    /// That of its endpoint.
    seal: Seal,
}

impl nw_group {
    /// The endpoint's number for a rank, and the matching space of a message to or from it.
    pub(crate) fn route(&self, rank: i64, is_send: bool, seal: Seal) -> Result<(i64, u32)> {
        let group = &self.inner;
        if seal != self.seal {
            return Err(invalid("nw_options.group was formed on another endpoint"));
        }
        if rank == NW_ANY_PEER && !is_send {
            return Ok((rank, group.space(group.rank())?));
        }
        let rank = peer_number(rank)?;
        Ok((group.peer(rank)? as i64, group.space(if is_send { rank } else { group.rank() })?))
    }
}

/// The rank of a status's peer.
pub(crate) fn rank_in(group: &Group, peer: i64) -> i64 {
    peer_or_any(usize::try_from(peer).ok().and_then(|peer| group.rank_of(peer)))
}

/// An endpoint's groups, by what a completion tells of them: its space and, since each member picks
/// its own, the peer of a send.
#[derive(Debug, Default)]
pub(crate) struct Spaces(FxHashMap<(u32, Option<i64>), Weak<Group>>);

impl Spaces {
    fn add(&mut self, group: &Arc<Group>) -> Result<()> {
        if self.0.len() + group.size() >= self.0.capacity() {
            self.0.retain(|_, group| group.strong_count() > 0);
        }
        self.0.insert((group.space(group.rank())?, None), Arc::downgrade(group));
        for rank in 0..group.size() {
            let key = (group.space(rank)?, Some(group.peer(rank)? as i64));
            self.0.insert(key, Arc::downgrade(group));
        }
        Ok(())
    }

    /// A completion's peer, as its call named it.
    pub fn rank(&self, peer: i64, space: u32, is_send: bool) -> i64 {
        let group = self.0.get(&(space, is_send.then_some(peer))).and_then(Weak::upgrade);
        group.map_or(peer, |group| rank_in(&group, peer))
    }
}

/// The endpoint, for a call that involves a whole group.
pub(crate) fn member(endpoint: &mut Endpoint, timeout: Option<Duration>) -> Member<'_> {
    match timeout {
        Some(timeout) => endpoint.within(timeout),
        None => endpoint.into(),
    }
}

/// The array that is called `name`, unless it is null and empty.
///
/// # Safety
/// That of [`list`].
pub(crate) unsafe fn peer_list(
    start: *const i64,
    count: usize,
    name: &str,
) -> Result<Option<Vec<usize>>> {
    // SAFETY: the caller's promise.
    let peers = unsafe { list(start, count, name) }?.iter().copied().map(peer_number);
    (!start.is_null()).then(|| peers.collect()).transpose()
}

/// Forms a group of these peers in this order, among them the endpoint's own rank; with null and
/// zero, of the whole job. Each of them must call it with the same endpoints in the same order, by
/// its own numbers for them. An endpoint with groups keeps nw_options.space below 2^31.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_group_form(
    endpoint: Option<&mut nw_endpoint>,
    peers: *const i64,
    count: usize,
    timeout_ns: i64,
    group: Option<&mut MaybeUninit<*mut nw_group>>,
) -> c_int {
    let group = group.map(|it| it.write(std::ptr::null_mut()));
    nw_endpoint::with_groups(endpoint, |endpoint, seal, groups| {
        let (out, member) = (given(group, "group")?, member(endpoint, timeout(timeout_ns)));
        // SAFETY: C's promise.
        let inner = Arc::new(match unsafe { peer_list(peers, count, "peers") }? {
            Some(peers) => member.group_of(&peers)?,
            None => member.group()?,
        });
        groups.add(&inner)?;
        *out = Box::into_raw(Box::new(nw_group { inner, seal }));
        Ok(NW_OK)
    })
}

/// Returns this member's place in it.
#[unsafe(no_mangle)]
pub extern "C" fn nw_group_rank(group: Option<&nw_group>) -> c_int {
    guard(|| Ok(given(group, "group")?.inner.rank() as c_int))
}

/// Returns the number of its members.
#[unsafe(no_mangle)]
pub extern "C" fn nw_group_size(group: Option<&nw_group>) -> c_int {
    guard(|| Ok(given(group, "group")?.inner.size() as c_int))
}

/// Gives the endpoint's number for a member.
#[unsafe(no_mangle)]
pub extern "C" fn nw_group_peer(
    group: Option<&nw_group>,
    rank: i64,
    peer: Option<&mut MaybeUninit<i64>>,
) -> c_int {
    guard(|| {
        given(peer, "peer")?.write(given(group, "group")?.inner.peer(peer_number(rank)?)? as i64);
        Ok(NW_OK)
    })
}

/// Breaks the group for all its members, whose collectives then fail with NW_ERROR_CANCELLED. Any
/// thread may call it. Messages within the group, and its channels, go on.
#[unsafe(no_mangle)]
pub extern "C" fn nw_group_abort(group: Option<&nw_group>) -> c_int {
    guard(|| {
        given(group, "group")?.inner.abort();
        Ok(NW_OK)
    })
}

/// Frees a group that no operation is using. Its requests and channels go on. The other members
/// play no part, but a collective that waits for this one fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_group_free(group: *mut nw_group) -> c_int {
    // SAFETY: C's promise.
    unsafe { close(group, "group") }
}
