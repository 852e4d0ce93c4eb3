//! An endpoint's life, its peers, and waiting on it.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::time::Duration;

use nearwire::{Address, Builder, Endpoint, ErrorKind, PeerEvent};

use crate::config::{builder, nw_address, nw_config, open, utf8};
use crate::error::{Failure, Fused, NW_AGAIN, NW_OK, Out, Result, given, guard, invalid};
use crate::group::Spaces;
use crate::opaque::Seal;
use crate::options::{NW_ANY_PEER, NW_FOREVER, peer_number, timeout};

/// A peer outside the job has connected, whichever side began it.
pub const NW_PEER_JOINED: c_int = 1;
/// A peer or a rank has gone, and nw_last_error() says how. What it had sent can still be received.
pub const NW_PEER_LEFT: c_int = 2;
/// Events were dropped here, because only the newest 16,384 are kept. Ask nw_peers() who is there.
pub const NW_PEER_MISSED: c_int = 3;

/// A change among an endpoint's peers.
#[derive(Debug)]
#[repr(C)]
pub struct nw_peer_event {
    /// An NW_PEER_*. Skip one that you do not know.
    pub kind: c_int,
    /// With NW_PEER_LEFT, the error that operations with the peer give. Otherwise NW_OK.
    pub code: c_int,
    /// Its number, or NW_ANY_PEER with NW_PEER_MISSED.
    pub peer: i64,
    /// For later releases.
    pub reserved: [u64; 2],
}

/// Sends and receives tagged messages, by MPI's point-to-point rules.
#[derive(Debug)]
pub struct nw_endpoint {
    inner: Fused<Endpoint>,
    seal: Seal,
    groups: Spaces,
}

impl nw_endpoint {
    fn open(builder: Builder) -> Result<Self> {
        #[cfg(feature = "sim")]
        let builder = crate::sim::equip(builder);
        let (endpoint, groups) = (builder.open()?, Spaces::default());
        Ok(Self { seal: Seal::new(&endpoint.address()), inner: Fused::new(endpoint), groups })
    }

    #[inline(always)]
    pub(crate) fn call(
        this: Option<&mut Self>,
        body: impl FnOnce(&mut Endpoint, Seal) -> Result,
    ) -> c_int {
        Self::with_groups(
            this,
            #[inline(always)]
            |endpoint, seal, _| body(endpoint, seal),
        )
    }

    #[inline(always)]
    pub(crate) fn with_groups(
        this: Option<&mut Self>,
        body: impl FnOnce(&mut Endpoint, Seal, &mut Spaces) -> Result,
    ) -> c_int {
        match given(this, "endpoint") {
            Ok(Self { inner, seal, groups }) => {
                Fused::call(Some(inner), "endpoint", |endpoint| body(endpoint, *seal, groups))
            }
            Err(Failure(code)) => code,
        }
    }
}

/// Joins the ranks that its launcher started on this machine. With none, it is a job of one.
#[unsafe(no_mangle)]
pub extern "C" fn nw_join(endpoint: Option<&mut MaybeUninit<*mut nw_endpoint>>) -> c_int {
    open(endpoint, "endpoint", || nw_endpoint::open(Builder::new().launch()))
}

/// Opens an endpoint; in a job, once every rank is connected. `config` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_open(
    config: *const nw_config,
    endpoint: Option<&mut MaybeUninit<*mut nw_endpoint>>,
) -> c_int {
    // SAFETY: C's promise.
    open(endpoint, "endpoint", || nw_endpoint::open(unsafe { builder(config) }?))
}

/// The same for one that holds a name while it is open: any UTF-8 text but the empty one. It is
/// NW_ERROR_NAME_TAKEN while a live endpoint of this user has that name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_open_named(
    name: *const c_char,
    config: *const nw_config,
    endpoint: Option<&mut MaybeUninit<*mut nw_endpoint>>,
) -> c_int {
    // SAFETY: C's promises.
    open(endpoint, "endpoint", || unsafe {
        nw_endpoint::open(builder(config)?.name(utf8(name, "name")?))
    })
}

/// Gives the address that leads to whichever endpoint holds a name. Each connect to it asks who
/// does, and waits up to NEARWIRE_JOIN_TIMEOUT for somebody to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_named_address(
    name: *const c_char,
    address: Option<&mut MaybeUninit<nw_address>>,
) -> c_int {
    // SAFETY: C's promise.
    guard(|| nw_address::write(Address::named(unsafe { utf8(name, "name") }?)?, address))
}

/// Frees the endpoint, whatever it returns. It first waits for pending sends whose peers may still
/// receive them, up to NEARWIRE_LINGER, and fails if one was not delivered. Its channels end too, but
/// their handles and its groups must still be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_close(endpoint: *mut nw_endpoint) -> c_int {
    guard(|| {
        let handle = given(std::ptr::NonNull::new(endpoint), "endpoint")?;
        // SAFETY: C's promise.
        match unsafe { Box::from_raw(handle.as_ptr()) }.inner.into_inner() {
            (endpoint, true) => endpoint.abort(),
            (endpoint, false) => endpoint
                .close()
                .or_else(|why| if why.kind() == ErrorKind::Forked { Ok(()) } else { Err(why) })?,
        }
        Ok(NW_OK)
    })
}

/// Returns its number in its job, which is also the peer that reaches itself.
#[unsafe(no_mangle)]
pub extern "C" fn nw_rank(endpoint: Option<&mut nw_endpoint>) -> c_int {
    nw_endpoint::call(endpoint, |endpoint, _| Ok(endpoint.rank() as c_int))
}

