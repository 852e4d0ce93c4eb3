//! Opening an endpoint, and the calls on it that move no data.

use std::env::var_os;
use std::ffi::c_int;

use bytemuck::bytes_of;

use super::{
    Place, absent, block, close, closed_by, enter, give, msg, operate, rma, status, tagged,
};
use crate::abi::*;
use crate::domain::Domain;
use crate::endpoint::{Cancel, Ep};
use crate::shared::Shared;

static EP: fi_ops = fi_ops { bind, control, ..closed_by(close::<fid_ep>) };
static OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel,
    getopt,
    setopt,
    tx_ctx: absent,
    rx_ctx: absent,
    rx_size_left: absent,
    tx_size_left: absent,
};
static CM: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname: absent,
    getname,
    getpeer: absent,
    connect: absent,
    listen: absent,
    accept: absent,
    reject: absent,
    shutdown: absent,
    join: absent,
};
static ABSENT: AbsentOps = AbsentOps(size_of::<AbsentOps>(), [absent; 32]);

pub unsafe extern "C" fn open(
    domain: Object,
    info: *const fi_info,
    out: Out,
    context: Context,
) -> c_int {
    let make = |domain: &mut Domain| {
        // SAFETY: the contract.
        let (caps, tx, rx) = unsafe {
            let info = info.as_ref().ok_or(FI_EINVAL)?;
            (info.caps, info.tx_attr.as_ref(), info.rx_attr.as_ref())
        };
        let defaults = [tx.map_or(0, |it| meant(it.op_flags)), rx.map_or(0, |it| it.op_flags)];
        let endpoint = Ep::open(domain.builder.clone(), caps, defaults)?;
        let fid = fid_ep {
            fid: fid { fclass: FI_CLASS_EP, context, ops: &EP },
            ops: &OPS,
            cm: &CM,
            msg: &msg::OPS,
            rma: &rma::OPS,
            tagged: &tagged::OPS,
            atomic: &ABSENT,
            collective: &ABSENT,
        };
        Ok((domain.endpoints.insert(endpoint), fid))
    };
    // SAFETY: the contract.
    unsafe { super::open(domain, out, make) }
}

/// MPICH and Intel MPI make `FI_DELIVERY_COMPLETE` their default for the sake of writes, which
/// always have it here. On their sends it would make each `MPI_Send` wait for its receive.
fn meant(defaults: u64) -> u64 {
    // Each needs one of these to give the provider its own machine's traffic.
    let is_mpich = ["MPIR_CVAR_NOLOCAL", "I_MPI_FABRICS"].iter().any(|it| var_os(it).is_some());
    if is_mpich { defaults & !FI_DELIVERY_COMPLETE } else { defaults }
}

unsafe extern "C" fn bind(ep: Object, other: Object, flags: u64) -> c_int {
    // SAFETY: the contract. Objects of these three classes have places.
    unsafe {
        match other.as_ref().map(|it| it.fclass) {
            Some(FI_CLASS_EQ) => 0,
            Some(class @ (FI_CLASS_AV | FI_CLASS_CQ | FI_CLASS_CNTR)) => {
                let Place { home, index } = Place::of(other);
                if home != Place::of(ep).home {
                    return -FI_EDOMAIN;
                }
                operate(ep, |ep, _| ep.bind(class, index, flags)) as c_int
            }
            _ => -FI_EINVAL,
        }
    }
}

unsafe extern "C" fn control(ep: Object, command: c_int, _: Bytes) -> c_int {
    // SAFETY: the contract.
    if command == FI_ENABLE { unsafe { operate(ep, Ep::enable) as c_int } } else { -FI_ENOSYS }
}

unsafe extern "C" fn cancel(ep: Object, context: Context) -> isize {
    // SAFETY: the contract.
    let cancelled = unsafe { enter(ep, |it, at| it.endpoints[at].cancel(&mut it.shared, context)) };
    let Ok(Cancel::TooLate(op)) = cancelled else { return status(cancelled.map(drop)) as isize };
    let finish = |domain: &mut Domain, at: usize| {
        domain.progress();
        domain.endpoints[at].report_next(&mut domain.shared, context, op)
    };
    // SAFETY: the contract.
    status(unsafe { block(ep, -1, finish) }.and(Err(FI_ENOENT))) as isize
}

unsafe extern "C" fn getname(ep: Object, to: Bytes, len: *mut usize) -> c_int {
    // SAFETY: the contract.
    unsafe { operate(ep, |ep, shared| give(bytes_of(&ep.name(shared)), to, len)) as c_int }
}

unsafe extern "C" fn getopt(
    ep: Object,
    level: c_int,
    name: c_int,
    to: Bytes,
    len: *mut usize,
) -> c_int {
    if (level, name) != (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) {
        return -FI_ENOPROTOOPT;
    }
    // SAFETY: the contract.
    unsafe { operate(ep, |ep, _| give(bytes_of(&ep.min_room), to, len)) as c_int }
}

unsafe extern "C" fn setopt(
    ep: Object,
    level: c_int,
    name: c_int,
    value: Bytes,
    len: usize,
) -> c_int {
    if value.is_null() {
        return -FI_EINVAL;
    }
    // SAFETY: the contract.
    let value = unsafe { std::slice::from_raw_parts(value.cast::<u8>(), len) };
    let set = |ep: &mut Ep, _: &mut Shared| {
        let is_possible = match (level, name) {
            (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) => {
                ep.min_room = usize::from_ne_bytes(value.try_into().or(Err(FI_EINVAL))?);
                true
            }
            // The ladder decides how each message goes, and calls the GPU's driver for it.
            (FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P) => {
                let wish = c_int::from_ne_bytes(value.try_into().or(Err(FI_EINVAL))?);
                matches!(wish, FI_HMEM_P2P_ENABLED | FI_HMEM_P2P_PREFERRED)
            }
            (FI_OPT_ENDPOINT, FI_OPT_CUDA_API_PERMITTED) => value.iter().any(|byte| *byte != 0),
            _ => return Err(FI_ENOPROTOOPT),
        };
        is_possible.then_some(()).ok_or(FI_EOPNOTSUPP)
    };
    // SAFETY: the contract.
    unsafe { operate(ep, set) as c_int }
}
