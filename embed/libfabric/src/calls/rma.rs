//! Reads and writes. `WAY` is `FI_READ` or `FI_WRITE`.

use libc::iovec;

use super::operate;
use crate::abi::*;
use crate::endpoint::{Ep, Remote};
use crate::failure::Result;
use crate::memory::Pieces;
use crate::shared::Shared;

pub static OPS: fi_ops_rma = fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read: one::<FI_READ>,
    readv: vector::<FI_READ>,
    readmsg: message::<FI_READ>,
    write: one::<FI_WRITE>,
    writev: vector::<FI_WRITE>,
    writemsg: message::<FI_WRITE>,
    inject,
    writedata,
    injectdata,
};

/// `flags` is given the endpoint, and says how this operation reports.
unsafe fn start<const WAY: u64>(
    ep: Object,
    pieces: Result<Pieces>,
    remote: Remote,
    context: Context,
    flags: impl FnOnce(&Ep) -> u64,
) -> isize {
    let start = |ep: &mut Ep, shared: &mut Shared| {
        let flags = flags(ep) & !(FI_READ | FI_WRITE) | WAY;
        ep.transfer(shared, pieces?, remote, (context, flags))
    };
    // SAFETY: the contract.
    unsafe { operate(ep, start) }
}

fn by_default(ep: &Ep) -> u64 {
    ep.tx_defaults | ep.tx_forced()
}

unsafe extern "C" fn one<const WAY: u64>(
    ep: Object,
    iov_base: Bytes,
    iov_len: usize,
    desc: Desc,
    address: u64,
    at: u64,
    key: u64,
    context: Context,
) -> isize {
    // SAFETY: the contract.
    unsafe { vector::<WAY>(ep, &iovec { iov_base, iov_len }, desc, 1, address, at, key, context) }
}

unsafe extern "C" fn vector<const WAY: u64>(
    ep: Object,
    iov: *const iovec,
    _: Desc,
    count: usize,
    address: u64,
    at: u64,
    key: u64,
    context: Context,
) -> isize {
    // SAFETY: the contract.
    unsafe {
        start::<WAY>(
            ep,
            Pieces::new(iov, count),
            Remote { address, at, key, data: None },
            context,
            by_default,
        )
    }
}

unsafe extern "C" fn message<const WAY: u64>(
    ep: Object,
    msg: *const fi_msg_rma,
    flags: u64,
) -> isize {
    // SAFETY: the contract.
    unsafe {
        let msg = msg.as_ref().filter(|msg| msg.rma_iov_count == 1);
        let Some((msg, far)) = msg.and_then(|msg| Some((msg, msg.rma_iov.as_ref()?))) else {
            return -FI_EINVAL as isize;
        };
        let near = Pieces::new(msg.msg_iov, msg.iov_count);
        let near = near.and_then(|it| if it.span.len <= far.len { Ok(it) } else { Err(FI_EINVAL) });
        let data = (WAY == FI_WRITE && flags & FI_REMOTE_CQ_DATA != 0).then_some(msg.data);
        let remote = Remote { address: msg.addr, at: far.addr, key: far.key, data };
        start::<WAY>(ep, near, remote, msg.context, |ep| flags | ep.tx_forced())
    }
}

unsafe extern "C" fn writedata(
    ep: Object,
    iov_base: Bytes,
    iov_len: usize,
    _: Desc,
    data: u64,
    address: u64,
    at: u64,
    key: u64,
    context: Context,
) -> isize {
    let remote = Remote { address, at, key, data: Some(data) };
    // SAFETY: the contract.
    unsafe {
        start::<FI_WRITE>(
            ep,
            Pieces::new(&iovec { iov_base, iov_len }, 1),
            remote,
            context,
            by_default,
        )
    }
}

unsafe extern "C" fn inject(
    ep: Object,
    iov_base: Bytes,
    iov_len: usize,
    address: u64,
    at: u64,
    key: u64,
) -> isize {
    let remote = Remote { address, at, key, data: None };
    // SAFETY: the contract.
    unsafe {
        start::<FI_WRITE>(ep, Pieces::new(&iovec { iov_base, iov_len }, 1), remote, 0, |_| {
            FI_INJECT
        })
    }
}

unsafe extern "C" fn injectdata(
    ep: Object,
    iov_base: Bytes,
    iov_len: usize,
    data: u64,
    address: u64,
    at: u64,
    key: u64,
) -> isize {
    let remote = Remote { address, at, key, data: Some(data) };
    // SAFETY: the contract.
    unsafe {
        start::<FI_WRITE>(ep, Pieces::new(&iovec { iov_base, iov_len }, 1), remote, 0, |_| {
            FI_INJECT
        })
    }
}