/// Returns the number of ranks in its job; 1 if it is in none.
#[unsafe(no_mangle)]
pub extern "C" fn nw_size(endpoint: Option<&mut nw_endpoint>) -> c_int {
    nw_endpoint::call(endpoint, |endpoint, _| Ok(endpoint.size() as c_int))
}

/// Gives what another endpoint needs to connect to this one.
#[unsafe(no_mangle)]
pub extern "C" fn nw_get_address(
    endpoint: Option<&mut nw_endpoint>,
    address: Option<&mut MaybeUninit<nw_address>>,
) -> c_int {
    nw_endpoint::call(endpoint, |endpoint, _| nw_address::write(endpoint.address(), address))
}

/// Connects, unless that is done already, and gives the peer's number. The other side need not be
/// in the library, and need not connect in turn to receive or to answer.
#[unsafe(no_mangle)]
pub extern "C" fn nw_connect(
    endpoint: Option<&mut nw_endpoint>,
    address: Option<&nw_address>,
    peer: Option<&mut MaybeUninit<i64>>,
) -> c_int {
    nw_endpoint::call(endpoint, |endpoint, _| {
        given(peer, "peer")?.write(endpoint.connect(&nw_address::read(address)?)? as i64);
        Ok(NW_OK)
    })
}

/// Ends a connection. Pending operations with that peer fail on both sides.
#[unsafe(no_mangle)]
pub extern "C" fn nw_disconnect(endpoint: Option<&mut nw_endpoint>, peer: i64) -> c_int {
    nw_endpoint::call(endpoint, |endpoint, _| done(endpoint.disconnect(peer_number(peer)?)))
}

/// Returns how many peers are connected, itself aside, and writes the first `capacity` of them.
/// `peers` may be null if that is zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_peers(
    endpoint: Option<&mut nw_endpoint>,
    peers: *mut i64,
    capacity: usize,
) -> c_int {
    nw_endpoint::call(endpoint, |endpoint, _| {
        if peers.is_null() && capacity != 0 {
            return Err(invalid("the argument `peers` is null"));
        }
        let connected = endpoint.peers()?;
        for (at, peer) in connected.iter().take(capacity).enumerate() {
            // SAFETY: C has promised room for `capacity`.
            unsafe { peers.add(at).write(*peer as i64) };
        }
        Ok(connected.len() as c_int)
    })
}

/// Gives the oldest news of a peer that has joined or left, or NW_AGAIN if none has come in time.
#[unsafe(no_mangle)]
pub extern "C" fn nw_poll_peers(
    endpoint: Option<&mut nw_endpoint>,
    timeout_ns: i64,
    event: Option<&mut MaybeUninit<nw_peer_event>>,
) -> c_int {
    nw_endpoint::call(endpoint, |endpoint, _| {
        let out = given(event, "event")?;
        let (kind, code, peer) = match endpoint.peer_event(timeout(timeout_ns))? {
            Some(PeerEvent::Joined(peer)) => (NW_PEER_JOINED, NW_OK, peer as i64),
            Some(PeerEvent::Left(peer, why)) => (NW_PEER_LEFT, Failure::from(why).0, peer as i64),
            Some(_) => (NW_PEER_MISSED, NW_OK, NW_ANY_PEER),
            None => return Ok(NW_AGAIN),
        };
        out.write(nw_peer_event { kind, code, peer, reserved: [0; 2] });
        Ok(NW_OK)
    })
}

/// Waits until every rank of the job has called this. After NW_ERROR_TIMED_OUT, the next call goes
/// on with the same barrier.
#[unsafe(no_mangle)]
pub extern "C" fn nw_barrier(endpoint: Option<&mut nw_endpoint>, timeout_ns: i64) -> c_int {
    nw_endpoint::call(endpoint, |endpoint, _| match timeout(timeout_ns) {
        Some(timeout) => done(endpoint.barrier_for(timeout)),
        None => done(endpoint.barrier()),
    })
}

/// Moves pending operations on, without waiting and without taking a completion.
#[unsafe(no_mangle)]
pub extern "C" fn nw_progress(endpoint: Option<&mut nw_endpoint>) -> c_int {
    nw_endpoint::call(endpoint, |endpoint, _| done(endpoint.progress()))
}

/// Returns a file descriptor for poll() and its like. It stays the endpoint's. See nw_arm().
#[unsafe(no_mangle)]
pub extern "C" fn nw_descriptor(endpoint: Option<&mut nw_endpoint>) -> c_int {
    nw_endpoint::call(endpoint, |endpoint, _| Ok(endpoint.descriptor()?.as_raw_fd()))
}

/// Has the descriptor become readable when a call could make progress. Call it last before each
/// wait. Gives the longest that the wait may be: zero if there is work already, or NW_FOREVER.
#[unsafe(no_mangle)]
pub extern "C" fn nw_arm(
    endpoint: Option<&mut nw_endpoint>,
    timeout_ns: Option<&mut MaybeUninit<i64>>,
) -> c_int {
    nw_endpoint::call(endpoint, |endpoint, _| arm(timeout_ns, || endpoint.arm()))
}

pub(crate) fn arm(
    out: Out<i64>,
    arm: impl FnOnce() -> nearwire::Result<Option<Duration>>,
) -> Result {
    let nanoseconds = |limit: Duration| i64::try_from(limit.as_nanos()).unwrap_or(i64::MAX);
    given(out, "timeout_ns")?.write(arm()?.map_or(NW_FOREVER, nanoseconds));
    Ok(NW_OK)
}

#[inline(always)]
pub(crate) fn done(result: nearwire::Result<()>) -> Result {
    result?;
    Ok(NW_OK)
}
