//! A link's life, its records and its events.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;

use nearwire::link::{Event, Exposure, Link, Reservation};

use crate::config::{builder, close, nw_address, nw_config, open};
use crate::endpoint::{arm, done};
use crate::error::{Failure, Fused, NW_AGAIN, NW_OK, Result, given, invalid};
use crate::messages::ok_if;
use crate::opaque::{Seal, bytes};
use crate::options::{peer_number, timeout};
use crate::status::{NW_RUNG_NONE, peer_or_any, rung_number};

/// The most bytes in one record.
pub const NW_MAX_RECORD: usize = 65536;
const _: () = assert!(NW_MAX_RECORD == Link::MAX_RECORD);

/// A record has come from `peer`, with the label `context`.
pub const NW_EVENT_RECORD: c_int = 1;
/// A put or a get has finished with the caller's buffer.
pub const NW_EVENT_TRANSFERRED: c_int = 2;
/// A flush has ended. `code` is the first failure among the puts that had not yet landed.
pub const NW_EVENT_FLUSHED: c_int = 3;
/// A buffer that was withdrawn is the caller's again.
pub const NW_EVENT_WITHDRAWN: c_int = 4;
/// `peer`, which is outside the job, has connected, whichever side began it.
pub const NW_EVENT_CONNECTED: c_int = 5;
/// `peer` has exited, closed or been cut off. All of its records came before this.
pub const NW_EVENT_LOST: c_int = 6;

/// What a link has found. Skip a kind that you do not know.
#[derive(Debug)]
#[repr(C)]
pub struct nw_event {
    /// One of NW_EVENT_*.
    pub kind: c_int,
    /// NW_OK, or what went wrong.
    pub code: c_int,
    /// The peer of a record, a connection or a failure; otherwise NW_ANY_PEER.
    pub peer: i64,
    /// What the call was given, or a record's label.
    pub context: u64,
    /// A record's bytes, in shared memory. They last, across sends too, until the link's next
    /// poll, release, arm, disconnect or close.
    pub payload: *const c_void,
    /// How many those are.
    pub len: usize,
    /// The NW_RUNG_* that carried a put or a get.
    pub rung: c_int,
    /// For later releases.
    pub reserved: [u32; 5],
}

/// Records, put and get, for embedders who do their own matching. Its peers must be links too.
#[derive(Debug)]
pub struct nw_link {
    inner: Fused<State>,
}

#[derive(Debug)]
pub(crate) struct State {
    /// It borrows `link`, which is not touched while it exists. As the first field, it is also
    /// dropped first.
    reservation: Option<Reservation<'static>>,
    pub link: Link,
    /// By context.
    pub exposures: HashMap<u64, Exposure>,
    pub seal: Seal,
}

impl nw_link {
    #[inline(always)]
    pub(crate) fn call(this: Option<&mut Self>, body: impl FnOnce(&mut State) -> Result) -> c_int {
        Fused::call(this.map(|it| &mut it.inner), "link", |state| match state.reservation {
            None => body(state),
            Some(_) => Err(invalid("this link has a reserved record; commit or abandon it first")),
        })
    }

    #[inline(always)]
    fn end_reservation(this: Option<&mut Self>, end: impl FnOnce(Reservation)) -> c_int {
        Fused::call(this.map(|it| &mut it.inner), "link", |state| {
            end(state.reservation.take().ok_or_else(|| invalid("no record is reserved"))?);
            Ok(NW_OK)
        })
    }
}

/// As nw_open().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_link_open(
    config: *const nw_config,
    link: Option<&mut MaybeUninit<*mut nw_link>>,
) -> c_int {
    open(link, "link", || {
        // SAFETY: C's promise.
        let link = unsafe { builder(config) }?.open_link()?;
        let (seal, exposures) = (Seal::new(&link.address()), HashMap::new());
        Ok(nw_link { inner: Fused::new(State { reservation: None, link, exposures, seal }) })
    })
}

/// Withdraws what is unclaimed, waits for claimed copies to end, and frees the link.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_link_close(link: *mut nw_link) -> c_int {
    // SAFETY: C's promise.
    unsafe { close(link, "link") }
}

/// As nw_rank().
#[unsafe(no_mangle)]
pub extern "C" fn nw_link_rank(link: Option<&mut nw_link>) -> c_int {
    nw_link::call(link, |state| Ok(state.link.rank() as c_int))
}

/// As nw_size().
#[unsafe(no_mangle)]
pub extern "C" fn nw_link_size(link: Option<&mut nw_link>) -> c_int {
    nw_link::call(link, |state| Ok(state.link.size() as c_int))
}

/// As nw_get_address().
#[unsafe(no_mangle)]
pub extern "C" fn nw_link_get_address(
    link: Option<&mut nw_link>,
    address: Option<&mut MaybeUninit<nw_address>>,
) -> c_int {
    nw_link::call(link, |state| nw_address::write(state.link.address(), address))
}

/// As nw_connect().
#[unsafe(no_mangle)]
pub extern "C" fn nw_link_connect(
    link: Option<&mut nw_link>,
    address: Option<&nw_address>,
    peer: Option<&mut MaybeUninit<i64>>,
) -> c_int {
    nw_link::call(link, |state| {
        given(peer, "peer")?.write(state.link.connect(&nw_address::read(address)?)? as i64);
        Ok(NW_OK)
    })
}

