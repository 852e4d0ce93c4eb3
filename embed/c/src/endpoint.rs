//! An endpoint's life, its peers, and waiting on it.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::time::Duration;

use nearwire::{Builder, Endpoint};

use crate::config::{builder, close, nw_address, nw_config, open};
use crate::error::{Fused, NW_OK, Out, Result, given, invalid};
use crate::opaque::Seal;
use crate::options::{NW_FOREVER, peer_number, timeout};

/// Sends and receives tagged messages, by MPI's point-to-point rules.
#[derive(Debug)]
pub struct nw_endpoint {
    inner: Fused<Endpoint>,
    seal: Seal,
}

impl nw_endpoint {
    fn open(builder: Builder) -> Result<Self> {
        let endpoint = builder.open()?;
        Ok(Self { seal: Seal::new(&endpoint.address()), inner: Fused::new(endpoint) })
    }

    #[inline(always)]
    pub(crate) fn call(
        this: Option<&mut Self>,
        body: impl FnOnce(&mut Endpoint, Seal) -> Result,
    ) -> c_int {
        let seal = this.as_ref().map(|it| it.seal).unwrap_or_default();
        Fused::call(this.map(|it| &mut it.inner), "endpoint", |endpoint| body(endpoint, seal))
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

/// Withdraws pending operations and frees the endpoint. Completed sends can still be received.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_close(endpoint: *mut nw_endpoint) -> c_int {
    // SAFETY: C's promise.
    unsafe { close(endpoint, "endpoint") }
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
