//! Tagged messages.

use libc::iovec;

use super::{courier, operate};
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
            ep.receive(shared, Pieces::One(Span::new(at, len)), receive, (context, ep.rx_defaults))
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

unsafe extern "C" fn send(
    ep: Object,
    at: Bytes,
    len: usize,
    _: Desc,
    address: u64,
    tag: u64,
    context: Context,
) -> isize {
    let send = Send { address, tag: Some(tag), data: None };
    // SAFETY: the contract.
    unsafe {
        operate(ep, |ep, shared| {
            ep.send(shared, Pieces::One(Span::new(at, len)), send, (context, ep.tx_defaults))
        })
    }
}

unsafe extern "C" fn senddata(
    ep: Object,
    at: Bytes,
    len: usize,
    _: Desc,
    data: u64,
    address: u64,
    tag: u64,
    context: Context,
) -> isize {
    let send = Send { address, tag: Some(tag), data: Some(data) };
    // SAFETY: the contract.
    unsafe {
        operate(ep, |ep, shared| {
            ep.send(shared, Pieces::One(Span::new(at, len)), send, (context, ep.tx_defaults))
        })
    }
}

unsafe extern "C" fn sendv(
    ep: Object,
    iov: *const iovec,
    _: Desc,
    count: usize,
    address: u64,
    tag: u64,
    context: Context,
) -> isize {
    let send = Send { address, tag: Some(tag), data: None };
    // SAFETY: the contract.
    unsafe {
        operate(ep, |ep, shared| {
            ep.send(shared, Pieces::new(iov, count)?, send, (context, ep.tx_defaults))
        })
    }
}

unsafe extern "C" fn sendmsg(ep: Object, msg: *const fi_msg_tagged, flags: u64) -> isize {
    // SAFETY: the contract.
    let Some(msg) = (unsafe { msg.as_ref() }) else { return -FI_EINVAL as isize };
    let send = Send {
        address: msg.addr,
        tag: Some(msg.tag),
        data: (flags & FI_REMOTE_CQ_DATA != 0).then_some(msg.data),
    };
    // SAFETY: the contract.
    unsafe {
        operate(ep, |ep, shared| {
            ep.send(shared, Pieces::new(msg.msg_iov, msg.iov_count)?, send, (msg.context, flags))
        })
    }
}

unsafe extern "C" fn inject(ep: Object, at: Bytes, len: usize, address: u64, tag: u64) -> isize {
    let send = Send { address, tag: Some(tag), data: None };
    // SAFETY: the contract.
    unsafe { courier::see_off(ep, |ep, shared| ep.inject(shared, Span::new(at, len), send)) }
}

unsafe extern "C" fn injectdata(
    ep: Object,
    at: Bytes,
    len: usize,
    data: u64,
    address: u64,
    tag: u64,
) -> isize {
    let send = Send { address, tag: Some(tag), data: Some(data) };
    // SAFETY: the contract.
    unsafe { courier::see_off(ep, |ep, shared| ep.inject(shared, Span::new(at, len), send)) }
}
