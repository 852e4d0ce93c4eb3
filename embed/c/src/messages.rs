//! Sends, receives, completions and probes.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use nearwire::{Completion, Endpoint, Status};
use nearwire_groups::FIRST_GROUP_SPACE;

use crate::endpoint::nw_endpoint;
use crate::error::{NW_AGAIN, NW_OK, NW_PENDING, Out, Result, given};
use crate::group::{Spaces, nw_group, rank_in};
use crate::memory::nw_memory;
use crate::opaque::{Seal, list};
use crate::options::{Options, group_in, nw_claim, nw_options, timeout, without};
use crate::status::nw_status;

/// The end of an operation that was NW_PENDING. Its buffer is the caller's again.
#[derive(Debug)]
#[repr(C)]
pub struct nw_completion {
    /// What the call was given.
    pub context: u64,
    /// NW_OK, or the operation's error.
    pub code: c_int,
    /// For later releases.
    pub reserved: u32,
    /// Its message.
    pub status: nw_status,
}

impl nw_completion {
    #[inline(always)]
    fn of(Completion { context, result, space, is_send, .. }: Completion, groups: &Spaces) -> Self {
        let (code, mut status) = nw_status::of_result(result);
        if space >= FIRST_GROUP_SPACE {
            status.peer = groups.rank(status.peer, space, is_send);
        }
        Self { context, code, reserved: 0, status }
    }
}

/// A call that takes options. If `body` gives no end, the code is `unfinished` and the status blank.
///
/// # Safety
/// That of [`Options::new`].
#[inline(always)]
unsafe fn operation(
    endpoint: Option<&mut nw_endpoint>,
    options: *const nw_options,
    mut status: Out<nw_status>,
    unfinished: c_int,
    body: impl FnOnce(&mut Endpoint, Options, Seal) -> Result<Option<nearwire::Result<Status>>>,
) -> c_int {
    let code = nw_endpoint::call(endpoint, |endpoint, seal| {
        // SAFETY: the caller's promise.
        let ended = body(endpoint, unsafe { Options::new(options) }?, seal)?;
        Ok(ended.map_or(unfinished, |result| nw_status::report(result, status.take())))
    });
    if let Some(status) = status {
        status.write(nw_status::blank(None));
    }
    code
}

/// If the options name a group, returns what the call gives once that has been taken out of them.
/// So other calls pay one test for groups.
macro_rules! in_any_group {
    ($is_send:expr, $call:expr, $endpoint:ident, $peer:ident, $options:ident, $status:ident) => {
        if let Some(group) = group_in($options) {
            let call = move |$endpoint: Option<&mut _>, $peer, $options, $status: Out<_>| $call;
            return in_group(group, $endpoint, ($peer, $is_send), $options, $status, call);
        }
    };
}

/// # Safety
/// That of [`without`].
#[cold]
#[inline(never)]
unsafe fn in_group(
    group: &nw_group,
    mut endpoint: Option<&mut nw_endpoint>,
    way: (i64, bool),
    options: *const nw_options,
    status: Out<nw_status>,
    call: impl FnOnce(Option<&mut nw_endpoint>, i64, *const nw_options, Out<nw_status>) -> c_int,
) -> c_int {
    let (mut found, mut plain) = (MaybeUninit::new(nw_status::blank(None)), None);
    let code = nw_endpoint::call(endpoint.as_deref_mut(), |_, seal| {
        // SAFETY: the caller's promise.
        plain = Some(unsafe { without(group, options, way, seal) }?);
        Ok(NW_OK)
    });
    let code =
        plain.map_or(code, |(peer, options)| call(endpoint, peer, &options, Some(&mut found)));
    if let Some(status) = status {
        // SAFETY: it had a value from the start.
        let status = status.write(unsafe { found.assume_init() });
        status.peer = rank_in(&group.inner, status.peer);
    }
    code
}

fn cleared<T>(out: &mut MaybeUninit<*mut T>) -> &mut MaybeUninit<*mut T> {
    out.write(std::ptr::null_mut());
    out
}

/// Sends `len` bytes of any memory, and returns once the receiver can get them without this
/// process: at once for a short host message, and otherwise when a receive has taken it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_send(
    endpoint: Option<&mut nw_endpoint>,
    buffer: *const c_void,
    len: usize,
    peer: i64,
    tag: u64,
    options: *const nw_options,
    status: Option<&mut MaybeUninit<nw_status>>,
) -> c_int {
    // SAFETY: C's promises about the options and the buffer.
    unsafe {
        in_any_group!(
            true,
            nw_send(endpoint, buffer, len, peer, tag, options, status),
            endpoint,
            peer,
            options,
            status
        );
        operation(endpoint, options, status, NW_OK, |endpoint, options, _| {
            let buffer = endpoint.stating(options.buffer(buffer, len)?);
            Ok(Some(endpoint.send(&buffer, options.to(peer, tag)?)))
        })
    }
}