/// As nw_disconnect().
#[unsafe(no_mangle)]
pub extern "C" fn nw_link_disconnect(link: Option<&mut nw_link>, peer: i64) -> c_int {
    nw_link::call(link, |state| done(state.link.disconnect(peer_number(peer)?)))
}

/// Sends a record from host memory. Records arrive in order. NW_AGAIN means that the peer has yet
/// to read earlier ones: poll, and try again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_link_send(
    link: Option<&mut nw_link>,
    buffer: *const c_void,
    len: usize,
    peer: i64,
    label: u64,
) -> c_int {
    nw_link::call(link, |state| {
        // SAFETY: C's promise.
        let bytes = unsafe { bytes(buffer, len) }?;
        Ok(ok_if(state.link.send(peer_number(peer)?, label, bytes)?))
    })
}

/// Gives room for a record, aligned to eight, to be filled in place; or NW_AGAIN likewise. The
/// link's next call must be a commit, an abandon or a close.
#[unsafe(no_mangle)]
pub extern "C" fn nw_link_reserve(
    link: Option<&mut nw_link>,
    len: usize,
    peer: i64,
    room: Option<&mut MaybeUninit<*mut c_void>>,
) -> c_int {
    nw_link::call(link, |state| {
        let room = given(room, "room")?.write(std::ptr::null_mut());
        let Some(found) = state.link.reserve(peer_number(peer)?, len)? else { return Ok(NW_AGAIN) };
        // SAFETY: the link never moves, and `call` keeps every caller from it meanwhile.
        let found = unsafe { std::mem::transmute::<Reservation<'_>, Reservation<'static>>(found) };
        *room = state.reservation.insert(found).as_mut_ptr().cast();
        Ok(NW_OK)
    })
}

/// Sends the reserved record.
#[unsafe(no_mangle)]
pub extern "C" fn nw_link_commit(link: Option<&mut nw_link>, label: u64) -> c_int {
    nw_link::end_reservation(link, |record| record.commit(label))
}

/// Gives the reserved room back, and sends nothing.
#[unsafe(no_mangle)]
pub extern "C" fn nw_link_abandon(link: Option<&mut nw_link>) -> c_int {
    nw_link::end_reservation(link, |record| drop(record))
}

/// Releases the last record, makes progress, and gives the next event. With a timeout of zero it
/// never blocks. NW_AGAIN if the time is up, or a record that found no room could be tried again.
#[unsafe(no_mangle)]
pub extern "C" fn nw_link_poll(
    link: Option<&mut nw_link>,
    timeout_ns: i64,
    event: Option<&mut MaybeUninit<nw_event>>,
) -> c_int {
    nw_link::call(link, |State { link, .. }| {
        let out = given(event, "event")?;
        let next = if timeout_ns == 0 { link.poll()? } else { link.wait(timeout(timeout_ns))? };
        Ok(ok_if(next.map(|event| out.write(translate(event, link))).is_some()))
    })
}

#[inline(always)]
fn translate(event: Event, link: &Link) -> nw_event {
    let of = |kind, peer, context| nw_event {
        kind,
        code: NW_OK,
        peer: peer_or_any(peer),
        context,
        payload: std::ptr::null(),
        len: 0,
        rung: NW_RUNG_NONE,
        reserved: [0; 5],
    };
    let failed = |kind, peer: Option<usize>, context, error: nearwire::Error| {
        let event = of(kind, peer.or(error.peer()), context);
        nw_event { code: Failure::from(error).0, ..event }
    };
    match event {
        Event::Record { peer, label, .. } => {
            let (payload, len) = (link.payload().as_ptr().cast(), link.payload().len());
            nw_event { payload, len, ..of(NW_EVENT_RECORD, Some(peer), label) }
        }
        Event::Transferred { context, result, .. } => match result {
            Ok(rung) => {
                nw_event { rung: rung_number(rung), ..of(NW_EVENT_TRANSFERRED, None, context) }
            }
            Err(error) => failed(NW_EVENT_TRANSFERRED, None, context, error),
        },
        Event::Flushed { context, result, .. } => match result {
            Ok(()) => of(NW_EVENT_FLUSHED, None, context),
            Err(error) => failed(NW_EVENT_FLUSHED, None, context, error),
        },
        Event::Withdrawn { context, .. } => of(NW_EVENT_WITHDRAWN, None, context),
        Event::Connected { peer, .. } => of(NW_EVENT_CONNECTED, Some(peer), 0),
        Event::Lost { peer, error, .. } => failed(NW_EVENT_LOST, Some(peer), 0, error),
        _ => of(0, None, 0),
    }
}

/// Gives the last record's room back to its sender, without waiting for the next poll.
#[unsafe(no_mangle)]
pub extern "C" fn nw_link_release(link: Option<&mut nw_link>) -> c_int {
    nw_link::call(link, |state| {
        state.link.release();
        Ok(NW_OK)
    })
}

/// As nw_descriptor().
#[unsafe(no_mangle)]
pub extern "C" fn nw_link_descriptor(link: Option<&mut nw_link>) -> c_int {
    nw_link::call(link, |state| Ok(state.link.descriptor()?.as_raw_fd()))
}

/// As nw_arm().
#[unsafe(no_mangle)]
pub extern "C" fn nw_link_arm(
    link: Option<&mut nw_link>,
    timeout_ns: Option<&mut MaybeUninit<i64>>,
) -> c_int {
    nw_link::call(link, |state| arm(timeout_ns, || state.link.arm()))
}
