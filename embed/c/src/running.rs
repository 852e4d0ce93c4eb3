//! The three ways to run a collective: blocking, as a request, and enqueued on a channel.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::null;
use std::time::Duration;

use nearwire_groups::{Collective, CollectiveRequest, Member, Patience, Stream};

use crate::channel::nw_channel;
use crate::collective::{
    NW_PATTERN_ALLREDUCE, NW_PATTERN_BARRIER, NW_PATTERN_BROADCAST, nw_collective,
};
use crate::config::{close, open};
use crate::endpoint::{done, nw_endpoint};
use crate::error::{NW_AGAIN, NW_ERROR_INTERNAL, Result, given, guard, last_message};
use crate::group::{member, nw_group};
use crate::options::{Options, nw_options, timeout};

/// A collective that has been started. Threads may share it.
#[derive(Debug)]
pub struct nw_request(CollectiveRequest<()>);

/// The call and its timeout. Bad arguments give a refusal, since the peers wait for some call.
///
/// # Safety
/// Each pointer is null, or is as its fields describe.
#[inline]
unsafe fn translate(
    group: &nw_group,
    collective: *const nw_collective,
    options: *const nw_options,
) -> (Collective<'static>, Option<Duration>) {
    let mut limit = None;
    // SAFETY: the caller's promise.
    let call = unsafe {
        Options::new(options).and_then(|options| {
            limit = options.timeout();
            nw_collective::read(collective, options, group.inner.size())
        })
    };
    (call.unwrap_or_else(|_| Collective::invalid(&last_message())), limit)
}

/// Runs a wait, which moves the work of an endpoint on if there is one.
#[inline]
fn beside(
    endpoint: Option<&mut nw_endpoint>,
    limit: Option<Duration>,
    wait: impl FnOnce(Member<'_>) -> Result,
) -> c_int {
    match endpoint {
        Some(_) => nw_endpoint::call(endpoint, |endpoint, _| wait(member(endpoint, limit))),
        None => guard(|| wait(Member::alone(Patience::new(limit)))),
    }
}

/// Runs a collective, and moves the endpoint's other work on while it waits. With a null `endpoint`
/// it does not, and so any thread may call it. Of the options it reads the flags, the stream, the
/// layout and the timeout. If the ranks disagree, or one has a bad argument, it fails on all and
/// leaves the group as it was. A timeout or a lost member breaks the group, for all and for good.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_group_run(
    endpoint: Option<&mut nw_endpoint>,
    group: Option<&nw_group>,
    collective: *const nw_collective,
    options: *const nw_options,
) -> c_int {
    let code = guard(|| {
        let group = given(group, "group")?;
        // SAFETY: C's promises.
        let (call, limit) = unsafe { translate(group, collective, options) };
        Ok(beside(endpoint, limit, |member| done(group.inner.run(member, call))))
    });
    if let Some(group) = group.filter(|_| code == NW_ERROR_INTERNAL) {
        group.inner.abort();
    }
    code
}

/// The same for NW_PATTERN_BARRIER.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_group_barrier(
    endpoint: Option<&mut nw_endpoint>,
    group: Option<&nw_group>,
    options: *const nw_options,
) -> c_int {
    // SAFETY: C's promise.
    unsafe {
        nw_group_run(endpoint, group, &nw_collective::on(NW_PATTERN_BARRIER, null(), 0), options)
    }
}

/// The same for NW_PATTERN_BROADCAST of `len` bytes, in place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_group_broadcast(
    endpoint: Option<&mut nw_endpoint>,
    group: Option<&nw_group>,
    buffer: *mut c_void,
    len: usize,
    root: i64,
    options: *const nw_options,
) -> c_int {
    let call = nw_collective { root, ..nw_collective::on(NW_PATTERN_BROADCAST, buffer, len) };
    // SAFETY: C's promises.
    unsafe { nw_group_run(endpoint, group, &call, options) }
}

/// The same for NW_PATTERN_ALLREDUCE of `len` bytes, in place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_group_allreduce(
    endpoint: Option<&mut nw_endpoint>,
    group: Option<&nw_group>,
    buffer: *mut c_void,
    len: usize,
    op: c_int,
    r#type: c_int,
    options: *const nw_options,
) -> c_int {
    let call = nw_collective { op, r#type, ..nw_collective::on(NW_PATTERN_ALLREDUCE, buffer, len) };
    // SAFETY: C's promises.
    unsafe { nw_group_run(endpoint, group, &call, options) }
}

/// Starts a collective on a thread of the group's, before the group's later ones. Its buffers and
/// layouts are in use until the request has been seen to end. A bad argument is its result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_group_start(
    group: Option<&nw_group>,
    collective: *const nw_collective,
    options: *const nw_options,
    request: Option<&mut MaybeUninit<*mut nw_request>>,
) -> c_int {
    if let (Some(group), None) = (group, &request) {
        let refusal = Collective::invalid("the argument `request` is null");
        guard(|| done(group.inner.start((), None, |()| refusal).map(drop)));
    }
    open(request, "request", || {
        let group = given(group, "group")?;
        // SAFETY: C's promises.
        let (call, limit) = unsafe { translate(group, collective, options) };
        Ok(nw_request(group.inner.start((), limit, |()| call)?))
    })
}

/// Returns a request's result, as often as it is asked, or NW_AGAIN if it has none in time. That ends
/// only this wait, so a timeout of zero tests it. `endpoint` is as for nw_group_run().
#[unsafe(no_mangle)]
pub extern "C" fn nw_request_wait(
    endpoint: Option<&mut nw_endpoint>,
    request: Option<&nw_request>,
    timeout_ns: i64,
) -> c_int {
    beside(endpoint, timeout(timeout_ns), |member| {
        let nw_request(pending) = given(request, "request")?;
        let _ = pending.wait(member);
        pending.test().map_or(Ok(NW_AGAIN), done)
    })
}

/// Frees a request, whose buffers are then the caller's. One that has not ended is cancelled and
/// waited for, which breaks the group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_request_free(request: *mut nw_request) -> c_int {
    // SAFETY: C's promise.
    unsafe { close(request, "request") }
}

impl Drop for nw_request {
    fn drop(&mut self) {
        self.0.cancel();
        let _ = self.0.wait(Member::alone(Patience::new(None)));
    }
}

/// Enqueues a collective, as nw_channel_exchange() does messages. All ranks must name each other in
/// nw_channel_config.peers, as they do by default. Any error fails the channel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_channel_enqueue(
    channel: Option<&nw_channel>,
    collective: *const nw_collective,
    stream: *mut c_void,
) -> c_int {
    // SAFETY: C's promises.
    nw_channel::call(channel, |channel| unsafe {
        match nw_collective::read(collective, Options::DEFAULT, channel.size()) {
            Ok(call) => done(channel.enqueue(call, Stream::from_raw(stream)).map(drop)),
            Err(_) => {
                channel.refuse(&last_message());
                done(channel.check())
            }
        }
    })
}
