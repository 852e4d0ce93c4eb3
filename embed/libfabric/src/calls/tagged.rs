//! Tagged messages.

use libc::iovec;

use super::courier::see_off;
use super::operate;
use crate::abi::*;
use crate::endpoint::{Receive, Send};
use crate::memory::{Pieces, Span};

pub static OPS: fi_ops_tagged = fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
    recv,
    recvv,
    recvmsg,
    send,
    sendv,
    sendmsg,
    inject,
    senddata,
    injectdata,
};

unsafe extern "C" fn recv(
    ep: Object,
    at: Bytes,
    len: usize,
    _: Desc,
    address: u64,
    tag: u64,
    ignore: u64,
    context: Context,
) -> isize {
    let receive = Receive { address, tag, ignore };
    // SAFETY: the contract.
    unsafe {
        operate(ep, |ep, shared| {
            ep.receive(shared, Pieces::one(Span::new(at, len)), receive, (context, ep.rx_defaults))
        })
    }
}

unsafe extern "C" fn recvv(
    ep: Object,
    iov: *const iovec,
    _: Desc,
    count: usize,
    address: u64,
    tag: u64,
    ignore: u64,
    context: Context,
) -> isize {
    let receive = Receive { address, tag, ignore };
    // SAFETY: the contract.
    unsafe {
        operate(ep, |ep, shared| {
            ep.receive(shared, Pieces::new(iov, count)?, receive, (context, ep.rx_defaults))
        })
    }
}

unsafe extern "C" fn recvmsg(ep: Object, msg: *const fi_msg_tagged, flags: u64) -> isize {
    // SAFETY: the contract.
    let Some(msg) = (unsafe { msg.as_ref() }) else { return -FI_EINVAL as isize };
    let receive = Receive { address: msg.addr, tag: msg.tag, ignore: msg.ignore };
    // These take no bytes, so their buffers may be anything.
    let count = if flags & (FI_PEEK | FI_DISCARD) != 0 { 0 } else { msg.iov_count };
    // SAFETY: the contract.
    unsafe {
        operate(ep, |ep, shared| {
            ep.receive(shared, Pieces::new(msg.msg_iov, count)?, receive, (msg.context, flags))
        })
    }
}

super::msg::sends!(fi_msg_tagged, tag);