/// Receives a message of at most `len` bytes into any memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_recv(
    endpoint: Option<&mut nw_endpoint>,
    buffer: *mut c_void,
    len: usize,
    peer: i64,
    tag: u64,
    options: *const nw_options,
    status: Option<&mut MaybeUninit<nw_status>>,
) -> c_int {
    // SAFETY: C's promises about the options and the buffer.
    unsafe {
        in_any_group!(
            false,
            nw_recv(endpoint, buffer, len, peer, tag, options, status),
            endpoint,
            peer,
            options,
            status
        );
        operation(endpoint, options, status, NW_OK, |endpoint, options, seal| {
            let from = options.from(peer, tag, seal)?;
            let mut buffer = endpoint.stating(options.buffer(buffer, len)?);
            Ok(Some(endpoint.recv(&mut buffer, from)))
        })
    }
}

/// Receives a message of any length into new host memory, which nw_free() frees. `status` has the
/// length. After a failure both pointers are null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_recv_alloc(
    endpoint: Option<&mut nw_endpoint>,
    start: Option<&mut MaybeUninit<*mut c_void>>,
    memory: Option<&mut MaybeUninit<*mut nw_memory>>,
    peer: i64,
    tag: u64,
    options: *const nw_options,
    status: Option<&mut MaybeUninit<nw_status>>,
) -> c_int {
    let start = start.map(cleared);
    let memory = memory.map(cleared);
    // SAFETY: C's promise about the options.
    unsafe {
        in_any_group!(
            false,
            nw_recv_alloc(endpoint, start, memory, peer, tag, options, status),
            endpoint,
            peer,
            options,
            status
        );
        operation(endpoint, options, status, NW_OK, |endpoint, options, seal| {
            let (start, memory) = (given(start, "start")?, given(memory, "memory")?);
            Ok(Some(endpoint.recv_vec::<u8>(options.from(peer, tag, seal)?).map(
                |(mut bytes, status)| {
                    start.write(bytes.as_mut_ptr().cast());
                    memory.write(nw_memory::own(bytes));
                    status
                },
            )))
        })
    }
}

/// Starts a send. After NW_PENDING, nw_poll() gives its end, with `context`. Any other code is its
/// end: `status` is then filled, and no completion follows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_isend(
    endpoint: Option<&mut nw_endpoint>,
    buffer: *const c_void,
    len: usize,
    peer: i64,
    tag: u64,
    options: *const nw_options,
    context: u64,
    status: Option<&mut MaybeUninit<nw_status>>,
) -> c_int {
    // SAFETY: C's promises about the options and the buffer.
    unsafe {
        in_any_group!(
            true,
            nw_isend(endpoint, buffer, len, peer, tag, options, context, status),
            endpoint,
            peer,
            options,
            status
        );
        operation(endpoint, options, status, NW_PENDING, |endpoint, options, _| {
            let buffer = endpoint.stating(options.buffer(buffer, len)?);
            Ok(endpoint.submit_send(buffer, options.to(peer, tag)?, context))
        })
    }
}

/// Starts a receive, likewise.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_irecv(
    endpoint: Option<&mut nw_endpoint>,
    buffer: *mut c_void,
    len: usize,
    peer: i64,
    tag: u64,
    options: *const nw_options,
    context: u64,
    status: Option<&mut MaybeUninit<nw_status>>,
) -> c_int {
    // SAFETY: C's promises about the options and the buffer.
    unsafe {
        in_any_group!(
            false,
            nw_irecv(endpoint, buffer, len, peer, tag, options, context, status),
            endpoint,
            peer,
            options,
            status
        );
        operation(endpoint, options, status, NW_PENDING, |endpoint, options, seal| {
            let from = options.from(peer, tag, seal)?;
            let buffer = endpoint.stating(options.buffer(buffer, len)?);
            Ok(endpoint.submit_recv(buffer, from, context))
        })
    }
}

/// Makes progress and gives the oldest completion, or NW_AGAIN if none has come in time. With a
/// timeout of zero it never blocks. A failed operation is NW_OK here: see the completion's `code`.
#[unsafe(no_mangle)]
pub extern "C" fn nw_poll(
    endpoint: Option<&mut nw_endpoint>,
    timeout_ns: i64,
    completion: Option<&mut MaybeUninit<nw_completion>>,
) -> c_int {
    nw_endpoint::with_groups(endpoint, |endpoint, _, groups| {
        let out = given(completion, "completion")?;
        let next = match timeout_ns {
            0 => endpoint.poll()?,
            _ => endpoint.poll_for(timeout(timeout_ns))?,
        };
        let Some(next) = next else { return Ok(NW_AGAIN) };
        out.write(nw_completion::of(next, groups));
        Ok(NW_OK)
    })
}

