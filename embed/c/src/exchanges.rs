//! A channel's sends and receives.

use std::ffi::{c_int, c_void};
use std::ptr::null;

use arrayvec::ArrayVec;
use nearwire::RawBuffer;
use nearwire_groups::{Channel, Stream};

use crate::channel::nw_channel;
use crate::endpoint::done;
use crate::error::{Result, invalid, last_message};
use crate::layout::nw_layout;
use crate::opaque::list;

/// As the peer of a channel's send or receive: no message, as at a boundary.
pub const NW_NO_PEER: i64 = -2;

/// An exchange of up to so many messages allocates nothing: two for each of a cube's neighbours.
const FEW: usize = 52;

/// A send or a receive of a channel.
#[derive(Debug)]
#[repr(C)]
pub struct nw_channel_message {
    /// Any memory that the channel's GPU can reach. A receive writes to it.
    pub buffer: *const c_void,
    /// The bytes of the message, on which both sides must agree.
    pub len: usize,
    /// A rank of the group, which may be this one, or NW_NO_PEER.
    pub peer: i64,
    /// Null, or as nw_options.layout. It is needed only during the call.
    pub layout: *const nw_layout,
}

type Message = (RawBuffer, Option<usize>);

impl nw_channel_message {
    /// # Safety
    /// It is as its fields describe.
    unsafe fn read(&self) -> Result<Message> {
        let &Self { buffer, len, peer, layout } = self;
        let peer = usize::try_from(peer).map_err(|_| {
            invalid(format!("there is no rank {peer}; a channel takes a rank or NW_NO_PEER"))
        })?;
        // SAFETY: the caller's promise. The channel checks the range.
        let buffer = unsafe {
            match layout.as_ref() {
                None => RawBuffer::new(buffer, len),
                Some(layout) => layout.buffer(buffer, len)?,
            }
        };
        Ok((buffer, Some(peer)))
    }
}

/// Fails only for its arguments.
///
/// # Safety
/// The messages are as their fields describe.
unsafe fn enqueue(
    channel: &Channel,
    lists: [&[nw_channel_message]; 2],
    stream: Stream,
) -> Result<nearwire::Result<()>> {
    let [sends, recvs] = lists.map(|list| list.iter().filter(|it| it.peer != NW_NO_PEER));
    let (send_count, recv_count) = (sends.clone().count(), recvs.clone().count());
    let (mut few, mut many) = (ArrayVec::<_, FEW>::new(), Vec::new());
    for message in sends.chain(recvs) {
        // SAFETY: the caller's promise.
        let message = unsafe { message.read() }?;
        if send_count + recv_count <= FEW { few.push(message) } else { many.push(message) }
    }
    let (sends, recvs) = if many.is_empty() { &few[..] } else { &many[..] }.split_at(send_count);
    Ok(channel.exchange(sends, recvs, stream).map(drop))
}

/// Enqueues sends and receives that move side by side, on a CUstream or hipStream_t; null is the
/// default stream. There are no tags: each pair's messages match in order. Any order of calls works
/// that would complete with no buffering. The buffers are in use until the stream has passed the
/// call, also after an error. A bad argument fails the channel, since peers would wait for the call.
/// A list may be null if it is empty.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_channel_exchange(
    channel: Option<&nw_channel>,
    sends: *const nw_channel_message,
    send_count: usize,
    recvs: *const nw_channel_message,
    recv_count: usize,
    stream: *mut c_void,
) -> c_int {
    nw_channel::call(channel, |channel| {
        // SAFETY: C's promises.
        let call = || unsafe {
            let lists = [list(sends, send_count, "sends")?, list(recvs, recv_count, "recvs")?];
            enqueue(channel, lists, Stream::from_raw(stream))
        };
        done(call().unwrap_or_else(|_| {
            channel.refuse(&last_message());
            channel.check()
        }))
    })
}

/// The same for one send. `layout` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_channel_send(
    channel: Option<&nw_channel>,
    buffer: *const c_void,
    len: usize,
    peer: i64,
    layout: *const nw_layout,
    stream: *mut c_void,
) -> c_int {
    let message = nw_channel_message { buffer, len, peer, layout };
    // SAFETY: C's promises.
    unsafe { nw_channel_exchange(channel, &message, 1, null(), 0, stream) }
}

/// The same for one receive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_channel_recv(
    channel: Option<&nw_channel>,
    buffer: *mut c_void,
    len: usize,
    peer: i64,
    layout: *const nw_layout,
    stream: *mut c_void,
) -> c_int {
    let message = nw_channel_message { buffer, len, peer, layout };
    // SAFETY: C's promises.
    unsafe { nw_channel_exchange(channel, null(), 0, &message, 1, stream) }
}
