//! Requests for which the layer keeps something, and has copies to make when they start or end.
#![allow(unsafe_code, reason = "reads statuses, and the class of one of Open MPI's requests")]

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::{SUCCESS, Status};
use crate::call::{Call, Role};
use crate::failure::Outcome;
use crate::layer::{Event, Layer};
use crate::lock;
use crate::relays::Kept;
use crate::symbols::{ask, mpi};

/// By request. A call takes its own out, since the MPI may give their handles to another thread.
static PENDING: Mutex<BTreeMap<usize, Pending>> = Mutex::new(BTreeMap::new());
/// Those that the application has freed before their ends.
static FREED: Mutex<Vec<(usize, Pending)>> = Mutex::new(Vec::new());
/// How many there are in all. While it is zero, a wait costs nothing.
static COUNT: AtomicUsize = AtomicUsize::new(0);

#[derive(Debug)]
struct Pending {
    kept: Kept,
    is_persistent: bool,
    is_active: bool,
    /// Only a plain receive's status is sure to say whether it was.
    may_be_cancelled: bool,
}

impl Pending {
    fn end(&mut self, layer: &Layer, status: usize, code: i32) -> Outcome<()> {
        let is_cancelled = || self.may_be_cancelled && ask!(Test_cancelled(status) -> i32) != 0;
        if std::mem::take(&mut self.is_active) && !is_cancelled() {
            self.kept.unload(layer, status, code)
        } else {
            Ok(())
        }
    }

    /// Ends it if the MPI has, and leaves the request as it is.
    fn look(&mut self, layer: &Layer, request: usize) -> Outcome<()> {
        let (mut has_ended, mut status) = (0, Status::default());
        let code = mpi!(Request_get_status(request, &raw mut has_ended, &raw mut status));
        if has_ended == 0 { Ok(()) } else { self.end(layer, &raw const status as usize, code) }
    }

    fn put_back(self, request: usize) {
        if self.is_active || self.is_persistent {
            lock(&PENDING).insert(request, self);
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, Relaxed);
    }
}

#[inline(always)]
fn are_none() -> bool {
    // Relaxed, here and elsewhere: the application orders a request's start before its other uses.
    COUNT.load(Relaxed) == 0
}

/// Follows a call that has made a request.
pub fn keep(layer: &Layer, call: &Call, kept: Kept) -> Outcome<()> {
    let request = call.handle_at(layer.abi, Role::Request, 0).unwrap_or_default();
    let is_persistent = call.has(Role::Persistent);
    COUNT.fetch_add(1, Relaxed);
    let may_be_cancelled = call.has(Role::Target) && call.has(Role::Tag);
    let mut pending = Pending { kept, is_persistent, is_active: !is_persistent, may_be_cancelled };
    // Requests that have ended at once may all be one object. A receive's has a status of its own.
    if !is_persistent && !call.has(Role::TargetPeer) && !call.has(Role::Message) {
        pending.look(layer, request)?;
    }
    pending.put_back(request);
    settle_freed(layer, false);
    Ok(())
}

fn len_of(call: &Call) -> usize {
    if call.has(Role::Number) { call.int(Role::Number).max(0) as usize } else { 1 }
}

/// Ours among a call's requests, with their indices.
fn take(layer: &Layer, call: &Call) -> Vec<(usize, Pending)> {
    let mut all = lock(&PENDING);
    let take = |at| Some((at, all.remove(&call.handle_at(layer.abi, Role::Request, at)?)?));
    (0..len_of(call)).filter_map(take).collect()
}

/// The MPI may have replaced a persistent request.
fn put_back(layer: &Layer, call: &Call, taken: Vec<(usize, Pending)>) {
    for (at, pending) in taken {
        match call.handle_at(layer.abi, Role::Request, at) {
            Some(request) if request != layer.abi.request_null => pending.put_back(request),
            _ => {}
        }
    }
}

pub fn start(layer: &Layer, call: &mut Call) -> Outcome {
    if are_none() {
        return call.pass(layer);
    }
    let mut taken = take(layer, call);
    let loaded = taken.iter().filter(|it| !it.1.is_active).try_for_each(|it| it.1.kept.load(layer));
    let outcome = loaded.and_then(|()| call.pass(layer));
    taken.iter_mut().for_each(|it| it.1.is_active |= matches!(outcome, Ok(SUCCESS)));
    put_back(layer, call, taken);
    outcome
}

