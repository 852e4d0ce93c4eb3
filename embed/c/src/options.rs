//! The options of one operation, and their translation.

use std::ffi::c_void;
use std::mem::{MaybeUninit, offset_of};
use std::time::Duration;

use nearwire::{Match, Message, RawBuffer, To};

use crate::error::{Failure, Result, invalid};
use crate::group::nw_group;
use crate::layout::nw_layout;
use crate::opaque::{MOST_STRUCT_BYTES, Seal, check_range, sized};

/// As the peer of a receive or a probe: any.
pub const NW_ANY_PEER: i64 = -1;
/// As a timeout: none. So is any negative one.
pub const NW_FOREVER: i64 = -1;

/// The buffer is host memory, which saves asking the GPU driver.
pub const NW_HOST: u32 = 1;
/// A GPU driver allocated the buffer. A freed pointer is then an error, and not a crash.
pub const NW_GPU: u32 = 2;
/// The operation starts after the work that is now queued on nw_options.stream.
pub const NW_AFTER_STREAM: u32 = 4;
/// The send completes only once a receive has taken the message.
pub const NW_SYNCHRONOUS: u32 = 8;
/// Peers may put into the exposed buffer, as well as get from it.
pub const NW_WRITABLE: u32 = 16;
/// No GPU work on the buffer is pending, so the operation waits for none.
pub const NW_READY: u32 = 32;

/// A message that a probe has claimed. It may be copied, and needs no freeing.
#[derive(Debug)]
#[repr(C)]
pub struct nw_claim {
    /// Not to be read or changed.
    pub opaque: [MaybeUninit<u64>; 16],
}

/// The options of one operation, which reads those that apply to it, during the call. Zero is the
/// default of every field but `size`.
#[derive(Debug)]
#[repr(C)]
pub struct nw_options {
    /// sizeof(nw_options).
    pub size: u32,
    /// Any of NW_HOST or NW_GPU, NW_AFTER_STREAM or NW_READY, NW_SYNCHRONOUS and NW_WRITABLE.
    pub flags: u32,
    /// The matching space. No wildcard reaches from one to another.
    pub space: u32,
    /// Bits that ride along with a send, to the receiver's status.
    pub data: u32,
    /// The bits of the tag that a receive or a probe does not compare. UINT64_MAX takes any tag.
    pub ignore: u64,
    /// If above zero, a send, a receive or a probe gives up after this time.
    pub timeout_ns: i64,
    /// With NW_AFTER_STREAM, a CUstream or hipStream_t. Null is the default stream.
    pub stream: *mut c_void,
    /// If not null, a receive takes this message, whatever its peer, tag and space say.
    pub claim: *const nw_claim,
    /// If not null, where the buffer's bytes lie. A call's `len` and `offset` then count bytes of
    /// the message, and `len` is at most nw_layout_len(). It is in use for as long as the buffer.
    pub layout: *const nw_layout,
    /// If not null, a send, a receive or a probe is within this group: its `peer` and that of its
    /// status are ranks of the group, and `space` is zero. A claim's receive names its probe's
    /// group. It is in use until the operation has been seen to end.
    pub group: *const nw_group,
}

#[inline(always)]
pub(crate) fn timeout(nanoseconds: i64) -> Option<Duration> {
    u64::try_from(nanoseconds).ok().map(Duration::from_nanos)
}

#[inline(always)]
pub(crate) fn peer_number(peer: i64) -> Result<usize> {
    #[cold]
    fn negative(peer: i64) -> Failure {
        invalid(format!("there is no peer {peer}; only a receive or a probe takes NW_ANY_PEER"))
    }
    usize::try_from(peer).map_err(|_| negative(peer))
}

/// The fields that every caller's options have: those of the first release.
#[repr(C)]
struct First {
    size: u32,
    flags: u32,
    space: u32,
    data: u32,
    ignore: u64,
    timeout_ns: i64,
    stream: *mut c_void,
    claim: *const nw_claim,
}
const _: () = assert!(size_of::<First>() == offset_of!(nw_options, layout));

/// Options whose pointers C has vouched for.
#[derive(Clone, Copy)]
pub(crate) struct Options<'a>(&'a First, Option<&'a nw_layout>);

impl<'a> Options<'a> {
    // SAFETY: zero is a value of every field.
    pub const DEFAULT: Self = Self(&unsafe { std::mem::zeroed() }, None);

    /// # Safety
    /// `options` is null, or is as its fields describe for as long as the result lives.
    #[inline(always)]
    pub unsafe fn new(options: *const nw_options) -> Result<Self> {
        const KNOWN: u32 =
            NW_HOST | NW_GPU | NW_AFTER_STREAM | NW_SYNCHRONOUS | NW_WRITABLE | NW_READY;
        // SAFETY: the caller's promise; the layout is read only from options that have one.
        let this = unsafe {
            sized(options, "nw_options")?.map_or(Self::DEFAULT, |first: &First| {
                let has_layout = first.size as usize > size_of::<First>();
                Self(first, if has_layout { (*options).layout.as_ref() } else { None })
            })
        };
        if this.0.flags & !KNOWN != 0 {
            return Err(invalid("nw_options.flags has bits that this nearwire does not know"));
        }
        Ok(this)
    }

