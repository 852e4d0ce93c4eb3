//! A channel's life, its rung, and waiting for it.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;

use nearwire_groups::{Channel, ChannelOptions, ChannelRung, Stream};

use crate::endpoint::{done, nw_endpoint};
use crate::error::{NW_ERROR_INTERNAL, NW_OK, Result, given, guard, invalid, last_message};
use crate::group::{member, nw_group, peer_list};
use crate::opaque::sized;
use crate::options::timeout;

/// A channel's best rung: kernels copy through rings in GPU memory.
pub const NW_CHANNEL_DEVICE_SLOTS: c_int = 1;
/// The same, with rings in pinned host memory.
pub const NW_CHANNEL_HOST_SLOTS: c_int = 2;
/// A call waits for its stream and its peers, and cannot be captured.
pub const NW_CHANNEL_BLOCKING: c_int = 3;
const RUNGS: [c_int; ChannelRung::ALL.len()] =
    [NW_CHANNEL_DEVICE_SLOTS, NW_CHANNEL_HOST_SLOTS, NW_CHANNEL_BLOCKING];

/// In nw_channel_config.flags: use the primary context of `gpu`, and not the thread's context.
pub const NW_CHANNEL_USE_GPU: u32 = 1;

/// One rank's choices for a channel. Zero is the default of every field but `size`.
#[derive(Debug)]
#[repr(C)]
pub struct nw_channel_config {
    /// sizeof(nw_channel_config).
    pub size: u32,
    /// NW_CHANNEL_USE_GPU, or zero.
    pub flags: u32,
    /// With NW_CHANNEL_USE_GPU, its ordinal.
    pub gpu: u32,
    /// An NW_CHANNEL_*. The rungs above it are passed over.
    pub highest: c_int,
    /// The memory is spent on these ranks, on those that name this one, and on itself. Null names all.
    pub peers: *const i64,
    /// How many those are.
    pub peer_count: usize,
    /// The most bytes for this rank's rings and collectives: 60 MiB by default. On the host it
    /// takes a quarter.
    pub memory: usize,
    /// If above zero, opening gives up after this time.
    pub timeout_ns: i64,
    /// If above zero, the channel fails when a call outside a graph has not ended this long after
    /// it was enqueued.
    pub call_timeout_ns: i64,
}

/// Sends and receives that take their place in a GPU's stream, and can be captured in a graph. Any
/// error fails it for good, on every rank, and frees every stream. Threads may share it.
#[derive(Debug)]
pub struct nw_channel {
    inner: Channel,
    /// From the best rung down.
    passed_over: Vec<CString>,
}

impl nw_channel {
    #[inline(always)]
    pub(crate) fn call(this: Option<&Self>, body: impl FnOnce(&Channel) -> Result) -> c_int {
        let code = guard(|| body(&given(this, "channel")?.inner));
        if let Some(this) = this.filter(|_| code == NW_ERROR_INTERNAL) {
            this.inner.refuse(&last_message());
        }
        code
    }
}

fn index_of(rung: c_int) -> Option<usize> {
    RUNGS.iter().position(|it| *it == rung)
}

/// Sets `limit` even if the rest makes no sense.
///
/// # Safety
/// `config` is null, or is as its fields describe.
unsafe fn choices(
    config: *const nw_channel_config,
    limit: &mut Option<Duration>,
) -> Result<ChannelOptions> {
    let mut options = ChannelOptions::new();
    // SAFETY: the caller's promise.
    let Some(config) = unsafe { sized::<_, nw_channel_config>(config, "nw_channel_config") }?
    else {
        return Ok(options);
    };
    *limit = timeout(config.timeout_ns).filter(|it| !it.is_zero());
    if let Some(limit) = timeout(config.call_timeout_ns).filter(|it| !it.is_zero()) {
        options = options.call_timeout(limit);
    }
    match (config.flags, config.gpu) {
        (0, 0) => {}
        (0, _) => {
            return Err(invalid("nw_channel_config.gpu is set, but NW_CHANNEL_USE_GPU is not"));
        }
        (NW_CHANNEL_USE_GPU, gpu) => options = options.gpu(gpu),
        _ => {
            return Err(invalid(
                "nw_channel_config.flags has bits that this nearwire does not know",
            ));
        }
    }
    match (index_of(config.highest), config.highest) {
        (Some(index), _) => options = options.highest(ChannelRung::ALL[index]),
        (None, 0) => {}
        (None, it) => {
            return Err(invalid(format!("nw_channel_config.highest is {it}, not an NW_CHANNEL_*")));
        }
    }
    // SAFETY: the caller's promise.
    let peers = unsafe { peer_list(config.peers, config.peer_count, "nw_channel_config.peers") }?;
    if let Some(peers) = peers {
        options = options.peers(&peers);
    }
    Ok(if config.memory == 0 { options } else { options.memory(config.memory) })
}

