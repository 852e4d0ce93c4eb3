//! `fi_getinfo`: what the provider offers, fitted to what the caller asks for.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::null_mut;

use super::{guard, status};
use crate::abi::*;
use crate::endpoint::{INJECT_SIZE, QUEUE_SIZE, UNSUPPORTED};
use crate::failure::Result;
use crate::memory::{IOV_LIMIT, MAX_LEN};

pub const NAME: &CStr = c"nearwire";

/// Open MPI takes no provider that lacks `FI_REMOTE_COMM`. `fi_av_insert` refuses other machines.
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const KINDS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_HMEM;
const TX_CAPS: u64 = KINDS | FI_SEND | FI_READ | FI_WRITE;
const RX_CAPS: u64 =
    KINDS | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_MULTI_RECV | FI_DIRECTED_RECV;
const CAPS: u64 = TX_CAPS | RX_CAPS | REACH;
/// The limit on each kind of object. Only memory and descriptors really limit them.
const MANY: usize = 1 << 16;
/// libfabric copies and frees each part at the size that it has in that release.
const PART_BYTES: usize = 1024;

/// The parts of an `fi_info`. In hints, zero asks for nothing.
#[derive(Default)]
struct Info {
    caps: u64,
    tx: fi_tx_attr,
    rx: fi_rx_attr,
    ep: fi_ep_attr,
    domain: fi_domain_attr,
}

pub unsafe extern "C" fn getinfo(
    api: u32,
    node: *const c_char,
    _service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    status(guard(|| {
        // Older callers have shorter error entries. Intel MPI's first query gives no version at all.
        let is_too_old = (version(1, 0)..version(1, 5)).contains(&api);
        let names_a_host = !node.is_null() && flags & FI_SOURCE == 0;
        if is_too_old || names_a_host {
            return Err(FI_ENODATA);
        }
        // SAFETY: the contract.
        let wanted = unsafe { hints.as_ref().map_or(Some(Info::default()), |it| read(it)) };
        let info = wanted.map(|it| (offer(&it), it)).filter(|(offer, it)| meets(offer, it));
        // SAFETY: the contract.
        unsafe { out.write(write(info.ok_or(FI_ENODATA)?.0)?) };
        Ok(())
    }))
}

/// `None` if they ask for another fabric, domain or format of address.
unsafe fn read(hints: &fi_info) -> Option<Info> {
    unsafe fn part<T: Copy + Default>(part: *const T) -> T {
        // SAFETY: the contract.
        unsafe { part.as_ref() }.copied().unwrap_or_default()
    }
    // SAFETY: the contract.
    unsafe {
        let (tx, rx, ep) = (part(hints.tx_attr), part(hints.rx_attr), part(hints.ep_attr));
        let domain = part(hints.domain_attr);
        let names = [domain.name, part(hints.fabric_attr).name];
        let ours = names.into_iter().all(|name| name.is_null() || CStr::from_ptr(name) == NAME);
        (ours && hints.addr_format == 0).then_some(Info { caps: hints.caps, tx, rx, ep, domain })
    }
}

/// Of the primary capabilities, only those that are asked for. Empty hints ask for all.
fn capabilities(wanted: &Info) -> u64 {
    if wanted.caps == 0 {
        return CAPS;
    }
    CAPS & (with_directions(wanted.caps) | wanted.tx.caps | wanted.rx.caps) | REACH
}

/// A kind of transfer that is asked for with no direction has all of them.
fn with_directions(mut caps: u64) -> u64 {
    let messages = (FI_MSG | FI_TAGGED, FI_SEND | FI_RECV);
    let rma = (FI_RMA, FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE);
    for (kinds, directions) in [messages, rma] {
        if caps & kinds != 0 && caps & directions == 0 {
            caps |= directions;
        }
    }
    caps
}