/// Every wait and test.
#[inline(always)]
pub fn complete(layer: &Layer, call: &mut Call) -> Outcome {
    if are_none() { call.pass(layer) } else { complete_ours(layer, call) }
}

#[inline(never)]
fn complete_ours(layer: &Layer, call: &mut Call) -> Outcome {
    let (abi, mut taken, mut statuses) = (layer.abi, take(layer, call), Vec::new());
    if !taken.is_empty() && call.word(Role::Status) == abi.status_ignore {
        statuses.resize(len_of(call), Status::default());
        call.replace(Role::Status, statuses.as_mut_ptr() as usize);
    }
    let (code, mut outcome) = (call.pass_plainly(), Ok(()));
    let is_in_statuses =
        code != SUCCESS && !taken.is_empty() && ask!(Error_class(code) -> i32) == abi.err_in_status;
    for (at, pending) in &mut taken {
        let Some(place) = status_of(call, *at, is_in_statuses) else { continue };
        let status = call.word(Role::Status) + place * abi.status_bytes;
        // SAFETY: the MPI has just filled that status.
        let own = || unsafe { ((status + abi.status_error_at) as *const i32).read() };
        let code = if is_in_statuses { own() } else { code };
        if code != abi.err_pending {
            outcome = outcome.and(pending.end(layer, status, code));
        }
    }
    put_back(layer, call, taken);
    settle_freed(layer, false);
    outcome.map(|()| code)
}

/// Which status a call has given the request with this index, if any.
fn status_of(call: &Call, at: usize, is_in_statuses: bool) -> Option<usize> {
    if call.int_at(Role::Flag, 0) == Some(0) && !is_in_statuses {
        None
    } else if call.has(Role::Indices) {
        let ended = call.int_at(Role::Size, 0)?.max(0) as usize;
        (0..ended).find(|place| call.int_at(Role::Indices, *place) == Some(at as i32))
    } else if call.has(Role::Index) {
        (call.int_at(Role::Index, 0)? == at as i32).then_some(0)
    } else {
        Some(at)
    }
}

/// A test that takes the request itself, and does not free it.
pub fn inspect(layer: &Layer, call: &mut Call) -> Outcome {
    let (request, code) = (call.handle(layer.abi, Role::Key), call.pass(layer)?);
    if !are_none()
        && call.int_at(Role::Flag, 0) != Some(0)
        && let Some(mut pending) = { lock(&PENDING).remove(&request) }
    {
        let outcome = pending.look(layer, request);
        pending.put_back(request);
        outcome?;
    }
    Ok(code)
}

pub fn free(layer: &Layer, call: &mut Call) -> Outcome {
    match (!are_none()).then(|| take(layer, call).pop()).flatten() {
        Some((_, pending)) if pending.is_active => {
            let request = call.handle_at(layer.abi, Role::Request, 0).unwrap_or_default();
            lock(&FREED).push((request, pending));
            call.answer_handle(layer.abi, Role::Request, layer.abi.request_null);
            Ok(SUCCESS)
        }
        _ => call.pass(layer),
    }
}

/// Ends the freed requests that the MPI has ended. The last time, it gives up the others' memory.
pub fn settle_freed(layer: &Layer, is_last: bool) {
    let freed = std::mem::take(&mut *lock(&FREED));
    for (mut request, mut pending) in freed {
        // Nobody is left to be told of a failure.
        let _ = pending.look(layer, request);
        if pending.is_active && !is_last {
            lock(&FREED).push((request, pending));
            continue;
        }
        mpi!(Request_free(&raw mut request));
        if pending.is_active {
            std::mem::forget(pending);
        }
    }
}

/// With libfabric, Open MPI 4 may crash in cancelling a send. A cancel is allowed to have no effect.
pub fn cancel(layer: &Layer, call: &mut Call) -> Outcome {
    /// What a build with `--enable-debug` puts before an object's class.
    const MAGIC: usize = 0xdeaf_beed_deaf_beed;
    let is_send = |request: usize| {
        // SAFETY: a request is an `opal_object_t`, which starts with its class, and that with its name.
        let name = unsafe {
            let words = request as *const usize;
            let class = words.add(usize::from(words.read() == MAGIC)).read();
            CStr::from_ptr((class as *const *const c_char).read())
        };
        name.to_bytes().ends_with(b"send_request_t")
    };
    let request = || call.handle_at(layer.abi, Role::Request, 0).filter(|it| *it != 0);
    if layer.repairs() && request().is_some_and(is_send) {
        layer.count(Event::Repaired);
        return Ok(SUCCESS);
    }
    call.pass(layer)
}