/// Opens a channel among a group's members, which must all call this. If one cannot, it fails on
/// all. `config` may be null. The application must have initialised its GPU driver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_channel_open(
    endpoint: Option<&mut nw_endpoint>,
    group: Option<&nw_group>,
    config: *const nw_channel_config,
    channel: Option<&mut MaybeUninit<*mut nw_channel>>,
) -> c_int {
    let channel = channel.map(|it| it.write(std::ptr::null_mut()));
    nw_endpoint::call(endpoint, |endpoint, _| {
        let (group, mut limit) = (given(group, "group")?, None);
        // SAFETY: C's promise.
        let options = unsafe { choices(config, &mut limit) }
            .and_then(|options| given(channel.as_ref(), "channel").map(|_| options))
            .unwrap_or_else(|_| ChannelOptions::new().refusing(last_message()));
        let inner = group.inner.channel_with(member(endpoint, limit), &options)?;
        let reasons = inner.passed_over().iter();
        let passed_over = reasons.map(|it| CString::new(&*it.1).unwrap_or_default()).collect();
        *given(channel, "channel")? = Box::into_raw(Box::new(nw_channel { inner, passed_over }));
        Ok(NW_OK)
    })
}

/// Frees the channel, whatever it returns. The other ranks go on, and fail only if they need this
/// one. It waits for its plain calls, up to NEARWIRE_LINGER, and fails with what no call has reported
/// about them. It cannot see a graph's replays, so synchronize those first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_channel_close(channel: *mut nw_channel) -> c_int {
    guard(|| {
        let handle = given(std::ptr::NonNull::new(channel), "channel")?;
        // SAFETY: C's promise.
        done(unsafe { Box::from_raw(handle.as_ptr()) }.inner.close())
    })
}

/// Returns the NW_CHANNEL_* that all its ranks use.
#[unsafe(no_mangle)]
pub extern "C" fn nw_channel_rung(channel: Option<&nw_channel>) -> c_int {
    nw_channel::call(channel, |channel| Ok(RUNGS[channel.rung() as usize]))
}

/// The name of an NW_CHANNEL_*, such as "device-slots". "none" for any other number.
#[unsafe(no_mangle)]
pub extern "C" fn nw_channel_rung_name(rung: c_int) -> *const c_char {
    index_of(rung).map_or(c"none", |it| [c"device-slots", c"host-slots", c"blocking"][it]).as_ptr()
}

/// Why a higher NW_CHANNEL_* is not used. It lasts as long as the channel, and is empty for a rung
/// that was not passed over.
#[unsafe(no_mangle)]
pub extern "C" fn nw_channel_passed_over(
    channel: Option<&nw_channel>,
    rung: c_int,
) -> *const c_char {
    channel.and_then(|it| it.passed_over.get(index_of(rung)?)).map_or(c"", |it| it).as_ptr()
}

/// Fails if the channel has, on any rank. It does not wait. Work that was queued behind a failed call
/// runs on a target that was not filled, so results count only after this or the next.
#[unsafe(no_mangle)]
pub extern "C" fn nw_channel_check(channel: Option<&nw_channel>) -> c_int {
    nw_channel::call(channel, |channel| done(channel.check()))
}

/// Waits for its plain calls on any stream, and for all that is queued on `stream`, such as a graph's
/// replays. Then it checks. A timeout fails the channel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_channel_synchronize(
    channel: Option<&nw_channel>,
    stream: *mut c_void,
    timeout_ns: i64,
) -> c_int {
    // SAFETY: C's promise.
    let stream = unsafe { Stream::from_raw(stream) };
    nw_channel::call(channel, |channel| done(channel.synchronize(stream, timeout(timeout_ns))))
}

/// Fails the channel on every rank with NW_ERROR_CANCELLED, which ends other threads' waits for it.
#[unsafe(no_mangle)]
pub extern "C" fn nw_channel_abort(channel: Option<&nw_channel>) -> c_int {
    nw_channel::call(channel, |channel| {
        channel.abort();
        Ok(NW_OK)
    })
}