/// The same for a completion that has one of these contexts; the others go on waiting. It is also
/// NW_AGAIN, at once, if no such operation is left.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_wait_any(
    endpoint: Option<&mut nw_endpoint>,
    contexts: *const u64,
    count: usize,
    timeout_ns: i64,
    completion: Option<&mut MaybeUninit<nw_completion>>,
) -> c_int {
    nw_endpoint::with_groups(endpoint, |endpoint, _, groups| {
        let out = given(completion, "completion")?;
        // SAFETY: C's promise.
        let contexts = unsafe { list(contexts, count, "contexts") }?;
        let next = endpoint.poll_any(contexts, timeout(timeout_ns))?;
        Ok(ok_if(next.map(|next| out.write(nw_completion::of(next, groups))).is_some()))
    })
}

/// Waits until no operation with one of these contexts is pending, takes their completions, and
/// returns the code of the first to have failed, or NW_OK. After NW_AGAIN the time is up, and none
/// has been taken. Unless `completions` is null, each is written at the index of its context; the
/// entry of an operation that was never NW_PENDING is left as it is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_wait_all(
    endpoint: Option<&mut nw_endpoint>,
    contexts: *const u64,
    count: usize,
    timeout_ns: i64,
    completions: *mut nw_completion,
) -> c_int {
    nw_endpoint::with_groups(endpoint, |endpoint, _, groups| {
        // SAFETY: C's promise.
        let contexts = unsafe { list(contexts, count, "contexts") }?;
        let Some(all) = endpoint.poll_all(contexts, timeout(timeout_ns))? else {
            return Ok(NW_AGAIN);
        };
        let failure = all.iter().find_map(|it| it.result.clone().err());
        if !completions.is_null() {
            let places: HashMap<_, _> = contexts.iter().copied().zip(0..).collect();
            for one in all {
                // SAFETY: C has promised room for `count`, and each place is below that.
                unsafe {
                    completions.add(places[&one.context]).write(nw_completion::of(one, groups))
                };
            }
        }
        failure.map_or(Ok(NW_OK), |why| Err(why.into()))
    })
}

/// Cancels the pending operations that have this context; NW_AGAIN if there are none. Their
/// completions come as usual, with NW_ERROR_CANCELLED unless it was too late.
#[unsafe(no_mangle)]
pub extern "C" fn nw_cancel(endpoint: Option<&mut nw_endpoint>, context: u64) -> c_int {
    nw_endpoint::call(endpoint, |endpoint, _| Ok(ok_if(endpoint.cancel_submitted(context)?)))
}

/// The same by MPI's rule: only a receive that no message has matched, or a send of which the peer
/// has seen nothing.
#[unsafe(no_mangle)]
pub extern "C" fn nw_cancel_unmatched(endpoint: Option<&mut nw_endpoint>, context: u64) -> c_int {
    nw_endpoint::call(endpoint, |endpoint, _| Ok(ok_if(endpoint.cancel_unmatched(context)?)))
}

/// Waits for a message without receiving it. If `claim` is null any receive may take it. Otherwise
/// only one with that claim in its options can.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_probe(
    endpoint: Option<&mut nw_endpoint>,
    peer: i64,
    tag: u64,
    options: *const nw_options,
    claim: *mut nw_claim,
    status: Option<&mut MaybeUninit<nw_status>>,
) -> c_int {
    // SAFETY: C's promises about the options and the claim.
    unsafe {
        in_any_group!(
            false,
            nw_probe(endpoint, peer, tag, options, claim, status),
            endpoint,
            peer,
            options,
            status
        );
        operation(endpoint, options, status, NW_OK, |endpoint, options, seal| {
            let from = options.from(peer, tag, seal)?;
            Ok(Some(match claim.is_null() {
                true => endpoint.peek(from),
                false => endpoint.probe(from).map(|message| hand_over(message, seal, claim)),
            }))
        })
    }
}

/// The same without waiting: NW_AGAIN if no message has come.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_iprobe(
    endpoint: Option<&mut nw_endpoint>,
    peer: i64,
    tag: u64,
    options: *const nw_options,
    claim: *mut nw_claim,
    status: Option<&mut MaybeUninit<nw_status>>,
) -> c_int {
    // SAFETY: C's promises about the options and the claim.
    unsafe {
        in_any_group!(
            false,
            nw_iprobe(endpoint, peer, tag, options, claim, status),
            endpoint,
            peer,
            options,
            status
        );
        operation(endpoint, options, status, NW_AGAIN, |endpoint, options, seal| {
            let from = options.from(peer, tag, seal)?;
            let found = match claim.is_null() {
                true => endpoint.try_peek(from),
                false => endpoint.try_probe(from).map(|it| Some(hand_over(it?, seal, claim))),
            };
            Ok(found.transpose())
        })
    }
}

/// # Safety
/// `claim` can be written. It is a raw pointer because the options may point to it too.
unsafe fn hand_over(message: nearwire::Message, seal: Seal, claim: *mut nw_claim) -> Status {
    // SAFETY: the caller's promise.
    unsafe { claim.write(nw_claim { opaque: seal.wrap(message) }) };
    message.status()
}

#[inline(always)]
pub(crate) fn ok_if(done: bool) -> c_int {
    if done { NW_OK } else { NW_AGAIN }
}
