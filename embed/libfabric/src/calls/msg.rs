//! Untagged messages.

use libc::iovec;

use super::courier::see_off;
use super::operate;
use crate::abi::*;
use crate::endpoint::Send;
use crate::memory::{Pieces, Span};

pub static OPS: fi_ops_msg = fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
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
    context: Context,
) -> isize {
    // SAFETY: the contract.
    unsafe {
        operate(ep, |ep, shared| {
            let room = Pieces::one(Span::new(at, len));
            ep.receive_untagged(shared, room, address, (context, ep.rx_defaults))
        })
    }
}

unsafe extern "C" fn recvv(
    ep: Object,
    iov: *const iovec,
    _: Desc,
    count: usize,
    address: u64,
    context: Context,
) -> isize {
    // SAFETY: the contract.
    unsafe {
        operate(ep, |ep, shared| {
            let room = Pieces::new(iov, count)?;
            ep.receive_untagged(shared, room, address, (context, ep.rx_defaults))
        })
    }
}

unsafe extern "C" fn recvmsg(ep: Object, msg: *const fi_msg, flags: u64) -> isize {
    // SAFETY: the contract.
    let Some(msg) = (unsafe { msg.as_ref() }) else { return -FI_EINVAL as isize };
    // SAFETY: the contract.
    unsafe {
        operate(ep, |ep, shared| {
            let room = Pieces::new(msg.msg_iov, msg.iov_count)?;
            ep.receive_untagged(shared, room, msg.addr, (msg.context, flags))
        })
    }
}

/// Defines the six sends. The tagged ones differ only in an argument and a field named `$tag`.
macro_rules! sends {
    ($msg:ty $(, $tag:ident)?) => {
        unsafe extern "C" fn send(
            ep: Object, at: Bytes, len: usize, _: Desc, address: u64,
            $($tag: u64,)? context: Context,
        ) -> isize {
            let send = Send { address, tag: None$(.or(Some($tag)))?, data: None };
            // SAFETY: the contract.
            unsafe {
                operate(ep, |ep, shared| {
                    let pieces = Pieces::one(Span::new(at, len));
                    ep.send(shared, pieces, send, (context, ep.tx_defaults))
                })
            }
        }

        unsafe extern "C" fn senddata(
            ep: Object, at: Bytes, len: usize, _: Desc, data: u64, address: u64,
            $($tag: u64,)? context: Context,
        ) -> isize {
            let send = Send { address, tag: None$(.or(Some($tag)))?, data: Some(data) };
            // SAFETY: the contract.
            unsafe {
                operate(ep, |ep, shared| {
                    let pieces = Pieces::one(Span::new(at, len));
                    ep.send(shared, pieces, send, (context, ep.tx_defaults))
                })
            }
        }

        unsafe extern "C" fn sendv(
            ep: Object, iov: *const iovec, _: Desc, count: usize, address: u64,
            $($tag: u64,)? context: Context,
        ) -> isize {
            let send = Send { address, tag: None$(.or(Some($tag)))?, data: None };
            // SAFETY: the contract.
            unsafe {
                operate(ep, |ep, shared| {
                    ep.send(shared, Pieces::new(iov, count)?, send, (context, ep.tx_defaults))
                })
            }
        }

        unsafe extern "C" fn sendmsg(ep: Object, msg: *const $msg, flags: u64) -> isize {
            // SAFETY: the contract.
            let Some(msg) = (unsafe { msg.as_ref() }) else { return -FI_EINVAL as isize };
            let data = (flags & FI_REMOTE_CQ_DATA != 0).then_some(msg.data);
            let send = Send { address: msg.addr, tag: None$(.or(Some(msg.$tag)))?, data };
            // SAFETY: the contract.
            unsafe {
                operate(ep, |ep, shared| {
                    let pieces = Pieces::new(msg.msg_iov, msg.iov_count)?;
                    ep.send(shared, pieces, send, (msg.context, flags))
                })
            }
        }

        unsafe extern "C" fn inject(
            ep: Object, at: Bytes, len: usize, address: u64, $($tag: u64)?
        ) -> isize {
            let send = Send { address, tag: None$(.or(Some($tag)))?, data: None };
            // SAFETY: the contract.
            unsafe { see_off(ep, |ep, shared| ep.inject(shared, Span::new(at, len), send)) }
        }

        unsafe extern "C" fn injectdata(
            ep: Object, at: Bytes, len: usize, data: u64, address: u64, $($tag: u64,)?
        ) -> isize {
            let send = Send { address, tag: None$(.or(Some($tag)))?, data: Some(data) };
            // SAFETY: the contract.
            unsafe { see_off(ep, |ep, shared| ep.inject(shared, Span::new(at, len), send)) }
        }
    };
}
pub(super) use sends;

sends!(fi_msg);