    #[inline(always)]
    pub fn has(self, flag: u32) -> bool {
        self.0.flags & flag != 0
    }

    /// # Safety
    /// That of [`RawBuffer::new`] or, with a layout, [`RawBuffer::with_layout`], and
    /// the flags are true of the buffer.
    #[inline(always)]
    pub unsafe fn buffer(self, start: *const c_void, len: usize) -> Result<RawBuffer> {
        check_range(start, len)?;
        // SAFETY: the same promise.
        unsafe { self.unchecked_buffer(start, len) }
    }

    /// With this layout, if there is one, in place of their own.
    #[inline(always)]
    pub fn preferring(self, layout: Option<&'a nw_layout>) -> Self {
        Self(self.0, layout.or(self.1))
    }

    /// # Safety
    /// That of [`buffer`](Self::buffer), and whoever uses the result checks its range.
    #[inline(always)]
    pub unsafe fn unchecked_buffer(self, start: *const c_void, len: usize) -> Result<RawBuffer> {
        // SAFETY: the caller's promise, and that of `new` for the layout and the stream.
        unsafe {
            let raw = match self.1 {
                None => RawBuffer::new(start, len),
                Some(layout) => layout.buffer(start, len)?,
            };
            let raw = match self.0.flags & (NW_HOST | NW_GPU) {
                NW_HOST => raw.host(),
                NW_GPU => raw.gpu(),
                0 => raw,
                _ => return Err(invalid("a buffer cannot be both NW_HOST and NW_GPU")),
            };
            match self.0.flags & (NW_AFTER_STREAM | NW_READY) {
                NW_AFTER_STREAM => Ok(raw.after_stream(self.0.stream)),
                0 | NW_READY if !self.0.stream.is_null() => {
                    Err(invalid("nw_options.stream is set, but NW_AFTER_STREAM is not"))
                }
                0 => Ok(raw),
                NW_READY => Ok(raw.ready()),
                _ => Err(invalid("a buffer cannot be both NW_READY and NW_AFTER_STREAM")),
            }
        }
    }

    #[inline(always)]
    pub fn timeout(self) -> Option<Duration> {
        if self.0.timeout_ns > 0 { timeout(self.0.timeout_ns) } else { None }
    }

    #[inline(always)]
    pub fn to(self, peer: i64, tag: u64) -> Result<To> {
        let to = nearwire::to(peer_number(peer)?).tag(tag).space(self.0.space).data(self.0.data);
        let to = if self.has(NW_SYNCHRONOUS) { to.synchronous() } else { to };
        Ok(self.timeout().map_or(to, |timeout| to.timeout(timeout)))
    }

    #[inline(always)]
    pub fn from(self, peer: i64, tag: u64, seal: Seal) -> Result<Match> {
        let like = |from: Match| from.tag_ignoring(tag, self.0.ignore).space(self.0.space);
        // SAFETY: the promise of `new`.
        let from = match unsafe { self.0.claim.as_ref() } {
            None if peer == NW_ANY_PEER => like(nearwire::from_any()),
            None => like(nearwire::from(peer_number(peer)?)),
            // SAFETY: an endpoint seals nothing but messages.
            Some(claim) => unsafe { seal.unwrap::<Message>(&claim.opaque) }
                .ok_or_else(|| invalid("nw_options.claim is not from a probe of this endpoint"))?
                .claimed(),
        };
        Ok(self.timeout().map_or(from, |timeout| from.timeout(timeout)))
    }
}

/// The group that options name.
///
/// # Safety
/// That of [`Options::new`].
#[inline(always)]
pub(crate) unsafe fn group_in<'a>(options: *const nw_options) -> Option<&'a nw_group> {
    // SAFETY: the caller's promise; the group is read only from options that have one.
    unsafe {
        let is_whole = !options.is_null()
            && (size_of::<nw_options>()..=MOST_STRUCT_BYTES).contains(&((*options).size as usize));
        if is_whole { (*options).group.as_ref() } else { None }
    }
}

/// The peer and the options that make the same call without the group.
///
/// # Safety
/// That of [`Options::new`], and `group` is what [`group_in`] gave.
pub(crate) unsafe fn without(
    group: &nw_group,
    options: *const nw_options,
    (rank, is_send): (i64, bool),
    seal: Seal,
) -> Result<(i64, nw_options)> {
    // SAFETY: the caller's promise.
    let (checked, whole) = unsafe { (Options::new(options)?, options.read()) };
    if whole.space != 0 {
        return Err(invalid("nw_options has both a group and a space"));
    }
    let is_claim = !is_send && !whole.claim.is_null();
    let (peer, space) = group.route(if is_claim { NW_ANY_PEER } else { rank }, is_send, seal)?;
    if is_claim && checked.from(peer, 0, seal)?.matching_space() != space {
        return Err(invalid("nw_options.claim is not from a probe of nw_options.group"));
    }
    let size = size_of::<nw_options>() as u32;
    Ok((peer, nw_options { size, space, group: std::ptr::null(), ..whole }))
}