fn offer(wanted: &Info) -> Info {
    let caps = capabilities(wanted);
    let narrowed = |all, asked| caps & all & if asked == 0 { all } else { with_directions(asked) };
    let or = |wanted, ours| if wanted == 0 { ours } else { wanted };
    let tx = fi_tx_attr {
        caps: narrowed(TX_CAPS, wanted.tx.caps),
        op_flags: wanted.tx.op_flags & !UNSUPPORTED,
        msg_order: FI_ORDER_SAS,
        inject_size: INJECT_SIZE,
        size: QUEUE_SIZE.max(wanted.tx.size),
        iov_limit: IOV_LIMIT,
        rma_iov_limit: 1,
        ..Default::default()
    };
    let rx = fi_rx_attr {
        caps: narrowed(RX_CAPS, wanted.rx.caps),
        op_flags: wanted.rx.op_flags,
        msg_order: FI_ORDER_SAS,
        size: QUEUE_SIZE.max(wanted.rx.size),
        iov_limit: IOV_LIMIT,
        ..Default::default()
    };
    let ep = fi_ep_attr {
        r#type: FI_EP_RDM,
        protocol: 1 << 31,
        protocol_version: 1,
        max_msg_size: MAX_LEN,
        // Alternating bits say that all 64 can be used, and masked in any way.
        mem_tag_format: 0xaaaa_aaaa_aaaa_aaaa,
        tx_ctx_cnt: 1,
        rx_ctx_cnt: 1,
        ..Default::default()
    };
    let legacy = matches!(wanted.domain.mr_mode, FI_MR_BASIC | FI_MR_SCALABLE);
    let domain = fi_domain_attr {
        threading: or(wanted.domain.threading, FI_THREAD_SAFE),
        control_progress: or(wanted.domain.control_progress, FI_PROGRESS_AUTO),
        data_progress: FI_PROGRESS_MANUAL,
        resource_mgmt: FI_RM_ENABLED,
        av_type: or(wanted.domain.av_type, FI_AV_TABLE),
        mr_mode: if legacy { wanted.domain.mr_mode } else { 0 },
        mr_key_size: size_of::<u64>(),
        cq_data_size: size_of::<u32>(),
        cq_cnt: MANY,
        ep_cnt: MANY,
        tx_ctx_cnt: MANY,
        rx_ctx_cnt: MANY,
        max_ep_tx_ctx: 1,
        max_ep_rx_ctx: 1,
        cntr_cnt: MANY,
        mr_iov_limit: 1,
        caps: REACH,
        max_err_data: 512,
        mr_cnt: MANY,
        ..Default::default()
    };
    Info { caps, tx, rx, ep, domain }
}

fn meets(offer: &Info, wanted: &Info) -> bool {
    let bits = |it: &Info| {
        [it.caps | it.tx.caps | it.rx.caps | it.domain.caps, it.tx.msg_order, it.rx.msg_order]
            .into_iter()
            .chain([it.tx.comp_order, it.rx.comp_order, it.tx.op_flags])
    };
    let sizes = |Info { tx, rx, ep, domain, .. }: &Info| {
        [tx.inject_size, tx.iov_limit, tx.rma_iov_limit, rx.iov_limit, ep.max_msg_size]
            .into_iter()
            .chain([ep.max_order_raw_size, ep.max_order_war_size, ep.max_order_waw_size])
            .chain([ep.tx_ctx_cnt, ep.rx_ctx_cnt, ep.auth_key_size, domain.auth_key_size])
            .chain([domain.cq_data_size, domain.mr_iov_limit])
    };
    let choices = |it: &Info| [it.ep.r#type, it.ep.protocol as c_int, it.domain.data_progress];
    bits(offer).zip(bits(wanted)).all(|(ours, theirs)| theirs & !ours == 0)
        && sizes(offer).zip(sizes(wanted)).all(|(ours, theirs)| theirs <= ours)
        && choices(offer).into_iter().zip(choices(wanted)).all(|(ours, it)| it == 0 || it == ours)
}

/// Puts it where `fi_freeinfo` can free it.
fn write(Info { caps, tx, rx, ep, domain }: Info) -> Result<*mut fi_info> {
    // SAFETY: `calloc` takes any size.
    let parts = [(); 8].map(|()| unsafe { libc::calloc(1, PART_BYTES) });
    if parts.contains(&null_mut()) {
        // SAFETY: each is null or from `calloc`.
        parts.into_iter().for_each(|part| unsafe { libc::free(part) });
        return Err(FI_ENOMEM);
    }
    let (info, names) = (parts[0].cast::<fi_info>(), [parts[6].cast(), parts[7].cast()]);
    // SAFETY: each part is zeroed, which is a valid `fi_info`, and has room for its value.
    unsafe {
        for name in names {
            libc::strcpy(name, NAME.as_ptr());
        }
        let info = &mut *info;
        (info.caps, info.tx_attr, info.rx_attr) = (caps, parts[1].cast(), parts[2].cast());
        (info.ep_attr, info.domain_attr) = (parts[3].cast(), parts[4].cast());
        info.fabric_attr = parts[5].cast();
        (*info.tx_attr, *info.rx_attr, *info.ep_attr) = (tx, rx, ep);
        *info.domain_attr = fi_domain_attr { name: names[0], ..domain };
        (*info.fabric_attr).name = names[1];
    }
    Ok(info)
}
